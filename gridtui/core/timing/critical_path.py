"""Finds the chain of attempts that determined when a job ended.

It starts at the attempt that ended last, and goes back to whatever each attempt waited for last:
its own earlier attempt, a subjob of a step that it depends on, or the attempt that freed its slot.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from functools import cached_property

from gridtui.core.timing.attempt_table import group_rows
from gridtui.core.timing.job_timings import JobTimings

_MAX_GAP_SECONDS = 0.5
"""An attempt that starts this soon after another's end is taken to have waited for it."""


class WaitReason(Enum):
    """Why an attempt on the critical path started only after its predecessor."""

    RETRY = auto()
    DEPENDENCY = auto()
    SLOT = auto()
    LIMIT = auto()
    """The predecessor ran in another slot, as under `max_running` or with a named resource."""


type PathLink = tuple[int, WaitReason]
"""The row of a predecessor, and why it is one."""


def find_critical_path(
    timings: JobTimings,
    rows_by_step: Mapping[str, list[int]],
    find_previous_in_lane: Callable[[int], int | None],
) -> dict[int, PathLink | None]:
    """Return the rows on the path in order of time, each with its link to the one before."""
    table = timings.table
    if not table:
        return {}
    finder = _PredecessorFinder(timings, rows_by_step, find_previous_in_lane)
    # All live attempts end at the same time, and the one that has run longest is chosen.
    last_end = max(table.end_times)
    last_rows = (row for row, end in enumerate(table.end_times) if end == last_end)
    row: int | None = min(last_rows, key=table.start_times.__getitem__)
    path: dict[int, PathLink | None] = {}
    while row is not None and row not in path:
        link = path[row] = finder.find_predecessor(row)
        row = link[0] if link else None
    return dict(reversed(path.items()))


class _PredecessorFinder:
    """Looks up what an attempt waited for. Each index is built when it is first needed."""

    def __init__(
        self,
        timings: JobTimings,
        rows_by_step: Mapping[str, list[int]],
        find_previous_in_lane: Callable[[int], int | None],
    ) -> None:
        self._table = timings.table
        self._get_end = timings.table.end_times.__getitem__
        self._steps = {step.name: step for step in timings.outline.steps}
        self._rows_by_step = rows_by_step
        self._find_previous_in_lane = find_previous_in_lane
        self._dependency_rows_by_step: dict[str, list[int]] = {}

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        return group_rows(self._table.subjob_names, range(len(self._table)))

    @cached_property
    def _rows_by_end(self) -> list[int]:
        return sorted(range(len(self._table)), key=self._get_end)

    def find_predecessor(self, row: int) -> PathLink | None:
        start = self._table.start_times[row]
        best: PathLink | None = None
        for link in self._iter_candidates(row, start):
            if link[0] != row and (not best or self._get_end(link[0]) > self._get_end(best[0])):
                best = link
        if best and (
            best[1] is WaitReason.RETRY or start - self._get_end(best[0]) <= _MAX_GAP_SECONDS
        ):
            return best
        for other in self._find_last_ended(self._rows_by_end, start):
            if other != row and start - self._get_end(other) <= _MAX_GAP_SECONDS:
                return other, WaitReason.LIMIT
        return best

    def _iter_candidates(self, row: int, start: float) -> Iterator[PathLink]:
        """Yield what had to end before `start`, the start of `row`. Ties go to the first."""
        table = self._table
        name, step_name = table.subjob_names[row], table.step_names[row]
        if table.attempt_numbers[row] > 1:
            for other in self._find_last_ended(self._rows_by_name[name], start):
                yield other, WaitReason.RETRY
        if step := self._steps.get(step_name):
            if step.followed_step_name:
                followed_name = step.followed_step_name + name.removeprefix(step_name)
                for other in self._find_last_ended(
                    self._rows_by_name.get(followed_name, []), start
                ):
                    yield other, WaitReason.DEPENDENCY
            for other in self._find_last_ended(self._get_dependency_rows(step_name), start):
                yield other, WaitReason.DEPENDENCY
        if (previous_row := self._find_previous_in_lane(row)) is not None:
            yield previous_row, WaitReason.SLOT

    def _find_last_ended(self, rows_by_end: list[int], time: float) -> list[int]:
        """Return the last of `rows_by_end` that had ended at `time`, or nothing."""
        count = bisect_right(rows_by_end, time, key=self._get_end)
        return rows_by_end[count - 1 : count]

    def _get_dependency_rows(self, step_name: str) -> list[int]:
        """Return the attempts of the steps that `step_name` depends on, in order of their end."""
        if step_name not in self._dependency_rows_by_step:
            step = self._steps[step_name]
            pending_names = list(step.dependency_names)
            if step.is_final:
                pending_names += (name for name, other in self._steps.items() if not other.is_final)
            seen_names: set[str] = set()
            rows: list[int] = []
            while pending_names:
                name = pending_names.pop()
                if name not in seen_names:
                    seen_names.add(name)
                    rows += self._rows_by_step.get(name, ())
                    # A join has no attempts, and stands for its own dependencies.
                    if name in self._steps and name not in self._rows_by_step:
                        pending_names += self._steps[name].dependency_names
            self._dependency_rows_by_step[step_name] = sorted(rows, key=self._get_end)
        return self._dependency_rows_by_step[step_name]
