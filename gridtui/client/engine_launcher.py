"""Starts the engine when none is listening, and prevents the restart of one that crashed."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gridtui import ownership
from gridtui.client.engine_environment import ENGINE_COMMAND, build_engine_environment
from gridtui.client.engine_service import SystemdService
from gridtui.errors import EngineUnavailableError
from gridtui.ownership import connect_to_engine
from gridtui.state_directory import StateDirectory

_STARTING_ENGINE_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05


@contextmanager
def hold_start_lock(directory: StateDirectory) -> Iterator[None]:
    """Exclude other clients from starting or replacing the engine during the block."""
    lock_fd = ownership.open_lock_file(directory.path / "start.lock")
    try:
        ownership.acquire_lock(directory, lock_fd, is_blocking=True)
        yield
    finally:
        os.close(lock_fd)


def launch_engine(directory: StateDirectory) -> socket.socket:
    """Start the engine of `directory` unless another client has, and connect to it.

    Raises:
        EngineError: The engine did not start.
    """
    directory.create_private_directory()
    with hold_start_lock(directory):
        if connection := connect_to_engine(directory):
            return connection
        # An installed service keeps the engine out of this login session, which logind may end.
        SystemdService(directory).start_if_current()
        if connection := connect_to_engine(directory):
            return connection
        # The engine closes its output once it is listening, or prints why it cannot start.
        startup_error = subprocess.run(
            ENGINE_COMMAND,
            env=build_engine_environment(directory),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            errors="replace",
            check=False,
        ).stdout.strip()
    if connection := connect_to_engine(directory):
        return connection
    raise EngineUnavailableError(
        startup_error or f"The engine did not start. See {directory.log_path}."
    )


def cancel_engine_restart(directory: StateDirectory) -> socket.socket | None:
    """Keep a crashed engine from restarting, or return a connection to it if it already has."""
    record_path = ownership.get_record_path(directory)
    if not os.path.exists(record_path):
        return None
    deadline = time.monotonic() + _STARTING_ENGINE_TIMEOUT_SECONDS
    lock_fd = ownership.open_lock_file(directory.lock_path)
    try:
        while not ownership.acquire_lock(directory, lock_fd):
            if connection := connect_to_engine(directory):
                return connection
            if time.monotonic() > deadline:
                raise ownership.build_unresponsive_error(directory)
            time.sleep(_POLL_SECONDS)
        record_path.unlink(missing_ok=True)
        directory.socket_path.unlink(missing_ok=True)
    finally:
        os.close(lock_fd)
    return None
