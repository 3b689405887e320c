"""Dispatch order, resources, slot allocation and prefetching."""

import pytest

from gridtui.core.lifecycle.dispatcher import MAX_STARTS_PER_DISPATCH
from gridtui.errors import GridtuiError
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.array import ArraySpec
from tests.support.core_simulator import CoreSimulator, build_config


def test_plain_placement_starts_in_file_order_on_the_first_node_with_a_free_slot():
    simulator = CoreSimulator({"a": 1, "b": 1})
    simulator.submit_grid("Z,b,a", "Y,b,a", "X,b,a", format_id="0101")
    assert simulator.active_subjob_nodes == {"1.Z": "b", "1.Y": "a"}
    simulator.end_attempt("1.Y")
    assert simulator.active_subjob_nodes == {"1.Z": "b", "1.X": "a"}


def test_priorities_go_highest_first_with_empty_as_zero_and_ties_in_file_order():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid("E,,,a", "Z,0,,a", "M,4294967295,,a", "T1,5,,a", "T2,5,,a")
    simulator.finish_all_attempts()
    assert simulator.launch_order == ["1.M", "1.T1", "1.T2", "1.E", "1.Z"]


def test_prioritized_placement_waits_for_its_first_node_while_that_is_usable():
    simulator = CoreSimulator({"a": 1, "b": 1})
    simulator.submit_grid("X,,,a,b", "Y,,,a,b", "Z,,,a,b")
    assert simulator.active_subjob_nodes == {"1.X": "a"}
    assert simulator.explain_state("1.Y") == "every slot on a is in use"
    simulator.drain_node("a")
    assert simulator.active_subjob_nodes == {"1.X": "a", "1.Y": "b"}
    simulator.drain_node("a", "")
    simulator.end_attempt("1.Y")
    assert simulator.active_subjob_nodes == {"1.X": "a"}
    simulator.disconnect_node("a")
    assert simulator.active_subjob_nodes == {"1.X": "a", "1.Z": "b"}


def test_node_group_selects_the_first_node_with_a_free_slot():
    simulator = CoreSimulator({"a": 1, "b": 1})
    simulator.submit_grid("X,,,*", "Y,,,*", "*=b,a")
    assert simulator.active_subjob_nodes == {"1.X": "b", "1.Y": "a"}


@pytest.mark.parametrize(("line", "format_id"), [("X,a,b", "0101"), ("X,,,a,b", "0102")])
def test_node_that_is_still_connecting_is_waited_for(line, format_id):
    simulator = CoreSimulator({"a": 1, "b": 1}, slow=["a"])
    simulator.submit_grid(line, format_id=format_id)
    assert (simulator.active_subjob_nodes, simulator.explain_state("1.X")) == (
        {},
        "a is still connecting",
    )
    simulator.connect_node("a")
    assert simulator.active_subjob_nodes == {"1.X": "a"}


def test_job_priority_and_then_age_come_before_the_order_in_a_job():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_task()
    simulator.submit_grid("OLD,1,,a")
    simulator.submit_grid("NEW,999,,a")
    simulator.submit_grid("URGENT,,,a", priority=11)
    simulator.submit_grid("RAISED,,,a")
    simulator.run_operation("priority", 5, priority=200)
    simulator.finish_all_attempts()
    assert simulator.launch_order == ["1", "5.RAISED", "4.URGENT", "2.OLD", "3.NEW"]


def test_subjob_that_cannot_start_never_blocks_one_that_can():
    simulator = CoreSimulator({"a": 2, "b": 1}, unreachable=["b"])
    simulator.submit_grid("H,9,db,a", "R,8,db,a", "D,7,,b", "FREE,1,,a")
    assert list(simulator.active_subjob_nodes) == ["1.H", "1.FREE"]
    assert simulator.explain_state("1.R") == "resource db is held by 1.H on a"


@pytest.mark.parametrize(
    "end_reason",
    [
        EndReason.EXITED,
        EndReason.TIMED_OUT,
        EndReason.CANCELLED,
        EndReason.LOST,
        EndReason.LAUNCH_FAILED,
    ],
)
def test_resource_passes_to_one_subjob_of_any_job_for_every_end_reason(end_reason):
    simulator = CoreSimulator({"a": 4, "b": 4})
    simulator.submit_grid("A,,db,a")
    simulator.submit_grid("B,,db,b", "C,,db,a")
    simulator.end_attempt("1.A", 1, end_reason)
    assert list(simulator.active_subjob_nodes) == ["2.B"]


def test_unknown_holder_keeps_its_resource_until_it_is_given_up():
    simulator = CoreSimulator({"a": 1, "b": 1})
    job = simulator.submit_grid("A,,db,a", "B,,db,b")
    simulator.disconnect_node("a")
    simulator.run_iteration(3600)
    assert simulator.get_subjob_states(job) == {"1.A": "unknown", "1.B": "queued"}
    simulator.run_operation("give-up", 1)
    assert simulator.get_subjob_states(job) == {"1.A": "lost", "1.B": "preparing"}


def test_changed_resources_slots_and_queues_apply_to_what_is_queued():
    simulator = CoreSimulator({"a": 1}, resources={"db": 1})
    simulator.submit_grid("A,,db,a", "B,,db,a", "C,,db,a")
    simulator.submit_task()
    tables = {"nodes": {"a": {"slots": 3}}, "resources": {"db": 2}}
    simulator.scheduler.handle_config_changed(
        simulator.now, build_config(tables | {"queues": {"main": {"nodes": ["c"]}}})
    )
    simulator.run_iteration()
    assert simulator.active_subjob_nodes == {"1.A": "a", "1.B": "a", "2": "c"}


def test_subjobs_whose_nodes_were_never_reached_are_skipped_after_node_wait_time():
    simulator = CoreSimulator({"a": 1, "b": 1}, unreachable=["b"])
    job = simulator.submit_grid("A,,,a", "B,,,b", "EITHER,,,b,a", node_wait_time=10)
    simulator.run_iteration(9)
    assert simulator.get_subjob("1.B").state == "queued"
    simulator.run_iteration(2)
    assert simulator.get_subjob_states(job) == {
        "1.A": "preparing",
        "1.B": "skipped",
        "1.EITHER": "queued",
    }
    assert simulator.explain_state("1.B") == "b was never reached: connection refused"


def test_subjobs_wait_for_a_node_that_was_reached_and_lost_or_is_drained():
    simulator = CoreSimulator({"a": 1, "b": 1}, unreachable=["b"])
    simulator.drain_node("b")
    job = simulator.submit_grid("A1,,,a", "A2,,,a", "B,,,b")
    simulator.disconnect_node("a")
    simulator.run_iteration(3600)
    assert simulator.get_subjob_states(job) == {
        "1.A1": "unknown",
        "1.A2": "queued",
        "1.B": "queued",
    }


def test_multi_slot_task_fills_nodes_in_queue_order():
    simulator = CoreSimulator({"b": 2, "a": 2, "c": 2})
    simulator.submit_task(np=3)
    assert simulator.launched_attempts[0].slot_allocations == (("b", 2), ("a", 1))


def test_task_that_can_never_fit_is_rejected():
    with pytest.raises(GridtuiError, match="needs 5 slots, and its nodes have 4 in all"):
        CoreSimulator({"a": 2, "b": 2}).submit_task(np=5)


def test_task_is_skipped_once_its_nodes_report_too_few_slots():
    simulator = CoreSimulator({"a": 1}, nodes={})
    job = simulator.submit_task(np=2)
    assert simulator.get_job_result(job) == ("failed", 1)


def test_single_slot_subjobs_backfill_without_starving_a_multi_slot_task():
    simulator = CoreSimulator({"a": 2, "b": 2})
    simulator.submit_task()
    simulator.submit_task(np=4)
    simulator.submit_grid(*(f"N{index},,,*" for index in range(100)), "*=a,b")
    for _ in range(20):
        assert len(simulator.active_subjob_nodes) == 4
        simulator.end_attempt(list(simulator.active_subjob_nodes)[-1])
    simulator.end_attempt(1)
    for remaining in (3, 2, 1):
        assert len(simulator.active_subjob_nodes) == remaining
        simulator.end_attempt(next(iter(simulator.active_subjob_nodes)))
    assert list(simulator.active_subjob_nodes) == ["2"]


def test_max_running_limits_only_its_own_job():
    simulator = CoreSimulator({"a": 8})
    simulator.submit_grid("A,,,a", "B,,,a", "C,,,a", max_running=2)
    simulator.submit_task()
    assert list(simulator.active_subjob_nodes) == ["1.A", "1.B", "2"]
    assert simulator.explain_state("1.C") == "max_running allows 2 at once"


@pytest.mark.parametrize(
    ("report_connection", "expected_id"),
    [(CoreSimulator.connect_node, "1.HIGH"), (CoreSimulator.disconnect_node, "1.LOW")],
)
def test_resource_is_reserved_for_a_higher_priority_subjob_while_its_node_connects(
    report_connection, expected_id
):
    simulator = CoreSimulator({"a": 2, "b": 1}, slow=["b"])
    simulator.submit_grid("LOW,1,db,a", "HIGH,9,db,b", "FREE,,,a")
    assert list(simulator.active_subjob_nodes) == ["1.FREE"]
    report_connection(simulator, "b")
    assert list(simulator.active_subjob_nodes) == ["1.FREE", expected_id]


def test_short_subjobs_are_prefetched_and_a_hold_revokes_them():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_grid(*(f"D{index},,,a" for index in range(200)))
    simulator.end_attempt("1.D0", elapsed_seconds=0.01)
    prefetched = [
        attempt for attempt in simulator.state.live_attempts.values() if attempt.is_prefetched
    ]
    assert [attempt.subjob.state for attempt in prefetched] == ["queued"] * 40
    simulator.run_operation("hold", 1)
    assert simulator.revoked_attempts == prefetched
    for attempt in prefetched:
        simulator.scheduler.handle_attempt_returned(simulator.now, attempt)
    assert (job.state_counts["held"], prefetched[0].subjob.attempt_count) == (198, 0)


@pytest.mark.parametrize(
    ("resource", "settings", "elapsed_seconds"),
    [("db", {}, 0.01), ("", {"max_failures": 1}, 0.01), ("", {}, 5)],
)
def test_nothing_is_prefetched_with_limits_or_for_long_subjobs(resource, settings, elapsed_seconds):
    simulator = CoreSimulator({"a": 1}, resources={"db": 9})
    simulator.submit_grid(*(f"D{index},,{resource},a" for index in range(50)), **settings)
    simulator.end_attempt("1.D0", elapsed_seconds=elapsed_seconds)
    assert list(simulator.active_subjob_nodes) == ["1.D1"]


@pytest.mark.parametrize(("elapsed_seconds", "expected_count"), [(0.3, 3), (0.9, 2), (1.1, 1)])
def test_round_trip_time_sets_which_subjobs_are_prefetched(elapsed_seconds, expected_count):
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid(*(f"D{index},,,a" for index in range(50)))
    simulator.scheduler.handle_round_trip_measured(simulator.now, simulator.state.nodes["a"], 0.1)
    simulator.end_attempt("1.D0", elapsed_seconds=elapsed_seconds)
    assert len(simulator.state.live_attempts) == expected_count


def test_prefetch_ends_one_failure_before_max_failures():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid(*(f"D{index},,,a" for index in range(200)), max_failures=2)
    simulator.end_attempt("1.D0", elapsed_seconds=0.01)
    prefetched = list(simulator.state.live_attempts.values())[1:]
    simulator.end_attempt("1.D1", 1, elapsed_seconds=0.01)
    assert len(prefetched) == 40 and simulator.revoked_attempts == prefetched
    for attempt in prefetched:
        simulator.scheduler.handle_attempt_returned(simulator.now, attempt)
    simulator.run_iteration()
    simulator.end_attempt("1.D2", elapsed_seconds=0.01)
    assert list(simulator.active_subjob_nodes) == ["1.D3"]


@pytest.mark.parametrize("nodes", ["a", "a,b"])
def test_subjob_waits_for_a_reached_node_whose_slot_count_is_unknown_after_a_restart(nodes):
    simulator = CoreSimulator({"a": 1, "b": 1}, unreachable=["a", "b"], nodes={})
    simulator.scheduler.restore_node("a", "", False, last_connected_at=simulator.now)
    job = simulator.submit_grid(f"X,,,{nodes}", node_wait_time=10)
    simulator.run_iteration(11)
    assert simulator.get_subjob_states(job) == {"1.X": "queued"}


def test_dispatch_leaves_attempts_beyond_its_limit_to_the_next_one():
    simulator = CoreSimulator({"a": 2 * MAX_STARTS_PER_DISPATCH})
    batch_sizes = []
    simulator.observe_effects = lambda effects: batch_sizes.append(len(effects.attempts_to_launch))
    task_count = MAX_STARTS_PER_DISPATCH + 5
    simulator.submit_plan(simulator.build_plan(ArraySpec(command=("work",), count=task_count)))
    assert list(filter(None, batch_sizes)) == [MAX_STARTS_PER_DISPATCH, 5]
    assert simulator.launch_order == [f"1.{index}" for index in range(task_count)]
