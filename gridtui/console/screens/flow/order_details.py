"""Formatting of the labelled lines in the panel that describes the selected order."""

from collections.abc import Mapping

from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.formats.flow.graph import FlowGraph

_MAX_TEXT_LENGTH = 600
_LABEL_WIDTH = 9


def format_detail(label: str, text: str, width: int, style_name: str = "") -> list[StyledLine]:
    """Return `text` wrapped to `width` beside `label`, or no lines if `text` is empty."""
    truncated = text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"
    return [
        [(f"{'' if index else label:{_LABEL_WIDTH}}", "muted"), (part, style_name)]
        for index, part in enumerate(formatting.wrap_text(truncated, width - _LABEL_WIDTH))
    ]


def format_value_lines(values: Mapping[str, StyledLine]) -> list[StyledLine]:
    """Return one line for each of an order's formatted `values`, under the label "Values"."""
    return [
        [(f"{'' if index else 'Values':{_LABEL_WIDTH}}", "muted"), *make_line(f"{key} "), *value]
        for index, (key, value) in enumerate(values.items())
    ]


def format_resolved_values(values: Mapping[str, str]) -> dict[str, StyledLine]:
    """Format each of an order's known `values`, by key."""
    return {key: [("= ", "muted"), *make_line(value, "success")] for key, value in values.items()}


def format_pending_transfers(graph: FlowGraph, order_id: str) -> dict[str, StyledLine]:
    """Format the source of each value that will be transferred to `order_id`, by key."""
    return {
        key: make_line(f"← {transfer.source.id}:{transfer.key}", "secondary")
        for key, transfer in graph.transfers.get(order_id, {}).items()
    }
