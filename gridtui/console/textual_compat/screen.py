"""A screen base class with lower input latency and fewer repaints than Textual's."""

from typing import Any

from textual.geometry import Offset
from textual.screen import Screen
from textual.timer import Timer, TimerCallback
from textual.widget import Widget

UPDATE_TIMER_NAME = "screen_update"
UPDATE_INTERVAL_SECONDS = 1 / 250


def is_screen_visible(screen: Screen[Any]) -> bool:
    """Return whether `screen` is on top, or shows through a modal screen.

    Textual's `is_current` is also true beneath an opaque screen, which any change then repaints.
    """
    return screen.is_active or (screen.is_current and screen.app.screen.is_modal)


class CompatScreen[ResultT](Screen[ResultT]):
    """A screen that updates at up to 250 Hz, and does not repaint while it is covered."""

    def set_interval(
        self, interval: float, callback: TimerCallback | None = None, **options: Any
    ) -> Timer:
        """Start a timer, using UPDATE_INTERVAL_SECONDS for Textual's screen update timer."""
        # The response to a key waits for the next update. RedrawThrottle limits other redraws.
        if options.get("name") == UPDATE_TIMER_NAME:
            interval = UPDATE_INTERVAL_SECONDS
        return super().set_interval(interval, callback, **options)

    def get_widget_and_offset_at(self, x: int, y: int) -> tuple[Widget | None, Offset | None]:
        """Return the widget in which a click at `x`, `y` selects text, unless it was removed."""
        # A removed widget, such as an expired toast, stays in the map until the next layout, and
        # Textual would raise on its missing parent.
        widget, offset = super().get_widget_and_offset_at(x, y)
        return (widget, offset) if widget and widget.is_attached else (None, None)

    def _compositor_refresh(self) -> None:
        # Each time that Textual repaints a covered screen, it marks the screen for another repaint,
        # and each repaint sends the whole covering screen to the terminal.
        if is_screen_visible(self):
            super()._compositor_refresh()
        if not self.is_active:
            self._repaint_required = False
            self._dirty_widgets.clear()
