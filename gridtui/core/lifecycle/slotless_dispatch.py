"""Starts the subjobs that take no slot, for which a node may be full or drained."""

from gridtui.core.lifecycle.attempt_transitions import create_attempts
from gridtui.core.lifecycle.step_transitions import (
    advance_steps,
    skip_oversized_subjobs,
    skip_queued_subjob,
)
from gridtui.core.model import Node, Step
from gridtui.core.scheduling.queue_heaps import ReadyQueue
from gridtui.core.scheduling.scheduler_state import SchedulerState


def dispatch_slotless_subjobs(state: SchedulerState) -> None:
    """Start each such subjob whose node is up, and skip each whose node cannot run it."""
    while True:
        steps: dict[Step, None] = {}
        for queue in state.ready_queues.list_slotless_queues():
            _dispatch_queue(state, queue, steps)
        if not steps:
            return
        # A step that ends may open another with such subjobs.
        advance_steps(state, steps)
        skip_oversized_subjobs(state)


def _dispatch_queue(state: SchedulerState, queue: ReadyQueue, steps: dict[Step, None]) -> None:
    """Dispatch what can start of `queue`, and add the steps of skipped subjobs to `steps`."""
    (node,) = queue.eligible_nodes
    constraints = queue.constraints
    while head := queue.peek_entry():
        subjob = head[1]
        if reason := _describe_unusable_node(node, subjob.step):
            skip_queued_subjob(state, subjob, reason)
            steps[subjob.step] = None
        elif node.is_up and all(
            count <= limit.free_count for limit, count in constraints.iter_limit_counts()
        ):
            create_attempts(state, subjob, ((node, 0),), constraints)
        else:
            return


def _describe_unusable_node(node: Node, step: Step) -> str:
    """Return why `node` cannot start an attempt of `step`, or an empty string."""
    if node.is_down:
        return f"unreachable: {node.disconnect_reason}"
    for fault in (node.fault, step.launch_faults.get(node)):
        if fault and fault.is_active:
            return fault.reason
    return node.pause_reason
