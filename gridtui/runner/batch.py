"""The runner's entry point in a batch job. It uses spool files, and exits when its work is done.

For the batch job at PATH, the engine appends to PATH.in and the runner to PATH.out. The
attempts come from the queue of the job's pool, which `shared.claims` describes.
"""

import contextlib
import os
import signal
import sys
import time
from typing import Dict, List, Optional

from .batch_guard import EVICTION_SIGNALS, fork_guarded_supervisor
from .journal import Journal
from .pool_reader import PoolReader
from .service import RunnerService
from .shared.claims import RERUN_MARKER_SUFFIX
from .shared.filesystem import decode_utf8, encode_utf8
from .shared.framing import encode_frames
from .shared.node_info import NodeInfo, collect_node_info
from .shared.protocol import BatchJobFinished, Pong
from .shared.rank_hosts import RANK_HOSTS_VARIABLE
from .transport import RunnerTransport

_READ_INTERVAL_SECONDS = 0.25
_CLAIM_RETRY_SECONDS = 60


class FileTransport(RunnerTransport):
    """A transport over the spool files PATH.in and PATH.out on a shared file system.

    Each call reopens its file, because NFS guarantees consistency only from a close to an open.
    """

    def __init__(self, path: bytes) -> None:
        self._path = path
        self._read_offset = 0
        self._write_offset = 0

    def get_poll_events(self, is_writing: bool) -> Dict[int, int]:
        return {}

    def read(self) -> bytes:
        try:
            with open(self._path + b".in", "rb", 0) as file:
                file.seek(self._read_offset)
                data = file.read()
        except FileNotFoundError:
            raise EOFError from None
        except OSError:
            return b""
        self._read_offset += len(data)
        return data

    def write(self, data: bytearray) -> int:
        try:
            with open(self._path + b".out", "r+b", 0) as file:
                written_bytes = os.pwrite(file.fileno(), data, self._write_offset)
        except OSError:
            return 0
        self._write_offset += written_bytes
        return written_bytes

    def close(self, reason: Optional[str] = None) -> None:
        if reason:
            print(reason, file=sys.stderr)


def main() -> None:
    """Run a batch job, given PATH, a host name, a heartbeat interval and a start time."""
    path, host, heartbeat_seconds, started_at = map(os.fsencode, sys.argv[1:])
    os.umask(0o077)
    try:
        os.mkdir(path)
    except FileExistsError:
        # The job was requeued or submitted twice, or the engine no longer needs it.
        with contextlib.suppress(OSError):
            open(path + RERUN_MARKER_SUFFIX.encode(), "wb").close()
        return
    node_name = decode_utf8(host) or os.uname()[1]
    rank_hosts = os.environ.pop(RANK_HOSTS_VARIABLE, "")
    node = collect_node_info(node_name, path)._replace(hostname=node_name)
    elapsed_seconds = time.time() - float(started_at or time.time())
    pool = PoolReader(os.fsdecode(path), elapsed_seconds)
    fork_guarded_supervisor(
        encode_utf8(node_name), lambda: _append_heartbeat(path), float(heartbeat_seconds)
    )
    loop = BatchLoop(node, pool, float(heartbeat_seconds), rank_hosts)
    loop.run_until_finished(FileTransport(path))


def _build_heartbeat() -> Pong:
    return Pong(ping_sent_at=0.0, node_time=time.time(), load_average=0.0)


def _append_heartbeat(path: bytes) -> None:
    """Add a heartbeat to PATH.out, after the supervisor has ended."""
    with contextlib.suppress(OSError), open(path + b".out", "r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(encode_frames([_build_heartbeat()]))


class BatchLoop:
    """Claims and runs attempts, and sends heartbeats, until no work remains."""

    def __init__(
        self, node: NodeInfo, pool: PoolReader, heartbeat_seconds: float, rank_hosts: str
    ) -> None:
        self._node = node
        self._journal = Journal(node.runner_directory + "/journal")
        self._service = RunnerService(
            node, self._journal, allows_takeover=False, rank_hosts=rank_hosts
        )
        self._outbox = self._service.outbox
        self._pool = pool
        self._heartbeat_seconds = heartbeat_seconds
        self._next_heartbeat_at = time.monotonic() + heartbeat_seconds
        self._claim_failing_since: Optional[float] = None
        self._eviction_signals: List[int] = []
        self._is_evicted = False
        for signal_number in EVICTION_SIGNALS:
            signal.signal(signal_number, lambda number, _: self._eviction_signals.append(number))
        signal.signal(signal.SIGUSR1, lambda *_: None)

    def run_until_finished(self, transport: RunnerTransport) -> None:
        """Return once every attempt has ended and every message is written."""
        service, outbox = self._service, self._outbox
        service.connect(transport)
        outbox.flush(can_delay_results=False)
        if outbox.send_buffer:
            directory = self._node.runner_directory
            sys.exit(f"{directory}.out cannot be written. Check for a full disk.")
        service.handle_frames(self._pool.read_template_frames())
        deadline = 0.0
        while True:
            if self._claim_attempts():
                deadline = 0.0
            is_idle = not service.has_work() and self._claim_failing_since is None
            if is_idle:
                break
            deadline = self._run_iteration(deadline)
        if not self._is_evicted:
            outbox.queue_message(BatchJobFinished(time.time()))
        deadline = 0.0
        while outbox.pending_messages or outbox.send_buffer:
            deadline = self._run_iteration(deadline)

    def _evict_if_signalled(self) -> None:
        if not self._is_evicted and (self._eviction_signals or not self._outbox.transport):
            self._is_evicted = True
            self._service.evict_attempts("Its batch job was ended", self._pool.elapsed_seconds)

    def _claim_attempts(self) -> bool:
        """Claim attempts for the free slots, and return whether there were any."""
        self._evict_if_signalled()
        failing_since, self._claim_failing_since = self._claim_failing_since, None
        # A host that cannot start attempts would otherwise take the whole queue from the others.
        if self._is_evicted or self._service.has_launch_failed:
            return False
        unfinished_count = self._service.count_unfinished_attempts()
        try:
            frames = self._pool.claim_attempts(unfinished_count)
        except OSError as error:
            self._claim_failing_since = failing_since or time.monotonic()
            failing_seconds = time.monotonic() - self._claim_failing_since
            if failing_seconds > _CLAIM_RETRY_SECONDS and not self._service.has_work():
                sys.exit(f"No subjob can be claimed: {error}")
            return False
        self._service.handle_frames(frames)
        return bool(frames)

    def _run_iteration(self, deadline: float) -> float:
        """Wait for an event or the monotonic `deadline`, do what is ready, and return the next."""
        outbox = self._outbox
        interval_seconds = min(_READ_INTERVAL_SECONDS, self._heartbeat_seconds)
        ready_fds = self._service.wait_for_events(
            min(deadline, time.monotonic() + interval_seconds)
        )
        self._evict_if_signalled()
        is_flushed = not outbox.pending_messages and not outbox.send_buffer
        if is_flushed and time.monotonic() >= self._next_heartbeat_at:
            self._next_heartbeat_at = time.monotonic() + self._heartbeat_seconds
            # Every result is now in PATH.out, so the journal no longer needs it.
            self._journal.drop_ended_attempts(list(self._journal.entries))
            outbox.queue_message(_build_heartbeat())
        return self._service.run_iteration(ready_fds)
