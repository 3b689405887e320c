"""What the placeholders of all job kinds share: in a shell script, each becomes a variable."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gridtui.config.settings import Settings
from gridtui.config.value_types import format_setting_value
from gridtui.errors import InvalidInputError
from gridtui.formats.shell_syntax import Quoting, split_script

_ALTERNATIVES = {"fetch": "*", "stdin": "a redirection in the command instead"}
"""What to write in place of a placeholder, for the settings that do not take `$name`."""
_REFERENCE_FORMATS = {
    Quoting.NONE: '"${}"',
    Quoting.SINGLE: "'\"${}\"'",
    Quoting.DOUBLE: '""${}""',
    Quoting.ANSI_C: "'\"${}\"$'",
    Quoting.HEREDOC: "${{{}}}",
}


class ScriptPlaceholder(NamedTuple):
    """A placeholder at a position of a script where the shell expands variables, or can."""

    text: str
    offset: int
    quoting: Quoting
    is_arithmetic: bool
    """Whether it is in `$((...))` or `((...))`, where the shell evaluates a variable's value."""


def find_script_placeholders(script: str, pattern: re.Pattern[str]) -> Iterator[ScriptPlaceholder]:
    """Yield the matches of `pattern`, except in comments and quoted here-documents."""
    for span in split_script(script):
        if span.quoting is not Quoting.LITERAL:
            for match in pattern.finditer(script, span.offset, span.offset + len(span.text)):
                is_arithmetic = _is_in_arithmetic(script, match.start(), span.quoting)
                yield ScriptPlaceholder(match[0], match.start(), span.quoting, is_arithmetic)


def _is_in_arithmetic(script: str, offset: int, quoting: Quoting) -> bool:
    """Return whether the innermost substitution that is open at `offset` is arithmetic."""
    open_offsets = []
    for match in re.finditer("[()]", script[:offset]):
        if match[0] == "(":
            open_offsets.append(match.start())
        elif open_offsets:
            open_offsets.pop()
    for start in reversed(open_offsets):
        is_double = _starts_double_parentheses(script, start)
        if script.endswith("$", 0, start):
            return is_double and quoting is not Quoting.SINGLE
        if is_double and quoting is Quoting.NONE:
            return True
    return False


def _starts_double_parentheses(script: str, offset: int) -> bool:
    """Return whether `((` is at `offset` and ends with `))`, unlike in `((a) | b)`."""
    if not script.startswith("((", offset):
        return False
    depth = 0
    for index in range(offset + 1, len(script)):
        depth += (script[index] == "(") - (script[index] == ")")
        if not depth:
            return script.startswith("))", index)
    return False


def substitute_script_variables(
    script: str, pattern: re.Pattern[str], get_variable_name: Callable[[str], str]
) -> str:
    """Replace each placeholder in `script` with its variable, quoted to suit its position."""
    parts = []
    end_offset = 0
    for text, offset, quoting, is_arithmetic in find_script_placeholders(script, pattern):
        name = get_variable_name(text)
        reference_format = "${{{}}}" if is_arithmetic else _REFERENCE_FORMATS[quoting]
        parts += [script[end_offset:offset], reference_format.format(name)]
        end_offset = offset + len(text)
    return "".join(parts) + script[end_offset:]


def check_path_settings(settings: Settings, pattern: re.Pattern[str]) -> None:
    """Reject a placeholder in a setting, where all subjobs would use it as a literal name."""
    for name in ("out", "err", "stdin", "rep", "temp", "use_file", "fetch"):
        if match := pattern.search(format_setting_value(getattr(settings, name))):
            alternative = _ALTERNATIVES.get(name, "$name, which is the subjob's name")
            raise InvalidInputError(
                f"{match[0]} is replaced only in the command. In {name}, use {alternative}."
            )
