"""The subjobs and commands that a sweep builds from its values."""

import csv
import io
import os
import random
import subprocess

import pytest

from gridtui.client.planner import build_planning_context
from gridtui.console.screens.jobs.subjob_model import SubjobTableModel
from gridtui.console.screens.submit.form import JobForm
from gridtui.core.reporting.views import SubjobView
from gridtui.errors import GridtuiError
from gridtui.formats.parameters import parse_csv_table
from gridtui.specs.job_files import parse_job_file
from gridtui.specs.parameter_placeholders import expand_parameter_command
from gridtui.specs.sweep import SweepSpec
from gridtui.state_directory import StateDirectory

SPECIAL_VALUE = "-a  '\"$(touch ran)`touch ran`;*\\\n{x}\udcff."


@pytest.fixture
def build_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state_directory = StateDirectory(*(tmp_path / name for name in ("state", "user", "site")))
    context = build_planning_context(state_directory, print)
    return lambda spec: spec.build_plan(context).steps[0]


def run_first_subjob(step):
    arguments, env = expand_parameter_command(step, step.subjob_specs[0])
    return os.fsdecode(subprocess.check_output(arguments, env=os.environ | env))


@pytest.mark.parametrize("shell", ["sh", "bash", "{shell}"])
@pytest.mark.parametrize(
    "script",
    [
        "printf %s {x}",
        ": '(('; printf %s {x}",
        "((printf %s {x}) | cat)",
        "printf %s '{x}'",
        'printf %s "{x}"',
        'printf %s "$(printf %s {x})"',
        "printf %s \"$(printf %s '{x}')\"",
        'printf %s "$(printf %s "{x}")"',
        'y={x}; printf %s "${y}" # {x}',
        'case {x} in {x}) printf %s "$GRIDTUI_PARAM_x";; esac',
        "head -c -1 <<END\n{x}\nEND",
        "head -c -1 <<END\n$(printf %s {x})\nEND",
        "head -c -1 <<END\n`printf %s '{x}'`\nEND",
        ": <<END-1\n'\nEND-1\nprintf %s {x}",
        "n=1; : $((1 << n))\nprintf %s {x}",
        'printf %s "`printf %s {x}`"',
        'printf %s "$(case a in a) printf %s {x};; esac)"',
        'printf %s "${unset:-{x}}"',
    ],
)
def test_value_arrives_unchanged_in_each_quoting_context(build_step, shell, script):
    params = {"x": [SPECIAL_VALUE], "shell": "sh"}
    step = build_step(SweepSpec(command=(shell, "-c", script), params=params))
    assert run_first_subjob(step) == SPECIAL_VALUE
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    "prefix",
    [
        "bash -ce",
        "bash -Eeuc",
        "bash -c --",
        "bash -c -e",
        "bash --norc -euo pipefail +x -c",
        "bash -c -O extglob",
        "nice {shell} -c",
        "/bin/{shell} -c",
    ],
)
def test_script_is_found_after_any_shell_options(build_step, prefix):
    params = {"x": [SPECIAL_VALUE], "shell": "sh"}
    step = build_step(SweepSpec(command=(*prefix.split(), "printf %s {x}"), params=params))
    assert run_first_subjob(step) == SPECIAL_VALUE


def test_option_of_script_file_is_not_a_script(tmp_path, build_step):
    (tmp_path / "train.sh").write_text('printf %s "$2"')
    spec = SweepSpec(command=("sh", "train.sh", "-c", "{x}"), params={"x": [SPECIAL_VALUE]})
    assert run_first_subjob(build_step(spec)) == SPECIAL_VALUE


def test_value_arrives_unchanged_in_ansi_c_quotes(build_step):
    script = r"printf %s $'\'{x}\t' {x}"
    step = build_step(SweepSpec(command=("bash", "-c", script), params={"x": [SPECIAL_VALUE]}))
    assert run_first_subjob(step) == f"'{SPECIAL_VALUE}\t{SPECIAL_VALUE}"


@pytest.mark.parametrize(
    "script",
    ["[[ {x} -gt 1 ]]", "n={x}; echo $((n))", "echo ${a[{x}]}", "echo ${PWD:{x}}", "let n={x}"],
)
def test_value_that_bash_would_evaluate_is_rejected(build_step, script):
    command = ("bash", "-c", script)
    build_step(SweepSpec(command=command, params={"x": ["2"]}))
    with pytest.raises(GridtuiError, match="could run the value"):
        build_step(SweepSpec(command=command, params={"x": ["a[$(touch ran)]"]}))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('n=a; echo ${n} $(({n} * (1 + {n}))) "$(({n}))"', "a 12 3\n"),
        ("echo a | awk '{print}'; cat <<'END'\n{n}\nEND", "a\n{n}\n"),
        (("echo", "{{n}}", "${n}", "{}"), "{3} ${n} {}\n"),
    ],
)
def test_other_braces_and_arithmetic(build_step, command, expected):
    spec = SweepSpec(command=command, params={"n": "3", "point": "1"})
    assert run_first_subjob(build_step(spec)) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("0.10,../a", "0.10 ../a"),
        ("0..25..10,2..-1..3", "0 10 20 2 -1"),
        ("08..10", "08 09 10"),
        ("a,a,a#2", "a a#2 a#2#2"),
        (["1..2", "a\nb"], "1..2 a\\nb"),
    ],
)
def test_subjobs_are_named_by_their_values(build_step, values, expected):
    step = build_step(SweepSpec(command=("true",), params={"n": values}))
    assert [spec.name for spec in step.subjob_specs] == [f"n={text}" for text in expected.split()]


@pytest.mark.parametrize(
    ("fields", "table", "expected"),
    [
        ({}, "a,b\n1,2\n\n3\n", "t.csv:4: the row has 1 field, and the header 2"),
        ({}, "a,b,a\n1,2,3\n", 't.csv:1: column 3 repeats the name "a" of column 1'),
        ({}, 'a\n1\n"2\n3\n', "t.csv:3: the row is not valid CSV"),
        ({}, "a,\n1,2\n", "t.csv:2: column 2 has a value, but no name"),
        ({}, "a\n", "at least one row"),
        ({}, "PK\x03\x04", "workbook"),
        ({"params": {"a": "1"}}, "a\n1\n", "would both set GRIDTUI_PARAM_a"),
        ({"params": {"n": "1,,2"}}, "a\n1\n", "Parameter n: value 2 is empty"),
        ({"params": {"n": "0.1..0.5"}}, "a\n1\n", "not a range of integers"),
        ({"params": {"n": "1..2000", "m": "1..2000"}}, "a\n1\n", "2,000 (n) x 2,000 (m)"),
        ({"command": ("echo", "{sead}")}, "seed\n1\n", "{sead} in word 2"),
        ({"command": ("echo", "{seed}")}, "seed1,seed2\n1,2\n", "{seed} in word 2"),
        ({"command": "echo $(({a}))"}, "a\nx[$(touch ran)]\n", "is not a number"),
        ({"command": "({a})", "settings": {"shell": "python3 -c"}}, "a\n1\n", "GRIDTUI_PARAM_a"),
        ({"env": {"THREADS": "{a}"}}, "a\n1\n", "start the command with: env THREADS={a}"),
        ({"settings": {"out": "{a}.out"}}, "a\n1\n", "replaced only in the command"),
    ],
)
def test_bad_input_is_named_with_its_position(tmp_path, build_step, fields, table, expected):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(GridtuiError) as error:
        build_step(SweepSpec(**{"command": ("true",), "csv_path": "t.csv"} | fields))
    assert expected in str(error.value)


def test_placeholder_of_gnu_parallel_gets_warning(build_step, capsys):
    build_step(SweepSpec(command=("find", "{n}", "-exec", "ls", "{}", "+"), params={"n": "1"}))
    assert not capsys.readouterr().out
    build_step(SweepSpec(command=("echo", "{}"), params={"n": "1"}))
    assert "To pass a value, write {n}." in capsys.readouterr().out


def test_csv_round_trips_in_every_spreadsheet_dialect():
    generator = random.Random(1)
    for _ in range(300):
        rows = [
            tuple("x" + "".join(generator.choices(' é,;\t"\r\n', k=3)) for _ in range(2))
            for _ in range(3)
        ]
        buffer = io.StringIO()
        writer = csv.writer(
            buffer,
            delimiter=generator.choice(",;\t"),
            quoting=generator.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        )
        writer.writerows((*row, "") for row in [("a", "b c"), *rows, ("", "")])
        data = buffer.getvalue().encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert parse_csv_table(data, 10) == (("a", "b c"), rows)


def test_form_builds_sweep_that_its_job_file_repeats(tmp_path, build_step):
    (tmp_path / "seeds").write_text("1\r\n\r\n2\r\n")
    form = JobForm(command="echo {lr} {seed}", extra_settings="param=lr=0.10 param=seed=@seeds")
    saved_spec, _ = parse_job_file(form.to_job_file("/job.toml"))
    for spec in (form.to_spec(), saved_spec):
        names = [subjob.name for subjob in build_step(spec).subjob_specs]
        assert names == ["lr=0.10,seed=1", "lr=0.10,seed=2"]


def test_parameters_are_filter_fields():
    model = SubjobTableModel()
    model.update_rows(
        SubjobView(0, index, "", "", "queued", "", *[None] * 7, parameters=parameters)
        for index, parameters in enumerate([{"a-b": "1", "name": "x"}, {"a-b": "10", "name": "y"}])
    )
    assert list(model.parameter_names) == ["a-b", "name"]
    for query, expected_index in [("a_b:1", 0), ("param_name:y", 1)]:
        assert [row.index for row in model.find_matching_rows([0], query)] == [expected_index]
