"""Accepts clients' connections, but never so many that the engine runs out of descriptors."""

import asyncio
import logging
import socket

from gridtui.engine.concurrency import create_background_task
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import Caller
from gridtui.engine.server.socket_server import serve_client
from gridtui.protocol.access import Role
from gridtui.state_directory import StateDirectory, get_user_name

log = logging.getLogger(__name__)

_BACKLOG = 4096
_RESERVED_CONNECTION_COUNT = 64
"""The connections beyond the limit on watches, for requests such as `status` and `cancel`."""
_ACCEPT_RETRY_SECONDS = 0.5


def open_listener(directory: StateDirectory) -> socket.socket:
    """Return the engine's listening socket, which replaces that of a crashed engine."""
    listener = socket.socket(socket.AF_UNIX)
    directory.socket_path.unlink(missing_ok=True)
    with directory.open_socket_address() as address:
        listener.bind(address)
    listener.listen(_BACKLOG)
    listener.setblocking(False)
    return listener


async def accept_clients(engine: Engine, listener: socket.socket) -> None:
    """Serve each client in a task. Past the connection limit, clients wait in the backlog."""
    permits = asyncio.Semaphore(engine.subscribers.max_count + _RESERVED_CONNECTION_COUNT)
    owner = Caller(get_user_name(), Role.OWNER)
    while True:
        await permits.acquire()
        connection = await accept_connection(listener)
        task = create_background_task(serve_client(engine, connection, owner))
        task.add_done_callback(lambda _: permits.release())


async def accept_connection(listener: socket.socket) -> socket.socket:
    """Return the next connection, and retry after an error such as a lack of descriptors."""
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError as error:
            log.warning("A connection could not be accepted: %s", error)
            await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
