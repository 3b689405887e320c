"""The placeholders in a sweep's command, such as `{seed}`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from gridtui.core.plan import StepPlan, SubjobSpec
from gridtui.errors import InvalidInputError
from gridtui.formats.parameters import ParameterTable
from gridtui.formats.shell_syntax import find_script_index, is_shell_program
from gridtui.formats.text import format_suggestion
from gridtui.specs.placeholders import find_script_placeholders, substitute_script_variables

_BRACED_WORD = re.compile(r"(?<!\$)\{(\w[\w-]*)\}")
_AWK_STATEMENTS = ("print", "next", "nextfile", "exit", "getline")
_NUMBER = re.compile(r"[+-]?[0-9][0-9a-fA-Fx.]*")
_EVALUATING_SYNTAX = re.compile(
    r"\(\(|\$\[|\[\[.*\s-(?:eq|ne|[lg][te]|v)\s|\w\[|\$\{(?:!|\w+:[^-=+?])"
    r"|\b(?:let\s|(?:declare|typeset|local)\s+-\w*i)"
)
"""Where bash evaluates a variable's value as an expression, as in `[[ $n -gt 1 ]]`."""
_SUBSCRIPT_WITH_COMMAND = re.compile(r"\w\[.*[$`]", re.DOTALL)


@lru_cache(maxsize=1024)
def get_parameter_variable(name: str) -> str:
    """Return the environment variable of the parameter `name`. A shell needs it to be ASCII."""
    suffix = re.sub(r"[^\0-\x7f]", lambda match: f"U{ord(match[0]):04X}", name)
    return "GRIDTUI_PARAM_" + re.sub(r"\W", "_", suffix)


@lru_cache(maxsize=64)
def compile_placeholder_pattern(names: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern whose group 1 is one of `names`. `${name}` belongs to the shell."""
    return re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, names))})\}}")


def build_parameter_template(command: tuple[str, ...], table: ParameterTable) -> tuple[str, ...]:
    """Prepare `command` for `expand_parameter_command`, or raise InvalidInputError.

    In the script of `sh -c`, a placeholder becomes a variable, so that a value never runs as code.
    """
    _check_spelling(command, table.names)
    index = _find_script_index(command, table)
    if index is None:
        return command
    pattern = compile_placeholder_pattern(table.names)
    for placeholder in find_script_placeholders(command[index], pattern):
        if placeholder.is_arithmetic:
            _check_numeric_values(placeholder.text[1:-1], table)
    if _EVALUATING_SYNTAX.search(command[index]):
        _check_subscripts(table)
    script = substitute_script_variables(
        command[index], pattern, lambda text: get_parameter_variable(text[1:-1])
    )
    return (*command[:index], script, *command[index + 1 :])


def _find_script_index(command: tuple[str, ...], table: ParameterTable) -> int | None:
    """Return the index of a shell's script, even if the shell is a value, as in `{shell} -c`."""
    if index := find_script_index(command):
        return index
    pattern = compile_placeholder_pattern(table.names)
    # A script follows the shell and at least one option.
    for index, word in enumerate(command[:-2]):
        script_index = find_script_index(("sh", *command[index + 1 :]))
        if script_index and pattern.search(word):
            rows = (dict(zip(table.names, row, strict=True)) for row in table.rows)
            if any(is_shell_program(_substitute_values(word, pattern, row)) for row in rows):
                return index + script_index
    return None


def _substitute_values(word: str, pattern: re.Pattern[str], values: dict[str, str]) -> str:
    return pattern.sub(lambda match: values[match[1]], word)


def _check_spelling(command: Sequence[str], names: Sequence[str]) -> None:
    for position, word in enumerate(command, 1):
        for match in _BRACED_WORD.finditer(word):
            if match[1] in names or match[1] in _AWK_STATEMENTS:
                continue
            # With all names at once, a word that is equally near to two would get no suggestion.
            hints = (format_suggestion(match[1], [name]) for name in names)
            if hint := format_suggestion(match[1], names) or next(filter(None, hints), ""):
                raise InvalidInputError(
                    f"{match[0]} in word {position} of the command is not a parameter.{hint}"
                )


def _check_numeric_values(name: str, table: ParameterTable) -> None:
    """Reject what bash would evaluate as an expression, which can contain commands."""
    column = table.names.index(name)
    for row in table.rows:
        if not _NUMBER.fullmatch(row[column]):
            raise InvalidInputError(
                f'{{{name}}} is used in shell arithmetic, but its value "{row[column]}" is not '
                "a number."
            )


def _check_subscripts(table: ParameterTable) -> None:
    """Reject a value such as `a[$(date)]`, whose command runs if it reaches an expression."""
    for row in table.rows:
        for name, value in zip(table.names, row, strict=True):
            if _SUBSCRIPT_WITH_COMMAND.search(value):
                raise InvalidInputError(
                    f'The script has shell arithmetic, which could run the value "{value}" of '
                    f"{name} as code. Pass the value to a program instead of a script."
                )


def expand_parameter_command(
    plan: StepPlan, subjob_spec: SubjobSpec
) -> tuple[list[str], dict[str, str]]:
    """Return a subjob's command line, and the variables that hold its parameters."""
    values = plan.get_parameters(subjob_spec)
    pattern = compile_placeholder_pattern(plan.parameter_names)
    arguments = [_substitute_values(word, pattern, values) for word in plan.command]
    # What remains in a script is escaped or in a quoted here-document, and must stay as it is.
    if index := find_script_index(arguments):
        arguments[index] = plan.command[index]
    return arguments, {get_parameter_variable(name): value for name, value in values.items()}
