"""Stores the live attempts of consecutive subjobs, dispatched together, as one row.

Such a *lease* is a row of `subjob_ranges` whose record has an attempt. That is the record of the
first subjob. Each later one differs from its predecessor only in its attempt id, which is 1 higher.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import structs

from gridtui.core.model import Subjob
from gridtui.core.scheduling.scheduler_state import SubjobKey
from gridtui.engine.storage.schema import SubjobRecord, build_subjob_record
from gridtui.formats.json_records import decode_record

MIN_LEASE_LENGTH = 8
"""For fewer subjobs, a row for each is cheaper."""


def group_into_leases(subjobs: Iterable[Subjob]) -> Iterator[list[Subjob]]:
    """Divide `subjobs`, which have attempts, into the longest sequences that a lease can store."""
    lease: list[Subjob] = []
    expected_record = None
    for subjob in subjobs:
        record = build_subjob_record(subjob)
        if lease and not (
            record == expected_record
            and subjob.step is lease[-1].step
            and subjob.index == lease[-1].index + 1
        ):
            yield lease
            lease = []
        lease.append(subjob)
        expected_record = record
        assert expected_record.latest_attempt
        expected_record.latest_attempt.id += 1
    if lease:
        yield lease


def load_leased_records(db: sqlite3.Connection, job_id: int) -> dict[SubjobKey, SubjobRecord]:
    """Return the records of a job's leases that no later row overrides. Skip invalid rows."""
    records: dict[SubjobKey, SubjobRecord] = {}
    query = "SELECT step, start, stop, record FROM subjob_ranges WHERE job = ? ORDER BY id"
    for step_index, start, stop, text in db.execute(query, (job_id,)):
        with suppress(ValueError, TypeError):
            record = decode_record(text, SubjobRecord)
            if attempt := record.latest_attempt:
                for index in _find_indexes_without_row(db, job_id, step_index, start, stop):
                    own_attempt = structs.replace(attempt, id=attempt.id + index - start)
                    records[step_index, index] = structs.replace(record, latest_attempt=own_attempt)
            else:
                _delete_covered_records(records, step_index, range(start, stop))
    return records


def _delete_covered_records(
    records: dict[SubjobKey, SubjobRecord], step_index: int, indexes: range
) -> None:
    """Delete the records at `indexes`, in time proportional to the smaller of the two."""
    if len(records) < len(indexes):
        covered_indexes: Iterable[int] = [index for _, index in records if index in indexes]
    else:
        covered_indexes = indexes
    for index in covered_indexes:
        records.pop((step_index, index), None)


def _find_indexes_without_row(
    db: sqlite3.Connection, job_id: int, step_index: int, start: int, stop: int
) -> set[int]:
    query = "SELECT subjob FROM subjobs WHERE job = ? AND step = ? AND subjob >= ? AND subjob < ?"
    rows = db.execute(query, (job_id, step_index, start, stop))
    return set(range(start, stop)) - {index for (index,) in rows}
