"""The base class of the flow screen's edit view and job view, and their tree table."""

from collections.abc import Callable, Iterable, Sequence

from textual.containers import Container
from textual.widget import Widget

from gridtui.console.context import ContextConsumer
from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.console.widgets.panel import TextPanel
from gridtui.console.widgets.table import Column, Table
from gridtui.formats.flow.graph import FlowGraph
from gridtui.formats.flow.tree import TreeLine, TreeLineKind, build_tree_lines

_STYLE_NAMES_BY_KIND = {
    TreeLineKind.RUN: "bold",
    TreeLineKind.FINALLY: "accent bold",
    TreeLineKind.WAIT: "warning",
}

type OrderCellFormatter = Callable[[str], StyledLine]
"""Returns the contents of one table cell, given an order id."""


class FlowTreeTable(Table[int]):
    """A table with one row per line of a flow's tree, keyed by row index.

    `extra_columns` are (title, formatter) pairs. A non-empty result of `format_status_note`
    replaces an order's transfers and note in the last column.
    """

    def __init__(
        self,
        extra_columns: Sequence[tuple[str, OrderCellFormatter]],
        format_status_note: OrderCellFormatter,
    ) -> None:
        self._tree_lines: list[TreeLine] = []
        self._row_by_order_id: dict[str, int] = {}
        self._format_status_note = format_status_note
        columns = [
            Column("Order", self._format_label, max_width=60),
            *(
                Column(title, self._adapt_formatter(format_cell), max_width=20, hide_priority=index)
                for index, (title, format_cell) in enumerate(extra_columns)
            ),
            Column("Notes", self._format_notes, min_width=10),
        ]
        super().__init__("Tree", "tree", columns)

    @property
    def current_order_id(self) -> str:
        """The id of the order at the cursor, or "" if that row is not an order."""
        return self._tree_lines[self.cursor_index].order_id if self._tree_lines else ""

    def set_graph(self, graph: FlowGraph) -> None:
        """Display `graph`, keeping the cursor on the same order if it still exists."""
        selected_id = self.current_order_id
        self._tree_lines = build_tree_lines(graph)
        self._row_by_order_id = {
            line.order_id: row for row, line in enumerate(self._tree_lines) if line.is_primary
        }
        self.set_columns(self.columns)
        self.set_row_keys(range(len(self._tree_lines)))
        self.select_first_order([selected_id])

    def select_first_order(self, order_ids: Iterable[str]) -> None:
        """Move the cursor to the topmost of `order_ids`, if any is in the tree."""
        if known_ids := self._row_by_order_id.keys() & order_ids:
            self.move_cursor(min(self._row_by_order_id[order_id] for order_id in known_ids))

    def draw_full_width_row(self, key: int, width: int) -> StyledLine | None:
        return None if self._tree_lines[key].order_id else self._format_label(key)

    def _format_label(self, row: int) -> StyledLine:
        line = self._tree_lines[row]
        connectors = (line.prefix, "accent" if line.kind is TreeLineKind.FINALLY else "muted")
        return [connectors, *make_line(line.label, _STYLE_NAMES_BY_KIND.get(line.kind, "muted"))]

    def _adapt_formatter(self, format_cell: OrderCellFormatter) -> Callable[[int], StyledLine]:
        """Return a formatter by row that applies `format_cell` to each order's primary row."""
        return lambda row: (
            format_cell(self._tree_lines[row].order_id) if self._tree_lines[row].is_primary else []
        )

    def _format_notes(self, row: int) -> StyledLine:
        line = self._tree_lines[row]
        notes = (
            make_line(line.transfer_text or None, "secondary"),
            make_line(line.note or None, "muted"),
        )
        return self._adapt_formatter(self._format_status_note)(row) or join_parts(notes)


class BaseFlowView(Container, ContextConsumer):
    """Base of the flow screen's views: a tree table, a panel on its order, and `detail_panels`."""

    def __init__(self, tree: FlowTreeTable, *detail_panels: Widget) -> None:
        super().__init__()
        self.flow_tree = tree
        self._order_panel = TextPanel("Order", "order", self._describe_selected)
        details = Container(self._order_panel, *detail_panels, id="details")
        self.tree_container = Container(tree, details, id="below")

    def describe_order(self, order_id: str, width: int) -> list[StyledLine]:
        """Return the lines of the order panel for `order_id`, wrapped to `width` cells."""
        raise NotImplementedError

    def update_panels(self) -> None:
        """Update the panels from the view's current state, before the screen redraws them."""
        self._order_panel.heading = make_line(self.flow_tree.current_order_id or "Order", "bold")

    def _describe_selected(self, width: int) -> list[StyledLine]:
        order_id = self.flow_tree.current_order_id
        return self.describe_order(order_id, width) if order_id else []


def set_panel_height(panel: TextPanel, line_count: int) -> None:
    """Size `panel` for `line_count` lines, avoiding a screen layout if the height is unchanged."""
    if not panel.styles.height or panel.styles.height.cells != line_count + 2:
        panel.styles.height = line_count + 2
