"""Lends the slots of a subjob that waits for another job, which might otherwise never start.

Only awaited jobs may use lent slots. If any job could, the next subjob of the lender's own job
would take them, and so on until all of its subjobs ran at once.
"""

from collections import Counter

from gridtui.core.lifecycle.step_transitions import separate_ready_queues
from gridtui.core.model import Attempt, Job, Node
from gridtui.core.scheduling.scheduler_state import SchedulerState


def start_loan(state: SchedulerState, lender: Attempt, borrower: Job) -> None:
    state.slot_loans[lender, borrower] += 1
    state.has_stale_blockages = True
    separate_ready_queues(state, borrower)


def end_loan(state: SchedulerState, lender: Attempt, borrower: Job) -> None:
    state.slot_loans -= Counter([(lender, borrower)])
    state.has_stale_blockages = True
    for node_name, _ in lender.slot_allocations:
        state.nodes[node_name].lent_slot_count = 0


def list_borrowers(state: SchedulerState) -> set[Job]:
    return {job for lender, job in state.slot_loans if lender.ended_at is None}


def update_lent_slots(state: SchedulerState, borrower: Job | None = None) -> set[Node]:
    """Set `lent_slot_count` for a dispatch to `borrower`, or to any job. Return the lenders' nodes.

    A lent slot that a borrower occupies is never counted twice. One that is unused is free only
    for `borrower`, and only if it was lent by a job that was submitted earlier or waits for it.
    """
    borrowers = list_borrowers(state)
    newest_id = borrower.id if borrower else 0
    lenders = {lender for lender, _ in state.slot_loans}
    eligible_lenders = {
        lender
        for lender, job in state.slot_loans
        if job.id <= newest_id or lender.subjob.step.job.id < newest_id
    }
    nodes = {state.nodes[name] for lender in lenders for name, _ in lender.slot_allocations}
    for node in nodes:
        lent_count = borrowed_count = spare_count = 0
        for attempt, slot_count in node.slots_by_attempt.items():
            job = attempt.subjob.step.job
            if attempt in lenders:
                lent_count += slot_count
                spare_count += slot_count if attempt in eligible_lenders else 0
            if job in borrowers:
                borrowed_count += slot_count
                spare_count -= slot_count if job.id <= newest_id else 0
        node.lent_slot_count = min(lent_count, borrowed_count + max(0, spare_count))
        state.ready_queues.candidate_nodes[node] = None
    return nodes
