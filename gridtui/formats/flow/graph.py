"""The dependency graph that a parsed flow notation defines."""

from itertools import pairwise

from gridtui.formats.diagnostics import Severity
from gridtui.formats.flow.notation import OrderReference, ParsedNotation, TransferClause
from gridtui.formats.text import format_list

# Two stages that would need more edges than this are connected through a join.
_MAX_DIRECT_EDGES = 64
# Reporting a cycle scans all orders.
_MAX_REPORTED_CYCLES = 20


class FlowGraph:
    """The orders of a flow, their dependencies and transfers, and the notation's diagnostics.

    A join is an extra vertex between two large stages, which keeps the edge count linear.
    """

    def __init__(self, notation: ParsedNotation) -> None:
        self.notation = notation
        self.diagnostics = list(notation.diagnostics)
        self.orders: dict[str, OrderReference] = {}
        """The first reference to each order, by id."""
        self.finally_order_id = notation.finally_order.id if notation.finally_order else ""
        self.transfers: dict[str, dict[str, TransferClause]] = {}
        """By receiving order, then by parameter."""
        self.dependencies: dict[str, dict[str, OrderReference]] = {}
        """For each order or join, the ids that must succeed first, and the reference for each."""
        self._join_count = 0
        self._add_orders()
        self._add_chains()
        self._add_transfers()
        self.sorted_ids = self._sort_topologically()
        """Orders and joins, each after all of its dependencies. The finally order is last."""
        if notation.diagnostics:
            self.diagnostics = [d for d in self.diagnostics if d.severity is Severity.ERROR]

    def _add_orders(self) -> None:
        """Register each order at its first reference, and the finally order last."""
        references = [transfer.source for transfer in self.notation.transfers]
        for stage in self.notation.stages:
            references += stage.orders + stage.awaited_orders
        for order in sorted(references, key=lambda reference: reference.offset):
            self.orders.setdefault(order.id, order)
            if order.id == self.finally_order_id:
                message = f"{order.id} is the finally order, which runs last: name it only after !"
                self.diagnostics.append(order.build_diagnostic("finally-in-chain", message))
        if self.notation.finally_order:
            self.orders.setdefault(self.finally_order_id, self.notation.finally_order)
        self.dependencies = {order_id: {} for order_id in self.orders}

    def _add_chains(self) -> None:
        """Add the chains' dependency edges, and warn about the orders that are in no chain."""
        stages = self.notation.stages
        chained_ids = {order.id for stage in stages for order in stage.orders}
        chained_ids.add(self.finally_order_id)
        for chain in self.notation.chains:
            for earlier, later in pairwise(chain):
                self._add_edges(earlier.orders + earlier.awaited_orders, later.orders)
        for stage in stages:
            if unchained := [
                order for order in stage.awaited_orders if order.id not in chained_ids
            ]:
                self._add_edges(stage.orders, unchained)
                predecessors = format_order_ids(stage.orders)
                message = f"is named only in a wait, so it starts after {predecessors}"
                for order in unchained:
                    self._report_warning(order, "only-in-wait", message)
        chained_ids |= {order.id for stage in stages for order in stage.awaited_orders}
        message = "is in no chain, so it starts immediately"
        for order in self.orders.values():
            if order.id not in chained_ids:
                self._report_warning(order, "only-in-transfer", message)

    def _add_transfers(self) -> None:
        for transfer in self.notation.transfers:
            target_id, source, key, parameter = transfer
            first = self.transfers.setdefault(target_id, {}).setdefault(parameter, transfer)
            if (first.source.id, first.key) != (source.id, key):
                first_value = f"{first.source.id}:{first.key}"
                message = f"{parameter} of {target_id} is already set from {first_value}: keep one"
                self.diagnostics.append(source.build_diagnostic("repeated-parameter", message))
            if target_id != self.finally_order_id:
                self.dependencies[target_id].setdefault(source.id, source)

    def _add_edges(self, earlier: list[OrderReference], later: list[OrderReference]) -> None:
        """Make each order of `later` depend on each order of `earlier`."""
        dependency_ids = [order.id for order in earlier]
        if min(len(earlier), len(later)) > 1 and len(earlier) * len(later) > _MAX_DIRECT_EDGES:
            self._join_count += 1
            # No order id contains a space, so this id is unique.
            join_id = f"group {self._join_count} ({format_order_ids(earlier)})"
            self.dependencies[join_id] = {order.id: order for order in earlier}
            dependency_ids = [join_id]
        for order in later:
            for dependency_id in dependency_ids:
                self.dependencies[order.id].setdefault(dependency_id, order)

    def _sort_topologically(self) -> list[str]:
        """Sort by depth-first search, which unlike graphlib continues after the first cycle."""
        sorted_ids: dict[str, None] = {}
        cycle_count = 0
        for root_id in self.orders:
            stack = {} if root_id in sorted_ids else {root_id: iter(self.dependencies[root_id])}
            while stack:
                vertex_id, remaining_ids = stack.popitem()
                dependency_id = next(remaining_ids, None)
                if dependency_id is None:
                    sorted_ids[vertex_id] = None
                    continue
                stack[vertex_id] = remaining_ids
                if dependency_id in stack:
                    cycle_count += 1
                    if cycle_count <= _MAX_REPORTED_CYCLES:
                        path = list(stack)
                        self._report_cycle(path[path.index(dependency_id) :])
                elif dependency_id not in sorted_ids:
                    stack[dependency_id] = iter(self.dependencies[dependency_id])
        return list(sorted_ids)

    def _report_cycle(self, ids: list[str]) -> None:
        """Report that each of `ids` depends on the next, and the last on the first."""
        references = (self.dependencies[a][b] for a, b in pairwise([*ids, ids[0]]))
        last = max(references, key=lambda reference: reference.offset)
        cycle = [vertex_id for vertex_id in reversed(ids) if vertex_id in self.orders]
        start = cycle.index(last.id)
        cycle = cycle[start:] + cycle[: start + 1]
        path = ">".join(cycle if len(cycle) < 9 else [*cycle[:4], "...", *cycle[-3:]])
        hint = "an id runs once, so use another id for a second run"
        message = f"{last.id} would wait for itself, in the cycle {path}: {hint}"
        if not any(d.code == "cycle" and d.offset == last.offset for d in self.diagnostics):
            self.diagnostics.append(last.build_diagnostic("cycle", message))

    def _report_warning(self, order: OrderReference, code: str, message: str) -> None:
        diagnostic = order.build_diagnostic(code, f"{order.id} {message}")
        self.diagnostics.append(diagnostic._replace(severity=Severity.WARNING))


def format_order_ids(references: list[OrderReference], max_items: int = 4) -> str:
    return format_list(references, max_items, lambda reference: reference.id)
