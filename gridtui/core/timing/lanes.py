"""Arranges intervals for drawing. A query's cost is logarithmic in their number."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import accumulate, pairwise

from gridtui.core.timing.attempt_table import AttemptTable, group_rows, select_values


class _Integral:
    """The total time that a set of intervals covers before any given time."""

    def __init__(self, sorted_starts: list[float], sorted_ends: list[float]) -> None:
        self._starts, self._ends = sorted_starts, sorted_ends
        self._start_sums = list(accumulate(sorted_starts, initial=0.0))
        self._end_sums = list(accumulate(sorted_ends, initial=0.0))

    def sum_until(self, time: float) -> float:
        started, ended = bisect_right(self._starts, time), bisect_right(self._ends, time)
        return (started - ended) * time - self._start_sums[started] + self._end_sums[ended]


class Lane:
    """Intervals that do not overlap, in order. `rows` are their indexes in the source columns."""

    def __init__(self, rows: list[int], starts: Sequence[float], ends: Sequence[float]) -> None:
        self.rows = rows
        self.starts = select_values(starts, rows)
        self.ends = select_values(ends, rows)

    @cached_property
    def _integral(self) -> _Integral:
        return _Integral(self.starts, self.ends)

    def compute_busy_fraction(self, start: float, end: float) -> float:
        return (self._integral.sum_until(end) - self._integral.sum_until(start)) / (end - start)

    def find_overlapping(self, start: float, end: float) -> range:
        """Return the positions of the intervals that touch the time from `start` until `end`."""
        return range(bisect_left(self.ends, start), bisect_left(self.starts, end))


def pack_lanes(rows: Iterable[int], starts: Sequence[float], ends: Sequence[float]) -> list[Lane]:
    """Put each of `rows` in the first lane that is free at its start, as a runner assigns slots.

    An interval's lane depends only on earlier starts, so it does not change as a job proceeds.
    """
    lanes: list[list[int]] = []
    busy_lanes: list[tuple[float, int]] = []
    free_indexes: list[int] = []
    for row in sorted(rows, key=starts.__getitem__):
        start = starts[row]
        while busy_lanes and busy_lanes[0][0] <= start:
            heappush(free_indexes, heappop(busy_lanes)[1])
        if free_indexes:
            index = heappop(free_indexes)
            lanes[index].append(row)
        else:
            index = len(lanes)
            lanes.append([row])
        heappush(busy_lanes, (ends[row], index))
    return [Lane(lane_rows, starts, ends) for lane_rows in lanes]


class SlotUsage:
    """The number of slots that some attempts held, over time."""

    def __init__(self, table: AttemptTable, rows: Iterable[int]) -> None:
        self._integrals_by_slot_count = {
            slot_count: _Integral(
                sorted(select_values(table.start_times, group)),
                sorted(select_values(table.end_times, group)),
            )
            for slot_count, group in group_rows(table.slot_counts, rows).items()
        }

    def compute_means(self, bounds: Iterable[float]) -> list[float]:
        """Return the mean number of slots between each pair of adjacent `bounds`."""
        integrals = self._integrals_by_slot_count.items()
        totals = [
            (time, sum([count * integral.sum_until(time) for count, integral in integrals]))
            for time in bounds
        ]
        return [
            (end_total - start_total) / (end - start)
            for (start, start_total), (end, end_total) in pairwise(totals)
        ]
