"""The times and usage of a job's attempts, in a packed format that loads without a parser.

A chunk has a row for each attempt, and one more for each further node that the attempt occupied.
Its `numbers` are little-endian doubles, and its `labels` are NUL-terminated UTF-8 strings, so
chunks can be concatenated. The store and the client protocol both use this format.
"""

import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from operator import lt, sub
from typing import NamedTuple

from msgspec import Struct

from gridtui.core.model import BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME, Attempt, Node
from gridtui.core.states import SUCCESSFUL_STATES

_NUMBER_COUNT = 10
_LABEL_COUNT = 4
_ROW_NUMBERS = struct.Struct(f"<{_NUMBER_COUNT}d")

type Interval = tuple[float, float]


class TimingChunk(NamedTuple):
    """Any number of packed rows."""

    numbers: bytes = b""
    labels: bytes = b""


class TimedAttempt(Struct, gc=False):
    """An attempt with its end state, or its current one, and what its runner measured."""

    attempt: Attempt
    state: str
    """A SubjobState, or SUSPENDED_LABEL."""
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0


def pack_attempts(
    attempts: Iterable[TimedAttempt], nodes: dict[str, Node], now: float
) -> TimingChunk:
    """Pack those of `attempts` that have started. A live attempt's row ends at `now`."""
    numbers: list[bytes] = []
    labels: list[str] = []
    for timing in attempts:
        attempt = timing.attempt
        if attempt.started_at is None:
            continue
        subjob = attempt.subjob
        origin = subjob.step.job.status.submitted_at
        ended_at = max(attempt.started_at, now if attempt.ended_at is None else attempt.ended_at)
        suspended_seconds = 0.0
        if attempt.suspended_at or attempt.suspended_seconds:
            running_seconds = attempt.get_running_seconds(ended_at)
            suspended_seconds = ended_at - attempt.started_at - running_seconds
        names = subjob.step.name, subjob.id.partition(".")[2]
        for node_name, slot_count in attempt.slot_allocations:
            node = nodes.get(node_name)
            if node_name == BATCH_NODE_NAME:
                node, slot_count = None, subjob.step.plan.slot_count
            elif node_name == ENGINE_HOST_NODE_NAME:
                node, slot_count = None, 0
            row = _ROW_NUMBERS.pack(
                attempt.started_at - origin,
                ended_at - origin,
                suspended_seconds,
                attempt.number,
                slot_count,
                node.slot_count if node else 0,
                node_name == attempt.node_name,
                timing.cpu_seconds,
                timing.peak_memory_bytes,
                attempt.memory_bytes,
            )
            numbers.append(row)
            labels += *names, attempt.batch_host or node_name, timing.state
    text = "\0".join([*labels, ""])
    if text.count("\0") != len(labels):
        text = "".join(label.replace("\0", "\ufffd") + "\0" for label in labels)
    return TimingChunk(b"".join(numbers), text.encode(errors="surrogatepass"))


def join_chunks(chunks: Sequence[tuple[bytes, bytes]]) -> TimingChunk:
    """Return one chunk with the rows of all `chunks`."""
    return TimingChunk(
        b"".join([numbers for numbers, _ in chunks]), b"".join([labels for _, labels in chunks])
    )


class AttemptTable:
    """The rows of a chunk, as columns. Times are seconds after the job's submit."""

    def __init__(self, chunk: TimingChunk) -> None:
        numbers = array("d", chunk.numbers)
        if sys.byteorder == "big":
            numbers.byteswap()
        labels = chunk.labels.decode(errors="surrogatepass").split("\0")
        labels.pop()
        self.start_times = numbers[0::_NUMBER_COUNT].tolist()
        self.end_times = numbers[1::_NUMBER_COUNT].tolist()
        self.suspended_times = numbers[2::_NUMBER_COUNT]
        self.attempt_numbers = numbers[3::_NUMBER_COUNT]
        self.slot_counts = numbers[4::_NUMBER_COUNT]
        """The slots that the attempt held on the row's node. A start or end program has none."""
        self.node_slot_counts = numbers[5::_NUMBER_COUNT]
        """All slots of the row's node at the time, or 0 on a batch queue."""
        self.primary_flags = numbers[6::_NUMBER_COUNT]
        """1 if the command ran on the row's node, and 0 for the attempt's other nodes."""
        self.cpu_times = numbers[7::_NUMBER_COUNT]
        self.peak_memory_sizes = numbers[8::_NUMBER_COUNT]
        self.requested_memory_sizes = numbers[9::_NUMBER_COUNT]
        self.step_names = labels[0::_LABEL_COUNT]
        self.subjob_names = labels[1::_LABEL_COUNT]
        """What follows "JOB." in each subjob's ID. It is empty for a task."""
        self.node_names = labels[2::_LABEL_COUNT]
        self.states = labels[3::_LABEL_COUNT]

    def __len__(self) -> int:
        return len(self.start_times)

    @cached_property
    def durations(self) -> list[float]:
        """The seconds for which each attempt ran, without those for which it was suspended."""
        elapsed_times = map(sub, self.end_times, self.start_times, strict=True)
        if not any(self.suspended_times):
            return list(elapsed_times)
        return list(map(sub, elapsed_times, self.suspended_times, strict=True))

    @cached_property
    def _last_rows_by_name(self) -> dict[str, int]:
        return dict(
            compress(zip(self.subjob_names, range(len(self)), strict=True), self.primary_flags)
        )

    @cached_property
    def busy_intervals(self) -> list[Interval]:
        """The disjoint intervals in which the job had any attempt."""
        return merge_intervals(self.start_times, self.end_times)

    def list_last_rows(self) -> list[int]:
        """Return the primary row of each subjob's latest attempt."""
        if self.attempt_numbers.count(1) == len(self):
            return list(compress(range(len(self)), self.primary_flags))
        return list(self._last_rows_by_name.values())

    def find_successful_time(self, subjob_name: str) -> float | None:
        """Return the seconds that a subjob's latest attempt took, if it succeeded."""
        row = self._last_rows_by_name.get(subjob_name)
        return (
            self.durations[row]
            if row is not None and self.states[row] in SUCCESSFUL_STATES
            else None
        )

    def filter_rows(self, rows: list[int], states: frozenset[str]) -> list[int]:
        """Return those of `rows` whose state is one of `states`."""
        if self.distinct_states <= states:
            return rows
        return [row for row in rows if self.states[row] in states]

    @cached_property
    def distinct_states(self) -> frozenset[str]:
        return frozenset(self.states)

    def find_rows_in_states(self, states: frozenset[str]) -> list[int]:
        if self.distinct_states.isdisjoint(states):
            return []
        return list(compress(range(len(self)), map(states.__contains__, self.states)))


def merge_intervals(start_times: Iterable[float], end_times: Iterable[float]) -> list[Interval]:
    """Return the union of intervals, as disjoint intervals in ascending order."""
    starts, ends = sorted(start_times), sorted(end_times)
    # No interval is open after the nth end if the next start, the (n+1)th, comes later.
    is_gap = list(map(lt, ends, starts[1:], strict=False))
    return list(
        zip(compress(starts, [True, *is_gap]), compress(ends, [*is_gap, True]), strict=True)
    )


def select_values[T](column: Sequence[T], rows: Iterable[int]) -> list[T]:
    return [column[row] for row in rows]


def group_rows[T](column: Sequence[T], rows: Iterable[int]) -> dict[T, list[int]]:
    """Group `rows` by their value in `column`, keeping their order."""
    if column and column[0] == column[-1] and column.count(column[0]) == len(column):
        # Most large jobs have one step and one size of subjob.
        return {column[0]: all_rows} if (all_rows := list(rows)) else {}
    groups: dict[T, list[int]] = {}
    for row in rows:
        try:
            groups[column[row]].append(row)
        except KeyError:
            groups[column[row]] = [row]
    return groups
