"""Sends one node the inputs that it requests, within the flow-control window."""

import asyncio
import re
from collections.abc import Iterator
from typing import NamedTuple

from gridtui.core.model import Attempt, Node
from gridtui.core.states import SubjobState
from gridtui.engine.concurrency import create_background_task, run_in_transfer_pool
from gridtui.engine.runner_connection import RunnerConnection
from gridtui.engine.transfer.inputs import build_input_manifest
from gridtui.engine.transfer.staging import StagingArea
from gridtui.errors import GridtuiError
from gridtui.formats.text import format_transfer_progress
from gridtui.runner.shared.chunks import (
    FlowControlWindow,
    get_chunk_cost_bytes,
    get_chunk_end_offset,
    is_last_chunk,
    iter_requested_chunks,
)
from gridtui.runner.shared.framing import FrameError
from gridtui.runner.shared.protocol import FileChunk, TransferRequest

_SHARED_INPUTS_ID_PATTERN = re.compile(
    r"(?P<job_id>[0-9]{1,12})\.(?P<name>[0-9]{1,9}-[0-9a-f]{16})"
)
_MAX_READ_BATCH_BYTES = 2**20
_MAX_STREAM_COUNT = 10_000


class _InputStream(NamedTuple):
    """The remaining chunks of one transfer, and an attempt that waits for them."""

    chunks: Iterator[FileChunk]
    attempt: Attempt
    is_shared: bool


class InputSender:
    """Serves one connection's transfer requests, round-robin."""

    def __init__(self, staging_area: StagingArea, node: Node, connection: RunnerConnection) -> None:
        self._staging_area = staging_area
        self._node = node
        self._connection = connection
        self._streams: dict[str, _InputStream] = {}
        self._loading_tasks: dict[str, asyncio.Task[None]] = {}
        self._window = FlowControlWindow()
        self._wakeup = asyncio.Event()

    def handle_transfer_request(self, request: TransferRequest) -> None:
        """Start or restart a transfer. A request that no attempt on the node needs is ignored."""
        self.abort_transfer(request.transfer_id)
        if len(self._streams) + len(self._loading_tasks) > _MAX_STREAM_COUNT or request.offset < 0:
            raise FrameError("it requested too many transfers, or a negative offset")
        shared_id = _SHARED_INPUTS_ID_PATTERN.fullmatch(request.transfer_id)
        for attempt in self._node.attempts:
            spec = attempt.subjob.spec
            if shared_id and attempt.subjob.step.job.id == int(shared_id["job_id"]):
                load = self._add_shared_stream(request, attempt, shared_id["name"])
                self._loading_tasks[request.transfer_id] = create_background_task(load)
                return
            if request.transfer_id == str(attempt.id) and spec and spec.input_file:
                chunks = self._iter_subjob_input_chunks(request, *spec.input_file)
                self._add_stream(request, _InputStream(chunks, attempt, is_shared=False))
                return

    def abort_transfer(self, transfer_id: str) -> None:
        if stream := self._streams.pop(transfer_id, None):
            self._report_progress(transfer_id, stream, "")
        if task := self._loading_tasks.pop(transfer_id, None):
            task.cancel()

    def handle_window_update(self, size_bytes: int) -> None:
        if not 0 < size_bytes <= self._window.in_flight_bytes:
            raise FrameError("it acknowledged more bytes than were sent")
        self._window.acknowledge_bytes(size_bytes)
        self._wakeup.set()

    async def _add_shared_stream(
        self, request: TransferRequest, attempt: Attempt, name: str
    ) -> None:
        try:
            manifest = await self._staging_area.load_shared_inputs(attempt.subjob.step.job, name)
            chunks = iter_requested_chunks(request, manifest, self._window.get_chunk_size)
        except GridtuiError as error:
            chunks = iter([_build_error_chunk(request, error)])
        del self._loading_tasks[request.transfer_id]
        self._add_stream(request, _InputStream(chunks, attempt, is_shared=True))

    def _iter_subjob_input_chunks(
        self, request: TransferRequest, source: str, name: str
    ) -> Iterator[FileChunk]:
        try:
            manifest = build_input_manifest(source, name, self._staging_area.state_path)
        except GridtuiError as error:
            yield _build_error_chunk(request, error)
        else:
            yield from iter_requested_chunks(request, manifest, self._window.get_chunk_size)

    def _add_stream(self, request: TransferRequest, stream: _InputStream) -> None:
        self._streams[request.transfer_id] = stream
        self._wakeup.set()

    async def run_send_loop(self) -> None:
        """Send chunks whenever the flow control window has space, until cancelled."""
        try:
            while True:
                self._wakeup.clear()
                if self._streams and self._window.available_bytes > 0:
                    await self._send_chunks()
                else:
                    await self._wakeup.wait()
        finally:
            for transfer_id in [*self._streams, *self._loading_tasks]:
                self.abort_transfer(transfer_id)

    async def _send_chunks(self) -> None:
        """Read and send one batch of chunks, round-robin across the streams."""
        max_bytes = min(self._window.available_bytes, _MAX_READ_BATCH_BYTES)
        streams = list(self._streams.values())
        for stream, chunk in await run_in_transfer_pool(_read_chunks, streams, max_bytes):
            transfer_id = chunk.transfer_id
            if self._streams.get(transfer_id) is not stream:
                continue
            self._window.in_flight_bytes += get_chunk_cost_bytes(chunk)
            self._connection.pending_messages.append(chunk)
            # The stream goes last, so that a small transfer does not wait for a large one.
            self._streams[transfer_id] = self._streams.pop(transfer_id)
            if is_last_chunk(chunk):
                self.abort_transfer(transfer_id)
            else:
                name, offset = chunk.segments[-1][0], get_chunk_end_offset(chunk)
                text = format_transfer_progress("sending", name, offset, chunk.stream_length)
                self._report_progress(transfer_id, stream, text)
        self._connection.send_messages()

    def _report_progress(self, transfer_id: str, stream: _InputStream, text: str) -> None:
        attempts, job = [stream.attempt], stream.attempt.subjob.step.job
        if stream.is_shared:
            attempts = [
                attempt
                for attempt in self._node.attempts
                if attempt.subjob.step.job is job and attempt.subjob.state is SubjobState.PREPARING
            ]
        self._staging_area.report_progress((self, transfer_id), attempts, text)


def _read_chunks(
    streams: list[_InputStream], max_bytes: int
) -> list[tuple[_InputStream, FileChunk]]:
    """Read chunks from `streams` in turn, until they total `max_bytes`. This may block."""
    chunks = []
    for stream in streams:
        chunk = next(stream.chunks)
        chunks.append((stream, chunk))
        max_bytes -= get_chunk_cost_bytes(chunk)
        if max_bytes <= 0:
            break
        if not is_last_chunk(chunk):
            streams.append(stream)
    return chunks


def _build_error_chunk(request: TransferRequest, error: GridtuiError) -> FileChunk:
    return FileChunk(request.transfer_id, request.request_serial, "", 0, 0, [], str(error), b"")
