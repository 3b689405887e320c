"""Skipping the output that login scripts print before a known marker."""

from gridtui.transports.base import MAX_TAIL_BYTES


class MarkerScanner:
    """Discards a byte stream up to and including the first occurrence of a marker."""

    def __init__(self, marker: bytes) -> None:
        self._marker = marker
        self.is_found = False
        self.skipped_bytes = 0
        self.skipped_tail = b""
        """The last MAX_TAIL_BYTES of the discarded output, for error messages."""

    def feed(self, data: bytes) -> bytes:
        """Return the part of `data` that follows the marker, which may span several chunks."""
        if self.is_found:
            return data
        skipped, marker, remainder = (self.skipped_tail + data).partition(self._marker)
        self.is_found = bool(marker)
        self.skipped_bytes += len(data) - len(remainder)
        self.skipped_tail = skipped[-MAX_TAIL_BYTES:]
        return remainder
