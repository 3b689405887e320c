"""The queries on the SQLite file that holds every job. Only the engine opens it."""

import os
import sqlite3
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Struct, field, structs

from gridtui.config.schema import QueueConfig
from gridtui.core.events import Event
from gridtui.core.job_builder import build_job
from gridtui.core.job_outcome import get_job_state, holds_name_lock
from gridtui.core.job_size import count_subjobs
from gridtui.core.model import BATCH_NODE_NAME, Job, JobStatus, Step, Subjob
from gridtui.core.plan import JobPlan, StepPlan, Submitter
from gridtui.core.quarantine import build_placeholder_job, is_placeholder
from gridtui.core.reporting.view_builders import build_job_view
from gridtui.core.reporting.views import JobView
from gridtui.core.scheduler import Scheduler
from gridtui.core.schedules.schedule import Schedule
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import JobState
from gridtui.engine.memory_budget import LOADED_SUBJOB_BYTES, require_memory
from gridtui.engine.storage.database import open_database
from gridtui.engine.storage.leases import load_leased_records
from gridtui.engine.storage.schema import (
    JOB_TABLE_NAMES,
    AttemptHistoryRecord,
    NodeRecord,
    NotificationRecord,
    SubjobRecord,
)
from gridtui.engine.storage.subjob_store import SubjobStore, get_subjob_key
from gridtui.engine.storage.submission_store import SubmissionStore
from gridtui.engine.storage.timing_store import TimingStore
from gridtui.formats.json_records import decode_record, encode_finite_record, encode_record

_COUNTER_KEYS = ("last_job", "last_attempt", "last_event")


class _StepQueue(Struct):
    """One field of a stored StepPlan, which can be decoded however large the others are."""

    queue_config: QueueConfig | None = field(name="where", default=None)


class _StepCommand(Struct):
    command: tuple[str, ...] = field(name="command", default=())


class Store:
    """Reads and writes jobs, nodes, events and schedules. Writes raise sqlite3.Error."""

    def __init__(self, path: Path) -> None:
        self._db = open_database(path)
        self.timings = TimingStore(self._db)
        self.submissions = SubmissionStore(self._db)
        self._subjobs = SubjobStore(self._db)
        self.id: str = self.get_metadata("id")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's writes to disk atomically."""
        with self._db:
            self._db.execute("BEGIN")
            yield

    def get_metadata(self, key: str) -> Any:
        return self._query_value("SELECT value FROM meta WHERE key = ?", key)

    def set_metadata(self, key: str, value: object) -> None:
        self._db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def add_job(
        self,
        state: SchedulerState,
        job: Job,
        request_id: str | None = None,
        on_store: Callable[[int], None] | None = None,
    ) -> None:
        """Store a new job in a transaction of its own, in which `on_store` gets the job's id."""
        with self.transaction():
            if on_store:
                on_store(job.id)
            row = job.id, encode_record(job.plan), encode_record(job.submitter)
            self._db.execute("INSERT INTO plans VALUES (?, ?, ?)", row)
            self._write_steps(job.steps)
            self._write_job(state, job)
            self._db.execute("INSERT INTO requests VALUES (?, ?)", (job.id, request_id))
            names = job.id, _encode_name(job.plan.name), job.plan.business_date
            self._db.execute("INSERT INTO job_names VALUES (?, ?, ?)", names)
            self.set_metadata("last_job", job.id)
            if job.plan.has_exclusive_name:
                # This entry outlives the job, as the job's data does.
                self.set_metadata(_get_name_key(job.plan.name), job.id)

    def commit_effects(
        self,
        state: SchedulerState,
        history: Collection[tuple[Subjob, AttemptHistoryRecord]],
        notifications: Iterable[NotificationRecord] = (),
    ) -> None:
        """Store `state.effects`, the ended attempts and new notifications in one transaction."""
        effects, db = state.effects, self._db
        with self.transaction():
            for job in effects.dirty_jobs:
                self._write_job(state, job)
            for job in {step.job for step in effects.dirty_steps}:
                db.execute(
                    "UPDATE plans SET plan = ? WHERE job = ?", (encode_record(job.plan), job.id)
                )
            for job, new_keys in effects.reloaded_jobs.items():
                self._subjobs.renumber_subjobs(job, new_keys)
                db.execute(
                    "DELETE FROM steps WHERE job = ? AND step >= ?", (job.id, len(job.steps))
                )
            self._write_steps(effects.dirty_steps)
            self._subjobs.write_subjobs(effects.dirty_subjobs)
            self.write_attempts(history)
            results = {record.attempt.id: record.result for _, record in history}
            self.timings.write_effects(state, results)
            for node in effects.dirty_nodes:
                connected_at = None if node.is_up else node.last_connected_at
                record = NodeRecord(node.drain_reason, node.has_abandoned_attempts, connected_at)
                db.execute("REPLACE INTO nodes VALUES (?, ?)", (node.name, encode_record(record)))
            self._write_events(effects.events)
            for notification in notifications:
                values = notification.id, notification.job_id, encode_record(notification)
                db.execute("INSERT INTO notifications VALUES (?, ?, ?)", values)
            counters = state.last_job_id, state.last_attempt_id, state.last_event_id
            for key, value in zip(_COUNTER_KEYS, counters, strict=True):
                self.set_metadata(key, value)

    def save_events(self, state: SchedulerState) -> None:
        """Store the uncommitted events of no job, ahead of the rest of `state.effects`."""
        with self.transaction():
            self._write_events(event for event in state.effects.events if event.job_id is None)
            self.set_metadata("last_event", state.last_event_id)

    def _write_events(self, events: Iterable[Event]) -> None:
        rows = (
            (event.id, event.occurred_at, event.job_id, encode_record(event)) for event in events
        )
        self._db.executemany("REPLACE INTO events VALUES (?, ?, ?, ?)", rows)

    def _write_job(self, state: SchedulerState, job: Job) -> None:
        """Insert the row of `job`, or update it if its status has changed."""
        ended_at = job.status.ended_at
        if is_placeholder(job):
            if ended_at is None:
                return
            self._replace_with_placeholder(job)
        self._db.execute(
            "INSERT INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT (id) DO UPDATE "
            "SET holds = ?3, ended = ?4, state = ?5, standing = ?6, view = ?7 WHERE standing != ?6",
            (
                job.id,
                os.fsencode(job.plan.name) if job.plan.has_exclusive_name else None,
                holds_name_lock(job),
                ended_at,
                get_job_state(job),
                encode_record(job.status),
                None if ended_at is None else encode_record(build_job_view(state, job)),
            ),
        )

    def _replace_with_placeholder(self, job: Job) -> None:
        for table in ("steps", "subjobs", "subjob_ranges", "attempts"):
            self._db.execute(f"DELETE FROM {table} WHERE job = ?", (job.id,))
        row = job.id, encode_record(job.plan), encode_record(job.submitter)
        self._db.execute("REPLACE INTO plans VALUES (?, ?, ?)", row)
        self._write_steps(job.steps)
        self._subjobs.write_subjobs(job.subjobs)

    def _write_steps(self, steps: Iterable[Step]) -> None:
        rows = ((step.job.id, step.index, encode_record(step.plan)) for step in steps)
        self._db.executemany("REPLACE INTO steps VALUES (?, ?, ?)", rows)

    def write_attempts(self, history: Iterable[tuple[Subjob, AttemptHistoryRecord]]) -> None:
        """Write attempt records, inside the caller's transaction."""
        rows = (
            (*get_subjob_key(subjob), record.attempt.number, encode_finite_record(record))
            for subjob, record in history
        )
        self._db.executemany("REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)", rows)

    def restore_state(self, scheduler: Scheduler) -> None:
        """Load the counters and the nodes into a new `scheduler`."""
        scheduler.restore_counters(*(self.get_metadata(key) or 0 for key in _COUNTER_KEYS))
        for name, text in self._db.execute("SELECT name, record FROM nodes"):
            node = decode_record(text, NodeRecord)
            was_up = node.last_connected_at is None
            connected_at = scheduler.state.now if was_up else node.last_connected_at or 0
            scheduler.restore_node(
                name, node.drain_reason, node.has_abandoned_attempts, connected_at
            )

    def list_active_job_ids(self) -> list[int]:
        return [job_id for (job_id,) in self._db.execute("SELECT id FROM jobs WHERE ended IS NULL")]

    def load_job(self, job_id: int) -> Job | None:
        """Return a job with its subjobs' stored states. `Scheduler.restore_job` completes it."""
        query = "SELECT plan, submitter, standing FROM plans JOIN jobs ON id = job WHERE id = ?"
        row = self._db.execute(query, (job_id,)).fetchone()
        if row is None:
            return None
        rows = self._db.execute("SELECT plan FROM steps WHERE job = ? ORDER BY step", (job_id,))
        steps = tuple(decode_record(text, StepPlan) for (text,) in rows)
        require_memory(count_subjobs(steps), LOADED_SUBJOB_BYTES)
        plan = structs.replace(decode_record(row[0], JobPlan), steps=steps)
        submitter, status = decode_record(row[1], Submitter), decode_record(row[2], JobStatus)
        job = build_job(job_id, plan, submitter, status)
        self._subjobs.restore_subjobs(job)
        return job

    def quarantine_job(self, job_id: int, now: float) -> tuple[Job, dict[int, str]]:
        """Return the placeholder of an unloadable job, and its live attempts' nodes by attempt id.

        Its batch pools are quarantined too.
        """

        def decode_column[T](query: str, record_type: type[T]) -> Iterator[T]:
            return self._iter_valid_records(query, job_id, record_type)

        node_names = {}
        leased = {}
        with suppress(sqlite3.DatabaseError):
            leased = load_leased_records(self._db, job_id)
        singles = decode_column("SELECT record FROM subjobs WHERE job = ?", SubjobRecord)
        for record in chain(singles, leased.values()):
            if (attempt := record.latest_attempt) and attempt.ended_at is None:
                node_names[attempt.id] = attempt.node_name
                if attempt.node_name == BATCH_NODE_NAME:
                    self.submissions.quarantine_pool(attempt.location.partition("/")[0], job_id)
        plan = next(decode_column("SELECT plan FROM plans WHERE job = ?", JobPlan), None)
        submitter = next(
            decode_column("SELECT submitter FROM plans WHERE job = ?", Submitter), None
        )
        status = next(decode_column("SELECT standing FROM jobs WHERE id = ?", JobStatus), None)
        submitted_at = status.submitted_at if status else now
        return build_placeholder_job(job_id, plan, submitter, submitted_at), node_names

    def _iter_valid_records[T](self, query: str, job_id: int, record_type: type[T]) -> Iterator[T]:
        with suppress(sqlite3.DatabaseError):
            for (text,) in self._db.execute(query, (job_id,)):
                with suppress(ValueError, TypeError):
                    yield decode_record(text, record_type)

    def list_batch_queues(self, job_id: int) -> list[QueueConfig]:
        """Return the batch queue of each readable step of a job, without loading the job."""
        steps = self._iter_valid_records("SELECT plan FROM steps WHERE job = ?", job_id, _StepQueue)
        return [queue for step in steps if (queue := step.queue_config) and queue.scheduler]

    def load_ended_job_view(self, job_id: int) -> JobView | None:
        text = self._query_value("SELECT view FROM jobs WHERE id = ?", job_id)
        return decode_record(text, JobView) if text else None

    def list_ended_job_views(
        self, limit: int | None, states: tuple[str, ...] = ()
    ) -> list[JobView]:
        """Return up to `limit` ended jobs, most recent first. Empty `states` means any state."""
        rows = self._db.execute(
            "SELECT view FROM jobs WHERE ended IS NOT NULL AND (?1 = '' OR instr(?1, state)) "
            "ORDER BY ended DESC LIMIT ?2",
            (" ".join(states), -1 if limit is None else limit),
        )
        return [decode_record(text, JobView) for (text,) in rows]

    def load_attempt_history(self, subjob: Subjob, number: int) -> AttemptHistoryRecord | None:
        query = "SELECT record FROM attempts WHERE (job, step, subjob, number) = (?, ?, ?, ?)"
        text = self._query_value(query, *get_subjob_key(subjob), number)
        return decode_record(text, AttemptHistoryRecord) if text else None

    def find_submitted_job_id(self, request_id: str) -> int | None:
        job_id: int | None = self._query_value("SELECT job FROM requests WHERE id = ?", request_id)
        return job_id

    def find_name_lock_holder(self, name: str) -> int | None:
        """Return the id of the job that holds the exclusive name `name`, if any."""
        query = "SELECT max(id) FROM jobs WHERE guard = ? AND holds"
        job_id: int | None = self._query_value(query, os.fsencode(name))
        return job_id

    def get_last_job_id_for_name(self, name: str) -> int:
        """Return the id of the last job with the exclusive name `name`, even a forgotten one."""
        return self.get_metadata(_get_name_key(name)) or 0

    def list_events(
        self,
        *,
        job_id: int | None = None,
        since_timestamp: float = 0,
        after_event_id: int = 0,
        max_count: int | None = None,
    ) -> list[Event]:
        """Return the last `max_count` matching events, oldest first."""
        rows = self._db.execute(
            f"SELECT record FROM events WHERE {'?1 IS NULL' if job_id is None else 'job = ?1'} "
            "AND time >= ?2 AND id > ?3 ORDER BY id DESC LIMIT ?4",
            (job_id, since_timestamp, after_event_id, -1 if max_count is None else max_count),
        )
        return [decode_record(text, Event) for (text,) in rows][::-1]

    def list_notifications(self) -> list[NotificationRecord]:
        rows = self._db.execute("SELECT record FROM notifications ORDER BY rowid")
        return [decode_record(text, NotificationRecord) for (text,) in rows]

    def update_notification(self, record: NotificationRecord) -> bool:
        """Replace a stored notification, and return whether it existed."""
        query = "UPDATE notifications SET record = ? WHERE id = ?"
        return self._db.execute(query, (encode_record(record), record.id)).rowcount > 0

    def delete_notification(self, notification_id: str) -> None:
        self._db.execute("DELETE FROM notifications WHERE id = ?", (notification_id,))

    def find_latest_job_id(self, name: str | None, business_date: str = "") -> int | None:
        """Return the latest job, among those with `name` and `business_date` if they are given."""
        query = "SELECT max(job) FROM job_names WHERE name = ?1 AND ?2 IN ('', business_date)"
        arguments = (
            (query, _encode_name(name), business_date)
            if name is not None
            else ("SELECT max(id) FROM jobs",)
        )
        job_id: int | None = self._query_value(*arguments)
        return job_id

    def list_previous_job_ids(self, name: str, job_id: int, max_count: int) -> list[int]:
        """Return the ended jobs before `job_id` that are called `name`, newest first."""
        rows = self._db.execute(
            "SELECT job FROM job_names JOIN jobs ON id = job "
            "WHERE name = ? AND job < ? AND ended IS NOT NULL ORDER BY job DESC LIMIT ?",
            (_encode_name(name), job_id, max_count),
        )
        return [previous_id for (previous_id,) in rows]

    def list_step_commands(self, job_id: int) -> list[tuple[str, ...]]:
        """Return the command of each readable step of a job, without loading the job."""
        query = "SELECT plan FROM steps WHERE job = ? ORDER BY step"
        return [step.command for step in self._iter_valid_records(query, job_id, _StepCommand)]

    def list_recent_job_names(self) -> set[str]:
        rows = self._db.execute("SELECT name FROM job_names ORDER BY job DESC LIMIT 200")
        return {name.decode(errors="replace") for (name,) in rows if name}

    def find_job_state(self, job_id: int | None) -> JobState | None:
        """Return the stored state of a job, or None if there is no such job."""
        state = self._query_value("SELECT state FROM jobs WHERE id = ?", job_id)
        return JobState(state) if state else None

    def list_schedules(self) -> list[Schedule]:
        rows = self._db.execute("SELECT record FROM schedules")
        return [decode_record(text, Schedule) for (text,) in rows]

    def save_schedule(self, schedule: Schedule) -> None:
        row = os.fsencode(schedule.name), encode_record(schedule)
        self._db.execute("REPLACE INTO schedules VALUES (?, ?)", row)

    def delete_schedule(self, name: str) -> None:
        self._db.execute("DELETE FROM schedules WHERE name = ?", (os.fsencode(name),))

    def list_expired_job_ids(self, ended_before: float, kept_ids: Container[object]) -> list[int]:
        """Return up to 1,000 jobs that retention may delete, other than `kept_ids`."""
        query = (
            "SELECT id FROM jobs WHERE ended < ? AND NOT holds "
            "AND NOT EXISTS (SELECT 1 FROM notifications WHERE job = jobs.id)"
        )
        rows = self._db.execute(query, (ended_before,))
        return list(islice((job_id for (job_id,) in rows if job_id not in kept_ids), 1000))

    def delete_jobs(self, job_ids: Iterable[int], events_before: float = 0) -> None:
        """Delete jobs, and the events of no job that are older than `events_before`."""
        with self.transaction():
            for job_id in job_ids:
                self._db.execute("DELETE FROM jobs WHERE id = ?", (job_id,))
                for table in JOB_TABLE_NAMES:
                    self._db.execute(f"DELETE FROM {table} WHERE job = ?", (job_id,))
            self._db.execute("DELETE FROM events WHERE time < ? AND job IS NULL", (events_before,))
        # The write-ahead log would otherwise still contain the jobs' environments.
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _query_value(self, query: str, *parameters: object) -> Any:
        row = self._db.execute(query, parameters).fetchone()
        return row[0] if row else None


def _encode_name(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _get_name_key(name: str) -> str:
    return f"name {os.fsencode(name).hex()}"
