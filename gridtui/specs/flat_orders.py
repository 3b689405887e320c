"""Translates an order in Mondogrosso's flat JSON, such as {"_kind": "sh", "_main": "a.sh"}."""

from typing import Any

from gridtui.config.validation import ErrorReporter
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import KeyPath

_TIMEOUT_KEY = "__timeout"
_FIELDS_BY_KEY = {
    "_kind": "type",
    "_type": "type",
    "_main": "class",
    "_class": "class",
    "_exec": "exec",
    _TIMEOUT_KEY: "time_limit",
}
_UNSUPPORTED_KEYS = ("__async", "__delay")


def is_flat_order(table: dict[str, Any]) -> bool:
    return not _FIELDS_BY_KEY.keys().isdisjoint(table)


def translate_flat_order(
    table: dict[str, Any], key: KeyPath, report_error: ErrorReporter
) -> dict[str, Any] | None:
    """Return the standard table for the flat order `table`, or None if it has errors."""
    translated: dict[str, Any] = {"kv": {}}
    is_valid = True
    for name, value in table.items():
        field_name = _FIELDS_BY_KEY.get(name)
        hint = format_suggestion(name, _FIELDS_BY_KEY) if name.startswith("_") else ""
        if field_name in translated:
            cause = f"{name} sets the {field_name} a second time: keep one"
        elif field_name:
            translated[field_name] = f"{value}ms" if name == _TIMEOUT_KEY else value
            continue
        elif name in _UNSUPPORTED_KEYS:
            cause = f"{name} is not supported: remove it. Orders run in parallel as in A,B"
        elif hint:
            cause = f'unknown key "{name}".{hint}'
        else:
            translated["kv"][name] = value
            continue
        report_error((*key, name), "bad-order", f"order {key[-1]}: {cause}")
        is_valid = False
    return translated if is_valid else None


def find_flat_key(table: dict[str, Any], subkey: KeyPath) -> KeyPath:
    """Return the key in the flat order `table` that `subkey` of its translation came from."""
    if subkey[:1] == ("kv",):
        return subkey[1:]
    return tuple(name for name in table if (_FIELDS_BY_KEY.get(name),) == subkey[:1])[:1]
