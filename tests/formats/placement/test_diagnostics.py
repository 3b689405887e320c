"""The diagnostics of the placement parser, and their automatic fixes."""

import pytest

from gridtui.formats.placement import parse_placement

FIX_CASES = [
    ("FORMATID=101", "FORMATID=0101"),
    ("formatid = 0101", "FORMATID=0101"),
    ("FORMATID 0101", "FORMATID=0101"),
    ("FORMATID=0101,,,", "FORMATID=0101"),
    ('"FORMATID=0101"', "FORMATID=0101"),
    ("FORMATID＝０１０１", "FORMATID=0101"),
    ("\ufeffFORMATID=0101", "FORMATID=0101"),
    ("FORMATID=0101\n  # note", "# note"),
    ("FORMATID=0101\n＃，note", "#，note"),
    ("FORMATID=0101\nD1，n1、n2；売上，表", "D1,n1,n2;売上，表"),
    ("FORMATID=0101\nD1,\u00a0n1", "D1, n1"),
    ("FORMATID=0101\n\ufeffD1,n1", "D1,n1"),
    ("FORMATID=0101\nD1\tn1\tn2;a\tb", "D1,n1,n2;a\tb"),
    ("FORMATID=0102\nD1\t\t\tn1", "D1,,,n1"),
    ("FORMATID=0101\nD1,n1,n2,n1;x", "D1,n1,n2;x"),
    ("FORMATID=0101\nD1,n1,,,", "D1,n1"),
    ("FORMATID=0101\nD1,n1,", "D1,n1"),
    ("FORMATID=0101\n,,,", ""),
    ("FORMATID=0101\n\x1a", ""),
    ("FORMATID=0101\nD1,n1\r\r", "D1,n1"),
    ('FORMATID=0101\n"D1",n1', "D1,n1"),
    ('FORMATID=0101\nD1,"n1"', "D1,n1"),
    ("FORMATID=0101\nD1,,,n1;x", "D1,n1;x"),
    ("FORMATID=0102\nD1,n1;x", "D1,,,n1;x"),
    ("FORMATID=0101\nD1,*\n*=n1, ", "*=n1 "),
]


@pytest.mark.parametrize(("text", "fixed_line"), FIX_CASES)
def test_automatic_fix_leaves_no_diagnostics(text, fixed_line):
    last_line = b"\nD9,,,n9\n" if "0102" in text else b"\nD9,n9\n"
    (diagnostic,) = parse_placement(text.encode() + last_line).diagnostics
    assert diagnostic.fix == fixed_line.encode()
    lines = [*text.encode().split(b"\n")[:-1], diagnostic.fix]
    assert parse_placement(b"\n".join(lines) + last_line).diagnostics == []


@pytest.mark.parametrize("encoding", ["cp932", "euc_jp"])
def test_full_width_separators_are_detected_in_japanese_encodings(encoding):
    (diagnostic,) = parse_placement("FORMATID=0101\nD1，n1；売上".encode(encoding)).diagnostics
    assert "full-width comma" in diagnostic.message
    assert diagnostic.fix == "D1,n1;売上".encode(encoding)


DIAGNOSTIC_CASES = [
    ("0101\nD1;n1;n2", "error", "wrong-separator", 2, 3, "semicolons"),
    ("0101\nD1 n1", "error", "wrong-separator", 2, 3, "spaces"),
    ("0101\nD1,n1 n2", "error", "bad-node", 2, 6, "comma"),
    ("0101\nD1,n1 # note", "error", "bad-node", 2, 4, "comment"),
    ("0101\nD1,n\f", "error", "bad-node", 2, 5, "printable"),
    ("0101\n ,n1", "error", "bad-data-id", 2, 2, "missing"),
    ("0101\nD1,n1\n  D1,n2", "error", "duplicate-data-id", 3, 3, "line 2"),
    ("0101\nD1,n1;表\0", "error", "nul-in-info", 2, 8, "NUL"),
    ("0101\rD1,n1\r", "error", "carriage-return", 1, 14, "LF"),
    ("0101\nD1,5,,n1", "error", "wrong-columns", 2, 4, "0102"),
    ("0202\nD1,5,n1", "error", "wrong-columns", 2, 4, "resource"),
    ("0101\nD1,*\n*=n1;n2", "error", "wrong-separator", 3, 5, "semicolons"),
    ("0101\nD1,5,db,n1", "warning", "wrong-columns", 2, 4, "0102"),
    ("0101\nD1,n1\n*=n1", "warning", "unused-group", 3, 1, "not used"),
    ("0101\nD1,node1\nD2,Node1\nD3,Node1", "warning", "twin-node", 2, 4, "Node1 on line 3"),
    ("0102\nD1,,,n1\nD2,,n01,n01", "warning", "twin-node", 3, 9, "n1 on line 2"),
    ("0101\nD1,n[1-4]", "warning", "odd-node", 2, 4, "range"),
    ("0101\nD1,n1\n# a\rD2,n2", "warning", "carriage-return", 3, 4, "comment"),
]


@pytest.mark.parametrize(
    ("text", "severity", "code", "line", "column", "message"), DIAGNOSTIC_CASES
)
def test_diagnostic_has_expected_severity_code_and_position(
    text, severity, code, line, column, message
):
    (diagnostic,) = parse_placement(f"FORMATID={text}\n".encode()).diagnostics
    assert (diagnostic.severity, diagnostic.code, diagnostic.line, diagnostic.column) == (
        severity,
        code,
        line,
        column,
    )
    assert message in diagnostic.message
    assert diagnostic.fix is None


def test_every_error_on_a_line_is_reported():
    diagnostics = parse_placement(b"FORMATID=0102\nD-1,x,r-1,n1,n 2;\0\n").diagnostics
    codes = ["bad-data-id", "bad-priority", "bad-resource", "bad-node", "nul-in-info"]
    assert [diagnostic.code for diagnostic in diagnostics] == codes


def test_missing_header_causes_no_further_errors():
    diagnostics = parse_placement(b"D1,5,db,n1\nD2,,,n1\nD3,n1\n").diagnostics
    assert [diagnostic.code for diagnostic in diagnostics] == ["missing-header"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf16_and_utf32_get_one_diagnostic(encoding):
    (diagnostic,) = parse_placement("FORMATID=0101\nD1,n1\n".encode(encoding)).diagnostics
    assert (diagnostic.code, diagnostic.line) == ("wide-encoding", None)


@pytest.mark.parametrize(
    ("info", "encoding", "codes"),
    [
        ("レポート|b", "cp932", ["split-character"]),
        ("売上|表示|ａ|b", "cp932", []),
        ("レポート|あ|b", "utf-8", []),
        ("売上|ダ|ム|b", "euc_jp", []),
    ],
)
def test_delimiter_inside_shift_jis_character_is_a_warning(info, encoding, codes):
    placement = parse_placement(f"FORMATID=0201\nD1,n1;{info}".encode(encoding), b"|")
    assert [diagnostic.code for diagnostic in placement.diagnostics] == codes
    assert placement.error_exit_code is None
