"""Serves any number of nodes over the runner protocol, and starts no subjob.

    python -m benchmarks.simulated_runners SOCKET_PATH SUBJOB_SECONDS

A node's `python` setting is a script from `write_node_interpreter`, which passes the connection's
pipes to this process. Each attempt ends at once, and is reported as having taken SUBJOB_SECONDS.
"""

import asyncio
import re
import socket
import sys
import time
from pathlib import Path
from typing import Any

from gridtui.engine.runner_frames import create_frame_decoder, encode_runner_frames
from gridtui.runner.shared import protocol
from gridtui.runner.shared.framing import RunnerMessage

SLOT_COUNT = 64
# A real runner reports the progress only of an attempt that runs for this long.
PROGRESS_DELAY_SECONDS = 0.08
INTERPRETER_SCRIPT = """#!{python} -IS
import socket
connection = socket.socket(socket.AF_UNIX)
connection.connect({socket_path!r})
socket.send_fds(connection, [b"."], [0, 1])
"""


def write_node_interpreter(path: Path, socket_path: Path) -> None:
    path.write_text(INTERPRETER_SCRIPT.format(python=sys.executable, socket_path=str(socket_path)))
    path.chmod(0o755)


class SimulatedRunner(asyncio.Protocol):
    """Answers the requests on one connection."""

    def __init__(self, output: asyncio.WriteTransport, subjob_seconds: float) -> None:
        self._output = output
        self._subjob_seconds = subjob_seconds
        self._decoder = create_frame_decoder()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        hello = protocol.Hello(
            protocol_version=protocol.RUNNER_PROTOCOL_VERSION,
            journal_generation="0123456789abcdef",
            boot_id="01234567-89ab-cdef-0123-456789abcdef",
            known_attempt_ids=[],
            cpu_count=SLOT_COUNT,
            hostname="simulated",
            user="operator",
            home_directory="/home/operator",
            node_time=time.time(),
        )
        self._output.write(protocol.PROTOCOL_MARKER + encode_runner_frames([hello]))

    def data_received(self, data: bytes) -> None:
        replies: list[RunnerMessage] = []
        for tag, fields in self._decoder.feed(data):
            message = protocol.MESSAGE_TYPES[tag](*fields)
            match message:
                case protocol.StartRequest():
                    replies += self._build_attempt_messages(message)
                case protocol.Ping():
                    replies.append(protocol.Pong(message.sent_at, time.time(), 0.0))
                case protocol.GpuListRequest():
                    replies.append(protocol.GpuListResponse([], ""))
        self._output.write(encode_runner_frames(replies))

    def _build_attempt_messages(self, start: protocol.StartRequest) -> list[Any]:
        """Return what a real runner sends about a successful attempt."""
        seconds = self._subjob_seconds
        trace = protocol.AttemptTrace(
            started_at=time.time(),
            pid=100_000 + start.attempt_id,
            working_directory="/home/operator/work",
            temp_directory=f"/tmp/gridtui-0123456789/{start.attempt_id}",
            use_file_path="",
            output_path=f"/home/operator/work/gridtui-output/1/{start.file_stem}.out",
            report_path="",
            timeline=[("command", 0.000123, "started"), ("ended", seconds, "status 0")],
            output_identity=(1_000_000 + start.attempt_id, time.time_ns()),
        )
        result = protocol.AttemptResult(
            attempt_id=start.attempt_id,
            end_reason=protocol.EndReason.EXITED,
            end_message="",
            exit_status=0,
            signal_number=0,
            has_core_dump=False,
            elapsed_seconds=seconds,
            work_seconds=seconds,
            cpu_seconds=seconds,
            peak_memory_bytes=1_200_000,
            trace=trace,
            outputs={},
        )
        if seconds < PROGRESS_DELAY_SECONDS:
            return [result]
        phase = protocol.AttemptPhase.RUNNING
        return [protocol.AttemptProgress(start.attempt_id, phase, trace), result]


async def accept_node(connection: socket.socket, subjob_seconds: float) -> None:
    """Take a node's pipes from `connection`, discard the runner's source, and serve the node."""
    with connection:
        connection.setblocking(True)
        input_fd, output_fd = socket.recv_fds(connection, 1, 2)[1]
    with open(input_fd, "rb", closefd=False) as payload:
        size_match = re.search(rb"len\(b\)<(\d+)", payload.readline())
        assert size_match
        payload.read(int(size_match[1]))
    loop = asyncio.get_running_loop()
    input_pipe = open(input_fd, "rb", 0)  # noqa: SIM115 - its transport closes it
    output_pipe = open(output_fd, "wb", 0)  # noqa: SIM115 - likewise
    output, _ = await loop.connect_write_pipe(asyncio.Protocol, output_pipe)
    await loop.connect_read_pipe(lambda: SimulatedRunner(output, subjob_seconds), input_pipe)


async def serve_nodes(socket_path: str, subjob_seconds: float) -> None:
    with socket.create_server(socket_path, family=socket.AF_UNIX, backlog=1024) as listener:
        listener.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            await accept_node(connection, subjob_seconds)


if __name__ == "__main__":
    asyncio.run(serve_nodes(sys.argv[1], float(sys.argv[2])))
