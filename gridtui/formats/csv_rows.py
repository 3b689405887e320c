"""Formats rows of CSV that a spreadsheet can open without evaluating any cell."""

import re
from collections.abc import Iterable

_FORMULA_PATTERN = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@＝＋－＠]")
_SIGNED_NUMBER_PATTERN = re.compile(r" *[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)? *")
# A spreadsheet may also split at semicolons and tabs, which the `csv` module leaves unquoted.
_NEEDS_QUOTES_PATTERN = re.compile(r'[",;\t\r\n]')


def format_csv_row(cells: Iterable[object]) -> str:
    """Return `cells` as one record with no line ending. None is an empty field."""
    return ",".join(map(_format_field, cells))


def _format_field(cell: object) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    if _FORMULA_PATTERN.match(cell) and not _SIGNED_NUMBER_PATTERN.fullmatch(cell):
        cell = f"'{cell}"
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES_PATTERN.search(cell) else cell
