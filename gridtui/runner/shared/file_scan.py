"""Reads many files for one request: all of each, its last lines, or the lines that match.

A response covers a prefix of the request's files, and is bounded in size and in time. The engine
continues with another request from where it ended.
"""

import contextlib
import os
import re
import signal
import time
from typing import Any, Iterator, List, Optional, Pattern, Tuple

from . import filesystem
from .protocol import FileScanRequest, FileScanResponse, ScannedFile, ScanResult

MAX_SCAN_BYTES = 4 * 1024 * 1024
MAX_LINE_BYTES = 8 * 1024 * 1024
_BLOCK_BYTES = 64 * 1024
_RESPONSE_SECONDS = 0.2
_MAX_SEARCH_CPU_SECONDS = 1.5
_EMPTY_RESULT = ScanResult(inode=0, next_offset=0, size_bytes=0, data_bytes=0, error_message="")
_EMPTY_RESPONSE = FileScanResponse(
    request_id=0, results=[], error_message="", pattern_error="", data=b""
)


class PatternError(Exception):
    """A regular expression is invalid, or exceeded its CPU time limit."""


def build_scan_response(request: FileScanRequest) -> FileScanResponse:
    """Scan the files of `request`. With a pattern, call this only in a process's main thread."""
    scanner = _Scanner(request)
    try:
        if request.pattern is None:
            return scanner.scan_files(None)
        with limit_search_time():
            return scanner.scan_files(compile_pattern(request.pattern))
    except PatternError as error:
        return _EMPTY_RESPONSE._replace(request_id=request.request_id, pattern_error=str(error))


def build_scan_error_response(request: FileScanRequest, message: str) -> FileScanResponse:
    """Return a reply in which all files of `request` have the error `message`."""
    return _EMPTY_RESPONSE._replace(request_id=request.request_id, error_message=message)


def compile_pattern(pattern: str) -> Pattern[str]:
    """Return the compiled `pattern`, or raise PatternError."""
    try:
        return re.compile(pattern)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise PatternError(f"it is not a regular expression: {error}") from None


@contextlib.contextmanager
def limit_search_time() -> Iterator[None]:
    """Raise PatternError in the block once it has used _MAX_SEARCH_CPU_SECONDS."""

    def raise_timeout(*_: Any) -> None:
        raise PatternError(
            f"it took over {_MAX_SEARCH_CPU_SECONDS} s of CPU time for a few lines. "
            "Remove any leading .* and any nested repetition, such as (a+)+"
        )

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_SEARCH_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def select_matching_lines(data: bytes, pattern: Pattern[str]) -> bytes:
    """Return the lines of `data` that contain `pattern`, each with a line end."""
    lines = filesystem.decode_utf8(data).split("\n")
    if not lines[-1]:
        lines.pop()
    return filesystem.encode_utf8("\n".join([*filter(pattern.search, lines), ""]))


class _Scanner:
    """Collects the data of one response."""

    def __init__(self, request: FileScanRequest) -> None:
        self._request = request
        self._remaining_bytes = min(request.max_bytes, MAX_SCAN_BYTES)
        self._deadline = time.monotonic() + _RESPONSE_SECONDS

    @property
    def _is_full(self) -> bool:
        return self._remaining_bytes <= 0 or time.monotonic() > self._deadline

    def scan_files(self, pattern: Optional[Pattern[str]]) -> FileScanResponse:
        results: List[ScanResult] = []
        parts: List[bytes] = []
        for fields in self._request.files:
            file = ScannedFile(*fields)
            try:
                result, data = self._scan_file(file, pattern)
            except (OSError, ValueError, OverflowError) as error:
                message = filesystem.format_path_error(file.path, error)
                result = _EMPTY_RESULT._replace(error_message=message)
                data = b""
            results.append(result)
            parts.append(data)
            if result.next_offset < result.size_bytes or self._is_full:
                break
        return _EMPTY_RESPONSE._replace(
            request_id=self._request.request_id, results=results, data=b"".join(parts)
        )

    def _scan_file(
        self, file: ScannedFile, pattern: Optional[Pattern[str]]
    ) -> Tuple[ScanResult, bytes]:
        fd, file_stat = filesystem.open_regular_file(file.path, self._request.follows_symlink)
        try:
            if file.required_inode not in (None, file_stat.st_ino):
                return _EMPTY_RESULT._replace(inode=file_stat.st_ino), b""
            end = filesystem.find_end_offset(file_stat, file.end_offset, file.end_offset_path)
            end = max(end, file.start_offset)
            offset = file.start_offset + (file.resume_offset or 0)
            if file.resume_offset is None and self._request.tail_line_count is not None:
                offset = _find_tail_offset(fd, offset, end, self._request.tail_line_count)
            if pattern is None:
                data = _read_exactly(fd, offset, max(0, min(end - offset, self._remaining_bytes)))
                self._remaining_bytes -= len(data)
                offset += len(data)
            else:
                data, offset = self._search_range(fd, offset, end, pattern)
        finally:
            os.close(fd)
        result = ScanResult(
            inode=file_stat.st_ino,
            next_offset=offset - file.start_offset,
            size_bytes=end - file.start_offset,
            data_bytes=len(data),
            error_message="",
        )
        return result, data

    def _search_range(
        self, fd: int, offset: int, end: int, pattern: Pattern[str]
    ) -> Tuple[bytes, int]:
        """Return the matching lines from `offset` on, and the offset at which the search ended."""
        parts: List[bytes] = []
        while offset < end:
            try:
                block = _read_whole_lines(fd, offset, end)
            except (OSError, ValueError):
                if not parts:
                    raise
                break  # the matches so far are sent, and the next request reports the error
            offset += len(block)
            matches = select_matching_lines(block, pattern)
            if matches and self._request.stops_at_first_match:
                return b"\n", end
            parts.append(matches)
            self._remaining_bytes -= len(matches)
            if self._is_full:
                break
        return b"".join(parts), offset


def _read_exactly(fd: int, offset: int, length: int) -> bytes:
    data = os.pread(fd, length, offset)
    if len(data) < length:
        raise ValueError("it was truncated while it was read")
    return data


def _read_whole_lines(fd: int, offset: int, end: int) -> bytes:
    """Return about a block of lines from `offset`. Raise ValueError for an overlong line."""
    length = _BLOCK_BYTES
    while length <= MAX_LINE_BYTES:
        block = _read_exactly(fd, offset, min(length, end - offset))
        if offset + length >= end:
            return block
        if b"\n" in block:
            return block[: block.rindex(b"\n") + 1]
        length *= 2
    raise ValueError(f"a line is longer than {MAX_LINE_BYTES >> 20} MiB, and cannot be searched")


def _find_tail_offset(fd: int, start: int, end: int, line_count: int) -> int:
    """Return the offset of the last `line_count` lines between `start` and `end`."""
    if not line_count:
        return end
    block_end = end - 1  # the last byte is in the last line, whether or not it is a line end
    while block_end > start:
        block_start = max(start, block_end - _BLOCK_BYTES)
        block = _read_exactly(fd, block_start, block_end - block_start)
        newline_count = block.count(b"\n")
        if newline_count >= line_count:
            return block_start + len(block.rsplit(b"\n", line_count)[0]) + 1
        line_count -= newline_count
        block_end = block_start
    return start
