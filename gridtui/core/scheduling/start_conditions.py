"""Tracks what a job waits for before it starts: a time, other jobs and files."""

from gridtui.core.job_outcome import get_job_state
from gridtui.core.model import Blockage, Job, ParentKey
from gridtui.core.plan import JobDependency
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import JobState
from gridtui.formats.durations import format_duration

_SUCCESSFUL_JOB_STATES = (JobState.SUCCEEDED, JobState.WARNING)


def list_parent_keys(dependency: JobDependency) -> list[ParentKey]:
    """Return the keys under which `state.dependents` lists a job that has `dependency`."""
    keys: list[ParentKey] = [dependency.job_id] if dependency.job_id else []
    if dependency.business_date:
        keys.append((dependency.name, dependency.business_date))
    return keys


def register_waiting_job(state: SchedulerState, job: Job) -> None:
    for dependency in job.status.dependencies:
        for key in list_parent_keys(dependency):
            state.dependents.setdefault(key, {})[job] = None
    for path in job.status.awaited_paths:
        state.file_waiters.setdefault(path, {})[job] = None
    state.jobs_to_check[job] = None


def unregister_waiting_job(state: SchedulerState, job: Job) -> None:
    for dependency in job.status.dependencies:
        for key in list_parent_keys(dependency):
            _remove_waiter(state.dependents, key, job)
    for path in job.status.awaited_paths:
        _remove_waiter(state.file_waiters, path, job)


def _remove_waiter[K](waiters: dict[K, dict[Job, None]], key: K, job: Job) -> None:
    waiters.get(key, {}).pop(job, None)
    if not waiters.get(key):
        waiters.pop(key, None)


def record_parent_state(state: SchedulerState, parent: Job) -> None:
    """Tell the jobs that wait for `parent` that it was submitted, was rerun or has ended.

    This is stored in the commit that stores the parent's change, so a crash cannot lose it.
    """
    run_key = parent.plan.name, parent.plan.business_date
    end_state = None if parent.status.ended_at is None else get_job_state(parent)
    for child in [*state.dependents.get(parent.id, ()), *state.dependents.get(run_key, ())]:
        if child is parent:
            continue
        unregister_waiting_job(state, child)
        for index, dependency in enumerate(child.status.dependencies):
            # A later run for the same business date replaces an earlier one.
            is_later_run = run_key in list_parent_keys(dependency) and (
                parent.id > (dependency.job_id or 0)
            )
            if dependency.job_id == parent.id or is_later_run:
                updated = dependency._replace(job_id=parent.id, end_state=end_state)
                child.status.dependencies[index] = updated
        register_waiting_job(state, child)
        state.effects.dirty_jobs[child] = None


def record_file_ready(state: SchedulerState, path: str) -> None:
    for job in state.file_waiters.pop(path, ()):
        job.status.awaited_paths = [other for other in job.status.awaited_paths if other != path]
        state.effects.dirty_jobs[job] = None
        state.jobs_to_check[job] = None


def list_unmet_conditions(state: SchedulerState, job: Job) -> list[str]:
    """Return a phrase for each condition that `job` still waits for."""
    conditions = job.plan.start_conditions
    phrases = []
    if conditions.start_at and conditions.start_at > state.now:
        delay = format_duration(conditions.start_at - state.now)
        phrases.append(f"its start time, {conditions.start_label}, in {delay}")
    for dependency in filter(_is_unmet, job.status.dependencies):
        event = "succeed" if dependency.requires_success else "end"
        phrases.append(f"{_describe_parent(dependency)} to {event}")
    phrases += (f"{path} to exist and stop growing" for path in job.status.awaited_paths)
    return phrases


def find_start_blockage(state: SchedulerState, job: Job) -> Blockage | None:
    """Return why a parent of `job` will not meet its dependency without intervention."""
    override = f'"gridtui release --force {job.id}" starts this job anyway'
    for dependency in filter(_is_unmet, job.status.dependencies):
        cause = f"it depends on {_describe_parent(dependency)}"
        name, date, job_id = dependency.name, dependency.business_date, dependency.job_id
        if dependency.end_state:
            outcome = "failed" if dependency.end_state is JobState.FAILED else "was cancelled"
            commands = f'"gridtui rerun {job_id}" or "gridtui accept {job_id}"'
            return Blockage(f"{cause}, which {outcome}", f"Run {commands}. {override}")
        if date and _waits_for_job(state, job_id, job):
            return Blockage(f"{cause}, which waits for this job", override)
        if not job_id and (name, date) in state.unscheduled_runs:
            command = f'"gridtui schedule run {name} --date {date}"'
            return Blockage(f"{cause}, which is not scheduled", f"Run {command}. {override}")
    return None


def _waits_for_job(state: SchedulerState, job_id: int | None, target: Job) -> bool:
    """Return whether job `job_id` depends on `target`. Only scheduled runs can form a cycle."""
    frontier, visited = [job_id], {job_id}
    while frontier:
        job = state.active_jobs.get(frontier.pop() or 0)
        if job and job.is_awaiting_start:
            parent_ids = {dependency.job_id for dependency in job.status.dependencies} - visited
            visited |= parent_ids
            frontier += parent_ids
    return target.id in visited


def _is_unmet(dependency: JobDependency) -> bool:
    if dependency.requires_success:
        return dependency.end_state not in _SUCCESSFUL_JOB_STATES
    return dependency.end_state is None


def _describe_parent(dependency: JobDependency) -> str:
    if dependency.job_id:
        return f"job {dependency.job_id} ({dependency.name})"
    return f"the run of {dependency.name} for {dependency.business_date}"
