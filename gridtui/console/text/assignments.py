"""Parsing and completion of the Settings field of the submit form and the rerun dialog.

The field holds shell-quoted NAME=VALUE words.
"""

import os
import shlex
from typing import Any

from gridtui.client.paths import make_absolute
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.config.validation import parse_table, raise_reported_errors
from gridtui.config.value_types import NONE_LITERAL
from gridtui.errors import InvalidInputError
from gridtui.specs.input_paths import anchor_path


def parse_assignments(line: str) -> dict[str, Any]:
    """Parse the NAME=VALUE words of `line` into a table with the keys of a job file.

    Uppercase names go into the `env` subtable. A list setting may be repeated.
    """
    table: dict[str, Any] = {}
    env: dict[str, str] = {}
    for word in split_shell_words(line, "Settings"):
        name, separator, value = word.partition("=")
        if not separator or not name:
            raise InvalidInputError(
                f'Write each setting as name=value, such as retries=2, not "{word}".'
            )
        if name.isupper():
            env[name] = value
            continue
        name = name.lstrip("-").replace("-", "_")
        if name == "send" and value not in ("", NONE_LITERAL):
            # Relative to the current directory, even for a rerun or a job file in another one.
            value = anchor_path(value, make_absolute_path("."))
        definition = SETTING_DEFINITIONS.get(name)
        is_repeatable = name in ("files", "param") or (definition and definition.value_type.is_list)
        table[name] = [*table.get(name, []), value] if is_repeatable else value
    return table | ({"env": env} if env else {})


def parse_rerun_changes(line: str) -> dict[str, Any]:
    """Parse `line` as the `settings`, `env` and `directory` of a rerun's OperationRequest."""
    table = parse_assignments(line)
    env = table.pop("env") if isinstance(table.get("env"), dict) else {}
    directory = make_absolute_path(table.pop("dir", "")) or None
    with raise_reported_errors() as report_error:
        _, settings = parse_table(table, (), report_error, allow_settings=True)
    return {"settings": settings, "env": env, "directory": directory}


def complete_setting_name(text: str) -> list[str]:
    """Return the completions of `text`, with each setting name in place of its last word."""
    prefix = text[: text.rfind(" ") + 1]
    return [f"{prefix}{name}=" for name in SETTING_DEFINITIONS] if text != prefix else []


def split_shell_words(line: str, field_label: str) -> list[str]:
    """Split `line` as a shell does. The error for invalid quoting names `field_label`."""
    try:
        return shlex.split(line)
    except ValueError as error:
        raise InvalidInputError(f"{field_label}: {str(error).lower()}.") from None


def make_absolute_path(path: str) -> str:
    """Expand `~` in `path` and make it absolute. An empty path stays empty."""
    try:
        return path and make_absolute(os.path.expanduser(path))
    except FileNotFoundError:
        raise InvalidInputError(
            "The current directory no longer exists. Use absolute paths."
        ) from None
