"""When a job is blocked, what it then reports, and how waiting subjobs lend their slots."""

import pytest

from gridtui.core.model import Blockage
from gridtui.core.reporting.view_builders import build_job_view
from gridtui.core.states import SubjobState
from gridtui.core.usage import Forecast
from tests.support.core_simulator import CoreSimulator


@pytest.fixture
def simulator():
    return CoreSimulator({"a": 1, "b": 1})


def start_wait(simulator, subjob_id, job):
    attempt = simulator.get_subjob(subjob_id).live_attempt
    simulator.scheduler.handle_wait_started(simulator.now, attempt, job)
    simulator.run_iteration()
    return attempt


def test_job_is_blocked_once_its_last_working_subjob_ends_and_has_no_time_left(simulator):
    job = simulator.submit_grid(*(f"D{index},,,a" for index in range(4)), "X,,,b")
    simulator.disconnect_node("b")
    for index in range(3):
        simulator.end_attempt(f"1.D{index}")
    simulator.scheduler.handle_forecast(simulator.now, job, Forecast(simulator.now + 60, {}), [])
    view = build_job_view(simulator.state, job)
    assert not view.is_blocked and view.remaining_seconds is not None
    simulator.end_attempt("1.D3")
    view = build_job_view(simulator.state, job)
    assert (view.state_label, view.remaining_seconds) == ("blocked", None)
    assert view.reason == "b is unreachable: no response"
    assert "gridtui give-up --node b" in view.remedy


def test_busy_slots_a_hold_and_a_retry_delay_do_not_block(simulator):
    simulator.drain_node("b")
    retried = simulator.submit_task(retries=1)
    simulator.end_attempt(1, exit_status=1)
    jobs = [retried, simulator.submit_task(), simulator.submit_task()]
    jobs.append(simulator.submit_grid("X,,,b"))
    assert "gridtui nodes resume b" in jobs[-1].blockage.remedy
    simulator.run_operation("hold", 4)
    assert [job.blockage for job in jobs] == [None] * 4


def test_unknown_holder_of_a_resource_blocks_other_jobs_until_it_is_given_up(simulator):
    simulator.submit_grid("X,,db,a")
    job = simulator.submit_grid("Y,,db,b")
    simulator.disconnect_node("a")
    assert job.blockage.cause.startswith("resource db is held by 1.X on a, and a is unreachable")
    simulator.run_operation("give-up", 1)
    assert not job.blockage


def test_slots_of_an_unknown_multi_node_task_block_other_jobs(simulator):
    simulator.submit_task(np=2)
    job = simulator.submit_grid("Y,,,b")
    simulator.disconnect_node("a")
    assert job.blockage.cause.startswith("slots on b are held by 1, and a is unreachable")


def test_retry_does_not_wait_for_slots_that_an_unknown_task_holds():
    simulator = CoreSimulator({"a": 1, "b": 1, "c": 1})
    simulator.submit_task(np=2)
    simulator.submit_task(retries=1, retry_delay=0)
    simulator.disconnect_node("a")
    simulator.end_attempt(2, exit_status=1)
    assert simulator.active_subjob_nodes["2"] == "c"


def test_nothing_stays_reserved_until_an_unknown_task_ends():
    simulator = CoreSimulator({"a": 1, "b": 3})
    simulator.submit_grid("X,,,b")
    simulator.submit_task(cpus=3)
    simulator.submit_task(np=2)
    simulator.end_attempt("1.X")
    simulator.submit_grid("Y,,,b")
    assert "reserved" in simulator.explain_state("4.Y")
    simulator.disconnect_node("a")
    assert "4.Y" in simulator.active_subjob_nodes


def test_each_blockage_that_lasts_for_node_wait_time_notifies_once(simulator):
    simulator.submit_grid("X,,,a", "Y,,,a", notify="mail", node_wait_time=60)
    for seconds, expected_count in [(59, 0), (59, 0), (600, 1), (60, 2)]:
        simulator.disconnect_node("a")
        simulator.run_iteration(seconds)
        simulator.connect_node("a")
        assert simulator.notifications.count((1, "blocked")) == expected_count
    assert sum(event.kind == "blocked" for event in simulator.events) == 2


def test_executor_and_store_errors_block_a_job(simulator):
    job = simulator.submit_grid("X,,,a", "Y,,,a")
    attempts, scheduler = list(simulator.state.live_attempts.values()), simulator.scheduler
    scheduler.handle_attempt_progress(simulator.now, attempts[0], SubjobState.RUNNING, 0)
    scheduler.handle_attempts_blocked(simulator.now, attempts, Blockage("No space", "Free some"))
    simulator.run_iteration()
    assert simulator.explain_state("1.X") == "No space. Free some" and job.blockage
    scheduler.handle_store_error(simulator.now, "The store is full")
    assert simulator.explain_state("1.Y").startswith("The store is full")


def test_why_names_the_node_that_a_retry_avoids(simulator):
    simulator.submit_task(retries=1, retry_delay=0)
    simulator.submit_task()
    simulator.end_attempt(1, exit_status=1)
    assert simulator.explain_state(1) == "every slot on b is in use, and its retry avoids a"


def test_why_names_a_resource_that_is_reserved_for_a_connecting_node():
    simulator = CoreSimulator({"a": 1, "b": 1}, slow=["a"])
    simulator.submit_grid("X,9,db,a", "Y,1,db,b")
    assert simulator.explain_state("1.Y").startswith("resource db is reserved")


def test_waiting_subjob_lends_its_slot_to_the_awaited_job_only(simulator):
    simulator.submit_grid("P,,,a", "Q,,,a")
    child = simulator.submit_grid("C,,,a", "D,,,a")
    lender = start_wait(simulator, "1.P", child)
    assert set(simulator.active_subjob_nodes) == {"1.P", "2.C"}
    start_wait(simulator, "2.C", simulator.submit_grid("G,,,a"))
    assert set(simulator.active_subjob_nodes) == {"1.P", "2.C", "3.G"}
    simulator.end_attempt("3.G")
    assert set(simulator.active_subjob_nodes) == {"1.P", "2.C"}
    simulator.end_attempt("2.C")
    assert set(simulator.active_subjob_nodes) == {"1.P", "2.D"}
    simulator.end_attempt("2.D")
    simulator.scheduler.handle_wait_ended(simulator.now, lender, child)
    simulator.run_iteration()
    assert set(simulator.active_subjob_nodes) == {"1.P"}


def test_wide_jobs_share_the_slots_of_all_waiting_subjobs():
    simulator = CoreSimulator({"a": 2})
    simulator.submit_grid("P,,,a", "Q,,,a")
    for subjob_id in ("1.P", "1.Q"):
        start_wait(simulator, subjob_id, simulator.submit_task(cpus=2))
    assert set(simulator.active_subjob_nodes) == {"1.P", "1.Q", "2"}
    simulator.end_attempt(2)
    assert set(simulator.active_subjob_nodes) == {"1.P", "1.Q", "3"}


def test_borrowed_slots_cost_other_jobs_no_slot():
    simulator = CoreSimulator({"a": 2})
    simulator.submit_grid("P,,,a", "Q,,,a", "R,,,a")
    start_wait(simulator, "1.P", simulator.submit_task())
    simulator.end_attempt("1.Q")
    assert set(simulator.active_subjob_nodes) == {"1.P", "1.R", "2"}


def test_job_that_needs_the_resource_of_its_waiting_submitter_is_blocked(simulator):
    simulator.submit_grid("P,,db,a")
    child = simulator.submit_grid("C,,db,b")
    start_wait(simulator, "1.P", child)
    assert child.blockage.cause == "resource db is held by 1.P on a, which waits for this job"
