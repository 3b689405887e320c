"""Slots, memory, GPUs and named resources under random requests, node losses and restarts."""

import contextlib
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.core.reporting import explanations
from gridtui.core.scheduling.capacity import allocate_slots, list_usable_nodes
from gridtui.core.states import SubjobState
from gridtui.engine.storage.store import Store
from gridtui.errors import GridtuiError
from gridtui.runner.shared.protocol import EndReason
from tests.support.resource_simulator import GIBIBYTE, NodeSize, ResourceSimulator

# Nodes c and d share a host, and so two devices. The indexes of a and b name different devices.
SIZES = {
    "a": NodeSize(4, 16, ("0", "1")),
    "b": NodeSize(8, 8, ("0",)),
    "c": NodeSize(6, 32, ("GPU-1", "GPU-2", "MIG-3")),
    "d": NodeSize(2, 4, ("GPU-1", "GPU-2")),
    "e": NodeSize(3, 12),
}
RESOURCE_CAPACITIES = {"db": 1, "licence": 3}
MAX_ATTEMPT_TICKS = 6
random_examples = given(st.randoms(use_true_random=True))
quick_settings = settings(max_examples=30, deadline=None, derandomize=True, database=None)


class CheckingSimulator(ResourceSimulator):
    """Keeps its own record of what was launched, which a restart of the engine does not change."""

    def __init__(self, store=None, sizes=SIZES):
        super().__init__(sizes, store=store, resources=RESOURCE_CAPACITIES)
        self.launched = {}

    def observe_effects(self, effects):
        super().observe_effects(effects)
        self.launched |= {attempt.id: attempt for attempt in effects.attempts_to_launch}
        self.launched = {
            attempt_id: attempt
            for attempt_id, attempt in self.launched.items()
            if attempt_id in self.state.live_attempts
        }
        self.check_nothing_is_oversubscribed()

    def check_nothing_is_oversubscribed(self):
        slots, memory, devices, resources = Counter(), Counter(), Counter(), Counter()
        for attempt in self.launched.values():
            plan = attempt.subjob.step.plan
            assert sum(count for _, count in attempt.slot_allocations) == plan.slot_count
            assert attempt.memory_bytes >= plan.memory_bytes
            assert len(attempt.gpu_ids) == plan.settings.gpus
            assert set(attempt.gpu_ids) <= set(self.sizes[attempt.node_name].gpu_ids)
            for name, count in attempt.slot_allocations:
                assert count % (plan.settings.cpus or 1) == 0, "a rank is split"
                slots[name] += count
                memory[name] += attempt.memory_bytes * count // plan.slot_count
            devices.update(
                (attempt.node_name, gpu_id) if gpu_id.isdigit() else gpu_id
                for gpu_id in attempt.gpu_ids
            )
            for request in plan.settings.resources:
                name, _, count = request.partition("=")
                resources[name] += int(count or 1)
        for name, size in self.sizes.items():
            assert slots[name] <= size.slot_count
            assert memory[name] <= size.memory_gibibytes * GIBIBYTE
        assert max(devices.values(), default=1) == 1, "a device has two holders"
        assert all(resources[name] <= count for name, count in RESOURCE_CAPACITIES.items())

    def check_gaps_are_filled(self):
        """Assert that a subjob that fits waits only for an earlier one with a larger request."""
        subjobs = (subjob for job in self.jobs.values() for subjob in job.subjobs)
        queued = sorted(subjob.queue_entry for subjob in subjobs if subjob.queue_entry)
        contested = set()
        for _, subjob in queued:
            assert explanations.explain_subjob(self.state, subjob)
            constraints = self.state.get_constraints(subjob)
            nodes = list_usable_nodes(constraints, self.state.get_eligible_nodes(constraints))
            counts = constraints.iter_limit_counts()
            if all(count <= limit.free_count for limit, count in counts):
                uncontested = [node for node in nodes if node not in contested]
                is_fitting = allocate_slots(constraints, uncontested, lambda n: n.free_amounts)
                assert not is_fitting or contested.intersection(constraints.limits)
            if constraints.resource_counts or not constraints.is_minimal:
                contested.update(nodes, constraints.limits)
            if constraints.gpu_count:
                contested.update(*(gpu.nodes for node in nodes for gpu in node.gpus or ()))

    def check_dispatch_is_complete(self):
        """Assert that examining every node and queue again starts nothing more."""
        launch_count = len(self.launched_attempts)
        self.state.ready_queues.invalidate_target_nodes()
        self.run_iteration()
        assert len(self.launched_attempts) == launch_count


def build_random_request(rng):
    return {
        "cpus": rng.choice([None, None, 2, 3, 6]),
        "memory": rng.choice([None, None, "1G", "3G", "7G", f"{rng.randint(1, 32)}G"]),
        "gpus": rng.choice([0, 0, 0, 1, 1, 2, 3]),
        "resources": rng.choice(
            [(), (), (), (), ("db",), ("licence",), ("licence=2",), ("db", "licence=3")]
        ),
    }


def submit_random_job(simulator, rng, **fixed_settings):
    """Submit a random task or array, and return it unless it can never start."""
    job_settings = build_random_request(rng) | {"node_wait_time": 10**6} | fixed_settings
    with contextlib.suppress(GridtuiError):
        if rng.random() < 0.3:
            return simulator.submit_task(np=rng.randint(1, 5), **job_settings)
        return simulator.submit_array(rng.randint(1, 4), **job_settings)


def submit_retrying_job(simulator, rng):
    retry_settings = {"retries": 2, "retry_delay": 0, "retry_growth": rng.choice([1, 2.5])}
    submit_random_job(simulator, rng, priority=rng.choice([10, 10, 50]), **retry_settings)


def end_random_attempt(simulator, rng):
    state = simulator.state
    attempts = [item for item in state.live_attempts.values() if state.nodes[item.node_name].is_up]
    if attempts:
        end_reason = rng.choice([EndReason.EXITED] * 3 + [EndReason.MEMORY_LIMIT_EXCEEDED])
        simulator.end_attempt(rng.choice(attempts).subjob.id, end_reason=end_reason)


def change_random_node(simulator, rng):
    node = simulator.scheduler.register_node(rng.choice(list(SIZES)))
    if node.is_up:
        simulator.disconnect_node(node.name)
    else:
        known_ids = {attempt.id for attempt in node.attempts if rng.random() < 0.8}
        simulator.connect_node(node.name, rng.choice(["journal", "rebooted"]), known_ids)


def run_random_operation(simulator, rng):
    if simulator.jobs:
        operation = rng.choice(["cancel", "priority", "give-up", "rerun"])
        with contextlib.suppress(GridtuiError):
            job_id = rng.choice(list(simulator.jobs))
            simulator.run_operation(operation, job_id, priority=rng.randint(0, 99))


def restart_engine(simulator, _rng):
    attempt_ids = set(simulator.state.live_attempts)
    simulator.restart_engine()
    assert attempt_ids <= simulator.state.live_attempts.keys()
    for attempt_id, attempt in simulator.state.live_attempts.items():
        launched = simulator.launched[attempt_id]
        assert (attempt.gpu_ids, attempt.memory_bytes) == (launched.gpu_ids, launched.memory_bytes)


@quick_settings
@random_examples
def test_nothing_is_oversubscribed_and_all_runnable_work_ends(rng):
    actions = {
        submit_retrying_job: 10,
        end_random_attempt: 12,
        change_random_node: 2,
        run_random_operation: 2,
        restart_engine: 1,
    }
    with contextlib.closing(Store(Path(":memory:"))) as store:
        simulator = CheckingSimulator(store)
        for action in rng.choices(list(actions), list(actions.values()), k=80):
            action(simulator, rng)
            simulator.check_gaps_are_filled()
            if rng.random() < 0.3:
                simulator.check_dispatch_is_complete()

        for name in SIZES:
            simulator.connect_node(name)
        simulator.finish_all_attempts()

    assert not simulator.state.active_jobs
    for node in simulator.state.nodes.values():
        assert (node.used_slot_count, node.used_memory_bytes, node.held_gpus) == (0, 0, {})
    for job in simulator.jobs.values():
        if job.state_counts[SubjobState.SKIPPED]:
            constraints = simulator.state.get_constraints(job.subjobs[0])
            nodes = simulator.state.get_eligible_nodes(constraints)
            assert not allocate_slots(constraints, nodes, lambda node: node.free_amounts)


@quick_settings
@random_examples
def test_request_starts_in_bounded_time_under_endless_smaller_requests(rng):
    simulator = CheckingSimulator(sizes={name: SIZES[name] for name in "abce"})
    for name in simulator.sizes:
        simulator.connect_node(name)
    for request in ({}, {"memory": "2G"}, {"gpus": 1}, {"resources": ("licence",)}):
        simulator.submit_array(300, **request, max_running=rng.randint(4, 12))
    simulator.submit_array(300, resources=("db",))
    end_ticks = {}

    def run_tick(tick):
        for attempt in list(simulator.state.live_attempts.values()):
            end_ticks.setdefault(attempt.id, tick + rng.randrange(MAX_ATTEMPT_TICKS))
            if end_ticks[attempt.id] == tick:
                simulator.end_attempt(attempt.subjob.id)

    run_tick(0)
    job = None
    while job is None or job.subjobs[0].attempt_count:
        job = submit_random_job(simulator, rng, priority=99)
        if job and job.subjobs[0].attempt_count:
            simulator.run_operation("cancel", job.id)
    # It waits for the holders of a named resource, then for older attempts, then for newer ones.
    for tick in range(1, 1 + 4 * MAX_ATTEMPT_TICKS):
        if not job.subjobs[0].attempt_count:
            run_tick(tick)
    assert job.subjobs[0].attempt_count
