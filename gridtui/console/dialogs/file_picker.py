"""The dialog that selects a file to edit, and path completion."""

import os
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content

from gridtui.console.dialogs.base import KeyHints
from gridtui.console.dialogs.list_dialog import FilteredListDialog, ListEntry
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.widgets.input_field import LabelledField
from gridtui.formats.text import escape_to_single_line

_PREFERRED_SUFFIXES = (".placement", ".flow", ".toml")
_MAX_COMPLETIONS = 200


def complete_path(prefix: str) -> list[str]:
    """Return the paths that start with `prefix`, with placement, flow and job files first."""
    directory, name_prefix = os.path.split(prefix)
    try:
        with os.scandir(os.path.expanduser(directory) or ".") as entries:
            names = [
                f"{entry.name}/" if entry.is_dir() else entry.name
                for entry in entries
                if entry.name.startswith(name_prefix)
                and (name_prefix or not entry.name.startswith("."))
            ]
    except OSError, ValueError:
        return []
    names.sort(key=lambda name: (not name.endswith(_PREFERRED_SUFFIXES), name))
    return [os.path.join(directory, name) for name in names[:_MAX_COMPLETIONS]]


class FilePickerDialog(FilteredListDialog[str]):
    """Asks for a file's path, listing the completions of the typed text, and returns the path."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("tab", "complete", priority=True)]

    def __init__(self) -> None:
        super().__init__("a new name creates a new file")
        self._fetcher: BackgroundFetcher[tuple[str, list[ListEntry[str]]]] = BackgroundFetcher(
            self, lambda listing: self.set_entries(*listing)
        )

    def compose(self) -> ComposeResult:
        with self.create_frame("Edit a file"):
            yield LabelledField("File", self.input_field)
            yield self.option_list
            yield KeyHints(("tab", "Complete"), ("enter", "Open"), ("escape", "Back"))

    def find_entries(self, query: str) -> list[ListEntry[str]]:
        paths = complete_path(query)
        return [ListEntry(path, Content(escape_to_single_line(path))) for path in paths]

    def should_preselect_first(self, query: str) -> bool:
        return not query

    def request_entries(self) -> None:
        query = self.input_field.value
        self._fetcher.fetch_if_changed(query, lambda: (query, self.find_entries(query)))

    def action_complete(self) -> None:
        if entries := self.ensure_current_entries():
            self.input_field.value = entries[self.option_list.highlighted or 0].value

    def accept_value(self, value: str) -> None:
        if value.endswith("/"):
            self.input_field.value = value
        elif value:
            self.dismiss(os.path.expanduser(value))

    def accept_text(self, text: str) -> None:
        self.accept_value(text)
