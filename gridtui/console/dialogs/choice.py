"""A dialog that is answered with a single key."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.widgets import Button, Static

from gridtui.console.dialogs.base import Dialog
from gridtui.formats.text import escape_unprintable


class ChoiceDialog(Dialog[str]):
    """Shows a message with a button for each (key, label) option, and returns the chosen key."""

    DEFAULT_CSS = """
    ChoiceDialog VerticalScroll { height: auto; max-height: 12; }
    ChoiceDialog Horizontal { height: 1; margin-top: 1; align-horizontal: right; }
    ChoiceDialog Button { margin-left: 2; min-width: 0; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "app.focus_previous", show=False),
        Binding("right", "app.focus_next", show=False),
    ]

    def __init__(self, title: str, body: str, options: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._title = title
        self._body = body
        self._options = dict(options)

    def compose(self) -> ComposeResult:
        with self.create_frame(self._title):
            with VerticalScroll(can_focus=False):
                yield Static(Content(escape_unprintable(self._body)))
            with Horizontal():
                for key, label in self._options.items():
                    text = Content.assemble((key, "bold underline"), " ", label)
                    yield Button(text, name=key, compact=True)

    def on_key(self, event: events.Key) -> None:
        if event.key in self._options:
            event.stop()
            self.dismiss(event.key)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.name)


def ask_confirmation(
    app: App[Any], title: str, body: str, label: str, on_confirm: Callable[[], object]
) -> None:
    """Open a yes-or-no dialog whose yes button has `label`, and call `on_confirm` on yes."""

    def handle_answer(key: str | None) -> None:
        if key == "y":
            on_confirm()

    app.push_screen(ChoiceDialog(title, body, [("y", label), ("n", "No")]), handle_answer)
