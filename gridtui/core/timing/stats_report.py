"""The text of a job's statistics, which the command line and the console both show."""

from typing import NamedTuple

from gridtui.core.timing.job_stats import JobStats, JobSummary, StepUsage, TimeSummary
from gridtui.core.timing.slow_nodes import SlowNode
from gridtui.formats.durations import format_duration
from gridtui.formats.text import format_count
from gridtui.runner.shared.sizes import format_memory_size

_MIN_CHANGE_FRACTION = 0.1
_MIN_CHANGE_SECONDS = 1
_MIN_STEP_FACTOR = 1.5
_MIN_SUBJOB_FACTOR = 2
_MAX_FINDING_COUNT = 3
"""For each kind of finding."""


class ReportTable(NamedTuple):
    """A table whose first column names its rows. A cell is None if its value is not known."""

    headings: list[str]
    rows: list[list[str | None]]


def format_slow_node(node: SlowNode) -> str:
    return f"{node.node_name} is {node.factor:.1f}× slower than the others"


def list_findings(stats: JobStats) -> list[str]:
    """Return a sentence for each outlier, and for each large difference from the earlier job."""
    earlier = stats.earlier
    findings = []
    for node in stats.slow_nodes[:_MAX_FINDING_COUNT]:
        basis = f"job {earlier.job_id}" if earlier and node.is_matched_by_name else "their steps"
        count = format_count(node.subjob_count, "subjob")
        findings.append(f"{format_slow_node(node)} ({count}, relative to {basis}).")
    if other_count := len(stats.slow_nodes[_MAX_FINDING_COUNT:]):
        findings.append(
            f"So {'are' if other_count > 1 else 'is'} {format_count(other_count, 'more node')}."
        )
    if earlier:
        findings += _describe_wall_time_change(stats, earlier)
        findings += _describe_slower_steps(stats, earlier)[:_MAX_FINDING_COUNT]
        findings += _describe_slower_subjobs(stats, earlier)[:_MAX_FINDING_COUNT]
    return findings


def _describe_wall_time_change(stats: JobStats, earlier: JobSummary) -> list[str]:
    change = stats.wall_seconds - earlier.wall_seconds
    threshold = max(_MIN_CHANGE_SECONDS, _MIN_CHANGE_FRACTION * earlier.wall_seconds)
    if (abs(change) if stats.has_ended else change) < threshold:
        return []
    earlier_times = earlier.seconds_by_phase
    changes = {
        kind: seconds - earlier_times[kind] for kind, seconds in stats.seconds_by_phase.items()
    }
    parts = ", ".join(
        f"{kind} {'+' if seconds > 0 else '-'}{format_duration(abs(seconds))}"
        for kind, seconds in sorted(changes.items(), key=lambda item: -abs(item[1]))
        if abs(seconds) >= _MIN_CHANGE_FRACTION * abs(change)
    )
    verb = "took" if stats.has_ended else "has taken"
    amount = f"{format_duration(abs(change))} {'longer' if change > 0 else 'less'}"
    return [f"It {verb} {amount} than job {earlier.job_id}: {parts}."]


def _describe_slowdown(
    subject: str, seconds: float | None, earlier_seconds: float | None, min_factor: float
) -> str:
    """Return a clause such as "SUBJECT took 2.0× as long", or "" if the change is small."""
    if not (seconds and earlier_seconds) or seconds - earlier_seconds < _MIN_CHANGE_SECONDS:
        return ""
    factor = seconds / earlier_seconds
    return f"{subject} took {factor:.1f}× as long" if factor >= min_factor else ""


def _describe_slower_steps(stats: JobStats, earlier: JobSummary) -> list[str]:
    """Describe the steps of several subjobs. `_describe_slower_subjobs` covers the others."""
    clauses = (
        _describe_slowdown(
            f"The median subjob of step {name}",
            step.median_seconds,
            earlier.steps[name].median_seconds,
            _MIN_STEP_FACTOR,
        )
        for name, step in stats.steps.items()
        if name in earlier.steps and step.subjob_count > 1
    )
    return [f"{clause} as in job {earlier.job_id}." for clause in clauses if clause]


def _compute_step_factor(stats: JobStats, earlier: JobSummary, step_name: str) -> float:
    """Return how many times longer the median of a step of several subjobs is, and at least 1."""
    step, earlier_step = stats.steps[step_name], earlier.steps.get(step_name)
    if (
        step.subjob_count > 1
        and step.median_seconds
        and earlier_step
        and earlier_step.median_seconds
    ):
        return max(1, step.median_seconds / earlier_step.median_seconds)
    return 1


def _describe_slower_subjobs(stats: JobStats, earlier: JobSummary) -> list[str]:
    """Describe those of the slowest subjobs whose node or step does not explain their time."""
    node_factors = {node.node_name: node.factor for node in stats.slow_nodes}
    clauses = (
        _describe_slowdown(
            subjob.subjob_id,
            subjob.seconds,
            subjob.earlier_seconds,
            _MIN_SUBJOB_FACTOR
            * node_factors.get(subjob.node_name, 1)
            * _compute_step_factor(stats, earlier, subjob.step_name),
        )
        for subjob in stats.slowest_subjobs
    )
    return [f"{clause} as in job {earlier.job_id}." for clause in clauses if clause]


def _format_seconds(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _format_bytes(size_bytes: int | None) -> str | None:
    return None if size_bytes is None else format_memory_size(size_bytes)


def _build_table(stats: JobStats, headings: list[str], rows: list[list[str | None]]) -> ReportTable:
    """Return a table whose last column is the earlier job's, or without that column."""
    if stats.earlier:
        return ReportTable([*headings, f"JOB {stats.earlier.job_id}"], rows)
    return ReportTable(headings, [row[:-1] for row in rows])


def build_wall_time_table(stats: JobStats) -> ReportTable:
    earlier = stats.earlier or stats
    rows: list[list[str | None]] = [
        [
            kind,
            format_duration(seconds),
            f"{seconds / (stats.wall_seconds or 1):.0%}",
            format_duration(earlier.seconds_by_phase[kind]),
        ]
        for kind, seconds in stats.seconds_by_phase.items()
    ]
    rows.append(
        ["total", format_duration(stats.wall_seconds), "", format_duration(earlier.wall_seconds)]
    )
    return _build_table(stats, ["WALL TIME", "TIME", "SHARE"], rows)


def list_wait_causes(stats: JobStats) -> list[str]:
    """Return a line for each of the longest causes of blocked or queued time."""
    return [
        f"{wait.kind.title()} for {format_duration(wait.seconds)}: {wait.cause}"
        for wait in stats.waits[:_MAX_FINDING_COUNT]
    ]


def _build_times_table(
    stats: JobStats, title: str, groups: dict[str, TimeSummary], earlier: dict[str, TimeSummary]
) -> ReportTable:
    rows = [
        [
            name,
            f"{times.subjob_count:,}",
            f"{times.failed_attempt_count:,}",
            *map(_format_seconds, (times.median_seconds, times.p95_seconds, times.max_seconds)),
            _format_seconds(earlier[name].median_seconds) if name in earlier else None,
        ]
        for name, times in groups.items()
    ]
    table = _build_table(stats, [title, "COUNT", "FAILURES", "MEDIAN", "P95", "LONGEST"], rows)
    if stats.earlier:
        table.headings[-1] += " MEDIAN"
    return table


def build_step_table(stats: JobStats) -> ReportTable:
    return _build_times_table(
        stats, "STEP", stats.steps, stats.earlier.steps if stats.earlier else {}
    )


def build_node_table(stats: JobStats) -> ReportTable:
    return _build_times_table(
        stats, "NODE", stats.nodes, stats.earlier.nodes if stats.earlier else {}
    )


def build_slowest_table(stats: JobStats) -> ReportTable:
    rows = [
        [
            subjob.subjob_id,
            subjob.state,
            subjob.node_name,
            format_duration(subjob.seconds),
            _format_seconds(subjob.earlier_seconds),
        ]
        for subjob in stats.slowest_subjobs
    ]
    return _build_table(stats, ["SLOWEST", "STATE", "NODE", "TIME"], rows)


def build_histogram_table(stats: JobStats) -> ReportTable:
    """Return a row for each of `stats.histogram`. The front ends add the bars."""

    def format_bound(seconds: float) -> str:
        return f"{seconds:g}s" if seconds < 60 else format_duration(seconds)

    rows: list[list[str | None]] = [
        [
            f"{format_bound(item.lower_seconds)} to {format_bound(item.upper_seconds)}",
            f"{item.subjob_count:,}",
        ]
        for item in stats.histogram
    ]
    return ReportTable(["TIME", "COUNT"], rows)


def build_usage_table(stats: JobStats) -> ReportTable:
    def format_row(usage: StepUsage) -> list[str | None]:
        peak = _format_bytes(usage.max_memory_bytes)
        if usage.requested_memory_bytes:
            peak = f"{peak or '?'} of {format_memory_size(usage.requested_memory_bytes)}"
        cpus = usage.used_cpu_count
        return [
            None if cpus is None else f"{cpus:.2f} of {usage.requested_cpu_count:g}",
            _format_bytes(usage.median_memory_bytes),
            peak,
            usage.max_memory_subjob_id,
        ]

    rows = [[name, *format_row(usage)] for name, usage in stats.usage_by_step.items()]
    return ReportTable(["USAGE", "CPUS", "MEDIAN MEMORY", "MOST MEMORY", "SUBJOB"], rows)


def describe_slot_usage(stats: JobStats) -> str:
    """Return a sentence on the mean number of slots in use, or "" if nothing has run."""
    used_count = stats.mean_used_slot_count
    if not used_count:
        return ""
    if not stats.slot_count:
        return f"While it ran, it used {used_count:.1f} slots on average."
    total = format_count(stats.slot_count, "slot")
    share = used_count / stats.slot_count
    return f"While it ran, it used {used_count:.1f} of its nodes' {total} on average ({share:.0%})."
