"""Applies an operator's operation to jobs, and responds once it is committed."""

from contextlib import suppress

from msgspec import structs

from gridtui.core import job_outcome
from gridtui.core.events import EventKind
from gridtui.core.job_size import count_subjobs
from gridtui.core.model import Job
from gridtui.core.operations.request import OperationRequest
from gridtui.core.quarantine import is_placeholder
from gridtui.core.selection import Selection, parse_job_id, resolve_job, resolve_selections
from gridtui.engine.clock import get_engine_time
from gridtui.engine.job_loader import JobLoadError
from gridtui.engine.main_loop import Engine
from gridtui.engine.maintenance import suspend_gc
from gridtui.engine.memory_budget import require_memory
from gridtui.engine.server.batch_queues import resolve_batch_queues
from gridtui.engine.server.changed_files import describe_changed_files
from gridtui.engine.server.control_handlers import handle_signal, wait_for_suspension
from gridtui.engine.server.quarantine_cancel import stop_quarantined_work
from gridtui.engine.transfer.stdin_files import retain_stdin_copies
from gridtui.errors import InvalidInputError, NameLockedError
from gridtui.protocol.responses import CommitResponse

_GIVE_UP_WARNING = (
    "What was given up may still be running. It is ended when its node returns, and until then "
    "a rerun may run beside it."
)


async def handle_operation(engine: Engine, request: OperationRequest) -> CommitResponse:
    """Apply and commit an operation such as cancel or rerun, and return its summary."""
    if request.operation == "forget":
        return _forget_jobs(engine, request)
    if request.operation == "signal":
        return await handle_signal(engine, request)
    stdin_plans = [request.stdin]
    if (plan := request.plan) and request.target_ids:
        submitter = resolve_job(request.target_ids[0], engine.find_job).submitter
        require_memory(count_subjobs(plan.steps))
        request = structs.replace(request, plan=await resolve_batch_queues(plan, submitter))
        stdin_plans += (step.stdin for step in plan.steps)
        engine.reload_config()
    with suspend_gc():
        # A cancel is applied even on a full disk, because it may free space.
        if request.operation != "cancel":
            engine.commit_or_raise()
        selections = _resolve_targets(engine, request)
        jobs = [selection.job for selection in selections]
        placeholders = list(filter(is_placeholder, jobs))
        if placeholders and request.operation != "cancel":
            raise InvalidInputError(
                f"Job {placeholders[0].id} was quarantined, so it can only be cancelled and "
                f'forgotten. "gridtui events {placeholders[0].id}" gives the cause.'
            )
        previous_event_id = engine.state.last_event_id
        if request.operation in ("rerun", "accept") and not request.force:
            for job in jobs:
                _require_name_not_reused(engine, job)
        for job in jobs:
            retain_stdin_copies(engine.state_directory, job.id, stdin_plans)
        lines = engine.scheduler.handle_operation(get_engine_time(), request, selections)
        cancellations = [stop_quarantined_work(engine, job) for job in placeholders]
        engine.commit_or_raise()
    warnings = [_GIVE_UP_WARNING] if request.operation == "give-up" else []
    for cancellation in cancellations:
        warnings += await cancellation
    if request.operation in ("suspend", "resume"):
        warnings += await wait_for_suspension(engine, selections)
    if request.operation == "rerun" and not request.plan:
        for job in jobs:
            warnings += await describe_changed_files(job)
    return CommitResponse("\n".join(lines), [job.id for job in jobs], warnings, previous_event_id)


def _resolve_targets(engine: Engine, request: OperationRequest) -> list[Selection]:
    """Resolve the request's IDs. A give-up with only a node selects every job on that node."""
    target_ids, node_name = request.target_ids, request.node_name
    if request.operation == "give-up" and node_name and not target_ids:
        subjobs = (attempt.subjob for attempt in engine.state.live_attempts.values())
        target_ids = tuple(
            {str(subjob.step.job.id) for subjob in subjobs if subjob.node_name == node_name}
        )
        if not target_ids:
            raise InvalidInputError(f"There is nothing to give up: no subjob is on {node_name}.")
    return resolve_selections(target_ids, engine.find_job)


def _require_name_not_reused(engine: Engine, job: Job) -> None:
    """Raise NameLockedError if a later job has used the exclusive name of `job`."""
    name = job.plan.name
    if (
        job.plan.has_exclusive_name
        and (last_id := engine.store.get_last_job_id_for_name(name)) > job.id
    ):
        raise NameLockedError(
            f'Job {last_id} has since used the name "{name}", and may have replaced the data of '
            f"job {job.id}.",
            "Pass --force to continue anyway.",
        )


def _forget_jobs(engine: Engine, request: OperationRequest) -> CommitResponse:
    """Delete the jobs that `request` names. They must have ended, but need not be loadable."""
    engine.commit_or_raise()
    previous_event_id = engine.state.last_event_id
    for target_id in request.target_ids:
        _require_forgettable(engine, target_id)
    job_ids = list(dict.fromkeys(map(parse_job_id, request.target_ids)))
    engine.forget_jobs(job_ids)
    subject = " ".join(map(str, job_ids))
    engine.scheduler.record_event(
        get_engine_time(),
        EventKind.FORGET,
        None,
        subject,
        "forgotten",
        request.operator,
        request.note,
    )
    engine.commit_or_raise()
    lines = (f"Job {job_id}: forgotten. Its output files stay." for job_id in job_ids)
    return CommitResponse("\n".join(lines), job_ids, previous_event_id=previous_event_id)


def _require_forgettable(engine: Engine, target_id: str) -> None:
    """Raise InvalidInputError unless `target_id` is an ended job that nothing needs."""
    job_id = parse_job_id(target_id)
    if "." in target_id:
        raise InvalidInputError(f"Only a whole job can be forgotten: name {job_id}.")
    if job_id in engine.state.active_jobs:
        raise InvalidInputError(f'Job {job_id} has not ended. "gridtui cancel {job_id}" ends it.')
    if child := next(iter(engine.state.dependents.get(job_id, ())), None):
        raise InvalidInputError(f"Job {job_id} is kept while job {child.id} waits for it.")
    # No other operation could release the name of a job that cannot be loaded.
    with suppress(JobLoadError), suspend_gc():
        if job_outcome.holds_name_lock(job := resolve_job(target_id, engine.find_job)):
            raise InvalidInputError(
                f'Job {job_id} failed and still locks the name "{job.plan.name}". '
                "Rerun, accept or cancel it first."
            )
