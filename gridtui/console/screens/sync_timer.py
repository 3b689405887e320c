"""Limits how often a continuously changing job redraws a screen, so that keys rarely wait."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from textual.screen import Screen
from textual.timer import Timer

_MAX_TIME_FRACTION = 0.03
"""The part of the wall time that deferred syncs may take. They take longer on a busy host."""
_MAX_INTERVAL_SECONDS = 1
_MAX_IMMEDIATE_CHANGE_COUNT = 6
"""Of a series of changes without a pause, this many are shown at once."""


class SyncTimer:
    """Calls `schedule_sync` for changes to the data of `screen`, at a limited rate."""

    def __init__(self, screen: Screen[None], schedule_sync: Callable[[], object]) -> None:
        self._screen = screen
        self._schedule_sync = schedule_sync
        self._timer: Timer | None = None
        self._last_sync_at = 0.0
        self._last_sync_seconds = 0.0
        self._last_change_at = 0.0
        self._change_count = 0

    def handle_change(self, update_interval_seconds: float) -> None:
        """Schedule a sync now, or defer it if the data has been changing without a pause."""
        now = time.monotonic()
        if now - self._last_change_at > 2 * update_interval_seconds:
            self._change_count = 0
        self._last_change_at = now
        self._change_count += 1
        if self._change_count <= _MAX_IMMEDIATE_CHANGE_COUNT:
            self._schedule_sync()
        else:
            self.defer_sync(update_interval_seconds)

    def defer_sync(self, update_interval_seconds: float) -> None:
        """Schedule a sync at least `update_interval_seconds` after the last one."""
        if self._timer:
            return
        interval_seconds = min(self._last_sync_seconds / _MAX_TIME_FRACTION, _MAX_INTERVAL_SECONDS)
        if not self._screen.is_active:
            # Beneath a dialog, each sync dims the whole screen again.
            interval_seconds = _MAX_INTERVAL_SECONDS
        due_at = self._last_sync_at + max(interval_seconds, update_interval_seconds)
        self._timer = self._screen.set_timer(
            max(due_at - time.monotonic(), 0.001), self._handle_timer
        )

    def _handle_timer(self) -> None:
        self._timer = None
        self._schedule_sync()

    @contextmanager
    def record_sync(self) -> Iterator[None]:
        """Time the sync in the `with` block, which replaces any deferred one."""
        if self._timer:
            self._timer.stop()
            self._timer = None
        started_at = self._last_sync_at = time.monotonic()
        yield
        self._last_sync_seconds = time.monotonic() - started_at
