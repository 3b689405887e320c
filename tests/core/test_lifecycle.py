"""Subjob and job transitions: thresholds, retries, dependencies and operations."""

import pytest

from gridtui.core import job_outcome
from gridtui.errors import GridtuiError
from gridtui.runner.shared.protocol import EndReason
from tests.support.core_simulator import CoreSimulator


@pytest.fixture
def simulator():
    return CoreSimulator({"a": 2, "b": 2})


@pytest.mark.parametrize(
    ("exit_status", "signal_number", "state"),
    [(0, 0, "succeeded"), (2, 0, "succeeded"), (3, 0, "warning"), (200, 0, "warning"),
     (201, 0, "failed"), (137, 9, "failed")],
)  # fmt: skip
def test_thresholds_classify_the_exit_status_and_a_signal_always_fails(
    simulator, exit_status, signal_number, state
):
    job = simulator.submit_task(warning_threshold=2, error_threshold=200)
    simulator.end_attempt(1, exit_status, signal_number=signal_number)
    assert simulator.get_job_result(job) == (state, exit_status)


def test_retry_waits_for_its_delay_and_uses_another_node(simulator):
    job = simulator.submit_grid("X,,,a,b", retries=2, retry_delay=5)
    for end_reason, node in [(EndReason.EXITED, "b"), (EndReason.TIMED_OUT, "a")]:
        simulator.end_attempt("1.X", 3, end_reason)
        simulator.run_iteration(4)
        assert simulator.get_subjob_states(job) == {"1.X": "waiting"}
        simulator.run_iteration(1)
        assert simulator.active_subjob_nodes == {"1.X": node}
    simulator.end_attempt("1.X", 3)
    assert simulator.explain_state("1.X") == "exit status 3 (attempt 3 on a)"
    assert simulator.get_job_result(job) == ("failed", 1)


def test_neither_a_lost_subjob_nor_one_that_failed_under_cancel_is_retried(simulator):
    job = simulator.submit_grid("L,,,a", "C,,,b", retries=5, retry_delay=0)
    simulator.disconnect_node("a")
    simulator.connect_node("a", journal_id="after a reboot", known_attempt_ids=())
    simulator.run_operation("cancel", "1.C")
    simulator.end_attempt("1.C", 1)
    assert simulator.get_subjob_states(job) == {"1.L": "lost", "1.C": "failed"}


def test_undelivered_start_is_resent_with_the_same_attempt_number(simulator):
    simulator.submit_task()
    simulator.disconnect_node("a")
    simulator.connect_node("a", known_attempt_ids=())
    assert (simulator.get_subjob(1).state, simulator.get_subjob(1).attempt_count) == (
        "preparing",
        1,
    )


def test_max_failures_skips_the_rest_and_a_rerun_requeues_them(simulator):
    job = simulator.submit_grid(*(f"D{index},,,a" for index in range(5)), max_failures=2)
    simulator.end_attempt("1.D0", 1)
    simulator.end_attempt("1.D1", 1)
    assert list(simulator.get_subjob_states(job).values()) == [
        "failed",
        "failed",
        "preparing",
        "skipped",
        "skipped",
    ]
    simulator.finish_all_attempts()
    simulator.run_operation("rerun", "1.D0")
    simulator.finish_all_attempts()
    assert (job.state_counts["succeeded"], job.state_counts["failed"]) == (4, 1)


def test_data_id_stays_on_its_node_and_skips_later_steps_after_a_failure(simulator):
    job = simulator.submit_grid(
        "X,*", "Y,*", "Z,*", "*=a,b", format_id="0101", steps=["load", "sum"], post="m"
    )
    simulator.end_attempt("1.load:X")
    simulator.end_attempt("1.load:Z")
    assert simulator.explain_state("1.sum:X") == "it runs after step load"
    simulator.end_attempt("1.load:Y", 1)
    assert simulator.active_subjob_nodes == {"1.sum:X": "a", "1.sum:Z": "b"}
    simulator.finish_all_attempts()
    assert [
        simulator.get_subjob(subjob_id).state for subjob_id in ("1.sum:Y", "1.end-program")
    ] == ["skipped"] * 2
    simulator.run_operation("rerun", 1)
    simulator.finish_all_attempts()
    assert simulator.launch_order[-3:] == ["1.load:Y", "1.sum:Y", "1.end-program"]
    assert simulator.get_job_result(job) == ("succeeded", 0)


def test_accept_lets_the_end_program_run_once_nothing_else_has_failed(simulator):
    job = simulator.submit_grid("X,,,a", "Y,,,a", post="merge", name="close")
    simulator.end_attempt("1.X", 1)
    simulator.end_attempt("1.Y", 1)
    simulator.run_operation("accept", "1.X", note="by hand")
    assert (simulator.active_subjob_nodes, job_outcome.holds_name_lock(job)) == ({}, True)
    assert simulator.explain_state("1.X") == "Accepted by operator: by hand"
    simulator.run_operation("accept", 1)
    assert list(simulator.active_subjob_nodes) == ["1.end-program"]
    simulator.finish_all_attempts()
    assert (simulator.get_job_result(job), job_outcome.holds_name_lock(job)) == (
        ("warning", 0),
        False,
    )


@pytest.mark.parametrize("operation", [("rerun", "1.X", "1.Y"), ("accept", "1")])
def test_end_program_runs_after_cancelled_subjobs_are_rerun_or_accepted(simulator, operation):
    job = simulator.submit_grid("X,,,a", "Y,,,a", post="merge")
    simulator.run_operation("cancel", 1)
    for subjob_id in list(simulator.active_subjob_nodes):
        simulator.end_attempt(subjob_id, end_reason=EndReason.CANCELLED)
    simulator.run_operation(*operation)
    simulator.finish_all_attempts()
    assert (simulator.launch_order[-1], simulator.get_job_result(job)[1]) == ("1.end-program", 0)


def test_rerun_of_a_success_is_rejected_while_dependents_run_and_lists_stale_subjobs(simulator):
    simulator.submit_grid("X,,,a", "Y,,,a", steps=["load", "sum"], post="merge")
    simulator.end_attempt("1.load:X")
    simulator.end_attempt("1.load:Y")
    with pytest.raises(GridtuiError, match=r"1\.sum:X is using those results"):
        simulator.run_operation("rerun", "1.load:X")
    simulator.finish_all_attempts()
    assert simulator.run_operation("rerun", "1.load:X")[0].endswith(
        "only if named: 1.sum:X 1.end-program"
    )


def test_rerun_of_one_subjob_leaves_the_hold_and_the_settings_of_the_others(simulator):
    simulator.submit_grid("X,,,a", "Y,,,a", "Z,,,a")
    simulator.run_operation("hold", 1)
    simulator.end_attempt("1.X", 1)
    with pytest.raises(GridtuiError, match="share their settings"):
        simulator.run_operation("rerun", "1.X", settings={"time_limit": 1})
    simulator.run_operation("rerun", "1.X")
    assert simulator.get_subjob("1.X").state == "held"


def test_rerun_on_a_node_with_too_few_slots_is_rejected(simulator):
    simulator.submit_task(np=3)
    simulator.end_attempt(1, 1)
    with pytest.raises(GridtuiError, match="cannot run on a: it needs 3 slots"):
        simulator.run_operation("rerun", 1, node_name="a")


def test_accepted_task_exits_0(simulator):
    job = simulator.submit_task()
    simulator.end_attempt(1, 9)
    simulator.run_operation("accept", 1)
    assert simulator.get_job_result(job) == ("warning", 0)


def test_cancelling_a_failed_job_frees_its_name(simulator):
    job = simulator.submit_grid("X,,,a", name="close")
    simulator.end_attempt("1.X", 1)
    simulator.run_operation("cancel", 1)
    assert (simulator.get_job_result(job), job_outcome.holds_name_lock(job)) == (
        ("cancelled", 3),
        False,
    )


def test_cancel_stays_pending_while_the_node_is_unreachable(simulator):
    job = simulator.submit_grid("X,,,a", "Y,,,a", "Z,,,a")
    simulator.disconnect_node("a")
    simulator.run_operation("cancel", 1)
    assert list(simulator.get_subjob_states(job).values()) == [
        "cancelling",
        "cancelling",
        "cancelled",
    ]
    with pytest.raises(GridtuiError, match="still being cancelled"):
        simulator.run_operation("rerun", 1)
    simulator.connect_node("a", known_attempt_ids={simulator.get_subjob("1.X").live_attempt.id})
    assert simulator.get_subjob_states(job)["1.Y"] == "cancelled", (
        "its start request was not delivered"
    )
    simulator.end_attempt("1.X", end_reason=EndReason.CANCELLED)
    assert simulator.get_job_result(job) == ("cancelled", 3)


def test_rerun_covers_all_that_did_not_succeed_and_nothing_live():
    simulator = CoreSimulator({"a": 9, "b": 1}, unreachable=["b"])
    job = simulator.submit_grid(*(f"{name},,,a" for name in "GFCLR"), "S,,,b")
    simulator.end_attempt("1.G")
    for name, end_reason in [
        ("F", EndReason.EXITED),
        ("C", EndReason.CANCELLED),
        ("L", EndReason.LOST),
    ]:
        simulator.end_attempt(f"1.{name}", 1, end_reason)
    simulator.run_iteration(61)
    simulator.run_operation("rerun", 1, node_name="a", settings={"time_limit": 5})
    assert [subjob.attempt_count for subjob in job.subjobs] == [1, 2, 2, 2, 1, 1]
    assert job.steps[0].plan.settings.time_limit == 5
    with pytest.raises(GridtuiError, match=r"1\.R is preparing"):
        simulator.run_operation("rerun", "1.R")


def test_hold_stops_starts_and_retries_until_the_release(simulator):
    job = simulator.submit_grid("X,,,a", "Y,,,a", "Z,,,a", retries=1, retry_delay=0)
    simulator.run_operation("hold", 1, note="database is down")
    simulator.end_attempt("1.X", 1)
    simulator.end_attempt("1.Y")
    assert (simulator.active_subjob_nodes, simulator.get_job_result(job)) == ({}, ("held", None))
    assert simulator.explain_state("1.X") == "Held by operator: database is down"
    simulator.run_operation("release", "1.Z")
    assert list(simulator.active_subjob_nodes) == ["1.Z"]
    simulator.run_operation("release", 1)
    assert list(simulator.active_subjob_nodes) == ["1.Z", "1.X"]


def test_deadline_cancels_the_job_and_restarts_at_a_rerun(simulator):
    job = simulator.submit_task(deadline=90)
    for _ in range(2):
        simulator.run_iteration(89)
        assert simulator.get_subjob(1).state == "preparing"
        simulator.run_iteration(1)
        assert simulator.explain_state(1) == "Deadline of 1m30s exceeded"
        simulator.end_attempt(1, end_reason=EndReason.CANCELLED)
        assert simulator.get_job_result(job) == ("cancelled", 3)
        simulator.run_operation("rerun", 1)


def test_notify_runs_at_the_first_failure_the_first_unknown_and_the_end(simulator):
    simulator.submit_grid("W,,,a", "X,,,a", "Y,,,b", "Z,,,b", notify="mail")
    simulator.end_attempt("1.W", 1)
    simulator.end_attempt("1.X", 1)
    for _ in range(2):
        simulator.disconnect_node("b")
        simulator.connect_node("b")
    simulator.finish_all_attempts()
    assert simulator.notifications == [(1, "failure"), (1, "unknown"), (1, "end")]


def test_operation_that_one_job_rejects_changes_no_job(simulator):
    simulator.submit_task()
    simulator.submit_task()
    simulator.end_attempt(1, 1)
    with pytest.raises(GridtuiError):
        simulator.run_operation("accept", 1, 2)
    assert simulator.get_subjob(1).state == "failed"


@pytest.mark.parametrize(
    ("subjob_id", "expected_message"),
    [("x", "is not an ID"), ("9", "no job 9"), ("1.nope", 'no subjob "nope"'), ("1.", "not an ID")],
)
def test_invalid_id_error_names_the_cause(simulator, subjob_id, expected_message):
    simulator.submit_grid("X,,,a")
    with pytest.raises(GridtuiError, match=expected_message):
        simulator.run_operation("cancel", subjob_id)


def test_hold_and_release_count_the_same_subjobs(simulator):
    simulator.submit_grid("X,,db,a", "Y,,db,a")
    counts = "1 subjob, and any retries of 1 running subjob."
    assert simulator.run_operation("hold", 1) == [f"Job 1: held {counts}"]
    assert simulator.run_operation("release", 1) == [f"Job 1: released {counts}"]
