"""A worker that replaces a killed one does not copy an attempt's results again."""

import json
from types import SimpleNamespace

import pytest

from gridtui.runner.execution.base_attempt import NO_DEADLINE
from gridtui.runner.execution.result_delivery import copy_results
from gridtui.runner.journal_records import PendingResultsRecord
from gridtui.runner.shared.filesystem import remove_small_paths
from gridtui.runner.shared.protocol import EMPTY_TRACE, EndReason, build_result_without_status


def run_copy(temp_directory, destination, checkpoint):
    """Run `copy_results` for an attempt whose journal has `checkpoint`, and return its result."""
    attempt = SimpleNamespace(
        attempt_id=1,
        context=SimpleNamespace(journal=SimpleNamespace(id="journal")),
        cancelled_at=NO_DEADLINE,
        kill_requested_at=NO_DEADLINE,
        checkpoint=dict(checkpoint),
        save_checkpoint=lambda **values: checkpoint.update(json.loads(json.dumps(values))),
        remove_paths=remove_small_paths,
    )
    trace = EMPTY_TRACE._replace(temp_directory=str(temp_directory), timeline=[])
    result = build_result_without_status(1, EndReason.EXITED, "", trace)
    pending = PendingResultsRecord(["*.txt"], result, is_committed=False)
    coroutine = copy_results(attempt, pending, [str(temp_directory)], str(destination), 0o022)
    with pytest.raises(StopIteration) as stop:
        while True:
            next(coroutine)
    return stop.value.value


def test_replay_after_the_source_is_removed_keeps_the_result(tmp_path):
    temp_directory, destination = tmp_path / "temp", tmp_path / "results" / "first"
    temp_directory.mkdir()
    (temp_directory / "total.txt").write_text("7")
    checkpoint = {}
    for _ in range(2):
        result = run_copy(temp_directory, destination, checkpoint)
        assert (result.end_reason, result.end_message) == (EndReason.EXITED, "")
        assert result.trace.timeline[-1][2] == str(destination)
        assert not temp_directory.exists()
    assert list(destination.parent.iterdir()) == [destination]
    assert (destination / "total.txt").read_text() == "7"
