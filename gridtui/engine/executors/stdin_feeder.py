"""Supplies attempts with standard input: from a file, or from the client that waits for them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from gridtui.core.model import Attempt
from gridtui.core.plan import StdinPlan, StdinSource
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_transfer_pool, wait_for_event
from gridtui.engine.executors.base import Executor
from gridtui.engine.transfer.file_parts import find_part_ranges, read_joined_ranges
from gridtui.engine.transfer.stdin_files import is_locked_by_client
from gridtui.errors import GridtuiError
from gridtui.protocol.flow_control import MAX_SPOOLED_STDIN_BYTES, AdaptiveWindow, WindowBudget
from gridtui.runner.shared.filesystem import format_path_error, open_regular_file
from gridtui.runner.shared.protocol import (
    StdinWriteRequest,
    StdinWriteResponse,
    StreamTrace,
)
from gridtui.runner.shared.stdin_chunks import StdinChunkKind

_RETRY_SECONDS = 0.5
_FULL_SPOOL_POLL_SECONDS = 0.02
_ABANDONED_MESSAGE = (
    b"Its standard input is incomplete, because the gridtui command that passed it on has exited"
)
_ALREADY_CONSUMED_MESSAGE = (
    b"An earlier attempt read the piped input. Use --stdin - to store the input for each attempt"
)


class StdinFeeder:
    """Runs a task for each live attempt that has a spool directory for its standard input."""

    def __init__(self, scheduler: Scheduler, get_executor: Callable[[Attempt], Executor]) -> None:
        self._scheduler = scheduler
        self._get_executor = get_executor
        self._directories: dict[Attempt, str] = {}
        self._directory_added = asyncio.Event()
        self._window_budget = WindowBudget()

    def handle_stream_trace(self, attempt: Attempt, trace: StreamTrace) -> None:
        """Record whether `attempt` has read piped input, and supply it if it has a new spool."""
        if trace.stdin_consumed_bytes:
            self._scheduler.handle_stdin_consumed(get_engine_time(), attempt)
        plan = attempt.subjob.step.plan.stdin
        if plan and trace.stdin_directory and attempt not in self._directories:
            self._directories[attempt] = trace.stdin_directory
            create_background_task(self._supply_attempt(attempt, plan))
            self._directory_added.set()
            self._directory_added.clear()

    def has_spool(self, attempt: Attempt | None) -> bool:
        return attempt in self._directories

    async def wait_for_new_spool(self, timeout_seconds: float) -> None:
        """Return when any attempt starts to accept input, or after `timeout_seconds`."""
        await wait_for_event(timeout_seconds, self._directory_added)

    async def write_chunk(
        self, attempt: Attempt, offset: int, kind: StdinChunkKind, data: bytes = b""
    ) -> StdinWriteResponse | None:
        """Add a chunk to the spool of `attempt`. Return None if that has to be repeated."""
        if directory := self._directories.get(attempt):
            request = StdinWriteRequest(0, directory, offset, kind, data)
            with contextlib.suppress(GridtuiError):
                response = await self._get_executor(attempt).write_stdin(attempt, request)
                if response.consumed_bytes and attempt.ended_at is None:
                    self._scheduler.handle_stdin_consumed(get_engine_time(), attempt)
                return None if response.error_message else response
        return None

    async def _supply_attempt(self, attempt: Attempt, plan: StdinPlan) -> None:
        try:
            if not plan.is_forwarded:
                await self._send_file(attempt, plan)
            elif attempt.subjob.step.job.status.stdin_attempt_number not in (0, attempt.number):
                await self._deliver_chunk(attempt, StdinChunkKind.ERROR, _ALREADY_CONSUMED_MESSAGE)
            else:
                await self._report_client_exit(attempt, plan)
        finally:
            del self._directories[attempt]

    async def _report_client_exit(self, attempt: Attempt, plan: StdinPlan) -> None:
        """End the input of `attempt` when its client exits, so that it does not wait forever."""
        while attempt.ended_at is None and is_locked_by_client(Path(plan.path)):
            await asyncio.sleep(_RETRY_SECONDS)
        if plan.source is StdinSource.TERMINAL:
            await self._deliver_chunk(attempt, StdinChunkKind.HANGUP)
        else:
            await self._deliver_chunk(attempt, StdinChunkKind.ABANDONED, _ABANDONED_MESSAGE)

    async def _send_file(self, attempt: Attempt, plan: StdinPlan) -> None:
        """Send the file of `plan` and an END chunk, or an ERROR chunk if it cannot be read."""
        try:
            fd, status = await run_in_transfer_pool(open_regular_file, plan.path)
            try:
                ranges = [range(status.st_size)]
                if split := attempt.subjob.step.plan.split:
                    ranges = await run_in_transfer_pool(
                        find_part_ranges, fd, status.st_size, split, attempt.subjob.index
                    )
                await self._send_ranges(attempt, fd, ranges)
                final_status = await run_in_transfer_pool(os.fstat, fd)
            finally:
                os.close(fd)
            expected_signature = plan.signature or (status.st_size, status.st_mtime_ns)
            if (final_status.st_size, final_status.st_mtime_ns) != expected_signature:
                raise OSError("It has changed")
        except OSError as error:
            cause = format_path_error(plan.path, error)
            message = f"Its standard input was not sent: {cause}. Rerun it with --stdin"
            await self._deliver_chunk(attempt, StdinChunkKind.ERROR, os.fsencode(message))
        else:
            await self._deliver_chunk(attempt, StdinChunkKind.END, offset=sum(map(len, ranges)))

    async def _send_ranges(self, attempt: Attempt, fd: int, ranges: list[range]) -> None:
        """Send the byte `ranges` of `fd`. After a failure, resume at the spool's offset."""
        size_bytes = sum(map(len, ranges))
        window = AdaptiveWindow()

        async def send_chunk(offset: int, length: int) -> StdinWriteResponse | None:
            requested_at = time.monotonic()
            data = await run_in_transfer_pool(read_joined_ranges, fd, ranges, offset, length)
            response = await self.write_chunk(attempt, offset, StdinChunkKind.DATA, data)
            window.record_response(length, requested_at)
            return response

        offset = 0
        progress = None
        while offset < size_bytes and attempt.ended_at is None:
            progress = progress or await self.write_chunk(attempt, 0, StdinChunkKind.DATA)
            if progress is None:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            offset = max(offset, progress.written_bytes)
            max_offset = min(size_bytes, progress.written_bytes + MAX_SPOOLED_STDIN_BYTES)
            if offset >= max_offset:
                progress = None
                await asyncio.sleep(_FULL_SPOOL_POLL_SECONDS)
                continue
            with self._window_budget.reserve_bytes(window.size_bytes) as reserved_bytes:
                end_offset = min(max_offset, offset + reserved_bytes)
                length = window.chunk_bytes
                starts = range(offset, end_offset, length)
                sends = (send_chunk(start, min(length, end_offset - start)) for start in starts)
                responses = await asyncio.gather(*sends)
            progress = responses[-1] if all(responses) else None
            if progress:
                offset = end_offset
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _deliver_chunk(
        self, attempt: Attempt, kind: StdinChunkKind, data: bytes = b"", offset: int = 0
    ) -> None:
        """Repeat a write until it is accepted, or `attempt` has ended."""
        while attempt.ended_at is None and not await self.write_chunk(attempt, offset, kind, data):
            await asyncio.sleep(_RETRY_SECONDS)
