"""Serves other Unix users on the shared socket, within limits that protect the owner's clients."""

import asyncio
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gridtui.core.events import EventKind
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import Caller, identify_caller
from gridtui.engine.server.listener import accept_connection
from gridtui.engine.server.shared_socket import SharedSocket, open_shared_socket
from gridtui.engine.server.socket_server import encode_error, serve_client
from gridtui.errors import AccessDeniedError, EngineError, GridtuiError
from gridtui.ownership import get_peer_uid
from gridtui.protocol.access import Role

MAX_CONNECTIONS_PER_USER = 64
_MAX_CONNECTION_COUNT = 256
_SOCKET_CHECK_SECONDS = 2
_ROLE_CHECK_SECONDS = 30
_CONCURRENT_LOOKUP_COUNT = 2


class SharedAccessServer:
    """Keeps the shared socket as the configuration describes it, and admits its callers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._active_config = engine.active_config
        self._socket: SharedSocket | None = None
        self._accept_task: asyncio.Task[None] | None = None
        self._connection_counts: Counter[int] = Counter()
        self._admitted_count = 0
        self._max_admitted_count = min(_MAX_CONNECTION_COUNT, engine.subscribers.max_count // 2)
        self._lookup_permits = asyncio.Semaphore(_CONCURRENT_LOOKUP_COUNT)
        self._config_changed = asyncio.Event()
        self._active_config.change_listeners.append(self._handle_config_changed)
        self._check_socket()

    async def run_socket_check_loop(self) -> None:
        """Create the socket again if it was deleted, or if its directory has appeared."""
        while True:
            await asyncio.sleep(_SOCKET_CHECK_SECONDS)
            self._check_socket()

    def close(self) -> None:
        """Stop listening, and remove the socket's file."""
        if self._socket and self._accept_task:
            self._accept_task.cancel()
            self._socket.remove_file()
        self._socket = None

    def _handle_config_changed(self) -> None:
        self._update_socket()
        self._config_changed.set()
        self._config_changed = asyncio.Event()

    def _check_socket(self) -> None:
        """Update the socket, and report a change in its error, as a reload does."""
        engine = self._engine
        old_message = self._active_config.socket_error_message
        self._update_socket()
        if (message := self._active_config.socket_error_message) != old_message:
            if message:
                now = get_engine_time()
                engine.scheduler.record_event(now, EventKind.CONFIG, None, "", message)
            engine.subscribers.notify_subscribers()

    def _update_socket(self) -> None:
        path = self._active_config.config.access.socket_path
        is_current = self._socket and self._socket.path == path and self._socket.is_file_present()
        if not (is_current or self._engine.stop_requested.is_set()):
            self.close()
            self._active_config.socket_error_message = self._start_listening(path) if path else ""

    def _start_listening(self, path: Path) -> str:
        """Accept connections at `path`. Return why that is impossible, or ""."""
        try:
            self._socket = open_shared_socket(path)
        except OSError as error:
            cause = error.strerror or error
            return f"Shared access is off, because access.socket cannot be {path}: {cause}."
        listener = self._socket.listener
        self._accept_task = create_background_task(self._accept_callers(listener))
        self._accept_task.add_done_callback(lambda _: listener.close())
        return ""

    async def _accept_callers(self, listener: socket.socket) -> None:
        while True:
            connection = await accept_connection(listener)
            uid = get_peer_uid(connection)
            if self._connection_counts[uid] < MAX_CONNECTIONS_PER_USER:
                self._connection_counts[uid] += 1
                create_background_task(self._serve_caller(connection, uid))
            else:
                _reject_connection(connection, _build_limit_error(MAX_CONNECTIONS_PER_USER, "user"))
            # An accept returns at once while the backlog is not empty.
            await asyncio.sleep(0)

    async def _serve_caller(self, connection: socket.socket, uid: int) -> None:
        """Serve the request of `uid`. That of a user with no role is not even read."""
        try:
            config_changed = self._config_changed
            caller = await self._identify_caller(uid)
            if caller.role is Role.NONE:
                _reject_connection(connection, _build_no_role_error(caller))
            elif self._admitted_count >= self._max_admitted_count:
                error = _build_limit_error(self._max_admitted_count, "engine")
                _reject_connection(connection, error)
            else:
                await self._serve_until_role_changes(connection, uid, caller, config_changed)
        finally:
            self._connection_counts[uid] -= 1

    async def _serve_until_role_changes(
        self, connection: socket.socket, uid: int, caller: Caller, config_changed: asyncio.Event
    ) -> None:
        """Serve `caller`, whose role dates from before `config_changed` was set."""
        self._admitted_count += 1
        task = asyncio.create_task(serve_client(self._engine, connection, caller))
        try:
            while not task.done():
                waiter = asyncio.create_task(config_changed.wait())
                await asyncio.wait(
                    [task, waiter], timeout=_ROLE_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                waiter.cancel()
                config_changed = self._config_changed
                if not task.done() and await self._identify_caller(uid) != caller:
                    return
        finally:
            task.cancel()
            self._admitted_count -= 1

    async def _identify_caller(self, uid: int) -> Caller:
        async with self._lookup_permits:
            return await asyncio.to_thread(identify_caller, uid, self._active_config.config.access)


def _build_no_role_error(caller: Caller) -> AccessDeniedError:
    return AccessDeniedError(
        f"Access denied: {caller.name} is neither a viewer nor an operator of this engine. "
        "Its owner can add that user to access.viewers or access.operators."
    )


def _build_limit_error(limit: int, scope: str) -> EngineError:
    return EngineError(
        f"The shared socket has its limit of {limit} connections for each {scope}. "
        "Close a console or a waiting command."
    )


def _reject_connection(connection: socket.socket, error: GridtuiError) -> None:
    with connection, suppress(OSError):
        connection.send(encode_error(error))
