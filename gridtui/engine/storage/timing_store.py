"""The store's tables of attempt times and wait periods, which are read without loading a job."""

import sqlite3
from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct, field

from gridtui.core.model import Job, Subjob
from gridtui.core.plan import OrderPlan, StepPlan
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.subjob_ranges import isolate_subjob
from gridtui.core.timing.attempt_table import TimedAttempt, TimingChunk, join_chunks, pack_attempts
from gridtui.core.timing.outline import StepOutline
from gridtui.core.wait_periods import WaitPeriod
from gridtui.engine.storage.schema import AttemptHistoryRecord, restore_attempt
from gridtui.formats.json_records import decode_record, encode_record
from gridtui.runner.shared.protocol import AttemptResult

_MAX_PAGE_CHUNK_COUNT = 4000
_MAX_PAGE_BYTES = 2**20


class _StepEdges(Struct):
    """The fields of a stored StepPlan that define the graph. The subjobs' specs are skipped."""

    name: str = field(name="name")
    dependency_names: tuple[str, ...] = field(name="after", default=())
    followed_step_name: str = field(name="follows", default="")
    is_final: bool = field(name="final", default=False)
    order: OrderPlan | None = field(name="order", default=None)


def build_step_outline(plan: StepPlan | _StepEdges) -> StepOutline:
    transfers = plan.order.value_transfers if plan.order else ()
    source_names = (transfer.source_step_name for transfer in transfers)
    return StepOutline(
        name=plan.name,
        dependency_names=(*plan.dependency_names, *source_names),
        followed_step_name=plan.followed_step_name,
        is_final=plan.is_final,
    )


class TimingStore:
    """Reads and writes the `timings` and `waits` tables, inside the caller's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def write_effects(self, state: SchedulerState, results: Mapping[int, AttemptResult]) -> None:
        """Add a chunk for each job with ended attempts, and the wait periods that ended.

        `results` has the results of the ended attempts, by attempt id.
        """
        attempts_by_job: dict[Job, list[TimedAttempt]] = defaultdict(list)
        for attempt, end_state, _ in state.effects.ended_attempts:
            timing = TimedAttempt(attempt, end_state)
            if result := results.get(attempt.id):
                timing.cpu_seconds = result.cpu_seconds
                timing.peak_memory_bytes = result.peak_memory_bytes
            attempts_by_job[attempt.subjob.step.job].append(timing)
        for job, attempts in attempts_by_job.items():
            self._write_chunk(state, job, attempts)
        for job, period in state.effects.ended_wait_periods:
            self._db.execute("INSERT INTO waits VALUES (?, ?)", (job.id, encode_record(period)))

    def _write_chunk(self, state: SchedulerState, job: Job, attempts: list[TimedAttempt]) -> None:
        chunk = pack_attempts(attempts, state.nodes, state.now)
        if chunk.numbers:
            row = job.id, self.get_last_position(job.id) + 1, *chunk
            self._db.execute("INSERT INTO timings VALUES (?, ?, ?, ?)", row)

    def get_last_position(self, job_id: int) -> int:
        """Return the position of the job's newest chunk. Positions start at 1."""
        query = "SELECT max(position) FROM timings WHERE job = ?"
        return self._db.execute(query, (job_id,)).fetchone()[0] or 0

    def needs_rebuild(self, job_id: int) -> bool:
        """Return whether the job is from format version 1, and has not been rebuilt since."""
        query = "SELECT 1 FROM timings WHERE job = ? AND position = 0"
        return self._db.execute(query, (job_id,)).fetchone() is not None

    def rebuild_timings(self, state: SchedulerState, job: Job) -> None:
        """Replace the timings of `job` with those of its attempts' full records."""
        rows = self._db.execute(
            "SELECT step, subjob, record FROM attempts WHERE job = ?", (job.id,)
        )
        timings = (
            _restore_timing(
                isolate_subjob(job.steps[step], index), decode_record(text, AttemptHistoryRecord)
            )
            for step, index, text in rows
        )
        attempts = [timing for timing in timings if timing.attempt.ended_at is not None]
        self._db.execute("DELETE FROM timings WHERE job = ?", (job.id,))
        self._write_chunk(state, job, attempts)

    def read_page(self, job_id: int, after_position: int) -> tuple[TimingChunk, int]:
        """Return some of the chunks after `after_position` as one, and the last one's position."""
        rows = self._db.execute(
            "SELECT position, numbers, labels FROM timings WHERE job = ? AND position > ? "
            "ORDER BY position LIMIT ?",
            (job_id, after_position, _MAX_PAGE_CHUNK_COUNT),
        )
        chunks, size_bytes = [], 0
        for position, numbers, labels in rows:
            chunks.append((numbers, labels))
            after_position = position
            size_bytes += len(numbers)
            if size_bytes >= _MAX_PAGE_BYTES:
                break
        rows.close()
        return join_chunks(chunks), after_position

    def list_wait_periods(self, job_id: int) -> list[WaitPeriod]:
        rows = self._db.execute("SELECT record FROM waits WHERE job = ?", (job_id,))
        return [decode_record(text, WaitPeriod) for (text,) in rows]

    def list_step_outlines(self, job_id: int) -> list[StepOutline]:
        rows = self._db.execute("SELECT plan FROM steps WHERE job = ? ORDER BY step", (job_id,))
        return [build_step_outline(decode_record(text, _StepEdges)) for (text,) in rows]


def _restore_timing(subjob: Subjob, record: AttemptHistoryRecord) -> TimedAttempt:
    return TimedAttempt(
        attempt=restore_attempt(subjob, record.attempt),
        state=record.state,
        cpu_seconds=record.result.cpu_seconds,
        peak_memory_bytes=record.result.peak_memory_bytes,
    )
