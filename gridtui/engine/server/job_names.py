"""Resolves the job names that stand for IDs, in requests and in a job's dependencies."""

from msgspec import structs

from gridtui.core.job_outcome import get_job_state
from gridtui.core.plan import JobDependency, JobPlan
from gridtui.core.selection import resolve_job
from gridtui.core.selection_syntax import NUMERIC_ID_PATTERN
from gridtui.engine.main_loop import Engine
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_suggestion
from gridtui.protocol.requests import ResolveIdRequest

LATEST_JOB_NAME = "last"
_MAX_DOTS_IN_NAME = 64


async def handle_resolve_id(engine: Engine, request: ResolveIdRequest) -> str:
    return resolve_job_name(engine, request.name)


def resolve_job_name(engine: Engine, target_id: str) -> str:
    """Return `target_id` with the longest job name that starts it replaced by the job's number."""
    if NUMERIC_ID_PATTERN.fullmatch(target_id):
        return target_id
    parts = target_id.split(".", _MAX_DOTS_IN_NAME)
    for count in range(len(parts), 0, -1):
        name = ".".join(parts[:count])
        if job_id := engine.store.find_latest_job_id(None if name == LATEST_JOB_NAME else name):
            return ".".join([str(job_id), *parts[count:]])
    hint = format_suggestion(parts[0], engine.store.list_recent_job_names())
    raise InvalidInputError(
        f'There is no job "{target_id}".{hint} An ID is a number such as 7, a job\'s name or '
        f'"{LATEST_JOB_NAME}", and may end with a subjob, as in 7.DATA0001. "gridtui status" lists '
        "them by name."
    )


def bind_dependencies(engine: Engine, plan: JobPlan) -> JobPlan:
    """Return `plan` with each parent's id and state. An unknown one raises InvalidInputError."""
    conditions = plan.start_conditions
    dependencies = tuple(_bind_dependency(engine, plan, item) for item in conditions.dependencies)
    conditions = structs.replace(conditions, dependencies=dependencies)
    return structs.replace(plan, start_conditions=conditions)


def _is_scheduled_name(engine: Engine, name: str) -> bool:
    """Return whether `name` is a schedule, or its latest job ran for a business date.

    After a schedule is removed, its last run must not satisfy the dependencies of later dates.
    """
    if name in engine.schedule_manager.schedules:
        return True
    if name == LATEST_JOB_NAME or NUMERIC_ID_PATTERN.fullmatch(name):
        return False
    job_id = engine.store.find_latest_job_id(name)
    job = engine.find_job(job_id) if job_id else None
    return bool(job and job.plan.business_date)


def _bind_dependency(engine: Engine, plan: JobPlan, dependency: JobDependency) -> JobDependency:
    name = dependency.name
    if plan.business_date and name != plan.name and _is_scheduled_name(engine, name):
        dependency = dependency._replace(business_date=plan.business_date)
        if not (job_id := engine.store.find_latest_job_id(name, plan.business_date)):
            return dependency
        target_id = str(job_id)
    else:
        target_id = resolve_job_name(engine, name)
    if "." in target_id:
        raise InvalidInputError(f'A job can depend only on a whole job, and "{name}" is a subjob.')
    parent = resolve_job(target_id, engine.find_job)
    end_state = None if parent.status.ended_at is None else get_job_state(parent)
    return dependency._replace(name=parent.plan.name, job_id=parent.id, end_state=end_state)
