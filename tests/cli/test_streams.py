"""Standard input, output and error: their settings, and what happens to them in failures."""

import os
import shlex
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.polling import wait_until
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.runner_processes import kill_processes, list_worker_pids

WAIT_FOR_GO = "until [ -e go ]; do sleep 0.03; done"


@pytest.fixture(scope="module")
def shared_env(tmp_path_factory):
    with CliEnvironment(tmp_path_factory.mktemp("streams")) as cli_env:
        cli_env.run_cli("engine", "start")
        yield cli_env


@pytest.fixture
def cli_env(shared_env, tmp_path):
    """Provide an empty working directory, with one engine for all local tests."""
    shared_env.change_work_directory(tmp_path / "work")
    return shared_env


def exchange_line(process, line):
    """Send `line` to a `run` of `cat`, and assert that it comes back."""
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    assert process.stdout.readline() == f"{line}\n"


def kill_runner(ssh_env, *, kills_supervisor):
    """Kill the workers of n1, once they are not in the middle of a write to a command's input."""
    (directory,) = ssh_env.sshd.home_directory.glob(".local/state/gridtui-runner/n1-*")
    (spool_path,) = directory.glob("*.spool")
    wait_until(lambda: not list(spool_path.glob("[0-9]*.data")))
    supervisor_pids = [ssh_env.get_runner_pid("n1")] if kills_supervisor else []
    kill_processes([*list_worker_pids(directory), *supervisor_pids])


def test_attempt_that_read_piped_input_is_not_repeated_without_stdin(cli_env):
    options = ["--retries", 2, "--retry-delay", 0, "--", "sh", "-c", "cat; exit 3"]
    result = cli_env.run_cli("run", *options, input="data\n", expected_exit_code=3)
    assert result.stdout == "data\n"
    assert "not retried, as it read piped input, which --stdin - would" in result.stderr
    job_id = cli_env.get_latest_job_id()
    assert cli_env.get_subjob_rows(job_id)["sh"].attempt_count == 1

    assert (
        f"rerun --stdin - {job_id}" in cli_env.run_cli("rerun", job_id, expected_exit_code=2).stderr
    )
    result = cli_env.run_cli("rerun", "--stdin", "-", job_id, input="again\n", expected_exit_code=3)
    assert result.stdout == "again\n"
    assert cli_env.get_subjob_rows(job_id)["sh"].attempt_count == 4


def test_rerun_warns_that_unread_piped_input_is_gone(cli_env):
    cli_env.run_cli("run", "--", "./count", input="data\n", expected_exit_code=1)
    cli_env.write_script("count", "wc -l")
    job_id = cli_env.get_latest_job_id()
    result = cli_env.run_cli("rerun", job_id)
    assert result.stdout == "0\n"
    assert f"warning: {job_id}: Its standard input was empty" in result.stderr


def test_retry_gets_unread_input_and_only_last_stdout_is_passed_on(cli_env):
    script = "[ -e failed ] && exec cat; touch failed; echo partial; echo problem >&2; exit 1"
    options = ["--retries", 1, "--retry-delay", 0, "--", "sh", "-c", script]
    result = cli_env.run_cli("run", *options, input="data\n")
    assert result.stdout == "data\n"
    assert "problem\n" in result.stderr


def test_hook_output_is_printed_if_the_command_wrote_no_stderr(cli_env):
    result = cli_env.run_cli("run", "--post-exec", "echo after", "--", "echo", "data")
    assert result.stdout == "data\n" and "after\n" in result.stderr


def test_hooks_and_end_program_do_not_mix_messages_into_stdout(cli_env):
    hooks = ["--pre-exec", "echo before", "--post-exec", 'wc -l < "$out"']
    result = cli_env.run_cli("run", *hooks, "--", "sh", "-c", "echo data; echo note >&2")
    assert result.stdout == "data\n"
    assert "before\nnote\n3\n" in result.stderr

    placement = cli_env.write_placement("D1,local")
    post = "echo merged; echo note >&2"
    result = cli_env.run_cli("grid", placement, "--post", post, "--", "true")
    assert result.stdout == "merged\n"
    assert "note\n" in result.stderr


def test_logs_chooses_stream_while_task_runs_and_after_it_ends(cli_env):
    process = cli_env.start_cli("run", "--", "sh", "-c", f"echo a; echo b >&2; {WAIT_FOR_GO}")
    assert process.stdout.readline() == "a\n"
    wait_until(lambda: process.stderr.readline() == "b\n")
    job_id = cli_env.get_latest_job_id()
    result = cli_env.run_cli("logs", job_id)
    assert (result.stdout, result.stderr) == ("a\n", "b\n")
    cli_env.write_file("go", "")
    assert process.wait() == 0
    outputs = [
        cli_env.run_cli("logs", *option, job_id).stdout
        for option in (["--stdout"], ["--stderr"], [])
    ]
    assert outputs == ["a\n", "b\n", "a\nb\n"]

    detached_id = cli_env.submit_detached("run", "--", "true")
    cli_env.wait_for_state(detached_id, "succeeded")
    assert (
        "set err" in cli_env.run_cli("logs", "--stderr", detached_id, expected_exit_code=2).stderr
    )


def test_job_file_sets_stdin_and_err_for_every_subjob(cli_env):
    (cli_env.work_directory / "job").mkdir()
    cli_env.write_file("job/input", "shared\n")
    cli_env.write_file(
        "job/array.toml",
        'kind = "array"\ncount = 2\ncommand = "cat; echo $GRIDTUI_INDEX >&2"\n'
        'stdin = "input"\nerr = "$name.err"\n',
    )
    cli_env.run_cli("submit", "job/array.toml")
    job_id = cli_env.get_latest_job_id()
    assert cli_env.run_cli("logs", "--stdout", job_id).stdout == "shared\nshared\n"
    assert cli_env.run_cli("logs", "--stderr", job_id).stdout == "0\n1\n"
    assert (
        cli_env.run_cli("logs", job_id).stderr == f"==> {job_id}.0 <==\n0\n==> {job_id}.1 <==\n1\n"
    )
    assert cli_env.read_lines("job/1.err") == ["1"]


def test_order_reads_stdin_file_that_earlier_order_wrote(cli_env):
    cli_env.write_file("data", "stale\n")
    cli_env.write_file(
        "flow.toml",
        'kind = "flow"\nnotation = "A > B"\n'
        '[orders.A]\ntype = "array"\ncount = 1\ncommand = "echo fresh > data"\n'
        '[orders.B]\ntype = "array"\ncount = 1\ncommand = "cat"\nstdin = "data"\n',
    )
    cli_env.run_cli("submit", "flow.toml")
    job_id = cli_env.get_latest_job_id()
    assert cli_env.run_cli("logs", job_id).stdout == "fresh\n"


def test_large_stdin_file_is_used_in_place_and_must_not_change(cli_env):
    earlier_paths = set(cli_env.state_directory.stdin_path.glob("*"))
    path = cli_env.write_file("large", "")
    os.truncate(path, 65 * 2**20)
    script = "wc -c; echo more >> large; exit 1"
    options = ["--stdin", "large", "--retries", 1, "--retry-delay", 0, "--", "sh", "-c", script]
    result = cli_env.run_cli("run", *options, expected_exit_code=1)
    assert f"Its standard input was not sent: {path}: It has changed" in result.stderr
    job_id = cli_env.get_latest_job_id()
    assert cli_env.run_cli("logs", "--attempt", 1, job_id).stdout == f"{65 * 2**20}\n"
    assert set(cli_env.state_directory.stdin_path.glob("*")) <= earlier_paths


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "--stdin", "absent", "--", "cat"], "absent cannot be read: No such file"),
        (["run", "--stdin", ".", "--", "cat"], "cannot be read: Is a directory"),
        (["array", "--stdin", "-", "--", "true"], "An array with no count cannot have stdin"),
        (["grid", "-", "--stdin", "-", "--", "cat"], "stdin must name a file"),
        (["run", "--shell", "bash", "--", "ls", "-l"], "needs the command as one string"),
    ],
)
def test_unusable_setting_is_rejected(cli_env, arguments, expected):
    result = cli_env.run_cli(*arguments, input="FORMATID=0101\nD1,local\n", expected_exit_code=2)
    assert expected in result.stderr


def test_python_output_is_unbuffered_unless_variable_is_set(cli_env):
    code = "import os, signal; print(1); os.kill(os.getpid(), signal.SIGKILL)"
    command = ["--", sys.executable, "-c", code]
    assert cli_env.run_cli("run", *command, expected_exit_code=137).stdout == "1\n"
    env = {"PYTHONUNBUFFERED": ""}
    assert cli_env.run_cli("run", *command, env=env, expected_exit_code=137).stdout == ""


def test_shell_setting_chooses_shell_of_command_string(cli_env):
    job = 'kind = "task"\ncommand = "./absent.sh | gzip > x.gz"\n'
    cli_env.write_file("plain.toml", job)
    cli_env.run_cli("submit", "plain.toml")
    cli_env.write_file("strict.toml", f'{job}shell = ["bash", "-o", "pipefail", "-c"]\n')
    cli_env.run_cli("submit", "strict.toml", expected_exit_code=127)
    cli_env.run_cli(
        "run", "--shell", "bash -o pipefail", "--", "exit 4 | true", expected_exit_code=4
    )


def test_deleted_output_directory_is_reported_in_summary_and_events(cli_env):
    cli_env.write_file("item", "")
    result = cli_env.run_cli("each", "--rep", "none", "item", "--", "sh", "-c", "rm -r gridtui-*")
    job_id = cli_env.get_latest_job_id()
    text = f"The output file {cli_env.work_directory}/gridtui-{job_id}/item.out was deleted"
    assert f"  warning: {job_id}.item: {text}" in result.stderr
    assert text in cli_env.run_cli("events", job_id).stdout


def test_unwritable_stdout_is_an_error(cli_env):
    run = shlex.join([GRIDTUI_EXECUTABLE, "run", "--", "echo", "data"])
    for redirection, cause in ((">&-", "Bad file descriptor"), (">/dev/full", "No space left")):
        options = {"env": cli_env.env, "cwd": cli_env.work_directory, "text": True}
        result = subprocess.run(
            f"{run} {redirection} </dev/null", shell=True, stderr=subprocess.PIPE, **options
        )
        assert result.returncode == 1
        assert cause in result.stderr
        assert "Traceback" not in result.stderr


def test_socket_as_stdin_is_consumed_only_when_read(cli_env):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"data\n")
        ours.shutdown(socket.SHUT_WR)
        cli_env.run_cli("run", "--", "sleep", "0.3", stdin=theirs)
        assert cli_env.run_cli("run", "--", "cat", stdin=theirs).stdout == "data\n"


def test_terminal_input_is_forwarded_only_in_foreground(cli_env):
    argv = ["env", "PS1=ready> ", "bash", "--norc", "--noediting", "-i"]
    with PseudoTerminal(argv, cli_env.env, cli_env.work_directory, (200, 40)) as terminal:
        script = "echo go$((1+1)); while read x; do echo got-$x; done"
        terminal.press_keys(f"{GRIDTUI_EXECUTABLE} run -- sh -c '{script}' &\n")
        terminal.wait_for_text("go2")
        terminal.press_keys("sleep 0.5\necho shell$((2+2)); jobs\n")
        terminal.wait_for_text("shell4")
        terminal.wait_for_text("Running")
        terminal.press_keys("fg\nline\n")
        terminal.wait_for_text("got-line")
        terminal.press_keys("\x04")
        terminal.wait_for_text("succeeded")
    job_id = cli_env.get_latest_job_id()
    assert cli_env.read_lines(f"gridtui-{job_id}/sh.out") == ["go2", "got-line"]


def test_interrupt_cancels_task_that_waits_for_input(cli_env):
    process = cli_env.start_cli("run", "--", "cat")
    exchange_line(process, "first")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 3
    job_id = cli_env.get_latest_job_id()
    assert cli_env.get_subjob_states(job_id) == {"cat": "cancelled"}


def test_input_and_output_continue_after_connection_engine_and_runner_are_lost(ssh_env):
    process = ssh_env.start_cli("run", "--nodes", "n1", "--", "sh", "-c", "cat; echo done >&2")
    exchange_line(process, "first")
    ssh_env.sshd.kill_sessions()
    exchange_line(process, "after the connection")
    ssh_env.kill_engine()
    exchange_line(process, "after the engine")
    kill_runner(ssh_env, kills_supervisor=False)
    exchange_line(process, "after the worker")
    process.stdin.close()
    assert process.stdout.read() == ""
    assert process.wait() == 0
    assert "done\n" in process.stderr.read()
    process.stdin = None


def test_command_keeps_its_streams_when_all_runner_processes_are_killed(ssh_env):
    process = ssh_env.start_cli("run", "--nodes", "n1", "--", "sh", "-c", "echo note >&2; cat")
    exchange_line(process, "first")
    kill_runner(ssh_env, kills_supervisor=True)
    exchange_line(process, "second")
    assert process.communicate("last\n")[0] == "last\n"
    assert ssh_env.read_lines("gridtui-1/sh.out") == ["first", "second", "last", "note"]


def test_partial_input_fails_task_when_its_client_is_killed(cli_env):
    process = cli_env.start_cli("run", "--", "cat")
    exchange_line(process, "first")
    process.kill()
    job_id = cli_env.get_latest_job_id()
    cli_env.wait_for_state(job_id, "failed")
    assert "Its standard input is incomplete" in cli_env.get_subjob_rows(job_id)["cat"].reason


def test_task_that_got_no_input_continues_when_its_client_is_killed(cli_env):
    process = cli_env.start_cli("run", "--", "sh", "-c", "echo started; wc -c")
    assert process.stdout.readline() == "started\n"
    process.kill()
    job_id = cli_env.get_latest_job_id()
    cli_env.wait_for_state(job_id, "succeeded")
    assert (
        f"warning: {job_id}: Its standard input was empty" in cli_env.run_cli("wait", job_id).stderr
    )


def test_logs_reads_shared_file_here_while_its_node_is_down(ssh_env):
    script = f"echo $1; {WAIT_FOR_GO}"
    ssh_env.write_config(nodes={"n1": {"slots": 2}})
    ssh_env.run_cli("run", "--nodes", "n1", "--", "echo", "ended")
    ssh_env.submit_detached("run", "--nodes", "n1", "--", "sh", "-c", script, "sh", "live")
    wait_until(lambda: ssh_env.run_cli("logs", 2).stdout)
    ssh_env.sshd.stop()
    ssh_env.wait_for_state(2, "unknown")
    assert [ssh_env.run_cli("logs", job_id).stdout for job_id in (1, 2)] == ["ended\n", "live\n"]

    other_path = ssh_env.write_file("other", "another file\n")
    other_path.replace(ssh_env.work_directory / "gridtui-1/echo.out")
    assert "n1 is unreachable" in ssh_env.run_cli("logs", 1, expected_exit_code=1).stderr
