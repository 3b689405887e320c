"""Styled lines of text: layout functions, and formatting of states, times and progress.

A state is always shown as a glyph or a word as well as a colour.
"""

import math
import textwrap
import time
from collections.abc import Iterable, Mapping

from rich.cells import cell_len, set_cell_size
from rich.style import Style
from textual.content import Content

from gridtui.core.reporting.views import JobView, SubjobView
from gridtui.core.states import (
    BLOCKED_LABEL,
    FAILURE_STATES,
    LIVE_STATES,
    SUCCESSFUL_STATES,
    TERMINAL_STATES,
    SubjobState,
)
from gridtui.formats.durations import format_duration
from gridtui.formats.text import escape_to_single_line, escape_unprintable

type StyledSpan = tuple[str, str | Style]
"""Text without control characters, and its style: theme style names or a Rich style."""
type StyledLine = list[StyledSpan]

# The glyph and style name of each state, in order of increasing severity. A job map cell that
# covers several subjobs shows the most severe state.
STATE_MARKERS: dict[str, tuple[str, str]] = {
    "succeeded": ("✔", "success"),
    "skipped": ("–", "muted"),
    "cancelled": ("⊘", "muted"),
    "waiting": ("·", "muted"),
    "queued": ("○", "muted"),
    "warning": ("▲", "warning"),
    "held": ("‖", "accent"),
    "preparing": ("◔", "secondary"),
    "finishing": ("◕", "secondary"),
    "running": ("●", "primary"),
    "suspended": ("◆", "accent"),
    "cancelling": ("◐", "warning"),
    "unknown": ("?", "warning"),
    "blocked": ("▼", "error"),
    "timed_out": ("◷", "error"),
    "lost": ("!", "error"),
    "failed": ("✘", "error"),
}
SEVERITY_GLYPHS = {"error": "✘", "warning": "▲"}
STATE_SEVERITY_RANKS = {state: rank for rank, state in enumerate(STATE_MARKERS)}
_MAX_CELL_LENGTH = 1000


def make_line(value: object, style_name: str = "") -> StyledLine:
    """Return `value` as one styled span, escaped and truncated. None yields an empty line."""
    if value is None:
        return []
    return [(escape_to_single_line(str(value)[:_MAX_CELL_LENGTH]), style_name)]


def format_state(name: str) -> StyledLine:
    """Return the glyph and the name of a state, in the state's style."""
    glyph, style_name = STATE_MARKERS[name]
    return [(f"{glyph} {name}", style_name)]


def join_parts(parts: Iterable[StyledLine], separator: str = "  ") -> StyledLine:
    """Join the non-empty `parts` with `separator`."""
    return [span for part in parts if part for span in [(separator, "muted"), *part]][1:]


def format_state_counts[StateName: str](
    state_counts: Mapping[StateName, int], *, show_names: bool = False
) -> StyledLine:
    """Return the glyph and the subjob count of each state, most severe state first."""
    parts: list[StyledLine] = []
    for state in sorted(state_counts, key=STATE_SEVERITY_RANKS.__getitem__, reverse=True):
        glyph, style_name = STATE_MARKERS[state]
        suffix = f" {state}" if show_names else ""
        parts.append([(f"{glyph} {state_counts[state]:,}{suffix}", style_name)])
    return join_parts(parts)


def separate_blocked_count[Label: str](
    label_counts: Mapping[Label, int], blocked_count: int
) -> dict[str, int]:
    """Return `label_counts` with up to `blocked_count` of its queued subjobs counted as blocked."""
    counts = {str(label): count for label, count in label_counts.items()}
    queued_count = counts.get(SubjobState.QUEUED, 0)
    counts[BLOCKED_LABEL] = min(queued_count, blocked_count)
    counts[SubjobState.QUEUED] = queued_count - counts[BLOCKED_LABEL]
    return {label: count for label, count in counts.items() if count}


def format_job_counts(
    job: JobView, blocked_count: int = 0, *, show_names: bool = False
) -> StyledLine:
    """Return the subjob counts of `job`, whose details list `blocked_count` blocked subjobs.

    Without details, all queued subjobs of a blocked job count as blocked.
    """
    if job.is_blocked and not blocked_count:
        blocked_count = job.subjob_count
    counts = separate_blocked_count(job.label_counts, blocked_count)
    return format_state_counts(counts, show_names=show_names)


def format_bar(parts: Iterable[tuple[int, str]], total: int, width: int) -> StyledLine:
    """Return a stacked bar of `width` cells for (count, style name) `parts` out of `total`.

    Every non-zero part gets at least one cell, so one failure in a million is visible.
    """
    nonempty_parts = [(count, style_name) for count, style_name in parts if count]
    widths = [max(1, count * width // max(total, 1)) for count, _ in nonempty_parts]
    is_complete = sum(count for count, _ in nonempty_parts) >= total
    if widths and (is_complete or sum(widths) > width):
        widths[widths.index(max(widths))] += width - sum(widths)
    filled: StyledLine = [
        ("━" * size, style_name)
        for size, (_, style_name) in zip(widths, nonempty_parts, strict=True)
    ]
    return [*filled, ("─" * (width - sum(widths)), "frame")]


def count_in_states(state_counts: Mapping[SubjobState, int], states: Iterable[SubjobState]) -> int:
    """Return the total of `state_counts` over `states`."""
    return sum(state_counts.get(state, 0) for state in states)


def format_progress(state_counts: Mapping[SubjobState, int], width: int) -> StyledLine:
    """Return a job's progress bar of `width` cells, and the percentage of ended subjobs."""
    total = sum(state_counts.values())
    style_names = {
        SUCCESSFUL_STATES: "success",
        FAILURE_STATES: "error",
        TERMINAL_STATES - SUCCESSFUL_STATES - FAILURE_STATES: "muted",
        LIVE_STATES: "primary",
    }
    parts = [(count_in_states(state_counts, states), name) for states, name in style_names.items()]
    # Live subjobs are drawn as a thin line, so that the bar is accurate without colour.
    spans = [
        (text.replace("━", "─") if style_name == "primary" else text, style_name)
        for text, style_name in format_bar(parts, total, width)
    ]
    percentage = count_in_states(state_counts, TERMINAL_STATES) * 100 // (total or 1)
    return [*spans, (f" {percentage:>3}%", "")]


def format_timestamp(timestamp: float | None, now: float) -> str:
    """Format `timestamp` in local time, with the date unless it is the same day as `now`."""
    if timestamp is None:
        return ""
    local_time = time.localtime(timestamp)
    is_today = local_time[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M:%S" if is_today else "%b %d %H:%M", local_time)


def format_elapsed_time(started_at: float | None, ended_at: float | None, now: float) -> str:
    """Format the time from `started_at` to `ended_at`, or to `now` if `ended_at` is None."""
    if started_at is None:
        return ""
    elapsed_seconds = int(now - started_at) if ended_at is None else ended_at - started_at
    return format_duration(max(0, elapsed_seconds))


def format_size(size_bytes: float, *, is_binary: bool = False) -> str:
    """Format a size with a unit. `is_binary` selects powers of 1024, and omits a trailing ".0"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size_bytes < 1000 or unit == "TB":
            break
        size_bytes /= 1024 if is_binary else 1000
    number = f"{size_bytes:.1f}"
    return f"{number.removesuffix('.0') if is_binary or unit == 'B' else number} {unit}"


def format_state_detail(subjob: SubjobView, explanation: str, now: float) -> StyledLine:
    """Return the text beside a subjob's state: a SIGKILL countdown, or the state's reason.

    A non-empty `explanation` replaces `subjob.reason`.
    """
    if subjob.state is SubjobState.CANCELLING and subjob.kill_at is not None:
        remaining_seconds = math.ceil(subjob.kill_at - now)
        countdown = f"SIGKILL in {remaining_seconds} s, SIGTERM sent"
        return make_line(countdown if remaining_seconds > 0 else "SIGKILL is due", "warning bold")
    style_name = "error" if subjob.state in FAILURE_STATES else "muted"
    reason = f"{subjob.reason}: {subjob.last_line}" if subjob.last_line else subjob.reason
    return make_line(explanation or reason, style_name)


def measure_width(line: StyledLine) -> int:
    """Return the width of `line` in terminal cells."""
    # Called for every table cell of every frame; this loop is twice as fast as sum().
    width = 0
    for text, _ in line:
        width += len(text) if text.isascii() else cell_len(text)
    return width


def fit_line(line: StyledLine, width: int, *, align_right: bool = False) -> StyledLine:
    """Pad or truncate `line` to exactly `width` cells."""
    padding = width - measure_width(line)
    if padding >= 0:
        return [(" " * padding, ""), *line] if align_right else [*line, (" " * padding, "")]
    fitted: StyledLine = []
    for text, style_name in line:
        if cell_len(text) >= width > 0:
            return [*fitted, (set_cell_size(text, width - 1) + "…", style_name)]
        if width > 0:
            fitted.append((text, style_name))
            width -= cell_len(text)
    return fitted


def merge_spans(line: StyledLine) -> StyledLine:
    """Join adjacent spans that have the same style, and drop empty ones."""
    merged: StyledLine = []
    for text, style in line:
        if merged and merged[-1][1] == style:
            merged[-1] = merged[-1][0] + text, style
        elif text:
            merged.append((text, style))
    return merged


def justify_line(left: StyledLine, right: StyledLine, width: int) -> StyledLine:
    """Align `left` and `right` to the two ends of `width` cells, truncating `left` if needed."""
    return fit_line(left, width - measure_width(right)) + right


def truncate_middle(name: str, width: int) -> str:
    """Shorten `name` to `width` cells by eliding its middle, as names may differ at either end."""
    if cell_len(name) <= width:
        return name
    tail = set_cell_size(name[::-1], max(0, width // 3))[::-1]
    return f"{set_cell_size(name, max(0, width - width // 3 - 1))}…{tail}"


def add_style(line: StyledLine, extra_style: str) -> StyledLine:
    """Append `extra_style` to the style of every span of `line`."""
    return [(text, f"{style_name} {extra_style}") for text, style_name in line]


def wrap_text(text: str, width: int) -> list[str]:
    """Escape the unprintable characters of `text` and wrap it to `width` cells."""
    paragraphs = escape_unprintable(text).splitlines()
    return [line for part in paragraphs for line in _wrap_paragraph(part, max(width, 8)) or [""]]


def _wrap_paragraph(text: str, width: int) -> list[str]:
    # textwrap is faster, but it counts a wide character as one cell.
    if cell_len(text) == len(text):
        return textwrap.wrap(text, width)
    return [line.plain.rstrip() for line in Content(text.expandtabs()).wrap(width)]


def format_filter_status(query: str, match_summary: str, marked_count: int) -> StyledLine:
    """Return a table's footer: its filter query, match summary and number of marked rows."""
    query_status = [*make_line(f"/{query}", "warning bold"), (f"  {match_summary}", "muted")]
    mark_status = make_line(f"{marked_count:,} marked" if marked_count else None, "accent bold")
    return join_parts([query_status if query else [], mark_status])


def format_key_hints(*pairs: tuple[str, str]) -> StyledLine:
    """Format (key, label) `pairs` as one line of key hints."""
    return join_parts([(key, "primary bold"), (f" {label}", "muted")] for key, label in pairs)
