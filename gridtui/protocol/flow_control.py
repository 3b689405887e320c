"""Limits the data that pipelined requests have in flight."""

import contextlib
import time
from collections.abc import Iterator

from gridtui.runner.shared.protocol import MAX_READ_BYTES

_MIN_WINDOW_BYTES = 256 * 1024
_MAX_WINDOW_BYTES = 8 * 2**20
_MAX_LATENCY_SECONDS = 0.75
_CHUNKS_PER_WINDOW = 4

MAX_SPOOLED_STDIN_BYTES = 2 * _MAX_WINDOW_BYTES
"""The most input that may be sent to an attempt beyond what it has passed to its command."""


class AdaptiveWindow:
    """A window that grows while responses are fast, and shrinks when they queue on the link.

    It fills a link with a long round trip, and on a slow link it delays a cancel only briefly.
    """

    def __init__(self) -> None:
        self.size_bytes = _MIN_WINDOW_BYTES

    @property
    def chunk_bytes(self) -> int:
        """The size of request that keeps several of them in the window."""
        return min(self.size_bytes // _CHUNKS_PER_WINDOW, MAX_READ_BYTES)

    def record_response(self, size_bytes: int, requested_at: float) -> None:
        """Adapt to a request for `size_bytes`, sent at the monotonic time `requested_at`."""
        is_fast = time.monotonic() - requested_at < _MAX_LATENCY_SECONDS
        new_size_bytes = self.size_bytes + (3 * size_bytes if is_fast else -size_bytes // 2)
        self.size_bytes = min(max(_MIN_WINDOW_BYTES, new_size_bytes), _MAX_WINDOW_BYTES)


class WindowBudget:
    """Divides the maximum window among concurrent senders, whose data is in memory.

    No sender waits for another: each gets at least the minimum window, even if a node is stalled.
    """

    def __init__(self) -> None:
        self._sender_count = 0

    @contextlib.contextmanager
    def reserve_bytes(self, window_bytes: int) -> Iterator[int]:
        """Yield how much of `window_bytes` may be in flight until the block ends."""
        self._sender_count += 1
        share_bytes = _MAX_WINDOW_BYTES // self._sender_count
        try:
            yield max(_MIN_WINDOW_BYTES, min(window_bytes, share_bytes))
        finally:
            self._sender_count -= 1
