"""Watches many idle pools for their first claim, at the cost of one system call for each."""

import asyncio
import os
import time

from gridtui.engine.concurrency import create_background_task, run_in_batch_pool

_MIN_INTERVAL_SECONDS = 0.1
_MAX_INTERVAL_SECONDS = 2.0
_INTERVAL_PER_SCAN_DURATION = 200


class ClaimWatcher:
    """Polls for the creation of files under one spool root, as NFS has no change notification."""

    def __init__(self) -> None:
        self._events: dict[str, asyncio.Event] = {}
        self._is_polling = False

    async def wait_for_file(self, path: str, event: asyncio.Event) -> None:
        """Wait until `event` is set, and set it once `path` exists."""
        self._events[path] = event
        if not self._is_polling:
            self._is_polling = True
            create_background_task(self._poll_files())
        try:
            await event.wait()
        finally:
            del self._events[path]

    async def _poll_files(self) -> None:
        while self._events:
            started_at = time.monotonic()
            for path in await run_in_batch_pool(_filter_existing, list(self._events)):
                if event := self._events.get(path):
                    event.set()
            interval = _INTERVAL_PER_SCAN_DURATION * (time.monotonic() - started_at)
            await asyncio.sleep(min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS))
        self._is_polling = False


def _filter_existing(paths: list[str]) -> list[str]:
    return list(filter(os.path.lexists, paths))
