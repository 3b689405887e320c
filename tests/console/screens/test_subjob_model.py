"""Filtering and ordering in the subjob table model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.console.screens.jobs.subjob_model import SubjobTableModel
from gridtui.console.text.filter_query import filter_items, quote_filter_value
from gridtui.core.states import SubjobState
from tests.support.fake_engine import build_sales_rows, build_subjob_row


def find_matching_numbers(rows, query):
    model = SubjobTableModel()
    model.update_rows(rows)
    return [row.index + 1 for row in model.find_matching_rows([0], query)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("store00 fail", [3, 7]),
        ("state:failed,timed_out !node:node3", [5]),
        ("exit:143", [5]),
        ('"LIMIT exceeded"', [5]),
        ("001,002", [1, 2]),
        ("node:node", []),
        ("(.*", []),
    ],
)
def test_every_filter_term_must_match(query, expected):
    assert find_matching_numbers(build_sales_rows(), query) == expected


def test_subjobs_are_listed_by_index_regardless_of_arrival_order():
    assert find_matching_numbers(build_sales_rows()[::-1], "") == list(range(1, 241))


def test_only_received_subjobs_are_listed():
    assert find_matching_numbers(build_sales_rows()[7::-3], "") == [2, 5, 8]


@settings(derandomize=True)
@given(st.text(min_size=1))
def test_quoted_filter_value_matches_any_reason(reason):
    rows = [
        build_subjob_row(1, 0, SubjobState.FAILED, reason=reason),
        build_subjob_row(1, 1, SubjobState.FAILED, reason=f"{reason}!"),
    ]
    assert find_matching_numbers(rows, f"reason:{quote_filter_value(reason)}") == [1]


@pytest.mark.parametrize(
    ("query", "expected"), [("queue:n1,n2", ["n1", "n1,n2"]), ("queue:n1", ["n1"])]
)
def test_filter_field_value_may_contain_commas(query, expected):
    assert filter_items(["main", "n1", "n1,n2"], query, str, {"queue": str}) == expected
