"""Writes one attempt's results to a hidden staging directory, and then renames them.

A checkpoint in the state directory records the progress, so that the next engine can resume.
Every function here may block.
"""

import contextlib
import errno
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

from msgspec import Struct, ValidationError, field

from gridtui.formats.json_records import decode_record, encode_record
from gridtui.formats.text import escape_to_single_line
from gridtui.runner.shared import result_files
from gridtui.runner.shared.chunks import ChunkWriter, InvalidChunkError
from gridtui.runner.shared.filesystem import read_file_identity
from gridtui.runner.shared.node_info import read_boot_id
from gridtui.runner.shared.protocol import FileChunk
from gridtui.runner.shared.result_files import (
    FILES_ENTRY_NAME,
    OUTPUT_ENTRY_NAME,
    REPORT_ENTRY_NAME,
)

_CHECKPOINT_VERSION = 1
_MAX_REPORT_BYTES = 2**20
_BOOT_ID = read_boot_id()
# Concurrent fsync calls share one commit of the file system's journal.
_SYNC_THREAD_COUNT = 16
_MIN_PATHS_PER_THREAD = 8
_sync_pool = ThreadPoolExecutor(_SYNC_THREAD_COUNT, "sync")
# Held between choosing an unused destination path and renaming to it.
_rename_lock = threading.Lock()


class TransferCheckpoint(Struct):
    """The progress of a download. It is stored, so each field declares its key."""

    version: int = field(name="version", default=_CHECKPOINT_VERSION)
    manifest_digest: str = field(name="edition", default="")
    offset: int = field(name="at", default=0)
    is_complete: bool = field(name="whole", default=False)
    destination_paths: dict[str, str] = field(name="places", default_factory=dict)
    """The paths that were chosen for the files, the output and the report."""
    boot_id: str = field(name="boot", default="")
    """A partial download is not synced, so `offset` is valid only during this boot."""
    identities: dict[str, tuple[int, int] | None] = field(name="identities", default_factory=dict)
    """The `read_file_identity` of each entry of `destination_paths`."""


def read_checkpoint(path: Path) -> TransferCheckpoint:
    """Return the checkpoint at `path`. If it is missing or corrupt, the download starts again."""
    try:
        checkpoint = decode_record(path.read_bytes().splitlines()[-1], TransferCheckpoint)
    except OSError, ValueError, IndexError, ValidationError:
        return TransferCheckpoint()
    return checkpoint if checkpoint.version == _CHECKPOINT_VERSION else TransferCheckpoint()


class ResultDownload:
    """The download of one attempt's files, output and report. `commit_downloads` completes it."""

    def __init__(
        self,
        checkpoint_path: Path,
        staging_directory: str,
        destinations: dict[str, str],
        umask: int,
    ) -> None:
        self._checkpoint_path = checkpoint_path
        self._staging_directory = staging_directory
        self._destinations = destinations
        self._umask = umask
        self.checkpoint = TransferCheckpoint()
        self.writer = ChunkWriter(staging_directory, umask)
        self.is_committed = False
        self._is_deleted = False
        self._lock = threading.Lock()

    @property
    def current_file_path(self) -> str:
        """The destination of the file that is being written, for error messages."""
        entry_name, slash, rest = self.writer.current_relative_path.partition("/")
        return self._destinations.get(entry_name, str(self._checkpoint_path)) + slash + rest

    def resume_from_checkpoint(self) -> None:
        """Continue a partial download from its checkpoint, unless this host has rebooted."""
        with self._lock:
            if not self.checkpoint.is_complete:
                self.checkpoint = read_checkpoint(self._checkpoint_path)
            checkpoint, directory = self.checkpoint, self._staging_directory
            if (
                not checkpoint.is_complete
                and checkpoint.boot_id == _BOOT_ID
                and os.path.isdir(directory)
            ):
                self.writer = ChunkWriter(
                    directory, self._umask, checkpoint.manifest_digest, checkpoint.offset
                )

    def write_chunk(self, chunk: FileChunk) -> None:
        with self._lock:
            if self._is_deleted or self.checkpoint.is_complete:
                return
            for name, *_ in chunk.segments:
                if name not in self._destinations and not name.startswith(f"{FILES_ENTRY_NAME}/"):
                    raise InvalidChunkError(f"it sent {name[:200]!r}, which is not a result")
            if not chunk.offset and os.path.isdir(self._staging_directory):
                shutil.rmtree(self._staging_directory)
            self.writer.write_chunk(chunk)
            self.checkpoint = TransferCheckpoint(
                manifest_digest=chunk.manifest_digest[:64],
                offset=self.writer.offset,
                is_complete=self.writer.is_complete,
                boot_id=_BOOT_ID,
            )
            if not self.checkpoint.is_complete:
                self._write_checkpoint()

    def iter_commit_phases(self) -> Iterator[list[str]]:
        """Rename the results. Yield the paths to sync before that, and then the paths after it."""
        directory = self._staging_directory
        paths = list(result_files.iter_tree_paths(directory))
        yield [*paths, os.path.dirname(directory)] if paths else []
        # After a reconnect, another thread may have renamed the entries during those syncs.
        with self._lock:
            if self._is_deleted or not self.checkpoint.is_complete:
                raise OSError(errno.ECANCELED, "Its fetch was stopped")
            final_paths = self.checkpoint.destination_paths
            entries = {
                name: path
                for name, path in self._destinations.items()
                if os.path.lexists(f"{directory}/{name}")
            }
            with _rename_lock:
                _, directories = result_files.commit_results(
                    directory, entries, final_paths, self._umask, self._prepare_rename
                )
            paths = list(directories)
            for name, path in final_paths.items():
                self.checkpoint.identities.setdefault(name, read_file_identity(path))
            self._write_checkpoint()
            with contextlib.suppress(OSError):
                os.rmdir(directory)
        if REPORT_ENTRY_NAME in entries:
            paths.append(final_paths[REPORT_ENTRY_NAME])
        yield [*paths, str(self._checkpoint_path.parent), str(self._checkpoint_path)]

    def _prepare_rename(self, entry_name: str) -> None:
        self.writer.current_relative_path = entry_name
        output_path = self.checkpoint.destination_paths.get(OUTPUT_ENTRY_NAME)
        if entry_name == REPORT_ENTRY_NAME and output_path:
            self._set_report_output_path(output_path)
        self._write_checkpoint()

    def reset_after_sync_failure(self, failed_path: str) -> None:
        """Restart the download, because a second fsync would succeed although the data is lost."""
        with self._lock:
            if not self.checkpoint.destination_paths:
                shutil.rmtree(self._staging_directory, ignore_errors=True)
                self.checkpoint = TransferCheckpoint()
                self.writer = ChunkWriter(self._staging_directory, self._umask)
                relative_path = failed_path.partition(f"{self._staging_directory}/")[2]
                self.writer.current_relative_path = relative_path or FILES_ENTRY_NAME

    def _set_report_output_path(self, output_path: str) -> None:
        line = os.fsencode(f"Output file: {escape_to_single_line(output_path)}")
        path = f"{self._staging_directory}/{REPORT_ENTRY_NAME}"
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            if len(report := file.read(_MAX_REPORT_BYTES)) < _MAX_REPORT_BYTES:
                file.seek(0)
                file.write(re.sub(rb"(?m)^Output file: .*", lambda _: line, report, count=1))
                file.truncate()

    def _write_checkpoint(self) -> None:
        """Overwrite the checkpoint in one write, so that a kill leaves the old or the new one."""
        # An error here must name the checkpoint, and not the current result file.
        relative_path, self.writer.current_relative_path = self.writer.current_relative_path, ""
        if not self._checkpoint_path.parent.is_dir():
            self._checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(self._checkpoint_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            old_size = os.fstat(file.fileno()).st_size
            file.write(encode_record(self.checkpoint).encode().ljust(old_size))
        self.writer.current_relative_path = relative_path

    def delete_temporary_files(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._is_deleted = True
            if not self.is_committed:
                shutil.rmtree(self._staging_directory, ignore_errors=True)
            self._checkpoint_path.unlink()


def commit_downloads(downloads: list[ResultDownload]) -> dict[ResultDownload, OSError]:
    """Sync complete downloads, rename them, and sync the new names. Return those that failed."""
    errors: dict[ResultDownload, OSError] = {}
    phases = {download: download.iter_commit_phases() for download in downloads}
    for _ in range(2):
        syncs = []
        for download in downloads:
            try:
                paths = [] if download in errors else next(phases[download])
            except OSError as error:
                errors[download] = error
                continue
            thread_count = min(_SYNC_THREAD_COUNT, ceil(len(paths) / _MIN_PATHS_PER_THREAD))
            for index in range(thread_count):
                syncs.append((download, _sync_pool.submit(_sync_paths, paths[index::thread_count])))
        for download, sync in syncs:
            if (sync_error := sync.result()) and download not in errors:
                errors[download] = sync_error
                download.reset_after_sync_failure(os.fsdecode(sync_error.filename))
    for download in downloads:
        download.is_committed |= download not in errors
    return errors


def _sync_paths(paths: Iterable[str]) -> OSError | None:
    try:
        for path in paths:
            result_files.fsync_path(path)
    except OSError as error:
        return error
    return None
