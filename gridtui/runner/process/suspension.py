"""Measures how long a batch job has been suspended, so that time limits can exclude that time.

A suspension may come as signals or from a cgroup's freezer, and a stopped process sees neither. So
one process of the job ticks regularly, and any longer gap between two ticks counts as suspended.
"""

import mmap
import struct
import time
from typing import Optional

TICK_SECONDS = 0.25
_MAX_RUNNING_GAP_SECONDS = 2 * TICK_SECONDS
# The suspended time at the last tick, and the most running time that can pass before the next.
# Neither decreases, so reading one value of each of two ticks is wrong by less than one gap.
_STATE = struct.Struct("dd")

_shared_memory: Optional[mmap.mmap] = None


def start_measuring() -> None:
    """Measure suspensions for this process and those that it forks. It must then `record_tick`."""
    global _shared_memory
    _shared_memory = mmap.mmap(-1, _STATE.size)
    _STATE.pack_into(_shared_memory, 0, 0.0, time.monotonic() + _MAX_RUNNING_GAP_SECONDS)


def record_tick() -> None:
    """Record that the job is running now. Call this every TICK_SECONDS."""
    assert _shared_memory
    suspended_seconds = get_suspended_seconds()
    max_running_time = time.monotonic() - suspended_seconds + _MAX_RUNNING_GAP_SECONDS
    _STATE.pack_into(_shared_memory, 0, suspended_seconds, max_running_time)


def get_suspended_seconds() -> float:
    """Return the total time for which the batch job has been suspended; 0 outside a batch job."""
    if _shared_memory is None:
        return 0.0
    suspended_seconds, max_running_time = _STATE.unpack_from(_shared_memory)
    return float(max(suspended_seconds, time.monotonic() - max_running_time))
