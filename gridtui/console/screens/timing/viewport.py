"""The timeline's zoom, scroll position and cursor, in seconds after the job's submit."""

import math
from itertools import takewhile

from gridtui.console.screens.timing.time_window import TimeWindow
from gridtui.core.timing.layout import TimelineLayout
from gridtui.core.timing.wall_time import PhaseKind

_MIN_WINDOW_SECONDS = 0.01
_MIN_LIVE_SECONDS = 10
_LIVE_GROWTH_FACTOR = 1.25
"""A live job's scale changes by this factor at a time, so that most frames keep their bars."""


class Viewport:
    """Shows the whole job until it is zoomed or panned."""

    def __init__(self) -> None:
        self.width = 1
        self.cursor_time = 0.0
        self._zoomed_range: tuple[float, float] | None = None
        """The window's start and length."""
        self._fitted_range = 0.0, 1.0
        self._job_seconds = 0.0

    @property
    def window(self) -> TimeWindow:
        return TimeWindow(*(self._zoomed_range or self._fitted_range), self.width)

    @property
    def is_zoomed(self) -> bool:
        return self._zoomed_range is not None

    @property
    def cursor_column(self) -> int:
        return self.window.get_column(self.cursor_time)

    def fit_layout(self, layout: TimelineLayout) -> None:
        """Adapt to the job's current length. A window that showed its latest time follows it."""
        outline, window = layout.timings.outline, self.window
        was_following = self.is_zoomed and window.start <= self._job_seconds <= window.end
        self._job_seconds = outline.wall_seconds
        # A job that is submitted hours before its start time would be mostly empty.
        first_waits = takewhile(lambda phase: phase.kind is PhaseKind.QUEUED, layout.phases)
        start = max((phase.end for phase in first_waits if phase.cause and layout.table), default=0)
        seconds = max(self._job_seconds - start, _MIN_WINDOW_SECONDS)
        if outline.job.ended_at is None:
            exponent = math.ceil(math.log(max(seconds / _MIN_LIVE_SECONDS, 1), _LIVE_GROWTH_FACTOR))
            seconds = _MIN_LIVE_SECONDS * _LIVE_GROWTH_FACTOR**exponent
        self._fitted_range = start, seconds
        if was_following and self._job_seconds > window.end:
            self._set_range(self._job_seconds - window.seconds / 2, window.seconds)

    def _set_range(self, start: float, seconds: float) -> None:
        """Set the window within the job's time, and keep the cursor in it."""
        limit = sum(self._fitted_range)
        seconds = min(max(seconds, _MIN_WINDOW_SECONDS), limit)
        start = max(0, min(start, limit - seconds))
        is_whole_job = math.isclose(seconds, self._fitted_range[1]) or (
            seconds == limit and not self._fitted_range[0]
        )
        is_fitted = is_whole_job and math.isclose(start, self._fitted_range[0], abs_tol=1e-6)
        self._zoomed_range = None if is_fitted else (start, seconds)
        window = self.window
        if not window.start <= self.cursor_time <= window.end:
            self.cursor_time = window.get_midpoint(self.cursor_column)

    def zoom_by(self, factor: float, anchor_time: float) -> None:
        """Multiply the window's length by `factor`, keeping `anchor_time` in its column."""
        window = self.window
        seconds = max(window.seconds * factor, _MIN_WINDOW_SECONDS)
        self._set_range(
            anchor_time - (anchor_time - window.start) * seconds / window.seconds, seconds
        )

    def reset_zoom(self) -> None:
        self._set_range(*self._fitted_range)

    def pan_by(self, column_count: int) -> None:
        window = self.window
        self._set_range(window.start + column_count * window.cell_seconds, window.seconds)

    def move_cursor(self, time: float) -> None:
        """Put the cursor at `time`, and centre the window on it if it is outside."""
        window = self.window
        self.cursor_time = max(0, min(time, self._job_seconds))
        if not window.start <= self.cursor_time <= window.end:
            self._set_range(self.cursor_time - window.seconds / 2, window.seconds)
