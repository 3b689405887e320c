"""What the engine does by itself to jobs that make it crash, or that it cannot load."""

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.lifecycle.job_transitions import activate_job
from gridtui.core.model import BATCH_NODE_NAME, Job
from gridtui.core.operations.apply import apply_operation
from gridtui.core.operations.request import OperationRequest
from gridtui.core.quarantine import is_placeholder
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.selection import Selection


def report_crash_loop(state: SchedulerState, crash_count: int, causing_job: Job | None) -> None:
    """Notify every active job of a crash loop, and hold `causing_job`, the job that causes it."""
    text = f"crash loop: the engine crashed {crash_count} times"
    if causing_job:
        text += (
            f", each time because of job {causing_job.id} ({causing_job.plan.name}), which is held"
        )
    state.record_event(EventKind.ENGINE, None, "", text)
    if causing_job and not causing_job.status.hold_reason and not is_placeholder(causing_job):
        note = f"this job was involved in the engine's last {crash_count} crashes"
        request = OperationRequest("hold", (str(causing_job.id),), operator="gridtui", note=note)
        apply_operation(
            state, request, [Selection(causing_job, causing_job.subjobs, is_whole_job=True)]
        )
    for job in state.active_jobs.values():
        state.effects.dirty_jobs[job] = None
        state.queue_notification(job, NotificationTrigger.CRASH_LOOP)


def quarantine_job(
    state: SchedulerState, placeholder: Job, cause: str, node_names_by_attempt: dict[int, str]
) -> None:
    """Activate the held `placeholder` of a job that cannot be loaded because of `cause`."""
    reason = (
        f'Quarantined, as it cannot be loaded. {cause} "gridtui cancel {placeholder.id}" ends it, '
        'and the next engine after "gridtui engine stop" tries again.'
    )
    placeholder.status.hold_reason = placeholder.subjobs[0].hold_reason = reason
    for attempt_id, node_name in node_names_by_attempt.items():
        state.quarantined_attempts[attempt_id] = placeholder.id, node_name
    state.record_event(EventKind.ENGINE, placeholder, str(placeholder.id), reason)
    activate_job(state, placeholder)
    state.queue_notification(placeholder, NotificationTrigger.BLOCKED)


def abandon_quarantined_attempts(state: SchedulerState, job: Job) -> None:
    """Make the live attempts of the cancelled placeholder `job` orphans."""
    node_names = set()
    for attempt_id, (job_id, node_name) in list(state.quarantined_attempts.items()):
        if job_id == job.id:
            del state.quarantined_attempts[attempt_id]
            node_names.add(node_name)
    for node in map(state.get_or_create_node, node_names - {BATCH_NODE_NAME}):
        node.has_abandoned_attempts = True
        state.effects.dirty_nodes[node] = None
        state.request_connection(node)
