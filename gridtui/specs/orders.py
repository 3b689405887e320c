"""The specs of a flow's orders, and their parser. An order is a program, or a nested job."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

from msgspec import field

from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.config.validation import ErrorReporter, format_key_path, parse_table
from gridtui.core.plan import (
    OrderPlan,
    StepPlan,
    SubjobSpec,
)
from gridtui.formats.nodesets import expand_node_patterns
from gridtui.formats.scalars import stringify_scalar
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import KeyPath
from gridtui.specs.array import ArraySpec
from gridtui.specs.base import JobSpec, SlotCount, ValidationErrors
from gridtui.specs.flat_orders import find_flat_key, is_flat_order, translate_flat_order
from gridtui.specs.grid import GridSpec
from gridtui.specs.job_order import JobFileOrderSpec
from gridtui.specs.nodes import NodesSpec
from gridtui.specs.planning_context import PlanningContext
from gridtui.specs.split import SplitSpec
from gridtui.specs.start_options import START_CONDITION_FIELDS
from gridtui.specs.sweep import SweepSpec

PROGRAM_ORDER_TYPES = ("sh", "jar", "process")
JOB_ORDER_SPECS: dict[str, type[JobSpec]] = {
    "grid": GridSpec,
    "array": ArraySpec,
    "sweep": SweepSpec,
    "split": SplitSpec,
    "nodes": NodesSpec,
    "job": JobFileOrderSpec,
}
# Only the surrogates that encode raw bytes can be passed to a program.
_INVALID_ARGUMENT_CHARACTER = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


class ProgramOrderSpec(JobSpec, frozen=True, kw_only=True):
    """An order of a flow that runs one script, jar or Python function."""

    has_literal_keys: ClassVar[bool] = False
    type: Literal["sh", "jar", "process"] = "sh"
    program: str = field(default="", name="class")
    exec: str = ""
    kv: dict[str, Any] = {}  # noqa: RUF012
    node: tuple[str, ...] | str = ()
    np: SlotCount = 1

    @classmethod
    def from_table(cls, table: dict[str, Any], key: KeyPath, report_error: ErrorReporter) -> Self:
        # An order's id is its name.
        fields, settings = parse_table(
            table, key, report_error, cls, allow_settings=True, excluded_fields=("name",)
        )
        values = {name: stringify_scalar(value) for name, value in fields.pop("kv", {}).items()}
        return cls(kv=values, settings=settings, **fields)

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.program:
            yield ("class",), 'it needs a "class", which names what to run'
        arguments: dict[KeyPath, str] = {("class",): self.program, ("exec",): self.exec}
        for name, value in self.kv.items():
            if not name:
                yield ("kv", name), "a key of kv is empty"
            if isinstance(value, str):
                arguments["kv", name] = name + value
            else:
                yield ("kv", name), f"kv.{name} must be a string, a number, true or false"
        for key, argument in arguments.items():
            if _INVALID_ARGUMENT_CHARACTER.search(argument):
                yield key, f"{format_key_path(key)} must not contain a NUL or a lone surrogate"
        try:
            expand_node_patterns(self.node)
        except ValueError as error:
            yield ("node",), str(error)

    def find_ineffective_keys(self, steps: Sequence[StepPlan]) -> Iterator[str]:
        yield from super().find_ineffective_keys(steps)
        if self.node and (self.nodes or self.local):
            yield "nodes has no effect with node" if self.nodes else "node has no effect with local"

    @property
    def command(self) -> tuple[str, ...]:
        """The program and its first argument, without the values of `kv`."""
        entry_point = self.exec or ("main" if self.type == "process" else "")
        return (self.program, entry_point) if entry_point else (self.program,)

    @property
    def order_plan(self) -> OrderPlan:
        return OrderPlan(self.type, self.kv, has_literal_keys=self.has_literal_keys)

    def build_step(self, order_id: str, context: PlanningContext) -> StepPlan:
        return context.build_work_step(
            order_id,
            self.command,
            subjob_specs=(
                SubjobSpec(context.step_name_prefix + order_id, expand_node_patterns(self.node)),
            ),
            order=self.order_plan,
            rank_count=self.np,
        )


class FlatOrderSpec(ProgramOrderSpec, frozen=True, kw_only=True):
    """An order in Mondogrosso's flat JSON, whose `_main` may have arguments, as in "ls -l"."""

    has_literal_keys = True

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        try:
            shlex.split(self.program)
        except ValueError as error:
            yield ("class",), f"its program has invalid quoting: {str(error).lower()}"

    @property
    def command(self) -> tuple[str, ...]:
        program, *arguments = super().command
        return (*(shlex.split(program) or [program]), *arguments)


def parse_order(table: object, key: KeyPath, report_error: ErrorReporter) -> JobSpec | None:
    """Return the spec of the order in `table`, or report its errors and return None.

    The last element of `key` is the order's id.
    """
    if not isinstance(table, dict):
        message = f'order {key[-1]} must be a set of fields, such as "class" and "kv"'
        report_error(key, "bad-order", message)
        return None
    if not is_flat_order(table):
        return _parse_order_table(table, key, report_error, ProgramOrderSpec, JOB_ORDER_SPECS)
    if (translated := translate_flat_order(table, key, report_error)) is None:
        return None

    def report_at_flat_key(path: KeyPath, code: str, message: str) -> None:
        report_error((*key, *find_flat_key(table, path[len(key) :])), code, message)

    return _parse_order_table(translated, key, report_at_flat_key, FlatOrderSpec, {})


def _parse_order_table(
    table: dict[str, Any],
    key: KeyPath,
    report_error: ErrorReporter,
    program_spec_type: type[ProgramOrderSpec],
    job_spec_types: dict[str, type[JobSpec]],
) -> JobSpec | None:
    label = f"order {key[-1]}"
    order_type = table.get("type", "sh")
    if order_type not in (types := (*PROGRAM_ORDER_TYPES, *job_spec_types)):
        hint = format_suggestion(str(order_type), types)
        message = f"{label}: type must be one of {', '.join(types)}.{hint}"
        report_error((*key, "type"), "bad-order", message)
        return None
    if order_type in job_spec_types:
        table = {name: value for name, value in table.items() if name != "type"}
    errors = []
    spec_type = job_spec_types.get(order_type, program_spec_type)
    order = spec_type.from_table(table, key, lambda *error: errors.append(error))
    # A key with an invalid value would also be reported as missing.
    if not errors:
        for subkey, message in order.find_errors():
            errors.append(((*key, *subkey), "bad-order", f"{label}: {message}"))
        for name in [*order.settings, *(name for name in START_CONDITION_FIELDS if name in table)]:
            if name in START_CONDITION_FIELDS or SETTING_DEFINITIONS[name].is_job_level:
                message = f"{label}: {name} is for the whole flow: set it outside the orders"
                errors.append(((*key, name), "bad-order", message))
    for error in errors:
        report_error(*error)
    return None if errors else order
