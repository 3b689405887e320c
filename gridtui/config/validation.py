"""Validates a table of a configuration or job file against a record type and the settings."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from gridtui.config.settings import SETTING_DEFINITIONS, SettingOverrides
from gridtui.errors import InvalidInputError
from gridtui.formats.scalars import FloatLiteral, stringify_scalar
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import KeyPath

type ErrorReporter = Callable[[KeyPath, str, str], None]
"""Records an error, given its key, its diagnostic code and its message."""

# These fields of a record cannot be set by a key of the same name.
_INTERNAL_FIELDS = ("settings", "base_directory", "origin")
_MSGSPEC_TERMS = {
    "`str`": "a string",
    "`int`": "an integer",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "`FloatLiteral`": "a number",
    "Invalid enum value": "there is no choice named",
}


def parse_table(
    table: Mapping[str, object],
    key: KeyPath,
    report_error: ErrorReporter,
    record_type: type[msgspec.Struct] | None = None,
    *,
    allow_settings: bool = False,
    excluded_fields: tuple[str, ...] = (),
) -> tuple[dict[str, Any], SettingOverrides]:
    """Validate each entry of `table`, and report those that are unknown or invalid.

    Args:
        table: The parsed TOML or JSON table.
        key: The path of `table` in its document.
        report_error: Called for each unknown key and each invalid value.
        record_type: The struct whose fields the table may set.
        allow_settings: Whether the table may also set job settings.
        excluded_fields: Fields of `record_type` that the table may not set.

    Returns:
        The valid fields as keyword arguments for `record_type`, and the valid settings.
    """
    known_fields = _get_fields_by_key(record_type, excluded_fields) if record_type else {}
    known_settings = SETTING_DEFINITIONS if allow_settings else {}
    fields: dict[str, Any] = {}
    overrides: SettingOverrides = {}
    for name, value in table.items():
        path = (*key, name)
        try:
            if field := known_fields.get(name):
                _check_process_compatible(name, value)
                fields[field.name] = _convert_value(value, field.type)
            elif name in known_settings:
                overrides[name] = known_settings[name].value_type.parse(value)
            else:
                hint = format_suggestion(name, [*known_fields, *known_settings])
                if name in SETTING_DEFINITIONS and not hint:
                    hint = " It is a setting: put it under [defaults] or a queue."
                report_error(path, "unknown-key", f'unknown key "{format_key_path(path)}".{hint}')
        except msgspec.ValidationError as error:
            path += _find_invalid_entry(value, known_fields[name].type)
            cause = _describe_validation_error(str(error), known_fields[name].type)
            report_error(path, "bad-value", f"{format_key_path(path)}: {cause}")
        except ValueError as error:
            report_error(path, "bad-value", f"{format_key_path(path)} {error}")
    return fields, overrides


@contextmanager
def raise_reported_errors() -> Iterator[ErrorReporter]:
    """Yield a reporter, and raise one InvalidInputError with its messages after the block."""
    messages: list[str] = []
    yield lambda _key, _code, message: messages.append(message)
    if messages:
        raise InvalidInputError("\n".join(messages))


def format_key_path(key: KeyPath) -> str:
    """Format `key` for a message, such as "steps[2].command". List indexes are shown from 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def _convert_value(value: object, annotation: Any) -> Any:
    """Convert `value` to the type `annotation`, or raise msgspec.ValidationError.

    A number may stand for text, text for a number, and a single string for a list of strings.
    """
    try:
        return msgspec.convert(
            float(value) if isinstance(value, FloatLiteral) else value, annotation
        )
    except msgspec.ValidationError as error:
        if isinstance(value, bool):
            raise
        text = _stringify_entries(value)
        is_single_item = isinstance(text, str) and get_origin(annotation) is tuple
        try:
            return msgspec.convert([text] if is_single_item else text, annotation, strict=False)
        except msgspec.ValidationError:
            if is_single_item:
                raise
            raise error from None


def _stringify_entries(value: object) -> object:
    if isinstance(value, dict):
        return {name: stringify_scalar(entry) for name, entry in value.items()}
    return (
        list(map(stringify_scalar, value)) if isinstance(value, list) else stringify_scalar(value)
    )


def _check_process_compatible(name: str, value: object) -> None:
    """Raise ValueError if `value` cannot be passed in a process's arguments or environment."""
    items = value if isinstance(value, list) else [value]
    if isinstance(value, dict):
        items = [*value, *value.values()]
    if any(isinstance(item, str) and "\0" in item for item in items):
        raise ValueError("must not contain a NUL character")
    if name == "env" and isinstance(value, dict) and any(not key or "=" in key for key in value):
        raise ValueError('must not name a variable that is empty or contains "="')


def _find_invalid_entry(value: object, annotation: Any) -> KeyPath:
    """Return the key of the invalid entry if `value` is a table, as msgspec does not name it."""
    if isinstance(value, dict) and get_origin(annotation) is dict:
        for name, entry in value.items():
            try:
                _convert_value({name: entry}, annotation)
            except msgspec.ValidationError:
                return (name,)
    return ()


@cache
def _get_fields_by_key(
    record_type: type[msgspec.Struct], excluded_fields: tuple[str, ...]
) -> dict[str, FieldInfo]:
    fields = msgspec.structs.fields(record_type)
    return {f.encode_name: f for f in fields if f.name not in _INTERNAL_FIELDS + excluded_fields}


def _get_description(annotation: Any) -> str:
    if isinstance(annotation, msgspec.Meta):
        return annotation.description or ""
    return "".join(map(_get_description, get_args(annotation)))


def _describe_validation_error(message: str, annotation: Any) -> str:
    """Reword msgspec's `message` in the terms of the manual."""
    if "matching regex" in message:
        return f"expected {_get_description(annotation)}"
    message = message.partition(" - at ")[0].replace(" | null", "")
    for term, replacement in _MSGSPEC_TERMS.items():
        message = message.replace(term, replacement)
    return message[0].lower() + message[1:]
