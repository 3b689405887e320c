"""Signalling, suspending and resuming an attempt on its runner."""

import os
import signal
import time

import pytest

from gridtui.runner.journal_records import NEVER_SUSPENDED, ProcessRecord
from gridtui.runner.shared.control_messages import SignalRequest, SignalResponse, SuspendRequest
from gridtui.runner.shared.protocol import AttemptProgress, AttemptResult, CancelRequest
from tests.runner.test_process_failures import build_gated_script, kill_processes_of_runner
from tests.support.polling import wait_until
from tests.support.process_control import (
    PROCESS_TREE_SCRIPT,
    list_stopped_flags,
    wait_for_tree_pids,
    wait_until_continued,
    wait_until_stopped,
)


def start_process_tree(runner):
    attempt_id = runner.start_attempt(PROCESS_TREE_SCRIPT, subjob_id="1", cancel_wait_seconds=60)
    return attempt_id, wait_for_tree_pids(runner.work_directory, "1")


def send_signal(runner, attempt_id, signal_name):
    runner.connection.send_messages(SignalRequest(attempt_id, "token", signal_name))
    return runner.connection.expect_message(SignalResponse).error_message


def suspend_attempt(runner, attempt_id):
    runner.connection.send_messages(SuspendRequest(attempt_id, is_suspended=True))
    runner.connection.expect_message(AttemptProgress, is_suspended=True)


def is_suspension_or_result(message):
    return isinstance(message, AttemptResult) or getattr(message, "is_suspended", False)


@pytest.mark.parametrize("victims", ["worker", "supervisor", "both"])
def test_suspension_survives_a_killed_runner_process(runner, victims):
    attempt_id, pids = start_process_tree(runner)
    suspend_attempt(runner, attempt_id)
    wait_until_stopped(pids)
    kill_processes_of_runner(runner, victims)
    runner.connection.expect_message(AttemptProgress, is_suspended=True)
    assert all(list_stopped_flags(pids))
    runner.connection.send_messages(SuspendRequest(attempt_id, is_suspended=False))
    wait_until_continued(pids)


def test_cancel_of_a_suspended_attempt_runs_its_signal_handlers(runner):
    attempt_id, pids = start_process_tree(runner)
    suspend_attempt(runner, attempt_id)
    wait_until_stopped(pids)
    os.kill(pids[1], signal.SIGCONT)
    wait_until_stopped(pids)
    assert send_signal(runner, attempt_id, "SIGUSR1") == ""
    assert all(list_stopped_flags(pids))
    runner.connection.send_messages(CancelRequest(attempt_id, "Cancelled", is_immediate=False))
    result = runner.wait_for_attempt_end(attempt_id)
    assert (result.end_reason, result.exit_status) == ("cancelled", 0)
    assert (runner.work_directory / "1.signals").read_text().split() == ["USR1", "TERM"]


def test_time_limit_pauses_from_the_launch_if_requested_during_pre_exec(runner):
    hooks = {"pre_exec": build_gated_script("pre_exec")}
    attempt_id = runner.start_attempt("sleep 600", hooks=hooks, time_limit_seconds=0.3)
    runner.wait_for_pid_file("pre_exec")
    runner.connection.send_messages(SuspendRequest(attempt_id, is_suspended=True))
    assert send_signal(runner, attempt_id, "SIGKILL") == "its command is not running"
    (runner.work_directory / "pre_exec.go").touch()
    # If the machine stalls during the launch, the limit passes before the suspension begins.
    while not any(map(is_suspension_or_result, runner.connection.received_messages)):
        runner.connection.receive_messages()
    past_limit_at = time.monotonic() + 0.6
    wait_until(lambda: time.monotonic() > past_limit_at)
    runner.connection.send_messages(SuspendRequest(attempt_id, is_suspended=False))
    result = runner.wait_for_attempt_end(attempt_id)
    assert result.end_reason == "timed_out"
    offsets = {name: offset for name, offset, _ in result.trace.timeline}
    suspended_seconds = offsets["resumed"] - offsets["suspended"]
    assert offsets["SIGTERM"] - offsets["command"] > suspended_seconds + 0.15
    assert send_signal(runner, attempt_id, "SIGUSR1") == "its command is not running"


def test_deadline_moves_by_the_suspended_time(monkeypatch):
    record = ProcessRecord("command", launched_at=100, min_uptime_seconds=0)
    monkeypatch.setattr(time, "monotonic", lambda: 104)
    suspension = NEVER_SUSPENDED.begin_period()
    monkeypatch.setattr(time, "monotonic", lambda: 150)
    assert record.get_deadline(10, suspension) == 156
    suspension = suspension.end_period()
    monkeypatch.setattr(time, "monotonic", lambda: 155)
    assert record.get_deadline(10, suspension) == 156
