"""Finds out whether a job, a queued subjob or an attempt can make progress without intervention."""

from gridtui.core.model import Attempt, Blockage, ConcurrencyLimit, Job, Node, Step, Subjob
from gridtui.core.resources import ResourceAmounts
from gridtui.core.scheduling.capacity import (
    count_fitting_slots,
    describe_shortage,
    format_amounts,
    get_max_capacity,
    is_node_too_small,
)
from gridtui.core.scheduling.constraints import SchedulingConstraints, get_required_node_names
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import SubjobState
from gridtui.formats.text import format_count

_FAULT_REMEDY = "Fix that, and the job continues by itself"


def may_have_blocked_jobs(state: SchedulerState) -> bool:
    """Return whether there is any condition that can block a job."""
    steps = (step for job in state.active_jobs.values() for step in job.steps)
    return bool(
        state.store_error
        or state.slot_loans
        or any(find_node_blockage(node) for node in state.nodes.values())
        or any(job.start_blockage for job in state.active_jobs.values())
        or any(step.launch_faults for step in steps)
        or any(attempt.is_stalled for attempt in state.live_attempts.values())
    )


def find_node_blockage(node: Node, step: Step | None = None) -> Blockage | None:
    """Return why `node` starts no subjob, or none of `step`, until an operator acts."""
    if node.is_down:
        cause = f"{node.name} is unreachable: {node.disconnect_reason}"
        return Blockage(cause, f'"gridtui nodes check {node.name}" tries to connect now')
    if node.drain_reason:
        cause = f"{node.name} is drained ({node.drain_reason})"
        return Blockage(cause, f'"gridtui nodes resume {node.name}" lets it start subjobs again')
    if node.fault:
        cause = f"{node.name} can start no subjob: {node.fault.reason}"
        return Blockage(cause, f'{_FAULT_REMEDY}. "gridtui nodes check {node.name}" tests the node')
    fault = step and step.launch_faults.get(node)
    return Blockage(fault.reason, _FAULT_REMEDY) if fault and fault.is_blocking else None


class BlockageFinder:
    """Answers for one moment of the scheduler's state, and caches what jobs have in common."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._store_blockage = state.store_error and Blockage(state.store_error, _FAULT_REMEDY)
        new_attempts = state.effects.attempts_to_launch
        self._unsent_attempts = set(new_attempts if state.store_error else ())
        self._new_attempts_by_job = {attempt.subjob.step.job: attempt for attempt in new_attempts}
        self._blockages_by_constraints: dict[SchedulingConstraints, Blockage | None] = {}
        self._blocked_attempts: dict[Node, dict[Attempt, Blockage]] = {}

    def find_job_blockage(self, job: Job) -> Blockage | None:
        """Return a blockage if some subjob of `job` has one, and no other can make progress.

        A subjob that is held, or that waits for earlier steps, counts as neither.
        """
        if job.is_awaiting_start:
            return job.start_blockage
        if job.state_counts[SubjobState.RUNNING] and not job.has_had_blocked_attempts:
            return None
        # Short subjobs are never reported as running, and must not pay for the search below.
        attempt = self._new_attempts_by_job.get(job)
        if attempt and attempt.ended_at is None and not self._find_own_blockage(attempt):
            return None
        queued_subjob = attempt_blockage = None
        for step in job.steps:
            has_checked_numbered = False
            # The last subjobs are the most likely to be unfinished, so the search ends soonest.
            for subjob in reversed(step.subjobs) if step.unfinished_count else ():
                if subjob.queue_entry:
                    if not (subjob.spec or subjob.attempt_count or subjob.pinned_node_name):
                        if has_checked_numbered:
                            continue
                        has_checked_numbered = True
                    constraints = self._state.get_constraints(subjob)
                    if not self._find_queue_blockage(job, constraints):
                        return None
                    queued_subjob = subjob
                elif attempt := subjob.live_attempt:
                    if not (attempt_blockage := self._find_own_blockage(attempt)):
                        return None
                elif subjob.state is SubjobState.WAITING and subjob.retry_at > self._state.now:
                    return None
        if attempt_blockage or queued_subjob is None:
            return attempt_blockage
        return self.find_subjob_blockage(queued_subjob)

    def find_subjob_blockage(self, subjob: Subjob) -> Blockage | None:
        """Return why a queued subjob cannot start unaided. The remedy names any move that helps."""
        state, job = self._state, subjob.step.job
        constraints = state.get_constraints(subjob)
        blockage = self._find_queue_blockage(job, constraints)
        is_bound = subjob.step.plan.can_change_node and get_required_node_names(subjob)
        if not (blockage and is_bound) or self._store_blockage:
            return blockage
        nodes = state.get_eligible_nodes(constraints)
        if not all(find_node_blockage(node, subjob.step) for node in nodes):
            return blockage
        own_nodes = map(state.get_or_create_node, state.get_own_node_names(subjob))
        needs_new_node = all(find_node_blockage(node, subjob.step) for node in own_nodes)
        option = " --to NODE" if needs_new_node else ""
        command = f"gridtui move {job.id} --from {nodes[0].name}{option}"
        return blockage._replace(remedy=f'{blockage.remedy}. "{command}" uses another node')

    def find_attempt_blockage(self, attempt: Attempt) -> Blockage | None:
        node, subjob = self._state.nodes[attempt.node_name], attempt.subjob
        if self._store_blockage and attempt in self._unsent_attempts:
            return self._store_blockage
        if node.is_down:
            next_step = (
                "the cancel is applied" if attempt.stop_intent else "its result is collected"
            )
            return Blockage(
                f"{node.name} is unreachable: {node.disconnect_reason}",
                f"When it returns, {next_step}. "
                f'If it will not, run "gridtui give-up --node {node.name}"',
            )
        if attempt.is_batch_unreachable:
            remedy = f'If it stays unreachable, run "gridtui give-up {subjob.id}"'
            return Blockage(subjob.reason, remedy)
        return attempt.blockage

    def _find_own_blockage(self, attempt: Attempt) -> Blockage | None:
        """Return why `attempt` is no progress for its job, as when it only retests a fault."""
        if blockage := self.find_attempt_blockage(attempt):
            return blockage
        node, step = self._state.nodes[attempt.node_name], attempt.subjob.step
        fault = node.fault or step.launch_faults.get(node)
        if fault and fault.is_blocking and attempt.id > fault.last_attempt_id:
            return find_node_blockage(node, step)
        return None

    def _find_queue_blockage(self, job: Job, constraints: SchedulingConstraints) -> Blockage | None:
        """Return why the queued subjobs of `job` with `constraints` cannot start unaided."""
        if self._store_blockage:
            return self._store_blockage
        for limit, count in constraints.iter_limit_counts():
            if blockage := self._find_limit_blockage(job, limit, count):
                return blockage
        key = constraints._replace(limits=(), resource_counts=())
        if key not in self._blockages_by_constraints:
            self._blockages_by_constraints[key] = self._find_slot_blockage(key)
        return self._blockages_by_constraints[key]

    def _find_limit_blockage(
        self, job: Job, limit: ConcurrencyLimit, count: int
    ) -> Blockage | None:
        """Return a blockage if holders that cannot end before `job` leave under `count` units."""
        blockage: Blockage | None
        example, missing_count = None, count - limit.free_count
        for holder, held_count in limit.holders.items():
            if missing_count <= 0:
                break
            subjob = holder.subjob
            prefix = f"resource {limit.name} is held by {subjob.id} on {subjob.node_name}"
            if (holder, job) in self._state.slot_loans:
                remedy = f'Run "gridtui cancel {job.id}", or raise the resource\'s capacity'
                blockage = Blockage(f"{prefix}, which waits for this job", remedy)
            elif not (blockage := self.find_attempt_blockage(holder)):
                missing_count -= held_count
            elif limit.is_resource:
                blockage = blockage._replace(cause=f"{prefix}, and {blockage.cause}")
            example = blockage or example
        return example if missing_count > 0 else None

    def _find_slot_blockage(self, constraints: SchedulingConstraints) -> Blockage | None:
        """Return a blockage if too little is on working nodes and free of blocked attempts."""
        nodes = self._state.get_eligible_nodes(constraints)
        # A subjob that can never fit is skipped, as is a slotless one whose node is unusable.
        if constraints.takes_no_slot or describe_shortage(constraints, nodes):
            return None
        blockages, available_count = [], 0
        for node in nodes:
            if is_node_too_small(constraints, node):
                continue
            if blockage := find_node_blockage(node, constraints.step):
                blockages.append(blockage)
                continue
            blocked_amounts, blockage = self._sum_blocked_amounts(node, constraints)
            amounts = get_max_capacity(node).subtract_amounts(blocked_amounts)
            available_count += count_fitting_slots(constraints, amounts)
            if available_count >= constraints.slot_count:
                return None
            if blockage:
                blockages.append(blockage)
                if constraints.is_node_order_strict:
                    break
        if len(blockages) < 2:
            return next(iter(blockages), None)
        others = format_count(len(blockages) - 1, "other node")
        cause = f"{blockages[0].cause.rstrip('.')}; {others} cannot be used either"
        return blockages[0]._replace(cause=cause)

    def _sum_blocked_amounts(
        self, node: Node, constraints: SchedulingConstraints
    ) -> tuple[ResourceAmounts, Blockage | None]:
        """Return what attempts that cannot end hold on `node`, and the blockage of one."""
        total, example = ResourceAmounts(), None
        for attempt, blockage in self._get_blocked_attempts(node).items():
            total = total.add_amounts(attempt.get_held_amounts(node))
            prefix = f"slots on {node.name} are held by {attempt.subjob.id}"
            example = blockage._replace(cause=f"{prefix}, and {blockage.cause}")
        # An attempt that waits for a job lends it slots, but keeps its memory and GPUs.
        for lender, job in self._state.slot_loans:
            is_awaited = constraints.step and constraints.step.job is job
            if is_awaited and lender in node.slots_by_attempt:
                kept = lender.get_held_amounts(node)._replace(slot_count=0)
                total = total.add_amounts(kept)
                if kept.subtract_amounts(constraints.request) != kept:
                    example = Blockage(
                        f"{lender.subjob.id} holds {format_amounts(kept)} on {node.name}, "
                        "and waits for this job",
                        f'Run "gridtui cancel {job.id}", and request less in one of the two',
                    )
        return total, example

    def _get_blocked_attempts(self, node: Node) -> dict[Attempt, Blockage]:
        if node not in self._blocked_attempts:
            blockages = self._blocked_attempts[node] = {}
            # A batch queue has unlimited slots, and may have very many attempts.
            for attempt in node.slots_by_attempt:
                if attempt.is_batch:
                    break
                may_be_blocked = attempt.blockage or attempt.node_name != node.name
                if may_be_blocked and (blockage := self.find_attempt_blockage(attempt)):
                    blockages[attempt] = blockage
        return self._blocked_attempts[node]
