"""Formats live usage: a subjob's CPU, memory and last line, and graphs of percentages."""

import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.core.reporting.views import SubjobView
from gridtui.formats.durations import format_duration
from gridtui.runner.shared.sizes import format_memory_size

_BAR_GLYPHS = " ▁▂▃▄▅▆▇█"
_LEVELS_PER_ROW = len(_BAR_GLYPHS) - 1
_HIGH_PERCENT = 75
_CRITICAL_PERCENT = 90


def format_cpu_usage(subjob: SubjobView) -> StyledLine:
    if subjob.usage is None:
        return []
    return make_line(f"{subjob.usage.cpu_percent}%", "" if subjob.usage.cpu_percent else "muted")


def format_memory_usage(subjob: SubjobView) -> StyledLine:
    return make_line(format_short_size(subjob.usage.memory_bytes) if subjob.usage else None)


def format_short_size(size_bytes: int) -> str:
    """Format a size in at most five cells, with a decimal only below 10 units: "1.5G", "512M"."""
    text = format_memory_size(size_bytes)
    return text if text.find(".") < 2 else format_memory_size(size_bytes, decimal_count=0)


def format_straggler(text: str) -> StyledLine:
    return make_line(f"▲ {text}" if text else None, "warning bold")


def format_activity(subjob: SubjobView, *, is_compact: bool = False) -> StyledLine:
    """Return why a running subjob is a straggler, if it is one, and its last line of output.

    With `is_compact`, "4× its usual time" becomes "4×" if a last line needs the space.
    """
    last_line = make_line((subjob.usage and subjob.usage.last_line) or None)
    text = subjob.straggler_text
    if is_compact and last_line:
        text = re.sub(r"(?<=×) [^,]+", "", text)
    return join_parts([format_straggler(text), last_line], " " if is_compact else "  ")


def format_live_report(subjob: SubjobView) -> str:
    """Return the text that stands in for the report of a running attempt, or "" if unsampled."""
    if (usage := subjob.usage) is None:
        return ""
    memory, peak = map(format_memory_size, (usage.memory_bytes, usage.peak_memory_bytes))
    fields = {
        "Straggler": subjob.straggler_text,
        "CPU": f"{usage.cpu_percent}%, {format_duration(usage.cpu_seconds)} in total",
        "Memory": f"{memory}, peak {peak}",
        "Last output": "none yet",
    }
    if usage.last_output_at is not None:
        silent_seconds = round(usage.sampled_at - usage.last_output_at)
        fields["Last output"] = f"{format_duration(silent_seconds)} ago"
    return "".join(f"{label + ':':13}{text}\n" for label, text in fields.items() if text)


def draw_graph(
    percentages: Sequence[int], width: int, height: int = 1, *, warns_when_high: bool = False
) -> list[StyledLine]:
    """Return `height` rows of bars for the last `width` of `percentages`, newest at the right.

    The scale is always 0 to 100, so that graphs compare. A sample of 0 draws the lowest bar, and
    time before the first sample a dotted baseline.
    """
    percentages = percentages[-width:] if width > 0 else ()
    # One level stays free, so that the sparklines of adjacent rows do not merge.
    max_level = height * _LEVELS_PER_ROW - 1
    levels = [max(1, round(value * max_level / 100)) for value in percentages]
    style_names = [
        _get_level_style(value) if warns_when_high else "primary" for value in percentages
    ]
    lines: list[StyledLine] = []
    for row in reversed(range(height)):
        floor = row * _LEVELS_PER_ROW
        glyphs = (_BAR_GLYPHS[min(max(0, level - floor), _LEVELS_PER_ROW)] for level in levels)
        runs = groupby(zip(glyphs, style_names, strict=True), itemgetter(1))
        padding = (" " if row else "·") * (width - len(levels)), "frame"
        lines.append([padding, *(("".join(glyph for glyph, _ in run), key) for key, run in runs)])
    return lines


def _get_level_style(percent: int) -> str:
    if percent >= _CRITICAL_PERCENT:
        return "error"
    return "warning" if percent >= _HIGH_PERCENT else "success"
