"""Builds the plan of an existing job again, from the files and options of its submit."""

from collections.abc import Callable
from datetime import date
from typing import Any

from msgspec import structs

from gridtui.client.flow_files import load_flow
from gridtui.client.job_files import read_job_file
from gridtui.client.planner import build_plan
from gridtui.config.settings import STDIN_LITERAL
from gridtui.core.plan import JobPlan, SpecOrigin
from gridtui.errors import InvalidInputError
from gridtui.specs.base import JobSpec
from gridtui.specs.job_files import SPEC_TYPES_BY_KIND
from gridtui.state_directory import StateDirectory


def rebuild_plan(
    job_id: str,
    old_plan: JobPlan,
    state_directory: StateDirectory,
    report_warning: Callable[[str], None],
) -> JobPlan:
    """Return the plan that the files of `old_plan` define now, without start conditions.

    Raises:
        GridtuiError: The job has no files, or one of them is unreadable or invalid.
    """
    if (source := old_plan.source) is None:
        raise InvalidInputError(
            f"Job {job_id} cannot be reloaded, as it was not read from files that can be read "
            "again.",
            "Rerun it with changed options, or submit it again.",
        )
    spec = _load_spec(old_plan, source.origin)
    for fields in source.origin.overrides:
        restored = _restore_tuples(fields)
        if "settings" in fields:
            restored["settings"] = _restore_tuples(fields["settings"])
        spec = spec.apply_overrides(**restored)
    spec = structs.replace(spec, name=old_plan.name, at=None, due=None)
    plan = build_plan(spec, state_directory, report_warning, source)
    # The engine keeps the standard input that it stored at the submit.
    steps = (
        structs.replace(step, stdin=None) if step.settings.stdin == STDIN_LITERAL else step
        for step in plan.steps
    )
    return structs.replace(plan, steps=tuple(steps))


def _load_spec(old_plan: JobPlan, origin: SpecOrigin) -> JobSpec:
    if origin.job_path:
        business_date = old_plan.business_date
        day = date.fromisoformat(business_date) if business_date else None
        return read_job_file(origin.job_path, day).spec
    if origin.flow_arguments:
        return load_flow(*origin.flow_arguments)
    return SPEC_TYPES_BY_KIND[old_plan.kind]()


def _restore_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the lists that JSON has made of a spec's tuples."""
    return {name: tuple(item) if isinstance(item, list) else item for name, item in fields.items()}
