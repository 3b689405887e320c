"""Keeps subjobs off the nodes on which they cannot start, and tries those nodes again later.

A fault of the node, such as a full disk for its journal, drains the node for all jobs. Any other
failure to start may be the job's own, so it only excludes the node for the step that met it. Both
expire after a backoff, and the next attempt on the node then shows whether the fault remains.
"""

from functools import partial

from gridtui.core.events import EventKind
from gridtui.core.lifecycle.step_transitions import separate_ready_queues
from gridtui.core.model import Attempt, LaunchFault, Node, Step
from gridtui.core.scheduling.capacity import list_usable_nodes
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.runner.shared.protocol import EndReason

MAX_PRE_EXEC_FAILURES = 3
"""How many `pre_exec` hooks in a row must fail to exclude a node. One may fail for its data."""
MAX_NODES_FOR_SINGLE_SUBJOB = 3
"""On how many nodes the only subjob of a step is tried, so that a typo does not visit them all."""
EXCLUSION_SECONDS = (60, 120, 300, 900, 3600)
PROBE_DELAYS_SECONDS = (2, 4, 8)
CONFIRMATION_SECONDS = 3
"""How long a node must return no attempt, after a blocking fault has expired."""
_MAX_RECENT_FAILURES = 5


def record_launch_success(state: SchedulerState, attempt: Attempt) -> None:
    """Clear the faults that were recorded before `attempt` was dispatched."""
    node, step = state.nodes[attempt.node_name], attempt.subjob.step
    if node.fault and attempt.id > node.fault.last_attempt_id:
        _resume_faulty_node(state, node)
    fault = step.launch_faults.get(node)
    if fault and attempt.id > fault.last_attempt_id:
        _clear_step_fault(state, step, node)
        if fault.is_active:
            # The step had excluded all its nodes, so the cause was not specific to any of them.
            for other in step.launch_faults.values():
                other.is_active = other.is_active and other.is_blocking


def record_launch_failure(
    state: SchedulerState, attempt: Attempt, end_reason: EndReason, reason: str
) -> bool:
    """Exclude the node for the attempt's step. Return whether to try another node for its subjob.

    `end_reason` is LAUNCH_FAILED or PRE_EXEC_FAILED. The latter always fails the subjob.
    """
    node, subjob, step = state.nodes[attempt.node_name], attempt.subjob, attempt.subjob.step
    nodes = state.get_eligible_nodes(state.get_constraints(subjob))
    if len(nodes) < 2:
        return False
    fault = _get_step_fault(step, node, is_blocking=False)
    fault.failure_count += 1
    is_hook_failure = end_reason is EndReason.PRE_EXEC_FAILED
    if is_hook_failure and fault.failure_count < MAX_PRE_EXEC_FAILURES:
        return False
    _exclude_node(state, step, node, reason)
    is_exhausted = step.subjob_count == 1 and len(step.launch_faults) >= MAX_NODES_FOR_SINGLE_SUBJOB
    if is_hook_failure or is_exhausted:
        return False
    usable = list_usable_nodes(state.get_constraints(subjob), nodes)
    return bool(usable) and node not in usable


def record_returned_attempt(
    state: SchedulerState, attempt: Attempt, reason: str, *, is_node_fault: bool
) -> None:
    """Drain the node, or exclude it for the attempt's step, until the condition `reason` ends."""
    node, step = state.nodes[attempt.node_name], attempt.subjob.step
    if not is_node_fault:
        _get_step_fault(step, node, is_blocking=True)
        _exclude_node(state, step, node, reason)
        return
    if node.fault is None:
        node.fault = LaunchFault(is_blocking=True)
        text = f"is drained until it can start subjobs again: {reason}"
        state.record_event(EventKind.NODE, None, node.name, text)
        state.mark_node_changed(node)
    _activate_fault(state, node, None, node.fault, reason)


def record_probe_result(state: SchedulerState, node: Node, *, is_healthy: bool) -> None:
    """Resume a drained node that passed its probe, unless it has returned an attempt meanwhile."""
    if node.fault and not node.fault.is_active:
        if is_healthy:
            _resume_faulty_node(state, node)
        else:
            _activate_fault(state, node, None, node.fault, node.fault.reason)


def record_attempt_failure(state: SchedulerState, attempt: Attempt, reason: str) -> None:
    """Add a failed attempt to its node's list of recent failures."""
    failures = state.nodes[attempt.node_name].recent_failures
    failures.insert(0, f"{attempt.subjob.id}: {reason}")
    del failures[_MAX_RECENT_FAILURES:]


def set_drain_reason(state: SchedulerState, node: Node, reason: str) -> None:
    """Drain `node` for an operator. An empty `reason` resumes it, and clears all its faults."""
    node.drain_reason = reason
    state.mark_node_changed(node)
    _revoke_prefetched_attempts(state, node)
    if not reason:
        node.fault = None
        for job in state.active_jobs.values():
            for step in job.steps:
                step.launch_faults.pop(node, None)


def _get_step_fault(step: Step, node: Node, *, is_blocking: bool) -> LaunchFault:
    """Return the fault of `step` on `node`, replacing one of the other kind."""
    fault = step.launch_faults.get(node)
    if fault is None or fault.is_blocking != is_blocking:
        fault = step.launch_faults[node] = LaunchFault(is_blocking)
    return fault


def _exclude_node(state: SchedulerState, step: Step, node: Node, reason: str) -> None:
    """Activate the fault of `step` on `node`, and record the first activation as an event."""
    fault, job = step.launch_faults[node], step.job
    if not fault.activation_count:
        subject = f"step {step.name} of job" if job.has_multiple_work_steps else "job"
        text = f"is excluded from {subject} {job.id} for now: {reason}"
        state.record_event(EventKind.NODE, job, node.name, text)
    separate_ready_queues(state, job)
    _activate_fault(state, node, step, fault, reason)


def _activate_fault(
    state: SchedulerState, node: Node, step: Step | None, fault: LaunchFault, reason: str
) -> None:
    """Stop dispatching to `node` for the next backoff. `step` is None for a fault of the node."""
    if fault.is_active:
        return
    delays = PROBE_DELAYS_SECONDS if fault.is_blocking else EXCLUSION_SECONDS
    due_at = state.now + delays[min(fault.activation_count, len(delays) - 1)]
    fault.reason = reason
    fault.is_active = True
    fault.activation_count += 1
    fault.last_attempt_id = state.last_attempt_id
    state.schedule_timer(due_at, partial(_expire_fault, state, fault, fault.activation_count))
    if fault.is_blocking:
        action = partial(_confirm_recovery, state, node, step, fault, fault.activation_count)
        state.schedule_timer(due_at + CONFIRMATION_SECONDS, action)
    state.invalidate_node_choices()
    _revoke_prefetched_attempts(state, node)


def _expire_fault(state: SchedulerState, fault: LaunchFault, activation_count: int) -> None:
    if fault.activation_count == activation_count:
        fault.is_active = False
        state.ready_queues.invalidate_target_nodes()


def _confirm_recovery(
    state: SchedulerState, node: Node, step: Step | None, fault: LaunchFault, activation_count: int
) -> None:
    """Clear a blocking fault that has not recurred. Probe a node that no attempt has tested."""
    if fault.activation_count != activation_count:
        return
    if step:
        if step.launch_faults.get(node) is fault:
            _clear_step_fault(state, step, node)
    elif node.fault is fault:
        if node.is_up and any(attempt.id > fault.last_attempt_id for attempt in node.attempts):
            _resume_faulty_node(state, node)
        else:
            state.effects.nodes_to_probe.append(node)


def _clear_step_fault(state: SchedulerState, step: Step, node: Node) -> None:
    if step.launch_faults.pop(node).activation_count:
        state.invalidate_node_choices()


def _resume_faulty_node(state: SchedulerState, node: Node) -> None:
    node.fault = None
    state.mark_node_changed(node)
    text = "has recovered, and stays drained" if node.drain_reason else "has recovered, and resumes"
    state.record_event(EventKind.NODE, None, node.name, text)


def _revoke_prefetched_attempts(state: SchedulerState, node: Node) -> None:
    prefetched = [attempt for attempt in node.attempts if attempt.is_prefetched]
    state.effects.attempts_to_revoke += prefetched
