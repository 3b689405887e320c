"""Downloads of inputs from the engine, and uploads of result files to it.

The receiver of a transfer chooses its start offset, so a transfer resumes after a reconnect. This
module is loaded only when a job sends or fetches files.
"""

import os
import shutil
import threading
from collections import OrderedDict
from typing import Any, Callable, Dict, Iterator, List, Optional, Set

from ..shared import chunks, protocol
from ..shared.chunks import ChunkWriter, FlowControlWindow, get_chunk_cost_bytes
from ..shared.filesystem import encode_utf8
from ..shared.manifests import Manifest
from ..shared.protocol import FileChunk, ResultsCommitted, TransferAbort, TransferRequest
from ..transport import SEND_BUFFER_LIMIT_BYTES, Outbox


class InputDownload:
    """The state of one transfer of input files from the engine."""

    def __init__(self, transfer_id: str, request_serial: int, writer: ChunkWriter) -> None:
        self.transfer_id = transfer_id
        self.request_serial = request_serial
        self.writer = writer
        self.mirror_writers: List[ChunkWriter] = []
        """Write more copies during the download, for the first attempts that need the files."""
        self.waiting_attempt_ids: Set[int] = set()
        self.read_error_message: Optional[str] = None  # the engine could not read a file
        self.write_error_message: Optional[str] = None  # the runner could not write a file
        self.is_disk_full = False

    @property
    def is_finished(self) -> bool:
        """Whether the download has completed or failed."""
        return bool(self.writer.is_complete or self.read_error_message or self.write_error_message)

    def write_chunk(self, chunk: FileChunk) -> None:
        """Write `chunk` to the download's directory and its mirrors, or record the error."""
        if chunk.error_message:
            self.read_error_message = chunk.error_message
        elif self.writer.offset and chunk.manifest_digest != self.writer.manifest_digest:
            path = self.writer.current_relative_path
            self.read_error_message = f"{path}: {chunks.FILE_MODIFIED_MESSAGE}"
        else:
            try:
                self.writer.write_chunk(chunk)
            except OSError as error:
                self.write_error_message = self.writer.format_error(error)
                self.is_disk_full = self.writer.is_disk_full(error)
            for writer in self.mirror_writers[:]:
                try:
                    writer.write_chunk(chunk)
                except OSError:
                    # Its attempt copies the files later, and reports errors.
                    self.mirror_writers.remove(writer)


class TransferManager:
    """Runs all file transfers between a runner and the engine, and caches jobs' shared inputs.

    It calls `resume_attempt` with the id of each attempt whose transfer has finished.
    """

    def __init__(
        self, cache_directory: str, outbox: Outbox, resume_attempt: Callable[[int], None]
    ) -> None:
        self._cache_directory = cache_directory
        self._outbox = outbox
        self._resume_attempt = resume_attempt
        self._last_request_serial = 0
        self._window = FlowControlWindow()
        # These four are keyed by transfer id.
        self._active_downloads: Dict[str, InputDownload] = {}
        self._shared_inputs: Dict[str, InputDownload] = {}
        self._offered_results: Dict[str, Manifest] = {}
        self._uploads: "OrderedDict[str, Iterator[FileChunk]]" = OrderedDict()
        self.commits_by_attempt_id: Dict[int, ResultsCommitted] = {}
        self._handlers: Dict[type, Callable[[Any], None]] = {
            FileChunk: self._handle_chunk,
            TransferRequest: self._handle_transfer_request,
            TransferAbort: self._handle_abort,
            ResultsCommitted: self._handle_results_committed,
            protocol.WindowUpdate: self._handle_window_update,
            protocol.RetainInputs: self._handle_retain_inputs,
        }

    def request_shared_inputs(self, transfer_id: str, umask: int) -> InputDownload:
        """Return the download of a job's shared inputs, which is cached until the job ends."""
        if transfer_id not in self._shared_inputs:
            directory = f"{self._cache_directory}/{os.urandom(8).hex()}"
            self._shared_inputs[transfer_id] = self.request_download(transfer_id, directory, umask)
        return self._shared_inputs[transfer_id]

    def request_download(self, transfer_id: str, directory: str, umask: int) -> InputDownload:
        """Start downloading the transfer `transfer_id` into `directory`."""
        self._last_request_serial += 1
        writer = ChunkWriter(directory, umask)
        download = InputDownload(transfer_id, self._last_request_serial, writer)
        self._active_downloads[transfer_id] = download
        self._send_transfer_request(download)
        return download

    def release_download(self, download: InputDownload, attempt_id: int) -> None:
        """Stop waiting for `download`, and abort it if it is incomplete and has no other waiter."""
        download.waiting_attempt_ids.discard(attempt_id)
        if not download.waiting_attempt_ids and not download.writer.is_complete:
            self._abort_download(download)

    def offer_results(self, attempt_id: int, manifest: Manifest, is_first_offer: bool) -> None:
        """Make an attempt's result files available to the engine.

        A first offer is uploaded without a request, because the engine cannot have a partial copy.
        """
        transfer_id = str(attempt_id)
        self._offered_results[transfer_id] = manifest
        if is_first_offer and self._outbox.transport:
            self._uploads[transfer_id] = chunks.iter_chunks(manifest, transfer_id)
        else:
            self._outbox.queue_message(protocol.ResultsReady(transfer_id))

    def withdraw_results(self, attempt_id: int) -> Optional[ResultsCommitted]:
        """End an attempt's upload, and return the engine's commit message if it has arrived."""
        self._offered_results.pop(str(attempt_id), None)
        self._uploads.pop(str(attempt_id), None)
        return self.commits_by_attempt_id.pop(attempt_id, None)

    def resume_transfers(self) -> None:
        """Repeat the request or offer of every unfinished transfer on a new connection."""
        self._uploads.clear()
        self._window = FlowControlWindow()
        for download in self._active_downloads.values():
            self._send_transfer_request(download)
        for transfer_id in self._offered_results:
            self._outbox.queue_message(protocol.ResultsReady(transfer_id))

    @property
    def offered_result_count(self) -> int:
        """The number of attempts that are waiting for the engine to commit their result files."""
        return len(self._offered_results)

    @property
    def can_send(self) -> bool:
        """Whether an upload is in progress and the flow control window has space."""
        return bool(self._uploads and self._outbox.transport) and self._window.available_bytes > 0

    def send_chunks(self) -> None:
        """Queue about one chunk's worth of data, round-robin so that small uploads do not wait."""
        queued_bytes = 0
        while (
            self.can_send
            and queued_bytes < chunks.CHUNK_SIZE_BYTES
            and len(self._outbox.send_buffer) < SEND_BUFFER_LIMIT_BYTES
        ):
            transfer_id, upload = self._uploads.popitem(last=False)
            chunk = next(upload, None)
            if chunk:
                self._uploads[transfer_id] = upload
                cost_bytes = get_chunk_cost_bytes(chunk)
                queued_bytes += cost_bytes
                self._window.in_flight_bytes += cost_bytes
                self._outbox.queue_message(chunk)

    def handle_message(self, message: object) -> None:
        """Dispatch a file transfer message from the engine to the handler for its type."""
        self._handlers[type(message)](message)

    def _handle_chunk(self, chunk: FileChunk) -> None:
        """Acknowledge and write `chunk`. When its download ends, resume the waiting attempts."""
        self._outbox.queue_message(protocol.WindowUpdate(get_chunk_cost_bytes(chunk)))
        download = self._active_downloads.get(chunk.transfer_id)
        if download is None or download.request_serial != chunk.request_serial:
            return
        download.write_chunk(chunk)
        if not download.is_finished:
            return
        if download.writer.is_complete:
            del self._active_downloads[chunk.transfer_id]
        else:
            self._abort_download(download)
        for attempt_id in download.waiting_attempt_ids:
            self._resume_attempt(attempt_id)

    def _handle_transfer_request(self, request: TransferRequest) -> None:
        manifest = self._offered_results.get(request.transfer_id)
        if manifest:
            self._uploads[request.transfer_id] = chunks.iter_requested_chunks(request, manifest)

    def _handle_abort(self, abort: TransferAbort) -> None:
        """Stop the upload that the engine aborted."""
        self._uploads.pop(abort.transfer_id, None)

    def _handle_results_committed(self, commit: ResultsCommitted) -> None:
        if str(commit.attempt_id) in self._offered_results:
            self.commits_by_attempt_id[commit.attempt_id] = commit
            self._resume_attempt(commit.attempt_id)

    def _handle_window_update(self, update: protocol.WindowUpdate) -> None:
        self._window.acknowledge_bytes(update.size_bytes)

    def _handle_retain_inputs(self, request: protocol.RetainInputs) -> None:
        for transfer_id, download in list(self._shared_inputs.items()):
            job_id = int(transfer_id.partition(".")[0])
            if job_id not in request.job_ids and download.writer.is_complete:
                self._remove_shared_inputs(transfer_id)

    def remove_input_cache(self) -> None:
        """Remove all cached inputs."""
        shutil.rmtree(encode_utf8(self._cache_directory), ignore_errors=True)

    def _send_transfer_request(self, download: InputDownload) -> None:
        request = TransferRequest(
            transfer_id=download.transfer_id,
            request_serial=download.request_serial,
            manifest_digest=download.writer.manifest_digest,
            offset=download.writer.offset,
        )
        self._outbox.queue_message(request)

    def _abort_download(self, download: InputDownload) -> None:
        if self._active_downloads.get(download.transfer_id) is download:
            del self._active_downloads[download.transfer_id]
            self._outbox.queue_message(TransferAbort(download.transfer_id))
        if self._shared_inputs.get(download.transfer_id) is download:
            self._remove_shared_inputs(download.transfer_id)

    def _remove_shared_inputs(self, transfer_id: str) -> None:
        directory = encode_utf8(self._shared_inputs.pop(transfer_id).writer.directory)
        threading.Thread(target=lambda: shutil.rmtree(directory, ignore_errors=True)).start()
