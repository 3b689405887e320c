"""A job's launch failures exclude a node for that job. Only a fault of the node drains it."""

import pytest

from gridtui.core.lifecycle.node_health import EXCLUSION_SECONDS
from gridtui.core.reporting.view_builders import build_node_view, list_visible_nodes
from gridtui.runner.shared.protocol import EndReason
from tests.support.core_simulator import CoreSimulator


def submit_group_job(simulator, subjob_count, nodes, **settings):
    lines = (f"D{index},,,*" for index in range(subjob_count))
    return simulator.submit_grid(*lines, f"*={nodes}", **settings)


def get_subjob_on(simulator, node_name):
    return simulator.state.nodes[node_name].attempts[0].subjob.id


def fail_launch(simulator, node_name, end_reason=EndReason.LAUNCH_FAILED):
    simulator.end_attempt(get_subjob_on(simulator, node_name), end_reason=end_reason)


def return_attempt(simulator, node_name, is_node_fault=True):
    attempt = simulator.state.nodes[node_name].attempts[0]
    simulator.scheduler.handle_attempt_returned(
        simulator.now, attempt, "disk is full", is_node_fault=is_node_fault
    )
    simulator.run_iteration()


def get_drain_reason(simulator, node_name):
    return build_node_view(simulator.state, simulator.state.nodes[node_name]).drain_reason


def test_launch_failure_moves_the_subjob_and_excludes_the_node_for_its_job_only():
    simulator = CoreSimulator({"bad": 1, "good": 1})
    job = submit_group_job(simulator, 5, "bad,good")
    fail_launch(simulator, "bad")
    assert simulator.active_subjob_nodes == {"1.D1": "good"}
    assert simulator.explain_state("1.D0") == (
        "every slot on good is in use, and bad is excluded from this job for now: unstartable"
    )
    simulator.submit_task()
    assert simulator.active_subjob_nodes["2"] == "bad"
    simulator.finish_all_attempts()
    assert simulator.get_job_result(job) == ("succeeded", 0)
    assert {subjob.node_name for subjob in job.subjobs} == {"good"}


def test_exclusion_expires_with_backoff_and_a_successful_launch_ends_it():
    simulator = CoreSimulator({"bad": 1, "good": 1})
    job = submit_group_job(simulator, 5, "bad,good")
    for seconds in EXCLUSION_SECONDS[:2]:
        fail_launch(simulator, "bad")
        simulator.run_iteration(seconds - 1)
        assert "1.D0" not in simulator.active_subjob_nodes
        simulator.run_iteration(1)
    simulator.end_attempt("1.D0")
    assert not job.steps[0].launch_faults
    assert sum("is excluded from job 1" in event.text for event in simulator.events) == 1


def test_subjobs_fail_at_once_when_every_node_is_excluded():
    simulator = CoreSimulator(dict.fromkeys("abcd", 1))
    job = submit_group_job(simulator, 20, "a,b,c,d")
    simulator.end_attempt("1.D0")
    while simulator.active_subjob_nodes:
        fail_launch(simulator, next(iter(simulator.active_subjob_nodes.values())))
    assert (job.state_counts["succeeded"], job.state_counts["failed"]) == (1, 19)
    submit_group_job(simulator, 4, "a,b,c,d")
    assert sorted(simulator.active_subjob_nodes.values()) == list("abcd")


def test_subjob_that_starts_nowhere_costs_its_job_no_node():
    simulator = CoreSimulator({"a": 1, "b": 1})
    submit_group_job(simulator, 9, "a,b")
    simulator.end_attempt("1.D0", end_reason=EndReason.LAUNCH_FAILED)
    simulator.end_attempt("1.D1")
    simulator.end_attempt("1.D0", end_reason=EndReason.LAUNCH_FAILED)
    assert simulator.get_subjob("1.D0").state == "failed"
    simulator.end_attempt(get_subjob_on(simulator, "a"))
    assert sorted(simulator.active_subjob_nodes.values()) == ["a", "b"]


def test_task_is_tried_on_three_nodes_at_most():
    simulator = CoreSimulator(dict.fromkeys("abcde", 1))
    job = simulator.submit_task()
    for node_name in "abc":
        fail_launch(simulator, node_name)
    assert simulator.get_job_result(job) == ("failed", 1)


def test_wide_task_does_not_wait_for_a_node_that_is_too_small():
    simulator = CoreSimulator({"large": 2, "small": 1})
    job = simulator.submit_task(cpus=2, retries=1, retry_delay=0)
    for _ in range(2):
        fail_launch(simulator, "large")
    assert simulator.get_job_result(job) == ("failed", 1)


def test_pre_exec_fails_its_subjob_and_three_in_a_row_exclude_the_node():
    simulator = CoreSimulator({"bad": 1, "good": 1})
    job = submit_group_job(simulator, 9, "bad,good")
    for _ in range(2):
        fail_launch(simulator, "bad", EndReason.PRE_EXEC_FAILED)
    simulator.end_attempt(get_subjob_on(simulator, "bad"), exit_status=127)
    for _ in range(3):
        fail_launch(simulator, "bad", EndReason.PRE_EXEC_FAILED)
    assert job.state_counts["failed"] == 6
    assert list(simulator.active_subjob_nodes.values()) == ["good"]
    simulator.drain_node("bad", "")
    assert sorted(simulator.active_subjob_nodes.values()) == ["bad", "good"]


def test_node_fault_drains_the_node_until_an_attempt_starts_there():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_task(notify="mail", node_wait_time=5)
    for seconds in (2, 4):
        return_attempt(simulator, "a")
        assert not simulator.active_subjob_nodes
        simulator.run_iteration(seconds)
        assert get_drain_reason(simulator, "a") == "Drained automatically: disk is full"
        assert job.blockage
    assert simulator.notifications == [(1, "blocked")]
    simulator.end_attempt(1)
    assert not get_drain_reason(simulator, "a")


@pytest.mark.parametrize("operator_reason", ["", "Drained by operator"])
def test_idle_faulty_node_is_probed_and_resumes_unless_an_operator_drained_it(operator_reason):
    simulator = CoreSimulator({"a": 1, "b": 1})
    simulator.submit_task()
    return_attempt(simulator, "a")
    assert simulator.active_subjob_nodes == {"1": "b"}
    if operator_reason:
        simulator.drain_node("a", operator_reason)
    for is_healthy in (False, True):
        assert get_drain_reason(simulator, "a")
        simulator.run_iteration(60)
        node = simulator.probed_nodes.pop()
        simulator.scheduler.handle_node_probed(simulator.now, node, is_healthy=is_healthy)
    assert get_drain_reason(simulator, "a") == operator_reason


def test_full_output_disk_blocks_its_job_and_no_other():
    simulator = CoreSimulator({"a": 1})
    job = simulator.submit_task()
    simulator.submit_task()
    return_attempt(simulator, "a", is_node_fault=False)
    assert simulator.active_subjob_nodes == {"2": "a"} and not get_drain_reason(simulator, "a")
    assert job.blockage.cause == "disk is full"
    simulator.end_attempt(2)
    simulator.run_iteration(2)
    simulator.end_attempt(1)


def test_node_is_listed_only_while_configured_connected_drained_or_needed():
    simulator = CoreSimulator({"configured": 1}, unreachable=["configured", "typo", "drained"])
    simulator.drain_node("drained")
    simulator.submit_grid("A,,,typo", "B,,,configured", "C,,,connected")

    def list_names():
        return {node.name for node in list_visible_nodes(simulator.state)}

    assert list_names() == {"configured", "connected", "drained", "typo"}
    simulator.run_operation("cancel", "1.A", "1.B")
    assert list_names() == {"configured", "connected", "drained"}
