"""The states of subjobs, jobs and node connections, and the allowed subjob transitions.

A subjob is *pending* until it has an attempt that has started, *live* until that attempt ends, and
then *terminal*. A retry makes it pending again, and so does an operator's rerun. A job's state is
never set: `job_outcome` derives it from the job's subjobs.

`SchedulerState.transition_subjob` makes every subjob transition, and checks it against
ALLOWED_TRANSITIONS. The modules of `lifecycle` and `operations` decide which one to make.
"""

from collections.abc import Mapping
from enum import StrEnum


class SubjobState(StrEnum):
    """The state of a subjob. The values are stored, and appear in JSON output."""

    WAITING = "waiting"
    QUEUED = "queued"
    HELD = "held"
    PREPARING = "preparing"
    RUNNING = "running"
    FINISHING = "finishing"
    CANCELLING = "cancelling"
    UNKNOWN = "unknown"
    SUCCEEDED = "succeeded"
    WARNING = "warning"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"
    LOST = "lost"


class JobState(StrEnum):
    """The state of a job, derived from its subjobs. The values appear in JSON output."""

    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    CANCELLING = "cancelling"
    SUCCEEDED = "succeeded"
    WARNING = "warning"
    FAILED = "failed"
    CANCELLED = "cancelled"


BLOCKED_LABEL = "blocked"
"""Shown in place of the state of a job that cannot make progress without intervention."""
SUSPENDED_LABEL = "suspended"
"""Shown in place of RUNNING for a stopped subjob, and for a job whose live subjobs all are."""


class ConnectionState(StrEnum):
    """The state of a node's connection. IDLE means that no work has needed a connection."""

    IDLE = "idle"
    CONNECTING = "connecting"
    UP = "up"
    DOWN = "down"


PENDING_STATES = frozenset({SubjobState.WAITING, SubjobState.QUEUED, SubjobState.HELD})
EXECUTING_STATES = frozenset({SubjobState.PREPARING, SubjobState.RUNNING, SubjobState.FINISHING})
TRANSFER_STATES = EXECUTING_STATES - {SubjobState.RUNNING}
LIVE_STATES = EXECUTING_STATES | {SubjobState.CANCELLING, SubjobState.UNKNOWN}
SUCCESSFUL_STATES = frozenset({SubjobState.SUCCEEDED, SubjobState.WARNING})
FAILURE_STATES = frozenset({SubjobState.FAILED, SubjobState.TIMED_OUT, SubjobState.LOST})
UNSUCCESSFUL_STATES = FAILURE_STATES | {SubjobState.CANCELLED, SubjobState.SKIPPED}
TERMINAL_STATES = SUCCESSFUL_STATES | UNSUCCESSFUL_STATES

_ATTEMPT_END_STATES = TERMINAL_STATES - {SubjobState.SKIPPED}
_FROM_HELD = PENDING_STATES | {SubjobState.CANCELLED, SubjobState.SKIPPED}
# A retry, or an attempt that its node returned, goes back to WAITING.
_FROM_EXECUTING = LIVE_STATES | _ATTEMPT_END_STATES | {SubjobState.WAITING}

ALLOWED_TRANSITIONS: dict[SubjobState, frozenset[SubjobState]] = {
    SubjobState.HELD: _FROM_HELD,
    # A flow order fails without an attempt if a value that it needs is missing.
    SubjobState.WAITING: _FROM_HELD | {SubjobState.FAILED},
    # A prefetched subjob stays QUEUED until its node reports progress or a result.
    SubjobState.QUEUED: PENDING_STATES | LIVE_STATES | TERMINAL_STATES,
    **dict.fromkeys(EXECUTING_STATES, _FROM_EXECUTING),
    SubjobState.UNKNOWN: _FROM_EXECUTING | {SubjobState.QUEUED},
    SubjobState.CANCELLING: _ATTEMPT_END_STATES,
    # A rerun leads to WAITING, and an accept to WARNING.
    **dict.fromkeys(TERMINAL_STATES, frozenset({SubjobState.WAITING, SubjobState.WARNING})),
}


def build_label_counts(counts: Mapping[SubjobState, int], suspended_count: int) -> dict[str, int]:
    """Return the nonzero `counts` in order, with the suspended subjobs apart from the running."""
    label_counts: dict[str, int] = {}
    for state in SubjobState:
        label_counts[state] = counts.get(state, 0)
        if state is SubjobState.RUNNING:
            label_counts[state] -= suspended_count
            label_counts[SUSPENDED_LABEL] = suspended_count
    return {label: count for label, count in label_counts.items() if count}


def get_job_label(
    state: JobState, counts: Mapping[SubjobState, int], suspended_count: int, *, is_blocked: bool
) -> str:
    """Return the word that is shown for a job: its state, unless it is blocked or suspended."""
    if is_blocked:
        return BLOCKED_LABEL
    if suspended_count and suspended_count == sum(counts.get(key, 0) for key in LIVE_STATES):
        return SUSPENDED_LABEL
    return state


def format_state_counts(counts: Mapping[SubjobState, int], suspended_count: int = 0) -> str:
    """Format subjob counts as in "3 running, 1 failed", omitting zeros."""
    label_counts = build_label_counts(counts, suspended_count)
    parts = [f"{count:,} {label}" for label, count in label_counts.items()]
    return ", ".join(parts) or "no subjobs"


def format_job_state(state: str, *, has_ended: bool) -> str:
    """Format a job's state or label as the predicate of a sentence, such as "was cancelled"."""
    if not has_ended:
        return f"is {state}"
    phrases: dict[str, str] = {
        JobState.WARNING: "ended with warnings",
        JobState.CANCELLED: "was cancelled",
    }
    return phrases.get(state, state)
