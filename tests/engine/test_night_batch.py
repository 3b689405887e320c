"""One night's batch over SSH, with failures that a second Unix user and the owner repair."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until
from tests.support.process_stats import signal_processes
from tests.support.ssh_server import SshServer
from tests.support.unix_users import OPERATOR, SharedEngine

EXTRACT_FILE = """\
kind = "task"
name = "extract"
command = "until [ -e start-extract ]; do sleep 0.05; done; cp feed sales"
"""
CLOSE_FILE = """\
kind = "grid"
name = "close"
placement = "job.placement"
post = "sort totals > merged"
depends_on = ["extract"]
node_wait_time = 1
notify = "echo $GRIDTUI_EVENT >> pager"

[[steps]]
name = "check"
command = "until [ $UGPSM_DATAID != EAST ] || [ -e end-check ]; do sleep 0.05; done; test -s sales"

[[steps]]
name = "total"
command = ["./total.sh"]
"""
TOTAL_SCRIPT = """\
total=$(awk -v region="$UGPSM_DATAINFO" '$1 == region { n += $2 } END { print n }' sales)
[ "$total" ] && echo "$GRIDTUI_BUSINESS_DATE $UGPSM_DATAID $total $GRIDTUI_NODE" >> totals"""
FEED = "east 10\nwest 200\nnorth 3000\neast 5\nwest 1\nsouth 40000\n"
CORRECT_LINES = "EAST,n1;east", "WEST,n2,n1;west", "NORTH,n2,n1;north"


@pytest.fixture
def second_node(tmp_path):
    """Provide the environment of another sshd, whose processes are those of the node n2."""
    with SshServer(tmp_path / "n2-sshd") as sshd, CliEnvironment(tmp_path / "n2", sshd) as node:
        yield node


def fire_schedule_once(cli_env, name, job_text, day_start):
    """Add a schedule that is due every second, and pause it while its first run is unfinished."""
    table = f'[schedule]\ncron = "* * * * * *"\ntimezone = "UTC"\nday_start = "{day_start:%H:%M}"\n'
    cli_env.write_file(f"{name}.toml", job_text + table)
    cli_env.run_cli("schedule", "add", f"{name}.toml")
    wait_until(lambda: cli_env.client.list_schedules(name)[0].last_job_id, f"a run of {name}")
    cli_env.run_cli("schedule", "pause", name)


def test_night_with_failed_extract_dead_node_and_wrong_placement(second_node, ssh_env):
    cli_env = ssh_env
    cli_env.env["GRIDTUI_OPERATOR"] = ""
    second_host = second_node.sshd.ssh_config_path.read_text().replace("Host *", "Host n2")
    ssh_config_path = cli_env.write_file(
        "ssh_config", second_host + cli_env.sshd.ssh_config_path.read_text()
    )
    cli_env.write_script("total.sh", TOTAL_SCRIPT)
    cli_env.write_placement(*CORRECT_LINES, "SOUTH,n1;suoth")
    # The business date cannot change during the test.
    day_start = datetime.now(UTC) - timedelta(hours=12)

    def get_blocking_reason():
        job = cli_env.client.get_job("close").job
        return job.reason if job.is_blocked else ""

    with SharedEngine(cli_env) as shared:
        cli_env.write_config(
            ssh_config=str(ssh_config_path),
            nodes={"n[1-2]": {"slots": 4}},
            access=shared.access_table,
        )
        cli_env.run_cli("nodes", "login", "n1", "n2")
        fire_schedule_once(cli_env, "extract", EXTRACT_FILE, day_start)
        fire_schedule_once(cli_env, "close", CLOSE_FILE, day_start)

        # The feed is late, so the extract fails.
        cli_env.write_file("start-extract", "")
        wait_until(lambda: "blocked" in cli_env.read_lines("pager"), "the notification")
        assert "extract" in get_blocking_reason()
        assert "feed" in shared.run_cli(OPERATOR, "logs", "extract").stdout
        cli_env.write_file("feed", FEED)
        shared.run_cli(OPERATOR, "rerun", "-m", "the feed has arrived", "extract")

        # n2 dies between the steps, and its data ids wait for it.
        for name in "WEST", "NORTH":
            cli_env.wait_for_state(f"close.check:{name}", "succeeded")
        second_node.sshd.stop()
        signal_processes(second_node.list_process_ids(), signal.SIGKILL)
        wait_until(
            lambda: any(node.connection_state == "down" for node in cli_env.client.list_nodes()),
            "n2 to be down",
        )
        cli_env.write_file("end-check", "")
        wait_until(lambda: "n2" in get_blocking_reason(), "the close to be blocked by n2")
        result = shared.run_cli(OPERATOR, "move", "--from", "n2", "close")
        assert "moved 2 subjobs to n1" in result.stdout
        shared.run_cli(OPERATOR, "wait", "close", expected_exit_code=1)

        cli_env.write_placement(*CORRECT_LINES, "SOUTH,n1;south")
        shared.run_cli(OPERATOR, "rerun", "--reload", "close", expected_exit_code=77)
        cli_env.run_cli("rerun", "--reload", "close")
        events = cli_env.run_cli_json("events")
        cli_env.client.stop_engine()

    totals = "EAST 15", "NORTH 3000", "SOUTH 40000", "WEST 201"
    assert cli_env.read_lines("merged") == [f"{day_start.date()} {total} n1" for total in totals]
    repairs = [
        (item["kind"], item["operator"]) for item in events if item["kind"] in ("rerun", "move")
    ]
    assert repairs == [("rerun", OPERATOR), ("move", OPERATOR), ("rerun", "root")]
