"""The subjobs of a `nodes` job, which take no slot."""

import pytest

from gridtui.errors import InvalidInputError
from gridtui.specs.nodes import NodesSpec
from tests.support.core_simulator import CoreSimulator


def submit_nodes_job(simulator, **settings):
    return simulator.submit_plan(simulator.build_plan(NodesSpec(command="w", settings=settings)))


def test_they_run_on_full_and_drained_nodes_and_delay_no_other_job():
    simulator = CoreSimulator({"a": 1, "b": 1, "c": 1}, unreachable=["c"])
    simulator.drain_node("b")
    simulator.submit_task()
    job = submit_nodes_job(simulator)
    assert simulator.active_subjob_nodes == {"1": "a", "2.a": "a", "2.b": "b"}
    assert simulator.get_subjob("2.c").reason == "unreachable: connection refused"
    simulator.submit_task()
    simulator.end_attempt("1")
    assert simulator.active_subjob_nodes == {"3": "a", "2.a": "a", "2.b": "b"}
    simulator.finish_all_attempts()
    assert simulator.get_job_result(job) == ("failed", 1)
    simulator.connect_node("c")
    simulator.run_operation("rerun", job.id, settings={"memory": "1G"})
    assert simulator.active_subjob_nodes == {"2.c": "c"}
    simulator.finish_all_attempts()
    assert simulator.get_job_result(job) == ("succeeded", 0)
    assert not simulator.state.ready_queues.slotless_queues


def test_max_running_applies_and_a_silent_node_is_skipped():
    simulator = CoreSimulator({"a": 1, "b": 1, "c": 1}, slow=["c"])
    job = submit_nodes_job(simulator, max_running=1)
    assert simulator.active_subjob_nodes == {"1.a": "a"}
    simulator.finish_all_attempts()
    simulator.run_iteration(61)
    expected = {"1.a": "succeeded", "1.b": "succeeded", "1.c": "skipped"}
    assert simulator.get_subjob_states(job) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"scheduler": "slurm"}, "slurm chooses"), ({"settings": {"gpus": 1}}, "remove gpus")],
)
def test_batch_queues_and_resource_requests_are_rejected(fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        CoreSimulator({"a": 1}).build_plan(NodesSpec(command="w", **fields))
