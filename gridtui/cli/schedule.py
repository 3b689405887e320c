"""The `schedule` commands."""

import os
import time
from datetime import datetime
from itertools import islice
from typing import Literal

import click
from msgspec import structs

from gridtui.cli.operations import note_option
from gridtui.cli.output import json_option, print_json, print_message, print_result, print_table
from gridtui.client.api import EngineClient
from gridtui.client.engine_service import (
    SystemdService,
    describe_missing_linger,
    list_installed_services,
)
from gridtui.client.planner import build_plan
from gridtui.client.scheduled_job import load_scheduled_job
from gridtui.core.schedules.calendar import BusinessCalendar, Occurrence
from gridtui.errors import GridtuiError, InvalidInputError
from gridtui.protocol.requests import ScheduleOperationRequest
from gridtui.protocol.responses import ScheduleView

_MAX_LISTED_RUNS = 10_000
_name_argument = click.argument("name")


@click.group("schedule")
def schedule_command() -> None:
    """Run a job file at the times in its [schedule] table.

    \b
    Examples:
      gridtui schedule next close.toml
      gridtui schedule add close.toml
    """


@schedule_command.command("add")
@click.argument("file", metavar="JOB.toml", type=click.Path(readable=False))
def add_command(file: str) -> None:
    """Add the schedule of a job file, or replace the one with the same job name.

    Each run reads the file again, and gets the current environment.

    \b
    Example:
      gridtui schedule add close.toml
    """
    client = EngineClient()
    definition, spec = load_scheduled_job(file)
    name = spec.name
    try:
        name = build_plan(spec, client.state_directory, print_message).name
    except GridtuiError as error:
        # An input, such as a placement, may be written just before each run.
        if not name:
            raise
        print_message(f"warning: the job would be rejected if it were due now: {error}")
    header = structs.replace(definition.job_header, name=name)
    if not next(definition.calendar.iter_occurrences(time.time()), None):
        raise InvalidInputError(f"The schedule in {file} never runs. Check its closed days.")
    view = client.add_schedule(structs.replace(definition, job_header=header))
    print_result(f"Schedule {view.name} added. Next run: {view.next_run_text}.")
    services = list_installed_services(client.state_directory)
    if not services:
        print_message(
            "warning: after a reboot, nothing runs until someone starts the engine. "
            '"gridtui engine install" starts it automatically.'
        )
    elif isinstance(services[0], SystemdService) and (warning := describe_missing_linger()):
        print_message(f"warning: {warning}")


@schedule_command.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """List the schedules, with the next run and the last result.

    \b
    Example:
      gridtui schedule list --json
    """
    views = EngineClient().list_schedules()
    if as_json:
        print_json(list(map(_serialize_schedule, views)))
    elif views:
        rows = [
            (view.name, view.calendar.cron, view.next_run_text, view.last_result_text or None)
            for view in views
        ]
        print_table(["NAME", "CRON", "NEXT RUN", "LAST RESULT"], rows)
    else:
        print_message('No schedules. "gridtui schedule add JOB.toml" adds one.')


@schedule_command.command("next")
@click.argument("target", metavar="JOB.toml|NAME")
@click.option("--from", "start", metavar="TIME", help="List the runs from this time. Default: now.")
@click.option(
    "--count",
    type=click.IntRange(1, _MAX_LISTED_RUNS),
    default=10,
    show_default=True,
    metavar="N",
    help="List this many runs.",
)
@json_option
def next_command(target: str, start: str | None, count: int, as_json: bool) -> None:
    """List the next runs of a job file or a schedule. A file needs no engine.

    TIME is such as 2027-03-01 or "2027-03-01 02:00", in the schedule's time zone.

    \b
    Example:
      gridtui schedule next close.toml --from 2027-03-01 --count 5
    """
    if target.lower().endswith(".toml") or os.sep in target:
        calendar = load_scheduled_job(target)[0].calendar
    else:
        calendar = EngineClient().list_schedules(target)[0].calendar
    after = _parse_start_time(start, calendar) - 1e-3 if start else time.time()
    runs = list(islice(calendar.iter_occurrences(after), count))
    if as_json:
        print_json([_serialize_occurrence(run, calendar) for run in runs])
    elif runs:
        rows = [(calendar.format_time(run.time), run.business_date) for run in runs]
        print_table(["TIME", "BUSINESS DATE"], rows)
    else:
        print_message("The schedule never runs. Check its closed days.")


def _parse_start_time(text: str, calendar: BusinessCalendar) -> float:
    try:
        start = datetime.fromisoformat(text)
    except ValueError:
        start = datetime.min
    if not 1970 < start.year < 9000:
        message = f'"{text}" is not a time such as 2027-03-01 or "2027-03-01 02:00".'
        raise click.BadParameter(message, param_hint="--from")
    return start.replace(tzinfo=start.tzinfo or calendar.to_local_time(0).tzinfo).timestamp()


def _run_operation(action: Literal["pause", "resume", "remove"], name: str, note: str) -> None:
    request = ScheduleOperationRequest(action, name, note=note)
    print_result(EngineClient().run_operation(request).text)


@schedule_command.command("pause")
@_name_argument
@note_option
def pause_command(name: str, note: str) -> None:
    """Skip a schedule's runs until it is resumed.

    \b
    Example:
      gridtui schedule pause -m 'database upgrade' close
    """
    _run_operation("pause", name, note)


@schedule_command.command("resume")
@_name_argument
@note_option
def resume_command(name: str, note: str) -> None:
    """Undo a pause. The runs that it skipped are not caught up.

    \b
    Example:
      gridtui schedule resume close
    """
    _run_operation("resume", name, note)


@schedule_command.command("remove")
@_name_argument
@note_option
def remove_command(name: str, note: str) -> None:
    """Remove a schedule. Its jobs are not affected.

    \b
    Example:
      gridtui schedule remove close
    """
    _run_operation("remove", name, note)


@schedule_command.command("run")
@_name_argument
@click.option(
    "--date",
    "business_date",
    type=click.DateTime(["%Y-%m-%d"]),
    metavar="YYYY-MM-DD",
    help="The business date. Default: the current one.",
)
def run_command(name: str, business_date: datetime | None) -> None:
    """Submit an extra run now, and print its job ID.

    It replaces no regular run, but counts as a previous run for overlap.

    \b
    Example:
      gridtui schedule run close --date 2027-01-29
    """
    request = ScheduleOperationRequest("run", name, business_date and business_date.date())
    response = EngineClient().run_operation(request)
    for warning in response.warnings:
        print_message(warning)
    print_result(str(response.job_ids[0]))


def _serialize_occurrence(run: Occurrence, calendar: BusinessCalendar) -> dict[str, str]:
    """Return the object that `--json` prints for one run. Its keys are public."""
    local_time = calendar.to_local_time(run.time)
    return {"time": local_time.isoformat(), "business_date": run.business_date.isoformat()}


def _serialize_schedule(view: ScheduleView) -> dict[str, object]:
    """Return the object that `list --json` prints for one schedule. Its keys are public."""
    return {
        "name": view.name,
        "file": view.path,
        "cron": view.calendar.cron,
        "timezone": view.calendar.timezone,
        "paused": view.is_paused,
        "waiting": view.is_waiting,
        "next": view.next_run and _serialize_occurrence(view.next_run, view.calendar),
        "last_job": view.last_job_id,
        "last_state": view.last_job_state,
        "last_missed": view.last_omission or None,
    }
