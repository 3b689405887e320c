"""Passes this process's standard input to the command of a waiting task."""

import contextlib
import threading
import time
from collections import deque
from typing import NamedTuple

from gridtui.client.api import EngineClient
from gridtui.client.connection import ResponseStream
from gridtui.client.stdin_reader import StdinReader
from gridtui.client.watch import wait_for_engine_socket
from gridtui.errors import EngineUnavailableError, GridtuiError
from gridtui.protocol.flow_control import MAX_SPOOLED_STDIN_BYTES, AdaptiveWindow
from gridtui.protocol.requests import WriteStdinRequest
from gridtui.protocol.responses import StdinProgress
from gridtui.runner.shared.stdin_chunks import StdinChunkKind

_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.25
_COALESCE_MILLISECONDS = 2
_MAX_PENDING_WRITE_COUNT = 32


class _ForwardingStoppedError(Exception):
    """The job, or the attempt that read the input, has ended."""


class _PendingWrite(NamedTuple):
    request: WriteStdinRequest
    response_stream: ResponseStream[StdinProgress] | None
    """None if no engine accepted the connection."""
    requested_at: float


class StdinForwarder:
    """Sends standard input to a job's only subjob, in a background thread.

    The first bytes are only peeked at, and are offered to each attempt. They are consumed once a
    command has read them all, and the rest of the input then follows to that attempt alone.
    """

    def __init__(self, client: EngineClient, job_id: int, reader: StdinReader) -> None:
        self._client = EngineClient(client.state_directory, autostart=False)
        self._job_id = job_id
        self._reader = reader
        self._stop_event = threading.Event()
        self._progress = StdinProgress()
        self._window = AdaptiveWindow()
        self._pending_writes: deque[_PendingWrite] = deque()
        self._has_offered_data = False
        threading.Thread(target=self._forward_input, daemon=True).start()

    def close(self) -> None:
        """Stop, and consume what the command has read. Call this after the job has ended."""
        self._stop_event.set()
        consumed_bytes = self._progress.consumed_bytes
        if self._has_offered_data:
            with (
                contextlib.suppress(GridtuiError),
                self._client.write_stdin(WriteStdinRequest(self._job_id)) as responses,
            ):
                consumed_bytes = max(consumed_bytes, next(iter(responses)).consumed_bytes)
        self._reader.close(consumed_bytes)

    def _forward_input(self) -> None:
        with contextlib.suppress(_ForwardingStoppedError, EngineUnavailableError):
            try:
                self._wait_until_readable()
                data, is_last = self._reader.peek_data()
                attempt_number = self._offer_first_bytes(data, is_last=is_last)
                self._reader.consume_peeked_data()
                if not is_last:
                    self._send_remaining_input(attempt_number, len(data))
            except OSError as error:
                message = f"Its standard input cannot be read: {error.strerror}".encode()
                number = self._wait_for_attempt(0)
                self._write_chunk(number, 0, StdinChunkKind.ERROR, message)

    def _offer_first_bytes(self, data: bytes, *, is_last: bool) -> int:
        """Send `data` to each attempt until one has read it all, and return that one's number."""
        self._has_offered_data = bool(data)
        attempt_number = 0
        while True:
            attempt_number = self._wait_for_attempt(attempt_number)
            with contextlib.suppress(_ForwardingStoppedError):
                self._write_chunk(attempt_number, 0, StdinChunkKind.DATA, data)
                if is_last:
                    self._write_chunk(attempt_number, len(data), StdinChunkKind.END)
                delay_seconds = _MIN_POLL_SECONDS
                while not data or self._progress.consumed_bytes < len(data):
                    delay_seconds = self._back_off(delay_seconds)
                    self._write_chunk(attempt_number, 0, StdinChunkKind.DATA)
                return attempt_number

    def _wait_for_attempt(self, previous_number: int) -> int:
        """Return the number of the first attempt after `previous_number` that accepts input."""
        delay_seconds = _MIN_POLL_SECONDS
        while True:
            self._finish_write(self._start_write(WriteStdinRequest(self._job_id)))
            if self._progress.is_accepted and self._progress.attempt_number > previous_number:
                return self._progress.attempt_number
            delay_seconds = self._back_off(delay_seconds)

    def _send_remaining_input(self, attempt_number: int, offset: int) -> None:
        """Send the input from `offset` on, with several writes in flight, and then its end."""
        is_at_end = False
        while not is_at_end:
            if not self._reader.wait_until_readable(_COALESCE_MILLISECONDS):
                self._finish_pending_writes(offset, max_pending_bytes=0)
                self._wait_until_readable()
            data, is_at_end = self._read_chunk()
            request = WriteStdinRequest(self._job_id, attempt_number, offset, data=data)
            self._pending_writes.append(self._start_write(request))
            offset += len(data)
            self._finish_pending_writes(offset, self._window.size_bytes)
            delay_seconds = _MIN_POLL_SECONDS
            while offset - self._progress.written_bytes > MAX_SPOOLED_STDIN_BYTES:
                delay_seconds = self._back_off(delay_seconds)
                self._finish_pending_writes(offset, max_pending_bytes=0)
                self._write_chunk(attempt_number, 0, StdinChunkKind.DATA)
        self._finish_pending_writes(offset, max_pending_bytes=-1)
        self._write_chunk(attempt_number, offset, StdinChunkKind.END)

    def _read_chunk(self) -> tuple[bytes, bool]:
        """Read what is available, up to a chunk. Also return whether the input has ended."""
        parts: list[bytes] = []
        remaining_bytes = self._window.chunk_bytes
        deadline = time.monotonic() + _MAX_POLL_SECONDS / 10
        while data := self._reader.read_data(remaining_bytes):
            parts.append(data)
            remaining_bytes -= len(data)
            can_continue = remaining_bytes and time.monotonic() < deadline
            if not (can_continue and self._reader.wait_until_readable(_COALESCE_MILLISECONDS)):
                break
        return b"".join(parts), not data

    def _finish_pending_writes(self, end_offset: int, max_pending_bytes: int) -> None:
        """Confirm the oldest writes, until at most `max_pending_bytes` are in flight."""
        pending = self._pending_writes
        while pending and (
            end_offset - pending[0].request.offset > max_pending_bytes
            or len(pending) > _MAX_PENDING_WRITE_COUNT
        ):
            self._confirm_write(pending.popleft())

    def _write_chunk(
        self, attempt_number: int, offset: int, kind: StdinChunkKind, data: bytes = b""
    ) -> None:
        """Deliver one chunk. A DATA chunk with no `data` only updates the progress."""
        request = WriteStdinRequest(self._job_id, attempt_number, offset, kind=kind, data=data)
        self._confirm_write(self._start_write(request))

    def _confirm_write(self, write: _PendingWrite) -> None:
        """Wait for the response to `write`, and repeat it until the attempt has accepted it."""
        delay_seconds = _MAX_POLL_SECONDS / 8
        while not self._finish_write(write):
            if self._progress.has_attempt_ended:
                raise _ForwardingStoppedError
            delay_seconds = self._back_off(delay_seconds)
            write = self._start_write(write.request)
        self._window.record_response(len(write.request.data), write.requested_at)

    def _start_write(self, request: WriteStdinRequest) -> _PendingWrite:
        if self._stop_event.is_set():
            raise _ForwardingStoppedError
        requested_at = time.monotonic()
        try:
            return _PendingWrite(request, self._client.write_stdin(request), requested_at)
        except GridtuiError:
            return _PendingWrite(request, None, requested_at)

    def _finish_write(self, write: _PendingWrite) -> bool:
        """Store the response to `write` as the progress, and return whether it was accepted."""
        if write.response_stream:
            with contextlib.suppress(GridtuiError), write.response_stream as responses:
                (self._progress,) = responses
                return self._progress.is_accepted
        wait_for_engine_socket(self._client, self._job_id)
        return False

    def _wait_until_readable(self) -> None:
        while not self._reader.wait_until_readable():
            self._back_off(0)

    def _back_off(self, delay_seconds: float) -> float:
        """Sleep for `delay_seconds`, and return the next delay."""
        if self._stop_event.wait(delay_seconds):
            raise _ForwardingStoppedError
        return min(2 * delay_seconds, _MAX_POLL_SECONDS)
