"""Validation of the editor's buffer, and look-up of the resulting diagnostics."""

import re
from bisect import bisect_left
from collections import Counter
from pathlib import Path

from gridtui.client import file_validation
from gridtui.client.file_validation import FileKind
from gridtui.client.job_files import parse_job_file_at
from gridtui.config.schema import ConfigFile
from gridtui.console.preference_validation import check_preferences
from gridtui.console.screens.editor.templates import detect_new_file_kind
from gridtui.console.text.buffer import TextBuffer, TextPosition
from gridtui.console.text.decoded_line import DecodedLine
from gridtui.console.text.order_skeleton import skip_to_empty_class
from gridtui.core.schedules.calendar import BusinessCalendar
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.placement import PlacementChecker
from gridtui.formats.placement.model import LineKind

MAX_LIVE_CHECK_BYTES = 32 * 1024
"""Beyond this size, only a placement, whose parser is incremental, is checked while typing."""
_TOML_CONTENT_PATTERN = re.compile(rb"^[ \t]*[^\s#]", re.M)


def get_diagnostic_row(diagnostic: Diagnostic) -> int:
    """Return the zero-based row of `diagnostic`, or -1 if it applies to the whole file."""
    return (diagnostic.line or 0) - 1


class BufferAnalysis:
    """The file kind and the diagnostics of a buffer, recomputed on request after an edit."""

    def __init__(self, path: Path, buffer: TextBuffer) -> None:
        self._path = str(path)
        self._buffer = buffer
        self.file_kind = self._empty_file_kind = detect_new_file_kind(path)
        self.placement_checker = (
            PlacementChecker() if self.file_kind is FileKind.PLACEMENT else None
        )
        self.diagnostics: list[Diagnostic] = []
        """Sorted by line."""
        self.error_count = 0
        self.calendar: BusinessCalendar | None = None
        """The calendar of a valid job file with a schedule."""
        self.configured_nodes: frozenset[str] = frozenset()
        self._checked_revision = 0

    @property
    def is_stale(self) -> bool:
        return self._checked_revision != self._buffer.revision

    @property
    def is_checked_live(self) -> bool:
        """Whether the buffer can be validated after each edit without delaying the next key."""
        return bool(self.placement_checker) or self._buffer.size_bytes <= MAX_LIVE_CHECK_BYTES

    def configure_placement(self, delimiter: bytes, configured_nodes: frozenset[str]) -> None:
        """Set the delimiter of a placement's info values, and the nodes to compare names with."""
        self.configured_nodes = configured_nodes
        self.placement_checker = PlacementChecker(delimiter, configured_nodes)
        self._checked_revision = 0

    def update_diagnostics(self) -> None:
        """Validate the buffer if it has changed since the last validation."""
        if not self.is_stale:
            return
        self._checked_revision = self._buffer.revision
        if self.placement_checker:
            self.diagnostics = self.placement_checker.check_lines(self._buffer.get_file_lines())
        else:
            data = b"".join(self._buffer.lines)
            self.file_kind = file_validation.detect_file_kind(self._path, data)
            if self.file_kind is FileKind.CONFIG and not _TOML_CONTENT_PATTERN.search(data):
                self.file_kind = self._empty_file_kind
            diagnostics = file_validation.validate_file(self.file_kind, data, self._path)
            if self.file_kind is FileKind.CONFIG and (file := ConfigFile(self._path, data)).console:
                diagnostics += check_preferences(file)
            self.diagnostics = sorted(diagnostics, key=get_diagnostic_row)
            is_job_file = self.file_kind is FileKind.JOB
            job_file = parse_job_file_at(data, self._path)[0] if is_job_file else None
            self.calendar = job_file.schedule.calendar if job_file and job_file.schedule else None
        self.error_count = [diagnostic.severity for diagnostic in self.diagnostics].count(
            Severity.ERROR
        )

    def get_diagnostic_indexes(self, row: int) -> range:
        """Return the indexes in `diagnostics` of the entries for `row`.

        If there are none, the range is empty and starts at the next diagnostic.
        """
        start = bisect_left(self.diagnostics, row, key=get_diagnostic_row)
        return range(start, bisect_left(self.diagnostics, row + 1, start, key=get_diagnostic_row))

    def get_row_diagnostics(self, row: int) -> list[Diagnostic]:
        return [self.diagnostics[index] for index in self.get_diagnostic_indexes(row)]

    def get_diagnostic_position(self, diagnostic: Diagnostic) -> TextPosition:
        row = max(0, min(get_diagnostic_row(diagnostic), self._buffer.end_position.row))
        start, _ = get_diagnostic_byte_range(self._buffer.get_line(row), diagnostic)
        if self.file_kind is FileKind.FLOW:
            # Latin-1 has one character for each byte.
            start = skip_to_empty_class(self._buffer.get_line(row).decode("latin-1"), start)
        return TextPosition(row, start)

    def collect_fixes(self) -> dict[int, bytes]:
        """Return the replacement line of the first automatic fix of each row, by row."""
        diagnostics = reversed(self.diagnostics)
        return {get_diagnostic_row(item): item.fix for item in diagnostics if item.fix is not None}

    def count_preferred_nodes(self) -> Counter[str]:
        """Count a placement's data lines by their first node, or "*" for the node group."""
        if not self.placement_checker:
            return Counter()
        return Counter(
            "*" if line.uses_group else line.nodes[0]
            for line in self.placement_checker.lines
            if line.kind is LineKind.DATA and (line.uses_group or line.nodes)
        )


def get_diagnostic_byte_range(line: bytes, diagnostic: Diagnostic) -> tuple[int, int]:
    """Return the start and end offsets in `line` of the text that `diagnostic` refers to.

    A diagnostic's columns count UTF-8 characters, whatever the display encoding.
    """
    decoded = DecodedLine(line, "utf-8")
    start = (diagnostic.column or 1) - 1
    return decoded.index_to_offset(start), decoded.index_to_offset(start + diagnostic.length)
