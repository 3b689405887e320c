"""The Stats screen, which shows what `gridtui stats` prints."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import ClassVar

from rich.cells import cell_len
from textual.binding import BindingType
from textual.widget import Widget

from gridtui.client.timing_reader import TimingReader, read_earlier_analysis
from gridtui.console.screens.base import build_screen_bindings
from gridtui.console.screens.timing.base_screen import PHASE_STYLES, JobTimingScreen
from gridtui.console.state.workers import call_in_thread
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, fit_line, make_line
from gridtui.console.widgets.line_prompt import LinePrompt
from gridtui.console.widgets.panel import TextPanel
from gridtui.core.timing import stats_report
from gridtui.core.timing.job_stats import JobAnalysis, JobStats, TimeSummary
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.stats_report import ReportTable
from gridtui.formats.text import escape_to_single_line

_MIN_WIDTH_FOR_TWO_COLUMNS = 150
_COLUMN_GAP = 4
_MIN_NAME_WIDTH = 8
_MIN_BAR_WIDTH = 4
_MAX_BAR_WIDTH = 48
_TEXT_HEADINGS = frozenset({"STATE", "NODE", "SUBJOB"})

type _RowBar = tuple[float, str]
"""The value that a row's bar shows, and the bar's style name."""


class StatsScreen(JobTimingScreen[JobStats]):
    """A job's findings, wall time, steps, nodes, histogram, slowest subjobs and usage."""

    HELP = """
    Times are those of each subjob's last attempt, and FAILURES counts all failed attempts. The bars
    beside the steps and nodes are their medians. "gridtui stats JOB" prints the same.

    The job is compared with the previous one of its name, or with any other after c.
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings("timeline compare back")

    def __init__(self, job_id: int) -> None:
        super().__init__(job_id)
        self._panel = TextPanel("Stats", "stats", self._build_lines)
        self._stats: JobStats | None = None
        self._earlier: JobAnalysis | None = None
        self._lines_by_width: dict[int, list[StyledLine]] = {}

    def compose_panels(self) -> Iterable[Widget]:
        return [self._panel]

    def analyse_timings(self, timings: JobTimings) -> JobStats:
        self._earlier = self._earlier or read_earlier_analysis(self.engine_state.client, timings)
        return JobAnalysis(timings).build_stats(self._earlier)

    def show_result(self, result: JobStats) -> None:
        self._stats, self._lines_by_width = result, {}

    def update_panels(self) -> None:
        super().update_panels()
        earlier = self._stats.earlier if self._stats else None
        self._panel.heading = self.format_heading("Stats")
        self._panel.header_note = make_line(
            earlier and f"against {earlier.job_id} {earlier.name}", "muted"
        )
        self._panel.footer_note = make_line(self.error_message or None, "error")

    def action_compare(self) -> None:
        """Ask for the job to compare with."""
        client = self.engine_state.client

        def set_earlier(earlier: JobAnalysis | None) -> None:
            self._earlier = earlier
            self.request_refresh()
            self.sync_widgets()

        def read_job(text: str) -> None:
            if target_id := text.strip():
                reader = TimingReader(client, target_id)
                call_in_thread(self, lambda: JobAnalysis(reader.read_timings()), set_earlier)
            else:
                set_earlier(None)

        placeholder = "a job's number or name, or nothing for the previous run"
        self.open_line_prompt(LinePrompt("Compare with:", "", read_job, placeholder=placeholder))

    def _build_lines(self, width: int) -> list[StyledLine]:
        if not self._stats:
            return [make_line(None if self.error_message else "Loading…", "muted")]
        if width not in self._lines_by_width:
            self._lines_by_width = {width: _format_report(self._stats, width)}
        return self._lines_by_width[width]


def _format_report(stats: JobStats, width: int) -> list[StyledLine]:
    findings: list[StyledLine] = [
        [("  " if index else "▲ ", "warning"), (text, "")]
        for finding in stats_report.list_findings(stats)
        for index, text in enumerate(formatting.wrap_text(finding, width - 2))
    ]
    if width < _MIN_WIDTH_FOR_TWO_COLUMNS:
        return _join_sections(
            [findings, *_format_times(stats, width), *_format_subjobs(stats, width)]
        )
    width = (width - _COLUMN_GAP) // 2
    left, right = (
        _join_sections(build(stats, width)) for build in (_format_times, _format_subjobs)
    )
    empty_line: StyledLine = []
    rows = zip_longest(left, right, fillvalue=empty_line)
    return _join_sections([findings, [fit_line(a, width + _COLUMN_GAP) + b for a, b in rows]])


def _join_sections(sections: Iterable[list[StyledLine]]) -> list[StyledLine]:
    lines: list[StyledLine] = []
    for section in filter(None, sections):
        lines.append([])
        lines += section
    return lines[1:]


def _format_notes(notes: Iterable[str], width: int) -> list[StyledLine]:
    return [
        make_line(line, "muted") for note in notes for line in formatting.wrap_text(note, width)
    ]


def _format_times(stats: JobStats, width: int) -> list[list[StyledLine]]:
    """Return the sections on the wall time, the steps and the nodes."""
    slow_names = {node.node_name for node in stats.slow_nodes}

    def list_medians(groups: dict[str, TimeSummary], marked_names: set[str]) -> list[_RowBar]:
        return [
            (times.median_seconds or 0, "warning" if name in marked_names else "secondary")
            for name, times in groups.items()
        ]

    phase_bars = [(seconds, PHASE_STYLES[kind]) for kind, seconds in stats.seconds_by_phase.items()]
    return [
        _format_table(stats_report.build_wall_time_table(stats), width, phase_bars)
        + _format_notes(stats_report.list_wait_causes(stats), width),
        _format_table(
            stats_report.build_step_table(stats), width, list_medians(stats.steps, set())
        ),
        _format_table(
            stats_report.build_node_table(stats), width, list_medians(stats.nodes, slow_names)
        ),
    ]


def _format_subjobs(stats: JobStats, width: int) -> list[list[StyledLine]]:
    """Return the sections on the histogram, the slowest subjobs and the usage."""
    bin_bars = [(item.subjob_count, "primary") for item in stats.histogram]
    time_bars = [(subjob.seconds, "secondary") for subjob in stats.slowest_subjobs]
    return [
        _format_table(stats_report.build_histogram_table(stats), width, bin_bars),
        _format_table(stats_report.build_slowest_table(stats), width, time_bars),
        _format_table(stats_report.build_usage_table(stats), width)
        + _format_notes([stats_report.describe_slot_usage(stats)], width),
    ]


def _format_table(table: ReportTable, width: int, bars: Sequence[_RowBar] = ()) -> list[StyledLine]:
    """Return `table` with `bars` at the right of its rows. Its names shrink to fit `width`."""
    if not table.rows:
        return []
    rows = [table.headings]
    rows += (
        ["-" if cell is None else escape_to_single_line(cell) for cell in row] for row in table.rows
    )
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    spare_width = width - sum(widths) - 2 * (len(widths) - 1)
    widths[0] = max(min(widths[0], _MIN_NAME_WIDTH), widths[0] + min(0, spare_width))
    bar_width = min(spare_width - 2, _MAX_BAR_WIDTH)
    max_value = max((value for value, _ in bars), default=0)
    lines = []
    for y, row in enumerate(rows):
        value, bar_style = bars[y - 1] if 0 < y <= len(bars) else (0, "")
        cells = []
        for x, text in enumerate(row):
            style = "muted bold" if not y else "warning" if bar_style == "warning" else ""
            if y and table.headings[x] == "STATE":
                style = formatting.STATE_MARKERS[text][1]
            is_number = x > 0 and table.headings[x] not in _TEXT_HEADINGS
            span = formatting.truncate_middle(text, widths[x]), style
            cells.append(fit_line([span], widths[x], align_right=is_number))
        if value > 0 and bar_width >= _MIN_BAR_WIDTH:
            cells.append([("■" * max(1, round(bar_width * value / max_value)), bar_style)])
        lines.append(formatting.join_parts(cells))
    return lines
