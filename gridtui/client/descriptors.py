"""Writes to the standard streams, which another process may have made non-blocking."""

import os
import select


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data` to `fd`, and wait whenever the write would block."""
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(fd, remaining) :]
        except BlockingIOError:
            select.select([], [fd], [])
