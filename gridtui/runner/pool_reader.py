"""A batch job's side of a pool: it claims attempts from the shared queue as slots become free."""

import json
import os
import time
from math import inf
from typing import List, Optional, Set, Tuple

from .shared.claims import (
    ENTRY_HEADER,
    OPTIONS_FILE_NAME,
    QUEUE_FILE_NAME,
    TEMPLATE_FILE_NAME,
    BatchJobOptions,
    Claim,
    ClaimLog,
    read_exactly,
    read_revoked_ids,
)

_WALLTIME_MARGIN_SECONDS = 1.0

PreparedClaim = Tuple[Claim, List[bytes]]


class PoolReader:
    """Claims attempts for one batch job, while they can end within its wall time."""

    def __init__(self, job_path: str, elapsed_seconds: float) -> None:
        """Open the pool of the job at POOL/SUBMISSION/INDEX, which began `elapsed_seconds` ago."""
        submission_directory = os.path.dirname(job_path)
        self._directory = os.path.dirname(submission_directory)
        self._owner = os.path.relpath(job_path, self._directory)
        self._log = ClaimLog(self._directory)
        self._revoked_ids: Set[int] = set()
        self._revoked_count = 0
        self._has_claimed = False
        # A claim that failed with an error may have taken effect, so the same one is tried again.
        self._unconfirmed: Optional[PreparedClaim] = None
        self._started_at = time.monotonic() - elapsed_seconds
        self._options_path = os.path.join(submission_directory, OPTIONS_FILE_NAME)
        self._options = self._read_options()

    @property
    def elapsed_seconds(self) -> float:
        """The time since the batch script started."""
        return time.monotonic() - self._started_at

    def _read_options(self) -> BatchJobOptions:
        with open(self._options_path) as file:
            return BatchJobOptions(*json.load(file))

    def _has_time_for_attempt(self) -> bool:
        attempt_seconds = self._options.attempt_seconds
        if not attempt_seconds:
            return True
        # The engine updates the wall time from the scheduler's listings.
        walltime = self._read_options().walltime_seconds or inf
        return self.elapsed_seconds + attempt_seconds + _WALLTIME_MARGIN_SECONDS <= walltime

    def read_template_frames(self) -> bytes:
        """Return the encoded messages that must precede the pool's start requests."""
        with open(os.path.join(self._directory, TEMPLATE_FILE_NAME), "rb") as file:
            return file.read()

    def claim_attempts(self, unfinished_count: int) -> bytes:
        """Claim an attempt for each free slot, and return their encoded start requests.

        The first claim is made even if the queue is empty, as it shows the engine that the batch
        job has started. It also ignores the wall time, so that every batch job makes progress.

        Raises:
            OSError: The spool is unavailable. The call can be repeated.
        """
        free_count = self._options.group_size - unfinished_count
        while True:
            self._unconfirmed = self._unconfirmed or self._prepare_claim(free_count)
            if not self._unconfirmed:
                return b""
            claim, frames = self._unconfirmed
            is_appended = self._log.append_claim(claim)
            self._unconfirmed = None
            if is_appended:
                self._has_claimed = True
                return b"".join(frames)

    def _prepare_claim(self, count: int) -> Optional[PreparedClaim]:
        """Return a claim of up to `count` attempts with their frames, or None if none is due."""
        if count <= 0:
            return None
        self._log.advance_to_end()
        latest = self._log.latest
        is_empty = latest.offset == latest.queue_size
        if self._has_claimed and (is_empty or not self._has_time_for_attempt()):
            return None
        frames, offset = self._read_entries(count)
        return latest._replace(owner=self._owner, offset=offset), frames

    def _read_entries(self, count: int) -> Tuple[List[bytes], int]:
        """Return the frames of the next `count` unrevoked entries, and the offset after them."""
        _, offset, queue_size, revoked_count = self._log.latest
        self._revoked_ids.update(
            read_revoked_ids(self._directory, self._revoked_count, revoked_count)
        )
        self._revoked_count = revoked_count
        frames: List[bytes] = []
        # The file is opened after the claim was read, as NFS revalidates its cache on an open.
        with open(os.path.join(self._directory, QUEUE_FILE_NAME), "rb") as file:
            file.seek(offset)
            while offset < queue_size and len(frames) < count:
                attempt_id, size = ENTRY_HEADER.unpack(read_exactly(file, ENTRY_HEADER.size))
                frame = read_exactly(file, size)
                offset += ENTRY_HEADER.size + size
                if attempt_id not in self._revoked_ids:
                    frames.append(frame)
        return frames, offset
