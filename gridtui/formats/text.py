"""Decoding, escaping, measuring and formatting of text that is shown to users."""

__lazy_modules__ = ["gridtui.formats.suggestions", "rich.cells"]

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

from rich.cells import cell_len

from gridtui.formats.suggestions import find_suggestion

UTF8_BOM = b"\xef\xbb\xbf"
UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")

_CONTROL_PICTURES = {code: 0x2400 + code for code in range(0x20)} | {0x7F: 0x2421}
_UNSAFE_CHARACTER = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def decode_losslessly(data: bytes, encoding: str = "utf-8") -> str:
    """Decode `data`. Each invalid byte becomes one surrogate, and so counts as one column."""
    return data.decode(encoding, "surrogateescape")


def strip_line_ending(line: bytes) -> bytes:
    return line[:-2] if line.endswith(b"\r\n") else line.removesuffix(b"\n")


def replace_unprintable(text: str) -> str:
    """Replace each unprintable character with one visible character, which preserves columns."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char == "\u3000" else "\ufffd"
        for char in text.translate(_CONTROL_PICTURES)
    )


def escape_unprintable(text: str) -> str:
    """Backslash-escape what a terminal would interpret or cannot encode, except for newlines."""
    if text.isprintable():
        return text
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), text)


def escape_to_single_line(text: str) -> str:
    return escape_unprintable(text).replace("\n", "\\n")


def get_display_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    return len(text) if text.isascii() else cell_len(text)


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun` with the matching plural, such as "1 job" or "1,200 jobs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list[T](
    items: Sequence[T],
    max_items: int,
    format_item: Callable[[T], str] = str,
    separator: str = ", ",
    item_count: int | None = None,
) -> str:
    """Format `items` as "A, B and 7 more". The "7 more" counts towards `max_items`.

    If `item_count` is given, `items` need only be the first `max_items` of that many.
    """
    item_count = item_count or len(items)
    displayed = items if item_count <= max_items else items[: max_items - 1]
    text = separator.join(map(format_item, displayed))
    omitted_count = item_count - len(displayed)
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean "X"?' to append to a message, or "" if no choice is likely."""
    suggestion = find_suggestion(word, choices)
    return f' Did you mean "{suggestion}"?' if suggestion else ""


def format_transfer_progress(
    action: str, name: str, transferred_bytes: int, total_bytes: int
) -> str:
    """Return a progress message such as "sending data.csv: 40% of 12.5 MB"."""
    percent = 100 * transferred_bytes // max(1, total_bytes)
    return f"{action} {name[-60:]}: {percent}% of {total_bytes / 1e6:,.1f} MB"


class LineIndex:
    """Converts between offsets in a text and its lines and columns, which count from 1."""

    def __init__(self, text: str) -> None:
        self._line_offsets = [0, *(match.end() for match in re.finditer("\n", text))]

    def get_line_offset(self, line: int) -> int:
        return self._line_offsets[line - 1]

    def get_line_and_column(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_offsets, offset)
        return line, offset - self.get_line_offset(line) + 1
