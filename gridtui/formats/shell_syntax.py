"""Finds out how each part of a shell script is quoted, without running it."""

import os.path
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

_ASSIGNMENT = re.compile(r"\bfor\s+(\w+)|(?<![\w$-])(\w+)=|\bread\s([\w \t-]+)")
_SHELL_NAME = re.compile(r"(?:(?:r?ba|[dy]?a|[mo]?k|z|t?c|fi)?sh)(?:-?[0-9][0-9.]*)?")
_LONG_OPTIONS_WITH_ARGUMENT = ("--rcfile", "--init-file")
_UNQUOTED_TOKEN = re.compile(
    r"""\\.|\$'|[()'"`\n]|<<<|(?<![^\s;&|(`])(?:#[^\n]*|case(?=\s+\S+\s+in\s)|esac\b)"""
    # The lookahead excludes the shift in $((1 << n)).
    r"""|<<-?(?![^\n(]*\)\))[ \t]*(?P<quote>['"\\]?)(?P<word>\w[\w.-]*)['"]?""",
    re.DOTALL,
)


class Quoting(Enum):
    """How the shell treats a span of a script."""

    NONE = auto()
    SINGLE = auto()
    DOUBLE = auto()
    ANSI_C = auto()
    """In `$'...'`."""
    HEREDOC = auto()
    LITERAL = auto()
    """A comment, or a here-document in which nothing is expanded."""


class ScriptSpan(NamedTuple):
    """Text between the quotes, escapes and parentheses of a script."""

    offset: int
    text: str
    quoting: Quoting


class _Context(NamedTuple):
    """A construct of a script: its quoting, the tokens that are special in it, and its last one."""

    quoting: Quoting
    token_pattern: re.Pattern[str]
    closing_token: str | None = None


_SCRIPT_CONTEXT = _Context(Quoting.NONE, _UNQUOTED_TOKEN)
_HEREDOC_CONTEXT = _Context(Quoting.HEREDOC, re.compile(r"\\.|\$\(|`", re.DOTALL))
_CONTEXTS_BY_OPENING_TOKEN = {
    "(": _Context(Quoting.NONE, _UNQUOTED_TOKEN, ")"),
    "$(": _Context(Quoting.NONE, _UNQUOTED_TOKEN, ")"),
    "`": _Context(Quoting.NONE, _UNQUOTED_TOKEN, "`"),
    # The parenthesis after a pattern does not close a surrounding substitution.
    "case": _Context(Quoting.NONE, _UNQUOTED_TOKEN, "esac"),
    '"': _Context(Quoting.DOUBLE, re.compile(r'\\.|\$\(|["`]', re.DOTALL), '"'),
    "'": _Context(Quoting.SINGLE, re.compile("'"), "'"),
    "$'": _Context(Quoting.ANSI_C, re.compile(r"\\.|'", re.DOTALL), "'"),
}


def split_script(script: str) -> Iterator[ScriptSpan]:
    """Yield the spans of `script` in order."""
    return _split_range(script, 0, len(script), _SCRIPT_CONTEXT)


def _split_range(script: str, offset: int, end: int, outer: _Context) -> Iterator[ScriptSpan]:
    """Yield the spans of `script[offset:end]`, which starts in the context `outer`."""
    contexts = [outer]
    heredocs: list[re.Match[str]] = []
    while offset < end:
        context = contexts[-1]
        match = context.token_pattern.search(script, offset, end)
        yield ScriptSpan(offset, script[offset : match.start() if match else end], context.quoting)
        if not match:
            return
        token = match[0]
        offset = match.end()
        if token == context.closing_token:
            contexts.pop()
        elif token in _CONTEXTS_BY_OPENING_TOKEN:
            contexts.append(_CONTEXTS_BY_OPENING_TOKEN[token])
        elif token.startswith("#"):
            yield ScriptSpan(match.start(), token, Quoting.LITERAL)
        elif match.lastgroup:
            heredocs.append(match)
        elif token == "\n":
            for heredoc in heredocs:
                last_line = re.compile(rf"^\t*{re.escape(heredoc['word'])}$|\Z", re.MULTILINE)
                body_end = next(last_line.finditer(script, offset, end)).end()
                if heredoc["quote"]:
                    yield ScriptSpan(offset, script[offset:body_end], Quoting.LITERAL)
                else:
                    yield from _split_range(script, offset, body_end, _HEREDOC_CONTEXT)
                offset = body_end
            heredocs.clear()


def is_shell_program(word: str) -> bool:
    """Return whether `word` is the name or the path of a shell."""
    return bool(_SHELL_NAME.fullmatch(os.path.basename(word)))


def find_script_index(command: Sequence[str]) -> int | None:
    """Return the index of the script in a command such as `nice bash -ec SCRIPT`, or None."""
    for index, word in enumerate(command):
        if is_shell_program(word) and (script_index := _find_script_operand(command, index + 1)):
            return script_index
    return None


def _find_script_operand(command: Sequence[str], index: int) -> int | None:
    """Return the index of the first operand after the shell options at `index`, if one is -c."""
    has_script = False
    while index < len(command) and re.fullmatch(r"[-+][\w=-]*", option := command[index]):
        index += 1
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            has_script = has_script or option == "--command"
            index += option in _LONG_OPTIONS_WITH_ARGUMENT
        else:
            has_script = has_script or "c" in option
            index += option.lower().count("o")
    return index if has_script and index < len(command) else None


def find_single_quoted_variables(script: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and name of each `$name` in single quotes that `script` does not assign."""
    assigned_names = {
        name for groups in _ASSIGNMENT.findall(script) for name in " ".join(groups).split()
    }
    for span in split_script(script):
        if span.quoting is Quoting.SINGLE:
            for match in re.finditer(r"\$\{?([A-Za-z_]\w*)", span.text):
                if match[1] not in assigned_names:
                    yield span.offset + match.start(), match[1]
