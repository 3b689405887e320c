"""MarkerScanner skips a stream up to its marker."""

import pytest

from gridtui.transports.base import MAX_TAIL_BYTES
from gridtui.transports.marker import MarkerScanner


@pytest.mark.parametrize("chunk_size", [1, 3, 5002, 10_000])
def test_only_bytes_after_first_marker_are_returned(chunk_size):
    stream = b"x" * 5000 + b"MARK" + b"one MARK two"
    scanner = MarkerScanner(b"MARK")
    offsets = range(0, len(stream), chunk_size)
    assert b"".join(scanner.feed(stream[i : i + chunk_size]) for i in offsets) == b"one MARK two"
    assert (scanner.is_found, scanner.skipped_bytes) == (True, 5004)


def test_skipped_tail_is_bounded():
    scanner = MarkerScanner(b"MARK")
    assert scanner.feed(bytes(100_000) + b"end") == b""
    assert not scanner.is_found
    assert len(scanner.skipped_tail) == MAX_TAIL_BYTES
    assert scanner.skipped_tail.endswith(b"end")
