"""A short chaos run, and tests of the checks that it relies on."""

import pytest

from tests.stress import chaos
from tests.stress.run_record import RunRecord, SubjobResult


def test_short_chaos_run_violates_no_invariant(tmp_path):
    run = chaos.run_chaos(tmp_path, seed=1, min_subjob_count=400, min_fault_count=24)
    assert run.record.list_violations() == []
    assert {"succeeded", "failed"} <= {result.state for result in run.record.results.values()}


def build_valid_record(**overrides):
    fields = {
        "expected_statuses": {"A": 3, "B": 0, "C": 0},
        "acknowledged_names": {"A", "B", "C"},
        "cancelled_names": {"B"},
        "orphans": {("C", "n2")},
        "killed_batch_job_ids": {"7_1"},
        "log_lines": ["begin A", "end A", "begin C"],
        "results": {
            "A": SubjobResult("failed", 3, "n1"),
            "B": SubjobResult("cancelled", None, None),
            "C": SubjobResult("lost", None, "n2"),
            "E": SubjobResult("lost", None, "n2", batch_job_id="7_1"),
        },
    }
    return RunRecord(**fields | overrides)


VALID = build_valid_record()


def change_result(name, **fields):
    return {"results": VALID.results | {name: VALID.results[name]._replace(**fields)}}


@pytest.mark.parametrize(
    ("overrides", "expected_prefix"),
    [
        ({"log_lines": [*VALID.log_lines, "begin A"]}, "ran twice: A"),
        ({"log_lines": [*VALID.log_lines, "conflict A"]}, "resource held twice: A"),
        ({"log_lines": [*VALID.log_lines, "begin D"]}, "missing: D"),
        ({"acknowledged_names": {"A", "D"}}, "missing: D"),
        ({"log_lines": ["begin A"]}, "wrong status: A"),
        ({"expected_statuses": {"A": 7}}, "wrong status: A"),
        ({"cancelled_names": set()}, "wrong status: B"),
        ({"orphans": {("A", "n2")}}, "wrong status: C"),
        ({"orphans": {("C", "n1")}}, "wrong status: C"),
        ({"killed_batch_job_ids": {"7_2"}}, "wrong status: E"),
        (change_result("A", state="unknown"), "wrong status: A"),
        (change_result("A", has_expected_files=False), "wrong status: A"),
        (change_result("A", duration_seconds=-3597), "wrong status: A"),
        (change_result("A", duration_seconds=3603), "wrong status: A"),
        ({"tracebacks": ["Traceback"]}, "unhandled exception"),
        ({"has_stalled": True}, "stalled"),
        ({"leaked_commands": ["sleep 9"]}, "process leaked"),
    ],
)
def test_each_violation_is_reported(overrides, expected_prefix):
    assert build_valid_record().list_violations() == []
    (violation,) = build_valid_record(**overrides).list_violations()
    assert violation.startswith(expected_prefix)
