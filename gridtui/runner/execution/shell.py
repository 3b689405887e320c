"""Converting a hook or `exec_line` to a /bin/sh command that never evaluates variables' values.

No value is inserted into the script. Values are passed as positional parameters and assigned to
shell variables, and only the references are rewritten. So even if the script is parsed incorrectly
here, no value is executed as code.
"""

import functools
import re
from enum import Enum
from typing import Dict, List, Mapping, Optional, Tuple

from ..shared.variables import OVERRIDABLE_NAMES, PSEUDO_VARIABLE_NAMES

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_SIMPLE_REFERENCE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})\}})")
_BRACE_EXPANSION_START = re.compile(rf"\$\{{(#?)({_NAME})?")
_LIST_REFERENCE = re.compile(r'("?)\$(?:(args|task|spaced_nodes)|\{(args|task|spaced_nodes)\})\1')
_CASE_KEYWORD = re.compile(r"(case|esac)(?=[\s;)]|$)")
_COMMAND_POSITION = re.compile(r"(^|[;&|({\n]|\b(do|then|else))\s*$")
_HEREDOC_OPERATOR = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>`'"\\])+)""")
_ASSIGNMENT = re.compile(rf"\bfor\s+({_NAME})|(?<![^\s;&|(])({_NAME})=|\bread\s([\w \t-]+)")
_INTEGER = re.compile(r"-?[0-9]+\Z")
_SPLIT_NAMES = ("spaced_uniq_nodes", "spaced_mpi_nodes")
"""The lists of hosts that the shell divides into words, unless the script quotes them."""
_WORD_SEPARATORS = " \t\n;&|()<>`"


def build_shell_command(
    script: str, values: Mapping[str, str], args: List[str], hosts: List[str]
) -> List[str]:
    """Return the command line that runs `script` with the pseudo-variables in `values`.

    `args` and `hosts` supply the separate words of `$args`, `$task` and `$spaced_nodes`.
    """
    rewritten_script, keys = _rewrite_script(script, len(hosts))
    parameters = []
    for key in keys:
        name, _, qualifier = key.partition("__")
        if name == "host":
            parameters.append(hosts[int(qualifier)])
        elif qualifier and not _INTEGER.match(values[name]):
            # Some shells execute commands in arithmetic operands. This is a syntax error there.
            parameters.append(f"({name} is not a number)")
        else:
            parameters.append(values[name])
    return ["/bin/sh", "-c", rewritten_script, "sh", *parameters, *args]


@functools.lru_cache(maxsize=256)
def _rewrite_script(script: str, host_count: int) -> Tuple[str, List[str]]:
    """Return the script to run, and the keys of the parameters that precede its arguments.

    A key is a pseudo-variable's name, NAME__number for its use in arithmetic, or host__INDEX.
    """
    rewriter = _ScriptRewriter(script, host_count)
    body = rewriter.rewrite_commands(terminator=None)
    names = rewriter.shell_names_by_key
    assignments = "".join(
        f'{name}=${{{name}-"${{{index}}}"}}; '
        if name in OVERRIDABLE_NAMES
        else f"{name}=${{{index}}}; "
        for index, name in enumerate(names.values(), 1)
    )
    return (f"{assignments}shift {len(names)}; {body}" if names else body), list(names)


class _Context(Enum):
    """The shell construct that encloses a token, which determines how it is quoted."""

    UNQUOTED = 1
    DOUBLE_QUOTED = 2
    BRACES = 3
    ARITHMETIC = 4
    HEREDOC = 5


class _ScriptRewriter:
    """A recursive descent scanner that rewrites the pseudo-variable references in a shell script.

    Each `rewrite_*` method consumes one construct at `_offset`, and returns its replacement.
    """

    def __init__(self, script: str, host_count: int) -> None:
        self._script = script
        self._offset = 0
        self._host_count = host_count
        self._assigned_names = {
            name for groups in _ASSIGNMENT.findall(script) for name in " ".join(groups).split()
        }
        self._replaced_names = PSEUDO_VARIABLE_NAMES - (OVERRIDABLE_NAMES & self._assigned_names)
        self.shell_names_by_key: Dict[str, str] = {}

    def _get_shell_name(self, key: str) -> str:
        # The prefix avoids overwriting environment variables, but `for node in` must set $node.
        name = key if key in self._assigned_names or key in OVERRIDABLE_NAMES else "_gridtui_" + key
        return self.shell_names_by_key.setdefault(key, name)

    def _is_at(self, text: str) -> bool:
        return self._script.startswith(text, self._offset)

    def _read_text(self, length: int = 1) -> str:
        self._offset += length
        return self._script[self._offset - length : self._offset]

    def _read_until(self, terminator: str, skip_length: int = 0) -> str:
        end = self._script.find(terminator, self._offset + skip_length)
        return self._read_text((len(self._script) if end < 0 else end) - self._offset)

    def rewrite_commands(self, terminator: Optional[str]) -> str:
        """Rewrite unquoted text, up to and including `terminator`, a `)` or a backtick."""
        parts: List[str] = []
        heredocs: List[Tuple[bool, str]] = []
        paren_depth = 0
        case_depth = 0
        while self._offset < len(self._script):
            char = self._script[self._offset]
            is_word_start = not parts or parts[-1] in _WORD_SEPARATORS
            if char == terminator and (char == "`" or not (paren_depth or case_depth)):
                return "".join(parts) + self._read_text()
            keyword = _CASE_KEYWORD.match(self._script, self._offset) if is_word_start else None
            if keyword and _COMMAND_POSITION.search("".join(parts[-80:])):
                case_depth = case_depth + 1 if keyword.group() == "case" else max(0, case_depth - 1)
            heredoc = _HEREDOC_OPERATOR.match(self._script, self._offset)
            if self._is_at("\\\n") and is_word_start:
                self._read_text(2)
            elif self._is_at("<<<"):
                parts += self._read_text(3)
            elif heredoc:
                heredocs.append((heredoc.group(1) == "-", heredoc.group(2)))
                parts.append(self._read_text(len(heredoc.group())))
            elif char == "#" and is_word_start:
                parts.append(self._read_until("\n"))
            elif char == "\n":
                newline = self._read_text()
                bodies = "".join(self.rewrite_heredoc(*pending) for pending in heredocs)
                parts += [newline + bodies, ""]  # the empty part marks the start of a word
                heredocs = []
            else:
                paren_depth = max(0, paren_depth + (char == "(") - (char == ")"))
                words = self.rewrite_list_reference() if is_word_start else None
                parts.append(words or self.rewrite_token(_Context.UNQUOTED))
        return "".join(parts)

    def rewrite_list_reference(self) -> Optional[str]:
        """Expand a list variable to many words if it is a whole word. Otherwise return None."""
        match = _LIST_REFERENCE.match(self._script, self._offset)
        if not match or self._script[match.end() : match.end() + 1] not in _WORD_SEPARATORS:
            return None
        name = match.group(2) or match.group(3)
        if name == "spaced_nodes" and match.group(1):
            return None
        self._offset = match.end()
        if name == "spaced_nodes":
            names = [self._get_shell_name(f"host__{index}") for index in range(self._host_count)]
            return " ".join(f'"${host_name}"' for host_name in names) or " "
        return '"$@"' if name == "args" else f'"${self._get_shell_name("exe")}" "$@"'

    def rewrite_heredoc(self, strips_tabs: bool, delimiter_word: str) -> str:
        """Rewrite a here-document's body and last line. A quoted delimiter disables expansion."""
        delimiter = re.sub(r"""['"\\]""", "", delimiter_word)
        lines = []
        while self._offset < len(self._script):
            line_offset = self._offset
            line = self._read_until("\n")
            is_last_line = (line.lstrip("\t") if strips_tabs else line) == delimiter
            if delimiter == delimiter_word and not is_last_line:
                self._offset = line_offset
                lines.append(self.rewrite_until("\n", _Context.HEREDOC))
            else:
                lines.append(line + self._read_text())
            if is_last_line:
                break
        return "".join(lines)

    def rewrite_until(self, terminator: str, context: _Context) -> str:
        """Rewrite tokens up to and including `terminator`."""
        parts = []
        while self._offset < len(self._script) and not self._is_at(terminator):
            if context is _Context.ARITHMETIC and self._is_at("("):
                parts.append(self._read_text() + self.rewrite_until(")", context))
            else:
                parts.append(self.rewrite_token(context))
        return "".join(parts) + self._read_text()

    def rewrite_token(self, context: _Context) -> str:
        """Rewrite one character, quoted string or expansion."""
        if self._is_at("\\") or self._is_at("$$") or self._is_at("$#"):
            return self._read_text(2)
        if self._is_at("'") and context is _Context.UNQUOTED:
            return self._read_until("'", 1) + self._read_text()
        if self._is_at('"') and context in (_Context.UNQUOTED, _Context.BRACES):
            return self._read_text() + self.rewrite_until('"', _Context.DOUBLE_QUOTED)
        if self._is_at("`"):
            return self._read_text() + self.rewrite_commands("`")
        if self._is_at("$(("):
            return self._read_text(2) + self.rewrite_until(")", _Context.ARITHMETIC)
        if self._is_at("$("):
            return self._read_text(2) + self.rewrite_commands(")")
        return self.rewrite_reference(context) if self._is_at("$") else self._read_text()

    def rewrite_reference(self, context: _Context) -> str:
        """Rewrite a parameter expansion, quoting it if it names a pseudo-variable."""
        quote = '"' if context in (_Context.UNQUOTED, _Context.BRACES) else ""
        match = _SIMPLE_REFERENCE.match(self._script, self._offset)
        if match:
            self._offset = match.end()
            name = match.group(1) or match.group(2)
            if name not in self._replaced_names:
                return match.group()
            if name in _SPLIT_NAMES:
                quote = ""
            is_operand = context is _Context.ARITHMETIC and name not in self._assigned_names
            shell_name = self._get_shell_name(name + "__number" if is_operand else name)
            return f"{quote}${{{shell_name}}}{quote}"
        match = _BRACE_EXPANSION_START.match(self._script, self._offset)
        if not match:
            return self._read_text()
        self._offset = match.end()
        length_operator, name = match.groups()
        if name not in self._replaced_names:
            if context not in (_Context.UNQUOTED, _Context.ARITHMETIC):
                context = _Context.BRACES
            return match.group() + self.rewrite_until("}", context)
        shell_name = self._get_shell_name(name)
        modifiers = self.rewrite_until("}", _Context.BRACES)
        return f"{quote}${{{length_operator}{shell_name}{modifiers}{quote}"
