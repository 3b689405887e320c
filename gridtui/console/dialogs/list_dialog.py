"""The base class of dialogs that filter a list as the user types."""

from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from gridtui.console.dialogs.base import Dialog
from gridtui.console.widgets.input_field import InputField


class ListEntry[T](Option):
    """A row of a FilteredListDialog, with the value that selecting it produces."""

    def __init__(self, value: T, label: Content) -> None:
        super().__init__(label)
        self.value = value


class _EntryList(OptionList, can_focus=False):
    def on_click(self, event: events.Click) -> None:
        # The list may have become shorter since the click.
        if event.style.meta.get("option", 0) >= self.option_count:
            event.prevent_default()


class FilteredListDialog[T](Dialog[T]):
    """A dialog with an input field above a list of the entries that match its text."""

    DEFAULT_CSS = """
    FilteredListDialog OptionList {
        height: 10; margin-top: 1; background: $background; scrollbar-size-vertical: 1;
    }
    FilteredListDialog LabelledField { margin-top: 0; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down", "move(1)", priority=True),
        Binding("up", "move(-1)", priority=True),
        Binding("pagedown", "jump(10)", priority=True),
        Binding("pageup", "jump(-10)", priority=True),
        Binding("enter", "accept", priority=True),
    ]

    def __init__(self, placeholder: str) -> None:
        super().__init__()
        self.input_field = InputField(placeholder=placeholder)
        self.option_list = _EntryList(compact=True)
        self._entries: list[ListEntry[T]] = []
        self._entries_query: str | None = None
        """The text that `_entries` were found for."""

    def find_entries(self, query: str) -> list[ListEntry[T]]:
        """Return the entries to list when the field contains `query`."""
        raise NotImplementedError

    def should_preselect_first(self, query: str) -> bool:
        """Return whether to highlight the first entry for `query`, so that enter accepts it."""
        return True

    def accept_value(self, value: T) -> None:
        """Handle the selection of an entry, by default by returning its `value`."""
        self.dismiss(value)

    def accept_text(self, text: str) -> None:
        """Handle enter while no entry is highlighted, by default by ignoring it."""

    def request_entries(self) -> None:
        """Update the list for the field's text. An override may call `set_entries` later."""
        self.ensure_current_entries()

    def on_mount(self) -> None:
        self.request_entries()

    def on_input_field_changed(self) -> None:
        self.request_entries()

    def set_entries(self, query: str, entries: list[ListEntry[T]]) -> None:
        """List `entries`, unless the field no longer contains `query`."""
        if query == self.input_field.value and query != self._entries_query:
            self._entries_query = query
            self._entries = entries
            self.option_list.set_options(entries)
            is_preselected = entries and self.should_preselect_first(query)
            self.option_list.highlighted = 0 if is_preselected else None

    def ensure_current_entries(self) -> list[ListEntry[T]]:
        """Return the entries for the field's text, finding them now if the list is out of date."""
        if (query := self.input_field.value) != self._entries_query:
            self.set_entries(query, self.find_entries(query))
        return self._entries

    def action_move(self, row_delta: int) -> None:
        """Move the highlight by `row_delta`, wrapping around at the ends."""
        if entries := self.ensure_current_entries():
            index = self.option_list.highlighted
            index = 0 if index is None else index + row_delta
            self.option_list.highlighted = index % len(entries)

    def action_jump(self, row_delta: int) -> None:
        """Move the highlight by `row_delta`, stopping at the ends."""
        if entries := self.ensure_current_entries():
            index = (self.option_list.highlighted or 0) + row_delta
            self.option_list.highlighted = min(max(0, index), len(entries) - 1)

    def action_accept(self) -> None:
        entries = self.ensure_current_entries()
        if (index := self.option_list.highlighted) is None:
            self.accept_text(self.input_field.value)
        else:
            self.accept_value(entries[index].value)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if isinstance(event.option, ListEntry):
            self.accept_value(event.option.value)
