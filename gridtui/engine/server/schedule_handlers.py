"""Handles the requests that add, list, change and run schedules."""

import uuid
from collections.abc import Callable
from functools import partial

from gridtui.core.events import EventKind
from gridtui.core.job_outcome import get_job_state
from gridtui.core.plan import JobPlan, Submitter
from gridtui.core.schedules.schedule import Schedule
from gridtui.engine.clock import get_engine_time
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.submit_handler import handle_submit, require_same_config_paths
from gridtui.protocol import requests
from gridtui.protocol.responses import CommitResponse, ScheduleView

_PAST_TENSES = {"pause": "paused", "resume": "resumed", "remove": "removed"}


async def submit_scheduled_job(
    engine: Engine, plan: JobPlan, submitter: Submitter, on_store: Callable[[int], None]
) -> CommitResponse:
    """Submit a schedule's job. With `engine` bound, this is a `JobSubmitter`."""
    user_path, site_path = map(str, engine.state_directory.config_paths)
    request = requests.SubmitRequest(plan, submitter, (user_path, site_path), str(uuid.uuid7()))
    return await handle_submit(engine, request, on_store)


async def handle_add_schedule(engine: Engine, request: requests.AddScheduleRequest) -> ScheduleView:
    require_same_config_paths(engine, request.config_paths)
    is_new = request.definition.job_header.name not in engine.schedule_manager.schedules
    schedule = engine.schedule_manager.add_schedule(request.definition, request.submitter)
    text = f"{'added' if is_new else 'replaced'} from {request.definition.path}"
    _record_event(engine, schedule.name, text, request.submitter.operator)
    return _build_view(engine, schedule)


async def handle_list_schedules(
    engine: Engine, request: requests.ListSchedulesRequest
) -> list[ScheduleView]:
    manager = engine.schedule_manager
    names = [request.name] if request.name is not None else sorted(manager.schedules)
    return [_build_view(engine, manager.get_schedule(name)) for name in names]


async def handle_schedule_operation(
    engine: Engine, request: requests.ScheduleOperationRequest
) -> CommitResponse:
    manager, name = engine.schedule_manager, request.name
    if request.action == "run":
        submit_job = partial(submit_scheduled_job, engine)
        return await manager.run_now(name, request.business_date, request.operator, submit_job)
    if request.action == "remove":
        manager.remove_schedule(name)
    else:
        manager.set_paused(name, request.action == "pause")
    result = _PAST_TENSES[request.action]
    _record_event(engine, name, result, request.operator, request.note)
    return CommitResponse(
        f"Schedule {name} {result}.", previous_event_id=engine.state.last_event_id
    )


def _record_event(engine: Engine, name: str, text: str, operator: str, note: str = "") -> None:
    now = get_engine_time()
    engine.scheduler.record_event(now, EventKind.SCHEDULE, None, name, text, operator, note)
    engine.run_iteration()


def _build_view(engine: Engine, schedule: Schedule) -> ScheduleView:
    definition, job_id = schedule.definition, schedule.last_job_id
    job = engine.state.active_jobs.get(job_id or 0)
    is_waiting = bool(schedule.pending and engine.schedule_manager.get_awaited_job_id(schedule))
    return ScheduleView(
        name=schedule.name,
        path=definition.path,
        calendar=definition.calendar,
        is_paused=schedule.is_paused,
        is_waiting=is_waiting,
        next_run=None if schedule.is_paused else next(iter(schedule.pending), schedule.next_run),
        last_job_id=job_id,
        last_job_state=get_job_state(job) if job else engine.store.find_job_state(job_id),
        last_omission=schedule.last_omission,
    )
