"""Builds a job's timings from a list of attempts, and serves them from a FakeEngine."""

import struct
from typing import NamedTuple

from gridtui.core.plan import JobKind
from gridtui.core.reporting.views import JobView
from gridtui.core.states import JobState
from gridtui.core.timing.attempt_table import AttemptTable, TimingChunk
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.outline import JobOutline, StepOutline
from gridtui.core.wait_periods import WaitPeriod
from gridtui.protocol.responses import TimingPage

SUBMITTED_AT = 1_799_979_800.0


class AttemptRow(NamedTuple):
    """One attempt, with times in seconds after the submit."""

    name: str
    node: str
    start: float
    end: float
    state: str = "succeeded"
    step: str = "main"
    number: int = 1
    slot_count: int = 1
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0
    requested_memory_bytes: int = 0


def pack_rows(rows, node_slot_count=3):
    """Pack `rows` without the product's code, so that a change of the stored format fails."""
    numbers = b"".join(
        struct.pack(
            "<10d", row.start, row.end, 0, row.number, row.slot_count, node_slot_count, 1, *row[-3:]
        )
        for row in rows
    )
    labels = "".join(f"{row.step}\0{row.name}\0{row.node}\0{row.state}\0" for row in rows)
    return TimingChunk(numbers, labels.encode())


def build_outline(
    rows, *, job_id=4, wall_seconds=None, waits=(), steps=None, previous_job_id=None, is_live=False
):
    """Return an outline. Each of `waits` is a WaitKind, a cause, a start and an end."""
    if wall_seconds is None:
        wall_seconds = max((row.end for row in rows), default=0)
    job = JobView(
        id=job_id,
        name="sales",
        kind=JobKind.GRID,
        state=JobState.RUNNING if is_live else JobState.SUCCEEDED,
        exit_code=None,
        reason="",
        queue="main",
        priority=10,
        operator="operator",
        submitted_at=SUBMITTED_AT,
        started_at=SUBMITTED_AT,
        ended_at=None if is_live else SUBMITTED_AT + wall_seconds,
        state_counts={},
    )
    return JobOutline(
        job=job,
        steps=steps or [StepOutline(name) for name in dict.fromkeys(row.step for row in rows)],
        wait_periods=[
            WaitPeriod(kind, cause, SUBMITTED_AT + start, SUBMITTED_AT + end)
            for kind, cause, start, end in waits
        ],
        previous_job_id=previous_job_id,
        observed_at=SUBMITTED_AT + wall_seconds,
    )


def build_timings(rows, **outline_fields):
    return JobTimings(build_outline(rows, **outline_fields), AttemptTable(pack_rows(rows)))


def serve_timings(engine, jobs):
    """Make `engine` serve `jobs`, which maps a job id to its rows and its outline's fields."""

    def iter_timing_pages(request):
        rows, fields = jobs[int(request.target_id)]
        chunk = pack_rows(rows)
        outline = build_outline(rows, job_id=int(request.target_id), **fields)
        yield TimingPage(b"".join(chunk), len(chunk.numbers), 0, outline)

    engine.iter_timing_pages = iter_timing_pages
