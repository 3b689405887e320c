"""Serves clients on the engine's Unix socket. `protocol.requests` describes the wire format."""

import asyncio
import contextlib
import logging
import os
import socket
import sqlite3
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import msgspec

from gridtui.core.operations.request import OperationRequest
from gridtui.engine.clock import get_system_clock_offset
from gridtui.engine.main_loop import Engine, format_store_write_error
from gridtui.engine.server import (
    job_names,
    node_handlers,
    operation_handler,
    output_handlers,
    output_scan,
    query_handlers,
    schedule_handlers,
    shell_handlers,
    stdin_handler,
    submit_handler,
    timing_handler,
    watch_handler,
)
from gridtui.engine.server.callers import Caller, current_caller
from gridtui.engine.server.redaction import redact_response
from gridtui.engine.server.result_handler import handle_list_results
from gridtui.errors import EngineError, GridtuiError, InvalidInputError
from gridtui.formats.json_records import decode_record, encode_record
from gridtui.protocol import requests
from gridtui.protocol.access import require_role, restrict_request
from gridtui.protocol.raw_data import (
    RAW_DATA_PREFIX,
    attach_raw_data,
    detach_raw_data,
    enlarge_send_buffer,
)
from gridtui.protocol.requests import PROTOCOL_VERSION, ControlRequest, RequestEnvelope
from gridtui.protocol.responses import EngineStatusResponse, ErrorResponse
from gridtui.version import __version__

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 2**30
_MAX_SHARED_REQUEST_BYTES = 4 * 2**20

type _Responses = Awaitable[object] | AsyncGenerator[object]


async def _handle_control(engine: Engine, request: ControlRequest) -> EngineStatusResponse:
    """Reload or stop the engine if `request.action` specifies it, and return its status."""
    if request.action == "reload":
        engine.reload_config()
    elif request.action == "stop":
        engine.stop_requested.set()
    return EngineStatusResponse(
        pid=os.getpid(),
        host=socket.gethostname(),
        version=__version__,
        started_at=engine.started_at,
        active_job_count=len(engine.state.active_jobs),
        live_attempt_count=len(engine.state.live_attempts),
        error_message=engine.error_message,
        protocol_version=PROTOCOL_VERSION,
        watchdog_pid=engine.watchdog_pid,
        clock_offset_seconds=round(get_system_clock_offset(), 1),
    )


# A coroutine gives one response, and an asynchronous generator gives a stream of them.
REQUEST_HANDLERS: dict[type, Callable[[Engine, Any], _Responses]] = {
    requests.SubmitRequest: submit_handler.handle_submit,
    OperationRequest: operation_handler.handle_operation,
    requests.DrainRequest: node_handlers.handle_drain,
    requests.ListJobsRequest: query_handlers.handle_list_jobs,
    requests.ResolveIdRequest: job_names.handle_resolve_id,
    requests.GetJobRequest: query_handlers.handle_get_job,
    requests.GetPlanRequest: query_handlers.handle_get_plan,
    requests.GetTimingsRequest: timing_handler.handle_get_timings,
    requests.ListSubjobsRequest: query_handlers.handle_list_subjobs,
    requests.InspectRequest: query_handlers.handle_inspect,
    requests.ListReportsRequest: query_handlers.handle_list_reports,
    requests.ListResultsRequest: handle_list_results,
    requests.ExplainRequest: query_handlers.handle_explain,
    requests.ReadOutputRequest: output_handlers.handle_read_output,
    requests.ScanOutputsRequest: output_scan.handle_scan_outputs,
    requests.StreamOutputRequest: output_handlers.handle_stream_output,
    requests.WriteStdinRequest: stdin_handler.handle_write_stdin,
    requests.OpenShellRequest: shell_handlers.handle_open_shell,
    requests.WriteShellRequest: shell_handlers.handle_write_shell,
    requests.ListEventsRequest: query_handlers.handle_list_events,
    requests.ListNodesRequest: node_handlers.handle_list_nodes,
    requests.CheckNodesRequest: node_handlers.handle_check_nodes,
    requests.AnswerPromptRequest: node_handlers.handle_answer_prompt,
    requests.WatchRequest: watch_handler.handle_watch,
    requests.AddScheduleRequest: schedule_handlers.handle_add_schedule,
    requests.ListSchedulesRequest: schedule_handlers.handle_list_schedules,
    requests.ScheduleOperationRequest: schedule_handlers.handle_schedule_operation,
    ControlRequest: _handle_control,
}


async def serve_client(engine: Engine, connection: socket.socket, caller: Caller) -> None:
    """Serve the one request that `caller` sends on `connection`, and close it."""
    current_caller.set(caller)
    max_bytes = _MAX_REQUEST_BYTES if caller.is_owner else _MAX_SHARED_REQUEST_BYTES
    if caller.is_owner:
        enlarge_send_buffer(connection)
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=max_bytes)
    try:
        await _serve_request(engine, reader, writer, max_bytes)
        # A client that stops the engine learns of its exit when the process closes the socket.
        if engine.stop_requested.is_set():
            await asyncio.Event().wait()
    except asyncio.CancelledError:
        writer.transport.abort()
        raise
    writer.close()
    # Until its responses have been read, the connection counts towards the limits.
    with contextlib.suppress(OSError):
        await writer.wait_closed()


async def _serve_request(
    engine: Engine, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, max_bytes: int
) -> None:
    """Read a request and run its handler, which is cancelled if the client disconnects."""
    tasks: list[asyncio.Task[None]] = []
    try:
        data = b""
        line = await reader.readline()
        if line.startswith(RAW_DATA_PREFIX):
            if (size_bytes := int(line[1:])) > max_bytes:
                raise ValueError(f"it has {size_bytes} bytes of data")
            data = await reader.readexactly(size_bytes)
            line = await reader.readline()
        if line.endswith(b"\n"):
            tasks.append(asyncio.create_task(_handle_request(engine, line, data, writer)))
            tasks.append(asyncio.create_task(_wait_for_disconnect(reader)))
            del line, data
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    except (OSError, ValueError, MemoryError, EOFError) as error:
        log.warning("A request could not be read: %s", error)
        if isinstance(error, ValueError):
            message = f"The request is malformed, or over the limit of {max_bytes // 2**20} MiB."
            writer.write(encode_error(InvalidInputError(message)))
    finally:
        for task in tasks:
            task.cancel()


async def _wait_for_disconnect(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)


async def _handle_request(
    engine: Engine, line: bytes, data: bytes, writer: asyncio.StreamWriter
) -> None:
    """Decode the request in `line`, run its handler, and write the responses or the error."""
    caller = current_caller.get()
    try:
        envelope = _decode_request(line)
        request = envelope.request
        require_role(request, caller.role, caller.name)
        if not caller.is_owner:
            request = restrict_request(request, caller.name)
        # A shell that tmux kept after a logout still has the path of the agent that exited.
        elif (agent_path := envelope.ssh_agent_socket_path) and os.path.exists(agent_path):
            engine.node_executor.update_ssh_agent(agent_path)
        # Handlers read the store, so pending changes are committed first. That for a
        # chunk of standard input does not read it.
        if not data:
            engine.run_iteration()
        handler = REQUEST_HANDLERS[type(request)]
        await _write_responses(handler(engine, attach_raw_data(request, data)), writer)
        return
    except ConnectionError:
        return
    except GridtuiError as error:
        failure = error
    except sqlite3.OperationalError as error:
        failure = EngineError(format_store_write_error(engine.state_directory, error))
    except MemoryError:
        failure = EngineError("The engine has too little memory for this request.")
    except Exception as error:
        log.exception("A request failed")
        failure = EngineError(
            f"The engine failed: {error!r}. See {engine.state_directory.log_path}."
        )
    writer.write(_encode_response("-", ErrorResponse.from_error(failure)))


def encode_error(error: GridtuiError) -> bytes:
    """Return the response line for an `error` that precedes any handler."""
    return f"-{encode_record(ErrorResponse.from_error(error))}\n".encode()


def _encode_response(status: str, response: object) -> bytes:
    if not current_caller.get().is_owner:
        response = redact_response(response)
    return f"{status}{encode_record(response)}\n".encode()


async def _write_responses(responses: _Responses, writer: asyncio.StreamWriter) -> None:
    if isinstance(responses, Awaitable):
        _write_response(await responses, writer, b"\n")
        return
    async with contextlib.aclosing(responses):
        async for response in responses:
            _write_response(response, writer)
            await writer.drain()
            await asyncio.sleep(0)
    writer.write(b"\n")


def _write_response(response: object, writer: asyncio.StreamWriter, suffix: bytes = b"") -> None:
    raw_parts, response = detach_raw_data(response)
    writer.writelines([*raw_parts, _encode_response("+", response), suffix])


def _decode_request(line: bytes) -> RequestEnvelope:
    """Decode `line`, or raise EngineError. A control request may be of any protocol version."""
    version, _, text = line.partition(b" ")
    with contextlib.suppress(ValueError, RecursionError, msgspec.ValidationError):
        envelope = decode_record(text, RequestEnvelope)
        if version == b"%d" % PROTOCOL_VERSION or isinstance(envelope.request, ControlRequest):
            return envelope
    raise EngineError(
        f"The running engine is gridtui {__version__}, with client protocol {PROTOCOL_VERSION}, "
        "and cannot read this request. Run the command again with that version of gridtui, or a "
        "newer one. Running subjobs are not affected."
    )
