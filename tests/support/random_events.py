"""Random job plans, and random events for a core simulator with the nodes in SLOT_COUNTS."""

import contextlib

from msgspec import structs

from gridtui.config.schema import QueueConfig
from gridtui.config.settings import Settings
from gridtui.core.model import Blockage
from gridtui.core.plan import JobPlan, StepPlan, SubjobSpec
from gridtui.core.states import (
    PENDING_STATES,
    SUCCESSFUL_STATES,
    SubjobState,
)
from gridtui.errors import GridtuiError
from gridtui.runner.shared.protocol import EndReason

SLOT_COUNTS = {"a": 1, "b": 2, "c": 3}
RESOURCE_CAPACITIES = {"db": 1, "tape": 2}
OPERATIONS = ["cancel", "hold", "release", "rerun", "accept", "give-up", "priority"]


def build_random_specs(rng):
    uses_resources = rng.random() >= 0.4
    return tuple(
        SubjobSpec(
            f"p{index}",
            tuple(rng.sample(list(SLOT_COUNTS), rng.randint(0, 3))),
            rng.random() < 0.5,
            rng.randint(0, 2),
            rng.choice(["", "", "db", "tape"]) if uses_resources else "",
        )
        for index in range(rng.randint(1, 4 if uses_resources else 20))
    )


def build_random_plan(rng, **overrides):
    job_settings = Settings(
        queue="main",
        priority=rng.choice([10, 10, 50]),
        retries=rng.choice([0, 0, 2]),
        retry_delay=rng.choice([0, 5]),
        node_wait_time=rng.choice([1, 60]),
        max_running=rng.choice([None, None, None, 2]),
        max_failures=rng.choice([None, None, None, 2]),
        failover=rng.random() < 0.5,
        deadline=rng.choice([None, None, None, 100]),
    )
    job_settings = structs.replace(job_settings, **overrides)
    steps = []
    for index in range(rng.randint(1, 4)):
        specs = {"subjob_specs": build_random_specs(rng)}
        earlier = [step.name for step in steps]
        fields = rng.choice(
            [
                specs,
                specs | {"dependency_names": tuple(rng.sample(earlier, min(2, len(earlier))))},
                specs | {"queue_config": QueueConfig(scheduler="slurm")},
                {"followed_step_name": earlier[-1]} if earlier else specs,
                {
                    "subjob_specs": (SubjobSpec("w"),),
                    "slot_count": rng.randint(2, 6),
                    "is_multi_node": True,
                },
                {"subjob_specs": (SubjobSpec("x"), SubjobSpec("y")), "slot_count": 2},
            ]
        )
        steps.append(StepPlan(f"s{index}", job_settings, ("work",), **fields))
    if rng.random() < 0.3:
        specs = (SubjobSpec("last"),)
        steps.append(StepPlan("last", job_settings, ("work",), subjob_specs=specs, is_final=True))
    return JobPlan("flow", "random", job_settings, tuple(steps), "/")


def list_reachable_attempts(state):
    attempts = state.live_attempts.values()
    return [attempt for attempt in attempts if state.nodes[attempt.node_name].is_up]


def report_random_attempt(simulator, rng, attempts=None):
    """Act as a runner, which starts a prefetched attempt only in a free slot."""
    state, scheduler = simulator.state, simulator.scheduler
    if not (attempts := attempts or list_reachable_attempts(state)):
        return
    attempt = rng.choice(attempts)
    node = state.nodes[attempt.node_name]
    used_count = sum(
        count for other, count in node.slots_by_attempt.items() if not other.is_prefetched
    )
    if attempt.is_prefetched and (
        used_count >= node.slot_count or attempt in simulator.revoked_attempts
    ):
        scheduler.handle_attempt_returned(state.now, attempt)
    elif rng.random() < 0.2:
        scheduler.handle_attempt_progress(state.now, attempt, SubjobState.RUNNING, state.now)
    else:
        end_reasons = [EndReason.EXITED] * 6 + [EndReason.TIMED_OUT, EndReason.LAUNCH_FAILED]
        if attempt.stop_intent:
            end_reasons = [EndReason.CANCELLED, EndReason.EXITED]
        simulator.end_attempt(
            attempt.subjob.id,
            exit_status=rng.choice([0, 0, 0, 1]),
            end_reason=rng.choice(end_reasons),
            elapsed_seconds=rng.choice([0.01, 0.01, 0.01, 1]),
        )


def report_random_batch_status(simulator, rng):
    attempts = [attempt for attempt in simulator.state.live_attempts.values() if attempt.is_batch]
    simulator.scheduler.handle_batch_status(
        simulator.now,
        rng.sample(attempts, rng.randint(0, len(attempts))),
        "17",
        "a status",
        is_abnormal=rng.random() < 0.3,
        is_unreachable=rng.random() < 0.3,
    )


def report_random_fault(simulator, rng):
    """Return an attempt that has not started for a full disk, or have its executor block it."""
    attempts = list_reachable_attempts(simulator.state)
    attempt = rng.choice(attempts) if attempts else None
    if not attempt or attempt.subjob.state is SubjobState.RUNNING:
        return
    if attempt.is_batch:
        blockage = rng.choice([None, Blockage("rejected", "Ask")])
        simulator.scheduler.handle_attempts_blocked(simulator.now, [attempt], blockage)
    else:
        simulator.scheduler.handle_attempt_returned(
            simulator.now, attempt, "disk is full", is_node_fault=rng.random() < 0.5
        )


def change_random_wait(simulator, rng):
    """Have a process in a running attempt start to wait for another job, or stop waiting."""
    state, scheduler = simulator.state, simulator.scheduler
    attempts = [attempt for attempt in state.live_attempts.values() if not attempt.is_prefetched]
    if state.slot_loans and rng.random() < 0.4:
        scheduler.handle_wait_ended(state.now, *rng.choice(list(state.slot_loans)))
    elif attempts:
        attempt, job = rng.choice(attempts), rng.choice(list(state.active_jobs.values()))
        if attempt.subjob.step.job is not job and not attempt.is_batch:
            simulator.lenders.add(attempt)
            scheduler.handle_wait_started(state.now, attempt, job)


def run_random_operation(simulator, rng):
    job = rng.choice(list(simulator.jobs.values()))
    target_id = rng.choice([job.id, rng.choice(job.subjobs).id])
    fields = {"priority": rng.randint(0, 99), "is_immediate": rng.random() < 0.3}
    with contextlib.suppress(GridtuiError):
        simulator.run_operation(rng.choice(OPERATIONS), target_id, **fields)


def run_random_move(simulator, rng):
    job = rng.choice(list(simulator.jobs.values()))
    source, destination = rng.choices([None, None, *SLOT_COUNTS], k=2)
    started = {s: s.pinned_node_name for s in job.subjobs if s.state not in PENDING_STATES}
    with contextlib.suppress(GridtuiError):
        target_id = rng.choice([job.id, rng.choice(job.subjobs).id])
        simulator.run_operation("move", target_id, source_node_name=source, node_name=destination)
    assert started == {subjob: subjob.pinned_node_name for subjob in started}


def run_random_reload(simulator, rng):
    """Reload a job with an unrelated plan, whose steps and subjobs have some of the same names."""
    job = rng.choice(list(simulator.jobs.values()))
    kept = {subjob: subjob.state for subjob in job.subjobs if subjob.state in SUCCESSFUL_STATES}
    plan = build_random_plan(rng, max_running=job.plan.settings.max_running)
    old_plan = job.plan
    try:
        simulator.run_operation("rerun", job.id, plan=plan)
    except GridtuiError:
        assert job.plan is old_plan
    for subjob in job.subjobs:
        assert subjob.step.subjobs[subjob.index] is subjob
        assert subjob.step.plan.is_final or kept.get(subjob, subjob.state) is subjob.state


def change_random_node(simulator, rng):
    node = simulator.scheduler.register_node(rng.choice(list(SLOT_COUNTS)))
    if rng.random() < 0.3:
        simulator.drain_node(node.name, "" if node.drain_reason else "Drained")
    elif node.is_up:
        simulator.disconnect_node(node.name)
    else:
        known_ids = {attempt.id for attempt in node.attempts if rng.random() < 0.7}
        simulator.connect_node(node.name, rng.choice([node.journal_id, "another"]), known_ids)


def run_to_completion(simulator, rng):
    """Release every job and restore every node, and then report attempts until no job is active."""
    for job_id in list(simulator.state.active_jobs):
        with contextlib.suppress(GridtuiError):
            simulator.run_operation("release", job_id)
    for node in map(simulator.scheduler.register_node, SLOT_COUNTS):
        if not node.is_up:
            simulator.connect_node(node.name, node.journal_id)
    for _ in range(2000):
        for name in SLOT_COUNTS:
            simulator.drain_node(name, "")
        simulator.run_iteration(10)
        if not simulator.state.active_jobs:
            return
        report_random_attempt(simulator, rng)
