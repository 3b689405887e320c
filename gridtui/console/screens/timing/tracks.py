"""The rows of the timeline, each of which divides a time window into bars."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from gridtui.console.screens.timing.time_window import TimeWindow
from gridtui.core.states import FAILURE_STATES
from gridtui.core.timing.lanes import Lane, pack_lanes
from gridtui.core.timing.layout import NodeLayout, TimelineLayout


class Interval(NamedTuple):
    """One item of a track: a row of the attempt table, a phase or a step, by its index."""

    item: int


class Gap(NamedTuple):
    """The time between two items. `end` is None after the last one."""

    start: float
    end: float | None


class Density(NamedTuple):
    """One column with items too short to draw. `item` is the one that matters most."""

    column: int
    item: int
    busy_fraction: float
    item_count: int


type Content = Interval | Gap | Density


class Bar(NamedTuple):
    """Adjacent columns with the same content."""

    columns: range
    content: Content


class Track:
    """A row that the cursor can be on."""

    def __init__(self, layout: TimelineLayout, key: Hashable) -> None:
        self.layout = layout
        self.key = key
        """Identifies the track in later layouts of the job."""
        self._cached_bars: tuple[TimeWindow, list[Bar]] | None = None

    def iter_contents(self, window: TimeWindow) -> Iterator[Content]:
        """Yield the content of each column."""
        raise NotImplementedError

    def list_bars(self, window: TimeWindow) -> list[Bar]:
        """Return the bars that cover `window`, from left to right."""
        if not self._cached_bars or self._cached_bars[0] != window:
            bars, column = [], 0
            for content, run in groupby(self.iter_contents(window)):
                bars.append(Bar(range(column, column := column + len(list(run))), content))
            self._cached_bars = window, bars
        return self._cached_bars[1]

    def find_bar(self, window: TimeWindow, column: int) -> Bar:
        return next(bar for bar in self.list_bars(window) if column in bar.columns)


class LaneTrack(Track):
    """A track whose items do not overlap."""

    def __init__(self, layout: TimelineLayout, key: Hashable, lane: Lane) -> None:
        super().__init__(layout, key)
        self.lane = lane

    def find_priority_position(self, positions: range) -> int | None:
        """Return one of `positions` that must be visible however short it is, such as a failure."""
        return None

    def choose_position(self, positions: range) -> int:
        """Return the one of `positions` that stands for them all."""
        return positions[len(positions) // 2]

    def iter_contents(self, window: TimeWindow) -> Iterator[Content]:
        lane, cell_seconds = self.lane, window.cell_seconds
        starts, ends = lane.starts, lane.ends
        for column, (start, end) in enumerate(pairwise(window.list_bounds())):
            first, last = bisect_left(ends, start), bisect_left(starts, end)
            midpoint = (start + end) / 2
            previous = bisect_right(starts, midpoint, first, last) - 1
            # Only the first and the last item in a column can be longer than the column.
            if first < last and ends[first] - starts[first] >= cell_seconds:
                first += 1
            if first < last and ends[last - 1] - starts[last - 1] >= cell_seconds:
                last -= 1
            short_positions = range(first, last)
            position = self.find_priority_position(short_positions) if first < last else None
            if position is not None:
                yield Interval(lane.rows[position])
            elif previous >= 0 and ends[previous] > midpoint and previous not in short_positions:
                yield Interval(lane.rows[previous])
            elif short_positions:
                item = lane.rows[self.choose_position(short_positions)]
                yield Density(column, item, lane.compute_busy_fraction(start, end), last - first)
            else:
                next_start = starts[previous + 1] if previous + 1 < len(starts) else None
                yield Gap(ends[previous] if previous >= 0 else 0, next_start)


def _find_first_in(sorted_positions: list[int], positions: range) -> int | None:
    index = bisect_left(sorted_positions, positions.start)
    is_found = index < len(sorted_positions) and sorted_positions[index] < positions.stop
    return sorted_positions[index] if is_found else None


class PhaseTrack(LaneTrack):
    """Whether the job was running, queued or blocked. The items are `layout.phases`."""

    def __init__(self, layout: TimelineLayout) -> None:
        starts = [phase.start for phase in layout.phases]
        ends = [phase.end for phase in layout.phases]
        super().__init__(layout, "job", Lane(list(range(len(starts))), starts, ends))

    def iter_contents(self, window: TimeWindow) -> Iterator[Content]:
        starts, ends = self.lane.starts, self.lane.ends
        for column in range(window.width):
            index = bisect_right(ends, window.get_midpoint(column))
            yield Interval(index) if index < len(starts) else Gap(ends[-1] if ends else 0, None)


class StepTrack(LaneTrack):
    """Steps that did not overlap. The items are `layout.steps`."""


class SlotTrack(LaneTrack):
    """One lane of a node. The items are attempts."""

    def __init__(self, layout: TimelineLayout, node: NodeLayout, index: int) -> None:
        super().__init__(layout, (node.name, index), node.lanes[index])
        self.node = node
        self.index = index

    @cached_property
    def _failed_positions(self) -> list[int]:
        states = self.layout.table.states
        rows = self.lane.rows if self.layout.failed_rows else ()
        return [index for index, row in enumerate(rows) if states[row] in FAILURE_STATES]

    @cached_property
    def _critical_positions(self) -> list[int]:
        path = self.layout.critical_path
        return [index for index, row in enumerate(self.lane.rows) if row in path]

    def find_priority_position(self, positions: range) -> int | None:
        return _find_first_in(self._failed_positions, positions)

    def choose_position(self, positions: range) -> int:
        position = _find_first_in(self._critical_positions, positions)
        return super().choose_position(positions) if position is None else position


class NodeTrack(Track):
    """All lanes of a node, as the fraction of its slots in use. The items are attempts."""

    def __init__(self, layout: TimelineLayout, node: NodeLayout) -> None:
        super().__init__(layout, (node.name, 0))
        self.node = node

    @cached_property
    def _marked_lanes(self) -> list[Lane]:
        """The lanes of the node's failures, and then of its attempts on the critical path."""
        table, name = self.layout.table, self.node.name
        return [
            lane
            for rows in (self.layout.failed_rows, self.layout.critical_path)
            for lane in pack_lanes(
                (row for row in rows if table.node_names[row] == name),
                table.start_times,
                table.end_times,
            )
        ]

    def iter_contents(self, window: TimeWindow) -> Iterator[Content]:
        bounds = window.list_bounds()
        means = self.node.usage.compute_means(bounds)
        lanes = [*self._marked_lanes, *self.node.lanes]
        gap = Gap(0, 0)
        for column, (start, end) in enumerate(pairwise(bounds)):
            if gap.end is None or end <= gap.end:
                yield gap
                continue
            for lane in lanes:
                if positions := lane.find_overlapping(start, end):
                    fraction = means[column] / (self.node.slot_count or 1)
                    yield Density(column, lane.rows[positions[0]], fraction, 0)
                    break
            else:
                gap = self._find_gap(start)
                yield gap

    def _find_gap(self, time: float) -> Gap:
        positions = [(lane, bisect_left(lane.starts, time)) for lane in self.node.lanes]
        return Gap(
            max((lane.ends[index - 1] for lane, index in positions if index), default=0),
            min((lane.starts[i] for lane, i in positions if i < len(lane.starts)), default=None),
        )


def build_step_tracks(layout: TimelineLayout) -> list[Track]:
    """Return as many tracks as there were steps at once, or none for a job of one step."""
    if len(layout.timings.outline.steps) < 2:
        return []
    starts, ends = [step.start for step in layout.steps], [step.end for step in layout.steps]
    lanes = pack_lanes(range(len(starts)), starts, ends)
    return [StepTrack(layout, index, lane) for index, lane in enumerate(lanes)]


def build_node_tracks(layout: TimelineLayout, *, shows_slots: bool) -> list[Track]:
    nodes = layout.nodes.values()
    if shows_slots:
        return [
            SlotTrack(layout, node, index) for node in nodes for index in range(len(node.lanes))
        ]
    return [NodeTrack(layout, node) for node in nodes]
