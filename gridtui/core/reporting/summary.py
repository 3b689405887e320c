"""Formats a job's summary: its state, its failure groups and the commands to run next."""

import shlex

from gridtui.core.reporting.views import FailureGroup, JobDetailView, JobView
from gridtui.core.states import format_job_state, format_state_counts
from gridtui.formats.durations import format_duration, format_time_left
from gridtui.formats.nodesets import fold_node_names
from gridtui.formats.text import escape_to_single_line, format_count

_MAX_GROUPS = 8
_MAX_EXAMPLES = 3


def format_job_headline(job: JobView) -> str:
    """Return a sentence with the job's id, name, state, duration and subjob counts."""
    state = format_job_state(job.state_label, has_ended=job.ended_at is not None)
    if job.ended_at and job.started_at:
        state += f" after {format_duration(job.ended_at - job.started_at)}"
    name = escape_to_single_line(job.name)
    if job.remaining_seconds is not None:
        state += f", with about {format_time_left(job.remaining_seconds)} left"
    counts = format_state_counts(job.state_counts, job.suspended_count)
    return f"Job {job.id} ({name}) {state}: {counts}."


def format_stragglers(job: JobView) -> list[str]:
    """Return an indented line for each of the job's first few stragglers."""
    lines = [f"  straggler {key}: {text}" for key, text in job.straggler_examples.items()]
    if other_count := job.straggler_count - len(lines):
        lines.append(f"  and {format_count(other_count, 'more straggler')} in job {job.id}")
    return list(map(escape_to_single_line, lines))


def format_blockage(job: JobView) -> str:
    """Return two indented lines: why `job` is blocked, and the remedy."""
    lines = (escape_to_single_line(text).rstrip(".") for text in (job.reason, job.remedy))
    return "\n".join(f"  {line}." for line in lines)


def format_job_summary(detail: JobDetailView) -> str:
    """Return the job's headline, a line for each failure group, and the commands to run next."""
    job = detail.job
    # A blocked job's cause is printed once, with its remedy.
    groups = [
        item for item in detail.failure_groups if not (job.is_blocked and item.blocked_ranges)
    ]
    lines = [format_job_headline(job)]
    if job.is_blocked:
        lines.append(format_blockage(job))
    lines += format_stragglers(job)
    lines += map(_format_failure_group, groups[:_MAX_GROUPS])
    if len(groups) > _MAX_GROUPS:
        lines.append(f"  and more, for other causes: gridtui status {job.id}")
    lines += (f"  warning: {escape_to_single_line(text)}" for text in detail.file_warnings)
    if started := next((group for group in groups if group.node_names), None):
        example_id = escape_to_single_line(shlex.quote(started.example_ids[0]))
        lines.append(f"To see the output: gridtui logs {example_id}")
    if groups and job.ended_at is not None:
        lines.append(f"To try again:      gridtui rerun {job.id}")
    return "\n".join(lines)


def _format_failure_group(group: FailureGroup) -> str:
    nodes = f" on {fold_node_names(group.node_names)}" if group.node_names else ""
    examples = " ".join(group.example_ids[:_MAX_EXAMPLES])
    if group.subjob_count > _MAX_EXAMPLES:
        examples += " ..."
    line = f"  {group.subjob_count:,} {group.state_label}{nodes} ({examples}): {group.reason}"
    if group.last_line:
        line += f": {group.last_line}"
    if group.shared_parameters:
        line = f"{line.rstrip('.')}; {group.format_shared_parameters()}"
    return escape_to_single_line(line)
