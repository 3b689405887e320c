"""`logs` and `report` for a job with several subjobs."""

import re
import subprocess

import pytest

from tests.support.cli_environment import CliEnvironment, wait_until


def test_logs_prints_every_subjob_output_in_order_regardless_of_size(cli_env):
    script = "[ $GRIDTUI_INDEX != 70 ] || seq 100000; echo $GRIDTUI_INDEX"
    cli_env.run_cli("array", "--local", "--count=130", "sh", "-c", script)
    outputs = [
        (cli_env.work_directory / f"gridtui-1/{index}.out").read_text() for index in range(130)
    ]
    output = cli_env.start_cli("logs", "1", stderr=subprocess.STDOUT).stdout.read()
    assert output == "".join(f"==> 1.{n} <==\n{text}" for n, text in enumerate(outputs))


@pytest.mark.parametrize("options", [[], ["--follow"], ["--attempt=1"]])
def test_missing_output_does_not_hide_other_outputs(cli_env, options):
    cli_env.run_cli("array", "--local", "--count=4", "printenv", "GRIDTUI_INDEX")
    (cli_env.work_directory / "gridtui-1/1.out").unlink()
    result = cli_env.run_cli("logs", *options, "1", expected_exit_code=1)
    assert result.stdout == "0\n2\n3\n"
    assert re.search(r"1\.1 <==\nThe output cannot be read.*1\.out: No such file", result.stderr)
    assert result.stderr.endswith("1 of 4 outputs could not be read.\n")


def test_unreachable_node_is_not_retried_per_output_and_hides_no_other_output(cli_env):
    connection_log = cli_env.work_directory / "connections"
    broken_python = cli_env.work_directory / cli_env.write_script(
        "broken", f"echo >> {connection_log}; exit 1"
    )
    local_node = {"transport": "local"}
    cli_env.write_config(nodes={"near": local_node, "far": local_node})
    placement = cli_env.write_placement(*(f"F{n},far" for n in range(640)), "N,near")
    cli_env.run_cli("grid", placement, "--", "printenv", "UGPSM_DATAID")
    cli_env.write_config(
        nodes={"near": local_node, "far": local_node | {"python": str(broken_python)}}
    )
    cli_env.run_cli("engine", "stop")
    for path in cli_env.work_directory.glob("gridtui-1/F*.out"):
        path.unlink()  # as if the far node had its own file system
    result = cli_env.run_cli("logs", "1", expected_exit_code=1)
    assert result.stdout == "N\n" and result.stderr.count("far is unreachable") == 640
    assert len(cli_env.read_lines("connections")) <= 2


def test_heading_starts_new_line_and_output_is_unchanged(cli_env):
    cli_env.run_cli("array", "--local", "--count=2", "printf", "x")
    output = cli_env.start_cli("logs", "1", stderr=subprocess.STDOUT).stdout.read()
    assert output == "==> 1.0 <==\nx\n==> 1.1 <==\nx"
    assert cli_env.run_cli("logs", "1").stdout == "xx"


def test_follow_prints_ended_subjobs_and_waits_for_rest(cli_env):
    wait_script = "[ $GRIDTUI_INDEX != 1 ] || until [ -e go ]; do sleep 0.02; done"
    job_id = cli_env.submit_detached(
        "array", "--local", "--count=3", "sh", "-c", f"{wait_script}; echo $GRIDTUI_INDEX"
    )
    wait_until(lambda: cli_env.get_subjob_states(job_id)["0"] == "succeeded")
    follower = cli_env.start_cli("logs", "-f", job_id)
    assert follower.stdout.readline() == "0\n"
    cli_env.write_file("go", "")
    assert (follower.stdout.read(), follower.wait()) == ("1\n2\n", 0)


def test_logs_reports_job_without_output_files(cli_env):
    cli_env.run_cli("array", "--local", "--count=2", "--out=none", "true")
    assert "No subjob of 1 has an output file" in cli_env.run_cli("logs", "1").stderr


@pytest.mark.parametrize("command", ["logs", "report"])
def test_attempt_option_selects_subjobs_with_that_attempt(cli_env, command):
    cli_env.run_cli("array", "--local", "--count=3", "true")
    cli_env.run_cli("rerun", "1.1")
    result = cli_env.run_cli(command, "--attempt=2", "1")
    assert re.findall("==> (.*) <==", result.stdout + result.stderr) == ["1.1"]
    for target_id, expected_error in {
        "1": "No subjob of 1 has had 3",
        "1.1": "1.1 has had 2",
    }.items():
        assert (
            expected_error
            in cli_env.run_cli(command, "--attempt=3", target_id, expected_exit_code=2).stderr
        )


def test_job_report_concatenates_reports_of_ended_subjobs(cli_env):
    cli_env.run_cli("grid", "--local", cli_env.write_placement("A,n", "B,n"), "--", "true")
    cli_env.run_cli("nodes", "drain", "local")
    report_a, report_b = (cli_env.run_cli("report", f"1.{name}").stdout for name in "AB")
    assert report_a == (cli_env.work_directory / "gridtui-1/A.rep").read_text()
    assert (
        cli_env.run_cli("report", "1").stdout == f"==> 1.A <==\n{report_a}==> 1.B <==\n{report_b}"
    )
    queued_job_id = cli_env.submit_detached("run", "--", "true")
    assert (
        "no attempt has ended"
        in cli_env.run_cli("report", queued_job_id, expected_exit_code=1).stderr
    )


def test_last_report_of_paged_job_has_heading(cli_env):
    cli_env.run_cli("array", "--local", "--count=1001", "true")
    headings = re.findall("==> (.*) <==", cli_env.run_cli("report", "1").stdout)
    assert headings == [f"1.{n}" for n in range(1001)]


def test_program_output_is_kept_in_state_directory_with_dollar_sign(tmp_path):
    with CliEnvironment(tmp_path / "HOST$job$x") as cli_env:
        end_program = cli_env.write_script("end", "echo over")
        cli_env.run_cli(
            "grid",
            "--local",
            "--out=none",
            "--post",
            end_program,
            cli_env.write_placement("A,a"),
            "--",
            "true",
        )
        assert cli_env.run_cli("logs", "1").stdout == "over\n"
