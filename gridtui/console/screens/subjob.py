"""The subjob screen: the output, timeline, pseudo-variables and report of one attempt."""

import time
from collections.abc import Iterable
from typing import ClassVar

from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widget import Widget

from gridtui.console.actions import CONTROL_ACTIONS
from gridtui.console.dialogs.operation import confirm_and_run_operation
from gridtui.console.navigation import OpenShell
from gridtui.console.screens.base import BaseScreen, build_screen_bindings
from gridtui.console.screens.jobs.subjob_table import STATES_NEEDING_EXPLANATION
from gridtui.console.state.applicability import applies_to_subjob
from gridtui.console.state.operations import OperationTargets
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting
from gridtui.console.text.formatting import STATE_MARKERS, StyledLine, join_parts, make_line
from gridtui.console.text.usage import format_live_report, format_straggler
from gridtui.console.widgets.canvas import Canvas
from gridtui.console.widgets.output.pane import OutputPane
from gridtui.console.widgets.panel import TextPanel
from gridtui.core.reporting.views import SubjobView
from gridtui.core.states import PENDING_STATES, TERMINAL_STATES
from gridtui.errors import GridtuiError
from gridtui.formats.durations import format_duration
from gridtui.protocol.responses import AttemptDetailView

_MIN_DISPLAYED_INTERVAL_SECONDS = 0.05
_TIMELINE_INDENT = 11
"""The width of a timeline entry's timestamp and glyph."""
_VARIABLE_NAME_WIDTH = 19
_LEADING_REPORT_LABELS = (
    "Work time",
    "CPU time",
    "Peak memory",
    "Exit code",
    "Note",
    "Start",
    "Nodes",
)
_LEADING_VARIABLE_NAMES = ("task", "node", "dir", "out", "temp", "pid", "status")


class SubjobHeader(Canvas):
    """The two summary lines at the top of the subjob screen."""

    DEFAULT_CSS = "SubjobHeader { height: 2; }"

    def __init__(self, lines: list[StyledLine]) -> None:
        super().__init__()
        self.lines = lines

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        return [[("  ", ""), *line] for line in self.lines]


class SubjobScreen(BaseScreen):
    """A screen with the output, timeline, pseudo-variables and report of a subjob's attempts."""

    HELP = """
    The output streams from the node. The pane follows the end of the file until you scroll or
    pause, and G resumes following. A search covers the whole file, regardless of its size.

    [ and ] show the previous and next attempt. Tab moves between the panels, and z maximizes one.
    """
    DEFAULT_CSS = """
    SubjobScreen.-tall SubjobHeader { margin: 1 0; }
    SubjobScreen #details { height: 8; }
    SubjobScreen.-tall #details { height: 18; }
    SubjobScreen.-wide #variables { width: 1.5fr; }
    SubjobScreen.-narrow #variables, SubjobScreen.-narrow.-variables #report { display: none; }
    SubjobScreen.-narrow.-variables #timeline { display: none; }
    SubjobScreen.-narrow.-variables #variables { display: block; }
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "rerun cancel variables earlier later pin zoom back",
        f"{CONTROL_ACTIONS} hold release kill accept give-up reload move note",
    )
    AUTO_FOCUS = "#output"

    def __init__(self, subjob_id: str, attempt_number: int | None = None) -> None:
        super().__init__()
        self._subjob_id = subjob_id
        self._attempt_number = attempt_number
        """The attempt to display, or None to follow the latest."""
        self._subjob: SubjobView | None = None
        """The current state of the subjob, whichever attempt is displayed."""
        self._attempt_detail: AttemptDetailView | None = None
        self._header = SubjobHeader([make_line(subjob_id, "bold")])
        self._output_pane = OutputPane("Output", "output")
        self._report_pane = OutputPane("Report", "report")
        self._detail_fetcher = BackgroundFetcher(self, self._handle_details, self._handle_error)

    def compose_panels(self) -> Iterable[Widget]:
        timeline = TextPanel("Timeline", "timeline", self._format_timeline)
        variables = TextPanel("Pseudo-variables", "variables", self._format_variables)
        details = Horizontal(timeline, variables, self._report_pane, id="details")
        return self._header, self._output_pane, details

    def update_panels(self) -> None:
        client = self.engine_state.client
        attempt_number = self._attempt_number

        def fetch_details() -> list[AttemptDetailView]:
            details = client.inspect_subjobs(self._subjob_id)
            if attempt_number:
                return details + client.inspect_subjobs(self._subjob_id, attempt=attempt_number)
            return details

        has_ended = self._subjob and self._subjob.state in TERMINAL_STATES
        second = None if has_ended else int(time.monotonic())
        key = attempt_number, self.engine_state.version, second
        self._detail_fetcher.fetch_if_changed(key, fetch_details)
        if (detail := self._attempt_detail) and self._subjob:
            self._header.lines = self._format_header(detail, self._subjob.attempt_count)
            self._output_pane.show_output(detail.subjob, attempt_number)
            self._output_pane.heading = [("Output", "bold")]
            report = _format_report(detail) or format_live_report(detail.subjob)
            self._report_pane.show_text(report, "No report until the attempt ends.")

    def _handle_details(self, details: list[AttemptDetailView]) -> None:
        self._subjob = details[0].subjob
        self._attempt_detail = details[-1]
        if self._attempt_number == self._subjob.attempt_count:
            self._attempt_number = None
        self.schedule_sync()

    def _handle_error(self, error: GridtuiError) -> None:
        self._attempt_detail = None
        self._header.lines = [make_line(self._subjob_id, "bold"), make_line(error, "error")]
        self._header.redraw()

    def _format_header(self, detail: AttemptDetailView, attempt_count: int) -> list[StyledLine]:
        """Return a line with the subjob's state, and one with its reason or its command."""
        subjob = detail.subjob
        now = self.engine_state.clock()
        parts = [
            make_line(subjob.id, "bold"),
            formatting.format_state(subjob.state_label),
            make_line(subjob.node_name and f"on {subjob.node_name}"),
            make_line(
                formatting.format_elapsed_time(subjob.started_at, subjob.ended_at, now) or None
            ),
        ]
        if attempt_count:
            label = f"attempt {self._attempt_number or attempt_count} of {attempt_count}"
            parts.append(make_line(label, "warning" if self._attempt_number else "muted"))
        explanation = detail.explanation if subjob.state in STATES_NEEDING_EXPLANATION else ""
        reason = formatting.format_state_detail(subjob, explanation, now)
        command = make_line(detail.variables.get("task"), "muted")
        straggler = format_straggler(subjob.straggler_text)
        second_parts = [straggler, reason if formatting.measure_width(reason) else command]
        return [join_parts(parts, "   "), join_parts(second_parts, "   ")]

    def _format_timeline(self, width: int) -> list[StyledLine]:
        """Return a line for each timeline event. An outcome that does not fit wraps below."""
        entries = self._attempt_detail.timeline if self._attempt_detail else []
        label_width = max((len(label) for label, _, _ in entries), default=0)
        now = self.engine_state.clock()
        lines: list[StyledLine] = []
        for index, (label, occurred_at, outcome) in enumerate(entries):
            glyph, style_name = _get_timeline_marker(label, outcome)
            timestamp = formatting.format_timestamp(occurred_at, now)
            prefix: StyledLine = [(f"{timestamp} ", "muted"), (glyph, style_name), (" ", "")]
            prefix += make_line(label.ljust(label_width))
            interval_seconds = occurred_at - entries[index - 1][1] if index else 0
            interval: StyledLine = []
            if interval_seconds >= _MIN_DISPLAYED_INTERVAL_SECONDS:
                interval = make_line(f"+{format_duration(interval_seconds)}", "muted")
            line = join_parts([prefix, make_line(outcome or None, style_name), interval])
            if formatting.measure_width(line) <= width or not outcome:
                lines.append(line)
                continue
            lines.append(join_parts([prefix, interval]))
            indent = ("" if index == len(entries) - 1 else "│ ").rjust(_TIMELINE_INDENT)
            for text in formatting.wrap_text(outcome, width - _TIMELINE_INDENT):
                lines.append([(indent, "frame"), (text, style_name)])
        return lines

    def _format_variables(self, width: int) -> list[StyledLine]:
        variables = _list_variables(self._attempt_detail) if self._attempt_detail else {}
        value_width = max(width - _VARIABLE_NAME_WIDTH, 8)
        lines: list[StyledLine] = []
        for name, value in variables.items():
            [(text, _)] = make_line(value)
            for start in range(0, len(text) or 1, value_width):
                label = ("" if start else name).ljust(_VARIABLE_NAME_WIDTH)
                lines.append([(label, "secondary"), (text[start : start + value_width], "")])
        return lines

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "attempt":
            return bool(self._subjob and self._subjob.attempt_count > 1)
        return action != "variables" or self.has_class("-narrow")

    def is_operation_applicable(self, operation_name: str) -> bool:
        return self._subjob is None or applies_to_subjob(operation_name, self._subjob)

    def action_attempt(self, offset: int) -> None:
        """Display the previous attempt if `offset` is -1, or the next one if it is 1."""
        if self._subjob:
            number = max(1, (self._attempt_number or self._subjob.attempt_count) + offset)
            self._attempt_number = number if number < self._subjob.attempt_count else None
            self.sync_widgets()

    def action_variables(self) -> None:
        """On a narrow terminal, toggle the pseudo-variables in place of the other two panels."""
        self.toggle_class("-variables")

    def action_shell(self) -> None:
        self.post_message(OpenShell(self._subjob_id, self._attempt_number))

    def action_pin(self) -> None:
        """Pin or unpin the subjob's output."""
        self.engine_state.toggle_pin(self._subjob_id)

    async def action_operation(self, operation_name: str) -> None:
        """Confirm an operation, such as "cancel", and run it on the subjob."""
        self._attempt_number = None
        state = self._subjob.state_label if self._subjob else ""
        subjob_ids = [self._subjob_id] if self.is_operation_applicable(operation_name) else []
        targets = OperationTargets("subjob", subjob_ids, state)
        await confirm_and_run_operation(self, operation_name, targets)


def _format_report(detail: AttemptDetailView) -> str:
    """Return the attempt's report with its state, times and memory first, and no empty values."""
    if not detail.report:
        return ""
    fields = dict(line.partition(": ")[::2] for line in detail.report.split("\n"))
    state = "" if detail.subjob.state in PENDING_STATES else detail.subjob.state
    ordered = {"State": state, **dict.fromkeys(_LEADING_REPORT_LABELS, ""), **fields}
    return "".join(f"{label}: {value}\n" for label, value in ordered.items() if value)


def _list_variables(detail: AttemptDetailView) -> dict[str, str]:
    """Return the values to show by label: the placement's, then the most useful, then the rest."""
    variables = detail.variables
    names = [name for name in _LEADING_VARIABLE_NAMES if name in variables]
    names += sorted(variables, key=lambda name: not variables[name])
    placement = {"placement": detail.placement_line} if detail.placement_line else {}
    return placement | detail.data_variables | {f"${name}": variables[name] for name in names}


def _get_timeline_marker(label: str, outcome: str) -> tuple[str, str]:
    """Return the glyph and style name of a timeline entry."""
    if label.startswith("SIG"):
        return STATE_MARKERS["cancelling"]
    return STATE_MARKERS[{"started": "running", "status 0": "succeeded"}.get(outcome, "failed")]
