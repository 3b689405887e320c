"""The connection between the supervisor and one of its children, and its additional messages.

It carries the engine's protocol, with the supervisor in the role of the engine. A worker can
outlive its supervisor and connect to one of a later release, so JOURNAL_VERSION covers these
messages too.
"""

import json
from math import inf
from typing import Any, List, NamedTuple, Optional, Tuple

from .process.event_loop import EventPoller
from .shared import protocol
from .shared.framing import UNLIMITED_FRAME_BYTES, FrameDecoder
from .transport import Outbox, StreamTransport


class WorkerHello(NamedTuple):
    """A worker's first message to a supervisor that did not fork it."""

    known_attempt_ids: List[int]
    requests: List[Tuple[protocol.StepTemplate, List[protocol.StartRequest]]]
    """Those of its active attempts, which no journal has. A replacement needs them for hooks."""


class TransferReset(NamedTuple):
    """Makes a worker repeat its transfer requests and offers. It echoes this message first."""


class ExitQuery(NamedTuple):
    """Asks the supervisor how a process that it may have reaped ended."""

    pid: int


class ExitReply(NamedTuple):
    """The reply to an `ExitQuery`."""

    pid: int
    start_ticks: int  # identifies the process, as pids are reused; 0 if unknown
    process_exit: Optional[List[Any]]  # a ProcessExit; None if the supervisor did not reap `pid`


class ProcessRootsQuery(NamedTuple):
    """Asks a worker for what a sampler needs to measure these attempts."""

    attempt_ids: List[int]


class ProcessRootsReply(NamedTuple):
    """The reply to a `ProcessRootsQuery`."""

    attempts: List[Tuple[int, List[int], int, List[Tuple[str, int]]]]
    """Each active attempt's id, root pids, peak memory in bytes so far, and output files."""


_MESSAGE_TYPES = {
    **protocol.MESSAGE_TYPES,
    "WorkerHello": WorkerHello,
    "TransferReset": TransferReset,
    "ExitQuery": ExitQuery,
    "ExitReply": ExitReply,
    "ProcessRootsQuery": ProcessRootsQuery,
    "ProcessRootsReply": ProcessRootsReply,
}
_MESSAGE_TAGS = {message_type: tag for tag, message_type in _MESSAGE_TYPES.items()}


class Channel(Outbox):
    """One end of the connection: an `Outbox` that also receives."""

    def __init__(self, fd: int) -> None:
        super().__init__(_MESSAGE_TAGS)
        self.attach_socket(fd)

    def attach_socket(self, fd: int) -> None:
        """Close the current socket, if any, and use `fd`."""
        self.close()
        self.fd = fd
        self.set_transport(StreamTransport(fd, fd))
        self._decoder = FrameDecoder(UNLIMITED_FRAME_BYTES, json.loads)

    def receive_messages(self) -> List[Any]:
        """Return the messages that one read completes. At end of file, close the channel."""
        if self.transport is None:
            return []
        try:
            data = self.transport.read()
        except (EOFError, OSError):
            self.close()
            return []
        return [_MESSAGE_TYPES[tag](*fields) for tag, fields in self._decoder.feed(data)]

    def send_messages(self, can_delay_results: bool = False) -> float:
        """Write the due messages, and return the monotonic time at which the next are due."""
        try:
            return self.flush(can_delay_results)
        except OSError:  # the peer has exited, which the next `receive_messages` detects
            self.send_buffer.clear()
            return 0.0

    def send_final_messages(self) -> None:
        """Write the queued messages, blocking if necessary, in a child that has no event loop."""
        self.send_messages()
        while self.send_buffer:
            EventPoller().wait_for_events(self.get_poll_events(), inf)
            self.send_messages()

    def close(self) -> None:
        """Close the socket, if it is open, and discard the unsent messages."""
        if self.transport:
            self.transport.close()
            self.set_transport(None)
