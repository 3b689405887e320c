"""Widgets with a border, a heading and a scrollbar."""

from collections.abc import Callable
from typing import ClassVar

from textual.binding import BindingType

from gridtui.console.actions import MOVEMENT_ACTIONS, build_bindings
from gridtui.console.text.formatting import StyledLine, fit_line, measure_width
from gridtui.console.widgets.canvas import Canvas

_WHEEL_SCROLL_ROWS = 3


class Panel(Canvas):
    """A Canvas with a border around the lines from `draw_body`.

    It draws the border itself, as a change to Textual's border title repaints the whole widget.
    """

    ALLOW_MAXIMIZE = True

    def __init__(self, title: str = "", widget_id: str | None = None) -> None:
        super().__init__(widget_id)
        self.heading: StyledLine = [(title, "bold")]
        self.header_note: StyledLine = []
        """Shown at the right of the top border."""
        self.footer_note: StyledLine = []
        """Shown in the bottom border."""
        self.scrollbar_range = (0.0, 1.0)
        """The start and end of the visible part of the content, as fractions."""

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        """Return the content for the `width` by `height` area inside the border."""
        raise NotImplementedError

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        row_count = max(height - 2, 0)
        style = "primary" if self.has_focus else "frame"
        lines = self.draw_body(width - 4, row_count)[:row_count]
        start, end = self.scrollbar_range
        thumb_start = min(int(start * row_count), row_count - 1)
        thumb_end = max(round(end * row_count), thumb_start + 1)
        thumb_rows = range(thumb_start, thumb_end) if end - start < 1 else ()
        track = (" │", style)
        thumb = (" ┃", "primary" if self.has_focus else "muted")
        return [
            _draw_border("╭╮", self.heading, self.header_note, width, style),
            *(
                [("│ ", style), *fit_line(line, width - 4), thumb if y in thumb_rows else track]
                for y, line in enumerate(lines + [[]] * (row_count - len(lines)))
            ),
            _draw_border("╰╯", self.footer_note, [], width, style),
        ]


def _draw_border(
    corners: str, left: StyledLine, right: StyledLine, width: int, style: str
) -> StyledLine:
    """Return a horizontal border with the labels `left` and `right` embedded in it."""

    def pad_label(label: StyledLine, max_width: int) -> StyledLine:
        if not label or max_width < 6:
            return []
        return [(" ", ""), *fit_line(label, min(measure_width(label), max_width - 2)), (" ", "")]

    left = pad_label(left, width - 4)
    right = pad_label(right, width - 5 - measure_width(left))
    rule = "─" * (width - 4 - measure_width(left) - measure_width(right))
    return [(corners[0] + "─", style), *left, (rule, style), *right, ("─" + corners[1], style)]


class ScrollablePanel(Panel):
    """A Panel that shows a vertically scrollable range of its rows."""

    top_row = 0
    """The index of the first visible row."""

    def update_visible_range(self, row_count: int, height: int) -> range:
        """Clamp `top_row`, update the scrollbar, and return the indexes of the visible rows."""
        self.top_row = max(0, min(self.top_row, row_count - height))
        if row_count > height:
            self.scrollbar_range = self.top_row / row_count, (self.top_row + height) / row_count
        else:
            self.scrollbar_range = 0, 1
        return range(self.top_row, min(self.top_row + height, row_count))

    def action_pan(self, row_delta: int) -> None:
        """Scroll down by `row_delta` rows."""
        self.top_row += row_delta
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.action_pan(_WHEEL_SCROLL_ROWS)

    def on_mouse_scroll_up(self) -> None:
        self.action_pan(-_WHEEL_SCROLL_ROWS)


class TextPanel(ScrollablePanel, can_focus=True):
    """A scrollable panel of read-only text, which `build_lines` produces for a given width."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings("", MOVEMENT_ACTIONS)

    def __init__(
        self, title: str, widget_id: str, build_lines: Callable[[int], list[StyledLine]]
    ) -> None:
        super().__init__(title, widget_id)
        self._build_lines = build_lines

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        lines = self._build_lines(width)
        return [lines[y] for y in self.update_visible_range(len(lines), height)]

    def action_move(self, row_delta: int) -> None:
        self.action_pan(row_delta)

    def action_page(self, page_delta: int) -> None:
        self.action_pan(page_delta * (self.size.height - 2))

    def action_top(self) -> None:
        self.action_pan(-self.top_row)

    def action_bottom(self) -> None:
        self.action_pan(len(self._build_lines(self.size.width - 4)))
