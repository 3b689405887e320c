"""The socket file through which other users reach the engine, as `[access]` configures it."""

import errno
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gridtui.state_directory import shorten_socket_path

_BACKLOG = 512


class SharedSocket(NamedTuple):
    """A listening socket, and the identity of the file that it is bound to."""

    listener: socket.socket
    path: Path
    file_status: os.stat_result

    def is_file_present(self) -> bool:
        try:
            return os.path.samestat(self.path.lstat(), self.file_status)
        except OSError:
            return False

    def remove_file(self) -> None:
        """Remove the socket's file, unless another file has replaced it."""
        if self.is_file_present():
            with suppress(OSError):
                self.path.unlink()


def open_shared_socket(path: Path) -> SharedSocket:
    """Listen at `path`, or raise OSError. Anyone may connect, as the engine checks each peer."""
    directory_mode = path.parent.stat().st_mode
    if directory_mode & stat.S_IWOTH and not directory_mode & stat.S_ISVTX:
        raise OSError(errno.EPERM, "Any user could replace it, as its directory is world-writable")
    listener = socket.socket(socket.AF_UNIX)
    try:
        with shorten_socket_path(path) as address:
            _remove_stale_socket(address)
            listener.bind(address)
        file_status = _permit_connections(path)
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return SharedSocket(listener, path, file_status)


def _remove_stale_socket(address: str) -> None:
    """Remove a socket that a crashed engine left. Raise OSError for any other file."""
    if not os.path.lexists(address):
        return
    if not _is_own_socket(os.lstat(address)):
        raise OSError(errno.EEXIST, "A file that is not this user's socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(address) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "Another process listens there")
    os.unlink(address)


def _permit_connections(path: Path) -> os.stat_result:
    """Make the socket at `path` writable for all, without following a link that replaced it."""
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        status = os.fstat(fd)
        if not _is_own_socket(status):
            raise OSError(errno.EEXIST, "Another file has replaced it")
        os.chmod(f"/proc/self/fd/{fd}", 0o666)
    finally:
        os.close(fd)
    return status


def _is_own_socket(status: os.stat_result) -> bool:
    return stat.S_ISSOCK(status.st_mode) and status.st_uid == os.geteuid()
