"""Sweeps through the command line."""

import json

from tests.support.manual_examples import REPOSITORY_ROOT

SPECIAL_VALUE = "'\"$(touch ran)\n\udcff"


def test_values_reach_ssh_node_and_failures_name_shared_value(ssh_env):
    script = 'printf %s {x} > "value-{n}-{m}"; test {n} = 1'
    params = ["--param", f"x={SPECIAL_VALUE}", "--param", "n=1..2", "--param", "m=a,b"]
    result = ssh_env.run_cli(
        "sweep", "--nodes", "n1", *params, "--", "sh", "-c", script, expected_exit_code=1
    )
    assert "; all have n=2\n" in result.stderr
    assert (ssh_env.work_directory / "value-2-b").read_bytes() == b"'\"$(touch ran)\n\xff"
    assert not (ssh_env.work_directory / "ran").exists()


def test_sweep_runs_from_sample_and_as_order_of_flow(cli_env):
    cli_env.write_file(
        "j.toml", (REPOSITORY_ROOT / "sample_configs/sweep/interest.toml").read_text()
    )
    cli_env.run_cli("submit", "j.toml")
    assert cli_env.read_lines("gridtui-1/rate=0.10,years=20.out") == ["6727.50"]
    assert cli_env.run_cli_json("status", 1)["subjobs"][3]["params"] == {
        "rate": "0.10",
        "years": "10",
    }
    orders = {
        "A": {"type": "sweep", "params": {"n": [1, 2]}, "command": "echo {n} > {n}"},
        "B": {"type": "sweep", "commands": "commands"},
    }
    cli_env.write_file("commands", "# comment\r\ncat 1 2 > both\r\n")
    cli_env.write_file("j.flow", f"A>B {json.dumps(orders)}")
    cli_env.run_cli("flow", "j.flow")
    assert cli_env.read_lines("both") == ["1", "2"]
