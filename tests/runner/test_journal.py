"""The journal across runner crashes, reboots, corruption and a full disk."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

from gridtui.runner.journal import Journal
from gridtui.runner.journal_records import RecordKind, StartRecord
from gridtui.runner.shared.protocol import (
    EMPTY_TRACE,
    AttemptProgress,
    AttemptsReturned,
    ResultAck,
    UserMessage,
    build_result_without_status,
)
from tests.support.cli_environment import is_process_alive, wait_until


def build_start_record(boot_id):
    return StartRecord(
        boot_id, slot_count=1, cancel_wait_seconds=0, created_paths=[], trace=EMPTY_TRACE
    )


def test_result_is_kept_until_acknowledged_and_attempt_runs_once(runner):
    messages = runner.build_start_messages("echo run >> runs", hooks={"exec_write": "hello"})
    runner.connection.send_messages(*messages, messages[1])
    result = runner.wait_for_attempt_end(1)
    first_hello = runner.hello
    runner.kill_runner()
    runner.connect_runner()
    assert runner.hello.journal_generation == first_hello.journal_generation
    assert runner.hello.boot_id == first_hello.boot_id
    assert runner.hello.known_attempt_ids == [1]
    assert runner.connection.expect_message(UserMessage) == UserMessage(1, 1, "message", "hello")
    assert runner.wait_for_attempt_end(1) == result
    runner.connection.send_messages(*messages, ResultAck([1]))
    runner.connection.wait_until_processed()
    runner.kill_runner()
    runner.connect_runner()
    assert runner.hello.known_attempt_ids == []
    assert (runner.work_directory / "runs").read_text() == "run\n"


def test_acknowledgement_of_an_active_attempt_is_ignored(runner):
    attempt_id = runner.start_attempt("sleep 100")
    runner.connection.expect_message(AttemptProgress)
    runner.connection.send_messages(ResultAck([attempt_id, 99]))
    runner.connection.wait_until_processed()
    runner.connect_runner()
    assert runner.hello.known_attempt_ids == [attempt_id]


@pytest.mark.parametrize("is_rebooted", [False, True])
def test_recovery_never_signals_a_reused_pid(runner, is_rebooted):
    runner.kill_runner()
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as other_process:
        record = build_start_record("earlier" if is_rebooted else runner.hello.boot_id)
        uptime_range = [0, 1e12] if is_rebooted else [0.1, 0.2]
        with open(runner.runner_directory / "journal", "a") as journal:
            print(json.dumps(["begun", 5, record]), file=journal)
            print(json.dumps(["leader", 5, [other_process.pid, *uptime_range]]), file=journal)
        runner.connect_runner()
        assert ("restarted" in runner.wait_for_attempt_end(5).end_message) == is_rebooted
        assert other_process.poll() is None
        other_process.kill()


@pytest.mark.parametrize("tail", [b'["ended",2,[2,"exi', b"\0" * 5000, b'\0\0["x"]\n', b"7\n"])
def test_records_before_a_corrupt_tail_are_replayed(runner, tail):
    runner.run_attempt("true")
    runner.kill_runner()
    with open(runner.runner_directory / "journal", "ab") as journal:
        journal.write(tail)
    runner.connect_runner()
    runner.run_attempt("true")
    runner.kill_runner()
    runner.connect_runner()
    assert runner.hello.known_attempt_ids == [1, 2]


def test_generation_changes_if_and_only_if_the_journal_is_truncated(tmp_path):
    journal = Journal(f"{tmp_path}/journal")
    path = tmp_path / "journal"
    for attempt_id in 1, 2:
        journal.write_start_record(attempt_id, build_start_record("this boot"))
    content = path.read_bytes()
    assert Journal(f"{tmp_path}/journal").generation == journal.generation
    for size in range(len(content)):
        path.write_bytes(content[:size])
        generation = Journal(f"{tmp_path}/journal").generation
        assert journal.generation != generation == Journal(f"{tmp_path}/journal").generation


def test_journal_without_end_marker_keeps_its_records(tmp_path):
    record = json.dumps(["begun", 5, build_start_record("boot")])
    (tmp_path / "journal").write_text(f"gridtui-journal 1 {'a' * 32}\n{record}\n")
    journal = Journal(f"{tmp_path}/journal")
    assert (journal.id, list(journal.entries)) == ("a" * 20, [5])


def test_zero_filled_journal_gets_a_new_generation(runner):
    runner.kill_runner()
    (runner.runner_directory / "journal").write_bytes(b"\0" * 4096)
    old_generation = runner.hello.journal_generation
    runner.connect_runner()
    assert runner.hello.journal_generation != old_generation


def test_unknown_journal_version_is_rejected_and_not_modified(runner):
    runner.kill_runner()
    content = b"gridtui-journal 3 abc\nsomething new"
    (runner.runner_directory / "journal").write_bytes(content)
    assert "is not a journal of version 2" in runner.open_connection().read_stderr()
    assert (runner.runner_directory / "journal").read_bytes() == content


@pytest.mark.parametrize("unacknowledged_ids", [[], [0, 400, 800]])
def test_compaction_limits_the_size_and_keeps_unacknowledged_results(tmp_path, unacknowledged_ids):
    journal = Journal(f"{tmp_path}/journal")
    for attempt_id in range(1000):
        result = build_result_without_status(attempt_id, "lost", "x" * 5000, EMPTY_TRACE)
        journal.append_record(RecordKind.RESULT, attempt_id, result)
        journal.drop_ended_attempts([] if attempt_id in unacknowledged_ids else [attempt_id])
        journal.flush()
    assert os.path.getsize(journal.path) < 1_200_000
    reopened = Journal(f"{tmp_path}/journal")
    assert (reopened.generation, list(reopened.entries)) == (journal.generation, unacknowledged_ids)


def test_unwritable_journal_returns_new_attempts_and_loses_no_result(runner):
    running_id = runner.start_attempt(
        "until [ -e go ]; do sleep 0.01; done", report_path_template=""
    )
    runner.connection.expect_message(AttemptProgress)
    (worker_pid,) = runner.list_worker_pids()
    size_limit = (runner.runner_directory / "worker-1.journal").stat().st_size + 9
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, (size_limit, unlimited))
    start_messages = runner.build_start_messages("echo run >> runs")
    runner.connection.send_messages(*start_messages)
    returned = runner.connection.expect_message(AttemptsReturned)
    assert returned.attempt_ids == [2]
    assert "journal cannot be written" in returned.error_message and returned.is_node_fault
    assert not list(runner.work_directory.glob("*/D2*"))
    (runner.work_directory / "go").touch()
    runner.wait_for_attempt_end(running_id)
    resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    runner.connection.close()
    wait_until(lambda: not is_process_alive(runner.runner_pid))
    generation = runner.hello.journal_generation
    runner.connect_runner().send_messages(*start_messages)
    assert runner.hello.journal_generation == generation
    assert runner.hello.known_attempt_ids == [running_id]
    assert runner.wait_for_attempt_end(running_id).exit_status == 0
    assert Path(runner.wait_for_attempt_end(2).trace.output_path).name == "D2.out"
    assert (runner.work_directory / "runs").read_text() == "run\n"


def test_full_output_disk_returns_the_attempt_and_all_queued_attempts(node):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    mount_script = 'mount -t tmpfs -o nr_inodes=3 tiny "$0" && exec "$@"'
    node.connect_runner(["unshare", "-rm", "sh", "-c", mount_script, str(node.work_directory)])
    node.connection.send_messages(
        *node.build_start_messages("true"), *node.build_start_messages("true", is_prefetched=True)
    )
    returned = node.connection.expect_message(AttemptsReturned, attempt_ids=[1])
    node.connection.expect_message(AttemptsReturned, attempt_ids=[2], error_message="")
    assert not returned.is_node_fault
    assert "No space left" in returned.error_message
    assert not list(node.temp_directory.iterdir())
    assert node.run_attempt("true", report_path_template="").exit_status == 0
