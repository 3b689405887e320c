"""The rows above the key bar that show notifications. They displace the panels, and cover none."""

from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine
from gridtui.console.widgets.canvas import Canvas

_MARKERS = {"information": ("●", "primary"), "warning": ("▲", "warning"), "error": ("✘", "error")}
_MARKER_WIDTH = 3
_MAX_HEIGHT_DIVISOR = 4
"""The bar takes at most the screen's height divided by this."""


class NotificationBar(Canvas):
    """The newest notifications that fit, each wrapped to the screen's width. A click hides them."""

    DEFAULT_CSS = "NotificationBar { height: 1; display: none; }"
    row_count = 0

    def on_mount(self) -> None:
        self.update_height()

    def on_resize(self) -> None:
        self.update_height()

    def update_height(self) -> None:
        """Resize the bar to fit the notifications, or hide it if there are none."""
        if (row_count := len(self._format_lines(self.app.size.width))) != self.row_count:
            self.row_count = self.styles.height = row_count
            self.display = row_count > 0
        self.redraw()

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        return self._format_lines(width)

    def _format_lines(self, width: int) -> list[StyledLine]:
        max_row_count = max(1, self.app.size.height // _MAX_HEIGHT_DIVISOR)
        lines: list[StyledLine] = []
        for notification in reversed(self.context.notifications.items):
            texts = formatting.wrap_text(notification.text, width - _MARKER_WIDTH - 1)
            if lines and len(lines) + len(texts) > max_row_count:
                break
            if len(texts) > max_row_count:
                texts[max_row_count - 1 :] = [f"{texts[max_row_count - 1]}…"]
            glyph, style_name = _MARKERS[notification.severity]
            lines[:0] = [
                [(f" {' ' if y else glyph} ", style_name), (text, style_name)]
                for y, text in enumerate(texts)
            ]
        return lines

    def on_click(self) -> None:
        self.app.clear_notifications()
