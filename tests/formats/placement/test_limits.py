"""The size limits of the placement format."""

import pytest

from gridtui.formats.placement import MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES, parse_placement


def build_node_list(count):
    return b",".join(b"n%d" % n for n in range(count))


def build_with_line_count(count):
    return b"FORMATID=0101\nD1,n1\n" + b"#\n" * (count - 2)


def build_with_size(count):
    return b"FORMATID=0101\nD1,n1\n#".ljust(count)


LIMIT_CASES = {
    "lines": (build_with_line_count, MAX_PLACEMENT_LINES, "too-many-lines", 117),
    "lines, no final newline": (
        lambda n: build_with_line_count(n)[:-1],
        MAX_PLACEMENT_LINES,
        "too-many-lines",
        117,
    ),
    "bytes": (build_with_size, MAX_PLACEMENT_BYTES, "too-many-bytes", 117),
    "nodes on a line": (
        lambda n: b"FORMATID=0101\nD1," + build_node_list(n),
        128,
        "too-many-nodes",
        117,
    ),
    "nodes in the group": (
        lambda n: b"FORMATID=0101\nD1,*\nD2,x\n*=" + build_node_list(n - 1),
        128,
        "too-many-nodes",
        117,
    ),
    "nodes over lines": (
        lambda n: b"FORMATID=0101\n" + b"".join(b"D%d,n%d\n" % (k, k) for k in range(n)),
        128,
        "too-many-nodes",
        117,
    ),
    "data id": (lambda n: b"FORMATID=0101\n" + b"d" * n + b",n1", 31, "bad-data-id", 116),
    "node name": (lambda n: b"FORMATID=0101\nD1," + b"n" * n, 31, "bad-node", 116),
    "resource": (lambda n: b"FORMATID=0102\nD1,," + b"r" * n + b",n1", 63, "bad-resource", 116),
    "priority": (lambda n: b"FORMATID=0102\nD1,%d,,n1" % n, 2**32 - 1, "bad-priority", 116),
    "info": (lambda n: b"FORMATID=0101\nD1,n1;" + b"x" * n + b" \t", 256, "info-too-long", 116),
    "last value": (
        lambda n: b"FORMATID=0201\nD1,n1;" + b"," * 31 + b"x" * n,
        256,
        "info-too-long",
        116,
    ),
    "values": (lambda n: b"FORMATID=0201\nD1,n1;" + b"," * (n - 1), 32, "too-many-values", 116),
}


@pytest.mark.parametrize(
    ("build_placement", "limit", "code", "exit_code"), LIMIT_CASES.values(), ids=LIMIT_CASES
)
def test_limit_is_inclusive(build_placement, limit, code, exit_code):
    assert parse_placement(build_placement(limit)).diagnostics == []
    over_limit = parse_placement(build_placement(limit + 1))
    assert [diagnostic.code for diagnostic in over_limit.diagnostics] == [code]
    assert (over_limit.error_exit_code, over_limit.entries) == (exit_code, ())


@pytest.mark.parametrize("data", [b"", b"\n \n", b"# only\n", b"FORMATID=0101\n", b"\xef\xbb\xbf"])
def test_placement_without_data_lines_is_empty(data):
    assert parse_placement(data).error_exit_code == 115


def test_too_many_nodes_marks_least_used_name():
    data = b"FORMATID=0101\nD0,typo\nD1,%s\nD2,%s\n" % (build_node_list(128), build_node_list(128))
    (diagnostic,) = parse_placement(data).diagnostics
    assert (diagnostic.line, diagnostic.column, diagnostic.length) == (2, 4, 4)


@pytest.mark.parametrize(
    "unit", [b",", b"x", b"a b,", b"\xff", b";", b"\r", b"\t,", "，".encode(), b"9"]
)
@pytest.mark.parametrize("start", [b"", b"FORMATID=0202\nD1,", b"FORMATID=0202\n*=", b"FORMATID="])
def test_huge_line_gets_few_short_diagnostics(start, unit):
    placement = parse_placement(start + unit * 200_000)
    assert placement.error_exit_code
    assert len(placement.diagnostics) < 20
    assert all(len(diagnostic.message) < 200 for diagnostic in placement.diagnostics)
