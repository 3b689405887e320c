"""One connection to one runner: the handshake, framing, keepalive and request matching."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count
from math import inf
from typing import Any, get_args

from gridtui.engine.clock import get_engine_time
from gridtui.engine.message_validation import IncomingMessage, ResponseMessage, parse_runner_message
from gridtui.engine.previous_protocol import PREVIOUS_PROTOCOL_VERSION, downgrade_messages
from gridtui.engine.runner_frames import create_frame_decoder, encode_runner_frames
from gridtui.runner.bootstrap.payload import BootstrapErrorCode, split_error_code
from gridtui.runner.shared import protocol
from gridtui.runner.shared.framing import DecodedMessage, FrameError, RunnerMessage
from gridtui.transports.base import ByteTransport
from gridtui.transports.failures import summarize_stderr
from gridtui.transports.marker import MarkerScanner

log = logging.getLogger(__name__)

# Timeouts are counted in pings, so that a stall of the engine never times out the node.
_PING_INTERVAL_SECONDS = 5
_MAX_SILENT_PINGS = 4
_MAX_PINGS_BEFORE_HELLO = 12
# This applies while other data arrives, as a Pong may queue behind it on a slow connection.
_MAX_UNANSWERED_PINGS = 24
# A busy host or queued data can only lengthen a round trip, so the shortest one is used.
_MIN_ROUND_TRIP_SAMPLE_COUNT = 3
_RESPONSE_TIMEOUT_SECONDS = 60
_MAX_LOGIN_OUTPUT_BYTES = 2**20
_HELLO_TAG = protocol.MESSAGE_TAGS[protocol.Hello]
_RESPONSE_TYPES = frozenset(get_args(ResponseMessage))


def format_internal_error_reason(error: BaseException) -> str:
    """Return the disconnect reason for an unexpected exception, which the caller has logged."""
    return f"the connection failed with an internal {type(error).__name__}. See the engine's log."


class RunnerConnection:
    """Exchanges messages with a runner over a transport, as that transport's receiver."""

    def __init__(
        self,
        on_messages: Callable[[list[IncomingMessage]], None],
        protocol_version: int = protocol.RUNNER_PROTOCOL_VERSION,
    ) -> None:
        """Create a connection that passes valid messages, except responses, to `on_messages`."""
        self.protocol_version = protocol_version
        self.rejected_version: object = None
        """The runner's protocol version, if it was not `protocol_version`."""
        self._on_messages = on_messages
        self._transport: ByteTransport | None = None
        self._marker_scanner = MarkerScanner(protocol.PROTOCOL_MARKER)
        self._decoder = create_frame_decoder()
        self._has_hello = False
        self._silent_ping_count = self._unanswered_ping_count = 0
        self._pong_count = 0
        self._min_round_trip_seconds = inf
        self._request_ids = count(1)
        self._response_futures: dict[int, asyncio.Future[ResponseMessage]] = {}
        self.pending_messages: list[RunnerMessage] = []
        """Messages that the next `send_messages` sends, so that they share a frame."""
        self.disconnect_future: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.bootstrap_error_code: BootstrapErrorCode | None = None

    @property
    def round_trip_seconds(self) -> float:
        """The round-trip time to the runner, or 0 until it has been measured."""
        is_measured = self._pong_count >= _MIN_ROUND_TRIP_SAMPLE_COUNT
        return self._min_round_trip_seconds if is_measured else 0

    async def run_until_closed(self, transport: ByteTransport, bootstrap_payload: bytes) -> str:
        """Start the runner, ping it until the connection ends, and return the disconnect reason."""
        self._transport = transport
        try:
            transport.send(bootstrap_payload)
            while True:
                await asyncio.wait([self.disconnect_future], timeout=_PING_INTERVAL_SECONDS)
                if self.disconnect_future.done():
                    return self.disconnect_future.result()
                self._send_ping()
        finally:
            self.close("the connection was closed")

    def _send_ping(self) -> None:
        self._silent_ping_count += 1
        self._unanswered_ping_count += 1
        max_unanswered = _MAX_UNANSWERED_PINGS if self._has_hello else _MAX_PINGS_BEFORE_HELLO
        if self._has_hello and self._silent_ping_count > _MAX_SILENT_PINGS:
            self.close(f"no response for {self._silent_ping_count * _PING_INTERVAL_SECONDS} s")
        elif self._unanswered_ping_count > max_unanswered:
            self.close(f"no response for {self._unanswered_ping_count * _PING_INTERVAL_SECONDS} s")
        elif self._has_hello:
            self.send_messages(protocol.Ping(get_engine_time()))

    def _handle_pong(self, pong: protocol.Pong) -> None:
        now = get_engine_time()
        self._unanswered_ping_count = 0
        self._pong_count += 1
        seconds = max(0, now - pong.ping_sent_at)
        self._min_round_trip_seconds = min(self._min_round_trip_seconds, seconds)
        if self._pong_count < _MIN_ROUND_TRIP_SAMPLE_COUNT:
            self.send_messages(protocol.Ping(now))

    def close(self, reason: str) -> None:
        if not self.disconnect_future.done():
            self.disconnect_future.set_result(reason)
            if self._transport:
                self._transport.close()

    def close_for_protocol_error(self, error: Exception) -> None:
        self.close(f"its runner was rejected: {str(error)[:500]}")

    def send_messages(self, *messages: RunnerMessage) -> None:
        """Send `pending_messages`, followed by `messages`."""
        self.pending_messages += messages
        if self.protocol_version == PREVIOUS_PROTOCOL_VERSION:
            self.pending_messages = downgrade_messages(self.pending_messages)
        if self.pending_messages and self._transport and not self.disconnect_future.done():
            self._transport.send(encode_runner_frames(self.pending_messages))
        self.pending_messages.clear()

    async def send_request(
        self, build_request: Callable[[int], RunnerMessage]
    ) -> ResponseMessage | None:
        """Send `build_request(request_id)`. Return its response, or None if none arrives."""
        request_id = next(self._request_ids)
        loop = asyncio.get_running_loop()
        response = self._response_futures[request_id] = loop.create_future()
        futures: list[asyncio.Future[Any]] = [response, self.disconnect_future]
        try:
            # The requests of one iteration of the event loop share a frame.
            self.pending_messages.append(build_request(request_id))
            loop.call_soon(self.send_messages)
            await asyncio.wait(
                futures, timeout=_RESPONSE_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            return response.result() if response.done() else None
        finally:
            del self._response_futures[request_id]

    def data_received(self, data: bytes) -> None:
        if self.disconnect_future.done():
            return
        try:
            scanner = self._marker_scanner
            data = scanner.feed(data)
            if not scanner.is_found and scanner.skipped_bytes > _MAX_LOGIN_OUTPUT_BYTES:
                raise FrameError(
                    f"no protocol marker in the first {_MAX_LOGIN_OUTPUT_BYTES:,} bytes of output; "
                    "check the node's shell startup files"
                )
            self._silent_ping_count = 0
            if messages := self._parse_messages(self._decoder.feed(data)):
                self._on_messages(messages)
        except FrameError as error:
            self.close_for_protocol_error(error)
        except Exception as error:
            # The remaining messages are lost, but the runner repeats them on a new connection.
            log.exception("A runner's message could not be handled")
            self.close(format_internal_error_reason(error))

    def connection_lost(self, stderr_tail: str) -> None:
        self.bootstrap_error_code, text = split_error_code(stderr_tail)
        self.close(summarize_stderr(text) or "the connection was closed")

    def _parse_messages(self, decoded_messages: list[DecodedMessage]) -> list[IncomingMessage]:
        """Validate messages. Return them, except the responses, which go to their requesters."""
        messages: list[IncomingMessage] = []
        for tag, fields in decoded_messages:
            if tag == _HELLO_TAG or not self._has_hello:
                self._accept_hello(tag, fields)
            message: Any = parse_runner_message(tag, fields)
            if type(message) is protocol.Pong:
                self._handle_pong(message)
            if type(message) not in _RESPONSE_TYPES:
                messages.append(message)
            elif (future := self._response_futures.get(message.request_id)) and not future.done():
                future.set_result(message)
        return messages

    def _accept_hello(self, tag: str, fields: list[Any]) -> None:
        """Raise FrameError unless this is the first message, and a Hello of our version."""
        version = self.protocol_version
        if not self._has_hello and tag == _HELLO_TAG and fields[:1] != [version]:
            self.rejected_version = next(iter(fields), None)
            raise FrameError(
                f"it uses protocol version {str(fields[:1])[1:-1][:20]}, and this engine uses "
                f"version {version}. Its work continues, and it exits when that is done"
            )
        if self._has_hello == (tag == _HELLO_TAG):
            raise FrameError("its first message, and no other, must be Hello")
        self._has_hello = True
