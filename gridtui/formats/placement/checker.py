"""Incremental validation of a placement: after an edit, only the changed lines are parsed."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, compress, count
from operator import ne

from gridtui.formats.diagnostics import Diagnostic, Severity, has_errors, sort_diagnostics
from gridtui.formats.placement.line_parser import parse_line
from gridtui.formats.placement.model import (
    MAX_PLACEMENT_BYTES,
    MAX_PLACEMENT_LINES,
    MAX_PLACEMENT_NODES,
    LineKind,
    ParsedLine,
    PlacementFormat,
)
from gridtui.formats.placement.node_checks import NodeColumnChecker
from gridtui.formats.text import UTF8_BOM, decode_losslessly, strip_line_ending

_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_UTF16_OR_UTF32 = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|[^\0]\0[^\0]\0|\0[^\0]\0[^\0]")
_ARCHIVE_SIGNATURES = (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_NODE_DIAGNOSTIC_CODES = ("too-many-nodes", "twin-node")


class NodeUsageIndex:
    """For each node name in a placement, the number of lines that use it and the first of them."""

    def __init__(self) -> None:
        self.line_counts: Counter[str] = Counter()
        self.first_line_indexes: dict[str, int] = {}

    def replace_lines(
        self,
        lines: Sequence[ParsedLine],
        start: int,
        old_lines: Sequence[ParsedLine],
        new_line_count: int,
    ) -> None:
        """Update the index after `lines[start : start + new_line_count]` replaced `old_lines`."""
        added_counts = _count_node_names(lines[start : start + new_line_count])
        self.line_counts.update(added_counts)
        if old_lines:
            self.line_counts -= _count_node_names(old_lines)

        old_end = start + len(old_lines)
        shift = new_line_count - len(old_lines)
        self.first_line_indexes = {
            name: index if index < start else index + shift
            for name, index in self.first_line_indexes.items()
            if index < start or (index >= old_end and name not in added_counts)
        }
        missing_names = self.line_counts.keys() - self.first_line_indexes.keys()
        for index in range(start, len(lines)):
            if not missing_names:
                break
            found_names = missing_names.intersection(lines[index].nodes)
            self.first_line_indexes.update(dict.fromkeys(found_names, index))
            missing_names -= found_names

    def find_excess_node(self, lines: Sequence[ParsedLine]) -> str | None:
        """If there are too many nodes, return the likeliest typo: the last least-used name."""
        if len(self.line_counts) <= MAX_PLACEMENT_NODES:
            return None
        min_count = min(self.line_counts.values())
        least_used = (name for name, total in self.line_counts.items() if total == min_count)
        index = max(self.first_line_indexes[name] for name in least_used)
        return next(
            name
            for name in reversed(lines[index].nodes)
            if self.line_counts[name] == min_count and self.first_line_indexes[name] == index
        )

    def find_similar_names(self, lines: Sequence[ParsedLine]) -> Iterator[tuple[str, str]]:
        """Yield (name, more common name) pairs that differ in case, zero padding, or - for _."""
        spellings_by_key: dict[str, list[str]] = {}
        for name in self.line_counts:
            key = _LEADING_ZEROS.sub("", name.lower().replace("_", "-"))
            spellings_by_key.setdefault(key, []).append(name)

        def get_rank(name: str) -> tuple[int, int, int]:
            index = self.first_line_indexes[name]
            return -self.line_counts[name], index, lines[index].nodes.index(name)

        for spellings in spellings_by_key.values():
            if len(spellings) > 1:
                common_name, *other_names = sorted(spellings, key=get_rank)
                yield from ((name, common_name) for name in other_names)


class PlacementChecker:
    """Validates successive versions of a placement, and reuses the results of unchanged lines."""

    def __init__(self, delimiter: bytes = b",", configured_nodes: Collection[str] = ()) -> None:
        if not delimiter:
            raise ValueError("the info delimiter needs at least one byte")
        self.delimiter = delimiter
        self.format: PlacementFormat | None = None
        self.node_usage = NodeUsageIndex()
        self.node_checker = NodeColumnChecker(configured_nodes)
        self.lines: list[ParsedLine] = []
        """The parsed lines of the last version that was text and within the size limits."""
        self._raw_lines: list[bytes] = []

    def check_lines(self, raw_lines: Sequence[bytes]) -> list[Diagnostic]:
        """Return the diagnostics of `raw_lines`, which include their endings, in file order."""
        if file_error := _find_size_or_encoding_error(raw_lines):
            return [file_error]
        lines = list(raw_lines)
        has_bom = bool(lines) and lines[0].startswith(UTF8_BOM)
        if has_bom:
            lines[0] = lines[0].removeprefix(UTF8_BOM)
        self._parse_changed_lines(lines)
        diagnostics = [*self._collect_line_diagnostics(), *self._collect_node_diagnostics()]
        if not has_errors(diagnostics) and all(line.kind != LineKind.DATA for line in self.lines):
            message = "the placement is empty: it needs FORMATID and at least one data line"
            diagnostics.append(Diagnostic(Severity.ERROR, "empty", message))
        if has_bom:
            diagnostics = [
                d._replace(column=(d.column or 0) + 1) if d.line == 1 else d for d in diagnostics
            ]
            message = "the byte order mark is skipped here, but other programs may not skip it"
            warning = self._build_diagnostic(1, "", "byte-order-mark", message, Severity.WARNING)
            diagnostics.append(warning._replace(fix=strip_line_ending(lines[0])))
        return sort_diagnostics(diagnostics)

    def _parse_changed_lines(self, raw_lines: list[bytes]) -> None:
        """Reparse the lines that changed since the last call, or all if the format did."""
        lines = (parse_line(line, None, self.delimiter) for line in raw_lines)
        file_format = next((line.format for line in lines if line.kind != LineKind.IGNORED), None)
        if file_format != self.format:
            self.format = file_format
            self.node_usage = NodeUsageIndex()
            self.lines = []
            self._raw_lines = []

        start = _count_common_prefix(self._raw_lines, raw_lines)
        suffix_length = _count_common_prefix(self._raw_lines[start:][::-1], raw_lines[start:][::-1])
        changed_lines = raw_lines[start : len(raw_lines) - suffix_length]
        replaced = slice(start, len(self.lines) - suffix_length)
        old_lines = self.lines[replaced]
        self.lines[replaced] = [
            parse_line(raw, file_format, self.delimiter) for raw in changed_lines
        ]
        self._raw_lines = raw_lines
        self.node_usage.replace_lines(self.lines, start, old_lines, len(changed_lines))

    def _collect_line_diagnostics(self) -> Iterator[Diagnostic]:
        """Yield each line's own diagnostics, and those that depend on the other lines."""
        first_by_id: dict[str, int] = {}
        first_by_kind: dict[LineKind, int] = {}
        group_uses: list[int] = []
        for number, line in enumerate(self.lines, 1):
            # This is faster than _replace(), and there can be 65,000 diagnostics.
            for severity, code, message, _, column, length, fix in line.diagnostics:
                yield Diagnostic(severity, code, message, number, column, length, fix)
            first = first_by_kind.setdefault(line.kind, number)
            if line.kind is LineKind.DATA:
                if line.uses_group:
                    group_uses.append(number)
                if line.data_id and first_by_id.setdefault(line.data_id, number) != number:
                    first = first_by_id[line.data_id]
                    message = f"data id {line.data_id} is already used on line {first}"
                    yield self._build_diagnostic(number, line.data_id, "duplicate-data-id", message)
            elif line.kind is LineKind.HEADER and first != number:
                message = f"FORMATID is already given on line {first}"
                yield self._build_diagnostic(number, "", "duplicate-header", message)
            elif line.kind is LineKind.GROUP and first != number:
                message = f"the group is already defined on line {first}"
                yield self._build_diagnostic(number, "*", "duplicate-group", message)

        first_by_kind.pop(LineKind.IGNORED, None)
        header_line = first_by_kind.get(LineKind.HEADER)
        if first_by_kind and (first := min(first_by_kind.values())) != header_line:
            message = "FORMATID is missing; begin with FORMATID=0101, 0102, 0201 or 0202"
            if header_line:
                message = f"FORMATID must come before this line, but is on line {header_line}"
            yield self._build_diagnostic(first, "", "missing-header", message)
        if not (group_line := first_by_kind.get(LineKind.GROUP)):
            for number in group_uses:
                message = '"*" needs a group; add a line such as *=Node1,Node2'
                yield self._build_diagnostic(number, "*", "missing-group", message)
        elif not group_uses:
            message = 'the group is not used: no data line has "*"'
            yield self._build_diagnostic(group_line, "*", "unused-group", message, Severity.WARNING)

    def _collect_node_diagnostics(self) -> Iterator[Diagnostic]:
        """Yield an error for too many nodes, and warnings for the names that look wrong."""
        indexes = self.node_usage.first_line_indexes
        # Info in a node column may add a different name on every line.
        if len(indexes) <= MAX_PLACEMENT_NODES + 2 * MAX_PLACEMENT_LINES:
            yield from self.node_checker.check_lines(self._raw_lines, self.lines, indexes)
        if name := self.node_usage.find_excess_node(self.lines):
            cause = f"there are more than {MAX_PLACEMENT_NODES} different node names"
            message = f"{cause}; {name} is least used"
            yield self._build_diagnostic(indexes[name] + 1, name, "too-many-nodes", message)
            return
        for name, other_name in self.node_usage.find_similar_names(self.lines):
            if not self.node_checker.misspelled_names.keys().isdisjoint((name, other_name)):
                continue
            number = indexes[name] + 1
            message = (
                f"{name} is not the same node as {other_name} on line {indexes[other_name] + 1}"
            )
            yield self._build_diagnostic(number, name, "twin-node", message, Severity.WARNING)

    def _build_diagnostic(
        self, number: int, token: str, code: str, message: str, severity: Severity = Severity.ERROR
    ) -> Diagnostic:
        """Return a diagnostic that marks `token` in line `number`, or else the line's start."""
        raw_line = self._raw_lines[number - 1]
        if code in _NODE_DIAGNOSTIC_CODES:
            offset = _find_node_offset(raw_line, self.lines[number - 1].nodes_offset, token)
        else:
            offset = raw_line.find(token.encode())
        column = len(decode_losslessly(raw_line[:offset])) + 1 if offset > 0 else 1
        return Diagnostic(
            severity, code, message, line=number, column=column, length=len(token) or 1
        )


def _count_node_names(lines: Sequence[ParsedLine]) -> Counter[str]:
    return Counter(chain.from_iterable(line.nodes for line in lines))


def _find_node_offset(raw_line: bytes, offset: int, name: str) -> int:
    for column in raw_line[offset:].partition(b";")[0].split(b",", MAX_PLACEMENT_NODES + 1):
        if column.strip() == name.encode():
            return raw_line.index(name.encode(), offset)
        offset += len(column) + 1
    return 0


def _find_size_or_encoding_error(raw_lines: Sequence[bytes]) -> Diagnostic | None:
    """Return the error that prevents the lines from being parsed, if there is one."""
    if sum(map(len, raw_lines)) > MAX_PLACEMENT_BYTES:
        message = f"the placement is over the limit of {MAX_PLACEMENT_BYTES:,} bytes (43 MB)"
        return Diagnostic(Severity.ERROR, "too-many-bytes", message)
    if len(raw_lines) > MAX_PLACEMENT_LINES:
        limit = f"{MAX_PLACEMENT_LINES} lines, counting comments and blank lines"
        message = f"the placement is over the limit of {limit}"
        return Diagnostic(
            Severity.ERROR, "too-many-lines", message, line=MAX_PLACEMENT_LINES + 1, column=1
        )
    if raw_lines and _UTF16_OR_UTF32.match(raw_lines[0]):
        message = 'the file is in UTF-16 or UTF-32 ("Unicode" on Windows); save it as UTF-8'
        return Diagnostic(Severity.ERROR, "wide-encoding", message)
    if raw_lines and raw_lines[0].startswith(_ARCHIVE_SIGNATURES):
        message = "the file is a workbook or an archive; export or unpack it as plain text"
        return Diagnostic(Severity.ERROR, "not-text", message)
    return None


def _count_common_prefix(old: Sequence[bytes], new: Sequence[bytes]) -> int:
    """Return the number of leading lines that are equal in `old` and `new`."""
    return next(compress(count(), map(ne, old, new, strict=False)), min(len(old), len(new)))
