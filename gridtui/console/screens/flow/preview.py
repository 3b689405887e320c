"""The preview of a flow that is being edited: its diagnostics, and what each order would run."""

import shlex
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, chop_cells

from gridtui.console.screens.flow.order_details import (
    format_detail,
    format_pending_transfers,
    format_resolved_values,
    format_value_lines,
)
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, StyledSpan
from gridtui.core.order_values import format_order_arguments
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.flow.graph import FlowGraph
from gridtui.formats.text import replace_unprintable
from gridtui.specs.job_files import parse_flow_file
from gridtui.specs.job_order import JobFileOrderSpec
from gridtui.specs.orders import ProgramOrderSpec

_MAX_SHOWN_DIAGNOSTICS = 50


class FlowPreview:
    """Parses a flow's text, which may be incomplete or invalid, and describes its orders."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.encoded_text = text.encode(errors="replace")
        parsed = parse_flow_file(self.encoded_text, allow_missing_orders=True)
        self.spec = parsed.spec
        self.diagnostics: list[Diagnostic] = parsed.diagnostics if text.strip() else []
        # Errors go first, so that they are visible in a small panel.
        by_severity = sorted(self.diagnostics, key=lambda item: item.severity is not Severity.ERROR)
        self.shown_diagnostics = by_severity[:_MAX_SHOWN_DIAGNOSTICS]
        self._diagnostic_lines_by_width: dict[int, list[StyledLine]] = {}

    @property
    def graph(self) -> FlowGraph:
        return self.spec.graph

    def format_diagnostics(self, width: int) -> list[StyledLine]:
        """Return the excerpts and messages of `shown_diagnostics`, wrapped to `width` cells."""
        if width not in self._diagnostic_lines_by_width:
            lines = _format_excerpts(self.text, self.shown_diagnostics, width)
            self._diagnostic_lines_by_width[width] = lines
        return self._diagnostic_lines_by_width[width]

    def format_status_note(self, order_id: str) -> StyledLine:
        """Return an error note for an invalid or undefined order, once any order is defined."""
        if not self.spec.orders or order_id in self.spec.parsed_orders.specs:
            return []
        if self.spec.orders.get(order_id) == {"class": ""}:
            return [("✘ needs a class", "error")]
        return [("✘ invalid" if order_id in self.spec.orders else "✘ not defined", "error")]

    def describe_order(self, order_id: str, width: int) -> list[StyledLine]:
        """Return the command, node, values, settings and dependencies of order `order_id`."""
        order = self.spec.parsed_orders.specs.get(order_id)
        own_values = order.kv if isinstance(order, ProgramOrderSpec) else {}
        transfers = self.graph.transfers.get(order_id, {})
        if isinstance(order, ProgramOrderSpec):
            # A transferred value is not known yet, so show its source.
            placeholders = {name: f"<{t.source.id}:{t.key}>" for name, t in transfers.items()}
            command = _format_command(order, own_values | placeholders)
            lines = format_detail("Command", command, width)
            nodes = order.node if isinstance(order.node, str) else ", ".join(order.node)
            lines += format_detail("Node", nodes, width)
        elif isinstance(order, JobFileOrderSpec):
            lines = format_detail("Runs", f"the job in {order.file}", width)
        elif order:
            lines = format_detail("Runs", f"a nested {order.kind} job", width)
        else:
            lines = format_detail("Command", "not defined yet", width, "muted")
        values = format_resolved_values(own_values)
        values |= format_pending_transfers(self.graph, order_id)
        lines += format_value_lines(values)
        settings = order.settings.items() if order else ()
        assignments = ", ".join(f"{name}={value}" for name, value in settings)
        lines += format_detail("Settings", assignments, width)
        dependencies = ", ".join(self.graph.dependencies[order_id]) or "nothing: starts immediately"
        if order_id == self.graph.finally_order_id:
            dependencies = "all others"
        return lines + format_detail("After", dependencies, width)


def _format_command(order: ProgramOrderSpec, values: dict[str, str]) -> str:
    if order.type == "process":
        keywords = ", ".join(f"{key}={value!r}" for key, value in values.items())
        return f"{'.'.join(order.command)}({keywords})"
    launcher = ["java", "-jar"] if order.type == "jar" else []
    arguments = format_order_arguments(order.order_plan, values)
    return shlex.join([*launcher, *order.command, *arguments])


def _format_excerpts(text: str, diagnostics: Sequence[Diagnostic], width: int) -> list[StyledLine]:
    """Format `diagnostics` as excerpts of `text`, each with its carets and messages below it."""
    source_lines = text.split("\n")
    output: list[StyledLine] = []
    remaining = list(diagnostics)
    while remaining:
        first = remaining[0]
        group = [first]
        if first.line and first.column:
            line = replace_unprintable(source_lines[first.line - 1])
            start, excerpt = _extract_excerpt(line, first.column - 1, width - 1)
            columns = range(start + 1, start + len(excerpt) + 2)
            group += [d for d in remaining[1:] if d.line == first.line and d.column in columns]
            output += [[(excerpt, "")], list(_iter_carets(excerpt, start, group))]
        for diagnostic in group:
            remaining.remove(diagnostic)
            glyph = formatting.SEVERITY_GLYPHS[diagnostic.severity]
            prefix = f"{glyph} {diagnostic.line or 1}:{diagnostic.column or 1} "
            for part in formatting.wrap_text(diagnostic.message, width - len(prefix)):
                output.append([(prefix, diagnostic.severity), (part, "")])
                prefix = " " * len(prefix)
    return output


def _extract_excerpt(line: str, column: int, width: int) -> tuple[int, str]:
    """Return the start index and the text of a `width`-cell excerpt of `line` around `column`."""
    is_visible = column < width and cell_len(line[:column]) < width - 1
    start = 0 if is_visible else max(0, column - width // 3)
    return start, next(iter(chop_cells(line[start : start + width], max(2, width))), "")


def _iter_carets(excerpt: str, start: int, diagnostics: list[Diagnostic]) -> Iterator[StyledSpan]:
    """Yield the spans that mark `diagnostics` under `excerpt`, which begins at index `start`."""
    used_width = 0
    for diagnostic in sorted(diagnostics, key=lambda diagnostic: diagnostic.column or 1):
        column = (diagnostic.column or 1) - 1 - start
        left = cell_len(excerpt[:column])
        caret_count = max(1, cell_len(excerpt[column : column + diagnostic.length]))
        if left >= used_width:
            yield " " * (left - used_width) + "^" * caret_count, f"{diagnostic.severity} bold"
            used_width = left + caret_count
