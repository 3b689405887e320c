"""Multiplexes the workers' file transfers over one connection to the engine.

The engine sees one peer, with one flow control window in each direction. This module is loaded only
when a job sends or fetches files.
"""

from collections import deque
from typing import Any, Dict, List, NamedTuple, Tuple

from ..shared.chunks import FlowControlWindow, get_chunk_cost_bytes, is_last_chunk
from ..shared.protocol import FileChunk, TransferAbort, TransferRequest, WindowUpdate
from ..transport import SEND_BUFFER_LIMIT_BYTES, Outbox


class _Download(NamedTuple):
    """A worker's request for inputs."""

    channel: Outbox
    request: TransferRequest
    engine_serial: int  # replaces the request's serial, which is unique only within its worker


class TransferRelay:
    """The transfers of one connection to the engine. A worker is identified by its channel."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._last_serial = 0
        # The engine serves one request for a transfer id at a time, so the others wait.
        self._downloads_by_transfer_id: Dict[str, List[_Download]] = {}
        self._unacknowledged_bytes: Dict[Outbox, int] = {}
        self._upload_window = FlowControlWindow()
        self._upload_chunks: "deque[Tuple[Outbox, FileChunk]]" = deque()

    def handle_worker_message(self, channel: Outbox, message: Any) -> None:
        """Pass on a transfer message from the worker on `channel`."""
        if isinstance(message, FileChunk):
            self._upload_chunks.append((channel, message))
        elif isinstance(message, TransferRequest):
            self._last_serial += 1
            downloads = self._downloads_by_transfer_id.setdefault(message.transfer_id, [])
            downloads.append(_Download(channel, message, self._last_serial))
            if len(downloads) == 1:
                self._request_next_download(message.transfer_id)
        elif isinstance(message, TransferAbort):
            self._abort_download(channel, message.transfer_id)
        else:
            if isinstance(message, WindowUpdate):
                self._unacknowledged_bytes[channel] -= message.size_bytes
            self._outbox.queue_message(message)

    def handle_input_chunk(self, chunk: FileChunk) -> None:
        """Pass the engine's `chunk` to the worker that requested it, or else acknowledge it."""
        cost_bytes = get_chunk_cost_bytes(chunk)
        downloads = self._downloads_by_transfer_id.get(chunk.transfer_id)
        if not downloads or downloads[0].engine_serial != chunk.request_serial:
            self._outbox.queue_message(WindowUpdate(cost_bytes))
            return
        channel, request, _ = downloads[0]
        channel.queue_message(chunk._replace(request_serial=request.request_serial))
        self._unacknowledged_bytes[channel] = (
            self._unacknowledged_bytes.get(channel, 0) + cost_bytes
        )
        if is_last_chunk(chunk):
            del downloads[0]
            self._request_next_download(chunk.transfer_id)

    def handle_window_update(self, update: WindowUpdate) -> None:
        """Free the part of the upload window that the engine acknowledges."""
        self._upload_window.acknowledge_bytes(update.size_bytes)

    def detach_worker(self, channel: Outbox) -> None:
        """Abort the transfers of a blocked or dead worker, and free its share of the window."""
        for transfer_id in list(self._downloads_by_transfer_id):
            self._abort_download(channel, transfer_id)
        size_bytes = self._unacknowledged_bytes.pop(channel, 0)
        if size_bytes:
            self._outbox.queue_message(WindowUpdate(size_bytes))
        self._upload_chunks = deque(item for item in self._upload_chunks if item[0] is not channel)

    @property
    def can_send(self) -> bool:
        """Whether a chunk is waiting and the upload window has space."""
        return bool(self._upload_chunks) and self._upload_window.available_bytes > 0

    def send_chunks(self) -> None:
        """Queue waiting chunks for the engine, about one full chunk at a time."""
        queued_bytes = len(self._outbox.send_buffer)
        while self.can_send and queued_bytes < SEND_BUFFER_LIMIT_BYTES:
            channel, chunk = self._upload_chunks.popleft()
            cost_bytes = get_chunk_cost_bytes(chunk)
            queued_bytes += cost_bytes
            self._upload_window.in_flight_bytes += cost_bytes
            self._outbox.queue_message(chunk)
            channel.queue_message(WindowUpdate(cost_bytes))

    def _request_next_download(self, transfer_id: str) -> None:
        downloads = self._downloads_by_transfer_id[transfer_id]
        if downloads:
            _, request, serial = downloads[0]
            self._outbox.queue_message(request._replace(request_serial=serial))
        else:
            del self._downloads_by_transfer_id[transfer_id]

    def _abort_download(self, channel: Outbox, transfer_id: str) -> None:
        downloads = self._downloads_by_transfer_id.get(transfer_id, [])
        is_active = bool(downloads) and downloads[0].channel is channel
        downloads[:] = [download for download in downloads if download.channel is not channel]
        if is_active:
            self._outbox.queue_message(TransferAbort(transfer_id))
            self._request_next_download(transfer_id)
