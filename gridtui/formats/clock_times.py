"""Parses a point in time as a user writes it: `02:00`, `2027-03-01 02:00` or `+90m`."""

import re
from datetime import datetime, timedelta, tzinfo

from gridtui.formats.durations import parse_duration

_TIME_OF_DAY_PATTERN = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?")
_DATE_PATTERN = re.compile(r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})(?:[ T]+([0-9]{1,2})(:.*))?")


def parse_clock_time(text: str, now: float, timezone: tzinfo | None = None) -> float:
    """Return the Unix time that `text` names, or raise ValueError.

    A time of day is the next one from `now`, and a duration counts from `now`. `timezone` applies
    unless `text` has an offset, and None means the local one.
    """
    text = text.strip()
    try:
        if match := _TIME_OF_DAY_PATTERN.fullmatch(text):
            hour, minute, second = map(int, match.groups("0"))
            today = datetime.fromtimestamp(now, timezone).replace(fold=0, microsecond=0)
            result = today.replace(hour=hour, minute=minute, second=second)
            is_past = result.timestamp() < int(now)
            return (result + timedelta(days=is_past)).timestamp()
        if match := _DATE_PATTERN.fullmatch(text):
            year, month, day, hours, rest = match.groups("")
            clock = f"T{hours:0>2}{rest}" if hours else ""
            result = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{clock}")
            return result.replace(tzinfo=result.tzinfo or timezone).timestamp()
        # A bare number, such as 0200, would be seconds.
        if text[-1:].isalpha():
            return now + parse_duration(text.removeprefix("+"))
    except ValueError, OverflowError:
        pass
    raise ValueError(f'must be a time such as 02:00, "2027-03-01 02:00" or +90m, not "{text}"')


def format_clock_time(timestamp: float) -> str:
    """Return `timestamp` in the local time zone, such as "2027-03-01 02:00 JST"."""
    local_time = datetime.fromtimestamp(timestamp).astimezone()
    return local_time.strftime(f"%Y-%m-%d %H:%M{':%S' if local_time.second else ''} %Z")
