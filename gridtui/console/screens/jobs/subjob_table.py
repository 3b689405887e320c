"""The Jobs screen's table of one job's steps and subjobs."""

import shlex
import time
from collections.abc import Callable

from gridtui.console.screens.jobs.subjob_model import (
    LAST_LINE_TITLE,
    REASON_TITLE,
    RowKeySequence,
    SubjobRowKey,
    SubjobTableModel,
)
from gridtui.console.screens.jobs.variable_loader import VariableLoader
from gridtui.console.state.output_search import OutputSearch
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting, usage
from gridtui.console.text.filter_query import split_output_terms
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.console.widgets.table import Column, Table, adapt_columns
from gridtui.core.reporting.views import StepView, SubjobView
from gridtui.core.selection import parse_job_id
from gridtui.core.states import LIVE_STATES, PENDING_STATES, TERMINAL_STATES, SubjobState
from gridtui.formats.text import escape_to_single_line
from gridtui.protocol.responses import AttemptDetailView

STATES_NEEDING_EXPLANATION = PENDING_STATES | {SubjobState.UNKNOWN}
"""The states whose reason is not in `SubjobView`, but in `AttemptDetailView.explanation`."""
_PREFETCH_ROW_COUNT = 20
"""Rows above and below the visible ones whose details are fetched, so that scrolling is instant."""
_REBUILD_INTERVAL_FACTOR = 25
"""The minimum interval between rebuilds for new data, as a multiple of a rebuild's duration."""


class SubjobTable(Table[SubjobRowKey]):
    """A sortable, filterable table of one job's subjobs, grouped under collapsible steps."""

    filter_placeholder = "DATA00   state:failed,lost   node:n1   exit:3   output:ERROR   !succeeded"

    def __init__(self, defer_update: Callable[[], object]) -> None:
        """Create the table. `defer_update` must cause a later call of `update_rows`."""
        super().__init__("Subjobs", "subjobs")
        self._defer_update = defer_update
        self.variable_names: list[str] = []
        self._detail_fetcher = BackgroundFetcher(self, self._handle_details)
        self._output_search = OutputSearch(self, self._request_update)
        self.filter_query = ""
        self.reset_model()

    def reset_model(self) -> None:
        """Discard the current job's rows and marks. The filter, sort order and columns stay."""
        self.model = SubjobTableModel()
        self._variable_loader = VariableLoader(self, self._request_update)
        self.steps: dict[int, StepView] = {}
        self.collapsed_steps: set[int] = set()
        self.output_line_count = 0
        """The most lines that the output pane has had for a subjob of this job."""
        self._details: dict[str, AttemptDetailView] = {}
        self._options_key: object = None
        self._data_key = (0, 0)
        self._next_rebuild_at = 0.0
        self._last_fetch_second: int | None = None
        self._matching_keys = RowKeySequence([], 0)
        self.marked_keys.clear()
        self.set_row_keys(self._matching_keys)
        self.set_variable_columns(self.variable_names)

    def set_variable_columns(self, names: list[str]) -> None:
        """Show the standard columns, a sweep's parameters, and the pseudo-variables in `names`."""
        self.variable_names = names
        self._parameter_names = self.model.parameter_names
        self._has_usage = has_usage = self.model.has_usage
        usage_columns: list[Column[SubjobView]] = [
            Column("CPU", usage.format_cpu_usage, min_width=4, align_right=True),
            Column("MEM", usage.format_memory_usage, min_width=4, align_right=True),
        ]
        columns: list[Column[SubjobView]] = [
            Column("SUBJOB", self._format_name, min_width=10, max_width=32),
            Column("STATE", self._format_state, min_width=12, is_descending_first=True),
            *map(_make_parameter_column, self._parameter_names),
            Column("NODE", _format_node_name, min_width=6, max_width=18, hide_priority=1),
            Column("ATTEMPT", _format_attempt_count, hide_priority=4, align_right=True),
            Column(
                "STARTED",
                self._format_start_time,
                min_width=8,
                hide_priority=5,
                is_descending_first=True,
            ),
            Column("TIME", self._format_elapsed, min_width=6, align_right=True),
            *(usage_columns if has_usage else ()),
            Column("EXIT", _format_exit_status, hide_priority=3, align_right=True),
            *map(self._make_variable_column, names),
            Column(LAST_LINE_TITLE, self._format_reason, min_width=21)
            if has_usage
            else Column(REASON_TITLE, self._format_reason, min_width=30),
        ]
        self.set_columns(adapt_columns(lambda key: self.model[key], *columns))

    def _make_variable_column(self, name: str) -> Column[SubjobView]:
        def format_cell(row: SubjobView) -> StyledLine:
            detail = self._details.get(row.id)
            return make_line(detail and detail.variables.get(name), "secondary")

        return Column(f"${name}", format_cell)

    @property
    def current_subjob(self) -> SubjobView | None:
        """The subjob at the cursor, or None if the table is empty or the row is a heading."""
        key = self.current_key
        return None if key is None or key.is_heading else self.model[key]

    def find_preview_subjob(self) -> SubjobView | None:
        """Return the subjob at the cursor or, on a heading, the one below it, if it has started."""
        keys = self.row_keys[self.cursor_index : self.cursor_index + 2]
        key = next((key for key in keys if not key.is_heading), None)
        if key is None or key.step_index != keys[0].step_index:
            return None
        return self.model[key] if self.model[key].attempt_count else None

    def get_selected_subjobs(self) -> list[SubjobView]:
        """Return the selected subjobs. A heading selects its step's rows that match the filter."""
        keys = self.selected_keys
        selected_steps = {key.step_index for key in keys if key.is_heading}
        rows = self.model.find_matching_rows(selected_steps, self.filter_query)
        return rows + [self.model[key] for key in keys if key.step_index not in selected_steps]

    def update_rows(self) -> None:
        """Rebuild the rows. This is rate-limited, unless the options have changed."""
        model, query = self.model, self.filter_query
        if (model.parameter_names, model.has_usage) != (self._parameter_names, self._has_usage):
            self.set_variable_columns(self.variable_names)
        self._update_output_search()
        sort_status = self._load_sort_values()
        filter_key = query, model.output_results
        options_key = model, filter_key, self.current_sort, frozenset(self.collapsed_steps)
        # Without a filter or a sort column, only a new subjob changes the row keys.
        data_key = model.subjob_count, model.version if query or self.current_sort[0] else 0
        has_new_data = data_key != self._data_key
        now = time.monotonic()
        if options_key != self._options_key or (has_new_data and now >= self._next_rebuild_at):
            self._options_key = options_key
            self._data_key = data_key
            model.now = self.context.engine_state.clock()
            keys = model.build_row_keys(query, *self.current_sort, self.collapsed_steps)
            self._matching_keys = keys
            self.set_row_keys(keys)
            self._next_rebuild_at = now + (time.monotonic() - now) * _REBUILD_INTERVAL_FACTOR
        elif has_new_data:
            self._defer_update()
        matches = f"{self._matching_keys.match_count:,} of {model.subjob_count:,}"
        if search_status := self._output_search.status_text:
            matches += f"  {escape_to_single_line(search_status)}"
        filter_status = formatting.format_filter_status(query, matches, len(self.marked_keys))
        self.footer_note = formatting.join_parts([filter_status, sort_status])
        message = search_status or "No subjob matches. Escape clears the filter."
        self.placeholder_lines = (
            [make_line(message, "muted")] if query and model.subjob_count else []
        )
        self._fetch_visible_details()

    def _load_sort_values(self) -> StyledLine:
        """If the sort column is a pseudo-variable, load its values. Return the status to show."""
        title = self.current_sort[0]
        if not title.startswith("$") or title[1:] not in self.variable_names:
            return []
        status = self._variable_loader.load_values(self.model, title[1:])
        return make_line(status or None, "warning")

    def _update_output_search(self) -> None:
        """Search the job's outputs for the filter's `output:` terms, and pass on the results."""
        model = self.model
        patterns = tuple(term.pattern for term in split_output_terms(self.filter_query)[0])
        rows = (step.rows[0] for step in model.steps.values() if step.rows)
        job_id = next((parse_job_id(row.id) for row in rows), None)
        is_live = bool(patterns) and any(
            step.state_counts.get(state) for step in self.steps.values() for state in LIVE_STATES
        )
        version = None if is_live else (model, model.version)
        client = self.context.engine_state.client
        self._output_search.update_search(client, job_id, patterns, version)
        model.output_results = self._output_search.results_by_pattern

    def _request_update(self) -> None:
        # The screen handles this message by updating all of its panels.
        self._post_cursor_moved()

    def _fetch_visible_details(self) -> None:
        """Fetch the visible rows' explanations and pseudo-variables, about once a second."""
        rows = self._find_rows_needing_details(margin=0)
        have_all_ended = all(row.state in TERMINAL_STATES for row in rows)
        second = None if have_all_ended else int(time.monotonic())
        details = self._details
        is_stale = any(row.id not in details or details[row.id].subjob != row for row in rows)
        if rows and (is_stale or second != self._last_fetch_second):
            self._last_fetch_second = second
            subjob_ids = [row.id for row in self._find_rows_needing_details(_PREFETCH_ROW_COUNT)]
            client = self.context.engine_state.client
            self._detail_fetcher.fetch_if_changed(
                (rows, second), lambda: client.inspect_subjobs(*subjob_ids)
            )

    def _find_rows_needing_details(self, margin: int) -> list[SubjobView]:
        rows = [self.model[key] for key in self.get_visible_keys(margin) if not key.is_heading]
        if self.variable_names:
            return rows
        return [row for row in rows if row.state in STATES_NEEDING_EXPLANATION]

    def _handle_details(self, details: list[AttemptDetailView]) -> None:
        self._details = {detail.subjob.id: detail for detail in details}
        self.context.redraw_throttle.schedule_redraw(self, self.redraw)

    def get_row_state(self, key: SubjobRowKey) -> object | None:
        if key.is_heading or (row := self.model[key]).state in LIVE_STATES:
            return None
        engine_state = self.context.engine_state
        return (
            row,
            self._details.get(row.id),
            row.index in self.model.steps[row.step_index].blockage_causes,
            row.id in engine_state.pinned_subjob_ids,
            self.model.has_heading(row.step_index),
            engine_state.clock() // 60,  # After midnight, a start time includes its date.
        )

    def draw_full_width_row(self, key: SubjobRowKey, width: int) -> StyledLine | None:
        if not key.is_heading:
            return None
        expander = ("▸ " if key.step_index in self.collapsed_steps else "▾ ", "accent")
        if (step := self.steps.get(key.step_index)) is None:
            return [expander]
        name = [expander, *make_line(step.name, "accent bold")]
        blocked_count = len(self.model.steps[key.step_index].blockage_causes)
        counts = formatting.separate_blocked_count(step.state_counts, blocked_count)
        command = make_line(shlex.join(step.command), "muted")
        return formatting.join_parts([name, formatting.format_state_counts(counts), command])

    def _format_name(self, row: SubjobView) -> StyledLine:
        indent = [("  ", "")] if self.model.has_heading(row.step_index) else []
        pin = [(" ◆", "accent")] if row.id in self.context.engine_state.pinned_subjob_ids else []
        return [*indent, *make_line(row.name), *pin]

    def _format_state(self, row: SubjobView) -> StyledLine:
        return formatting.format_state(self.model.steps[row.step_index].get_state_label(row.index))

    def _format_start_time(self, row: SubjobView) -> StyledLine:
        now = self.context.engine_state.clock()
        return make_line(formatting.format_timestamp(row.started_at, now), "muted")

    def _format_elapsed(self, row: SubjobView) -> StyledLine:
        now = self.context.engine_state.clock()
        return make_line(formatting.format_elapsed_time(row.started_at, row.ended_at, now))

    def _format_reason(self, row: SubjobView) -> StyledLine:
        if row.state is SubjobState.RUNNING and not row.reason:
            return usage.format_activity(row, is_compact=not self.screen.has_class("-wide"))
        if row.last_line and row.reason == f"exit status {row.exit_status}":
            # The line is the cause, and a narrow column has room for only one of the two.
            return [*make_line(row.last_line, "error"), *make_line(f" ({row.reason})", "muted")]
        detail = self._details.get(row.id)
        explanation = ""
        if detail and detail.subjob.state is row.state and row.state in STATES_NEEDING_EXPLANATION:
            explanation = detail.explanation
        return formatting.format_state_detail(row, explanation, self.context.engine_state.clock())


def _make_parameter_column(name: str) -> Column[SubjobView]:
    def format_cell(row: SubjobView) -> StyledLine:
        return make_line((row.parameters or {}).get(name), "secondary")

    return Column(name, format_cell, max_width=24, hide_priority=3)


def _format_node_name(row: SubjobView) -> StyledLine:
    return make_line(row.node_name)


def _format_attempt_count(row: SubjobView) -> StyledLine:
    return make_line(row.attempt_count or None, "warning" if row.attempt_count > 1 else "muted")


def _format_exit_status(row: SubjobView) -> StyledLine:
    return make_line(row.exit_status)
