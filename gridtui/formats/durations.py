"""Parsing and formatting of durations such as `90m` and `1:30:00`."""

import re

_SECONDS_BY_UNIT = {
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    "ms": 0.001,
}
_NUMBER = r"[0-9]++(?:\.[0-9]++)?"
_NUMBER_AND_UNIT = rf"({_NUMBER}) ?({'|'.join(_SECONDS_BY_UNIT)})(?![a-z]) ?"
_CLOCK = r"([0-9]{1,12}):([0-5][0-9]):([0-5][0-9])"
_DAYS_AND_CLOCK = r"([0-9]{1,12})-([01]?[0-9]|2[0-3])(?::([0-5][0-9])(?::([0-5][0-9]))?)?"
_MAX_SECONDS = 3650 * _SECONDS_BY_UNIT["d"]


def parse_duration(value: object) -> float:
    """Convert `90`, `10min`, `1h30m`, `1:30:00` or `1-00:00:00` to seconds, or raise ValueError."""
    text = str(value).strip().lower()
    seconds: float
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(rf"(?:{_NUMBER_AND_UNIT}){{1,6}}", text):
        parts = re.findall(_NUMBER_AND_UNIT, text)
        seconds = sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in parts)
    elif clock := re.fullmatch(_CLOCK, text) or re.fullmatch(_DAYS_AND_CLOCK, text):
        fields = zip(reversed(clock.groups("0")), "smhd", strict=False)
        seconds = sum(int(number) * _SECONDS_BY_UNIT[unit] for number, unit in fields)
    elif re.fullmatch(r"[0-9]+:[0-9]+", text):
        raise ValueError(f"could mean hours or minutes: write {text}:00 or 0:{text}")
    else:
        raise ValueError("must be seconds, or a time such as 90m or 1:30:00")
    if seconds > _MAX_SECONDS:
        raise ValueError("must be at most ten years")
    return int(seconds) if seconds == int(seconds) else seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` with a precision that suits its size: "0.03s", "1m01s" or "2h05m"."""
    if 0 < seconds < 0.1:
        return f"{max(seconds, 0.001):.1g}s"
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    minutes, remainder = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"
    return f"{minutes // 60}h{minutes % 60:02}m"


def format_time_left(seconds: float) -> str:
    """Format a prediction with no more precision than it has: "45s", "12m" or "2h05m"."""
    if 600 <= seconds < 3570:
        return f"{round(seconds / 60)}m"
    return format_duration(max(1, round(seconds)))
