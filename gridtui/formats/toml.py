"""TOML parsing that can report an error at the line and column of any key."""

__lazy_modules__ = ["tomllib"]

import re
import tomllib
import unicodedata
from functools import cached_property
from typing import Any

from gridtui.errors import shorten_message
from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.scalars import FloatLiteral
from gridtui.formats.text import LineIndex

type KeyPath = tuple[str | int, ...]
"""The table keys and list indexes that lead to a value in a TOML or JSON document."""

MAX_TOML_BYTES = 16 * 2**20
MAX_KEY_PARTS = 16
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+'"""
_DOTTED_KEY = rf"(?:{_KEY_PART})(?:\s*+\.\s*+(?:{_KEY_PART})){{0,{MAX_KEY_PARTS}}}"
_MULTILINE_STRING = (
    r"""["]{3}(?:[^"\\]++|\\[\s\S]|"(?!""))*+"{3,5}|'{3}(?:[^']++|'(?!''))*+'{3,5}"""
)
# Matches up to the first dot of a key with too many parts, or else up to the end or a bad string.
_TEXT_BEFORE_LONG_KEY = re.compile(
    rf"""(?:[^"'#.]++|#[^\n]*+|{_MULTILINE_STRING}|{_KEY_PART}"""
    rf"|\.(?!(?:[ \t]*+(?:{_KEY_PART})[ \t]*+\.){{{MAX_KEY_PARTS - 1}}}))*+",
    re.DOTALL,
)
_TABLE_HEADER = re.compile(rf"\s*\[(\[?)\s*({_DOTTED_KEY})\s*\]")
_ASSIGNMENT = re.compile(rf"\s*({_DOTTED_KEY})\s*=")
_STRING_START = re.compile(rf"""\s*{_DOTTED_KEY}\s*=\s*(?:("{{3}}|'{{3}})(?:\r?\n)?|(["']))""")
_LITERAL_STRING_CHARACTER = re.compile(r"\r\n|.", re.DOTALL)
_BASIC_STRING_CHARACTER = re.compile(
    r"(?P<continuation>\\[ \t\r\n]+)|\\u.{4}|\\U.{8}|\\.|\r\n|.", re.DOTALL
)


class TomlDocument:
    """A parsed TOML file and its diagnostics. `table` is empty if parsing failed."""

    def __init__(self, data: bytes) -> None:
        self.diagnostics: list[Diagnostic] = []
        self.table: dict[str, Any] = {}
        self._text = ""
        self._character_offsets_by_line: dict[int, list[int]] = {}
        if len(data) > MAX_TOML_BYTES:
            message = f"the file is over the limit of {MAX_TOML_BYTES:,} bytes"
            self.report_error((), "too-large", message)
        elif data:
            self._parse_data(data)

    def report_error(self, key: KeyPath, code: str, message: str) -> None:
        self._add_diagnostic(Severity.ERROR, key, code, message)

    def report_warning(self, key: KeyPath, code: str, message: str) -> None:
        self._add_diagnostic(Severity.WARNING, key, code, message)

    def _add_diagnostic(self, severity: Severity, key: KeyPath, code: str, message: str) -> None:
        """Add a diagnostic at `key`, or at the closest enclosing key whose position is known.

        An integer after the key of a string is the index of a character in that string.
        """
        subkey = None
        while key and key not in self._key_positions:
            key, subkey = key[:-1], key[-1]
        line, column, length = self._key_positions.get(key, (None, None, 1))
        if line and isinstance(subkey, int) and (offsets := self._get_character_offsets(line)):
            offset = offsets[min(subkey, len(offsets) - 1)]
            line, column = self._line_index.get_line_and_column(offset)
            length = 1
        message = shorten_message(message)
        self.diagnostics.append(
            Diagnostic(severity, code, message, line=line, column=column, length=length)
        )

    def _parse_data(self, data: bytes) -> None:
        """Parse `data` into `table`, or add a diagnostic if it is not valid UTF-8 TOML."""
        try:
            self._text = data.decode("utf-8-sig")
            _check_key_lengths(self._text)
            self.table = tomllib.loads(self._text, parse_float=FloatLiteral)
        except UnicodeDecodeError as error:
            message = "the file is not UTF-8, which TOML requires: save it as UTF-8"
            line = data.count(b"\n", 0, error.start) + 1
            self.diagnostics.append(
                Diagnostic(Severity.ERROR, "not-utf-8", message, line=line, column=1)
            )
        except tomllib.TOMLDecodeError as error:
            self._report_syntax_error(error)
        except RecursionError, ValueError:
            message = "a value is nested too deeply, or a number has too many digits"
            self.report_error((), "bad-toml", message)

    def _report_syntax_error(self, error: tomllib.TOMLDecodeError) -> None:
        """Add a diagnostic for `error`, with a hint for the common causes."""
        cause = error.msg
        if duplicate := re.fullmatch(r"Cannot declare \((.*?),?\) twice", cause):
            name = ".".join(re.findall(r"'(.*?)'", duplicate[1]))
            cause = f"[{name}] is already defined above: move these keys there"
        message = shorten_message(f"not valid TOML: {cause[0].lower()}{cause[1:]}")
        character = error.doc[error.pos : error.pos + 1]
        if character == "\r":
            message += ": save the file with LF or CRLF line endings"
        elif character == "`":
            message += ": remove the Markdown fence around the text"
        elif not character.isascii():
            message += f" (found {unicodedata.name(character, ascii(character))})"
        self.diagnostics.append(
            Diagnostic(Severity.ERROR, "bad-toml", message, line=error.lineno, column=error.colno)
        )

    def _get_character_offsets(self, line: int) -> list[int]:
        """Return the offset of each character of the string assigned on `line`, and of its end."""
        if line not in self._character_offsets_by_line:
            offsets = self._character_offsets_by_line[line] = []
            if opening := _STRING_START.match(self._text, self._line_index.get_line_offset(line)):
                quotes = opening[1] or opening[2]
                pattern = _BASIC_STRING_CHARACTER if quotes[0] == '"' else _LITERAL_STRING_CHARACTER
                for match in pattern.finditer(self._text, opening.end()):
                    if match.lastgroup != "continuation":
                        offsets.append(match.start())
                    if self._text.startswith(quotes, match.start()):
                        break
        return self._character_offsets_by_line[line]

    @cached_property
    def _line_index(self) -> LineIndex:
        return LineIndex(self._text)

    @cached_property
    def _key_positions(self) -> dict[KeyPath, tuple[int, int, int]]:
        """The line, column and length of the first occurrence of each key."""
        positions: dict[KeyPath, tuple[int, int, int]] = {}
        array_indexes: dict[KeyPath, int] = {}
        table: KeyPath = ()
        for line_number, line in enumerate(self._text.split("\n"), 1):
            if match := _TABLE_HEADER.match(line):
                table = _split_dotted_key(match[2])
                if match[1]:
                    array_indexes[table] = array_indexes.get(table, -1) + 1
                    table += (array_indexes[table],)
                key = table
                start, end = match.span(2)
            elif match := _ASSIGNMENT.match(line):
                key = table + _split_dotted_key(match[1])
                start, end = match.span(1)
            else:
                continue
            for depth in range(1, len(key) + 1):
                positions.setdefault(key[:depth], (line_number, start + 1, end - start))
        return positions


def _check_key_lengths(text: str) -> None:
    """Raise TOMLDecodeError for a key with too many parts, on which tomllib is quadratic."""
    match = _TEXT_BEFORE_LONG_KEY.match(text)
    if match and text.startswith(".", match.end()):
        message = f"a key has more than {MAX_KEY_PARTS} dotted parts, which is the limit"
        raise tomllib.TOMLDecodeError(message, text, match.end())


def _split_dotted_key(dotted_key: str) -> KeyPath:
    return tuple(part.strip("\"'") for part in re.findall(_KEY_PART, dotted_key))
