"""Job files, overrides of their fields, and the location label of a plan."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.config.schema import ConfigFile
from gridtui.core.reporting import view_builders
from gridtui.specs.flow import FlowSpec
from gridtui.specs.grid import GridSpec, GridStepSpec
from gridtui.specs.job_files import parse_job_file, serialize_job_file
from gridtui.specs.task import TaskSpec
from tests.support.core_simulator import CoreSimulator

GRID_ORDER = {"type": "grid", "placement": "p", "command": "true"}


@pytest.mark.parametrize(
    ("spec", "queue"),
    [
        (TaskSpec(command="true"), "main"),
        (TaskSpec(command="true", local=True), "local"),
        (TaskSpec(command="true", nodes=("a", "n[1-4]")), "a,n[1-4]"),
        (TaskSpec(command="true", scheduler="slurm"), "slurm"),
        (GridSpec(command="true", pre="list"), "placement"),
        (GridSpec(command="true", placement="p"), "placement"),
        (FlowSpec(notation="a", orders={"a": {"class": "a", "node": "n7"}}), "n7"),
        (FlowSpec(notation="a>b", orders={"a": {"class": "a"}, "b": GRID_ORDER}), "mixed"),
        (GridSpec(command="true", pre="list", settings={"queue": "site"}), "site"),
    ],
)
def test_job_view_shows_location_label(spec, queue):
    queues = {"main": {"nodes": ["n1"]}, "site": {"scheduler": "sge"}}
    simulator = CoreSimulator({"n1": 1}, queues=queues)
    job = simulator.submit_plan(simulator.build_plan(spec, b"FORMATID=0101\nA,n1"))
    assert view_builders.build_job_view(simulator.state, job).queue == queue


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("kind = 'gird'", 1, 'Did you mean "grid"'),
        ("kind = 'grid'\ncommand = 'x'", None, "a placement or a start program"),
        (
            "kind = 'grid'\npre = 'x'\n[[steps]]\ncommand = 'x'\n[[steps]]\ncomand = 'y'",
            6,
            "steps[2]",
        ),
        ("kind = 'grid'\npre = 'x'\n[[steps]]\ncommand = 'x'\ndeadline = 5", 5, "whole job"),
        ("kind = 'task'\ncommand = [[1]]", 2, "expected a string"),
        ("kind = 'task'\ncommand = 'x'\nenv = {'A=B' = 'c'}", 3, "variable"),
        ('kind = "task"\ncommand = ["a\\u0000b"]', 2, "NUL"),
    ],
)
def test_job_file_error_has_expected_line_and_message(text, line, message):
    spec, (diagnostic,) = parse_job_file(text.encode())
    assert spec is None and diagnostic.line == line and message in diagnostic.message


def test_job_file_round_trips_and_step_settings_override_job_settings():
    steps = (GridStepSpec("a", ("x", "y z"), settings={"retries": 3}), GridStepSpec("b", "x | y"))
    spec = GridSpec(pre="split", steps=steps, settings={"retries": 1, "out": None})
    assert parse_job_file(serialize_job_file(spec)) == (spec, [])
    plan = CoreSimulator({"a": 1}).build_plan(spec)
    assert [step.settings.retries for step in plan.steps[:3]] == [0, 3, 1]


TOML_KEYS = st.sampled_from(
    [
        "kind",
        "steps",
        "command",
        "pre",
        "nodes",
        "queues",
        "defaults",
        "env",
        "name",
        "retries",
        "a",
    ]
)
TOML_VALUES = st.recursive(
    st.sampled_from(
        ["'grid'", "'task'", "''", "1", "-1", "1.5", "nan", "true", "1979-05-27", "'n['"]
    ),
    lambda children: (
        st.lists(children, max_size=2).map(lambda items: f"[{','.join(items)}]")
        | st.dictionaries(TOML_KEYS, children, max_size=3).map(
            lambda table: "{" + ",".join(f"{key}={value}" for key, value in table.items()) + "}"
        )
    ),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(TOML_KEYS, TOML_VALUES, max_size=5))
def test_arbitrary_toml_yields_spec_or_diagnostics(table):
    data = "".join(
        f"{key} = {value}\n" for key, value in ({"kind": "'grid'"} | table).items()
    ).encode()
    spec, diagnostics = parse_job_file(data)
    assert (spec is None) == bool(diagnostics)
    for diagnostic in diagnostics + ConfigFile("c.toml", data).diagnostics:
        assert diagnostic.line is None or 1 <= diagnostic.line <= data.count(b"\n")


def test_overrides_replace_job_file_fields_and_location():
    spec = TaskSpec(nodes="n1", np=4, env={"A": "1", "B": "1"}, settings={"retries": 1})
    assert spec.apply_overrides(np=1, env={"B": "2"}, local=False) == TaskSpec(
        nodes="n1", env={"A": "1", "B": "2"}, settings={"retries": 1}
    )
    overridden = spec.apply_overrides(settings={"queue": "main"})
    assert (overridden.nodes, overridden.settings) == ((), {"retries": 1, "queue": "main"})
    assert spec.apply_overrides(local=True).nodes == ()


@pytest.mark.parametrize(
    ("spec", "is_conflict"),
    [
        (GridSpec(), False),
        (GridSpec(placement="p", pre="x", command="x", steps=(GridStepSpec(command="x"),)), True),
    ],
)
def test_grid_errors_distinguish_missing_from_conflicting_keys(spec, is_conflict):
    assert ["not both" in message for _, message in spec.find_errors()] == [is_conflict] * 2
