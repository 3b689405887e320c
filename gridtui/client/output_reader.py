"""Follows a subjob's output file as it grows, is truncated or is replaced."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from msgspec import structs

from gridtui.client.api import EngineClient
from gridtui.client.output_scan import scan_outputs
from gridtui.client.watch import wait_for_engine_socket
from gridtui.core.states import TERMINAL_STATES, SubjobState
from gridtui.errors import (
    EngineUnavailableError,
    GridtuiError,
    InvalidInputError,
    NodeUnreachableError,
)
from gridtui.protocol.requests import OutputStream, ScanOutputsRequest, StreamOutputRequest
from gridtui.protocol.responses import OutputChunk

type ChunkSource = Callable[[int, int], OutputChunk]
"""Reads a file, given an offset (from the end if negative) and a maximum number of bytes."""

READ_SIZE_BYTES = 256 * 1024
_MIN_POLL_SECONDS = 0.0125
_POLL_SECONDS = 0.1
_SLOW_POLL_SECONDS = 1.0
_ABANDONED_STATES = (SubjobState.LOST, SubjobState.CANCELLED)


class OutputCursor(NamedTuple):
    """The offset up to which an output file has been read, and the identity of that file."""

    offset: int = 0
    attempt_number: int = 0
    inode: int = 0
    overlap: bytes = b""
    """The bytes just before `offset`. They are read again and compared, to detect a file that was
    truncated and has grown past `offset` since."""


def read_appended_output(
    source: ChunkSource, cursor: OutputCursor, max_bytes: int
) -> tuple[OutputChunk, bool]:
    """Read up to `max_bytes` after `cursor`, and detect a truncated or replaced file.

    Returns:
        The chunk at `cursor.offset`, and whether the file is still the one that `cursor` describes.
        If it is not, earlier offsets are invalid, and the caller must choose a new start offset.
    """
    overlap_bytes = len(cursor.overlap)
    chunk = source(cursor.offset - overlap_bytes, overlap_bytes + max_bytes)
    appended = structs.replace(chunk, data=chunk.data[overlap_bytes:], offset=cursor.offset)
    return appended, _is_same_file(chunk, cursor)


def _is_same_file(chunk: OutputChunk, cursor: OutputCursor) -> bool:
    """Return whether `chunk`, which starts at the overlap of `cursor`, is from the same file."""
    return (
        (chunk.attempt_number, chunk.inode) == (cursor.attempt_number, cursor.inode)
        and chunk.file_size_bytes >= cursor.offset
        and chunk.data.startswith(cursor.overlap)
    )


def read_outputs(
    client: EngineClient,
    request: ScanOutputsRequest,
    follow_output: Callable[[str, OutputStream], Iterator[bytes]],
) -> Iterator[Iterator[bytes]]:
    """Yield the chunks of each output of the unfiltered `request`, to be consumed in order.

    An output that the scan does not complete is continued from `follow_output(subjob_id, stream)`,
    which reads it from its start, and may wait for the engine or the node.
    """
    scan = scan_outputs(client, request)

    def iter_chunks(subjob_id: str, stream: OutputStream) -> Iterator[bytes]:
        yielded_bytes = 0
        with contextlib.suppress(GridtuiError, StopIteration):
            for chunk in next(scan):
                yielded_bytes += len(chunk)
                yield chunk
            return
        for chunk in follow_output(subjob_id, stream):
            if len(chunk) > yielded_bytes:
                yield chunk[yielded_bytes:]
            yielded_bytes = max(0, yielded_bytes - len(chunk))

    return itertools.starmap(iter_chunks, request.outputs)


class OutputFollower:
    """Yields one stream of a subjob's output as it is written, through engine and node outages."""

    def __init__(
        self,
        client: EngineClient,
        subjob_id: str,
        stream: OutputStream,
        stop_event: threading.Event,
        *,
        reconnect_timeout_seconds: float = 0,
    ) -> None:
        """Create a follower. Once `stop_event` is set, it yields only the output that exists.

        For a subjob that has ended, `reconnect_timeout_seconds` is how long to wait for its node.
        """
        self._client = client
        self._subjob_id = subjob_id
        self._stream = stream
        self._stop_event = stop_event
        self._reconnect_timeout_seconds = reconnect_timeout_seconds
        self.attempt_number = 0
        """The attempt that is being read."""

    def follow_attempts(self, first_number: int, offset: int = 0) -> Iterator[bytes]:
        """Yield the output of attempt `first_number` from `offset`, then that of later ones."""
        number = first_number
        while (yield from self.follow_attempt(number, offset)):
            number += 1
            offset = 0

    def follow_attempt(self, number: int, offset: int = 0) -> Generator[bytes, None, bool]:
        """Yield one attempt's output until the attempt ends, restarting if the file is rewritten.

        The generator returns whether the attempt exists.
        """
        self.attempt_number = number
        cursor = OutputCursor(offset)
        delay_seconds = _MIN_POLL_SECONDS
        while True:
            is_last_poll = self._stop_event.is_set()
            for chunk in self._stream_with_retries(cursor.offset):
                if chunk.inode and not cursor.inode:
                    cursor = OutputCursor(cursor.offset, chunk.attempt_number, chunk.inode)
                # A new engine may report no file (inode 0) until the node reconnects.
                if cursor.offset and chunk.inode and not _is_same_file(chunk, cursor):
                    cursor = OutputCursor()
                    break
                if chunk.data:
                    end_offset = cursor.offset + len(chunk.data)
                    cursor = OutputCursor(end_offset, chunk.attempt_number, chunk.inode)
                    delay_seconds = _MIN_POLL_SECONDS
                    yield chunk.data
            else:
                if chunk.data and cursor.offset < chunk.file_size_bytes:
                    continue
                if is_last_poll or not chunk.is_live:
                    return chunk.attempt_number == number
                max_delay_seconds = _POLL_SECONDS if chunk.attempt_number else _SLOW_POLL_SECONDS
                delay_seconds = min(2 * delay_seconds, max_delay_seconds)
                self._stop_event.wait(delay_seconds)

    def _stream_with_retries(self, offset: int) -> Iterator[OutputChunk]:
        """Yield at least one chunk from `offset` on. Retry while the node or engine may recover."""
        deadline = None
        while True:
            request = StreamOutputRequest(
                self._subjob_id, offset, self.attempt_number, self._stream
            )
            try:
                for chunk in self._client.stream_output(request):
                    offset += len(chunk.data)
                    deadline = None
                    yield chunk
                return
            except EngineUnavailableError:
                wait_for_engine_socket(self._client, self._subjob_id.partition(".")[0])
            except InvalidInputError:
                raise
            except GridtuiError as error:
                deadline = deadline or time.monotonic() + self._reconnect_timeout_seconds
                if not self._wait_for_recovery(error, deadline):
                    raise

    def _wait_for_recovery(self, error: GridtuiError, deadline: float) -> bool:
        """Pause and return True if a read that failed with `error` should be tried again."""
        try:
            state = self._client.inspect_subjobs(self._subjob_id)[0].subjob.state
        except EngineUnavailableError:
            return True
        if state not in TERMINAL_STATES:
            # A subjob that ends during the pause gets one more read.
            if self._stop_event.is_set():
                return False
            self._stop_event.wait(_SLOW_POLL_SECONDS)
            return True
        can_reconnect = isinstance(error, NodeUnreachableError) and state not in _ABANDONED_STATES
        if can_reconnect and time.monotonic() < deadline:
            time.sleep(_SLOW_POLL_SECONDS)
            return True
        return False
