"""Runs blocking calls in Textual workers, and shows their results and errors as notifications."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future

from textual.dom import DOMNode

from gridtui.errors import GridtuiError
from gridtui.formats.text import escape_unprintable

_ERROR_DISPLAY_SECONDS = 12
_INFORMATION_DISPLAY_SECONDS = 4


def show_notification(owner: DOMNode, message: str, *, is_error: bool = False) -> None:
    """Show `message` above the key bar, with its unprintable characters escaped."""
    owner.app.notify(
        escape_unprintable(message),
        severity="error" if is_error else "information",
        timeout=_ERROR_DISPLAY_SECONDS if is_error else _INFORMATION_DISPLAY_SECONDS,
        markup=False,
    )


async def run_blocking[T](function: Callable[[], T]) -> T:
    """Call `function` in a daemon thread, and return its result or raise its exception.

    Textual's thread workers use the default executor, which is joined at exit, so a blocked call
    would prevent quitting. Cancelling this coroutine abandons the thread instead.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return await asyncio.wrap_future(future)


def call_in_thread[T](
    owner: DOMNode,
    function: Callable[[], T],
    on_result: Callable[[T], object],
    on_error: Callable[[GridtuiError], object] | None = None,
) -> None:
    """Run a blocking call in a worker, and queue a callback on `owner` with the outcome.

    Args:
        owner: The widget, screen or app that owns the worker. Unmounting it cancels the worker.
        function: The blocking call. An exception other than GridtuiError closes the console.
        on_result: Called with the return value.
        on_error: Called with a GridtuiError. By default the error is shown as a notification.
    """

    def show_error(error: GridtuiError) -> None:
        show_notification(owner, str(error), is_error=True)

    async def run_call() -> None:
        try:
            result = await run_blocking(function)
        except GridtuiError as error:
            owner.call_later(on_error or show_error, error)
        else:
            owner.call_later(on_result, result)

    owner.run_worker(run_call)  # type: ignore[arg-type]


def start_thread(owner: DOMNode, function: Callable[[], object]) -> None:
    """Run the blocking call `function` in a worker of `owner`, and ignore its result."""
    call_in_thread(owner, function, lambda _: None)


class BackgroundFetcher[T]:
    """Refreshes one value in a worker, with at most one call in progress.

    Of the calls that are requested while another is in progress, only the newest is made.
    """

    def __init__(
        self,
        owner: DOMNode,
        on_result: Callable[[T], object],
        on_error: Callable[[GridtuiError], object] = lambda _: None,
    ) -> None:
        self._owner = owner
        self._on_result = on_result
        self._on_error = on_error
        self._pending_call: Callable[[], T] | None = None
        self._last_key: object = None
        self._is_busy = False

    def fetch_if_changed(self, key: object, function: Callable[[], T]) -> None:
        """Schedule `function`, unless `key` equals the key of the last call that did not fail."""
        if key != self._last_key:
            self._last_key = key
            self._pending_call = function
            self._start_pending_call()

    def _start_pending_call(self) -> None:
        if self._pending_call and not self._is_busy:
            self._is_busy = True
            call_in_thread(self._owner, self._pending_call, self._handle_result, self._handle_error)
            self._pending_call = None

    def _handle_result(self, result: T) -> None:
        self._is_busy = False
        self._start_pending_call()
        self._on_result(result)

    def _handle_error(self, error: GridtuiError) -> None:
        self._is_busy = False
        self._last_key = None
        self._start_pending_call()
        self._on_error(error)
