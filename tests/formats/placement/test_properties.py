"""Property-based tests of the placement parser."""

import re
from io import BytesIO

from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.formats.diagnostics import format_diagnostics
from gridtui.formats.placement import PlacementChecker, PlacementEntry, parse_placement
from tests.support.placement_strategies import line_fragments, placement_lines

deterministic = settings(derandomize=True, deadline=None, max_examples=200, database=None)

ids = st.text("abAB01_.", min_size=1, max_size=31)
nodes = st.lists(st.text("nN01-.@", min_size=1, max_size=31), min_size=1, max_size=4, unique=True)
values = st.binary(max_size=20).map(lambda data: data.translate(None, b"\0\r\n,") + b"x")
entries = st.builds(
    PlacementEntry,
    data_id=ids,
    nodes=nodes.map(tuple),
    uses_group=st.just(False),
    priority=st.integers(0, 2**32 - 1),
    resource=st.just("") | ids,
    info_values=st.lists(values, max_size=4).map(tuple),
)


@deterministic
@given(
    st.lists(entries, min_size=1, max_size=4, unique_by=lambda entry: entry.data_id),
    st.sampled_from(["", " ", "\t "]),
    st.sampled_from([b"\n", b"\r\n", b"\n\n#,;\n"]),
)
def test_serialized_entries_round_trip(expected_entries, padding, ending):
    lines = [b"FORMATID=0202"]
    for entry in expected_entries:
        columns = [entry.data_id, entry.priority, entry.resource, *entry.nodes]
        head = ",".join(f"{padding}{column}{padding}" for column in columns).encode()
        lines.append(
            head
            + (b";" + b",".join(entry.info_values) if entry.info_values else b"")
            + padding.encode()
        )
    assert parse_placement(ending.join(lines)).entries == tuple(expected_entries)


NODE_PATTERN = rb"[ \t]*[!-)+\--:<>-~]{1,31}[ \t]*"
VALID_LINE = re.compile(
    rb"#.*|[ \t]*|[ \t]*[\w.]{1,31}[ \t]*,(%s(,%s)*|[ \t]*\*[ \t]*)(;[^\0\r]*)?"
    % (NODE_PATTERN, NODE_PATTERN)
)


@settings(deterministic, max_examples=600)
@given(st.sampled_from([b"", b"D1,", b"D1,n1"]), line_fragments)
def test_line_is_accepted_exactly_when_grammar_matches(start, fragment):
    line = start + fragment
    names = [name.strip() for name in line.partition(b";")[0].split(b",")[1:]]
    is_valid = VALID_LINE.fullmatch(line) and (
        line.startswith(b"#") or len(set(names)) == len(names)
    )
    placement = parse_placement(b"FORMATID=0101\n*=n1\nother,*\n" + line + b"\r\n")
    assert (placement.error_exit_code is None) == bool(is_valid)


@deterministic
@given(st.lists(placement_lines, max_size=6).map(b"".join) | st.binary())
def test_arbitrary_bytes_get_printable_diagnostics_in_bounds(data):
    diagnostics = parse_placement(data).diagnostics
    rows = data.decode("utf-8", "surrogateescape").split("\n")
    for diagnostic in diagnostics:
        assert (
            diagnostic.line is None or 1 <= diagnostic.column <= len(rows[diagnostic.line - 1]) + 1
        )
        assert diagnostic.fix is None or b"\n" not in diagnostic.fix
    assert re.sub("[\n\u3000]", "", format_diagnostics("a", data, diagnostics)).isprintable()


@deterministic
@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 2), st.lists(placement_lines, max_size=4)))
)
def test_incremental_check_equals_full_parse(edits):
    checker = PlacementChecker()
    raw_lines = [b"FORMATID=0101\n"]
    for start, count, new_lines in edits:
        raw_lines[start : start + count] = new_lines
        data = b"".join(raw_lines)
        assert checker.check_lines(BytesIO(data).readlines()) == parse_placement(data).diagnostics
