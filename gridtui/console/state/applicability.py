"""Decides from a row's state whether to offer an operation. The engine checks it again."""

from gridtui.core.reporting.views import JobView, NodeView, SubjobView
from gridtui.core.states import (
    LIVE_STATES,
    PENDING_STATES,
    TERMINAL_STATES,
    UNSUCCESSFUL_STATES,
    ConnectionState,
    JobState,
    SubjobState,
)

_ALL_STATES = frozenset(SubjobState)
_STATES_BY_OPERATION = {
    "cancel": _ALL_STATES - TERMINAL_STATES,
    "kill": _ALL_STATES - TERMINAL_STATES,
    "hold": PENDING_STATES - {SubjobState.HELD},
    "release": frozenset({SubjobState.HELD}),
    "signal": LIVE_STATES,
    "suspend": _ALL_STATES - TERMINAL_STATES - {SubjobState.CANCELLING},
    "resume-subjobs": _ALL_STATES - TERMINAL_STATES - {SubjobState.CANCELLING},
    "move": PENDING_STATES,
    "rerun": TERMINAL_STATES,
    "accept": UNSUCCESSFUL_STATES,
    # A prefetched subjob is QUEUED on its node.
    "give-up": frozenset({SubjobState.UNKNOWN, SubjobState.CANCELLING, SubjobState.QUEUED}),
}


def applies_to_subjob(operation_name: str, subjob: SubjobView) -> bool:
    return subjob.state in _STATES_BY_OPERATION.get(operation_name, _ALL_STATES)


def applies_to_job(operation_name: str, job: JobView) -> bool:
    is_active = job.ended_at is None
    match operation_name:
        case "cancel":
            # Cancelling a failed job releases its name.
            return is_active or job.state is JobState.FAILED
        case "hold" | "priority":
            return is_active
        case "release":
            is_held = job.state is JobState.HELD or SubjobState.HELD in job.state_counts
            # The hold of a job whose subjobs have all started shows only in its reason.
            return is_active and (is_held or bool(job.reason))
        case "forget":
            return not is_active
        case "rerun":
            return not UNSUCCESSFUL_STATES.isdisjoint(job.state_counts)
        case _:
            states = _STATES_BY_OPERATION.get(operation_name)
            return states is None or not states.isdisjoint(job.state_counts)


def applies_to_node(operation_name: str, node: NodeView) -> bool:
    match operation_name:
        case "drain":
            return not node.drain_reason or node.is_drain_automatic
        case "resume":
            return bool(node.drain_reason or node.reason)
        case _:
            return node.connection_state is not ConnectionState.UP
