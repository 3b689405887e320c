"""Dispatches short subjobs before a slot is free, so that no slot waits for a round trip."""

from collections.abc import Container
from math import ceil

from gridtui.core.lifecycle.attempt_transitions import create_attempts
from gridtui.core.model import Node
from gridtui.core.scheduling.prefetch_times import compute_prefetch_times
from gridtui.core.scheduling.queue_heaps import ReadyQueue
from gridtui.core.scheduling.scheduler_state import SchedulerState

_MAX_ATTEMPTS_PER_SLOT = 128
MAX_ATTEMPTS_PER_NODE = 1024
"""A runner starts attempts one at a time, so a longer queue would only time out."""
MAX_ATTEMPTS_PER_DISPATCH = 1024
"""After this many, the other nodes wait for the next dispatch, so that no client waits long."""


def prefetch_subjobs(state: SchedulerState, excluded_nodes: Container[Node]) -> None:
    """Fill the queues of the nodes whose usage has changed, in the order of those changes."""
    nodes = state.nodes_to_prefetch
    nodes |= state.effects.nodes_with_usage_change
    max_attempt_id = state.last_attempt_id + MAX_ATTEMPTS_PER_DISPATCH
    for node in tuple(nodes):
        if state.last_attempt_id >= max_attempt_id:
            return
        del nodes[node]
        if node not in excluded_nodes:
            _fill_node_queue(state, node)


def _fill_node_queue(state: SchedulerState, node: Node) -> None:
    """Dispatch short subjobs to `node` beyond its slot count, for its runner to queue."""
    if not node.is_up or node.pause_reason or node.secondary_slot_count or node.fault:
        return
    duration_limit, lead_seconds, _ = compute_prefetch_times(node.round_trip_seconds)
    while queue := state.ready_queues.find_best_queue_for_node(node):
        head = queue.entries[0][1]
        step, constraints = head.step, queue.constraints
        duration = step.mean_duration_seconds
        if duration is None or duration > duration_limit:
            return
        if constraints.limits or not constraints.is_minimal or node in step.launch_faults:
            return
        missing_count = _count_missing_attempts(node, queue, lead_seconds / max(duration, 1e-4))
        if missing_count <= 0:
            return
        if max_failures := step.plan.settings.max_failures:
            job = step.job
            # An attempt that uploads files frees its slot before its runner records the failure.
            if job.status.failure_count + 1 >= max_failures or job.stages_files:
                return
            job.prefetch_generation = job.prefetch_generation or state.last_attempt_id
        # Only half are taken, because the node's share shrinks with the ready queue.
        count = ceil(missing_count / 2)
        create_attempts(state, head, ((node, 1),), constraints, max_count=count, is_prefetched=True)


def _count_missing_attempts(node: Node, queue: ReadyQueue, lead_count: float) -> int:
    """Return how many more attempts `node` needs to have `lead_count` queued for each slot."""
    step, slot_count = queue.entries[0][1].step, node.slot_count
    # The last subjobs of a queue are left for whichever node is free first.
    queued_count = len(queue.entries) + step.subjob_count - len(step.subjobs)
    fair_share = queued_count // (slot_count * len(queue.target_nodes))
    max_depth = min(_MAX_ATTEMPTS_PER_SLOT, ceil(MAX_ATTEMPTS_PER_NODE / slot_count))
    depth = min(ceil(lead_count), max_depth, fair_share)
    return slot_count * (1 + depth) - node.used_slot_count
