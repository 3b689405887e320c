"""The text format of diagnostics."""

from gridtui.formats.diagnostics import Diagnostic, Severity, format_diagnostics


def build_diagnostic(line, column, length=1, severity=Severity.ERROR):
    return Diagnostic(severity, "code", "wrong", line, column, length)


def test_carets_mark_the_span_below_its_line():
    assert format_diagnostics(
        "a", b"one\r\ntwo three\r\n", [build_diagnostic(2, 5, 5)]
    ).splitlines() == [
        "a:2:5: error: wrong",
        "  two three",
        "      ^^^^^",
    ]


def test_file_level_diagnostic_has_no_line_or_column():
    assert format_diagnostics("a", b"one\n", [build_diagnostic(None, None)]) == "a: error: wrong"


def test_carets_align_after_wide_and_control_characters():
    text = format_diagnostics("a\x1b", "表\t\x1b[2J".encode() + b"\xff!", [build_diagnostic(1, 8)])
    assert text.splitlines() == ["a␛:1:8: error: wrong", "  表␉␛[2J�!", "          ^"]


def test_long_line_is_truncated_around_the_column():
    data = b"x" * 5000 + b"!" + b"y" * 5000
    _, excerpt, carets = format_diagnostics("a", data, [build_diagnostic(1, 5001)]).splitlines()
    assert len(excerpt) < 120
    assert excerpt.index("!") == carets.index("^")


def test_output_limit_omits_warnings_before_errors():
    diagnostics = [
        *(build_diagnostic(n, 1, severity=Severity.WARNING) for n in range(1, 500)),
        build_diagnostic(500, 1),
    ]
    text = format_diagnostics("a", b"x\n" * 500, diagnostics)
    assert "a:500:1: error" in text
    assert "400 more not shown" in text
