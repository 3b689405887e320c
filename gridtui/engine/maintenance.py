"""The engine's periodic work: garbage collection, history retention and checking its socket."""

import asyncio
import gc
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.engine.main_loop import Engine
from gridtui.errors import GridtuiError
from gridtui.state_directory import StateDirectory

log = logging.getLogger(__name__)

_GC_INTERVAL_SECONDS = 10
_INTERVAL_SECONDS = 2
_PRUNE_INTERVAL_SECONDS = 3600
_MIN_ATTEMPTS_PER_COLLECTION = 2000


def configure_gc() -> None:
    """Collect rarely. A collection visits every subjob, and subjobs are many and long-lived."""
    gc.freeze()
    # The objects of the results and records of one commit must not reach the first threshold.
    gc.set_threshold(50_000, 2, 3)


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable collection for work that allocates an object for each subjob, but no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def run_gc_loop(state: SchedulerState) -> None:
    """Periodically collect ended jobs, whose reference cycles would otherwise accumulate."""
    collected_at_id = state.last_attempt_id
    while True:
        await asyncio.sleep(_GC_INTERVAL_SECONDS)
        # To amortize the cost, wait until as many attempts have run as there are subjobs to visit.
        subjob_count = sum(sum(job.state_counts.values()) for job in state.active_jobs.values())
        if state.last_attempt_id - collected_at_id > max(
            subjob_count, _MIN_ATTEMPTS_PER_COLLECTION
        ):
            collected_at_id = state.last_attempt_id
            gc.collect()


def get_socket_inode(state_directory: StateDirectory) -> int | None:
    """Return the inode of the socket, which differs if the state directory was recreated."""
    try:
        return state_directory.socket_path.stat().st_ino
    except FileNotFoundError:
        return None


async def run_maintenance_loop(engine: Engine, socket_inode: int | None) -> None:
    """Follow the clock, delete expired history, and stop the engine if its socket is replaced."""
    next_prune_at = 0.0
    while True:
        # A file server that is temporarily unavailable must not stop the engine.
        with suppress(OSError, sqlite3.Error, GridtuiError):
            if get_socket_inode(engine.state_directory) != socket_inode:
                break
            if engine.clock_synchronizer.synchronize_clock(engine.scheduler):
                engine.subscribers.notify_subscribers()
            cutoff = (
                engine.clock_synchronizer.get_retention_time()
                - engine.state.config.history_days * 86400
            )
            parent_ids = engine.state.dependents
            if time.monotonic() > next_prune_at or engine.store.list_expired_job_ids(
                cutoff, parent_ids
            ):
                engine.commit_or_raise()
                engine.forget_jobs(engine.store.list_expired_job_ids(cutoff, parent_ids), cutoff)
                next_prune_at = time.monotonic() + _PRUNE_INTERVAL_SECONDS
        await asyncio.sleep(_INTERVAL_SECONDS)
    log.warning("The socket was removed, so no client can reach this engine")
    engine.stop_requested.set()
