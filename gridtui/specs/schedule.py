"""The `[schedule]` table of a job file."""

__lazy_modules__ = ["cronsim", "zoneinfo"]

import re
import zoneinfo
from collections.abc import Iterable
from datetime import date, datetime, time
from typing import Annotated

from cronsim import CronSim, CronSimError
from msgspec import Meta, Struct

from gridtui.config.validation import parse_table
from gridtui.core.schedules.calendar import BusinessCalendar, ClosedDayRule
from gridtui.core.schedules.schedule import CatchUpRule, OverlapRule
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import TomlDocument
from gridtui.specs.base import ValidationErrors

SCHEDULE_KEY = "schedule"
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_CRON_FIELDS = {
    "second": "0 to 59",
    "minute": "0 to 59",
    "hour": "0 to 23",
    "day-of-month": "1 to 31 and exist in the month",
    "month": "1 to 12, or jan to dec",
    "day-of-week": "0 to 7, or sun to sat",
}
_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class ScheduleSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A schedule as the user wrote it. The fields are the keys of the table."""

    cron: str = ""
    timezone: str | None = None
    day_start: str = "00:00"
    closed_days: tuple[str, ...] = ()
    holidays: str | None = None
    """The path of the holiday file, relative to the job file."""
    on_closed_day: ClosedDayRule = "skip"
    business_day: Annotated[int, Meta(ge=-31, le=31)] | None = None
    catch_up: CatchUpRule = "latest"
    overlap: OverlapRule = "wait"

    def find_errors(self) -> ValidationErrors:
        """Yield the key and message of each missing or invalid field."""
        yield from self._find_cron_errors()
        if self.timezone is not None and (message := _find_timezone_error(self.timezone)):
            yield ("timezone",), message
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9](:00)?", self.day_start):
            yield ("day_start",), 'day_start must be a time of day, such as "05:00"'
        for name in self.closed_days:
            if _find_weekday(name) is None:
                yield ("closed_days",), f'"{name}" is not a weekday, such as "sat" or "sunday"'
        if set(range(7)) <= set(map(_find_weekday, self.closed_days)):
            yield ("closed_days",), "every weekday is closed, so the job would never run"
        if self.business_day == 0:
            yield ("business_day",), "business_day counts from 1, or from -1 for the last"

    def _find_cron_errors(self) -> ValidationErrors:
        words = list(re.finditer(r"\S+", self._expression))
        if self._expression.lstrip().startswith("@"):
            yield ("cron",), f"cron must be 5 fields, or one of {', '.join(_CRON_ALIASES)}"
            return
        if len(words) not in (5, 6):
            yield (
                ("cron",),
                (
                    f"cron needs 5 fields, and has {len(words)}: minute, hour, day, month and "
                    'weekday, as in "0 2 * * *"'
                ),
            )
            return
        try:
            CronSim(self._expression, datetime.min)
        except CronSimError as error:
            names = list(_CRON_FIELDS)[-len(words) :]
            name = next((name for name in names if str(error) == f"Bad {name}"), names[0])
            word = words[names.index(name)]
            message = (
                f'"{word[0]}" is not a valid {name} field: values must be {_CRON_FIELDS[name]}'
            )
            yield ("cron", word.start()), message

    @property
    def _expression(self) -> str:
        return _CRON_ALIASES.get(self.cron.strip().lower(), self.cron)

    def build_calendar(self, default_timezone: str, holidays: Iterable[date]) -> BusinessCalendar:
        """Return the calendar of a valid spec."""
        hours, minutes, *_ = map(int, self.day_start.split(":"))
        weekdays = (_find_weekday(name) for name in self.closed_days)
        return BusinessCalendar(
            cron=" ".join(self._expression.split()),
            timezone=self.timezone or default_timezone,
            day_start_seconds=3600 * hours + 60 * minutes,
            closed_weekdays=frozenset(index for index in weekdays if index is not None),
            holidays=frozenset(holidays),
            on_closed_day=self.on_closed_day,
            business_day=self.business_day,
        )


def parse_schedule_table(document: TomlDocument) -> ScheduleSpec | None:
    """Return the schedule in a job file, or None if it is absent or invalid. Report its errors."""
    table = document.table.get(SCHEDULE_KEY)
    if table is None:
        return None
    if not isinstance(table, dict):
        message = 'schedule must be a table: write [schedule], and then cron = "0 2 * * *"'
        document.report_error((SCHEDULE_KEY,), "bad-schedule", message)
        return None
    if isinstance(day_start := table.get("day_start"), time):
        table = table | {"day_start": day_start.isoformat()}
    previous_count = len(document.diagnostics)
    fields, _ = parse_table(table, (SCHEDULE_KEY,), document.report_error, ScheduleSpec)
    spec = ScheduleSpec(**fields)
    if len(document.diagnostics) == previous_count:
        for key, message in spec.find_errors():
            document.report_error((SCHEDULE_KEY, *key), "bad-schedule", message)
    return spec if len(document.diagnostics) == previous_count else None


def _find_weekday(name: str) -> int | None:
    """Return the index of the weekday that `name` abbreviates, with 0 for Monday."""
    prefix = name.strip().lower()
    matches = [index for index, day in enumerate(_WEEKDAYS) if day.startswith(prefix)]
    return matches[0] if len(prefix) >= 2 and matches else None


def _find_timezone_error(name: str) -> str | None:
    """Return an error message unless `name` is in the time zone database."""
    try:
        zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        names = sorted(zoneinfo.available_timezones())
        city = name.lower().replace(" ", "_").rpartition("/")[2]
        match = next((item for item in names if item.lower().rpartition("/")[2] == city), None)
        hint = f' Did you mean "{match}"?' if match else format_suggestion(name, names)
        return f'"{name}" is not a time zone, such as "Asia/Tokyo" or "UTC".{hint}'
    return None
