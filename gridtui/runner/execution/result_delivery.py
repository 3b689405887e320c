"""Delivering an attempt's result files to the submitter, by upload or by a direct copy.

The attempt's temporary directory is removed only after the results are on the submitter's disk.
This module is loaded only when a job sends or fetches files.
"""

import os
import time
from typing import Dict, Generator, List, Optional

from ..journal_records import PendingResultsRecord, RecordKind
from ..process.clock import round_to_microseconds
from ..shared import chunks, manifests, result_files
from ..shared.filesystem import encode_path, format_path_error, is_disk_full_error
from ..shared.protocol import (
    AttemptResult,
    EndReason,
    FileChunk,
    StreamTrace,
    UserMessageKind,
)
from ..shared.result_files import FILES_ENTRY_NAME, ResultFileSearch
from .base_attempt import NO_DEADLINE, AttemptCoroutine, BaseAttempt

_CANCEL_GRACE_SECONDS = 0.2  # lets small results that are already in transit complete
_DISK_FULL_RETRY_SECONDS = 2.0
_MAX_NOTICE_COUNT = 10
_MAX_LISTED_NAME_COUNT = 8


def upload_results(
    attempt: BaseAttempt, pending: PendingResultsRecord, paths: List[str], is_first_offer: bool
) -> AttemptCoroutine:
    """Upload result files to the engine, remove `paths`, and return the attempt's final result.

    Progress is recorded in the journal, so a new runner can resume with `is_first_offer` false.
    """
    journal = attempt.context.journal
    transfers = attempt.context.ensure_transfer_manager()
    attempt_id = attempt.attempt_id
    started_at = time.monotonic()
    result = pending.result
    assert result
    if not pending.is_committed:
        journal.append_record(RecordKind.PENDING_RESULTS, attempt_id, pending)
        search = ResultFileSearch(result.trace.temp_directory, pending.fetch_patterns)
        yield from search.scan_directory()
        if is_first_offer:
            _report_missing_files(attempt, result, search)
        for name, path in (
            (result_files.OUTPUT_ENTRY_NAME, result.trace.output_path),
            (result_files.ERROR_ENTRY_NAME, _get_error_path(result)),
            (result_files.REPORT_ENTRY_NAME, result.trace.report_path),
        ):
            if path:
                yield from search.collect_entries(path, name)
        manifest = manifests.build_manifest(search.entries, rejects_modified_files=False)
        transfers.offer_results(attempt_id, manifest, is_first_offer)
        while attempt_id not in transfers.commits_by_attempt_id:
            deadline = _get_abort_deadline(attempt, result, started_at)
            if time.monotonic() >= deadline:
                break
            yield deadline
        commit = transfers.withdraw_results(attempt_id)
        if commit is None:
            return _build_cancelled_result(attempt, result)
        if commit.error_message or search.error_messages:
            error_message = commit.error_message or search.error_messages[0]
            return _build_failed_result(attempt, result, error_message)
        pending = pending._replace(is_committed=True)
        journal.append_record(RecordKind.PENDING_RESULTS, attempt_id, pending)
        journal.flush()
    yield from attempt.remove_paths(paths)
    elapsed_seconds = result.elapsed_seconds + time.monotonic() - started_at
    return result._replace(elapsed_seconds=round_to_microseconds(elapsed_seconds))


def _get_error_path(result: AttemptResult) -> str:
    streams = result.trace.streams
    return StreamTrace(*streams).error_path if streams else ""


def copy_results(
    attempt: BaseAttempt,
    pending: PendingResultsRecord,
    paths: List[str],
    destination: str,
    umask: int,
) -> AttemptCoroutine:
    """Copy result files to `destination`, remove `paths`, and return the attempt's final result.

    Batch jobs use this, because they share a file system with the submitter.
    """
    started_at = time.monotonic()
    result = pending.result
    assert result
    if "copied_timeline" in attempt.checkpoint:
        # A previous worker has copied the files, and may have removed their source.
        result.trace.timeline[:] = attempt.checkpoint["copied_timeline"]
        yield from attempt.remove_paths(paths)
        return result
    search = ResultFileSearch(result.trace.temp_directory, pending.fetch_patterns)
    yield from search.scan_directory()
    _report_missing_files(attempt, result, search)
    staging_name = f".arriving-{attempt.context.journal.id[:8]}-{attempt.attempt_id}"
    writer = chunks.ChunkWriter(f"{os.path.dirname(destination)}/{staging_name}", umask)
    error_message = None
    for chunk in chunks.iter_chunks(manifests.Manifest(search.entries, "", False)):
        error_message = yield from _copy_chunk(attempt, writer, chunk, destination)
        is_aborted = time.monotonic() >= _get_abort_deadline(attempt, result, started_at)
        if error_message or is_aborted or writer.is_complete:
            break
        yield 0.0
    if writer.is_complete and search.entries:
        try:
            final_path = yield from _commit_copy(writer.directory, destination, umask)
            result.trace.timeline.append(("fetched", result.elapsed_seconds, final_path))
        except OSError as error:
            error_message = format_path_error(destination, error)
    yield from attempt.remove_paths([writer.directory])
    if not error_message and not writer.is_complete:
        return _build_cancelled_result(attempt, result)
    if error_message or search.error_messages:
        return _build_failed_result(attempt, result, error_message or search.error_messages[0])
    attempt.save_checkpoint(copied_timeline=result.trace.timeline)
    yield from attempt.remove_paths(paths)
    return result


def _copy_chunk(
    attempt: BaseAttempt, writer: chunks.ChunkWriter, chunk: FileChunk, destination: str
) -> Generator[float, None, Optional[str]]:
    """Write `chunk`, retrying while the disk is full. Return an error message, or None."""
    if chunk.error_message:
        return chunk.error_message
    is_first_try = True
    while True:
        try:
            writer.write_chunk(chunk)
            return None
        except OSError as error:
            relative_path = writer.current_relative_path.partition("/")[2]
            message = format_path_error(f"{destination}/{relative_path}", error)
            if not is_disk_full_error(error) or attempt.cancel_request:
                return message
        if is_first_try:
            text = f"A result cannot be written: {message}. Free some space there."
            attempt.send_user_message(UserMessageKind.FILE, text)
            is_first_try = False
        yield time.monotonic() + _DISK_FULL_RETRY_SECONDS


def _commit_copy(directory: str, destination: str, umask: int) -> Generator[float, None, str]:
    """Durably move the copied files from the staging `directory`, and return their final path."""
    final_paths: Dict[str, str] = {}
    destinations = {FILES_ENTRY_NAME: destination}
    for paths in result_files.commit_results(directory, destinations, final_paths, umask):
        for path in paths:
            result_files.fsync_path(path)
            yield 0.0
    return final_paths[FILES_ENTRY_NAME]


def _report_missing_files(
    attempt: BaseAttempt, result: AttemptResult, search: ResultFileSearch
) -> None:
    """Send user messages about the patterns that matched nothing and the files that are skipped."""
    if result.end_reason == EndReason.CANCELLED or search.error_messages:
        return
    directory = result.trace.temp_directory
    for pattern in sorted(search.unmatched_patterns)[:_MAX_NOTICE_COUNT]:
        is_readable = os.access(encode_path(directory), os.R_OK)
        names = manifests.list_directory(directory) if is_readable else []
        if len(names) > _MAX_LISTED_NAME_COUNT:
            names[_MAX_LISTED_NAME_COUNT:] = ["..."]
        listing = ", ".join(names) or "nothing"
        text = f'fetch "{pattern}" matched nothing. The working directory contained {listing}.'
        attempt.send_user_message(UserMessageKind.MESSAGE, text)
    for message in search.skipped_file_messages[:_MAX_NOTICE_COUNT]:
        attempt.send_user_message(UserMessageKind.MESSAGE, f"Not fetched: {message}.")


def _get_abort_deadline(attempt: BaseAttempt, result: AttemptResult, started_at: float) -> float:
    """Return the monotonic time at which a cancel aborts a delivery that began at `started_at`.

    The cancel that ended the command does not count, so the command's partial results are fetched.
    """
    cancel_times = [
        max(cancelled_at, started_at)
        for cancelled_at in (attempt.cancelled_at, attempt.kill_requested_at)
        if cancelled_at >= started_at or result.end_reason != EndReason.CANCELLED
    ]
    return min(cancel_times, default=NO_DEADLINE) + _CANCEL_GRACE_SECONDS


def _build_cancelled_result(attempt: BaseAttempt, result: AttemptResult) -> AttemptResult:
    assert attempt.cancel_request
    message = f"{attempt.cancel_request.end_message}. {_format_file_location(attempt, result)}"
    return result._replace(end_reason=EndReason.CANCELLED, end_message=message)


def _build_failed_result(
    attempt: BaseAttempt, result: AttemptResult, error_message: str
) -> AttemptResult:
    sentences = [result.end_message, f"A result was not fetched: {error_message}"]
    if os.path.isdir(encode_path(result.trace.temp_directory)):
        sentences.append(_format_file_location(attempt, result))
    if result.end_reason == EndReason.EXITED:
        result = result._replace(end_reason=EndReason.FETCH_FAILED)
    return result._replace(end_message=". ".join(filter(None, sentences)))


def _format_file_location(attempt: BaseAttempt, result: AttemptResult) -> str:
    return f"Its files are kept in {result.trace.temp_directory} on {attempt.context.node.name}"
