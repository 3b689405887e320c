"""The supervisor as a daemon: it leaves its session, and accepts connections on a Unix socket.

It exits when it has neither a connection nor work.
"""

import contextlib
import gc
import os
import socket
import struct
import sys
import time
from math import inf
from typing import Optional

from .journal import Journal, JournalFormatError
from .process.attributes import set_process_name
from .service import RunnerService
from .shared.filesystem import encode_utf8
from .shared.node_info import NodeInfo, collect_node_info
from .supervisor.runner_directory import RunnerDirectory
from .transport import StreamTransport

_FIRST_CONNECTION_TIMEOUT_SECONDS = 20.0
_HANDOVER_TIMEOUT_SECONDS = 2.0
_MAX_LOG_BYTES = 1024 * 1024
_FD_PAIR = struct.Struct("ii")


def launch_daemon(directory: bytes, node_name: str, lock_fd: int) -> None:
    """Fork a runner that listens on the socket in `directory`, and return in the parent.

    `directory` must be the current directory. The runner inherits the locked `lock_fd`.
    """
    _enable_gc()
    node = collect_node_info(node_name, directory)
    try:
        journal = Journal(node.runner_directory + "/journal")
    except JournalFormatError as error:
        sys.exit(str(error))
    runner_directory = RunnerDirectory(node, journal, lock_fd)
    os.chdir(directory)
    if os.fork():
        runner_directory.listener.close()
        return
    try:
        _detach_from_session()
        set_process_name(b"gridtui-runner", encode_utf8(node_name))
        runner_directory.write_owner()
        if not journal.worker_pids:
            _remove_input_cache(node)
        _run_event_loop(RunnerService(node, journal, allows_takeover=True), runner_directory)
        _remove_input_cache(node)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def _enable_gc() -> None:
    """Collect rarely, and skip the imported objects, whose pages the children then keep sharing."""
    if hasattr(gc, "freeze"):  # Python 3.7 and later
        gc.freeze()
    gc.set_threshold(20000)
    gc.enable()


def _remove_input_cache(node: NodeInfo) -> None:
    """Remove all cached inputs, because a runner may never learn that their jobs have ended."""
    directory = encode_utf8(node.runner_directory + "/sent")
    if os.path.isdir(directory):
        import shutil

        shutil.rmtree(directory, ignore_errors=True)


def _detach_from_session() -> None:
    """Start a new session, and redirect standard error to the log and the rest to /dev/null."""
    os.setsid()
    devnull_fd = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(devnull_fd, fd)
    os.close(devnull_fd)
    with contextlib.suppress(OSError), open("log", "ab") as log_file:
        if log_file.tell() > _MAX_LOG_BYTES:
            log_file.truncate(0)
        os.dup2(log_file.fileno(), 2)
    os.chdir("/")


def _run_event_loop(service: RunnerService, directory: RunnerDirectory) -> None:
    """Serve connections and run attempts until there is neither a connection nor work."""
    # None once the first connection has been accepted or has timed out.
    connect_deadline: Optional[float] = time.monotonic() + _FIRST_CONNECTION_TIMEOUT_SECONDS
    deadline = 0.0
    while service.outbox.transport or service.has_work() or connect_deadline:
        listener = directory.listener
        deadline = min(deadline, connect_deadline or inf)
        ready_fds = service.wait_for_events(deadline, [listener.fileno()])
        if listener.fileno() in ready_fds:
            _accept_connection(listener, service)
            connect_deadline = None
        elif connect_deadline and time.monotonic() >= connect_deadline:
            connect_deadline = None
        if service.outbox.transport or service.has_work():
            directory.restore_deleted_files()
        deadline = service.run_iteration(ready_fds)


def _accept_connection(listener: socket.socket, service: RunnerService) -> None:
    """Receive a session's standard input and output from `attach`, and connect `service`."""
    try:
        control, _ = listener.accept()
    except OSError:
        return
    try:
        control.settimeout(_HANDOVER_TIMEOUT_SECONDS)
        version, ancillary_data, _, _ = control.recvmsg(1, socket.CMSG_LEN(_FD_PAIR.size))
        input_fd, output_fd = _FD_PAIR.unpack(ancillary_data[0][2])
    except (OSError, IndexError, struct.error):
        control.close()
        return
    with contextlib.suppress(OSError):
        control.send(b"+")
    service.connect(StreamTransport(input_fd, output_fd, control.detach()), version[0])
