"""Suspends and resumes subjobs. A suspend also holds the selected subjobs that have not started."""

from itertools import groupby
from operator import attrgetter

from gridtui.core.lifecycle.step_transitions import advance_steps, update_pending_states
from gridtui.core.lifecycle.suspensions import request_suspension
from gridtui.core.model import Subjob
from gridtui.core.operations.request import OperationRequest, format_operator_reason
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.selection import Selection
from gridtui.core.states import LIVE_STATES, TERMINAL_STATES, SubjobState
from gridtui.core.subjob_ranges import count_members
from gridtui.formats.text import format_count

_SUSPEND_ACTION = "Suspended"
_UNSUSPENDABLE_STATES = TERMINAL_STATES | {SubjobState.CANCELLING}


def select_suspend_targets(selection: Selection) -> list[Subjob]:
    """Return the subjobs to stop or hold. Unless it is a whole job, one must have an attempt."""
    targets = [subjob for subjob in selection.subjobs if subjob.state not in _UNSUSPENDABLE_STATES]
    if not (selection.is_whole_job or any(subjob.live_attempt for subjob in targets)):
        targets = []
    return selection.require_subjobs(targets, "suspend", "is running")


def select_resume_targets(selection: Selection) -> list[Subjob]:
    """Return the subjobs that a suspend has stopped or held."""
    targets = [
        subjob
        for subjob in selection.subjobs
        if subjob.state not in _UNSUSPENDABLE_STATES and _is_affected_by_suspend(subjob)
    ]
    status = selection.job.status
    if selection.is_whole_job and not status.ended_at and _is_suspend_reason(status.hold_reason):
        return targets
    return selection.require_subjobs(targets, "resume", "is suspended")


def _is_affected_by_suspend(subjob: Subjob) -> bool:
    attempt = subjob.live_attempt
    return bool(attempt and attempt.suspend_reason) or _is_suspend_reason(subjob.hold_reason)


def _is_suspend_reason(hold_reason: str) -> bool:
    """Return whether a hold comes from a suspend. A resume releases only those."""
    return hold_reason.startswith(f"{_SUSPEND_ACTION} ")


def set_suspension(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    """Apply a suspend or a resume, as `request.operation` specifies, to `selection`."""
    job, subjobs, is_whole_job = selection
    reason = ""
    if request.operation == "suspend":
        reason = format_operator_reason(_SUSPEND_ACTION, request.operator, request.note)
    if is_whole_job:
        job.status.hold_reason = _replace_hold_reason(job.status.hold_reason, reason)
    for subjob in subjobs:
        subjob.hold_reason = _replace_hold_reason(subjob.hold_reason, reason)
        state.effects.dirty_subjobs[subjob.change_key] = None
        if attempt := subjob.live_attempt:
            request_suspension(state, attempt, reason)
    for step, members in groupby(subjobs, attrgetter("step")):
        update_pending_states(state, step, members)
    advance_steps(state, job.steps)


def _replace_hold_reason(hold_reason: str, suspend_reason: str) -> str:
    """Return `suspend_reason`, unless `hold_reason` is that of a hold, which outlasts a resume."""
    is_explicit_hold = hold_reason and not _is_suspend_reason(hold_reason)
    return hold_reason if is_explicit_hold else suspend_reason


def describe_suspension(request: OperationRequest, targets: list[Subjob]) -> str:
    """Return a phrase such as "suspended 2 subjobs, and held 5 that have not started"."""
    is_suspend = request.operation == "suspend"
    started_count = sum(subjob.state in LIVE_STATES for subjob in targets)
    pending_count = count_members(targets) - started_count
    text = f"{'suspended' if is_suspend else 'resumed'} {format_count(started_count, 'subjob')}"
    if pending_count:
        text += f", and {'held' if is_suspend else 'released'} {pending_count:,} not yet started"
    return text
