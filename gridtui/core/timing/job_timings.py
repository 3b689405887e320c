"""All that is recorded about a job's use of time, from which clients derive statistics."""

from typing import NamedTuple

from gridtui.core.timing.attempt_table import AttemptTable
from gridtui.core.timing.outline import JobOutline


class JobTimings(NamedTuple):
    """A job with its ended attempts in order of their commit, followed by its live attempts."""

    outline: JobOutline
    table: AttemptTable

    def get_subjob_id(self, row: int) -> str:
        name = self.table.subjob_names[row]
        return f"{self.outline.job.id}.{name}" if name else str(self.outline.job.id)
