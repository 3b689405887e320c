"""An editable byte buffer with undo history."""

from collections.abc import Callable, Iterable
from io import BytesIO
from typing import NamedTuple

from gridtui.formats.text import strip_line_ending


class TextPosition(NamedTuple):
    """A position in a buffer: a zero-based row and a byte offset within that row."""

    row: int
    byte_offset: int

    def advance_by(self, data: bytes) -> TextPosition:
        """Return the position at which `data` ends if it starts at this position."""
        if newline_count := data.count(b"\n"):
            return TextPosition(self.row + newline_count, len(data) - data.rindex(b"\n") - 1)
        return TextPosition(self.row, self.byte_offset + len(data))


class TextEdit(NamedTuple):
    """A replacement of the bytes from `start` to `end` with `data`."""

    start: TextPosition
    end: TextPosition
    data: bytes


class _UndoStep(NamedTuple):
    """The edits that one undo or redo applies (last first), and the state that it restores."""

    edits: list[TextEdit]
    cursor: TextPosition
    version: int


class TextBuffer:
    """The lines of a file as bytes, with undo and redo stacks."""

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self.on_edit: Callable[[TextEdit], None] = lambda edit: None
        """Called just before each edit, including those of undo and redo."""
        self.revision = 0
        """Incremented by every change, including undo and redo."""
        self.load_lines(lines)

    def load_lines(self, lines: Iterable[bytes]) -> None:
        """Replace the contents with `lines`, clear the history and mark the buffer as saved."""
        self.lines = list(lines)
        """Lines with their endings. The last line has no ending and may be empty."""
        if not self.lines or self.lines[-1].endswith(b"\n"):
            self.lines.append(b"")
        self.size_bytes = sum(map(len, self.lines))
        self.revision += 1
        self._undo_stack: list[_UndoStep] = []
        self._redo_stack: list[_UndoStep] = []
        self._version = self.revision
        self._saved_version: int | None = self._version

    @property
    def is_dirty(self) -> bool:
        return self._version != self._saved_version

    def mark_saved(self) -> None:
        self._saved_version = self._version

    def mark_unsaved(self) -> None:
        self._saved_version = None

    @property
    def end_position(self) -> TextPosition:
        return TextPosition(len(self.lines) - 1, len(self.lines[-1]))

    def get_file_lines(self) -> list[bytes]:
        """Return the lines as `readlines` would, without an empty last line."""
        return self.lines[:] if self.lines[-1] else self.lines[:-1]

    def get_line(self, row: int) -> bytes:
        """Return the line at `row` without its line ending."""
        return strip_line_ending(self.lines[row])

    def get_line_ending(self, row: int) -> bytes:
        """Return the line ending (LF or CRLF) for a new line at `row`."""
        line = self.lines[min(row, len(self.lines) - 2)]
        return b"\r\n" if line.endswith(b"\r\n") else b"\n"

    def get_range_bytes(self, start: TextPosition, end: TextPosition) -> bytes:
        lines = self.lines[start.row : end.row + 1]
        lines[-1] = lines[-1][: end.byte_offset]
        lines[0] = lines[0][start.byte_offset :]
        return b"".join(lines)

    def apply_edits(
        self, edits: Iterable[TextEdit], cursor: TextPosition, *, merge_undo: bool = False
    ) -> None:
        """Apply `edits` in order as one undo step, whose undo moves the cursor to `cursor`.

        With `merge_undo`, extend the previous step instead, unless a save or an undo followed it.
        """
        inverses = [self._apply_edit(edit) for edit in edits]
        if not inverses:
            return
        if merge_undo and self._undo_stack and not self._redo_stack and self.is_dirty:
            self._undo_stack[-1].edits.extend(inverses)
        else:
            self._undo_stack.append(_UndoStep(inverses, cursor, self._version))
        self._redo_stack.clear()
        self._version = self.revision

    def undo_edit(self) -> TextPosition | None:
        """Undo one step and return the new cursor position, or None if there is no step."""
        return self._revert_step(self._undo_stack, self._redo_stack)

    def redo_edit(self) -> TextPosition | None:
        """Redo one step and return the new cursor position, or None if there is no step."""
        return self._revert_step(self._redo_stack, self._undo_stack)

    def _revert_step(self, source: list[_UndoStep], target: list[_UndoStep]) -> TextPosition | None:
        """Pop a step from `source`, apply it, and push its inverse onto `target`."""
        if not source:
            return None
        step = source.pop()
        inverses = [self._apply_edit(edit) for edit in reversed(step.edits)]
        target.append(_UndoStep(inverses, step.edits[-1].end, self._version))
        self._version = step.version
        return step.cursor

    def _apply_edit(self, edit: TextEdit) -> TextEdit:
        """Apply `edit` and return its inverse."""
        self.on_edit(edit)
        start, end, data = edit
        removed = self.get_range_bytes(start, end)
        prefix = self.lines[start.row][: start.byte_offset]
        joined = prefix + data + self.lines[end.row][end.byte_offset :]
        lines = BytesIO(joined).readlines()
        if end.row == len(self.lines) - 1 and (not joined or joined.endswith(b"\n")):
            lines.append(b"")
        self.lines[start.row : end.row + 1] = lines
        self.size_bytes += len(data) - len(removed)
        self.revision += 1
        return TextEdit(start, start.advance_by(data), removed)
