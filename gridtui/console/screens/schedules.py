"""The schedules screen: each schedule's next run and last result, with its operations."""

from itertools import islice
from typing import ClassVar, Literal

from textual.binding import BindingType

from gridtui.console.dialogs.choice import ChoiceDialog
from gridtui.console.navigation import EditFile, ShowJob
from gridtui.console.screens.base import TableScreen, build_screen_bindings
from gridtui.console.state.workers import BackgroundFetcher, call_in_thread, show_notification
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line, wrap_text
from gridtui.console.widgets.table import Column, Table, adapt_columns
from gridtui.formats.durations import format_duration
from gridtui.protocol.requests import ScheduleOperationRequest
from gridtui.protocol.responses import ScheduleView

type ScheduleAction = Literal["pause", "resume", "remove", "run"]

_LISTED_RUN_COUNT = 12
_QUESTIONS = {
    "pause": "Skip the runs of {name} until it is resumed?",
    "resume": "Resume {name}? The runs that it skipped are not caught up.",
    "run": "Submit an extra run of {name} now, for business date {date}?",
    "remove": "Remove the schedule {name}? Its jobs and its file are not affected.",
}


class SchedulesScreen(TableScreen[str]):
    """A table of the schedules, keyed by name, above the current schedule's next runs."""

    HELP = """
    A schedule submits a job file at the times in its [schedule] table. "gridtui schedule add
    JOB.toml" adds one. The file is read again for each run. Times are in the schedule's time zone.

    Enter shows the last job. A run that was skipped or missed is listed in Events.
    """
    DEFAULT_CSS = """
    SchedulesScreen.-short TextPanel#about { height: 9; }
    SchedulesScreen.-tall TextPanel#about { height: 16; }
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "select run-schedule pause-schedule resume-schedule edit-schedule remove-schedule "
        "filter back",
        "sort reverse",
    )
    FILTER_PLACEHOLDER = "close   paused   failed"

    def __init__(self) -> None:
        columns: list[Column[str]] = adapt_columns(
            lambda name: self._views_by_name[name],
            Column("NAME", lambda view: make_line(view.name, "bold"), max_width=24),
            Column("CRON", lambda view: make_line(view.calendar.cron, "muted"), hide_priority=2),
            Column("NEXT RUN", _format_next_run, sort_key=_get_next_run_time),
            Column(
                "IN",
                self._format_time_until_run,
                align_right=True,
                hide_priority=1,
                sort_key=_get_next_run_time,
            ),
            Column("LAST RESULT", _format_last_result, min_width=20),
        )
        super().__init__(Table("Schedules", "schedules", columns))
        self._views_by_name: dict[str, ScheduleView] = {}
        self._fetcher = BackgroundFetcher(self, self._handle_views)

    def update_panels(self) -> None:
        engine_state = self.engine_state
        self._fetcher.fetch_if_changed(
            (engine_state.last_event_id, engine_state.is_connected, engine_state.clock() // 10),
            engine_state.client.list_schedules,
        )
        message = 'No schedules. "gridtui schedule add JOB.toml" adds one.'
        self.show_rows(list(self._views_by_name), message)

    def _handle_views(self, views: list[ScheduleView]) -> None:
        self._views_by_name = {view.name: view for view in views}
        self.sync_widgets()

    def _format_time_until_run(self, view: ScheduleView) -> StyledLine:
        seconds = view.next_run.time - self.engine_state.clock() if view.next_run else 0
        return make_line(format_duration(seconds) if seconds >= 1 else None, "muted")

    def get_search_text(self, key: str) -> str:
        view = self._views_by_name[key]
        return f"{view.name} {view.path} {view.next_run_text} {view.last_result_text}"

    def describe_row(self, key: str, width: int) -> tuple[str, list[StyledLine]]:
        view = self._views_by_name[key]
        lines = [make_line(text, "warning") for text in wrap_text(view.last_omission, width)]
        lines.append(make_line(f"{view.path}, in {view.calendar.timezone}", "muted"))
        runs = islice(view.calendar.iter_occurrences(self.engine_state.clock()), _LISTED_RUN_COUNT)
        style_name = "faint" if view.is_paused else ""
        for run in runs:
            business_date = f"  business date {run.business_date}", "muted"
            lines.append([(view.calendar.format_time(run.time), style_name), business_date])
        return key, lines

    @property
    def _current_view(self) -> ScheduleView | None:
        return self._views_by_name.get(self.table.current_key or "")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Disable the actions that cannot apply to the schedule at the cursor."""
        if action not in ("select", "edit_schedule", "change_schedule"):
            return True
        if (view := self._current_view) is None:
            return False
        if action == "select":
            return bool(view.last_job_id and view.last_job_state)
        return parameters != (("pause",) if view.is_paused else ("resume",))

    def on_table_row_selected(self) -> None:
        self.action_select()

    def action_select(self) -> None:
        """Show the last job of the schedule at the cursor."""
        if (view := self._current_view) and view.last_job_id and view.last_job_state:
            self.post_message(ShowJob(view.last_job_id))

    def action_edit_schedule(self) -> None:
        if view := self._current_view:
            self.post_message(EditFile(view.path))

    def action_change_schedule(self, action: ScheduleAction) -> None:
        """Confirm `action`, and apply it to the schedule at the cursor."""
        if not (view := self._current_view):
            return
        business_date = view.calendar.get_business_date(self.engine_state.clock())
        request = ScheduleOperationRequest(
            action, view.name, business_date if action == "run" else None
        )
        client = self.engine_state.autostart_client

        def handle_choice(key: str | None) -> None:
            if key == "y":
                call_in_thread(
                    self,
                    lambda: client.run_operation(request),
                    lambda response: show_notification(self, response.text),
                    lambda error: show_notification(self, str(error), is_error=True),
                )

        question = _QUESTIONS[action].format(name=view.name, date=business_date)
        options = [("y", action.title()), ("n", "Back")]
        self.app.push_screen(ChoiceDialog(action.title(), question, options), handle_choice)


def _get_next_run_time(view: ScheduleView) -> float:
    return view.next_run.time if view.next_run else float("inf")


def _format_next_run(view: ScheduleView) -> StyledLine:
    return make_line(view.next_run_text, "warning" if view.is_paused or view.is_waiting else "")


def _format_last_result(view: ScheduleView) -> StyledLine:
    if view.last_omission or not view.last_job_state:
        return make_line(view.last_omission or None, "warning")
    return [*formatting.format_state(view.last_job_state), (f" job {view.last_job_id}", "muted")]
