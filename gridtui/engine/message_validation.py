"""Validates the types and sizes of a runner's messages, because a node may send anything."""

import re
from typing import Any, get_args

import msgspec

from gridtui.core.model import Attempt
from gridtui.runner.shared import protocol
from gridtui.runner.shared.control_messages import SignalResponse
from gridtui.runner.shared.framing import FrameError
from gridtui.runner.shared.gpu_ids import GPU_ID_PATTERN, MAX_GPUS
from gridtui.runner.shared.protocol import EMPTY_TRACE, AttemptResult, AttemptTrace, EndReason
from gridtui.runner.shared.sizes import MAX_MEMORY_BYTES

MAX_TEXT_LENGTH = 4096
MAX_TIME_SECONDS = 10**10
_MAX_TRACE_LENGTH = 32 * 1024

AttemptMessage = (
    protocol.AttemptProgress
    | protocol.UserMessage
    | AttemptResult
    | protocol.AttemptsReturned
    | SignalResponse
    | protocol.AttemptUsageReport
)
TransferMessage = (
    protocol.FileChunk
    | protocol.TransferAbort
    | protocol.ResultsReady
    | protocol.WindowUpdate
    | protocol.TransferRequest
)
ResponseMessage = (
    protocol.FileReadResponse
    | protocol.FileScanResponse
    | protocol.HealthCheckResponse
    | protocol.StdinWriteResponse
)
IncomingMessage = (
    AttemptMessage
    | TransferMessage
    | ResponseMessage
    | protocol.Hello
    | protocol.Pong
    | protocol.GpuListResponse
    | protocol.NodeUsageReport
    | protocol.AttemptsEvicted
    | protocol.BatchJobFinished
)

_INCOMING_TYPES = {
    protocol.MESSAGE_TAGS[message_type]: message_type for message_type in get_args(IncomingMessage)
}


def parse_runner_message(tag: str, fields: list[Any]) -> IncomingMessage:
    """Convert a decoded tag and its fields to a typed message, or raise FrameError."""
    try:
        message: IncomingMessage = msgspec.convert(fields, _INCOMING_TYPES[tag])
    except (KeyError, msgspec.ValidationError) as error:
        raise FrameError(f"a message {tag[:40]!r} is malformed: {error}") from None
    return message


def validate_gpu_ids(response: protocol.GpuListResponse) -> tuple[str, ...]:
    """Return the distinct devices of `response`. Raise FrameError for an impossible list."""
    gpu_ids = tuple(dict.fromkeys(response.gpu_ids))
    if len(gpu_ids) > MAX_GPUS or not all(re.fullmatch(GPU_ID_PATTERN, item) for item in gpu_ids):
        raise FrameError("its list of GPUs is too long, or has an invalid id")
    return gpu_ids


def validate_node_usage(report: protocol.NodeUsageReport) -> protocol.NodeUsageReport:
    """Return `report`, or raise FrameError for impossible numbers."""
    if not all(abs(value) <= MAX_MEMORY_BYTES for value in report):
        raise FrameError("its usage report contains impossible values")
    return report


def validate_attempt_sample(sample: protocol.AttemptSample) -> protocol.AttemptSample:
    """Return `sample` with an oversized line truncated. Raise FrameError for impossible numbers."""
    is_valid = (
        0 <= sample.cpu_seconds < MAX_TIME_SECONDS
        and 0 <= (sample.silent_seconds or 0) < MAX_TIME_SECONDS
        and 0 <= sample.memory_bytes <= sample.peak_memory_bytes <= MAX_MEMORY_BYTES
    )
    if not is_valid:
        raise FrameError("a subjob's usage report contains impossible values")
    return sample._replace(last_line=sample.last_line[: protocol.MAX_LAST_LINE_LENGTH])


def limit_trace_size(trace: AttemptTrace) -> AttemptTrace:
    """Return `trace`, or only its start time if it is too large to store."""
    length = len(trace.working_directory) + len(trace.temp_directory) + len(trace.use_file_path)
    length += len(trace.output_path) + len(trace.report_path)
    if streams := trace.streams:
        length += len(streams.error_path) + len(streams.stdout_size_path)
        length += len(streams.stdin_directory)
    for event_name, _, result in trace.timeline:
        length += len(event_name) + len(result) + 32
    if hosts := trace.slot_allocations:
        host_length = sum(len(host) + 8 for host, _ in hosts)
        if length + host_length > _MAX_TRACE_LENGTH:
            trace = trace._replace(slot_allocations=None)
    return (
        trace if length <= _MAX_TRACE_LENGTH else EMPTY_TRACE._replace(started_at=trace.started_at)
    )


def validate_attempt_result(result: AttemptResult, attempt: Attempt) -> AttemptResult:
    """Return `result` with oversized text truncated, and without impossible usage figures.

    Raises:
        FrameError: A time or the exit status is impossible.
    """
    status = result.exit_status
    is_valid = (
        0 <= result.elapsed_seconds < MAX_TIME_SECONDS
        and 0 <= result.trace.started_at < MAX_TIME_SECONDS
        and 0 <= result.signal_number < 256
        and (result.end_reason != EndReason.EXITED if status is None else 0 <= status < 512)
    )
    if not is_valid:
        raise FrameError(f"the result of {attempt.subjob.id} contains impossible values")
    if not (
        0 <= result.cpu_seconds < MAX_TIME_SECONDS
        and 0 <= result.peak_memory_bytes <= MAX_MEMORY_BYTES
    ):
        result = result._replace(cpu_seconds=0.0, peak_memory_bytes=0)
    if result.last_line:
        result = result._replace(last_line=result.last_line[: protocol.MAX_LAST_LINE_LENGTH])
    trace = limit_trace_size(result.trace)
    reason, message = result.end_reason, result.end_message
    if trace is result.trace and len(reason) + len(message) <= MAX_TEXT_LENGTH:
        return result
    return result._replace(
        end_reason=reason[:32], end_message=message[:MAX_TEXT_LENGTH], trace=trace
    )
