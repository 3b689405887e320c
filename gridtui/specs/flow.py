"""The spec of a flow, which builds the steps of its orders in the sequence of its notation."""

import unicodedata
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from gridtui.core.job_size import check_subjob_count, count_subjobs
from gridtui.core.plan import (
    JobKind,
    JobPlan,
    OrderPlan,
    StepPlan,
    StepRole,
    ValueTransfer,
)
from gridtui.errors import GridtuiError, InvalidInputError, shorten_message
from gridtui.formats.diagnostics import Severity, format_diagnostics
from gridtui.formats.flow.graph import FlowGraph
from gridtui.formats.flow.notation import OrderReference, parse_notation
from gridtui.formats.flow.source import FlowSource, OffsetDiagnostic
from gridtui.formats.shell_syntax import find_script_index
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import KeyPath
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.job_order import JobFileOrderSpec
from gridtui.specs.orders import ProgramOrderSpec, parse_order
from gridtui.specs.planning_context import PlanningContext

# Each suggestion compares an undefined id with all unused ids.
_MAX_SUGGESTIONS = 5


class ParsedOrders(NamedTuple):
    """The result of validating a flow's `orders`."""

    specs: dict[str, JobSpec]
    """The valid orders, by id."""
    errors: list[tuple[KeyPath, str, str]]
    """The key (within `orders`), code and message of each error."""


class FlowSpec(JobSpec, frozen=True, kw_only=True, dict=True):
    """A job that runs `orders` with the dependencies and value transfers that `notation` sets."""

    kind = JobKind.FLOW
    notation: str = ""
    orders: dict[str, Any] = {}  # noqa: RUF012
    """The unvalidated table of each order, by id."""

    @cached_property
    def graph(self) -> FlowGraph:
        return FlowGraph(parse_notation(self.notation))

    @cached_property
    def parsed_orders(self) -> ParsedOrders:
        specs = {}
        errors: list[tuple[KeyPath, str, str]] = []
        for order_id, table in self.orders.items():
            if spec := parse_order(table, (order_id,), lambda *error: errors.append(error)):
                specs[order_id] = spec
        return ParsedOrders(specs, errors)

    @cached_property
    def notation_diagnostics(self) -> list[OffsetDiagnostic]:
        """The diagnostics of the notation, including those that depend on the orders."""
        diagnostics = [
            *self.graph.diagnostics,
            *self._find_undefined_order_errors(),
            *self._find_nested_job_errors(),
        ]
        return sorted(diagnostics, key=lambda diagnostic: diagnostic.offset)

    @property
    def has_placement(self) -> bool:
        return any(order.has_placement for order in self.parsed_orders.specs.values())

    def get_unused_order_warnings(self) -> dict[str, str]:
        """Return a warning for each order that the notation omits, by id."""
        if self.graph.notation.diagnostics:
            return {}
        message = "order {} is not in the notation, so it does not run"
        return {order_id: message.format(order_id) for order_id in self._get_unused_ids()}

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        for _, message, offset, _, severity in self.notation_diagnostics:
            if severity is Severity.ERROR:
                yield ("notation", offset), f"at character {offset + 1} of the notation: {message}"
        for key, _, message in self.parsed_orders.errors:
            yield ("orders", *key), message

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        graph = self.graph
        orders = self.parsed_orders.specs
        stdout_source_ids = {
            transfer.source.id for transfer in graph.notation.transfers if transfer.key == "_result"
        }
        source_ids = {transfer.source.id for transfer in graph.notation.transfers}
        context = context._replace(placement_cache={})
        steps: list[StepPlan] = []
        subjob_count = 0
        last_step_names: dict[str, str] = {}
        for order_id in graph.sorted_ids:
            dependency_names = tuple(
                last_step_names[vertex_id] for vertex_id in graph.dependencies[order_id]
            )
            dependency_names = dependency_names or context.dependency_names
            if order_id in graph.orders:
                transfers = tuple(
                    ValueTransfer(last_step_names[clause.source.id], clause.key, clause.parameter)
                    for clause in graph.transfers.get(order_id, {}).values()
                )
                order_context = context._replace(dependency_names=dependency_names)
                new_steps = _build_order_steps(order_id, orders[order_id], order_context)
                _report_ineffective_keys(order_id, orders[order_id], new_steps, context)
                if order_id in source_ids:
                    _require_outputs(order_id, new_steps[-1])
                _add_value_transfers(new_steps, transfers, order_id in stdout_source_ids)
            else:
                new_steps = [context.build_join_step(order_id, dependency_names)]
            if order_id == graph.finally_order_id:
                new_steps = [structs.replace(step, is_final=True) for step in new_steps]
            subjob_count += count_subjobs(new_steps)
            check_subjob_count(subjob_count)
            steps += new_steps
            last_step_names[order_id] = steps[-1].name
        return steps

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        plan = super().build_plan(parent_context)
        if text := self.format_warnings():
            parent_context.report_warning(text)
        return structs.replace(plan, name=self.name or "flow", flow_source=self.notation.strip())

    def format_warnings(self) -> str:
        """Return the warnings for the notation and for unused orders, or "" if there are none."""
        source = FlowSource(self.notation.encode(errors="surrogateescape"))
        for diagnostic in self.notation_diagnostics:
            source.add_diagnostic(diagnostic)
        warnings = [format_diagnostics("notation", source.text.encode(), source.diagnostics)]
        warnings += [f"warning: {message}" for message in self.get_unused_order_warnings().values()]
        return shorten_message("\n".join(warnings).strip())

    def _get_unused_ids(self) -> list[str]:
        return [order_id for order_id in self.orders if order_id not in self.graph.orders]

    def find_undefined_orders(self) -> Iterator[tuple[OrderReference, str]]:
        """Yield each id that `orders` does not define, with a hint if it is probably mistyped."""
        unused_ids = self._get_unused_ids()
        undefined = [order for order in self.graph.orders.values() if order.id not in self.orders]
        for index, order in enumerate(undefined):
            hint = format_suggestion(order.id[:100], unused_ids) if index < _MAX_SUGGESTIONS else ""
            if set(unicodedata.normalize("NFKC", order.id)) & set("()<>:!+,"):
                hint = " It contains a full-width operator: type the notation's operators in ASCII."
            if order.id.startswith("#"):
                hint = " The notation has no comments: remove this one."
            yield order, hint

    def _find_undefined_order_errors(self) -> Iterator[OffsetDiagnostic]:
        for order, hint in self.find_undefined_orders():
            message = f'order "{order.id}" is not defined.{hint or " Add it to the orders."}'
            yield order.build_diagnostic("undefined-order", message)

    def _find_nested_job_errors(self) -> Iterator[OffsetDiagnostic]:
        """Yield errors for ids reserved by a nested job, and transfers from one without outputs."""
        orders = self.parsed_orders.specs
        jobs = {key: spec for key, spec in orders.items() if not isinstance(spec, ProgramOrderSpec)}
        for order in self.graph.orders.values():
            if (parent := find_parent_order(order.id, jobs)) in self.graph.orders:
                message = (
                    f"ids that start with {parent}/ are for the steps of {parent}: rename this"
                )
                yield order.build_diagnostic("reserved-id", message)
        for _, source, _, _ in self.graph.notation.transfers:
            job = jobs.get(source.id)
            if job and not (isinstance(job, JobFileOrderSpec) or getattr(job, "post", None)):
                message = f'{source.id} has no outputs, because it has no end program ("post")'
                yield source.build_diagnostic("no-outputs", message)


def find_parent_order(step_name: str, orders: Mapping[str, object]) -> str:
    """Return the longest id in `orders` such that `step_name` starts with "ID/", or else ""."""
    prefix = step_name.rpartition("/")[0]
    while prefix and prefix not in orders:
        prefix = prefix.rpartition("/")[0]
    return prefix


def _build_order_steps(order_id: str, order: JobSpec, context: PlanningContext) -> list[StepPlan]:
    try:
        if isinstance(order, ProgramOrderSpec):
            return [order.build_step(order_id, order.derive_context(context))]
        if isinstance(order, JobFileOrderSpec):
            job, context = order.load_job(order_id, context)
        else:
            job = order.resolve_paths(context.working_directory)
        if isinstance(job, FlowSpec) and job.graph.finally_order_id:
            raise InvalidInputError("A nested flow cannot have a finally order.")
        job_context = context._replace(step_name_prefix=f"{context.step_name_prefix}{order_id}/")
        steps = job.build_steps(job.derive_context(job_context))
        if isinstance(job, FlowSpec):
            steps.append(context.build_join_step(order_id, tuple(step.name for step in steps)))
        return steps
    except GridtuiError as error:
        error.message = f"Order {order_id}: {error.message}"
        raise


def _require_outputs(order_id: str, last_step: StepPlan) -> None:
    """Raise InvalidInputError unless an order ends with one command, which can set outputs."""
    is_task = last_step.is_multi_node and last_step.subjob_specs
    if not (is_task or last_step.role is StepRole.END):
        raise InvalidInputError(
            f'Order {order_id} has no outputs, because it has no end program ("post").'
        )


def _report_ineffective_keys(
    order_id: str, order: JobSpec, steps: list[StepPlan], context: PlanningContext
) -> None:
    causes = list(order.find_ineffective_keys(steps))
    if order.name:
        causes.append("name has no effect, because an order's id is its name")
    for cause in causes:
        context.report_warning(f"warning: order {order_id}: {cause}.")


def _add_value_transfers(
    steps: list[StepPlan], transfers: tuple[ValueTransfer, ...], captures_stdout: bool
) -> None:
    """Pass `transfers` to each command in an order's `steps`. The last step sets the outputs.

    `captures_stdout` applies to the last step only.
    """
    for index, step in enumerate(steps):
        is_last = index == len(steps) - 1
        if is_last or (transfers and step.command):
            own_plan = step.order or OrderPlan()
            order_plan = structs.replace(
                own_plan,
                value_transfers=own_plan.value_transfers + transfers if step.command else (),
                captures_stdout=own_plan.captures_stdout or (is_last and captures_stdout),
            )
            # A shell takes its first argument as $0, which would omit a value from "$@".
            is_shell_string = find_script_index(step.command) == len(step.command) - 1
            command = (*step.command, "sh") if transfers and is_shell_string else step.command
            steps[index] = structs.replace(step, command=command, order=order_plan)
