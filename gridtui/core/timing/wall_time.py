"""Divides a job's wall time into phases in which it was running, queued or blocked."""

from bisect import bisect_right
from collections.abc import Iterable
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from gridtui.core.states import SubjobState
from gridtui.core.timing.attempt_table import Interval, merge_intervals, select_values
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.wait_periods import WaitKind

# It is unknown whether these attempts ran while their node was unreachable.
_UNCONFIRMED_STATES = frozenset({SubjobState.LOST, SubjobState.UNKNOWN})


class PhaseKind(StrEnum):
    """What a job was doing. The values appear in JSON output."""

    RUNNING = "running"
    QUEUED = "queued"
    BLOCKED = "blocked"


class Phase(NamedTuple):
    """A part of a job's wall time, in seconds after its submit. `cause` may be empty."""

    start: float
    end: float
    kind: PhaseKind
    cause: str = ""


def divide_wall_time(timings: JobTimings) -> list[Phase]:
    """Return contiguous phases from the job's submit to its end, or to now."""
    outline, table = timings
    wall_seconds, origin = outline.wall_seconds, outline.job.submitted_at
    running = confirmed = table.busy_intervals
    if not _UNCONFIRMED_STATES.isdisjoint(table.distinct_states):
        rows = table.find_rows_in_states(table.distinct_states - _UNCONFIRMED_STATES)
        confirmed = merge_intervals(
            select_values(table.start_times, rows), select_values(table.end_times, rows)
        )

    def list_waits(wait_kind: WaitKind, phase_kind: PhaseKind) -> list[Phase]:
        return [
            Phase(
                started_at - origin,
                ended_at - origin if ended_at else wall_seconds,
                phase_kind,
                cause,
            )
            for kind, cause, started_at, ended_at in outline.wait_periods
            if kind is wait_kind
        ]

    def list_runs(intervals: list[Interval]) -> list[Phase]:
        return [Phase(start, end, PhaseKind.RUNNING) for start, end in intervals]

    unobserved = list_waits(WaitKind.UNOBSERVED, PhaseKind.BLOCKED)
    # Each layer takes precedence over those before it.
    layers = (
        list_waits(WaitKind.START_CONDITIONS, PhaseKind.QUEUED),
        list_runs(running),
        unobserved,
        list_runs(confirmed) if unobserved else [],
        list_waits(WaitKind.BLOCKED, PhaseKind.BLOCKED),
    )
    phases = [Phase(0, wall_seconds, PhaseKind.QUEUED)] if wall_seconds else []
    for layer in layers:
        phases = _overlay_phases(phases, layer, wall_seconds) if layer else phases
    return phases


def _overlay_phases(base: list[Phase], layer: list[Phase], wall_seconds: float) -> list[Phase]:
    """Return `base`, with its parts that `layer` covers replaced. Equal neighbours are merged."""
    base_starts = [phase.start for phase in base]
    phases: list[Phase] = []

    def append_phase(start: float, end: float, source: Phase) -> None:
        if phases and phases[-1][2:] == source[2:]:
            start = phases.pop().start
        phases.append(Phase(start, end, source.kind, source.cause))

    def copy_base(start: float, end: float) -> None:
        first, last = bisect_right(base_starts, start), bisect_right(base_starts, end)
        times = pairwise([start, *base_starts[first:last], end])
        for index, (lower, upper) in enumerate(times, first - 1):
            if lower < upper:
                append_phase(lower, upper, base[index])

    covered_until = 0.0
    for phase in sorted(layer):
        start, end = max(phase.start, covered_until), min(phase.end, wall_seconds)
        if start < end:
            copy_base(covered_until, start)
            append_phase(start, end, phase)
            covered_until = end
    copy_base(covered_until, wall_seconds)
    return phases


def sum_phases(phases: Iterable[Phase]) -> dict[PhaseKind, float]:
    """Return the total seconds of each kind."""
    totals = dict.fromkeys(PhaseKind, 0.0)
    for start, end, kind, _ in phases:
        totals[kind] += end - start
    return totals
