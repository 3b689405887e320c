"""Finds the nodes that are slower than the others, as opposed to having had longer subjobs.

Subjobs are compared only within their step. With an earlier run, each is also compared with its own
time in that run, which cancels out the differences in size between subjobs.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from math import erfc, sqrt
from statistics import median
from typing import NamedTuple

from msgspec import Struct, field

from gridtui.core.timing.attempt_table import AttemptTable, select_values

_MIN_FACTOR = 1.5
_MIN_SAMPLE_COUNT = 3
_MIN_LOST_SECONDS = 0.25
"""A node that cost less time than this in total may only have been slow to start."""
_MIN_OWN_SLOWDOWN = 1.2
"""Below this ratio to the earlier run, the node is unchanged and the others have become faster."""
_STRONG_P_VALUE = 0.001
_WEAK_P_VALUE = 0.05
_MIN_WIN_FRACTION = 0.95
"""With a weak p-value, the fraction of pairs in which the node must have the slower subjob."""
_MAX_SAMPLE_COUNT = 1000
"""For each node in each step."""
_MAX_RANKED_COUNT = 200
_MIN_SECONDS = 1e-6

type _Stratum = dict[str, list[float]]
"""Comparable values, by node name."""


class SlowNode(Struct, frozen=True):
    """A node whose subjobs took `factor` times as long as comparable ones on other nodes."""

    node_name: str = field(name="node")
    factor: float = field(name="factor")
    subjob_count: int = field(name="count")
    is_matched_by_name: bool = field(name="by_name")
    """Whether the evidence is each subjob's time in the earlier run, and not its step's times."""


class _Comparison(NamedTuple):
    """One node's values against those of all other nodes."""

    factor: float
    own_median: float
    sample_count: int
    is_significant: bool


def find_slow_nodes(
    table: AttemptTable,
    rows_by_step_and_node: Mapping[str, Mapping[str, list[int]]],
    earlier_table: AttemptTable | None,
) -> list[SlowNode]:
    """Return the slow nodes, slowest first.

    Args:
        table: The job's attempts.
        rows_by_step_and_node: The rows to compare, which are the successful ones.
        earlier_table: The earlier run's attempts, if there is one.
    """
    durations, names = table.durations, table.subjob_names
    time_strata: list[_Stratum] = []
    ratio_strata: dict[str | None, _Stratum] = defaultdict(lambda: defaultdict(list))
    for step_name, rows_by_node in rows_by_step_and_node.items():
        groups = {
            node_name: _take_sample(rows, _MAX_SAMPLE_COUNT)
            for node_name, rows in rows_by_node.items()
        }
        time_strata.append({node: select_values(durations, rows) for node, rows in groups.items()})
        # The orders of a flow are comparable with each other only as ratios.
        stratum = ratio_strata[step_name if sum(map(len, groups.values())) > 1 else None]
        if not earlier_table:
            continue
        for node_name, rows in groups.items():
            stratum[node_name] += [
                durations[row] / earlier
                for row in rows
                if (earlier := earlier_table.find_successful_time(names[row]))
            ]
    by_step, by_name = _compare_nodes(time_strata), _compare_nodes(ratio_strata.values())
    total_times: dict[str, float] = defaultdict(float)
    for node_name, times in chain.from_iterable(map(dict.items, time_strata)):
        total_times[node_name] += sum(times)
    slow_nodes = []
    for node_name, total_seconds in total_times.items():
        matched, unmatched = by_name.get(node_name), by_step.get(node_name)
        if matched and matched.is_significant and matched.own_median >= _MIN_OWN_SLOWDOWN:
            evidence = matched
        elif matched and matched.factor < _MIN_FACTOR:
            continue  # Its subjobs took as long in the earlier run.
        elif unmatched and unmatched.is_significant:
            evidence = unmatched
        else:
            continue
        if total_seconds * (1 - 1 / evidence.factor) >= _MIN_LOST_SECONDS:
            slow_nodes.append(
                SlowNode(
                    node_name=node_name,
                    factor=evidence.factor,
                    subjob_count=evidence.sample_count,
                    is_matched_by_name=evidence is matched,
                )
            )
    return sorted(slow_nodes, key=lambda node: (-node.factor, node.node_name))


def _take_sample[T](values: list[T], max_count: int) -> list[T]:
    """Return up to `max_count` evenly spaced `values`."""
    stride = -(-len(values) // max_count)
    return values[stride // 2 :: stride]


class _RankSums:
    """Accumulates a Mann-Whitney test of one node over several strata."""

    def __init__(self) -> None:
        self.win_count = self.pair_count = self.variance = 0.0
        self.other_count = 0
        self.weighted_factors: list[tuple[float, int]] = []
        self.medians: list[float] = []

    def add_stratum(self, own: list[float], pooled: list[float]) -> None:
        """Add the node's sorted values, and those of all nodes, which include them."""
        other_count = len(pooled) - len(own)
        sample = _take_sample(own, _MAX_RANKED_COUNT)

        def count_others_up_to(value: float) -> int:
            return bisect_right(pooled, value) - bisect_right(own, value)

        def find_other_value(rank: int) -> float:
            return pooled[bisect_right(pooled, rank, key=count_others_up_to)]

        # A tie counts as half a win.
        win_count = sum(
            count_others_up_to(value) + bisect_left(pooled, value) - bisect_left(own, value)
            for value in sample
        )
        self.win_count += win_count / 2 * len(own) / len(sample)
        self.pair_count += len(own) * other_count
        self.variance += len(own) * other_count * (len(pooled) + 1) / 12
        self.other_count += other_count
        other_median = median(map(find_other_value, ((other_count - 1) // 2, other_count // 2)))
        self.medians.append(median(own))
        self.weighted_factors.append((self.medians[-1] / max(other_median, _MIN_SECONDS), len(own)))

    def build_comparison(self, node_count: int) -> _Comparison | None:
        """Return the result, corrected for `node_count` tests, or None with too few values."""
        sample_count = sum(weight for _, weight in self.weighted_factors)
        if min(sample_count, self.other_count) < _MIN_SAMPLE_COUNT:
            return None
        factor = median(chain.from_iterable([x] * weight for x, weight in self.weighted_factors))
        z_score = (self.win_count - self.pair_count / 2) / sqrt(self.variance)
        p_value = node_count * erfc(z_score / sqrt(2)) / 2
        is_consistent = self.win_count >= _MIN_WIN_FRACTION * self.pair_count
        max_p_value = _WEAK_P_VALUE if is_consistent else _STRONG_P_VALUE
        return _Comparison(
            factor=factor,
            own_median=median(self.medians),
            sample_count=sample_count,
            is_significant=factor >= _MIN_FACTOR and p_value <= max_p_value,
        )


def _compare_nodes(strata: Iterable[_Stratum]) -> dict[str, _Comparison | None]:
    """Compare each node with the others, in the strata that it shares with any."""
    sums: dict[str, _RankSums] = defaultdict(_RankSums)
    for stratum in strata:
        for values in stratum.values():
            values.sort()
        pooled = sorted(chain.from_iterable(stratum.values()))
        for node_name, values in stratum.items():
            if 0 < len(values) < len(pooled):
                sums[node_name].add_stratum(values, pooled)
    return {name: node_sums.build_comparison(len(sums)) for name, node_sums in sums.items()}
