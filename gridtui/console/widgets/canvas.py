"""The base class of the console's custom widgets."""

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gridtui.console.context import ContextConsumer
from gridtui.console.text.formatting import StyledLine, fit_line
from gridtui.console.textual_compat.screen import is_screen_visible


class Canvas(Widget, ContextConsumer):
    """A widget that shows the lines from `draw_lines`, and repaints only those that changed.

    The lines carry all of their styles, so CSS colours, borders and padding have no effect.
    """

    ALLOW_SELECT = False

    def __init__(self, widget_id: str | None = None) -> None:
        super().__init__(id=widget_id)
        self._lines: list[StyledLine] = []
        self._strips: list[Strip] = []
        self._render_key: object = None
        """The size and style table that `_lines` and `_strips` were drawn for."""

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        """Return the widget's content, which is then padded or truncated to `width` by `height`."""
        raise NotImplementedError

    def redraw(self) -> None:
        """Call `draw_lines` again, and repaint the rows that changed."""
        size = self.size
        if not size.area or not is_screen_visible(self.screen):
            self._render_key = None
            return
        if self._render_key != self._get_render_key(size):
            self._render_key = None
            self.refresh()
            return
        lines = self._draw_padded_lines(size)
        changed_rows = [y for y, line in enumerate(lines) if line != self._lines[y]]
        if not changed_rows:
            return
        # A line that has only scrolled keeps its strip.
        old_strips = {tuple(self._lines[y]): self._strips[y] for y in changed_rows}
        for y in changed_rows:
            strip = old_strips.get(tuple(lines[y]))
            self._strips[y] = strip or self._build_strip(lines[y], size.width)
        self._lines = lines
        self.refresh(*(Region(0, y, size.width, 1) for y in changed_rows))

    def render_lines(self, crop: Region) -> list[Strip]:
        """Render the rows in `crop`, after redrawing if the size or the theme has changed."""
        size = self.size
        if self._render_key != (render_key := self._get_render_key(size)):
            self._render_key = render_key
            self._lines = self._draw_padded_lines(size)
            self._strips = [self._build_strip(line, size.width) for line in self._lines]
        # Textual's implementation would apply the CSS styles to every segment again.
        strips = self._strips[crop.y : crop.bottom]
        background = self.background_colors[1]
        for line_filter in self.get_line_filters():
            strips = [strip.apply_filter(line_filter, background) for strip in strips]
        return [strip.crop(crop.x, crop.right) for strip in strips]

    def _get_render_key(self, size: Size) -> object:
        return size, id(self.context.style_table)

    def _draw_padded_lines(self, size: Size) -> list[StyledLine]:
        width, height = size
        lines = self.draw_lines(width, height)[:height] if width > 4 and height else []
        return lines + [[]] * (height - len(lines))

    def _build_strip(self, line: StyledLine, width: int) -> Strip:
        styles = self.context.style_table
        spans = fit_line(line, width)
        return Strip([Segment(text, styles[style]) for text, style in spans if text], width)

    def watch_has_focus(self, _has_focus: bool) -> None:
        # No CSS rule depends on focus, so Textual's restyling would only cause a full repaint.
        self.redraw()
