"""Grouping a job's unknown, blocked and failed subjobs by cause."""

import pytest

from gridtui.core.reporting.failure_groups import build_failure_groups
from gridtui.core.reporting.placement_line import format_placement_line
from gridtui.core.reporting.view_builders import build_subjob_view
from gridtui.core.reporting.views import mask_output_line
from tests.support.core_simulator import CoreSimulator


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cannot open '/data/a 1': row 1,204", "cannot open '<path> #': row #"),
        ("parts/p3.csv: Input/output error", "<path>: Input/output error"),
        ("loss 1e-3, then 2.5E+10", "loss #, then #"),
        ("EAST failed at 0x7f3a, not EASTERN", "<name> failed at #, not EASTERN"),
    ],
)
def test_paths_numbers_and_the_subjob_name_are_masked(line, expected):
    assert mask_output_line(line, "EAST") == expected


def test_unknown_and_blocked_subjobs_precede_failed_ones():
    simulator = CoreSimulator({"a": 1, "b": 1})
    job = simulator.submit_grid("F,,,a", "U,,,b", "B1,,,b", "B2,,,b", "R,,,a", "Q,,,a")
    simulator.end_attempt("1.F", 3)
    simulator.disconnect_node("b")
    groups = build_failure_groups(simulator.state, job)
    assert [(group.state_label, group.example_ids) for group in groups] == [
        ("unknown", ["1.U"]),
        ("blocked", ["1.B1", "1.B2"]),
        ("failed", ["1.F"]),
    ]
    assert groups[1].blocked_ranges == [(0, 2, 4)]


def test_requeued_subjob_has_no_node_or_time():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid("X,,,a", retries=1, retry_delay=5)
    simulator.end_attempt("1.X", 3)
    view = build_subjob_view(simulator.get_subjob("1.X"))
    assert (view.node_name, view.ended_at, view.exit_status) == (None, None, None)
    assert view.attempt_count == 1


@pytest.mark.parametrize("line", ["X,5,db,a,b;t1,t2", "X,,,b", "X,5,db,*;t1"])
def test_placement_line_is_rebuilt(line):
    simulator = CoreSimulator({"a": 1, "b": 1})
    simulator.submit_grid("*=a,b", line, format_id="0202")
    assert format_placement_line(simulator.get_subjob("1.X")) == line
