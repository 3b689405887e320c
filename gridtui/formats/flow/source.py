"""The source text of a flow, and the JSON in it that defines the orders."""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from gridtui.errors import shorten_message
from gridtui.formats.diagnostics import Diagnostic, Severity, sort_diagnostics
from gridtui.formats.text import LineIndex
from gridtui.formats.toml import KeyPath

MAX_FLOW_BYTES = 16 * 2**20
MAX_ORDERS = 20_000

_JSON_TOKEN = re.compile(r'(?P<string>"(?:[^"\\]++|\\.)*+")(?P<colon>\s*:)?|[{}\[\],]')
# The depth of a value in a step of a grid order.
_MAX_KEY_DEPTH = 6
_TRAILING_COMMA = re.compile(r",\s*(?=[}\]])")
_HINTS_BY_CHARACTER = {
    "'": "put names and strings in double quotes",
    **dict.fromkeys("“”", "use plain double quotes, not curly ones"),
    **dict.fromkeys("#/", "JSON has no comments"),
    **dict.fromkeys("\u00a0\u3000", "this space is not an ASCII space"),
    "\\": "write a backslash twice",
    "`": "remove the Markdown fence around them",
}


class OffsetDiagnostic(NamedTuple):
    """A diagnostic whose position is a character offset, not yet a line and column."""

    code: str
    message: str
    offset: int
    length: int = 1
    severity: Severity = Severity.ERROR


class FlowSource:
    """The decoded text of a flow, and its diagnostics.

    If the data is too large or not UTF-8, `text` is empty and a diagnostic has the cause.
    """

    def __init__(self, data: bytes) -> None:
        self.text = ""
        self._diagnostics: list[Diagnostic] = []
        if len(data) > MAX_FLOW_BYTES:
            message = f"the text is over the limit of {MAX_FLOW_BYTES:,} bytes: split the flow"
            self._diagnostics.append(Diagnostic(Severity.ERROR, "too-large", message))
            return
        try:
            # A byte order mark becomes a space, so that columns match the file.
            self.text = re.sub("^\ufeff", " ", data.decode())
        except UnicodeDecodeError as error:
            message = "the text is not UTF-8: save it as UTF-8"
            line = data.count(b"\n", 0, error.start) + 1
            self._diagnostics.append(
                Diagnostic(Severity.ERROR, "not-utf-8", message, line=line, column=1)
            )

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return sort_diagnostics(self._diagnostics)

    def add_diagnostic(self, diagnostic: OffsetDiagnostic) -> None:
        code, message, offset, length, severity = diagnostic
        line, column = self._line_index.get_line_and_column(offset)
        self._diagnostics.append(
            Diagnostic(
                severity, code, shorten_message(message), line=line, column=column, length=length
            )
        )

    @cached_property
    def _line_index(self) -> LineIndex:
        return LineIndex(self.text)


class OrdersDocument:
    """The parsed JSON of a flow's orders. It adds diagnostics to `source` at the position of a key.

    `table` is None unless the text from `start_offset` on is a valid JSON object.
    """

    def __init__(self, source: FlowSource, start_offset: int = 0) -> None:
        self._source = source
        self._start_offset = start_offset
        self._has_duplicate_keys = False
        self.table: dict[str, Any] | None = self._parse_json()
        if self._has_duplicate_keys and self.table is not None:
            for key, spans in self._key_spans.items():
                for span in spans[1:]:
                    message = f'the key "{key[-1]}" is repeated: keep one'
                    source.add_diagnostic(OffsetDiagnostic("repeated-key", message, *span))

    def report_error(self, key: KeyPath, code: str, message: str) -> None:
        self._source.add_diagnostic(OffsetDiagnostic(code, message, *self._find_span(key)))

    def report_warning(self, key: KeyPath, code: str, message: str) -> None:
        span = self._find_span(key)
        self._source.add_diagnostic(OffsetDiagnostic(code, message, *span, Severity.WARNING))

    def _find_span(self, key: KeyPath) -> tuple[int, int]:
        """Return the offset and length of `key`, or of the closest enclosing key in the text."""
        while key and key not in self._key_spans:
            key = key[:-1]
        return self._key_spans[key][-1] if key else (self._start_offset, 1)

    def _parse_json(self) -> dict[str, Any] | None:
        """Return the orders' JSON object, or add a diagnostic and return None."""
        text = self._source.text[self._start_offset :].rstrip()
        code = "bad-json"
        offset = self._start_offset
        try:
            # A number such as 1.10 must reach its program exactly as written.
            table = json.loads(
                text, object_pairs_hook=self._build_object, parse_float=str, parse_constant=str
            )
        except json.JSONDecodeError as error:
            # The decoder points at a trailing comma. Report the bracket that follows it.
            if comma := _TRAILING_COMMA.match(text, error.pos):
                error.pos = comma.end()
            message = f"the orders are not valid JSON: {_describe_json_error(error)}"
            offset += error.pos
        except RecursionError, ValueError:
            message = "the orders contain a value that is too deep or a number that is too long"
        else:
            if not isinstance(table, dict):
                message = 'the orders must be an object such as {"A": {"class": "a.sh"}}'
            elif len(table) > MAX_ORDERS:
                code = "too-large"
                message = f"there are over {MAX_ORDERS:,} orders: split the flow"
            else:
                return table
        self._source.add_diagnostic(OffsetDiagnostic(code, message, offset))
        return None

    def _build_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        self._has_duplicate_keys |= len(table) < len(pairs)
        return table

    @cached_property
    def _key_spans(self) -> dict[KeyPath, list[tuple[int, int]]]:
        """The offset and length of each key, and of its duplicates in the same object."""
        spans_by_key: dict[KeyPath, list[tuple[int, int]]] = {}
        path: list[str | int] = []
        open_bracket_offsets: list[int] = []
        for token in _JSON_TOKEN.finditer(self._source.text, self._start_offset):
            if token["colon"]:
                path[-1] = json.loads(token["string"])
                if len(path) <= _MAX_KEY_DEPTH:
                    spans = spans_by_key.setdefault(tuple(path), [])
                    if spans and spans[0][0] < open_bracket_offsets[-1]:
                        spans.clear()
                    spans.append((token.start(), len(token["string"])))
            elif token[0] in "{[":
                path.append(0 if token[0] == "[" else "")
                open_bracket_offsets.append(token.start())
            elif token[0] in "}]":
                del path[-1], open_bracket_offsets[-1]
            elif token[0] == "," and isinstance(path[-1], int):
                path[-1] += 1
        return spans_by_key


def _describe_json_error(error: json.JSONDecodeError) -> str:
    character = error.doc[error.pos : error.pos + 1]
    if not character:
        return "they end too early: close each { and ["
    if character in "}]" and error.doc[: error.pos].rstrip().endswith(","):
        return f'remove the comma before "{character}"'
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return _HINTS_BY_CHARACTER.get(character) or cause[0].lower() + cause[1:]
