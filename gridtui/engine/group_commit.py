"""Decides how long events may accumulate, so that one commit covers more of them."""

from gridtui.core.model import Attempt
from gridtui.core.scheduling.scheduler_state import SchedulerState

MAX_GROUP_RESULT_COUNT = 1024
"""More results would save little of the commit's cost, and would outgrow the processor's cache."""
MAX_DELAY_SECONDS = 0.05
# A runner may keep its results until half of its queue is done, and a duration is only estimated.
_QUEUE_TIME_FRACTION = 1 / 8


def compute_commit_delay(state: SchedulerState) -> float:
    """Return the least time between the iteration that commits `state.effects` and the next one.

    A commit costs as much CPU time as about 15 short subjobs. There is a delay only while every
    launch goes to the queue of a busy runner, so that it leaves no slot idle.
    """
    attempts = state.effects.attempts_to_launch
    if not attempts or state.nodes_to_prefetch or not all(item.is_prefetched for item in attempts):
        return 0
    last_attempts = {attempt.node_name: attempt for attempt in attempts}.values()
    queue_seconds = min(_estimate_queue_seconds(state, attempt) for attempt in last_attempts)
    return min(MAX_DELAY_SECONDS, _QUEUE_TIME_FRACTION * queue_seconds)


def _estimate_queue_seconds(state: SchedulerState, attempt: Attempt) -> float:
    """Return how long the prefetched `attempt`, the last in its runner's queue, will wait."""
    # On a batch queue, whose slots are unlimited, the depth is 0.
    node = state.nodes[attempt.node_name]
    depth = max(0, node.used_slot_count / max(1, node.slot_count) - 1)
    return depth * (attempt.subjob.step.mean_duration_seconds or 0)
