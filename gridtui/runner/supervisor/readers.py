"""File reads and health checks, which run in child processes because they access users' paths."""

import os
import sys
import time
from math import inf
from typing import Dict, List, Optional, Union

from ..channel import Channel
from ..process.activity import ActivityRecorder
from ..process.event_loop import EventPoller
from ..shared import file_read, file_scan, filesystem
from ..shared.framing import RunnerMessage
from ..shared.heap import retain_freed_memory
from ..shared.node_info import NodeInfo
from ..shared.protocol import (
    FileReadRequest,
    FileScanRequest,
    HealthCheckRequest,
    HealthCheckResponse,
)
from ..transport import Outbox
from .child_process import ChildProcess

ReaderRequest = Union[FileReadRequest, FileScanRequest, HealthCheckRequest]

_MAX_PENDING_REQUESTS = 4096
_MAX_READER_COUNT = 16
_SLOW_REQUEST_SECONDS = 0.25  # after this, a request no longer delays those for other directories
_IDLE_SECONDS = 5.0
# The timeout is counted in checks, so that a stall of the whole machine does not expire it.
_TIMEOUT_CHECK_COUNT = 20


class _Reader:
    """A process that serves one request at a time."""

    def __init__(self, node: NodeInfo) -> None:
        self.process = ChildProcess(
            b"gridtui-reader", node.name, lambda *args: _serve_requests(node, *args), []
        )
        self.request: Optional[ReaderRequest] = None
        self.check_count = 0  # how often `request` was found unanswered
        self.check_at = 0.0


class ReaderPool:
    """Serves requests in order, but lets them overtake those for a directory that is slow."""

    def __init__(self, node: NodeInfo, outbox: Outbox) -> None:
        self._node = node
        self._outbox = outbox
        self._pending_requests: List[ReaderRequest] = []
        self._readers: List[_Reader] = []
        self._hung_paths_by_pid: Dict[int, str] = {}  # of killed readers that have not exited

    def add_request(self, request: ReaderRequest) -> None:
        """Queue `request`. It is answered in any case, unless the connection closes."""
        hung_paths = set(self._hung_paths_by_pid.values()).intersection(_list_paths(request))
        if len(self._pending_requests) >= _MAX_PENDING_REQUESTS:
            self._send_error(request, "Too many reads are pending. Try again.")
        elif hung_paths:
            self._send_error(request, self._format_hung_path(min(hung_paths)))
        else:
            self._pending_requests.append(request)

    def discard_requests(self) -> None:
        """Discard all requests, because their connection has closed, and end the readers."""
        self._pending_requests.clear()
        for reader in self._readers[:]:
            self._remove_reader(reader)

    def list_channels(self) -> List[Channel]:
        """Return the channels to poll."""
        return [reader.process.channel for reader in self._readers]

    def handle_child_exit(self, pid: int) -> None:
        """Note that the child `pid` has been reaped."""
        self._hung_paths_by_pid.pop(pid, None)
        for reader in self._readers[:]:
            if reader.process.pid == pid:
                self._readers.remove(reader)
                reader.process.channel.close()
                if reader.request:
                    self._pending_requests.insert(0, reader.request)

    def serve_requests(self, ready_fds: Dict[int, int]) -> float:
        """Relay responses and start a request. Return the monotonic deadline of the next call."""
        now = time.monotonic()
        for reader in self._readers[:]:
            channel = reader.process.channel
            for response in channel.receive_messages() if channel.fd in ready_fds else []:
                self._outbox.queue_message(response)
                reader.request = None
                reader.check_at = now + _IDLE_SECONDS
            if now >= reader.check_at:
                self._check_reader(reader, now)
        # One read at a time, and only into an empty buffer, so that reads delay no other message.
        if self._pending_requests and not self._outbox.send_buffer:
            self._start_next_request(now)
        deadline = inf
        for reader in self._readers:
            deadline = min(deadline, reader.check_at, reader.process.channel.send_messages())
        return deadline

    @property
    def has_pending_requests(self) -> bool:
        """Whether a request is waiting although no reader is busy."""
        return bool(self._pending_requests) and not any(reader.request for reader in self._readers)

    def _check_reader(self, reader: _Reader, now: float) -> None:
        """End `reader` if it is idle. If its request has timed out, fail all for its directory."""
        reader.check_count += 1
        reader.check_at = now + _SLOW_REQUEST_SECONDS
        if reader.request is None:
            self._remove_reader(reader)
        elif reader.check_count >= _TIMEOUT_CHECK_COUNT:
            self._remove_reader(reader)
            path = reader.process.activity.read_activity().path
            self._hung_paths_by_pid[reader.process.pid] = path
            directory = _get_directory(reader.request)
            requests = [reader.request, *self._pending_requests]
            self._pending_requests = []
            for request in requests:
                if _get_directory(request) == directory:
                    self._send_error(
                        request, self._format_hung_path(getattr(request, "path", path))
                    )
                else:
                    self._pending_requests.append(request)

    def _start_next_request(self, now: float) -> None:
        requests = [reader.request for reader in self._readers if reader.request]
        has_recent_request = any(r.request and not r.check_count for r in self._readers)
        if has_recent_request or len(requests) >= _MAX_READER_COUNT:
            return
        slow_directories = set(map(_get_directory, requests))
        for index, request in enumerate(self._pending_requests):
            if _get_directory(request) not in slow_directories:
                self._start_request(self._pending_requests.pop(index), now)
                return

    def _start_request(self, request: ReaderRequest, now: float) -> None:
        reader = next((reader for reader in self._readers if not reader.request), None)
        if reader is None:
            try:
                reader = _Reader(self._node)
            except OSError as error:
                cause = filesystem.format_error_cause(error)
                message = f"{self._node.name} cannot start a process: {cause}. Try again."
                self._send_error(request, message)
                return
            self._readers.append(reader)
        reader.request = request
        reader.check_count = 0
        reader.check_at = now + _SLOW_REQUEST_SECONDS
        reader.process.channel.queue_message(request)

    def _remove_reader(self, reader: _Reader) -> None:
        self._readers.remove(reader)
        reader.process.kill()
        reader.process.channel.close()

    def _format_hung_path(self, path: str) -> str:
        return f"{path} does not respond on {self._node.name}. Check its file system."

    def _send_error(self, request: ReaderRequest, message: str) -> None:
        self._outbox.queue_message(_build_error_response(request, message))


def _list_paths(request: ReaderRequest, max_count: Optional[int] = None) -> List[str]:
    if isinstance(request, FileScanRequest):
        return [file[0] for file in request.files[:max_count]]
    return [request.path] if isinstance(request, FileReadRequest) else []


def _get_directory(request: ReaderRequest) -> Optional[str]:
    """Return the directory of the first file that `request` reads, if it reads any."""
    return next(map(os.path.dirname, _list_paths(request, 1)), None)


def _serve_requests(node: NodeInfo, channel: Channel, activity: ActivityRecorder) -> None:
    """Answer the requests on `channel` until it closes. This runs in the reader process."""
    poller = EventPoller()
    retain_freed_memory()
    while channel.transport:
        poller.wait_for_events(channel.get_poll_events(), inf)
        for request in channel.receive_messages():
            try:
                response = _build_response(node, request)
            except Exception as error:
                # If this process exited, the supervisor would repeat the request indefinitely.
                sys.excepthook(type(error), error, error.__traceback__)
                sys.stderr.flush()
                log_path = node.runner_directory + "/log"
                message = f"The runner failed with {type(error).__name__}. See {log_path}"
                response = _build_error_response(request, message)
            channel.queue_message(response)
        channel.send_messages()


def _build_response(node: NodeInfo, request: ReaderRequest) -> RunnerMessage:
    if isinstance(request, FileReadRequest):
        return file_read.build_read_response(request)
    if isinstance(request, FileScanRequest):
        return file_scan.build_scan_response(request)
    from ..health_checks import run_health_checks

    checks = run_health_checks(node, request)
    return HealthCheckResponse(request.request_id, checks)


def _build_error_response(request: ReaderRequest, message: str) -> RunnerMessage:
    if isinstance(request, FileReadRequest):
        return file_read.build_read_error_response(request, message)
    if isinstance(request, FileScanRequest):
        return file_scan.build_scan_error_response(request, message)
    return HealthCheckResponse(request.request_id, [("directories", False, message)])
