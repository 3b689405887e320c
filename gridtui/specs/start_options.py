"""The keys of a job file that set when the job starts, and when it should have ended."""

import os.path
import re
from datetime import date

from msgspec import Struct

from gridtui.core.plan import BUSINESS_DATE_VARIABLE, JobDependency, StartConditions
from gridtui.errors import InvalidInputError
from gridtui.formats.clock_times import format_clock_time, parse_clock_time

_BUSINESS_DATE_PATTERN = re.compile(
    rf"\$({BUSINESS_DATE_VARIABLE}\b|\{{{BUSINESS_DATE_VARIABLE}\}})"
)
_MAX_START_AGE_SECONDS = 60


class StartOptions(Struct, frozen=True, kw_only=True):
    """The start conditions and the `due` time, as the user wrote them."""

    at: str | None = None
    depends_on: tuple[str | int, ...] | str | int = ()
    depends_on_end: tuple[str | int, ...] | str | int = ()
    wait_for_file: tuple[str, ...] | str = ()
    hold: bool = False
    due: str | None = None


START_CONDITION_FIELDS = StartOptions.__struct_fields__


def build_start_conditions(
    options: StartOptions, now: float, base_directory: str, business_date: str
) -> StartConditions:
    """Resolve the times against `now`, and the paths against `base_directory`."""
    start_at = parse_clock_time(options.at, now) if options.at else None
    if start_at and start_at < now - _MAX_START_AGE_SECONDS:
        raise InvalidInputError(
            f"The start time {options.at} is in the past. Omit it to start now."
        )
    due_at = parse_clock_time(options.due, start_at or now) if options.due else None
    dependencies = [
        JobDependency(name, requires_success=True) for name in _list_values(options.depends_on)
    ]
    dependencies += (
        JobDependency(name, requires_success=False) for name in _list_values(options.depends_on_end)
    )
    paths = [os.path.expanduser(path) for path in _list_values(options.wait_for_file)]
    if business_date:
        paths = [_BUSINESS_DATE_PATTERN.sub(business_date, path) for path in paths]
    return StartConditions(
        start_at=start_at,
        start_label=format_clock_time(start_at) if start_at else "",
        dependencies=tuple(dependencies),
        awaited_paths=tuple(os.path.join(base_directory, path) for path in paths),
        is_held=options.hold,
        due_at=due_at,
        due_label=format_clock_time(due_at) if due_at else "",
    )


def get_business_date(env: dict[str, str]) -> str:
    """Return GRIDTUI_BUSINESS_DATE as YYYY-MM-DD, or "" if `env` has no such date."""
    try:
        return date.fromisoformat(env.get(BUSINESS_DATE_VARIABLE, "")).isoformat()
    except ValueError:
        return ""


def _list_values(value: tuple[str | int, ...] | str | int) -> list[str]:
    return list(map(str, value)) if isinstance(value, tuple) else [str(value)]
