"""The spec of a grid job: a start program, a subjob per data id in each step, an end program."""

import os
import re
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

from msgspec import Struct, structs

from gridtui.config.settings import SETTING_DEFINITIONS, SettingOverrides
from gridtui.config.validation import ErrorReporter, parse_table
from gridtui.core.plan import GENERATION_VARIABLE, JobKind, JobPlan, StepPlan, StepRole, SubjobSpec
from gridtui.errors import InvalidPlacementError
from gridtui.formats.diagnostics import format_diagnostics
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, parse_placement
from gridtui.formats.toml import KeyPath
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.ineffective_settings import find_ineffective_settings
from gridtui.specs.input_paths import resolve_file_path
from gridtui.specs.planning_context import CommandLine, PlanningContext, StepFields

INFO_VARIABLES = ["UGPSM_DATAINFO", *(f"UGPSM_DATAINFO{number:02}" for number in range(2, 33))]
START_STEP_NAME = "start-program"
END_STEP_NAME = "end-program"


class GridStepSpec(Struct, frozen=True, omit_defaults=True):
    """A [[steps]] table of a grid job: a command that runs for each data id."""

    name: str = ""
    command: CommandLine = ()
    env: dict[str, str] = {}
    settings: SettingOverrides = {}


class GridSpec(JobSpec, frozen=True, kw_only=True):
    """A job that runs a command, or several steps, for each data id of a placement.

    The placement is the file `placement`, or the output of the start program `pre`.
    """

    kind = JobKind.GRID
    placement: str | None = None
    pre: str | None = None
    post: str | None = None
    command: CommandLine = ()
    steps: tuple[GridStepSpec, ...] = ()

    @classmethod
    def from_table(cls, table: dict[str, Any], key: KeyPath, report_error: ErrorReporter) -> Self:
        table = dict(table)
        step_tables = table.pop("steps", [])
        if not isinstance(step_tables, list) or not all(
            isinstance(step_table, dict) for step_table in step_tables
        ):
            report_error((*key, "steps"), "bad-value", "write each step as a [[steps]] table")
            step_tables = []
        steps = []
        for index, step_table in enumerate(step_tables):
            fields, settings = parse_table(
                step_table, (*key, "steps", index), report_error, GridStepSpec, allow_settings=True
            )
            steps.append(GridStepSpec(**fields, settings=settings))
        return structs.replace(super().from_table(table, key, report_error), steps=tuple(steps))

    def resolve_paths(self, base_directory: str) -> Self:
        path = self.placement and resolve_file_path(self.placement, base_directory)
        return structs.replace(super().resolve_paths(base_directory), placement=path)

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if bool(self.placement) == bool(self.pre):
            suffix = ", not both" if self.pre else ""
            yield ("pre",), f"a grid job needs a placement or a start program (pre){suffix}"
        if bool(self.command) == bool(self.steps):
            suffix = ", not both" if self.steps else ""
            yield ("command",), f"a grid job needs a command or steps{suffix}"
        if self.nodes:
            yield ("nodes",), "a grid job takes its nodes from the placement"
        used_names = {START_STEP_NAME, END_STEP_NAME}
        for index, step in enumerate(self._get_named_steps()):
            key = ("steps", index)
            if step.name in used_names or not re.fullmatch(r"[\w.-]+", step.name):
                rule = "must be unique, and made of letters, digits and _ . -"
                yield (*key, "name"), f'the step name "{step.name}" {rule}'
            used_names.add(step.name)
            if not step.command:
                yield key, f"step {step.name} needs a command"
            for name in step.settings:
                if SETTING_DEFINITIONS[name].is_job_level:
                    yield (*key, name), f"{name} is for the whole job: move it above the steps"

    @property
    def has_placement(self) -> bool:
        return True

    def find_ineffective_keys(self, steps: Sequence[StepPlan]) -> Iterator[str]:
        yield from super().find_ineffective_keys(steps)
        work_steps = (plan for plan in steps if plan.role is StepRole.WORK)
        for step, plan in zip(self.steps, work_steps, strict=False):
            for cause in find_ineffective_settings(step.settings, [plan], reads_placement=False):
                yield f"step {plan.name}: {cause}"

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        generation = _create_generation_id(context.now)
        context = context._replace(env=context.env | {GENERATION_VARIABLE: generation})
        program_context = context._replace(working_directory=context.base_directory)
        plans = []
        if self.pre:
            start = program_context.build_program_step(StepRole.START, START_STEP_NAME, self.pre)
            plans.append(start)
            context = context._replace(dependency_names=(start.name,))
            subjob_source = StepFields(generator_step_name=start.name)
        else:
            subjob_source = StepFields(subjob_specs=self._read_placement(context))
        for step in self._get_named_steps() or [GridStepSpec("main", self.command)]:
            step_context = JobSpec(env=step.env, settings=step.settings).derive_context(context)
            plans.append(step_context.build_work_step(step.name, step.command, **subjob_source))
            context = context._replace(dependency_names=())
            subjob_source = StepFields(followed_step_name=plans[-1].name)
        work_step_names = tuple(plan.name for plan in plans if plan.role is StepRole.WORK)
        if self.post:
            end_context = program_context._replace(dependency_names=work_step_names)
            plans.append(end_context.build_program_step(StepRole.END, END_STEP_NAME, self.post))
        elif len(work_step_names) > 1:
            plans.append(context.build_join_step(END_STEP_NAME, work_step_names))
        return plans

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        plan = super().build_plan(parent_context)
        return structs.replace(plan, has_exclusive_name=bool(self.name))

    def _read_placement(self, context: PlanningContext) -> tuple[SubjobSpec, ...]:
        path = str(self.placement)
        delimiter = context.settings.datainfo_delimiter
        cache = {} if context.placement_cache is None else context.placement_cache
        if (path, delimiter) not in cache:
            data = context.read_file(path, MAX_PLACEMENT_BYTES)
            node_names = context.settings_resolver.config.remote_node_names
            subjobs, warnings = parse_placement_subjobs(path, data, delimiter, node_names)
            if warnings:
                context.report_warning(warnings)
            cache[path, delimiter] = subjobs
        return cache[path, delimiter]

    def _get_named_steps(self) -> list[GridStepSpec]:
        """Return the steps, with "stepN" as the name of each that has none."""
        return [
            structs.replace(step, name=step.name or f"step{number}")
            for number, step in enumerate(self.steps, 1)
        ]


def _create_generation_id(now: float) -> str:
    return f"{time.strftime('%Y%m%d%H%M%S', time.gmtime(now))}_{os.urandom(4).hex()}"


def parse_placement_subjobs(
    name: str, data: bytes, delimiter: str, configured_nodes: Collection[str]
) -> tuple[tuple[SubjobSpec, ...], str]:
    """Return a subjob spec for each data id of the placement `data`, and its formatted warnings.

    Raises:
        InvalidPlacementError: The placement has errors. `name` is its file name in the message.
    """
    placement = parse_placement(data, os.fsencode(delimiter), configured_nodes)
    diagnostics_text = format_diagnostics(name, data, placement.diagnostics).rstrip()
    if placement.error_exit_code:
        raise InvalidPlacementError(diagnostics_text, placement.error_exit_code)
    subjobs = tuple(
        SubjobSpec(
            name=entry.data_id,
            node_names=entry.nodes,
            is_node_order_strict=placement.is_prioritized and not entry.uses_group,
            priority=entry.priority,
            resource_name=entry.resource,
            env={"UGPSM_DATAID": entry.data_id.encode()}
            | dict(zip(INFO_VARIABLES, entry.info_values, strict=False)),
            is_node_group=entry.uses_group,
        )
        for entry in placement.entries
    )
    return subjobs, diagnostics_text
