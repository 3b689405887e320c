"""Moves, failover and reloads, in the simulated scheduler."""

import pytest

from gridtui.core.plan import SubjobSpec
from gridtui.engine.storage.schema import build_attempt_record, restore_attempt
from gridtui.errors import InvalidInputError
from gridtui.specs.array import ArraySpec
from gridtui.specs.grid import GridSpec, GridStepSpec
from tests.support.core_simulator import CoreSimulator

STEPS = ("load", "sum", "save")


def lose_node_between_steps(**settings):
    """Return a simulator in which data id A has ended its first step on a, which is now down."""
    simulator = CoreSimulator({"a": 1, "b": 1, "c": 1})
    simulator.submit_grid("A,,,a,b", "B,,,c,b", steps=STEPS, **settings)
    simulator.end_attempt("1.load:A")
    simulator.disconnect_node("a")
    simulator.end_attempt("1.load:B")
    return simulator


def get_node_names(simulator, data_id):
    return [simulator.get_subjob(f"1.{step}:{data_id}").node_name for step in STEPS]


def reload_grid(simulator, *lines, **fields):
    spec = GridSpec(**{"placement": "p", "command": ("work",)} | fields)
    plan = simulator.build_plan(spec, "\n".join(["FORMATID=0102", *lines]).encode())
    return simulator.run_operation("rerun", 1, plan=plan)


def test_move_of_a_whole_job_takes_only_the_data_ids_of_the_dead_node():
    simulator = lose_node_between_steps()
    simulator.end_attempt("1.sum:B")
    assert '"gridtui move 1 --from a" uses another node' in simulator.jobs[1].blockage.remedy
    assert simulator.run_operation("move", 1) == ["Job 1: moved 2 subjobs to b."]
    assert simulator.jobs[1].blockage is None
    simulator.finish_all_attempts()
    assert get_node_names(simulator, "A") == ["a", "b", "b"]
    assert get_node_names(simulator, "B") == ["c", "c", "c"]


def test_move_can_be_restricted_to_the_subjobs_own_nodes():
    simulator = lose_node_between_steps()
    with pytest.raises(InvalidInputError, match=r"c is not one of the nodes of 1\.sum:A: a, b"):
        simulator.run_operation("move", "1.A", node_name="c", requires_own_node=True)
    simulator.run_operation("move", "1.A", node_name="b", requires_own_node=True)
    assert simulator.active_subjob_nodes["1.sum:A"] == "b"


def test_move_spreads_a_group_over_its_other_nodes():
    simulator = CoreSimulator({"a": 1, "b": 1, "c": 1})
    simulator.submit_grid("*=a,b,c", *(f"D{index},,,*" for index in range(7)))
    (line,) = simulator.run_operation("move", 1, source_node_name="a")
    assert line == "Job 1: moved 2 subjobs to b, 2 subjobs to c."


def test_unknown_subjob_and_too_small_node_are_rejected():
    simulator = CoreSimulator({"a": 2, "b": 1})
    simulator.submit_task(cpus=2)
    simulator.submit_task(cpus=2)
    simulator.disconnect_node("a")
    with pytest.raises(InvalidInputError, match="give-up"):
        simulator.run_operation("move", 1, node_name="b")
    with pytest.raises(InvalidInputError, match="cannot run on b: it needs 2 slots"):
        simulator.run_operation("move", 2, node_name="b")


def test_failover_moves_a_data_id_whose_node_is_down_between_steps():
    simulator = lose_node_between_steps(failover=True)
    simulator.finish_all_attempts()
    assert get_node_names(simulator, "A") == ["a", "b", "b"]
    assert get_node_names(simulator, "B") == ["c", "c", "c"]
    events = [(event.subject, event.text) for event in simulator.events if event.kind == "failover"]
    assert events == [("1.sum:A", "goes to b, as a cannot be used")]


def test_reload_takes_a_data_id_off_the_node_that_its_line_has_lost():
    simulator = lose_node_between_steps()
    steps = tuple(GridStepSpec(step, (step,)) for step in STEPS)
    lines = reload_grid(simulator, "B,,,c,b", "A,,,b", command=(), steps=steps)
    assert lines == ["Job 1: reloaded.", "  A: nodes a,b -> b"]
    simulator.finish_all_attempts()
    assert get_node_names(simulator, "A") == ["a", "b", "b"]
    assert simulator.launch_order.count("1.sum:B") == 1


def test_reload_cannot_remove_a_running_subjob():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid("A,,,a", "B,,,a")
    with pytest.raises(InvalidInputError, match=r"1\.A is preparing, and the files omit it"):
        reload_grid(simulator, "B,,,a")


def test_reload_names_the_end_program_that_missed_a_new_data_id():
    simulator = CoreSimulator({"a": 1})
    simulator.submit_grid("A,,,a", post="merge")
    simulator.finish_all_attempts()
    lines = reload_grid(simulator, "A,,,a", "B,,,a", post="merge")
    assert lines[0].endswith("run again only if named: 1.end-program")
    assert simulator.active_subjob_nodes == {"1.B": "a"}


def test_reload_keeps_the_placement_of_a_start_program():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_plan(simulator.build_plan(GridSpec(pre="split", command=("old",))))
    specs = SubjobSpec("A", ("a",)), SubjobSpec("B", ("a",))
    simulator.scheduler.handle_placement_printed(simulator.now, job.steps[0], specs)
    for subjob_id, exit_status in [("1.start-program", 0), ("1.A", 0), ("1.B", 1)]:
        simulator.end_attempt(subjob_id, exit_status)
    lines = reload_grid(simulator, placement=None, pre="split", command=("new",))
    assert lines[1:] == ["  step main: command changed"]
    assert simulator.active_subjob_nodes == {"1.B": "a"}


def test_reload_keeps_the_rounds_of_an_array():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_plan(simulator.build_plan(ArraySpec(command=("old",))))
    simulator.scheduler.handle_rounds_announced(simulator.now, job.steps[0], [1, 2])
    simulator.end_attempt(job.subjobs[0].id)
    simulator.end_attempt("1.r1:0", 1)
    simulator.run_operation("rerun", 1, plan=simulator.build_plan(ArraySpec(command=("new",))))
    simulator.finish_all_attempts()
    assert simulator.launch_order[2:] == ["1.r1:0", "1.r2:0", "1.r2:1"]
    assert job.steps_by_name["r2"].plan.command == ("new",)


def test_reload_replaces_the_deadline():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_grid("A,,,a", deadline=10)
    reload_grid(simulator, "A,,,a", settings={"deadline": 100})
    simulator.run_iteration(50)
    assert not job.status.is_overdue
    simulator.run_iteration(50)
    assert job.status.is_overdue


@pytest.mark.parametrize("change", ["reload", "env"])
def test_attempt_with_old_definition_is_stored_as_outdated(change):
    simulator = CoreSimulator({"a": 2})
    simulator.submit_grid("A,,,a", "B,,,a")
    simulator.end_attempt("1.A", exit_status=1)
    subjob, records = simulator.get_subjob("1.B"), {}
    simulator.observe_effects = lambda effects: records.update(
        (item, build_attempt_record(item.live_attempt)) for item in effects.dirty_subjobs
    )
    if change == "reload":
        reload_grid(simulator, "A,,,a", "B,,,a", command=("other",))
    else:
        simulator.run_operation("rerun", 1, env={"NAME": "value"})
    # A batch pool withdraws such an attempt if it has not started, also after a crash.
    assert simulator.scheduler.is_start_blocked(restore_attempt(subjob, records[subjob]))
