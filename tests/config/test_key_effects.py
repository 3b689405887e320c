"""Each key of the configuration has an effect. test_setting_effects.py covers the job settings."""

import getpass
import socket
import subprocess
import sys

import pytest
import tomli_w

from gridtui.batch.dialect import SchedulerError
from gridtui.batch.scheduler_client import SchedulerClient
from gridtui.client.dry_run import describe_plan
from gridtui.config import schema
from gridtui.config.consistency import check_ineffective_keys
from gridtui.console import navigation
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.array import ArraySpec
from gridtui.specs.task import TaskSpec
from tests.support import console_driver, fake_engine
from tests.support.batch_schedulers import BatchCliEnvironment, FakePbsScheduler
from tests.support.core_simulator import CoreSimulator, build_config
from tests.support.polling import wait_until

RECORD_TYPES = {
    "": schema._RootTable,
    "nodes": schema.NodeConfig,
    "queues": schema.QueueConfig,
    "console": schema.ConsoleConfig,
}
# These are the tables that test_setting_effects.py fills.
COVERED_KEYS = {("", "defaults"), ("", "users"), ("", "queues")}
# tests/engine/test_shared_access.py shows the effects of this table, with other Unix users.
COVERED_KEYS.add(("", "access"))


def cover_keys(table, *names):
    """Return a decorator that records that its test shows the effect of the keys `names`."""
    COVERED_KEYS.update((table, name) for name in names)
    return lambda test: test


def test_every_key_is_listed():
    keys = {
        (table, name) for table, type_ in RECORD_TYPES.items() for name in type_.__struct_fields__
    }
    assert keys == COVERED_KEYS, "show the key's effect in a test, and mark that with cover_keys"


SCRIPT_EFFECTS = {
    "partition": ("short", "short"),
    "account": ("physics", "physics"),
    "directives": (["-x marker"], "-x marker"),
    "setup": (["module load gcc"], "module load gcc"),
    "python": ("/opt/python9", "/opt/python9"),
    "max_array_size": (4, "4 batch jobs"),
    "result_wait": (6 * 77, " 77"),
    "parallel_environment": ("threads", "-pe threads"),
    "mpi_parallel_environment": ("orte", "-pe orte"),
    "memory_resource": ("mem_free", "-l mem_free="),
    "gpu_resource": ("cuda", "-l cuda="),
}


def describe_batch_jobs(queue):
    """Return the dry runs of an array and of an MPI task on a queue with the keys `queue`."""
    simulator = CoreSimulator({}, queues={"main": queue})
    settings = {"cpus": 2, "memory": "1G", "gpus": 1}
    specs = ArraySpec(command="a", count=9, settings=settings), TaskSpec(command="a", np=4)
    return "".join(describe_plan(simulator.build_plan(s), simulator.state.config) for s in specs)


def list_warnings(user, site=None):
    config = build_config(user, site)
    return [item.message for item in check_ineffective_keys(config.user_file, config)]


@cover_keys("queues", "scheduler", *SCRIPT_EFFECTS)
@pytest.mark.parametrize(
    ("scheduler", "prefix"),
    [("slurm", "#SBATCH"), ("sge", "#$"), ("pbspro", "#PBS"), ("torque", "#PBS")],
)
def test_queue_key_changes_the_batch_script_or_gets_a_warning(scheduler, prefix):
    baseline = describe_batch_jobs({"scheduler": scheduler})
    assert f"\n{prefix} " in baseline
    for name, (value, expected_text) in SCRIPT_EFFECTS.items():
        queue = {"scheduler": scheduler, name: value}
        has_effect = expected_text in describe_batch_jobs(queue)
        assert expected_text not in baseline
        assert has_effect != bool(list_warnings({"queues": {"main": queue}})), name


def test_batch_key_in_a_queue_of_nodes_gets_a_warning_in_check_and_at_the_submit(cli_env):
    values = {name: value for name, (value, _) in SCRIPT_EFFECTS.items() if name != "setup"}
    values |= {"spool": "/spool", "poll_interval": 1, "command_timeout": 1}
    cli_env.write_config(queues={"main": {"nodes": ["n1"]} | values})
    check_output = cli_env.run_cli("check", cli_env.state_directory.user_config_path).stdout
    submit_output = cli_env.run_cli("run", "--dry-run", "--queue=main", "--", "true").stderr
    for output in (check_output, submit_output):
        assert [name for name in values if f"queue main: {name} " not in output] == []


def test_keys_are_judged_in_the_merged_configuration():
    site = {"queues": {"main": {"scheduler": "slurm"}}}
    assert list_warnings({"queues": {"main": {"account": "mine"}}}, site) == []
    assert "not both" in list_warnings({"queues": {"main": {"nodes": ["n1"]}}}, site)[0]
    assert "port has no effect" in list_warnings({"nodes": {"local": {"port": 22}}})[0]


@cover_keys("queues", "command_timeout")
def test_command_timeout_ends_a_scheduler_command():
    config = build_config({"queues": {"q": {"scheduler": "slurm", "command_timeout": 0.01}}})
    client = SchedulerClient.from_queue(config.queues["q"], {})
    with pytest.raises(SchedulerError, match=r"0\.01"):
        client.run_command(["/bin/sleep", "600"])


@cover_keys("queues", "max_memory")
def test_max_memory_caps_a_grown_limit():
    simulator = CoreSimulator({}, queues={"main": {"scheduler": "slurm", "max_memory": "60G"}})
    (subjob,) = simulator.submit_task(memory="40G", retries=1, retry_growth=2).subjobs
    simulator.end_attempt(1, end_reason=EndReason.MEMORY_LIMIT_EXCEEDED)
    assert subjob.memory_bytes == 60 * 2**30
    (diagnostic,) = schema.ConfigFile("c.toml", b"[queues.q]\nmax_memory = 60").diagnostics
    assert "queues.q.max_memory must be a size with a unit" in diagnostic.message


@cover_keys("queues", "spool", "poll_interval")
def test_engine_uses_the_spool_and_poll_interval(tmp_path):
    with BatchCliEnvironment(tmp_path, FakePbsScheduler("pbspro", tmp_path / "pbs")) as cli_env:
        (cli_env.scheduler.directory / "paused").touch()
        cli_env.configure_queue(spool=str(tmp_path / "spool"), poll_interval=0.01)
        cli_env.wrap_command("qstat", 'echo >> polls; exec "$real" "$@"')
        cli_env.submit_detached("run", "--", "true")
        # The default interval would take minutes to reach this count.
        wait_until(lambda: len(cli_env.read_lines("polls")) >= 12, "frequent polls")
        assert list((tmp_path / "spool").rglob("script"))


@cover_keys("", "nodes", "resources")
@cover_keys("queues", "nodes")
@cover_keys("nodes", "slots", "memory", "gpus")
@pytest.mark.parametrize(
    ("tables", "settings"),
    [
        ({"nodes": {"n1": {"slots": 3}}}, {}),
        ({"nodes": {"n1": {"slots": 9, "memory": "3G"}}}, {"memory": "1G"}),
        ({"nodes": {"n1": {"slots": 9, "gpus": 3}}}, {"gpus": 1}),
        ({"resources": {"db": 3}}, {"resources": ("db",)}),
    ],
)
def test_capacity_limits_the_running_subjobs(tables, settings):
    simulator = CoreSimulator({"n1": 9}, **tables)
    for _ in range(5):
        simulator.submit_task(**settings)
    assert list(simulator.active_subjob_nodes.values()) == ["n1"] * 3


@cover_keys("", "ssh_config")
@cover_keys("nodes", "host", "user", "port", "transport", "python", "runner_dir")
@pytest.mark.parametrize("transport", ["paramiko", "openssh"])
def test_node_keys_select_the_login_and_the_runner(ssh_env, transport):
    # With these defaults a login fails, unless the node's table overrides the user and the port.
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        defaults = f"User no-such-user\nPort {unused_socket.getsockname()[1]}\n"
        ssh_config = ssh_env.sshd.ssh_config_path
        ssh_config.write_text(defaults + ssh_config.read_text())
        marker = ssh_env.work_directory / "marker"
        python = ssh_env.write_script("python", f'touch {marker}; exec {sys.executable} "$@"')
        node = {
            "host": "alias",
            "user": getpass.getuser(),
            "port": ssh_env.sshd.port,
            "transport": transport,
            "python": str(ssh_env.work_directory / python),
            "runner_dir": str(ssh_env.root_directory / "runners"),
        }
        ssh_env.write_config(nodes={"n1": node})
        result = ssh_env.run_cli("run", "--nodes=n1", "--exec-line=echo $nodes", "--", "true")
    assert result.stdout == "alias\n" and marker.exists()
    assert list((ssh_env.root_directory / "runners").glob("n1-*"))
    commands = subprocess.getoutput(f"ps -ww -o args= --ppid {ssh_env.get_engine_pid()}")
    assert ("alias" in commands) == (transport == "openssh")


@cover_keys("", "history_days")
def test_history_days_expires_ended_jobs(cli_env):
    cli_env.write_config(history_days=1e-9)
    assert cli_env.submit_detached("run", "--", "true") == "1"
    wait_until(lambda: cli_env.run_cli_json("status") == [], "the job to expire")


@cover_keys("", "console")
@cover_keys("console", "theme", "refresh_rate", "keys", "encoding")
async def test_console_keys_change_the_console(tmp_path, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)
    engine = fake_engine.FakeEngine(tmp_path)
    for name, value in engine.state_directory.to_environ().items():
        monkeypatch.setenv(name, value)
    console = {"theme": "light", "refresh_rate": 0.5, "keys": {"cancel": "c"}, "encoding": "cp932"}
    text = fake_engine.DEFAULT_CONFIG_TEXT + tomli_w.dumps({"console": console})
    engine.state_directory.user_config_path.write_text(text)
    (tmp_path / "a.placement").write_bytes("FORMATID=0101\nA,n1;売上\n".encode("cp932"))
    async with console_driver.run_console(engine) as pilot:
        await console_driver.wait_for_text(pilot, "c Cancel")
        assert pilot.app.theme == "light"
        pilot.app.post_message(navigation.EditFile(str(tmp_path / "a.placement")))
        await console_driver.wait_for_text(pilot, "売上")
    assert {stream.request.interval_seconds for stream in engine.streams} == {2}
