"""Resolves the paths in options and keyword arguments that override a job's own keys."""

from typing import Any

from gridtui.client.paths import get_current_directory, make_absolute
from gridtui.config.settings import STDIN_LITERAL
from gridtui.specs.input_paths import anchor_path, expand_home_directory


def resolve_override_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Return validated `values` with their paths resolved against the current directory.

    They must not become relative to a job file elsewhere, or to the directory of a rerun job.
    """
    return {name: value and _resolve_value(name, value) for name, value in values.items()}


def _resolve_value(name: str, value: Any) -> Any:
    if name == "dir" or (name == "stdin" and value != STDIN_LITERAL):
        return make_absolute(expand_home_directory(value))
    if name == "wait_for_file":
        paths = [value] if isinstance(value, str) else value
        return tuple(make_absolute(expand_home_directory(path)) for path in paths)
    if name == "send":
        return tuple(anchor_path(path, get_current_directory()) for path in value)
    return value
