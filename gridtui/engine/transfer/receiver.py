"""Receives one node's results, and confirms each commit so that its runner deletes its copies."""

import asyncio
import re
from dataclasses import dataclass

from gridtui.core.events import EventKind
from gridtui.core.model import Attempt, Blockage, Node
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import run_in_transfer_pool
from gridtui.engine.message_validation import MAX_TEXT_LENGTH
from gridtui.engine.runner_connection import RunnerConnection
from gridtui.engine.transfer.result_download import ResultDownload, commit_downloads
from gridtui.engine.transfer.staging import StagingArea
from gridtui.formats.text import format_transfer_progress
from gridtui.runner.shared.chunks import MAX_WINDOW_BYTES, InvalidChunkError, get_chunk_cost_bytes
from gridtui.runner.shared.filesystem import is_disk_full_error
from gridtui.runner.shared.framing import FrameError
from gridtui.runner.shared.protocol import (
    FileChunk,
    ResultsCommitted,
    ResultsReady,
    TransferAbort,
    TransferRequest,
    WindowUpdate,
)

_DISK_FULL_RETRY_SECONDS = 1.0
_MAX_QUEUED_BYTES = MAX_WINDOW_BYTES + 2**20
_MAX_QUEUED_MESSAGES = 100_000
_ATTEMPT_ID_PATTERN = re.compile(r"[0-9]{1,18}")

type _ResultMessage = FileChunk | ResultsReady


@dataclass(eq=False)
class _ResultTransfer:
    """The state of one attempt's download on this connection."""

    attempt: Attempt
    download: ResultDownload
    request_serial: int = 0
    """Chunks with another serial were already in flight at the last request, and are dropped."""
    is_disk_full_reported: bool = False
    blocked_offset: int = 0
    """The offset in the stream at which the disk was last full."""


class ResultReceiver:
    """Queues one connection's result messages, writes them in a thread, and replies to them."""

    def __init__(self, staging_area: StagingArea, node: Node, connection: RunnerConnection) -> None:
        self._staging_area = staging_area
        self._scheduler = staging_area.scheduler
        self._node = node
        self._connection = connection
        self._transfers: dict[str, _ResultTransfer] = {}
        self._queued_messages: list[_ResultMessage] = []
        self._queued_bytes = 0
        self._wakeup = asyncio.Event()

    def enqueue_message(self, message: _ResultMessage) -> None:
        """Queue `message` for the receive loop. Raise FrameError on a protocol violation."""
        self._queued_bytes += _get_cost_bytes(message)
        if (
            self._queued_bytes > _MAX_QUEUED_BYTES
            or len(self._queued_messages) > _MAX_QUEUED_MESSAGES
        ):
            raise FrameError("it exceeded the flow-control window")
        if not _ATTEMPT_ID_PATTERN.fullmatch(message.transfer_id):
            raise FrameError("it sent results with an invalid attempt id")
        self._queued_messages.append(message)
        self._wakeup.set()

    async def run_receive_loop(self) -> None:
        """Write queued messages to disk in batches, and acknowledge them to the runner."""
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            messages, self._queued_messages = self._queued_messages, []
            batch = [
                (transfer, message)
                for message in messages
                if (transfer := self._find_transfer(message))
            ]
            try:
                outcomes = await run_in_transfer_pool(_write_messages, batch)
            except InvalidChunkError as error:
                self._connection.close_for_protocol_error(error)
                return
            for transfer, (message, write_error) in outcomes.items():
                self._queue_reply(transfer, message, write_error)
            if written_bytes := sum(map(_get_cost_bytes, messages)):
                self._queued_bytes -= written_bytes
                self._connection.pending_messages.append(WindowUpdate(written_bytes))
            self._connection.send_messages()

    def _find_transfer(self, message: _ResultMessage) -> _ResultTransfer | None:
        """Return the transfer of `message`, or None if the message is stale."""
        transfer_id = message.transfer_id
        attempt = self._scheduler.state.live_attempts.get(int(transfer_id))
        if attempt is None or attempt.node_name != self._node.name:
            self._transfers.pop(transfer_id, None)
            reply = ResultsCommitted(int(transfer_id), "The subjob was given up")
            self._connection.pending_messages.append(reply)
            return None
        if transfer_id not in self._transfers:
            self._transfers = {
                key: transfer
                for key, transfer in self._transfers.items()
                if transfer.attempt.ended_at is None
            }
            download = self._staging_area.get_or_create_download(attempt)
            self._transfers[transfer_id] = _ResultTransfer(attempt, download)
        transfer = self._transfers[transfer_id]
        is_stale = (
            isinstance(message, FileChunk) and message.request_serial != transfer.request_serial
        )
        return None if is_stale else transfer

    def _queue_reply(
        self, transfer: _ResultTransfer, message: _ResultMessage, error: OSError | None
    ) -> None:
        """Reply to the last `message` that was written for `transfer`, and report the progress."""
        attempt, download = transfer.attempt, transfer.download
        writer, replies, progress = download.writer, self._connection.pending_messages, ""
        error_message = message.error_message if isinstance(message, FileChunk) else ""
        if error:
            error_message = f"{download.current_file_path}: {error.strerror}"
        if error and is_disk_full_error(error) and not attempt.stop_intent:
            transfer.blocked_offset = writer.offset
            blockage = Blockage(
                f"A result cannot be written: {error_message}",
                "It stays on its node until there is free space",
            )
            self._scheduler.handle_attempts_blocked(get_engine_time(), [attempt], blockage)
            progress = blockage.format_sentences()
            self._pause_for_full_disk(transfer, progress)
        elif download.is_committed or error_message:
            transfer.request_serial += 1
            error_message = "" if download.is_committed else error_message[:MAX_TEXT_LENGTH]
            replies.append(ResultsCommitted(attempt.id, error_message))
        elif isinstance(message, ResultsReady):
            transfer.request_serial += 1
            replies.append(
                TransferRequest(
                    message.transfer_id,
                    transfer.request_serial,
                    writer.manifest_digest,
                    writer.offset,
                )
            )
            return
        else:
            name = writer.current_relative_path.partition("/")[2] or "the output"
            progress = format_transfer_progress(
                "fetching", name, writer.offset, message.stream_length
            )
        if attempt.blockage and not error and writer.offset > transfer.blocked_offset:
            self._scheduler.handle_attempts_blocked(get_engine_time(), [attempt], None)
        self._staging_area.report_progress(
            attempt.id, [attempt], progress, is_immediate=bool(error)
        )

    def _pause_for_full_disk(self, transfer: _ResultTransfer, text: str) -> None:
        """Abort `transfer` and schedule a retry. `text` is recorded as an event once."""
        subjob, transfer_id = transfer.attempt.subjob, str(transfer.attempt.id)
        transfer.request_serial += 1
        self._connection.pending_messages.append(TransferAbort(transfer_id))
        if not transfer.is_disk_full_reported:
            transfer.is_disk_full_reported = True
            self._scheduler.record_event(
                get_engine_time(), EventKind.FILE, subjob.step.job, subjob.id, text
            )
        asyncio.get_running_loop().call_later(
            _DISK_FULL_RETRY_SECONDS, self._retry_transfer, transfer_id
        )

    def _retry_transfer(self, transfer_id: str) -> None:
        self._queued_messages.append(ResultsReady(transfer_id))
        self._wakeup.set()


def _get_cost_bytes(message: _ResultMessage) -> int:
    return get_chunk_cost_bytes(message) if isinstance(message, FileChunk) else 0


def _write_messages(
    batch: list[tuple[_ResultTransfer, _ResultMessage]],
) -> dict[_ResultTransfer, tuple[_ResultMessage, OSError | None]]:
    """Write chunks and commit complete downloads. Return each transfer's last message and error."""
    outcomes: dict[_ResultTransfer, tuple[_ResultMessage, OSError | None]] = {}
    for transfer, message in batch:
        if transfer in outcomes and outcomes[transfer][1]:
            continue
        outcomes[transfer] = message, None
        try:
            if isinstance(message, ResultsReady):
                transfer.download.resume_from_checkpoint()
            elif not message.error_message:
                transfer.download.write_chunk(message)
        except OSError as error:
            outcomes[transfer] = message, error
    complete = {
        transfer.download: transfer
        for transfer in outcomes
        if transfer.download.checkpoint.is_complete and not transfer.download.is_committed
    }
    for download, commit_error in commit_downloads(list(complete)).items():
        transfer = complete[download]
        outcomes[transfer] = outcomes[transfer][0], commit_error
    return outcomes
