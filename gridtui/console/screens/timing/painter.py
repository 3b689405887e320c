"""Draws the timeline's bars. Each state also has a glyph, so that no colour is needed."""

import re
from collections.abc import Iterator

from rich.cells import cell_len

from gridtui.console.screens.timing.base_screen import PHASE_STYLES
from gridtui.console.screens.timing.time_window import TimeWindow, list_ticks
from gridtui.console.screens.timing.tracks import (
    Bar,
    Density,
    Gap,
    Interval,
    PhaseTrack,
    SlotTrack,
    StepTrack,
    Track,
)
from gridtui.console.text.formatting import STATE_MARKERS, StyledLine, StyledSpan, merge_spans
from gridtui.core.states import FAILURE_STATES, SubjobState
from gridtui.core.timing.wall_time import PhaseKind
from gridtui.formats.durations import format_duration
from gridtui.formats.text import escape_to_single_line

CRITICAL_GLYPH = "→"
_LEVEL_GLYPHS = " ▁▂▃▄▅▆▇█"
_BLOCKED_GLYPH = "░"
_PHASE_GLYPHS = {PhaseKind.RUNNING: "━", PhaseKind.QUEUED: "·", PhaseKind.BLOCKED: _BLOCKED_GLYPH}
_MIN_LABEL_WIDTH = 4
_TRAILING_NUMBER_PATTERN = re.compile(r"(?<![0-9])[0-9]+\Z")


def _fit_label(label: str, width: int, filler: str) -> str:
    """Return `label` padded to `width` cells. A long one keeps its end, where names differ."""
    label = escape_to_single_line(label)
    if cell_len(label) > width and (number := _TRAILING_NUMBER_PATTERN.search(label)):
        label = number[0] if len(number[0]) <= width else ""
    elif cell_len(label) > width:
        label = label[-width:] if width >= _MIN_LABEL_WIDTH else ""
        while label and cell_len(label) > width - 1:
            label = label[1:]
        label = label and f"…{label}"
    return label + filler * (width - cell_len(label))


class TrackPainter:
    """Draws tracks in one window, and caches their lines."""

    def __init__(self, phase_track: PhaseTrack, window: TimeWindow, *, has_tints: bool) -> None:
        """With `has_tints`, bars are blocks of colour. Otherwise they are lines."""
        self._layout = layout = phase_track.layout
        self._window = window
        self._has_tints = has_tints
        self._unselected_lines: dict[Track, list[StyledLine]] = {}
        self._usage_graphs: dict[int, tuple[list[StyledLine], int]] = {}
        self._background: list[StyledSpan] = [(" ", "")] * window.width
        for column in list_ticks(window) if has_tints else ():
            self._background[column] = "▏", "gridline"
        for columns, content in phase_track.list_bars(window):
            if (
                isinstance(content, Interval)
                and layout.phases[content.item].kind is PhaseKind.BLOCKED
            ):
                span = (" ", "error-wash") if has_tints else (_BLOCKED_GLYPH, "error")
                self._background[columns.start : columns.stop] = [span] * len(columns)

    def draw_track(self, track: Track, selected_bar: Bar | None, height: int) -> list[StyledLine]:
        """Return the `height` lines of `track`. A track's `height` must not change."""
        if selected_bar:
            return self._draw_bars(track, selected_bar, height)
        if track not in self._unselected_lines:
            self._unselected_lines[track] = self._draw_bars(track, None, height)
        return self._unselected_lines[track]

    def _draw_bars(self, track: Track, selected_bar: Bar | None, height: int) -> list[StyledLine]:
        lines: list[StyledLine] = [[] for _ in range(height)]
        for bar in track.list_bars(self._window):
            is_block = self._has_tints and isinstance(track, SlotTrack)
            is_block &= isinstance(bar.content, Interval)
            spans = list(self._draw_bar(track, bar))
            if bar == selected_bar:
                spans = [
                    (text, "caret" if is_block else f"{style} cursor") for text, style in spans
                ]
            lines[0] += spans
            for y in range(1, height):
                if is_block and isinstance(bar.content, Interval):
                    width, style = len(bar.columns), spans[0][1]
                    # A bar fills half of its last line, which keeps adjacent tracks apart.
                    if y == height - 1:
                        lines[y].append(("▀" * width, f"{style}-edge"))
                    else:
                        lines[y].append((self._format_duration(bar.content.item, width), style))
                else:
                    lines[y] += self._background[bar.columns.start : bar.columns.stop]
        return list(map(merge_spans, lines))

    def _format_duration(self, row: int, width: int) -> str:
        text = format_duration(self._layout.table.durations[row])
        return f"▏{text if len(text) < width else ''}".ljust(width)

    def _draw_bar(self, track: Track, bar: Bar) -> Iterator[StyledSpan]:
        width = len(bar.columns)
        match bar.content:
            case Gap():
                yield from self._background[bar.columns.start : bar.columns.stop]
            case Interval(item) if isinstance(track, PhaseTrack):
                yield self._draw_phase(item, width)
            case Interval(item) if isinstance(track, StepTrack):
                yield from _draw_step(self._layout.steps[item].name, width)
            case Density() if isinstance(track, StepTrack):
                yield "│", "secondary"
            case Interval(item):
                assert isinstance(track, SlotTrack)
                yield self._draw_attempt(item, width, track)
            case Density(_, item, busy_fraction):
                yield self._draw_density(item, busy_fraction)

    def _draw_phase(self, index: int, width: int) -> StyledSpan:
        kind = self._layout.phases[index].kind
        glyph = _PHASE_GLYPHS[kind]
        text = f"{glyph} {kind} " if width >= len(kind) + 4 else ""
        return text.ljust(width, glyph), PHASE_STYLES[kind]

    def _draw_attempt(self, row: int, width: int, track: SlotTrack) -> StyledSpan:
        table = self._layout.table
        state = table.states[row]
        glyph, colour = STATE_MARKERS[state]
        has_failed, is_critical = state in FAILURE_STATES, row in self._layout.critical_path
        label = table.subjob_names[row] or self._layout.timings.outline.job.name
        label = label.removeprefix(f"{table.step_names[row]}:")
        if state == SubjobState.SUCCEEDED:
            glyph = CRITICAL_GLYPH if is_critical else "▏" if self._has_tints else "["
        if is_critical and not has_failed:
            colour = "accent"
        if not self._has_tints:
            filler = "═" if is_critical else "─"
            return glyph + _fit_label(label, width - 1, filler), colour
        shade = "fill" if has_failed or is_critical else ("tint", "deep-tint")[track.index % 2]
        return glyph + _fit_label(label, width - 1, " "), f"{colour}-{shade}"

    def _draw_density(self, row: int, busy_fraction: float) -> StyledSpan:
        state = self._layout.table.states[row]
        glyph, colour = STATE_MARKERS[state]
        # The full block is not used, so that adjacent rows stay apart.
        level = _LEVEL_GLYPHS[max(1, min(round(busy_fraction * 7), 7))]
        if state in FAILURE_STATES:
            return glyph, f"{colour}-fill" if self._has_tints else colour
        if row in self._layout.critical_path:
            return level, "accent bold"
        return level, self._get_shade(colour)

    def _get_shade(self, colour: str) -> str:
        return f"{colour}-shade" if self._has_tints else colour

    def draw_usage_graph(self, height: int) -> tuple[list[StyledLine], int]:
        """Return a graph of the slots in use, and the number of slots at its top."""
        if height not in self._usage_graphs:
            self._usage_graphs[height] = self._build_usage_graph(height)
        return self._usage_graphs[height]

    def _build_usage_graph(self, height: int) -> tuple[list[StyledLine], int]:
        means = self._layout.usage.compute_means(self._window.list_bounds())
        # Bars end at the last column whose midpoint they cover, and so does the graph.
        wall_seconds = self._layout.timings.outline.wall_seconds
        means = [
            mean * (self._window.get_midpoint(x) < wall_seconds) for x, mean in enumerate(means)
        ]
        slot_count = sum(node.slot_count for node in self._layout.nodes.values())
        slot_count = max(slot_count, round(max(means)), 1)
        levels = [max(round(8 * height * mean / slot_count), int(mean > 1e-3)) for mean in means]
        shade = self._get_shade("primary")
        lines = [
            merge_spans(
                [
                    (_LEVEL_GLYPHS[min(level - 8 * y, 8)], shade) if level > 8 * y else span
                    for level, span in zip(levels, self._background, strict=True)
                ]
            )
            for y in reversed(range(height))
        ]
        return lines, slot_count


def _draw_step(name: str, width: int) -> Iterator[StyledSpan]:
    if width == 1:
        yield "│", "secondary"
        return
    label = f" {name} " if cell_len(name) + 4 <= width else name
    yield "├" + _fit_label(label, width - 2, "─") + "┤", "secondary"


def format_legend(*, has_tints: bool) -> list[StyledLine]:
    blocked = (" ", "error-wash") if has_tints else (_BLOCKED_GLYPH, "error")
    samples = {
        "critical path": (CRITICAL_GLYPH if has_tints else "═", "accent"),
        **{state: STATE_MARKERS[state] for state in ("failed", "running")},
        "blocked": blocked,
    }
    return [[span, (f" {name}", "muted")] for name, span in samples.items()]
