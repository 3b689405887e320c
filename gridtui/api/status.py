"""The status of a job, as the API returns it and `status --json` prints it."""

from typing import Self

from msgspec import Struct

from gridtui.core.plan import JobKind
from gridtui.core.reporting.views import JobView
from gridtui.core.states import SUSPENDED_LABEL, JobState


class JobStatus(Struct, frozen=True, kw_only=True):
    """A job at one moment. Times are Unix seconds. The field names are the public JSON keys."""

    id: int
    name: str
    kind: JobKind
    state: JobState
    exit_code: int | None
    """The exit code of `gridtui wait`, or None until the job ends."""
    queue: str
    priority: int
    operator: str
    submitted: float
    started: float | None
    ended: float | None
    reason: str | None
    """Why the job is held or blocked, or was cancelled."""
    blocked: bool
    remedy: str | None
    """What would unblock the job."""
    time_left: float | None
    """The predicted seconds until the job ends, or None if there is no basis."""
    stragglers: int
    """The number of running subjobs that are unusually slow or silent."""
    suspended: bool
    """Whether every subjob that has started and not ended is suspended."""
    counts: dict[str, int]
    """The number of subjobs in each state, omitting zeros."""

    @classmethod
    def from_view(cls, job: JobView) -> Self:
        return cls(
            id=job.id,
            name=job.name,
            kind=job.kind,
            state=job.state,
            exit_code=job.exit_code,
            queue=job.queue,
            priority=job.priority,
            operator=job.operator,
            submitted=job.submitted_at,
            started=job.started_at,
            ended=job.ended_at,
            reason=job.reason or None,
            blocked=job.is_blocked,
            remedy=job.remedy or None,
            time_left=job.remaining_seconds,
            stragglers=job.straggler_count,
            suspended=job.state_label == SUSPENDED_LABEL,
            counts={state.value: count for state, count in job.state_counts.items()},
        )
