"""Cancels and time limits, and the termination of the processes that an attempt leaves."""

import os
import signal
from pathlib import Path

import pytest

from gridtui.runner.shared.protocol import AttemptProgress, CancelRequest, UserMessage
from tests.support.cli_environment import is_process_alive, wait_until
from tests.support.runner_harness import summarize_result

IGNORE_SIGTERM = """sh -c 'trap "" TERM; echo $$ > {0}; exec sleep 100'"""
DETACH_PREFIXES = ["", "setsid", "env -i", "env -i setsid"]


def build_orphan_command(prefix, pid_file="pid"):
    """Return a command that exits after it starts an orphan that ignores SIGTERM."""
    orphan = IGNORE_SIGTERM.format(pid_file)
    return f"({prefix} {orphan} &); until [ -s {pid_file} ]; do sleep 0.01; done"


def send_cancel(runner, attempt_id, is_immediate=False):
    runner.connection.send_messages(CancelRequest(attempt_id, "Cancelled by alice", is_immediate))


def test_command_that_exits_zero_on_sigterm_is_still_cancelled(runner):
    command = "trap 'exit 0' TERM; echo $$ > pid; while :; do sleep 0.01; done 2>&-"
    attempt_id = runner.start_attempt(command, hooks={"kill_script": "echo $special"})
    runner.wait_for_pid_file("pid")
    send_cancel(runner, attempt_id)
    result = runner.wait_for_attempt_end(attempt_id)
    assert summarize_result(result) == ("cancelled", "Cancelled by alice", 0)
    assert Path(result.trace.output_path).read_text() == "Cancelled by alice\n"


@pytest.mark.parametrize("prefix", DETACH_PREFIXES)
def test_cancel_sends_sigkill_to_all_processes_after_timeout(runner, prefix):
    command = f"{build_orphan_command(prefix)}; {prefix} {IGNORE_SIGTERM.format('child')} & wait"
    attempt_id = runner.start_attempt(command, cancel_wait_seconds=0.05)
    pids = [runner.wait_for_pid_file("pid"), runner.wait_for_pid_file("child")]
    send_cancel(runner, attempt_id)
    result = runner.wait_for_attempt_end(attempt_id)
    assert not any(map(is_process_alive, pids))
    assert [event for event, _, _ in result.trace.timeline if "SIG" in event] == [
        "SIGTERM",
        "SIGKILL",
    ]


def test_immediate_cancel_skips_the_timeout(runner):
    attempt_id = runner.start_attempt("exec " + IGNORE_SIGTERM.format("pid"))
    pid = runner.wait_for_pid_file("pid")
    send_cancel(runner, attempt_id)
    progress = runner.connection.expect_message(AttemptProgress, phase="terminating")
    assert 0 < progress.kill_delay_seconds <= 60
    assert is_process_alive(pid)
    send_cancel(runner, attempt_id, is_immediate=True)
    assert runner.wait_for_attempt_end(attempt_id).signal_number == signal.SIGKILL


def test_stopped_process_is_resumed_to_handle_sigterm(runner):
    attempt_id = runner.start_attempt("trap 'exit 5' TERM; echo $$ > pid; kill -STOP $$; sleep 100")
    stat_path = Path(f"/proc/{runner.wait_for_pid_file('pid')}/stat")
    wait_until(lambda: ") T " in stat_path.read_text())
    send_cancel(runner, attempt_id)
    assert runner.wait_for_attempt_end(attempt_id).exit_status == 5


def test_cancel_during_pre_exec_skips_the_command(runner):
    hook = "trap 'exit 0' TERM; echo $$ > pid; while :; do sleep 0.01; done"
    attempt_id = runner.start_attempt("touch ran", hooks={"pre_exec": hook})
    runner.wait_for_pid_file("pid")
    send_cancel(runner, attempt_id)
    assert summarize_result(runner.wait_for_attempt_end(attempt_id)) == (
        "cancelled",
        "Cancelled by alice",
        None,
    )
    assert not (runner.work_directory / "ran").exists()


@pytest.mark.parametrize("is_immediate", [False, True])
def test_cancel_during_post_exec_kills_the_hook_and_keeps_the_result(runner, is_immediate):
    hooks = {"post_exec": IGNORE_SIGTERM.format("pid")}
    attempt_id = runner.start_attempt(
        "exit 2", hooks=hooks, cancel_wait_seconds=60 if is_immediate else 0.05
    )
    pid = runner.wait_for_pid_file("pid")
    send_cancel(runner, attempt_id, is_immediate)
    assert summarize_result(runner.wait_for_attempt_end(attempt_id)) == ("exited", "", 2)
    assert runner.connection.expect_message(UserMessage).text == "post_exec failed: cancelled"
    assert not is_process_alive(pid)


def test_time_limit_applies_while_disconnected(runner):
    attempt_id = runner.start_attempt(
        "sleep 100", time_limit_seconds=0.2, hooks={"post_exec": "echo $$ > pid"}
    )
    runner.connection.wait_until_processed()
    runner.connection.close()
    runner.wait_for_pid_file("pid")
    runner.connect_runner()
    assert summarize_result(runner.wait_for_attempt_end(attempt_id)) == (
        "timed_out",
        "Time limit exceeded",
        143,
    )


@pytest.mark.parametrize("prefix", DETACH_PREFIXES)
def test_orphans_are_terminated_when_the_command_exits(runner, prefix):
    assert summarize_result(
        runner.run_attempt(build_orphan_command(prefix), cancel_wait_seconds=0.05)
    ) == ("exited", "", 0)
    assert not is_process_alive(runner.wait_for_pid_file("pid"))


@pytest.mark.parametrize("prefix", DETACH_PREFIXES)
def test_orphan_of_another_attempt_is_not_terminated(runner, prefix):
    owner_id = runner.start_attempt(f"{build_orphan_command(prefix)}; sleep 100")
    pid = runner.wait_for_pid_file("pid")
    runner.run_attempt("true", cancel_wait_seconds=0)
    assert is_process_alive(pid)
    send_cancel(runner, owner_id, is_immediate=True)
    runner.wait_for_attempt_end(owner_id)
    assert not is_process_alive(pid)


@pytest.mark.parametrize("prefix", DETACH_PREFIXES)
def test_keep_background_process_survives_later_attempts(runner, prefix):
    runner.run_attempt(build_orphan_command(prefix), keep_background=True)
    pid = runner.wait_for_pid_file("pid")
    runner.run_attempt("true", cancel_wait_seconds=0)
    assert is_process_alive(pid)
    os.kill(pid, signal.SIGKILL)


def test_cancel_terminates_processes_despite_keep_background(runner):
    attempt_id = runner.start_attempt(
        f"{build_orphan_command('setsid')}; sleep 100", keep_background=True
    )
    pid = runner.wait_for_pid_file("pid")
    send_cancel(runner, attempt_id, is_immediate=True)
    runner.wait_for_attempt_end(attempt_id)
    assert not is_process_alive(pid)
