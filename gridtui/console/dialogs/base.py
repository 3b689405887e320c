"""The base classes of modal screens, and the row of key hints that dialogs show."""

from typing import ClassVar

from textual import events
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.style import Style
from textual.widgets import Static

from gridtui.console.actions import build_bindings
from gridtui.console.context import ContextConsumer
from gridtui.console.textual_compat.screen import CompatScreen
from gridtui.console.widgets.input_field import InputField, forward_to_focused_input
from gridtui.formats.text import escape_to_single_line


class OverlayScreen[ResultT](ModalScreen[ResultT], CompatScreen[ResultT], ContextConsumer):
    """A modal screen that centres its content over the dimmed screen beneath it."""

    DEFAULT_CSS = "OverlayScreen { align: center middle; background: $background 60%; }"
    BINDINGS: ClassVar[list[BindingType]] = build_bindings("", "redraw")

    def dismiss(self, result: ResultT | None = None) -> AwaitComplete:
        """Close the screen with `result`, unless it has already been closed."""
        # The second click of a double click would otherwise close the screen beneath.
        return super().dismiss(result) if self.is_active else AwaitComplete()


class Dialog[ResultT](OverlayScreen[ResultT | None]):
    """A framed modal screen that returns a result, or None if the user presses escape."""

    DEFAULT_CSS = """
    Dialog > Vertical {
        width: 72; max-width: 96%; height: auto; max-height: 100%; padding: 1 2;
        background: $background; border: round $primary; border-title-style: bold;
    }
    """
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", priority=True)]

    def create_frame(self, title: str) -> Vertical:
        """Return the bordered container for the dialog's content."""
        frame = Vertical()
        frame.border_title = Content(escape_to_single_line(title))
        return frame

    def get_initial_field(self) -> InputField | None:
        """Return the field to focus when the dialog opens, which by default is the first."""
        return next(iter(self.query(InputField)), None)

    def on_mount(self) -> None:
        # AUTO_FOCUS would apply too late for keys that were typed ahead.
        self.set_focus(self.get_initial_field())

    async def intercept_input(self, event: events.Event) -> bool:
        """Deliver `event` to the focused field, and return whether the field consumed it."""
        return await forward_to_focused_input(self, event)


class KeyHints(Static):
    """A row of a dialog's (key, label) pairs. Clicking a pair presses its key."""

    DEFAULT_CSS = "KeyHints { margin-top: 1; text-align: right; }"

    def __init__(self, *hints: tuple[str, str]) -> None:
        super().__init__()
        self._hints = hints
        self.auto_links = False

    def set_hints(self, *hints: tuple[str, str]) -> None:
        """Replace the (key, label) pairs."""
        self._hints = hints
        self.refresh()

    def action_press(self, key: str) -> None:
        self.app.call_next(self.app.action_simulate_key, key)

    def render(self) -> Content:
        return Content("   ").join(
            Content.assemble(
                (self.app.get_key_display(Binding(key, "")), "bold $primary"), " ", label
            ).stylize(Style.from_meta({"@click": f"press('{key}')"}))
            for key, label in self._hints
        )
