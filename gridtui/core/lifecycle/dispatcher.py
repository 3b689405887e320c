"""Decides which queued subjobs start now, and on which nodes."""

from gridtui.core.lifecycle import slot_lending
from gridtui.core.lifecycle.attempt_transitions import create_attempts
from gridtui.core.lifecycle.prefetch import prefetch_subjobs
from gridtui.core.lifecycle.slotless_dispatch import dispatch_slotless_subjobs
from gridtui.core.lifecycle.step_transitions import skip_oversized_subjobs
from gridtui.core.model import Node
from gridtui.core.scheduling.queue_heaps import ReadyQueue
from gridtui.core.scheduling.reservations import Reservations
from gridtui.core.scheduling.scheduler_state import SchedulerState

MAX_STARTS_PER_DISPATCH = 1024
"""A batch queue has no slots to fill, so a large array would otherwise stall every client."""


def dispatch_subjobs(state: SchedulerState) -> None:
    """Create an attempt for each queued subjob that can start, in order of rank.

    It stops after MAX_STARTS_PER_DISPATCH, and sets `state.is_dispatch_incomplete`.
    """
    queues = state.ready_queues
    skip_oversized_subjobs(state)
    if queues.slotless_queues:
        dispatch_slotless_subjobs(state)
    if state.slot_loans:
        slot_lending.update_lent_slots(state)
    reservations = Reservations()
    max_attempt_id = state.last_attempt_id + MAX_STARTS_PER_DISPATCH
    state.is_dispatch_incomplete = False
    while queue := queues.find_best_queue(reservations.get_gap):
        if state.last_attempt_id >= max_attempt_id:
            state.is_dispatch_incomplete = True
            break
        if not _start_head(state, queue, reservations, max_attempt_id - state.last_attempt_id):
            _reserve_for_head(state, queue, reservations)
            queues.skip_queue(queue)
    queues.restore_skipped_queues()
    # What is reserved becomes available if its subjob starts elsewhere, or leaves its queue.
    queues.candidate_nodes |= dict.fromkeys(reservations.amounts_by_node)
    if state.is_dispatch_incomplete:
        state.nodes_to_prefetch |= state.effects.nodes_with_usage_change
        return
    lending_nodes = _dispatch_to_lent_slots(state, reservations) if state.slot_loans else ()
    # A runner does not know that slots are lent, so it would not start prefetched attempts.
    prefetch_subjobs(state, excluded_nodes=lending_nodes)


def _dispatch_to_lent_slots(state: SchedulerState, reservations: Reservations) -> set[Node]:
    """Start subjobs of awaited jobs in the slots of the waiting attempts. Return their nodes."""
    queues, lending_nodes = state.ready_queues, slot_lending.update_lent_slots(state)
    for queue in queues.list_job_queues(slot_lending.list_borrowers(state)):
        slot_lending.update_lent_slots(state, queue.entries[0][1].step.job)
        # A subjob with a reservation may be waiting for a lender to end.
        reservations.release_reservations(lending_nodes)
        while queues.check_ready(queue) and _start_head(state, queue, reservations):
            pass
    slot_lending.update_lent_slots(state)
    return lending_nodes


def _start_head(
    state: SchedulerState, queue: ReadyQueue, reservations: Reservations, max_count: int = 1
) -> bool:
    """Create an attempt for the head of `queue` if it fits, and return whether it does.

    If it is a range, up to `max_count` of its members may start on the same node.
    """
    head, constraints = queue.entries[0][1], queue.constraints
    allocations = reservations.allocate_subjob(constraints, queue.target_nodes)
    if allocations:
        count = 1
        if head.count > 1:
            count = min(max_count, reservations.count_joint_starts(constraints, allocations[0][0]))
        create_attempts(state, head, allocations, constraints, max_count=count)
    return allocations is not None


def _reserve_for_head(state: SchedulerState, queue: ReadyQueue, reservations: Reservations) -> None:
    """Reserve what the head of `queue` needs, if only newer attempts are in its way."""
    last_older_id = state.last_attempt_id
    if queue.may_reserve:
        rank, subjob = queue.entries[0]
        if queue.reservation is None or queue.reservation[0] is not subjob:
            queue.reservation = subjob, last_older_id
        last_older_id = queue.reservation[1]
        reservations.reserve_request(queue.constraints, queue.target_nodes, rank, last_older_id)
    reservations.record_skipped_queue(queue.target_nodes, last_older_id)
