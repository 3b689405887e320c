"""Frame diffing: the escape sequences that turn the displayed frame into the next one.

Only changed cells are sent. Rows that have moved vertically are scrolled by the terminal, which
takes a few bytes. Throughout this module, `displayed` is the frame that the terminal shows, and
`target` is the frame that it should show.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from operator import attrgetter, itemgetter, ne
from typing import NamedTuple

from rich.cells import cell_len
from rich.color import ColorSystem
from rich.segment import Segment

from gridtui.console.terminal.cells import (
    AMBIGUOUS_WIDTH_PATTERN,
    UNKNOWN_CELL,
    UNKNOWN_STYLE,
    Cell,
    CellRow,
    CellStyle,
    can_share_style,
    encode_style_change,
    get_row_text,
    split_into_cells,
)

_MIN_SCROLL_ROW_COUNT = 4
_SAMPLE_LENGTH = 20
_MAX_BACKSPACE_COUNT = 3
_UNKNOWN_ROW = -2
"""The cursor's row when its position is unknown. It is not adjacent to any real row."""
_CHANGED_SPAN_PATTERN = re.compile(rb"\x01(?:\x00{0,6}\x01)*+")
"""Changed cells (1), with gaps of up to 6 unchanged cells (0): shorter to rewrite than to skip."""


class _FrameRow(list[Cell]):
    """A row of a frame. It is never modified, so frames share it, and its text is cached."""

    @cached_property
    def text(self) -> str:
        return get_row_text(self)

    @cached_property
    def samples(self) -> list[tuple[int, str]]:
        """Consecutive parts of `text` with their offsets, by which a moved row is recognised."""
        text = self.text
        return [(x, text[x : x + _SAMPLE_LENGTH]) for x in range(0, len(text), _SAMPLE_LENGTH)]


def _build_unknown_row(width: int) -> _FrameRow:
    return _FrameRow([UNKNOWN_CELL] * width)


class FrameBuffer:
    """A double buffer of terminal cells that encodes the difference between successive frames."""

    def __init__(self, color_system: ColorSystem) -> None:
        self._color_system = color_system
        self._width = 0
        self._target: list[_FrameRow] = []
        self._displayed: list[_FrameRow] = []

    def resize(self, width: int, height: int) -> None:
        """Set the size in cells. A change of size discards both frames."""
        if (width, height) != (self._width, len(self._target)):
            self._width = width
            self._target = [_build_unknown_row(width)] * height
            self.invalidate()

    def invalidate(self) -> None:
        """Make the next flush send every cell, as after another program wrote to the terminal."""
        self._displayed = [_build_unknown_row(self._width)] * len(self._target)

    def write_segments(self, x: int, y: int, segments: Iterable[Segment]) -> None:
        """Write `segments` into row `y` of the next frame, starting at column `x`."""
        cells: CellRow = []
        for text, style, _ in segments:
            cells += split_into_cells(text, style, self._color_system)
        row = self._target[y] = _FrameRow(self._target[y])
        row[x : x + len(cells)] = cells
        del row[self._width :]

    def flush(self) -> str:
        """Return the terminal output that displays all writes since the previous flush."""
        displayed, target = self._displayed, self._target
        self._displayed = target[:]
        changed_rows = _find_changed_rows(displayed, target)
        if scroll := _find_scroll_command(displayed, target, changed_rows):
            displayed[scroll.start_row : scroll.end_row] = scroll.shift_rows(displayed)
            changed_rows = _find_changed_rows(displayed, target)
        runs: list[_TextRun] = []
        anchored_runs: list[_TextRun] = []
        for y in changed_rows:
            if AMBIGUOUS_WIDTH_PATTERN.search(displayed[y].text + target[y].text):
                unknown_row = _build_unknown_row(self._width)
                anchored_runs += _diff_row(y, unknown_row, _anchor_ambiguous_cells(target[y]))
            else:
                runs += _diff_row(y, displayed[y], target[y])
        # A cursor movement is shorter than a style change, so each style is selected only once.
        runs.sort(key=attrgetter("style"))
        return f"{scroll or ''}{''.join(_encode_runs(runs + anchored_runs, self._width))}"


def _find_changed_rows(displayed: list[_FrameRow], target: list[_FrameRow]) -> list[int]:
    return [y for y, differs in enumerate(map(ne, displayed, target, strict=False)) if differs]


class _ScrollCommand(NamedTuple):
    """A vertical scroll of a range of rows. `str()` returns its escape sequence."""

    start_row: int
    end_row: int
    """Exclusive."""
    row_shift: int
    """The distance in rows: positive is up, negative is down."""

    def __str__(self) -> str:
        operation = f"{self.row_shift}M" if self.row_shift > 0 else f"{-self.row_shift}L"
        top = self.start_row + 1
        return f"\x1b[{top};{self.end_row}r\x1b[{top}H\x1b[{operation}\x1b[r"

    def shift_rows(self, displayed: list[_FrameRow]) -> list[_FrameRow]:
        """Return the rows from `start_row` to `end_row` as they are after the scroll."""
        rows = displayed[self.start_row : self.end_row]
        # Terminals differ in the background colour of the exposed rows.
        exposed_rows = [_build_unknown_row(len(rows[0]))] * abs(self.row_shift)
        if self.row_shift > 0:
            return rows[self.row_shift :] + exposed_rows
        return exposed_rows + rows[: self.row_shift]


def _find_scroll_command(
    displayed: list[_FrameRow], target: list[_FrameRow], changed_rows: list[int]
) -> _ScrollCommand | None:
    """Return the most likely scroll, or None if it would not reduce the number of changed cells.

    A scroll moves whole rows, so it also displaces any panel beside the one that scrolled.
    """
    if len(changed_rows) < _MIN_SCROLL_ROW_COUNT:
        return None
    rows_by_shift = _match_moved_rows(displayed, target, changed_rows)
    if not rows_by_shift:
        return None
    shift, rows = max(rows_by_shift.items(), key=lambda item: len(item[1]))
    scroll = _ScrollCommand(rows[0] + min(shift, 0), rows[-1] + 1 + max(shift, 0), shift)
    region = slice(scroll.start_row, scroll.end_row)
    scrolled_cost = sum(_count_changed_cells(scroll.shift_rows(displayed), target[region]))
    unscrolled_costs = accumulate(_count_changed_cells(displayed[region], target[region]))
    return scroll if any(cost > scrolled_cost for cost in unscrolled_costs) else None


def _match_moved_rows(
    displayed: list[_FrameRow], target: list[_FrameRow], changed_rows: list[int]
) -> dict[int, list[int]]:
    """Return, for each vertical shift, the target row of every text sample that moved that far.

    A sample that occurs in several displayed rows is ignored.
    """
    source_rows: dict[tuple[int, str], int | None] = {}
    for y in changed_rows:
        for sample in displayed[y].samples:
            source_rows[sample] = None if sample in source_rows else y
    rows_by_shift: dict[int, list[int]] = defaultdict(list)
    for y in changed_rows:
        for source_row in map(source_rows.get, target[y].samples):
            if source_row is not None and source_row != y:
                rows_by_shift[source_row - y].append(y)
    return rows_by_shift


def _count_changed_cells(old_rows: list[_FrameRow], new_rows: list[_FrameRow]) -> Iterator[int]:
    """Yield the number of changed cells in each row."""
    for old, new in zip(old_rows, new_rows, strict=True):
        yield 0 if old == new else sum(map(ne, old, new, strict=False))


class _TextRun(NamedTuple):
    """Adjacent cells of row `y`, from column `start` up to `end`, written in one style."""

    style: CellStyle
    y: int
    start: int
    end: int
    text: str


def _anchor_ambiguous_cells(row: CellRow) -> CellRow:
    """Wrap each character of ambiguous width in absolute cursor movements.

    The rest of `row` then stays aligned, whatever width the terminal assigns to the character.
    """

    def anchor_glyph(x: int, glyph: str) -> str:
        width = cell_len(glyph)
        # tmux merges whatever follows a zero-width joiner into the same character.
        glyph = glyph.replace("\u200d", "")
        return f"{' ' * width}\x1b[{x + 1}G{glyph}\x1b[{x + width + 1}G"

    return [
        (anchor_glyph(x, glyph) if AMBIGUOUS_WIDTH_PATTERN.search(glyph) else glyph, style)
        for x, (glyph, style) in enumerate(row)
    ]


def _diff_row(y: int, old: CellRow, new: CellRow) -> Iterator[_TextRun]:
    """Yield the text runs that change row `y` from `old` to `new`."""
    change_mask = bytes(map(ne, old, new, strict=False))
    for changed_span in _CHANGED_SPAN_PATTERN.finditer(change_mask):
        for style, span_start, span_end in _split_by_style(new, *changed_span.span()):
            if (start := change_mask.find(1, span_start, span_end)) < 0:
                continue
            end = change_mask.rfind(1, span_start, span_end) + 1
            if end < len(new) and not new[end][0]:
                end += 1  # Include the right half of a wide character.
            yield _TextRun(
                style=style, y=y, start=start, end=end, text=get_row_text(new[start:end])
            )


def _split_by_style(row: CellRow, start: int, stop: int) -> Iterator[tuple[CellStyle, int, int]]:
    """Split `row[start:stop]` into (style, start, end) spans that each need only one style."""
    span_style = row[start][1]
    end = start
    for style, cells in groupby(row[start:stop], itemgetter(1)):
        if can_share_style(span_style, style):
            span_style = style
        elif style != span_style and not can_share_style(style, span_style):
            yield span_style, start, end
            span_style, start = style, end
        end += len(list(cells))
    yield span_style, start, end


def _encode_runs(runs: list[_TextRun], width: int) -> Iterator[str]:
    """Yield the cursor movements, style changes and text that draw `runs`, in order."""
    current_style = UNKNOWN_STYLE
    cursor_x, cursor_y = 0, _UNKNOWN_ROW
    for style, y, start, end, text in runs:
        if y == cursor_y + 1 and 0 <= cursor_x - start <= _MAX_BACKSPACE_COUNT:
            yield "\x1b[B" + "\b" * (cursor_x - start)
        elif y != cursor_y:
            yield f"\x1b[{y + 1};{start + 1}H"
        elif start != cursor_x:
            yield f"\x1b[{start + 1}G"
        if style != current_style and not can_share_style(style, current_style):
            yield encode_style_change(current_style, style)
            current_style = style
        yield text
        cursor_x = end
        # Terminals differ in where they leave the cursor after a write to the last column.
        cursor_y = y if end < width else _UNKNOWN_ROW
    if runs:
        yield "\x1b[m"
