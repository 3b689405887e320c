"""Node transitions: connection, disconnection, draining and configuration changes."""

from collections.abc import Container, Iterator

from gridtui.config.schema import Config
from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.lifecycle import node_health
from gridtui.core.lifecycle.attempt_transitions import (
    finish_attempt,
    requeue_attempt,
    set_live_state,
)
from gridtui.core.lifecycle.step_transitions import (
    start_node_wait_timer,
)
from gridtui.core.model import Attempt, AttemptOutcome, Node, NodeLocation, Step
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import ConnectionState, SubjobState
from gridtui.runner.shared.protocol import EndReason


def mark_node_up(
    state: SchedulerState, node: Node, journal_id: str, cpu_count: int, memory_bytes: int
) -> None:
    if node.disconnect_reason:
        state.record_event(EventKind.NODE, None, node.name, "is connected again")
    node.connection_state = ConnectionState.UP
    node.disconnect_reason = ""
    node.is_reconnecting = False
    if node.journal_id != journal_id:
        node.discovered_gpu_ids = None  # a reboot may have changed them
    node.journal_id = journal_id
    node.cpu_count = cpu_count
    node.discovered_memory_bytes = memory_bytes
    state.update_node_capacity(node)
    state.mark_node_changed(node)


def record_discovered_gpus(
    state: SchedulerState, node: Node, gpu_ids: tuple[str, ...], error_message: str
) -> None:
    """Record a runner's devices. After an error with no device, their number stays unknown."""
    discovered_ids = None if error_message and not gpu_ids else gpu_ids
    if (discovered_ids, error_message) == (node.discovered_gpu_ids, node.gpu_error):
        return
    if error_message:
        state.record_event(EventKind.NODE, None, node.name, f"has a GPU error: {error_message}")
        _restart_node_wait_timers(state)
    node.discovered_gpu_ids = discovered_ids
    node.gpu_error = error_message
    state.update_node_capacity(node)
    state.mark_node_changed(node)
    state.ready_queues.request_capacity_check()


def reconcile_attempts(
    state: SchedulerState,
    node: Node,
    known_ids: Container[int],
    started_ids: Container[int],
    damage_message: str,
) -> None:
    """Resume, requeue or end each attempt of a node that has just connected.

    Args:
        state: The scheduler's state.
        node: The node, which is already marked as up.
        known_ids: The attempts that the runner's journal contains.
        started_ids: The attempts whose command is known to have started. A journal that lacks
            one of them is damaged, and does not prove that it never ran.
        damage_message: Why the journal lost records, if the runner knows.
    """
    for attempt in node.attempts:
        if attempt.id in known_ids:
            _resume_attempt(state, attempt)
        elif attempt.location == NodeLocation(node.journal_id) and attempt.id not in started_ids:
            # The start request never arrived, or the runner dropped it while disconnected.
            requeue_attempt(state, attempt)
        else:
            message = f"{node.name} reconnected with no record of it"
            message += f". {damage_message}" if damage_message else ""
            finish_attempt(state, attempt, AttemptOutcome(EndReason.LOST, message))
    state.ready_queues.request_capacity_check()


def _resume_attempt(state: SchedulerState, attempt: Attempt) -> None:
    attempt.is_node_down = False
    if attempt.stop_intent:
        state.effects.attempts_to_stop.append(attempt)
    elif attempt.is_prefetched:
        state.transition_subjob(attempt.subjob, SubjobState.QUEUED)
        state.effects.attempts_to_revoke.append(attempt)
    else:
        state.transition_subjob(attempt.subjob, SubjobState.PREPARING)


def mark_node_down(state: SchedulerState, node: Node, reason: str) -> None:
    """Mark `node` as unreachable, and its attempts as UNKNOWN."""
    if node.is_up:
        node.last_connected_at = state.now
    if not node.is_down or reason != node.disconnect_reason:
        state.record_event(EventKind.NODE, None, node.name, f"is unreachable: {reason}")
        node.connection_state = ConnectionState.DOWN
        node.disconnect_reason = reason
        state.mark_node_changed(node)
    for attempt in node.attempts:
        mark_attempt_unreachable(state, attempt)
        state.queue_notification(attempt.subjob.step.job, NotificationTrigger.UNKNOWN)


def mark_attempt_unreachable(state: SchedulerState, attempt: Attempt) -> None:
    attempt.kill_at = None
    attempt.is_node_down = state.nodes[attempt.node_name].is_down
    condition = "unreachable" if attempt.is_node_down else "being connected"
    set_live_state(state, attempt, SubjobState.UNKNOWN, f"{attempt.node_name} is {condition}")


def mark_node_idle(state: SchedulerState, node: Node) -> None:
    """Record that the engine closed the node's connection on purpose."""
    if node.is_up:
        node.last_connected_at = state.now
    node.connection_state = ConnectionState.IDLE
    state.invalidate_node_choices()
    node.is_reconnecting = False


def set_node_drained(state: SchedulerState, node: Node, reason: str) -> None:
    """Drain `node` for an operator, or resume it if `reason` is empty."""
    node_health.set_drain_reason(state, node, reason)
    if not reason:
        _restart_node_wait_timers(state)


def apply_config(state: SchedulerState, config: Config) -> None:
    """Replace the configuration, and update node sizes, resource capacities and ready queues."""
    state.config = config
    for node in state.nodes.values():
        state.update_node_capacity(node)
        state.effects.dirty_nodes[node] = None
    for name, limit in state.resource_limits.items():
        limit.capacity = config.resources.get(name, 1)
    state.ready_queues.refresh_eligible_nodes()
    state.has_stale_blockages = True
    _restart_node_wait_timers(state)


def _restart_node_wait_timers(state: SchedulerState) -> None:
    for step in _iter_active_steps(state):
        if step.state_counts[SubjobState.QUEUED]:
            start_node_wait_timer(state, step)


def _iter_active_steps(state: SchedulerState) -> Iterator[Step]:
    return (step for job in state.active_jobs.values() for step in job.steps)
