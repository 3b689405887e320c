"""Durations, node sets, JSON records and text formatting."""

import pytest

from gridtui.formats import json_records, nodesets
from gridtui.formats.durations import format_duration, parse_duration
from gridtui.formats.text import format_list, format_suggestion


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (1e-5, "0.001s"),
        (0.0042, "0.004s"),
        (0.031, "0.03s"),
        (0.099, "0.1s"),
        (61, "1m01s"),
    ],
)
def test_only_zero_duration_is_formatted_as_0s(seconds, text):
    assert format_duration(seconds) == text


def test_truncated_list_omits_at_least_two_items():
    assert (format_list("abc", 3), format_list("abcd", 3)) == ("a, b, c", "a, b and 2 more")


def test_node_names_sort_numerically():
    assert sorted(["n10", "n2", "m3", "n"], key=nodesets.get_natural_sort_key) == [
        "m3",
        "n",
        "n2",
        "n10",
    ]


@pytest.mark.parametrize("name", ["plain", "売上😀", "\udc82\udca0", "a\udcff😀", "\ud83dx"])
def test_json_record_round_trips_any_name(name):
    text = json_records.encode_record({name: [name]})
    assert json_records.decode_record(text, dict[str, list[str]]) == {name: [name]}


@pytest.mark.parametrize(
    ("word", "suggestion"), [("stauts", "status"), ("LOG", "logs"), ("xyzzy", "")]
)
def test_only_similar_word_is_suggested(word, suggestion):
    assert format_suggestion(word, ["logs", "status", "why"]) == (
        suggestion and f' Did you mean "{suggestion}"?'
    )


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("0.5", 0.5), ("90m", 5400), ("1:30:00", 5400), ("1h 30m", 5400), ("2D", 172800)],
)
def test_duration_formats_are_parsed(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["1:30", "-1", "inf", "nan", "1e3", "", True, "１", "9" * 400])
def test_ambiguous_or_invalid_duration_is_rejected(text):
    with pytest.raises(ValueError, match=r"must be|could mean"):
        parse_duration(text)


def test_node_names_round_trip_through_folding():
    names = nodesets.expand_node_patterns(["node[08-10],node010", "b, a", "x!y", "node09"])
    assert names == ("node08", "node09", "node10", "node010", "b", "a", "x!y")
    assert set(nodesets.expand_node_patterns([nodesets.fold_node_names(names)])) == set(names)


@pytest.mark.parametrize(
    "pattern", ["n[1-999999999999]", "n[1-99][1-99]", "n[2-1]", "n[1", "a b", ""]
)
def test_invalid_node_range_is_rejected(pattern):
    with pytest.raises(ValueError, match=r"node|range"):
        nodesets.expand_node_patterns([pattern])
