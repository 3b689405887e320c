"""The limits of the placement format, and the types that its parser uses and returns."""

from enum import StrEnum
from typing import NamedTuple

from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.text import decode_losslessly, replace_unprintable

MAX_PLACEMENT_LINES = 4096
MAX_PLACEMENT_BYTES = 45_088_768
MAX_PLACEMENT_NODES = 128
MAX_NAME_LENGTH = 31
MAX_RESOURCE_LENGTH = 63
MAX_PRIORITY = 4_294_967_295
MAX_INFO_VALUES = 32
MAX_INFO_VALUE_BYTES = 256
MAX_LINE_DIAGNOSTICS = 8
"""For each severity on one line. More diagnostics would only repeat the cause."""


class PlacementFormat(NamedTuple):
    """One of the four variants of the format, which the FORMATID line selects."""

    name: str
    is_prioritized: bool
    """Whether data lines have a priority and a resource column."""
    splits_info: bool
    """Whether the info is a list of values."""


PLACEMENT_FORMATS = {
    "0101": PlacementFormat("0101", is_prioritized=False, splits_info=False),
    "0102": PlacementFormat("0102", is_prioritized=True, splits_info=False),
    "0201": PlacementFormat("0201", is_prioritized=False, splits_info=True),
    "0202": PlacementFormat("0202", is_prioritized=True, splits_info=True),
}


class LineKind(StrEnum):
    """The kinds of line: blank or comment, `FORMATID=`, the `*=` node group, and data."""

    IGNORED = "ignored"
    HEADER = "header"
    GROUP = "group"
    DATA = "data"


class ParsedLine(NamedTuple):
    """One line of a placement, parsed in isolation. Its diagnostics have no line number yet."""

    kind: LineKind
    diagnostics: tuple[Diagnostic, ...] = ()
    format: PlacementFormat | None = None
    data_id: str = ""
    priority: int = 0
    resource: str = ""
    nodes: tuple[str, ...] = ()
    uses_group: bool = False
    nodes_offset: int = 0
    """The byte offset of the first node column."""


class PlacementEntry(NamedTuple):
    """A data line of a valid placement: one partition of the data, and the nodes that hold it."""

    data_id: str
    nodes: tuple[str, ...]
    uses_group: bool
    """Whether the line has `*`, in which case `nodes` is the group."""
    priority: int
    resource: str
    info_values: tuple[bytes, ...]


class LineSpan(NamedTuple):
    """A slice of a line and its byte offset. `str()` is a short, printable form for messages."""

    text: bytes
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def get_subspan(self, start: int, length: int = 1) -> LineSpan:
        return LineSpan(self.text[start : start + length], self.start + start)

    def __str__(self) -> str:
        text = replace_unprintable(decode_losslessly(self.text[:160]))
        return text if len(text) <= 40 else text[:37] + "..."


class SourceLine:
    """The bytes of a line without its line ending, and the diagnostics that are reported on it."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.diagnostics: list[Diagnostic] = []
        # strip(None) is several times faster, but would also strip \v and \f.
        self.strip_characters = b" \t" if b"\v" in text or b"\f" in text else None

    def get_stripped_span(self, start: int = 0, end: int | None = None) -> LineSpan:
        """Return the span from `start` to `end`, without surrounding spaces and tabs."""
        text = self.text[start:end]
        stripped = text.lstrip(self.strip_characters)
        return LineSpan(stripped.rstrip(self.strip_characters), start + len(text) - len(stripped))

    def build_replacement(self, span: LineSpan, text: bytes) -> bytes:
        """Return the line with `span` replaced by `text`."""
        return self.text[: span.start] + text + self.text[span.end :]

    def report_error(
        self, code: str, message: str, span: LineSpan, fix: bytes | None = None
    ) -> None:
        self._add_diagnostic(Severity.ERROR, code, message, span, fix)

    def report_warning(
        self, code: str, message: str, span: LineSpan, fix: bytes | None = None
    ) -> None:
        self._add_diagnostic(Severity.WARNING, code, message, span, fix)

    def _add_diagnostic(
        self, severity: Severity, code: str, message: str, span: LineSpan, fix: bytes | None
    ) -> None:
        # Severities are counted separately, so that warnings never hide an error.
        if sum(other.severity is severity for other in self.diagnostics) < MAX_LINE_DIAGNOSTICS:
            column = _count_characters(self.text[: span.start]) + 1
            length = max(1, _count_characters(span.text))
            self.diagnostics.append(
                Diagnostic(severity, code, message, column=column, length=length, fix=fix)
            )


def _count_characters(text: bytes) -> int:
    return len(text) if text.isascii() else len(decode_losslessly(text))
