"""The layout of one row of the editor's text, with its highlighting, selection and cursor."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from gridtui.console.screens.editor.analysis import get_diagnostic_byte_range
from gridtui.console.text import syntax
from gridtui.console.text.decoded_line import DecodedLine, count_cells, to_display_text
from gridtui.console.text.formatting import StyledLine
from gridtui.console.text.search import SearchQuery
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.text import strip_line_ending

_MAX_HIGHLIGHTED_LENGTH = 12_000
"""A line is tokenized from its start, so text beyond this index is not highlighted."""
_MAX_UNDERLINED_DIAGNOSTICS = 20


class TextRowSpec(NamedTuple):
    """Everything that determines how one row of text is drawn. It is also the row's cache key."""

    raw_line: bytes
    encoding: str
    left_column: int
    width: int
    cursor_offset: int | None
    selection_offsets: tuple[int, int] | None
    """Start and end byte offsets. An end beyond the line's text includes the line ending."""
    grammar: str = "plain"
    diagnostics: tuple[Diagnostic, ...] = ()
    search_query: SearchQuery = SearchQuery()
    completion_hint: str = ""
    background_style_name: str = ""
    """The base style, to which all other styles are added."""

    def draw_line(self) -> StyledLine:
        """Return the visible part of the row, with highlighting, selection and cursor."""
        decoded = DecodedLine(strip_line_ending(self.raw_line), self.encoding)
        first = decoded.cell_to_index(self.left_column)
        # Twice the width leaves space for combining marks, which occupy no cell.
        stop = first + self.width * (1 if decoded.text.isascii() else 2)
        text = decoded.text[first:stop]
        hidden_cells = self.left_column - decoded.index_to_cell(first) if self.left_column else 0
        if hidden_cells and not text:
            return [(" " * self.width, self.background_style_name)]
        if hidden_cells:
            text = " " + text[1:]  # The right half of a wide character.
        text += self.completion_hint or " "
        is_truncated = decoded.cell_to_index(self.left_column + self.width) < len(decoded.text)
        if is_truncated:
            text = text[: max(0, decoded.cell_to_index(self.left_column + self.width - 1) - first)]

        style_names = [self.background_style_name] * len(text)
        for start, end, style_name in self._iter_style_spans(decoded, first, stop):
            for index in range(max(0, start - first), min(len(text), end - first)):
                style_names[index] += " " + style_name
        line: StyledLine = []
        span_start = 0
        for style_name, run in groupby(style_names):
            length = len(list(run))
            line.append((to_display_text(text[span_start : span_start + length]), style_name))
            span_start += length
        padding = ("›" if is_truncated else "").rjust(self.width - count_cells(text))
        return [*line, (padding, f"{self.background_style_name} faint")]

    def _iter_style_spans(
        self, decoded: DecodedLine, first: int, stop: int
    ) -> Iterator[syntax.TokenSpan]:
        """Yield (start index, end index, style name) spans, from the lowest layer to the top."""
        highlight_stop = stop if first < _MAX_HIGHLIGHTED_LENGTH else 0
        for start, end, token_type in syntax.tokenize_line(
            self.grammar, decoded.text, highlight_stop
        ):
            yield start, end, syntax.TOKEN_STYLE_NAMES[token_type]
        length = len(decoded.text)
        yield length, length + len(self.completion_hint), "faint"
        # Locating a diagnostic decodes the whole line, and one line may have thousands.
        nearest = heapq.nsmallest(
            _MAX_UNDERLINED_DIAGNOSTICS,
            self.diagnostics,
            key=lambda item: abs((item.column or 0) - (first + stop) // 2),
        )
        for diagnostic in sorted(nearest, key=lambda item: item.severity is Severity.ERROR):
            if diagnostic.column:
                byte_range = get_diagnostic_byte_range(decoded.raw_line, diagnostic)
                start, end = map(decoded.offset_to_index, byte_range)
                yield start, max(end, start + 1), f"{diagnostic.severity} underline"
        query_length = len(self.search_query.text)
        search_range = max(0, first - query_length), stop + query_length
        for start in self.search_query.find_match_indexes(decoded.text, *search_range):
            yield start, start + query_length, "match"
        if self.selection_offsets:
            start, end = self.selection_offsets
            end_index = decoded.offset_to_index(end) + (end > len(decoded.raw_line))
            yield decoded.offset_to_index(start), end_index, "selection"
        if self.cursor_offset is not None:
            index = decoded.offset_to_index(self.cursor_offset)
            yield index, decoded.get_adjacent_index(index, 1), "caret"
