"""Keeps the flow screen's text as a draft, which survives a quit or a dropped connection."""

from bisect import bisect_left
from collections.abc import Callable

from gridtui.console.text.buffer import TextEdit, TextPosition
from gridtui.console.text.drafts import DraftStore
from gridtui.state_directory import StateDirectory

_START_POSITION = TextPosition(0, 0)


class FlowDraftStore:
    """Stores the flow screen's text as a draft, and restores it when the screen next opens."""

    def __init__(self, state_directory: StateDirectory, on_failure: Callable[[str], None]) -> None:
        # This file is never created. Its path is only a key that is the same in every directory.
        path = state_directory.path / "scratchpad.flow"
        self._drafts = DraftStore(state_directory, path, on_failure)
        self._saved_data = b""

    def restore_text(self) -> str:
        """Take over the newest draft that no console is using, and return its text, or ""."""
        if not (orphan := self._drafts.find_newest_orphan()):
            return ""
        text = orphan.data.decode(errors="replace")
        self.save_text(text)
        self._drafts.delete_orphan(orphan)
        return text

    def save_text(self, text: str) -> None:
        """Record `text` as the draft's contents. Empty text deletes the draft."""
        data = text.encode(errors="replace")
        if not data:
            self._drafts.discard_draft()
        elif data != self._saved_data:
            edit = _compute_edit(self._saved_data, data)
            self._drafts.record_edit(edit, base_lines=[], file_signature=None)
        self._saved_data = data

    def close(self) -> None:
        self._drafts.close()


def _compute_edit(old: bytes, new: bytes) -> TextEdit:
    """Return the smallest single edit that turns `old` into `new`."""
    prefix_length = _measure_common_prefix(old, new)
    suffix_length = _measure_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    start = _START_POSITION.advance_by(old[:prefix_length])
    end = _START_POSITION.advance_by(old[: len(old) - suffix_length])
    return TextEdit(start, end, new[prefix_length : len(new) - suffix_length])


def _measure_common_prefix(first: bytes, second: bytes) -> int:
    lengths = range(min(len(first), len(second)))
    return bisect_left(lengths, True, key=lambda index: first[: index + 1] != second[: index + 1])
