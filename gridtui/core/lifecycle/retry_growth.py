"""Raises the memory or time limit that an attempt exceeded, for the subjob's retry."""

import signal
from bisect import bisect_left

from gridtui.core.model import Attempt, AttemptOutcome, Subjob
from gridtui.core.resources import GrownLimits
from gridtui.core.scheduling.capacity import may_ever_fit
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.formats.durations import format_duration
from gridtui.runner.shared.protocol import EndReason
from gridtui.runner.shared.sizes import MAX_MEMORY_BYTES, format_memory_size, parse_memory_size

_MAX_TIME_LIMIT_SECONDS = 365 * 86400
# A batch job's cgroup may kill a process at the limit, before the runner sees it exceeded.
_KILLED_AT_LIMIT_FRACTION = 0.9


def grow_exceeded_limit(state: SchedulerState, attempt: Attempt, outcome: AttemptOutcome) -> str:
    """Apply `retry_growth` to the attempt's subjob. Return the new limit as text, or ""."""
    subjob = attempt.subjob
    plan = subjob.step.plan
    factor = plan.settings.retry_growth
    memory_bytes, time_limit = subjob.memory_bytes, subjob.effective_plan.settings.time_limit
    if time_limit and outcome.end_reason is EndReason.TIMED_OUT:
        max_seconds = plan.batch_options.walltime_seconds if attempt.is_batch else None
        grown_time_limit = min(time_limit * factor, max_seconds or _MAX_TIME_LIMIT_SECONDS)
        if grown_time_limit > time_limit:
            subjob.grown_limits = GrownLimits(memory_bytes, grown_time_limit)
            return format_duration(grown_time_limit)
    elif memory_bytes and _has_exceeded_memory(outcome, memory_bytes):
        grown_bytes = min(round(memory_bytes * factor), MAX_MEMORY_BYTES)
        if not attempt.is_batch:
            grown_bytes = _limit_to_node_size(state, subjob, grown_bytes)
        elif plan.queue_config and plan.queue_config.max_memory:
            grown_bytes = min(grown_bytes, parse_memory_size(plan.queue_config.max_memory))
        if grown_bytes > memory_bytes:
            subjob.grown_limits = GrownLimits(grown_bytes, time_limit)
            return format_memory_size(grown_bytes)
    return ""


def _has_exceeded_memory(outcome: AttemptOutcome, limit_bytes: int) -> bool:
    if outcome.end_reason is EndReason.EXITED and outcome.signal_number == signal.SIGKILL:
        return outcome.peak_memory_bytes >= _KILLED_AT_LIMIT_FRACTION * limit_bytes
    return outcome.end_reason is EndReason.MEMORY_LIMIT_EXCEEDED


def _limit_to_node_size(state: SchedulerState, subjob: Subjob, memory_bytes: int) -> int:
    """Return the most memory, up to `memory_bytes`, with which `subjob` fits its known nodes."""
    constraints = state.get_constraints(subjob)
    nodes = [node for node in state.get_eligible_nodes(constraints) if node.memory_bytes]

    def is_too_large(size_bytes: int) -> bool:
        return not may_ever_fit(constraints._replace(memory_bytes=size_bytes), nodes)

    return bisect_left(range(memory_bytes + 1), True, key=is_too_large) - 1
