"""A job's attempts, arranged by node and by step for the timeline."""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import NamedTuple

from gridtui.core.states import FAILURE_STATES
from gridtui.core.timing.attempt_table import AttemptTable, group_rows, select_values
from gridtui.core.timing.critical_path import find_critical_path
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.lanes import Lane, SlotUsage, pack_lanes
from gridtui.core.timing.wall_time import divide_wall_time
from gridtui.formats.nodesets import get_natural_sort_key


class StepSpan(NamedTuple):
    """The time from the start of a step's first attempt to the end of its last."""

    name: str
    start: float
    end: float
    rows: list[int]


class NodeLayout:
    """One node's attempts, in a lane for each that ran at the same time."""

    def __init__(self, name: str, table: AttemptTable, rows: list[int]) -> None:
        self.name = name
        self.lanes = pack_lanes(rows, table.start_times, table.end_times)
        last_row = rows[-1]
        self.slot_count = int(
            table.node_slot_counts[last_row] or len(self.lanes) * table.slot_counts[last_row]
        )
        """The node's slots, or in a batch job those that were in use."""
        self._table = table
        self._rows = rows

    @cached_property
    def usage(self) -> SlotUsage:
        return SlotUsage(self._table, self._rows)


class TimelineLayout:
    """All that the timeline draws, independent of the terminal's size and of the zoom."""

    def __init__(self, timings: JobTimings) -> None:
        self.timings = timings
        self.table = table = timings.table
        all_rows = range(len(table))
        self.phases = divide_wall_time(timings)
        self.usage = SlotUsage(table, all_rows)
        rows_by_node = group_rows(table.node_names, all_rows)
        self.nodes = {
            name: NodeLayout(name, table, rows_by_node[name])
            for name in sorted(rows_by_node, key=get_natural_sort_key)
        }
        rows_by_step = group_rows(table.step_names, all_rows)
        self.steps = [
            StepSpan(
                name=name,
                start=min(select_values(table.start_times, rows)),
                end=max(select_values(table.end_times, rows)),
                rows=rows,
            )
            for name, rows in rows_by_step.items()
        ]
        self.failed_rows = sorted(
            table.find_rows_in_states(FAILURE_STATES), key=table.start_times.__getitem__
        )
        self._previous_rows_by_node: dict[str, dict[int, int]] = {}
        self.critical_path = find_critical_path(timings, rows_by_step, self._find_previous_in_lane)

    def _find_previous_in_lane(self, row: int) -> int | None:
        name = self.table.node_names[row]
        if name not in self._previous_rows_by_node:
            previous_rows = self._previous_rows_by_node[name] = {}
            for lane in self.nodes[name].lanes:
                previous_rows.update(zip(lane.rows[1:], lane.rows, strict=False))
        return self._previous_rows_by_node[name].get(row)

    def find_lane(self, row: int) -> Lane:
        """Return the lane of the attempt in `row`."""
        start = self.table.start_times[row]
        return next(
            lane
            for lane in self.nodes[self.table.node_names[row]].lanes
            if row in lane.rows[bisect_left(lane.starts, start) : bisect_right(lane.starts, start)]
        )
