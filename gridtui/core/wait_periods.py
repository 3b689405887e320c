"""The periods in which a job waited for something other than a free slot. They are stored."""

from enum import StrEnum
from typing import NamedTuple


class WaitKind(StrEnum):
    """How a period counts in a job's wall time."""

    START_CONDITIONS = "start"
    """The job waited for its start time, parents or files. This counts as queued."""
    BLOCKED = "blocked"
    """The job could make no progress without intervention."""
    UNOBSERVED = "unobserved"
    """A node or the engine was down. This counts as blocked, unless an attempt went on running."""


class WaitPeriod(NamedTuple):
    """One period with one cause. It is stored by position."""

    kind: WaitKind
    cause: str
    started_at: float
    ended_at: float | None = None
