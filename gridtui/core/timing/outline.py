"""The part of a job's timings that is not its attempts: its steps and its wait periods."""

from msgspec import Struct

from gridtui.core.reporting.views import JobView
from gridtui.core.wait_periods import WaitPeriod


class StepOutline(Struct, frozen=True, array_like=True):
    """A step's position in its job's graph."""

    name: str
    dependency_names: tuple[str, ...] = ()
    followed_step_name: str = ""
    is_final: bool = False


class JobOutline(Struct, frozen=True):
    """What a job's timings need besides its attempts."""

    job: JobView
    steps: list[StepOutline]
    wait_periods: list[WaitPeriod]
    previous_job_id: int | None
    """The latest earlier job of the same name that has ended."""
    observed_at: float

    @property
    def wall_seconds(self) -> float:
        """The time from the submit to the job's end, or to `observed_at` until then."""
        ended_at = self.observed_at if self.job.ended_at is None else self.job.ended_at
        return max(0, ended_at - self.job.submitted_at)
