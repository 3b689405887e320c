"""The screen that submits a job, shows its dry run, or saves it as a job file."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from gridtui.client.planner import build_plan
from gridtui.config.loader import load_config
from gridtui.console.dialogs import file_picker
from gridtui.console.dialogs.choice import ask_confirmation
from gridtui.console.navigation import ShowJob
from gridtui.console.screens.base import BaseScreen, build_screen_bindings
from gridtui.console.screens.submit.form import JobForm
from gridtui.console.state.workers import call_in_thread, show_notification
from gridtui.console.text import assignments, file_io, formatting
from gridtui.console.text.formatting import StyledLine
from gridtui.console.text.line_editor import Completer
from gridtui.console.widgets.input_field import InputField, LabelledField, forward_to_focused_input
from gridtui.console.widgets.panel import TextPanel
from gridtui.core.plan import JobPlan
from gridtui.errors import GridtuiError, InvalidInputError, NameLockedError
from gridtui.formats.text import escape_unprintable
from gridtui.protocol.responses import CommitResponse
lazy from gridtui.client.dry_run import describe_plan
lazy from gridtui.console.widgets.line_prompt import LinePrompt

_FIELD_LABELS = {
    "command": ("Command", "./total.sh --month 2027-01"),
    "file_path": ("File", "optional: a placement for the command, or a job or flow file"),
    "name": ("Name", "the command's name"),
    "queue": ("Queue", "the default queue"),
    "directory": ("Directory", "the current directory"),
    "cpus": ("CPUs", "1"),
    "memory": ("Memory", "such as 6G"),
    "gpus": ("GPUs", "0"),
    "extra_settings": ("Settings", "retries=2 time_limit=90m np=4 nodes=n[1-4] MONTH=2027-01"),
}
_HELP_TEXT = """\
A command alone runs once. With a placement in File, it runs once for each data line. A job \
file (.toml) or a flow (.flow) defines its own commands. CPUs, Memory and GPUs are for each subjob.

Settings accepts any setting, and any other key of a job file, such as pre= and post=. An \
uppercase name is an environment variable. The right arrow accepts a suggestion."""


class SubmitScreen(BaseScreen):
    """A form for a new job, above a panel that shows help, a dry run or an error."""

    HELP = _HELP_TEXT
    DEFAULT_CSS = """
    SubmitScreen #form {
        height: auto; padding: 0 1;
        border: round $primary; border-title-style: bold; border-title-color: $foreground;
    }
    SubmitScreen.-tall #form { padding: 0 1 1 1; }
    SubmitScreen LabelledField { max-width: 120; margin-top: 0; }
    SubmitScreen.-tall LabelledField { margin-top: 1; }
    SubmitScreen #request { height: auto; max-width: 120; }
    SubmitScreen #request LabelledField { width: 1fr; }
    SubmitScreen #request LabelledField:even { margin-left: 2; margin-right: 2; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *build_screen_bindings("submit dry-run save-job back"),
        Binding("down", "app.focus_next", show=False, priority=True),
        Binding("up", "app.focus_previous", show=False, priority=True),
    ]

    def __init__(self, path: str = "") -> None:
        super().__init__()
        self._queue_names: list[str] = []
        completers: dict[str, Completer] = {
            "file_path": file_picker.complete_path,
            "queue": lambda _: self._queue_names,
            "extra_settings": assignments.complete_setting_name,
        }
        self._fields = {
            name: InputField(completer=completers.get(name), placeholder=placeholder)
            for name, (_, placeholder) in _FIELD_LABELS.items()
        }
        self._fields["file_path"].value = path
        self._result = _HELP_TEXT, "muted"
        self._result_panel = TextPanel("New job", "result", self._format_result)
        self._result_panel.heading = []
        self._is_submitting = False

    def compose_panels(self) -> Iterable[Widget]:
        *rows, cpus, memory, gpus, settings = (
            LabelledField(label, self._fields[name]) for name, (label, _) in _FIELD_LABELS.items()
        )
        form = Vertical(*rows, Horizontal(cpus, memory, gpus, id="request"), settings, id="form")
        form.border_title = "New job"
        return form, self._result_panel

    def on_mount(self) -> None:
        self.set_focus(self._fields["command"])
        state_directory = self.engine_state.client.state_directory
        call_in_thread(
            self,
            lambda: load_config(state_directory).queues,
            self._queue_names.extend,
            self._show_submit_error,
        )

    def _format_result(self, width: int) -> list[StyledLine]:
        text, style_name = self._result
        lines = escape_unprintable(text).expandtabs().splitlines()[:2000]
        parts = (
            formatting.wrap_text(line, width) if len(line) > width else [line] for line in lines
        )
        return [[(part, style_name)] for wrapped in parts for part in wrapped]

    def _show_result(self, title: str, text: str, style_name: str = "") -> None:
        self._is_submitting = False
        self._result = text, style_name
        self._result_panel.heading = [(title, f"{style_name} bold")]
        self._result_panel.action_top()

    def _show_submit_error(self, error: GridtuiError) -> None:
        self._show_result("Nothing was submitted", str(error), "error")

    @property
    def _form(self) -> JobForm:
        return JobForm(**{name: field.value.strip() for name, field in self._fields.items()})

    def _build_plan(self, form: JobForm, warnings: list[str]) -> JobPlan:
        return build_plan(form.to_spec(), self.engine_state.client.state_directory, warnings.append)

    async def intercept_input(self, event: events.Event) -> bool:
        return await super().intercept_input(event) or await forward_to_focused_input(self, event)

    def action_submit(self, supersede: bool = False) -> None:
        """Submit the form and show its job. If its name is locked, offer to `supersede`."""
        form = self._form
        client = self.engine_state.autostart_client
        warnings: list[str] = []

        def handle_submitted(response: CommitResponse) -> None:
            show_notification(self, "\n".join([response.text, *response.warnings, *warnings])[:600])
            self.post_message(ShowJob(response.job_ids[0]))

        def submit_job() -> CommitResponse:
            return client.submit_job(self._build_plan(form, warnings), supersede=supersede)

        def handle_error(error: GridtuiError) -> None:
            if not isinstance(error, NameLockedError) or supersede:
                self._show_submit_error(error)
                return
            message = error.message
            next_step = "Choose another name, or resolve that job first."
            self._show_submit_error(InvalidInputError(f"{message} {next_step}"))
            body = f"{message}\nSuperseding cancels that job, and then submits this one."
            retry = partial(self.action_submit, supersede=True)
            ask_confirmation(self.app, "The name is taken", body, "Supersede", retry)

        if not self._is_submitting:
            self._show_result("Submitting…", "")
            self._is_submitting = True
            call_in_thread(self, submit_job, handle_submitted, handle_error)

    def action_dry_run(self) -> None:
        """Show the plan of the form's job without submitting it."""
        form = self._form
        state_directory = self.engine_state.client.state_directory

        def describe_dry_run() -> str:
            warnings: list[str] = []
            plan = self._build_plan(form, warnings)
            return "\n".join([*warnings, describe_plan(plan, load_config(state_directory))])

        show_dry_run = partial(self._show_result, "Dry run")
        call_in_thread(self, describe_dry_run, show_dry_run, self._show_submit_error)

    def action_save_job(self) -> None:
        prompt = LinePrompt("Save as", f"{self._form.name or 'job'}.toml", self._save_job_file)
        self.open_line_prompt(prompt)

    def _save_job_file(self, path: str, replace: bool = False) -> None:
        """Save the form to `path`. Unless `replace`, confirm before overwriting a file."""
        form = self._form

        def write_job_file() -> str | None:
            target = Path(os.path.expanduser(path))
            data = form.to_job_file(str(target))
            try:
                if file_io.get_file_signature(target) and not replace:
                    return None
                file_io.write_lines_atomically(target, [data])
            except OSError as error:
                raise InvalidInputError(f"{path} cannot be written: {error.strerror}.") from None
            return data.decode()

        def handle_written(text: str | None) -> None:
            if text is None:
                retry = partial(self._save_job_file, path, replace=True)
                ask_confirmation(self.app, "Replace the file?", f"{path} exists.", "Replace", retry)
            else:
                self._show_result(f"Saved as {escape_unprintable(path)}", text)

        def handle_error(error: GridtuiError) -> None:
            self._show_result("Nothing was saved", str(error), "error")

        if path.strip():
            call_in_thread(self, write_job_file, handle_written, handle_error)
