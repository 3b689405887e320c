"""The text, editing keys and rendering of a single-line input."""

import re
from collections.abc import Callable, Iterable

from textual import events

from gridtui.console.text.buffer import TextBuffer, TextPosition
from gridtui.console.text.decoded_line import to_display_text
from gridtui.console.text.edit_session import CursorMotion, EditSession
from gridtui.console.text.formatting import StyledLine, fit_line
from gridtui.errors import InvalidInputError

type Completer = Callable[[str], Iterable[str]]
"""Returns candidate values for the text that has been typed so far."""

MAX_FIELD_BYTES = 16 * 1024
_LINE_BREAK = re.compile(r"\\?[\r\n]+")
_WORD_START = re.compile(r"(?<=\W)\w")
_MOTION_KEYS: dict[str, CursorMotion] = {
    "left": "left",
    "right": "right",
    **dict.fromkeys(["ctrl+left", "alt+b"], "word_left"),
    **dict.fromkeys(["ctrl+right", "alt+f"], "word_right"),
    **dict.fromkeys(["home", "ctrl+a"], "home"),
    **dict.fromkeys(["end", "ctrl+e"], "end"),
}
_DELETION_KEYS: dict[str, CursorMotion] = {
    "backspace": "left",
    **dict.fromkeys(["delete", "ctrl+d"], "right"),
    "alt+d": "word_right",
    "ctrl+w": "word_left",
    "ctrl+u": "home",
    "ctrl+k": "end",
}


class LineEditor(EditSession):
    """The text, editing keys and rendering of a single-line input, independent of any widget."""

    def __init__(
        self,
        value: str = "",
        completer: Completer | None = None,
        *,
        placeholder: str = "",
        is_secret: bool = False,
    ) -> None:
        """Create an editor.

        Args:
            value: The initial text.
            completer: The source of suggestions, which the right arrow accepts.
            placeholder: Shown while the text is empty.
            is_secret: Show a bullet for each character.
        """
        super().__init__(TextBuffer())
        self.is_secret = is_secret
        self._completer = completer
        self._placeholder = placeholder
        self._suggestions: dict[str, str] = {}
        """The suggested suffix for the latest value, as a completer may read a directory."""
        self.value = value

    @property
    def value(self) -> str:
        """The text. Setting it moves the cursor to the end."""
        return self.decode_line(0).text

    @value.setter
    def value(self, text: str) -> None:
        self.buffer.load_lines([_LINE_BREAK.sub(" ", text).encode(errors="surrogateescape")])
        self.jump_to_position(self.buffer.end_position)

    @property
    def cursor_cell(self) -> int:
        """The width of the text before the cursor, in cells."""
        line = self.decode_line(0)
        return line.index_to_cell(line.offset_to_index(self.cursor.byte_offset))

    def insert_text(self, text: str) -> None:
        """Insert `text`, with a space for each line break or shell line continuation inside it."""
        super().insert_text(_LINE_BREAK.sub(" ", text.strip("\r\n")))

    def insert_bytes(self, data: bytes, undo_group: str | None = None) -> None:
        """Replace the selection with `data`. Raise InvalidInputError beyond MAX_FIELD_BYTES."""
        added_bytes = len(data) - len(self.selected_bytes)
        if added_bytes > 0 and self.buffer.size_bytes + added_bytes > MAX_FIELD_BYTES:
            raise InvalidInputError(
                f"Nothing was inserted: a field holds up to {MAX_FIELD_BYTES // 1024} KB."
            )
        super().insert_bytes(data, undo_group)

    def handle_input(self, event: events.Key | events.Paste) -> bool:
        """Apply `event` if it is text or an editing key, and return whether it was."""
        if isinstance(event, events.Paste):
            self.insert_text(event.text)
        elif motion := _DELETION_KEYS.get(event.key):
            self.delete_text(motion)
        elif event.is_printable and event.character:
            self.insert_text(event.character)
        elif event.key == "ctrl+shift+a":
            self.select_range(TextPosition(0, 0), self.buffer.end_position)
        elif event.key == "right" and self.anchor == self.cursor == self.buffer.end_position:
            self.value += self._get_suggested_suffix()
        elif motion := _MOTION_KEYS.get(event.key.replace("shift+", "")):
            if motion == "word_right":
                self.set_cursor(self._find_next_word(), extend_selection="shift+" in event.key)
            else:
                self.move_cursor(motion, extend_selection="shift+" in event.key)
        else:
            return False
        return True

    def draw_line(self, left_column: int, width: int, *, has_focus: bool) -> StyledLine:
        """Return `width` cells from `left_column`, with the cursor and selection if `has_focus`."""
        line = self.decode_line(0)
        value = "•" * len(line.text) if self.is_secret else line.text
        hint = self._get_suggested_suffix() if has_focus else ""
        text = f"{value}{hint if value else self._placeholder} "
        cursor_index = line.offset_to_index(self.cursor.byte_offset)
        start, end = (line.offset_to_index(position.byte_offset) for position in self.selection)
        first_index = line.cell_to_index(left_column)
        spans: StyledLine = []
        # Twice the width leaves space for combining characters, which take no cell.
        for index in range(first_index, min(len(text), first_index + 2 * width)):
            if has_focus and index == cursor_index:
                style = "caret"
            elif has_focus and start <= index < end:
                style = "bar selection"
            else:
                style = "bar" if index < len(value) else "bar muted"
            if spans and spans[-1][1] == style:
                spans[-1] = spans[-1][0] + to_display_text(text[index]), style
            else:
                spans.append((to_display_text(text[index]), style))
        return [(part, style or "bar") for part, style in fit_line(spans, width)]

    def _find_next_word(self) -> TextPosition:
        """Return the start of the next word. EditSession's motion stops at the end of a word."""
        line = self.decode_line(0)
        match = _WORD_START.search(line.text, line.offset_to_index(self.cursor.byte_offset) + 1)
        return TextPosition(0, line.index_to_offset(match.start() if match else len(line.text)))

    def _get_suggested_suffix(self) -> str:
        value = self.value
        if self._completer and value and value not in self._suggestions:
            matches = (text for text in self._completer(value) if text.startswith(value))
            self._suggestions = {value: next(matches, "").removeprefix(value)}
        return self._suggestions.get(value, "")
