"""The flow screen's edit view: a text area with a live tree, diagnostics and a saved draft."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.timer import Timer

from gridtui.client.api import EngineClient
from gridtui.client.planner import build_plan
from gridtui.console.actions import build_bindings
from gridtui.console.navigation import ShowJob
from gridtui.console.screens.flow.base_view import BaseFlowView, FlowTreeTable, set_panel_height
from gridtui.console.screens.flow.draft_store import FlowDraftStore
from gridtui.console.screens.flow.preview import FlowPreview
from gridtui.console.screens.flow.text_area import FlowTextArea
from gridtui.console.state.workers import call_in_thread, show_notification
from gridtui.console.text import file_io
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.console.text.order_skeleton import build_order_skeleton
from gridtui.console.widgets.line_prompt import LinePrompt, OpenPrompt
from gridtui.console.widgets.panel import TextPanel
from gridtui.errors import GridtuiError
from gridtui.formats.diagnostics import Severity
from gridtui.formats.text import format_count
from gridtui.protocol.responses import CommitResponse
from gridtui.specs.job_files import parse_flow_file

_MAX_INSTANT_PREVIEW_LENGTH = 2000
"""A longer text is previewed only after _PREVIEW_DELAY_SECONDS without an edit."""
_PREVIEW_DELAY_SECONDS = 0.3
_SYNTAX_EXAMPLES = {
    "A>B": "B starts when A has succeeded",
    "B,C,D": "side by side",
    "E<J>I": "I also waits for J",
    "+D>G": "a branch that starts after D",
    "D(A:a:c)": "c of D is set to a of A",
    "!Z": "Z runs last, whatever happened",
}


class FlowEditView(BaseFlowView):
    """The view in which a flow is edited, previewed, saved and submitted.

    `on_change` must call `update_panels` and redraw the screen before it returns.
    """

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "run save problem clear", prefix="flow.", priority=False
    )

    def __init__(self, client: EngineClient, on_change: Callable[[], object]) -> None:
        tree = FlowTreeTable([], lambda order_id: self._preview.format_status_note(order_id))
        super().__init__(tree)
        self._client = client
        self._on_change = on_change
        self._preview = FlowPreview("")
        self._preview_timer: Timer | None = None
        self._draft_store = FlowDraftStore(client.state_directory, self._report_draft_failure)
        self._text_area = FlowTextArea()
        self._diagnostics_panel = TextPanel("Problems", "problems", self._format_diagnostics)
        self._saved_name = ""
        self._saved_signature: file_io.FileSignature = None
        self._is_submitting = False
        self.flow_tree.placeholder_lines = [
            [(f"{example:>9}  ", "accent bold"), (meaning, "muted")]
            for example, meaning in _SYNTAX_EXAMPLES.items()
        ]

    def compose(self) -> ComposeResult:
        yield from (self._text_area, self._diagnostics_panel, self.tree_container)

    def on_mount(self) -> None:
        self._text_area.text = self._draft_store.restore_text()
        self._text_area.move_cursor(self._text_area.document.end)
        self._parse_text()

    def on_unmount(self) -> None:
        self._draft_store.save_text(self._text_area.source_text)
        self._draft_store.close()

    def _report_draft_failure(self, cause: str) -> None:
        message = f"The draft cannot be written: {cause}. Save the flow."
        show_notification(self, message, is_error=True)

    def describe_order(self, order_id: str, width: int) -> list[StyledLine]:
        return self._preview.describe_order(order_id, width)

    def _parse_text(self) -> None:
        if (text := self._text_area.source_text) != self._preview.text:
            self._preview = FlowPreview(text)
            self.flow_tree.set_graph(self._preview.graph)

    def _update_preview(self) -> None:
        self._parse_text()
        self._on_change()

    def update_panels(self) -> None:
        preview = self._preview
        self._text_area.set_diagnostics(preview.shown_diagnostics, self.context.style_table)
        order_count = len(preview.graph.orders)
        self.flow_tree.header_note = make_line(format_count(order_count, "order"), "muted")
        self._diagnostics_panel.display = bool(preview.diagnostics)
        self._diagnostics_panel.header_note = make_line(len(preview.diagnostics), "muted")
        line_count = len(self._format_diagnostics(self.screen.size.width - 4))
        set_panel_height(self._diagnostics_panel, line_count)
        super().update_panels()

    def on_text_area_changed(self) -> None:
        text = self._text_area.source_text
        self._draft_store.save_text(text)
        if self._preview_timer:
            self._preview_timer.stop()
        if len(text) <= _MAX_INSTANT_PREVIEW_LENGTH:
            self._preview_order_at_cursor()
        else:
            self._preview_timer = self.set_timer(
                _PREVIEW_DELAY_SECONDS, self._preview_order_at_cursor
            )

    def _preview_order_at_cursor(self) -> None:
        self._update_preview()
        self.on_text_area_selection_changed()

    def on_text_area_selection_changed(self) -> None:
        self.flow_tree.select_first_order([self._text_area.identifier_at_cursor])

    def _format_diagnostics(self, width: int) -> list[StyledLine]:
        return self._preview.format_diagnostics(width)

    def action_problem(self) -> None:
        self._update_preview()
        diagnostics = self._preview.diagnostics
        row, column = self._text_area.cursor_location
        cursor = row + 1, column + 1
        following = [item for item in diagnostics if (item.line or 1, item.column or 1) > cursor]
        if diagnostics:
            self._text_area.jump_to_diagnostic((following or diagnostics)[0])

    def action_clear(self) -> None:
        self._text_area.clear()
        self._text_area.focus()
        # The next flow must not be saved over this one.
        self._saved_name = ""
        self._saved_signature = None

    def action_run(self) -> None:
        """Submit the flow and show its job, or add its missing orders, or go to its first error."""
        self._update_preview()
        if skeleton := build_order_skeleton(self._preview.text):
            self._text_area.insert_skeleton(skeleton)
            return
        spec, diagnostics, _ = parse_flow_file(self._preview.encoded_text)
        if errors := [item for item in diagnostics if item.severity is Severity.ERROR]:
            self._text_area.jump_to_diagnostic(errors[0])
            show_notification(self, f"Not run: {errors[0].message}", is_error=True)
            return

        def submit_job() -> CommitResponse:
            # Discard the warnings, which the diagnostics panel already shows.
            plan = build_plan(spec, self._client.state_directory, lambda _: None)
            return self._client.submit_job(plan, supersede=False)

        def handle_submitted(response: CommitResponse) -> None:
            self._is_submitting = False
            show_notification(self, "\n".join([response.text, *response.warnings]))
            self.post_message(ShowJob(response.job_ids[0], open_flow_tree=True))

        def handle_error(error: GridtuiError) -> None:
            self._is_submitting = False
            show_notification(self, str(error), is_error=True)

        if not self._is_submitting:
            self._is_submitting = True
            call_in_thread(self, submit_job, handle_submitted, handle_error)

    def action_save(self) -> None:
        prompt = LinePrompt("Save as", self._saved_name or "new.flow", self._save_file)
        self.post_message(OpenPrompt(prompt))

    def _save_file(self, name: str) -> None:
        """Write the text to the file `name`, replacing only a file that this view last wrote."""
        if not name.strip():
            return
        data = self._text_area.source_text.removesuffix("\n").encode(errors="replace") + b"\n"
        path = Path(os.path.expanduser(name))
        try:
            if file_io.get_file_signature(path) not in (None, self._saved_signature):
                message = f"{name} already exists and was not replaced. Choose another name."
                show_notification(self, message, is_error=True)
                return
            self._saved_signature = file_io.write_lines_atomically(path, [data])
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            show_notification(self, f"{name} cannot be saved: {cause}.", is_error=True)
        else:
            self._saved_name = name
            show_notification(self, f"Saved {name}.")
