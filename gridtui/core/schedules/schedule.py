"""A schedule's stored state, and the rules that turn elapsed time into runs.

Every occurrence up to `examined_until` is in `pending`, has been submitted, or has been reported
as an `Omission`. The engine removes an occurrence from `pending` in the commit that stores its job.
"""

from datetime import date
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from msgspec import Struct, field, structs

from gridtui.core.plan import JobPlan, Submitter
from gridtui.core.schedules.calendar import BusinessCalendar, Occurrence

CatchUpRule = Literal["latest", "all", "none"]
OverlapRule = Literal["wait", "skip", "allow"]

MAX_PENDING_RUNS = 1000
PAUSE_CAUSE = "the schedule was paused"
_MAX_DELAY_SECONDS = 60
"""An occurrence that is detected later than this was missed, and `catch_up` applies to it."""
_MAX_OCCURRENCES_PER_STEP = 5000
_MAX_CLOCK_LEAD_SECONDS = 86400


class ScheduleDefinition(Struct, frozen=True):
    """The schedule that a job file defines. Each field declares its stored key."""

    path: str = field(name="path")
    calendar: BusinessCalendar = field(name="calendar")
    catch_up: CatchUpRule = field(name="catch_up")
    overlap: OverlapRule = field(name="overlap")
    file_versions: dict[str, str] = field(name="files")
    """The version of the job file and of the holiday file that was read, by path."""
    job_header: JobPlan = field(name="job")
    """The job's plan without steps, which gives its name and its `notify` command."""


class Omission(NamedTuple):
    """Consecutive occurrences that will not run."""

    occurrences: list[Occurrence]
    cause: str
    is_skipped: bool = False
    """Whether a rule or an operator chose this. Otherwise the runs were missed."""

    def format_description(self, calendar: BusinessCalendar) -> str:
        first, last = (calendar.format_time(self.occurrences[index].time) for index in (0, -1))
        count = len(self.occurrences)
        runs = f"{count:,} runs from {first} to {last}" if count > 1 else f"the run of {first}"
        return f"{'skipped' if self.is_skipped else 'missed'} {runs}: {self.cause}"


class Schedule(Struct, frozen=True):
    """A schedule that has been added. Each field declares its stored key."""

    name: str = field(name="name")
    definition: ScheduleDefinition = field(name="definition")
    submitter: Submitter = field(name="submitter")
    examined_until: float = field(name="examined")
    next_run: Occurrence | None = field(name="next", default=None)
    """The first occurrence after `examined_until`."""
    pending: tuple[Occurrence, ...] = field(name="pending", default=())
    """The occurrences that are due, and have not been submitted."""
    is_paused: bool = field(name="paused", default=False)
    last_job_id: int | None = field(name="last_job", default=None)
    last_omission: str = field(name="last_omission", default="")
    """Describes the latest occurrence, if it did not run."""

    def is_due(self, now: float) -> bool:
        """Return whether `advance_time` has anything to do."""
        is_clock_reset = self.examined_until > now + _MAX_CLOCK_LEAD_SECONDS
        return is_clock_reset or (self.next_run is not None and self.next_run.time <= now)

    def will_run_for(self, business_date: date) -> bool:
        """Return whether a run for `business_date` is due, or may still become due."""
        if any(run.business_date == business_date for run in self.pending):
            return True
        if self.is_paused or not self.next_run or self.next_run.business_date > business_date:
            return False
        return self.definition.calendar.is_run_date(business_date)

    def replace_definition(self, definition: ScheduleDefinition, now: float) -> Schedule:
        """Apply `definition` from `now` on. Call `advance_time` first, for the earlier runs."""
        schedule = structs.replace(self, definition=definition)
        return schedule._advance_examined_time(max(now, self.examined_until))

    def _advance_examined_time(self, examined_until: float) -> Schedule:
        next_run = next(self.definition.calendar.iter_occurrences(examined_until), None)
        return structs.replace(self, examined_until=examined_until, next_run=next_run)

    def advance_time(self, now: float) -> tuple[Schedule, list[Omission]]:
        """Move the occurrences up to `now` to `pending`, and return those that will not run.

        After a very long outage the result may still be due, and needs another call.
        """
        if not self.is_due(now):
            return self, []
        if self.examined_until > now:
            # The clock was far ahead. Waiting for that time would disable the schedule.
            return self._advance_examined_time(now), []
        occurrences = self.definition.calendar.iter_occurrences(self.examined_until)
        elapsed = takewhile(lambda item: item.time <= now, occurrences)
        due = list(islice(elapsed, _MAX_OCCURRENCES_PER_STEP))
        if self.is_paused:
            # Only the first runs of a very long pause are listed.
            return self._advance_examined_time(now), [Omission(due, PAUSE_CAUSE, is_skipped=True)]
        schedule = self._advance_examined_time(due[-1].time if due else now)
        catch_up = self.definition.catch_up
        kept_count = MAX_PENDING_RUNS if catch_up == "all" else 1
        if schedule.is_due(now):
            kept_count = 0
        missed_count = max(0, len(due) - kept_count)
        if catch_up == "none":
            late_count = sum(item.time < now - _MAX_DELAY_SECONDS for item in due)
            missed_count = max(missed_count, late_count)
        pending = [*self.pending, *due[missed_count:]]
        superseded_count = max(0, len(pending) - max(1, kept_count))
        omissions = [
            Omission(pending[:superseded_count], "a later run became due first", is_skipped=True),
            Omission(due[:missed_count], "the engine was not running"),
        ]
        schedule = structs.replace(schedule, pending=tuple(pending[superseded_count:]))
        return schedule, [omission for omission in omissions if omission.occurrences]

    def remove_pending(self, occurrence: Occurrence) -> Schedule:
        return structs.replace(
            self, pending=tuple(run for run in self.pending if run != occurrence)
        )
