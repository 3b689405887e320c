"""Explains what a subjob waits for, or why it ended."""

from gridtui.core.job_outcome import describe_job_outcome
from gridtui.core.model import Attempt, ConcurrencyLimit, Job, Node, Step, Subjob
from gridtui.core.reporting import resource_explanations
from gridtui.core.scheduling.blockages import BlockageFinder, find_node_blockage
from gridtui.core.scheduling.capacity import describe_shortage, is_node_too_small, list_usable_nodes
from gridtui.core.scheduling.constraints import SchedulingConstraints
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.scheduling.start_conditions import list_unmet_conditions
from gridtui.core.states import SUSPENDED_LABEL, UNSUCCESSFUL_STATES, SubjobState
from gridtui.formats.durations import format_duration
from gridtui.formats.nodesets import fold_node_names
from gridtui.formats.text import format_list
from gridtui.runner.shared.sizes import format_memory_size

# The states that need explaining, with the most informative first.
_STATE_PHRASES: dict[str, str] = {
    SubjobState.UNKNOWN: "is unknown",
    SubjobState.CANCELLING: "is cancelling",
    SUSPENDED_LABEL: "is suspended",
    SubjobState.QUEUED: "is queued",
    SubjobState.HELD: "is held",
    SubjobState.RUNNING: "is running",
    SubjobState.PREPARING: "is preparing",
    SubjobState.FINISHING: "is finishing",
    SubjobState.WAITING: "is waiting",
    SubjobState.FAILED: "failed",
    SubjobState.TIMED_OUT: "timed out",
    SubjobState.LOST: "was lost",
    SubjobState.CANCELLED: "was cancelled",
    SubjobState.SKIPPED: "was skipped",
    SubjobState.WARNING: "ended with a warning",
}


def explain_job(state: SchedulerState, job: Job, subjobs: list[Subjob]) -> str:
    """Return a line for `job`, and a line for the first of `subjobs` in each notable state.

    A straggler is preferred to the other running subjobs.
    """
    examples = {subjob.state_label: subjob for subjob in reversed(subjobs)}
    if stragglers := {attempt.subjob for attempt in job.stragglers if attempt.ended_at is None}:
        examples |= {
            subjob.state_label: subjob for subjob in reversed(subjobs) if subjob in stragglers
        }
    notable = [examples[key] for key in _STATE_PHRASES if key in examples]
    lines = [format_subjob_explanation(state, subjob) for subjob in notable]
    return "\n".join([f"Job {job.id} {describe_job_outcome(job)}.", *lines])


def format_subjob_explanation(state: SchedulerState, subjob: Subjob) -> str:
    """Return a sentence with the subjob's ID, state and explanation."""
    phrase = _STATE_PHRASES.get(subjob.state_label, subjob.state)
    return f"{subjob.id} {phrase}: {explain_subjob(state, subjob).rstrip('.')}."


def explain_subjob(state: SchedulerState, subjob: Subjob) -> str:
    """Return a clause that says what `subjob` waits for, where it runs, or why it ended."""
    if attempt := subjob.live_attempt:
        return _explain_live_attempt(state, attempt)
    if subjob.state is SubjobState.QUEUED:
        return _explain_queued(state, subjob)
    if subjob.state is SubjobState.WAITING:
        if subjob.retry_at > state.now:
            return f"{subjob.reason}, in {format_duration(subjob.retry_at - state.now)}"
        job = subjob.step.job
        if job.start_blockage:
            return job.start_blockage.format_sentences()
        if job.is_awaiting_start and (phrases := list_unmet_conditions(state, job)):
            return f"it waits for {format_list(phrases, 4, separator=', and for ')}"
        return _explain_dependencies(subjob.step)
    location = _format_location(subjob)
    if subjob.latest_attempt and subjob.state in UNSUCCESSFUL_STATES - {SubjobState.SKIPPED}:
        return f"{subjob.reason.rstrip('.')} (attempt {subjob.attempt_count} on {location})"
    return subjob.reason or f"exit status 0 on {location}"


def _format_location(subjob: Subjob) -> str:
    if subjob.latest_attempt and subjob.latest_attempt.batch_job_id:
        return f"{subjob.node_name}, in batch job {subjob.latest_attempt.batch_job_id}"
    return str(subjob.node_name)


def _explain_live_attempt(state: SchedulerState, attempt: Attempt) -> str:
    """Return what `attempt` waits for, or where and for how long it has been running."""
    node, subjob = state.nodes[attempt.node_name], attempt.subjob
    if blockage := BlockageFinder(state).find_attempt_blockage(attempt):
        return blockage.format_sentences()
    if not node.is_up:
        return f"{node.name} is still connecting"
    if attempt.kill_at is not None:
        seconds = max(0, round(attempt.kill_at - state.now))
        return f"{subjob.reason}. SIGTERM sent, SIGKILL in {seconds} s"
    if attempt.suspended_at is not None and subjob.is_suspended:
        duration = format_duration(max(0, state.now - attempt.suspended_at))
        return (
            f"{attempt.suspend_reason.rstrip('.') or 'Being resumed'}. Stopped on "
            f'{_format_location(subjob)} for {duration}. "gridtui resume {subjob.id}" continues it'
        )
    if subjob.reason:
        return subjob.reason
    if attempt.is_prefetched:
        return "sent to the scheduler" if attempt.is_batch else f"waiting for a slot on {node.name}"
    elapsed = max(0, state.now - (attempt.started_at or state.now))
    text = f"on {_format_location(subjob)} for {format_duration(elapsed)}"
    if straggler_text := subjob.step.job.stragglers.get(attempt):
        text += f", {straggler_text}"
    if usage := attempt.usage:
        text += f"; CPU {usage.cpu_percent}%, memory {format_memory_size(usage.memory_bytes)}"
    return text


def _explain_queued(state: SchedulerState, subjob: Subjob) -> str:
    """Return why a queued subjob has not been dispatched."""
    constraints = state.get_constraints(subjob)
    if blockage := BlockageFinder(state).find_subjob_blockage(subjob):
        return blockage.format_sentences()
    if limit := next((limit for limit in constraints.limits if limit.is_full), None):
        return _explain_full_limit(limit)
    nodes = state.get_eligible_nodes(constraints)
    if shortage := describe_shortage(constraints, nodes):
        return shortage
    if explanation := resource_explanations.explain_partly_held_resource(constraints):
        return explanation
    if limit := state.ready_queues.find_reserved_limit(constraints):
        return f"resource {limit.name} is reserved for an earlier subjob whose node is connecting"
    nodes = [node for node in nodes if not is_node_too_small(constraints, node)]
    usable = list_usable_nodes(constraints, nodes)
    causes = [_explain_busy_nodes(constraints, usable)] if usable else []
    if avoided := next((node for node in nodes if node not in usable), None):
        causes += filter(None, [_explain_avoided_node(subjob, constraints, avoided)])
    return ", and ".join(causes)


def _explain_busy_nodes(constraints: SchedulingConstraints, usable: list[Node]) -> str:
    """Return why none of the `usable` nodes has started a subjob with `constraints`."""
    if node := next((node for node in usable if not node.is_up or node.pause_reason), None):
        condition = f"paused: {node.pause_reason}" if node.is_up else "still connecting"
        return f"{node.name} is {condition}"
    if explanation := resource_explanations.explain_memory_or_gpus(constraints, usable):
        return explanation
    names = fold_node_names(node.name for node in usable)
    free_counts = [max(0, node.free_slot_count) for node in usable]
    free_count = sum(free_counts) if constraints.is_multi_node else max(free_counts)
    if free_count >= constraints.slot_count:
        if constraints.resource_counts:
            return (
                f"its resources, or the free slots on {names}, are reserved for an earlier subjob"
            )
        return f"the free slots on {names} are reserved for an earlier subjob"
    if constraints.slot_count > 1:
        return f"it needs {constraints.slot_count} slots on {names}, and {free_count} are free"
    return f"every slot on {names} is in use"


def _explain_avoided_node(
    subjob: Subjob, constraints: SchedulingConstraints, node: Node
) -> str | None:
    """Return why `subjob` does not use an eligible `node`, unless it prefers an earlier one."""
    if blockage := find_node_blockage(node, subjob.step):
        return blockage.cause
    fault = subjob.step.launch_faults.get(node)
    if fault and fault.is_active:
        return f"{node.name} is excluded from this job for now: {fault.reason}"
    if node.name == constraints.avoided_node_name:
        return f"its retry avoids {node.name}"
    return None


def _explain_full_limit(limit: ConcurrencyLimit) -> str:
    if not limit.is_resource:
        return f"{limit.name} allows {limit.capacity} at once"
    subjobs = [attempt.subjob for attempt in limit.holders]
    holders = format_list(subjobs, 4, lambda subjob: f"{subjob.id} on {subjob.node_name}")
    return f"resource {limit.name} is held by {holders}"


def _explain_dependencies(step: Step) -> str:
    """Name the unfinished steps that `step` waits for, looking through join steps."""
    names: list[str] = []
    frontier, visited = [step], {step}
    while frontier:
        for other in frontier.pop().predecessors:
            if not other.has_ended and other not in visited:
                visited.add(other)
                if other.plan.command:
                    names.append(other.name)
                else:
                    frontier.append(other)
    if not names:
        return "it runs after all other steps have ended"
    return f"it runs after {'steps' if len(names) > 1 else 'step'} {format_list(names, 4)}"
