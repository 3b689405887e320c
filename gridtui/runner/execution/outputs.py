"""Reading the values that a command returns: captured standard output, and `key=value` lines."""

import contextlib
import json
import os
from typing import Dict, Iterator, Optional, Tuple

from ..shared import filesystem
from ..shared.filesystem import decode_utf8, encode_utf8, open_for_append, read_file_range
from ..shared.node_info import NodeInfo
from ..shared.protocol import MAX_OUTPUT_VALUE_BYTES, CaptureSpec

OutputValues = Dict[str, Optional[str]]

_READ_SIZE_BYTES = 1024 * 1024
_LINE_COST_BYTES = 256  # parsing a line takes about as long as reading this much
_MAX_KEY_BYTES = 1024
_MAX_LINE_BYTES = 12 * (MAX_OUTPUT_VALUE_BYTES + _MAX_KEY_BYTES)  # JSON needs up to 12 a character
# These totals keep an `AttemptResult` within one frame.
_MAX_TOTAL_VALUE_BYTES = 2 * 1024 * 1024
_MAX_TOTAL_KEY_BYTES = 256 * 1024


class StdoutMonitor:
    """Follows the private file of a command's standard output, to copy it and enforce its limits.

    A file, unlike a pipe, stays writable for processes that outlive the command.
    """

    def __init__(self, path: str, capture: Optional[CaptureSpec], output_path: str) -> None:
        self._path = path
        self._capture = capture
        self._echo_path = output_path if capture is None or capture.echoes_to_output else None
        self._newline_count = 0
        self.offset = 0
        self.size_bytes = 0
        self.overflow_message: Optional[str] = None

    def read_chunk(self) -> bool:
        """Process the next chunk of output, and return whether there is more to process."""
        try:
            self.size_bytes, data = read_file_range(self._path, self.offset, _READ_SIZE_BYTES)
        except OSError:
            return False
        if not data or self.overflow_message:
            return False
        self.offset += len(data)
        self._newline_count += data.count(b"\n")
        if self._echo_path:
            with contextlib.suppress(OSError), open(open_for_append(self._echo_path), "wb") as file:
                file.write(data)
        line_count = self._newline_count + (0 if data.endswith(b"\n") else 1)
        prefix = "Standard output is over the limit of"
        if self._capture and self.size_bytes > self._capture.max_bytes:
            self.overflow_message = f"{prefix} {self._capture.max_bytes:,} bytes"
        elif self._capture and line_count > self._capture.max_lines:
            self.overflow_message = f"{prefix} {self._capture.max_lines:,} lines"
        return self.offset < self.size_bytes and not self.overflow_message

    def truncate_overflow(self) -> None:
        """Free the disk space of the output that was written after the limit was detected."""
        with contextlib.suppress(OSError):
            os.truncate(encode_utf8(self._path), self.offset)

    def read_result_value(self) -> Optional[str]:
        """Return the output without its final line ending; None if too large or unreadable."""
        try:
            data = read_file_range(self._path, 0, MAX_OUTPUT_VALUE_BYTES + 3).data
        except OSError:
            return None
        return _decode_value(_strip_line_ending(data))


def get_output_values_path(node: NodeInfo, attempt_id: int) -> str:
    """Return GRIDTUI_OUTPUT. Except for a flow's order, the file exists only if it is written."""
    return f"{node.runner_directory}/{attempt_id}.outputs"


def collect_output_values(path: str, values: OutputValues) -> Iterator[float]:
    """Parse the GRIDTUI_OUTPUT file at `path` into `values`, yielding to the loop periodically."""
    total_key_bytes = 0
    total_value_bytes = 0
    with contextlib.suppress(OSError), open(filesystem.open_regular_file(path)[0], "rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        is_line_start = True
        bytes_since_yield = 0
        while file.tell() < size_bytes:
            line = file.readline(_MAX_LINE_BYTES)
            if not line:
                break
            key, value = _parse_output_line(line) if is_line_start else (None, None)
            is_line_start = line.endswith(b"\n")
            if key and (key in values or total_key_bytes < _MAX_TOTAL_KEY_BYTES):
                total_key_bytes += 0 if key in values else _count_bytes(key) + 2
                total_value_bytes -= _count_bytes(values.get(key))
                is_within_limit = total_value_bytes + _count_bytes(value) <= _MAX_TOTAL_VALUE_BYTES
                values[key] = value if is_within_limit else None
                total_value_bytes += _count_bytes(values[key])
            bytes_since_yield += len(line) + _LINE_COST_BYTES
            if bytes_since_yield > _READ_SIZE_BYTES:
                bytes_since_yield = 0
                yield 0.0


def _parse_output_line(line: bytes) -> Tuple[Optional[str], Optional[str]]:
    """Parse `key=value`, or a NUL byte and a JSON pair. The key is None if `line` is invalid."""
    if line.startswith(b"\0"):
        try:
            key, value = map(encode_utf8, json.loads(decode_utf8(line[1:])))
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None, None
    else:
        key, separator, value = _strip_line_ending(line).partition(b"=")
        if not separator:
            return None, None
        key = key.replace(b"\xef\xbb\xbf", b"").strip()  # remove a byte order mark
    return (decode_utf8(key), _decode_value(value)) if len(key) <= _MAX_KEY_BYTES else (None, None)


def _strip_line_ending(data: bytes) -> bytes:
    if data.endswith(b"\r\n"):
        return data[:-2]
    return data[:-1] if data.endswith(b"\n") else data


def _decode_value(data: bytes) -> Optional[str]:
    return decode_utf8(data) if len(data) <= MAX_OUTPUT_VALUE_BYTES else None


def _count_bytes(text: Optional[str]) -> int:
    return len(encode_utf8(text or ""))
