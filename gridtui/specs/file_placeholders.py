"""The placeholders in an `each` job's command, such as `{}` and `{.}`. They follow GNU parallel."""

import re

from gridtui.core.plan import StepPlan, SubjobSpec
from gridtui.formats.shell_syntax import find_script_index
from gridtui.specs.placeholders import substitute_script_variables

PATH_PLACEHOLDER = "{}"
_VARIABLES_BY_PLACEHOLDER = {
    PATH_PLACEHOLDER: "GRIDTUI_FILE",
    "{.}": "GRIDTUI_FILE_ROOT",
    "{/}": "GRIDTUI_FILE_NAME",
    "{//}": "GRIDTUI_FILE_DIRECTORY",
    "{/.}": "GRIDTUI_FILE_STEM",
    "{#}": "GRIDTUI_FILE_NUMBER",
}
# ${#} is the shell's number of arguments.
PLACEHOLDER_PATTERN = re.compile(r"\{(?:|\.|/|//|/\.)\}|(?<!\$)\{#\}")
_EXTENSION_PATTERN = re.compile(r"\.[^/.]*\Z")


def build_command_template(command: tuple[str, ...]) -> tuple[str, ...]:
    """Prepare `command` for `expand_file_command`, and append `{}` if it has no placeholder.

    In the script of `sh -c`, a placeholder becomes a variable, so that a name never runs as code.
    """
    words = list(command)
    if index := find_script_index(words):
        words[index] = substitute_script_variables(
            words[index], PLACEHOLDER_PATTERN, _VARIABLES_BY_PLACEHOLDER.__getitem__
        )
    has_placeholder = any(map(PLACEHOLDER_PATTERN.search, command))
    return tuple(words) if has_placeholder else (*words, PATH_PLACEHOLDER)


def expand_file_command(
    plan: StepPlan, subjob_spec: SubjobSpec, subjob_index: int
) -> tuple[list[str], dict[str, str]]:
    """Return a subjob's command line, and the variables that hold its placeholders' values."""
    path = _get_file_argument(plan, subjob_spec)
    name = path.rpartition("/")[2]
    values = {
        PATH_PLACEHOLDER: path,
        "{.}": _EXTENSION_PATTERN.sub("", path),
        "{/}": name,
        "{//}": _get_directory_name(path),
        "{/.}": _EXTENSION_PATTERN.sub("", name),
        "{#}": str(subjob_index + 1),
    }

    def get_value(match: re.Match[str]) -> str:
        value = values[match[0]]
        return f"./{value}" if value.startswith("-") and not match.start() else value

    # What remains in a script is escaped or in a quoted here-document, and must stay as it is.
    script_index = find_script_index(plan.command)
    arguments = [
        word if index == script_index else PLACEHOLDER_PATTERN.sub(get_value, word)
        for index, word in enumerate(plan.command)
    ]
    env = {
        variable: values[placeholder]
        for placeholder, variable in _VARIABLES_BY_PLACEHOLDER.items()
        if placeholder == PATH_PLACEHOLDER or any(variable in word for word in plan.command)
    }
    return arguments, env


def _get_directory_name(path: str) -> str:
    """Return what dirname(1) prints for `path`."""
    directory = path.rstrip("/").rpartition("/")[0].rstrip("/")
    return directory or ("/" if path.startswith("/") else ".")


def _get_file_argument(plan: StepPlan, subjob_spec: SubjobSpec) -> str:
    """Return the path of the subjob's file on its node.

    The path starts with "./" if it could be parsed as an option, or be looked up on PATH.
    """
    path = subjob_spec.args[0]
    if plan.stages_files and subjob_spec.input_file:
        _, path = subjob_spec.input_file
    is_program = plan.command[0] in (PATH_PLACEHOLDER, "{.}") and "/" not in path
    return f"./{path}" if is_program or path.startswith("-") else path
