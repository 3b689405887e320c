"""Keeps a job's steps closed until its start conditions are met, and reports a job that is late."""

from functools import partial

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.lifecycle.step_transitions import advance_steps
from gridtui.core.model import Job
from gridtui.core.scheduling import start_conditions
from gridtui.core.scheduling.scheduler_state import SchedulerState


def begin_waiting(state: SchedulerState, job: Job) -> None:
    """Start to wait for the conditions and `due` time of a job, before its graph is rebuilt."""
    conditions, status = job.plan.start_conditions, job.status
    if conditions.due_at and not status.is_late:
        state.schedule_timer(conditions.due_at, partial(_handle_due_time, state, job.id))
    job.is_awaiting_start = status.has_unmet_conditions and not status.cancel_reason
    if job.is_awaiting_start:
        start_conditions.register_waiting_job(state, job)
        if conditions.start_at:
            state.schedule_timer(conditions.start_at, partial(_handle_start_time, state, job.id))


def start_ready_jobs(state: SchedulerState) -> None:
    """Open the steps of each job in `jobs_to_check` whose conditions are met."""
    while state.jobs_to_check:
        job = next(iter(state.jobs_to_check))
        del state.jobs_to_check[job]
        if not job.is_awaiting_start:
            continue
        if not start_conditions.list_unmet_conditions(state, job):
            job.status.has_unmet_conditions = False
            stop_waiting(state, job)
        elif not any(step.unfinished_count for step in job.steps):
            stop_waiting(state, job)
        elif (blockage := start_conditions.find_start_blockage(state, job)) != job.start_blockage:
            job.start_blockage = blockage
            state.has_stale_blockages = True


def stop_waiting(state: SchedulerState, job: Job) -> None:
    """Let the steps of `job` open. A rerun waits again if `has_unmet_conditions` is still set."""
    if job.is_awaiting_start:
        start_conditions.unregister_waiting_job(state, job)
        job.is_awaiting_start = False
        state.has_stale_blockages |= job.start_blockage is not None
        job.start_blockage = None
        state.jobs_to_check |= state.dependents.get(job.id, {})
        state.effects.dirty_jobs[job] = None
        for step in job.steps:
            step.pending_predecessor_count -= 1
        advance_steps(state, job.steps)


def report_late_job(state: SchedulerState, job: Job, text: str) -> None:
    """Record and notify, once for each job, that `job` misses its `due` time."""
    if not job.status.is_late:
        job.status.is_late = True
        state.effects.dirty_jobs[job] = None
        state.record_event(EventKind.LATE, job, str(job.id), text)
        state.queue_notification(job, NotificationTrigger.LATE)


def _handle_due_time(state: SchedulerState, job_id: int) -> None:
    job = state.active_jobs.get(job_id)
    # A step of the clock moves a timer away from its time.
    if job and (job.plan.start_conditions.due_at or 0) <= state.now:
        report_late_job(state, job, f"it was due at {job.plan.start_conditions.due_label}")


def _handle_start_time(state: SchedulerState, job_id: int) -> None:
    if job := state.active_jobs.get(job_id):
        state.jobs_to_check[job] = None
