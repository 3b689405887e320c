"""The entries of valid placements."""

import pytest

from gridtui.formats.placement import PlacementEntry, parse_placement


def test_entries_are_in_file_order_with_group_resolved():
    placement = parse_placement(
        b"FORMATID=0202\nB , 007 , db , n2 , n1 ; a ,,b \t\r\nA,,,*\n*=n1,n2\n"
    )
    assert placement.is_prioritized
    assert placement.entries == (
        PlacementEntry("B", ("n2", "n1"), False, 7, "db", (b" a ", b"", b"b")),
        PlacementEntry("A", ("n1", "n2"), True, 0, "", ()),
    )


@pytest.mark.parametrize(
    ("format_id", "suffix", "delimiter", "info"),
    [
        (b"0101", b";a,b;c", b",", (b"a,b;c",)),
        (b"0101", b";", b",", (b"",)),
        (b"0201", b"", b",", ()),
        (b"0201", b";a,b::c", b"::", (b"a,b", b"c")),
        (b"0201", b";a;b", b";", (b"a", b"b")),
        (b"0201", b";a\f\v ", b",", (b"a\f\v",)),
        (b"0201", ";表示,ｶﾅ".encode("cp932"), b",", (b"\x95\\\x8e\xa6", b"\xb6\xc5")),
        (b"0101", ";，　".encode(), b",", ("，　".encode(),)),
    ],
)
def test_info_bytes_are_preserved(format_id, suffix, delimiter, info):
    placement = parse_placement(b"FORMATID=" + format_id + b"\nD1,n1" + suffix + b"\n", delimiter)
    assert placement.diagnostics == []
    assert not placement.is_prioritized
    assert placement.entries[0].info_values == info


def test_byte_order_mark_only_adds_a_warning():
    data = b"# note\nFORMATID=0101\nD1,n1;x\n"
    with_bom = parse_placement(b"\xef\xbb\xbf" + data)
    assert with_bom.entries == parse_placement(data).entries
    assert [diagnostic.code for diagnostic in with_bom.diagnostics] == ["byte-order-mark"]
