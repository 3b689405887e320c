"""The console's copy of the engine's jobs and nodes, and the subscription that updates it."""

import time
from collections.abc import Callable

from textual.app import App
from textual.dom import DOMNode
from textual.signal import Signal

from gridtui.client.api import EngineClient
from gridtui.client.watch import ReconnectingWatch
from gridtui.console.state.workers import call_in_thread, show_notification, start_thread
from gridtui.core.events import ANNOUNCED_EVENT_KINDS, Event, EventKind
from gridtui.core.reporting.views import JobView, NodeView
from gridtui.errors import EngineUnavailableError, GridtuiError
from gridtui.formats.text import escape_unprintable
from gridtui.protocol.access import Role
from gridtui.protocol.requests import WatchRequest
from gridtui.protocol.responses import LoginPrompt, WatchUpdate

RECENT_HISTORY_LIMIT = 200
FULL_HISTORY_LIMIT = 100_000
MAX_PINNED_SUBJOBS = 4
_RECONNECT_DELAY_SECONDS = 0.5
_MIN_RESTART_INTERVAL_SECONDS = 2
_MIN_NOTIFICATION_INTERVAL_SECONDS = 2
_FAILURE_TITLES = {EventKind.HOOK: "A hook failed", EventKind.FILE: "A file operation failed"}
_MAX_NOTIFICATION_LENGTH = 400


class Subscription:
    """Streams the engine's updates to callbacks on the event loop, reconnecting after any error."""

    def __init__(
        self,
        owner: DOMNode,
        client: EngineClient,
        request: WatchRequest,
        on_changes: Callable[[WatchUpdate, bool], object],
        on_error: Callable[[GridtuiError], object] = lambda _: None,
    ) -> None:
        """Start the subscription in a worker.

        Args:
            owner: The widget, screen or app that owns the worker and runs the callbacks.
            client: The client to connect with.
            request: Selects the jobs to watch and the update interval.
            on_changes: Called with each update, and whether it is the first of a new connection,
                which is a full snapshot.
            on_error: Called with each error, before reconnecting.
        """
        self._owner = owner
        self._on_changes = on_changes
        self._watch = ReconnectingWatch(
            client,
            request,
            lambda error: owner.call_later(self._call_if_open, on_error, error),
            retry_delay_seconds=_RECONNECT_DELAY_SECONDS,
        )
        start_thread(owner, self._forward_updates)

    def close(self) -> None:
        """Stop the subscription. No callback runs afterwards."""
        self._watch.close()

    def _forward_updates(self) -> None:
        for update, is_snapshot in self._watch:
            self._owner.call_later(self._call_if_open, self._on_changes, update, is_snapshot)

    def _call_if_open(self, callback: Callable[..., object], *arguments: object) -> None:
        if not self._watch.is_closed:
            callback(*arguments)


class EngineStateCache:
    """The latest jobs, nodes and login prompts from the engine, shared by every screen."""

    def __init__(
        self,
        app: App[None],
        client: EngineClient,
        autostart_client: EngineClient,
        clock: Callable[[], float],
    ) -> None:
        self.client = client
        """Never starts the engine, so that an engine that the user stopped stays stopped."""
        self.autostart_client = autostart_client
        """Starts the engine if necessary. Use it for requests that the user makes explicitly."""
        self._clock_offset_seconds = 0.0
        self.clock: Callable[[], float] = lambda: clock() - self._clock_offset_seconds
        """Returns the current time on the engine's clock."""
        self.changed_signal: Signal[None] = Signal(app, "engine-state-changed")
        self.jobs: dict[int, JobView] = {}
        self.nodes: dict[str, NodeView] = {}
        self.login_prompts: list[LoginPrompt] = []
        self.pinned_subjob_ids: list[str] = []
        self.last_event_id = 0
        self.is_connected = False
        self.role = Role.VIEWER if client.shared_socket_path else Role.OWNER
        self.error_message = ""
        self.history_limit = RECENT_HISTORY_LIMIT
        self.update_interval_seconds = 0.2
        self.version = 0
        """Incremented on every change."""
        self._app = app
        self._subscription: Subscription | None = None
        self._start_requested_at: float | None = None
        self._start_error: GridtuiError | None = None
        self._next_notification_times: dict[EventKind, float] = {}

    @property
    def has_active_jobs(self) -> bool:
        """Whether the engine is connected and has a job that has not ended."""
        return self.is_connected and any(job.ended_at is None for job in self.jobs.values())

    def ensure_connected(self) -> None:
        """Start the engine and subscribe to it, unless that has been done before."""
        if self._subscription is None and self._start_requested_at is None:
            self.start_engine()

    def start_engine(self) -> None:
        """Start the engine in the background if it is not running, then subscribe to it."""

        def request_status() -> None:
            try:
                self.autostart_client.get_engine_status()
            except EngineUnavailableError:
                # An engine that is still exiting accepts the connection, and never responds.
                self.autostart_client.get_engine_status()

        def handle_start_result(error: GridtuiError | None) -> None:
            self._start_error = error
            self.restart_subscription()

        self._start_requested_at = time.monotonic()
        call_in_thread(self._app, request_status, handle_start_result, handle_start_result)

    def set_update_interval(self, seconds: float) -> None:
        """Set the minimum time between updates from the engine."""
        if seconds != self.update_interval_seconds:
            self.update_interval_seconds = seconds
            if self.is_connected:
                self.restart_subscription()

    def restart_subscription(self) -> None:
        """Subscribe again, with the current `history_limit` and `update_interval_seconds`."""
        self.close()
        request = WatchRequest(
            history_limit=self.history_limit,
            interval_seconds=self.update_interval_seconds,
            can_answer_prompts=True,
            samples_usage=True,
        )
        self._subscription = Subscription(
            self._app,
            self.client,
            request,
            on_changes=self._apply_update,
            on_error=self._handle_error,
        )

    def close(self) -> None:
        """Stop receiving updates."""
        if self._subscription:
            self._subscription.close()

    def toggle_pin(self, subjob_id: str) -> None:
        """Add a subjob to the Panes page, or remove it if it is already there."""
        if subjob_id in self.pinned_subjob_ids:
            self.pinned_subjob_ids.remove(subjob_id)
        elif len(self.pinned_subjob_ids) < MAX_PINNED_SUBJOBS:
            self.pinned_subjob_ids.append(subjob_id)
        else:
            message = f"{MAX_PINNED_SUBJOBS} panes are pinned already. Unpin one in Panes."
            show_notification(self._app, message, is_error=True)
        self.publish_change()

    def publish_change(self) -> None:
        """Increment `version` and notify the subscribers of `changed_signal`."""
        self.version += 1
        self.changed_signal.publish(None)

    def _apply_update(self, update: WatchUpdate, is_snapshot: bool) -> None:
        """Merge `update` into the cache, which a snapshot clears first, and publish it."""
        if is_snapshot:
            self.jobs = {}
            self.nodes = {}
            self._start_error = None
        self.jobs.update((job.id, job) for job in update.jobs)
        self.nodes.update((node.name, node) for node in update.nodes)
        for job_id in update.forgotten_job_ids:
            self.jobs.pop(job_id, None)
        for name in update.dropped_node_names:
            self.nodes.pop(name, None)
        self.is_connected = True
        self.role = update.role
        self._clock_offset_seconds = update.clock_offset_seconds
        self.login_prompts = update.prompts
        self.error_message = update.engine_error
        for event in update.events:
            self.last_event_id = event.id
            if event.kind in ANNOUNCED_EVENT_KINDS:
                self._notify_of_event(event)
        self.publish_change()

    def _notify_of_event(self, event: Event) -> None:
        """Show `event` as a notification, subject to a rate limit for each event kind."""
        # A message from each of 4,000 subjobs must not cover the screen. Events lists them all.
        now = time.monotonic()
        if now < self._next_notification_times.get(event.kind, now):
            return
        self._next_notification_times[event.kind] = now + _MIN_NOTIFICATION_INTERVAL_SECONDS
        title = _FAILURE_TITLES.get(event.kind, "")
        self._app.notify(
            escape_unprintable(f"{event.subject}: {event.text}"[:_MAX_NOTIFICATION_LENGTH]),
            title=title,
            severity="error" if title else "information",
            markup=False,
        )

    def _handle_error(self, error: GridtuiError) -> None:
        """Record the disconnection. If the engine left its socket file, restart it."""
        if self.client.shared_socket_path or not isinstance(error, EngineUnavailableError):
            self._set_disconnected(str(error))
            return
        # An engine that stops on request removes its socket, so a socket means that it crashed.
        if self.client.state_directory.socket_path.exists():
            message = "The engine is unreachable. Work on the nodes continues. Reconnecting…"
            if time.monotonic() - (self._start_requested_at or 0) > _MIN_RESTART_INTERVAL_SECONDS:
                self.start_engine()
        else:
            message = "The engine has stopped. Work on the nodes continues. E starts it again."
        self._set_disconnected(str(self._start_error or message))

    def _set_disconnected(self, error_message: str) -> None:
        if error_message != self.error_message:
            self.is_connected = False
            self.login_prompts = []
            self.error_message = error_message
            self.publish_change()
