"""Keeps the engine's clock continuous across restarts, and protects history from clock jumps."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from gridtui.core.events import EventKind
from gridtui.core.scheduler import Scheduler
from gridtui.engine import clock
from gridtui.engine.storage.store import Store
from gridtui.formats.durations import format_duration
from gridtui.formats.json_records import decode_record, encode_record

_METADATA_KEY = "clock"
_MIN_STEP_SECONDS = 1
_STABLE_SECONDS = 30
"""How long a step of the system clock must persist before the engine's clock follows it."""
_RETENTION_CATCH_UP_RATE = 4
_SAVE_INTERVAL_SECONDS = 3600


class _ClockRecord(Struct):
    """The state of both clocks at one moment of one boot."""

    boot_id: str = field(name="boot")
    boot_time: float = field(name="origin")
    uptime: float = field(name="uptime")
    retention_time: float = field(name="retention")


class ClockSynchronizer:
    """Sets the engine's clock, and advances the separate clock that retention uses.

    The engine's clock follows a step of the system clock only while no job is active, so no
    duration or timer spans a step. The retention clock never steps forward: it catches up with the
    engine's at a limited rate, so a wrong date deletes nothing until it has lasted for long.
    """

    def __init__(self, store: Store) -> None:
        """Continue the previous engine's clock, if that one left jobs unfinished in this boot."""
        self._store = store
        self._boot_id = _read_boot_id()
        self._uptime = self._saved_uptime = self._offset_uptime = clock.get_uptime()
        self._offset_seconds = 0.0
        self._retention_time = clock.get_engine_time()
        if text := store.get_metadata(_METADATA_KEY):
            record = decode_record(text, _ClockRecord)
            is_same_boot = record.boot_id == self._boot_id and record.uptime <= self._uptime
            if is_same_boot and store.list_active_job_ids():
                clock.set_boot_time(record.boot_time)
            elapsed_seconds = self._uptime - record.uptime if is_same_boot else self._uptime
            self._retention_time = record.retention_time + elapsed_seconds
        self._save_record()

    def get_retention_time(self) -> float:
        """Return the time against which the age of history is measured."""
        return min(self._retention_time, clock.get_engine_time())

    def synchronize_clock(self, scheduler: Scheduler) -> bool:
        """Advance the retention clock and handle steps. Return whether the offset has changed."""
        uptime, offset_seconds = clock.get_uptime(), clock.get_system_clock_offset()
        self._retention_time += (uptime - self._uptime) * _RETENTION_CATCH_UP_RATE
        self._retention_time, self._uptime = self.get_retention_time(), uptime
        if uptime - self._saved_uptime > _SAVE_INTERVAL_SECONDS:
            self._save_record()
        if abs(step_seconds := offset_seconds - self._offset_seconds) > _MIN_STEP_SECONDS:
            self._offset_seconds, self._offset_uptime = offset_seconds, uptime
            direction = "forward" if step_seconds > 0 else "back"
            text = f"the system clock stepped {direction} by {format_duration(abs(step_seconds))}"
            scheduler.record_event(clock.get_engine_time(), EventKind.ENGINE, None, "", text)
            return True
        if uptime - self._offset_uptime < _STABLE_SECONDS:
            return False
        clock.accept_system_time()
        is_idle = all(job.is_awaiting_start for job in scheduler.state.active_jobs.values())
        if abs(offset_seconds) > _MIN_STEP_SECONDS and is_idle:
            clock.set_boot_time(clock.get_boot_time() + offset_seconds)
            scheduler.handle_clock_stepped(clock.get_engine_time(), offset_seconds)
            self._offset_seconds = 0
            self._save_record()
            return True
        return False

    def _save_record(self) -> None:
        record = _ClockRecord(
            boot_id=self._boot_id,
            boot_time=clock.get_boot_time(),
            uptime=self._uptime,
            # After a step back, jobs end at earlier times, which the next engine must not expire.
            retention_time=self.get_retention_time(),
        )
        with suppress(sqlite3.Error):
            self._store.set_metadata(_METADATA_KEY, encode_record(record))
            self._saved_uptime = self._uptime


def _read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""
