"""A cursor and a selection in a text buffer, and the editing operations that use them."""

import re
from collections.abc import Callable, Mapping
from typing import Literal

from gridtui.console.text.buffer import TextBuffer, TextEdit, TextPosition
from gridtui.console.text.decoded_line import DecodedLine

type CursorMotion = Literal[
    "left", "right", "word_left", "word_right", "home", "end", "top", "bottom"
]

_WORD_PATTERN = re.compile(r"\W*\w*")
_LINE_BREAK_PATTERN = re.compile(rb"\r\n?|\n")
_START_POSITION = TextPosition(0, 0)


class EditSession:
    """A cursor and a selection in a TextBuffer, with the operations that editing keys run.

    The selection extends from `anchor` to `cursor`. `on_cursor_move` is called after every cursor
    move, and every edit ends with one.
    """

    def __init__(
        self,
        buffer: TextBuffer,
        encoding: str = "utf-8",
        on_cursor_move: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_cursor_move = on_cursor_move
        self.buffer = buffer
        self.encoding = encoding
        self.cursor = self.anchor = _START_POSITION
        self.is_mark_active = False
        """While True, every move selects. For terminals that do not report shift+arrow."""
        self._goal_column: int | None = None
        """The cell that consecutive vertical moves keep the cursor closest to."""
        self._open_undo_group: tuple[str, int] | None = None
        """The undo group of the last edit, and the buffer revision after that edit."""

    def decode_line(self, row: int) -> DecodedLine:
        return DecodedLine(self.buffer.get_line(row), self.encoding)

    @property
    def selection(self) -> tuple[TextPosition, TextPosition]:
        return min(self.anchor, self.cursor), max(self.anchor, self.cursor)

    @property
    def selected_bytes(self) -> bytes:
        return self.buffer.get_range_bytes(*self.selection)

    def set_cursor(self, target: TextPosition, extend_selection: bool = False) -> None:
        """Move the cursor to the valid position nearest to `target`.

        This clears the selection, unless `extend_selection` is set or the mark is active.
        """
        row = max(0, min(target.row, len(self.buffer.lines) - 1))
        decoded = self.decode_line(row)
        index = decoded.offset_to_index(target.byte_offset)
        self.cursor = TextPosition(row, decoded.index_to_offset(index))
        if not (extend_selection or self.is_mark_active):
            self.anchor = self.cursor
        self._goal_column = self._open_undo_group = None
        self.on_cursor_move()

    def select_range(self, start: TextPosition, end: TextPosition) -> None:
        self.is_mark_active = False
        self.set_cursor(start)
        self.set_cursor(end, extend_selection=True)

    def jump_to_position(self, target: TextPosition) -> None:
        """Move the cursor to `target`, and clear the selection and the mark."""
        self.is_mark_active = False
        self.set_cursor(target)

    def move_cursor(self, motion: CursorMotion, extend_selection: bool = False) -> None:
        is_selecting = extend_selection or self.is_mark_active
        if motion in ("left", "right") and self.anchor != self.cursor and not is_selecting:
            self.set_cursor(max(self.selection) if motion == "right" else min(self.selection))
        else:
            self.set_cursor(self._resolve_motion(motion), extend_selection)

    def move_cursor_by_rows(self, row_delta: int, extend_selection: bool = False) -> None:
        goal_column = self._goal_column
        if goal_column is None:
            decoded = self.decode_line(self.cursor.row)
            goal_column = decoded.index_to_cell(decoded.offset_to_index(self.cursor.byte_offset))
        target = self.get_position_at_cell(self.cursor.row + row_delta, goal_column)
        self.set_cursor(target, extend_selection)
        self._goal_column = goal_column

    def get_position_at_cell(self, row: int, cell: int) -> TextPosition:
        """Return the position of the character drawn at screen column `cell` of `row`."""
        row = max(0, min(row, len(self.buffer.lines) - 1))
        decoded = self.decode_line(row)
        return TextPosition(row, decoded.index_to_offset(decoded.cell_to_index(max(0, cell))))

    def _resolve_motion(self, motion: CursorMotion) -> TextPosition:
        """Return the position to which `motion` would move the cursor."""
        row = self.cursor.row
        decoded = self.decode_line(row)
        text = decoded.text
        index = decoded.offset_to_index(self.cursor.byte_offset)
        match motion:
            case "top":
                return _START_POSITION
            case "bottom":
                return self.buffer.end_position
            case "home":
                index = 0
            case "end":
                index = len(text)
            case "left" | "word_left" if index == 0:
                if row == 0:
                    return _START_POSITION
                return TextPosition(row - 1, len(self.buffer.get_line(row - 1)))
            case "right" | "word_right" if index == len(text):
                return min(TextPosition(row + 1, 0), self.buffer.end_position)
            case "left" | "right":
                index = decoded.get_adjacent_index(index, 1 if motion == "right" else -1)
            case "word_left":
                index -= _measure_first_word(text[:index][::-1])
            case "word_right":
                index += _measure_first_word(text[index:])
        return TextPosition(row, decoded.index_to_offset(index))

    def insert_text(self, text: str) -> None:
        """Replace the selection with `text`, converting its line endings to the buffer's.

        Raise UnicodeEncodeError, with the buffer unchanged, if the encoding cannot represent
        `text`.
        """
        ending = self.buffer.get_line_ending(self.cursor.row)
        data = _LINE_BREAK_PATTERN.sub(ending, text.encode(self.encoding))
        is_keystroke = len(text) == 1 and text not in "\r\n"
        self.insert_bytes(data, undo_group="typing" if is_keystroke else None)
        if text in " ,;":
            self._open_undo_group = None

    def insert_bytes(self, data: bytes, undo_group: str | None = None) -> None:
        """Replace the selection with `data`.

        Consecutive edits with the same `undo_group` form one undo step.
        """
        start, end = self.selection
        if data or start != end:
            merge_undo = self._open_undo_group == (undo_group, self.buffer.revision)
            edit = TextEdit(start, end, data)
            self.buffer.apply_edits([edit], self.cursor, merge_undo=merge_undo)
        self.jump_to_position(start.advance_by(data))
        self._open_undo_group = (undo_group, self.buffer.revision) if undo_group else None

    def delete_text(self, motion: CursorMotion) -> None:
        """Delete the selection or, if there is none, the text that `motion` moves over."""
        if self.anchor == self.cursor:
            self.anchor = self._resolve_motion(motion)
        self.insert_bytes(b"", undo_group=motion)

    def select_line(self) -> None:
        row = self.cursor.row
        end = min(TextPosition(row + 1, 0), self.buffer.end_position)
        self.select_range(TextPosition(row, 0), end)

    def replace_lines(self, lines: Mapping[int, bytes]) -> None:
        """Replace the contents of each row in `lines` as one undo step, keeping line endings."""
        edits = (
            TextEdit(TextPosition(row, 0), TextPosition(row, len(self.buffer.get_line(row))), line)
            for row, line in sorted(lines.items(), reverse=True)
        )
        self.buffer.apply_edits(edits, self.cursor)
        self.jump_to_position(self.cursor)

    def undo_edit(self) -> None:
        self.jump_to_position(self.buffer.undo_edit() or self.cursor)

    def redo_edit(self) -> None:
        self.jump_to_position(self.buffer.redo_edit() or self.cursor)


def _measure_first_word(text: str) -> int:
    return next(_WORD_PATTERN.finditer(text)).end()
