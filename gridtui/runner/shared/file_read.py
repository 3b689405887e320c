"""Reads the byte range of one file that a `FileReadRequest` names."""

import os

from .filesystem import find_end_offset, format_path_error, open_regular_file
from .protocol import MAX_READ_BYTES, FileReadRequest, FileReadResponse


def build_read_response(request: FileReadRequest) -> FileReadResponse:
    """Read the byte range that `request` names, and return its data or the error."""
    try:
        return _read_requested_range(request)
    except (OSError, ValueError, OverflowError) as error:
        return build_read_error_response(request, format_path_error(request.path, error))


def _read_requested_range(request: FileReadRequest) -> FileReadResponse:
    fd, file_stat = open_regular_file(request.path, request.follows_symlink)
    try:
        end_offset = find_end_offset(file_stat, request.end_offset, request.end_offset_path)
        size = max(0, end_offset - request.start_offset)
        offset = request.offset if request.offset >= 0 else max(0, size + request.offset)
        length = max(0, min(request.length_bytes, MAX_READ_BYTES, size - offset))
        data = os.pread(fd, length, request.start_offset + offset)
    finally:
        os.close(fd)
    return FileReadResponse(
        request.request_id,
        offset,
        file_size_bytes=size,
        inode=file_stat.st_ino,
        error_message="",
        data=data,
    )


def build_read_error_response(request: FileReadRequest, message: str) -> FileReadResponse:
    """Return a reply to `request` with the error `message` and no data."""
    return FileReadResponse(
        request.request_id, offset=0, file_size_bytes=0, inode=0, error_message=message, data=b""
    )
