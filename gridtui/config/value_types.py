"""The types of the settings' values: their parsers, and their formatting for display."""

__lazy_modules__ = ["gridtui.formats.shell_syntax", "gridtui.runner.shared.variables"]

import re
import shlex
from collections.abc import Callable, Container
from typing import NamedTuple

from gridtui.formats.durations import parse_duration
from gridtui.formats.resource_requests import parse_resource_requests
from gridtui.formats.scalars import stringify_scalar
from gridtui.formats.shell_syntax import find_single_quoted_variables
from gridtui.formats.text import format_suggestion
from gridtui.runner.shared.sizes import parse_memory_size
from gridtui.runner.shared.variables import (
    PSEUDO_VARIABLE_NAMES,
    find_node_variables,
    find_unknown_path_variables,
)

NONE_LITERAL = "none"
_NUMBER_PATTERN = r"[0-9]{1,10}(?:\.[0-9]{1,16})?"
_MAX_GROWTH_FACTOR = 100


class ValueType(NamedTuple):
    """The parser of a setting's value, and the value's placeholder in help text."""

    metavar: str
    parse: Callable[[object], object]
    """Takes a TOML value or text. Raises ValueError with a clause to follow the setting's name."""
    is_list: bool = False
    """Whether the value is a list, whose option may be repeated."""


def format_setting_value(value: object) -> str:
    """Format `value` for display, with "none" for None or an empty list."""
    match value:
        case None | ():
            return NONE_LITERAL
        case tuple():
            return ", ".join(value)
        case bool():
            return str(value).lower()
    return str(value)


def escape_template(path: str) -> str:
    """Return the path template that expands to exactly `path`."""
    return path.replace("$", "$$")


def _parse_text(value: object) -> str:
    text = stringify_scalar(value)
    if not isinstance(text, str) or isinstance(value, bool):
        raise ValueError("must be a string")
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    return text


def _parse_nonempty_text(value: object) -> str:
    if not (text := _parse_text(value)):
        raise ValueError("must not be empty")
    return text


def _parse_hook(value: object) -> str | None:
    return _parse_text(value) or None


def _parse_exec_line(value: object) -> str:
    script = _parse_nonempty_text(value)
    for _, name in find_single_quoted_variables(script):
        if name in ("task", "args"):
            raise ValueError(
                f"has ${name} in single quotes, where it is not replaced. "
                """Write ssh $node "cd '$dir' && $task" instead, with double quotes"""
            )
    return script


def _parse_temp_template(value: object) -> str:
    return _parse_path_template(value, find_node_variables(_parse_nonempty_text(value)))


def _parse_path_template(value: object, extra_names: Container[str] = ()) -> str:
    template = _parse_nonempty_text(value)
    if unknown_names := [n for n in find_unknown_path_variables(template) if n not in extra_names]:
        hint = format_suggestion(unknown_names[0], sorted(PSEUDO_VARIABLE_NAMES))
        raise ValueError(f"has no pseudo-variable ${unknown_names[0]}.{hint}")
    if template.endswith("/"):
        raise ValueError(f"must name what to create in that directory, such as {template}$name")
    return template


def _parse_glob(value: object) -> str:
    pattern = _parse_nonempty_text(value)
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise ValueError("must stay inside the subjob's directory, with no leading / and no ..")
    return pattern


def _parse_shell(value: object) -> str:
    """Return the words of a list or a command line, joined. A missing final option is -c."""
    if isinstance(value, list | tuple):
        words = list(map(_parse_text, value))
    else:
        try:
            words = shlex.split(_parse_text(value))
        except ValueError as error:
            raise ValueError(f"is not a valid command line: {error}") from None
    if not words or not words[0]:
        raise ValueError('must name a shell, as in ["bash", "-o", "pipefail", "-c"]')
    return shlex.join(words if words[-1].startswith("-") else [*words, "-c"])


def _parse_boolean(value: object) -> bool:
    if (text := str(value).lower()) not in ("true", "false"):
        raise ValueError("must be true or false")
    return text == "true"


def parse_time_limit(value: object) -> float:
    """Convert `value` to a positive number of seconds, or raise ValueError."""
    if not (seconds := parse_duration(value)):
        raise ValueError("must be more than 0")
    return seconds


def _parse_memory(value: object) -> str:
    """Validate a size, and return it as it was written."""
    text = str(value).strip()
    if re.fullmatch(_NUMBER_PATTERN, text):
        raise ValueError(
            f"needs a unit: write {text}G or {text}M for each subjob, or --batch-memory {text} "
            f"(batch_memory = {text}) for {text} GB in each batch job of an array"
        )
    parse_memory_size(text)
    return text


def _parse_resources(value: object) -> tuple[str, ...]:
    """Validate one request or a list, and return a "NAME" or "NAME=COUNT" for each resource."""
    counts = parse_resource_requests(_build_list_parser(_parse_nonempty_text)(value))
    return tuple(name if count == 1 else f"{name}={count}" for name, count in counts.items())


def _parse_tolerance(value: object) -> str:
    text = _parse_text(value).replace(" ", "")
    is_percentage = re.fullmatch(f"{_NUMBER_PATTERN}%", text) and float(text[:-1]) <= 100
    if not (is_percentage or re.fullmatch("[0-9]{1,10}", text)):
        raise ValueError('must be a count such as 3, or a percentage such as "5%"')
    return text


def _parse_growth_factor(value: object) -> float:
    text = str(value).strip()
    if not re.fullmatch(_NUMBER_PATTERN, text) or not 1 <= float(text) <= _MAX_GROWTH_FACTOR:
        raise ValueError(f"must be a number from 1 to {_MAX_GROWTH_FACTOR}")
    return float(text)


def build_integer_type(minimum: int, maximum: int) -> ValueType:
    """Return the type of the integers from `minimum` to `maximum`, inclusive."""

    def parse_integer(value: object) -> int:
        digits = str(value).strip().removesuffix(".0")
        if not re.fullmatch("[0-9]{1,10}", digits) or not minimum <= int(digits) <= maximum:
            raise ValueError(f"must be an integer from {minimum} to {maximum}")
        return int(digits)

    return ValueType("N", parse_integer)


def _build_optional_type(value_type: ValueType) -> ValueType:
    def parse_optional(value: object) -> object:
        return None if value in (NONE_LITERAL, None) else value_type.parse(value)

    return ValueType(value_type.metavar, parse_optional)


def _build_list_parser(parse_item: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    def parse_list(value: object) -> tuple[str, ...]:
        items = list(value) if isinstance(value, list | tuple) else [value]
        return () if items == [NONE_LITERAL] else tuple(dict.fromkeys(map(parse_item, items)))

    return parse_list


def _build_list_type(metavar: str, parse_item: Callable[[object], str]) -> ValueType:
    return ValueType(metavar, _build_list_parser(parse_item), is_list=True)


NAME_TYPE = ValueType("NAME", _parse_nonempty_text)
TEXT_TYPE = ValueType("TEXT", _parse_text)
NONEMPTY_TEXT_TYPE = ValueType("TEXT", _parse_nonempty_text)
PATH_TEMPLATE_TYPE = ValueType("TEMPLATE", _parse_path_template)
PATH_LIST_TYPE = _build_list_type("PATH", _parse_nonempty_text)
GLOB_LIST_TYPE = _build_list_type("GLOB", _parse_glob)
EXEC_LINE_TYPE = ValueType("COMMAND", _parse_exec_line)
SHELL_TYPE = ValueType("COMMAND", _parse_shell)
BOOLEAN_TYPE = ValueType("", _parse_boolean)
DURATION_TYPE = ValueType("TIME", parse_duration)
TIME_LIMIT_TYPE = ValueType("TIME", parse_time_limit)
EXIT_STATUS_TYPE = build_integer_type(0, 255)
HOOK_TYPE = _build_optional_type(ValueType("COMMAND", _parse_hook))
OPTIONAL_TEXT_TYPE = _build_optional_type(TEXT_TYPE)
OPTIONAL_PATH_TYPE = _build_optional_type(PATH_TEMPLATE_TYPE)
OPTIONAL_TEMP_TYPE = _build_optional_type(PATH_TEMPLATE_TYPE._replace(parse=_parse_temp_template))
OPTIONAL_FILE_TYPE = _build_optional_type(ValueType("PATH", _parse_nonempty_text))
OPTIONAL_TIME_LIMIT_TYPE = _build_optional_type(TIME_LIMIT_TYPE)
OPTIONAL_CPU_COUNT_TYPE = _build_optional_type(build_integer_type(1, 1_000_000))
OPTIONAL_MEMORY_TYPE = _build_optional_type(ValueType("SIZE", _parse_memory))
RESOURCE_LIST_TYPE = ValueType("NAME[=N]", _parse_resources, is_list=True)
OPTIONAL_TOLERANCE_TYPE = _build_optional_type(ValueType("N|N%", _parse_tolerance))
GROWTH_FACTOR_TYPE = ValueType("FACTOR", _parse_growth_factor)
OPTIONAL_COUNT_TYPE = _build_optional_type(build_integer_type(1, 10**9))
