"""Builds a job plan from a spec, using the current files, configuration and environment."""

import os
import time
from collections.abc import Callable
from itertools import starmap
lazy import glob

from msgspec import structs, to_builtins

from gridtui.client.file_digests import FileDigests
from gridtui.client.paths import get_current_directory, normalize_path
from gridtui.config.command_warnings import COMMAND_SETTING_NAMES, describe_lookalike
from gridtui.config.consistency import describe_ineffective_keys
from gridtui.config.loader import load_settings_resolver, read_file_with_limit
from gridtui.config.precedence import SettingsResolver
from gridtui.config.settings import SETTING_DEFINITIONS, STDIN_LITERAL
from gridtui.core.plan import JobPlan, JobSource, SpecOrigin
from gridtui.errors import InvalidInputError
from gridtui.formats.scalars import stringify_scalar
from gridtui.specs.base import JobSpec
from gridtui.specs.planning_context import PlanningContext
from gridtui.state_directory import StateDirectory, get_user_name
lazy from gridtui.batch.scheduler_client import detect_scheduler
lazy from gridtui.batch.script import check_time_limit_fits
lazy from gridtui.client.script_directives import find_ignored_directives
lazy from gridtui.specs.job_files import read_order_file


def build_plan(
    spec: JobSpec,
    state_directory: StateDirectory,
    report_warning: Callable[[str], None],
    source: JobSource | None = None,
) -> JobPlan:
    """Return the plan to submit for `spec`, passing each warning to `report_warning`.

    For a reload, `source` replaces this process's directory and environment variables.

    Raises:
        GridtuiError: The spec, one of its files or the configuration is invalid.
    """
    context = build_planning_context(state_directory, report_warning)
    environ = source.setting_variables if source else os.environ
    if source:
        resolver = SettingsResolver(context.settings_resolver.config, environ, get_user_name())
        context = context._replace(settings_resolver=resolver, working_directory=source.directory)
    read_paths = set()
    digests = FileDigests()

    def read_file(path: str, max_bytes: int) -> bytes:
        read_paths.add(path)
        path = os.path.join(source.directory, path) if source else path
        return digests.record_file(path, read_input_file(path, max_bytes))

    plan = spec.build_plan(
        context._replace(find_scheduler=lambda: detect_scheduler(os.environ), read_file=read_file)
    )
    if any(step.settings.stdin == STDIN_LITERAL in read_paths for step in plan.steps):
        raise InvalidInputError(
            "Standard input already supplies the job's subjobs, so stdin must name a file."
        )
    batch_steps = [step for step in plan.steps if step.queue_config and step.queue_config.scheduler]
    for step in batch_steps:
        check_time_limit_fits(step)
    queue_names = {step.settings.queue for step in plan.steps}
    config = context.settings_resolver.config
    for warning in (
        *describe_ineffective_keys(config, queue_names),
        *_find_lookalikes(plan),
        *(find_ignored_directives(batch_steps) if batch_steps else ()),
    ):
        report_warning(f"warning: {warning}.")
    if not (origin := _build_origin(spec, digests)):
        return plan
    names = (definition.environment_variable for definition in SETTING_DEFINITIONS.values())
    variables = {name: environ[name] for name in names if name and name in environ}
    return structs.replace(plan, source=JobSource(origin, context.working_directory, variables))


def _build_origin(spec: JobSpec, digests: FileDigests) -> SpecOrigin | None:
    """Return how to build `spec` again, if it was read from files, and only from regular ones."""
    file_digests = (spec.origin.file_digests if spec.origin else {}) | digests.by_path
    if digests.has_stream or not file_digests:
        return None
    # Only a job file has `steps`, so without an origin that file was a stream.
    if not spec.origin and getattr(spec, "steps", None):
        return None
    origin = spec.origin or SpecOrigin(
        overrides=(to_builtins(spec.get_given_fields(), enc_hook=stringify_scalar),)
    )
    return structs.replace(origin, file_digests=file_digests)


def _find_lookalikes(plan: JobPlan) -> list[str]:
    """Return the distinct warnings for typographic characters in the commands and hooks."""
    commands: dict[tuple[str, str | tuple[str, ...]], None] = {}
    for step in plan.steps:
        commands["the command", step.command] = None
        for name in COMMAND_SETTING_NAMES:
            commands[name, getattr(step.settings, name) or ""] = None
    return list(dict.fromkeys(filter(None, starmap(describe_lookalike, commands))))


def build_planning_context(
    state_directory: StateDirectory, report_warning: Callable[[str], None]
) -> PlanningContext:
    """Return a context that reads this machine's files, but does not detect a batch scheduler."""
    try:
        working_directory = get_current_directory()
    except FileNotFoundError:
        raise InvalidInputError(
            "The current directory no longer exists. Change to an existing directory."
        ) from None
    return PlanningContext(
        settings_resolver=load_settings_resolver(state_directory),
        working_directory=working_directory,
        read_file=read_input_file,
        report_warning=report_warning,
        now=time.time(),
        check_input_path=_check_input_path,
        get_file_size=lambda path: os.path.getsize(path) if os.path.isfile(path) else None,
        expand_glob=_expand_glob,
        normalize_path=normalize_path,
        # The lambda defers the import until a flow has such an order.
        load_job_file=lambda path, read_file: read_order_file(path, read_file),
    )


def _check_input_path(path: str) -> None:
    try:
        os.stat(path)
    except OSError as error:
        note = " The name ends with a space." if path[-1:].isspace() else ""
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}.{note}") from None
    if not os.access(path, os.R_OK):
        raise InvalidInputError(f"{path} cannot be read: Permission denied.")


def _expand_glob(pattern: str, directory: str) -> list[str]:
    """Return the sorted matches in `directory`, or `pattern` if it names a file or has no match."""
    if os.path.lexists(os.path.join(directory, pattern)):
        return [pattern]
    matches = glob.glob(os.path.expanduser(pattern), root_dir=directory, recursive=True)
    return sorted(matches) or [pattern]


def read_input_file(path: str, max_bytes: int) -> bytes:
    """Read up to `max_bytes` + 1 bytes from `path`, or from standard input if it is "-".

    Raises:
        InvalidInputError: The file cannot be read.
    """
    try:
        return read_file_with_limit(path, max_bytes)
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}.") from None
