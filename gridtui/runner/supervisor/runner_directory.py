"""The lock and the socket in the runner's directory, which are recreated if they are deleted."""

import contextlib
import fcntl
import os
import socket

from ..journal import Journal
from ..shared.filesystem import encode_utf8, is_same_file
from ..shared.node_info import NodeInfo
from ..unix_sockets import create_listener, restore_listener


class RunnerDirectory:
    """The files by which a new connection finds this supervisor and does not start another."""

    def __init__(self, node: NodeInfo, journal: Journal, lock_fd: int) -> None:
        self._node = node
        self._journal = journal
        self._lock_fd = lock_fd
        self._lock_path = encode_utf8(node.runner_directory + "/lock")
        self._socket_path = node.runner_directory + "/socket"
        self.listener: socket.socket = create_listener(self._socket_path)

    def write_owner(self) -> None:
        """Write this process's id and host to the lock file, for the error message of `attach`."""
        with contextlib.suppress(OSError):
            os.ftruncate(self._lock_fd, 0)
            owner = f"process {os.getpid()} on {self._node.hostname}"
            os.pwrite(self._lock_fd, os.fsencode(owner), 0)

    def restore_deleted_files(self) -> None:
        """Recreate what is missing of the directory, the lock, the journal and the socket."""
        with contextlib.suppress(OSError):
            if not is_same_file(self._lock_fd, self._lock_path):
                self._restore_lock()
            self._journal.restore_deleted_file()
            self.listener = restore_listener(self.listener, self._socket_path)

    def _restore_lock(self) -> None:
        """Lock a new lock file. Raise OSError if another supervisor has been started since."""
        os.makedirs(os.path.dirname(self._lock_path), 0o700, exist_ok=True)
        if os.lstat(os.path.dirname(self._lock_path)).st_uid != os.geteuid():
            raise PermissionError
        fd = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fd, self._lock_fd = self._lock_fd, fd
        finally:
            os.close(fd)
        self.write_owner()
