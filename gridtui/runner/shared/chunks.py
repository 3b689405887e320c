"""Reading a manifest's files as chunks, writing chunks back to files, and flow control.

Both ends of a connection use this module, and so do local copies.
"""

import errno
import os
import stat
import time
from collections import deque
from typing import Callable, Iterator, List, Optional, Tuple

from . import filesystem
from .filesystem import create_directories, encode_path, encode_utf8, format_path_error
from .heap import retain_freed_memory
from .manifests import Manifest, ManifestEntry
from .protocol import FileChunk, TransferRequest

_MIN_FREE_BYTES = 4 * 1024 * 1024
CHUNK_SIZE_BYTES = 256 * 1024
BULK_CHUNK_SIZE_BYTES = 1024 * 1024  # for a local copy or a fast link, where it delays nothing
CHUNK_OVERHEAD_BYTES = 128  # the cost of a chunk or a segment, apart from its paths and data
FILE_MODIFIED_MESSAGE = "File was modified during the transfer"
MAX_WINDOW_BYTES = 16 * CHUNK_SIZE_BYTES
_MIN_WINDOW_BYTES = 2 * CHUNK_SIZE_BYTES
_WINDOW_SAMPLE_SECONDS = 0.12


def _get_default_chunk_size() -> int:
    return CHUNK_SIZE_BYTES


def iter_chunks(
    manifest: Manifest,
    transfer_id: str = "",
    request_serial: int = 0,
    start_offset: int = 0,
    get_chunk_size: Callable[[], int] = _get_default_chunk_size,
) -> Iterator[FileChunk]:
    """Yield the chunks of `manifest`'s stream from `start_offset`.

    `get_chunk_size` gives the size in bytes of each chunk.
    If a file cannot be read, the last chunk has an error message and no data.
    """
    chunk = FileChunk(
        transfer_id=transfer_id,
        request_serial=request_serial,
        manifest_digest=manifest.digest,
        offset=start_offset,
        stream_length=sum(entry.size_bytes + 1 for entry in manifest.entries),
        segments=[],
        error_message="",
        data=b"",
    )
    blocks: List[bytes] = []
    free_bytes = get_chunk_size()
    entry_offset = 0
    for entry in manifest.entries:
        source_path, path, mode, mtime_ns, size = entry
        offset = max(0, start_offset - entry_offset)
        entry_offset += size + 1
        while offset <= size:
            length = min(size - offset, free_bytes)
            try:
                blocks.append(_read_segment(entry, offset, length, manifest.rejects_modified_files))
            except OSError as error:
                message = format_path_error(source_path, error)
                yield chunk._replace(segments=[], error_message=message)
                return
            chunk.segments.append((path, mode, mtime_ns, size, offset, length))
            offset += _get_stream_span(size, offset, length)
            free_bytes -= length + len(path) + CHUNK_OVERHEAD_BYTES
            if free_bytes <= 0 and get_chunk_end_offset(chunk) < chunk.stream_length:
                yield chunk._replace(data=b"".join(blocks))
                chunk = chunk._replace(offset=get_chunk_end_offset(chunk), segments=[])
                blocks = []
                free_bytes = get_chunk_size()
    yield chunk._replace(data=b"".join(blocks))


def iter_requested_chunks(
    request: TransferRequest,
    manifest: Manifest,
    get_chunk_size: Callable[[], int] = _get_default_chunk_size,
) -> Iterator[FileChunk]:
    """Yield the chunks that `request` asks for, or all chunks if its digest is out of date."""
    offset = request.offset if request.manifest_digest == manifest.digest else 0
    return iter_chunks(
        manifest, request.transfer_id, request.request_serial, offset, get_chunk_size
    )


def _read_segment(entry: ManifestEntry, offset: int, length: int, rejects_modified: bool) -> bytes:
    """Read `length` bytes of `entry`. Raise OSError if it shrank or, optionally, changed."""
    if stat.S_ISDIR(entry.mode):
        return b""
    fd = filesystem.open_regular_file(entry.source_path)[0]
    try:
        data = os.pread(fd, length, offset)
        file_stat = os.fstat(fd)
    finally:
        os.close(fd)
    is_modified = file_stat.st_mtime_ns != entry.mtime_ns or file_stat.st_size != entry.size_bytes
    if len(data) < length or (rejects_modified and is_modified):
        raise OSError(errno.ESTALE, FILE_MODIFIED_MESSAGE)
    return data


def _get_stream_span(file_size: int, offset: int, length: int) -> int:
    """Return a segment's length in the stream, which is one more if it completes its file."""
    return length + 1 if offset + length == file_size else length


def get_chunk_end_offset(chunk: FileChunk) -> int:
    """Return the stream offset at which the chunk after `chunk` starts."""
    return chunk.offset + sum(_get_stream_span(*segment[3:]) for segment in chunk.segments)


def is_last_chunk(chunk: FileChunk) -> bool:
    """Return whether `chunk` completes its stream, or ends it with an error."""
    return bool(chunk.error_message) or get_chunk_end_offset(chunk) >= chunk.stream_length


def get_chunk_cost_bytes(chunk: FileChunk) -> int:
    """Return how many bytes of the flow control window `chunk` occupies."""
    segment_bytes = sum(len(segment[0]) + CHUNK_OVERHEAD_BYTES for segment in chunk.segments)
    header_bytes = len(chunk.error_message) + len(chunk.manifest_digest) + CHUNK_OVERHEAD_BYTES
    return header_bytes + segment_bytes + len(chunk.data)


class InvalidChunkError(Exception):
    """A chunk is out of order, or has a path or metadata that a correct sender never produces."""


class ChunkWriter:
    """Writes a transfer's chunks as files in a directory that nothing else uses until it ends."""

    def __init__(
        self, directory: str, umask: int, manifest_digest: str = "", offset: int = 0
    ) -> None:
        self.directory = directory
        self._umask = umask
        self.manifest_digest = manifest_digest
        self.offset = offset
        self.stream_length: Optional[int] = None
        self.current_relative_path = ""

    @property
    def is_complete(self) -> bool:
        """Whether the last chunk of the stream has been written."""
        return self.offset == self.stream_length

    def format_error(self, error: OSError) -> str:
        """Return a message for `error` that names the file being written."""
        return format_path_error(f"{self.directory}/{self.current_relative_path}", error)

    def is_disk_full(self, error: OSError) -> bool:
        """Return whether `error` shows a disk that was full already, and not a stream too large."""
        return filesystem.is_disk_full_error(error) and self.offset < _MIN_FREE_BYTES

    def write_chunk(self, chunk: FileChunk) -> None:
        """Write `chunk`, which must start the stream or follow the previous chunk.

        Raises InvalidChunkError for an invalid chunk. After an OSError, the call may be retried.
        """
        is_next = chunk.manifest_digest == self.manifest_digest and chunk.offset == self.offset
        if chunk.offset and not is_next:
            raise InvalidChunkError("a chunk is out of order")
        data = memoryview(chunk.data)
        for relative_path, mode, mtime_ns, size, offset, length in chunk.segments:
            is_valid_range = 0 <= offset <= offset + length <= size and length <= len(data)
            is_valid_metadata = abs(mtime_ns) < 2**63 and 0 <= mode < 2**16
            if not (is_valid_range and is_valid_metadata and _is_safe_relative_path(relative_path)):
                raise InvalidChunkError(f"a chunk has an invalid entry, {relative_path[:200]!r}")
            self.current_relative_path = relative_path
            path = encode_path(f"{self.directory}/{relative_path}")
            if stat.S_ISDIR(mode):
                create_directories(path, self._umask)
                os.chmod(path, mode & 0o777 | 0o700)
            else:
                self._write_segment(path, data[:length], offset)
                if offset + length == size:
                    os.chmod(path, mode & 0o777)
                    os.utime(path, ns=(mtime_ns, mtime_ns))
            data = data[length:]
        self.manifest_digest = chunk.manifest_digest
        self.offset = get_chunk_end_offset(chunk)
        self.stream_length = chunk.stream_length

    def _write_segment(self, path: bytes, data: memoryview, offset: int) -> None:
        """Write `data` at `offset`, creating `path` and its parents. Offset 0 truncates."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (0 if offset else os.O_TRUNC)
        try:
            fd = os.open(path, flags, 0o600)
        except FileNotFoundError:
            create_directories(os.path.dirname(path), self._umask)
            fd = os.open(path, flags, 0o600)
        except PermissionError:
            if not os.path.isfile(path):
                raise
            os.chmod(path, 0o600)  # a read-only file is being transferred again
            fd = os.open(path, flags, 0o600)
        try:
            if offset and os.fstat(fd).st_size < offset:
                raise OSError(errno.ESTALE, "Previously written data is missing")
            filesystem.write_at_offset(fd, data, offset)
        finally:
            os.close(fd)


def _is_safe_relative_path(path: str) -> bool:
    """Return whether `path` is a valid path that cannot leave the directory it is relative to."""
    try:
        components = encode_utf8(path).split(b"/")
    except ValueError:
        return False
    return "\0" not in path and not {b"", b".", b".."} & set(components)


class FlowControlWindow:
    """Limits the unacknowledged chunk bytes in one direction of a connection.

    A cancel or a heartbeat waits behind those bytes. The window grows by the bytes acknowledged in
    the last _WINDOW_SAMPLE_SECONDS, so that wait is short at any bandwidth.
    """

    def __init__(self) -> None:
        retain_freed_memory()
        self.in_flight_bytes = 0
        self._recent_bytes = 0
        self._recent_acks: "deque[Tuple[float, int]]" = deque()

    @property
    def available_bytes(self) -> int:
        """The number of bytes that may be sent now; negative if the window is overfull."""
        return min(_MIN_WINDOW_BYTES + self._recent_bytes, MAX_WINDOW_BYTES) - self.in_flight_bytes

    def get_chunk_size(self) -> int:
        """Return the size in bytes for the next chunk. Larger ones cost less CPU for each byte."""
        is_fast = self._recent_bytes >= MAX_WINDOW_BYTES
        return BULK_CHUNK_SIZE_BYTES if is_fast else CHUNK_SIZE_BYTES

    def acknowledge_bytes(self, size_bytes: int) -> None:
        """Record that the receiver has processed `size_bytes`, and resize the window."""
        now = time.monotonic()
        self.in_flight_bytes -= size_bytes
        self._recent_bytes += size_bytes
        self._recent_acks.append((now, size_bytes))
        while self._recent_acks[0][0] < now - _WINDOW_SAMPLE_SECONDS:
            self._recent_bytes -= self._recent_acks.popleft()[1]
