"""Derives a job's state, exit code and name lock from the states of its subjobs."""

from collections import Counter
from collections.abc import Mapping

from gridtui.core.model import Job, Step, StepPhase
from gridtui.core.plan import JobKind
from gridtui.core.states import (
    FAILURE_STATES,
    LIVE_STATES,
    SUCCESSFUL_STATES,
    UNSUCCESSFUL_STATES,
    JobState,
    SubjobState,
    format_job_state,
    format_state_counts,
    get_job_label,
)
from gridtui.errors import ExitCode


def get_job_state(job: Job) -> JobState:
    """Derive the state of `job` from its status and its subjobs' state counts."""
    status, counts = job.status, job.state_counts
    if status.ended_at is not None:
        return _get_end_state(job, job.steps, counts)
    if status.cancel_reason:
        return JobState.CANCELLING
    if any(counts[state] for state in LIVE_STATES):
        return JobState.RUNNING
    if counts[SubjobState.HELD] and not counts[SubjobState.QUEUED]:
        return JobState.HELD
    return JobState.QUEUED if status.started_at is None else JobState.RUNNING


def get_state_before_finally(job: Job) -> JobState:
    """Return the state in which a flow would end if it had no finally order."""
    counts: Counter[SubjobState] = Counter()
    steps = [step for step in job.steps if not step.plan.is_final]
    for step in steps:
        counts.update(step.state_counts)
    return _get_end_state(job, steps, counts)


def _get_end_state(job: Job, steps: list[Step], counts: Mapping[SubjobState, int]) -> JobState:
    if not any(counts[state] for state in UNSUCCESSFUL_STATES):
        return JobState.WARNING if counts[SubjobState.WARNING] else JobState.SUCCEEDED
    if all(step.phase is StepPhase.SUCCEEDED for step in steps):
        return JobState.WARNING  # `tolerated_failures` covers every failure
    # Cancelling every subjob that could run counts as cancelling the job.
    has_results = any(counts[state] for state in SUCCESSFUL_STATES | FAILURE_STATES)
    if job.status.cancel_reason or (counts[SubjobState.CANCELLED] and not has_results):
        return JobState.CANCELLED
    return JobState.FAILED


def has_start_failed(job: Job) -> bool:
    """Return whether the job's start program or probe did not succeed."""
    step = job.steps[0]
    has_generator = job.plan.kind != JobKind.FLOW and step.plan.is_generator
    return has_generator and step.subjobs[0].state in UNSUCCESSFUL_STATES


def get_exit_code(job: Job) -> int | None:
    """Return the exit code of a submit that waits for `job`, or None if it has not ended."""
    if job.status.ended_at is None:
        return None
    state = get_job_state(job)
    if job.plan.kind == JobKind.TASK:
        (subjob,) = job.steps[0].subjobs
        settings = subjob.step.plan.settings
        exit_status = (subjob.latest_attempt and subjob.latest_attempt.exit_status) or 0
        was_accepted = exit_status > max(settings.warning_threshold, settings.error_threshold)
        if state is not JobState.CANCELLED and subjob.state is SubjobState.FAILED:
            return exit_status or ExitCode.FAILED
        if subjob.state in SUCCESSFUL_STATES and not was_accepted:
            return exit_status
    if state is JobState.FAILED:
        if job.plan.kind == JobKind.GRID and has_start_failed(job):
            return job.status.rejection_exit_code or ExitCode.START_PROGRAM_FAILED
        return ExitCode.FAILED
    return ExitCode.CANCELLED if state is JobState.CANCELLED else ExitCode.OK


def holds_name_lock(job: Job) -> bool:
    """Return whether `job` prevents other jobs from using its name."""
    if not job.plan.has_exclusive_name:
        return False
    if job.status.ended_at is None:
        return True
    return get_job_state(job) is JobState.FAILED and not has_start_failed(job)


def describe_job_outcome(job: Job) -> str:
    """Return the job's state and subjob counts, as in "failed: 3 succeeded, 1 failed"."""
    counts, suspended_count = job.state_counts, job.suspended_count
    label = get_job_label(
        get_job_state(job), counts, suspended_count, is_blocked=bool(job.blockage)
    )
    state = format_job_state(label, has_ended=job.status.ended_at is not None)
    return f"{state}: {format_state_counts(counts, suspended_count)}"
