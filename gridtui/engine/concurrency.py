"""Thread pools for blocking calls, and background tasks on the engine's event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

CLIENT_PAUSE_SECONDS = 0.002
"""A request takes about ten passes of the event loop, and must not wait for a slice in each."""
# The event loop holds only weak references to its tasks.
_background_tasks: set[asyncio.Task[Any]] = set()
# The pools are separate, so that a hung batch scheduler and a hung disk do not block each other.
_BATCH_POOL = ThreadPoolExecutor(16, "batch")
_TRANSFER_POOL = ThreadPoolExecutor(8, "transfer")


async def run_in_batch_pool[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a thread for scheduler commands and spool files."""
    return await asyncio.get_running_loop().run_in_executor(_BATCH_POOL, function, *arguments)


async def run_in_transfer_pool[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a thread for the files that jobs send and fetch."""
    return await asyncio.get_running_loop().run_in_executor(_TRANSFER_POOL, function, *arguments)


async def run_in_new_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a thread of its own, so that it delays no other call if it hangs."""
    pool = ThreadPoolExecutor(1)
    future = asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
    pool.shutdown(wait=False)
    return await future


def create_background_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that stays alive even if nothing awaits it."""
    task = asyncio.create_task(coroutine)
    _background_tasks.add(task)
    task.add_done_callback(_background_tasks.discard)
    return task


async def pause_for_clients() -> None:
    """Wait between two slices of long work, so that the requests of clients can complete."""
    await asyncio.sleep(CLIENT_PAUSE_SECONDS)


async def wait_for_event(timeout_seconds: float, event: asyncio.Event) -> None:
    """Return when `event` is set or the timeout expires."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_seconds)
