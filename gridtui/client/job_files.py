"""Loads a job spec from a TOML job file or a `.flow` file."""

import os
import time
from datetime import date
from typing import NamedTuple

from msgspec import structs

from gridtui.client.file_digests import FileDigests
from gridtui.client.paths import make_absolute
from gridtui.client.planner import read_input_file
from gridtui.core.plan import BUSINESS_DATE_VARIABLE, SpecOrigin
from gridtui.errors import InvalidInputError
from gridtui.specs.base import JobSpec
lazy from gridtui.client.flow_files import load_flow
lazy from gridtui.client.schedule_files import LoadedSchedule, load_schedule
lazy from gridtui.formats.diagnostics import Diagnostic, format_diagnostics, sort_diagnostics
lazy from gridtui.formats.toml import MAX_TOML_BYTES, TomlDocument
lazy from gridtui.specs.job_files import parse_job_table
lazy from gridtui.specs.schedule import SCHEDULE_KEY


class JobFile(NamedTuple):
    """The contents of a valid job file."""

    spec: JobSpec
    schedule: LoadedSchedule | None


def load_job_file(path: str) -> JobSpec:
    """Return the spec in the file at `path`, with its paths resolved against the file's directory.

    Raises:
        InvalidInputError: The file cannot be read, or has errors.
    """
    return read_job_file(path).spec


def read_job_file(path: str, business_date: date | None = None) -> JobFile:
    """Like `load_job_file`, but also return the schedule.

    A job with a schedule gets `business_date`, or by default the current one, in its environment.
    """
    if path.lower().endswith(".flow"):
        return JobFile(load_flow(path), schedule=None)
    digests = FileDigests()
    data = digests.record_file(path, read_input_file(path, MAX_TOML_BYTES))
    job_file, diagnostics = parse_job_file_at(data, path)
    if job_file is None:
        raise InvalidInputError(format_diagnostics(path, data, diagnostics).rstrip())
    spec, schedule = job_file
    if schedule:
        business_date = business_date or schedule.calendar.get_business_date(time.time())
        spec = spec.apply_overrides(env={BUSINESS_DATE_VARIABLE: business_date.isoformat()})
    if not digests.has_stream:
        origin = SpecOrigin(job_path=make_absolute(path), file_digests=digests.by_path)
        spec = structs.replace(spec, origin=origin)
    return JobFile(spec, schedule)


def parse_job_file_at(data: bytes, path: str) -> tuple[JobFile | None, list[Diagnostic]]:
    """Parse `data` as the TOML job file at `path`. The result is None if there are errors."""
    document = TomlDocument(data)
    base_directory = make_absolute(os.path.dirname(path))
    spec = parse_job_table(document)
    schedule = load_schedule(document, base_directory) if SCHEDULE_KEY in document.table else None
    if spec is None or document.diagnostics:
        return None, sort_diagnostics(document.diagnostics)
    return JobFile(spec.resolve_paths(base_directory), schedule), []
