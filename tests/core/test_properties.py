"""The scheduler's invariants hold under random jobs, operations, results and node failures."""

import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.core.model import StepPhase
from gridtui.core.reporting import explanations, view_builders
from gridtui.core.scheduling.blockages import BlockageFinder
from gridtui.core.scheduling.capacity import list_usable_nodes
from gridtui.core.states import (
    LIVE_STATES,
    SUCCESSFUL_STATES,
    TERMINAL_STATES,
)
from tests.support.core_simulator import CoreSimulator
from tests.support.random_events import (
    RESOURCE_CAPACITIES,
    SLOT_COUNTS,
    build_random_plan,
    change_random_node,
    change_random_wait,
    list_reachable_attempts,
    report_random_attempt,
    report_random_batch_status,
    report_random_fault,
    run_random_move,
    run_random_operation,
    run_random_reload,
    run_to_completion,
)


class CheckingSimulator(CoreSimulator):
    """A simulator that asserts the scheduler's invariants."""

    def __init__(self):
        super().__init__(SLOT_COUNTS, resources=RESOURCE_CAPACITIES)
        self.end_counts = Counter()
        self.lenders = set()

    def observe_effects(self, effects):
        self.end_counts.update(attempt.id for attempt, _, _ in effects.ended_attempts)
        assert max(self.end_counts.values(), default=1) == 1, "an attempt ended twice"
        for attempt in effects.attempts_to_launch:
            self.check_dependencies(attempt.subjob)

    def check_dependencies(self, subjob):
        job, plan = subjob.step.job, subjob.step.plan
        for name in plan.dependency_names:
            assert all(
                other.state in SUCCESSFUL_STATES for other in job.steps_by_name[name].subjobs
            )
        if plan.followed_step_name:
            predecessors = job.steps_by_name[plan.followed_step_name].subjobs
            assert all(other.state in TERMINAL_STATES for other in predecessors)
            assert predecessors[subjob.index].state in SUCCESSFUL_STATES
        if plan.is_final:
            others = (other for other in job.subjobs if not other.step.plan.is_final)
            assert all(other.state in TERMINAL_STATES for other in others)
        self.check_node(subjob)
        assert not subjob.hold_reason and (plan.is_final or not job.status.cancel_reason)

    def check_node(self, subjob):
        """Check that a subjob leaves the node of its last step only by a move or a failover."""
        attempt, followed_step = subjob.latest_attempt, subjob.step.followed_step
        if attempt is None or attempt.is_batch:
            return
        if subjob.pinned_node_name:
            assert attempt.node_name == subjob.pinned_node_name
        elif followed_step:
            previous_attempt = followed_step.subjobs[subjob.index].latest_attempt
            if not previous_attempt or previous_attempt.is_batch:
                return
            node = self.state.nodes[previous_attempt.node_name]
            if attempt.node_name != node.name:
                assert subjob.step.plan.settings.failover
                assert attempt.node_name in subjob.spec.node_names
                assert not node.is_usable or subjob.retry_count or node in subjob.step.launch_faults

    def check_invariants(self):
        attempts = list(self.state.live_attempts.values())
        assert len({attempt.subjob for attempt in attempts}) == len(attempts)
        used_slots = Counter()
        for attempt in attempts:
            if not attempt.is_prefetched and attempt not in self.lenders:
                used_slots.update(dict(attempt.slot_allocations))
        assert all(used_slots[name] <= count for name, count in SLOT_COUNTS.items())
        holders = Counter(attempt.subjob.spec.resource_name for attempt in attempts)
        assert all(holders[name] <= capacity for name, capacity in RESOURCE_CAPACITIES.items())
        for job in self.jobs.values():
            self.check_job(job)
        self.check_no_slot_is_idle()

    def check_job(self, job):
        live_count = len(self.state.get_live_attempts(job))
        assert live_count <= (job.plan.settings.max_running or live_count)
        assert +Counter(job.state_counts) == Counter(subjob.state for subjob in job.subjobs)
        has_ended = all(subjob.state in TERMINAL_STATES for subjob in job.subjobs)
        assert has_ended == (job.status.ended_at is not None)
        assert has_ended == (job.id not in self.state.active_jobs)
        for subjob in job.subjobs:
            assert subjob.live_attempt or subjob.state not in LIVE_STATES
            self.check_explanation(subjob)
        assert job.blockage == BlockageFinder(self.state).find_job_blockage(job)
        detail = view_builders.build_job_detail_view(self.state, job)
        assert detail.job.subjob_count == len(job.subjobs)

    def check_explanation(self, subjob):
        """Check each claim in the explanation of `subjob` against the state."""
        text, nodes = explanations.explain_subjob(self.state, subjob), self.state.nodes
        assert text
        if not (subjob.queue_entry or subjob.live_attempt):
            return
        if "reserved for" in text:
            queued = (other for job in self.jobs.values() for other in job.subjobs)
            assert any(
                other.queue_entry and not self.state.get_constraints(other).is_minimal
                for other in queued
            )
        if match := re.match(r"every slot on (\S+) is in use", text):
            assert all(nodes[name].free_slot_count <= 0 for name in match[1].split(","))
        for name, condition in re.findall(r"\b([abc]) is (unreachable|drained|still)", text):
            node = nodes[name]
            facts = {"unreachable": node.is_down, "drained": node.drain_reason}
            assert facts.get(condition, not (node.is_up or node.is_down))

    def check_no_slot_is_idle(self):
        queued = [
            subjob for job in self.jobs.values() for subjob in job.subjobs if subjob.queue_entry
        ]
        if any(subjob.step.plan.slot_count > 1 for subjob in queued):
            return
        for subjob in queued:
            assert subjob.step.phase is StepPhase.OPEN
            constraints = self.state.get_constraints(subjob)
            nodes = list_usable_nodes(constraints, self.state.get_eligible_nodes(constraints))
            if not any(limit.is_full for limit in constraints.limits):
                assert all(node.free_slot_count <= 0 for node in nodes)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_invariants_hold_under_random_events_and_every_job_ends(rng):
    simulator = CheckingSimulator()
    simulator.submit_plan(build_random_plan(rng))
    actions = [
        report_random_attempt,
        run_random_operation,
        change_random_node,
        report_random_batch_status,
        report_random_fault,
        change_random_wait,
        run_random_move,
    ]
    for action in rng.choices(actions, weights=[12, 4, 2, 2, 1, 2, 3], k=130):
        if rng.random() < 0.04:
            simulator.submit_plan(build_random_plan(rng))
        action(simulator, rng)
        simulator.run_iteration(rng.choice([0, 0, 1, 20]))
        simulator.check_invariants()

    run_to_completion(simulator, rng)
    simulator.check_invariants()
    assert not simulator.state.active_jobs and not simulator.state.live_attempts
    for node in simulator.state.nodes.values():
        assert node.used_slot_count == node.secondary_slot_count == 0


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_reloads_keep_what_succeeded_and_every_job_ends(rng):
    simulator = CheckingSimulator()
    simulator.submit_plan(build_random_plan(rng))
    actions = [report_random_attempt, run_random_operation, change_random_node, run_random_reload]
    for action in rng.choices(actions, weights=[12, 2, 1, 4], k=50):
        action(simulator, rng)
        simulator.run_iteration(rng.choice([0, 0, 1, 20]))
        simulator.check_job(simulator.jobs[1])

    run_to_completion(simulator, rng)
    simulator.check_invariants()
    assert not simulator.state.active_jobs and not simulator.state.live_attempts


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_job_is_blocked_exactly_if_it_cannot_progress_without_a_person(rng):
    simulator = CheckingSimulator()
    state = simulator.state
    actions = [report_random_attempt, run_random_operation, run_random_move, change_random_node]
    for _ in range(3):
        # These two timers would end a blocked job without intervention.
        simulator.submit_plan(build_random_plan(rng, deadline=None, node_wait_time=1e9))
        for action in rng.choices([*actions, report_random_batch_status], [6, 1, 1, 4, 1], k=8):
            action(simulator, rng)
            simulator.run_iteration()

    def get_progress(job):
        return [(subjob.state, subjob.attempt_count) for subjob in job.subjobs]

    def list_working_attempts():
        return [attempt for attempt in list_reachable_attempts(state) if not attempt.is_stalled]

    # Nobody repairs a node from here on, and everything else runs until nothing changes.
    progress_when_blocked = {}
    while True:
        for job in state.active_jobs.values():
            if job.blockage:
                progress_when_blocked.setdefault(job, get_progress(job))
        if not list_working_attempts():
            simulator.run_iteration(3600)
        if not (attempts := list_working_attempts()):
            break
        report_random_attempt(simulator, rng, attempts)
        simulator.run_iteration()
    assert progress_when_blocked == {job: get_progress(job) for job in progress_when_blocked}
    for job in state.active_jobs.values():
        is_only_held = not any(subjob.queue_entry or subjob.live_attempt for subjob in job.subjobs)
        assert bool(job.blockage) != is_only_held, explanations.explain_job(state, job, job.subjobs)
