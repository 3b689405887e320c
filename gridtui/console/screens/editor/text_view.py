"""The editor's main text area, and node name completion for placements."""

from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.geometry import Region

from gridtui.console.actions import TEXT_EDITING_ACTIONS, TEXT_ROW_ACTIONS, build_bindings
from gridtui.console.screens.editor.analysis import BufferAnalysis
from gridtui.console.screens.editor.text_row import TextRowSpec
from gridtui.console.text.buffer import TextPosition
from gridtui.console.text.edit_session import EditSession
from gridtui.console.text.formatting import SEVERITY_GLYPHS, StyledLine, StyledSpan
from gridtui.console.text.search import SearchQuery
from gridtui.console.widgets.panel import ScrollablePanel
from gridtui.console.widgets.text_field import TextField
from gridtui.formats.diagnostics import has_errors
from gridtui.formats.nodesets import get_natural_sort_key


class NodeNameCompleter:
    """Completes the node name at the cursor from the placement and the configuration."""

    def __init__(self, session: EditSession, analysis: BufferAnalysis) -> None:
        self._session = session
        self._analysis = analysis
        self._candidates: list[str] = []
        self._last_completion: tuple[TextPosition, int] | None = None
        """The cursor and the buffer revision after the last completion."""

    def get_hint(self) -> str:
        """Return the text that completion would append at the end of the line, or ""."""
        row, offset = self._session.cursor
        prefix = self._get_name_prefix()
        if not prefix or offset < len(self._session.buffer.get_line(row)):
            return ""
        checker = self._analysis.placement_checker
        is_used_elsewhere = checker and checker.node_usage.line_counts[prefix] > 1
        if is_used_elsewhere or prefix in self._analysis.configured_nodes:
            return ""
        candidate = next(iter(self._find_candidates(prefix)), "")
        return candidate[len(prefix) :] if candidate.startswith(prefix) else ""

    def insert_completion(self) -> None:
        """Complete the node name at the cursor. Repeated calls cycle through the candidates."""
        session = self._session
        prefix = self._get_name_prefix()
        if prefix is None:
            return
        if self._last_completion != (session.cursor, session.buffer.revision):
            self._candidates = self._find_candidates(prefix)
        if self._candidates:
            self._candidates.append(self._candidates.pop(0))
            row, offset = session.cursor
            session.anchor = TextPosition(row, offset - len(prefix))
            session.insert_bytes(self._candidates[-1].encode(), undo_group="completion")
            self._last_completion = session.cursor, session.buffer.revision

    def _get_name_prefix(self) -> str | None:
        """Return the partial node name before the cursor, or None outside a node field."""
        checker = self._analysis.placement_checker
        row, offset = self._session.cursor
        head = self._session.buffer.get_line(row)[:offset]
        if not checker or b";" in head or head.startswith(b"#") or not head.isascii():
            return None
        if head.lstrip().startswith(b"*") and b"=" in head:
            head = head.partition(b"=")[2]
        elif head.count(b",") < (3 if checker.format and checker.format.is_prioritized else 1):
            return None
        return head.rpartition(b",")[2].lstrip().decode()

    def _find_candidates(self, prefix: str) -> list[str]:
        checker = self._analysis.placement_checker
        row = self._session.cursor.row
        if not checker or row >= len(checker.lines):
            return []
        known_names = checker.node_usage.line_counts.keys() | self._analysis.configured_nodes
        names = known_names.difference(
            checker.lines[row].nodes,
            checker.node_checker.misspelled_names,
            checker.node_checker.misplaced_names,
        )
        matches = (name for name in names if name.lower().startswith(prefix.lower()))
        return sorted(matches, key=get_natural_sort_key)


class TextView(TextField, ScrollablePanel):
    """The editor's multi-line text area, with line numbers and diagnostic markers in a gutter."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "",
        f"{TEXT_ROW_ACTIONS} new_line complete mark {TEXT_EDITING_ACTIONS}",
        prefix="editor.",
        priority=False,
    )

    def __init__(self, session: EditSession, analysis: BufferAnalysis) -> None:
        super().__init__(session)
        self.analysis = analysis
        self.highlighted_query = SearchQuery()
        """The search query whose matches are highlighted."""
        self._completer = NodeNameCompleter(session, analysis)
        self._completion_hint = ""
        self._drawn_rows: dict[TextRowSpec, StyledLine] = {}

    @property
    def text_region(self) -> Region:
        return self.size.region.shrink((1, 2, 1, self._line_number_width + 5))

    @property
    def _line_number_width(self) -> int:
        return max(3, len(str(len(self.edit_session.buffer.lines))))

    def scroll_to_cursor(self) -> None:
        session = self.edit_session
        height = self.text_region.height
        row_count = len(session.buffer.lines)
        if height and session.cursor.row not in self.update_visible_range(row_count, height):
            self.top_row = session.cursor.row - height // 2
            self.update_visible_range(row_count, height)
        super().scroll_to_cursor()
        is_typing = session.buffer.is_dirty and session.anchor == session.cursor
        self._completion_hint = self._completer.get_hint() if is_typing else ""

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        previous_cache = self._drawn_rows
        self._drawn_rows = {}
        number_width = self._line_number_width
        lines = []
        for row in self.update_visible_range(len(self.edit_session.buffer.lines), height):
            row_spec = self._build_row_spec(row, max(1, width - number_width - 3))
            line = self._drawn_rows[row_spec] = previous_cache.get(row_spec) or row_spec.draw_line()
            lines.append([_format_gutter(row_spec, f"{row + 1:>{number_width}}"), *line])
        return lines

    def _build_row_spec(self, row: int, width: int) -> TextRowSpec:
        """Collect the text, cursor, selection and diagnostics needed to render `row`."""
        session = self.edit_session
        raw_line = session.buffer.lines[row]
        start, end = session.selection
        selection_offsets = None
        if start != end and start.row <= row <= end.row:
            selection_offsets = (
                start.byte_offset if row == start.row else 0,
                end.byte_offset if row == end.row else len(raw_line),
            )
        is_current = row == session.cursor.row
        has_cursor = is_current and self.screen.focused is self
        checker = self.analysis.placement_checker
        is_prioritized = checker and checker.format and checker.format.is_prioritized
        return TextRowSpec(
            raw_line=raw_line,
            encoding=session.encoding,
            left_column=self.left_column,
            width=width,
            cursor_offset=session.cursor.byte_offset if has_cursor else None,
            selection_offsets=selection_offsets,
            grammar="prioritized" if is_prioritized else self.analysis.file_kind,
            diagnostics=tuple(self.analysis.get_row_diagnostics(row)),
            search_query=self.highlighted_query,
            completion_hint=self._completion_hint if is_current else "",
            background_style_name="current" if is_current else "",
        )

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if event.x == self.size.width - 1:
            event.prevent_default()
            fraction = (event.y - 1) / max(1, self.text_region.height - 1)
            row = round(fraction * self.edit_session.buffer.end_position.row)
            self.edit_session.jump_to_position(TextPosition(row, 0))

    def action_rows(self, row_delta: int, extend_selection: bool) -> None:
        self.edit_session.move_cursor_by_rows(row_delta, extend_selection)

    def action_pages(self, page_delta: int, extend_selection: bool) -> None:
        row_delta = page_delta * max(1, self.text_region.height - 1)
        self.edit_session.move_cursor_by_rows(row_delta, extend_selection)
        self.top_row += row_delta

    def action_new_line(self) -> None:
        self.edit_session.insert_text("\n")

    def action_complete(self) -> None:
        if self.analysis.placement_checker:
            self._completer.insert_completion()
        else:
            self.edit_session.insert_text("    ")

    def action_mark(self) -> None:
        was_active = self.edit_session.is_mark_active
        self.edit_session.jump_to_position(self.edit_session.cursor)
        self.edit_session.is_mark_active = not was_active


def _format_gutter(row_spec: TextRowSpec, line_number: str) -> StyledSpan:
    label = f"{line_number} {'‹' if row_spec.left_column and row_spec.raw_line else ' '}"
    if row_spec.diagnostics:
        severity = "error" if has_errors(row_spec.diagnostics) else "warning"
        return SEVERITY_GLYPHS[severity] + label, f"{row_spec.background_style_name} {severity}"
    return f" {label}", row_spec.background_style_name or "faint"
