"""Pseudo-variables in hooks and `exec_line` are expanded as data, and never executed."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.runner.execution import shell
from gridtui.runner.shared import variables

SHELLS = [["/bin/sh"], ["bash", "--posix"]]
PRINT_WORDS = "printf '%s\\0'"
SHELL_FRAGMENTS = [
    *" \t\n'\"\\$`*?~#;&|(){}<>!é-=",
    "$(echo run)",
    "`echo run`",
    "$dir",
    "EOF",
    "a",
]
SHELL_TEXT = st.lists(st.sampled_from(SHELL_FRAGMENTS), max_size=6).map("".join)


def run_script(script, args=(), shell_command=SHELLS[0], env=None, **values):
    values = (
        dict.fromkeys(variables.PSEUDO_VARIABLE_NAMES, "")
        | {"args": variables.quote_arguments(args)}
        | values
    )
    argv = shell.build_shell_command(script, values, list(args), ["n1", "[::1]"])
    process = subprocess.run(shell_command + argv[1:], capture_output=True, env=env)
    return process.stdout.decode()


@pytest.mark.parametrize("shell_command", SHELLS, ids=" ".join)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(value=SHELL_TEXT)
def test_value_is_literal_in_every_quoting_context(shell_command, value):
    expected_by_word = {
        "$dir": value,
        "${dir}x": value + "x",
        '"a $dir"': "a " + value,
        '''"it's $dir"''': "it's " + value,
        "'$dir'": "$dir",
        "\\$dir": "$dir",
        '"\\"$dir"': '"' + value,
        "a#$dir": "a#" + value,
        '"$(printf %s. $dir)"': value + ".",
        '"$(printf %s. "$dir")"': value + ".",
        '"`printf %s. $dir`"': value + ".",
        '"$( (:); printf %s. $dir) $dir"': f"{value}. {value}",
        '"$(case a in a) printf %s. $dir;; esac)$dir"': f"{value}.{value}",
        "${unset:-$dir}": value,
        '"${unset:-$dir}"': value,
        "${dir%no such end}": value,
        "$directory$dir": value,
    }
    script = f"# it's a comment\n{PRINT_WORDS} " + " ".join(expected_by_word)
    assert run_script(script, shell_command=shell_command, dir=value).split("\0")[:-1] == list(
        expected_by_word.values()
    )


@pytest.mark.parametrize("shell_command", SHELLS, ids=" ".join)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(value=SHELL_TEXT)
def test_heredoc_is_expanded_unless_its_delimiter_is_quoted(shell_command, value):
    script = (
        "cat <<EOF; cat <<-'END'\nit's \"$dir\" \\$dir\nEOF\n\t$dir ' \n\tEND\n"  # two heredocs
        "printf %s $dir"
    )
    assert (
        run_script(script, shell_command=shell_command, dir=value)
        == f"it's \"{value}\" $dir\n$dir ' \n{value}"
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(exe=SHELL_TEXT, args=st.lists(SHELL_TEXT, max_size=12))
def test_argument_boundaries_are_preserved(exe, args):
    script = f'{PRINT_WORDS} $args / "$args" / $task / \\\n${{task}};{PRINT_WORDS} "$task"'
    task = [exe, *args]
    expected = [*args, "/", *args, "/", *task, "/", *task, *task]
    assert run_script(script, args, exe=exe).split("\0")[:-1] == expected


@settings(derandomize=True, deadline=None, max_examples=30)
@given(args=st.lists(SHELL_TEXT, max_size=4))
def test_args_inside_a_word_are_quoted_for_a_nested_shell(args):
    assert run_script(f'sh -c "{PRINT_WORDS} . $args"', args).split("\0")[1:-1] == args


def test_assigning_task_does_not_execute_its_arguments():
    assert run_script('x=$task; echo "$x"', ["echo", "run"], task="a echo run") == "a echo run\n"


def test_spaced_nodes_expands_to_one_word_per_node():
    script = 'for node in $spaced_nodes; do echo "<$node>"; done'
    assert run_script(script, node="first") == "<n1>\n<[::1]>\n"


def test_environment_variable_with_the_same_name_is_unchanged():
    assert (
        run_script("echo $name; printenv name", env={"name": "env"}, name="pseudo")
        == "pseudo\nenv\n"
    )


@pytest.mark.parametrize("shell_command", SHELLS, ids=" ".join)
def test_arithmetic_accepts_integers_and_executes_no_value(shell_command, tmp_path):
    assert (
        run_script(
            "echo $(( ($np + 1) << 1 )) $dir", shell_command=shell_command, np="3", dir="a  b"
        )
        == "8 a  b\n"
    )
    assert (
        run_script(
            "echo $(($name))", shell_command=shell_command, name=f"a[$(touch {tmp_path}/ran)]"
        )
        == ""
    )
    assert not (tmp_path / "ran").exists()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([*SHELL_FRAGMENTS, "<<", "${", "$(", "$((", "case "])).map("".join))
def test_values_never_appear_in_the_rewritten_script(script):
    values = dict.fromkeys(variables.PSEUDO_VARIABLE_NAMES, "SECRET")
    assert "SECRET" not in shell.build_shell_command(script, values, ["SECRET"], ["SECRET"])[2]


@pytest.mark.parametrize("name", sorted(variables.OVERRIDABLE_NAMES))
def test_newer_name_yields_to_the_hook_and_to_the_environment(name, tmp_path):
    (tmp_path / "site.sh").write_text(f"{name}=sourced")
    values = {name: "pseudo"}
    assert run_script(f'printf %s "${name}"', **values) == "pseudo"
    assert run_script(f'printf %s "${name}"', env={name: "own"}, **values) == "own"
    assert run_script(f"{name}='a b'; printf %s, ${name}", **values) == "a,b,"
    assert run_script(f". {tmp_path}/site.sh; printf %s ${name}", **values) == "sourced"


def test_spaced_lists_are_words_and_never_code():
    script = "printf '<%s>' $spaced_mpi_nodes \"$spaced_mpi_nodes\" $outfile"
    output = run_script(script, spaced_mpi_nodes="a:2 $(b):1", outfile="c d")
    assert output == "<a:2><$(b):1><a:2 $(b):1><c d>"
