"""Records the engine's crashes, detects a crash loop, and finds the job that causes one."""

import logging
import os
import sqlite3
import traceback
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct, field

from gridtui.core.events import EventKind
from gridtui.core.model import ENGINE_HOST_NODE_NAME, Attempt, Job, Step, Subjob
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.directory_lease import DirectoryLease
from gridtui.engine.storage.store import Store
from gridtui.engine.watchdog import EXIT_CRASHED
from gridtui.formats.json_records import decode_record, encode_record
from gridtui.ownership import OwnerRecord

log = logging.getLogger(__name__)

CRASH_LOOP_COUNT = 5
_CRASH_LOOP_WINDOW_SECONDS = 600
_LOAD_CRASH_COUNT = 2
"""A job is quarantined after this many crashes while it was being loaded."""
_MAX_EARLY_CRASH_SECONDS = 10
"""An engine that crashes this soon after its start may have been killed by a new subjob."""
_MAX_HISTORY_LENGTH = 100
_METADATA_KEY = "crashes"


class CrashRecord(Struct):
    """One crash, as the next engine stores it."""

    detected_at: float = field(name="time")
    cause: str = field(name="cause")
    job_id: int | None = field(name="job")
    was_loading: bool = field(name="loading")
    suspect_job_ids: list[int] = field(name="suspects", default_factory=list)
    is_reported: bool = field(name="reported", default=False)


def exit_after_exception(lease: DirectoryLease, error: BaseException) -> NoReturn:
    """Exit as a crash, because `error` may have left the state in memory inconsistent."""
    try:
        job_id = lease.record.job_id if lease.record.is_loading else _find_job_id(error)
        cause = f"failed with {error!r}"
        lease.update_record(lease.record._replace(crash_cause=cause, job_id=job_id))
        log.error("The engine failed", exc_info=error)
    finally:
        os._exit(EXIT_CRASHED)


def _find_job_id(error: BaseException) -> int | None:
    """Return the job that the innermost possible frame of `error` was working on."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            match value:
                case (
                    (Job() as job)
                    | Step(job=job)
                    | Subjob(step=Step(job=job))
                    | Attempt(subjob=Subjob(step=Step(job=job)))
                ):
                    return job.id
    return None


class CrashHistory:
    """The crashes since the engine last stopped normally."""

    def __init__(self, store: Store, crashed: OwnerRecord | None) -> None:
        """Load the history, and add the previous engine's end if it left its record, `crashed`."""
        self._store = store
        self._crashed = crashed
        text = store.get_metadata(_METADATA_KEY)
        self._crashes = decode_record(text, list[CrashRecord]) if text and crashed else []
        if crashed:
            crash = CrashRecord(
                detected_at=get_engine_time(),
                cause=crashed.crash_cause or "ended without stopping, as by SIGKILL or a reboot",
                job_id=crashed.job_id,
                was_loading=crashed.is_loading,
            )
            self._crashes = [*self._crashes, crash][-_MAX_HISTORY_LENGTH:]
        if text or crashed:
            self._save_state()

    def _save_state(self) -> None:
        with suppress(sqlite3.Error):
            self._store.set_metadata(_METADATA_KEY, encode_record(self._crashes))

    def find_skip_reason(self, job_id: int) -> str | None:
        """Return why job `job_id` must not be loaded, or None."""
        crashes = [crash for crash in self._crashes if crash.job_id == job_id]
        load_crashes = [crash for crash in crashes if crash.was_loading]
        if len(load_crashes) >= _LOAD_CRASH_COUNT:
            return f"The engine {load_crashes[-1].cause} while it loaded this job."
        # The job was held after the first CRASH_LOOP_COUNT crashes, which did not end them.
        if len(crashes) > CRASH_LOOP_COUNT + 1:
            return f"The engine {crashes[-1].cause} in this job, even while it was held."
        return None

    def report_crashes(self, scheduler: Scheduler) -> None:
        """Record an event for each new crash, and handle a crash loop. The jobs are restored."""
        if not self._crashed:
            return
        now = get_engine_time()
        self._crashes[-1].suspect_job_ids = _list_suspects(scheduler, self._crashed)
        for crash in self._crashes:
            if not crash.is_reported:
                crash.is_reported = True
                context = f" in job {crash.job_id}" if crash.job_id else ""
                text = f"the engine {crash.cause}{context}, and was restarted"
                scheduler.record_event(now, EventKind.ENGINE, None, "", text)
        recent = self._crashes[-CRASH_LOOP_COUNT:]
        if (
            len(recent) == CRASH_LOOP_COUNT
            and now - recent[0].detected_at < _CRASH_LOOP_WINDOW_SECONDS
        ):
            suspect_ids = set(scheduler.state.active_jobs).intersection(
                *(crash.suspect_job_ids for crash in recent)
            )
            # Of several suspects, the newest is held first. If crashes continue, so is the next.
            suspect = scheduler.state.active_jobs[max(suspect_ids)] if suspect_ids else None
            scheduler.handle_crash_loop(now, CRASH_LOOP_COUNT, suspect)
        self._save_state()
        # The first iteration may crash again, before its own commit.
        with suppress(sqlite3.Error):
            self._store.save_events(scheduler.state)


def _list_suspects(scheduler: Scheduler, crashed: OwnerRecord) -> list[int]:
    """Return the jobs that may have caused the crash that `crashed` describes.

    Without an exception that names a job, these are the jobs that started a subjob on this host
    just before the crash. Such a subjob can signal the engine, or exhaust the host's memory.
    """
    if crashed.job_id:
        return [crashed.job_id]
    lifetime_seconds, state = crashed.lifetime_seconds, scheduler.state
    if not (crashed.started_at and lifetime_seconds) or lifetime_seconds > _MAX_EARLY_CRASH_SECONDS:
        return []
    local_names = {ENGINE_HOST_NODE_NAME} | {
        name for name in state.nodes if state.config.get_node_config(name).transport == "local"
    }
    return sorted(
        {
            attempt.subjob.step.job.id
            for attempt in state.live_attempts.values()
            if attempt.node_name in local_names and attempt.dispatched_at >= crashed.started_at
        }
    )
