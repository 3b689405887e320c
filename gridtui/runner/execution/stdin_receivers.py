"""Passing the chunks of a `StdinSpool` to the file or the pipe that is a command's standard input.

A command must never take a lost connection or a killed process for the end of its input. So a
file is complete before the command starts, and a pipe is closed only on its sender's last chunk.
"""

import contextlib
import fcntl
import os
import select
import signal
import struct
import termios
import time
from typing import List, Optional

from ..process.spawn import spawn_process
from ..process.tree import TOKEN_ENV_NAME, ProcessReaper, ProcessTree
from ..shared.filesystem import decode_utf8, encode_utf8, format_path_error, write_at_offset
from ..shared.pipes import enlarge_pipe
from ..shared.stdin_chunks import StdinChunkKind
from ..shared.stdin_spool import INPUT_FILE_NAME, SpoolChunk, SpoolStatus, StdinSpool

_MIN_POLL_SECONDS = 0.001
_MAX_POLL_SECONDS = 0.25
_LARGE_INPUT_BYTES = 256 * 1024
_LARGE_INPUT_POLL_SECONDS = 0.016
_POLL_FRACTION_OF_IDLE_TIME = 1 / 8
_MAX_BYTES_PER_CALL = 16 * 1024 * 1024
_HOLDER_TOKEN = b"stdin"
# Its standard output is the pipe. It ends by itself once the spool directory has been removed.
_HOLDER_SCRIPT = (
    'trap "" HUP INT TERM USR1 USR2 XCPU; while [ -d "$1" ]; do (exec sleep 5 >/dev/null); done'
)
_INTERRUPTED_MESSAGE = "Its standard input was interrupted, because the runner was killed"


class StdinReceiver:
    """Passes a spool's data on in order. A subclass defines the destination."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.status = SpoolStatus()
        self.is_complete = False
        """Whether all input has been passed on."""
        self.error_message: Optional[str] = None
        """Why the input cannot be completed. The attempt must then fail."""
        self._spool = StdinSpool(directory)
        self._chunk: Optional[SpoolChunk] = None
        self._chunk_data = b""
        self._changed_at = time.monotonic()

    def forward_chunks(self) -> float:
        """Write what the target accepts without blocking. Return the monotonic time to retry."""
        previous_status = self.status
        try:
            if not (self.is_complete or self.error_message):
                self._process_chunks()
            self._update_status()
            if self.status != previous_status:
                self._spool.write_status(self.status)
        except OSError as error:
            cause = format_path_error(self.directory, error)
            self.error_message = f"Its standard input cannot be received: {cause}"
        now = time.monotonic()
        if self.status != previous_status:
            self._changed_at = now
        delay_seconds = (now - self._changed_at) * _POLL_FRACTION_OF_IDLE_TIME
        return now + min(max(self._get_min_poll_seconds(), delay_seconds), _MAX_POLL_SECONDS)

    def close(self) -> None:
        """Stop receiving."""
        self._spool.close()

    def _process_chunks(self) -> None:
        chunks = self._spool.list_chunks()
        max_offset = self.status.written_bytes + _MAX_BYTES_PER_CALL
        for chunk in chunks:
            offset = self.status.written_bytes
            is_next = chunk.kind is StdinChunkKind.DATA and chunk.offset <= offset
            if is_next and (offset >= max_offset or not self._write_chunk(chunk)):
                return
        self._handle_control_chunks(chunks)

    def _write_chunk(self, chunk: SpoolChunk) -> bool:
        """Write the rest of `chunk`. If all of it fits, delete the chunk and return True."""
        if chunk != self._chunk:
            self._chunk_data = _read_chunk(chunk)
            self._chunk = chunk
        if not self._is_writable():
            return False
        start_offset = self.status.written_bytes - chunk.offset
        remaining_bytes = chunk.size_bytes - start_offset
        data = memoryview(self._chunk_data)[start_offset:]
        written_bytes = self._write_data(data, remaining_bytes) if remaining_bytes > 0 else 0
        total_bytes = self.status.written_bytes + written_bytes
        self.status = self.status._replace(written_bytes=total_bytes)
        self._spool.write_status(self.status)
        if written_bytes < remaining_bytes:
            return False
        os.unlink(chunk.path)
        return True

    def _handle_control_chunks(self, chunks: List[SpoolChunk]) -> None:
        """Act on the chunks that end the input, once no data precedes them."""
        chunks_by_kind = {chunk.kind: chunk for chunk in chunks}
        end = chunks_by_kind.get(StdinChunkKind.END)
        if StdinChunkKind.ERROR in chunks_by_kind:
            self.error_message = decode_utf8(_read_chunk(chunks_by_kind[StdinChunkKind.ERROR]))
        elif StdinChunkKind.HANGUP in chunks_by_kind or (
            end and end.offset <= self.status.written_bytes
        ):
            self.is_complete = True
        elif StdinChunkKind.ABANDONED in chunks_by_kind:
            self._handle_abandonment(chunks_by_kind[StdinChunkKind.ABANDONED])

    def _handle_abandonment(self, chunk: SpoolChunk) -> None:
        self.error_message = decode_utf8(_read_chunk(chunk))

    def _write_data(self, data: memoryview, size_bytes: int) -> int:
        """Pass on up to `size_bytes` of a chunk, whose file has `data`, and return how many."""
        raise NotImplementedError

    def _get_min_poll_seconds(self) -> float:
        return _MIN_POLL_SECONDS

    def _is_writable(self) -> bool:
        """Return whether `_write_data` can write at least one byte."""
        return True

    def _update_status(self) -> None:
        """Add to `status` what has happened at the destination."""


class StdinFileReceiver(StdinReceiver):
    """Assembles the input in the file `path`."""

    def __init__(self, directory: str) -> None:
        """Create the spool, or continue an earlier worker's. Raise OSError if that fails."""
        super().__init__(directory)
        self.path = f"{directory}/{INPUT_FILE_NAME}"
        self._spool.create_directory()
        self.status = self._spool.read_status()
        self._fd = os.open(encode_utf8(self.path), os.O_WRONLY | os.O_CREAT, 0o600)

    def close(self) -> None:
        super().close()
        os.close(self._fd)

    def _get_min_poll_seconds(self) -> float:
        """Poll a large input less often, as the sender writes to the file without this process."""
        is_large = self.status.written_bytes >= _LARGE_INPUT_BYTES
        return _LARGE_INPUT_POLL_SECONDS if is_large else _MIN_POLL_SECONDS

    def _write_data(self, data: memoryview, size_bytes: int) -> int:
        # The chunk file is empty, unless NFS did not yet show the sender the input file.
        write_at_offset(self._fd, data, self.status.written_bytes)
        return size_bytes


class StdinPipeReceiver(StdinReceiver):
    """Writes the input to a pipe as it arrives, and counts the bytes that the command has read.

    A small shell, the holder, also has the pipe's write end. It keeps the pipe open if this process
    is killed, and the next worker reaches the pipe through it.
    """

    def __init__(self, directory: str, reaper: ProcessReaper) -> None:
        """Create the spool and the pipe, or continue an earlier worker's. Raise OSError if not."""
        super().__init__(directory)
        self.read_fd: Optional[int] = None
        self._write_fd: Optional[int] = None
        self.is_empty_for_lack_of_sender = False
        self._spool.create_directory()
        self.status = self._spool.read_status()
        try:
            if self.status.pipe_inode:
                self._reopen_pipe()
            else:
                self._create_pipe(reaper)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self._update_consumed_bytes()
        self._close_write_end()
        if self.read_fd is not None:
            os.close(self.read_fd)
            self.read_fd = None
        super().close()

    def _create_pipe(self, reaper: ProcessReaper) -> None:
        self.read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._write_fd, False)
        enlarge_pipe(self._write_fd)
        argv = ["sh", "-c", _HOLDER_SCRIPT, "sh", self.directory]
        search_path = b"/bin:/usr/bin:" + os.environb.get(b"PATH", b"")
        env = {b"PATH": search_path, TOKEN_ENV_NAME: _HOLDER_TOKEN}
        with open(os.devnull, "r+b", 0) as devnull:
            streams = (devnull.fileno(), self._write_fd, devnull.fileno())
            pid = spawn_process("/bin/sh", argv, env, streams)
        # The holder belongs to no attempt, so it is neither signalled nor waited for.
        tree = ProcessTree(0, _HOLDER_TOKEN)
        reaper.register_child(tree, pid)
        reaper.release_tree(tree, keep_background=False)
        self.status = SpoolStatus(holder_pid=pid, pipe_inode=os.fstat(self._write_fd).st_ino)
        self._spool.write_status(self.status)

    def _reopen_pipe(self) -> None:
        """Continue with the pipe of a worker that was killed, or set `error_message`."""
        if not self.status.holder_pid:
            # Whether the command has read the rest can no longer be observed.
            self.status = self.status._replace(consumed_bytes=self.status.written_bytes)
            self.is_complete = True
        elif self.status.is_writing or not self._is_holder_alive():
            self.status = self.status._replace(consumed_bytes=max(1, self.status.written_bytes))
            self.error_message = _INTERRUPTED_MESSAGE
        else:
            self.read_fd = os.open(self._get_holder_pipe_path(), os.O_RDONLY)
            self._write_fd = os.open(self._get_holder_pipe_path(), os.O_WRONLY | os.O_NONBLOCK)

    def _get_holder_pipe_path(self) -> str:
        return f"/proc/{self.status.holder_pid}/fd/1"

    def _is_holder_alive(self) -> bool:
        """Return whether `holder_pid` still has the pipe. A pid alone may have been reused."""
        try:
            return os.readlink(self._get_holder_pipe_path()) == f"pipe:[{self.status.pipe_inode}]"
        except OSError:
            return False

    def _write_data(self, data: memoryview, size_bytes: int) -> int:
        assert self._write_fd is not None
        self._spool.write_status(self.status._replace(is_writing=True))
        return os.write(self._write_fd, data)

    def _is_writable(self) -> bool:
        assert self._write_fd is not None
        poller = select.poll()
        poller.register(self._write_fd, select.POLLOUT)
        return bool(poller.poll(0))

    def _handle_abandonment(self, chunk: SpoolChunk) -> None:
        """End an input that never had data. Fail a partial one once the command has read it all."""
        self._update_consumed_bytes()
        if not self.status.written_bytes:
            self.is_complete = self.is_empty_for_lack_of_sender = True
        elif self.status.consumed_bytes == self.status.written_bytes:
            super()._handle_abandonment(chunk)

    def _update_status(self) -> None:
        self._update_consumed_bytes()
        if self.is_complete:
            self._close_write_end()

    def _update_consumed_bytes(self) -> None:
        if self.read_fd is not None:
            reply = fcntl.ioctl(self.read_fd, termios.FIONREAD, struct.pack("i", 0))
            consumed_bytes = self.status.written_bytes - struct.unpack("i", reply)[0]
            self.status = self.status._replace(consumed_bytes=max(0, consumed_bytes))

    def _close_write_end(self) -> None:
        """Let the command read the end of its input."""
        holder_pid = self.status.holder_pid
        if holder_pid:
            is_holder_alive = self._is_holder_alive()
            self.status = self.status._replace(holder_pid=0)
            with contextlib.suppress(OSError):
                self._spool.write_status(self.status)
            if is_holder_alive:
                with contextlib.suppress(OSError):
                    os.killpg(holder_pid, signal.SIGKILL)
        if self._write_fd is not None:
            os.close(self._write_fd)
            self._write_fd = None


def _read_chunk(chunk: SpoolChunk) -> bytes:
    with open(chunk.path, "rb") as file:
        return file.read()
