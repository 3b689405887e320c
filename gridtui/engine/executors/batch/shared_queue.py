"""The engine's side of a pool's queue and claim log. `runner.shared.claims` defines the format."""

import contextlib
import os
from collections import deque
from pathlib import Path
from typing import NamedTuple

from gridtui.runner.shared.claims import (
    ENGINE_OWNER,
    ENTRY_HEADER,
    QUEUE_FILE_NAME,
    REVOKED_FILE_NAME,
    REVOKED_ID,
    Claim,
    ClaimLog,
    read_exactly,
    read_revoked_ids,
)


class QueueEntry(NamedTuple):
    """An attempt's id, and its encoded start request."""

    attempt_id: int
    frame: bytes


class QueueUpdate(NamedTuple):
    """The result of `SharedQueue.synchronize_log`."""

    claimed_ids: dict[str, list[int]]
    """The attempts that each batch job has claimed since the previous update, by its path."""
    error: OSError | None
    """If this is None, no batch job will claim an attempt that has been revoked."""


class SharedQueue:
    """Publishes a pool's attempts and revocations, and reads the claims. Each method may block."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._log = ClaimLog(str(directory))
        self._unclaimed_entries: deque[tuple[int, int]] = deque()
        """The end offset and attempt id of each entry after the latest claim's offset."""
        self._revocation_indexes: dict[int, int] = {}
        self._queue = _AppendBuffer(directory / QUEUE_FILE_NAME)
        self._revoked = _AppendBuffer(directory / REVOKED_FILE_NAME)
        self._claimed_ids: dict[str, list[int]] = {}

    @property
    def next_claim_path(self) -> str:
        return self._log.next_path

    def load_published_ids(self) -> set[int]:
        """Read what an earlier engine published, and return the ids that can still be claimed.

        The next update includes the claims made so far.

        Raises:
            OSError: The spool cannot be read.
        """
        log = ClaimLog(str(self._directory))
        # The first claim precedes every submission. Without it, claimed attempts would look new.
        os.lstat(log.next_path)
        log.advance_to_end()
        _, offset, queue_size, revoked_count = log.latest
        revoked_ids = read_revoked_ids(str(self._directory), 0, revoked_count)
        self._revocation_indexes = {id_: index for index, id_ in enumerate(revoked_ids)}
        self._queue.size = queue_size
        self._revoked.size = revoked_count * REVOKED_ID.size
        self._unclaimed_entries.clear()
        with self._queue.path.open("rb") as file:
            while file.tell() < queue_size:
                attempt_id, size = ENTRY_HEADER.unpack(read_exactly(file, ENTRY_HEADER.size))
                self._unclaimed_entries.append((file.seek(size, os.SEEK_CUR), attempt_id))
        published_ids = {id_ for end, id_ in self._unclaimed_entries if end > offset}
        return published_ids - self._revocation_indexes.keys()

    def publish_changes(self, entries: list[QueueEntry], revoked_ids: list[int]) -> None:
        """Publish `entries` and `revoked_ids`. After an error, `synchronize_log` tries again."""
        for attempt_id, frame in entries:
            self._queue.append_data(ENTRY_HEADER.pack(attempt_id, len(frame)) + frame)
            self._unclaimed_entries.append((self._queue.size, attempt_id))
        for attempt_id in revoked_ids:
            if attempt_id not in self._revocation_indexes:
                self._revocation_indexes[attempt_id] = len(self._revocation_indexes)
                self._revoked.append_data(REVOKED_ID.pack(attempt_id))
        if entries or revoked_ids:
            with contextlib.suppress(OSError):
                self._extend_log()

    def synchronize_log(self) -> QueueUpdate:
        """Complete any publication that has failed, and read the new claims."""
        error = None
        try:
            self._extend_log()
        except OSError as caught:
            error = caught
        claimed_ids, self._claimed_ids = self._claimed_ids, {}
        return QueueUpdate(claimed_ids, error)

    def _extend_log(self) -> None:
        """Read the log to its end, and append a claim if there is anything to publish."""
        self._read_claims()
        self._queue.write_data()
        self._revoked.write_data()
        sizes = self._queue.size, len(self._revocation_indexes)
        while (self._log.latest.queue_size, self._log.latest.revoked_count) != sizes:
            self._log.append_claim(Claim(ENGINE_OWNER, self._log.latest.offset, *sizes))
            self._read_claims()

    def _read_claims(self) -> None:
        entries = self._unclaimed_entries
        while self._log.advance_position():
            owner, offset, _, revoked_count = self._log.latest
            if owner == ENGINE_OWNER:
                continue
            claimed_ids = self._claimed_ids.setdefault(owner, [])
            while entries and entries[0][0] <= offset:
                _, attempt_id = entries.popleft()
                if self._revocation_indexes.get(attempt_id, revoked_count) >= revoked_count:
                    claimed_ids.append(attempt_id)


class _AppendBuffer:
    """The data to append to one file. A write after an error starts at the same offset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        """The size of the file once everything is written."""
        self._unwritten = bytearray()

    def append_data(self, data: bytes) -> None:
        self._unwritten += data
        self.size += len(data)

    def write_data(self) -> None:
        if self._unwritten:
            with self.path.open("r+b") as file:
                file.seek(self.size - len(self._unwritten))
                file.write(self._unwritten)
                file.flush()
                os.fsync(file.fileno())
            self._unwritten.clear()
