"""The functions that submit and find jobs."""

import os
from typing import Unpack

from msgspec import structs

from gridtui.api.job import Job, issue_warnings, run_query
from gridtui.api.keywords import CommonKeywords, FilePath, JobKeywords, KindName
from gridtui.client.api import EngineClient
from gridtui.core.states import BLOCKED_LABEL, SUSPENDED_LABEL, JobState
lazy from gridtui.api.arguments import build_spec, parse_overrides
lazy from gridtui.client.job_files import load_job_file
lazy from gridtui.client.planner import build_plan
lazy from gridtui.core.selection_syntax import parse_states
lazy from gridtui.specs.base import JobSpec


def submit(*, kind: KindName = "task", supersede: bool = False, **keys: Unpack[JobKeywords]) -> Job:
    """Submit a job that has the `keys` of a job file, and return without waiting.

    The job gets this process's directory and environment. `supersede` first cancels the grid job
    that holds its name.

    Raises:
        GridtuiError: The job is invalid or was rejected. Nothing has been submitted.
    """
    return _submit_spec(build_spec(kind, keys), supersede)


def submit_file(
    path: FilePath, *, supersede: bool = False, **overrides: Unpack[CommonKeywords]
) -> Job:
    """Submit the job or flow file at `path`, as `submit` does. `overrides` replace its keys."""
    fields, settings = parse_overrides(overrides)
    spec = load_job_file(os.fsdecode(path))
    return _submit_spec(spec.apply_overrides(**fields, settings=settings), supersede)


def _submit_spec(spec: JobSpec, supersede: bool) -> Job:
    client = EngineClient()
    messages: list[str] = []
    plan = build_plan(spec, client.state_directory, messages.append)
    # A filter may turn a warning into an exception, which must then precede the submit.
    issue_warnings(messages)
    # The parts' standard output is the result of a split, so it must be readable alone.
    steps = (
        structs.replace(step, separates_streams=True) if step.split else step for step in plan.steps
    )
    response = client.submit_job(structs.replace(plan, steps=tuple(steps)), supersede=supersede)
    issue_warnings(response.warnings)
    return Job(response.job_ids[0], client)


def get_job(job_id: int | str) -> Job:
    """Return the job with a number, the latest job with a name, or for "last" the latest job.

    Raises:
        GridtuiError: There is no such job.
    """
    client = EngineClient()
    return Job(run_query(lambda: client.get_job(str(job_id))).job.id, client)


def list_jobs(*, state: str | None = None, name: str | None = None) -> list[Job]:
    """Return the jobs, oldest first. `name` and `state`, as in "queued,held", filter them."""
    client = EngineClient()
    states = parse_states(state or "", [*JobState, BLOCKED_LABEL, SUSPENDED_LABEL])
    views = run_query(lambda: client.list_jobs(None, states))
    return [Job(view.id, client) for view in views if name in (None, view.name)]
