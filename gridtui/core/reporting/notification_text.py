"""Formats the standard input of a job's `notify` command."""

from gridtui.core.events import NotificationTrigger
from gridtui.core.model import Job
from gridtui.core.reporting.explanations import format_subjob_explanation
from gridtui.core.reporting.summary import format_job_summary
from gridtui.core.reporting.view_builders import build_job_detail_view
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import SubjobState

_HEADLINES = {
    NotificationTrigger.FAILURE: "has its first failure",
    NotificationTrigger.LATE: "misses its due time",
    NotificationTrigger.UNKNOWN: "has subjobs on an unreachable node",
    NotificationTrigger.CRASH_LOOP: "may be delayed, as the engine keeps crashing",
}


def format_notification_text(state: SchedulerState, job: Job, trigger: NotificationTrigger) -> str:
    """Return a headline for `trigger`, the job's summary, and why a subjob is unknown."""
    lines = [format_job_summary(build_job_detail_view(state, job))]
    if trigger in _HEADLINES:
        lines.insert(0, f"Job {job.id} ({job.plan.name}) {_HEADLINES[trigger]}.")
    if job.state_counts[SubjobState.UNKNOWN] and not job.blockage:
        example = next(subjob for subjob in job.subjobs if subjob.state is SubjobState.UNKNOWN)
        lines.append(format_subjob_explanation(state, example))
    return "".join(f"{line}\n" for line in lines)
