"""Drafts: logs of unsaved edits in the state directory, which survive a dropped connection.

A draft file holds a JSON header, the text before the first edit, and then one record per edit, so a
keystroke appends only a few bytes whatever the file's size. The editor that writes a draft holds a
lock on it until the editor exits.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gridtui.console.text.buffer import TextBuffer, TextEdit, TextPosition
from gridtui.console.text.file_io import FileSignature
from gridtui.errors import GridtuiError
from gridtui.state_directory import StateDirectory

DRAFT_FORMAT_VERSION = 1


class OrphanedDraft(NamedTuple):
    """A draft whose editor has exited. `data` is the text with all recorded edits applied."""

    draft_path: Path
    data: bytes
    file_signature: FileSignature
    """The signature of the edited file when the draft was created."""
    modified_at: float


class DraftStore:
    """Writes and finds the drafts of the file at `path`.

    Writes run in a background thread, because the state directory may be on a slow file system. If
    a write fails, `on_failure` is called in that thread with the error message.
    """

    def __init__(
        self, state_directory: StateDirectory, path: Path, on_failure: Callable[[str], None]
    ) -> None:
        self._edited_path = os.path.realpath(path)
        self._state_directory = state_directory
        self._directory = self._state_directory.path / "drafts"
        self._prefix = hashlib.sha256(os.fsencode(self._edited_path)).hexdigest()[:24]
        self._draft_path = self._directory / f"{self._prefix}-{os.urandom(6).hex()}"
        self._on_failure = on_failure
        self._writer = ThreadPoolExecutor(1, "drafts")
        self._file: BinaryIO | None = None
        self._has_draft = False

    def record_edit(
        self, edit: TextEdit, base_lines: list[bytes], file_signature: FileSignature
    ) -> None:
        """Append `edit` to the draft, creating the draft from `base_lines` if there is none."""
        if not self._has_draft:
            self._has_draft = True
            lines = base_lines[:]
            self._enqueue_io(lambda: self._create_draft(lines, file_signature))
        self._enqueue_io(lambda: self._append_edit(edit))

    def discard_draft(self) -> None:
        if self._has_draft:
            self._has_draft = False
            self._enqueue_io(self._remove_draft)

    def delete_orphan(self, orphan: OrphanedDraft) -> None:
        """Delete the file of `orphan` after all edits recorded so far have been written."""
        self._enqueue_io(lambda: self._remove_orphan(orphan))

    def close(self) -> None:
        """Finish pending writes and unlock the draft, so that the next editor can recover it."""
        self._writer.shutdown()
        self._close_file()

    def find_newest_orphan(self) -> OrphanedDraft | None:
        """Return the most recently modified draft that no editor has locked, or None."""
        orphans = []
        for draft_path in self._directory.glob(f"{self._prefix}-*"):
            # Skip a locked draft, whose editor is still running, and an unreadable draft.
            with (
                contextlib.suppress(OSError, ValueError, KeyError),
                draft_path.open("r+b") as stream,
            ):
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                orphans.append(_replay_draft(draft_path, stream))
        return max(orphans, key=lambda orphan: orphan.modified_at, default=None)

    def _enqueue_io(self, operation: Callable[[], None]) -> None:
        def run_operation() -> None:
            try:
                operation()
            except (OSError, GridtuiError) as error:
                self._close_file()
                self._on_failure(str(error).rstrip("."))

        self._writer.submit(run_operation)

    def _create_draft(self, lines: list[bytes], signature: FileSignature) -> None:
        """Create and lock the draft file, and write its JSON header and the base `lines`."""
        self._state_directory.create_private_directory()
        self._directory.mkdir(0o700, exist_ok=True)
        self._draft_path.touch(0o600)
        self._file = self._draft_path.open("wb", buffering=2**20)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        size_bytes = sum(map(len, lines))
        header = {
            "version": DRAFT_FORMAT_VERSION,
            "path": self._edited_path,
            "stamp": signature,
            "size": size_bytes,
        }
        self._file.writelines([json.dumps(header).encode(), b"\n", *lines])

    def _append_edit(self, edit: TextEdit) -> None:
        if self._file:
            self._file.write(b"%d %d %d %d %d\n" % (*edit.start, *edit.end, len(edit.data)))
            self._file.write(edit.data)
            self._file.flush()

    def _remove_draft(self) -> None:
        self._draft_path.unlink(missing_ok=True)
        self._close_file()

    def _remove_orphan(self, orphan: OrphanedDraft) -> None:
        # If the text was restored but the new draft failed, the orphan is still the only copy.
        if self._file or not self._has_draft:
            orphan.draft_path.unlink(missing_ok=True)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()


def _replay_draft(draft_path: Path, stream: BinaryIO) -> OrphanedDraft:
    """Read a draft from `stream` and apply its complete edit records to its base text."""
    header = json.loads(stream.readline())
    if header["version"] != DRAFT_FORMAT_VERSION:
        raise ValueError("the draft has another format version")
    if len(base_data := stream.read(header["size"])) < header["size"]:
        raise ValueError("the draft's base text is truncated")
    buffer = TextBuffer(BytesIO(base_data))
    with contextlib.suppress(ValueError, IndexError):  # The last record may be truncated.
        while (record := stream.readline()).endswith(b"\n"):
            row, offset, end_row, end_offset, size_bytes = map(int, record.split())
            if len(data := stream.read(size_bytes)) < size_bytes:
                break
            edit = TextEdit(TextPosition(row, offset), TextPosition(end_row, end_offset), data)
            buffer.apply_edits([edit], edit.start)
    signature = header["stamp"] and tuple(header["stamp"])
    return OrphanedDraft(
        draft_path=draft_path,
        data=b"".join(buffer.lines),
        file_signature=signature,
        modified_at=os.fstat(stream.fileno()).st_mtime,
    )
