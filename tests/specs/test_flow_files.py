"""Parsing and validation of flow files."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.formats.flow.source import MAX_FLOW_BYTES, MAX_ORDERS
from gridtui.specs.job_files import parse_flow_file

VALID_FLOW = 'A>B(A:x:y)\n{"A": {"class": "a.sh"},\n "B": {"class": "b.sh", "kv": {"k": "v"}}}\n'


def parse_single_diagnostic(text):
    """Return the only diagnostic's code and message, and its line from its column on."""
    (diagnostic,) = parse_flow_file(text.encode()).diagnostics
    return (
        diagnostic.code,
        diagnostic.message,
        text.split("\n")[diagnostic.line - 1][diagnostic.column - 1 :],
    )


@pytest.mark.parametrize(
    "text",
    [
        VALID_FLOW,
        "\ufeff" + VALID_FLOW,
        VALID_FLOW.replace("\n", "\r\n"),
        VALID_FLOW.replace("\n", ""),
        VALID_FLOW + "\n \n",
    ],
)
def test_bom_line_endings_and_trailing_whitespace_are_accepted(text):
    result = parse_flow_file(text.encode())
    assert result.diagnostics == []
    assert list(result.spec.graph.orders) == ["A", "B"]
    assert result.spec.parsed_orders.specs["B"].kv == {"k": "v"}


@pytest.mark.parametrize("encoding", ["utf-16", "cp932"])
def test_non_utf8_encoding_is_reported(encoding):
    (diagnostic,) = parse_flow_file(VALID_FLOW.replace("v", "売上").encode(encoding)).diagnostics
    assert diagnostic.code == "not-utf-8"


@pytest.mark.parametrize(
    ("fields", "code", "expected_message", "marked_text"),
    [
        ('"class": "a",', "bad-json", 'remove the comma before "}"', "}}"),
        ("'class': 'a'", "bad-json", "double quotes", "'class'"),
        ("“class”: “a”", "bad-json", "curly", "“class"),
        ('"class": "a" // note\n', "bad-json", "no comments", "// note"),
        ('"class": "C:\\dir"', "bad-json", "backslash", "\\dir"),
        ('"class": "a" "exec": "b"', "bad-json", "expecting ','", '"exec"'),
        ('"class": "a", "kv": {', "bad-json", "end too early", ""),
        ('"class": "a",\n "class": "b"', "repeated-key", '"class"', '"class": "b"'),
        ('"class": "a", "kv": {"k": 1, "\\u006b": 2}', "repeated-key", '"k"', '"\\u006b"'),
        ('"class": "a"}, "A": {"class": "b"', "repeated-key", '"A"', '"A": {"class": "b"'),
        ('"clas": "a"', "unknown-key", 'Did you mean "class"?', '"clas"'),
        ('"class": "a", "type": "shell"', "bad-order", 'Did you mean "sh"?', '"type"'),
        ('"class": "a", "type": {}', "bad-order", "type must be one of", '"type"'),
        ('"exec": "a"', "bad-order", 'needs a "class"', '"A"'),
        ('"class": "a", "kv": {"k": null}', "bad-order", "kv.k must be", '"k"'),
        ('"class": "a", "kv": {"k": "\\ud800"}', "bad-order", "lone surrogate", '"k"'),
        ('"class": "a", "kv": []', "bad-value", "A.kv", '"kv"'),
        ('"class": "a", "np": 0', "bad-value", "A.np", '"np"'),
        ('"class": "a", "node": "n 1"', "bad-order", "not a node name", '"node"'),
        ('"class": "a", "time_limit": "soon"', "bad-value", "must be seconds", '"time_limit"'),
        ('"class": "a", "deadline": 5', "bad-order", "whole flow", '"deadline"'),
        ('"type": "grid", "pre": "p", "steps": [{"command": "c"}, {"comand": "c"}]',
         "unknown-key", "A.steps[2].comand", '"comand"'),
    ],
)  # fmt: skip
def test_order_error_has_expected_code_message_and_position(
    fields, code, expected_message, marked_text
):
    actual_code, message, text_from_caret = parse_single_diagnostic(f'A\n{{"A": {{{fields}}}}}')
    assert actual_code == code
    assert expected_message in message
    assert text_from_caret.startswith(marked_text)


@pytest.mark.parametrize(
    ("notation", "code", "expected_message", "marked_text"),
    [
        ("G>load>X", "undefined-order", "Add it to the orders", "X"),
        ("G,load>G/main", "undefined-order", "G/main", "G/main"),
        ("G>load>G＞load", "undefined-order", "full-width", "G＞load"),
        ("G>load(G:x:y)", "no-outputs", "no end program", "G:x"),
        ("load", "unused-order", "does not run", '"G"'),
    ],
)
def test_notation_is_checked_against_orders(notation, code, expected_message, marked_text):
    orders = {"load": {"class": "l"}, "G": {"type": "grid", "pre": "p", "command": "c"}}
    text = f"{notation}\n{json.dumps(orders)}"
    diagnostic = parse_flow_file(text.encode()).diagnostics[0]
    assert diagnostic.code == code
    assert expected_message in diagnostic.message
    assert text.split("\n")[diagnostic.line - 1][diagnostic.column - 1 :].startswith(marked_text)


def test_id_cannot_collide_with_grid_order_step():
    orders = {"G/main": {"class": "l"}, "G": {"type": "grid", "pre": "p", "command": "c"}}
    assert parse_single_diagnostic(f"G>G/main{json.dumps(orders)}")[0] == "reserved-id"


def test_undefined_id_suggests_unused_order():
    undefined, _ = parse_flow_file(b'laod{"load": {"class": "l"}}').diagnostics
    assert 'Did you mean "load"?' in undefined.message


def test_orders_are_required_unless_missing_orders_are_allowed():
    assert parse_flow_file(b"A>B", allow_missing_orders=True).diagnostics == []
    assert parse_single_diagnostic("A>B")[0] == "undefined-order"


def test_separate_orders_have_separate_diagnostics():
    result = parse_flow_file(b"A>B", b'{"A": {"class": "a"},\n"B": []}')
    assert result.diagnostics == []
    assert [(diagnostic.line, diagnostic.column) for diagnostic in result.orders_diagnostics] == [
        (2, 1)
    ]
    assert not parse_flow_file(b"A", b"[]").is_valid
    assert not parse_flow_file(b"A", b"").is_valid
    assert parse_flow_file(b"A{}", b'{"A": {"class": "a"}}').diagnostics[0].code == "orders-twice"


def test_kv_values_keep_their_source_text():
    result = parse_flow_file(
        b'A{"A": {"class": "a", "kv": {"z": 1.10, "a": 7, "m": true, "e": 1e3}}}'
    )
    kv = result.spec.parsed_orders.specs["A"].kv
    assert list(kv.items()) == [("z", "1.10"), ("a", "7"), ("m", "true"), ("e", "1e3")]


def test_input_over_a_limit_gets_one_diagnostic():
    result = parse_flow_file(b" " * (MAX_FLOW_BYTES + 1))
    assert [diagnostic.code for diagnostic in result.diagnostics] == ["too-large"]
    assert (
        parse_single_diagnostic("0" + json.dumps(dict.fromkeys(range(MAX_ORDERS + 1))))[0]
        == "too-large"
    )
    assert parse_single_diagnostic('A{"A":' + "[" * 100_000)[0] == "bad-json"
    assert parse_single_diagnostic('A{"A":' + "9" * 5000 + "}")[0] == "bad-json"


_KEYS = st.sampled_from(["type", "class", "exec", "kv", "node", "np", "steps", "env", "out", "x"])
_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 2, 1.5, "", "grid", "process", "n[1-", "\0", "\ud800"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(_KEYS, children, max_size=4),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_arbitrary_order_is_valid_or_has_an_error(order):
    result = parse_flow_file(f"A{json.dumps({'A': order})}".encode())
    assert result.is_valid == ("A" in result.spec.parsed_orders.specs)
