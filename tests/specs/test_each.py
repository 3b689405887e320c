"""The subjobs and commands that an `each` job builds from its files."""

import shutil
import subprocess

import pytest

from gridtui.client.planner import build_planning_context
from gridtui.errors import GridtuiError
from gridtui.specs.each import MAX_FILES, EachSpec
from gridtui.specs.file_placeholders import expand_file_command
from gridtui.specs.job_files import parse_job_file, serialize_job_file
from tests.support.prerequisites import require_prerequisite

SPECIAL_FILE_NAME = "-a  '\"$(echo b)`echo c`*\\\n."


def build_step(cli_env, **fields):
    context = build_planning_context(cli_env.state_directory, print)._replace(
        check_input_path=lambda _: None
    )
    return EachSpec(**fields).build_plan(context).steps[0]


def run_subjobs(cli_env, step):
    """Run the command of each subjob of `step`, and return all their output."""
    output = ""
    for index, subjob_spec in enumerate(step.subjob_specs):
        arguments, env = expand_file_command(step, subjob_spec, index)
        output += subprocess.check_output(
            arguments, env=cli_env.env | env, text=True, cwd=cli_env.work_directory
        )
    return output


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        (("printf", "%s"), "{}"),
        (("printf", "%s|", "x={}.gz", "{}"), "x={}.gz|{}|"),
        ("printf '%s|' {} \"<{}>\" '\\{}'", "{}|<{}>|\\{}|"),
        (("bash", "-ec", 'printf %s "$(printf %s {})"'), "{}"),
        (("sh", "-c", 'printf %s "$1"', "sh", "{}"), "{}"),
        ("printf %s", "{}"),
        ("# don't\nprintf %s {}", "{}"),
        ("cat <<END\nit's {}\nEND\nprintf %s {}", "it's {}\n{}"),
        ("printf %s ${#} {}", "0{}"),
    ],
)
def test_file_name_is_never_interpreted_by_the_shell(cli_env, command, expected_output):
    step = build_step(cli_env, command=command, files=(SPECIAL_FILE_NAME,))
    assert run_subjobs(cli_env, step) == expected_output.replace("{}", f"./{SPECIAL_FILE_NAME}")


def test_external_file_does_not_overwrite_sent_file(cli_env):
    step = build_step(cli_env, command="x", files=("../x", "x"), settings={"send": ("x",)})
    assert [
        expand_file_command(step, subjob, 0)[1]["GRIDTUI_FILE"] for subjob in step.subjob_specs
    ] == [
        "input/x",
        "x",
    ]


def test_too_many_files_are_rejected(cli_env):
    with pytest.raises(GridtuiError, match="more than 100,000"):
        build_step(cli_env, command="x", files=("x",) * (MAX_FILES + 1))


def test_job_file_round_trips():
    spec = EachSpec(command=("wc",), file_list_path="list", settings={"fetch": ("*.a", "b")})
    assert parse_job_file(serialize_job_file(spec)) == (spec, [])


PLACEHOLDERS = ("{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "out/{/.}-{#}.x")
PATHS = (
    *("a.txt", "d/a.tar.gz", ".bashrc", "d/.rc", "d.x/a", "a.", "./b.c", "/a.b", "d/e/", "d//a.b"),
    *("../x.y", "/", "a b.c d", "{.}{#}.'\"$x", "line\nbreak.txt"),
)


@pytest.mark.parametrize("uses_shell", [False, True])
def test_placeholders_match_gnu_parallel(cli_env, uses_shell):
    parallel = require_prerequisite(shutil.which("parallel"), "GNU parallel")
    script = f"printf '<%s>' {' '.join(PLACEHOLDERS)}"
    expected_output = subprocess.check_output(
        [parallel, "--plain", "--keep-order", "--null", script],
        input="\0".join(PATHS),
        env=cli_env.env | {"PARALLEL_SHELL": "/bin/sh"},
        text=True,
    )
    cli_env.write_file("list", "\0".join(PATHS))
    command = script if uses_shell else ("printf", "<%s>", *PLACEHOLDERS)
    step = build_step(cli_env, command=command, file_list_path=f"{cli_env.work_directory}/list")
    assert run_subjobs(cli_env, step) == expected_output


def test_escaped_placeholder_in_a_script_stays_literal(cli_env):
    script = "printf %s \\{} {}; cat <<'END'\n{}\nEND"
    step = build_step(cli_env, command=script, files=("a;echo b",))
    assert run_subjobs(cli_env, step) == "{}a;echo b{}\n"


def test_name_is_never_put_into_the_code_of_another_interpreter(cli_env):
    fields = {"files": ("a'b",), "settings": {"shell": "python3 -c"}}
    with pytest.raises(GridtuiError, match="cannot be quoted for python3"):
        build_step(cli_env, command="print('{}')", **fields)
    step = build_step(cli_env, command="import sys; print(sys.argv[-1])", **fields)
    assert run_subjobs(cli_env, step) == "a'b\n"


def test_base_name_is_not_parsed_as_an_option(cli_env):
    step = build_step(cli_env, command=("echo", "{/}", "x{/}"), files=("d/-n",))
    assert run_subjobs(cli_env, step) == "./-n x-n\n"


@pytest.mark.parametrize("settings", [{"out": "{.}.log"}, {"fetch": ("{/.}.json",)}])
def test_placeholder_outside_the_command_is_rejected(cli_env, settings):
    with pytest.raises(GridtuiError, match="is replaced only in the command"):
        build_step(cli_env, command="x", files=("x",), settings=settings)


def test_list_expands_home_directory_and_names_the_bad_line(cli_env):
    for name in ("a.txt", "b.txt"):
        cli_env.write_file(name, name)
    cli_env.write_file("list", "~/work/a.txt\r\n\r\nb.txt \r\n")
    cli_env.run_cli("each", "--from", "list", "--", "cp", "{}", "{.}.out")
    assert cli_env.read_lines("a.out") + cli_env.read_lines("b.out") == ["a.txt", "b.txt"]
    cli_env.write_file("list", 'a.txt\n\n"b.txt"\n')
    message = cli_env.run_cli("each", "--from", "list", "--", "cat", expected_exit_code=2).stderr
    assert message.startswith("list:3: ") and "takes no quotes" in message
