"""The rerun and accept operations, which let a job continue after a failure."""

import copy

from msgspec import structs

from gridtui.config.settings import Settings
from gridtui.core.job_builder import sort_steps
from gridtui.core.lifecycle.job_transitions import activate_job
from gridtui.core.lifecycle.job_waits import record_wait_period
from gridtui.core.model import Job, Step, Subjob
from gridtui.core.operations.request import OperationRequest, format_operator_reason
from gridtui.core.plan import BUSINESS_DATE_VARIABLE, JobKind, StdinSource, StepRole
from gridtui.core.scheduling.capacity import describe_shortage
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.selection import Selection
from gridtui.core.states import (
    PENDING_STATES,
    SUCCESSFUL_STATES,
    TERMINAL_STATES,
    UNSUCCESSFUL_STATES,
    SubjobState,
)
from gridtui.core.wait_periods import WaitKind, WaitPeriod
from gridtui.errors import InvalidInputError
from gridtui.formats.array_protocol import ARRAY_STDIN_MESSAGE

_IMMUTABLE_SETTINGS = ("queue", "max_running", "datainfo_delimiter", "shell")
_REQUEST_SETTINGS = ("cpus", "memory", "gpus", "resources")


def select_rerun_targets(
    state: SchedulerState, request: OperationRequest, selection: Selection
) -> list[Subjob]:
    """Return a job's unsuccessful subjobs, or the ended subjobs among those that are named."""
    _require_not_ending(selection.job)
    states = UNSUCCESSFUL_STATES if selection.is_whole_job else TERMINAL_STATES
    targets = [
        subjob
        for subjob in selection.subjobs
        if subjob.state in (UNSUCCESSFUL_STATES if subjob.step.plan.is_generator else states)
    ]
    for subjob in find_dependent_subjobs(targets):
        if subjob.live_attempt and not subjob.live_attempt.is_prefetched:
            raise InvalidInputError(
                f"{subjob.id} is using those results now. Wait for it, or cancel it."
            )
    _validate_setting_changes(request, selection, targets)
    if request.node_name or request.settings.keys() & _REQUEST_SETTINGS:
        for subjob in {subjob.step: subjob for subjob in targets}.values():
            _validate_capacity(state, subjob, request)
    return targets


def _validate_setting_changes(
    request: OperationRequest, selection: Selection, targets: list[Subjob]
) -> None:
    """Raise InvalidInputError if a rerun of `targets` cannot apply `request.settings`."""
    job = selection.job
    for name in _IMMUTABLE_SETTINGS:
        if name in request.settings:
            raise InvalidInputError(f"A rerun cannot change {name}. Submit the job again.")
    if job.status.stdin_attempt_number and "stdin" not in request.settings:
        raise InvalidInputError(
            f"Job {job.id} read piped input, which was not stored, so its rerun needs stdin.",
            f'Pipe the input into "gridtui rerun --stdin - {job.id}", or use --stdin FILE.',
        )
    if request.stdin and any(subjob.step.plan.round for subjob in targets):
        raise InvalidInputError(ARRAY_STDIN_MESSAGE)
    changes_transfers = request.settings.keys() & {"send", "fetch", "stdin"}
    if changes_transfers and any(subjob.live_attempt for subjob in job.subjobs):
        raise InvalidInputError(
            f'A rerun can change send, fetch or stdin only after "gridtui wait {job.id}".'
        )
    business_date = job.plan.business_date
    if business_date and request.env.get(BUSINESS_DATE_VARIABLE, business_date) != business_date:
        raise InvalidInputError(
            f"A rerun cannot change {BUSINESS_DATE_VARIABLE}: job {job.id} is for {business_date}."
        )
    if request.changes_steps and not selection.is_whole_job:
        steps = {subjob.step for subjob in targets}
        if any(step.state_counts[pending] for step in steps for pending in PENDING_STATES):
            raise InvalidInputError(
                f"The subjobs of a step share their settings, and others of job {job.id} are "
                f"still to start. To change theirs too, rerun {job.id} as a whole."
            )


def _validate_capacity(state: SchedulerState, subjob: Subjob, request: OperationRequest) -> None:
    """Raise InvalidInputError if `subjob` can never start with the request's node and settings."""
    plan, node_name = subjob.step.plan, request.node_name or ""
    if plan.role is not StepRole.WORK:
        return
    if plan.is_local and node_name:
        raise InvalidInputError(
            f"{subjob.id} was submitted with --local, so it cannot run on {node_name}."
        )
    step = copy.replace(
        subjob.step, plan=plan.replace_settings(_merge_settings(plan.settings, request))
    )
    constraints = state.get_constraints(
        structs.replace(subjob, step=step, pinned_node_name=node_name, grown_limits=None)
    )
    if cause := describe_shortage(constraints, state.get_eligible_nodes(constraints)):
        location = f" on {node_name}" if node_name else ""
        raise InvalidInputError(f"{subjob.id} cannot run{location}: {cause}.")


def select_accept_targets(selection: Selection) -> list[Subjob]:
    """Return the unsuccessful subjobs to accept. Those blocked by a dependency run afterwards."""
    _require_not_ending(selection.job)
    unsuccessful = [subjob for subjob in selection.subjobs if subjob.state in UNSUCCESSFUL_STATES]
    targets = [subjob for subjob in unsuccessful if not subjob.is_blocked_by_dependency]
    if not targets and not selection.is_whole_job:
        targets = unsuccessful
    for subjob in targets:
        if subjob.step.plan.is_generator:
            raise InvalidInputError(
                f"{subjob.id} cannot be accepted, as the job needs its output. Rerun it."
            )
    return selection.require_subjobs(targets, "accept", "has ended without success")


def _require_not_ending(job: Job) -> None:
    is_in_finally = any(subjob.live_attempt for subjob in _list_final_subjobs(job))
    if job.status.ended_at is None and (job.status.cancel_reason or is_in_finally):
        activity = "running its finally order" if is_in_finally else "being cancelled"
        raise InvalidInputError(
            f'Job {job.id} is still {activity}. Try again after "gridtui wait {job.id}".'
        )


def find_dependent_subjobs(subjobs: list[Subjob]) -> list[Subjob]:
    """Return the subjobs that depend, directly or not, on the successful ones among `subjobs`."""
    affected: dict[Step, set[int]] = {}
    for subjob in subjobs:
        if subjob.state in SUCCESSFUL_STATES:
            affected.setdefault(subjob.step, set()).add(subjob.index)
    if not affected:
        return []
    dependents: list[Subjob] = []
    for step in sort_steps(subjobs[0].step.job):
        if any(dependency in affected for dependency in step.dependencies):
            indexes = {subjob.index for subjob in step.subjobs}
        elif step.followed_step in affected:
            indexes = affected[step.followed_step]
        else:
            continue
        affected[step] = affected.get(step, set()) | indexes
        dependents += [subjob for subjob in step.subjobs if subjob.index in indexes]
    sources = set(subjobs)
    return [subjob for subjob in dependents if subjob not in sources]


def rerun_subjobs(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    """Apply `request.settings`, reset the selected subjobs to pending, and reopen the job."""
    job = selection.job
    _reset_streams(state, request, job)
    if request.changes_steps:
        _change_settings(state, request, selection)
    generation = 1 + max(step.plan.rerun_generation for step in job.steps)
    for step in job.steps:
        if step.plan.settings.send:
            step.plan = structs.replace(step.plan, rerun_generation=generation)
            state.effects.dirty_steps[step] = None
    if job.status.ended_at is not None:
        job.status.hold_reason = ""
    for subjob in selection.subjobs:
        _reset_subjob(state, subjob)
        subjob.pinned_node_name = request.node_name or ""
    job.status.cancel_reason = ""
    job.status.is_overdue = False
    job.status.rejection_exit_code = None
    _reopen_job(state, job)


def _reset_streams(state: SchedulerState, request: OperationRequest, job: Job) -> None:
    """Adapt the steps whose streams a waiting client forwards to the client of this rerun."""
    job.status.stdin_attempt_number = 0
    for step in job.steps:
        plan = step.plan
        if job.plan.kind is JobKind.TASK or plan.role is StepRole.END:
            # A PIPE stays, so that the attempt reports that its input is empty.
            is_terminal = plan.stdin and plan.stdin.source is StdinSource.TERMINAL
            has_earlier_reader = plan.separates_streams and job.status.ended_at is None
            step.plan = structs.replace(
                plan,
                stdin=None if is_terminal else plan.stdin,
                separates_streams=request.separates_streams or has_earlier_reader,
            )
            state.effects.dirty_steps[step] = None


def _change_settings(
    state: SchedulerState, request: OperationRequest, selection: Selection
) -> None:
    """Apply the request's changes to the selected steps, and to a whole or ended job."""
    job = selection.job
    if selection.is_whole_job or job.status.ended_at is not None:
        job.plan = structs.replace(job.plan, settings=_merge_settings(job.plan.settings, request))
    steps = job.steps if selection.is_whole_job else {subjob.step for subjob in selection.subjobs}
    for step in steps:
        if step.plan.role is StepRole.WORK:
            settings = _merge_settings(step.plan.settings, request)
            step.plan = step.plan.replace_settings(settings)
            if "stdin" in request.settings and not step.plan.round:
                step.plan = structs.replace(step.plan, stdin=request.stdin)
            job.failure_limits.add(settings.max_failures)
        if request.env:
            step.plan = structs.replace(step.plan, env=step.plan.env | request.env)
        # Start and end programs run in the submit directory.
        if request.directory and step.plan.role in (StepRole.WORK, StepRole.PROBE):
            _change_directory(step, request.directory)
        for subjob in step.subjobs:
            if attempt := subjob.live_attempt:
                attempt.is_outdated = True
                state.effects.dirty_subjobs[subjob] = None
        state.effects.dirty_steps[step] = None


def _change_directory(step: Step, directory: str) -> None:
    """Set the working directory. The files of an `each` job are then passed as absolute paths."""
    specs = tuple(
        structs.replace(spec, args=(spec.input_file[0],)) if spec.input_file else spec
        for spec in step.plan.subjob_specs
    )
    step.plan = structs.replace(step.plan, working_directory=directory, subjob_specs=specs)
    for subjob, spec in zip(step.subjobs, specs, strict=False):
        subjob.spec = spec


def _merge_settings(settings: Settings, request: OperationRequest) -> Settings:
    changes = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in request.settings.items()
    }
    return structs.replace(settings, **changes)


def accept_subjobs(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    """Set the selected subjobs to WARNING, and reopen the job so that their dependents run."""
    job = selection.job
    reason = format_operator_reason("Accepted", request.operator, request.note)
    for subjob in selection.subjobs:
        subjob.is_blocked_by_dependency = False
        state.transition_subjob(subjob, SubjobState.WARNING, reason)
    unsuccessful = (subjob for subjob in job.subjobs if subjob.state in UNSUCCESSFUL_STATES)
    if all(subjob.is_blocked_by_dependency for subjob in unsuccessful):
        job.status.cancel_reason = ""
        job.status.is_overdue = False
    _reopen_job(state, job)


def _reset_subjob(state: SchedulerState, subjob: Subjob) -> None:
    subjob.hold_reason = subjob.step.job.status.hold_reason
    subjob.is_blocked_by_dependency = False
    subjob.retry_count = 0
    subjob.grown_limits = None
    subjob.retry_at = 0
    subjob.output_values = None
    state.transition_subjob(subjob, SubjobState.WAITING)


def _reopen_job(state: SchedulerState, job: Job) -> None:
    """Reset the subjobs that a dependency blocked, and the finally order if anything will run."""
    status = job.status
    if not status.cancel_reason:
        for subjob in job.subjobs:
            if subjob.is_blocked_by_dependency and subjob.state in UNSUCCESSFUL_STATES:
                _reset_subjob(state, subjob)
    if status.ended_at is not None:
        cause = "ended, until it was rerun or accepted"
        record_wait_period(state, job, WaitPeriod(WaitKind.BLOCKED, cause, status.ended_at))
        status.activated_at = state.now
        status.ended_at = None
        status.sent_notifications = set()
        status.file_warnings = []
    status.failure_count = 0
    job.forecast = None
    ended = [subjob for subjob in _list_final_subjobs(job) if subjob.state in TERMINAL_STATES]
    if ended and _has_runnable_step(job):
        for subjob in ended:
            _reset_subjob(state, subjob)
    activate_job(state, job)


def _has_runnable_step(job: Job) -> bool:
    """Return whether a step that is not final has unfinished subjobs and no failed dependency."""
    can_succeed: dict[Step, bool] = {}
    for step in sort_steps(job):
        is_unblocked = all(can_succeed[dependency] for dependency in step.dependencies)
        if is_unblocked and step.unfinished_count and not step.plan.is_final:
            return True
        has_failed = any(step.state_counts[end_state] for end_state in UNSUCCESSFUL_STATES)
        can_succeed[step] = is_unblocked and not has_failed
    return False


def _list_final_subjobs(job: Job) -> list[Subjob]:
    return [subjob for step in job.final_steps for subjob in step.subjobs]
