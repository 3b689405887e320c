"""The dialog that chooses a table's sort column."""

from collections.abc import Callable
from typing import Any

from textual.app import App, ComposeResult
from textual.content import Content

from gridtui.console.dialogs.base import KeyHints
from gridtui.console.dialogs.list_dialog import FilteredListDialog, ListEntry
from gridtui.console.widgets.table import Table
from gridtui.formats.text import escape_to_single_line


class SortDialog(FilteredListDialog[str]):
    """Lists a table's columns, and returns the chosen title, or "" for no column."""

    DEFAULT_CSS = "SortDialog > Vertical { width: 44; }"

    def __init__(self, table: Table[Any]) -> None:
        super().__init__("Type a column's first letters…")
        self._table = table

    def compose(self) -> ComposeResult:
        with self.create_frame("Sort by"):
            yield self.input_field
            yield self.option_list
            yield KeyHints(("enter", "Sort"), ("escape", "Back"))

    def find_entries(self, query: str) -> list[ListEntry[str]]:
        """Return the columns that contain `query`. Those that start with it come first."""
        table, query = self._table, query.strip().lower()
        labels = {column.title: table.format_title(column.title) for column in table.columns}
        labels[""] = "Default order"
        titles = [title for title, label in labels.items() if query in label.lower()]
        titles.sort(key=lambda title: not labels[title].lower().startswith(query))
        return [ListEntry(title, Content(escape_to_single_line(labels[title]))) for title in titles]


async def choose_sort_column(app: App[Any], table: Table[Any], on_sort: Callable[[], None]) -> None:
    """Open a SortDialog for `table`, and call `on_sort` after setting the chosen column."""

    def handle_choice(title: str | None) -> None:
        if title is not None:
            table.select_sort_column(title)
            on_sort()

    await app.push_screen(SortDialog(table), handle_choice)
