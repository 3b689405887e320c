"""Settings of glibc's malloc, for processes that pass on bulk data."""

import contextlib
import functools

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIN_MAPPED_BYTES = 4 * 1024 * 1024
_RETAINED_HEAP_BYTES = 16 * 1024 * 1024


@functools.lru_cache(maxsize=1)
def retain_freed_memory() -> None:
    """Make malloc reuse large buffers. By default it unmaps each, and the next faults in again.

    Threads that start later share one arena, so that a buffer that one has freed can serve another.
    """
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _RETAINED_HEAP_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _MIN_MAPPED_BYTES)
        mallopt(_M_ARENA_MAX, 1)
