"""Confirms an operation, such as cancel or rerun, and sends it to the engine."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, NamedTuple

from msgspec import structs
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from gridtui.console.context import ContextConsumer
from gridtui.console.dialogs.base import Dialog, KeyHints
from gridtui.console.dialogs.choice import ask_confirmation
from gridtui.console.state.operations import (
    NOTE_PARAMETER,
    OPERATION_SPECS,
    OperationParameter,
    OperationSpec,
    OperationTargets,
)
from gridtui.console.state.workers import call_in_thread, show_notification
from gridtui.console.widgets.input_field import InputField, LabelledField
from gridtui.core.operations.request import OperationRequest
from gridtui.errors import GridtuiError, NameLockedError
from gridtui.formats.text import escape_to_single_line, escape_unprintable
from gridtui.protocol.requests import DrainRequest
from gridtui.protocol.responses import CommitResponse


class OperationDraft(NamedTuple):
    """The contents of an OperationDialog, from which it can be reopened after an error."""

    operation: OperationSpec
    targets: OperationTargets
    alternative_targets: OperationTargets | None = None
    """The targets that ctrl+a swaps with `targets`."""
    input_values: Mapping[OperationParameter, str] = {}


class ConfirmedOperation(NamedTuple):
    """The result of an OperationDialog: its final contents, and the request to send."""

    draft: OperationDraft
    request: OperationRequest | DrainRequest


class OperationDialog(Dialog[ConfirmedOperation]):
    """Shows an operation's targets and effect, and asks for its parameters and confirmation."""

    DEFAULT_CSS = """
    OperationDialog.-destructive > Vertical { border: round $error; }
    OperationDialog #error { margin-top: 1; max-height: 4; color: $error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+a", "swap_targets", priority=True),
        # With priority, so that the keys that follow in a burst go to the next field.
        Binding("tab,down", "app.focus_next", priority=True),
        Binding("shift+tab,up", "app.focus_previous", priority=True),
        Binding("enter", "confirm", priority=True),
    ]

    def __init__(self, draft: OperationDraft, error_message: str = "") -> None:
        super().__init__(classes="-destructive" if draft.operation.is_destructive else "")
        self._draft = draft
        self._fields = {
            parameter: InputField(
                draft.input_values.get(parameter, ""),
                parameter.completer,
                placeholder=parameter.placeholder,
            )
            for parameter in draft.operation.parameters
        }
        self._frame = self.create_frame("")
        self._description = Static()
        self._key_hints = KeyHints()
        self._error_label = Static(id="error")
        self._show_error(error_message)

    def compose(self) -> ComposeResult:
        rows = [
            LabelledField(parameter.label or parameter.name.removesuffix("_name").title(), field)
            for parameter, field in self._fields.items()
        ]
        self._update_description()
        with self._frame:
            yield from (self._description, *rows, self._error_label, self._key_hints)

    def get_initial_field(self) -> InputField:
        """Return the last field with a value, which is the likeliest cause of an error."""
        fields = list(self._fields.values())
        return next((field for field in reversed(fields) if field.value), fields[0])

    def _update_description(self) -> None:
        """Update the title, description and key hints for the draft's current targets."""
        operation, targets, alternative, _ = self._draft
        self._frame.border_title = Content(escape_to_single_line(f"{operation.title} {targets}?"))
        summary = escape_to_single_line(f"{targets.format_ids()}  {targets.detail}".strip())
        self._description.update(Content.assemble((summary, "bold"), "\n", operation.description))
        hints = [("enter", f"Yes, {operation.title.lower()}"), ("escape", "No")]
        if alternative:
            count = len(alternative.ids)
            label = f"All {count:,} that match" if count > len(targets.ids) else "Only one"
            hints.insert(0, ("ctrl+a", label))
        self._key_hints.set_hints(*hints)

    def _show_error(self, message: str) -> None:
        self._error_label.update(Content(escape_unprintable(message)))
        self._error_label.display = bool(message)

    def action_swap_targets(self) -> None:
        _, targets, alternative, _ = self._draft
        if alternative:
            self._draft = self._draft._replace(targets=alternative, alternative_targets=targets)
            self._update_description()

    def action_confirm(self) -> None:
        values = {parameter: field.value.strip() for parameter, field in self._fields.items()}
        draft = self._draft._replace(input_values=values)
        try:
            request = draft.operation.build_request(draft.targets, values)
        except GridtuiError as error:
            self._show_error(str(error))
        else:
            self.dismiss(ConfirmedOperation(draft, request))


async def confirm_and_run_operation(
    owner: ContextConsumer,
    name: str,
    targets: OperationTargets,
    alternative_targets: OperationTargets | None = None,
    on_success: Callable[[], object] = lambda: None,
) -> None:
    """Open an OperationDialog, and send the request to the engine if the user confirms it.

    Args:
        owner: The screen or widget that starts the operation.
        name: A key of OPERATION_SPECS.
        targets: The jobs, subjobs or nodes to act on.
        alternative_targets: All rows that match the filter, which the user may select instead.
        on_success: Called after the engine has applied the operation.
    """
    app = owner.app
    client = owner.context.engine_state.autostart_client
    operation = OPERATION_SPECS[name].restrict_to_role(owner.context.engine_state.role)

    def send_request(confirmed: ConfirmedOperation | None) -> None:
        if confirmed:
            call = partial(client.run_operation, confirmed.request)
            call_in_thread(app, call, handle_response, partial(handle_error, confirmed))

    def handle_response(response: CommitResponse) -> None:
        show_notification(app, "\n".join([response.text, *response.warnings]))
        on_success()

    def handle_error(confirmed: ConfirmedOperation, error: GridtuiError) -> None:
        draft, request = confirmed
        is_name_locked = isinstance(error, NameLockedError)
        if is_name_locked and isinstance(request, OperationRequest) and not request.force:
            forced = ConfirmedOperation(draft, structs.replace(request, force=True))
            title = operation.title
            retry = partial(send_request, forced)
            ask_confirmation(app, f"{title} anyway?", error.message, title, retry)
        elif any(text for key, text in draft.input_values.items() if key is not NOTE_PARAMETER):
            # The engine may have rejected a typed value, which the user can then correct.
            app.push_screen(OperationDialog(draft, str(error)), send_request)
        else:
            show_notification(app, str(error), is_error=True)

    if targets.ids:
        draft = OperationDraft(operation, targets, alternative_targets)
        await app.push_screen(OperationDialog(draft), send_request)
    else:
        show_notification(app, f"{operation.title} applies to no {targets.kind} here.")
