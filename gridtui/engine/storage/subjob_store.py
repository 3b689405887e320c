"""Stores the states of subjobs: a row for each, or one row for a range of equal ones."""

import heapq
import sqlite3
from collections.abc import Iterable, Iterator
from operator import attrgetter

from gridtui.core.model import IndexRange, Job, Subjob
from gridtui.core.quarantine import is_placeholder
from gridtui.core.scheduling.scheduler_state import SubjobKey
from gridtui.core.subjob_ranges import isolate_range, resolve_ranges
from gridtui.engine.storage.leases import MIN_LEASE_LENGTH, group_into_leases, load_leased_records
from gridtui.engine.storage.schema import SubjobRecord, build_subjob_record, restore_subjobs
from gridtui.formats.json_records import decode_record, encode_finite_record

_get_record_fields = attrgetter("step", *SubjobRecord.__struct_fields__)


class SubjobStore:
    """The `subjobs` and `subjob_ranges` tables. Writes are in the caller's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def write_subjobs(self, changes: Iterable[Subjob | IndexRange]) -> None:
        """Write the present state of the subjobs in `changes`."""
        unstarted, live, single_subjobs = [], [], []
        for subjob in resolve_ranges(changes):
            if subjob.latest_attempt is None:
                unstarted.append(subjob)
            elif subjob.latest_attempt.ended_at is None:
                live.append(subjob)
            else:
                single_subjobs.append(subjob)
        for lease in group_into_leases(live):
            if len(lease) < MIN_LEASE_LENGTH:
                single_subjobs += lease
            else:
                self._write_range(lease[0], lease[-1].stop_index)
        for subjob, stop_index in _merge_equal_neighbors(unstarted):
            job = subjob.step.job
            # The rows of a job that was quarantined stay until it is cancelled.
            if is_placeholder(job) and job.status.ended_at is None:
                continue
            if stop_index == subjob.index + 1:
                single_subjobs.append(subjob)
            else:
                self._write_range(subjob, stop_index)
        rows = [
            (*get_subjob_key(subjob), encode_finite_record(build_subjob_record(subjob)))
            for subjob in single_subjobs
        ]
        self._db.executemany("REPLACE INTO subjobs VALUES (?, ?, ?, ?)", rows)

    def _write_range(self, first: Subjob, stop_index: int) -> None:
        """Add one row from `first` to just before `stop_index`, and delete those that it covers."""
        key = *get_subjob_key(first), stop_index
        record = encode_finite_record(build_subjob_record(first))
        db, condition = self._db, "job = ?1 AND step = ?2"
        db.execute(f"DELETE FROM subjobs WHERE {condition} AND subjob >= ?3 AND subjob < ?4", key)
        db.execute(
            f"DELETE FROM subjob_ranges WHERE {condition} AND start BETWEEN ?3 AND ?4 "
            "AND stop <= ?4",
            key,
        )
        db.execute("INSERT INTO subjob_ranges VALUES (NULL, ?, ?, ?, ?, ?)", (*key, record))

    def renumber_subjobs(self, job: Job, new_keys: dict[SubjobKey, SubjobKey | None]) -> None:
        """Move a reloaded job's attempts to `new_keys`, and delete the rows under the old keys."""
        db = self._db
        rows = db.execute(
            "SELECT step, subjob, number, record FROM attempts WHERE job = ?", (job.id,)
        )
        moved_rows = [(job.id, *key, *row[2:]) for row in rows if (key := new_keys.get(row[:2]))]
        for table in ("subjobs", "attempts"):
            db.executemany(
                f"DELETE FROM {table} WHERE (job, step, subjob) = (?, ?, ?)",
                ((job.id, *key) for key in new_keys),
            )
        db.executemany("REPLACE INTO attempts VALUES (?, ?, ?, ?, ?)", moved_rows)
        # A stored range may cover indexes that other subjobs have now.
        if db.execute("DELETE FROM subjob_ranges WHERE job = ?", (job.id,)).rowcount:
            self.write_subjobs(job.subjobs)

    def restore_subjobs(self, job: Job) -> None:
        """Give the subjobs of `job`, which has just been built, their stored states."""
        query = "SELECT step, start, stop, record FROM subjob_ranges WHERE job = ? ORDER BY id"
        for step_index, start, stop, text in self._db.execute(query, (job.id,)):
            record = decode_record(text, SubjobRecord)
            if record.latest_attempt is None:
                restore_subjobs(isolate_range(job.steps[step_index], start, stop), record)
        query = "SELECT step, subjob, record FROM subjobs WHERE job = ? ORDER BY 1, 2"
        single_records = (
            ((step_index, index), decode_record(text, SubjobRecord))
            for step_index, index, text in self._db.execute(query, (job.id,))
        )
        # In order of index, each split of a range moves the fewest objects.
        leased = sorted(load_leased_records(self._db, job.id).items())
        for (step_index, index), record in heapq.merge(single_records, leased):
            restore_subjobs(isolate_range(job.steps[step_index], index, index + 1), record)
        job.recount_states()


def get_subjob_key(subjob: Subjob) -> tuple[int, int, int]:
    """Return the job id, step index and index under which `subjob` is stored."""
    return subjob.step.job.id, subjob.step.index, subjob.index


def _merge_equal_neighbors(subjobs: list[Subjob]) -> Iterator[tuple[Subjob, int]]:
    """Yield the first of each sequence of consecutive, equal `subjobs`, and its stop index."""
    if not subjobs:
        return
    first = subjobs[0]
    fields, stop_index = _get_record_fields(first), first.index
    for subjob in subjobs:
        if subjob.index != stop_index or _get_record_fields(subjob) != fields:
            yield first, stop_index
            first = subjob
            fields = _get_record_fields(first)
        stop_index = subjob.stop_index
    yield first, stop_index
