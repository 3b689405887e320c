"""Reads a scheduled job's file. The engine runs this module with the schedule's environment.

`python -m gridtui.client.scheduled_job PATH NAME [TIME DATE]` prints a `ScheduledJob` as JSON, or
exits with an error message. It is a process of its own, so that a hung or huge file cannot stop the
engine.
"""

import os
import sys
import time
from datetime import date, datetime
from zoneinfo import ZoneInfo

from msgspec import structs

from gridtui.client.job_files import read_job_file
from gridtui.client.paths import make_absolute
from gridtui.client.planner import build_plan, build_planning_context
from gridtui.config.loader import get_file_version
from gridtui.config.settings import STDIN_LITERAL
from gridtui.core.plan import JobPlan
from gridtui.core.schedules.schedule import ScheduleDefinition
from gridtui.errors import GridtuiError, InvalidInputError
from gridtui.formats.clock_times import parse_clock_time
from gridtui.formats.json_records import encode_record
from gridtui.protocol.responses import ScheduledJob
from gridtui.specs.base import JobSpec
from gridtui.state_directory import StateDirectory


def load_scheduled_job(
    path: str, default_name: str = "", business_date: date | None = None
) -> tuple[ScheduleDefinition, JobSpec]:
    """Return the schedule in the job file at `path`, and its job for `business_date`.

    The job is named `default_name` if the file gives it no name.

    Raises:
        InvalidInputError: The file is unreadable or invalid, or has no schedule.
    """
    path = make_absolute(path)
    file_versions = {path: get_file_version(path)}
    spec, schedule = read_job_file(path, business_date)
    if schedule is None:
        raise InvalidInputError(
            f"{path} has no schedule.", 'End it with the lines [schedule] and cron = "0 2 * * *".'
        )
    spec = structs.replace(spec, name=spec.name or default_name or None)
    context = spec.derive_context(build_planning_context(StateDirectory.from_environ(), print))
    if context.settings.stdin == STDIN_LITERAL:
        raise InvalidInputError(f"{path} has a schedule, so its stdin must name a file.")
    definition = ScheduleDefinition(
        path=path,
        calendar=schedule.calendar,
        catch_up=schedule.spec.catch_up,
        overlap=schedule.spec.overlap,
        file_versions=file_versions | schedule.file_versions,
        job_header=JobPlan(
            kind=spec.kind,
            name=spec.name or "",
            settings=context.settings,
            steps=(),
            submit_directory=os.path.dirname(path),
        ),
    )
    return definition, spec


def _resolve_times(spec: JobSpec, occurrence_time: float, timezone: str) -> JobSpec:
    """Make `at` and `due` absolute, in the schedule's time zone and from the occurrence's time."""
    zone = ZoneInfo(timezone)
    start_at = parse_clock_time(spec.at, occurrence_time, zone) if spec.at else occurrence_time
    due_at = parse_clock_time(spec.due, start_at, zone) if spec.due else None
    is_delayed = spec.at and start_at > time.time()
    return structs.replace(
        spec,
        at=datetime.fromtimestamp(start_at, zone).isoformat() if is_delayed else None,
        due=datetime.fromtimestamp(due_at, zone).isoformat() if due_at else None,
    )


def main() -> None:
    """Print the definition of the schedule, and its plan if a business date is given."""
    path, name, *occurrence = sys.argv[1:]
    business_date = date.fromisoformat(occurrence[1]) if occurrence else None
    try:
        definition, spec = load_scheduled_job(path, name, business_date)
    except GridtuiError as error:
        sys.exit(str(error))
    plan, error_message = None, ""
    if business_date:
        try:
            spec = _resolve_times(spec, float(occurrence[0]), definition.calendar.timezone)
            plan = build_plan(spec, StateDirectory.from_environ(), lambda _: None)
        except GridtuiError as error:
            error_message = str(error)
    print(encode_record(ScheduledJob(definition, plan, error_message)))


if __name__ == "__main__":
    main()
