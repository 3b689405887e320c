"""The tree layout of a flow."""

from textwrap import dedent

from hypothesis import given, settings

from gridtui.formats.flow.tree import build_tree_lines, format_tree
from tests.support.flow_examples import EXAMPLE_FLOW, parse_flow_graph, random_flows


def assert_tree_equals(text, expected):
    assert format_tree(build_tree_lines(parse_flow_graph(text))) == dedent(expected).strip("\n")


def test_example_flow_shows_stages_branches_waits_transfers_and_finally():
    expected = """
        1 ─ A
        2 ┬ B
        │ ├ C
        │ └ D                c ← A:a
        │   └→ 1 ─ G
        │      │   └→ 1 ─ J
        │      2 ─ H
        3 ┬ E                e ← D:d
        │ └ F                f ← A:a2  f2 ← B:b
        │ < wait for J, K
        │   └→ 1 ─ K
        4 ─ I                i ← J:j
        finally ═ Z
    """
    assert_tree_equals(EXAMPLE_FLOW, expected)


def test_separate_chains_branch_from_start_and_repeated_order_is_cross_referenced():
    expected = """
        start
        ├→ 1 ─ A
        │  │   └→ 1 ─ (E)  drawn elsewhere; it runs once
        │  2 ─ B
        └→ 1 ─ C
           2 ─ D
               └→ < wait for B
                  1 ─ E    also after A
    """
    assert_tree_equals("A>B+C>D+(B,D)E+A>E", expected)


def test_notes_align_after_wide_characters():
    assert_tree_equals("売上(A:a:b)+A(B:a:b)+B", """
        start
        ├→ 1 ─ 売上  b ← A:a
        ├→ 1 ─ A     b ← B:a
        └→ 1 ─ B
    """)  # fmt: skip


def test_deeply_nested_branches_have_bounded_indent():
    lines = build_tree_lines(parse_flow_graph("+".join(f"n{n}>n{n + 1}" for n in range(10_000))))
    assert [line.order_id for line in lines if line.is_primary] == [f"n{n}" for n in range(10_001)]
    assert max(len(line.prefix) for line in lines) < 50


@settings(derandomize=True, deadline=None)
@given(random_flows())
def test_random_flow_has_one_primary_line_per_order(flow):
    drawn_ids = [
        line.order_id for line in build_tree_lines(parse_flow_graph(flow.text)) if line.is_primary
    ]
    assert sorted(drawn_ids) == sorted(filter(None, [*flow.dependencies, flow.finally_order]))
