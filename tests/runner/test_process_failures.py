"""Attempts across the death of their worker, of the supervisor, or of both."""

import contextlib
import os
import random
import re
import signal
from pathlib import Path

import pytest

from gridtui.runner.journal import read_journal
from gridtui.runner.shared.protocol import (
    AttemptProgress,
    AttemptResult,
    CancelRequest,
    PrefetchLimit,
    UserMessage,
)
from tests.support.cli_environment import is_process_alive, wait_until
from tests.support.runner_harness import summarize_result
from tests.support.runner_processes import kill_processes


def build_gated_script(name, exit_status=0):
    """Return a script that logs `name`, writes its pid to `name`, and waits for `name`.go."""
    wait_loop = f"until [ -e {name}.go ]; do sleep 0.01; done"
    return f"echo {name} >> log; echo $$ > {name}; {wait_loop}; exit {exit_status}"


def release_script(runner, name):
    (runner.work_directory / f"{name}.go").touch()


def kill_processes_of_runner(runner, victims):
    """Kill the "worker", the "supervisor" or "both", and reconnect if that is needed."""
    pids = runner.list_worker_pids() if victims != "supervisor" else []
    kill_processes(pids if victims == "worker" else [*pids, runner.runner_pid])
    if victims != "worker":
        runner.connect_runner()


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_each_step_runs_once_with_its_true_status_if_a_process_is_killed_in_each(runner, victim):
    hooks = {name: build_gated_script(name) for name in ("pre_exec", "kill_script")}
    hooks |= {"post_exec": build_gated_script("post_exec", 5), "exec_write": "started"}
    command = "echo key=$SECRET > $GRIDTUI_OUTPUT; " + build_gated_script("command", 3)
    attempt_id = runner.start_attempt(
        command, hooks=hooks, env={"SECRET": "hunter2"}, collects_outputs=True
    )
    names = ["pre_exec", "command", "kill_script", "post_exec"]
    for name in names:
        runner.wait_for_pid_file(name)
        kill_processes_of_runner(runner, victim)
        release_script(runner, name)
    result = runner.wait_for_attempt_end(attempt_id)
    assert (*summarize_result(result), result.outputs) == ("exited", "", 3, {"key": "hunter2"})
    assert (runner.work_directory / "log").read_text().split() == names
    messages = [m for m in runner.connection.received_messages if isinstance(m, UserMessage)]
    assert [message.text for message in messages] == ["started", "post_exec failed: status 5"]
    assert Path(result.trace.report_path).read_text()
    assert not list(runner.temp_directory.iterdir())


def wait_for_progress_from_worker(runner):
    """Wait until a worker reports the command as running. A supervisor's report has no timeline."""
    while not runner.connection.expect_message(AttemptProgress, phase="running").trace.timeline:
        pass


@pytest.mark.parametrize("victims", [("worker", "supervisor"), ("supervisor", "worker")])
def test_status_and_hooks_survive_one_kill_after_another(runner, victims):
    hooks = {"post_exec": "echo $SECRET >> log"}
    command = "echo key=value > $GRIDTUI_OUTPUT; " + build_gated_script("command", 3)
    attempt_id = runner.start_attempt(
        command, hooks=hooks, env={"SECRET": "hunter2"}, collects_outputs=True
    )
    pid = runner.wait_for_pid_file("command")
    wait_for_progress_from_worker(runner)
    for victim in victims:
        kill_processes_of_runner(runner, victim)
        wait_for_progress_from_worker(runner)
    # While the worker is stopped, it cannot read the status of the zombie.
    (worker_pid,) = runner.list_worker_pids()
    os.kill(worker_pid, signal.SIGSTOP)
    release_script(runner, "command")
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "init to reap the command")
    os.kill(worker_pid, signal.SIGCONT)
    result = runner.wait_for_attempt_end(attempt_id)
    kernel_version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if kernel_version >= (6, 15):
        assert summarize_result(result) == ("exited", "", 3)
    assert result.exit_status == 3 or "ran to its end" in result.end_message
    assert result.outputs == {"key": "value"}
    assert (runner.work_directory / "log").read_text().split() == ["command", "hunter2"]


@pytest.mark.parametrize("victims", ["worker", "both"])
def test_output_values_are_returned_and_their_file_is_removed_after_a_kill(runner, victims):
    attempt_id = runner.start_attempt(
        "echo a=1 > $GRIDTUI_OUTPUT; " + build_gated_script("command")
    )
    runner.wait_for_pid_file("command")
    runner.connection.expect_message(AttemptProgress, phase="running")
    kill_processes_of_runner(runner, victims)
    release_script(runner, "command")
    assert runner.wait_for_attempt_end(attempt_id).outputs == {"a": "1"}
    assert not list(runner.runner_directory.glob("*.outputs"))


@pytest.mark.parametrize("victims", ["worker", "supervisor", "both"])
def test_cancel_terminates_all_processes_after_a_kill(runner, victims):
    ignore_sigterm = """setsid sh -c 'trap "" TERM; echo $$ > escaped; exec sleep 100'"""
    command = f"({ignore_sigterm} &); exec env -i sh -c 'echo $$ > leader; exec sleep 100'"
    attempt_id = runner.start_attempt(command, cancel_wait_seconds=0.05)
    pids = [runner.wait_for_pid_file("escaped"), runner.wait_for_pid_file("leader")]
    runner.connection.expect_message(AttemptProgress, phase="running")
    kill_processes_of_runner(runner, victims)
    runner.connection.expect_message(AttemptProgress, phase="running")
    assert all(map(is_process_alive, pids))
    runner.connection.send_messages(CancelRequest(attempt_id, "Cancelled by alice", False))
    result = runner.wait_for_attempt_end(attempt_id)
    assert (result.end_reason, result.end_message) == ("cancelled", "Cancelled by alice")
    assert not any(map(is_process_alive, pids))
    assert not list(runner.temp_directory.iterdir())


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_time_limit_and_hooks_apply_after_a_kill_with_no_engine(runner, victim):
    # The hook runs until the kill, and the time limit counts from its end.
    hooks = {"pre_exec": build_gated_script("pre_exec"), "post_exec": "echo $$ > post_exec"}
    attempt_id = runner.start_attempt("sleep 100", time_limit_seconds=0.1, hooks=hooks)
    runner.wait_for_pid_file("pre_exec")
    runner.connection.close()
    kill_processes(runner.list_worker_pids() if victim == "worker" else [runner.runner_pid])
    release_script(runner, "pre_exec")
    runner.wait_for_pid_file("post_exec")
    wait_until(lambda: not runner.list_worker_pids(), "the worker to exit")
    runner.connect_runner()
    result = runner.wait_for_attempt_end(attempt_id)
    assert summarize_result(result) == ("timed_out", "Time limit exceeded", 143)


def test_survivors_of_a_killed_runner_keep_their_slots_and_time_limit(runner):
    surviving_id = runner.start_attempt(build_gated_script("survivor"))
    # It stops its worker, so that only the next runner can enforce the limit.
    limited_command = "kill -STOP $PPID; echo $$ > limited; exec sleep 100"
    limited_id = runner.start_attempt(limited_command, time_limit_seconds=2, job_id=8)
    survivor_pid = runner.wait_for_pid_file("survivor")
    limited_pid = runner.wait_for_pid_file("limited")
    kill_processes_of_runner(runner, "both")
    runner.connection.send_messages(PrefetchLimit(1, None))
    waiting_id = runner.start_attempt(
        f"! grep -qs '^State:.[RS]' /proc/{survivor_pid}/status", is_prefetched=True
    )
    assert runner.wait_for_attempt_end(limited_id).end_reason == "timed_out"
    assert is_process_alive(survivor_pid) and not is_process_alive(limited_pid)
    release_script(runner, "survivor")
    result = runner.wait_for_attempt_end(surviving_id)
    # The status is still readable if init has not yet reaped the process.
    is_lost = result.end_reason == "lost" and "ran to its end" in result.end_message
    assert is_lost or summarize_result(result) == ("exited", "", 0)
    assert runner.wait_for_attempt_end(waiting_id).exit_status == 0


def test_attempt_that_ends_while_no_runner_lives_is_lost_and_ran_to_its_end(runner):
    attempt_id = runner.start_attempt(build_gated_script("command"))
    pid = runner.wait_for_pid_file("command")
    runner.connection.expect_message(AttemptProgress, phase="running")
    kill_processes([*runner.list_worker_pids(), runner.runner_pid])
    release_script(runner, "command")
    wait_until(lambda: not os.path.exists(f"/proc/{pid}") or not is_process_alive(pid))
    is_reaped = not os.path.exists(f"/proc/{pid}")
    runner.connect_runner()
    result = runner.wait_for_attempt_end(attempt_id)
    is_lost = result.end_reason == "lost" and "ran to its end" in result.end_message
    assert is_lost or (not is_reaped and summarize_result(result) == ("exited", "", 0))


def test_short_attempts_run_once_with_true_status_while_workers_are_killed(runner):
    attempt_count = 300
    runner.connection.send_messages(PrefetchLimit(3, None))
    for attempt_id in range(1, attempt_count + 1):
        command = f"echo {attempt_id} >> log; exit {attempt_id % 100}"
        runner.start_attempt(command, is_prefetched=True, job_id=attempt_id // 40)
    delays = random.Random(1)
    statuses = {}
    while len(statuses) < attempt_count:
        result = runner.connection.expect_message(AttemptResult)
        statuses[result.attempt_id] = summarize_result(result)
        if delays.random() < 0.1:
            for pid in read_journal(f"{runner.runner_directory}/journal").worker_pids.values():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert statuses == {key: ("exited", "", key % 100) for key in range(1, attempt_count + 1)}
    assert sorted(map(int, (runner.work_directory / "log").read_text().split())) == sorted(statuses)


def test_prefetched_attempts_of_several_jobs_start_in_order_within_the_slot_limit(runner):
    runner.connection.send_messages(PrefetchLimit(1, None))
    command = "mkdir lock && echo $GRIDTUI_ID >> order && rmdir lock"
    attempt_ids = [
        runner.start_attempt(command, is_prefetched=True, job_id=index // 3 % 3)
        for index in range(24)
    ]
    assert {runner.wait_for_attempt_end(key).exit_status for key in attempt_ids} == {0}
    assert (runner.work_directory / "order").read_text().split() == [f"7.D{n}" for n in attempt_ids]
