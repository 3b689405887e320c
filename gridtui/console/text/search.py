"""Find and replace in an edit session.

Matching compares characters, not bytes, so half of a Shift_JIS character never matches.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from gridtui.console.text.buffer import TextPosition
from gridtui.console.text.edit_session import EditSession


class SearchQuery(NamedTuple):
    """A literal string to search for. With `ignore_case`, `text` must be lowercase."""

    text: str = ""
    ignore_case: bool = False

    def fold_case(self, text: str) -> str:
        # "İ" is the only letter whose lowercase form is longer, which would shift indexes.
        return text.replace("İ", "I").lower() if self.ignore_case else text

    def find_match_indexes(
        self, text: str, start: int = 0, stop: int | None = None
    ) -> Iterator[int]:
        """Yield the start index of each non-overlapping match in `text[start:stop]`."""
        text = self.fold_case(text[:stop])
        while self.text and (start := text.find(self.text, start)) >= 0:
            yield start
            start += len(self.text)


def select_next_match(
    session: EditSession, query: SearchQuery, origin: TextPosition, backward: bool = False
) -> bool:
    """Select the first match from `origin`, wrapping around, and return whether there is one."""
    if not query.text:
        return False
    row_count = len(session.buffer.lines)
    if backward:
        rows = chain(range(origin.row, -1, -1), range(row_count - 1, origin.row - 1, -1))
    else:
        rows = chain(range(origin.row, row_count), range(origin.row + 1))
    for visited_count, row in enumerate(rows):
        decoded = session.decode_line(row)
        text = query.fold_case(decoded.text)
        origin_index = None if visited_count else decoded.offset_to_index(origin.byte_offset)
        if backward:
            match_index = text.rfind(query.text, 0, origin_index)
        else:
            match_index = text.find(query.text, origin_index)
        if match_index >= 0:
            start = decoded.index_to_offset(match_index)
            end = decoded.index_to_offset(match_index + len(query.text))
            session.select_range(TextPosition(row, start), TextPosition(row, end))
            return True
    return False


def replace_all_matches(session: EditSession, old_text: str, new_text: str) -> int:
    """Replace every `old_text` with `new_text` as one undo step, and return the count.

    The bytes between the matches are preserved exactly.
    """
    replacement = new_text.encode(session.encoding)
    lines = {}
    count = 0
    for row in range(len(session.buffer.lines)):
        decoded = session.decode_line(row)
        if old_text and old_text in decoded.text:
            segments = []
            offset = 0
            for segment in decoded.text.split(old_text):
                end = offset + decoded.count_bytes(segment)
                segments.append(decoded.raw_line[offset:end])
                offset = end + decoded.count_bytes(old_text)
            lines[row] = replacement.join(segments)
            count += len(segments) - 1
    session.replace_lines(lines)
    return count
