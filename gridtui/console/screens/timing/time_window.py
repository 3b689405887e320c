"""The part of a job's time that is on screen, and its axis."""

import math
from typing import NamedTuple

from gridtui.console.text.formatting import StyledLine
from gridtui.core.timing.job_stats import round_up_interval

_MIN_TICK_SPACING = 8
_LABEL_MARGIN = 3


class TimeWindow(NamedTuple):
    """Maps `width` columns to the time from `start`, in seconds after the job's submit."""

    start: float
    seconds: float
    width: int

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def cell_seconds(self) -> float:
        return self.seconds / self.width

    def list_bounds(self) -> list[float]:
        """Return the time at the left of each column, and at the right of the last."""
        cell_seconds = self.cell_seconds
        return [self.start + column * cell_seconds for column in range(self.width + 1)]

    def get_midpoint(self, column: int) -> float:
        return self.start + (column + 0.5) * self.cell_seconds

    def get_column(self, time: float) -> int:
        """Return the column that contains `time`, or the nearest one."""
        return max(0, min(math.floor((time - self.start) / self.cell_seconds), self.width - 1))


def format_offset(seconds: float) -> str:
    """Format a time on the axis exactly, as in "0s", "1.5s", "2m" or "1h00m30s"."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    if not (hours or minutes):
        return f"{milliseconds / 1000:g}s"
    text = f"{milliseconds / 1000:06.3f}".rstrip("0").rstrip(".") + "s" if milliseconds else ""
    if not hours:
        return f"{minutes}m{text}"
    return f"{hours}h{minutes:02}m{text}" if minutes or text else f"{hours}h"


def list_ticks(window: TimeWindow) -> dict[int, str]:
    """Return the label of each round time in `window`, by column."""
    interval = round_up_interval(_MIN_TICK_SPACING * window.cell_seconds)
    while True:
        indexes = range(math.ceil(window.start / interval), math.ceil(window.end / interval))
        ticks = {window.get_column(n * interval): format_offset(n * interval) for n in indexes}
        label_width = max(map(len, ticks.values()), default=0) + _LABEL_MARGIN
        if len(ticks) < 2 or label_width * window.cell_seconds <= interval:
            return ticks
        interval = round_up_interval(interval * 1.01)


def draw_axis(window: TimeWindow, cursor_column: int) -> StyledLine:
    """Return the axis, with a marker in `cursor_column`."""
    cells: StyledLine = [(" ", "")] * window.width
    for column, label in list_ticks(window).items():
        if column + len(label) < window.width:
            cells[column] = "▏", "frame"
            cells[column + 1 : column + 1 + len(label)] = [(letter, "muted") for letter in label]
    glyph, _ = cells[cursor_column]
    cells[cursor_column] = ("▾", "primary") if glyph in " ▏" else (glyph, "primary reverse")
    return cells
