"""Finds and reads the part of a file that one subjob of a `split` job gets as standard input."""

import os
from collections.abc import Sequence

from gridtui.core.plan import SplitPlan

_SCAN_BYTES = 64 * 1024


def find_part_ranges(fd: int, size_bytes: int, plan: SplitPlan, subjob_index: int) -> list[range]:
    """Return the byte ranges of the header, and of the lines that start in the subjob's share."""
    header_bytes = _skip_lines(fd, 0, plan.header_line_count, size_bytes)

    def find_boundary(part_index: int) -> int:
        offset = header_bytes + (size_bytes - header_bytes) * part_index // plan.part_count
        if part_index == 0:
            return offset
        return _skip_lines(fd, max(header_bytes, offset - 1), 1, size_bytes)

    index = subjob_index // plan.copy_count
    return [range(header_bytes), range(find_boundary(index), find_boundary(index + 1))]


def _skip_lines(fd: int, offset: int, line_count: int, size_bytes: int) -> int:
    """Return the offset after the next `line_count` line feeds, or else `size_bytes`."""
    while line_count:
        data = os.pread(fd, min(_SCAN_BYTES, size_bytes - offset), offset)
        if not data:
            return size_bytes
        *lines, remainder = data.split(b"\n", min(line_count, len(data)))
        line_count -= len(lines)
        offset += len(data) if line_count else len(data) - len(remainder)
    return offset


def read_joined_ranges(fd: int, ranges: Sequence[range], offset: int, length: int) -> bytes:
    """Read up to `length` bytes at `offset` of the concatenation of the byte `ranges` of `fd`."""
    data = b""
    for byte_range in ranges:
        if selected := byte_range[offset : offset + length - len(data)]:
            data += os.pread(fd, len(selected), selected.start)
        offset = max(0, offset - len(byte_range))
    return data
