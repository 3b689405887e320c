"""Reads or searches many outputs, with many files in each request and all nodes in parallel."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from itertools import batched, islice

from gridtui.core.model import ENGINE_HOST_NODE_NAME
from gridtui.engine.concurrency import run_in_batch_pool
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import current_caller
from gridtui.engine.server.output_files import OutputFile
from gridtui.errors import (
    GridtuiError,
    InvalidInputError,
    NodeUnreachableError,
    OutputUnavailableError,
)
from gridtui.protocol.flow_control import AdaptiveWindow
from gridtui.protocol.requests import OutputFilter, ScanOutputsRequest
from gridtui.protocol.responses import OutputPage, OutputSegment
from gridtui.runner.shared.file_scan import build_scan_response
from gridtui.runner.shared.protocol import (
    FileScanRequest,
    FileScanResponse,
    ScannedFile,
    ScanResult,
)

_OUTPUTS_PER_ROUND = 8192
_FILES_PER_REQUEST = 1024
_SCANNERS_PER_NODE = 2  # so that one response is in transit while the next is requested
_OUTPUTS_PER_YIELD = 256
_MAX_REQUESTED_BYTES = 8 * 2**20  # by all nodes together
_MIN_REQUEST_BYTES = 16 * 1024
_PAGE_BYTES = 256 * 1024

type _Segment = tuple[OutputSegment, bytes]


@dataclass(slots=True)
class _Scan:
    """The progress in one file."""

    index: int
    file: OutputFile
    remaining_range: ScannedFile
    inode: int | None = None


async def handle_scan_outputs(
    engine: Engine, request: ScanOutputsRequest
) -> AsyncGenerator[OutputPage]:
    """Yield the segments of each output in order. The last of each has `is_last`."""
    errors_by_node: dict[str, str] = {}
    file: OutputFile | None = None
    for indexes in batched(range(len(request.outputs)), _OUTPUTS_PER_ROUND, strict=False):
        scanners = defaultdict[tuple[str | None, int], _NodeScanner](
            lambda: _NodeScanner(engine, request.filter, errors_by_node)
        )
        file_counts = Counter[str | None]()
        sources: list[_NodeScanner | OutputSegment] = []
        for index in indexes:
            if index % _OUTPUTS_PER_YIELD == 0:
                await asyncio.sleep(0)
            target_id, stream = request.outputs[index]
            try:
                if file and file.target_id == target_id:
                    file = file.select_stream(stream)
                else:
                    number = request.attempt_number
                    file = OutputFile(
                        engine, target_id, number, stream=stream, errors_by_node=errors_by_node
                    )
                if file_range := file.get_scan_range():
                    node_name = await file.select_reading_node()
                    file_counts[node_name] += 1
                    scanner = scanners[node_name, file_counts[node_name] % _SCANNERS_PER_NODE]
                    scanner.scans.append(_Scan(index, file, file_range))
                    sources.append(scanner)
                else:
                    sources.append(OutputSegment(index))
            except GridtuiError as error:
                sources.append(OutputSegment(index, error_message=str(error)))
        max_bytes = max(_MIN_REQUEST_BYTES, _MAX_REQUESTED_BYTES // (len(scanners) or 1))
        tasks = [
            asyncio.create_task(scanner.scan_files(node_name, max_bytes))
            for (node_name, _), scanner in scanners.items()
        ]
        try:
            async for page in _merge_segments(sources):
                yield page
        finally:
            for task in tasks:
                task.cancel()


async def _merge_segments(
    sources: list[_NodeScanner | OutputSegment],
) -> AsyncGenerator[OutputPage]:
    """Yield pages with all segments of each source's next output. None waits for a node."""
    segments: list[OutputSegment] = []
    parts: list[bytes] = []
    size_bytes = 0
    for source in sources:
        is_last = False
        while not is_last:
            is_pending = isinstance(source, _NodeScanner) and not source.has_ready_segment
            if segments and (is_pending or size_bytes >= _PAGE_BYTES):
                yield OutputPage(segments, b"".join(parts))
                segments = []
                parts = []
                size_bytes = 0
            if isinstance(source, _NodeScanner):
                segment, data = await source.take_segment()
                parts.append(data)
                size_bytes += len(data)
            else:
                segment = source
            segments.append(segment)
            is_last = segment.is_last
    yield OutputPage(segments, b"".join(parts))


class _NodeScanner:
    """Scans some files of one node in order, at most two responses ahead of the client."""

    def __init__(
        self, engine: Engine, output_filter: OutputFilter, errors_by_node: dict[str, str]
    ) -> None:
        self._executor = engine.node_executor
        self._filter = output_filter
        self._errors_by_node = errors_by_node
        self._window = AdaptiveWindow()
        self._responses = asyncio.Queue[list[_Segment] | Exception](maxsize=1)
        self._ready_segments: deque[_Segment] = deque()
        self.scans: deque[_Scan] = deque()

    @property
    def has_ready_segment(self) -> bool:
        return bool(self._ready_segments) or not self._responses.empty()

    async def take_segment(self) -> _Segment:
        """Return the next segment, or raise the error that ended the scan."""
        if not self._ready_segments:
            response = await self._responses.get()
            if isinstance(response, Exception):
                raise response
            self._ready_segments += response
        return self._ready_segments.popleft()

    async def scan_files(self, node_name: str | None, max_bytes: int) -> None:
        """Scan all of `scans` on `node_name`, or on this host if it is None."""
        try:
            while self.scans:
                if segments := await self._scan_next_files(node_name, max_bytes):
                    await self._responses.put(segments)
        except Exception as error:
            await self._responses.put(error)

    async def _scan_next_files(self, node_name: str | None, max_bytes: int) -> list[_Segment]:
        request = FileScanRequest(
            request_id=0,
            files=[scan.remaining_range for scan in islice(self.scans, _FILES_PER_REQUEST)],
            pattern=self._filter.pattern,
            stops_at_first_match=self._filter.stops_at_first_match,
            tail_line_count=self._filter.tail_line_count,
            max_bytes=min(max_bytes, self._window.size_bytes),
            follows_symlink=current_caller.get().is_owner,
        )
        requested_at = time.monotonic()
        try:
            response = await self._send_request(node_name, request)
        except NodeUnreachableError as error:
            if node_name:
                self._errors_by_node[node_name] = error.message
                # A shared file system may have the file, which must then be read in its order.
                if await self.scans[0].file.is_file_shared():
                    return await self._scan_shared_files(max_bytes)
            return self._fail_scans(1 if node_name else len(request.files), str(error))
        except OutputUnavailableError as error:
            return self._fail_scans(len(self.scans), str(error))
        self._window.record_response(len(response.data), requested_at)
        if response.pattern_error:
            raise InvalidInputError(f"The pattern cannot be used, as {response.pattern_error}.")
        if not 0 < len(response.results) <= len(request.files):
            message = response.error_message or f"{node_name} sent an invalid response."
            return self._fail_scans(len(request.files), message)
        return self._record_results(response)

    async def _scan_shared_files(self, max_bytes: int) -> list[_Segment]:
        """Scan, on this host, the next files of an unreachable node that are visible here."""
        shared_scans: deque[_Scan] = deque()
        while self.scans and await self.scans[0].file.is_file_shared():
            shared_scans.append(self.scans.popleft())
        other_scans, self.scans = self.scans, shared_scans
        await self.scan_files(None, max_bytes)
        self.scans = other_scans
        return []

    async def _send_request(
        self, node_name: str | None, request: FileScanRequest
    ) -> FileScanResponse:
        if node_name is None and request.pattern is None:
            return await run_in_batch_pool(build_scan_response, request)
        if node_name in self._errors_by_node:
            raise NodeUnreachableError(self._errors_by_node[node_name])
        # A search in a thread could not be interrupted, so this host's runner performs it.
        return await self._executor.scan_files(node_name or ENGINE_HOST_NODE_NAME, request)

    def _fail_scans(self, count: int, message: str) -> list[_Segment]:
        scans = (self.scans.popleft() for _ in range(count))
        return [(OutputSegment(scan.index, error_message=message), b"") for scan in scans]

    def _record_results(self, response: FileScanResponse) -> list[_Segment]:
        """Advance `scans` by the results of `response`, and return the segments to send."""
        segments: list[_Segment] = []
        offset = 0
        for result in response.results:
            # Neither this slice nor a page copies a response that is all from one file.
            data = response.data[offset : offset + result.data_bytes]
            offset += len(data)
            segment = _advance_scan(self.scans[0], result, len(data))
            if segment.is_last or data:
                segments.append((segment, data[: segment.data_bytes]))
            if not segment.is_last:
                break
            self.scans.popleft()
        return segments


def _advance_scan(scan: _Scan, result: ScanResult, data_bytes: int) -> OutputSegment:
    """Record `result` in `scan`, and return its segment."""
    previous_range = scan.remaining_range
    is_continued = previous_range.resume_offset is not None
    if result.error_message and scan.file.may_be_absent and not is_continued:
        return OutputSegment(scan.index)
    try:
        scan.file.check_read_result(result.error_message, result.inode)
    except OutputUnavailableError as error:
        return OutputSegment(scan.index, error_message=str(error))
    # Later requests keep the first size, so that the scan of a growing file ends.
    end_offset = previous_range.start_offset + result.size_bytes
    if is_continued and (result.inode, end_offset) != (scan.inode, previous_range.end_offset):
        message = f"{previous_range.path} was truncated or replaced while it was read."
        return OutputSegment(scan.index, error_message=message)
    scan.inode = result.inode
    scan.remaining_range = previous_range._replace(
        end_offset=end_offset, resume_offset=result.next_offset
    )
    return OutputSegment(
        index=scan.index,
        data_bytes=data_bytes,
        next_offset=result.next_offset,
        is_last=result.next_offset >= result.size_bytes,
    )
