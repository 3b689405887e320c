"""Records the periods in which each job is blocked, held or waiting for its start conditions."""

from gridtui.core.job_outcome import get_job_state
from gridtui.core.model import Job
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import LIVE_STATES, JobState, SubjobState
from gridtui.core.wait_periods import WaitKind, WaitPeriod


def update_wait_periods(state: SchedulerState) -> None:
    """End or begin the current period of each job that changed."""
    for job in state.effects.dirty_jobs:
        current, period = job.status.wait_period, _find_wait_period(state, job)
        if current and period and (current.kind, current.cause) == (period.kind, period.cause):
            continue
        if current:
            record_wait_period(state, job, current)
        job.status.wait_period = period


def record_wait_period(state: SchedulerState, job: Job, period: WaitPeriod) -> None:
    """Have `period` stored as one that ends now."""
    if period.started_at < state.now:
        state.effects.ended_wait_periods.append((job, period._replace(ended_at=state.now)))


def record_engine_downtime(state: SchedulerState, stopped_at: float) -> None:
    """Record for each restored job that no engine ran from `stopped_at` until now."""
    period = WaitPeriod(WaitKind.UNOBSERVED, "the engine was not running", stopped_at)
    for job in state.active_jobs.values():
        start_at = job.plan.start_conditions.start_at
        if not (job.is_awaiting_start and start_at and start_at > state.now):
            record_wait_period(
                state, job, period._replace(started_at=max(stopped_at, start_at or 0))
            )


def _find_wait_period(state: SchedulerState, job: Job) -> WaitPeriod | None:
    """Return a period that begins now, if `job` is waiting."""
    if job.blockage:
        attempts = state.get_live_attempts(job)
        is_unobserved = any(item.is_node_down or item.is_batch_unreachable for item in attempts)
        kind = WaitKind.UNOBSERVED if is_unobserved else WaitKind.BLOCKED
        return WaitPeriod(kind, job.blockage.cause, state.now)
    if job.is_awaiting_start:
        return WaitPeriod(WaitKind.START_CONDITIONS, "waiting for its start conditions", state.now)
    if job.state_counts[SubjobState.HELD] and get_job_state(job) is JobState.HELD:
        return WaitPeriod(WaitKind.BLOCKED, job.status.hold_reason or "held", state.now)
    if job.suspended_attempts:
        live_count = sum(job.state_counts[live_state] for live_state in LIVE_STATES)
        if 0 < live_count == job.suspended_count:
            return WaitPeriod(WaitKind.BLOCKED, "suspended", state.now)
    return None
