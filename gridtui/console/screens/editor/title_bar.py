"""The editor's top row."""

from pathlib import Path

from gridtui.console.screens.editor.analysis import BufferAnalysis
from gridtui.console.text import formatting
from gridtui.console.text.edit_session import EditSession
from gridtui.console.text.formatting import StyledLine
from gridtui.console.widgets.canvas import Canvas
from gridtui.formats.text import escape_to_single_line, format_count


class EditorTitleBar(Canvas):
    """The editor's top row: file name, status, diagnostic counts, encoding and cursor position."""

    DEFAULT_CSS = "EditorTitleBar { height: 1; }"

    def __init__(self, path: Path, session: EditSession, analysis: BufferAnalysis) -> None:
        super().__init__()
        self._file_name = escape_to_single_line(path.name)
        self._session = session
        self._analysis = analysis
        self.status_text = ""
        """Shown after the file name while there are no unsaved edits."""

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        session = self._session
        row, offset = session.cursor
        location = f"{row + 1}:{session.decode_line(row).offset_to_index(offset) + 1}"
        encoding = f"  {self._format_encoding(width)}", "muted"
        right = [*self._format_diagnostic_counts(), encoding, (f"{location:>9} ", "")]
        status = f"  {self.status_text}", "muted"
        if session.is_mark_active:
            status = "  selecting", "accent"
        elif session.buffer.is_dirty:
            status = "  ● modified", "warning"

        name_width = width - formatting.measure_width([status, *right]) - 2
        name = (f" {formatting.truncate_middle(self._file_name, max(8, name_width))}", "bold")
        return [formatting.add_style(formatting.justify_line([name, status], right, width), "bar")]

    def _format_diagnostic_counts(self) -> StyledLine:
        if self._analysis.is_stale and not self._analysis.is_checked_live:
            return [("  checked on save", "warning")]
        error_count = self._analysis.error_count
        counts = {"error": error_count, "warning": len(self._analysis.diagnostics) - error_count}
        spans: StyledLine = [
            (f"  {formatting.SEVERITY_GLYPHS[severity]} {format_count(count, severity)}", severity)
            for severity, count in counts.items()
            if count
        ]
        return spans or [("  ✔ valid", "success")]

    def _format_encoding(self, width: int) -> str:
        session = self._session
        encoding = session.encoding.upper().replace("_", "-")
        if width <= 100:
            return encoding
        is_crlf = session.buffer.get_line_ending(session.cursor.row) == b"\r\n"
        return f"{encoding} · {'CRLF' if is_crlf else 'LF'}"
