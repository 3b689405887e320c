"""The spec of a sweep: a subjob for each combination of values, or for each line of a file."""

import contextlib
import os.path
import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from math import prod
from typing import Any, Self

from msgspec import field, structs

from gridtui.config.settings import STDIN_LITERAL
from gridtui.config.validation import ErrorReporter
from gridtui.core.job_size import MAX_JOB_SUBJOBS
from gridtui.core.plan import JobKind, JobPlan, StepPlan, SubjobSpec
from gridtui.errors import InvalidInputError, JobTooLargeError
from gridtui.formats.parameters import (
    ParameterSyntaxError,
    ParameterTable,
    check_parameter_name,
    iter_listed_values,
    iter_numbered_lines,
    parse_csv_table,
)
from gridtui.formats.scalars import stringify_scalar
from gridtui.formats.shell_syntax import find_script_index
from gridtui.formats.text import escape_to_single_line
from gridtui.formats.toml import KeyPath
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.parameter_placeholders import (
    build_parameter_template,
    compile_placeholder_pattern,
    get_parameter_variable,
)
from gridtui.specs.placeholders import check_path_settings
from gridtui.specs.planning_context import CommandLine, PlanningContext

FILE_PREFIX = "@"
_MAX_INPUT_BYTES = 64 * 2**20
_MAX_NAME_LENGTH = 200


class SweepSpec(JobSpec, frozen=True, kw_only=True):
    """A job that runs one command with each combination of values, or each command of a list."""

    kind = JobKind.SWEEP
    command: CommandLine = ()
    params: dict[str, Any] = {}  # noqa: RUF012
    """By name, a list of literal values, or a string in the syntax of `--param`."""
    csv_path: str | None = field(default=None, name="csv")
    commands_path: str | None = field(default=None, name="commands")

    @classmethod
    def from_table(cls, table: dict[str, Any], key: KeyPath, report_error: ErrorReporter) -> Self:
        spec = super().from_table(table, key, report_error)
        params = {name: _stringify_values(values) for name, values in spec.params.items()}
        return structs.replace(spec, params=params)

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        paths = {"csv": self.csv_path, "commands": self.commands_path}
        yield from (((key,), f"{key} must not be empty") for key in paths if paths[key] == "")
        if self.commands_path:
            if self.command or self.params or self.csv_path:
                yield ("commands",), "commands cannot be combined with a command, params or csv"
        elif not (self.params or self.csv_path):
            yield ("params",), "the job needs params, csv or commands"
        elif not self.command:
            yield ("command",), "the job needs a command to run with the values"
        sources = [self.csv_path, *self.params.values()]
        if sources.count(FILE_PREFIX + STDIN_LITERAL) + (self.csv_path == STDIN_LITERAL) > 1:
            yield ("params",), "standard input can supply only one parameter, or the csv"
        for name, values in self.params.items():
            try:
                check_parameter_name(name)
                _check_values(values)
            except ParameterSyntaxError as error:
                yield ("params", name), f"parameter {name}: {error}"

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        plan = super().build_plan(parent_context)
        if self.name or self.commands_path in (None, STDIN_LITERAL):
            return plan
        return structs.replace(plan, name=os.path.basename(str(self.commands_path)))

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        if self.commands_path:
            return [_build_command_list_step(context, self.commands_path)]
        step = context.build_work_step("main", self.command)
        table = _multiply_tables(list(self._read_tables(context)))
        pattern = compile_placeholder_pattern(table.names)
        check_path_settings(step.settings, pattern)
        _check_variables(step.env, pattern)
        if "{}" in step.command and not any(map(pattern.search, step.command)):
            context.report_warning(
                f"{{}} is passed on as text. To pass a value, write {{{table.names[0]}}}."
            )
        is_other_language = isinstance(self.command, str) and not find_script_index(step.command)
        if is_other_language and (match := pattern.search(step.command[-1])):
            raise InvalidInputError(
                f"{match[0]} cannot be quoted for {step.settings.shell}. "
                f"Read the value from {get_parameter_variable(match[1])}."
            )
        subjob_specs = tuple(
            SubjobSpec(name, parameter_values=row)
            for name, row in zip(_iter_subjob_names(table), table.rows, strict=True)
        )
        command = build_parameter_template(step.command, table)
        return [
            structs.replace(
                step, command=command, subjob_specs=subjob_specs, parameter_names=table.names
            )
        ]

    def _read_tables(self, context: PlanningContext) -> Iterator[ParameterTable]:
        """Yield the CSV's table, and then a table of one column for each parameter."""
        if self.csv_path:
            with _locate_syntax_errors(self.csv_path):
                yield parse_csv_table(_read_input(context, self.csv_path), MAX_JOB_SUBJOBS)
        for name, values in self.params.items():
            if isinstance(values, str) and values.startswith(FILE_PREFIX):
                lines = _read_lines(context, values.removeprefix(FILE_PREFIX))
                values = [text for _, text in lines]
            elif isinstance(values, str):
                values = islice(iter_listed_values(values), MAX_JOB_SUBJOBS + 1)
            with _locate_syntax_errors(f"Parameter {name}"):
                yield ParameterTable((name,), [(value,) for value in values])


def parse_parameter_options(options: Iterable[str]) -> dict[str, str]:
    """Return the `params` of a sweep from NAME=VALUES words, or raise InvalidInputError."""
    params: dict[str, str] = {}
    for option in options:
        name, equals, values = option.partition("=")
        if not equals:
            raise InvalidInputError(f'Write a parameter as in seed=1..4, not "{option}".')
        if name in params:
            raise InvalidInputError(
                f"Parameter {name} is given twice. Separate its values with commas."
            )
        params[name] = values
    return params


def _stringify_values(values: object) -> object:
    if isinstance(values, list | tuple):
        return list(map(stringify_scalar, values))
    return stringify_scalar(values)


def _check_values(values: object) -> None:
    """Raise ParameterSyntaxError unless `values` is a string or a list of strings."""
    if values in ("", [], FILE_PREFIX):
        raise ParameterSyntaxError("it has no values")
    for position, value in enumerate(values if isinstance(values, list) else [values], 1):
        if not isinstance(value, str):
            raise ParameterSyntaxError(f"value {position} must be text, a number, true or false")
        if "\0" in value:
            raise ParameterSyntaxError(f"value {position} must not contain a NUL character")


def _check_variables(env: dict[str, str], pattern: re.Pattern[str]) -> None:
    """Reject a placeholder in `env`, where every subjob would get it as literal text."""
    for name, value in env.items():
        if match := pattern.search(value):
            raise InvalidInputError(
                f"{match[0]} is replaced only in the command. To set {name} from it, start the "
                f"command with: env {name}={match[0]}"
            )


@contextlib.contextmanager
def _locate_syntax_errors(source: str) -> Iterator[None]:
    """Convert a ParameterSyntaxError to an InvalidInputError that names `source` and the line."""
    try:
        yield
    except ParameterSyntaxError as error:
        source = "Standard input" if source == STDIN_LITERAL else source
        location = f"{source}:{error.line_number}" if error.line_number else source
        raise InvalidInputError(f"{location}: {error}.") from None


def _read_input(context: PlanningContext, name: str) -> bytes:
    data = context.read_file(context.resolve_input_path(name), _MAX_INPUT_BYTES)
    if len(data) > _MAX_INPUT_BYTES:
        limit = f"{_MAX_INPUT_BYTES // 2**20} MiB"
        raise ParameterSyntaxError(f"it is over {limit}. Split it into several jobs")
    return data


def _read_lines(context: PlanningContext, name: str) -> list[tuple[int, str]]:
    """Return the numbered lines of the file `name`, up to one more than a job can run."""
    with _locate_syntax_errors(name):
        lines = list(islice(iter_numbered_lines(_read_input(context, name)), MAX_JOB_SUBJOBS + 1))
        if not lines:
            raise ParameterSyntaxError("it is empty")
    return lines


def _build_command_list_step(context: PlanningContext, path: str) -> StepPlan:
    """Build a step whose subjobs pass one line each to the shell, and are named by its number."""
    shell = tuple(shlex.split(context.settings.shell))
    # In a flow, transferred values follow. A shell takes its first argument as $0.
    needs_name = context.step_name_prefix and find_script_index((*shell, ""))
    subjob_specs = tuple(
        SubjobSpec(
            f"line={number}", args=(line, "sh") if needs_name else (line,), parameter_values=(line,)
        )
        for number, line in _read_lines(context, path)
        if not line.lstrip().startswith("#")
    )
    if not subjob_specs:
        raise InvalidInputError(f"{path} has only comments. Write one command on each line.")
    step = context.build_work_step("main", shell, subjob_specs=subjob_specs)
    return structs.replace(step, parameter_names=("command",))


def _multiply_tables(tables: list[ParameterTable]) -> ParameterTable:
    """Return the cross product, in which the last table varies fastest."""
    names = tuple(name for table in tables for name in table.names)
    names_by_variable: dict[str, str] = {}
    for name in names:
        variable = get_parameter_variable(name)
        if variable in names_by_variable:
            raise InvalidInputError(
                f'The parameters "{names_by_variable[variable]}" and "{name}" would both set '
                f"{variable}. Rename one."
            )
        names_by_variable[variable] = name
    if prod(len(table.rows) for table in tables) > MAX_JOB_SUBJOBS:
        sizes = " x ".join(map(_describe_table_size, tables))
        raise JobTooLargeError(
            f"The sweep has {sizes} combinations, and the limit is {MAX_JOB_SUBJOBS:,} subjobs. "
            "Split it into several jobs."
        )
    combinations = product(*(table.rows for table in tables))
    return ParameterTable(names, [tuple(chain(*rows)) for rows in combinations])


def _describe_table_size(table: ParameterTable) -> str:
    count = len(table.rows)
    size = f"over {MAX_JOB_SUBJOBS:,}" if count > MAX_JOB_SUBJOBS else f"{count:,}"
    return f"{size} ({','.join(table.names)})"


def _iter_subjob_names(table: ParameterTable) -> Iterator[str]:
    """Yield a printable name such as lr=0.1,seed=3 for each row. A repeat ends in #2, #3..."""
    counts: dict[str, int] = {}
    for row in table.rows:
        text = ",".join(map("=".join, zip(table.names, row, strict=True)))
        name = base_name = escape_to_single_line(text[:_MAX_NAME_LENGTH])
        while name in counts:
            counts[base_name] += 1
            name = f"{base_name}#{counts[base_name]}"
        counts[name] = 1
        yield name
