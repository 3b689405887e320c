"""The directory through which an attempt receives its standard input.

A sender adds chunk files in any order, and the attempt deletes each once it has passed it on. A
chunk is named after its position, so sending it twice is harmless. Every access opens its file
again, because NFS guarantees consistency only from a close to an open.

If the spool has the file INPUT_FILE_NAME, data is written to its position in that file, and its
chunk file is empty. So the data is written only once.
"""

import contextlib
import errno
import os
import struct
import threading
from typing import List, NamedTuple

from .filesystem import encode_utf8, format_path_error, write_at_offset
from .protocol import StdinWriteRequest, StdinWriteResponse
from .stdin_chunks import StdinChunkKind

INPUT_FILE_NAME = "input"
_WRITE_ERROR_PREFIX = b"errno-"
_STATUS_FORMAT = struct.Struct(">qqqq?")


class SpoolStatus(NamedTuple):
    """The progress of an attempt's input, and what another worker needs to continue it."""

    written_bytes: int = 0  # passed on to the command's pipe or file
    consumed_bytes: int = 0  # read from the pipe by the command
    holder_pid: int = 0  # the process that keeps the pipe open; 0 once the input has ended
    pipe_inode: int = 0
    is_writing: bool = False  # whether more than `written_bytes` may have been written


class SpoolChunk(NamedTuple):
    """A chunk file, whose content is data or a message, depending on `kind`."""

    offset: int
    kind: StdinChunkKind
    size_bytes: int
    path: bytes


class StdinSpool:
    """Access to one spool directory. Each method raises OSError if it has been removed."""

    def __init__(self, directory: str) -> None:
        self._directory = encode_utf8(directory)
        self._status_path = self._directory + b"/status"
        self._input_path = encode_utf8(f"{directory}/{INPUT_FILE_NAME}")

    def create_directory(self) -> None:
        """Create the directory with an initial status, unless it exists."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._directory, 0o700)
        with open(self._status_path, "ab", 0) as file:
            if not file.tell():
                file.write(_STATUS_FORMAT.pack(*SpoolStatus()))

    def close(self) -> None:
        """Reject further chunks, so that the directory can be removed."""
        with contextlib.suppress(OSError):
            os.unlink(self._status_path)

    def read_status(self) -> SpoolStatus:
        with open(self._status_path, "rb", 0) as file:
            data = file.read(_STATUS_FORMAT.size)
        return SpoolStatus(*_STATUS_FORMAT.unpack(data.ljust(_STATUS_FORMAT.size, b"\0")))

    def write_status(self, status: SpoolStatus) -> None:
        with open(self._status_path, "r+b", 0) as file:
            file.write(_STATUS_FORMAT.pack(*status))

    def add_chunk(self, offset: int, kind: StdinChunkKind, data: bytes) -> None:
        """Atomically add one chunk."""
        name = f"{offset}-{len(data)}.{kind.value}".encode()
        is_in_place = kind is StdinChunkKind.DATA and self._write_input_file(offset, data)
        self._create_chunk_file(name, b"" if is_in_place else data)

    def _write_input_file(self, offset: int, data: bytes) -> bool:
        """Write `data` to the input file, or return False if the spool has none."""
        try:
            with open(self._input_path, "r+b", 0) as file:
                write_at_offset(file.fileno(), data, offset)
        except FileNotFoundError:
            return False
        except OSError as error:
            # The name has the error number, because an empty file needs no free block.
            self._create_chunk_file(b"%s%d" % (_WRITE_ERROR_PREFIX, error.errno or errno.EIO), b"")
            raise
        return True

    def _create_chunk_file(self, name: bytes, data: bytes) -> None:
        temp_path = b"%s/.%d-%s" % (self._directory, threading.get_ident(), name)
        try:
            with open(temp_path, "wb") as file:
                file.write(data)
            os.rename(temp_path, b"%s/%s" % (self._directory, name))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(temp_path)
            raise

    def list_chunks(self) -> List[SpoolChunk]:
        """Return the complete chunks, ordered by offset, or raise a sender's error in writing."""
        chunks = []
        for name in os.listdir(self._directory):
            if name[:1].isdigit():
                position, _, kind = name.decode().partition(".")
                offset, size_bytes = map(int, position.split("-"))
                path = b"%s/%s" % (self._directory, name)
                chunks.append(SpoolChunk(offset, StdinChunkKind(kind), size_bytes, path))
            elif name.startswith(_WRITE_ERROR_PREFIX):
                error_number = int(name[len(_WRITE_ERROR_PREFIX) :])
                raise OSError(error_number, os.strerror(error_number))
        return sorted(chunks)


def build_write_response(request: StdinWriteRequest) -> StdinWriteResponse:
    """Add the chunk of `request` to its spool, and return the spool's progress or the error."""
    spool = StdinSpool(request.directory)
    try:
        status = spool.read_status()
        kind = StdinChunkKind(request.kind)
        if request.data or kind is not StdinChunkKind.DATA:
            spool.add_chunk(request.offset, kind, request.data)
    except (OSError, ValueError) as error:
        message = format_path_error(request.directory, error)
        return StdinWriteResponse(request.request_id, 0, 0, message)
    return StdinWriteResponse(request.request_id, status.written_bytes, status.consumed_bytes, "")
