"""What is measured and predicted about running work. None of it is stored."""

from typing import NamedTuple

from msgspec import Struct

from gridtui.core.states import SubjobState

NODE_HISTORY_LENGTH = 90
SAMPLED_STATES = frozenset({SubjobState.RUNNING, SubjobState.CANCELLING})


class AttemptUsage(Struct, frozen=True, array_like=True, gc=False):
    """The latest sample of all processes of a running attempt, and of its output."""

    sampled_at: float
    cpu_seconds: float
    cpu_percent: int
    """Of one CPU: since the previous sample or, if there is none, since the attempt started."""
    memory_bytes: int
    peak_memory_bytes: int
    last_line: str
    last_output_at: float | None
    """None if the attempt has printed nothing."""


class NodeUsage(Struct, frozen=True):
    """The CPU and memory use of a whole node, including processes that are not subjobs."""

    used_memory_bytes: int
    total_memory_bytes: int
    cpu_history: tuple[int, ...]
    """Percentages of all CPUs, oldest first. It is empty until there are two samples."""
    memory_history: tuple[int, ...]
    """Percentages of `total_memory_bytes`, oldest first."""


class NodeCounters(NamedTuple):
    """A node's CPU counters at its latest sample."""

    sampled_at: float
    busy_ticks: int
    total_ticks: int


class StepHistory(NamedTuple):
    """How long a step took in earlier jobs of the same name."""

    seconds_by_name: dict[str, float]
    """The usual running time of each subjob."""
    total_seconds: float
    """The sum of `seconds_by_name`."""
    wall_seconds: float
    """From the step's first start to its last end."""


type JobHistory = dict[str, StepHistory]
"""By step name."""


class StepNorms(NamedTuple):
    """What the running time of a step's subjobs is compared with, to find stragglers."""

    usual_seconds_by_name: dict[str, float]
    slowdown: float
    """This job's running times, divided by the usual ones."""
    median_seconds: float | None
    """Of this job's finished subjobs, or None if too few have finished."""
    long_seconds: float
    """Their 90th percentile."""


class Forecast(NamedTuple):
    """A prediction for one job."""

    ends_at: float | None
    """None if there is no basis. For a job that cannot start work now, it is a lower bound."""
    norms_by_step_name: dict[str, StepNorms]
