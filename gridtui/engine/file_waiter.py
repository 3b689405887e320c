"""Polls the files that jobs wait for, and reports each once it exists and has stopped changing."""

import asyncio
import time

from gridtui.config.loader import get_file_version
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_batch_pool

_QUIET_SECONDS = 5
_MIN_INTERVAL_SECONDS = 1
_FILES_PER_SECOND = 250
_MOUNT_DEPTH = 2


async def run_file_wait_loop(scheduler: Scheduler) -> None:
    """Poll each top-level directory's files in a task of its own, as any mount may hang."""
    first_seen: dict[str, tuple[str, float]] = {}
    tasks: dict[str, asyncio.Task[None]] = {}

    async def poll_files(paths: list[str]) -> None:
        versions = await run_in_batch_pool(lambda: list(map(get_file_version, paths)))
        now = time.monotonic()
        for path, version in zip(paths, versions, strict=True):
            if not version:
                first_seen.pop(path, None)
            elif path not in first_seen or first_seen[path][0] != version:
                first_seen[path] = version, now
            elif now - first_seen[path][1] >= _QUIET_SECONDS:
                scheduler.handle_file_ready(get_engine_time(), path)

    while True:
        awaited = scheduler.state.file_waiters
        for path in first_seen.keys() - awaited.keys():
            del first_seen[path]
        tasks = {root: task for root, task in tasks.items() if not task.done()}
        paths_by_root: dict[str, list[str]] = {}
        for path in awaited:
            root = "/".join(path.split("/")[:-1][: _MOUNT_DEPTH + 1])
            paths_by_root.setdefault(root, []).append(path)
        for root in paths_by_root.keys() - tasks.keys():
            tasks[root] = create_background_task(poll_files(paths_by_root[root]))
        await asyncio.sleep(max(_MIN_INTERVAL_SECONDS, len(awaited) / _FILES_PER_SECOND))
