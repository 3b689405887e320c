"""How much one iteration prefetches, and how long the next one may wait."""

import pytest

from gridtui.core.lifecycle.prefetch import MAX_ATTEMPTS_PER_DISPATCH, MAX_ATTEMPTS_PER_NODE
from gridtui.core.model import AttemptOutcome
from gridtui.engine.group_commit import MAX_DELAY_SECONDS, compute_commit_delay
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.array import ArraySpec
from tests.support.core_simulator import CoreSimulator


def start_large_job(node_count, slot_count, subjob_seconds=0.001):
    """Return a simulator in which the first subjob of a large job has ended."""
    simulator = CoreSimulator({f"n{index}": slot_count for index in range(node_count)})
    simulator.submit_plan(simulator.build_plan(ArraySpec(command=("work",), count=100_000)))
    simulator.end_attempt("1.0", elapsed_seconds=subjob_seconds)
    return simulator


def test_large_cluster_is_prefetched_in_order_over_several_iterations_without_delay():
    simulator = start_large_job(node_count=4, slot_count=64)
    state = simulator.state
    nodes = [state.nodes[f"n{index}"] for index in range(4)]
    assert len(state.live_attempts) == 4 * 64 + MAX_ATTEMPTS_PER_DISPATCH
    state.effects.nodes_with_usage_change |= dict.fromkeys(nodes)
    for remaining_count in (2, 1, 0):
        simulator.scheduler.dispatch_subjobs()
        assert len(state.nodes_to_prefetch) == remaining_count
        assert (compute_commit_delay(state) == 0) == (remaining_count > 0)
        assert len(simulator.scheduler.take_effects().attempts_to_launch) == MAX_ATTEMPTS_PER_NODE
    assert [node.used_slot_count for node in nodes] == [64 + MAX_ATTEMPTS_PER_NODE] * 4
    indexes = [attempt.subjob.index for attempt in state.live_attempts.values()]
    assert indexes == list(range(1, len(indexes) + 1))


@pytest.mark.parametrize(
    ("subjob_seconds", "ended_count", "expected_delay"),
    [
        (0.001, 0, 0),
        (0.001, 10, 128 * 0.001 / 8),
        (0.1, 1, MAX_DELAY_SECONDS),
        pytest.param(0.001, 258, 0, id="the runner's queue is empty"),
        pytest.param(5, 1, 0, id="nothing is prefetched"),
    ],
)
def test_next_commit_is_delayed_only_while_no_slot_is_idle(
    subjob_seconds, ended_count, expected_delay
):
    simulator = start_large_job(node_count=1, slot_count=2, subjob_seconds=subjob_seconds)
    outcome = AttemptOutcome(EndReason.EXITED, "", 0, 0, simulator.now, subjob_seconds)
    for attempt in list(simulator.state.live_attempts.values())[:ended_count]:
        simulator.scheduler.handle_attempt_ended(simulator.now, attempt, outcome)
    simulator.scheduler.dispatch_subjobs()
    assert compute_commit_delay(simulator.state) == pytest.approx(expected_delay)


def test_members_of_a_range_fill_the_free_slots_in_order_and_within_their_limit():
    simulator = CoreSimulator({"a": 3, "b": 4, "c": 5})
    for settings in ({"max_running": 2}, {}):
        spec = ArraySpec(command=("work",), count=8, settings=settings)
        simulator.submit_plan(simulator.build_plan(spec))
    assert simulator.launch_order == ["1.0", "1.1", *(f"2.{index}" for index in range(8))]
    assert "".join(simulator.active_subjob_nodes.values()) == "aaabbbbccc"
