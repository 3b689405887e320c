"""The limit on a job's subjobs also applies to those that its programs define later."""

import pytest
from msgspec import structs

from gridtui.core import job_size
from gridtui.core.plan import SubjobSpec
from gridtui.core.subjob_ranges import count_members
from gridtui.errors import JobTooLargeError
from gridtui.specs.array import ArraySpec
from gridtui.specs.flow import FlowSpec
from gridtui.specs.grid import GridSpec, GridStepSpec
from tests.support.core_simulator import CoreSimulator


@pytest.fixture
def simulator(monkeypatch):
    monkeypatch.setattr(job_size, "MAX_JOB_SUBJOBS", 10)
    return CoreSimulator({"n1": 1})


def test_engine_rejects_a_plan_that_no_client_checked(simulator):
    plan = simulator.build_plan(ArraySpec(command="a", count=10))
    simulator.submit_plan(plan)
    with pytest.raises(JobTooLargeError):
        simulator.submit_plan(
            structs.replace(plan, steps=(structs.replace(plan.steps[0], subjob_count=11),))
        )


def test_printed_placement_counts_once_for_each_step(simulator):
    spec = GridSpec(pre="a", steps=(GridStepSpec(command="b"),) * 3)
    job = simulator.submit_plan(simulator.build_plan(spec))
    specs = tuple(SubjobSpec(name, ("n1",)) for name in "ABCD")
    with pytest.raises(JobTooLargeError):
        simulator.scheduler.handle_placement_printed(simulator.now, job.steps[0], specs)
    simulator.scheduler.handle_placement_printed(simulator.now, job.steps[0], specs[:3])
    assert count_members(job.subjobs) == 10


def test_announced_rounds_count_with_the_rest_of_a_flow(simulator):
    array = {"type": "array", "command": "a"}
    spec = FlowSpec(notation="A,B", orders={"A": array, "B": array | {"count": 5}})
    job = simulator.submit_plan(simulator.build_plan(spec))
    probe = job.steps_by_name["A/probe"]
    with pytest.raises(JobTooLargeError):
        simulator.scheduler.handle_rounds_announced(simulator.now, probe, [2, 3])
    simulator.scheduler.handle_rounds_announced(simulator.now, probe, [2, 2])
    assert count_members(job.subjobs) == 10
