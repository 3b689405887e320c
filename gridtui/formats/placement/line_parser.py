"""Parses one line of a placement, independently of the other lines."""

import re
from functools import cache

from gridtui.formats.placement.fields import check_info, parse_node_names
from gridtui.formats.placement.model import (
    MAX_NAME_LENGTH,
    MAX_PRIORITY,
    MAX_RESOURCE_LENGTH,
    PLACEMENT_FORMATS,
    LineKind,
    LineSpan,
    ParsedLine,
    PlacementFormat,
    SourceLine,
)
from gridtui.formats.text import decode_losslessly, strip_line_ending

_HEADER = re.compile(rb'(?i)"?(format[ _-]?id)(?:[ \t]*+(=)|[: \t]*+(?=[0-9]++[, \t]*+$))')
_GROUP = re.compile(rb"\*[ \t]*+=")
_PADDING = b' \t,;"'
_INVALID_NAME_CHARACTER = re.compile(rb"[^A-Za-z0-9_.][\x80-\xbf]{0,3}")
_QUOTED_NAME = re.compile(rb'"([A-Za-z0-9_.]*)"')
_SEMICOLON_OR_NON_ASCII = re.compile(rb"[;\x80-\xff]")
_MAX_CONFUSABLE_FIXES = 4096
_FULL_WIDTH_OFFSET = 0xFEE0


def parse_line(
    raw_line: bytes, file_format: PlacementFormat | None, delimiter: bytes
) -> ParsedLine:
    """Parse `raw_line`. If `file_format` is None, infer a data line's format from its columns."""
    source = SourceLine(strip_line_ending(raw_line))
    fixed_text = None
    if (offset := source.text.find(b"\r")) >= 0:
        _report_carriage_return(source, offset)
        fixed_text = source.text[:offset]
    elif not source.text.partition(b";")[0].isascii() and not source.text.startswith(b"#"):
        fixed_text = _fix_confusable_characters(source)
    if fixed_text is None:
        return _parse_by_kind(source, file_format, delimiter)
    line = _parse_by_kind(SourceLine(fixed_text), file_format, delimiter)
    # The fixes of these diagnostics would apply to `fixed_text`, not to the line in the file.
    other_diagnostics = (diagnostic._replace(fix=None) for diagnostic in line.diagnostics)
    return line._replace(diagnostics=(*source.diagnostics, *other_diagnostics))


def _report_carriage_return(source: SourceLine, offset: int) -> None:
    """Report the carriage return at `offset`, unless it only ends a comment."""
    span = LineSpan(b"\r", offset)
    is_trailing = not source.text[offset:].strip(b"\r \t")
    if source.text.startswith(b"#"):
        if not is_trailing:
            message = "a carriage return alone does not end a line, so all this is one comment"
            source.report_warning("carriage-return", message, span)
    elif is_trailing:
        message = "stray carriage return; lines end in LF or CRLF"
        source.report_error("carriage-return", message, span, source.text[:offset])
    else:
        message = "a carriage return (CR) alone does not end a line; save with LF or CRLF endings"
        source.report_error("carriage-return", message, span)


@cache
def _get_confusables() -> dict[bytes, tuple[bytes, str]]:
    """Map each character that looks like ASCII to its replacement, and its name for messages.

    Input methods and word processors insert such characters.
    """
    names = {" ": "space", ",": "comma", ";": "semicolon", "=": "equals sign", "*": "asterisk"}
    full_width = {chr(code + _FULL_WIDTH_OFFSET): chr(code) for code in range(0x21, 0x7F)}
    full_width |= {"\u3000": " ", "、": ","}
    table = {
        wide.encode(encoding, "ignore"): (char.encode(), f"full-width {names.get(char, char)}")
        for wide, char in full_width.items()
        for encoding in ("euc_jp", "cp932", "utf-8")
    }
    table["\u00a0".encode()] = (b" ", "no-break space")
    table["\u200b".encode()] = (b"", "zero-width space")
    table["\ufeff".encode()] = (b"", "byte order mark")
    return {encoded: entry for encoded, entry in table.items() if len(encoded) > 1}


def _fix_confusable_characters(source: SourceLine) -> bytes | None:
    """Report the first confusable character before the info, and return the line with all fixed."""
    text = source.text
    confusables = _get_confusables()
    parts: list[bytes] = []
    first: LineSpan | None = None
    end = 0
    while len(parts) < _MAX_CONFUSABLE_FIXES and (
        match := _SEMICOLON_OR_NON_ASCII.search(text, end)
    ):
        start = match.start()
        character = text[start : start + 3]
        if character not in confusables:
            character = character[:2]
        if character not in confusables:
            break
        replacement, _ = confusables[character]
        first = first or LineSpan(character, start)
        parts.append(text[end:start] + replacement)
        end = start + len(character)
        if replacement in (b";", b"#"):
            break
    if first is None:
        return None
    replacement, name = confusables[first.text]
    fix = b"".join(parts) + text[end:]
    hint = f'use the ASCII "{replacement.decode()}"' if replacement else "remove it"
    source.report_error("lookalike", f"this is a {name}; {hint}", first, fix)
    return fix


def _parse_by_kind(
    source: SourceLine, file_format: PlacementFormat | None, delimiter: bytes
) -> ParsedLine:
    """Classify `source` as blank, comment, header, group or data, and parse it accordingly."""
    content = source.get_stripped_span()
    line = ParsedLine(LineKind.IGNORED)
    if not content.text or source.text.startswith(b"#"):
        return line
    if content.text.startswith(b"#"):
        message = 'a comment needs "#" as the very first character of its line'
        fix = source.text[content.start :]
        source.report_error("indented-comment", message, content.get_subspan(0), fix)
    elif content.text == b"\x1a":
        message = "this is a DOS end-of-file mark (Ctrl-Z); remove it"
        source.report_error("stray-line", message, content, fix=b"")
    elif content.text[:1] in _PADDING and not content.text.translate(None, _PADDING):
        message = "this line has only separators, like a spreadsheet's empty row; remove them"
        source.report_error("stray-line", message, content, fix=b"")
    elif header := _HEADER.match(content.text):
        line = _parse_header(source, content, header)
    elif group := _GROUP.match(content.text):
        line = _parse_group(source, content.start + group.end(), content.end)
    else:
        line = _parse_data_line(source, content, file_format, delimiter)
    return line._replace(diagnostics=tuple(source.diagnostics)) if source.diagnostics else line


def _parse_header(source: SourceLine, content: LineSpan, header: re.Match[bytes]) -> ParsedLine:
    """Parse a FORMATID line, and report a misspelt keyword or an unknown format."""
    value = source.get_stripped_span(content.start + header.end())
    digits = value.text[:64].strip(_PADDING).decode("latin-1") if len(value.text) < 4096 else ""
    file_format = PLACEMENT_FORMATS.get(digits.zfill(4))
    fix = b"FORMATID=" + file_format.name.encode() if file_format else None
    if header[1] != b"FORMATID" or not header[2]:
        message = 'write this as "FORMATID=", in capitals'
        source.report_error("header-spelling", message, content.get_subspan(0, header.end()), fix)
    if file_format is None:
        message = f'FORMATID is one of 0101, 0102, 0201 and 0202, not "{value}"'
        source.report_error("unknown-format", message, value)
    elif digits != file_format.name:
        message = f"FORMATID {digits} lacks its leading zero; write {file_format.name}"
        source.report_error("unknown-format", message, value, fix)
    elif header.start(1) or value.text != digits.encode():
        message = f"write FORMATID={file_format.name} alone, with no quotes or separators"
        source.report_error("unknown-format", message, value, fix)
    return ParsedLine(LineKind.HEADER, format=file_format)


def _parse_group(source: SourceLine, start: int, end: int) -> ParsedLine:
    """Parse the node names of a group line, between the offsets `start` and `end`."""
    if (semicolon := source.text.find(b";", start)) >= 0:
        message = "the group takes no info, and commas separate its nodes, not semicolons"
        source.report_error("wrong-separator", message, LineSpan(b";", semicolon))
        end = semicolon
    elif source.text[end - 1 : end] == b"," and source.get_stripped_span(start, end - 1).text:
        end -= 1
        comma = LineSpan(b",", end)
        message = "the group ends in a comma; is a node missing?"
        fix = source.build_replacement(comma, b"")
        source.report_warning("trailing-comma", message, comma, fix)
    nodes = parse_node_names(source, start, end)
    return ParsedLine(LineKind.GROUP, nodes=nodes, nodes_offset=start)


def _parse_data_line(
    source: SourceLine, content: LineSpan, file_format: PlacementFormat | None, delimiter: bytes
) -> ParsedLine:
    """Parse a data id's line. If `file_format` is None, infer the columns from their content."""
    end = source.text.find(b";")
    if end < 0:
        end = content.end
    elif source.text.find(b",", 0, end) >= 0:
        info = LineSpan(source.text[end + 1 : content.end], end + 1)
        check_info(source, info, file_format, delimiter)

    columns = _split_leading_columns(source, content.start, end)
    if len(columns) == 1:
        return _parse_single_column(source, columns[0], file_format, has_info=end < content.end)
    data_id = _parse_name(source, columns[0], "data id", MAX_NAME_LENGTH)
    if not columns[0].text:
        source.report_error("bad-data-id", "the data id is missing", columns[0])

    looks_prioritized = len(columns) == 4 and (not columns[1].text or columns[1].text.isdigit())
    priority = 0
    resource = ""
    first_node = columns[1]
    if file_format is None or file_format.is_prioritized:
        if len(columns) == 4 and (file_format or looks_prioritized):
            priority = _parse_priority(source, columns[1])
            resource = _parse_name(source, columns[2], "resource", MAX_RESOURCE_LENGTH)
            first_node = columns[3]
        elif file_format and not _report_missing_columns(source, columns, file_format):
            return ParsedLine(LineKind.DATA, data_id=data_id)
    elif (
        looks_prioritized
        and columns[3].text
        and _report_extra_columns(source, columns, file_format)
    ):
        first_node = columns[3]

    uses_group = first_node.text == b"*" and source.text.find(b",", first_node.end, end) < 0
    return ParsedLine(
        LineKind.DATA,
        data_id=data_id,
        priority=priority,
        resource=resource,
        nodes=() if uses_group else parse_node_names(source, first_node.start, end),
        uses_group=uses_group,
        nodes_offset=first_node.start,
    )


def _split_leading_columns(source: SourceLine, start: int, end: int) -> list[LineSpan]:
    """Return up to four columns, which is enough to include the first node in any format."""
    columns: list[LineSpan] = []
    while len(columns) < 4 and start <= end:
        comma = source.text.find(b",", start, end)
        column_end = end if comma < 0 else comma
        columns.append(source.get_stripped_span(start, column_end))
        start = column_end + 1
    return columns


def _parse_single_column(
    source: SourceLine, column: LineSpan, file_format: PlacementFormat | None, has_info: bool
) -> ParsedLine:
    """Report a data line without commas, and name the separator that it probably uses."""
    if (tab := column.text.find(b"\t")) >= 0:
        fix = None
        if column.text.count(b"\t") >= (3 if file_format and file_format.is_prioritized else 1):
            fix = source.build_replacement(column, column.text.replace(b"\t", b","))
        message = "commas separate the columns, not tabs"
        source.report_error("wrong-separator", message, column.get_subspan(tab), fix)
    elif has_info:
        message = "no node comes before the info: commas separate the columns, not semicolons"
        source.report_error("wrong-separator", message, LineSpan(b";", source.text.index(b";")))
    elif (space := column.text.find(b" ")) >= 0:
        message = "this line has no node: commas separate the columns, not spaces"
        source.report_error("wrong-separator", message, column.get_subspan(space))
    else:
        data_id = _parse_name(source, column, "data id", MAX_NAME_LENGTH)
        message = f'{column} has no node; add a comma and a node name, or "*"'
        source.report_error("missing-node", message, column)
        return ParsedLine(LineKind.DATA, data_id=data_id)
    return ParsedLine(LineKind.DATA)


def _report_missing_columns(
    source: SourceLine, columns: list[LineSpan], file_format: PlacementFormat
) -> bool:
    """Report too few columns for a prioritized format.

    Return whether all columns after the data id look like node names.
    """
    has_only_nodes = all(column.text for column in columns) and not columns[1].text.isdigit()
    message = f"format {file_format.name} needs a data id, priority, resource and node"
    fix = None
    if has_only_nodes:
        message += f"; these are the columns of {file_format.name[:3]}1"
        if len(columns) == 2:
            fix = source.build_replacement(columns[0], columns[0].text + b",,")
    source.report_error("wrong-columns", message, columns[1], fix)
    return has_only_nodes


def _report_extra_columns(
    source: SourceLine, columns: list[LineSpan], file_format: PlacementFormat
) -> bool:
    """Report a priority and resource in a format that has neither.

    Return False if both columns are valid as node names, which is at most a warning.
    """
    data_id, priority, resource, first_node = columns
    span = LineSpan(source.text[priority.start : resource.end], priority.start)
    message = (
        f"format {file_format.name} has no priority or resource; "
        f"these look like the columns of {file_format.name[:3]}2"
    )
    if priority.text and resource.text and first_node.text != b"*":
        if not resource.text.isdigit():
            source.report_warning("wrong-columns", message + ", but are read as node names", span)
        return False
    fix = None
    if resource.text and not priority.text:
        message += ", or a node name is missing"
    elif not priority.text:
        fix = source.text[: data_id.end] + b"," + source.text[first_node.start :]
    source.report_error("wrong-columns", message, span, fix)
    return True


def _parse_name(source: SourceLine, span: LineSpan, label: str, max_length: int) -> str:
    """Return the data id or resource in `span`, or report an error and return ""."""
    code = "bad-" + label.replace(" ", "-")
    if len(span.text) > max_length and span.text.isascii():
        message = f"{label} {span} has {len(span.text):,} characters; the maximum is {max_length}"
        source.report_error(code, message, span)
    elif quoted := _QUOTED_NAME.fullmatch(span.text):
        fix = source.build_replacement(span, quoted[1])
        source.report_error(code, f"a {label} takes no quotes", span, fix)
    elif match := _INVALID_NAME_CHARACTER.search(span.text):
        character = span.get_subspan(match.start(), len(match[0]))
        name = {b" ": "a space", b"\t": "a tab", b'"': "a quote"}.get(match[0], f'"{character}"')
        message = f'{label} {span} contains {name}; use ASCII letters, digits, "_" and "."'
        source.report_error(code, message, character)
    else:
        return decode_losslessly(span.text)
    return ""


def _parse_priority(source: SourceLine, span: LineSpan) -> int:
    digits = span.text.lstrip(b"0") or b"0"
    if digits.isdigit() and len(digits) <= 10 and int(digits) <= MAX_PRIORITY:
        return int(digits)
    message = f'a priority is empty, or digits for 0 to {MAX_PRIORITY}, not "{span}"'
    source.report_error("bad-priority", message, span)
    return 0
