"""The panel that lists a job file's next scheduled runs while it is edited."""

from itertools import islice

from gridtui.console.screens.editor.analysis import BufferAnalysis
from gridtui.console.text.formatting import StyledLine, justify_line, make_line, wrap_text
from gridtui.console.widgets.panel import Panel


class NextRunsPanel(Panel):
    """The time and business date of each next run of the schedule in the buffer."""

    def __init__(self, analysis: BufferAnalysis) -> None:
        super().__init__("Next runs")
        self._analysis = analysis

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        if not (calendar := self._analysis.calendar):
            return [make_line("Fix the errors to see them.", "muted")]
        heading = justify_line(make_line(calendar.timezone), make_line("Business"), width)
        lines: list[StyledLine] = [[(text, "muted") for text, _ in heading]]
        now = self.context.engine_state.clock()
        for run in islice(calendar.iter_occurrences(now), max(1, height - 1)):
            local_time = make_line(calendar.format_time(run.time).rpartition(" ")[0])
            business_date = make_line(f"{run.business_date:%m-%d}", "secondary")
            lines.append(justify_line(local_time, business_date, width))
        if len(lines) == 1:
            message = "It never runs. Check its closed days."
            return [make_line(text, "warning") for text in wrap_text(message, width)]
        return lines
