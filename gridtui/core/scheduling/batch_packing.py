"""Decides how many batch jobs a step's subjobs need, on which hosts, and in which arrays."""

from collections import Counter
from math import ceil
from typing import NamedTuple

from gridtui.config.settings import Settings
from gridtui.core.plan import StepPlan, SubjobSpec
from gridtui.core.resources import GrownLimits

DEFAULT_MAX_ARRAY_SIZE = 1000
"""Used when the scheduler reports no limit. All four schedulers allow this size by default."""


class BatchRequirements(NamedTuple):
    """What subjobs of one step must have in common to share batch jobs."""

    host: str = ""
    """The required host, or "" for any."""
    resource_name: str = ""
    """A subjob that holds a resource must not keep it idle behind subjobs that hold none."""
    grown_limits: GrownLimits | None = None


class SubmissionGroup(NamedTuple):
    """The batch jobs of one submission."""

    requirements: BatchRequirements
    batch_job_count: int
    group_size: int
    """The number of subjobs that each batch job runs at a time."""


class HostSelector:
    """Chooses the batch host of each subjob of one job."""

    def __init__(self) -> None:
        self._next_indexes: Counter[tuple[str, ...]] = Counter()

    def select_host(
        self, spec: SubjobSpec | None, hosts: tuple[str, ...], retry_count: int = 0
    ) -> str:
        """Return the first of `hosts`, or the next for each retry. A group is used round-robin."""
        index = retry_count
        if spec and spec.is_node_group:
            index = self._next_indexes[hosts]
            self._next_indexes[hosts] += 1
        return hosts[index % len(hosts)] if hosts else ""


def get_max_attempt_seconds(settings: Settings) -> float | None:
    """Return how long an attempt within its limits can take, or None if it has no `time_limit`."""
    hook_count = bool(settings.pre_exec) + bool(settings.post_exec)
    return settings.time_limit and settings.time_limit + hook_count * settings.hook_time_limit


def plan_submissions(
    plan: StepPlan,
    requirements: BatchRequirements,
    subjob_count: int,
    *,
    live_job_count: int = 0,
    is_resubmission: bool = False,
) -> list[SubmissionGroup]:
    """Return the submissions that give `subjob_count` subjobs a slot each, within `max_jobs`.

    `live_job_count` batch jobs already count towards that limit. A resubmission requests only the
    CPUs that its subjobs can use.
    """
    options = plan.batch_options
    group_size = 1 if requirements.resource_name else options.group_size
    if requirements.grown_limits and plan.memory_bytes:
        # A host that holds the whole group at its first size may not hold it at the grown one.
        group_size = 1
    job_count = min(ceil(subjob_count / group_size), options.max_batch_jobs - live_job_count)
    if is_resubmission:
        group_size = min(group_size, subjob_count)
    array_size = (plan.queue_config and plan.queue_config.max_array_size) or DEFAULT_MAX_ARRAY_SIZE
    return [
        SubmissionGroup(requirements, min(array_size, job_count - first_index), group_size)
        for first_index in range(0, job_count, array_size)
    ]
