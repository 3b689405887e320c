"""The command line for a node's login shell, and the stream to the command that it starts."""

import asyncio
import re
from collections.abc import Sequence

from gridtui.transports.base import ByteTransport, TransportReceiver
from gridtui.transports.failures import build_setup_error
from gridtui.transports.marker import MarkerScanner

COMMAND_START_MARKER = "gridtui-command-starts"


def build_command_line(argv: Sequence[str]) -> str:
    """Return a line for sh, csh or fish that prints COMMAND_START_MARKER and executes `argv`."""
    if any(re.search("[\0\n]", argument) for argument in argv):
        raise build_setup_error("the command contains a line break", "Check the node's settings.")
    return f"echo {COMMAND_START_MARKER}; exec " + " ".join(map(_quote_argument, argv))


def _quote_argument(argument: str) -> str:
    # sh, csh and fish treat these three characters differently inside quotes, but alike outside.
    return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", argument) + "'"


class RemoteCommand(ByteTransport):
    """A ByteTransport to a command over SSH, which filters out the output of login scripts.

    It is the receiver of the underlying `transport`, and buffers the command's output until
    `attach_receiver` is called.
    """

    transport: ByteTransport

    def __init__(self) -> None:
        self._scanner = MarkerScanner(f"{COMMAND_START_MARKER}\n".encode())
        self._receiver: TransportReceiver | None = None
        self._buffered_output = b""
        self._stderr_tail: str | None = None
        self._is_closed = False
        self._started_or_lost = asyncio.Event()

    async def wait_for_start(self) -> bool:
        """Return True when the command starts, or False if the connection is lost before that."""
        await self._started_or_lost.wait()
        return self._scanner.is_found

    @property
    def failure_output(self) -> str:
        """The end of stdout and stderr, which may explain why the command did not start."""
        return f"{self._scanner.skipped_tail.decode(errors='replace')}\n{self._stderr_tail or ''}"

    def attach_receiver(self, receiver: TransportReceiver) -> None:
        """Pass the buffered output to `receiver`, and forward all later output."""
        if self._buffered_output and not self._is_closed:
            receiver.data_received(self._buffered_output)
        self._buffered_output = b""
        self._receiver = receiver
        if self._stderr_tail is not None and not self._is_closed:
            receiver.connection_lost(self._stderr_tail)

    def send(self, data: bytes) -> None:
        self.transport.send(data)

    def close(self) -> None:
        self._is_closed = True
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        if self._receiver:
            self._receiver.data_received(data)
            return
        self._buffered_output += self._scanner.feed(data)
        if self._scanner.is_found:
            self._started_or_lost.set()

    def connection_lost(self, stderr_tail: str) -> None:
        self._stderr_tail = stderr_tail
        self._started_or_lost.set()
        if self._receiver:
            self._receiver.connection_lost(stderr_tail)
