"""Warnings for commands and hooks that are valid, but probably do not do what they appear to."""

__lazy_modules__ = ["gridtui.runner.shared.variables"]

import re
import unicodedata
from collections.abc import Iterator, Sequence

from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.formats.shell_syntax import (
    Quoting,
    find_script_index,
    find_single_quoted_variables,
    split_script,
)
from gridtui.formats.toml import KeyPath
from gridtui.runner.shared.variables import PSEUDO_VARIABLE_NAMES

COMMAND_SETTING_NAMES = tuple(
    name
    for name, definition in SETTING_DEFINITIONS.items()
    if definition.value_type.metavar == "COMMAND"
)
_SCRIPT_KEYS = {*COMMAND_SETTING_NAMES, "command", "pre", "post", "setup", "directives"}
_VALUE_TABLE_KEYS = ("env", "kv")
_REPLACEMENTS = {
    **dict.fromkeys("\u00a0\u2007\u202f\u3000", "a plain space"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u2013\u2014\u2212", "- or --"),
    **dict.fromkeys("\u200b\ufeff", "nothing"),
}
_SPACES = "\u00a0\u2007\u202f\u3000\u200b\ufeff"
_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_DASHES = "\u2013\u2014\u2212"
# A quote or a dash inside a word is text, as in a file's name.
_LOOKALIKE_IN_SCRIPT = re.compile(rf"[{_SPACES}]|(?<!\w)[{_QUOTES}]|(?<!\S)[{_DASHES}](?=\S)")
_LOOKALIKE_IN_ARGUMENT = re.compile(rf"^[{_QUOTES}{_DASHES}]|[{_SPACES.replace('\u3000', '')}]")


def find_command_warnings(table: object, key: KeyPath = ()) -> Iterator[tuple[KeyPath, str, str]]:
    """Yield the key, code and message of each warning in a valid job, flow or configuration."""
    if isinstance(table, list):
        for index, entry in enumerate(table):
            yield from find_command_warnings(entry, (*key, index))
    if not isinstance(table, dict):
        return
    for name, value in table.items():
        if name in _SCRIPT_KEYS and isinstance(value, str | list):
            yield from _check_entry((*key, name), value)
        elif name not in _VALUE_TABLE_KEYS:
            yield from find_command_warnings(value, (*key, name))


def _check_entry(key: KeyPath, value: str | list[object]) -> Iterator[tuple[KeyPath, str, str]]:
    name = str(key[-1])
    if isinstance(value, list):
        words = list(map(str, value))
        if message := describe_lookalike(name, words if name == "command" else "\n".join(words)):
            yield key, "lookalike", message
        return
    if match := _find_script_lookalike(value):
        yield (*key, match[0]), "lookalike", _format_lookalike(name, match[1])
    if name in COMMAND_SETTING_NAMES and name != "notify":
        for offset, variable in find_single_quoted_variables(value):
            if variable in PSEUDO_VARIABLE_NAMES:
                cause = f"${variable} is in single quotes, where it is not replaced"
                yield (*key, offset), "quoted-variable", f"{name}: {cause}. Use double quotes"


def describe_lookalike(label: str, command: str | Sequence[str]) -> str | None:
    """Return a warning if `command` has a character that only looks like shell syntax."""
    words = [command] if isinstance(command, str) else command
    script_index = 0 if isinstance(command, str) else find_script_index(words)
    for index, word in enumerate(words):
        if index == script_index:
            if lookalike := _find_script_lookalike(word):
                return _format_lookalike(label, lookalike[1])
        elif match := _LOOKALIKE_IN_ARGUMENT.search(word):
            return _format_lookalike(label, match[0])
    return None


def _find_script_lookalike(script: str) -> tuple[int, str] | None:
    """Return the offset of the first lookalike outside of quotes, and the character."""
    for span in () if script.isascii() else split_script(script):
        if span.quoting is Quoting.NONE and (match := _LOOKALIKE_IN_SCRIPT.search(span.text)):
            return span.offset + match.start(), match[0]
    return None


def _format_lookalike(label: str, character: str) -> str:
    name = unicodedata.name(character).lower()
    return (
        f"{label} contains U+{ord(character):04X} ({name}), which is passed on as text. "
        f"If it was pasted from a document, replace it with {_REPLACEMENTS[character]}"
    )
