"""Validates, stores and starts a submitted job."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.job_outcome import get_job_state
from gridtui.core.job_size import count_subjobs
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobPlan
from gridtui.engine.clock import get_engine_time
from gridtui.engine.main_loop import Engine
from gridtui.engine.memory_budget import require_memory
from gridtui.engine.server.batch_queues import resolve_batch_queues
from gridtui.engine.server.job_names import bind_dependencies
from gridtui.engine.server.operation_handler import handle_operation
from gridtui.engine.step_templates import build_large_job_warnings
from gridtui.engine.submitter_limits import fit_submitter_limits
from gridtui.engine.transfer.stdin_files import retain_stdin_copies
from gridtui.errors import InvalidInputError, NameLockedError
from gridtui.protocol.requests import SubmitRequest
from gridtui.protocol.responses import CommitResponse

_SUPERSEDE_GRACE_SECONDS = 15
_SUPERSEDE_POLL_SECONDS = 0.05


async def handle_submit(
    engine: Engine, request: SubmitRequest, on_store: Callable[[int], None] | None = None
) -> CommitResponse:
    """Submit a job. A schedule passes `on_store`, as `Store.add_job` describes."""
    if job_id := engine.store.find_submitted_job_id(request.request_id):
        events = engine.store.list_events(job_id=job_id)
        previous_event_id = events[0].id - 1 if events else engine.state.last_event_id
        return CommitResponse(
            f"Job {job_id} submitted.", [job_id], previous_event_id=previous_event_id
        )
    require_same_config_paths(engine, request.config_paths)
    plan = await resolve_batch_queues(request.plan, request.submitter)
    if not any(step.settings.send for step in plan.steps):
        return await _add_job(engine, request, plan, None, on_store)
    inputs_directory = await engine.staging_area.stage_initial_inputs(plan.steps)
    try:
        return await _add_job(engine, request, plan, inputs_directory, on_store)
    finally:
        engine.staging_area.remove_directory(inputs_directory)


async def _add_job(
    engine: Engine,
    request: SubmitRequest,
    plan: JobPlan,
    inputs_directory: Path | None,
    on_store: Callable[[int], None] | None,
) -> CommitResponse:
    """Store and admit a job for `plan`. `request.supersede` cancels its name's lock holder."""
    engine.reload_config()
    if engine.active_config.error_message:
        raise InvalidInputError(engine.active_config.error_message)
    engine.commit_or_raise()
    require_memory(count_subjobs(plan.steps))
    submitter, warnings = fit_submitter_limits(request.submitter, plan, engine.state.config)
    job = engine.scheduler.prepare_job(bind_dependencies(engine, plan), submitter)
    while plan.has_exclusive_name and (holder_id := engine.store.find_name_lock_holder(plan.name)):
        try:
            if not request.supersede:
                raise _build_name_locked_error(engine, plan.name, holder_id)
            await _cancel_name_holder(engine, request, holder_id)
        except NameLockedError as error:
            # A schedule reports this as a missed run.
            if not plan.occurrence_label:
                _record_rejection(engine, request, holder_id, error)
            raise
        job = engine.scheduler.prepare_job(bind_dependencies(engine, plan), submitter)
    previous_event_id = engine.state.last_event_id
    retain_stdin_copies(engine.state_directory, job.id, (step.stdin for step in plan.steps))
    # The job has its own commit, so that the scheduler never sees a job that was not stored.
    engine.store.add_job(engine.state, job, request.request_id, on_store)
    if inputs_directory:
        engine.staging_area.assign_inputs_to_job(inputs_directory, job)
    engine.cache_job(job)
    engine.scheduler.handle_job_submitted(get_engine_time(), job)
    engine.run_iteration()
    warnings += build_large_job_warnings(job)
    return CommitResponse(f"Job {job.id} submitted.", [job.id], warnings, previous_event_id)


def require_same_config_paths(engine: Engine, client_paths: tuple[str, str]) -> None:
    """Raise InvalidInputError unless a client uses the configuration files that the engine does."""
    engine_paths = map(str, engine.state_directory.config_paths)
    for client_path, engine_path in zip(client_paths, engine_paths, strict=True):
        if client_path != engine_path:
            raise InvalidInputError(
                f"This command names the configuration {client_path}, but the engine was started "
                f'with {engine_path}. Run "gridtui engine stop", which does not stop running '
                "subjobs, or set GRIDTUI_HOME to give this configuration its own engine."
            )


def _build_name_locked_error(engine: Engine, name: str, holder_id: int) -> NameLockedError:
    cancel_command = f'"gridtui cancel {holder_id}"'
    status, hint = "has not ended", f"Wait for it, or run {cancel_command}"
    if holder_id not in engine.state.active_jobs:
        status = "failed"
        hint = f'Run "gridtui rerun {holder_id}", "gridtui accept {holder_id}" or {cancel_command}'
    return NameLockedError(
        f'The name "{name}" is held by job {holder_id}, which {status}.',
        f"{hint}, or pass --supersede to cancel it.",
    )


def _record_rejection(
    engine: Engine, request: SubmitRequest, holder_id: int, error: NameLockedError
) -> None:
    """Commit an event and a notification for a submit that job `holder_id` has locked out."""
    plan, submitter, holder = request.plan, request.submitter, engine.find_job(holder_id)
    text = f"A submit was rejected. {error.message}"
    engine.scheduler.record_event(
        get_engine_time(), EventKind.REJECTED, holder, str(holder_id), text, submitter.operator
    )
    engine.notifier.add_notification(
        plan,
        submitter,
        NotificationTrigger.REJECTED,
        f"{text}\n{error.hint}\n",
        job_id=holder_id,
        job_state=get_job_state(holder) if holder else None,
    )
    engine.run_iteration()


async def _cancel_name_holder(engine: Engine, request: SubmitRequest, holder_id: int) -> None:
    """Cancel a job and wait for its end, so that the new job cannot write its data concurrently."""
    operator = request.submitter.operator
    await handle_operation(
        engine, OperationRequest("cancel", (str(holder_id),), operator=operator, note="superseded")
    )
    deadline = time.monotonic() + _SUPERSEDE_GRACE_SECONDS
    if job := engine.state.active_jobs.get(holder_id):
        deadline += max(step.plan.settings.cancel_wait_time for step in job.steps)
        # Without this, the next try to reconnect a node could come after the deadline.
        for attempt in engine.state.get_live_attempts(job):
            if not attempt.is_batch:
                node = engine.state.nodes[attempt.node_name]
                engine.scheduler.handle_connection_requested(get_engine_time(), node)
    while holder_id in engine.state.active_jobs:
        if time.monotonic() > deadline:
            raise NameLockedError(
                f'The name "{request.plan.name}" is held by job {holder_id}, which is still being '
                f'cancelled. "gridtui why {holder_id}" says what it waits for.',
                "Try again after that.",
            )
        await asyncio.sleep(_SUPERSEDE_POLL_SECONDS)
    engine.commit_or_raise()
