"""Converts Python keyword arguments to the table of a job file, and validates that table."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from itertools import islice
from typing import Any

from msgspec import structs

from gridtui.client.override_paths import resolve_override_paths
from gridtui.config.settings import SettingOverrides
from gridtui.config.validation import (
    format_key_path,
    parse_table,
    raise_reported_errors,
)
from gridtui.core.job_size import MAX_JOB_SUBJOBS
from gridtui.errors import InvalidInputError
from gridtui.formats.toml import KeyPath
from gridtui.specs.base import JobSpec
from gridtui.specs.job_files import SPEC_TYPES_BY_KIND, parse_job_keys

_MAX_NESTING_DEPTH = 16


def build_spec(kind: str, keywords: Mapping[str, object]) -> JobSpec:
    """Return the spec of a job file with `keywords`, or raise InvalidInputError."""
    table = _convert_keywords(keywords)
    with raise_reported_errors() as report_error:

        def report_error_with_kinds(key: KeyPath, code: str, message: str) -> None:
            if code == "unknown-key" and (kinds := _list_kinds_with_key(format_key_path(key))):
                message = f'"{key[0]}" needs kind={" or ".join(kinds)}, and kind is "{kind}"'
            report_error(key, code, message)

        spec = parse_job_keys(table | {"kind": kind}, report_error_with_kinds)
    assert spec
    return spec


def parse_overrides(
    keywords: Mapping[str, object], excluded_fields: tuple[str, ...] = ()
) -> tuple[dict[str, Any], SettingOverrides]:
    """Return the `JobSpec` fields and the settings in `keywords`, or raise InvalidInputError."""
    with raise_reported_errors() as report_error:
        fields, settings = parse_table(
            _convert_keywords(keywords),
            (),
            report_error,
            JobSpec,
            allow_settings=True,
            excluded_fields=excluded_fields,
        )
    return resolve_override_paths(fields), resolve_override_paths(settings)


def _list_kinds_with_key(key: str) -> list[str]:
    return [
        f'"{kind}"'
        for kind, spec_type in SPEC_TYPES_BY_KIND.items()
        if kind == spec_type.kind
        and any(field.encode_name == key for field in structs.fields(spec_type))
        and key not in JobSpec.__struct_fields__
    ]


def _convert_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    given = {
        "from" if name == "from_" else name: value
        for name, value in keywords.items()
        if value is not None
    }
    if isinstance(command := given.get("command"), os.PathLike):
        command = [command]
    if isinstance(command, list | tuple) and command and isinstance(command[0], os.PathLike):
        # Path("./run") is "run", which would be searched for in PATH.
        program = os.fsdecode(command[0])
        given["command"] = [program if "/" in program else f"./{program}", *command[1:]]
    if isinstance(params := given.get("params"), Mapping):
        # A string has the syntax of --param, and a path is one literal value.
        given["params"] = {
            name: [values] if isinstance(values, os.PathLike) else values
            for name, values in params.items()
        }
    return {name: _convert_value(value, (name,)) for name, value in given.items()}


def _convert_value(value: object, key: KeyPath) -> object:
    """Return the TOML value that corresponds to `value`, or raise InvalidInputError."""
    match value:
        case Enum():
            return _convert_value(value.value, key)
        case bool() | date() | time():
            return value
        case str():
            return str(value)
        case bytes() | os.PathLike():
            return os.fsdecode(value)
        case timedelta():
            return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
        case numbers.Integral():
            return int(value)
        case float():
            return float(value)
        case numbers.Number():
            return str(value)
        case _ if len(key) > _MAX_NESTING_DEPTH:
            raise InvalidInputError(f"{key[0]} is nested over {_MAX_NESTING_DEPTH} levels deep.")
        case Mapping():
            return {
                str(name): _convert_value(item, (*key, str(name))) for name, item in value.items()
            }
        case Iterable():
            return _convert_items(value, key)
    raise InvalidInputError(
        f"{format_key_path(key)} must be text, a number, a path or a collection of those, "
        f"and not {type(value).__name__}."
    )


def _convert_items(items: Iterable[object], key: KeyPath) -> list[object]:
    """Return the converted `items`. A set is sorted, as its order differs between processes."""
    is_unordered = isinstance(items, Set) and not isinstance(items, type({}.keys()))
    values = list(islice(items, MAX_JOB_SUBJOBS + 1))
    if len(values) > MAX_JOB_SUBJOBS:
        raise InvalidInputError(f"{format_key_path(key)} has over {MAX_JOB_SUBJOBS:,} values.")
    if is_unordered:
        values.sort(key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))
    return [_convert_value(item, (*key, index)) for index, item in enumerate(values)]
