"""The subjob table's data model: storage, filtering and sorting for up to a million rows."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, overload

from gridtui.client.output_scan import OutputSearchResult
from gridtui.console.text.filter_query import OUTPUT_FIELD, filter_items, split_output_terms
from gridtui.console.text.formatting import STATE_SEVERITY_RANKS
from gridtui.core.reporting.views import (
    FailureGroup,
    SubjobView,
    mask_output_line,
    normalize_failure_reason,
)
from gridtui.core.states import BLOCKED_LABEL, TERMINAL_STATES, SubjobState
from gridtui.formats.nodesets import get_natural_sort_key

_STEP_HEADING_INDEX = -1
FAILURES_QUERY = "state:unknown,blocked,failed,timed_out,lost"
LAST_LINE_TITLE = "LAST LINE / REASON"
REASON_TITLE = "REASON"

# Each function returns the keys of all rows, which is three times faster than a call per row.
# The keys of a column that starts descending are negated.
_SORT_KEYS: dict[str, Callable[[list[SubjobView]], list[Any]]] = {
    "SUBJOB": lambda rows: [row.name for row in rows],
    "NODE": lambda rows: [row.node_name or "\x7f" for row in rows],
    "ATTEMPT": lambda rows: [-row.attempt_count for row in rows],
    "STARTED": lambda rows: [-row.started_at if row.started_at else 0.0 for row in rows],
    "EXIT": lambda rows: [1 if row.exit_status is None else -row.exit_status for row in rows],
    "CPU": lambda rows: [-row.usage.cpu_percent if row.usage else 1 for row in rows],
    "MEM": lambda rows: [-row.usage.memory_bytes if row.usage else 1 for row in rows],
}
_LAST_CHARACTER = "\U0010ffff"


def _get_last_line_sort_key(row: SubjobView) -> str:
    text = row.last_line or row.reason or (row.usage and row.usage.last_line)
    return text.lower() if text else _LAST_CHARACTER


def _rank_values(values: list[str]) -> list[int]:
    """Return each value's rank: numbers by value, then text in natural order, then empty values."""

    def get_sort_key(value: str) -> tuple[float, str]:
        with suppress(ValueError):
            if math.isfinite(number := float(value)):
                return number, ""
        return math.inf, get_natural_sort_key(value.lower()) or _LAST_CHARACTER

    distinct_values = sorted(dict.fromkeys(values), key=get_sort_key)
    ranks = {value: rank for rank, value in enumerate(distinct_values)}
    return [ranks[value] for value in values]


class SubjobRowKey(NamedTuple):
    """The identifier of a row of the subjob table: a subjob, or the heading of a step."""

    step_index: int
    subjob_index: int
    """The subjob's index in its step, or _STEP_HEADING_INDEX."""

    @property
    def is_heading(self) -> bool:
        return self.subjob_index == _STEP_HEADING_INDEX


class RowKeySequence(Sequence[SubjobRowKey]):
    """The row keys in display order, stored as integers because there may be a million.

    `steps` pairs each step index with its subjob indexes. `match_count` is the number of subjobs
    that match the filter, including those in collapsed steps.
    """

    def __init__(self, steps: list[tuple[int, list[int]]], match_count: int) -> None:
        self._steps = steps
        self._offsets = [0, *accumulate(len(indexes) for _, indexes in steps)]
        self.match_count = match_count

    def __len__(self) -> int:
        return self._offsets[-1]

    @overload
    def __getitem__(self, index: int) -> SubjobRowKey: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[SubjobRowKey]: ...
    def __getitem__(self, index: int | slice) -> SubjobRowKey | Sequence[SubjobRowKey]:
        if isinstance(index, slice):
            return [self[row_index] for row_index in range(len(self))[index]]
        position = bisect_right(self._offsets, index) - 1
        step_index, indexes = self._steps[position]
        return SubjobRowKey(step_index, indexes[index - self._offsets[position]])

    def __iter__(self) -> Iterator[SubjobRowKey]:
        return (SubjobRowKey(step, index) for step, indexes in self._steps for index in indexes)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, SubjobRowKey) and any(
            step == key.step_index and key.subjob_index in indexes for step, indexes in self._steps
        )

    def index(self, key: object, start: int = 0, stop: int = 0) -> int:
        """Return the row index of `key`, or raise ValueError. `start` and `stop` are ignored."""
        for (step_index, indexes), offset in zip(self._steps, self._offsets, strict=False):
            if isinstance(key, SubjobRowKey) and step_index == key.step_index:
                return offset + indexes.index(key.subjob_index)
        raise ValueError(key)


class StepRows:
    """The subjobs of one step, stored by subjob index. They may be received in any order."""

    def __init__(self) -> None:
        self.rows: list[SubjobView] = []
        """An index whose row has not been received holds a later row as a placeholder."""
        self.received_count = 0
        self.severity_ranks = bytearray()
        """The severity rank of each row's state, for the job map."""
        self.blockage_causes: dict[int, str] = {}
        """Why each blocked subjob is blocked, by subjob index."""
        self._search_texts: list[str] = []
        """Cached, because formatting them on each keystroke would dominate the filter's time."""

    def store_row(self, row: SubjobView) -> None:
        """Store `row` at its index. It is also the placeholder for missing earlier rows."""
        index = row.index
        if index >= len(self.rows) or self.rows[index].index != index:
            self.received_count += 1
        if (missing_count := index + 1 - len(self.rows)) > 0:
            self.rows += [row] * missing_count
            self.severity_ranks += bytes(missing_count)
            self._search_texts += [""] * missing_count
        self.rows[index] = row
        if row.state in TERMINAL_STATES:
            self.blockage_causes.pop(index, None)
        label = self.get_state_label(index)
        self.severity_ranks[index] = STATE_SEVERITY_RANKS[label]
        search_text = f"{row.name} {label!s} {row.node_name or ''} {row.reason} {row.last_line}"
        if row.usage:
            search_text += f" {row.usage.last_line}"
        if row.straggler_text:
            search_text += f" straggler {row.straggler_text}"
        self._search_texts[index] = search_text.lower()

    def get_state_label(self, index: int) -> str:
        return BLOCKED_LABEL if index in self.blockage_causes else self.rows[index].state_label

    def set_blockage_causes(self, causes: dict[int, str]) -> None:
        changed_indexes = causes.keys() ^ self.blockage_causes.keys()
        self.blockage_causes = causes
        for index in changed_indexes:
            if index < len(self.rows) and self.rows[index].index == index:
                self.store_row(self.rows[index])

    def is_stalled(self, index: int) -> bool:
        """Return whether the subjob at `index` is unknown or blocked."""
        return index in self.blockage_causes or self.rows[index].state is SubjobState.UNKNOWN

    def find_matching_indexes(self, query: str) -> list[int]:
        """Return the indexes of the received rows that match the filter `query`."""
        rows = self.rows
        indexes: Iterable[int] = range(len(rows))
        if self.received_count < len(rows):
            indexes = (index for index in indexes if rows[index].index == index)
        field_getters: dict[str, Callable[[int], str | None]] = {
            "state": self.get_state_label,
            "node": lambda i: rows[i].node_name,
            "name": lambda i: rows[i].name,
            "reason": lambda i: rows[i].reason,
            "exit": lambda i: str(rows[i].exit_status),
            "cause": lambda i: (
                self.blockage_causes.get(i)
                or normalize_failure_reason(rows[i].reason, rows[i].node_name)
            ),
            "line": lambda i: mask_output_line(rows[i].last_line, rows[i].name),
        }
        for name in (rows and rows[0].parameters) or ():
            field = re.sub(r"\W", "_", name)
            field = f"param_{field}" if field in (*field_getters, OUTPUT_FIELD) else field
            field_getters[field] = partial(self._get_parameter, name)
        return filter_items(indexes, query, self._search_texts.__getitem__, field_getters)

    def _get_parameter(self, name: str, index: int) -> str | None:
        return (self.rows[index].parameters or {}).get(name)


class SubjobTableModel:
    """The subjobs of one job, grouped by step. `version` increases with every update."""

    def __init__(self) -> None:
        self.steps: dict[int, StepRows] = defaultdict(StepRows)
        self.subjob_count = 0
        self.parameter_names: list[str] = []
        """The distinct parameters of the job's sweeps."""
        self.has_usage = False
        """Whether any row has had a sample."""
        self.version = 0
        self.now = 0.0
        """The time up to which running subjobs have run, for sorting by TIME."""
        self.variable_values: dict[str, str] = {}
        """The values of the pseudo-variable that is the sort column, by subjob ID."""
        self._blocked_groups: list[FailureGroup] = []
        self.output_results: dict[str, OutputSearchResult] = {}
        """The search result for each pattern of the filter's `output:` terms."""

    def __getitem__(self, key: SubjobRowKey) -> SubjobView:
        return self.steps[key.step_index].rows[key.subjob_index]

    def update_rows(self, rows: Iterable[SubjobView]) -> None:
        """Insert `rows`, replacing any earlier view of the same subjobs."""
        for row in rows:
            self.steps[row.step_index].store_row(row)
            self.has_usage |= row.usage is not None
        self.subjob_count = sum(step.received_count for step in self.steps.values())
        first_rows = (step.rows[0] for _, step in sorted(self.steps.items()) if step.rows)
        names = (name for row in first_rows for name in row.parameters or ())
        self.parameter_names = list(dict.fromkeys(names))
        self.version += 1

    def set_failure_groups(self, groups: list[FailureGroup]) -> None:
        """Mark the subjobs that `groups` list as blocked, and no others."""
        blocked_groups = [group for group in groups if group.blocked_ranges]
        if blocked_groups == self._blocked_groups:
            return
        self._blocked_groups = blocked_groups
        causes_by_step: dict[int, dict[int, str]] = {step_index: {} for step_index in self.steps}
        for group in blocked_groups:
            for step_index, start, stop in group.blocked_ranges:
                causes = causes_by_step.setdefault(step_index, {})
                causes |= dict.fromkeys(range(start, stop), group.reason)
        for step_index, causes in causes_by_step.items():
            self.steps[step_index].set_blockage_causes(causes)
        self.version += 1

    @property
    def blocked_count(self) -> int:
        return sum(group.subjob_count for group in self._blocked_groups)

    def _compute_sort_keys(self, step: StepRows, sort_column: str) -> list[Any]:
        if sort_column == "STATE":
            return [-rank for rank in step.severity_ranks]
        if sort_column == "TIME":
            return [
                row.started_at - (row.ended_at or self.now) if row.started_at else math.inf
                for row in step.rows
            ]
        if sort_column in _SORT_KEYS:
            return _SORT_KEYS[sort_column](step.rows)
        if sort_column in (LAST_LINE_TITLE, REASON_TITLE):
            return list(map(_get_last_line_sort_key, step.rows))
        if sort_column.startswith("$"):
            return _rank_values([self.variable_values.get(row.id, "") for row in step.rows])
        return _rank_values([(row.parameters or {}).get(sort_column, "") for row in step.rows])

    def find_matching_rows(self, step_indexes: Iterable[int], query: str) -> list[SubjobView]:
        """Return the subjobs of the given steps that match the filter `query`, in job order."""
        steps = [self.steps[step_index] for step_index in sorted(step_indexes)]
        return [step.rows[index] for step in steps for index in self._filter_step(step, query)]

    def _filter_step(self, step: StepRows, query: str) -> list[int]:
        """Return the matching indexes. An unsearched output matches no term, negated or not."""
        output_terms, other_query = split_output_terms(query)
        indexes = step.find_matching_indexes(other_query)
        for pattern, is_negated in output_terms:
            if (result := self.output_results.get(pattern)) is None:
                return []
            if is_negated:
                excluded_ids = result.matching_ids.union(result.errors_by_id)
                indexes = [index for index in indexes if step.rows[index].id not in excluded_ids]
            else:
                indexes = [index for index in indexes if step.rows[index].id in result.matching_ids]
        return indexes

    def build_row_keys(
        self, query: str, sort_column: str, is_reversed: bool, collapsed_steps: set[int]
    ) -> RowKeySequence:
        """Return the keys of the rows that match `query`, sorted by `sort_column` within each step.

        A step whose index is in `collapsed_steps` contributes only its heading.
        """
        steps = []
        match_count = 0
        for step_index, step in sorted(self.steps.items()):
            indexes = self._filter_step(step, query)
            match_count += len(indexes)
            if sort_column:
                sort_keys = self._compute_sort_keys(step, sort_column)
                indexes.sort(key=sort_keys.__getitem__, reverse=is_reversed)
            elif is_reversed:
                indexes.reverse()
            elif query == FAILURES_QUERY:
                indexes.sort(key=step.is_stalled, reverse=True)
            if indexes and self.has_heading(step_index):
                if step_index in collapsed_steps:
                    indexes.clear()
                indexes.insert(0, _STEP_HEADING_INDEX)
            steps.append((step_index, indexes))
        return RowKeySequence(steps, match_count)

    def has_heading(self, step_index: int) -> bool:
        """Return whether a step has a heading row: it has several subjobs and a sibling step."""
        return len(self.steps) > 1 and self.steps[step_index].received_count > 1
