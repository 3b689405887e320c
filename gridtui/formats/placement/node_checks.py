"""Warnings for valid node columns that are probably misspelled, or meant for another column."""

import re
from collections.abc import Collection, Iterator, Sequence

from gridtui.formats.diagnostics import Diagnostic
from gridtui.formats.placement.model import LineKind, LineSpan, ParsedLine, SourceLine
from gridtui.formats.suggestions import NodeNameMatcher, describe_misspelled_node
from gridtui.formats.text import strip_line_ending

_FILE_NAME = re.compile(r"[/\\]|\.(?:csv|tsv|txt|dat|json|xml|log|gz|parquet)\Z", re.IGNORECASE)
_COLUMN = re.compile(rb"[^,;\s]+")


class NodeColumnChecker:
    """Compares a placement's node names with the configured nodes, and with other columns."""

    def __init__(self, configured_names: Collection[str]) -> None:
        self._matcher = NodeNameMatcher(configured_names)
        self.configured_names = self._matcher.configured_names
        self.misspelled_names: dict[str, str] = {}
        """The intended name of each misspelled one, as of the last check."""
        self.misplaced_names: set[str] = set()
        """The names that look like files or priorities, as of the last check."""

    def check_lines(
        self, raw_lines: Sequence[bytes], lines: Sequence[ParsedLine], names: Collection[str]
    ) -> Iterator[Diagnostic]:
        """Yield the warnings of `lines`, whose distinct node names are `names`."""
        unknown_names = [name for name in names if name not in self.configured_names]
        self.misplaced_names = {n for n in unknown_names if n.isdigit() or _FILE_NAME.search(n)}
        self.misspelled_names = {
            name: intended_name
            for name in unknown_names
            if name not in self.misplaced_names
            and (intended_name := self._matcher.find_intended_name(name))
        }
        flagged_names = self.misplaced_names.union(self.misspelled_names)
        for index, line in enumerate(lines):
            has_flagged_name = flagged_names and not flagged_names.isdisjoint(line.nodes)
            is_shifted = not self.configured_names.isdisjoint((line.data_id, line.resource))
            # A line that has a diagnostic of its own is checked again once that is fixed.
            if (has_flagged_name or is_shifted) and line.nodes and not line.diagnostics:
                source = SourceLine(strip_line_ending(raw_lines[index]))
                self._check_line(source, line)
                yield from (item._replace(line=index + 1) for item in source.diagnostics)

    def _check_line(self, source: SourceLine, line: ParsedLine) -> None:
        """Report at most one warning, because each has a copy of the line as its fix."""
        columns = _iter_columns(source, line.nodes_offset, len(source.text))
        previous = None
        for name, span in zip(line.nodes, columns, strict=False):
            if intended_name := self.misspelled_names.get(name):
                message = describe_misspelled_node(name, intended_name)
                source.report_warning("unknown-node", message, span, self._fix_names(source, line))
                return
            if name in self.misplaced_names and line.kind is LineKind.DATA:
                _report_misplaced_value(source, span, previous)
                return
            previous = span
        if line.kind is LineKind.DATA:
            self._check_leading_columns(source, line)

    def _fix_names(self, source: SourceLine, line: ParsedLine) -> bytes | None:
        """Return the line with every misspelled name corrected, unless that repeats a node."""
        names = [self.misspelled_names.get(name, name) for name in line.nodes]
        if len(set(names)) < len(names):
            return None
        columns, semicolon, info = source.text[line.nodes_offset :].partition(b";")
        fixed_columns = (
            column.replace(column.strip(), name.encode())
            for column, name in zip(columns.split(b","), names, strict=True)
        )
        return source.text[: line.nodes_offset] + b",".join(fixed_columns) + semicolon + info

    def _check_leading_columns(self, source: SourceLine, line: ParsedLine) -> None:
        """Warn about a configured node in the column of the data id or of the resource."""
        columns = list(_iter_columns(source, 0, line.nodes_offset))
        first_node = next(_iter_columns(source, line.nodes_offset, len(source.text)))
        if line.resource in self.configured_names and line.resource not in line.nodes:
            message = f"{line.resource} is a node, but is read as the resource; is a comma missing?"
            fix = source.build_replacement(columns[-1], b"," + columns[-1].text)
            source.report_warning("misplaced-column", message, columns[-1], fix)
        elif line.data_id in self.configured_names and self.configured_names.isdisjoint(line.nodes):
            message = f"{line.data_id} is a node, but is read as the data id, which comes first"
            swapped = SourceLine(source.build_replacement(first_node, columns[0].text))
            fix = swapped.build_replacement(columns[0], first_node.text)
            is_certain = len(line.nodes) == 1
            source.report_warning(
                "misplaced-column", message, columns[0], fix if is_certain else None
            )


def _iter_columns(source: SourceLine, start: int, end: int) -> Iterator[LineSpan]:
    """Yield the columns between the offsets `start` and `end` that are not empty."""
    return (LineSpan(m[0], m.start()) for m in _COLUMN.finditer(source.text, start, end))


def _report_misplaced_value(source: SourceLine, span: LineSpan, previous: LineSpan | None) -> None:
    """Warn that the node column `span` holds info or a priority. `previous` is the node before."""
    fix = None
    if span.text.isdigit() and not previous:
        message = f"{span} is read as a node name; a priority is column 2 of format 0102 or 0202"
    else:
        message = f'{span} is read as a node name; info comes after the nodes and a ";"'
        if previous and b";" not in source.text:
            fix = source.text[: previous.end] + b";" + source.text[span.start :]
    source.report_warning("misplaced-column", message, span, fix)
