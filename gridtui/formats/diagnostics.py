"""The errors and warnings that parsers report, and their compiler-style text format."""

from collections.abc import Iterable
from enum import StrEnum
from io import BytesIO
from itertools import islice
from typing import NamedTuple

from gridtui.formats.text import (
    decode_losslessly,
    get_display_width,
    replace_unprintable,
    strip_line_ending,
)

MAX_DISPLAYED_DIAGNOSTICS = 100
_EXCERPT_LENGTH = 100
_EXCERPT_CONTEXT_LENGTH = 40
_MAX_CHARACTER_BYTES = 4


class Severity(StrEnum):
    """Whether a diagnostic makes its file invalid. The values appear in text and JSON output."""

    ERROR = "error"
    WARNING = "warning"


class Diagnostic(NamedTuple):
    """An error or warning in a file.

    `line` and `column` count from 1, and are None if the diagnostic applies to the whole file.
    """

    severity: Severity
    code: str
    message: str
    line: int | None = None
    column: int | None = None
    """In characters of the line decoded as UTF-8, where each invalid byte counts as one."""
    length: int = 1
    fix: bytes | None = None
    """The corrected line without its line ending, if the correction is unambiguous."""


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(diagnostic.severity == Severity.ERROR for diagnostic in diagnostics)


def sort_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Sort by line and column, with the diagnostics of the whole file first."""
    return sorted(diagnostics, key=lambda item: (item.line or 0, item.column or 0))


def format_diagnostics(name: str, data: bytes, diagnostics: Iterable[Diagnostic]) -> str:
    """Format each diagnostic as "name:line:column: severity: message" and an excerpt of `data`.

    Above MAX_DISPLAYED_DIAGNOSTICS, warnings are omitted before errors. The result has no final
    newline, and is empty if there are no diagnostics.
    """
    ranked = sorted(enumerate(diagnostics), key=lambda pair: pair[1].severity != Severity.ERROR)
    displayed = [diagnostic for _, diagnostic in sorted(ranked[:MAX_DISPLAYED_DIAGNOSTICS])]
    line_numbers = {diagnostic.line for diagnostic in displayed if diagnostic.line}
    numbered_lines = enumerate(islice(BytesIO(data), max(line_numbers, default=0)), 1)
    lines = {number: line for number, line in numbered_lines if number in line_numbers}

    output = []
    for diagnostic in displayed:
        location = ":".join(map(str, filter(None, (name, diagnostic.line, diagnostic.column))))
        output.append(f"{location}: {diagnostic.severity}: {diagnostic.message}")
        if diagnostic.line in lines:
            output += _format_excerpt(strip_line_ending(lines[diagnostic.line]), diagnostic)
    if omitted_count := len(ranked) - len(displayed):
        output.append(f'{name}: {omitted_count:,} more not shown; "gridtui check --json" lists all')
    return "\n".join(map(replace_unprintable, output))


def _format_excerpt(line: bytes, diagnostic: Diagnostic) -> list[str]:
    """Return the part of `line` around the diagnostic's column, and a line of carets under it."""
    index = (diagnostic.column or 1) - 1
    text = decode_losslessly(line[: _MAX_CHARACTER_BYTES * (index + _EXCERPT_LENGTH + 1)])
    start = max(0, index - _EXCERPT_CONTEXT_LENGTH) if len(text) > _EXCERPT_LENGTH else 0
    end = start + _EXCERPT_LENGTH
    head = ("..." if start else "") + replace_unprintable(text[start:index])
    tail = replace_unprintable(text[index:end])
    excerpt = f"  {head}{tail}{'...' if len(text) > end else ''}"
    if diagnostic.column is None:
        return [excerpt]
    carets = "^" * max(1, get_display_width(tail[: diagnostic.length]))
    return [excerpt, f"  {' ' * get_display_width(head)}{carets}"]
