"""Appending a command's standard error to its output file, once the command has ended.

While the command runs, the output file has only its standard output. The size of that is written
to a small file before anything is appended, so that a concurrent reader knows where it ends. See
`file_read.build_read_response`.
"""

import os
from typing import Generator, Iterator

from ..shared import filesystem

_COPY_BYTES = 4 * 1024 * 1024


def append_stderr(output_path: str, error_path: str, size_path: str) -> Generator[float, None, int]:
    """Append `error_path` to `output_path`, and return the latter's size before that.

    Repeating an interrupted call gives the same result. After an OSError, nothing is appended.
    """
    output_fd = os.open(filesystem.encode_path(output_path), os.O_WRONLY | os.O_NONBLOCK)
    try:
        stdout_size_bytes = filesystem.read_recorded_size(size_path)
        if stdout_size_bytes is None:
            stdout_size_bytes = os.fstat(output_fd).st_size
            filesystem.record_size(size_path, stdout_size_bytes)
        try:
            yield from _copy_file(error_path, output_fd, stdout_size_bytes)
        except OSError:
            os.ftruncate(output_fd, stdout_size_bytes)
            raise
    finally:
        os.close(output_fd)
    return stdout_size_bytes


def _copy_file(path: str, output_fd: int, output_offset: int) -> Iterator[float]:
    """Copy only what `path` has now, as a background process may write to it indefinitely."""
    size_bytes = filesystem.read_file_range(path, 0, 0).file_size_bytes
    for offset in range(0, size_bytes, _COPY_BYTES):
        if offset:
            yield 0.0
        data = filesystem.read_file_range(path, offset, _COPY_BYTES).data
        filesystem.write_at_offset(output_fd, data, output_offset + offset)
