"""Records when the engine stops, so that jobs count the time until a restart as blocked."""

import sqlite3
from contextlib import suppress

from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time, get_system_clock_offset
from gridtui.engine.directory_lease import DirectoryLease
from gridtui.engine.storage.store import Store

_METADATA_KEY = "stopped"


def save_stop_time(store: Store) -> None:
    """Store the time of a normal stop. A full disk must not prevent the stop."""
    with suppress(sqlite3.Error):
        store.set_metadata(_METADATA_KEY, get_engine_time())


def record_downtime(scheduler: Scheduler, store: Store, lease: DirectoryLease) -> None:
    """Report the time since the last stop, or since a crashed engine's last heartbeat."""
    stopped_at = store.get_metadata(_METADATA_KEY)
    if stopped_at:
        with suppress(sqlite3.Error):
            store.set_metadata(_METADATA_KEY, None)
    if lease.previous_heartbeat_at:
        stopped_at = lease.previous_heartbeat_at - get_system_clock_offset()
    if stopped_at:
        scheduler.handle_engine_restarted(get_engine_time(), stopped_at)
