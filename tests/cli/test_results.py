"""The `results` command, and `report --json`."""

import csv
import io
import json

from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal


def test_values_of_every_ended_subjob_are_printed_safely_after_a_restart(ssh_env):
    cli_env = ssh_env
    script = cli_env.write_script(
        "work",
        """printf 'loss=-0.%s\\nn==1+1\\ntext=\\033[2J\\377,"\\n' $1 > "$GRIDTUI_OUTPUT"
        [ $1 = 1 ] || printf 'large=%70000s\\n' x >> "$GRIDTUI_OUTPUT"
        exit $(($1 - 1))""",
    )
    options = "--nodes", "n1", "--post-exec", 'echo hook=ran >> "$GRIDTUI_OUTPUT"'
    parameters = "--param", "state=on", "--param", "n=1,2"
    cli_env.run_cli("sweep", *options, *parameters, "--", script, "{n}", expected_exit_code=1)
    assert not list(cli_env.sshd.home_directory.rglob("*.outputs"))
    cli_env.kill_engine()

    result = cli_env.run_cli("results", "last", "--json")
    assert (
        '1 value over the limit of 64 KiB, or of 2 MiB for a subjob, such as "large"'
        in result.stderr
    )
    _, row = json.loads(result.stdout)
    assert row.pop("time") > 0 and row.pop("cpu_time") >= 0
    del row["peak_memory"]
    assert row == {
        "name": "state=on,n=2",
        "state": "failed",
        "node": "n1",
        "status": 1,
        "param_state": "on",
        "n": "2",
        "loss": "-0.2",
        "output_n": "=1+1",
        "text": '\x1b[2J\udcff,"',
        "hook": "ran",
        "large": None,
    }
    header, first, _ = csv.reader(io.StringIO(cli_env.run_cli("results", 1, "--csv").stdout))
    assert header[:7] == ["name", "state", "node", "status", "time", "cpu_time", "peak_memory"]
    assert first[7:] == ["on", "1", "-0.1", "'=1+1", '\x1b[2J\udcff,"', "ran", ""]
    assert '=1+1      \\x1b[2J\\xff,"  ran   -' in cli_env.run_cli("results", 1).stdout
    command = [GRIDTUI_EXECUTABLE, "results", "--csv", "1"]
    with PseudoTerminal(command, cli_env.env, cli_env.work_directory, (200, 24)) as terminal:
        terminal.wait_for_text('\'=1+1,"\\x1b[2J\\xff,""",ran,')

    _, report = cli_env.run_cli_json("report", 1)
    assert (report["id"], report["command"]) == ("1.state=on,n=2", ["./work", "2"])
    assert (report["status"], report["nodes"], report["attempt"]) == (1, {"n1": 1}, 1)
    assert (
        f"Work time: {report['work_time']:.3f} s" in cli_env.run_cli("report", report["id"]).stdout
    )

    # The values of an earlier attempt must not pass for those of the one that is pending.
    cli_env.run_cli("nodes", "drain", "n1")
    cli_env.run_cli("rerun", "--detach", 1)
    _, row = cli_env.run_cli_json("results", 1)
    assert (row["status"], row["time"], row["loss"]) == (None, None, None)


def test_every_kind_of_job_has_results(cli_env):
    script = cli_env.write_script("work", 'echo "id=$GRIDTUI_ID" > "$GRIDTUI_OUTPUT"; echo text')
    cli_env.write_file("lines", "a\nb\n")
    placement = cli_env.write_placement("A,local")
    orders = json.dumps({"a": {"class": "work"}, "b": {"class": "work"}})
    commands_by_names = {
        "work": ["run", "--", script],
        "lines": ["each", "lines", "--send", "work", "--", script],
        "0 1": ["array", "--local", "--count", 2, script],
        "0": ["split", "--parts", 1, "lines", "--", script],
        "A end-program": ["grid", placement, "--post", script, "--", script],
        "a b": ["flow", "a>b(a:_result:text)", "--orders", orders],
    }
    for job_id, (names, command) in enumerate(commands_by_names.items(), 1):
        cli_env.run_cli(*command)
        rows = cli_env.run_cli_json("results", job_id)
        assert [row["name"] for row in rows] == names.split()
        assert [list(row.items())[7:] for row in rows] == [
            [("id", subjob.id)] for subjob in cli_env.get_subjob_rows(job_id).values()
        ]
