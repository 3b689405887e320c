"""The single-line text input of forms, dialogs and prompts."""

from typing import Any, ClassVar

from textual import events, on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Label

from gridtui.console.text.formatting import StyledLine
from gridtui.console.text.line_editor import Completer, LineEditor
from gridtui.console.widgets.text_field import TextField


class InputField(TextField):
    """A single-line input widget. Its cursor does not blink, which would load a slow connection."""

    DEFAULT_CSS = "InputField { width: 1fr; height: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+x", "cut"),
        Binding("ctrl+c", "copy"),
        Binding("ctrl+v", "paste"),
    ]

    class Changed(Message):
        """Posted when the field's value has changed."""

    def __init__(
        self,
        value: str = "",
        completer: Completer | None = None,
        *,
        placeholder: str = "",
        is_secret: bool = False,
    ) -> None:
        """Create a field, with the parameters of LineEditor."""
        self.line_editor = LineEditor(
            value, completer, placeholder=placeholder, is_secret=is_secret
        )
        super().__init__(self.line_editor)
        self.line_editor.on_cursor_move = self._handle_edit
        self._reported_value = value

    @property
    def value(self) -> str:
        """The text. Setting it moves the cursor to the end."""
        return self.line_editor.value

    @value.setter
    def value(self, text: str) -> None:
        self.line_editor.value = text

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        has_focus = self.screen.focused is self
        return [self.line_editor.draw_line(self.left_column, width, has_focus=has_focus)]

    def _handle_edit(self) -> None:
        if not self.is_attached:
            return
        self.scroll_to_cursor()
        self.redraw()
        if self.value != self._reported_value:
            self._reported_value = self.value
            self.post_message(self.Changed())

    def on_focus(self) -> None:
        """Scroll the cursor into view."""
        self.scroll_to_cursor()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable copying a secret to the clipboard."""
        return not (self.line_editor.is_secret and action in ("cut", "copy"))

    def action_paste(self) -> None:
        """Insert the first line of the clipboard."""
        self.edit_session.insert_bytes(
            self._shared_clipboard.partition(b"\n")[0].removesuffix(b"\r")
        )


async def forward_to_focused_input(screen: Screen[Any], event: events.Event) -> bool:
    """Deliver `event` to the focused InputField now, and return whether the field handled it.

    In the field's message queue, a burst of characters would be overtaken by a final tab or enter.
    """
    field = screen.focused
    if not isinstance(field, InputField) or not isinstance(event, events.Key | events.Paste):
        return False
    if isinstance(event, events.Key) and not event.is_printable:
        active = screen.active_bindings.get(event.key)
        if active and active.node is field:
            return await field.app.run_action(active.binding.action, field)
        if active and active.binding.priority:
            return False
    return field.line_editor.handle_input(event)


class LabelledField(Horizontal):
    """A row with a label and an InputField. The label is highlighted while the field has focus."""

    DEFAULT_CSS = """
    LabelledField { height: 1; margin-top: 1; }
    LabelledField > Label { width: 10; color: $grid-muted; }
    LabelledField.-current > Label { color: $primary; text-style: bold; }
    """

    def __init__(self, label: str, field: InputField) -> None:
        super().__init__(Label(label), field)
        self._field = field

    def on_click(self) -> None:
        self.screen.set_focus(self._field)

    @on(events.DescendantFocus)
    @on(events.DescendantBlur)
    def _update_highlight(self) -> None:
        # Textual does not restyle a label when its parent's :focus-within changes.
        self.set_class(self.screen.focused is self._field, "-current")
