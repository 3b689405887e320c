"""Reads, tails or searches the outputs of many subjobs with one request to the engine."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from gridtui.client.api import EngineClient
from gridtui.core.states import SubjobState
from gridtui.errors import InvalidInputError, OutputUnavailableError
from gridtui.protocol.requests import (
    MAX_PATTERN_LENGTH,
    OutputFilter,
    OutputStream,
    ScanOutputsRequest,
)
from gridtui.protocol.responses import OutputPage, OutputSegment, SubjobListEntry
lazy from gridtui.runner.shared.file_scan import PatternError, compile_pattern

_POSIX_CLASS_PATTERN = re.compile(r"(?<!\\)\[[^\]]*(\[:[a-z]+:\])")


class OutputSearchResult(NamedTuple):
    """The subjobs whose output matches, and why others could not be searched."""

    matching_ids: frozenset[str]
    errors_by_id: dict[str, str]


def check_pattern(pattern: str) -> None:
    """Raise InvalidInputError unless `pattern` is a regular expression that nodes can use."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidInputError(f"The pattern has more than {MAX_PATTERN_LENGTH:,} characters.")
    if match := _POSIX_CLASS_PATTERN.search(pattern):
        raise InvalidInputError(
            f"The pattern has the POSIX class {match[1]}, which Python's syntax lacks.",
            r"Use \d, \s, \w or a range such as [a-z].",
        )
    try:
        compile_pattern(pattern)
    except PatternError as error:
        raise InvalidInputError(f"The pattern cannot be used, as {error}.") from None


def has_started_output(entry: SubjobListEntry) -> bool:
    """Return whether the latest attempt has an output file, or may have one that is not known."""
    if entry.output_path or entry.subjob.state in (SubjobState.UNKNOWN, SubjobState.LOST):
        return True
    return entry.has_error_file and entry.subjob.attempt_count > 0


def list_output_streams(entry: SubjobListEntry) -> tuple[OutputStream, ...]:
    """Return the streams that together are all of the output of `entry`."""
    if entry.has_error_file:
        return OutputStream.STDOUT, OutputStream.STDERR
    return (OutputStream.OUT_FILE,)


def scan_outputs(client: EngineClient, request: ScanOutputsRequest) -> Iterator[Iterator[bytes]]:
    """Yield the nonempty chunks of each output of `request`, which are valid until the next.

    The chunks of an output that cannot be read to its end raise OutputUnavailableError.
    """
    segments = _iter_segments(client.iter_output_pages(request))
    for _, group in groupby(segments, lambda item: item[0].index):
        yield _iter_chunks(group)


def find_tail_offset(client: EngineClient, request: ScanOutputsRequest) -> int:
    """Return the offset at which the tail of the only output of `request` starts."""
    segment, _ = next(_iter_segments(client.iter_output_pages(request)))
    if segment.error_message:
        raise OutputUnavailableError(segment.error_message)
    return segment.next_offset - segment.data_bytes


def search_job_outputs(client: EngineClient, job_id: int, pattern: str) -> OutputSearchResult:
    """Find the subjobs whose latest output has a line with `pattern`, or raise GridtuiError."""
    check_pattern(pattern)
    outputs = tuple(
        (entry.subjob.id, stream)
        for entry in filter(has_started_output, client.list_subjobs(str(job_id)))
        for stream in list_output_streams(entry)
    )
    request = ScanOutputsRequest(outputs, filter=OutputFilter(pattern, stops_at_first_match=True))
    matching_ids = set()
    errors_by_id = {}
    for segment, data in _iter_segments(client.iter_output_pages(request)):
        subjob_id = outputs[segment.index][0]
        if data:
            matching_ids.add(subjob_id)
        elif segment.error_message:
            errors_by_id[subjob_id] = segment.error_message
    return OutputSearchResult(frozenset(matching_ids), errors_by_id)


def _iter_segments(pages: Iterable[OutputPage]) -> Iterator[tuple[OutputSegment, bytes]]:
    for page in pages:
        offset = 0
        for segment in page.segments:
            yield segment, page.data[offset : offset + segment.data_bytes]
            offset += segment.data_bytes


def _iter_chunks(segments: Iterable[tuple[OutputSegment, bytes]]) -> Iterator[bytes]:
    for segment, data in segments:
        if segment.error_message:
            raise OutputUnavailableError(segment.error_message)
        if data:
            yield data
        if segment.is_last:
            return
