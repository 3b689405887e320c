"""Finds where one stream of an attempt's output is, and reads it from there."""

import copy
import os
from typing import Self

from gridtui.core.model import Attempt
from gridtui.core.selection import resolve_subjob
from gridtui.core.states import TERMINAL_STATES, SubjobState
from gridtui.engine.concurrency import run_in_batch_pool
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import current_caller
from gridtui.engine.server.query_handlers import AttemptLookupResult, find_attempt
from gridtui.errors import InvalidInputError, NodeUnreachableError, OutputUnavailableError
from gridtui.protocol.requests import OutputStream
from gridtui.protocol.responses import OutputChunk
from gridtui.runner.shared.file_read import build_read_response
from gridtui.runner.shared.filesystem import encode_utf8
from gridtui.runner.shared.protocol import (
    MAX_READ_BYTES,
    AttemptTrace,
    FileReadRequest,
    FileReadResponse,
    ScannedFile,
)


class OutputFile:
    """One stream of one attempt, as it was located when this object was created."""

    def __init__(
        self,
        engine: Engine,
        target_id: str,
        attempt_number: int | None,
        stream: OutputStream,
        errors_by_node: dict[str, str],
    ) -> None:
        """Locate `stream`, or raise InvalidInputError.

        The files of one request share `errors_by_node`, so that an unreachable node is tried once.
        """
        self.target_id = target_id
        self._engine = engine
        self._errors_by_node = errors_by_node
        subjob = self._subjob = resolve_subjob(target_id, engine.find_job)
        lookup = AttemptLookupResult(None)
        if (attempt_number or 0) <= subjob.attempt_count:
            lookup = find_attempt(engine, subjob, attempt_number)
        attempt = self._attempt = lookup.attempt
        self._trace = lookup.trace
        self._is_live = attempt.ended_at is None if attempt else subjob.state not in TERMINAL_STATES
        self._is_fetched = bool(lookup.history_record and lookup.history_record.is_fetched)
        self._range = self._locate_stream(stream)

    def select_stream(self, stream: OutputStream) -> Self:
        """Return another stream of the same attempt, without a second query of the store."""
        file = copy.copy(self)
        file._range = self._locate_stream(stream)
        return file

    def _locate_stream(self, stream: OutputStream) -> ScannedFile:
        output_path, streams = self._trace.output_path, self._trace.streams
        if stream is OutputStream.OUT_FILE:
            return ScannedFile(output_path)
        if not (streams and streams.is_stderr_separate):
            if output_path:
                raise InvalidInputError(
                    f"The standard output and error of {self._subjob.id} are mixed in one file.",
                    "To keep them apart, set err, as in --err '$out.err'.",
                )
            return ScannedFile("")
        if stream is OutputStream.STDOUT:
            size_path = streams.stdout_size_path if self._is_live else ""
            return ScannedFile(output_path, 0, streams.stdout_size_bytes, size_path)
        if streams.stdout_size_bytes is None:
            return ScannedFile(streams.error_path)
        return ScannedFile(output_path, streams.stdout_size_bytes)

    async def read_chunk(self, offset: int, max_bytes: int) -> OutputChunk:
        """Read up to `max_bytes` at `offset` of the stream, or raise OutputUnavailableError."""
        attempt = self._attempt
        empty_chunk = OutputChunk(
            data=b"",
            offset=0,
            file_size_bytes=0,
            inode=0,
            attempt_number=attempt.number if attempt else 0,
            is_live=self._is_live,
        )
        if attempt is None or not self._range.path:
            return empty_chunk
        request = FileReadRequest(
            request_id=0,
            path=self._range.path,
            offset=offset,
            length_bytes=min(max_bytes, MAX_READ_BYTES),
            start_offset=self._range.start_offset,
            end_offset=self._range.end_offset,
            end_offset_path=self._range.end_offset_path,
            follows_symlink=current_caller.get().is_owner,
        )
        response = await self._read_file(attempt, request)
        if response.error_message and self.may_be_absent:
            return empty_chunk
        self.check_read_result(response.error_message, response.inode)
        return OutputChunk(
            data=response.data,
            offset=response.offset,
            file_size_bytes=response.file_size_bytes,
            inode=attempt.id if self._can_move else response.inode,
            attempt_number=attempt.number,
            is_live=self._is_live,
        )

    @property
    def _can_move(self) -> bool:
        """Whether a fetch, or appending standard error, moves the stream to another file."""
        is_batch = self._attempt and self._attempt.is_batch
        is_staged = self._subjob.step.plan.stages_files and not is_batch
        return is_staged or bool(self._trace.streams and self._trace.streams.is_stderr_appended)

    @property
    def may_be_absent(self) -> bool:
        """Whether the file may be moving, or too new for a shared file system to show it."""
        return self._is_live and (self._can_move or bool(self._attempt and self._attempt.is_batch))

    def check_read_result(self, error_message: str, inode: int) -> None:
        """Raise OutputUnavailableError if a read failed, or the caller may not see its data."""
        if error_message:
            location = "" if self._is_fetched else f" on {self._subjob.node_name}"
            raise OutputUnavailableError(f"The output cannot be read{location}: {error_message}")
        if not current_caller.get().is_owner and inode != self._get_original_inode():
            raise OutputUnavailableError(
                f"Only the engine's owner may read {self._range.path}, as it is not known to be "
                f"the file that {self._subjob.id} created."
            )

    def get_scan_range(self) -> ScannedFile | None:
        """Return the stream's range, or None if it has none. Raise if that is not known."""
        if self._range.path:
            if current_caller.get().is_owner:
                return self._range
            # A search's duration and errors would reveal the content of a substituted file.
            return self._range._replace(required_inode=self._get_original_inode() or 0)
        subjob, attempt = self._subjob, self._attempt
        is_latest = attempt and attempt.number == subjob.attempt_count
        is_unreachable = subjob.state in (SubjobState.UNKNOWN, SubjobState.LOST)
        if is_latest and is_unreachable and not self._trace.started_at:
            raise OutputUnavailableError(f"The output's path is not known: {subjob.reason}")
        return None

    async def select_reading_node(self) -> str | None:
        """Return the node on which to read the file, or None to read it on this host."""
        attempt = self._attempt
        if attempt is None or attempt.is_batch or self._is_fetched:
            return None
        node = self._engine.state.nodes.get(attempt.node_name)
        return None if node and node.is_down and await self.is_file_shared() else attempt.node_name

    def _get_original_inode(self) -> int | None:
        """Return the inode that the stream's file had when it was created, if it was recorded."""
        trace = self._trace
        if trace.streams and self._range.path == trace.streams.error_path:
            return trace.streams.error_inode or None
        return trace.output_identity[0] if trace.output_identity else None

    async def _read_file(self, attempt: Attempt, request: FileReadRequest) -> FileReadResponse:
        """Read from the attempt's executor or, if its node is down, from a shared file system."""
        if not attempt.is_batch and await self.select_reading_node() is None:
            return await run_in_batch_pool(build_read_response, request)
        try:
            if attempt.node_name in self._errors_by_node:
                raise NodeUnreachableError(self._errors_by_node[attempt.node_name])
            return await self._engine.get_executor(attempt).read_output(attempt, request)
        except NodeUnreachableError as error:
            self._errors_by_node[attempt.node_name] = error.message
            if not await self.is_file_shared():
                raise
        return await run_in_batch_pool(build_read_response, request)

    async def is_file_shared(self) -> bool:
        return await run_in_batch_pool(is_same_file_here, self._trace, self._range.path)


def is_same_file_here(trace: AttemptTrace, path: str) -> bool:
    """Return whether `path`, a file of the attempt with `trace`, is the same file on this host.

    A shared file has the same inode number everywhere, and a leftover file that happens to have it
    is older than the attempt. That proof for the output file extends to its directory's files.
    """
    if not trace.output_identity or os.path.dirname(path) != os.path.dirname(trace.output_path):
        return False
    inode, created_at_ns = trace.output_identity
    try:
        status = os.stat(encode_utf8(trace.output_path))
    except OSError, ValueError:
        return False
    return status.st_ino == inode and status.st_mtime_ns >= created_at_ns
