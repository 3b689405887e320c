"""Validates any file that gridtui reads, for `check` and the editor, without an engine."""

import os
import re
from enum import StrEnum

from gridtui.config.consistency import check_default_queues, check_ineffective_keys
from gridtui.config.loader import load_config_file, load_settings_resolver
from gridtui.config.schema import Config, ConfigFile
from gridtui.errors import GridtuiError, JobTooLargeError, shorten_message
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.placement import parse_placement
from gridtui.formats.toml import TomlDocument
from gridtui.state_directory import StateDirectory
lazy from gridtui.client.job_files import parse_job_file_at
lazy from gridtui.client.paths import make_absolute
lazy from gridtui.client.planner import build_planning_context
lazy from gridtui.config.command_warnings import find_command_warnings
lazy from gridtui.formats.holidays import parse_holidays
lazy from gridtui.specs.base import JobSpec
lazy from gridtui.specs.flow import FlowSpec
lazy from gridtui.specs.job_files import parse_flow_file

_JOB_KEY_PATTERN = re.compile(rb"""^\W{0,8}(kind|command|placement|pre|post)["']?\s*=""", re.M)
_HOLIDAY_NAME_PATTERN = re.compile(r"holidays[^/]*\.(txt|csv)$", re.I)


class FileKind(StrEnum):
    """The kinds of file that can be validated. The values are the choices of `check --as`."""

    PLACEMENT = "placement"
    FLOW = "flow"
    JOB = "job"
    CONFIG = "config"
    HOLIDAYS = "holidays"


def detect_file_kind(path: str, data: bytes) -> FileKind:
    """Return a file's kind from the suffix of `path` and, for TOML, from the keys in `data`."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".toml":
        return FileKind.JOB if _JOB_KEY_PATTERN.search(data) else FileKind.CONFIG
    if _HOLIDAY_NAME_PATTERN.search(path) and b"FORMATID" not in data:
        return FileKind.HOLIDAYS
    return FileKind.FLOW if suffix == ".flow" else FileKind.PLACEMENT


def read_placement_settings() -> tuple[bytes, frozenset[str]]:
    """Return the `datainfo_delimiter` of a job submitted from here, and the configured nodes."""
    resolver = load_settings_resolver(StateDirectory.from_environ())
    delimiter = os.fsencode(resolver.resolve_settings({}).datainfo_delimiter)
    return delimiter, resolver.config.remote_node_names


def validate_file(kind: FileKind, data: bytes, path: str) -> list[Diagnostic]:
    """Return the errors and warnings in `data`, the contents of the file at `path`."""
    match kind:
        case FileKind.CONFIG:
            file = ConfigFile(path, data)
            return file.diagnostics or _check_commands(data) + _check_merged_config(file)
        case FileKind.JOB:
            job_file, errors = parse_job_file_at(data, path)
            return _check_commands(data) + _check_plan(job_file.spec) if job_file else errors
        case FileKind.HOLIDAYS:
            return parse_holidays(data)[1]
        case FileKind.FLOW:
            flow = parse_flow_file(data, checks_commands=True)
            return flow.diagnostics + (_check_flow_plan(flow.spec, path) if flow.is_valid else [])
        case FileKind.PLACEMENT:
            return parse_placement(data, *read_placement_settings()).diagnostics


def _check_commands(data: bytes) -> list[Diagnostic]:
    """Return the warnings for the commands and hooks of a valid TOML file."""
    document = TomlDocument(data)
    for warning in find_command_warnings(document.table):
        document.report_warning(*warning)
    return document.diagnostics


def _check_merged_config(file: ConfigFile) -> list[Diagnostic]:
    """Return the diagnostics of `file` as the user's configuration, on top of the site's."""
    try:
        config = Config(file, load_config_file(StateDirectory.from_environ().site_config_path))
    except GridtuiError as error:
        return [_build_rejection_warning(error)]
    return check_ineffective_keys(file, config) + check_default_queues(file, config)


def _check_plan(spec: JobSpec) -> list[Diagnostic]:
    """Build the plan of `spec`, and return the problems found."""
    warnings: list[str] = []
    try:
        context = build_planning_context(StateDirectory.from_environ(), warnings.append)
        spec.build_plan(context)
    except JobTooLargeError as error:
        return [Diagnostic(Severity.ERROR, "too-many-subjobs", error.message)]
    except GridtuiError as error:
        return [_build_rejection_warning(error)]
    return [_build_warning("job-warning", text.removeprefix("warning: ")) for text in warnings]


def _check_flow_plan(spec: FlowSpec, path: str) -> list[Diagnostic]:
    """Return the problems of a flow's plan, except for the warnings that its parser reports."""
    reported = _build_warning("job-warning", spec.format_warnings().removeprefix("warning: "))
    spec = spec.resolve_paths(make_absolute(os.path.dirname(path)))
    return [diagnostic for diagnostic in _check_plan(spec) if diagnostic != reported]


def _build_rejection_warning(error: GridtuiError) -> Diagnostic:
    """Return a warning and not an error, as the file may be for another machine or a later time."""
    return _build_warning("cannot-run-here", f"a job would be rejected here: {error.message}")


def _build_warning(code: str, text: str) -> Diagnostic:
    # A diagnostic is displayed on one line, so any source excerpt below the summary is dropped.
    return Diagnostic(Severity.WARNING, code, shorten_message(text.partition("\n")[0]))
