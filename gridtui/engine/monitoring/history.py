"""Loads the running times of a job's predecessors of the same name from the store."""

import os
from collections import defaultdict
from math import inf
from statistics import median

from gridtui.core.model import Job
from gridtui.core.monitoring.durations import SUBJOBS_PER_SLICE
from gridtui.core.monitoring.time_left import Computation
from gridtui.core.states import SUCCESSFUL_STATES
from gridtui.core.timing.attempt_table import AttemptTable, Interval
from gridtui.core.usage import JobHistory, StepHistory
from gridtui.engine.storage.store import Store

_MAX_USED_JOB_COUNT = 3
_MAX_SEARCHED_JOB_COUNT = 10
_SUFFICIENT_SUBJOB_COUNT = 20_000
"""After this many subjobs, no older job is read."""
_MIN_SECONDS = 0.001


def load_job_history(store: Store, job: Job) -> Computation[JobHistory]:
    """Return the median times of the latest jobs with the name of `job`, by step and subjob."""
    runs_by_step: defaultdict[str, list[StepHistory]] = defaultdict(list)
    job_count = subjob_count = 0
    for job_id in store.list_previous_job_ids(job.plan.name, job.id, _MAX_SEARCHED_JOB_COUNT):
        if not _is_comparable(store, job, job_id):
            continue
        history = yield from _load_one_job(store, job, job_id)
        for step_name, run in history.items():
            runs_by_step[step_name].append(run)
            subjob_count += len(run.seconds_by_name)
        job_count += bool(history)
        if job_count == _MAX_USED_JOB_COUNT or subjob_count >= _SUFFICIENT_SUBJOB_COUNT:
            break
    return {step_name: _merge_runs(runs) for step_name, runs in runs_by_step.items()}


def _load_one_job(store: Store, job: Job, previous_job_id: int) -> Computation[JobHistory]:
    """Return the times of the subjobs that succeeded in one earlier job."""
    times_by_step: defaultdict[str, dict[str, float]] = defaultdict(dict)
    spans: dict[str, Interval] = {}
    position = 0
    while True:
        chunk, position = store.timings.read_page(previous_job_id, position)
        table = AttemptTable(chunk)
        if not table:
            break
        yield
        for count, row in enumerate(table.find_rows_in_states(SUCCESSFUL_STATES)):
            step_name = table.step_names[row]
            # A task's only subjob has the name of its job.
            name = table.subjob_names[row].removeprefix(f"{step_name}:") or job.plan.name
            times_by_step[step_name][name] = max(table.durations[row], _MIN_SECONDS)
            start, end = spans.get(step_name, (inf, 0))
            spans[step_name] = min(start, table.start_times[row]), max(end, table.end_times[row])
            if count % SUBJOBS_PER_SLICE == 0:
                yield
    return {
        name: StepHistory(times, sum(times.values()), spans[name][1] - spans[name][0])
        for name, times in times_by_step.items()
    }


def _is_comparable(store: Store, job: Job, previous_job_id: int) -> bool:
    """Return whether an earlier job with the name of `job` did the same work.

    A job with no name of its own is named after its program, such as "python". That does not
    identify its work, so its arguments must be equal too.
    """
    for step in job.steps:
        # A shell command is the third word of "sh -c COMMAND".
        command = step.plan.command
        script = "".join(command[2:3]) if command[1:2] == ("-c",) else ""
        programs = [*command[:1], *script.split()[:1]]
        if job.plan.name in map(os.path.basename, programs):
            return step.plan.command in store.list_step_commands(previous_job_id)
    return True


def _merge_runs(runs: list[StepHistory]) -> StepHistory:
    if len(runs) == 1:
        return runs[0]
    seconds_by_name = {
        name: seconds for run in runs for name, seconds in run.seconds_by_name.items()
    }
    if len(seconds_by_name) < _SUFFICIENT_SUBJOB_COUNT:
        for name in seconds_by_name:
            times = (run.seconds_by_name.get(name) for run in runs)
            seconds_by_name[name] = median(filter(None, times))
    wall_seconds = median(run.wall_seconds for run in runs)
    return StepHistory(seconds_by_name, sum(seconds_by_name.values()), wall_seconds)
