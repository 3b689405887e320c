"""Parsers for a placement line's node list, and for its info (the bytes after the first `;`)."""

import re
from itertools import repeat

from gridtui.formats.placement.model import (
    MAX_INFO_VALUE_BYTES,
    MAX_INFO_VALUES,
    MAX_LINE_DIAGNOSTICS,
    MAX_NAME_LENGTH,
    MAX_PLACEMENT_NODES,
    LineSpan,
    PlacementFormat,
    SourceLine,
)
from gridtui.formats.text import strip_line_ending

_INVALID_CHARACTER = re.compile(rb"(?:[^!-~]|[=*])[\x80-\xbf]{0,3}")
_SUSPICIOUS_NAME = re.compile(rb"""^["'#]|\[""")
_SHIFT_JIS_LEAD_BYTES = bytes([*range(0x81, 0xA0), *range(0xE0, 0xFD)])
_SHIFT_JIS_TRAIL_BYTES = range(0x40, 0xFD)


class _NodeNameCache(dict[bytes, str]):
    """Maps a node name to one shared string, or to "" if the name needs a diagnostic."""

    def __missing__(self, raw_name: bytes) -> str:
        is_valid = 0 < len(raw_name) <= MAX_NAME_LENGTH and not _INVALID_CHARACTER.search(raw_name)
        if not is_valid or _SUSPICIOUS_NAME.search(raw_name):
            return ""
        if len(self) > 8 * MAX_PLACEMENT_NODES:
            self.clear()
        name = self[raw_name] = raw_name.decode()
        return name


# The largest file names its 128 nodes half a million times, so each name is validated once.
_NODE_NAME_CACHE = _NodeNameCache()


def parse_node_names(source: SourceLine, start: int, end: int) -> tuple[str, ...]:
    """Return the distinct valid node names between offsets `start` and `end`; report the rest."""
    # One column past the limit is always an error, so further columns need not be parsed.
    columns = source.text[start:end].split(b",", MAX_PLACEMENT_NODES + 1)[: MAX_PLACEMENT_NODES + 1]
    stripped_columns = map(bytes.strip, columns, repeat(source.strip_characters))
    cached_names = tuple(map(_NODE_NAME_CACHE.__getitem__, stripped_columns))
    distinct_names = set(cached_names)
    if len(distinct_names) == len(cached_names) and "" not in distinct_names:
        return cached_names

    names: dict[str, None] = {}
    offset = start
    error_count = 0
    for column, cached_name in zip(columns, cached_names, strict=True):
        if cached_name and cached_name not in names:
            names[cached_name] = None
        elif error_count < MAX_LINE_DIAGNOSTICS:
            span = source.get_stripped_span(offset, offset + len(column))
            if not span.text and not source.text[offset:end].translate(None, b", \t"):
                _report_empty_tail(source, offset, end, is_first_column=offset == start)
                break
            if name := _validate_node_name(source, span, names, is_only_column=len(columns) == 1):
                names[name] = None
            else:
                error_count += 1
        offset += len(column) + 1
    return tuple(names)


def _report_empty_tail(source: SourceLine, start: int, end: int, is_first_column: bool) -> None:
    if is_first_column:
        source.report_error("missing-node", "a node name is missing", LineSpan(b"", start))
    else:
        tail = source.get_stripped_span(start - 1, end)
        message = "no node name follows the comma"
        source.report_error("missing-node", message, tail, source.build_replacement(tail, b""))


def _validate_node_name(
    source: SourceLine, span: LineSpan, earlier_names: dict[str, None], is_only_column: bool
) -> str | None:
    """Report the diagnostic of the name in `span`. Return the name if that is only a warning."""
    if not span.text:
        source.report_error("missing-node", "a node name is missing before this comma", span)
    elif span.text == b"*":
        message = '"*" stands alone for the group; give either "*" or node names'
        if is_only_column:
            message = 'the group cannot contain "*"'
        source.report_error("star-not-alone", message, span)
    elif match := _INVALID_CHARACTER.search(span.text):
        _report_invalid_character(source, span, span.get_subspan(match.start(), len(match[0])))
    elif (length := len(span.text)) > MAX_NAME_LENGTH:
        message = f"node name {span} has {length:,} characters; the maximum is {MAX_NAME_LENGTH}"
        source.report_error("bad-node", message, span)
    elif (name := span.text.decode()) in earlier_names:
        fix = source.text[: source.text.rindex(b",", 0, span.start)] + source.text[span.end :]
        message = f"{name} is already node {list(earlier_names).index(name) + 1} of this line"
        source.report_error("duplicate-node", message, span, fix)
    else:
        _report_suspicious_name(source, span)
        return name
    return None


def _report_invalid_character(source: SourceLine, name: LineSpan, character: LineSpan) -> None:
    """Report that the node `name` contains `character`, with the most likely cause."""
    if name.text[character.start - name.start :].lstrip(b" \t").startswith(b"#"):
        source.report_error("bad-node", 'a comment needs a line of its own, with "#" first', name)
    elif character.text == b"\t":
        source.report_error("wrong-separator", "commas separate node names, not tabs", character)
    elif character.text == b" ":
        message = f'node name "{name}" contains a space; is a comma missing?'
        source.report_error("bad-node", message, character)
    else:
        hint = "use printable ASCII other than , ; = and *"
        message = f'node name {name} contains "{character}"; {hint}'
        source.report_error("bad-node", message, character)


def _report_suspicious_name(source: SourceLine, name: LineSpan) -> None:
    """Warn about a node name that looks like a comment, a range or a quoted string."""
    fix = None
    if name.text.startswith(b"#"):
        message = f"{name} is read as a node name, not as a comment"
    elif b"[" in name.text:
        message = f"{name} is read as one node name, not as a range"
    else:
        message = f"the quotes are read as part of node name {name}"
        if unquoted := name.text.strip(b"\"'"):
            fix = source.build_replacement(name, unquoted)
    source.report_warning("odd-node", message, name, fix)


def parse_info_values(
    raw_line: bytes, file_format: PlacementFormat, delimiter: bytes
) -> tuple[bytes, ...]:
    """Return the info values of a valid data line. A line without `;` has none."""
    _, semicolon, info = strip_line_ending(raw_line).partition(b";")
    if not semicolon:
        return ()
    info = info.rstrip(b" \t")
    return tuple(info.split(delimiter)) if file_format.splits_info else (info,)


def check_info(
    source: SourceLine, info: LineSpan, file_format: PlacementFormat | None, delimiter: bytes
) -> None:
    """Report NUL bytes, exceeded limits and split Shift_JIS characters in `info`."""
    if (nul_offset := info.text.find(0)) >= 0:
        message = "the info cannot contain a NUL byte"
        source.report_error("nul-in-info", message, info.get_subspan(nul_offset))
    if file_format and not file_format.splits_info:
        if len(info.text) > MAX_INFO_VALUE_BYTES:
            hint = f" (format 02{file_format.name[2:]} splits it)" if delimiter in info.text else ""
            _report_long_value(source, info, "the info", hint)
        return

    values = info.text.split(delimiter, MAX_INFO_VALUES)
    if len(values) > MAX_INFO_VALUES and file_format:
        excess = values.pop()
        value_count = info.text.count(delimiter) + 1
        message = f"the info has {value_count:,} values; the maximum is {MAX_INFO_VALUES}"
        source.report_error("too-many-values", message, LineSpan(excess, info.end - len(excess)))
    if max(map(len, values[:MAX_INFO_VALUES])) > MAX_INFO_VALUE_BYTES:
        offset = info.start
        for number, value in enumerate(values[:MAX_INFO_VALUES], 1):
            if len(value) > MAX_INFO_VALUE_BYTES:
                _report_long_value(source, LineSpan(value, offset), f"info value {number}")
            offset += len(value) + len(delimiter)
    if delimiter[0] in _SHIFT_JIS_TRAIL_BYTES and not info.text.isascii():
        _check_split_characters(source, info, values, delimiter)


def _report_long_value(source: SourceLine, value: LineSpan, label: str, hint: str = "") -> None:
    message = f"{label} has {len(value.text):,} bytes; the maximum is {MAX_INFO_VALUE_BYTES}{hint}"
    source.report_error("info-too-long", message, value)


def _check_split_characters(
    source: SourceLine, info: LineSpan, values: list[bytes], delimiter: bytes
) -> None:
    """Warn if `delimiter` occurs in `info` as the second byte of a Shift_JIS character."""
    offset = info.start
    for value in values[:-1]:
        offset += len(value)
        # Bytes in the lead range form pairs, so an odd count leaves a character incomplete.
        if (len(value) - len(value.rstrip(_SHIFT_JIS_LEAD_BYTES))) % 2:
            if not _can_decode(info.text, "utf-8") and not _can_decode(info.text, "euc_jp"):
                span = LineSpan(delimiter, offset)
                message = (
                    f'the delimiter "{span}" is the second byte of a Shift_JIS character here, '
                    "and splits it; choose another datainfo_delimiter"
                )
                source.report_warning("split-character", message, span)
            return
        offset += len(delimiter)


def _can_decode(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
