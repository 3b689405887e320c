"""The wall time, statistics, slow nodes, lanes and critical path that a job's timings give."""

import random
import statistics
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.core.timing import stats_report
from gridtui.core.timing.critical_path import WaitReason
from gridtui.core.timing.job_stats import JobAnalysis, build_histogram
from gridtui.core.timing.layout import TimelineLayout
from gridtui.core.timing.outline import StepOutline
from gridtui.core.timing.wall_time import divide_wall_time
from gridtui.core.wait_periods import WaitKind
from tests.support.timings import AttemptRow, build_timings

WALL_SECONDS = 40
check_property = settings(max_examples=60, deadline=None, derandomize=True, database=None)
intervals = st.lists(st.integers(0, WALL_SECONDS), min_size=2, max_size=2).map(sorted)
attempt_rows = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        intervals,
        st.sampled_from(["succeeded", "failed", "lost"]),
        st.integers(1, 2),
    ),
    max_size=25,
).map(
    lambda items: [
        AttemptRow(str(index), node, *interval, state, slot_count=slot_count)
        for index, (node, interval, state, slot_count) in enumerate(items)
    ]
)
wait_periods = st.lists(
    st.tuples(st.sampled_from(WaitKind), intervals).map(lambda item: (item[0], "cause", *item[1])),
    max_size=4,
)


def compute_stats(rows, earlier_rows=None, **fields):
    earlier = earlier_rows and JobAnalysis(build_timings(earlier_rows, job_id=3))
    return JobAnalysis(build_timings(rows, **fields)).build_stats(earlier)


def build_rows(times_by_node, step="main"):
    return [
        AttemptRow(f"{step}:{node}{index}", node, 0, seconds, step=step)
        for node, times in times_by_node.items()
        for index, seconds in enumerate(times)
    ]


def list_slow_nodes(rows, earlier_rows=None):
    nodes = compute_stats(rows, earlier_rows).slow_nodes
    return [(node.node_name, round(node.factor, 1)) for node in nodes]


@check_property
@given(attempt_rows, wait_periods)
def test_each_second_of_wall_time_has_the_expected_phase(rows, waits):
    phases = divide_wall_time(build_timings(rows, wall_seconds=WALL_SECONDS, waits=waits))
    assert (phases[0].start, phases[-1].end) == (0, WALL_SECONDS)
    assert all(first.end == second.start for first, second in pairwise(phases))
    for time in (second + 0.5 for second in range(WALL_SECONDS)):
        states = {row.state for row in rows if row.start < time < row.end}
        kinds = {kind for kind, _, start, end in waits if start < time < end}
        if WaitKind.BLOCKED in kinds or (WaitKind.UNOBSERVED in kinds and states <= {"lost"}):
            expected = "blocked"
        else:
            expected = "running" if states else "queued"
        assert [phase.kind for phase in phases if phase.start < time < phase.end] == [expected]


@check_property
@given(attempt_rows)
def test_node_summaries_match_their_definitions(rows):
    stats = compute_stats(rows, wall_seconds=WALL_SECONDS)
    assert set(stats.nodes) == {row.node for row in rows}
    for name, summary in stats.nodes.items():
        times = [row.end - row.start for row in rows if row.node == name]
        failures = [row for row in rows if row.node == name and row.state != "succeeded"]
        p95 = min(t for t in times if 100 * sum(other <= t for other in times) >= 95 * len(times))
        assert (summary.subjob_count, summary.failed_attempt_count) == (len(times), len(failures))
        assert (summary.median_seconds, summary.p95_seconds) == (statistics.median(times), p95)
        assert summary.max_seconds == max(times)


@check_property
@given(st.lists(st.floats(0, 1e7) | st.floats(0, 3), min_size=1, max_size=30))
def test_histogram_counts_each_time_in_its_bin(times):
    bins = build_histogram(times)
    assert 1 <= len(bins) <= 9 and sum(item.subjob_count for item in bins) == len(times)
    for item in bins[1:-1]:
        assert item.subjob_count == sum(item.lower_seconds <= t < item.upper_seconds for t in times)
    assert bins[0].lower_seconds <= min(times) + 1e-6 and max(times) <= bins[-1].upper_seconds


@check_property
@given(attempt_rows)
def test_lanes_are_disjoint_and_minimal_and_path_is_a_chain(rows):
    rows = [row for row in rows if row.start < row.end]
    layout = TimelineLayout(build_timings(rows))
    for name, node in layout.nodes.items():
        own_rows = [row for row in rows if row.node == name]
        assert sorted(rows[index] for lane in node.lanes for index in lane.rows) == sorted(own_rows)
        for lane in node.lanes:
            assert all(rows[a].end <= rows[b].start for a, b in pairwise(lane.rows))
        running = [
            [row for row in own_rows if row.start <= t < row.end] for t in range(WALL_SECONDS)
        ]
        assert len(node.lanes) == max(map(len, running))
        expected_means = [sum(row.slot_count for row in group) for group in running]
        assert node.usage.compute_means(range(WALL_SECONDS + 1)) == expected_means
    path = [rows[index] for index in layout.critical_path]
    assert all(first.end <= second.start for first, second in pairwise(path))
    assert [row.end for row in path[-1:]] == sorted(row.end for row in rows)[-1:]


def test_critical_path_follows_joins_steps_retries_and_slots():
    rows = [
        AttemptRow("load:x", "a", 0, 2, step="load"),
        AttemptRow("load:y", "a", 2, 5, "failed", "load"),
        AttemptRow("load:z", "b", 0, 9.9, step="load"),
        AttemptRow("load:y", "a", 10, 12, step="load", number=2),
        AttemptRow("sum:y", "c", 12, 20, step="sum"),
        AttemptRow("sum:z", "b", 10, 15, step="sum"),
        AttemptRow("end", "d", 23, 24, step="end"),
    ]
    steps = [
        StepOutline("load"),
        StepOutline("sum", followed_step_name="load"),
        StepOutline("join", ("load", "sum")),
        StepOutline("end", ("join",)),
    ]
    assert TimelineLayout(build_timings(rows, steps=steps)).critical_path == {
        0: None,
        1: (0, WaitReason.SLOT),
        3: (1, WaitReason.RETRY),
        4: (3, WaitReason.DEPENDENCY),
        6: (4, WaitReason.DEPENDENCY),
    }


def test_only_last_attempts_are_timed_and_usage_is_set_against_the_request():
    usage = {"slot_count": 2, "requested_memory_bytes": 4 << 30}
    rows = [
        AttemptRow("x", "a", 0, 1, "failed"),
        AttemptRow("x", "b", 1, 5, number=2, cpu_seconds=6, peak_memory_bytes=1 << 30, **usage),
        AttemptRow("y", "b", 0, 2, "failed"),
        AttemptRow("y", "b", 2, 5, "running", number=2),
    ]
    stats = compute_stats(rows)
    assert stats_report.build_node_table(stats).rows == [
        ["a", "0", "1", None, None, None],
        ["b", "1", "1", "4s", "4s", "4s"],
    ]
    assert stats_report.build_usage_table(stats).rows == [
        ["main", "1.50 of 2", "1G", "1G of 4G", "4.x"]
    ]
    assert (stats.slot_count, stats.mean_used_slot_count) == (6, pytest.approx(14 / 5))


def test_slow_node_is_named_with_its_factor():
    rows = build_rows({"a": [1, 1.1, 0.9, 1], "b": [3, 3.2, 2.9, 3], "c": [1, 1, 1.2, 0.8]})
    assert stats_report.list_findings(compute_stats(rows)) == [
        "b is 3.0× slower than the others (4 subjobs, relative to their steps)."
    ]


def test_node_that_ran_the_long_step_is_not_slow():
    rows = build_rows({"a": [1] * 20, "b": [1] * 2}, "short")
    assert list_slow_nodes(rows + build_rows({"a": [9] * 2, "b": [9] * 20}, "long")) == []


def test_earlier_run_tells_long_subjobs_from_a_slow_node():
    uneven = build_rows({"a": [1] * 6, "b": [3] * 6})
    even = build_rows({"a": [3] * 6, "b": [3] * 6})
    assert list_slow_nodes(uneven, uneven) == []
    assert list_slow_nodes(even, uneven) == [("a", 3.0)]
    # Node b has recovered, which does not make node a slow.
    assert list_slow_nodes(build_rows({"a": [1] * 6, "b": [1] * 6}), uneven) == []


def test_few_subjobs_or_quick_failures_elsewhere_name_no_node():
    assert list_slow_nodes(build_rows({"a": [1] * 20, "b": [9, 9]})) == []
    failures = [row._replace(state="failed") for row in build_rows({"a": [0.1] * 20})]
    assert list_slow_nodes(failures + build_rows({"b": [5] * 20})) == []


@pytest.mark.parametrize(("factor", "expected_counts"), [(1, range(2)), (4, range(48, 51))])
def test_slow_node_is_found_among_random_times_and_rarely_invented(factor, expected_counts):
    generator = random.Random(1)
    named_count = 0
    for _ in range(50):
        times = {node: [generator.lognormvariate(0, 0.8) for _ in range(20)] for node in "abcd"}
        times["b"] = [factor * seconds for seconds in times["b"]]
        named_count += bool(list_slow_nodes(build_rows(times)))
    assert named_count in expected_counts


def test_findings_explain_why_the_job_took_longer():
    earlier = [AttemptRow("x", "a", 0, 30), AttemptRow("y", "a", 0, 3)]
    rows = [AttemptRow("x", "a", 240, 270), AttemptRow("y", "a", 240, 252)]
    stats = compute_stats(rows, earlier, waits=[(WaitKind.BLOCKED, "a is drained", 0, 240)])
    assert stats_report.list_findings(stats) == [
        "It took 4m00s longer than job 3: blocked +4m00s.",
        "4.y took 4.0× as long as in job 3.",
    ]
    assert stats_report.list_wait_causes(stats) == ["Blocked for 4m00s: a is drained"]


def test_subjob_is_named_only_if_it_slowed_more_than_its_step():
    stats = compute_stats(build_rows({"a": [30, 30, 30, 90]}), build_rows({"a": [10] * 4}))
    assert stats_report.list_findings(stats)[1:] == [
        "The median subjob of step main took 3.0× as long as in job 3.",
        "4.main:a3 took 9.0× as long as in job 3.",
    ]
