"""Marks the jobs that are blocked, and notifies of each that stays so for `node_wait_time`."""

from functools import partial

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.model import Blockage, Job
from gridtui.core.scheduling.blockages import BlockageFinder, may_have_blocked_jobs
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import ConnectionState


def update_blocked_jobs(state: SchedulerState) -> None:
    """Recompute the blockage of each job that changed, or of all jobs if a cause may have."""
    if state.has_stale_blockages:
        state.has_stale_blockages = False
        state.may_have_blocked_jobs = may_have_blocked_jobs(state)
        jobs = list(state.active_jobs.values())
    elif state.may_have_blocked_jobs:
        jobs = list(state.effects.dirty_jobs)
    else:
        return
    finder = BlockageFinder(state)
    for job in jobs:
        blockage = finder.find_job_blockage(job) if state.may_have_blocked_jobs else None
        if blockage != job.blockage:
            _set_blockage(state, job, blockage)
        if not blockage and NotificationTrigger.BLOCKED in job.status.sent_notifications:
            _rearm_notification(state, job)


def _set_blockage(state: SchedulerState, job: Job, blockage: Blockage | None) -> None:
    if blockage and not job.blockage:
        job.blocked_at = state.now
        due_at = state.now + job.plan.settings.node_wait_time
        state.schedule_timer(due_at, partial(_report_blockage, state, job.id, state.now))
    job.blockage = blockage
    state.effects.dirty_jobs[job] = None


def _rearm_notification(state: SchedulerState, job: Job) -> None:
    """Let the job's next blockage notify again, unless a restarted engine is still connecting."""
    nodes = state.nodes.values()
    if not any(node.connection_state is ConnectionState.CONNECTING for node in nodes):
        job.status.sent_notifications.remove(NotificationTrigger.BLOCKED)
        state.effects.dirty_jobs[job] = None


def _report_blockage(state: SchedulerState, job_id: int, blocked_at: float) -> None:
    job = state.active_jobs.get(job_id)
    if not (job and job.blockage and job.blocked_at == blocked_at):
        return
    if NotificationTrigger.BLOCKED not in job.status.sent_notifications:
        state.record_event(EventKind.BLOCKED, job, str(job.id), job.blockage.format_sentences())
        state.queue_notification(job, NotificationTrigger.BLOCKED)
        job.status.sent_notifications.add(NotificationTrigger.BLOCKED)
        state.effects.dirty_jobs[job] = None
