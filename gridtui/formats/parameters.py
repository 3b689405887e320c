"""Parsers for a sweep's inputs: value lists, files of lines, and CSV tables."""

import csv
import re
from collections.abc import Iterator, Sequence
from io import StringIO
from typing import NamedTuple

from gridtui.formats.text import UTF8_BOM, UTF16_BOMS, decode_losslessly, format_count

_INTEGER_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})(?:\.\.-?([0-9]{1,18}))?")
_NUMERIC_RANGE = re.compile(r"-?[0-9][0-9.eE-]*\.\.[0-9.eE-]*[0-9]")
_INVALID_NAME_CHARACTER = re.compile("[{}=\0-\x1f\ud800-\udfff]")
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DELIMITERS = ",;\t"


class ParameterSyntaxError(ValueError):
    """An error in a sweep's input. `line_number` counts from 1, and is None for the whole input."""

    def __init__(self, message: str, line_number: int | None = None) -> None:
        super().__init__(message)
        self.line_number = line_number


class ParameterTable(NamedTuple):
    """Rows that each have a value for every name."""

    names: tuple[str, ...]
    rows: list[tuple[str, ...]]


def check_parameter_name(name: str, line_number: int | None = None) -> None:
    """Raise ParameterSyntaxError if `name` cannot be written as a placeholder."""
    if not name or name != name.strip() or _INVALID_NAME_CHARACTER.search(name):
        message = "must be UTF-8 text without braces, =, control characters or surrounding spaces"
        raise ParameterSyntaxError(f'the parameter name "{name}" {message}', line_number)


def iter_listed_values(text: str) -> Iterator[str]:
    """Yield the comma-separated values of `text`, with each range such as 0..100..10 expanded."""
    for position, item in enumerate(text.split(","), 1):
        if match := _INTEGER_RANGE.fullmatch(item):
            yield from _iter_range_values(match)
        elif _NUMERIC_RANGE.fullmatch(item):
            raise ParameterSyntaxError(f"{item} is not a range of integers. List the values")
        elif not item:
            raise ParameterSyntaxError(f"value {position} is empty")
        else:
            yield item


def _iter_range_values(match: re.Match[str]) -> Iterator[str]:
    """Yield an inclusive range, which may descend. A bound with a leading zero sets the width."""
    first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
    if not step:
        raise ParameterSyntaxError(f"the step of {match[0]} must not be 0")
    bounds = match[1], match[2]
    is_padded = any(re.match("-?0[0-9]", bound) for bound in bounds)
    width = max(map(len, bounds)) if is_padded else 0
    direction = 1 if first <= last else -1
    return (str(value).zfill(width) for value in range(first, last + direction, step * direction))


def iter_numbered_lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    for number, line in enumerate(StringIO(_decode_text(data), newline=None), 1):
        if line.strip():
            yield number, line.removesuffix("\n")


def _decode_text(data: bytes) -> str:
    """Decode UTF-8, in which invalid bytes are preserved, or UTF-16 with a byte order mark."""
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise ParameterSyntaxError("this is a workbook or an archive. Save it as CSV or text")
    if data.startswith(UTF16_BOMS):
        try:
            text = data.decode("utf-16")
        except UnicodeDecodeError as error:
            raise ParameterSyntaxError(f"byte {error.start} is not valid UTF-16") from None
    else:
        text = decode_losslessly(data.removeprefix(UTF8_BOM))
    if (offset := text.find("\0")) >= 0:
        message = "a NUL character cannot be passed to a command"
        raise ParameterSyntaxError(message, text.count("\n", 0, offset) + 1)
    return text


def parse_csv_table(data: bytes, max_rows: int) -> ParameterTable:
    """Parse a table with a header. Reading stops after `max_rows` + 1 rows.

    Empty rows are skipped, as are columns with neither a name nor a value.
    """
    records = _iter_csv_records(_decode_text(data))
    header_number, header = next(records, (None, list[str]()))
    header = [name.strip() for name in header]
    columns_by_name: dict[str, int] = {}
    for column, name in enumerate(header, 1):
        if name in columns_by_name:
            message = f'column {column} repeats the name "{name}" of column {columns_by_name[name]}'
            raise ParameterSyntaxError(message, header_number)
        if name:
            check_parameter_name(name, header_number)
            columns_by_name[name] = column
    rows = []
    for number, fields in records:
        _check_csv_row(header, fields, number)
        rows.append(tuple(fields[column - 1] for column in columns_by_name.values()))
        if len(rows) > max_rows:
            break
    if not rows:
        raise ParameterSyntaxError("it needs a header with the names, and at least one row")
    return ParameterTable(tuple(columns_by_name), rows)


def _check_csv_row(header: Sequence[str], fields: Sequence[str], line_number: int) -> None:
    if len(fields) != len(header):
        message = f"the row has {format_count(len(fields), 'field')}, and the header {len(header)}"
        raise ParameterSyntaxError(message, line_number)
    for column, (name, value) in enumerate(zip(header, fields, strict=True), 1):
        if value and not name:
            message = f"column {column} has a value, but no name in the header"
            raise ParameterSyntaxError(message, line_number)


def _iter_csv_records(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line's number and the fields of each record that is not empty."""
    # Excel reads and writes a first line such as "sep=;".
    if declaration := re.match(r"sep=([^\r\n\"])(?=[\r\n])", text):
        text = text[declaration.end() :]
    header_line = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "", text[: 2**16]).lstrip("\r\n "))[0]
    delimiter = declaration[1] if declaration else max(_DELIMITERS, key=header_line.count)
    reader = csv.reader(
        StringIO(text, newline=""),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in header_line,
        strict=True,
    )
    line_number = 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield line_number, fields
            line_number = reader.line_num + 1
    except csv.Error as error:
        message = f"the row is not valid CSV ({error}). Check its quotes"
        raise ParameterSyntaxError(message, line_number) from None
