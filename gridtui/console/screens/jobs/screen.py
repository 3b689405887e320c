"""The Jobs screen: the table of jobs, above the details of the job at the cursor."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from textual import events
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from gridtui.console.actions import ACTIONS, CONTROL_ACTIONS, OPERATION_ACTIONS
from gridtui.console.navigation import OpenShell, ShowFlow, ShowSubjob, ShowTimings
from gridtui.console.screens.base import BaseScreen, build_screen_bindings
from gridtui.console.screens.jobs.failure_table import FailureCauseTable
from gridtui.console.screens.jobs.job_map import JobMap
from gridtui.console.screens.jobs.job_table import JobTable
from gridtui.console.screens.jobs.job_watcher import JobWatcher
from gridtui.console.screens.jobs.layout import PanelContents, compute_panel_heights
from gridtui.console.screens.jobs.selection import Selection
from gridtui.console.screens.jobs.subjob_model import FAILURES_QUERY
from gridtui.console.screens.jobs.subjob_table import SubjobTable
from gridtui.console.screens.jobs.welcome import WelcomeMessage
from gridtui.console.state.engine_state import (
    FULL_HISTORY_LIMIT,
    RECENT_HISTORY_LIMIT,
)
from gridtui.console.state.workers import show_notification
from gridtui.console.text.formatting import format_job_counts, make_line
from gridtui.console.widgets.output.pane import OutputPane
from gridtui.console.widgets.table import Table
from gridtui.core.plan import JobKind
from gridtui.errors import InvalidInputError
from gridtui.runner.shared.variables import PSEUDO_VARIABLE_NAMES
lazy from gridtui.console.dialogs.operation import confirm_and_run_operation
lazy from gridtui.console.dialogs.sort import choose_sort_column
lazy from gridtui.console.widgets.line_prompt import LinePrompt

_TABLE_ACTIONS = {
    "select",
    "shell",
    "operation",
    "filter",
    "failures",
    "sort",
    "reverse",
    "columns",
    "mark",
}
_ACTIONS_NEEDING_SUBJOBS = ("operation", "shell", "select", "next_panel", "failures")
_PANEL_FRAME_WIDTH = 4
_OPERATION_NAMES = [
    name for name, action in ACTIONS.items() if action.textual_action.startswith("operation(")
]
_MAP_WIDTH_FRACTION = 2 / 5
"""The map's share of a wide screen while the failures are beside it, as in DEFAULT_CSS."""


class JobsScreen(BaseScreen):
    """The main screen: all jobs, and the map, failures, subjobs and output of the current job."""

    HELP = """
    Enter opens a job, and then a subjob. Tab moves between the jobs, their failures and the
    subjobs.

    An action applies to the marked rows, or else to the row at the cursor: a job, a cause of
    failure, a step or a subjob. A dialog lists the targets first. With a filter active, ctrl+a in
    that dialog selects all matches.

    Every term of a filter must match. A term is a substring of a name, state, node or reason, or a
    field and its values, as in state:failed,lost node:n1 exit:3. A leading ! negates a term.
    output:ERROR searches the outputs on their nodes for a regular expression.

    The map has a cell for each subjob, and ┊ between steps. A cell that covers several subjobs
    shows their most severe state.
    """
    DEFAULT_CSS = """
    JobsScreen #causes { display: none; }
    JobsScreen.-wide #map { width: 2fr; }
    JobsScreen.-wide #causes { width: 3fr; }
    JobsScreen.-narrow #overview { layout: vertical; }
    JobsScreen #job-panels { display: none; }
    JobsScreen WelcomeMessage { height: 1fr; }
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "select filter failures rerun cancel timeline stats tree mark pin sort new open history "
        "palette quit",
        f"{OPERATION_ACTIONS} {CONTROL_ACTIONS} mark-all reverse columns",
    )
    AUTO_FOCUS = ""

    def __init__(self) -> None:
        super().__init__()
        self.job_table = JobTable()
        self.subjob_table = SubjobTable(self.defer_sync)
        self.cause_table = FailureCauseTable()
        self._job_map = JobMap()
        self._output_pane = OutputPane("Output", "preview")
        self._output_pane.on_size_change = self._handle_output_size_change
        self._welcome_message = WelcomeMessage()
        self._overview = Horizontal(self._job_map, self.cause_table, id="overview")
        self._job_panels = Vertical(
            self.job_table, self._overview, self.subjob_table, self._output_pane, id="job-panels"
        )
        self._job_watcher = JobWatcher(self, self.subjob_table, self.cause_table)
        self._selection = Selection(self.job_table, self.cause_table, self.subjob_table)

    def compose_panels(self) -> Iterable[Widget]:
        return self._welcome_message, self._job_panels

    def select_job(self, job_id: int) -> None:
        """Clear the filters, and move the cursor to `job_id` once the engine has reported it."""
        self.job_table.target_job_id = job_id
        self.job_table.filter_query = self.subjob_table.filter_query = ""
        self.sync_widgets()

    def update_panels(self) -> None:
        job_table, subjob_table = self.job_table, self.subjob_table
        job_table.update_rows()
        if (has_jobs := bool(self.engine_state.jobs)) != self._job_panels.display:
            self._job_panels.display = has_jobs
            self._welcome_message.display = not has_jobs
            self.set_focus(job_table if has_jobs else None)
        if job_table.target_job_id is not None and job_table.target_job_id in job_table.row_keys:
            job_table.move_cursor_to_key(job_table.target_job_id)
            job_table.target_job_id = None
            self.set_focus(subjob_table)
        self._job_watcher.watch_job(job_table.current_job)
        if job := job_table.current_job:
            job_label = make_line(f" of {job.id} {job.name}", "muted")
            subjob_table.heading = [("Subjobs", "bold"), *job_label]
            job_table.current_blocked_count = subjob_table.model.blocked_count
            subjob_table.header_note = format_job_counts(
                job, job_table.current_blocked_count, show_names=self.has_class("-wide")
            )
        subjob_table.update_rows()
        self._job_map.model = subjob_table.model
        self._job_map.cursor_key = subjob_table.current_key if subjob_table.has_focus else None
        preview_subjob = subjob_table.find_preview_subjob()
        self._update_panel_heights(has_output=preview_subjob is not None)
        self._output_pane.show_output(preview_subjob if self._output_pane.display else None)

    def _update_panel_heights(self, *, has_output: bool) -> None:
        is_wide = self.has_class("-wide")
        shows_history = self.engine_state.history_limit == FULL_HISTORY_LIMIT
        heights = compute_panel_heights(
            self._measure_contents(has_output=has_output),
            self.panel_row_count,
            is_wide=is_wide,
            is_tall=self.has_class("-tall"),
            prefers_jobs=shows_history and self.job_table.has_focus,
        )
        overview_heights = heights.map, heights.causes
        heights_by_widget: dict[Widget, int] = {
            self.job_table: heights.jobs,
            self._overview: max(overview_heights) if is_wide else sum(overview_heights),
            self._job_map: heights.map,
            self.cause_table: heights.causes,
            self._output_pane: heights.output,
        }
        for widget, height in heights_by_widget.items():
            widget.display = height > 0 or widget is self.maximized
            css_height = "1fr" if self.maximized else str(height)
            if str(widget.styles.height) != css_height:
                widget.styles.height = css_height
        if self.focused in (self.cause_table, self._output_pane) and not self.focused.display:
            self.set_focus(self.subjob_table)

    def _measure_contents(self, *, has_output: bool) -> PanelContents:
        job_table, subjob_table = self.job_table, self.subjob_table
        subjob_count = job_table.current_job.subjob_count if job_table.current_job else 0
        cause_count = len(self.cause_table.row_keys)
        map_width = self.size.width
        if cause_count and self.has_class("-wide"):
            map_width = int(map_width * _MAP_WIDTH_FRACTION)
        map_row_count = self._job_map.count_rows(subjob_count, map_width - _PANEL_FRAME_WIDTH)
        # Within a job the output pane only grows, so that moving the cursor does not resize panels.
        if has_output and subjob_table.output_line_count < self.size.height:
            line_count = self._output_pane.file_window.data.count(b"\n") + 1
            subjob_table.output_line_count = max(subjob_table.output_line_count, line_count)
        has_rows = subjob_table.model.subjob_count > 0
        return PanelContents(
            job_count=len(job_table.row_keys),
            active_job_count=job_table.active_count,
            map_row_count=map_row_count if subjob_count > 1 else 0,
            cause_count=cause_count if subjob_count > 1 else 0,
            subjob_row_count=len(subjob_table.row_keys) if has_rows else subjob_count,
            output_line_count=subjob_table.output_line_count,
        )

    def _handle_output_size_change(self) -> None:
        if self.subjob_table.output_line_count < self.size.height:
            self.schedule_sync()

    def is_operation_applicable(self, operation_name: str) -> bool:
        return self._selection.is_operation_applicable(operation_name)

    def get_binding_state(self) -> object | None:
        job = self.job_table.current_job
        if job is None or self.focused is self._output_pane:
            return None
        operation_names = list(filter(self.is_operation_applicable, _OPERATION_NAMES))
        return self.focused, self.engine_state.role, job.kind, operation_names

    async def intercept_input(self, event: events.Event) -> bool:
        """Delay a key that acts on subjobs until the newly selected job's subjobs have loaded."""
        if self._job_watcher.is_loading and isinstance(event, events.Key):
            active = self.active_bindings.get(event.key)
            if active and active.binding.action.startswith(_ACTIONS_NEEDING_SUBJOBS):
                await self._job_watcher.wait_until_loaded()
                self.sync_widgets()
        return await super().intercept_input(event)

    def on_unmount(self) -> None:
        self._job_watcher.close_subscription()

    def on_table_cursor_moved(self) -> None:
        self.sync_widgets()

    def on_descendant_focus(self) -> None:
        self.sync_widgets()

    def on_table_row_selected(self) -> None:
        self.action_select()

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        if event.title:
            self.set_focus(event.table)
            event.table.select_sort_column(event.title)
            self._show_first_row()

    def on_job_map_cell_clicked(self, event: JobMap.CellClicked) -> None:
        self.set_focus(self.subjob_table)
        self.subjob_table.move_cursor_to_key(event.row_key)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        job = self.job_table.current_job
        if action == "tree":
            return bool(job and job.kind is JobKind.FLOW)
        if action in ("pin", "columns"):
            return self.focused in (self.subjob_table, self._output_pane)
        return action not in _TABLE_ACTIONS or bool(self.engine_state.jobs)

    def action_select(self) -> None:
        """Open the row at the cursor: list a job's or cause's subjobs, or toggle a step."""
        subjob_table = self.subjob_table
        if self.focused is self.cause_table:
            self._apply_filter(subjob_table, self.cause_table.filter_query)
        if self.focused in (self.job_table, self.cause_table):
            self.minimize()
            self.set_focus(subjob_table)
        elif subjob := subjob_table.current_subjob:
            self.post_message(ShowSubjob(subjob.id))
        elif subjob_table.current_key:
            subjob_table.collapsed_steps ^= {subjob_table.current_key.step_index}
        self.sync_widgets()

    async def action_back(self) -> None:
        """Undo the zoom, the marks or the filter, in that order, or else focus the job table."""
        table = self._selection.active_table
        if self.maximized:
            self.minimize()
        elif table.marked_keys:
            table.marked_keys.clear()
        elif table.filter_query:
            table.filter_query = ""
        elif self.engine_state.jobs:
            self.set_focus(self.job_table)
        self.sync_widgets()

    def action_zoom(self) -> None:
        super().action_zoom()
        self.sync_widgets()

    def action_filter(self) -> None:
        table = self._selection.active_table
        prompt = LinePrompt(
            "/",
            table.filter_query,
            lambda query: self._apply_filter(table, query),
            placeholder=table.filter_placeholder,
            is_incremental=True,
        )
        self.open_line_prompt(prompt)

    def action_failures(self) -> None:
        """Toggle the filter that shows only the unknown, blocked and failed subjobs."""
        table = self.subjob_table
        self._apply_filter(table, "" if table.filter_query == FAILURES_QUERY else FAILURES_QUERY)
        self.set_focus(table)
        self.sync_widgets()

    def _apply_filter(self, table: JobTable | SubjobTable, query: str) -> None:
        table.filter_query = query.strip()
        table.marked_keys.clear()
        previous_key = table.current_key
        table.update_rows()
        if table.current_key != previous_key:
            table.move_cursor(0)
        if isinstance(table, SubjobTable) and table.current_key and table.current_key.is_heading:
            table.move_cursor(table.cursor_index + 1)

    async def action_sort(self) -> None:
        await choose_sort_column(self.app, self._selection.active_table, self._show_first_row)

    def action_reverse(self) -> None:
        self._selection.active_table.reverse_sort_order()
        self._show_first_row()

    def _show_first_row(self) -> None:
        table = self._selection.active_table
        table.update_rows()
        table.move_cursor(0)

    def action_mark(self) -> None:
        """Toggle the mark on the row at the cursor."""
        if self.focused is self._selection.active_table:
            self._selection.active_table.toggle_mark()
            self.sync_widgets()

    def action_mark_all(self) -> None:
        """Mark all rows that match the filter, or unmark them if all are marked."""
        self._selection.active_table.toggle_all_marks()
        self.sync_widgets()

    def action_history(self) -> None:
        """Toggle between listing all ended jobs and only the most recent ones."""
        is_full = self.engine_state.history_limit == FULL_HISTORY_LIMIT
        self.engine_state.history_limit = RECENT_HISTORY_LIMIT if is_full else FULL_HISTORY_LIMIT
        self.engine_state.restart_subscription()
        self.set_focus(self.job_table)
        self.sync_widgets()

    def action_columns(self) -> None:
        """Prompt for the pseudo-variables to show as columns of the subjob table."""
        prompt = LinePrompt(
            "Columns",
            " ".join(self.subjob_table.variable_names),
            self._set_variable_columns,
            placeholder="pseudo-variables, such as: pid temp out nodes",
        )
        self.open_line_prompt(prompt)

    def _set_variable_columns(self, text: str) -> None:
        names = [name.removeprefix("$") for name in text.replace(",", " ").split()]
        if unknown := next((name for name in names if name not in PSEUDO_VARIABLE_NAMES), None):
            choices = ", ".join(sorted(PSEUDO_VARIABLE_NAMES))
            raise InvalidInputError(
                f'"{unknown}" is not a pseudo-variable. Choose from: {choices}.'
            )
        self.subjob_table.set_variable_columns(list(dict.fromkeys(names)))

    def action_tree(self) -> None:
        """Open the flow screen on the job at the cursor."""
        self.post_message(ShowFlow(self.job_table.current_key))

    def action_timings(self, screen_name: Literal["timeline", "stats"]) -> None:
        """Open the Timeline or the Stats screen on the job at the cursor."""
        if (job_id := self.job_table.current_key) is not None:
            self.post_message(ShowTimings(job_id, screen_name))

    def action_shell(self) -> None:
        """Open a shell beside the subjob at the cursor."""
        if subjob := self.subjob_table.current_subjob:
            self.post_message(OpenShell(subjob.id))
        else:
            show_notification(self.app, "A shell needs one subjob. Move the cursor to it.")

    def action_pin(self) -> None:
        """Pin or unpin the output of the subjob at the cursor."""
        if subjob := self.subjob_table.current_subjob:
            self.engine_state.toggle_pin(subjob.id)

    async def action_operation(self, operation_name: str) -> None:
        """Confirm an operation, such as "cancel", and run it on the selected rows."""
        targets = self._selection.get_targets(operation_name)
        matches = self._selection.get_filter_matches(operation_name)
        if matches and not targets.ids:
            targets = matches
        if matches and len(matches.ids) <= len(targets.ids):
            matches = None
        await confirm_and_run_operation(
            self,
            operation_name,
            targets,
            matches,
            on_success=self._selection.active_table.marked_keys.clear,
        )
