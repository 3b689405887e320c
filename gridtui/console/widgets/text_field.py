"""The base class of widgets that edit text."""

from textual import events
from textual.geometry import Offset, Region

from gridtui.console.text.buffer import TextPosition
from gridtui.console.text.edit_session import CursorMotion, EditSession
from gridtui.console.widgets.canvas import Canvas

_MAX_TERMINAL_CLIPBOARD_BYTES = 100_000


class TextField(Canvas, can_focus=True):
    """A view of an EditSession, with editing actions, mouse selection and horizontal scrolling.

    Subclasses draw the text and bind the keys. The screen delivers typed text to `insert_text`.
    """

    top_row = 0
    """The first visible row of the text."""
    left_column = 0
    """The first visible cell of each row."""

    _shared_clipboard = b""
    """Shared by all fields. It holds bytes, so that a paste is exact in any encoding."""

    def __init__(self, edit_session: EditSession) -> None:
        super().__init__()
        self.edit_session = edit_session

    @property
    def text_region(self) -> Region:
        """The part of the widget that shows the text."""
        return self.size.region

    def check_consume_key(self, key: str, character: str | None) -> bool:
        """Return True for printable characters, which disables their bindings."""
        return character is not None and character.isprintable()

    def insert_text(self, text: str) -> None:
        """Replace the selection with typed or pasted `text`."""
        self.edit_session.insert_text(text)

    def scroll_to_cursor(self) -> None:
        """Make the cursor visible, scrolling half a width at a time to send fewer bytes."""
        region, width = self.text_region, self.text_region.width
        row, byte_offset = self.edit_session.cursor
        line = self.edit_session.decode_line(row)
        cell = line.index_to_cell(line.offset_to_index(byte_offset))
        if width > 2 and not self.left_column <= cell < self.left_column + width - 2:
            self.left_column = 0 if cell < width - 2 else cell - width // 2
        if self.screen.focused is self:
            # An input method opens its window at the terminal's cursor.
            cursor_offset = Offset(cell - self.left_column, row - self.top_row)
            self.app.cursor_position = self.region.offset + region.offset + cursor_offset

    def get_mouse_position(self, event: events.MouseEvent) -> TextPosition:
        """Return the text position under the pointer."""
        x, y = event.offset - self.text_region.offset
        return self.edit_session.get_position_at_cell(y + self.top_row, x + self.left_column)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self.edit_session.is_mark_active = False
        self.edit_session.set_cursor(self.get_mouse_position(event), extend_selection=event.shift)
        self.capture_mouse()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self.edit_session.set_cursor(self.get_mouse_position(event), extend_selection=True)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def on_resize(self) -> None:
        self.scroll_to_cursor()
        self.redraw()

    def action_move(self, motion: CursorMotion, extend_selection: bool) -> None:
        self.edit_session.move_cursor(motion, extend_selection)

    def action_delete(self, motion: CursorMotion) -> None:
        self.edit_session.delete_text(motion)

    def action_select_all(self) -> None:
        self.edit_session.select_range(TextPosition(0, 0), self.edit_session.buffer.end_position)

    def action_copy(self) -> None:
        """Copy the selection, or the cursor's line if nothing is selected."""
        session = self.edit_session
        data = session.selected_bytes or session.buffer.lines[session.cursor.row]
        TextField._shared_clipboard = data
        if len(data) <= _MAX_TERMINAL_CLIPBOARD_BYTES:
            self.app.copy_to_clipboard(data.decode(session.encoding, "replace"))
        session.is_mark_active = False

    def action_cut(self) -> None:
        if self.edit_session.anchor == self.edit_session.cursor:
            self.edit_session.select_line()
        self.action_copy()
        self.edit_session.insert_bytes(b"")

    def action_paste(self) -> None:
        self.edit_session.insert_bytes(self._shared_clipboard)

    def action_undo(self) -> None:
        self.edit_session.undo_edit()

    def action_redo(self) -> None:
        self.edit_session.redo_edit()
