"""The part of an output file that a pane holds in memory, and the poller that updates it.

All offsets are byte offsets in the file. Reads block, so they must run off the event loop.
"""

import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import structs

from gridtui.client.output_reader import (
    READ_SIZE_BYTES,
    ChunkSource,
    OutputCursor,
    read_appended_output,
)
from gridtui.errors import GridtuiError
from gridtui.protocol.responses import OutputChunk

LINE_SEGMENT_BYTES = 2048
"""A line longer than twice this size is displayed in segments of this size."""


class FileIdentity(NamedTuple):
    """Identifies one version of an output file. Offsets are valid only within one version."""

    attempt_number: int = 0
    inode: int = 0
    rewrite_count: int = 0


class FileWindow(NamedTuple):
    """A contiguous range of an output file's bytes, with the file's size and identity."""

    data: bytes = b""
    start_offset: int = 0
    file_size_bytes: int = 0
    file_identity: FileIdentity = FileIdentity()
    is_live: bool = True

    @property
    def end_offset(self) -> int:
        return self.start_offset + len(self.data)

    def iter_lines_from(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, bytes) for each line, starting with the line that contains `offset`."""
        index = max(offset - self.start_offset, 0)
        while index < len(self.data):
            boundaries = self._find_line_boundaries(index)
            for start, end in pairwise(boundaries):
                if end > index:
                    yield self.start_offset + start, self.data[start:end]
            index = boundaries[-1]

    def iter_lines_before(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, bytes) for each line that starts before `offset`, last line first."""
        index = min(offset - self.start_offset, len(self.data))
        while index > 0:
            boundaries = self._find_line_boundaries(index - 1)
            for start, end in reversed(list(pairwise(boundaries))):
                if start < index:
                    yield self.start_offset + start, self.data[start:end]
            index = boundaries[0]

    def _find_line_boundaries(self, index: int) -> list[int]:
        """Return the indexes in `data` that delimit the segments of the line at `index`."""
        data = self.data
        start = data.rfind(b"\n", 0, index) + 1
        end = data.find(b"\n", index) + 1 or len(data)
        # A progress bar is one line, however many times it has been redrawn.
        is_short = end - start <= 2 * LINE_SEGMENT_BYTES
        if is_short or data.find(b"\r", end - LINE_SEGMENT_BYTES, end - 2) >= 0:
            return [start, end]
        # Segments are aligned to file offsets, so that they do not depend on the window's start.
        first = start + LINE_SEGMENT_BYTES - (self.start_offset + start) % LINE_SEGMENT_BYTES
        segment_starts = range(first, end - 4, LINE_SEGMENT_BYTES)
        return [start, *map(self._find_character_start, segment_starts), end]

    def _find_character_start(self, index: int) -> int:
        """Return the first index at or after `index` that is not a UTF-8 continuation byte."""
        return next((i for i in range(index, index + 4) if self.data[i] & 0xC0 != 0x80), index)


_LOOKBEHIND_BYTES = READ_SIZE_BYTES // 2
_MAX_WINDOW_BYTES = 4 * READ_SIZE_BYTES
_OVERLAP_BYTES = 256
_RETRY_DELAY_SECONDS = 2


def create_bytes_source(data: bytes) -> ChunkSource:
    """Return a ChunkSource that reads `data` as if it were a finished output file."""

    def read_chunk(offset: int, max_bytes: int) -> OutputChunk:
        offset = max(0, len(data) + offset) if offset < 0 else offset
        return OutputChunk(
            data=data[offset : offset + max_bytes],
            offset=offset,
            file_size_bytes=len(data),
            inode=1,
            attempt_number=0,
            is_live=False,
        )

    return read_chunk


def read_full_chunk(source: ChunkSource, offset: int, max_bytes: int) -> OutputChunk:
    """Read `max_bytes` at `offset`, repeating short reads until the end of the file."""
    chunk = source(offset, max_bytes)
    data = chunk.data
    while len(data) < max_bytes and chunk.offset + len(data) < chunk.file_size_bytes:
        if not (more_data := source(chunk.offset + len(data), max_bytes - len(data)).data):
            break
        data += more_data
    return structs.replace(chunk, data=data)


def update_window(source: ChunkSource, window: FileWindow, anchor_offset: int | None) -> FileWindow:
    """Return `window` updated to surround `anchor_offset`, or the end of the file if it is None.

    If the file was truncated or replaced, the result has a new `file_identity`.
    """
    if anchor_offset is not None and not _contains_anchor(window, anchor_offset):
        offset = max(0, anchor_offset - _LOOKBEHIND_BYTES)
        return _read_window(source, window, offset, _LOOKBEHIND_BYTES + 2 * READ_SIZE_BYTES)
    unread_bytes = window.file_size_bytes - window.end_offset
    if not window.data or (anchor_offset is None and unread_bytes > READ_SIZE_BYTES):
        return _read_window(source, window, -READ_SIZE_BYTES, READ_SIZE_BYTES)
    identity = window.file_identity
    cursor = OutputCursor(
        offset=window.end_offset,
        attempt_number=identity.attempt_number,
        inode=identity.inode,
        overlap=window.data[-_OVERLAP_BYTES:],
    )
    needs_data = anchor_offset is None or window.end_offset < anchor_offset + READ_SIZE_BYTES
    chunk, is_same_file = read_appended_output(source, cursor, READ_SIZE_BYTES if needs_data else 0)
    if not is_same_file:
        empty = FileWindow(file_identity=FileIdentity(rewrite_count=identity.rewrite_count + 1))
        return _read_window(source, empty, -READ_SIZE_BYTES, READ_SIZE_BYTES)
    data = (window.data + chunk.data)[-_MAX_WINDOW_BYTES:]
    return window._replace(
        data=data,
        start_offset=chunk.offset + len(chunk.data) - len(data),
        file_size_bytes=chunk.file_size_bytes,
        is_live=chunk.is_live,
    )


def _contains_anchor(window: FileWindow, anchor_offset: int) -> bool:
    lookbehind_offset = max(0, anchor_offset - _LOOKBEHIND_BYTES // 2)
    return window.start_offset <= lookbehind_offset and anchor_offset <= window.end_offset


def _read_window(
    source: ChunkSource, previous: FileWindow, offset: int, max_bytes: int
) -> FileWindow:
    """Read a new window at `offset`. A file smaller than in `previous` counts as rewritten."""
    chunk = read_full_chunk(source, offset, max_bytes)
    rewrite_count = previous.file_identity.rewrite_count
    if chunk.file_size_bytes < previous.file_size_bytes:
        rewrite_count += 1
    return FileWindow(
        data=chunk.data,
        start_offset=chunk.offset,
        file_size_bytes=chunk.file_size_bytes,
        file_identity=FileIdentity(chunk.attempt_number, chunk.inode, rewrite_count),
        is_live=chunk.is_live,
    )


class FileWindowPoller:
    """Keeps a FileWindow up to date by polling `source`, in the thread that calls `run`.

    `on_update` is called in that thread with the poller and each changed window or read error. Once
    the file is final, the poller sleeps until the next `set_anchor`.
    """

    def __init__(
        self,
        source: ChunkSource,
        poll_interval_seconds: float,
        on_update: Callable[[FileWindowPoller, FileWindow | GridtuiError], object],
    ) -> None:
        self.source = source
        self._poll_interval_seconds = poll_interval_seconds
        self._on_update = on_update
        self._anchor_offset: int | None = None
        self._wake_event = threading.Event()
        self._is_closed = False
        self.is_paused = False
        """Set to stop polling while the pane is hidden. `set_anchor` clears it."""

    def set_anchor(self, anchor_offset: int | None) -> None:
        """Move the window to `anchor_offset`, or to the end if it is None, and resume polling."""
        self._anchor_offset = anchor_offset
        self.is_paused = False
        self._wake_event.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake_event.set()

    def run_poll_loop(self) -> None:
        """Poll until `close` is called."""
        window = FileWindow()
        is_reported = False
        while not self._is_closed:
            self._wake_event.clear()
            previous = window
            try:
                window = update_window(self.source, window, self._anchor_offset)
            except GridtuiError as error:
                self._on_update(self, error)
                is_reported = False
                self._wake_event.wait(None if self.is_paused else _RETRY_DELAY_SECONDS)
                continue
            if window.file_identity != previous.file_identity and previous.data:
                self._anchor_offset = None
            if window != previous or not is_reported:
                is_reported = True
                self._on_update(self, window)
            # Poll once more after the attempt ends, for output that was written just before.
            is_final = not window.is_live and window == previous
            is_idle = is_final or self.is_paused
            self._wake_event.wait(None if is_idle else self._poll_interval_seconds)
