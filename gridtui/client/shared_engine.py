"""Connects to another user's engine, at the socket that GRIDTUI_ENGINE names."""

import os
import socket
from pathlib import Path

from gridtui.errors import AccessDeniedError, EngineUnavailableError
from gridtui.state_directory import shorten_socket_path

ENGINE_VARIABLE = "GRIDTUI_ENGINE"


def get_shared_socket_path() -> Path | None:
    path = os.environ.get(ENGINE_VARIABLE)
    return Path(os.path.abspath(path)) if path else None


def connect_to_shared_engine(path: Path) -> socket.socket:
    """Return a connection to `path`, or raise EngineUnavailableError or AccessDeniedError."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with shorten_socket_path(path) as address:
            connection.connect(address)
    except PermissionError:
        connection.close()
        raise AccessDeniedError(
            f"Access denied: the permissions of {path}, or of a directory above it, exclude this "
            "user. The engine's owner can change them."
        ) from None
    except OSError as error:
        connection.close()
        raise EngineUnavailableError(
            f"No engine listens at {path}, which {ENGINE_VARIABLE} names: "
            f"{error.strerror or error}. Only its owner can start it."
        ) from None
    return connection
