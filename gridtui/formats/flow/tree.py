"""Lays out a flow as the lines of a tree, for `--tree` and the console.

1 ─ A                  stages are numbered on the left
2 ┬ B                  a bracket groups orders that run in parallel
│ └ C                  c ← A:a is a transfer
│   └→ 1 ─ G           a branch is drawn below the order that triggers it
│ < wait for G
3 ─ D
finally ═ Z
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from gridtui.formats.flow.graph import FlowGraph, format_order_ids
from gridtui.formats.flow.notation import Chain, OrderReference, Stage
from gridtui.formats.text import escape_to_single_line, get_display_width

# A branch that would be indented further is deferred, and drawn at the left under a heading.
_MAX_INDENT = 40


class TreeLineKind(StrEnum):
    """What a line of the tree shows. REPEAT is a further reference to an order drawn elsewhere."""

    RUN = "run"
    FINALLY = "finally"
    REPEAT = "repeat"
    WAIT = "wait"
    HEADING = "heading"


class TreeLine(NamedTuple):
    """One line of a flow's tree. `prefix` has the stage number and connectors before `label`."""

    kind: TreeLineKind
    prefix: str
    label: str
    order_id: str = ""
    transfer_text: str = ""
    note: str = ""

    @property
    def is_primary(self) -> bool:
        """Whether the line represents the order's execution. Each order has exactly one."""
        return self.kind in (TreeLineKind.RUN, TreeLineKind.FINALLY)


class _Branch(NamedTuple):
    """A chain to draw, with the prefixes of its first line and of its other lines."""

    chain: Chain
    stage_prefix: str
    indent: str
    trigger_id: str = ""
    """The order that the branch is drawn below."""


def build_tree_lines(graph: FlowGraph) -> list[TreeLine]:
    return _TreeLayout(graph).build_lines()


def format_tree(lines: list[TreeLine]) -> str:
    """Format `lines` as plain text, with the transfers and notes aligned in a column."""
    heads = [(line, line.prefix + escape_to_single_line(line.label)) for line in lines]
    widths = (get_display_width(head) for line, head in heads if line.order_id)
    notes_column = min(_MAX_INDENT, max(widths, default=0))
    rows = []
    for line, head in heads:
        notes = escape_to_single_line(f"{line.transfer_text}  {line.note}".strip())
        padding = " " * (notes_column - get_display_width(head))
        rows.append(f"{head}{padding}  {notes}" if notes else head)
    return "\n".join(rows)


class _TreeLayout:
    """Chooses the primary reference of each order, and arranges the chains around those."""

    def __init__(self, graph: FlowGraph) -> None:
        self._graph = graph
        chains = graph.notation.chains
        # An order is drawn where it first follows a stage, or else where it first starts a chain.
        references = [order for chain in chains for stage in chain[1:] for order in stage.orders]
        references += [order for chain in chains for order in chain[0].orders]
        references += [order for stage in graph.notation.stages for order in stage.awaited_orders]
        self._primaries = graph.orders | {order.id: order for order in reversed(references)}
        if finally_order := graph.notation.finally_order:
            self._primaries[finally_order.id] = finally_order
        chained_ids = {order.id for order in references} | {graph.finally_order_id}
        unchained = [order for order in graph.orders.values() if order.id not in chained_ids]

        self._root_chains: list[Chain] = [[Stage(unchained, [])]] if unchained else []
        self._chains_by_trigger: dict[str, list[Chain]] = defaultdict(list)
        self._other_predecessors: dict[str, list[str]] = defaultdict(list)
        self._deferred_chains: deque[Chain] = deque()
        for chain in chains:
            self._add_chain(chain)

    def _add_chain(self, chain: Chain) -> None:
        """Register `chain` as a root or under its trigger, and record its repeated orders."""
        if any(map(self._is_primary, chain[0].orders)):
            self._root_chains.append(chain)
        elif len(chain) > 1 or chain[0].awaited_orders:
            trigger = max(chain[0].orders, key=lambda order: self._primaries[order.id].offset)
            self._chains_by_trigger[trigger.id].append(chain)
        for earlier, later in pairwise(chain):
            if repeated := [order for order in later.orders if not self._is_primary(order)]:
                predecessors = format_order_ids(earlier.orders + earlier.awaited_orders)
                for order in repeated:
                    self._other_predecessors[order.id].append(predecessors)

    def _is_primary(self, order: OrderReference) -> bool:
        return self._primaries[order.id] == order

    def build_lines(self) -> list[TreeLine]:
        """Return the lines of the root chains, the deferred chains and the finally order."""
        if len(self._root_chains) == 1:
            lines = self._expand_branches([_Branch(self._root_chains[0], "", "")])
        else:
            lines = [TreeLine(TreeLineKind.HEADING, "", "start")] if self._root_chains else []
            lines += self._expand_branches(_build_branches(self._root_chains, ""))
        while self._deferred_chains or self._chains_by_trigger:
            if not self._deferred_chains:
                # Only a cycle leaves branches whose trigger has not been drawn.
                self._deferred_chains += self._chains_by_trigger.popitem()[1]
            chain = self._deferred_chains.popleft()
            trigger_id = chain[0].orders[0].id
            lines.append(TreeLine(TreeLineKind.HEADING, "", f"after {trigger_id}"))
            lines += self._expand_branches(_build_branches([chain], "", trigger_id))
        if finally_order := self._graph.notation.finally_order:
            line = self._draw_order(finally_order, "finally ═ ")
            lines.append(line._replace(kind=TreeLineKind.FINALLY))
        return lines

    def _expand_branches(self, branches: list[_Branch]) -> list[TreeLine]:
        """Draw `branches` and all branches nested in them, without recursion."""
        lines = []
        stack: list[TreeLine | _Branch] = [*reversed(branches)]
        while stack:
            item = stack.pop()
            if isinstance(item, TreeLine):
                lines.append(item)
            else:
                stack += reversed(list(self._draw_branch(item)))
        return lines

    def _draw_branch(self, branch: _Branch) -> Iterator[TreeLine | _Branch]:
        """Yield the lines of `branch`, and its nested branches for the caller to expand."""
        stages, stage_prefix, indent, trigger_id = branch
        if trigger_id:
            (triggers, awaited), *stages = stages
            other_triggers = [order for order in triggers if order.id != trigger_id]
            if other_triggers or awaited:
                wait_indent = indent + ("│ " if stages else "  ")
                yield from self._draw_wait(other_triggers, awaited, stage_prefix, wait_indent)
                stage_prefix = indent
        width = len(str(len(stages)))
        for stage_number, (orders, awaited) in enumerate(stages, 1):
            stage_indent = indent + f"{'│' if stage_number < len(stages) else ' ':>{width}} "
            for index, order in enumerate(orders):
                is_last = index == len(orders) - 1
                if index == 0:
                    prefix = f"{stage_prefix}{stage_number:>{width}} {'─' if is_last else '┬'} "
                else:
                    prefix = stage_indent + ("└ " if is_last else "├ ")
                yield self._draw_order(order, prefix)
                if order.id in self._chains_by_trigger and self._is_primary(order):
                    branch_indent = stage_indent + ("  " if is_last else "│ ")
                    yield from self._draw_triggered_chains(order.id, branch_indent)
            if awaited:
                yield from self._draw_wait([], awaited, stage_indent, stage_indent + "  ")
            stage_prefix = indent

    def _draw_triggered_chains(self, trigger_id: str, indent: str) -> Iterator[TreeLine | _Branch]:
        chains = self._chains_by_trigger.pop(trigger_id)
        if len(indent) > _MAX_INDENT:
            self._deferred_chains += chains
            yield TreeLine(TreeLineKind.HEADING, indent + "└→ ", "continues below")
        else:
            yield from _build_branches(chains, indent, trigger_id)

    def _draw_wait(
        self,
        triggers: list[OrderReference],
        awaited: list[OrderReference],
        prefix: str,
        indent: str,
    ) -> Iterator[TreeLine | _Branch]:
        label = f"wait for {format_order_ids(triggers + awaited, max_items=12)}"
        yield TreeLine(TreeLineKind.WAIT, prefix + "< ", label)
        if unchained := list(filter(self._is_primary, awaited)):
            yield from _build_branches([[Stage(unchained, [])]], indent)

    def _draw_order(self, order: OrderReference, prefix: str) -> TreeLine:
        if not self._is_primary(order):
            note = "drawn elsewhere; it runs once"
            return TreeLine(TreeLineKind.REPEAT, prefix, f"({order.id})", order.id, note=note)
        transfers = self._graph.transfers.get(order.id, {}).values()
        text = "  ".join(
            f"{transfer.parameter} ← {transfer.source.id}:{transfer.key}" for transfer in transfers
        )
        predecessors = "; ".join(dict.fromkeys(self._other_predecessors.get(order.id, ())))
        note = f"also after {predecessors}" if predecessors else ""
        return TreeLine(TreeLineKind.RUN, prefix, order.id, order.id, transfer_text=text, note=note)


def _build_branches(chains: list[Chain], indent: str, trigger_id: str = "") -> list[_Branch]:
    """Return a branch for each of `chains`, with the connectors that draw them as siblings."""
    branches = [_Branch(c, indent + "├→ ", indent + "│  ", trigger_id) for c in chains[:-1]]
    return branches + [_Branch(c, indent + "└→ ", indent + "   ", trigger_id) for c in chains[-1:]]
