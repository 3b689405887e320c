"""Describes the bar under the timeline's cursor."""

from collections import Counter

from gridtui.console.screens.timing.base_screen import PHASE_STYLES
from gridtui.console.screens.timing.painter import CRITICAL_GLYPH
from gridtui.console.screens.timing.tracks import (
    Content,
    Density,
    Gap,
    NodeTrack,
    PhaseTrack,
    SlotTrack,
    StepTrack,
    Track,
)
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.core.timing.attempt_table import AttemptTable, select_values
from gridtui.core.timing.critical_path import WaitReason
from gridtui.core.timing.layout import TimelineLayout
from gridtui.core.timing.wall_time import PhaseKind
from gridtui.formats.durations import format_duration
from gridtui.formats.text import format_count
from gridtui.runner.shared.sizes import format_memory_size

_WAIT_TEXTS = {
    WaitReason.RETRY: "followed its earlier attempt",
    WaitReason.DEPENDENCY: "depended on {}",
    WaitReason.SLOT: "waited for the slot of {}",
    WaitReason.LIMIT: "started when {} ended",
}
_PHASE_TEXTS = {
    PhaseKind.RUNNING: "At least one subjob was running.",
    PhaseKind.QUEUED: "Its subjobs waited for slots, a connection or a retry delay.",
}


def find_attempt_row(track: Track, content: Content) -> int | None:
    """Return the attempt that enter opens: the bar's own, or the longest of a step."""
    if isinstance(content, Gap) or isinstance(track, PhaseTrack):
        return None
    if isinstance(track, StepTrack):
        layout = track.layout
        return max(layout.steps[content.item].rows, key=layout.table.durations.__getitem__)
    return content.item


def describe_bar(
    track: Track, content: Content, earlier_table: AttemptTable | None
) -> list[StyledLine]:
    """Return two lines on `content`. `earlier_table` is the previous run's."""
    layout = track.layout
    if isinstance(content, Gap):
        return _describe_gap(track, content)
    if isinstance(track, PhaseTrack):
        start, end, kind, cause = layout.phases[content.item]
        title = make_line(kind.title(), f"{PHASE_STYLES[kind]} bold")
        summary = join_parts([title, *_format_interval(layout, start, end)])
        return [summary, make_line(cause or _PHASE_TEXTS[kind], "muted")]
    if isinstance(track, StepTrack):
        step = layout.steps[content.item]
        counts = Counter(select_values(layout.table.states, step.rows))
        title = make_line(f"Step {step.name}", "secondary bold")
        return [
            join_parts([title, *_format_interval(layout, step.start, step.end)]),
            formatting.format_state_counts(counts, show_names=True),
        ]
    summary, notes = _describe_attempt(layout, content.item, earlier_table)
    if isinstance(content, Density) and isinstance(track, NodeTrack):
        slot_count = track.node.slot_count
        text = (
            f"{content.busy_fraction * slot_count:.1f} of {format_count(slot_count, 'slot')} in use"
        )
        notes.insert(0, make_line(text if slot_count else None))
    elif isinstance(content, Density) and content.item_count > 1:
        notes.insert(0, make_line(f"One of {content.item_count:,} in this column"))
    return [summary, join_parts(notes)]


def _format_interval(layout: TimelineLayout, start: float, end: float) -> list[StyledLine]:
    outline = layout.timings.outline
    first, last = (
        formatting.format_timestamp(outline.job.submitted_at + offset, outline.observed_at)
        for offset in (start, end)
    )
    times = first if first == last else f"{first} to {last}"
    if outline.job.ended_at is None and end >= outline.wall_seconds:
        times = f"since {first}"
    return [make_line(format_duration(end - start), "bold"), make_line(times, "muted")]


def _describe_gap(track: Track, gap: Gap) -> list[StyledLine]:
    layout = track.layout
    end = layout.timings.outline.wall_seconds if gap.end is None else gap.end
    if not isinstance(track, SlotTrack | NodeTrack) or end <= gap.start:
        return [[], []]
    title = (
        f"{track.node.name} slot {track.index}" if isinstance(track, SlotTrack) else track.node.name
    )
    summary: list[StyledLine] = [
        make_line(title, "bold"),
        [("idle", "muted")],
        *_format_interval(layout, gap.start, end),
    ]
    blockages = (
        (min(end, phase.end) - max(gap.start, phase.start), phase.cause)
        for phase in layout.phases
        if phase.kind is PhaseKind.BLOCKED
    )
    seconds, cause = max(blockages, default=(0, ""))
    note = make_line("No subjob of this job ran here.", "muted")
    if seconds > 0:
        note = make_line(f"The job was blocked for {format_duration(seconds)}: {cause}", "error")
    return [join_parts(summary), note]


def _describe_attempt(
    layout: TimelineLayout, row: int, earlier_table: AttemptTable | None
) -> tuple[StyledLine, list[StyledLine]]:
    """Return a summary of the attempt in `row`, and notes on it in order of importance."""
    table, timings = layout.table, layout.timings
    number, seconds = int(table.attempt_numbers[row]), table.durations[row]
    summary = [
        make_line(timings.get_subjob_id(row), "bold"),
        formatting.format_state(table.states[row]),
        make_line(f"attempt {number}" if number > 1 else None, "warning"),
        make_line(f"on {table.node_names[row]}"),
        *_format_interval(layout, table.start_times[row], table.end_times[row]),
    ]
    notes: list[StyledLine] = []
    if row in layout.critical_path:
        text = "starts the critical path"
        if link := layout.critical_path[row]:
            text = _WAIT_TEXTS[link[1]].format(table.subjob_names[link[0]])
        notes.append(make_line(f"{CRITICAL_GLYPH} {text}", "accent"))
    if earlier_table and (
        earlier_seconds := earlier_table.find_successful_time(table.subjob_names[row])
    ):
        text = f"{format_duration(earlier_seconds)} in job {timings.outline.previous_job_id}"
        notes.append(make_line(text, "warning" if seconds > 1.5 * earlier_seconds else "muted"))
    if suspended_seconds := table.suspended_times[row]:
        notes.append(make_line(f"suspended {format_duration(suspended_seconds)}", "warning"))
    if table.cpu_times[row] and seconds > 0:
        notes.append(make_line(f"CPU {table.cpu_times[row] / seconds:.0%}", "muted"))
    if peak_bytes := int(table.peak_memory_sizes[row]):
        notes.append(make_line(f"memory {format_memory_size(peak_bytes)}", "muted"))
    return join_parts(summary), notes
