"""Rendering of program output into styled rows, and scrolling over those rows.

Colour (SGR) codes, carriage returns and a few other controls are interpreted as a terminal would
interpret them. All other control characters are escaped.
"""

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import groupby, islice, takewhile
from typing import NamedTuple

from rich.cells import cell_len, chop_cells
from rich.style import Style
lazy from rich.ansi import AnsiDecoder

from gridtui.console.text.formatting import StyledLine
from gridtui.console.widgets.output.file_window import LINE_SEGMENT_BYTES, FileWindow
from gridtui.formats.text import escape_unprintable

type TextStyle = str | Style

SGR_PATTERN = r"\x1b\[[0-9;:]{0,64}m"
_SGR_BYTES_PATTERN = re.compile(SGR_PATTERN.encode())
_RESET_CODES = {b"\x1b[0m", b"\x1b[m"}
_SCAN_BLOCK_BYTES = 16 * 1024
_MAX_CODE_BYTES = 67
_MAX_CODE_COUNT = 64


@lru_cache(512)
def apply_sgr_code(style: TextStyle, code: str) -> TextStyle:
    """Return `style` as modified by the ANSI colour sequence `code`."""
    decoder = AnsiDecoder()
    decoder.style = style if isinstance(style, Style) else Style.null()
    decoder.decode_line(code)
    return decoder.style or ""


def compute_style_at_offset(
    style: TextStyle, window: FileWindow, start_offset: int, end_offset: int
) -> TextStyle:
    """Return the style in effect at `end_offset`, given `style` at `start_offset`.

    Only the last occurrence of each SGR code matters, so the scan runs backward. Blocks are aligned
    to file offsets, so that their cached codes stay valid when the window moves.
    """
    latest_codes: dict[bytes, None] = {}
    while (
        end_offset > start_offset
        and len(latest_codes) < _MAX_CODE_COUNT
        and _RESET_CODES.isdisjoint(latest_codes)
    ):
        block_offset = max(start_offset, (end_offset - 1) // _SCAN_BLOCK_BYTES * _SCAN_BLOCK_BYTES)
        left = block_offset - window.start_offset
        right = end_offset - window.start_offset
        if window.data.find(b"\x1b", left, right) >= 0:
            block = window.data[left : right + _MAX_CODE_BYTES]
            latest_codes |= _find_sgr_codes(block, right - left)
        end_offset = block_offset
    codes = [code.decode() for code in islice(latest_codes, _MAX_CODE_COUNT)]
    return reduce(apply_sgr_code, reversed(codes), style)


@lru_cache(512)
def _find_sgr_codes(data: bytes, size_bytes: int) -> dict[bytes, None]:
    """Return the distinct SGR codes that start in `data[:size_bytes]`, last first."""
    next_escape = data.find(b"\x1b", size_bytes)
    end = len(data) if next_escape < 0 else next_escape
    return dict.fromkeys(reversed(_SGR_BYTES_PATTERN.findall(data, 0, end)))


# Interpreted: SGR, erase line, show or hide cursor, ASCII charset, CR, backspace and tab.
_CONTROL_PATTERN = re.compile(rf"({SGR_PATTERN}|\x1b\[[012]?K|\x1b\[\?25[hl]|\x1b\(B|[\r\x08\t])")
_MATCH_STYLE = "warning reverse"


class RenderOptions(NamedTuple):
    """How an output pane displays text: encoding, wrapping, colour and the search highlight."""

    encoding: str = "utf-8"
    wrap_lines: bool = False
    use_colour: bool = True
    search_text: str = ""


@lru_cache(512)
def render_output_line(
    raw_line: bytes, width: int, options: RenderOptions, initial_style: TextStyle = ""
) -> list[StyledLine]:
    """Render one line of output as rows of `width` cells, or as one row if wrapping is off.

    `raw_line` must not exceed 2 * LINE_SEGMENT_BYTES.
    """
    text = _decode_line(raw_line, options.encoding)
    cells = _interpret_controls(text, options.use_colour, initial_style)
    plain_text = "".join(character for character, _ in cells)
    if options.search_text:
        for match in re.finditer(re.escape(options.search_text), plain_text, re.IGNORECASE):
            cells[match.start() : match.end()] = [(char, _MATCH_STYLE) for char in match[0]]
    rows: list[StyledLine] = []
    index = 0
    needs_wrapping = options.wrap_lines and cell_len(plain_text) > width
    parts = chop_cells(plain_text, width) if needs_wrapping else [plain_text]
    for part in parts:
        runs = groupby(cells[index : index + len(part)], lambda cell: cell[1])
        rows.append([("".join(character for character, _ in run), style) for style, run in runs])
        index += len(part)
    return rows


def trim_overwritten_prefix(raw_line: bytes) -> bytes:
    """Return the end of a long line that was redrawn with CR, such as a progress bar.

    Only the last few redraws are visible. A short line is returned unchanged.
    """
    if len(raw_line) <= 2 * LINE_SEGMENT_BYTES:
        return raw_line
    tail = raw_line[-2 * LINE_SEGMENT_BYTES :]
    return tail[tail.find(b"\r") + 1 :]


def _decode_line(raw_line: bytes, encoding: str) -> str:
    # The last character of an unterminated line may be incomplete.
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return decoder.decode(raw_line, final=raw_line.endswith(b"\n")).removesuffix("\n")


def _interpret_controls(text: str, use_colour: bool, style: TextStyle) -> StyledLine:
    """Apply the control sequences in `text`, and return one span per resulting character."""
    cells: StyledLine = []
    column = 0
    for index, part in enumerate(_CONTROL_PATTERN.split(text)):
        if part == "\t":
            part = " " * (8 - column % 8)
        elif index % 2:
            if part in "\r\x08":
                column = 0 if part == "\r" else max(0, column - 1)
            elif part.endswith("K"):
                cells = cells[:column] if part[2] in "0K" else [(" ", "")] * column
            elif part.endswith("m") and use_colour:
                style = apply_sgr_code(style, part)
            continue
        new_cells = [(character, style) for character in escape_unprintable(part)]
        cells[column : column + len(new_cells)] = new_cells
        column += len(new_cells)
    return cells


def drop_leading_characters(line: StyledLine, count: int) -> StyledLine:
    """Return `line` without its first `count` characters."""
    remaining: StyledLine = []
    for text, style in line:
        if count < len(text):
            remaining.append((text[max(count, 0) :], style))
        count -= len(text)
    return remaining


def compute_match_scroll_column(lines: list[StyledLine], width: int) -> int:
    """Return the horizontal scroll, in characters, that makes the first search match visible."""
    for line in lines:
        prefix = "".join(text for text, _ in takewhile(lambda span: span[1] != _MATCH_STYLE, line))
        if any(style == _MATCH_STYLE for _, style in line):
            return 0 if cell_len(prefix) < width * 3 // 4 else len(prefix) - width // 4
    return 0


class ScrollPosition(NamedTuple):
    """A displayed row of an output file: a line, and a row within that line if it wraps."""

    byte_offset: int
    """The file offset of any byte of the line."""
    wrapped_row: int = 0
    """The index of the row within the wrapped line."""


class Viewport(NamedTuple):
    """A `width` by `height` view of a FileWindow, which renders rows and computes scrolling."""

    window: FileWindow
    width: int
    height: int
    options: RenderOptions

    def render_rows(self, top: ScrollPosition) -> list[tuple[ScrollPosition, StyledLine]]:
        """Return the position and the contents of each visible row, starting at `top`."""
        rows = self._iter_rows_from(top, carry_style=self.options.use_colour)
        return list(islice(rows, self.height))

    def get_bottom_position(self) -> ScrollPosition:
        """Return the top position at which the window's last row is at the bottom."""
        return self.move_position(ScrollPosition(self.window.end_offset), -self.height)

    def move_position(self, top: ScrollPosition, row_delta: int) -> ScrollPosition:
        """Return the position `row_delta` rows below `top`, clamped to the window."""
        if row_delta >= 0:
            rows = islice(self._iter_rows_from(top), row_delta + 1)
            positions = [position for position, _ in rows]
        else:
            positions = list(islice(self._iter_positions_before(top), -row_delta))
        return positions[-1] if positions else top

    def get_position_for_offset(self, offset: int, top: ScrollPosition | None) -> ScrollPosition:
        """Return a top position that shows `offset`: `top` if it does, otherwise `offset`."""
        top = top or self.get_bottom_position()
        last = self.move_position(top, self.height - 1)
        return top if top.byte_offset <= offset < last.byte_offset else ScrollPosition(offset)

    def _render_line(self, raw_line: bytes, style: TextStyle = "") -> list[StyledLine]:
        visible_part = trim_overwritten_prefix(raw_line)
        return render_output_line(visible_part, max(self.width, 2), self.options, style)

    def _iter_rows_from(
        self, top: ScrollPosition, *, carry_style: bool = False
    ) -> Iterator[tuple[ScrollPosition, StyledLine]]:
        """Yield the position and the contents of each row from `top` onward.

        `carry_style` applies the style left by earlier lines, which only drawn rows need.
        """
        style: TextStyle = ""
        style_offset = self.window.start_offset
        for offset, raw_line in self.window.iter_lines_from(top.byte_offset):
            if carry_style:
                visible_offset = offset + len(raw_line) - len(trim_overwritten_prefix(raw_line))
                style = compute_style_at_offset(style, self.window, style_offset, visible_offset)
                style_offset = visible_offset
            rows = self._render_line(raw_line, style)
            first = min(top.wrapped_row, len(rows) - 1) if offset == top.byte_offset else 0
            for row in range(first, len(rows)):
                yield ScrollPosition(offset, row), rows[row]

    def _iter_positions_before(self, top: ScrollPosition) -> Iterator[ScrollPosition]:
        start_offset, _ = next(self.window.iter_lines_from(top.byte_offset), (top.byte_offset, b""))
        yield from (ScrollPosition(start_offset, row) for row in reversed(range(top.wrapped_row)))
        for offset, raw_line in self.window.iter_lines_before(start_offset):
            for row in reversed(range(len(self._render_line(raw_line)))):
                yield ScrollPosition(offset, row)
