"""A table widget for any number of rows, which formats only the visible cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType
from textual.message import Message

from gridtui.console.actions import MOVEMENT_ACTIONS, build_bindings
from gridtui.console.text.formatting import (
    StyledLine,
    add_style,
    fit_line,
    make_line,
    measure_width,
    merge_spans,
)
from gridtui.console.widgets.panel import ScrollablePanel
from gridtui.formats.nodesets import get_natural_sort_key

_COLUMN_GAP = 2
_FIRST_COLUMN_X = 3
"""The width of the left border, its padding and the mark."""


class Column[KeyT](NamedTuple):
    """A table column: its title, its width limits, and how to format a row's cell."""

    title: str
    format_cell: Callable[[KeyT], StyledLine]
    min_width: int = 0
    max_width: int = 40
    hide_priority: int = 0
    """In a narrow table, the column with the highest value is hidden first, after the empty ones.

    0 is hidden only while it is empty. The sort column is never hidden.
    """
    align_right: bool = False
    sort_key: Callable[[KeyT], Any] | None = None
    """Returns a row's value for `Table.sort_keys`. The default is the cell's text."""
    is_descending_first: bool = False
    """Whether the largest value comes first until the order is reversed, as for `align_right`."""

    @property
    def starts_descending(self) -> bool:
        return self.is_descending_first or self.align_right


def adapt_columns[KeyT, RecordT](
    get_record: Callable[[KeyT], RecordT], *columns: Column[RecordT]
) -> list[Column[KeyT]]:
    """Convert `columns` that format a record into columns that take the record's key."""

    def get_record_value(get_value: Callable[[RecordT], Any], key: KeyT) -> Any:
        return get_value(get_record(key))

    def adapt_column(column: Column[RecordT]) -> Column[KeyT]:
        get_value = column.sort_key
        fields: dict[str, Any] = column._asdict() | {
            "format_cell": lambda key: column.format_cell(get_record(key)),
            "sort_key": get_value and partial(get_record_value, get_value),
        }
        return Column(**fields)

    return list(map(adapt_column, columns))


type _ColumnLayout = list[tuple[int, int]]
"""The index and the width of each visible column."""


@dataclass(slots=True)
class _FormattedRow:
    """The cells of a row, which are reused while `state` from `Table.get_row_state` is equal."""

    state: object | None
    cells: list[StyledLine]
    cell_widths: list[int]
    layout: _ColumnLayout | None = None
    """The layout for which `line` was joined."""
    line: StyledLine = field(default_factory=list)


class Table[KeyT](ScrollablePanel, can_focus=True):
    """A table that stores one key for each row. The cursor and marks follow keys, not indexes."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings("", MOVEMENT_ACTIONS)

    class CursorMoved(Message):
        """Posted when the cursor is on another key. The screen must then redraw the table."""

    class RowSelected(Message):
        """Posted when a row is double-clicked."""

    @dataclass
    class HeaderClicked(Message):
        """Posted when the header of the column `title` is clicked."""

        table: Table[Any]
        title: str

    def __init__(self, title: str, widget_id: str, columns: Sequence[Column[KeyT]] = ()) -> None:
        super().__init__(title, widget_id)
        self.row_keys: Sequence[KeyT] = ()
        self.marked_keys: set[KeyT] = set()
        self.cursor_index = 0
        self.placeholder_lines: list[StyledLine] = []
        """Shown when there are no rows."""
        self.current_sort = ("", False)
        """The title of the sort column, and whether the order is reversed."""
        self.pinned_row_count = 0
        """The number of leading rows that do not scroll, if that leaves a row for the cursor."""
        self._filled_columns: set[int] = set()
        """The indexes of the columns that have had content since the last change of width."""
        self._column_ends: list[tuple[int, str]] = []
        self.set_columns(columns)

    def set_columns(self, columns: Sequence[Column[KeyT]]) -> None:
        """Replace the columns, and reset their widths."""
        self.columns = columns
        self._formatted_rows: dict[KeyT, _FormattedRow] = {}
        self._column_widths: list[int] = []
        self._layout_width: int | None = None
        self._header_height = 1 if any(column.title for column in columns) else 0

    @property
    def current_key(self) -> KeyT | None:
        """The key at the cursor, or None if the table is empty."""
        return self.row_keys[self.cursor_index] if self.row_keys else None

    @property
    def selected_keys(self) -> list[KeyT]:
        """The marked keys among `row_keys`, or the key at the cursor if there are none."""
        marked = self.marked_keys and [key for key in self.row_keys if key in self.marked_keys]
        return marked or ([self.row_keys[self.cursor_index]] if self.row_keys else [])

    def get_visible_keys(self, margin: int = 0) -> list[KeyT]:
        """Return the keys of the visible rows, and of `margin` rows above and below them."""
        start = max(0, self.top_row - margin)
        end = min(self.top_row + self._page_height + margin, len(self.row_keys))
        return [self.row_keys[index] for index in range(start, end)]

    @property
    def _page_height(self) -> int:
        return max(1, self.size.height - 2 - self._header_height)

    @property
    def _pinned_height(self) -> int:
        return self.pinned_row_count if self.pinned_row_count < self._page_height else 0

    def _get_row_index(self, row_offset: int) -> int:
        """Return the index of the row that is shown `row_offset` rows below the header."""
        return row_offset if row_offset < self._pinned_height else self.top_row + row_offset

    def select_sort_column(self, title: str) -> None:
        """Sort by the column `title`, or by none if it is "". Choosing it again reverses it."""
        self.current_sort = title, bool(title) and self.current_sort == (title, False)

    def reverse_sort_order(self) -> None:
        title, is_reversed = self.current_sort
        self.current_sort = title, not is_reversed

    def sort_keys(self, keys: list[KeyT]) -> list[KeyT]:
        """Return `keys` in the order of `current_sort`. Equal rows keep their order."""
        title, is_reversed = self.current_sort
        column = next((column for column in self.columns if column.title == title), None)
        if column is None:
            return keys[::-1] if is_reversed else keys

        def get_text_key(key: KeyT) -> Any:
            text = "".join(text for text, _ in column.format_cell(key))
            return get_natural_sort_key(text.lower())

        is_descending = column.starts_descending != is_reversed
        return sorted(keys, key=column.sort_key or get_text_key, reverse=is_descending)

    def format_title(self, title: str) -> str:
        """Return `title`. That of the sort column gets ↑ for ascending or ↓ for descending."""
        sort_title, is_reversed = self.current_sort
        if not title or title != sort_title:
            return title
        column = next(column for column in self.columns if column.title == title)
        return title + ("↓" if column.starts_descending != is_reversed else "↑")

    def set_row_keys(self, keys: Sequence[KeyT]) -> None:
        """Replace the rows, keeping the cursor on its key and at its screen row if possible."""
        old_key, old_index = self.current_key, self.cursor_index
        self.row_keys = keys
        if not (old_index < len(keys) and keys[old_index] == old_key):
            try:
                self.cursor_index = keys.index(old_key)
            except ValueError:
                self.cursor_index = max(0, min(old_index, len(keys) - 1))
            self.top_row += self.cursor_index - old_index
        self._scroll_to_cursor()
        if self.current_key != old_key:
            self._post_cursor_moved()

    def _post_cursor_moved(self) -> None:
        # A message bubbles only up to its sender, which would be the widget that moved the cursor.
        self.post_message(self.CursorMoved().set_sender(self))

    def _scroll_to_cursor(self) -> None:
        top_row = max(self.top_row, self.cursor_index - self._page_height + 1)
        max_top_row = len(self.row_keys) - self._page_height
        self.top_row = max(0, min(top_row, self.cursor_index - self._pinned_height, max_top_row))

    def move_cursor(self, index: int) -> None:
        """Move the cursor to the row nearest to `index`."""
        old_index = self.cursor_index
        self.cursor_index = max(0, min(index, len(self.row_keys) - 1))
        self._scroll_to_cursor()
        if self.cursor_index != old_index:
            self._post_cursor_moved()
        else:
            self.redraw()

    def move_cursor_to_key(self, key: KeyT) -> None:
        """Move the cursor to the row `key`, if the table has that row."""
        if key in self.row_keys:
            self.move_cursor(self.row_keys.index(key))

    def draw_full_width_row(self, key: KeyT, width: int) -> StyledLine | None:
        """Return a line that spans all columns for the row `key`, or None for a normal row."""
        return None

    def get_row_state(self, key: KeyT) -> object | None:
        """Return all values that the cells of row `key` depend on, or None to never cache them."""
        return None

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        self._scroll_to_cursor()
        visible_range = self.update_visible_range(len(self.row_keys), self._page_height)
        indexes = list(map(self._get_row_index, range(len(visible_range))))
        keys = [self.row_keys[index] for index in indexes]
        if not keys:
            return self.placeholder_lines
        full_rows = [self.draw_full_width_row(key, width - 1) for key in keys]
        self._formatted_rows = rows = {
            key: self._format_row(key)
            for key, full_row in zip(keys, full_rows, strict=True)
            if full_row is None
        }
        titles = [self._format_header(column) for column in self.columns]
        header = _FormattedRow(None, titles, list(map(measure_width, titles)))
        layout = self._lay_out_columns([header, *rows.values()], width - 1)
        lines: list[StyledLine] = []
        if self._header_height:
            lines.append([(" ", ""), *self._join_cells(header, layout, width - 1)])
        for index, key, full_row in zip(indexes, keys, full_rows, strict=True):
            line: StyledLine = [("▌", "accent") if key in self.marked_keys else (" ", "")]
            if full_row is None:
                line += self._join_cells(rows[key], layout, width - 1)
            else:
                line += fit_line(full_row, width - 1)
            if index == self.cursor_index and (self.has_focus or self._header_height):
                line = add_style(line, "cursor" if self.has_focus else "unfocused-cursor")
            lines.append(line)
        return lines

    def _format_row(self, key: KeyT) -> _FormattedRow:
        state = self.get_row_state(key)
        if state is not None and (row := self._formatted_rows.get(key)) and row.state == state:
            return row
        cells = [column.format_cell(key) for column in self.columns]
        return _FormattedRow(state, cells, list(map(measure_width, cells)))

    def _join_cells(self, row: _FormattedRow, layout: _ColumnLayout, width: int) -> StyledLine:
        if row.layout != layout:
            line: StyledLine = []
            for index, column_width in layout:
                align_right = self.columns[index].align_right
                line += fit_line(row.cells[index], column_width, align_right=align_right)
                line.append((" " * _COLUMN_GAP, ""))
            row.layout = layout
            row.line = merge_spans(fit_line(line[:-1], width))
        return row.line

    def _format_header(self, column: Column[KeyT]) -> StyledLine:
        title = self.format_title(column.title)
        return make_line(title, "muted bold" if title == column.title else "primary bold")

    def _lay_out_columns(self, rows: list[_FormattedRow], width: int) -> _ColumnLayout:
        """Return the index and width of each visible column. The last gets the remaining width.

        While `width` is unchanged, columns only grow, so that they do not shift during scrolling.
        """
        if width != self._layout_width:
            self._layout_width = width
            self._filled_columns = set()
            for row in rows:
                row.layout = None
            self._column_widths = [column.min_width for column in self.columns]
        columns, widths = self.columns, self._column_widths
        *leading, last = range(len(columns))
        for index in leading:
            header_width, *cell_widths = [row.cell_widths[index] for row in rows]
            if any(cell_widths):
                self._filled_columns.add(index)
            content_width = max([header_width, *cell_widths])
            widths[index] = min(max(widths[index], content_width), columns[index].max_width)
        remaining_width = width - sum(widths[index] + _COLUMN_GAP for index in leading)
        for index in self._list_hideable_columns(leading):
            if remaining_width < columns[last].min_width:
                leading.remove(index)
                remaining_width += widths[index] + _COLUMN_GAP
        layout = [*((index, widths[index]) for index in leading), (last, max(remaining_width, 0))]
        self._column_ends = []
        x = _FIRST_COLUMN_X
        for index, column_width in layout:
            x += column_width + _COLUMN_GAP
            self._column_ends.append((x, columns[index].title))
        return layout

    def _list_hideable_columns(self, indexes: list[int]) -> list[int]:
        """Return those of `indexes` that a narrow table may hide, in the order to hide them."""
        columns, filled = self.columns, self._filled_columns
        hideable = [
            index
            for index in indexes[1:]
            if (columns[index].hide_priority or index not in filled)
            and not (columns[index].title and columns[index].title == self.current_sort[0])
        ]
        return sorted(hideable, key=lambda index: (index in filled, -columns[index].hide_priority))

    def toggle_mark(self) -> None:
        """Mark or unmark the cursor's row, and move to the next row."""
        if self.row_keys:
            self.marked_keys ^= {self.row_keys[self.cursor_index]}
            self.move_cursor(self.cursor_index + 1)

    def toggle_all_marks(self) -> None:
        """Mark every row, or clear the marks if every row is marked."""
        is_all_marked = len(self.marked_keys) >= len(self.row_keys)
        self.marked_keys = set() if is_all_marked else set(self.row_keys)

    def action_move(self, row_delta: int) -> None:
        self.move_cursor(self.cursor_index + row_delta)

    def action_page(self, page_delta: int) -> None:
        self.top_row += page_delta * self._page_height
        self.move_cursor(self.cursor_index + page_delta * self._page_height)

    def action_top(self) -> None:
        self.move_cursor(0)

    def action_bottom(self) -> None:
        self.move_cursor(len(self.row_keys))

    def action_pan(self, row_delta: int) -> None:
        """Move the cursor instead of scrolling, so that the cursor is always visible."""
        self.action_move(row_delta)

    def on_click(self, event: events.Click) -> None:
        """Jump on a scrollbar click, report a header click, or move to the clicked row."""
        row_offset = event.y - 1 - self._header_height
        if event.x == self.size.width - 1:  # The scrollbar
            self.move_cursor(len(self.row_keys) * (event.y - 1) // max(self.size.height - 3, 1))
        elif self._header_height and row_offset == -1:
            title = next((title for end, title in self._column_ends if event.x < end), "")
            self.post_message(self.HeaderClicked(self, title))
        elif 0 <= row_offset < len(self.get_visible_keys()):
            self.move_cursor(self._get_row_index(row_offset))
            if event.chain == 2:
                self.post_message(self.RowSelected())
