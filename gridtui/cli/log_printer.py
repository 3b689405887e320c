"""Prints the output of subjobs for `logs` and `nodes run`: in sequence, or folded."""

import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import groupby, islice
from typing import NamedTuple, TextIO

from gridtui.cli.folding import FoldOptions, OutputGroups, format_name_set, iter_line_blocks
from gridtui.cli.output import print_message, write_subjob_output
from gridtui.cli.printing import get_subjob_label, tag_lines
from gridtui.client.api import EngineClient
from gridtui.client.output_reader import OutputFollower
from gridtui.client.output_scan import (
    find_tail_offset,
    has_started_output,
    list_output_streams,
    scan_outputs,
)
from gridtui.core.reporting.views import SubjobView
from gridtui.core.states import TERMINAL_STATES
from gridtui.errors import GridtuiError, OutputUnavailableError
from gridtui.formats.text import format_count
from gridtui.protocol.requests import OutputFilter, OutputStream, ScanOutputsRequest
from gridtui.protocol.responses import SubjobListEntry
from gridtui.runner.shared.filesystem import encode_utf8
lazy from gridtui.runner.shared.file_scan import (
    compile_pattern,
    select_matching_lines,
)

type _Chunks = Iterator[bytes]


class LogOptions(NamedTuple):
    """What to print of each subjob's output."""

    attempt_number: int | None = None
    stream: OutputStream | None = None
    """None means all output, of which an error file goes to standard error."""
    filter: OutputFilter = OutputFilter()
    follows: bool = False
    has_tags: bool = False
    separates_streams: bool = False
    """Whether standard error was kept apart, although it may now follow in the same file."""


class LogPrinter:
    """Prints subjobs' output to standard output, and headings and errors to standard error."""

    def __init__(self, client: EngineClient, options: LogOptions) -> None:
        self._client = client
        self._options = options
        self._is_mid_line = False
        self._errors_by_label: dict[str, str] = {}
        self.has_output = False
        """Whether any output, or with a pattern any match, has been read."""

    def may_have_output(self, entry: SubjobListEntry) -> bool:
        """Return whether the selected attempt has an output file, or may create one later."""
        if self._should_follow(entry):
            return True
        if self._options.attempt_number:
            return entry.subjob.attempt_count >= self._options.attempt_number
        return has_started_output(entry)

    def print_single_output(self, entry: SubjobListEntry) -> None:
        """Print one subjob's output with no heading, or raise GridtuiError."""
        if self._should_follow(entry) or self._options.filter == OutputFilter():
            self._print_streams(entry, self._stream_outputs(entry))
        else:
            self._print_streams(entry, self._scan_outputs([entry]))

    def print_outputs(self, entries: list[SubjobListEntry], *, has_headings: bool) -> None:
        """Print each subjob's output, and record read errors for `report_errors`."""
        for is_followed, group in groupby(entries, self._should_follow):
            group_entries = list(group)
            scanned_outputs = self._scan_outputs(group_entries)
            for entry in group_entries:
                if has_headings:
                    self._print_line(f"==> {entry.subjob.id} <==")
                outputs = self._stream_outputs(entry) if is_followed else scanned_outputs
                try:
                    self._print_streams(entry, outputs)
                except OutputUnavailableError as error:
                    self._errors_by_label[get_subjob_label(entry.subjob)] = str(error)
                    if has_headings:
                        self._print_line(str(error))

    def print_folded_outputs(self, entries: list[SubjobListEntry], options: FoldOptions) -> None:
        """Print each distinct output once. Error files are grouped apart, on standard error."""
        outputs = self._scan_outputs(entries)
        with OutputGroups(options) as main_groups, OutputGroups(options) as error_groups:
            for entry in entries:
                label = get_subjob_label(entry.subjob)
                for groups in (main_groups, error_groups)[: len(self._list_streams(entry))]:
                    try:
                        groups.add_output(
                            label, entry.subjob.node_name, self._track_chunks(next(outputs))
                        )
                    except OutputUnavailableError as error:
                        self._errors_by_label[label] = str(error)
            main_groups.print_groups(sys.stdout)
            error_groups.print_groups(sys.stderr)
        self._is_mid_line = False

    def report_errors(self, output_count: int, *, lists_causes: bool) -> bool:
        """Print how many of `output_count` outputs were unreadable, and return whether any was."""
        if not self._errors_by_label:
            return False
        if lists_causes:
            print_grouped_messages(self._errors_by_label)
        outputs = format_count(output_count, "output")
        verb = "read" if self._options.filter.pattern is None else "searched"
        self._print_line(f"{len(self._errors_by_label):,} of {outputs} could not be {verb}.")
        return True

    def _should_follow(self, entry: SubjobListEntry) -> bool:
        return self._options.follows and entry.subjob.state not in TERMINAL_STATES

    def _list_streams(self, entry: SubjobListEntry) -> tuple[OutputStream, ...]:
        """Return the stream for standard output, and then any for standard error."""
        if self._options.separates_streams:
            return OutputStream.STDOUT, OutputStream.STDERR
        return (self._options.stream,) if self._options.stream else list_output_streams(entry)

    def _scan_outputs(self, entries: list[SubjobListEntry]) -> Iterator[_Chunks]:
        """Yield each stream of each of `entries`, all from one request."""
        outputs = tuple(
            (entry.subjob.id, stream) for entry in entries for stream in self._list_streams(entry)
        )
        request = ScanOutputsRequest(outputs, self._options.attempt_number, self._options.filter)
        return scan_outputs(self._client, request)

    def _stream_outputs(self, entry: SubjobListEntry) -> Iterator[_Chunks]:
        """Yield each stream of `entry`, with a request of its own."""
        return (self._stream_output(entry.subjob, stream) for stream in self._list_streams(entry))

    def _stream_output(self, subjob: SubjobView, stream: OutputStream) -> _Chunks:
        options = self._options
        number = options.attempt_number or max(1, subjob.attempt_count)
        offset = 0
        if (line_count := options.filter.tail_line_count) is not None:
            tail_filter = OutputFilter(tail_line_count=line_count)
            request = ScanOutputsRequest(((subjob.id, stream),), number, tail_filter)
            offset = find_tail_offset(self._client, request)
        stop_event = threading.Event()
        if not options.follows:
            stop_event.set()
        follower = OutputFollower(self._client, subjob.id, stream, stop_event)
        if options.follows and not options.attempt_number:
            chunks = follower.follow_attempts(number, offset)
        else:
            chunks = follower.follow_attempt(number, offset)
        if options.filter.pattern is None:
            yield from chunks
        else:
            pattern = compile_pattern(options.filter.pattern)
            yield from (select_matching_lines(block, pattern) for block in iter_line_blocks(chunks))

    def _print_streams(self, entry: SubjobListEntry, outputs: Iterator[_Chunks]) -> None:
        """Print the streams of `entry`, which are next in `outputs`. Raise the first error."""
        results: list[Future[None]] = []

        def print_stream(chunks: _Chunks, destination: TextIO, result: Future[None]) -> None:
            try:
                self._print_chunks(entry.subjob, chunks, destination)
                result.set_result(None)
            except (OSError, GridtuiError) as error:
                result.set_exception(error)

        stream_count = len(self._list_streams(entry))
        streams = zip((sys.stdout, sys.stderr), islice(outputs, stream_count), strict=False)
        if self._should_follow(entry):
            (_, main_chunks), *error_streams = streams
            for destination, chunks in error_streams:
                results.append(Future())
                arguments = chunks, destination, results[-1]
                threading.Thread(target=print_stream, args=arguments, daemon=True).start()
            self._print_chunks(entry.subjob, main_chunks, sys.stdout)
        else:
            for destination, chunks in streams:
                results.append(Future())
                print_stream(chunks, destination, results[-1])
        for result in results:
            result.result()

    def _print_chunks(self, subjob: SubjobView, chunks: _Chunks, destination: TextIO) -> None:
        chunks = filter(None, chunks)
        if self._options.has_tags:
            chunks = tag_lines(chunks, encode_utf8(get_subjob_label(subjob)))
        write_subjob_output(self._track_chunks(chunks), destination)

    def _track_chunks(self, chunks: Iterable[bytes]) -> _Chunks:
        for chunk in chunks:
            self.has_output = True
            self._is_mid_line = not chunk.endswith(b"\n")
            yield chunk

    def _print_line(self, text: str) -> None:
        """Print a message on a line of its own, even if both streams go to one terminal."""
        print_message(f"\n{text}" if self._is_mid_line else text)
        self._is_mid_line = False


def print_grouped_messages(messages_by_label: dict[str, str]) -> None:
    """Print each distinct message once to standard error, after the labels that have it."""
    labels_by_message: dict[str, list[str]] = {}
    for label, message in messages_by_label.items():
        labels_by_message.setdefault(message, []).append(label)
    for message, labels in labels_by_message.items():
        print_message(f"{format_name_set(labels)}: {message}")
