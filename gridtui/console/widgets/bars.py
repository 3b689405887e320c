"""The top bar, the status banner and the key bar, which frame every screen."""

from collections import Counter
from collections.abc import Callable, Iterable

from textual import events
from textual.binding import Binding
from textual.geometry import Offset
from textual.screen import Screen

from gridtui.console.actions import ACTIONS, PAGE_ACTIONS
from gridtui.console.permissions import is_action_permitted
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, measure_width
from gridtui.console.widgets.canvas import Canvas
from gridtui.core.reporting.views import JobView
from gridtui.core.states import (
    EXECUTING_STATES,
    FAILURE_STATES,
    SUSPENDED_LABEL,
    ConnectionState,
    SubjobState,
)
lazy from gridtui.console.widgets.line_prompt import LinePrompt

type _Button = tuple[StyledLine, str]
"""A label, and the Textual action that a click on it runs."""

_MAX_BANNER_ROWS = 3
_MIN_WIDTH_FOR_NAME = 100
_TOTALLED_STATES = {
    SubjobState.RUNNING: EXECUTING_STATES,
    SubjobState.FAILED: FAILURE_STATES,
    SubjobState.UNKNOWN: frozenset([SubjobState.UNKNOWN]),
}


def list_enabled_bindings(screen: Screen[object]) -> list[tuple[Binding, list[str]]]:
    """Return each enabled action's binding and key names, starting at the focused widget."""
    active_bindings = screen.active_bindings.values()
    # Sort in declaration order, as Textual lists a remapped key last.
    nodes = dict.fromkeys(active.node for active in active_bindings)
    declared = [(node, getattr(binding, "id", None)) for node in nodes for binding in node.BINDINGS]
    indexes = {declaration: index for index, declaration in enumerate(declared)}
    entries: dict[str, tuple[Binding, list[str]]] = {}
    for _, binding, is_enabled, _ in sorted(
        active_bindings, key=lambda each: indexes.get((each.node, each.binding.id), len(declared))
    ):
        if is_enabled and binding.description and not binding.system:
            _, key_names = entries.setdefault(binding.id or binding.action, (binding, []))
            key_names.append(screen.app.get_key_display(binding))
    return list(entries.values())


class _Bar(Canvas):
    """A single row of clickable labels."""

    DEFAULT_CSS = "_Bar { height: 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._click_targets: list[tuple[range, str]] = []

    def arrange_labels(self, left: list[_Button], right: _Button, width: int) -> StyledLine:
        """Return a line with as many of the `left` buttons as fit, and `right` at its end."""
        right_label, right_action = right
        available_width = width - measure_width(right_label)
        line: StyledLine = []
        self._click_targets = [(range(available_width, width), right_action)]
        end = 0
        for label, action in left:
            start, end = end, end + measure_width(label)
            if end > available_width:
                break
            line += label
            self._click_targets.append((range(start, end), action))
        return formatting.add_style(formatting.justify_line(line, right_label, width), "bar")

    def on_click(self, event: events.Click) -> None:
        for columns, action in self._click_targets:
            if action and event.x in columns:
                self.app.call_next(self.app.run_action, action)


class TopBar(_Bar):
    """The row with a tab for each page, and the totals of active subjobs and unreachable nodes."""

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        logo = " ▦ gridtui  " if width >= _MIN_WIDTH_FOR_NAME else "▦"
        tabs: list[_Button] = [([(logo, "accent bold")], "")]
        for page in PAGE_ACTIONS.split():
            if not is_action_permitted(page, self.context.engine_state.role):
                continue
            keys = self.context.preferences.config.keys.get(page, ACTIONS[page].keys)
            key = self.app.get_key_display(Binding(keys.partition(",")[0].strip(), ""))
            label: StyledLine = [(f" {key} ", "muted"), (f"{ACTIONS[page].label} ", "")]
            if page == self.app.current_mode:
                # Not bold, which PuTTY shows as another colour.
                label = [(text, "primary reverse") for text, _ in label]
            tabs.append((label, ACTIONS[page].textual_action))
        available_width = width - sum(measure_width(label) for label, _ in tabs)
        candidates = map(self._format_totals, (True, False))
        totals = next((line for line in candidates if measure_width(line) <= available_width), [])
        return [self.arrange_labels(tabs, (totals, ""), width)]

    def _format_totals(self, show_names: bool) -> StyledLine:
        """Return the active jobs' subjob counts, and the number of nodes that are down."""
        engine_state = self.context.engine_state
        totals: Counter[str] = Counter()
        for job in engine_state.jobs.values():
            if job.ended_at is None:
                for shown_state, states in _TOTALLED_STATES.items():
                    totals[shown_state] += formatting.count_in_states(job.state_counts, states)
                totals[SubjobState.RUNNING] -= job.suspended_count
                totals[SUSPENDED_LABEL] += job.suspended_count
        parts = [formatting.format_state_counts(+totals, show_names=show_names)]
        nodes = engine_state.nodes.values()
        if down_count := sum(node.connection_state is ConnectionState.DOWN for node in nodes):
            parts.append([(f"▼ {down_count}{' down' if show_names else ''}", "error")])
        return [*formatting.join_parts(parts), (" ", "")]


class KeyBar(_Bar):
    """The row that lists the enabled keys, or shows the open prompt.

    Textual's Footer has a widget for each key, and rebuilds them on each change of focus.
    """

    def __init__(self, get_binding_state: Callable[[], object | None] = lambda: None) -> None:
        """Create the bar. `get_binding_state` is as in BaseScreen."""
        super().__init__()
        self.prompt: LinePrompt | None = None
        self._get_binding_state = get_binding_state
        self._binding_state: object | None = None
        self._buttons: dict[str | None, _Button] = {}

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, self._handle_bindings_updated)

    def _handle_bindings_updated(self, _: object) -> None:
        self._binding_state = None
        self.redraw()

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        if self.prompt:
            line, cursor_column = self.prompt.draw_line(width)
            self._click_targets = []
            # An input method opens its window at the terminal's cursor.
            self.app.cursor_position = Offset(cursor_column, self.region.y)
            return [line]
        binding_state = self._get_binding_state()
        if binding_state is None or binding_state != self._binding_state:
            self._binding_state = binding_state
            self._buttons = self._build_buttons()
        buttons = [button for action_id, button in self._buttons.items() if action_id != "help"]
        return [self.arrange_labels(buttons, self._buttons.get("help", ([], "")), width)]

    def _build_buttons(self) -> dict[str | None, _Button]:
        return {
            binding.id: (
                [(f" {key_names[0]} ", "primary bold"), (f"{binding.description} ", "")],
                f"simulate_key({binding.key!r})",
            )
            for binding, key_names in list_enabled_bindings(self.screen)
            if binding.show or binding.id == "help"
        }


def _describe_blocked_jobs(jobs: Iterable[JobView]) -> str:
    """Return the cause and the remedy for the oldest blocked job, or "" if none is blocked."""
    blocked_jobs = [job for job in jobs if job.is_blocked]
    if not blocked_jobs:
        return ""
    job = min(blocked_jobs, key=lambda job: job.id)
    others = f" (and {len(blocked_jobs) - 1:,} more)" if blocked_jobs[1:] else ""
    return f"Job {job.id} is blocked{others}: {job.reason.rstrip('.')}. {job.remedy.rstrip('.')}."


class StatusBanner(Canvas):
    """The rows below the top bar that show the engine's error, a blocked job or a tip."""

    DEFAULT_CSS = "StatusBanner { height: 1; display: none; }"
    row_count = 0

    def update_height(self) -> None:
        """Resize the banner to fit its text, or hide it if there is none."""
        error_row_count = min(_MAX_BANNER_ROWS, len(self._wrap_error(self.app.size.width)))
        row_count = error_row_count or (1 if self._get_tip() else 0)
        if row_count != self.row_count:
            self.row_count = self.styles.height = row_count
            self.display = row_count > 0
        self.redraw()

    def _get_tip(self) -> str:
        engine_state = self.context.engine_state
        if (path := engine_state.client.shared_socket_path) and engine_state.is_connected:
            return f"{engine_state.role.name.title()} of the shared engine at {path}"
        return self.context.tip

    def _wrap_error(self, width: int) -> list[str]:
        engine_state = self.context.engine_state
        text = engine_state.error_message or _describe_blocked_jobs(engine_state.jobs.values())
        return formatting.wrap_text(text, width - 4)

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        error_lines = [
            formatting.fit_line([("   " if y else " ▲ ", ""), (text, "")], width)
            for y, text in enumerate(self._wrap_error(width))
        ]
        if error_lines:
            return [formatting.add_style(line, "error reverse") for line in error_lines]
        return [formatting.make_line(f" {self._get_tip()}", "accent")]
