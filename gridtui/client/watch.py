"""Subscriptions to the engine's changes that reconnect after the engine restarts."""

import os
import threading
import time
from collections.abc import Callable, Iterator

from msgspec import structs

from gridtui.client.api import EngineClient
from gridtui.client.connection import ResponseStream
from gridtui.errors import EngineUnavailableError, GridtuiError, InvalidInputError, WaitTimeoutError
from gridtui.protocol.requests import WatchRequest
from gridtui.protocol.responses import WatchUpdate

_SOCKET_POLL_SECONDS = 0.1
_RESTART_TIMEOUT_SECONDS = 10
_MAX_CONSECUTIVE_RECONNECTS = 5


class ReconnectingWatch:
    """An iterable of the engine's updates that sends its watch request again after each error.

    Iteration blocks, and yields `(update, is_snapshot)`. `is_snapshot` is true for the first
    update on each connection, which replaces all earlier state. Iteration ends only when another
    thread calls `close`, or when `on_error` raises.
    """

    def __init__(
        self,
        client: EngineClient,
        request: WatchRequest,
        on_error: Callable[[GridtuiError], object],
        *,
        retry_delay_seconds: float = 0,
        replay_missed_events: bool = False,
    ) -> None:
        """Create a watch, which connects when iteration begins.

        Args:
            client: Opens each connection, and starts the engine if it has `autostart`.
            request: Selects the jobs and events to watch.
            on_error: Called in the iterating thread with each error, before the next connection.
                It may block to delay that connection, or raise to end the iteration.
            retry_delay_seconds: The delay between connections. `close` interrupts it.
            replay_missed_events: Whether a new connection resumes after the last event received.
        """
        self._client = client
        self._request = request
        self._on_error = on_error
        self._retry_delay_seconds = retry_delay_seconds
        self._replays_missed_events = replay_missed_events
        self._closed = threading.Event()
        self._stream: ResponseStream[WatchUpdate] | None = None
        self.consecutive_error_count = 0

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def __iter__(self) -> Iterator[tuple[WatchUpdate, bool]]:
        while not self.is_closed:
            try:
                yield from self._iter_connection_updates()
            except GridtuiError as error:
                self.consecutive_error_count += 1
                self._on_error(error)
            self._closed.wait(self._retry_delay_seconds)

    def close(self) -> None:
        """End the iteration. Any thread may call this."""
        self._closed.set()
        if self._stream:
            self._stream.close()

    def _iter_connection_updates(self) -> Iterator[tuple[WatchUpdate, bool]]:
        with self._client.watch_changes(self._request) as self._stream:
            for index, update in enumerate(self._stream):
                if self.is_closed:
                    return
                if self._replays_missed_events and update.events:
                    last_event_id = update.events[-1].id
                    self._request = structs.replace(self._request, after_event_id=last_event_id)
                self.consecutive_error_count = 0
                yield update, index == 0


def follow_job_changes(
    client: EngineClient, job_id: int, after_event_id: int | None
) -> Iterator[WatchUpdate]:
    """Yield one job's updates indefinitely, with no event lost when the engine restarts.

    Raises:
        EngineUnavailableError: The engine was stopped, or it failed repeatedly.
    """
    watch = _create_job_watch(client, job_id, after_event_id, with_subjobs=False)
    return (update for update, _ in watch)


def follow_job_to_end(
    client: EngineClient,
    job_id: int,
    after_event_id: int | None,
    *,
    with_subjobs: bool,
    timeout_seconds: float | None = None,
) -> Iterator[WatchUpdate]:
    """Yield updates as `follow_job_changes` does, until the job has ended or is overdue.

    Raises:
        WaitTimeoutError: `timeout_seconds` have passed since the first snapshot of the job.
        InvalidInputError: The job was forgotten.
    """
    watch = _create_job_watch(client, job_id, after_event_id, with_subjobs=with_subjobs)
    timer = None
    has_ended = False
    try:
        for update, _ in watch:
            yield update
            if update.jobs:
                has_ended = update.jobs[-1].ended_at is not None or update.jobs[-1].is_overdue
            if update.has_more:
                continue
            if has_ended:
                return
            if job_id in update.forgotten_job_ids:
                raise InvalidInputError(f"Job {job_id} was forgotten.")
            if timeout_seconds is not None and not timer:
                timer = threading.Timer(min(timeout_seconds, threading.TIMEOUT_MAX), watch.close)
                timer.daemon = True
                timer.start()
    finally:
        if timer:
            timer.cancel()
    raise WaitTimeoutError(f"Job {job_id} did not end in {timeout_seconds:g} s, and continues.")


def _create_job_watch(
    client: EngineClient, job_id: int, after_event_id: int | None, *, with_subjobs: bool
) -> ReconnectingWatch:
    def handle_error(error: GridtuiError) -> None:
        can_retry = watch.consecutive_error_count <= _MAX_CONSECUTIVE_RECONNECTS
        if not (can_retry and isinstance(error, EngineUnavailableError)):
            raise error
        wait_for_engine_socket(client, job_id, lambda: watch.is_closed)

    token = os.environ.get("GRIDTUI_TOKEN", "")
    request = WatchRequest(
        job_id,
        detailed_job_ids=(job_id,) if with_subjobs else (),
        after_event_id=after_event_id,
        attempt_token=token,
    )
    watch = ReconnectingWatch(client, request, handle_error, replay_missed_events=True)
    return watch


def wait_for_engine_socket(
    client: EngineClient, job_id: int | str, is_cancelled: Callable[[], bool] = lambda: False
) -> None:
    """Wait until `client` can reconnect, or `is_cancelled`. A stopped engine must stay stopped.

    Raises:
        EngineUnavailableError: No socket file appeared. The message shows how to resume `job_id`.
    """
    deadline = time.monotonic() + _RESTART_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_SOCKET_POLL_SECONDS)
        if is_cancelled() or client.can_reconnect():
            return
    raise EngineUnavailableError(
        "The engine was stopped. Running subjobs continue, "
        f'and "gridtui wait {job_id}" resumes the job.'
    )
