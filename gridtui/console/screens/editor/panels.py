"""The editor's side panels: diagnostics, placement limits and subjobs per node."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType

from gridtui.console.actions import build_bindings
from gridtui.console.screens.editor.analysis import BufferAnalysis, get_diagnostic_row
from gridtui.console.text import formatting
from gridtui.console.text.buffer import TextBuffer
from gridtui.console.text.decoded_line import to_display_text
from gridtui.console.text.edit_session import EditSession
from gridtui.console.text.formatting import StyledLine, StyledSpan, format_bar, justify_line
from gridtui.console.widgets.panel import Panel, ScrollablePanel
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.nodesets import get_natural_sort_key
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES, MAX_PLACEMENT_NODES
from gridtui.formats.text import decode_losslessly

_LOCATION_WIDTH = 8
_INDENT = " " * (_LOCATION_WIDTH + 3)


class DiagnosticsPanel(ScrollablePanel, can_focus=True):
    """The list of diagnostics, whose selected entry and the text cursor follow each other."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "problems_edit", "problems_down problems_up", prefix="editor.", priority=False
    )

    def __init__(self, session: EditSession, analysis: BufferAnalysis) -> None:
        super().__init__("Problems")
        self._session = session
        self._analysis = analysis
        self._selected_index: int | None = None
        self._index_by_row: list[int] = []
        """The index of the diagnostic drawn on each row of the panel."""

    @property
    def current_diagnostic(self) -> Diagnostic | None:
        """The selected diagnostic, which is on the cursor's row, or None."""
        diagnostics = self._analysis.diagnostics
        index = self._selected_index
        return diagnostics[index] if index is not None and index < len(diagnostics) else None

    def jump_to_adjacent_diagnostic(self, direction: int) -> None:
        """Move the cursor to the next (`direction` 1) or previous (-1) diagnostic."""
        if diagnostics := self._analysis.diagnostics:
            next_index = self._analysis.get_diagnostic_indexes(self._session.cursor.row).start
            nearest = next_index if direction > 0 else next_index - 1
            index = nearest if self._selected_index is None else self._selected_index + direction
            self._jump_to_diagnostic(index % len(diagnostics))

    def jump_to_first_error(self) -> None:
        severities = [diagnostic.severity for diagnostic in self._analysis.diagnostics]
        self._jump_to_diagnostic(severities.index(Severity.ERROR))

    def _jump_to_diagnostic(self, index: int) -> None:
        self._selected_index = index
        diagnostic = self._analysis.diagnostics[index]
        self._session.jump_to_position(self._analysis.get_diagnostic_position(diagnostic))

    def sync_with_cursor(self) -> None:
        """Select a diagnostic on the cursor's row, if there is one, and scroll it into view."""
        diagnostics = self._analysis.diagnostics
        row = self._session.cursor.row
        last_row = self._session.buffer.end_position.row
        index = self._selected_index
        if (
            index is None
            or index >= len(diagnostics)
            or max(0, min(get_diagnostic_row(diagnostics[index]), last_row)) != row
        ):
            index = min(self._analysis.get_diagnostic_indexes(row), default=None)
            self._selected_index = index

        if index is not None:
            width, height = self.size
            first_index = self._find_first_index(index, width - 4, height - 2)
            self.top_row = max(first_index, min(self.top_row, index))

    def count_rows(self, width: int, max_count: int) -> int:
        """Return the rows that all diagnostics need at `width` cells, up to `max_count`."""
        rows = (
            row
            for index in range(len(self._analysis.diagnostics))
            for row in self._format_diagnostic(index, width)
        )
        return len(list(islice(rows, max_count)))

    def _find_first_index(self, last_index: int, width: int, height: int) -> int:
        """Return the first of the diagnostics that fit in `height` rows, ending at `last_index`."""
        for index in range(last_index, -1, -1):
            height -= len(self._format_diagnostic(index, width))
            if height < 0:
                return min(index + 1, last_index)
        return 0

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        diagnostic_count = len(self._analysis.diagnostics)
        last_page_count = diagnostic_count - self._find_first_index(
            diagnostic_count - 1, width, height
        )
        first_index = self.update_visible_range(diagnostic_count, last_page_count).start
        lines: list[StyledLine] = []
        self._index_by_row = []
        for index in range(first_index, diagnostic_count):
            if len(lines) >= height:
                break
            rows = self._format_diagnostic(index, width)
            lines += rows
            self._index_by_row += [index] * len(rows)
        if self._analysis.is_stale and not self._analysis.is_checked_live:
            return lines
        return lines or [[("✔ ", "success"), ("No problems", "muted")]]

    def _format_diagnostic(self, index: int, width: int) -> list[StyledLine]:
        """Return the wrapped message of the diagnostic at `index`, and its fix if selected."""
        diagnostic = self._analysis.diagnostics[index]
        location = ":".join(str(part) for part in (diagnostic.line, diagnostic.column) if part)
        marker = f"{formatting.SEVERITY_GLYPHS[diagnostic.severity]} ", diagnostic.severity
        prefix = [marker, (f"{location or 'file':<{_LOCATION_WIDTH}} ", "muted")]
        message = to_display_text(diagnostic.message)
        suffix: StyledLine = [(f" {diagnostic.code}", "faint")] if width > 120 else []
        if diagnostic.fix is not None:
            suffix.append(("  fix", "success"))
        message_width = max(10, width - len(_INDENT) - formatting.measure_width(suffix))
        first, *rest = formatting.wrap_text(message, message_width)
        lines = [justify_line([*prefix, (first, "")], suffix, width)]
        lines += ([(_INDENT + part, "")] for part in rest)
        if index != self._selected_index:
            return lines
        if diagnostic.fix is not None:
            preview = self._format_fix_preview(diagnostic, message_width)
            lines.append([(f"{'→':>{len(_INDENT) - 1}} ", "success"), preview])
        return [
            formatting.add_style(formatting.fit_line(line, width), "unfocused-cursor")
            for line in lines
        ]

    def _format_fix_preview(self, diagnostic: Diagnostic, width: int) -> StyledSpan:
        if not diagnostic.fix:
            return "an empty line", "muted"
        start = max(0, (diagnostic.column or 1) - width * 2 // 3)
        text = decode_losslessly(diagnostic.fix, self._session.encoding)[start : start + 2 * width]
        return ("…" if start else "") + to_display_text(text), "success"

    def on_resize(self) -> None:
        self.sync_with_cursor()
        self.redraw()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if 0 < event.y <= len(self._index_by_row):
            self._jump_to_diagnostic(self._index_by_row[event.y - 1])


class _Gauge(NamedTuple):
    label: str
    value: int
    limit: int
    format_value: Callable[[int], str] = "{:,}".format

    def format_usage(self) -> StyledLine:
        return [
            (self.format_value(self.value), Severity.ERROR if self.value > self.limit else "bold"),
            (f"/{self.format_value(self.limit)}", "muted"),
        ]

    def draw_line(self, width: int) -> StyledLine:
        style_name = "warning" if self.value > 0.9 * self.limit else "success"
        bar: StyledLine = [("✘", Severity.ERROR)]
        if self.value <= self.limit:
            bar = format_bar([(self.value, style_name)], self.limit, width - 20)
        return justify_line([(f"{self.label} ", ""), *bar], self.format_usage(), width)


class PlacementLimitsPanel(Panel):
    """Gauges of a placement's line count, size and node count against the format's limits."""

    def __init__(self, buffer: TextBuffer, analysis: BufferAnalysis) -> None:
        super().__init__("Limits")
        self._buffer = buffer
        self._analysis = analysis

    def _list_gauges(self) -> list[_Gauge]:
        buffer = self._buffer
        checker = self._analysis.placement_checker
        line_count = len(buffer.lines) - (not buffer.lines[-1])
        node_count = len(checker.node_usage.line_counts) if checker else 0
        format_bytes = partial(formatting.format_size, is_binary=True)
        return [
            _Gauge("Lines", line_count, MAX_PLACEMENT_LINES),
            _Gauge("Bytes", buffer.size_bytes, MAX_PLACEMENT_BYTES, format_value=format_bytes),
            _Gauge("Nodes", node_count, MAX_PLACEMENT_NODES),
        ]

    def format_summary(self) -> StyledLine:
        """Return the numbers on one line, for use while the panel is hidden."""
        return formatting.join_parts(
            [(f"{gauge.label} ", "muted"), *gauge.format_usage()] for gauge in self._list_gauges()
        )

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        return [gauge.draw_line(width) for gauge in self._list_gauges()]


class NodeDistributionPanel(ScrollablePanel, can_focus=True):
    """A bar chart of how many data lines of a placement list each node first."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "", "nodes_down nodes_up", prefix="editor.", priority=False
    )

    def __init__(self, analysis: BufferAnalysis) -> None:
        super().__init__("First choice")
        self._analysis = analysis
        self._counts: Counter[str] = Counter()
        self._node_names: list[str] = []

    def update_counts(self) -> None:
        """Recount and sort the nodes. If they do not all fit, those on one line go last."""
        self._counts = self._analysis.count_preferred_nodes()
        checker = self._analysis.placement_checker
        line_counts = checker.node_usage.line_counts if checker else Counter()
        # Far over the limit, a bar for each name would only slow down each keystroke.
        names = list(line_counts) if len(line_counts) <= 4 * MAX_PLACEMENT_NODES else []
        names.sort(key=get_natural_sort_key)
        if len(names) > self.size.height - 2:
            # A name used once may be half typed: list it last, so that the other rows stay still.
            names.sort(key=lambda name: line_counts[name] == 1)
        self._node_names = ["*", *names] if self._counts["*"] else names

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        names = self._node_names
        max_count = max(self._counts.values(), default=0)
        count_width = len(str(max_count))
        label_width = min(max([7, *map(len, names)]), max(1, width - count_width - 7))

        def format_node_bar(name: str) -> StyledLine:
            count = self._counts[name]
            label = formatting.truncate_middle("* group" if name == "*" else name, label_width)
            return [
                (f"{label:<{label_width}} ", "" if count else "muted"),
                *format_bar([(count, "primary")], max_count, width - label_width - count_width - 2),
                (f" {count:>{count_width}}", "" if count else "muted"),
            ]

        visible_indexes = self.update_visible_range(len(names), height)
        bars = [format_node_bar(names[index]) for index in visible_indexes]
        return bars or [[("No nodes to show", "muted")]]

    def on_resize(self) -> None:
        self.update_counts()
        self.redraw()
