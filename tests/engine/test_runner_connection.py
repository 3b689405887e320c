"""Handshake, keepalive and error handling of a runner connection, with shortened timeouts."""

import asyncio

import pytest

from gridtui.engine import runner_connection
from gridtui.engine.executors.nodes.connector import estimate_clock_skew
from gridtui.engine.runner_connection import RunnerConnection
from gridtui.runner.shared.framing import encode_frames
from gridtui.runner.shared.protocol import (
    PROTOCOL_MARKER,
    RUNNER_PROTOCOL_VERSION,
    AttemptsReturned,
    HealthCheckRequest,
    Hello,
    Pong,
)

HANDSHAKE = PROTOCOL_MARKER + encode_frames(
    [Hello(RUNNER_PROTOCOL_VERSION, "journal", "boot", [], 1, "host", "user", "/", 1.0)]
)


class FakeTransport:
    """Responds to the first write with `first_reply`, and to every later write with `reply`."""

    def __init__(self, connection, first_reply, reply):
        self._connection = connection
        self._first_reply = first_reply
        self._reply = reply
        self.send_count = 0

    def send(self, _):
        self.send_count += 1
        reply = self._first_reply if self.send_count == 1 else self._reply
        asyncio.get_running_loop().call_soon(self._connection.data_received, reply)

    def close(self):
        pass


@pytest.fixture(autouse=True)
def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(runner_connection, "_PING_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(runner_connection, "_RESPONSE_TIMEOUT_SECONDS", 0.2)


async def test_handshake_is_found_after_login_output_in_single_byte_reads():
    messages = []
    connection = RunnerConnection(messages.extend)
    for byte in b"Welcome\0gridtui" + HANDSHAKE:
        connection.data_received(bytes([byte]))
    assert [hello.journal_generation for hello in messages] == ["journal"]


async def test_connection_closes_if_the_runner_sends_messages_but_no_pong():
    connection = RunnerConnection(lambda _: None)
    transport = FakeTransport(connection, HANDSHAKE, encode_frames([AttemptsReturned([], "")]))
    assert "no response" in await connection.run_until_closed(transport, b"")
    assert transport.send_count > 20


async def test_request_times_out_but_connection_stays_open_if_the_runner_sends_only_pongs():
    connection = RunnerConnection(lambda _: None)
    task = asyncio.create_task(
        connection.run_until_closed(
            FakeTransport(connection, HANDSHAKE, encode_frames([Pong(0, 0, 0)])), b""
        )
    )
    assert (
        await connection.send_request(lambda request_id: HealthCheckRequest(request_id, [])) is None
    )
    assert not task.done()
    task.cancel()


async def test_exception_in_the_message_handler_closes_only_the_connection():
    connection = RunnerConnection(lambda messages: 1 / 0)
    assert "ZeroDivisionError" in await connection.run_until_closed(
        FakeTransport(connection, HANDSHAKE, b""), b""
    )


@pytest.mark.parametrize(
    ("old_skew", "pong", "now", "expected_skew"),
    [
        (0, Pong(100, 100, 0), 120, 0),
        (0, Pong(100, 120, 0), 120, 0),
        (0, Pong(100, 160, 0), 101, 59),
        (60, Pong(100, 100, 0), 101, 0),
    ],
    ids=["late pong", "late ping", "clock jumps", "clock is corrected"],
)
def test_skew_estimate_follows_the_node_clock_and_ignores_latency(
    old_skew, pong, now, expected_skew
):
    assert estimate_clock_skew(old_skew, pong, now) == expected_skew
