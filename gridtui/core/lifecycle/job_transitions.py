"""Job transitions: submission, restoration after a restart, generated subjobs and cancellation."""

from functools import partial

from gridtui.core import job_builder
from gridtui.core.events import EventKind
from gridtui.core.job_size import check_subjob_count, count_subjobs
from gridtui.core.lifecycle.attempt_transitions import acquire_slots, stop_attempt
from gridtui.core.lifecycle.job_start import begin_waiting, stop_waiting
from gridtui.core.lifecycle.node_transitions import mark_attempt_unreachable
from gridtui.core.lifecycle.step_transitions import (
    end_unstarted_subjob,
    rebuild_step_graph,
    update_job_pending_states,
    update_pending_states,
)
from gridtui.core.model import Job, JobStatus, Step, Subjob
from gridtui.core.plan import JobPlan, SubjobSpec, Submitter
from gridtui.core.scheduling.capacity import describe_shortage
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.scheduling.start_conditions import record_parent_state
from gridtui.core.states import PENDING_STATES, SubjobState
from gridtui.errors import InvalidInputError
from gridtui.formats.durations import format_duration


def prepare_job(state: SchedulerState, plan: JobPlan, submitter: Submitter) -> Job:
    """Build the next job without admitting it. Raise InvalidInputError if it can never start."""
    check_subjob_count(count_subjobs(plan.steps))
    conditions = plan.start_conditions
    status = JobStatus(
        submitted_at=state.now,
        activated_at=state.now,
        has_unmet_conditions=bool(
            conditions.start_at or conditions.dependencies or conditions.awaited_paths
        ),
        dependencies=list(conditions.dependencies),
        awaited_paths=list(conditions.awaited_paths),
    )
    if conditions.is_held:
        status.hold_reason = f"Held by {submitter.operator} at the submit"
    job = job_builder.build_job(state.last_job_id + 1, plan, submitter, status)
    for step in job.steps:
        if step.subjobs or step.plan.round:
            constraints = state.get_constraints(
                step.subjobs[0] if step.subjobs else Subjob(step, 0)
            )
            if cause := describe_shortage(constraints, state.get_eligible_nodes(constraints)):
                subject = f"Step {step.name}" if job.has_multiple_work_steps else "The job"
                raise InvalidInputError(f"{subject} can never start: {cause}.")
    return job


def admit_job(state: SchedulerState, job: Job) -> None:
    """Activate a new job, and revoke the prefetched attempts of jobs with a lower priority."""
    state.last_job_id = job.id
    text = f"{job.plan.kind} job {job.plan.name}"
    if job.plan.business_date:
        text += f" for {job.plan.business_date}"
    if job.plan.occurrence_label:
        text += f", due {job.plan.occurrence_label}"
    state.record_event(EventKind.SUBMIT, job, str(job.id), text, job.submitter.operator)
    for attempt in state.live_attempts.values():
        is_revocable = attempt.is_prefetched and not attempt.is_batch
        if is_revocable and attempt.subjob.step.job.priority < job.priority:
            state.effects.attempts_to_revoke.append(attempt)
    activate_job(state, job)


def restore_job(state: SchedulerState, job: Job) -> None:
    """Activate a job that the previous engine left unfinished."""
    for subjob in job.subjobs:
        if attempt := subjob.live_attempt:
            acquire_slots(state, attempt, state.get_constraints(subjob))
            if not attempt.is_batch:
                mark_attempt_unreachable(state, attempt)
                state.request_connection(state.nodes[attempt.node_name])
    activate_job(state, job)


def activate_job(state: SchedulerState, job: Job) -> None:
    """Add `job` to the active jobs, start its deadline, and queue the subjobs that can run."""
    state.active_jobs[job.id] = job
    job.stages_files = any(step.plan.stages_files for step in job.steps)
    state.effects.dirty_jobs[job] = None
    for step in job.steps:
        if step.launch_faults:
            step.launch_faults.clear()
            state.invalidate_node_choices()
    if deadline := job.plan.settings.deadline:
        since = job.status.activated_at
        due_at = max(since, job.plan.start_conditions.start_at or 0) + deadline
        state.schedule_timer(due_at, partial(_handle_deadline, state, job.id, since, deadline))
    record_parent_state(state, job)
    begin_waiting(state, job)
    rebuild_step_graph(state, job)


def generate_subjobs(
    state: SchedulerState, start_step: Step, specs: tuple[SubjobSpec, ...]
) -> None:
    """Add the subjobs of the placement that a start program printed."""
    changed_steps = job_builder.populate_generated_steps(start_step, specs)
    state.effects.dirty_steps |= dict.fromkeys(changed_steps)
    _initialize_new_subjobs(state, start_step.job)


def generate_rounds(state: SchedulerState, probe_step: Step, round_sizes: list[int]) -> None:
    """Add the rounds that an array's probe announced."""
    state.effects.dirty_steps |= dict.fromkeys(job_builder.add_round_steps(probe_step, round_sizes))
    if len(round_sizes) > 1:
        rebuild_step_graph(state, probe_step.job)
    _initialize_new_subjobs(state, probe_step.job)


def _initialize_new_subjobs(state: SchedulerState, job: Job) -> None:
    """Publish the subjobs just added to `job`, and apply the job's hold or cancel to them."""
    for step in job.steps:
        if not step.state_counts[SubjobState.WAITING]:
            continue
        if job.status.hold_reason or job.status.cancel_reason:
            for subjob in step.subjobs:
                subjob.hold_reason = "" if step.plan.is_final else job.status.hold_reason
            update_pending_states(state, step, step.subjobs)
        else:
            state.effects.subjobs_to_publish += (subjob.change_key for subjob in step.subjobs)


def cancel_job(state: SchedulerState, job: Job, reason: str, is_immediate: bool) -> None:
    """Cancel all of a job's subjobs. The finally order still runs, unless `is_immediate`."""
    is_immediate |= job.is_awaiting_start
    job.status.cancel_reason = job.status.cancel_reason or reason
    state.effects.dirty_jobs[job] = None
    for step in job.steps:
        if not step.unfinished_count:
            continue
        for subjob in step.subjobs:
            if step.plan.is_final and not is_immediate:
                subjob.hold_reason = ""
                state.effects.dirty_subjobs[subjob.change_key] = None
            elif attempt := subjob.live_attempt:
                stop_attempt(state, attempt, reason, is_immediate)
            elif subjob.state in PENDING_STATES:
                end_unstarted_subjob(state, subjob, SubjobState.CANCELLED, reason)
    stop_waiting(state, job)
    update_job_pending_states(state, job)


def _handle_deadline(
    state: SchedulerState, job_id: int, activated_at: float, deadline: float
) -> None:
    job = state.active_jobs.get(job_id)
    if job and (job.status.activated_at, job.plan.settings.deadline) == (activated_at, deadline):
        reason = f"Deadline of {format_duration(deadline)} exceeded"
        if not job.status.is_overdue:
            state.record_event(EventKind.CANCEL, job, str(job.id), reason)
        job.status.is_overdue = True
        cancel_job(state, job, reason, is_immediate=False)
