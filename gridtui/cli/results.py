"""The `results` command, which prints a table with a row for each subjob."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import batched, chain
from typing import Any

import click

from gridtui.api.results import ResultTable
from gridtui.cli.output import json_option, print_message, print_table, write_subjob_output
from gridtui.client.api import EngineClient
from gridtui.formats.csv_rows import format_csv_row
from gridtui.formats.durations import format_duration
from gridtui.formats.text import escape_to_single_line
from gridtui.runner.shared.sizes import format_memory_size

_ROWS_PER_WRITE = 256
_MAX_DISPLAYED_VALUE_LENGTH = 60


@click.command("results")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
@click.argument("target_id", metavar="ID")
def results_command(as_csv: bool, as_json: bool, target_id: str) -> None:
    """Print a table of each subjob's parameters and results.

    A subjob adds columns by writing key=value lines to the file $GRIDTUI_OUTPUT.

    \b
    Example:
      gridtui results 7 --csv > runs.csv
    """
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    table = ResultTable(EngineClient().list_results(target_id))
    if as_json:
        _write_texts(_iter_json_texts(table))
    elif as_csv:
        _write_texts(_iter_csv_lines(table))
    else:
        print_table(table.columns, map(_format_for_display, table.iter_cells()))
    for warning in table.list_warnings():
        print_message(warning)


def _iter_json_texts(table: ResultTable) -> Iterator[str]:
    """Yield the parts of a JSON array, so that the whole text is never in memory."""
    yield "["
    for index, row in enumerate(table.iter_rows()):
        yield (", " if index else "") + json.dumps(row)
    yield "]\n"


def _iter_csv_lines(table: ResultTable) -> Iterator[str]:
    lines = map(format_csv_row, chain([table.columns], table.iter_cells()))
    if sys.stdout and sys.stdout.isatty():
        lines = map(escape_to_single_line, lines)
    return (f"{line}\n" for line in lines)


def _write_texts(texts: Iterable[str]) -> None:
    """Write `texts` to standard output as UTF-8, with invalid bytes as the subjob wrote them."""
    batches = map("".join, batched(texts, _ROWS_PER_WRITE, strict=False))
    write_subjob_output((text.encode(errors="surrogateescape") for text in batches), sys.stdout)


def _format_for_display(cells: tuple[Any, ...]) -> tuple[object, ...]:
    name, state, node_name, status, seconds, cpu_seconds, peak_memory_bytes, *values = cells
    return (
        name,
        state,
        node_name,
        status,
        None if seconds is None else format_duration(seconds),
        None if cpu_seconds is None else format_duration(cpu_seconds),
        peak_memory_bytes and format_memory_size(peak_memory_bytes),
        *map(_truncate_value, values),
    )


def _truncate_value(value: str | None) -> str | None:
    if value is None or len(value) <= _MAX_DISPLAYED_VALUE_LENGTH:
        return value
    return value[: _MAX_DISPLAYED_VALUE_LENGTH - 3] + "..."
