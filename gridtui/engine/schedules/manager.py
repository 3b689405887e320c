"""Keeps the schedules, and submits each occurrence exactly once."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable, Coroutine
from datetime import date
from typing import Any, Protocol

from msgspec import structs

from gridtui.config.loader import get_file_version
from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.plan import JobPlan, Submitter
from gridtui.core.scheduler import Scheduler
from gridtui.core.schedules.calendar import Occurrence
from gridtui.core.schedules.schedule import PAUSE_CAUSE, Omission, Schedule, ScheduleDefinition
from gridtui.engine.clock import get_calendar_time, get_engine_time, get_uptime
from gridtui.engine.concurrency import create_background_task, run_in_batch_pool, wait_for_event
from gridtui.engine.notifier import Notifier
from gridtui.engine.schedules.file_reader import read_scheduled_job
from gridtui.engine.storage.store import Store
from gridtui.errors import EngineError, GridtuiError, InvalidInputError
from gridtui.formats.text import format_suggestion
from gridtui.protocol.responses import CommitResponse

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_FILE_CHECK_SECONDS = 60.0
_MAX_CONCURRENT_READS = 8


class JobSubmitter(Protocol):
    """Submits a job, and calls `on_store` with its id inside the transaction that stores it."""

    def __call__(
        self, plan: JobPlan, submitter: Submitter, on_store: Callable[[int], None]
    ) -> Coroutine[Any, Any, CommitResponse]: ...


class ScheduleManager:
    """Adds, changes and removes schedules, and runs a task for each one that is due."""

    def __init__(
        self, scheduler: Scheduler, store: Store, notifier: Notifier, commit: Callable[[], None]
    ) -> None:
        """Load the schedules. `commit` stores the events, or raises EngineError."""
        self._scheduler = scheduler
        self._store = store
        self._notifier = notifier
        self._commit = commit
        self.schedules = {schedule.name: schedule for schedule in store.list_schedules()}
        self._busy_names: set[str] = set()
        self._seen_file_versions: dict[str, dict[str, str]] = {}
        self._changed = asyncio.Event()
        self._read_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READS)

    def get_schedule(self, name: str) -> Schedule:
        """Return the schedule called `name`, or raise InvalidInputError."""
        if name not in self.schedules:
            hint = format_suggestion(name, self.schedules) or ' See "gridtui schedule list".'
            raise InvalidInputError(f'There is no schedule "{name}".{hint}')
        return self.schedules[name]

    def add_schedule(self, definition: ScheduleDefinition, submitter: Submitter) -> Schedule:
        """Add a schedule, or replace the one with its name, which keeps its history and pause."""
        name, now = definition.job_header.name, get_calendar_time()
        schedule = Schedule(name, definition, submitter, examined_until=now)
        if name in self.schedules:
            schedule = structs.replace(self._advance_schedule(name), submitter=submitter)
        self._save_schedule(schedule.replace_definition(definition, now))
        return self.schedules[name]

    def set_paused(self, name: str, is_paused: bool) -> None:
        """Pause or resume a schedule. A pause skips the runs that are due, and those during it."""
        schedule = self._advance_schedule(self.get_schedule(name).name)
        if is_paused and schedule.pending:
            omission = Omission(list(schedule.pending), PAUSE_CAUSE, is_skipped=True)
            schedule = self._record_omission(structs.replace(schedule, pending=()), omission)
        self._save_schedule(structs.replace(schedule, is_paused=is_paused))

    def remove_schedule(self, name: str) -> None:
        self._store.delete_schedule(self.get_schedule(name).name)
        del self.schedules[name]
        self._changed.set()

    def _save_schedule(self, schedule: Schedule) -> None:
        """Commit the events so far, and then store `schedule`. A crash can only repeat an event."""
        self._commit()
        self._store.save_schedule(schedule)
        self.schedules[schedule.name] = schedule
        self._changed.set()

    async def run_forever(self, submit_job: JobSubmitter) -> None:
        """Start a task for each schedule that is due, and watch the schedules' files."""
        next_file_check_at = 0.0
        file_check: asyncio.Task[None] | None = None
        while True:
            self._changed.clear()
            self._scheduler.handle_unscheduled_runs(
                get_engine_time(), self._find_unscheduled_runs()
            )
            if not self.schedules:
                await self._changed.wait()
            now = get_calendar_time()
            for name, schedule in self.schedules.items():
                is_ready = schedule.pending and not self.get_awaited_job_id(schedule)
                is_due = (is_ready or schedule.is_due(now)) and not schedule.is_paused
                if is_due and name not in self._busy_names:
                    self._busy_names.add(name)
                    create_background_task(self._run_due_occurrences(name, submit_job))
            if get_uptime() >= next_file_check_at and (not file_check or file_check.done()):
                next_file_check_at = get_uptime() + _FILE_CHECK_SECONDS
                file_check = create_background_task(self._reload_changed_files())
            await wait_for_event(_TICK_SECONDS - now % _TICK_SECONDS, self._changed)

    def _find_unscheduled_runs(self) -> set[tuple[str, str]]:
        """Return the names and business dates that jobs wait for, and that no run will have."""
        keys = [key for key in self._scheduler.state.dependents if isinstance(key, tuple)]
        return {
            (name, text)
            for name, text in keys
            if not (
                name in self.schedules
                and self.schedules[name].will_run_for(date.fromisoformat(text))
            )
        }

    def get_awaited_job_id(self, schedule: Schedule) -> int | None:
        """Return an earlier run, if `overlap = "wait"` delays the next until it has ended."""
        return self._find_active_run(schedule) if schedule.definition.overlap == "wait" else None

    def _find_active_run(self, schedule: Schedule) -> int | None:
        """Return a job of `schedule` that has not ended, which may be a rerun or an extra run."""
        jobs = self._scheduler.state.active_jobs.values()
        return next((job.id for job in jobs if job.plan.schedule_name == schedule.name), None)

    async def _run_due_occurrences(self, name: str, submit_job: JobSubmitter) -> None:
        try:
            while name in self.schedules:
                schedule = self._advance_schedule(name)
                if not schedule.pending or self.get_awaited_job_id(schedule):
                    break
                await self._run_occurrence(schedule, schedule.pending[0], submit_job)
        except Exception as error:
            # The occurrence stays pending, as after a full disk or a failed fork.
            is_expected = isinstance(error, EngineError | OSError | sqlite3.Error)
            log.warning("Schedule %s is retried: %s", name, error, exc_info=not is_expected)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._busy_names.discard(name)

    def _advance_schedule(self, name: str) -> Schedule:
        """Bring a schedule up to the current time, and record the runs that it omits."""
        schedule, now = self.schedules[name], get_calendar_time()
        if schedule.is_due(now):
            self._commit()
            while schedule.is_due(now):
                schedule, omissions = schedule.advance_time(now)
                for omission in omissions:
                    schedule = self._record_omission(schedule, omission)
            self._save_schedule(schedule)
        return schedule

    async def _run_occurrence(
        self, schedule: Schedule, occurrence: Occurrence, submit_job: JobSubmitter
    ) -> None:
        """Submit `occurrence`, or record why it does not run."""
        name = schedule.name
        if schedule.definition.overlap == "skip" and (job_id := self._find_active_run(schedule)):
            cause = f"job {job_id} had not ended"
            self._omit_occurrence(name, Omission([occurrence], cause, is_skipped=True))
            return
        try:
            plan = await self._read_plan(schedule, occurrence)
            calendar = self.get_schedule(name).definition.calendar
            if calendar.is_run_date(occurrence.business_date):
                await self._submit_plan(name, plan, submit_job, occurrence)
            else:
                cause = "its business date has been closed since"
                self._omit_occurrence(name, Omission([occurrence], cause, is_skipped=True))
        except EngineError:
            raise
        except GridtuiError as error:
            self._omit_occurrence(name, Omission([occurrence], str(error)))

    async def run_now(
        self, name: str, business_date: date | None, operator: str, submit_job: JobSubmitter
    ) -> CommitResponse:
        """Submit an extra run for `business_date`, or by default for the current one."""
        schedule = self.get_schedule(name)
        calendar = schedule.definition.calendar
        business_date = business_date or calendar.get_business_date(get_calendar_time())
        plan = await self._read_plan(schedule, Occurrence(get_engine_time(), business_date))
        return await self._submit_plan(name, plan, submit_job, operator=operator)

    async def _read_plan(self, schedule: Schedule, occurrence: Occurrence) -> JobPlan:
        async with self._read_semaphore:
            job = await read_scheduled_job(schedule, occurrence)
        self._apply_definition(schedule, job.definition)
        if job.plan is None:
            raise InvalidInputError(job.error_message)
        return job.plan

    async def _submit_plan(
        self,
        name: str,
        plan: JobPlan,
        submit_job: JobSubmitter,
        occurrence: Occurrence | None = None,
        operator: str = "",
    ) -> CommitResponse:
        """Submit `plan`, and remove `occurrence` from the pending ones in the same transaction."""

        def save_schedule(job_id: int) -> None:
            schedule = self.get_schedule(name)
            if occurrence:
                if occurrence not in schedule.pending:
                    raise InvalidInputError("The schedule was paused.")
                schedule = schedule.remove_pending(occurrence)
            schedule = structs.replace(schedule, last_job_id=job_id, last_omission="")
            self._store.save_schedule(schedule)
            self.schedules[name] = schedule

        schedule = self.get_schedule(name)
        due_text = schedule.definition.calendar.format_time(occurrence.time) if occurrence else ""
        plan = structs.replace(plan, schedule_name=name, occurrence_label=due_text)
        submitter = structs.replace(schedule.submitter, operator=operator or f"schedule {name}")
        try:
            return await submit_job(plan, submitter, save_schedule)
        except sqlite3.Error:
            # The transaction was rolled back, possibly after `save_schedule` had returned.
            self.schedules = {item.name: item for item in self._store.list_schedules()}
            raise

    def _omit_occurrence(self, name: str, omission: Omission) -> None:
        schedule, (occurrence,) = self.schedules.get(name), omission.occurrences
        if schedule and occurrence in schedule.pending:
            self._commit()
            self._save_schedule(
                self._record_omission(schedule.remove_pending(occurrence), omission)
            )

    def _record_omission(self, schedule: Schedule, omission: Omission) -> Schedule:
        """Add an event, and a notification unless an operator's pause is the cause."""
        text = omission.format_description(schedule.definition.calendar)
        now, name = get_engine_time(), schedule.name
        self._scheduler.record_event(now, EventKind.MISSED, None, name, text)
        if omission.cause != PAUSE_CAUSE:
            business_date = omission.occurrences[-1].business_date.isoformat()
            self._notifier.add_notification(
                structs.replace(schedule.definition.job_header, business_date=business_date),
                schedule.submitter,
                NotificationTrigger.MISSED,
                f"Schedule {name}: {text}\n",
            )
        return structs.replace(schedule, last_omission=text)

    async def _reload_changed_files(self) -> None:
        """Read the files that have changed, as they may move a schedule's next run."""
        schedules = list(self.schedules.values())
        all_versions = await run_in_batch_pool(_read_file_versions, schedules)
        for schedule, versions in zip(schedules, all_versions, strict=True):
            seen_versions = self._seen_file_versions.get(schedule.name)
            if versions not in (schedule.definition.file_versions, seen_versions):
                self._seen_file_versions[schedule.name] = versions
                # A broken file is reported when a run is due, as it may be in mid-edit now.
                with contextlib.suppress(GridtuiError, OSError, sqlite3.Error):
                    job = await read_scheduled_job(schedule, None)
                    self._apply_definition(schedule, job.definition)

    def _apply_definition(self, schedule: Schedule, definition: ScheduleDefinition) -> None:
        """Use the `definition` that was read for `schedule`, unless that has been replaced."""
        current = self.schedules.get(schedule.name)
        if current and current.definition == schedule.definition != definition:
            current = self._advance_schedule(schedule.name)
            if definition.calendar != current.definition.calendar:
                text = f"its calendar was read again from {definition.path}"
                now = get_engine_time()
                self._scheduler.record_event(now, EventKind.SCHEDULE, None, schedule.name, text)
            self._save_schedule(current.replace_definition(definition, get_calendar_time()))


def _read_file_versions(schedules: list[Schedule]) -> list[dict[str, str]]:
    return [
        {path: get_file_version(path) for path in schedule.definition.file_versions}
        for schedule in schedules
    ]
