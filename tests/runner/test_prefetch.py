"""Prefetched attempts, which wait in the runner for a free slot."""

import os

from gridtui.runner.shared.protocol import (
    AttemptProgress,
    AttemptsReturned,
    CancelRequest,
    PrefetchLimit,
    RevokeRequest,
)
from tests.support.runner_harness import summarize_result

WAIT_COMMAND = "until [ -e go ]; do sleep 0.01; done"


def test_prefetched_attempts_start_in_order_within_the_slot_limit(runner):
    runner.connection.send_messages(PrefetchLimit(2, None))
    command = "mkdir lock && echo $GRIDTUI_ID >> order && rmdir lock"
    attempt_ids = [
        runner.start_attempt(command, is_prefetched=True, slot_allocations=[("n1", 2)])
        for _ in range(20)
    ]
    assert [runner.wait_for_attempt_end(attempt_id).exit_status for attempt_id in attempt_ids] == [
        0
    ] * 20
    assert (runner.work_directory / "order").read_text().split() == [f"7.D{n}" for n in attempt_ids]


def test_revoke_returns_only_attempts_that_have_not_started(runner):
    runner.connection.send_messages(PrefetchLimit(1, None))
    running_id, revoked_id, cancelled_id, last_id = [
        runner.start_attempt(WAIT_COMMAND, is_prefetched=True) for _ in range(4)
    ]
    runner.connection.expect_message(AttemptProgress, attempt_id=running_id)
    runner.connection.send_messages(
        RevokeRequest([running_id, revoked_id]),
        CancelRequest(cancelled_id, "No", False),
        CancelRequest(99, "", True),
    )
    assert runner.connection.expect_message(AttemptsReturned) == AttemptsReturned([revoked_id], "")
    assert summarize_result(runner.wait_for_attempt_end(cancelled_id)) == ("cancelled", "No", None)
    (runner.work_directory / "go").touch()
    runner.wait_for_attempt_end(last_id)
    assert sorted(path.stem for path in runner.work_directory.glob("*/*.out")) == ["D1", "D4"]


def test_failure_returns_the_generations_received_before_it(runner):
    def prefetch_attempt(command, generation):
        return runner.start_attempt(command, is_prefetched=True, prefetch_generation=generation)

    runner.connection.send_messages(PrefetchLimit(1, 600))
    failing_id = prefetch_attempt(f"{WAIT_COMMAND}; exit 1", 5)
    queued_id = prefetch_attempt("true", 5)
    runner.connection.expect_message(AttemptProgress, attempt_id=failing_id)
    (runner.work_directory / "go").touch()
    assert runner.connection.expect_message(AttemptsReturned).attempt_ids == [queued_id]
    late_id = prefetch_attempt("true", 5)
    assert runner.connection.expect_message(AttemptsReturned).attempt_ids == [late_id]
    assert runner.wait_for_attempt_end(prefetch_attempt("true", 6)).exit_status == 0


def test_prefetched_attempt_is_returned_after_timeout(runner):
    runner.connection.send_messages(PrefetchLimit(0, 0.05))
    attempt_id = runner.start_attempt("true", is_prefetched=True)
    assert runner.connection.expect_message(AttemptsReturned).attempt_ids == [attempt_id]


def test_prefetched_attempts_survive_a_reconnect_only_without_timeout(runner):
    for timeout_seconds, expected_ids in ((60, []), (None, [2])):
        runner.connection.send_messages(PrefetchLimit(0, timeout_seconds))
        runner.start_attempt("true", is_prefetched=True)
        runner.connection.wait_until_processed()
        runner.connect_runner()
        assert runner.hello.known_attempt_ids == expected_ids
    runner.connection.send_messages(PrefetchLimit(1, None))
    assert runner.wait_for_attempt_end(2).exit_status == 0


def test_reused_temp_directories_are_empty_private_and_removed(runner):
    runner.connection.send_messages(PrefetchLimit(1, None))
    log_command = "echo $TEMP_DIR $(stat -c %a $TEMP_DIR) $(ls -A $TEMP_DIR) >> log; "
    commands = ["true", "true", "touch $TEMP_DIR/.left", "true", "chmod 777 $TEMP_DIR", "true"]
    for attempt_id in [
        runner.start_attempt(log_command + command, is_prefetched=True) for command in commands
    ]:
        runner.wait_for_attempt_end(attempt_id)
    rows = [line.split() for line in (runner.work_directory / "log").read_text().splitlines()]
    assert [fields for _, *fields in rows] == [["700"]] * 6
    assert len({directory for directory, _ in rows}) == 6
    assert not any(os.path.exists(directory) for directory, _ in rows)
