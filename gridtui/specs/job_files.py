"""Parsers for the files that describe a job: TOML job files, and flow files."""

__lazy_modules__ = ["tomli_w"]

from typing import Any, NamedTuple

import msgspec
import tomli_w

from gridtui.config.command_warnings import find_command_warnings
from gridtui.config.validation import ErrorReporter
from gridtui.config.value_types import NONE_LITERAL
from gridtui.core.plan import BUSINESS_DATE_VARIABLE
from gridtui.errors import InvalidInputError
from gridtui.formats.diagnostics import Diagnostic, format_diagnostics, has_errors, sort_diagnostics
from gridtui.formats.flow.source import MAX_FLOW_BYTES, FlowSource, OffsetDiagnostic, OrdersDocument
from gridtui.formats.scalars import stringify_scalar
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import MAX_TOML_BYTES, KeyPath, TomlDocument
from gridtui.specs.array import ArraySpec
from gridtui.specs.base import JobSpec
from gridtui.specs.each import EachSpec
from gridtui.specs.flow import FlowSpec
from gridtui.specs.grid import GridSpec
from gridtui.specs.nodes import NodesSpec
from gridtui.specs.planning_context import FileReader
from gridtui.specs.schedule import SCHEDULE_KEY, ScheduleSpec
from gridtui.specs.split import SplitSpec
from gridtui.specs.sweep import SweepSpec
from gridtui.specs.task import TaskSpec

SPEC_TYPES_BY_KIND: dict[str, type[JobSpec]] = {
    "task": TaskSpec,
    "run": TaskSpec,
    "grid": GridSpec,
    "array": ArraySpec,
    "flow": FlowSpec,
    "each": EachSpec,
    "sweep": SweepSpec,
    "split": SplitSpec,
    "nodes": NodesSpec,
}


class FlowParseResult(NamedTuple):
    """A parsed flow file and its diagnostics."""

    spec: FlowSpec
    """As much as could be parsed. It can always be drawn, and can run if `is_valid`."""
    diagnostics: list[Diagnostic]
    orders_diagnostics: list[Diagnostic]
    """The diagnostics of orders that were passed separately from the notation."""

    @property
    def is_valid(self) -> bool:
        return not has_errors(self.diagnostics + self.orders_diagnostics)


def parse_flow_file(
    data: bytes,
    orders: bytes | None = None,
    *,
    allow_missing_orders: bool = False,
    checks_commands: bool = False,
) -> FlowParseResult:
    """Parse a flow.

    Args:
        data: The notation, optionally followed by the orders as JSON from the first `{`.
        orders: The JSON of the orders, if it is separate from `data`.
        allow_missing_orders: Whether to accept a notation with no JSON, in order to draw it.
        checks_commands: Whether to add the warnings of `find_command_warnings`.
    """
    source = FlowSource(data)
    orders_source = FlowSource(orders or b"")
    if source.diagnostics or orders_source.diagnostics:
        return FlowParseResult(FlowSpec(), source.diagnostics, orders_source.diagnostics)
    notation, brace, _ = source.text.partition("{")
    document = None
    if orders is not None:
        document = OrdersDocument(orders_source)
        if brace:
            message = "the orders are given both here and with --orders: keep one"
            source.add_diagnostic(OffsetDiagnostic("orders-twice", message, len(notation)))
    elif brace:
        document = OrdersDocument(source, len(notation))

    spec = FlowSpec(notation=notation, orders=(document and document.table) or {})
    if document and document.table is not None:
        diagnostics = spec.notation_diagnostics
        for error in spec.parsed_orders.errors:
            document.report_error(*error)
        for order_id, message in spec.get_unused_order_warnings().items():
            document.report_warning((order_id,), "unused-order", message)
        if checks_commands and not spec.parsed_orders.errors:
            for warning in find_command_warnings(document.table):
                document.report_warning(*warning)
    else:
        diagnostics = list(spec.graph.diagnostics)
        if not document and not allow_missing_orders and spec.graph.orders:
            first = next(iter(spec.graph.orders.values()))
            example = f'{{"{first.id}": {{"class": "script.sh"}}}}'
            hint = f"write JSON such as {example} after the notation, or use --orders"
            message = f"no order is defined: {hint}"
            diagnostics.append(first.build_diagnostic("undefined-order", message))
    for diagnostic in diagnostics:
        source.add_diagnostic(diagnostic)
    return FlowParseResult(spec, source.diagnostics, orders_source.diagnostics)


def parse_job_file(data: bytes) -> tuple[JobSpec | None, list[Diagnostic]]:
    """Return the spec of a TOML job file and its errors. The spec is None if there are any."""
    document = TomlDocument(data)
    spec = parse_job_table(document)
    diagnostics = sort_diagnostics(document.diagnostics)
    return None if diagnostics else spec, diagnostics


def read_order_file(path: str, read_file: FileReader) -> JobSpec:
    """Return the spec in the job or flow file of an order, or raise InvalidInputError."""
    spec: JobSpec | None
    if path.lower().endswith(".flow"):
        data = read_file(path, MAX_FLOW_BYTES)
        flow = parse_flow_file(data)
        spec, diagnostics = flow.spec if flow.is_valid else None, flow.diagnostics
    else:
        data = read_file(path, MAX_TOML_BYTES)
        spec, diagnostics = parse_job_file(data)
    if spec is None:
        raise InvalidInputError(format_diagnostics(path, data, diagnostics).rstrip())
    return spec


def parse_job_table(document: TomlDocument) -> JobSpec | None:
    """Return the job in `document`, without its schedule, and report its errors there."""
    if document.diagnostics:
        return None
    table = {name: value for name, value in document.table.items() if name != SCHEDULE_KEY}
    return parse_job_keys(table, document.report_error)


def parse_job_keys(table: dict[str, Any], report_error: ErrorReporter) -> JobSpec | None:
    """Return the job that `table` describes, or None if it has no valid `kind`. Report errors."""
    table = dict(table)
    kind = table.pop("kind", None)
    if not isinstance(kind, str) or kind not in SPEC_TYPES_BY_KIND:
        hint = format_suggestion(kind, SPEC_TYPES_BY_KIND) if isinstance(kind, str) else ""
        message = f"kind must be one of {', '.join(SPEC_TYPES_BY_KIND)}.{hint}"
        report_error(("kind",), "bad-kind", message)
        return None
    errors: list[tuple[KeyPath, str, str]] = []
    spec = SPEC_TYPES_BY_KIND[kind].from_table(table, (), lambda *error: errors.append(error))
    # A key with an invalid value would also be reported as missing.
    for error in errors or [(key, "bad-job", message) for key, message in spec.find_errors()]:
        report_error(*error)
    return spec


def serialize_job_file(spec: JobSpec, schedule: ScheduleSpec | None = None) -> bytes:
    """Return `spec` and `schedule` as the contents of a TOML job file."""
    env = {name: value for name, value in spec.env.items() if name != BUSINESS_DATE_VARIABLE}
    spec = msgspec.structs.replace(spec, env=env, origin=None)
    table = _inline_settings(msgspec.to_builtins(spec, enc_hook=stringify_scalar))
    if schedule:
        table[SCHEDULE_KEY] = msgspec.to_builtins(schedule)
    return tomli_w.dumps({"kind": spec.kind} | table).encode()


def _inline_settings(table: dict[str, Any]) -> dict[str, Any]:
    """Move the entries of `settings` next to the other keys, where a job file has them."""
    if "steps" in table:
        table["steps"] = [_inline_settings(step) for step in table["steps"]]
    for name, value in table.pop("settings", {}).items():
        table[name] = NONE_LITERAL if value is None else value
    return table
