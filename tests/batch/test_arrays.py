"""Array jobs that run without a batch scheduler."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.array_scripts import (
    BLOCKING_SCRIPT,
    TWO_ROUNDS_EXPECTED_LINES,
    TWO_ROUNDS_SCRIPT,
)
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment, wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.ssh_server import SshServer

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_configs" / "array"


@pytest.fixture(autouse=True)
def configure_local_slots(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 8}})


def test_qsubarray_runs_rounds_in_order_and_passes_command_options_unchanged(cli_env):
    program = cli_env.write_script("client", TWO_ROUNDS_SCRIPT + 'echo "$@"')
    qsubarray = Path(GRIDTUI_EXECUTABLE).with_name("qsubarray")
    command = [qsubarray, "--th:x=1", "--name", "--th:y", program, "--th:g"]
    result = subprocess.run(
        command, cwd=cli_env.work_directory, env=cli_env.env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("has no effect") == 1
    assert sorted(cli_env.read_lines("ran")) == TWO_ROUNDS_EXPECTED_LINES
    assert cli_env.run_cli("logs", "1.r2:1").stdout.endswith("--th:g\n")


def test_array_runs_on_ssh_nodes(tmp_path):
    with SshServer(tmp_path / "sshd") as sshd, CliEnvironment(tmp_path / "remote", sshd) as cli_env:
        cli_env.run_cli(
            "array", "--nodes", "n[1-2]", cli_env.write_script("client", TWO_ROUNDS_SCRIPT)
        )
        assert sorted(cli_env.read_lines("ran")) == TWO_ROUNDS_EXPECTED_LINES
        assert cli_env.get_subjob_rows(1)["r1:0"].node_name in ("n1", "n2")


def test_failed_task_blocks_later_rounds_until_rerun(cli_env):
    program = cli_env.write_script(
        "client", '[ "$GRIDTUI_ID" != 1.r1:3 ] || [ -e fixed ] || exit 3' + TWO_ROUNDS_SCRIPT
    )
    cli_env.run_cli("array", program, expected_exit_code=1)
    assert cli_env.get_subjob_states(1)["r2:0"] == "skipped"
    cli_env.write_file("fixed", "")
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("rerun", "1.r1:3")
    assert sorted(cli_env.read_lines("ran")) == TWO_ROUNDS_EXPECTED_LINES


def test_independent_rounds_start_together_and_empty_round_is_omitted(cli_env):
    announce = "for n in 1 0 2; do echo TUTHPCLIB4D:submit:$n; done"
    program = cli_env.write_script(
        "client", f'{announce}\n[ "$GRIDTUI_INDEX" ] || exit 0{BLOCKING_SCRIPT}'
    )
    job_id = cli_env.submit_detached("array", "--independent-rounds", program)
    wait_until(lambda: len(cli_env.read_lines("began")) == 3)
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    assert list(cli_env.get_subjob_rows(job_id)) == ["probe", "r1:0", "r3:0", "r3:1"]


@pytest.mark.parametrize(
    ("body", "expected_error"),
    [
        ("echo TUTHPCLIB4D:submit:3; exit 4", "exit status 4"),
        ("", "printed no line"),
        ("echo TUTHPCLIB4D:submit:many", "TUTHPCLIB4D:submit:many"),
        ("echo TUTHPCLIB4D:submit:1000001", "1,000,000 tasks"),
    ],
)
def test_failed_probe_starts_no_task_and_prints_its_output(cli_env, body, expected_error):
    program = cli_env.write_script("client", f"echo probe-stdout; echo probe-stderr >&2; {body}")
    result = cli_env.run_cli("array", program, expected_exit_code=1)
    assert all(text in result.stderr for text in (expected_error, "probe-stdout", "probe-stderr"))
    assert list(cli_env.get_subjob_rows(1)) == ["probe"]


@pytest.mark.parametrize("options", [["--th:g=2", "--th:m=1"], ["--th:p=4"]])
def test_max_jobs_and_cpus_limit_running_tasks(cli_env, options):
    job_id = cli_env.submit_detached(
        "array", "--count", 5, *options, cli_env.write_script("task", BLOCKING_SCRIPT)
    )
    wait_until(lambda: len(cli_env.read_lines("began")) == 2)
    assert list(cli_env.get_subjob_states(job_id).values()).count("queued") == 3
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    assert sorted(cli_env.read_lines("finished")) == list("01234")


def test_array_runs_as_order_of_flow(cli_env):
    orders = '{"a": {"type": "array", "command": ["./client"]}, "sum": {"class": "sum.sh"}}'
    cli_env.write_script("client", TWO_ROUNDS_SCRIPT)
    cli_env.write_script("sum.sh", "wc -l < ran > total")
    cli_env.run_cli("flow", "a>sum", "--orders", orders)
    assert cli_env.read_lines("total") == ["7"]
    assert "a/r2:1" in cli_env.get_subjob_rows(1)


def test_large_announced_array_warns_and_omits_output_files(cli_env):
    process = cli_env.start_cli(
        "array", cli_env.write_script("client", "echo TUTHPCLIB4D:submit:10001")
    )
    assert any("over 10,000 subjobs" in line for line in process.stderr)
    cli_env.wait_for_state("1.0", "succeeded")
    cli_env.run_cli("cancel", 1)
    cli_env.run_cli("wait", 1, expected_exit_code=3)
    assert not (cli_env.work_directory / "gridtui-1/000/0.out").exists()


def test_log_directory_expands_tilde_without_shell(cli_env):
    cli_env.run_cli("array", "--th:logdir=~/logs", "--count", 1, "echo", "hello")
    assert (cli_env.root_directory / "logs/1.0.out").read_text() == "hello\n"


def test_non_boolean_show_option_is_rejected(cli_env):
    stderr = cli_env.run_cli("array", "--th:show=maybe", "true", expected_exit_code=2).stderr
    assert "--th:show=maybe must be true or false" in stderr


@pytest.mark.parametrize("options", [[], ["--fetch", "*"]])
def test_log_directory_receives_output_and_is_not_expanded_as_template(cli_env, options):
    cli_env.run_cli("array", "--th:logdir=a$b$job", *options, "--count", 1, "echo", "hello")
    assert cli_env.read_lines("a$b$job/1.0.out") == ["hello"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--count", "1000001"], "at most 1,000,000"),
        (["--th:g=-1"], "--group-size"),
        (["--th:g"], "needs a value"),
        (["--th:w=soon"], "Walltime must be"),
        (["--th:q=a b"], "--partition"),
        (["--th:a=12"], "does not go to a scheduler"),
        (["--nodes", "a", "--scheduler", "slurm"], "not both"),
        (["--cpus", "9"], "can never start"),
    ],
)
def test_invalid_options_are_rejected(cli_env, options, expected_error):
    assert expected_error in cli_env.run_cli("array", *options, "true", expected_exit_code=2).stderr


def test_array_samples_run(cli_env):
    shutil.copytree(SAMPLE_DIRECTORY, cli_env.work_directory, dirs_exist_ok=True)
    cli_env.run_cli("array", "./squares.sh", 4)
    assert "3 squared is 9" in cli_env.run_cli("logs", "1.3").stdout
    cli_env.env["PATH"] = f"{Path(GRIDTUI_EXECUTABLE).parent}:{cli_env.env['PATH']}"
    cli_env.run_cli("submit", "primes.toml")
    assert "9592 primes" in cli_env.run_cli("logs", "2.r2:0").stdout
    compiler = require_prerequisite(shutil.which("cc"), "a C compiler")
    subprocess.run([compiler, "-o", "collatz", "collatz.c"], cwd=cli_env.work_directory, check=True)
    cli_env.run_cli("array", "./collatz")
    assert "6171 takes 261 steps" in cli_env.run_cli("logs", "3.0").stdout
