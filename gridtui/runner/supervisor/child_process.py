"""Forking the supervisor's children, each with a channel and a record of its activity."""

import contextlib
import os
import signal
import socket
import sys
from typing import Callable, List

from ..channel import Channel
from ..process.activity import ActivityRecorder
from ..process.attributes import set_process_name
from ..shared import filesystem

# Descriptors are allocated lowest first. This is more than the supervisor has besides its channels.
_OTHER_FD_COUNT = 64
_SEND_BUFFER_BYTES = 1024 * 1024  # so that one write passes on a whole chunk of a file


class ChildProcess:
    """A forked child of the supervisor."""

    _max_channel_fd = 0

    def __init__(
        self,
        name: bytes,
        detail: str,
        run_child: Callable[[Channel, ActivityRecorder], None],
        inherited_fds: List[int],
    ) -> None:
        """Fork a process that calls `run_child` and exits. Raise OSError if that is not possible.

        `name` and `detail` are shown by `ps`. The child keeps only the standard streams and
        `inherited_fds` open, so it holds neither the runner's lock nor another connection.
        """
        self.activity = ActivityRecorder()
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket:
            for channel_socket in (parent_socket, child_socket):
                channel_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            ChildProcess._max_channel_fd = max(ChildProcess._max_channel_fd, child_socket.fileno())
            self.pid = os.fork()
            if self.pid:
                self.channel = Channel(parent_socket.detach())
                return
            try:
                signal.set_wakeup_fd(-1)
                self._close_other_fds([child_socket.fileno(), *inherited_fds])
                set_process_name(name, filesystem.encode_utf8(detail))
                filesystem.path_listeners.append(self.activity.record_path)
                run_child(Channel(child_socket.detach()), self.activity)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                sys.stderr.flush()
                os._exit(1)
            finally:
                os._exit(0)

    def _close_other_fds(self, kept_fds: List[int]) -> None:
        first_fd = 3
        for fd in sorted([*kept_fds, self._max_channel_fd + _OTHER_FD_COUNT]):
            os.closerange(first_fd, fd)
            first_fd = fd + 1

    def kill(self) -> None:
        """Send SIGKILL. A process that waits for a hung file system may exit only much later."""
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGKILL)
