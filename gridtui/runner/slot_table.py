"""Gives each running attempt of a node its own number from 0, which is its GRIDTUI_SLOT.

Workers start prefetched attempts without asking the supervisor, so the table is in memory that they
all share with it. An entry outlives its worker, as the attempt's processes do.
"""

import fcntl
import mmap
import os
from typing import List

_MAX_SLOT_COUNT = 65536
_ENTRY_BYTES = 8
_FREE = 0


class SlotTable:
    """The attempt id at each slot index. The supervisor creates it before it forks any worker."""

    def __init__(self) -> None:
        memory = memoryview(mmap.mmap(-1, _ENTRY_BYTES * (1 + _MAX_SLOT_COUNT))).cast("q")
        self._length = memory[:1]  # of the part of `_attempt_ids` that has ever been used
        self._attempt_ids = memory[1:]
        # A lock on a pipe involves no file system, and the death of its holder releases it.
        read_fd, self.lock_fd = os.pipe()
        os.close(read_fd)

    def acquire_index(self, attempt_id: int) -> int:
        """Return the index that the attempt has already, or else give it the lowest free one."""
        self._set_lock(fcntl.LOCK_EX)
        try:
            attempt_ids = [*self._list_attempt_ids(), _FREE]
            index = attempt_ids.index(attempt_id if attempt_id in attempt_ids else _FREE)
            self.set_index(attempt_id, index)
        finally:
            self._set_lock(fcntl.LOCK_UN)
        return index

    def set_index(self, attempt_id: int, index: int) -> None:
        """Record an index without the lock, as for an attempt of an earlier supervisor."""
        self._length[0] = max(self._length[0], index + 1)
        self._attempt_ids[index] = attempt_id

    def release_index(self, attempt_id: int) -> None:
        """Free the attempt's index, if it has one. This takes no lock, so it never blocks."""
        attempt_ids = self._list_attempt_ids()
        if attempt_id in attempt_ids:
            self._attempt_ids[attempt_ids.index(attempt_id)] = _FREE

    def _list_attempt_ids(self) -> List[int]:
        return self._attempt_ids[: self._length[0]].tolist()

    def _set_lock(self, operation: int) -> None:
        try:  # noqa: SIM105 - this is on the hot path
            fcntl.lockf(self.lock_fd, operation)
        except OSError:
            pass  # only Linux can lock a pipe
