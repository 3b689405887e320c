"""The values of the submit form, and their conversion to a job spec or a job file."""

import contextlib
import glob
import os
import re
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from gridtui.client.job_files import load_job_file, read_job_file
from gridtui.client.planner import read_input_file
from gridtui.config.validation import raise_reported_errors
from gridtui.console.text.assignments import (
    make_absolute_path,
    parse_assignments,
    split_shell_words,
)
from gridtui.core.plan import JobKind
from gridtui.errors import InvalidInputError
from gridtui.specs.base import JobSpec
from gridtui.specs.each import MAX_FILE_LIST_BYTES, EachSpec
from gridtui.specs.input_paths import anchor_path
from gridtui.specs.job_files import SPEC_TYPES_BY_KIND, serialize_job_file
from gridtui.specs.planning_context import CommandLine
from gridtui.specs.sweep import FILE_PREFIX, parse_parameter_options

_SHELL_SYNTAX_PATTERN = re.compile(r"""[|&;<>()$`*?~\[#]|^\s*\w+=""")
_PATH_KEYS = ("dir", "placement", "from", "csv", "commands", "file")
_RELATIVE_ENTRY_PATTERN = re.compile(rb"(?:^|[\r\n\0])[^/\r\n\0]")


class JobForm(NamedTuple):
    """The text of each field of the submit form."""

    command: str = ""
    file_path: str = ""
    name: str = ""
    queue: str = ""
    directory: str = ""
    extra_settings: str = ""
    """Any other keys of a job file, and environment variables, as NAME=VALUE words."""
    cpus: str = ""
    memory: str = ""
    gpus: str = ""

    def to_spec(self) -> JobSpec:
        """Return the job's spec, for submission from the current directory.

        Raise InvalidInputError if a field is invalid.
        """
        return self._build_spec(self._build_table())

    def to_job_file(self, path: str) -> bytes:
        """Return the contents of an equivalent job file to be saved at `path`.

        Paths entered in the form are made absolute. Raise InvalidInputError if a referenced file
        has relative paths that would resolve differently from `path`.
        """
        spec = self._build_spec(_make_file_patterns_absolute(self._build_table()))
        base_directory = spec.base_directory or make_absolute_path(".")
        target_directory = os.path.dirname(make_absolute_path(path))
        is_other_directory = os.path.realpath(base_directory) != os.path.realpath(target_directory)
        if is_other_directory and (source := self._find_file_with_relative_paths(spec)):
            raise InvalidInputError(
                f"Paths in {source} are relative, and a job file resolves them against its own "
                f"directory. Save it in {base_directory}."
            )
        source_path = make_absolute_path(self.file_path)
        is_job_file = source_path.lower().endswith(".toml")
        schedule = read_job_file(source_path).schedule if is_job_file else None
        spec = structs.replace(spec, base_directory=None)
        return serialize_job_file(spec, schedule.spec if schedule else None)

    def _build_table(self) -> dict[str, Any]:
        field_values = {"name": self.name, "queue": self.queue, "dir": self.directory}
        field_values |= {"cpus": self.cpus, "memory": self.memory, "gpus": self.gpus}
        table = parse_assignments(self.extra_settings)
        if "param" in table:
            table["params"] = _parse_parameters(table.pop("param"))
        table |= {name: value for name, value in field_values.items() if value}
        return table | {key: make_absolute_path(table[key]) for key in _PATH_KEYS if key in table}

    def _build_spec(self, table: dict[str, Any]) -> JobSpec:
        """Return the spec, of the kind that the form's file and `table`'s keys imply."""
        path = make_absolute_path(self.file_path)
        if path.lower().endswith((".toml", ".flow")):
            if self.command:
                raise InvalidInputError(
                    "A job or flow file has its own commands. Leave Command empty."
                )
            return _apply_overrides(load_job_file(path), _make_file_patterns_absolute(table))
        if not (self.command or table.keys() & {"commands", "parts", "block"}):
            alternative = "" if path else ", or a job or flow file"
            raise InvalidInputError(f"Enter a command to run{alternative}.")
        table = {"dir": make_absolute_path(".")} | table | {"command": _parse_command(self.command)}
        if kind_name := table.pop("kind", None):
            if kind_name != JobKind.NODES or path:
                raise InvalidInputError(
                    "Only kind=nodes can be given, with a command and no file. Any other kind "
                    "follows from the other fields."
                )
            return _parse_spec(SPEC_TYPES_BY_KIND[JobKind.NODES], table)
        if table.keys() & {"parts", "block"}:
            return _parse_spec(SPEC_TYPES_BY_KIND[JobKind.SPLIT], {"file": path} | table)
        if path or "pre" in table:
            placement = {"placement": path} if path else {}
            return _parse_spec(SPEC_TYPES_BY_KIND[JobKind.GRID], table | placement)
        kind = JobKind.EACH if table.keys() & {"files", "from"} else JobKind.TASK
        if table.keys() & {"params", "csv", "commands"}:
            kind = JobKind.SWEEP
        return _parse_spec(SPEC_TYPES_BY_KIND[kind], table)

    def _find_file_with_relative_paths(self, spec: JobSpec) -> str | None:
        """Return the job file or file list whose paths cannot be made absolute, or None."""
        if spec.base_directory:
            return self.file_path
        list_path = spec.file_list_path if isinstance(spec, EachSpec) else None
        entries = read_input_file(list_path, MAX_FILE_LIST_BYTES) if list_path else b""
        return list_path if _RELATIVE_ENTRY_PATTERN.search(entries) else None


def _apply_overrides(spec: JobSpec, table: dict[str, Any]) -> JobSpec:
    """Return `spec` with the fields and the settings that `table` defines replaced."""
    overrides = _parse_spec(type(spec), table)
    names = (field.name for field in structs.fields(spec) if field.encode_name in table)
    return spec.apply_overrides(**{name: getattr(overrides, name) for name in (*names, "settings")})


def _parse_spec(spec_type: type[JobSpec], table: dict[str, Any]) -> JobSpec:
    """Parse `table` as a `spec_type`, converting strings to their field's type where possible."""
    converted = dict(table)
    for field in structs.fields(spec_type):
        if isinstance(text := table.get(field.encode_name), str):
            with contextlib.suppress(msgspec.ValidationError):
                converted[field.encode_name] = msgspec.convert(text, field.type, strict=False)
    with raise_reported_errors() as report_error:
        return spec_type.from_table(converted, (), report_error)


def _parse_parameters(options: list[str]) -> dict[str, str]:
    """Return a sweep's `params`, with the path of each @FILE made absolute."""
    params = parse_parameter_options(options)
    for name, values in params.items():
        if values.startswith(FILE_PREFIX):
            params[name] = FILE_PREFIX + make_absolute_path(values.removeprefix(FILE_PREFIX))
    return params


def _make_file_patterns_absolute(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with its `files` patterns made absolute.

    Use this only where necessary, because the command receives each path as it is written.
    """

    def make_absolute(pattern: str) -> str:
        cwd = make_absolute_path(".")
        directory = cwd if os.path.lexists(pattern) else glob.escape(cwd)
        return pattern and anchor_path(pattern, directory)

    return table | ({"files": list(map(make_absolute, table["files"]))} if "files" in table else {})


def _parse_command(line: str) -> CommandLine:
    """Split `line` into arguments, unless it has shell syntax.

    Without a shell, $exe and $args refer to the program itself.
    """
    return line if _SHELL_SYNTAX_PATTERN.search(line) else tuple(split_shell_words(line, "Command"))
