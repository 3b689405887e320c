"""The store's table of batch pools and submissions, from which a new engine finds their spools."""

import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

type StoredSubmission = tuple[Path, str | None]
"""A spool directory, and the scheduler's id: None before the submit command, and "" if unknown."""


class SubmissionStore:
    """Reads and writes the `submissions` table. Writes raise sqlite3.Error."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self._quarantined_job_ids_by_pool_tag: dict[str, int] = {}

    def quarantine_pool(self, pool_tag: str, job_id: int) -> None:
        """Omit the pool's submissions from `load_submissions`, so that their files are kept."""
        self._quarantined_job_ids_by_pool_tag[pool_tag] = job_id

    def load_submissions(self) -> dict[str, StoredSubmission]:
        """Return the submissions of all jobs that are not quarantined, by tag."""
        return dict(self._iter_submissions(quarantined_job_id=None))

    def list_quarantined_ids(self, job_id: int) -> dict[str, str]:
        """Return the scheduler id, or "" if unknown, of a quarantined job's submissions, by tag."""
        submissions = self._iter_submissions(job_id)
        return {tag: value for tag, (_, value) in submissions if value is not None}

    def _iter_submissions(
        self, quarantined_job_id: int | None
    ) -> Iterator[tuple[str, StoredSubmission]]:
        job_ids = self._quarantined_job_ids_by_pool_tag
        query = "SELECT tag, folder, job FROM submissions"
        for tag, path, submission_id in self._db.execute(query):
            directory = Path(os.fsdecode(path))
            # A pool has a row of its own, and its submissions are in its subdirectories.
            if (job_ids.get(tag) or job_ids.get(directory.parent.name)) == quarantined_job_id:
                yield tag, (directory, submission_id)

    def save_submission(self, tag: str, spool_directory: Path, submission_id: str | None) -> None:
        row = tag, os.fsencode(spool_directory), submission_id
        self._db.execute("REPLACE INTO submissions VALUES (?, ?, ?)", row)

    def delete_submission(self, tag: str) -> None:
        self._db.execute("DELETE FROM submissions WHERE tag = ?", (tag,))
