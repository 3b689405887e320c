"""The limit on the number of subjobs in one job, which is checked before any is created."""

from collections.abc import Iterable

from gridtui.core.plan import StepPlan
from gridtui.errors import JobTooLargeError

MAX_JOB_SUBJOBS = 2_000_000


def count_subjobs(steps: Iterable[StepPlan]) -> int:
    """Return the number of subjobs that `steps` define so far. A followed step must come first."""
    counts: dict[str, int] = {}
    for step in steps:
        own_count = len(step.subjob_specs) or step.subjob_count
        counts[step.name] = counts.get(step.followed_step_name, own_count)
    return sum(counts.values())


def check_subjob_count(subjob_count: int) -> None:
    """Raise JobTooLargeError if a job cannot have `subjob_count` subjobs."""
    if subjob_count > MAX_JOB_SUBJOBS:
        raise JobTooLargeError(
            f"The job would have more than {MAX_JOB_SUBJOBS:,} subjobs, which is the limit. "
            "Split it into several jobs."
        )
