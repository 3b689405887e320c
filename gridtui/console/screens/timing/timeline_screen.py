"""The Timeline screen: when and where each attempt of a job ran."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from textual.binding import BindingType
from textual.widget import Widget

from gridtui.client.timing_reader import read_earlier_analysis
from gridtui.console.screens.base import build_screen_bindings
from gridtui.console.screens.timing.base_screen import PHASE_STYLES, JobTimingScreen
from gridtui.console.screens.timing.chart import TimelineChart
from gridtui.console.screens.timing.details import describe_bar
from gridtui.console.screens.timing.painter import format_legend
from gridtui.console.text.formatting import StyledLine, join_parts, make_line, measure_width
from gridtui.console.widgets.canvas import Canvas
from gridtui.core.timing.attempt_table import AttemptTable
from gridtui.core.timing.job_stats import JobAnalysis
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.layout import TimelineLayout
from gridtui.core.timing.slow_nodes import SlowNode
from gridtui.core.timing.stats_report import format_slow_node
from gridtui.core.timing.wall_time import sum_phases
from gridtui.formats.durations import format_duration


class _TimelineResult(NamedTuple):
    layout: TimelineLayout
    slow_nodes: list[SlowNode] | None
    """None in the first result, which does not wait for the comparison."""


class _BarDetails(Canvas):
    """The two lines below the chart, which describe the bar under its cursor."""

    DEFAULT_CSS = "_BarDetails { height: 2; }"

    def __init__(self, chart: TimelineChart) -> None:
        super().__init__()
        self._chart = chart
        self.earlier_table: AttemptTable | None = None

    def draw_lines(self, width: int, height: int) -> list[StyledLine]:
        if not (cursor := self._chart.find_cursor_bar()):
            return []
        track, bar = cursor
        return [
            [("  ", ""), *line] for line in describe_bar(track, bar.content, self.earlier_table)
        ]


class TimelineScreen(JobTimingScreen[_TimelineResult]):
    """A chart with a bar for each attempt of a job, above the details of one bar."""

    HELP = """
    Each bar is one attempt, in a row for each slot that the job used at once. Where attempts are
    narrower than a column, its height is the time in use. Empty columns are idle.

    The critical path, marked →, is the chain of attempts that decided when the job ended: each
    waited for the one before, as a dependency or for its slot. Only shortening those helps.

    The wheel zooms, a drag pans, and a double click opens the subjob.
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings("stats back")

    def __init__(self, job_id: int) -> None:
        super().__init__(job_id)
        self._chart = TimelineChart()
        self._details = _BarDetails(self._chart)
        self._slow_nodes: list[SlowNode] = []
        self._phase_totals: StyledLine = []
        self._earlier_table: AttemptTable | None = None

    def compose_panels(self) -> Iterable[Widget]:
        return self._chart, self._details

    def analyse_timings(self, timings: JobTimings) -> _TimelineResult:
        shown_layout = self._chart.timeline
        if shown_layout is None:
            return _TimelineResult(TimelineLayout(timings), None)
        if self._earlier_table is None:
            earlier = read_earlier_analysis(self.engine_state.client, timings)
            self._earlier_table = earlier.timings.table if earlier else None
        job = timings.outline.job
        is_unchanged = job.ended_at is not None and job == shown_layout.timings.outline.job
        return _TimelineResult(
            shown_layout if is_unchanged else TimelineLayout(timings),
            JobAnalysis(timings).find_slow_nodes(self._earlier_table),
        )

    def show_result(self, result: _TimelineResult) -> None:
        self._chart.show_layout(result.layout)
        self._phase_totals = join_parts(
            [(f"{kind} ", "muted"), (format_duration(seconds), f"{PHASE_STYLES[kind]} bold")]
            for kind, seconds in sum_phases(result.layout.phases).items()
            if seconds
        )
        if result.slow_nodes is None:
            # The comparison would otherwise compete with drawing the first frame.
            self.call_after_refresh(self._request_comparison)
            return
        self._slow_nodes = result.slow_nodes
        self._chart.slow_node_factors = {node.node_name: node.factor for node in result.slow_nodes}
        self._details.earlier_table = self._earlier_table

    def _request_comparison(self) -> None:
        self.request_refresh()
        self.sync_widgets()

    def update_panels(self) -> None:
        super().update_panels()
        chart = self._chart
        chart.heading = self.format_heading("Timeline")
        chart.header_note = self._phase_totals
        chart.placeholder = self.error_message or "Loading…"
        warning = make_line(self.error_message or None, "error")
        if self._slow_nodes and not warning:
            others = f" (and {len(self._slow_nodes) - 1} more)" if self._slow_nodes[1:] else ""
            warning = make_line(
                f"▲ {format_slow_node(self._slow_nodes[0])}{others}", "warning bold"
            )
        chart.footer_note = warning
        for entry in format_legend(has_tints=self.context.style_table.has_tints):
            note = join_parts([chart.footer_note, entry])
            if measure_width(note) <= self.size.width - 6:
                chart.footer_note = note

    def on_timeline_chart_cursor_moved(self) -> None:
        self.sync_widgets()

    async def action_back(self) -> None:
        """Show the whole job if the chart is zoomed, and otherwise close the screen."""
        if self._chart.viewport.is_zoomed:
            self._chart.action_fit()
        else:
            await super().action_back()
