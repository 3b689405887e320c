"""A prompt that replaces the key bar at the bottom of a screen."""

from collections.abc import Callable
from dataclasses import dataclass

from textual.message import Message

from gridtui.console.text.formatting import StyledLine
from gridtui.console.text.line_editor import LineEditor


class LinePrompt:
    """A labelled single-line input. It is not a widget, so that opening it needs no new layout."""

    def __init__(
        self,
        label: str,
        value: str,
        on_value: Callable[[str], object],
        *,
        placeholder: str = "",
        is_incremental: bool = False,
    ) -> None:
        """Create a prompt.

        Args:
            label: The text before the input.
            value: The initial text.
            on_value: Called with the text when the user accepts it.
            placeholder: Shown while the text is empty.
            is_incremental: Call `on_value` on every change, and with `value` on cancellation.
        """
        self.is_incremental = is_incremental
        self.line_editor = LineEditor(value, placeholder=placeholder)
        self._label = f" {label} "
        self._on_value = on_value
        self._initial_value = self._reported_value = value

    def report_change(self) -> None:
        """Call `on_value` if the prompt is incremental and its text has changed."""
        if self.is_incremental:
            self._report_value(self.line_editor.value)

    def finish_input(self, is_accepted: bool) -> None:
        """Make the final call to `on_value`, if one is due."""
        if self.is_incremental:
            self._report_value(self.line_editor.value if is_accepted else self._initial_value)
        elif is_accepted:
            self._on_value(self.line_editor.value)

    def _report_value(self, value: str) -> None:
        if value != self._reported_value:
            self._reported_value = value
            self._on_value(value)

    def draw_line(self, width: int) -> tuple[StyledLine, int]:
        """Return the prompt's line and the column of its cursor."""
        label_width = len(self._label)
        cursor_column = label_width + self.line_editor.cursor_cell
        left_column = max(0, cursor_column + 4 - width)
        text = self.line_editor.draw_line(left_column, width - label_width, has_focus=True)
        return [(self._label, "primary bold bar"), *text], cursor_column - left_column


@dataclass
class OpenPrompt(Message):
    """Posted by a widget to make its screen show `prompt`."""

    prompt: LinePrompt
