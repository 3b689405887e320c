"""Tracks whether a runner has stopped an attempt's processes, and for how long."""

from gridtui.core.model import Attempt
from gridtui.core.scheduling.scheduler_state import SchedulerState


def request_suspension(state: SchedulerState, attempt: Attempt, reason: str) -> None:
    """Ask the engine to suspend `attempt`, or to resume it if `reason` is empty."""
    attempt.suspend_reason = reason
    state.effects.dirty_subjobs[attempt.subjob] = None
    state.effects.attempts_to_suspend_or_resume.append(attempt)


def record_reported_suspension(state: SchedulerState, attempt: Attempt, is_suspended: bool) -> None:
    """Record a runner's report. If it is not what was requested, repeat the request."""
    set_attempt_suspended(state, attempt, is_suspended)
    if is_suspended != bool(attempt.suspend_reason) and not attempt.stop_intent:
        state.effects.attempts_to_suspend_or_resume.append(attempt)


def set_attempt_suspended(state: SchedulerState, attempt: Attempt, is_suspended: bool) -> None:
    """Begin or end a period of suspension, unless `attempt` is already in that condition."""
    suspended_attempts = attempt.subjob.step.job.suspended_attempts
    if attempt.suspended_at is None and is_suspended:
        attempt.suspended_at = state.now
        suspended_attempts.add(attempt)
    elif attempt.suspended_at is not None and not is_suspended:
        attempt.suspended_seconds += max(0, state.now - attempt.suspended_at)
        attempt.suspended_at = None
        suspended_attempts.remove(attempt)
    else:
        return
    state.effects.dirty_subjobs[attempt.subjob] = None
