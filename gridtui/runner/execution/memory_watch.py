"""Samples the memory of a running attempt, to record its peak and to enforce its limit."""

import time
from typing import Callable, Iterable, Optional

from ..process.usage import MemoryMonitor
from ..shared.sizes import format_memory_sizes

# An excess is found within 2 s, and 256 attempts cost under 2% of a core.
_LIMIT_INTERVAL_SECONDS = 1.5
_PEAK_INTERVAL_SECONDS = 4 * _LIMIT_INTERVAL_SECONDS


class MemoryWatch:
    """Decides when to sample an attempt. A `limit_bytes` of 0 means that it has no limit."""

    def __init__(self, limit_bytes: int, get_root_pids: Callable[[], Iterable[int]]) -> None:
        self.monitor = MemoryMonitor(limit_bytes)
        self._get_root_pids = get_root_pids
        self._interval_seconds = _LIMIT_INTERVAL_SECONDS if limit_bytes else _PEAK_INTERVAL_SECONDS
        self.sample_at = self._compute_next_sample_time(time.monotonic())

    def check_limit(self, now: float) -> Optional[str]:
        """Sample if that is due at the monotonic `now`. Return a message if over the limit."""
        if now < self.sample_at:
            return None
        self.sample_at = self._compute_next_sample_time(now)
        used_bytes = self.monitor.find_excess(self._get_root_pids())
        if used_bytes is None:
            return None
        used, limit = format_memory_sizes(used_bytes, self.monitor.limit_bytes)
        return f"Memory limit exceeded: used {used} of {limit}"

    def _compute_next_sample_time(self, now: float) -> float:
        # All attempts use the same times, so that their worker wakes once for them.
        return (now // self._interval_seconds + 1) * self._interval_seconds
