"""A transport whose other end speaks the runner's protocol, and runs nothing."""

import asyncio
import random
import time
from pathlib import Path

from gridtui.runner.shared import protocol
from gridtui.runner.shared.framing import FrameDecoder, encode_frames
from gridtui.runner.shared.protocol import AttemptPhase, EndReason
from gridtui.transports.base import ByteTransport
from tests.stress.random_input.hostile_text import generate_hostile_text

_CAPTURED_OUTPUTS = {
    "probe": b"TUTHPCLIB4D:submit:6\nTUTHPCLIB4D:submit:3\n",
    "partition": b"FORMATID=0101\nP1,node1\nP2,node2\nP3,node1\n",
}


class SimulatedRunner(ByteTransport):
    """Simulates the attempts on one node, according to a word of their command.

    `fail` fails, `hang` never ends, `mixed` ends in any way, and the other commands succeed.
    """

    def __init__(self, node_name):
        self._node_name = node_name
        self._receiver = None
        self._decoder = None
        self._templates = {}
        self._traces = {}
        self._results = {}
        """The results that the engine has not acknowledged."""

    def connect(self, receiver):
        self._receiver = receiver
        self._decoder = None

    def drop_connection(self, reason):
        if self._receiver:
            self._receiver.connection_lost(reason)

    def close(self):
        self._receiver = None

    def send(self, data):
        if self._decoder:
            for tag, fields in self._decoder.feed(data):
                self._handle_message(protocol.MESSAGE_TYPES[tag](*fields))
            return
        # The first data is the runner's source.
        self._decoder = FrameDecoder()
        hello = protocol.Hello(
            protocol_version=protocol.RUNNER_PROTOCOL_VERSION,
            journal_generation="journal",
            boot_id="boot",
            known_attempt_ids=[*self._traces, *self._results],
            cpu_count=4,
            hostname=self._node_name,
            user="batch",
            home_directory="/home/batch",
            node_time=time.time(),
            memory_bytes=64 << 30,
        )
        progress = [
            protocol.AttemptProgress(attempt_id, AttemptPhase.RUNNING, trace)
            for attempt_id, trace in self._traces.items()
        ]
        self._send_messages(
            hello, *progress, *self._results.values(), prefix=protocol.PROTOCOL_MARKER
        )

    def _send_messages(self, *messages, prefix=b""):
        if self._receiver:
            data = prefix + encode_frames(messages)
            asyncio.get_running_loop().call_soon(self._receiver.data_received, data)

    def _handle_message(self, message):
        match message:
            case protocol.StepTemplate():
                self._templates[message.template_id] = message
            case protocol.StartRequest():
                self._start_attempt(message)
            case protocol.CancelRequest() if trace := self._traces.get(message.attempt_id):
                attempt_id = message.attempt_id
                phase = AttemptPhase.TERMINATING
                self._send_messages(protocol.AttemptProgress(attempt_id, phase, trace, 3.0))
                self._end_later(3, attempt_id, EndReason.CANCELLED, 143, message.end_message)
            case protocol.ResultAck():
                for attempt_id in message.attempt_ids:
                    self._results.pop(attempt_id, None)
            case _ if response := self._build_response(message):
                self._send_messages(response)

    def _build_response(self, request):
        match request:
            case protocol.Ping():
                return protocol.Pong(request.sent_at, time.time(), 2.5)
            case protocol.GpuListRequest():
                return protocol.GpuListResponse(["0", "1"], "")
            case protocol.HealthCheckRequest():
                checks = [("python", True, "Python 3.6.8"), ("directories", False, "[/a]\x1b[2J")]
                return protocol.HealthCheckResponse(request.request_id, checks)
            case protocol.FileReadRequest():
                data = _generate_output(request.path)
                offset = (
                    max(0, len(data) + request.offset) if request.offset < 0 else request.offset
                )
                chunk = data[offset : offset + request.length_bytes]
                return protocol.FileReadResponse(
                    request.request_id, offset, len(data), 1, "", chunk
                )
            case protocol.NodeUsageRequest():
                ticks = int(asyncio.get_running_loop().time() * 100)
                return protocol.NodeUsageReport(ticks // 2, ticks, 20 << 30, 64 << 30)
            case protocol.AttemptUsageRequest():
                running_ids = filter(self._traces.__contains__, request.attempt_ids)
                return protocol.AttemptUsageReport(list(map(self._build_sample, running_ids)))
        return None

    def _build_sample(self, attempt_id):
        elapsed_seconds = time.time() - self._traces[attempt_id].started_at
        last_line = generate_hostile_text(random.Random(attempt_id))
        return protocol.AttemptSample(
            attempt_id=attempt_id,
            cpu_seconds=elapsed_seconds,
            memory_bytes=attempt_id << 22,
            peak_memory_bytes=attempt_id << 23,
            last_line=last_line[: protocol.MAX_LAST_LINE_LENGTH],
            silent_seconds=elapsed_seconds,
        )

    def _start_attempt(self, request):
        attempt_id = request.attempt_id
        words = {*self._templates[request.template_id].command, *request.args}
        program = min(words & {"fail", "hang", "mixed", *_CAPTURED_OUTPUTS}, default="")
        trace = self._traces[attempt_id] = protocol.EMPTY_TRACE._replace(
            started_at=time.time(),
            pid=4000 + attempt_id,
            working_directory="/data",
            output_path=f"/data/{attempt_id}.out",
            timeline=[("command", 0.0, "started")],
        )
        self._send_messages(protocol.AttemptProgress(attempt_id, AttemptPhase.RUNNING, trace))
        if request.capture:
            path = Path(protocol.CaptureSpec(*request.capture).path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_CAPTURED_OUTPUTS.get(program, b""))
        rng = random.Random(attempt_id)
        outcome = EndReason.EXITED, 3 if program == "fail" else 0, ""
        if program == "mixed" and rng.random() < 0.4:
            end_reason = rng.choice([EndReason.EXITED, EndReason.TIMED_OUT, EndReason.LOST])
            outcome = end_reason, rng.choice([1, 2, 143]), generate_hostile_text(rng)[:200]
        if program != "hang":
            self._end_later(rng.uniform(0, 8), attempt_id, *outcome)

    def _end_later(self, delay_seconds, *outcome):
        asyncio.get_running_loop().call_later(delay_seconds, self._end_attempt, *outcome)

    def _end_attempt(self, attempt_id, end_reason, exit_status, end_message):
        if not (trace := self._traces.pop(attempt_id, None)):
            return
        elapsed_seconds = time.time() - trace.started_at
        result = protocol.build_result_without_status(attempt_id, end_reason, end_message, trace)
        self._results[attempt_id] = result._replace(
            exit_status=exit_status,
            elapsed_seconds=elapsed_seconds,
            work_seconds=elapsed_seconds,
            cpu_seconds=elapsed_seconds / 2,
            peak_memory_bytes=attempt_id << 20,
        )
        self._send_messages(self._results[attempt_id])


def _generate_output(path):
    rng = random.Random(path)
    lines = (generate_hostile_text(rng)[:5000] for _ in range(rng.choice([0, 3, 80])))
    return "\n".join(lines).encode() + rng.choice([b"", b"\nerror: invalid \xff\0 byte\n"])
