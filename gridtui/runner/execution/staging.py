"""Attempts with `send` or `fetch`, which run in a temporary directory filled with their inputs.

This module is loaded only when a job sends or fetches files.
"""

import copy
import os
import time
from typing import Dict, Iterator, List, Optional

from ..journal_records import PendingResultsRecord, RecordKind, StartRecord
from ..shared import manifests, result_files
from ..shared.chunks import BULK_CHUNK_SIZE_BYTES, ChunkWriter, iter_chunks
from ..shared.filesystem import encode_utf8, format_path_error
from ..shared.protocol import EndReason, StagingSpec, StartRequest
from ..transfer.manager import InputDownload
from .base_attempt import NO_DEADLINE, AttemptCoroutine
from .command_attempt import CommandAttempt
from .context import RunnerContext
from .result_delivery import copy_results, upload_results
from .template import PreparedTemplate
from .workspace import Workspace

_DISK_FULL_RETRY_SECONDS = 2.0
_MAX_MIRROR_COUNT = 4  # the worker does nothing else while it writes a chunk to each


class _InputDiskFullError(Exception):
    """An input cannot be written until there is free space. The message names the file."""


class StagedWorkspace(Workspace):
    """The workspace of a staged attempt, whose working directory is its temporary directory."""

    def _create_temp_and_output_paths(self, temp_name: str, values: Dict[str, str]) -> None:
        """Create the paths, and make the temporary directory the working directory."""
        prepared = self._prepared_template
        assert self._template.staging
        if self._template.staging.shared_directory:
            super()._create_temp_and_output_paths(temp_name, values)
        else:
            # The submitter's directory may not exist here, so the output and report are uploaded.
            prepared.working_directory = prepared.node.home_directory
            values["dir"] = prepared.working_directory
            self._create_temp_directory(temp_name, values)
            if self._template.output_path_template:
                self.output_path = self._create_file("out", self._get_private_path("out"), values)
            if self._template.report_path_template:
                self.report_path = self._create_file("rep", self._get_private_path("rep"), values)
            self.created_paths += filter(None, [self.output_path, self.report_path])
        prepared.working_directory = self.temp_directory
        values["dir"] = self.temp_directory

    def _create_error_file(self, requested_path: str) -> str:
        assert self._template.staging
        if self._template.staging.shared_directory:
            return super()._create_error_file(requested_path)
        self.created_paths.append(super()._create_error_file(self._get_private_path("err")))
        return self.created_paths[-1]

    def restore_paths(self, record: StartRecord) -> None:
        super().restore_paths(record)
        self._prepared_template.working_directory = record.trace.working_directory

    def enter_working_directory(self) -> None:
        if self.temp_directory:
            super().enter_working_directory()
        else:
            os.umask(self._template.umask)


class StagedAttempt(CommandAttempt):
    """An attempt that receives its input files before the command, and delivers results after."""

    def __init__(
        self, context: RunnerContext, prepared_template: PreparedTemplate, start: StartRequest
    ) -> None:
        assert prepared_template.template.staging
        self._staging: StagingSpec = prepared_template.template.staging
        prepared_template = copy.copy(prepared_template)  # each attempt sets `working_directory`
        super().__init__(context, prepared_template, start)
        self.workspace = StagedWorkspace(prepared_template, self.start_request)

    def run_lifecycle(self) -> AttemptCoroutine:
        uses_connection = not self._staging.shared_directory
        yield from self._prepare_attempt()
        self.env[b"PWD"] = encode_utf8(self.prepared_template.working_directory)
        pending = PendingResultsRecord(self._staging.fetch_patterns, None, is_committed=False)
        if uses_connection:
            self.context.journal.append_record(RecordKind.PENDING_RESULTS, self.attempt_id, pending)
        if not self.end_reason and not self.recorded_processes:
            yield from self._receive_inputs()
        if not self.end_reason:
            self.add_timeline_event("inputs", "arrived")
        yield from self._run_command_and_hooks()
        is_killed = self.end_reason is EndReason.CANCELLED and self.kill_requested_at < NO_DEADLINE
        if is_killed or not self.pid:
            pending = pending._replace(fetch_patterns=[])
        pending = pending._replace(result=self._build_result())
        paths = self.workspace.created_paths
        if uses_connection:
            return (yield from upload_results(self, pending, paths, is_first_offer=True))
        node = self.context.node
        path_template = self._staging.results_path_template
        destination = result_files.resolve_destination_path(
            path_template, self.template, self.start_request, node.user, node.name
        )
        return (yield from copy_results(self, pending, paths, destination, self.template.umask))

    def _receive_inputs(self) -> Iterator[float]:
        """Download or copy the inputs, and start again for as long as the disk is full."""
        while not self.end_reason:
            try:
                is_copied = self._staging.shared_directory
                yield from self._copy_inputs() if is_copied else self._download_inputs()
                break
            except _InputDiskFullError as error:
                problem = f"an input cannot be written on {self.context.node.name}: {error}"
                self.set_wait_reason(problem, "Free some space there")
            retry_at = time.monotonic() + _DISK_FULL_RETRY_SECONDS
            while time.monotonic() < retry_at and not self.cancel_request:
                yield retry_at
            self._check_input_status()
        self.set_wait_reason("")

    def _download_inputs(self) -> Iterator[float]:
        shared_inputs_id = self._staging.shared_inputs_id
        if shared_inputs_id and self._staging.is_single_subjob:
            yield from self._download_uncached(shared_inputs_id)
        elif shared_inputs_id:
            yield from self._download_through_cache(shared_inputs_id)
        if self._staging.has_subjob_input and not self.end_reason:
            yield from self._download_uncached(str(self.attempt_id))

    def _download_uncached(self, transfer_id: str) -> Iterator[float]:
        transfers = self.context.ensure_transfer_manager()
        directory = self.workspace.temp_directory
        download = transfers.request_download(transfer_id, directory, self.template.umask)
        yield from self._wait_for_download(download)

    def _download_through_cache(self, transfer_id: str) -> Iterator[float]:
        """Download the shared inputs into the node's cache, and copy them to the workspace."""
        transfers = self.context.ensure_transfer_manager()
        download = transfers.request_shared_inputs(transfer_id, self.template.umask)
        writer = ChunkWriter(self.workspace.temp_directory, self.template.umask)
        if not download.writer.offset and len(download.mirror_writers) < _MAX_MIRROR_COUNT:
            download.mirror_writers.append(writer)
        yield from self._wait_for_download(download)
        if writer in download.mirror_writers:
            download.mirror_writers.remove(writer)
        if download.writer.offset and not writer.is_complete:
            yield from self._copy_tree(download.writer.directory, "")

    def _wait_for_download(self, download: InputDownload) -> Iterator[float]:
        download.waiting_attempt_ids.add(self.attempt_id)
        while not (download.is_finished or self.cancel_request):
            yield NO_DEADLINE
        self.context.ensure_transfer_manager().release_download(download, self.attempt_id)
        if download.is_disk_full:
            raise _InputDiskFullError(download.write_error_message)
        self._check_input_status(download.read_error_message, download.write_error_message)

    def _copy_inputs(self) -> Iterator[float]:
        """Copy the shared and subjob inputs from the shared file system to the workspace."""
        if self._staging.shared_inputs_id:
            directory = self._staging.shared_directory + "/sent"
            try:
                manifest = manifests.load_manifest(directory)
            except (OSError, ValueError) as error:
                self._handle_read_error(directory, error)
            else:
                yield from self._copy_manifest(manifest)
        if self.start_request.subjob_input:
            yield from self._copy_tree(*self.start_request.subjob_input)

    def _copy_tree(self, source: str, relative_path: str) -> Iterator[float]:
        """Copy the file or directory `source` to `relative_path` in the workspace."""
        if self.end_reason:
            return
        entries: List[manifests.ManifestEntry] = []
        for entry in manifests.iter_manifest_entries(
            source, relative_path, self._handle_read_error
        ):
            entries.append(entry)
            if len(entries) % result_files.PATHS_PER_YIELD == 0:
                yield 0.0
        yield from self._copy_manifest(manifests.Manifest(entries, "", rejects_modified_files=True))

    def _copy_manifest(self, manifest: manifests.Manifest) -> Iterator[float]:
        """Copy the files of `manifest` to the workspace, yielding between chunks."""
        writer = ChunkWriter(self.workspace.temp_directory, self.template.umask)
        for chunk in iter_chunks(manifest, get_chunk_size=lambda: BULK_CHUNK_SIZE_BYTES):
            self._check_input_status(read_error=chunk.error_message)
            if self.end_reason:
                return
            try:
                writer.write_chunk(chunk)
            except OSError as error:
                if writer.is_disk_full(error):
                    raise _InputDiskFullError(writer.format_error(error)) from None
                self._check_input_status(write_error=writer.format_error(error))
                return
            if not writer.is_complete:
                yield 0.0

    def _handle_read_error(self, path: str, error: Exception) -> None:
        self._check_input_status(read_error=format_path_error(path, error))

    def _check_input_status(
        self, read_error: Optional[str] = None, write_error: Optional[str] = None
    ) -> None:
        """Set the end reason if the attempt is cancelled, or either error message is given."""
        if self.cancel_request:
            self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
        elif read_error:
            # Unlike LAUNCH_FAILED, this does not count against the node.
            problem = f"An input was not sent: {read_error}"
            self.set_end_reason(EndReason.SEND_FAILED, f"{problem}. Fix that, and rerun.")
        elif write_error:
            problem = f"An input cannot be written on {self.context.node.name}: {write_error}"
            self.set_end_reason(EndReason.LAUNCH_FAILED, f"{problem}. Fix that, and rerun.")
