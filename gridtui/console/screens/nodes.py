"""The nodes screen: each node's connection state and usage, with check, login and drain actions."""

from typing import ClassVar

from textual.binding import BindingType

from gridtui.client.node_checks import resolve_temp_templates
from gridtui.console.dialogs.operation import confirm_and_run_operation
from gridtui.console.screens.base import TableScreen, build_screen_bindings
from gridtui.console.state.applicability import applies_to_node
from gridtui.console.state.operations import OperationTargets
from gridtui.console.state.workers import call_in_thread, show_notification
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line, wrap_text
from gridtui.console.text.usage import draw_graph, format_short_size
from gridtui.console.widgets.table import Column, Table, adapt_columns
from gridtui.core.reporting.views import NodeView
from gridtui.core.states import ConnectionState
from gridtui.errors import GridtuiError
from gridtui.protocol.requests import CheckNodesRequest
from gridtui.protocol.responses import NodeCheckResult

_CONNECTION_MARKERS = {
    ConnectionState.IDLE: ("○", "muted"),
    ConnectionState.CONNECTING: ("◔", "secondary"),
    ConnectionState.UP: ("●", "success"),
    ConnectionState.DOWN: ("✘", "error"),
}
_CHECK_LABEL_WIDTH = 15
_MIN_GRAPHS_WIDTH = 40
_MIN_GRAPH_HEIGHT = 2
_MAX_GRAPH_HEIGHT = 20
_GRAPH_FRAME_ROW_COUNT = 3
"""The panel's two borders and the graphs' caption."""
_TABLE_FRAME_ROW_COUNT = 3
"""The table's two borders and its header."""
_MIN_DETAIL_HEIGHT = 9
_MIN_TALL_DETAIL_HEIGHT = 16
_GRAPH_GAP = "    "
_MAX_NOTIFIED_ERROR_COUNT = 3


class NodesScreen(TableScreen[str]):
    """A table of the nodes, keyed by name, above the current node's check results and failures."""

    HELP = """
    An idle node has not needed a connection. Check connects now and tests the login, Python,
    directories and clock. Log in prompts for a password, passphrase or code, or to accept a new
    host key.

    CPU and MEMORY are the whole node's, from 0 to 100%, sampled every 2 seconds while a console is
    open. REQUESTED is the memory that the node's subjobs have requested, out of its total.

    A drained node finishes its running subjobs and starts no new ones. Give up is for a node that
    is permanently unreachable: it marks the node's subjobs as lost.
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "check login drain resume give-up filter sort mark back", "mark-all reverse"
    )
    FILTER_PLACEHOLDER = "node1   down   drained"

    def __init__(self) -> None:
        columns: list[Column[str]] = adapt_columns(
            lambda name: self._nodes_by_name[name],
            Column("NODE", lambda node: make_line(node.name, "bold"), max_width=24),
            Column("CONNECTION", _format_connection_state),
            Column(
                "SLOTS",
                self._format_slot_usage,
                sort_key=lambda node: node.used_slot_count,
                is_descending_first=True,
            ),
            Column(
                "CPU",
                self._format_cpu_history,
                sort_key=lambda node: node.usage.cpu_history[-1:] if node.usage else (),
                is_descending_first=True,
            ),
            Column(
                "MEMORY",
                self._format_memory_history,
                sort_key=lambda node: node.usage.memory_history[-1:] if node.usage else (),
                is_descending_first=True,
            ),
            Column(
                "REQUESTED",
                _format_requested_memory,
                sort_key=lambda node: node.used_memory_bytes,
                align_right=True,
                hide_priority=2,
            ),
            Column("GPUS", _format_gpu_usage, align_right=True, hide_priority=1),
            Column("LOAD", _format_load, align_right=True, hide_priority=4),
            Column("FAILED", _format_failure_count, align_right=True, hide_priority=3),
            Column("HOST", lambda node: make_line(node.host, "muted"), hide_priority=5),
            Column("QUEUES", _format_queue_names, hide_priority=6),
            Column("REASON", _format_reason, min_width=32),
        )
        super().__init__(Table("Nodes", "nodes", columns))
        self._nodes_by_name: dict[str, NodeView] = {}
        self._check_results: dict[str, list[NodeCheckResult] | None] = {}
        """The latest results by node name, or None while the node's check is in progress."""

    def update_panels(self) -> None:
        is_first_update = not self._nodes_by_name
        nodes = self._nodes_by_name = dict(self.engine_state.nodes)
        self.show_rows(list(nodes), "No nodes yet. Add nodes to the configuration.")
        if is_first_update:
            self._select_first_active_node()
        self._update_panel_heights()
        used_count = sum(node.used_slot_count for node in nodes.values())
        slot_count = sum(node.slot_count or 0 for node in nodes.values())
        usage = f"{used_count:,} of {slot_count:,} slots in use"
        if gpu_count := sum(node.gpu_count or 0 for node in nodes.values()):
            used_gpu_count = sum(node.used_gpu_count for node in nodes.values())
            usage += f", and {used_gpu_count:,} of {gpu_count:,} GPUs"
        self.table.header_note = make_line(usage, "muted")

    def _select_first_active_node(self) -> None:
        """Move the cursor past the leading idle nodes, which have no graphs, unless all are."""
        for name in self.table.row_keys:
            if self._nodes_by_name[name].connection_state is not ConnectionState.IDLE:
                self.table.move_cursor_to_key(name)
                return

    def _update_panel_heights(self) -> None:
        """Give the detail panel the rows that the table does not need."""
        table_height = max(len(self._nodes_by_name), 1) + _TABLE_FRAME_ROW_COUNT
        free_row_count = self.panel_row_count - table_height
        min_height = _MIN_TALL_DETAIL_HEIGHT if self.has_class("-tall") else _MIN_DETAIL_HEIGHT
        css_height = "1fr" if self.maximized else str(max(min_height, free_row_count))
        if str(self.detail_panel.styles.height) != css_height:
            self.detail_panel.styles.height = css_height

    @property
    def _sparkline_width(self) -> int:
        return 12 if self.has_class("-wide") else 6

    def _format_slot_usage(self, node: NodeView) -> StyledLine:
        text = f"{node.used_slot_count}/{'?' if node.slot_count is None else node.slot_count}"
        if not self.has_class("-wide"):
            return make_line(text)
        bar = formatting.format_bar([(node.used_slot_count, "primary")], node.slot_count or 1, 8)
        return [*bar, (f" {text}", "")]

    def _format_cpu_history(self, node: NodeView) -> StyledLine:
        if not (node.usage and (history := node.usage.cpu_history)):
            return []
        [sparkline] = draw_graph(history, self._sparkline_width)
        return [*sparkline, (f" {history[-1]:>3}%", "")]

    def _format_memory_history(self, node: NodeView) -> StyledLine:
        if not (node.usage and (history := node.usage.memory_history)):
            return []
        [sparkline] = draw_graph(history, self._sparkline_width, warns_when_high=True)
        return [*sparkline, (f" {history[-1]:>3}%", "")]

    def get_search_text(self, key: str) -> str:
        node = self._nodes_by_name[key]
        drained = "drained" if node.drain_reason else ""
        return " ".join(
            [node.name, node.host, node.connection_state, drained, node.reason, *node.queue_names]
        )

    def describe_row(self, key: str, width: int) -> tuple[str, list[StyledLine]]:
        node = self._nodes_by_name[key]
        lines = [make_line(text, "error") for text in wrap_text(node.reason, width)]
        lines += (make_line(text, "accent") for text in wrap_text(node.drain_reason, width))
        if (results := self._check_results.get(key, [])) is None:
            lines.append(make_line("Connecting…", "secondary"))
        else:
            lines += [*_format_check_result(result, width) for result in results]
        lines += (make_line(text, "error") for text in wrap_text(node.gpu_error, width))
        graph_index = len(lines)
        if node.recent_failures:
            lines.append([("Recent failures", "muted bold")])
            lines += ([("✘ ", "error"), *make_line(failure)] for failure in node.recent_failures)
        if node.gpu_holders:
            lines.append([("GPUs", "muted bold")])
            lines += (_format_gpu(*item) for item in node.gpu_holders.items())
        free_row_count = self.detail_panel.size.height - _GRAPH_FRAME_ROW_COUNT - len(lines)
        graph_height = min(max(_MIN_GRAPH_HEIGHT, free_row_count), _MAX_GRAPH_HEIGHT)
        lines[graph_index:graph_index] = _draw_usage_graphs(node, width, graph_height)
        return key, lines or [make_line("No failures. Use Check to test the node now.", "muted")]

    def action_mark(self) -> None:
        """Toggle the mark on the node at the cursor."""
        self.table.toggle_mark()
        self.sync_widgets()

    def action_mark_all(self) -> None:
        """Mark all nodes that match the filter, or unmark them if all are marked."""
        self.table.toggle_all_marks()
        self.sync_widgets()

    def action_check(self, is_interactive_login: bool = False) -> None:
        """Connect to the selected nodes, and run their health checks in the background."""
        node_names = tuple(self.table.selected_keys)
        if not node_names:
            return

        def handle_results(results: list[NodeCheckResult]) -> None:
            for name in node_names:
                self._check_results[name] = [
                    result for result in results if result.node_name == name
                ]
            if errors := [
                f"{result.node_name}: {result.text}" for result in results if not result.is_ok
            ]:
                message = "\n".join(errors[:_MAX_NOTIFIED_ERROR_COUNT])
                show_notification(self, message, is_error=True)
            self.sync_widgets()

        def handle_error(error: GridtuiError) -> None:
            results = [
                NodeCheckResult(node_name=name, check_name="check", is_ok=False, text=str(error))
                for name in node_names
            ]
            handle_results(results)

        self._check_results |= dict.fromkeys(node_names)
        self.sync_widgets()
        client = self.engine_state.autostart_client
        request = CheckNodesRequest(
            node_names,
            is_interactive_login=is_interactive_login,
            temp_templates=resolve_temp_templates(client.state_directory),
        )
        call_in_thread(
            self, lambda: list(client.check_nodes(request)), handle_results, handle_error
        )

    def action_login(self) -> None:
        """Check the selected nodes, prompting for any credentials that the login needs."""
        self.action_check(is_interactive_login=True)

    def is_operation_applicable(self, operation_name: str) -> bool:
        return bool(self._list_target_names(operation_name))

    def _list_target_names(self, operation_name: str) -> list[str]:
        """Return the selected nodes to which the operation can apply."""
        nodes = map(self._nodes_by_name.__getitem__, self.table.selected_keys)
        return [node.name for node in nodes if applies_to_node(operation_name, node)]

    async def action_operation(self, operation_name: str) -> None:
        """Confirm an operation, such as "drain", and run it on the selected nodes."""
        node_names = self._list_target_names(operation_name)
        if operation_name == "give-up":
            node_names = node_names[:1]  # The request has a single node name.
        targets = OperationTargets("node", node_names)
        await confirm_and_run_operation(
            self, operation_name, targets, on_success=self.table.marked_keys.clear
        )


def _format_check_result(result: NodeCheckResult, width: int) -> list[StyledLine]:
    marker = ("✔ ", "success") if result.is_ok else ("✘ ", "error")
    label = formatting.fit_line([marker, *make_line(result.check_name, "bold")], _CHECK_LABEL_WIDTH)
    indent: StyledLine = [(" " * _CHECK_LABEL_WIDTH, "")]
    texts = wrap_text(result.text, width - _CHECK_LABEL_WIDTH) or [""]
    return [[*(indent if index else label), (text, "")] for index, text in enumerate(texts)]


def _format_connection_state(node: NodeView) -> StyledLine:
    glyph, style_name = _CONNECTION_MARKERS[node.connection_state]
    return [(f"{glyph} {node.connection_state}", style_name)]


def _draw_usage_graphs(node: NodeView, width: int, height: int) -> list[StyledLine]:
    """Return the node's CPU and memory graphs side by side, each below a caption."""
    if (usage := node.usage) is None or width < _MIN_GRAPHS_WIDTH:
        return []
    graph_width = (width - len(_GRAPH_GAP)) // 2
    cpu_text = f"{usage.cpu_history[-1]}%" if usage.cpu_history else ""
    load_text = "" if node.load_average is None else f"load {node.load_average:.1f}"
    used, total = map(format_short_size, (usage.used_memory_bytes, usage.total_memory_bytes))
    requested_text = ""
    if node.used_memory_bytes:
        requested_text = f"{format_short_size(node.used_memory_bytes)} requested"

    def format_caption(title: str, value: str, note: str) -> StyledLine:
        left: StyledLine = [(f"{title} ", "muted bold"), (value, "bold")]
        return formatting.justify_line(left, [(note, "muted")], graph_width)

    cpu_lines = [
        format_caption("CPU", cpu_text, load_text),
        *draw_graph(usage.cpu_history, graph_width, height),
    ]
    memory_lines = [
        format_caption("Memory", f"{used} of {total}", requested_text),
        *draw_graph(usage.memory_history, graph_width, height, warns_when_high=True),
    ]
    return [
        [*left, (_GRAPH_GAP, ""), *right]
        for left, right in zip(cpu_lines, memory_lines, strict=True)
    ]


def _format_requested_memory(node: NodeView) -> StyledLine:
    return make_line(node.format_memory_usage())


def _format_gpu_usage(node: NodeView) -> StyledLine:
    return make_line(node.format_gpu_usage(), "error" if node.gpu_error else "")


def _format_gpu(gpu_id: str, subjob_id: str | None) -> StyledLine:
    marker = ("● ", "primary") if subjob_id else ("○ ", "muted")
    holder = make_line(subjob_id) if subjob_id else make_line("free", "muted")
    return [marker, *make_line(gpu_id), ("  ", ""), *holder]


def _format_load(node: NodeView) -> StyledLine:
    return make_line(None if node.load_average is None else f"{node.load_average:.1f}")


def _format_failure_count(node: NodeView) -> StyledLine:
    return make_line(len(node.recent_failures) or None, "error")


def _format_queue_names(node: NodeView) -> StyledLine:
    return make_line(",".join(node.queue_names), "muted")


def _format_reason(node: NodeView) -> StyledLine:
    """Return the node's error and why it is drained, each with its cause first."""
    cause = node.drain_reason.partition(": ")[2] if node.is_drain_automatic else node.drain_reason
    drain_reason = make_line(f"‖ {cause}" if cause else None, "accent")
    return formatting.join_parts([make_line(node.reason or None, "error"), drain_reason])
