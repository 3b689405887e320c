"""The claim log, through which batch jobs take attempts from a shared queue, each at most once.

A pool's spool directory has three parts that every batch job reads:

- `queue`: an entry for each attempt, in start order. Only the engine appends to it.
- `revoked`: the ids of the attempts that must not start. Only the engine appends to it.
- `claims/0`, `claims/1`, ...: symbolic links, whose targets each encode a `Claim`.

A process extends the log by creating the next link from the content of the latest one. Creation is
atomic on an NFS server, and fails if the name exists, so every link has one writer and each claim
follows from its predecessor. A stale cache can hide a link, but then the creation fails.
A link is never changed or deleted while the pool exists.

A batch job's claim advances `offset`, and so takes the entries in between. The engine's claim
advances `queue_size` and `revoked_count`, which publishes what it has appended. An attempt that is
revoked by that claim, and not taken by an earlier one, will therefore never start.
"""

import errno
import os
import struct
from typing import BinaryIO, List, NamedTuple, Optional

QUEUE_FILE_NAME = "queue"
REVOKED_FILE_NAME = "revoked"
TEMPLATE_FILE_NAME = "template"
RERUN_MARKER_SUFFIX = ".rerun"
"""After a batch job's path, it names the file that a second run of that job creates."""
OPTIONS_FILE_NAME = "options"
CLAIMS_DIRECTORY_NAME = "claims"
ENGINE_OWNER = "engine"

ENTRY_HEADER = struct.Struct(">QQ")
"""Starts a queue entry: the attempt id, and the size of the frame with its `StartRequest`."""
REVOKED_ID = struct.Struct(">Q")


class BatchJobOptions(NamedTuple):
    """What the batch jobs of one submission share. It is stored as a JSON list."""

    batch_job_count: int
    group_size: int  # the number of attempts that a batch job runs at a time
    attempt_seconds: Optional[float]  # the longest that an attempt can take, if that is limited
    walltime_seconds: Optional[float]


class Claim(NamedTuple):
    """One record of the log: its writer, and the state of the queue from then on."""

    owner: str  # ENGINE_OWNER, or a batch job's path relative to the pool's directory
    offset: int  # the end of the entries that this claim and its predecessors have taken
    queue_size: int
    revoked_count: int


class ClaimLog:
    """One process's position in a pool's claim log. Each method may raise OSError."""

    def __init__(self, pool_directory: str) -> None:
        self._directory = os.path.join(pool_directory, CLAIMS_DIRECTORY_NAME)
        self._length = 0
        self.latest = Claim(ENGINE_OWNER, 0, 0, 0)

    @property
    def next_path(self) -> str:
        """The link that follows `latest`."""
        return self._get_path(self._length)

    def advance_position(self, count: int = 1) -> bool:
        """Make the claim `count` positions after `latest` the latest, if it is visible."""
        claim = self._read_claim(self._length + count - 1)
        if claim:
            self._length += count
            self.latest = claim
        return claim is not None

    def advance_to_end(self) -> None:
        """Skip to the last visible claim, with a logarithmic number of reads."""
        step = 1
        while self.advance_position(step):
            step *= 2
        while step > 1:
            step //= 2
            self.advance_position(step)

    def append_claim(self, claim: Claim) -> bool:
        """Try to make `claim` the successor of `latest`, and return whether it is."""
        try:
            os.symlink(" ".join(map(str, claim)), self.next_path)
        except FileExistsError:
            # An NFS client that repeats a request, because the reply was lost, gets this error.
            existing = self._read_claim(self._length)
            if existing is None:
                raise
            if existing != claim:
                return False
        self._length += 1
        self.latest = claim
        return True

    def _get_path(self, index: int) -> str:
        return f"{self._directory}/{index}"

    def _read_claim(self, index: int) -> Optional[Claim]:
        try:
            owner, *numbers = os.readlink(self._get_path(index)).split(" ")
        except FileNotFoundError:
            return None
        return Claim(owner, *map(int, numbers))


def read_revoked_ids(pool_directory: str, start: int, end: int) -> List[int]:
    """Return the revoked attempt ids with indexes from `start` up to `end`, or raise OSError."""
    if start == end:
        return []
    size = REVOKED_ID.size
    with open(os.path.join(pool_directory, REVOKED_FILE_NAME), "rb") as file:
        file.seek(start * size)
        data = read_exactly(file, (end - start) * size)
    return [attempt_id for (attempt_id,) in REVOKED_ID.iter_unpack(data)]


def read_exactly(file: BinaryIO, size: int) -> bytes:
    """Read `size` bytes that a claim has published. Raise OSError if they are not visible yet."""
    data = file.read(size)
    if len(data) < size:
        raise OSError(errno.EIO, "The file is shorter than its published size", file.name)
    return data
