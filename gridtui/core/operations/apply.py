"""Validates an operation for every selected job, and then applies it."""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.core.events import EventKind
from gridtui.core.job_outcome import get_job_state
from gridtui.core.lifecycle.attempt_transitions import finish_attempt, stop_attempt
from gridtui.core.lifecycle.job_start import stop_waiting
from gridtui.core.lifecycle.job_transitions import cancel_job
from gridtui.core.lifecycle.step_transitions import advance_steps, update_pending_states
from gridtui.core.model import AttemptOutcome, Subjob
from gridtui.core.operations import move, reload, rerun, suspend
from gridtui.core.operations.plan_changes import describe_changes
from gridtui.core.operations.request import OperationRequest, format_operator_reason
from gridtui.core.plan import JobPlan
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.selection import Selection
from gridtui.core.states import (
    LIVE_STATES,
    PENDING_STATES,
    SUCCESSFUL_STATES,
    TERMINAL_STATES,
    JobState,
    SubjobState,
)
from gridtui.core.subjob_ranges import count_members, freeze_ranges
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_count
from gridtui.runner.shared.protocol import EndReason

_ACTION_LABELS = {
    "cancel": "cancelling",
    "hold": "held",
    "release": "released",
    "rerun": "rerunning",
    "accept": "accepted",
    "give-up": "gave up",
}


def apply_operation(
    state: SchedulerState, request: OperationRequest, selections: list[Selection]
) -> list[str]:
    """Apply `request` to all selections or to none. Return a line of confirmation for each job."""
    if request.operation == "note":
        return _add_note(state, request, selections)
    if request.operation == "move":
        lines = _move_selections(state, request, selections)
    elif request.operation == "rerun" and request.plan:
        lines = _reload_and_rerun(state, request, selections, request.plan)
    else:
        lines = _apply_to_targets(state, request, selections)
    state.ready_queues.remove_stale_entries(sum(len(selection.subjobs) for selection in selections))
    return lines


def _record_operation(
    state: SchedulerState, request: OperationRequest, selection: Selection, text: str
) -> str:
    """Record the operation's event, and return its line of confirmation."""
    job, kind = selection.job, EventKind(request.operation)
    state.record_event(kind, job, selection.subject, text, request.operator, request.note)
    state.effects.dirty_jobs[job] = None
    return f"Job {job.id}: {text}."


def _freeze_selection(selection: Selection) -> Selection:
    """Return a read-only copy for messages, as planning may split the selected ranges."""
    return selection._replace(subjobs=freeze_ranges(selection.subjobs))


def _add_note(
    state: SchedulerState, request: OperationRequest, selections: list[Selection]
) -> list[str]:
    if not request.note.strip():
        raise InvalidInputError("The note is empty.")
    return [_record_operation(state, request, selection, "note added") for selection in selections]


def _move_selections(
    state: SchedulerState, request: OperationRequest, selections: list[Selection]
) -> list[str]:
    frozen_selections = list(map(_freeze_selection, selections))
    all_destinations = [move.plan_move(state, request, selection) for selection in selections]
    lines = []
    for selection, destinations in zip(frozen_selections, all_destinations, strict=True):
        lines.append(_record_operation(state, request, selection, move.describe_move(destinations)))
        move.move_subjobs(state, destinations)
    return lines


def _reload_and_rerun(
    state: SchedulerState, request: OperationRequest, selections: list[Selection], plan: JobPlan
) -> list[str]:
    """Give the selected job `plan`, and rerun those of the selected subjobs that it still has."""
    if len(selections) != 1:
        raise InvalidInputError("A reload is for one job at a time.")
    (selection,) = selections
    job = selection.job
    frozen_selection = _freeze_selection(selection)
    changes = reload.plan_reload(state, job, plan)
    descriptions, added = describe_changes(changes), changes.added_subjobs
    removed = set(changes.removed_subjobs)
    retained = [subjob for subjob in selection.subjobs if subjob not in removed]
    targets = rerun.select_rerun_targets(state, request, selection._replace(subjobs=retained))
    if not (added or removed or (descriptions and job.status.ended_at is None)):
        frozen_selection.require_subjobs(targets, "rerun", "has ended without success")
    rerun_selection = selection._replace(subjobs=targets)
    warning = _describe_stale_dependents(rerun_selection, reload.list_outdated_subjobs(changes))
    destinations = reload.plan_displaced_moves(state, changes)

    text = "reloaded"
    if targets or request.changes_steps:
        text += f", {_summarize_operation(request, targets)}"
    details = "; ".join(descriptions) or "nothing has changed"
    _record_operation(state, request, frozen_selection, f"{text}: {details}")
    reload.apply_reload(state, changes)
    rerun.rerun_subjobs(state, request, rerun_selection)
    pending = (
        subjob for subjob in _filter_pending(list(destinations)) if not subjob.pinned_node_name
    )
    move.move_subjobs(state, {subjob: destinations[subjob] for subjob in pending})
    lines = [f"  {description}" for description in descriptions or [details]]
    return [f"Job {job.id}: {text}.{warning}", *lines]


def _apply_to_targets(
    state: SchedulerState, request: OperationRequest, selections: list[Selection]
) -> list[str]:
    all_targets = [_select_targets(state, request, selection) for selection in selections]
    lines = []
    for selection, targets in zip(selections, all_targets, strict=True):
        job, subject = selection.job, selection.subject
        # A failed job can be cancelled, which releases its name.
        is_failed_job = selection.is_whole_job and get_job_state(job) is JobState.FAILED
        if request.operation == "cancel" and not (targets or is_failed_job):
            lines.append(f"{subject} had already ended.")
            continue
        text = _summarize_operation(request, targets)
        if request.operation in ("hold", "release") and selection.is_whole_job:
            text += _describe_started_subjobs(request, selection, targets)
        line = _record_operation(state, request, selection, text)
        selection = selection._replace(subjobs=targets)
        warning = _describe_stale_dependents(selection) if request.operation == "rerun" else ""
        _HANDLERS[request.operation](state, request, selection)
        lines.append(line + warning)
    return lines


def _select_targets(
    state: SchedulerState, request: OperationRequest, selection: Selection
) -> list[Subjob]:
    """Return the subjobs to which the operation applies, or raise. This changes nothing."""
    job, subjobs, is_whole_job = selection
    match request.operation:
        case "hold":
            if is_whole_job and job.status.ended_at is None:
                return _filter_pending(subjobs)
            pending = _filter_pending(subjobs)
            return selection.require_subjobs(pending, "hold", "is still to start")
        case "release":
            held = [subjob for subjob in _filter_unended(subjobs) if subjob.hold_reason]
            if is_whole_job and (
                job.status.hold_reason or (request.force and job.is_awaiting_start)
            ):
                return _filter_pending(held)
            if job.is_awaiting_start and not held:
                raise InvalidInputError(
                    f"Job {job.id} is not held, and waits for its start conditions.",
                    f'"gridtui release --force {job.id}" starts it without them.',
                )
            return selection.require_subjobs(held, "release", "is held")
        case "priority":
            _validate_priority(request, selection)
            return []
        case "rerun":
            targets = rerun.select_rerun_targets(state, request, selection)
            return selection.require_subjobs(targets, "rerun", "has ended without success")
        case "suspend":
            return suspend.select_suspend_targets(selection)
        case "resume":
            return suspend.select_resume_targets(selection)
        case "accept":
            return rerun.select_accept_targets(selection)
        case "give-up":
            unreachable = [subjob for subjob in subjobs if _can_give_up(state, request, subjob)]
            return selection.require_subjobs(unreachable, "give up", "is on an unreachable node")
        case _:
            return _filter_unended(subjobs)


def _filter_pending(subjobs: list[Subjob]) -> list[Subjob]:
    return [subjob for subjob in subjobs if subjob.state in PENDING_STATES]


def _filter_unended(subjobs: list[Subjob]) -> list[Subjob]:
    return [subjob for subjob in subjobs if subjob.state not in TERMINAL_STATES]


def _validate_priority(request: OperationRequest, selection: Selection) -> None:
    if not selection.is_whole_job:
        raise InvalidInputError(f"A priority is for a whole job: name {selection.job.id}.")
    try:
        SETTING_DEFINITIONS["priority"].value_type.parse(request.priority)
    except ValueError as error:
        raise InvalidInputError(f"The priority {error}.") from None


def _can_give_up(state: SchedulerState, request: OperationRequest, subjob: Subjob) -> bool:
    attempt = subjob.live_attempt
    if attempt is None or request.node_name not in (None, subjob.node_name):
        return False
    is_unknown = attempt.is_batch_unreachable or subjob.state is SubjobState.UNKNOWN
    return is_unknown or not state.nodes[attempt.node_name].is_up


def _cancel_subjobs(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    """Cancel the whole job, or the selected subjobs. A live attempt is asked to stop."""
    reason = format_operator_reason("Cancelled", request.operator, request.note)
    if selection.is_whole_job:
        cancel_job(state, selection.job, reason, request.is_immediate)
        return
    for subjob in selection.subjobs:
        if attempt := subjob.live_attempt:
            stop_attempt(state, attempt, reason, request.is_immediate)
        else:
            state.transition_subjob(subjob, SubjobState.CANCELLED, reason)
    advance_steps(state, selection.job.steps)
    state.jobs_to_check[selection.job] = None


def _set_hold(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    """Apply a hold or a release, as `request.operation` specifies, to `selection`."""
    job, subjobs, is_whole_job = selection
    reason = ""
    if request.operation == "hold":
        reason = format_operator_reason("Held", request.operator, request.note)
    if is_whole_job:
        job.status.hold_reason = reason
        # Live subjobs are included, because the hold applies to their retries.
        subjobs = _filter_unended(job.subjobs)
    for subjob in subjobs:
        subjob.hold_reason = reason
        state.effects.dirty_subjobs[subjob.change_key] = None
    for step, members in groupby(subjobs, attrgetter("step")):
        update_pending_states(state, step, members)
    if request.force and is_whole_job:
        job.status.has_unmet_conditions = False
        stop_waiting(state, job)
    advance_steps(state, job.steps)


def _set_priority(state: SchedulerState, request: OperationRequest, selection: Selection) -> None:
    selection.job.status.priority_override = request.priority
    for attempt in state.live_attempts.values():
        if attempt.is_prefetched and not attempt.is_batch:
            state.effects.attempts_to_revoke.append(attempt)
    for step in selection.job.steps:
        if step.state_counts[SubjobState.QUEUED]:
            update_pending_states(state, step, step.subjobs)
    advance_steps(state, selection.job.steps)


def _give_up_subjobs(
    state: SchedulerState, request: OperationRequest, selection: Selection
) -> None:
    reason = format_operator_reason("Given up", request.operator, request.note)
    for attempt in filter(None, [subjob.live_attempt for subjob in selection.subjobs]):
        node = state.nodes[attempt.node_name]
        node.has_abandoned_attempts = True
        state.mark_node_changed(node)
        finish_attempt(state, attempt, AttemptOutcome(EndReason.LOST, reason))


_HANDLERS: dict[str, Callable[[SchedulerState, OperationRequest, Selection], None]] = {
    "cancel": _cancel_subjobs,
    "hold": _set_hold,
    "release": _set_hold,
    "suspend": suspend.set_suspension,
    "resume": suspend.set_suspension,
    "priority": _set_priority,
    "rerun": rerun.rerun_subjobs,
    "accept": rerun.accept_subjobs,
    "give-up": _give_up_subjobs,
}


def _describe_stale_dependents(selection: Selection, outdated: Iterable[Subjob] = ()) -> str:
    """Name the successful dependents of a rerun. They may not be idempotent, so they do not run."""
    targets = set(selection.subjobs)
    dependents = dict.fromkeys([*rerun.find_dependent_subjobs(selection.subjobs), *outdated])
    stale = [
        subjob
        for subjob in dependents
        if subjob.state in SUCCESSFUL_STATES and subjob not in targets
    ]
    if not stale:
        return ""
    subject = Selection(selection.job, stale, is_whole_job=False).subject
    return f" These subjobs used the old results, and run again only if named: {subject}"


def _describe_started_subjobs(
    request: OperationRequest, selection: Selection, targets: list[Subjob]
) -> str:
    """Return a clause for the live subjobs of a job, whose hold applies only to their retries."""
    started = [subjob for subjob in selection.subjobs if subjob.state in LIVE_STATES]
    if request.operation == "release":
        counted = set(targets)
        started = [subjob for subjob in started if subjob.hold_reason and subjob not in counted]
    if not started:
        return ""
    return f", and any retries of {format_count(len(started), 'running subjob')}"


def _summarize_operation(request: OperationRequest, targets: list[Subjob]) -> str:
    """Return the operation's result as a phrase, such as "cancelling 3 subjobs"."""
    if request.operation in ("suspend", "resume"):
        return suspend.describe_suspension(request, targets)
    if request.operation == "priority":
        return f"priority set to {request.priority}"
    if request.operation == "release" and request.force:
        return "released, without its start conditions"
    if request.operation == "cancel" and not targets:
        return "cancelled"
    is_kill = request.operation == "cancel" and request.is_immediate
    action = "killing" if is_kill else _ACTION_LABELS[request.operation]
    text = f"{action} {format_count(count_members(targets), 'subjob')}"
    if request.node_name:
        text += f" on {request.node_name}"
    if request.directory:
        text += f" in {request.directory}"
    # A variable's value may be secret.
    changes = [f"{key} = {value}" for key, value in request.settings.items()]
    if changes := changes + [f"a new ${name}" for name in request.env]:
        text += f" with {', '.join(changes)}"
    return text
