"""Shared memory in which a process records the path that it is about to access.

A process that is blocked on a hung file system cannot send a message, so its parent reads this.
"""

import mmap
import os
import struct
from typing import NamedTuple

from ..shared.filesystem import decode_utf8, encode_utf8

_MAX_PATH_BYTES = 255
_RECORD = struct.Struct(f"QQ{_MAX_PATH_BYTES + 1}p")
_TEMP_DIRECTORY = struct.Struct(f"{_MAX_PATH_BYTES + 1}p")


class Activity(NamedTuple):
    """The last access that a process has recorded."""

    sequence_number: int  # changes with each access
    attempt_id: int  # 0 if the access is for no attempt
    path: str  # empty if the process is idle


class ActivityRecorder:
    """The record of one child process. It must be created before the fork."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _RECORD.size + _TEMP_DIRECTORY.size)
        self._sequence_number = 0
        self.attempt_id = 0
        self.parent_pid = os.getpid()

    def record_path(self, path: bytes) -> None:
        """Record that this process accesses `path` next, or that it is idle if `path` is empty."""
        self._sequence_number += 1
        _RECORD.pack_into(self._memory, 0, self._sequence_number, self.attempt_id, path)

    def record_temp_directory(self, path: str) -> None:
        """Record the temporary directory that this process is about to create."""
        _TEMP_DIRECTORY.pack_into(self._memory, _RECORD.size, encode_utf8(path))

    def read_temp_directory(self) -> str:
        """Return the path of the child's last `record_temp_directory`."""
        return decode_utf8(_TEMP_DIRECTORY.unpack_from(self._memory, _RECORD.size)[0])

    def read_activity(self) -> Activity:
        """Return the child's last record. It is consistent only while the child is blocked."""
        sequence_number, attempt_id, path = _RECORD.unpack_from(self._memory)
        return Activity(sequence_number, attempt_id, decode_utf8(path))
