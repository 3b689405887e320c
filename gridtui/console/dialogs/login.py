"""The dialog for an SSH login prompt."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from gridtui.console.dialogs.base import Dialog, KeyHints
from gridtui.console.widgets.input_field import InputField, LabelledField
from gridtui.formats.text import escape_unprintable
from gridtui.protocol.responses import LoginPrompt


class LoginDialog(Dialog[str]):
    """Asks for the answer to one login prompt, such as a password, and returns that answer."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "send", priority=True)]

    def __init__(self, prompt: LoginPrompt) -> None:
        super().__init__()
        self.prompt = prompt
        self._answer_field = InputField(is_secret=prompt.is_secret)

    def compose(self) -> ComposeResult:
        with self.create_frame(f"Log in to {self.prompt.node_name}"):
            yield Static(Content(escape_unprintable(self.prompt.text.strip())))
            yield LabelledField("Answer", self._answer_field)
            yield KeyHints(("enter", "Send"), ("escape", "Decline"))

    def action_send(self) -> None:
        self.dismiss(self._answer_field.value)
