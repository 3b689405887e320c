"""Conversion between byte offsets, character indexes and screen cells within a line."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

from rich.cells import get_character_cell_size

from gridtui.formats.text import decode_losslessly, replace_unprintable

_CHUNK_LENGTH = 1024
# Terminals disagree on what a variation selector does to the width of its neighbour.
_DISPLAY_SUBSTITUTES = {ord("\t"): "→", **dict.fromkeys(range(0xFE00, 0xFE10), "\ufffd")}


def to_display_text(text: str) -> str:
    """Replace each tab and unprintable character in `text` with one visible character."""
    return replace_unprintable(text.translate(_DISPLAY_SUBSTITUTES))


class _CharacterWidthCache(dict[str, int]):
    """Maps a character to its displayed width in cells, computed on first use."""

    def __missing__(self, char: str) -> int:
        width = self[char] = get_character_cell_size(to_display_text(char))
        return width


_get_character_width = _CharacterWidthCache().__getitem__


def count_cells(text: str) -> int:
    """Return the number of terminal cells that `text` occupies when displayed."""
    if text.isascii():
        return len(text)
    starts = range(0, len(text), _CHUNK_LENGTH)
    return sum(_count_chunk_cells(text[start : start + _CHUNK_LENGTH]) for start in starts)


@lru_cache(2048)
def _count_chunk_cells(chunk: str) -> int:
    # Each key measures the text before the cursor several times, and a line may have megabytes.
    return sum(map(_get_character_width, chunk))


class DecodedLine:
    """A line's bytes and text, with conversions between byte offsets, indexes and cells."""

    def __init__(self, line: bytes, encoding: str) -> None:
        self.raw_line = line
        self.encoding = encoding
        self.text = decode_losslessly(line, encoding)

    def count_bytes(self, text: str) -> int:
        """Return the length of `text` in this line's encoding."""
        return len(text.encode(self.encoding, "surrogateescape"))

    def index_to_offset(self, index: int) -> int:
        if index >= len(self.text):
            return len(self.raw_line)
        return self.count_bytes(self.text[:index])

    def offset_to_index(self, offset: int) -> int:
        return len(decode_losslessly(self.raw_line[:offset], self.encoding))

    def index_to_cell(self, index: int) -> int:
        return count_cells(self.text[:index])

    def cell_to_index(self, cell: int) -> int:
        """Return the index of the character at `cell`, or the text's length if there is none."""
        for start in range(0, len(self.text), _CHUNK_LENGTH):
            chunk = self.text[start : start + _CHUNK_LENGTH]
            if (width := count_cells(chunk)) > cell:
                if chunk.isascii():
                    return start + cell
                end_cells = list(accumulate(map(_get_character_width, chunk)))
                return start + bisect_right(end_cells, cell)
            cell -= width
        return len(self.text)

    def get_adjacent_index(self, index: int, direction: int) -> int:
        """Return the next cursor index in `direction` (1 or -1), skipping combining marks."""
        index += direction
        while 0 < index < len(self.text) and not _get_character_width(self.text[index]):
            index += direction
        return index
