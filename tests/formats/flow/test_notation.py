"""The flow notation: its parser, dependency graph and diagnostics."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.formats.flow.notation import MAX_ID_LENGTH, MAX_IDENTIFIERS, MAX_NOTATION_DIAGNOSTICS
from gridtui.formats.flow.source import MAX_ORDERS
from gridtui.formats.flow.tree import build_tree_lines
from tests.support.flow_examples import (
    EXAMPLE_FLOW,
    EXAMPLE_FLOW_DEPENDENCIES,
    get_direct_dependencies,
    parse_flow_graph,
    random_flows,
)


def parse_dependencies(text):
    graph = parse_flow_graph(text)
    assert [diagnostic for diagnostic in graph.diagnostics if diagnostic.severity == "error"] == []
    return {
        order_id: "".join(sorted(get_direct_dependencies(graph, order_id)))
        for order_id in graph.orders
    }


def test_example_flow_has_documented_dependencies():
    assert parse_dependencies(EXAMPLE_FLOW) == EXAMPLE_FLOW_DEPENDENCIES
    assert parse_flow_graph(EXAMPLE_FLOW).sorted_ids[-1] == "Z"


@pytest.mark.parametrize(
    ("text", "equivalent_text"),
    [
        ("A,B>D+(A,B)C", "A,B>D+A,B>C"),
        (" A\t>\r\n B ( A : x : y )\u3000,\u00a0C\n", "A>B(A:x:y),C"),
        ("A+B+C(A:x:y B:x:z)", "A+B+C(A:x:y,B:x:z)"),
        ("A,A>B+A>B(A:x:y)+B(A:x:y)", "A>B"),
    ],
)
def test_equivalent_notations_have_same_dependencies(text, equivalent_text):
    assert parse_dependencies(text) == parse_dependencies(equivalent_text)


def test_ids_allow_non_operator_characters_and_keys_allow_plus():
    graph = parse_flow_graph("B7.1>売上#[1](B7.1:a+b:-c+)+x/y")
    assert list(graph.orders) == ["B7.1", "売上#[1]", "x/y"]
    assert graph.transfers["売上#[1]"]["-c+"].key == "a+b"


def test_finally_order_does_not_depend_on_transfer_source():
    assert parse_dependencies("A!Z(A:x:y)") == {"A": "", "Z": ""}


@pytest.mark.parametrize(
    ("text", "carets", "code", "message"),
    [
        ("A>>B", "  ^", "bad-notation", 'expected an order, not ">"'),
        ("A>B> ", "    ^", "bad-notation", "the notation ends here"),
        ("A Bee>C", "  ^^^", "bad-notation", 'not "Bee"'),
        ("A=B", " ^", "bad-notation", 'not "="'),
        ("A>B()", "    ^", "bad-notation", "SOURCE:key:parameter"),
        ("A>B(A:x)", "       ^", "bad-notation", "the parameter of B"),
        ("A>B(A:x:y>C", "         ^", "bad-notation", "to end the transfers of B"),
        ("A>B(A:x:y,)", "          ^", "bad-notation", "a transfer"),
        ("A<B(A:x:y)>C", "   ^", "bad-notation", "the stage that waits"),
        ("A,B+(A,B)>C", "         ^", "bad-notation", "write (A,B)C"),
        ("A!Y,Z", "   ^", "bad-notation", "one finally order"),
        ("!Z", "^", "bad-notation", "expected an order"),
        ("A>B # then", "    ^", "bad-notation", "no comments"),
        ("A\0", " ^", "bad-notation", "NUL"),
        ("  ", "^", "no-notation", "there is no notation"),
        ("A>B>C>A", "      ^", "cycle", "A>B>C>A"),
        ("A(B:x:y)>B", "         ^", "cycle", "B>A>B"),
        ("A(A:x:y)", "  ^", "cycle", "A>A"),
        ("A>Z>B!Z", "  ^", "finally-in-chain", "Z is the finally order"),
        ("A(Z:x:y)!Z", "  ^", "finally-in-chain", "Z is the finally order"),
        ("A,B>C(A:x:p,B:x:p)", "            ^", "repeated-parameter", "from A:x"),
        ("A<Kay>B", "  ^^^", "only-in-wait", "starts after A"),
        ("A(X:x:y)", "  ^", "only-in-transfer", "starts immediately"),
    ],
)
def test_diagnostic_has_expected_span_code_and_message(text, carets, code, message):
    (diagnostic,) = parse_flow_graph(text).diagnostics
    assert (" " * diagnostic.offset + "^" * diagnostic.length, diagnostic.code) == (carets, code)
    assert message in diagnostic.message
    assert (diagnostic.severity == "warning") == code.startswith("only-in")


def test_parser_recovers_and_reports_every_error():
    graph = parse_flow_graph("A>>B(A:x>C D+E>F>E+G>G")
    assert [diagnostic.offset for diagnostic in graph.diagnostics] == [2, 8, 11, 17, 21]


def test_large_stages_are_connected_through_a_join():
    first, second = (",".join(f"{side}{n}" for n in range(500)) for side in "ab")
    graph = parse_flow_graph(f"{first}>{second}")
    assert sum(map(len, graph.dependencies.values())) == 1000
    assert len(get_direct_dependencies(graph, "b7")) == 500


def test_cycle_through_join_lists_only_orders():
    first, second = (",".join(f"{side}{n}" for n in range(20)) for side in "ab")
    (diagnostic,) = parse_flow_graph(f"{first}>{second}+b3>a4").diagnostics
    assert "a4>b3>a4" in diagnostic.message


@pytest.mark.parametrize(
    ("build_notation", "limit"),
    [
        (lambda size: ">".join(map(str, range(size))), MAX_ORDERS),
        (lambda size: "A," * (size - 1) + "A", MAX_IDENTIFIERS),
        (lambda size: "A" * size, MAX_ID_LENGTH),
    ],
)
def test_limit_is_inclusive(build_notation, limit):
    assert parse_flow_graph(build_notation(limit)).diagnostics == []
    (diagnostic,) = parse_flow_graph(build_notation(limit + 1)).diagnostics
    assert diagnostic.code == "too-large"
    assert f"{limit:,}" in diagnostic.message


def test_parser_stops_at_diagnostic_limit():
    assert len(parse_flow_graph(">" * 100_000).diagnostics) == MAX_NOTATION_DIAGNOSTICS


@settings(derandomize=True, deadline=None)
@given(random_flows())
def test_random_flow_has_exactly_the_generated_dependencies(flow):
    graph = parse_flow_graph(flow.text)
    assert {diagnostic.severity for diagnostic in graph.diagnostics} <= {"warning"}
    assert {
        order_id: get_direct_dependencies(graph, order_id)
        for order_id in graph.orders
        if order_id != flow.finally_order
    } == flow.dependencies
    for index, order_id in enumerate(graph.sorted_ids):
        assert set(graph.dependencies[order_id]) <= set(graph.sorted_ids[:index])


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text("ABCD()<<>>>:!++,,=} \n#", max_size=30))
def test_arbitrary_text_draws_each_order_once_with_diagnostics_in_bounds(text):
    graph = parse_flow_graph(text)
    drawn_ids = [line.order_id for line in build_tree_lines(graph) if line.is_primary]
    assert sorted(drawn_ids) == sorted(graph.orders)
    assert all(0 <= diagnostic.offset <= len(text) for diagnostic in graph.diagnostics)
