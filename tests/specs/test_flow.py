"""The plan that a flow spec builds, and flows in job files."""

import json

import pytest

from gridtui.config.precedence import SettingsResolver
from gridtui.config.schema import Config, ConfigFile
from gridtui.core.plan import OrderPlan, SubjobSpec, ValueTransfer
from gridtui.errors import GridtuiError
from gridtui.specs.job_files import parse_flow_file, parse_job_file, serialize_job_file
from gridtui.specs.planning_context import PlanningContext
from tests.support.flow_examples import EXAMPLE_FLOW, EXAMPLE_FLOW_DEPENDENCIES

GRID_ORDER = {"type": "grid", "pre": "./split.sh", "command": ["load"], "post": "./merge.sh"}
JOB_FILE = b"""
kind = "flow"
notation = "A>B(A:x:y)"
retries = 2

[orders.A]
class = "a.sh"
kv = { day = 2027-01-31, size = 3 }

[orders.B]
class = "b.sh"
retries = 5
"""


def build_plan(spec, warnings=None):
    files = {"/work/in/p.placement": b"FORMATID=0101\nD1,n1\nD2,n2\n", "/work/bad": b"nonsense"}
    resolver = SettingsResolver(
        Config(ConfigFile("user", b""), ConfigFile("site", b"")), {}, "alice"
    )
    report_warning = ([] if warnings is None else warnings).append
    return spec.build_plan(
        PlanningContext(resolver, "/work", lambda path, _: files[path], report_warning)
    )


def build_flow(notation, **orders):
    ids = parse_flow_file(notation.encode(), allow_missing_orders=True).spec.graph.orders
    text = json.dumps({order_id: {"class": "x"} for order_id in ids} | orders)
    return parse_flow_file(notation.encode(), text.encode()).spec


def build_steps_by_name(spec):
    return {step.name: step for step in build_plan(spec).steps}


def test_example_flow_has_one_step_per_order_with_finally_last():
    warnings = []
    job = build_plan(build_flow(EXAMPLE_FLOW, spare={"class": "x"}), warnings)
    assert (job.kind, job.flow_source) == ("flow", EXAMPLE_FLOW)
    assert {
        step.name: "".join(sorted(step.dependency_names)) for step in job.steps
    } == EXAMPLE_FLOW_DEPENDENCIES
    assert [step.is_final for step in job.steps] == [False] * 11 + [True]
    assert "K is named only in a wait" in warnings[0]
    assert "order spare is not in the notation" in warnings[0]


def test_order_step_has_command_values_nodes_and_settings():
    fields = {"type": "jar", "class": "B", "exec": "go", "kv": {"k": "v"}, "node": "n[1-2]"}
    steps = build_steps_by_name(
        build_flow("A>B(A:_result:r)", B=fields | {"np": 3, "time_limit": "2m", "dir": "d"})
    )
    step = steps["B"]
    assert (step.command, step.working_directory) == (("B", "go"), "/work/d")
    assert step.settings.time_limit == 120
    assert step.subjob_specs == (SubjobSpec("B", ("n1", "n2")),)
    assert (step.slot_count, step.is_multi_node) == (3, True)
    assert step.order == OrderPlan("jar", {"k": "v"}, (ValueTransfer("A", "_result", "r"),))
    assert steps["A"].order == OrderPlan("sh", captures_stdout=True)


def test_process_order_defaults_to_main():
    assert build_steps_by_name(build_flow("A", A={"type": "process", "class": "m"}))[
        "A"
    ].command == ("m", "main")


def test_grid_order_is_flattened_and_dependents_wait_for_its_end_program():
    steps = build_steps_by_name(build_flow("A>G>B(G:total:t)", G=GRID_ORDER))
    assert list(steps) == ["A", "G/start-program", "G/main", "G/end-program", "B"]
    assert steps["G/start-program"].dependency_names == ("A",)
    assert steps["G/end-program"].order == OrderPlan()
    assert steps["B"].dependency_names == ("G/end-program",)
    assert steps["B"].order.value_transfers == (ValueTransfer("G/end-program", "total", "t"),)


def test_grid_order_placement_is_relative_to_flow_directory():
    grid = {"type": "grid", "dir": "in", "placement": "in/p.placement", "command": "c"}
    assert [
        subjob.name
        for subjob in build_steps_by_name(build_flow("G", G=grid))["G/main"].subjob_specs
    ] == ["D1", "D2"]
    with pytest.raises(GridtuiError, match="Order G: /work/bad"):
        build_plan(build_flow("G", G=grid | {"placement": "bad"}))


def test_all_steps_of_finally_grid_order_are_final():
    assert [step.is_final for step in build_plan(build_flow("A!G", G=GRID_ORDER)).steps] == [
        False,
        True,
        True,
        True,
    ]


def test_join_step_has_no_subjobs_and_a_reserved_name():
    steps = build_steps_by_name(
        build_flow(">".join(",".join(f"{side}{n}" for n in range(30)) for side in "ab"))
    )
    (join,) = steps["b0"].dependency_names
    assert " " in join
    assert (steps[join].subjob_specs, len(steps[join].dependency_names)) == ((), 30)


def test_job_file_round_trips_and_order_settings_override_job_settings():
    spec, diagnostics = parse_job_file(JOB_FILE)
    assert diagnostics == []
    steps = build_steps_by_name(spec)
    assert steps["A"].order.values == {"day": "2027-01-31", "size": "3"}
    assert [step.settings.retries for step in steps.values()] == [2, 5]
    assert build_steps_by_name(parse_job_file(serialize_job_file(spec))[0]) == steps


@pytest.mark.parametrize(
    ("original", "replacement", "line", "message"),
    [
        (b"A>B", b"A>>B", 3, "at character 3 of the notation: expected an order"),
        (b"A>B", b"A>C>B", 3, 'order "C" is not defined'),
        (b"A>B", b"A>B,#later", 3, "The notation has no comments"),
        (b"retries = 5", b"retrys = 5", 12, 'Did you mean "retries"?'),
    ],
)
def test_job_file_error_has_expected_line(original, replacement, line, message):
    (diagnostic,) = parse_job_file(JOB_FILE.replace(original, replacement))[1]
    assert diagnostic.line == line
    assert message in diagnostic.message


@pytest.mark.parametrize(
    "toml_string",
    [
        '"A>B)"',
        "'A > B)'",
        '"\\u0041\\t>B)"',
        '"""\nA\n  >B)\n"""',
        '"""A\\\n  >B)"""',
        "'''\r\nA\r\n>B)'''",
    ],
)
def test_notation_error_in_job_file_points_into_the_string(toml_string):
    text = f'kind = "flow"\nnotation = {toml_string}\norders.A.class = "a"\norders.B.class = "b"'
    (diagnostic,) = parse_job_file(text.encode())[1]
    assert text.split("\n")[diagnostic.line - 1][diagnostic.column - 1] == ")"
