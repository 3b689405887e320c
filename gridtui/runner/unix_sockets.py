"""Unix sockets in a directory whose path may exceed the length limit of a socket address.

These functions change the current directory to /.
"""

import contextlib
import os
import socket
from typing import Callable

from .shared.filesystem import encode_utf8

_BACKLOG = 64


def create_listener(path: str) -> socket.socket:
    """Return a non-blocking socket that listens at `path`, which is replaced if it exists."""

    def bind_and_listen(listener: socket.socket, name: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name)
        listener.bind(name)
        os.chmod(name, 0o600)
        listener.listen(_BACKLOG)

    return _open_socket(path, bind_and_listen)


def restore_listener(listener: socket.socket, path: str) -> socket.socket:
    """Return `listener` if `path` exists. Otherwise return a new listener, and close `listener`."""
    if os.path.exists(encode_utf8(path)):
        return listener
    new_listener = create_listener(path)
    listener.close()
    return new_listener


def connect_socket(path: str) -> socket.socket:
    """Return a non-blocking socket that is connected to `path`, or raise OSError."""
    return _open_socket(path, socket.socket.connect)


def _open_socket(path: str, set_up: Callable[[socket.socket, bytes], None]) -> socket.socket:
    directory, name = os.path.split(encode_utf8(path))
    new_socket = socket.socket(socket.AF_UNIX)
    try:
        new_socket.setblocking(False)
        os.chdir(directory)
        set_up(new_socket, name)
    except OSError:
        new_socket.close()
        raise
    finally:
        os.chdir("/")
    return new_socket
