"""Requests for CPUs, memory, GPUs and named resources: placement, explanations and retries."""

import signal
from contextlib import closing
from pathlib import Path

import pytest

from gridtui.core.reporting.failure_groups import build_failure_groups
from gridtui.core.scheduling.queue_heaps import MAX_OVERTAKE_COUNT
from gridtui.core.scheduling.reservations import MAX_SKIPPED_QUEUES
from gridtui.engine.storage.store import Store
from gridtui.errors import InvalidInputError
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.array import ArraySpec
from tests.support.core_simulator import build_config
from tests.support.resource_simulator import GIBIBYTE, NodeSize, ResourceSimulator

OUT_OF_MEMORY = {"end_reason": EndReason.MEMORY_LIMIT_EXCEEDED}


def build_connected_simulator(sizes, **options):
    simulator = ResourceSimulator(sizes, **options)
    for name in sizes:
        simulator.connect_node(name)
    return simulator


def get_gpu_ids(simulator):
    attempts = simulator.state.live_attempts.values()
    return {attempt.subjob.id: ",".join(attempt.gpu_ids) for attempt in attempts}


def test_sweep_uses_every_device_and_leaves_other_slots_to_later_jobs():
    simulator = ResourceSimulator({"cpu": NodeSize(1), "gpu": NodeSize(6, 64, ("0", "1", "2"))})
    simulator.submit_array(5, gpus=1, memory="6G")
    simulator.submit_array(9)
    assert get_gpu_ids(simulator) == {"1.0": "0", "1.1": "1", "1.2": "2"} | dict.fromkeys(
        ["2.0", "2.1", "2.2", "2.3"], ""
    )
    assert simulator.explain_state("1.3") == (
        "it needs 1 GPU; gpu has none free, and 1.0, 1.1, 1.2 hold all"
    )
    simulator.end_attempt("1.1")
    assert get_gpu_ids(simulator)["1.3"] == "1"


def test_reservation_keeps_only_what_the_request_needs():
    simulator = build_connected_simulator({"node2": NodeSize(4, 10)})
    simulator.submit_grid("a,,,node2", memory="7G")
    simulator.submit_task(memory="9G")
    assert simulator.explain_state(2) == "it needs 9G; node2 has 3G free, and 1.a holds the rest"
    simulator.submit_array(3, memory="2G")
    assert list(simulator.active_subjob_nodes) == ["1.a", "3.0"]

    simulator.end_attempt("1.a")
    simulator.submit_array(3)
    assert list(simulator.active_subjob_nodes) == ["3.0", "4.0", "4.1"]
    assert "reserved for an earlier subjob" in simulator.explain_state("3.1")
    simulator.end_attempt("3.0")
    assert "2" in simulator.active_subjob_nodes


def test_cancelling_a_waiting_request_frees_its_reservation():
    simulator = build_connected_simulator({"a": NodeSize(4, 10)})
    simulator.submit_task(memory="7G")
    simulator.submit_task(memory="9G")
    simulator.submit_array(2, memory="2G")
    simulator.end_attempt(1)
    simulator.run_operation("cancel", 2)
    assert list(simulator.active_subjob_nodes) == ["3.0", "3.1"]


def test_gap_is_filled_behind_many_requests_that_do_not_fit():
    simulator = build_connected_simulator({"a": NodeSize(4, 64, ("0",))})
    simulator.submit_task(memory="60G", gpus=1)
    for size in range(5, 5 + 2 * MAX_SKIPPED_QUEUES):
        simulator.submit_task(memory=f"{size}G")
    simulator.submit_task(gpus=1)
    simulator.submit_task(cpus=4)
    larger, smaller = simulator.submit_task(memory="4G"), simulator.submit_task(memory="1G")
    assert list(simulator.active_subjob_nodes) == ["1", str(larger.id)]
    simulator.end_attempt(larger.id)
    assert list(simulator.active_subjob_nodes) == ["1", str(smaller.id)]


def submit_blocked_requests(simulator, count):
    """Occupy the only GPU, and queue `count` distinct requests for it."""
    for size in range(1, 2 + count if count else 0):
        simulator.submit_task(gpus=1, memory=f"{size}M")


def end_oldest_attempt(simulator, job):
    simulator.end_attempt(next(subjob.id for subjob in job.subjobs if subjob.live_attempt))


@pytest.mark.parametrize("blocked_count", [MAX_SKIPPED_QUEUES, 5 * MAX_SKIPPED_QUEUES])
def test_request_behind_many_blocked_requests_is_not_starved(blocked_count):
    simulator = build_connected_simulator({"a": NodeSize(4, 64, ("0",))})
    submit_blocked_requests(simulator, blocked_count)
    array = simulator.submit_array(50, priority=1)
    (subjob,) = simulator.submit_task(cpus=3).subjobs
    for _ in range(9):
        if not subjob.live_attempt:
            end_oldest_attempt(simulator, array)
    assert subjob.live_attempt


@pytest.mark.parametrize("blocked_count", [0, 2 * MAX_SKIPPED_QUEUES])
def test_one_slot_with_one_named_resource_is_not_starved(blocked_count):
    sizes = {"a": NodeSize(2 if blocked_count else 1, 64, ("0",)), "b": NodeSize(1)}
    simulator = build_connected_simulator(sizes)
    submit_blocked_requests(simulator, blocked_count)
    slot_job = simulator.submit_grid(*(f"s{index},,,a" for index in range(20)), priority=1)
    resource_job = simulator.submit_grid(*(f"r{index},,db,b" for index in range(20)), priority=1)
    (subjob,) = simulator.submit_grid("x,,db,a").subjobs
    slot_explanations = set()
    # The slot and the resource are never released at the same time.
    for job in [slot_job, resource_job] * (MAX_OVERTAKE_COUNT + 3):
        if not subjob.live_attempt and any(other.live_attempt for other in job.subjobs):
            end_oldest_attempt(simulator, job)
            slot_explanations.add(simulator.explain_state(slot_job.subjobs[-1].id))
    assert subjob.live_attempt
    assert "the free slots on a are reserved for an earlier subjob" in slot_explanations


def test_devices_are_reserved_on_every_node_of_their_host():
    gpu_ids = ("GPU-1", "GPU-2")
    simulator = build_connected_simulator(
        {"a": NodeSize(4, 8, gpu_ids), "b": NodeSize(4, 8, gpu_ids)}
    )
    array = simulator.submit_grid(*(f"s{index},,,b" for index in range(20)), gpus=1, priority=1)
    (subjob,) = simulator.submit_grid("x,,,a", gpus=2).subjobs
    for _ in range(4):
        if not subjob.live_attempt:
            end_oldest_attempt(simulator, array)
    assert subjob.live_attempt


def test_no_slot_is_reserved_while_earlier_subjobs_hold_the_named_resource():
    simulator = build_connected_simulator({"a": NodeSize(1), "b": NodeSize(1)})
    slot_job = simulator.submit_grid(*(f"s{index},,,a" for index in range(9)), priority=1)
    simulator.submit_grid("x,,db,a", memory="1G")
    resource_job = simulator.submit_grid(*(f"r{index},,db,b" for index in range(9)), priority=1)
    end_oldest_attempt(simulator, resource_job)
    simulator.run_operation("priority", resource_job.id, priority=99)
    for job in [slot_job, resource_job] * 4:
        end_oldest_attempt(simulator, job)
        assert sorted(simulator.active_subjob_nodes.values()) == ["a", "b"]


def test_ranks_are_whole_and_take_their_share_of_memory():
    simulator = build_connected_simulator({"a": NodeSize(5), "b": NodeSize(8, 3), "c": NodeSize(8)})
    attempt = simulator.submit_task(np=4, cpus=2, memory="8G").subjobs[0].live_attempt
    assert attempt.slot_allocations == (("a", 4), ("b", 2), ("c", 2))
    assert [simulator.state.nodes[name].used_memory_bytes / GIBIBYTE for name in "abc"] == [4, 2, 2]


@pytest.mark.parametrize(
    ("request_settings", "cause"),
    [
        ({"memory": "65G"}, "it needs 65G of memory, and no node has more than 64G"),
        ({"memory": "65540M"}, "it needs 64.004G of memory, and no node has more than 64G"),
        ({"gpus": 3}, "it needs 3 GPUs, and no node has more than 2"),
        ({"cpus": 9}, "it needs 9 slots, and no node has more than 8"),
        ({"gpus": 1, "memory": "9G"}, "it needs 1 slot, 9G and 1 GPU, and no node has all of that"),
        ({"np": 3, "gpus": 1}, "it needs 3 slots and 1 GPU, and no node has all of that"),
        ({"np": 2, "cpus": 5}, "its nodes cannot hold 2 ranks of 5 slots each"),
    ],
)
def test_oversized_request_is_skipped_once_sizes_are_known_and_then_rejected(
    request_settings, cause
):
    simulator = ResourceSimulator({"a": NodeSize(8, 64), "b": NodeSize(2, 8, ("0", "1"))})
    (subjob,) = simulator.submit_task(**request_settings).subjobs
    assert (subjob.state, subjob.reason) == ("skipped", cause)
    with pytest.raises(InvalidInputError, match=f"can never start: {cause}"):
        simulator.submit_task(**request_settings)


def test_placement_passes_over_nodes_that_are_too_small():
    simulator = build_connected_simulator({"a": NodeSize(2), "b": NodeSize(2, 8, ("0",))})
    job = simulator.submit_grid("x,,,a,b", "y,,,a", gpus=1)
    assert simulator.active_subjob_nodes == {"1.x": "b"}
    assert job.subjobs[1].reason == "it needs 1 GPU, and none of its nodes has one"


def test_rerun_applies_a_new_request_and_rejects_an_oversized_one():
    simulator = build_connected_simulator({"a": NodeSize(8, 8)})
    (subjob,) = simulator.submit_task(np=2).subjobs
    simulator.end_attempt(1, exit_status=1)
    with pytest.raises(InvalidInputError, match="1 cannot run: it needs 9G of memory"):
        simulator.run_operation("rerun", 1, settings={"memory": "9G"})
    simulator.run_operation("rerun", 1, settings={"cpus": 3})
    assert subjob.live_attempt.slot_allocations == (("a", 6),)


def test_named_resources_are_counted_and_a_large_count_is_not_starved():
    simulator = build_connected_simulator({"a": NodeSize(8)}, resources={"licence": 3})
    with pytest.raises(
        InvalidInputError, match=r"4 of resource licence, and \[resources\] gives 3"
    ):
        simulator.submit_task(resources=("licence=4",))
    simulator.submit_task(resources=("licence=2",))
    simulator.submit_task(resources=("licence=3",))
    assert simulator.explain_state(2) == (
        "it needs 3 of resource licence, which has 1 free, and 1 holds the rest"
    )
    simulator.submit_array(3, resources=("licence",))
    simulator.end_attempt(1)
    assert list(simulator.active_subjob_nodes) == ["3.0"]
    simulator.end_attempt("3.0")
    assert list(simulator.active_subjob_nodes) == ["2"]


def test_unknown_subjob_keeps_its_device_across_a_restart():
    sizes = {"a": NodeSize(4, 8, ("GPU-1", "GPU-2")), "alias": NodeSize(4, 8, ("GPU-1", "GPU-2"))}
    with closing(Store(Path(":memory:"))) as store:
        simulator = build_connected_simulator(sizes, store=store)
        simulator.submit_task(gpus=1, memory="6G")
        simulator.disconnect_node("a")
        simulator.restart_engine()
        simulator.submit_array(2, gpus=1)
        assert simulator.get_subjob(1).state == "unknown"
        assert get_gpu_ids(simulator) == {"1": "GPU-1", "2.0": "GPU-2"}
        assert simulator.state.nodes["a"].used_memory_bytes == 6 * GIBIBYTE


def test_declaring_indexes_does_not_give_out_a_device_that_is_held_under_its_uuid():
    simulator = build_connected_simulator({"a": NodeSize(4, 8, ("GPU-1", "GPU-2"))})
    simulator.submit_task(gpus=1)
    tables = {"defaults": {"queue": "main"}, "queues": {"main": {"nodes": ["a"]}}}
    config = build_config(tables | {"nodes": {"a": {"gpus": 2}}})
    simulator.scheduler.handle_config_changed(simulator.now, config)
    simulator.submit_array(2, gpus=1)
    assert get_gpu_ids(simulator) == {"1": "GPU-1"}
    simulator.end_attempt(1)
    assert get_gpu_ids(simulator) == {"2.0": "0", "2.1": "1"}


def test_slow_or_failed_discovery_affects_only_requests_for_gpus():
    simulator = ResourceSimulator({"a": NodeSize(2, 8, None)})
    (subjob,) = simulator.submit_task(gpus=1).subjobs
    simulator.submit_task(memory="1G")
    assert list(simulator.active_subjob_nodes) == ["2"]
    assert simulator.explain_state(1) == "it needs 1 GPU; a is listing its devices"

    node = simulator.state.nodes["a"]
    simulator.scheduler.handle_gpus_discovered(simulator.now, node, (), "no driver")
    assert simulator.explain_state(1) == "it needs 1 GPU; a cannot list its devices: no driver"
    simulator.run_iteration(61)
    assert (subjob.state, subjob.reason) == ("skipped", "a cannot list its GPUs: no driver")

    simulator.submit_task(gpus=1)
    simulator.scheduler.handle_gpus_discovered(simulator.now, node, ("0",))
    simulator.run_iteration()
    assert get_gpu_ids(simulator)["3"] == "0"


def test_retry_grows_memory_up_to_the_largest_node_and_survives_a_restart():
    with closing(Store(Path(":memory:"))) as store:
        sizes = {"small": NodeSize(1, 4), "large": NodeSize(1, 10)}
        simulator = build_connected_simulator(sizes, store=store)
        simulator.submit_task(memory="3G", retries=4, retry_growth=2)
        for outcome in (OUT_OF_MEMORY, {"exit_status": 1}, OUT_OF_MEMORY, OUT_OF_MEMORY):
            simulator.end_attempt(1, **outcome)
            simulator.restart_engine()
            simulator.run_iteration(5)
    attempts = simulator.launched_attempts
    assert [attempt.memory_bytes / GIBIBYTE for attempt in attempts] == [3, 6, 6, 10, 10]
    assert [attempt.node_name for attempt in attempts] == ["small", *["large"] * 4]


def test_retry_grows_only_the_limit_that_was_exceeded_and_a_rerun_resets_it():
    simulator = build_connected_simulator({"a": NodeSize(1)})
    job = simulator.submit_task(memory="1G", time_limit=60, retries=2, retry_growth=1.5)
    (subjob,) = job.subjobs
    simulator.end_attempt(1, end_reason=EndReason.TIMED_OUT)
    assert subjob.reason == "retry 1 with 1m30s after timed_out"
    simulator.run_iteration(5)
    # This is how a batch job's cgroup ends a subjob.
    simulator.end_attempt(1, 137, signal_number=signal.SIGKILL, peak_memory_bytes=GIBIBYTE)
    plan = subjob.effective_plan
    assert (plan.memory_bytes, plan.settings.time_limit) == (1.5 * GIBIBYTE, 90)
    simulator.run_iteration(5)
    simulator.end_attempt(1, exit_status=1)
    simulator.run_operation("rerun", 1)
    assert subjob.effective_plan is subjob.step.plan


def test_failures_that_differ_only_in_measured_memory_form_one_group():
    simulator = build_connected_simulator({"a": NodeSize(4)})
    job = simulator.submit_array(4, memory="8G")
    for index in range(2):
        message = f"Memory limit exceeded: used 9.{index + 1}G of 8G"
        simulator.end_attempt(f"1.{index}", **OUT_OF_MEMORY, end_message=message)
        assert (build_failure_groups(simulator.state, job)[0].reason == message) == (index == 0)
    for index in range(2, 4):
        simulator.end_attempt(f"1.{index}", 137, peak_memory_bytes=index * GIBIBYTE)
    assert [
        (group.reason, group.subjob_count) for group in build_failure_groups(simulator.state, job)
    ] == [
        ("Memory limit exceeded: used more than 8G", 2),
        ("exit status 137, which means SIGKILL, usually for lack of memory", 2),
    ]


def test_grown_time_limit_stops_at_the_wall_time():
    simulator = ResourceSimulator({}, queues={"main": {"scheduler": "slurm"}})
    settings = {"time_limit": 400, "retries": 1, "retry_growth": 2}
    spec = ArraySpec(command=("work",), count=1, walltime="10m", settings=settings)
    (subjob,) = simulator.submit_plan(simulator.build_plan(spec)).subjobs
    simulator.end_attempt(subjob.id, end_reason=EndReason.TIMED_OUT)
    assert subjob.effective_plan.settings.time_limit == 600


def test_job_is_blocked_if_the_subjob_that_waits_for_it_holds_its_device():
    simulator = build_connected_simulator({"a": NodeSize(1, 8, ("0",))})
    lender = simulator.submit_task(gpus=1).subjobs[0].live_attempt
    job = simulator.submit_task(gpus=1)
    simulator.scheduler.handle_wait_started(simulator.now, lender, job)
    simulator.run_iteration()
    assert simulator.explain_state(2).startswith("1 holds 1 GPU on a, and waits for this job.")
