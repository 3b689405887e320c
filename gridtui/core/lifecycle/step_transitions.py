"""Step transitions: opens steps, queues or skips their subjobs, and ends the job."""

from collections import deque
from collections.abc import Iterable
from fractions import Fraction
from functools import cache, partial

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.job_builder import list_dependencies
from gridtui.core.job_outcome import describe_job_outcome
from gridtui.core.model import Job, Node, Step, StepPhase, Subjob
from gridtui.core.order_values import collect_order_values, describe_missing_value
from gridtui.core.plan import StepRole
from gridtui.core.scheduling.capacity import describe_shortage, may_ever_fit
from gridtui.core.scheduling.constraints import (
    SchedulingConstraints,
    compute_step_rank,
    compute_subjob_rank,
)
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.scheduling.start_conditions import record_parent_state
from gridtui.core.states import PENDING_STATES, SUCCESSFUL_STATES, UNSUCCESSFUL_STATES, SubjobState
from gridtui.formats.text import format_count


def rebuild_step_graph(state: SchedulerState, job: Job) -> None:
    """Recompute a job's dependency graph and pending states from the states of its subjobs."""
    for step in job.steps:
        step.phase = StepPhase.WAITING
        step.successors = []
        step.exported_values = {}
    for step in job.steps:
        step.dependencies = list_dependencies(step)
        # A final step counts all the other steps together as one more predecessor.
        step.pending_predecessor_count = len(step.predecessors) + step.plan.is_final
        step.pending_predecessor_count += job.is_awaiting_start
        for other in step.predecessors:
            other.successors.append(step)
        is_outdated = step.state_counts[SubjobState.QUEUED] or job.status.hold_reason
        if step.pending_predecessor_count and is_outdated:
            update_pending_states(state, step, step.subjobs)
    job.unfinished_step_count = len(job.steps)
    if len(job.final_steps) == len(job.steps):
        _unblock_final_steps(job)
    advance_steps(state, job.steps)


def advance_steps(state: SchedulerState, steps: Iterable[Step]) -> None:
    """Open each step whose predecessors have ended, and close each step whose subjobs have."""
    worklist = deque(steps)
    while worklist:
        step = worklist.popleft()
        if step.phase is StepPhase.WAITING and not step.pending_predecessor_count:
            step.phase = StepPhase.OPEN
            update_pending_states(state, step, step.subjobs)
        if step.phase is StepPhase.OPEN and not step.unfinished_count:
            worklist.extend(_close_step(state, step))


def update_pending_states(state: SchedulerState, step: Step, subjobs: Iterable[Subjob]) -> None:
    """Move each pending subjob to the state that now applies.

    Some subjobs may end, so call `advance_steps` afterwards.
    """
    forced_end = _get_forced_end(step)
    is_open = step.phase is StepPhase.OPEN
    followed = step.followed_step if is_open else None
    step_rank = compute_step_rank(step)
    shared_constraints = None
    has_queued = False
    for subjob in subjobs:
        if subjob.state not in PENDING_STATES:
            continue
        if subjob.latest_attempt and subjob.live_attempt:
            state.effects.attempts_to_revoke.append(subjob.latest_attempt)
        elif forced_end:
            end_unstarted_subjob(state, subjob, *forced_end)
        elif followed and followed.subjobs[subjob.index].state not in SUCCESSFUL_STATES:
            reason = f"step {followed.name} did not succeed"
            end_unstarted_subjob(state, subjob, SubjobState.SKIPPED, reason)
        elif subjob.hold_reason:
            state.transition_subjob(subjob, SubjobState.HELD, subjob.hold_reason)
        elif subjob.retry_at > state.now:
            state.transition_subjob(subjob, SubjobState.WAITING, subjob.reason)
            state.schedule_timer(subjob.retry_at, partial(_end_retry_delay, state, subjob))
        elif not is_open:
            state.transition_subjob(subjob, SubjobState.WAITING)
        else:
            state.transition_subjob(subjob, SubjobState.QUEUED)
            if subjob.spec or subjob.attempt_count or subjob.pinned_node_name:
                constraints = state.get_constraints(subjob)
            else:
                shared_constraints = shared_constraints or state.get_constraints(subjob)
                constraints = shared_constraints
            rank = step_rank | compute_subjob_rank(subjob)
            state.ready_queues.enqueue_subjob(subjob, constraints, rank)
            has_queued = True
    if has_queued:
        start_node_wait_timer(state, step)


def update_job_pending_states(state: SchedulerState, job: Job) -> None:
    """Apply `update_pending_states` to all of a job's subjobs, and then advance its steps."""
    for step in job.steps:
        update_pending_states(state, step, step.subjobs)
    advance_steps(state, job.steps)


def separate_ready_queues(state: SchedulerState, job: Job) -> None:
    """Give each step of `job` ready queues of its own, and move its queued subjobs there."""
    if not job.has_own_ready_queues:
        job.has_own_ready_queues = True
        for step in job.steps:
            queued = [subjob for subjob in step.subjobs if subjob.queue_entry]
            update_pending_states(state, step, queued)
        state.ready_queues.remove_stale_entries(job.state_counts[SubjobState.QUEUED])


def end_unstarted_subjob(
    state: SchedulerState, subjob: Subjob, end_state: SubjobState, reason: str
) -> None:
    """End a pending subjob without running an attempt."""
    if end_state is SubjobState.FAILED:
        state.transition_subjob(subjob, SubjobState.WAITING)
        state.queue_notification(subjob.step.job, NotificationTrigger.FAILURE)
    is_step_waiting = subjob.step.phase is StepPhase.WAITING
    subjob.is_blocked_by_dependency = end_state is SubjobState.SKIPPED or is_step_waiting
    state.transition_subjob(subjob, end_state, reason)


def is_start_blocked(subjob: Subjob) -> bool:
    """Return whether a subjob that was already dispatched must no longer start."""
    step, followed = subjob.step, subjob.step.followed_step
    if subjob.hold_reason or step.phase is not StepPhase.OPEN or _get_forced_end(step):
        return True
    return bool(followed and followed.subjobs[subjob.index].state not in SUCCESSFUL_STATES)


def _get_forced_end(step: Step) -> tuple[SubjobState, str] | None:
    """Return the end state and reason of a step's pending subjobs, if none of them may start."""
    status = step.job.status
    if not step.plan.is_final:
        if status.cancel_reason:
            return SubjobState.CANCELLED, status.cancel_reason
        plan = step.plan if step.plan.role is StepRole.WORK else step.job.plan
        max_failures = plan.settings.max_failures
        if max_failures and status.failure_count >= max_failures:
            return SubjobState.SKIPPED, f"max_failures of {max_failures} was reached"
    if step.phase is not StepPhase.OPEN:
        return None
    if failed_step := _find_failed_dependency(step):
        return SubjobState.SKIPPED, f"step {failed_step.name} did not succeed"
    if reason := describe_missing_value(step):
        return SubjobState.FAILED, reason
    return None


def _find_failed_dependency(step: Step) -> Step | None:
    """Return a failed dependency of `step`, looking through join steps, which users never see."""
    failed_step = None
    while failed_step is None or not failed_step.subjobs:
        candidates = (failed_step or step).dependencies
        earlier = next((other for other in candidates if other.phase is StepPhase.FAILED), None)
        if earlier is None:
            break
        failed_step = earlier
    return failed_step


def _end_retry_delay(state: SchedulerState, subjob: Subjob) -> None:
    if subjob.state is SubjobState.WAITING and 0 < subjob.retry_at <= state.now:
        update_pending_states(state, subjob.step, [subjob])
        advance_steps(state, [subjob.step])


def _close_step(state: SchedulerState, step: Step) -> list[Step]:
    """End `step`, and return the steps that may now open."""
    if step.subjobs:
        failed_count = sum(step.state_counts[end_state] for end_state in UNSUCCESSFUL_STATES)
        has_failed = bool(failed_count) and not _is_tolerated(step, failed_count)
    else:
        has_failed = _find_failed_dependency(step) is not None
    step.phase = StepPhase.FAILED if has_failed else StepPhase.SUCCEEDED
    if step.plan.order:
        step.exported_values = collect_order_values(step)
    for successor in step.successors:
        successor.pending_predecessor_count -= 1
    job = step.job
    job.unfinished_step_count -= 1
    if not job.unfinished_step_count:
        _end_job(state, job)
    elif job.unfinished_step_count == len(job.final_steps) and not step.plan.is_final:
        _unblock_final_steps(job)
        return job.final_steps
    return step.successors


def _is_tolerated(step: Step, failed_count: int) -> bool:
    """Return whether `tolerated_failures` covers the step's unsuccessful subjobs.

    They include those skipped for a failure in the followed step, but a cancel is never covered.
    """
    tolerance = step.plan.settings.tolerated_failures
    if not tolerance or step.state_counts[SubjobState.CANCELLED] or _find_failed_dependency(step):
        return False
    if tolerance.endswith("%"):
        return 100 * failed_count <= Fraction(tolerance[:-1]) * step.subjob_count
    return failed_count <= int(tolerance)


def _unblock_final_steps(job: Job) -> None:
    for step in job.final_steps:
        step.pending_predecessor_count -= 1


def _end_job(state: SchedulerState, job: Job) -> None:
    state.active_jobs.pop(job.id, None)
    job.blockage = None
    if job.status.ended_at is None:
        job.status.ended_at = state.now
        state.effects.dirty_jobs[job] = None
        text = f"{job.plan.name} {describe_job_outcome(job)}"
        state.record_event(EventKind.END, job, str(job.id), text)
        state.queue_notification(job, NotificationTrigger.END)
        record_parent_state(state, job)
        # A node that only this job named is no longer listed.
        down_nodes = (node for node in state.nodes.values() if node.is_down)
        state.effects.nodes_with_usage_change |= dict.fromkeys(down_nodes)


def start_node_wait_timer(state: SchedulerState, step: Step) -> None:
    """Check after `node_wait_time` whether the nodes of the step's queued subjobs were reached."""
    # The timer holds a key, so that it does not keep an ended job in memory.
    key = step.job.id, step.index
    if key not in state.steps_with_node_wait_timer:
        state.steps_with_node_wait_timer.add(key)
        due_at = state.now + step.plan.settings.node_wait_time
        state.schedule_timer(due_at, partial(_handle_node_wait_timeout, state, *key))


def _handle_node_wait_timeout(state: SchedulerState, job_id: int, step_index: int) -> None:
    state.steps_with_node_wait_timer.discard((job_id, step_index))
    # A reload may have removed steps.
    if (job := state.active_jobs.get(job_id)) and step_index < len(job.steps):
        _skip_unschedulable_subjobs(state, job.steps[step_index])


def skip_oversized_subjobs(state: SchedulerState) -> None:
    """Skip the queued subjobs that, by the sizes now known of their nodes, can never fit."""
    while queues := state.ready_queues.take_unchecked_queues():
        steps: dict[Step, None] = {}
        for queue in queues:
            if reason := describe_shortage(queue.constraints, queue.eligible_nodes):
                for entry in queue.entries:
                    if (subjob := entry[1]).queue_entry is entry:
                        skip_queued_subjob(state, subjob, reason)
                        steps[subjob.step] = None
                queue.entries.clear()
                state.ready_queues.invalidate_target_nodes()
        advance_steps(state, steps)


def skip_queued_subjob(state: SchedulerState, subjob: Subjob, reason: str) -> None:
    subjob.is_blocked_by_dependency = False
    state.transition_subjob(subjob, SubjobState.SKIPPED, reason)
    state.queue_notification(subjob.step.job, NotificationTrigger.FAILURE)


def _skip_unschedulable_subjobs(state: SchedulerState, step: Step) -> None:
    """Skip the queued subjobs that can never fit, or whose nodes were not reached in time."""

    @cache
    def get_skip_reason(constraints: SchedulingConstraints) -> str | None:
        nodes = state.get_eligible_nodes(constraints)
        if shortage := describe_shortage(constraints, nodes):
            return shortage
        return _describe_unreached_nodes(step.job, constraints, nodes)

    if step.state_counts[SubjobState.QUEUED]:
        for subjob in step.subjobs:
            if subjob.queue_entry and (reason := get_skip_reason(state.get_constraints(subjob))):
                skip_queued_subjob(state, subjob, reason)
    advance_steps(state, [step])


def _describe_unreached_nodes(
    job: Job, constraints: SchedulingConstraints, nodes: list[Node]
) -> str | None:
    """Return a skip reason if too few of `nodes` have been connected since `job` was activated."""
    since = job.status.activated_at
    reached = [node for node in nodes if node.is_up or node.last_connected_at >= since]
    faulty = [node for node in reached if constraints.gpu_count and node.has_failed_gpu_discovery]
    working = (node for node in reached if node not in faulty)
    if may_ever_fit(constraints, working) or any(node.drain_reason for node in nodes):
        return None
    if faulty:
        return f"{faulty[0].name} cannot list its GPUs: {faulty[0].gpu_error}"
    first, *others = (node for node in nodes if node not in reached)
    suffix = f" ({format_count(len(others), 'other node')} too)" if others else ""
    return f"{first.name} was never reached{suffix}: {first.disconnect_reason or 'no response yet'}"
