"""Reads the schedule of a job file, with its holiday file and this machine's time zone."""

import os
from datetime import date
from typing import NamedTuple

lazy import tzlocal

from gridtui.client.planner import read_input_file
from gridtui.config.loader import get_file_version
from gridtui.core.schedules.calendar import BusinessCalendar
from gridtui.errors import InvalidInputError
from gridtui.formats.holidays import MAX_HOLIDAY_FILE_BYTES, parse_holidays
from gridtui.formats.text import format_count
from gridtui.formats.toml import TomlDocument
from gridtui.specs.schedule import SCHEDULE_KEY, ScheduleSpec, parse_schedule_table

_HOLIDAYS_KEY = SCHEDULE_KEY, "holidays"
_MAX_REPORTED_HOLIDAY_ERRORS = 5


class LoadedSchedule(NamedTuple):
    """A valid `[schedule]` table, and what was read for it."""

    spec: ScheduleSpec
    calendar: BusinessCalendar
    file_versions: dict[str, str]
    """The version of the holiday file, if there is one, by its path."""


def load_schedule(document: TomlDocument, base_directory: str) -> LoadedSchedule | None:
    """Return the schedule of the job file `document`, or None if it is absent or invalid.

    Errors are reported to `document`. `base_directory` is the job file's.
    """
    if not (spec := parse_schedule_table(document)):
        return None
    previous_count = len(document.diagnostics)
    holidays: list[date] = []
    file_versions = {}
    if spec.holidays is not None:
        path = os.path.join(base_directory, os.path.expanduser(spec.holidays))
        file_versions[path] = get_file_version(path)
        holidays = _read_holidays(document, path, spec.holidays)
    try:
        timezone = spec.timezone or tzlocal.get_localzone().key
    except LookupError, ValueError:
        timezone = ""
    if timezone in ("", "local"):
        message = 'this machine\'s time zone has no name: set timezone, as in "Asia/Tokyo"'
        document.report_error((SCHEDULE_KEY,), "bad-schedule", message)
    if len(document.diagnostics) > previous_count:
        return None
    return LoadedSchedule(spec, spec.build_calendar(timezone, holidays), file_versions)


def _read_holidays(document: TomlDocument, path: str, name: str) -> list[date]:
    """Return the dates in the file at `path`, and report its errors under `name` in `document`."""
    try:
        holidays, diagnostics = parse_holidays(read_input_file(path, MAX_HOLIDAY_FILE_BYTES))
    except InvalidInputError as error:
        document.report_error(_HOLIDAYS_KEY, "unreadable", error.message.removesuffix("."))
        return []
    for item in diagnostics[:_MAX_REPORTED_HOLIDAY_ERRORS]:
        location = ":".join(map(str, filter(None, (name, item.line, item.column))))
        document.report_error(_HOLIDAYS_KEY, item.code, f"{location}: {item.message}")
    if omitted_count := len(diagnostics[_MAX_REPORTED_HOLIDAY_ERRORS:]):
        message = f"{name} has {format_count(omitted_count, 'more error')}"
        document.report_error(_HOLIDAYS_KEY, "bad-date", message)
    return holidays
