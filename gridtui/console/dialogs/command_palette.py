"""The command palette, which finds and runs an action by name."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.content import Content
from textual.fuzzy import Matcher
from textual.screen import Screen

from gridtui.console.dialogs.base import KeyHints
from gridtui.console.dialogs.help import is_movement_binding, list_documented_bindings
from gridtui.console.dialogs.list_dialog import FilteredListDialog, ListEntry

type CommandCallback = Callable[[], object]

_HELP_TEXT_MATCH_SCORE = 0.01
"""Lower than the score of any match in a label."""


class _Command(NamedTuple):
    label: str
    callback: CommandCallback
    keys: str = ""
    help_text: str = ""


def _list_commands(screen: Screen[object]) -> Iterator[_Command]:
    app = screen.app
    for binding, keys in list_documented_bindings(screen):
        if binding.id != "palette" and not is_movement_binding(binding):
            press_key = partial(app.action_simulate_key, binding.key)
            yield _Command(binding.description, press_key, keys=keys, help_text=binding.tooltip)
    for name in app.available_themes:
        yield _Command(f"Theme: {name}", partial(setattr, app, "theme", name))


class CommandPaletteDialog(FilteredListDialog[CommandCallback]):
    """Lists the themes and a screen's enabled actions, and returns the chosen one's callback.

    Textual's palette searches in the background, so enter could select from a stale list.
    """

    DEFAULT_CSS = """
    CommandPaletteDialog > Vertical { width: 90; }
    CommandPaletteDialog OptionList { height: 14; text-wrap: nowrap; text-overflow: ellipsis; }
    """

    def __init__(self, source_screen: Screen[object]) -> None:
        super().__init__("Find an action…")
        self._commands = list(_list_commands(source_screen))

    def compose(self) -> ComposeResult:
        with self.create_frame("Commands"):
            yield self.input_field
            yield self.option_list
            yield KeyHints(("enter", "Run"), ("escape", "Back"))

    def find_entries(self, query: str) -> list[ListEntry[CommandCallback]]:
        query = query.strip().lower()
        matcher = Matcher(query)

        def score_command(command: _Command) -> float:
            if query and (score := matcher.match(command.label)):
                return score
            is_in_help = query in f"{command.keys} {command.help_text}".lower()
            return _HELP_TEXT_MATCH_SCORE if is_in_help else 0

        matches = sorted(filter(score_command, self._commands), key=score_command, reverse=True)
        width = max(len(command.label) for command in self._commands if command.keys)
        return [
            ListEntry(
                callback,
                Content.assemble(f"{label:<{width}} ", (f"{keys:<8}", "$primary"), (text, "dim")),
            )
            for label, callback, keys, text in matches
        ]

    def on_click(self, event: events.Click) -> None:
        if event.widget is self:
            self.dismiss()
