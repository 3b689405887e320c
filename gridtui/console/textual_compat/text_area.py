"""Textual's TextArea, with workarounds for crashes on undo and at width 0."""

from dataclasses import replace
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.geometry import Offset
from textual.strip import Strip
from textual.widgets import TextArea


class CompatTextArea(TextArea):
    """A TextArea whose standard keys are left out of the help, and that does not crash."""

    BINDINGS: ClassVar[list[BindingType]] = [
        replace(binding, system=True) for binding in Binding.make_bindings(TextArea.BINDINGS)
    ]

    def render_line(self, y: int) -> Strip:
        """Render row `y`, unless the width is 0, at which wrapping the placeholder raises."""
        return super().render_line(y) if self.content_size.width else Strip.blank(0)

    def scroll_cursor_visible(self, center: bool = False, animate: bool = False) -> Offset:
        """Scroll to the cursor, unless it is outside the document."""
        # An undo can call this while the cursor is still inside the removed text, which raises.
        if self.cursor_location != self.clamp_visitable(self.cursor_location):
            return Offset(0, 0)
        return super().scroll_cursor_visible(center, animate)
