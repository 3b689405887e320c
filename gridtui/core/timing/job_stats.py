"""A job's statistics. The declared field names are the keys of `gridtui stats --json`."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from functools import cached_property
from heapq import nlargest
from itertools import chain, pairwise
from math import ceil, sumprod
from statistics import median

from msgspec import Struct, field

from gridtui.core.model import ENGINE_HOST_NODE_NAME
from gridtui.core.states import FAILURE_STATES, SUCCESSFUL_STATES, TERMINAL_STATES
from gridtui.core.timing.attempt_table import AttemptTable, group_rows, select_values
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.slow_nodes import SlowNode, find_slow_nodes
from gridtui.core.timing.wall_time import Phase, PhaseKind, divide_wall_time, sum_phases
from gridtui.formats.nodesets import get_natural_sort_key

_SLOWEST_COUNT = 5
_MAX_BIN_COUNT = 8
_MAX_LINEAR_RANGE = 20
"""If the longest time exceeds the median by this factor, the bins grow exponentially."""
_ROUND_SECONDS = (
    *(factor / 10**exponent for exponent in (3, 2, 1, 0) for factor in (1, 2, 5)),
    *(10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(86400 * 2**exponent for exponent in range(16)),
)


class TimeSummary(Struct, frozen=True):
    """The times of the subjobs of a step or a node that have ended, by their last attempts."""

    subjob_count: int = field(name="count")
    failed_attempt_count: int = field(name="failed_attempts")
    median_seconds: float | None = field(name="median_time")
    p95_seconds: float | None = field(name="p95_time")
    max_seconds: float | None = field(name="max_time")


class StepUsage(Struct, frozen=True):
    """What the subjobs of a step used, and what each one requested."""

    requested_cpu_count: float = field(name="cpus")
    used_cpu_count: float | None = field(name="cpus_used")
    """The CPU time divided by the elapsed time."""
    requested_memory_bytes: int | None = field(name="memory")
    median_memory_bytes: int | None = field(name="median_peak_memory")
    max_memory_bytes: int | None = field(name="max_peak_memory")
    max_memory_subjob_id: str | None = field(name="max_peak_memory_id")


class HistogramBin(Struct, frozen=True):
    """The number of subjobs that took at least `lower_seconds`, and less than `upper_seconds`."""

    lower_seconds: float = field(name="from")
    upper_seconds: float = field(name="to")
    subjob_count: int = field(name="count")


class SubjobTime(Struct, frozen=True):
    """A subjob's last attempt, and the subjob's time in the job that it is compared with."""

    subjob_id: str = field(name="id")
    step_name: str = field(name="step")
    state: str = field(name="state")
    node_name: str = field(name="node")
    seconds: float = field(name="time")
    earlier_seconds: float | None = field(name="against_time")


class WaitTotal(Struct, frozen=True):
    """The part of the queued or blocked time that has one cause."""

    kind: PhaseKind = field(name="state")
    cause: str = field(name="cause")
    seconds: float = field(name="time")


class JobSummary(Struct, frozen=True):
    """The statistics by which two jobs are compared."""

    job_id: int = field(name="id")
    name: str = field(name="name")
    state: str = field(name="state")
    wall_seconds: float = field(name="wall_time")
    running_seconds: float = field(name="running_time")
    queued_seconds: float = field(name="queued_time")
    blocked_seconds: float = field(name="blocked_time")
    waits: list[WaitTotal] = field(name="waits")
    steps: dict[str, TimeSummary] = field(name="steps")
    nodes: dict[str, TimeSummary] = field(name="nodes")

    @property
    def seconds_by_phase(self) -> dict[PhaseKind, float]:
        return {
            PhaseKind.RUNNING: self.running_seconds,
            PhaseKind.QUEUED: self.queued_seconds,
            PhaseKind.BLOCKED: self.blocked_seconds,
        }


class JobStats(JobSummary, frozen=True):
    """All statistics of a job, with the summary of the job that it is compared with."""

    has_ended: bool = field(name="ended")
    histogram: list[HistogramBin] = field(name="histogram")
    slowest_subjobs: list[SubjobTime] = field(name="slowest")
    slow_nodes: list[SlowNode] = field(name="slow_nodes")
    slot_count: int | None = field(name="slots")
    """All slots of the nodes that the job used. It is None on a batch queue."""
    mean_used_slot_count: float | None = field(name="slots_used")
    """The mean over the time in which the job was running."""
    usage_by_step: dict[str, StepUsage] = field(name="usage")
    earlier: JobSummary | None = field(name="against")


class JobAnalysis:
    """Computes the statistics of one job."""

    def __init__(self, timings: JobTimings) -> None:
        self.timings = timings
        self.phases = divide_wall_time(timings)
        self._table = table = timings.table
        self._rows = table.filter_rows(table.list_last_rows(), TERMINAL_STATES)
        """The last attempt of each subjob, if it has ended."""
        self._rows_by_step = group_rows(table.step_names, self._rows)

    @cached_property
    def _rows_by_step_and_node(self) -> dict[str, dict[str, list[int]]]:
        node_names = self._table.node_names
        return {name: group_rows(node_names, rows) for name, rows in self._rows_by_step.items()}

    @cached_property
    def _times_by_step_and_node(self) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
        """The sorted durations of each step, and those of each node."""
        by_step: dict[str, list[float]] = defaultdict(list)
        by_node: dict[str, list[float]] = defaultdict(list)
        for step_name, rows_by_node in self._rows_by_step_and_node.items():
            for node_name, rows in rows_by_node.items():
                times = sorted(select_values(self._table.durations, rows))
                by_step[step_name] += times
                by_node[node_name] += times
        # These sorts only merge sorted runs, which is several times faster than sorting anew.
        for times in chain(by_step.values(), by_node.values()):
            times.sort()
        return by_step, by_node

    def build_summary(self) -> JobSummary:
        outline, table = self.timings
        totals = sum_phases(self.phases)
        failed_rows = [
            row for row in table.find_rows_in_states(FAILURE_STATES) if table.primary_flags[row]
        ]

        def summarize_groups(
            column: list[str], groups: dict[str, list[float]]
        ) -> dict[str, TimeSummary]:
            failed_counts = Counter(select_values(column, failed_rows))
            return {
                name: _summarize_times(groups.get(name, []), failed_counts[name])
                for name in [*groups, *failed_counts.keys() - groups]
            }

        times_by_step, times_by_node = self._times_by_step_and_node
        steps = summarize_groups(table.step_names, times_by_step)
        nodes = summarize_groups(table.node_names, times_by_node)
        nodes.pop(ENGINE_HOST_NODE_NAME, None)
        return JobSummary(
            job_id=outline.job.id,
            name=outline.job.name,
            state=outline.job.state_label,
            wall_seconds=outline.wall_seconds,
            running_seconds=totals[PhaseKind.RUNNING],
            queued_seconds=totals[PhaseKind.QUEUED],
            blocked_seconds=totals[PhaseKind.BLOCKED],
            waits=_sum_waits(self.phases),
            # A step that a reload has removed comes last.
            steps={step.name: steps[step.name] for step in outline.steps if step.name in steps}
            | steps,
            nodes={name: nodes[name] for name in sorted(nodes, key=get_natural_sort_key)},
        )

    def find_slow_nodes(self, earlier_table: AttemptTable | None) -> list[SlowNode]:
        table = self._table
        successful_rows = {
            step_name: {
                node_name: rows
                for node_name, node_rows in rows_by_node.items()
                if (rows := table.filter_rows(node_rows, SUCCESSFUL_STATES))
            }
            for step_name, rows_by_node in self._rows_by_step_and_node.items()
            if table.slot_counts[self._rows_by_step[step_name][0]]
        }
        return find_slow_nodes(table, successful_rows, earlier_table)

    def build_stats(self, earlier: JobAnalysis | None) -> JobStats:
        """Return the job's statistics, compared with those of `earlier` if it is given."""
        table, summary = self._table, self.build_summary()
        earlier_table = earlier.timings.table if earlier else None
        slowest_subjobs = [
            SubjobTime(
                subjob_id=self.timings.get_subjob_id(row),
                step_name=table.step_names[row],
                state=table.states[row],
                node_name=table.node_names[row],
                seconds=table.durations[row],
                earlier_seconds=earlier_table.find_successful_time(table.subjob_names[row])
                if earlier_table
                else None,
            )
            for row in nlargest(_SLOWEST_COUNT, self._rows, table.durations.__getitem__)
        ]
        times_by_step, _ = self._times_by_step_and_node
        slot_counts = dict(zip(table.node_names, table.node_slot_counts, strict=True))
        slot_counts.pop(ENGINE_HOST_NODE_NAME, None)
        is_slot_count_known = slot_counts and all(slot_counts.values())
        return JobStats(
            **{name: getattr(summary, name) for name in JobSummary.__struct_fields__},
            has_ended=self.timings.outline.job.ended_at is not None,
            histogram=build_histogram(list(chain.from_iterable(times_by_step.values()))),
            slowest_subjobs=slowest_subjobs,
            slow_nodes=self.find_slow_nodes(earlier_table),
            slot_count=int(sum(slot_counts.values())) if is_slot_count_known else None,
            mean_used_slot_count=self._compute_mean_slots(),
            usage_by_step={
                name: self._summarize_usage(rows)
                for name in summary.steps
                if (rows := self._rows_by_step.get(name)) and table.slot_counts[rows[0]]
            },
            earlier=earlier.build_summary() if earlier else None,
        )

    def _compute_mean_slots(self) -> float | None:
        table = self._table
        slot_seconds = sumprod(table.slot_counts, table.end_times)
        slot_seconds -= sumprod(table.slot_counts, table.start_times)
        # An attempt that is lost or stalled holds its slots while the job is blocked, too.
        busy_seconds = sum(end - start for start, end in table.busy_intervals)
        return slot_seconds / busy_seconds if busy_seconds else None

    def _summarize_usage(self, rows: list[int]) -> StepUsage:
        table = self._table
        elapsed_seconds = sum(select_values(table.durations, rows))
        cpu_seconds = sum(select_values(table.cpu_times, rows))
        peak_sizes = select_values(table.peak_memory_sizes, rows)
        max_bytes = max(peak_sizes)
        max_row = rows[peak_sizes.index(max_bytes)]
        return StepUsage(
            requested_cpu_count=table.slot_counts[rows[-1]],
            used_cpu_count=cpu_seconds / elapsed_seconds if elapsed_seconds > 0 else None,
            requested_memory_bytes=int(table.requested_memory_sizes[max_row]) or None,
            median_memory_bytes=int(median(filter(None, peak_sizes))) if max_bytes else None,
            max_memory_bytes=int(max_bytes) or None,
            max_memory_subjob_id=self.timings.get_subjob_id(max_row) if max_bytes else None,
        )


def _summarize_times(times: list[float], failed_count: int) -> TimeSummary:
    """Summarize `times`, which are in ascending order."""
    return TimeSummary(
        subjob_count=len(times),
        failed_attempt_count=failed_count,
        median_seconds=median(times) if times else None,
        p95_seconds=times[ceil(len(times) * 95 / 100) - 1] if times else None,
        max_seconds=times[-1] if times else None,
    )


def _sum_waits(phases: list[Phase]) -> list[WaitTotal]:
    """Return the total time of each known cause, longest first."""
    totals: dict[tuple[PhaseKind, str], float] = defaultdict(float)
    for start, end, kind, cause in phases:
        if cause:
            totals[kind, cause] += end - start
    waits = [WaitTotal(kind, cause, seconds) for (kind, cause), seconds in totals.items()]
    return sorted(waits, key=lambda wait: -wait.seconds)


def round_up_interval(seconds: float) -> float:
    """Return the shortest round interval, such as 0.5 s or 15 min, of at least `seconds`."""
    return _ROUND_SECONDS[min(bisect_left(_ROUND_SECONDS, seconds), len(_ROUND_SECONDS) - 1)]


def build_histogram(durations: list[float]) -> list[HistogramBin]:
    """Count `durations` in adjacent bins with round bounds."""
    if not durations:
        return []
    times = sorted(durations)
    shortest, longest = max(times[0], 0), times[-1]
    if longest > _MAX_LINEAR_RANGE * max(median(times), _ROUND_SECONDS[0]):
        candidates = [0, *_ROUND_SECONDS]
        first = bisect_right(candidates, shortest) - 1
        last = min(bisect_right(candidates, longest), len(candidates) - 1)
        stride = ceil((last - first) / _MAX_BIN_COUNT)
        bounds = [*candidates[first:last:stride], candidates[last]]
    else:
        # Differences of under 1% are not worth a bin of their own.
        width = round_up_interval(max((longest - shortest) / (_MAX_BIN_COUNT - 1), longest / 100))
        indexes = range(int(shortest / width), int(longest / width) + 2)
        bounds = [round(index * width, 3) for index in indexes]
    offsets = [0, *(bisect_left(times, bound) for bound in bounds[1:-1]), len(times)]
    return [
        HistogramBin(lower, upper, end - start)
        for (lower, upper), (start, end) in zip(pairwise(bounds), pairwise(offsets), strict=True)
    ]
