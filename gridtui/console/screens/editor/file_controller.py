"""Loading and saving of the editor's file, with confirmation before any data is lost."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from textual.screen import Screen

from gridtui.console.dialogs.choice import ChoiceDialog
from gridtui.console.text import file_io
from gridtui.console.text.buffer import TextEdit, TextPosition
from gridtui.console.text.drafts import DraftStore, OrphanedDraft
from gridtui.console.text.edit_session import EditSession
from gridtui.formats.text import escape_to_single_line
from gridtui.state_directory import StateDirectory

type Callback = Callable[[], object]


def _do_nothing() -> None:
    pass


class FileController:
    """Loads, saves and reloads the editor's file, and records unsaved edits as a draft.

    Dialogs and notifications are shown on `screen`. `on_change` is called when the buffer or
    `status_text` may have changed.
    """

    def __init__(
        self, screen: Screen[None], path: Path, session: EditSession, on_change: Callback
    ) -> None:
        self._screen = screen
        self._path = path
        self._file_name = escape_to_single_line(path.name)
        self._session = session
        self._buffer = session.buffer
        self._on_change = on_change
        self._base_signature: file_io.FileSignature = None
        """The version on disk that a save may replace without confirmation."""
        self._seen_signature: file_io.FileSignature = None
        """The version most recently seen on disk, so that each change is reported once."""
        self._drafts = DraftStore(StateDirectory.from_environ(), path, self._report_draft_failure)
        self._buffer.on_edit = lambda edit: self._drafts.record_edit(
            edit, self._buffer.lines, self._base_signature
        )
        self._template_revision: int | None = None
        """The buffer's revision when a template was loaded, until the next load or save."""
        self.status_text = ""

    @property
    def has_unedited_template(self) -> bool:
        return self._template_revision == self._buffer.revision

    def load_template(self, template: bytes) -> None:
        """Fill an empty buffer with `template`, which does not count as an unsaved edit."""
        if not self._buffer.size_bytes:
            self._buffer.load_lines(template.splitlines(keepends=True))
            self._template_revision = self._buffer.revision
            self.status_text = "new file, from a template"

    def load_file(self) -> None:
        """Read the file into the buffer. Raise OSError if it cannot be read."""
        lines, self._base_signature = file_io.read_lines(self._path)
        self._seen_signature = self._base_signature
        self._buffer.load_lines(lines)
        self._template_revision = None
        self._drafts.discard_draft()
        self._session.jump_to_position(self._session.cursor)
        self.status_text = "" if self._base_signature else "new file"

    def close(self) -> None:
        """Stop recording edits, and keep the draft only if there are unsaved edits."""
        if not self._buffer.is_dirty:
            self._drafts.discard_draft()
        self._drafts.close()

    def offer_draft_recovery(self) -> None:
        """Ask whether to restore the unsaved edits of an earlier editor, if there are any."""
        if not (orphan := self._drafts.find_newest_orphan()):
            return
        if orphan.data == b"".join(self._buffer.lines):
            self._drafts.delete_orphan(orphan)
            return
        modified_time = time.strftime("%b %d, %H:%M", time.localtime(orphan.modified_at))
        body = f"Edits to {self._file_name} from {modified_time} were never saved."
        if orphan.file_signature != self._base_signature:
            body += " The file has changed since, and restoring replaces those changes."
        restore = partial(self._restore_draft, orphan)
        discard = partial(self._drafts.delete_orphan, orphan)
        callbacks = {("r", "Restore"): restore, ("d", "Discard"): discard}
        self._show_choice("Restore unsaved edits?", body, callbacks)

    def _restore_draft(self, orphan: OrphanedDraft) -> None:
        edit = TextEdit(TextPosition(0, 0), self._buffer.end_position, orphan.data)
        self._buffer.apply_edits([edit], self._session.cursor)
        self._session.jump_to_position(self._session.cursor)
        self._drafts.delete_orphan(orphan)

    def check_external_change(self) -> None:
        """Reload the file if it changed on disk, after confirmation if there are unsaved edits.

        The screen calls this periodically, because polling also detects changes on NFS.
        """
        try:
            signature = file_io.get_file_signature(self._path)
        except OSError:
            return  # If the error persists, the next save reports it.
        if signature == self._seen_signature or not self._screen.is_active:
            return
        self._seen_signature = signature
        if signature is None:
            self.status_text = "deleted on disk"
        elif self._buffer.is_dirty:
            self._prompt_for_conflict(("k", "Keep my edits"), _do_nothing)
        else:
            self._reload_file()
        self._on_change()

    def _prompt_for_conflict(self, keep_option: tuple[str, str], on_keep: Callback) -> None:
        """Ask whether to reload the changed file, or to keep the edits and call `on_keep`."""
        signature = self._seen_signature

        def keep_edits() -> None:
            self._base_signature = signature
            self._buffer.mark_unsaved()
            on_keep()

        body = f"Another program has changed {self._file_name}, and you have unsaved edits."
        callbacks = {keep_option: keep_edits, ("r", "Reload and discard edits"): self._reload_file}
        self._show_choice("The file has changed on disk", body, callbacks)

    def _reload_file(self) -> None:
        try:
            self.load_file()
            self.status_text = self.status_text or "reloaded"
        except OSError as error:
            self._show_error(f"{self._file_name} cannot be reloaded", error.strerror)

    def save_file(self, on_saved: Callback = _do_nothing) -> None:
        """Write the buffer if it is modified, and call `on_saved` once the file matches it."""
        try:
            signature = self._seen_signature = file_io.get_file_signature(self._path)
            if signature and signature != self._base_signature:
                if self._buffer.is_dirty:
                    retry = partial(self.save_file, on_saved)
                    self._prompt_for_conflict(("o", "Overwrite it"), retry)
                else:
                    self._reload_file()
                    self._screen.notify("Reloaded the file, which had changed. Review it first.")
                return
            if self._buffer.is_dirty or self._template_revision or not signature:
                signature = file_io.write_lines_atomically(self._path, self._buffer.lines)
                self._base_signature = self._seen_signature = signature
        except OSError as error:
            hint = "Your edits are kept, and you can save a copy elsewhere."
            self._show_error(f"{self._file_name} was not saved", error.strerror, hint)
            return
        self._buffer.mark_saved()
        self._template_revision = None
        self._drafts.discard_draft()
        self.status_text = "saved"
        on_saved()

    def save_copy(self, target: Path) -> None:
        """Write the buffer to `target`, after confirmation if `target` exists."""

        def write_copy() -> None:
            try:
                file_io.write_lines_atomically(target, self._buffer.lines)
                message = escape_to_single_line(f"Saved a copy as {target}.")
                self._screen.notify(message, markup=False)
            except OSError as error:
                self._show_error("The copy was not saved", error.strerror)

        if os.path.lexists(target):
            body = escape_to_single_line(f"{target} exists.")
            self._show_choice("Replace the file?", body, {("o", "Overwrite"): write_copy})
        else:
            write_copy()

    def confirm_close(self, on_confirm: Callback) -> None:
        """Call `on_confirm` once the user has saved or discarded any unsaved edits."""

        def discard_edits() -> None:
            self._drafts.discard_draft()
            on_confirm()

        if self._buffer.is_dirty:
            save_edits: Callback = partial(self.save_file, on_confirm)
            callbacks = {("s", "Save"): save_edits, ("d", "Discard"): discard_edits}
            body = f"{self._file_name} has unsaved edits."
            self._show_choice("Save your edits?", body, callbacks)
        else:
            on_confirm()

    def _show_choice(
        self, title: str, body: str, callbacks: Mapping[tuple[str, str], Callback]
    ) -> None:
        """Show a dialog with the (key, label) options of `callbacks`, and run the chosen one."""

        def handle_choice(choice: str | None) -> None:
            for (key, _), callback in callbacks.items():
                if key == choice:
                    callback()
            self._on_change()

        self._screen.app.push_screen(ChoiceDialog(title, body, list(callbacks)), handle_choice)

    def _report_draft_failure(self, cause: str) -> None:
        title = "Unsaved edits will not survive a dropped connection"
        self._show_error(title, cause, "Save often.")

    def _show_error(self, title: str, cause: str | None, hint: str = "") -> None:
        message = escape_to_single_line(f"{title}: {cause}. {hint}".strip())
        self._screen.notify(message, severity="error", timeout=15, markup=False)
