"""Attempt transitions, from dispatch to end, and their effect on the attempt's subjob."""

import signal

from gridtui.config.settings import Settings
from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.lifecycle import node_health, node_resources
from gridtui.core.lifecycle.retry_growth import grow_exceeded_limit
from gridtui.core.lifecycle.step_transitions import (
    advance_steps,
    update_job_pending_states,
    update_pending_states,
)
from gridtui.core.lifecycle.suspensions import set_attempt_suspended
from gridtui.core.model import (
    BATCH_NODE_NAME,
    Attempt,
    AttemptOutcome,
    BacklogLocation,
    Blockage,
    NodeLocation,
    StopIntent,
    Subjob,
)
from gridtui.core.scheduling.capacity import SlotAllocations
from gridtui.core.scheduling.constraints import SchedulingConstraints, follows_node
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import FAILURE_STATES, SubjobState
from gridtui.core.subjob_ranges import dequeue_members
from gridtui.runner.shared.protocol import EndReason
from gridtui.runner.shared.sizes import format_memory_size

_STATES_BY_END_REASON = {
    EndReason.CANCELLED: SubjobState.CANCELLED,
    EndReason.TIMED_OUT: SubjobState.TIMED_OUT,
    EndReason.LOST: SubjobState.LOST,
}
_LAUNCH_FAILURES = frozenset({EndReason.LAUNCH_FAILED, EndReason.PRE_EXEC_FAILED})
_RETRIED_STATES = frozenset({SubjobState.FAILED, SubjobState.TIMED_OUT})


def create_attempts(
    state: SchedulerState,
    head: Subjob,
    allocations: SlotAllocations,
    constraints: SchedulingConstraints,
    *,
    max_count: int = 1,
    is_prefetched: bool = False,
) -> None:
    """Create an attempt of `head` on the allocated slots, and ask the engine to launch it.

    If `head` is a range, each of its first `max_count` members gets such an attempt.
    """
    node, effects = allocations[0][0], state.effects
    is_batch = node.name == BATCH_NODE_NAME
    slot_allocations = tuple([(member.name, count) for member, count in allocations])
    location = BacklogLocation() if is_batch else NodeLocation(node.journal_id)
    memory_bytes = head.memory_bytes
    is_failover = constraints.is_node_order_strict and node.name != constraints.node_selector[0]
    for subjob in dequeue_members(head, max_count):
        state.last_attempt_id += 1
        subjob.attempt_count += 1
        attempt = subjob.latest_attempt = Attempt(
            id=state.last_attempt_id,
            subjob=subjob,
            number=subjob.attempt_count,
            node_name=node.name,
            slot_allocations=slot_allocations,
            location=location,
            dispatched_at=state.now,
            is_prefetched=is_prefetched or is_batch,
            previous_attempt=subjob.latest_attempt,
            memory_bytes=memory_bytes,
        )
        if constraints.gpu_count:
            attempt.gpu_ids = tuple(gpu.id for gpu in node.free_gpus[: constraints.gpu_count])
        if is_failover:
            _record_failover(state, attempt, constraints.node_selector[0])
        acquire_slots(state, attempt, constraints)
        effects.dirty_subjobs[subjob] = None
        effects.attempts_to_launch.append(attempt)
        if attempt.is_prefetched:
            state.transition_subjob(subjob, SubjobState.QUEUED)
        else:
            record_attempt_progress(state, attempt, SubjobState.PREPARING, state.now)


def _record_failover(state: SchedulerState, attempt: Attempt, preferred_name: str) -> None:
    subjob = attempt.subjob
    if follows_node(subjob):
        text = f"goes to {attempt.node_name}, as {preferred_name} cannot be used"
        state.record_event(EventKind.FAILOVER, subjob.step.job, subjob.id, text)


def acquire_slots(
    state: SchedulerState, attempt: Attempt, constraints: SchedulingConstraints
) -> None:
    """Register `attempt` as live, and as a holder of its slots, memory, GPUs and limits."""
    state.live_attempts[attempt.id] = attempt
    if attempt.suspended_at is not None:
        attempt.subjob.step.job.suspended_attempts.add(attempt)
    if constraints.limits:
        attempt.limits = constraints.limits
        for limit, count in constraints.iter_limit_counts():
            limit.holders[attempt] = count
            limit.used_count += count
    for node_name, slot_count in attempt.slot_allocations:
        node = state.get_or_create_node(node_name)
        node.slots_by_attempt[attempt] = slot_count
        node.used_slot_count += slot_count
        if node_name != attempt.node_name:
            node.secondary_slot_count += slot_count
        state.effects.nodes_with_usage_change[node] = None
    if attempt.memory_bytes or attempt.gpu_ids:
        node_resources.acquire_memory_and_gpus(state, attempt)


def _release_slots(state: SchedulerState, attempt: Attempt) -> None:
    """Free the slots, memory, GPUs and limits of `attempt`, and set its end time."""
    del state.live_attempts[attempt.id]
    if state.may_have_blocked_jobs and (
        attempt.is_stalled or attempt.limits or attempt.memory_bytes or attempt.gpu_ids
    ):
        state.has_stale_blockages = True
    for limit in attempt.limits:
        limit.used_count -= limit.holders.pop(attempt)
        state.ready_queues.handle_limit_released(limit)
    for node_name, slot_count in attempt.slot_allocations:
        node = state.nodes[node_name]
        del node.slots_by_attempt[attempt]
        node.used_slot_count -= slot_count
        if node_name != attempt.node_name:
            node.secondary_slot_count -= slot_count
        state.mark_slots_available(node)
    if attempt.memory_bytes or attempt.gpu_ids:
        node_resources.release_memory_and_gpus(state, attempt)
    if attempt.suspended_at is not None:
        set_attempt_suspended(state, attempt, is_suspended=False)
    attempt.limits = ()
    attempt.kill_at = None
    attempt.ended_at = state.now


def set_live_state(
    state: SchedulerState, attempt: Attempt, new_state: SubjobState, reason: str = ""
) -> None:
    """Set the state of a live attempt's subjob. A pending stop overrides it with CANCELLING."""
    if attempt.stop_intent:
        state.transition_subjob(attempt.subjob, SubjobState.CANCELLING, attempt.stop_intent.reason)
    else:
        state.transition_subjob(attempt.subjob, new_state, reason)


def record_attempt_progress(
    state: SchedulerState,
    attempt: Attempt,
    new_state: SubjobState,
    started_at: float,
    kill_at: float | None = None,
    wait_reason: str = "",
) -> None:
    """Record that an attempt has started, and is now PREPARING, RUNNING or FINISHING."""
    attempt.is_prefetched = False
    attempt.kill_at = kill_at
    if attempt.is_stalled:
        attempt.blockage = None
        attempt.is_batch_unreachable = False
        state.invalidate_node_choices()
    _record_start_time(attempt, started_at)
    if new_state is SubjobState.RUNNING:
        node_health.record_launch_success(state, attempt)
    set_live_state(state, attempt, new_state, "Time limit exceeded" if kill_at else wait_reason)


def set_attempt_blockage(
    state: SchedulerState, attempt: Attempt, blockage: Blockage | None
) -> None:
    if blockage != attempt.blockage:
        attempt.blockage = blockage
        attempt.subjob.step.job.has_had_blocked_attempts = True
        state.invalidate_node_choices()


def _record_start_time(attempt: Attempt, started_at: float) -> None:
    attempt.started_at = started_at
    status = attempt.subjob.step.job.status
    if status.started_at is None:
        status.started_at = started_at


def record_batch_status(
    state: SchedulerState, attempt: Attempt, description: str, is_abnormal: bool
) -> None:
    """Show a batch job's status on one of its attempts, if it has not started or is affected."""
    subjob = attempt.subjob
    if attempt.stop_intent or attempt.is_batch_unreachable:
        set_live_state(state, attempt, SubjobState.UNKNOWN, description)
        if not attempt.stop_intent:
            state.queue_notification(subjob.step.job, NotificationTrigger.UNKNOWN)
    elif attempt.is_prefetched:
        state.transition_subjob(subjob, SubjobState.QUEUED, description)
    elif subjob.state is SubjobState.UNKNOWN:
        state.transition_subjob(subjob, SubjobState.RUNNING, description if is_abnormal else "")
    elif attempt.kill_at is None:
        state.transition_subjob(subjob, subjob.state, description if is_abnormal else "")


def stop_attempt(state: SchedulerState, attempt: Attempt, reason: str, is_immediate: bool) -> None:
    """Ask the engine to cancel `attempt`, unless an equally urgent stop is already pending."""
    if attempt.stop_intent is None or (is_immediate and not attempt.stop_intent.is_immediate):
        attempt.stop_intent = StopIntent(reason, is_immediate)
        state.has_stale_blockages |= state.may_have_blocked_jobs
        state.effects.attempts_to_stop.append(attempt)
        state.effects.dirty_subjobs[attempt.subjob] = None
        state.transition_subjob(attempt.subjob, SubjobState.CANCELLING, reason)


def requeue_attempt(state: SchedulerState, attempt: Attempt) -> None:
    """Discard an attempt that never started, without counting it, and requeue its subjob."""
    subjob = attempt.subjob
    _release_slots(state, attempt)
    subjob.latest_attempt = attempt.previous_attempt
    subjob.attempt_count -= 1
    subjob.step.mean_duration_seconds = None
    subjob.step.job.prefetch_generation = 0
    state.effects.dirty_subjobs[subjob] = None
    if attempt.stop_intent:
        state.transition_subjob(subjob, SubjobState.CANCELLED, attempt.stop_intent.reason)
    else:
        state.transition_subjob(subjob, SubjobState.WAITING)
        update_pending_states(state, subjob.step, [subjob])
    advance_steps(state, [subjob.step])


def finish_attempt(state: SchedulerState, attempt: Attempt, outcome: AttemptOutcome) -> None:
    """Record an attempt's outcome, and then retry or end its subjob."""
    subjob, step = attempt.subjob, attempt.subjob.step
    settings = step.plan.settings
    _release_slots(state, attempt)
    _record_outcome(attempt, outcome)
    end_state, reason = _classify_outcome(attempt, outcome, settings)
    state.effects.ended_attempts.append((attempt, end_state, reason))
    has_other_node = False
    if outcome.end_reason in _LAUNCH_FAILURES:
        has_other_node = node_health.record_launch_failure(
            state, attempt, outcome.end_reason, reason
        )
    elif outcome.exit_status is not None:
        node_health.record_launch_success(state, attempt)
    if end_state in FAILURE_STATES:
        node_health.record_attempt_failure(state, attempt, reason)

    can_retry = end_state in _RETRIED_STATES and not attempt.stop_intent
    should_retry = can_retry and (has_other_node or subjob.retry_count < settings.retries)
    if should_retry and step.job.status.stdin_attempt_number:
        should_retry = False
        reason += "; not retried, as it read piped input, which --stdin - would have stored"
    if should_retry:
        # A command that never started moves to another node at once, and uses no retry.
        if not has_other_node:
            subjob.retry_count += 1
            subjob.retry_at = state.now + settings.retry_delay
            new_limit = grow_exceeded_limit(state, attempt, outcome)
            reason = (
                f"retry {subjob.retry_count}{new_limit and f' with {new_limit}'} after {reason}"
            )
        state.transition_subjob(subjob, SubjobState.WAITING, reason)
        state.effects.dirty_subjobs[subjob] = None
        update_pending_states(state, step, [subjob])
    else:
        state.transition_subjob(subjob, end_state, reason)
        if end_state in FAILURE_STATES:
            _count_failure(state, subjob)
    if not step.unfinished_count:
        advance_steps(state, [step])


def _record_outcome(attempt: Attempt, outcome: AttemptOutcome) -> None:
    """Copy `outcome` to the attempt, and update its step's mean duration."""
    step, elapsed = attempt.subjob.step, outcome.elapsed_seconds
    if outcome.started_at is not None:
        _record_start_time(attempt, outcome.started_at)
        attempt.ended_at = outcome.started_at + elapsed
        moving_average = 0.8 * (step.mean_duration_seconds or 0) + 0.2 * elapsed
        step.mean_duration_seconds = max(elapsed, moving_average)
    attempt.exit_status = outcome.exit_status
    attempt.signal_number = outcome.signal_number
    attempt.last_line = outcome.last_line
    attempt.is_prefetched = False
    attempt.previous_attempt = None
    attempt.subjob.output_values = outcome.output_values or None


def _count_failure(state: SchedulerState, subjob: Subjob) -> None:
    job = subjob.step.job
    job.status.failure_count += 1
    state.queue_notification(job, NotificationTrigger.FAILURE)
    # This also revokes the prefetched attempts once a single failure would reach a limit.
    if job.failure_limits & {job.status.failure_count, job.status.failure_count + 1}:
        update_job_pending_states(state, job)


def _classify_outcome(
    attempt: Attempt, outcome: AttemptOutcome, settings: Settings
) -> tuple[SubjobState, str]:
    """Return the subjob state and reason for an attempt's outcome."""
    if outcome.end_reason != EndReason.EXITED:
        end_state = _STATES_BY_END_REASON.get(outcome.end_reason, SubjobState.FAILED)
        return end_state, outcome.end_message
    if number := outcome.signal_number:
        name = signal.strsignal(number) if number < signal.NSIG else None
        reason = f"killed by signal {number} ({name or 'unknown'})"
        return SubjobState.FAILED, reason + _format_sigkill_hint(attempt, outcome)
    exit_status = outcome.exit_status or 0
    reason = f"exit status {exit_status}" if exit_status else ""
    if exit_status <= settings.warning_threshold:
        return SubjobState.SUCCEEDED, reason
    if exit_status <= settings.error_threshold:
        return SubjobState.WARNING, reason
    return SubjobState.FAILED, reason + _format_sigkill_hint(attempt, outcome)


def _format_sigkill_hint(attempt: Attempt, outcome: AttemptOutcome) -> str:
    """Return the likely cause if SIGKILL ended the command or, by its exit status, its child."""
    if outcome.exit_status != 128 + signal.SIGKILL:
        return ""
    if attempt.is_killed_by_operator:
        return ', sent with "gridtui signal"'
    cause = "usually for lack of memory"
    hint = f", {cause}" if outcome.signal_number else f", which means SIGKILL, {cause}"
    if outcome.peak_memory_bytes > 0:
        hint += f"; peak memory was {format_memory_size(outcome.peak_memory_bytes)}"
    return hint
