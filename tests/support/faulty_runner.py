"""A replacement for a node's Python that violates the runner protocol, to test the engine.

The first argument names the function in this module to run.
"""

import contextlib
import os
import random
import sys
import time

from gridtui.runner.shared import framing, protocol
from gridtui.runner.shared.protocol import EMPTY_TRACE, AttemptProgress, StartRequest, UserMessage


def write_stdout(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def send_messages(*messages):
    write_stdout(framing.encode_frames(messages))


def send_hello(attempt_ids=(), version=protocol.RUNNER_PROTOCOL_VERSION, node_time=None):
    hello = protocol.Hello(
        protocol_version=version,
        journal_generation="journal",
        boot_id="boot",
        known_attempt_ids=list(attempt_ids),
        cpu_count=1,
        hostname="host",
        user="user",
        home_directory="/",
        node_time=node_time or time.time(),
    )
    write_stdout(protocol.PROTOCOL_MARKER)
    send_messages(hello)


def build_result(attempt_id, **overrides):
    trace = EMPTY_TRACE._replace(started_at=time.time())
    result = protocol.build_result_without_status(attempt_id, protocol.EndReason.EXITED, "", trace)
    return result._replace(exit_status=0)._replace(**overrides)


def read_engine_messages():
    """Skip the bootstrap payload, whose size is in its first line, and yield each message."""
    stdin = sys.stdin.buffer
    decoder = framing.FrameDecoder()
    stdin.read(int(stdin.readline().partition(b"len(b)<")[2].partition(b":")[0]))
    while data := stdin.read1():
        for tag, fields in decoder.feed(data):
            yield protocol.MESSAGE_TYPES[tag](*fields)


def write_endless_output():
    while True:
        write_stdout(b"x" * 65536)


def send_random_bytes():
    send_hello()
    write_stdout(random.Random(1).randbytes(4096))


def send_deeply_nested_json():
    send_hello()
    write_stdout((10**6).to_bytes(4) + bytes(4) + b"[" * 10**6)


def send_newer_version():
    send_hello(version=protocol.RUNNER_PROTOCOL_VERSION + 1)


def send_older_version():
    send_hello(version=protocol.RUNNER_PROTOCOL_VERSION - 1)


def claim_too_many_attempts():
    send_hello(range(10**6))


def send_endless_end_messages():
    """Send results forever and never read, so that any replies accumulate in the engine."""
    send_hello()
    while True:
        send_messages(*map(build_result, range(10**6, 10**6 + 1000)))


def report_foreign_attempt():
    """Send every kind of message about attempt 1, which belongs to another node."""
    send_hello([1])
    send_messages(
        AttemptProgress(1, protocol.AttemptPhase.FINISHING, EMPTY_TRACE),
        UserMessage(1, sequence_number=1, kind=protocol.UserMessageKind.MESSAGE, text="forged"),
        protocol.AttemptsReturned([1], "x"),
    )
    send_messages(build_result(1))


def send_invalid_exit_status():
    send_hello()
    for message in read_engine_messages():
        if isinstance(message, StartRequest):
            send_messages(build_result(message.attempt_id, exit_status=10**30))


def send_extreme_values():
    """Reply with values of the correct types that are far outside the normal ranges."""
    send_hello(node_time=1.7e308)
    text = "\udcff\x1b" * 50_000
    timeline = [(text[:9], 1e308, "")] * 20_000
    trace = protocol.AttemptTrace(time.time(), 10**400, *[text] * 5, timeline)
    for message in read_engine_messages():
        match message:
            case protocol.Ping():
                send_messages(protocol.Pong(-1.7e308, 1.7e308, 1e308))
            case protocol.HealthCheckRequest(request_id=request_id):
                checks = [("\ud800", False, text)] * 9
                send_messages(protocol.HealthCheckResponse(request_id, checks))
            case StartRequest(attempt_id=attempt_id):
                progress = AttemptProgress(attempt_id, text, trace._replace(started_at=-1e308))
                send_messages(progress._replace(kill_delay_seconds=1e308))
                first = UserMessage(
                    attempt_id, sequence_number=1, kind=text[:99], text="x" * 20_000
                )
                send_messages(*(first._replace(sequence_number=n) for n in range(1, 200)))
                result = build_result(
                    attempt_id,
                    end_reason=text,
                    end_message="\ud800" + text,
                    work_seconds=1e308,
                    cpu_seconds=-1e308,
                    peak_memory_bytes=10**400,
                    trace=trace,
                    outputs={"k": text},
                )
                send_messages(result)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        globals()[sys.argv[1]]()
        sys.stdin.buffer.read()
    os._exit(0)
