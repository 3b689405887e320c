"""The runner's end of its connection to the engine: a non-blocking byte stream and a send queue."""

import contextlib
import os
import select
import time
from math import inf
from typing import Any, Callable, Dict, List, Optional, Tuple

from .shared.framing import RunnerMessage, encode_frame_parts
from .shared.heap import retain_freed_memory
from .shared.pipes import enlarge_pipe
from .shared.protocol import MESSAGE_TAGS, AttemptProgress, AttemptResult

SEND_BUFFER_LIMIT_BYTES = 64 * 1024  # no more messages are encoded while this much is unsent
_BULK_READ_BYTES = 64 * 1024  # a read of this size switches to _MAX_READ_BYTES
_MAX_READ_BYTES = 2 * 1024 * 1024
_SESSION_PIPE_BYTES = 256 * 1024
_COALESCE_SECONDS = 0.0003
_PROGRESS_DELAY_SECONDS = 0.08
_RESULT_DELAY_SECONDS = 0.15
_MAX_MESSAGES_PER_FLUSH = 512


def coalesce_bulk_io(transferred_bytes: int, remaining_bytes: int) -> None:
    """Pause after a short read or write within a large frame, so that the next one is larger.

    sshd moves 32 KiB at a time, and each would otherwise cost an iteration of the event loop.
    """
    if 0 < transferred_bytes < _SESSION_PIPE_BYTES // 2 <= remaining_bytes:
        time.sleep(_COALESCE_SECONDS)


class RunnerTransport:
    """The interface of a non-blocking byte stream between a runner and the engine."""

    def get_poll_events(self, is_writing: bool) -> Dict[int, int]:
        """Return the poll events to wait for, by descriptor. `is_writing` means data is unsent."""
        raise NotImplementedError

    def is_readable(self, ready_fds: Dict[int, int]) -> bool:
        """Return whether to call `read`, after a poll that returned `ready_fds`."""
        return True

    def read(self) -> bytes:
        """Return the bytes received, possibly none. Raise EOFError or OSError once closed."""
        raise NotImplementedError

    def write(self, data: bytearray) -> int:
        """Send a prefix of `data` and return its length, possibly 0. Raise OSError once closed."""
        raise NotImplementedError

    def close(self, reason: Optional[str] = None) -> None:
        """Close the stream, and report `reason`, if given, on the session's standard error."""
        raise NotImplementedError


class StreamTransport(RunnerTransport):
    """A transport over a socket, or over the standard streams that a session handed over.

    The session's process exits when `control_fd`, the socket of the handover, is closed.
    """

    def __init__(self, input_fd: int, output_fd: int, control_fd: Optional[int] = None) -> None:
        self._input_fd = input_fd
        self._output_fd = output_fd
        self._control_fd = control_fd
        self._read_size_bytes = _BULK_READ_BYTES
        self._fds = {fd for fd in (input_fd, output_fd, control_fd) if fd is not None}
        for fd in self._fds:
            os.set_inheritable(fd, False)
            os.set_blocking(fd, False)
            # Each read or write costs an iteration of the event loop.
            enlarge_pipe(fd, _SESSION_PIPE_BYTES)

    def get_poll_events(self, is_writing: bool) -> Dict[int, int]:
        events = {self._input_fd: select.POLLIN}
        if is_writing:
            events[self._output_fd] = events.get(self._output_fd, 0) | select.POLLOUT
        return events

    def is_readable(self, ready_fds: Dict[int, int]) -> bool:
        return self._input_fd in ready_fds

    def read(self) -> bytes:
        try:
            data = os.read(self._input_fd, self._read_size_bytes)
        except BlockingIOError:
            return b""
        if not data:
            raise EOFError
        if len(data) >= _BULK_READ_BYTES:
            self._read_size_bytes = _MAX_READ_BYTES
            retain_freed_memory()
        return data

    def write(self, data: bytearray) -> int:
        try:
            return os.write(self._output_fd, data)
        except BlockingIOError:
            return 0

    def close(self, reason: Optional[str] = None) -> None:
        if reason and self._control_fd is not None:
            with contextlib.suppress(OSError):
                os.write(self._control_fd, reason.encode("utf-8", "replace") + b"\n")
        for fd in self._fds:
            os.close(fd)


class Outbox:
    """A queue of messages to send. It delays progress and results to send them in batches.

    With no transport, messages are discarded: a new connection gets the full state after `Hello`.
    """

    def __init__(self, tags: Dict[Any, str] = MESSAGE_TAGS) -> None:
        self._tags = tags
        self.set_transport(None)

    def set_transport(self, transport: Optional[RunnerTransport]) -> None:
        """Switch to `transport`, and discard everything queued for the previous one."""
        self.transport = transport
        self.pending_messages: List[RunnerMessage] = []
        self.send_buffer = bytearray()
        self._flush_deadline = inf
        self._scheduled_progress: Dict[int, Tuple[float, Callable[[], AttemptProgress]]] = {}

    def get_poll_events(self) -> Dict[int, int]:
        """Return the poll events to wait for, by descriptor."""
        return self.transport.get_poll_events(bool(self.send_buffer)) if self.transport else {}

    def queue_message(self, message: RunnerMessage) -> None:
        """Queue `message` for the next flush."""
        if self.transport:
            self.pending_messages.append(message)
            self._flush_deadline = 0.0

    def schedule_progress(
        self, attempt_id: int, build_progress: Callable[[], AttemptProgress]
    ) -> None:
        """Send `build_progress()` after a short delay, unless `cancel_progress` is called first."""
        if self.transport and attempt_id not in self._scheduled_progress:
            send_at = time.monotonic() + _PROGRESS_DELAY_SECONDS
            self._scheduled_progress[attempt_id] = (send_at, build_progress)

    def cancel_progress(self, attempt_id: int) -> None:
        """Discard the attempt's scheduled progress message, if there is one."""
        self._scheduled_progress.pop(attempt_id, None)

    def queue_result(self, result: AttemptResult) -> None:
        """Queue `result`, which may be delayed briefly to share a frame with later results."""
        if self.transport:
            self.pending_messages.append(result)
            send_at = time.monotonic() + _RESULT_DELAY_SECONDS
            self._flush_deadline = min(self._flush_deadline, send_at)

    def flush(self, can_delay_results: bool) -> float:
        """Write the due messages without blocking, and return the monotonic time of the next.

        With `can_delay_results`, queued messages wait for the flush deadline, to share a frame.
        """
        if self.transport is None:
            return inf
        now = time.monotonic()
        next_progress_at = inf
        while self._scheduled_progress:
            attempt_id, (send_at, build_progress) = next(iter(self._scheduled_progress.items()))
            if send_at > now:
                next_progress_at = send_at
                break
            del self._scheduled_progress[attempt_id]
            self.queue_message(build_progress())
        is_due = not can_delay_results or now >= self._flush_deadline
        if self.pending_messages and is_due and len(self.send_buffer) < SEND_BUFFER_LIMIT_BYTES:
            messages = self.pending_messages[:_MAX_MESSAGES_PER_FLUSH]
            for part in encode_frame_parts(messages, self._tags):
                self.send_buffer += part
            del self.pending_messages[:_MAX_MESSAGES_PER_FLUSH]
            self._flush_deadline = 0.0 if self.pending_messages else inf
        if self.send_buffer:
            written_bytes = self.transport.write(self.send_buffer)
            del self.send_buffer[:written_bytes]
            coalesce_bulk_io(written_bytes, len(self.send_buffer))
        return next_progress_at if self.send_buffer else min(next_progress_at, self._flush_deadline)
