"""Parses a complete placement file into entries and diagnostics."""

from collections.abc import Collection
from functools import cached_property
from io import BytesIO
from itertools import islice

from gridtui.formats.diagnostics import has_errors
from gridtui.formats.placement.checker import PlacementChecker
from gridtui.formats.placement.fields import parse_info_values
from gridtui.formats.placement.model import (
    MAX_PLACEMENT_BYTES,
    MAX_PLACEMENT_LINES,
    LineKind,
    PlacementEntry,
)

EXIT_PLACEMENT_EMPTY = 115
EXIT_PLACEMENT_MALFORMED = 116
EXIT_PLACEMENT_OVER_LIMIT = 117
_OVER_LIMIT_CODES = {"too-many-bytes", "too-many-lines", "too-many-nodes"}


class PlacementDocument:
    """A parsed placement file: its diagnostics and, if it is valid, its entries."""

    def __init__(
        self, raw_lines: list[bytes], delimiter: bytes, configured_nodes: Collection[str]
    ) -> None:
        self._raw_lines = raw_lines
        self._checker = PlacementChecker(delimiter, configured_nodes)
        self.diagnostics = self._checker.check_lines(raw_lines)

    @property
    def is_prioritized(self) -> bool:
        return self._checker.format is not None and self._checker.format.is_prioritized

    @property
    def error_exit_code(self) -> int | None:
        """The exit code of a grid job that rejects this placement, or None if it is valid."""
        codes = {diagnostic.code for diagnostic in self.diagnostics}
        if codes & _OVER_LIMIT_CODES:
            return EXIT_PLACEMENT_OVER_LIMIT
        if "empty" in codes:
            return EXIT_PLACEMENT_EMPTY
        return EXIT_PLACEMENT_MALFORMED if has_errors(self.diagnostics) else None

    @cached_property
    def entries(self) -> tuple[PlacementEntry, ...]:
        """The data lines in file order. An invalid placement has no entries."""
        checker = self._checker
        if checker.format is None or self.error_exit_code:
            return ()
        group = next((line.nodes for line in checker.lines if line.kind is LineKind.GROUP), ())
        return tuple(
            PlacementEntry(
                data_id=line.data_id,
                nodes=group if line.uses_group else line.nodes,
                uses_group=line.uses_group,
                priority=line.priority,
                resource=line.resource,
                info_values=parse_info_values(raw_line, checker.format, checker.delimiter),
            )
            for raw_line, line in zip(self._raw_lines, checker.lines, strict=True)
            if line.kind is LineKind.DATA
        )


def parse_placement(
    data: bytes, delimiter: bytes = b",", configured_nodes: Collection[str] = ()
) -> PlacementDocument:
    """Parse `data`, and split info values at `delimiter`.

    A node name that is nearly one of `configured_nodes` gets a warning.
    To reject an unbounded input, it is enough to pass its first MAX_PLACEMENT_BYTES + 1 bytes.
    """
    if len(data) > MAX_PLACEMENT_BYTES:
        return PlacementDocument([data], delimiter, configured_nodes)
    stream = BytesIO(data)
    raw_lines = list(islice(stream, MAX_PLACEMENT_LINES))
    if excess := stream.read():
        raw_lines.append(excess)
    return PlacementDocument(raw_lines, delimiter, configured_nodes)
