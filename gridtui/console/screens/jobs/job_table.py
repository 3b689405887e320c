"""The Jobs screen's table of jobs."""

from collections.abc import Callable

from gridtui.console.state.engine_state import FULL_HISTORY_LIMIT
from gridtui.console.text import formatting
from gridtui.console.text.filter_query import filter_items
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.console.text.usage import format_straggler
from gridtui.console.widgets.table import Column, Table, adapt_columns
from gridtui.core.reporting.views import JobView
from gridtui.core.states import FAILURE_STATES, TERMINAL_STATES
from gridtui.formats.durations import format_time_left
from gridtui.formats.text import format_count

_RECENT_ENDED_JOB_COUNT = 10
_FILTER_FIELDS: dict[str, Callable[[JobView], str]] = {
    "state": lambda job: job.state_label,
    "name": lambda job: job.name,
    "kind": lambda job: job.kind,
    "queue": lambda job: job.queue,
    "operator": lambda job: job.operator,
}


class JobTable(Table[int]):
    """A sortable, filterable table of the active and recently ended jobs, keyed by job ID."""

    filter_placeholder = "nightly   state:failed   operator:alice   !succeeded"

    def __init__(self) -> None:
        columns: list[Column[int]] = adapt_columns(
            lambda job_id: self._jobs[job_id],
            Column("JOB", lambda job: make_line(job.id, "muted"), align_right=True),
            Column("NAME", lambda job: make_line(job.name, "bold"), max_width=22),
            Column(
                "STATE",
                lambda job: formatting.format_state(job.state_label),
                min_width=11,
                sort_key=_get_severity,
                is_descending_first=True,
            ),
            Column("PROGRESS", self._format_progress, sort_key=_get_ended_fraction),
            Column(
                "TIME",
                self._format_elapsed,
                min_width=5,
                align_right=True,
                sort_key=self._get_elapsed_seconds,
            ),
            Column(
                "LEFT",
                _format_remaining_time,
                min_width=5,
                align_right=True,
                sort_key=lambda job: job.remaining_seconds or 0,
            ),
            _make_optional_column("KIND", lambda job: job.kind, hide_priority=6),
            _make_optional_column("RUNS ON", lambda job: job.queue, hide_priority=4),
            _make_optional_column("PRIO", lambda job: job.priority, hide_priority=3)._replace(
                is_descending_first=True
            ),
            _make_optional_column("OPERATOR", lambda job: job.operator, hide_priority=5),
            Column(
                "SUBMITTED",
                self._format_submit_time,
                hide_priority=2,
                sort_key=lambda job: job.submitted_at,
                is_descending_first=True,
            ),
            Column(
                "SUBJOBS",
                self._format_summary,
                min_width=24,
                sort_key=lambda job: job.subjob_count,
                is_descending_first=True,
            ),
        )
        super().__init__("Jobs", "jobs", columns)
        self.placeholder_lines = [make_line("No job matches. Escape clears the filter.", "muted")]
        self.filter_query = ""
        self.target_job_id: int | None = None
        """A job that the cursor is about to move to. It is listed regardless of its age."""
        self.active_count = 0
        """The number of listed jobs that have not ended."""
        self.current_blocked_count = 0
        """The number of blocked subjobs in the details of the job at the cursor."""
        self._cache_key: object = None
        self._jobs: dict[int, JobView] = {}

    @property
    def current_job(self) -> JobView | None:
        return None if self.current_key is None else self._jobs[self.current_key]

    def update_rows(self) -> None:
        """Rebuild the rows if the jobs, the filter or the sort order have changed."""
        engine_state, query = self.context.engine_state, self.filter_query
        options = query, self.current_sort, self.target_job_id
        cache_key = engine_state.version, engine_state.history_limit, options
        if cache_key != self._cache_key:
            self._cache_key = cache_key
            self._rebuild_rows()
        matches = format_count(len(self.row_keys), "job")
        self.footer_note = formatting.format_filter_status(query, matches, len(self.marked_keys))

    def _rebuild_rows(self) -> None:
        """Filter and sort the jobs. With no history or filter, omit older ended jobs."""
        engine_state = self.context.engine_state
        shows_history = engine_state.history_limit == FULL_HISTORY_LIMIT
        self._jobs = dict(engine_state.jobs)
        jobs = sorted(self._jobs.values(), key=_get_default_rank)
        active_count = sum(job.ended_at is None for job in jobs)
        ended_count = len(jobs) - active_count
        if not shows_history and not self.filter_query:
            limit = active_count + _RECENT_ENDED_JOB_COUNT
            retained_ids = self.current_key, self.target_job_id
            jobs = jobs[:limit] + [job for job in jobs[limit:] if job.id in retained_ids]
        jobs = filter_items(jobs, self.filter_query, _get_search_text, _FILTER_FIELDS)
        self.active_count = sum(job.ended_at is None for job in jobs)
        self.pinned_row_count = self.active_count if self.current_sort == ("", False) else 0
        self.set_row_keys(self.sort_keys([job.id for job in jobs]))
        self.heading = [("History" if shows_history else "Jobs", "bold")]
        self.header_note = make_line(f"{active_count:,} active · {ended_count:,} ended", "muted")

    def _format_progress(self, job: JobView) -> StyledLine:
        bar_width = 20 if self.screen.has_class("-wide") else 8
        return formatting.format_progress(job.state_counts, bar_width)

    def _format_summary(self, job: JobView) -> StyledLine:
        """Return the counts and the reason. In a narrow table, failures displace "stragglers"."""
        count = job.straggler_count
        has_failures = not FAILURE_STATES.isdisjoint(job.state_counts)
        is_compact = has_failures and not self.screen.has_class("-wide")
        text = f"{count:,}" if is_compact else format_count(count, "straggler")
        stragglers = format_straggler(text if count else "")
        blocked_count = self.current_blocked_count if job.id == self.current_key else 0
        counts = formatting.format_job_counts(job, blocked_count)
        return formatting.join_parts([stragglers, counts, make_line(job.reason or None, "muted")])

    def _format_elapsed(self, job: JobView) -> StyledLine:
        now = self.context.engine_state.clock()
        return make_line(formatting.format_elapsed_time(job.started_at, job.ended_at, now))

    def _get_elapsed_seconds(self, job: JobView) -> float:
        now = self.context.engine_state.clock()
        return (job.ended_at or now) - job.started_at if job.started_at else -1

    def _format_submit_time(self, job: JobView) -> StyledLine:
        now = self.context.engine_state.clock()
        return make_line(formatting.format_timestamp(job.submitted_at, now), "muted")


def _get_default_rank(job: JobView) -> tuple[bool, float]:
    """Order the active jobs before the ended ones, and each group from its newest job."""
    return job.ended_at is not None, -(job.ended_at or job.id)


def _get_severity(job: JobView) -> int:
    return formatting.STATE_SEVERITY_RANKS[job.state_label]


def _get_ended_fraction(job: JobView) -> float:
    return formatting.count_in_states(job.state_counts, TERMINAL_STATES) / (job.subjob_count or 1)


def _make_optional_column(
    title: str, get_value: Callable[[JobView], object], hide_priority: int
) -> Column[JobView]:
    def format_cell(job: JobView) -> StyledLine:
        return make_line(get_value(job), "muted")

    return Column(title, format_cell, max_width=18, hide_priority=hide_priority)


def _format_remaining_time(job: JobView) -> StyledLine:
    if job.remaining_seconds is None or job.ended_at is not None:
        return []
    return make_line(format_time_left(job.remaining_seconds))


def _get_search_text(job: JobView) -> str:
    return f"{job.id} {job.name} {job.state_label} {job.kind} {job.queue} {job.operator}".lower()
