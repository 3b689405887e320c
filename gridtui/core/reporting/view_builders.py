"""Builds the views of jobs, subjobs and nodes from the scheduler's state."""

from collections.abc import Mapping

from gridtui.config.settings import LOCAL_NAME
from gridtui.core import job_outcome
from gridtui.core.model import BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME, Job, Node, Step, Subjob
from gridtui.core.order_values import get_display_values
from gridtui.core.reporting.failure_groups import build_failure_groups
from gridtui.core.reporting.views import (
    JobDetailView,
    JobView,
    NodeView,
    StepView,
    SubjobView,
)
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import (
    PENDING_STATES,
    TERMINAL_STATES,
    TRANSFER_STATES,
    SubjobState,
)
from gridtui.core.usage import SAMPLED_STATES
from gridtui.formats.nodesets import get_natural_sort_key

_MAX_STRAGGLER_EXAMPLES = 3
_FORECAST_EXPIRY_SECONDS = 10
"""How long after its predicted end a forecast that nobody has updated is still shown."""


def build_job_view(state: SchedulerState, job: Job) -> JobView:
    plan, status = job.plan, job.status
    reason = status.cancel_reason or status.hold_reason
    if job.blockage:
        reason = f"{reason}, and {job.blockage.cause}" if reason else job.blockage.cause
    if not reason and status.ended_at is not None and job_outcome.has_start_failed(job):
        reason = job.steps[0].subjobs[0].reason
    subjob = job.transferring_subjob
    stragglers = [item for item in job.stragglers.items() if item[0].ended_at is None]
    return JobView(
        id=job.id,
        name=plan.name,
        kind=plan.kind,
        state=job_outcome.get_job_state(job),
        exit_code=job_outcome.get_exit_code(job),
        reason=reason,
        queue=plan.location_label or plan.settings.queue,
        priority=job.priority,
        operator=job.submitter.operator,
        submitted_at=status.submitted_at,
        started_at=status.started_at,
        ended_at=status.ended_at,
        state_counts=_drop_zero_counts(job.state_counts),
        remaining_seconds=_get_remaining_seconds(job, state.now),
        is_overdue=status.is_overdue and _has_only_unreachable_attempts(state, job),
        transfer_progress=subjob.reason if subjob and subjob.state in TRANSFER_STATES else "",
        remedy=job.blockage.remedy if job.blockage else "",
        suspended_count=job.suspended_count,
        straggler_count=len(stragglers),
        straggler_examples={
            attempt.subjob.id: text for attempt, text in stragglers[:_MAX_STRAGGLER_EXAMPLES]
        },
    )


def _drop_zero_counts(counts: Mapping[SubjobState, int]) -> dict[SubjobState, int]:
    return {state: count for state, count in counts.items() if count}


def _get_remaining_seconds(job: Job, now: float) -> float | None:
    """Return the predicted time left, unless there is none or the job waits for something else."""
    status = job.status
    is_waiting = (
        status.hold_reason or job.suspended_attempts or job.blockage or job.is_awaiting_start
    )
    if is_waiting or status.cancel_reason or status.ended_at is not None:
        return None
    ends_at = job.forecast.ends_at if job.forecast else None
    if ends_at is None or now > ends_at + _FORECAST_EXPIRY_SECONDS:
        return None
    return max(0, ends_at - now)


def _has_only_unreachable_attempts(state: SchedulerState, job: Job) -> bool:
    attempts = state.get_live_attempts(job)
    return bool(attempts) and all(
        attempt.is_batch_unreachable or state.nodes[attempt.node_name].is_down
        for attempt in attempts
    )


def build_job_detail_view(state: SchedulerState, job: Job) -> JobDetailView:
    """Return the view of `job` with its steps, its failures and the nodes it may still use."""
    constraint_sets = {
        state.get_constraints(subjob) for step in job.steps for subjob in _sample_unfinished(step)
    }
    nodes = (
        node for constraints in constraint_sets for node in state.get_eligible_nodes(constraints)
    )
    return JobDetailView(
        job=build_job_view(state, job),
        steps=list(map(_build_step_view, job.steps)),
        failure_groups=build_failure_groups(state, job),
        settings=job.plan.settings,
        flow_source=job.plan.flow_source,
        node_names=sorted({node.name for node in nodes}),
        file_warnings=job.status.file_warnings,
    )


def _sample_unfinished(step: Step) -> list[Subjob]:
    """Return a step's unfinished subjobs. One stands for all numbered subjobs, which are alike."""
    if not step.unfinished_count:
        return []
    if step.plan.subjob_count:
        return step.subjobs[-1:]
    return [subjob for subjob in step.subjobs if subjob.state not in TERMINAL_STATES]


def _build_step_view(step: Step) -> StepView:
    return StepView(
        index=step.index,
        name=step.name,
        role=step.plan.role,
        command=step.plan.command,
        working_directory=step.plan.working_directory,
        state_counts=_drop_zero_counts(step.state_counts),
        order_values=get_display_values(step) if step.plan.order else {},
    )


def build_subjob_view(subjob: Subjob) -> SubjobView:
    """Return the view of `subjob`. If it waits to run again, its last attempt is omitted."""
    attempt = subjob.live_attempt if subjob.state in PENDING_STATES else subjob.latest_attempt
    spec = subjob.spec
    sampled = attempt if subjob.state in SAMPLED_STATES else None
    return SubjobView(
        step_index=subjob.step.index,
        index=subjob.index,
        id=subjob.id,
        name=subjob.name,
        state=subjob.state,
        reason=subjob.reason
        or (attempt.suspend_reason if attempt and attempt.suspended_at else ""),
        node_name=subjob.node_name if attempt else None,
        last_line=subjob.last_line,
        attempt_count=subjob.attempt_count,
        exit_status=attempt.exit_status if attempt else None,
        signal_number=attempt.signal_number if attempt else None,
        started_at=attempt.started_at if attempt else None,
        ended_at=attempt.ended_at if attempt else None,
        kill_at=attempt.kill_at if attempt else None,
        batch_job_id=attempt.batch_job_id if attempt else None,
        suspended_at=attempt.suspended_at if attempt else None,
        suspended_seconds=attempt.suspended_seconds if attempt else 0,
        usage=sampled.usage if sampled else None,
        straggler_text=subjob.step.job.stragglers.get(sampled, "") if sampled else "",
        parameters=subjob.step.plan.get_parameters(spec)
        if spec and spec.parameter_values
        else None,
    )


def is_node_visible(state: SchedulerState, node: Node) -> bool:
    """Return whether to list `node`: if it is configured, connected, drained or needed.

    The two built-in pseudo-nodes are listed only for a fault.
    """
    if node.name in (BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME):
        return bool(node.is_down or node.fault) and state.is_node_needed(node)
    config = state.config
    return bool(
        node.is_up
        or node.drain_reason
        or node.name == LOCAL_NAME
        or node.name in config.nodes
        or any(node.name in queue.nodes for queue in config.queues.values())
        or state.is_node_needed(node)
    )


def list_visible_nodes(state: SchedulerState) -> list[Node]:
    """Return the nodes to list, in natural order of their names."""
    nodes = (node for node in state.nodes.values() if is_node_visible(state, node))
    return sorted(nodes, key=lambda node: get_natural_sort_key(node.name))


def build_node_view(state: SchedulerState, node: Node) -> NodeView:
    queues = state.config.queues
    automatic_drain_reason = f"Drained automatically: {node.fault.reason}" if node.fault else ""
    return NodeView(
        name=node.name,
        host=state.config.get_node_config(node.name).host or node.name,
        connection_state=node.connection_state,
        reason=node.disconnect_reason or node.pause_reason,
        drain_reason=node.drain_reason or automatic_drain_reason,
        slot_count=node.slot_count or None,
        used_slot_count=min(node.used_slot_count, node.slot_count or node.used_slot_count),
        load_average=node.load_average if node.is_up else None,
        queue_names=[name for name, queue in queues.items() if node.name in queue.nodes],
        recent_failures=list(node.recent_failures),
        is_drain_automatic=bool(node.fault and not node.drain_reason),
        memory_bytes=node.memory_bytes or None,
        used_memory_bytes=node.used_memory_bytes,
        gpu_holders=_list_gpu_holders(node),
        gpu_error=node.gpu_error,
        usage=node.usage if node.is_up else None,
    )


def _list_gpu_holders(node: Node) -> dict[str, str | None] | None:
    if node.gpus is None and not node.held_gpus:
        return None
    gpus = [*(node.gpus or ()), *node.held_gpus]
    return {gpu.id: gpu.holder.subjob.id if gpu.holder else None for gpu in gpus}
