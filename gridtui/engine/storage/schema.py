"""The records in the store's tables, and their conversion to and from the model.

An `array_like` record is stored by position, so its field order is part of the format, as is that
of the runner's AttemptResult. The plans, JobStatus, JobView and Event are stored by the keys that
their fields declare. `migrations` defines the tables.
"""

from typing import NamedTuple

from msgspec import Struct, field, structs

from gridtui.core.events import NotificationTrigger
from gridtui.core.model import (
    BATCH_NODE_NAME,
    Attempt,
    AttemptLocation,
    BacklogLocation,
    BatchLocation,
    NodeLocation,
    PoolLocation,
    StopIntent,
    Subjob,
)
from gridtui.core.resources import GrownLimits
from gridtui.core.states import SubjobState
from gridtui.runner.shared.process_limits import ProcessLimits
from gridtui.runner.shared.protocol import AttemptResult

JOB_TABLE_NAMES = (
    "plans",
    "steps",
    "subjobs",
    "subjob_ranges",
    "attempts",
    "events",
    "notifications",
    "requests",
    "job_names",
    "timings",
    "waits",
)


class AttemptRecord(Struct, array_like=True, gc=False):
    """The stored fields of an Attempt, under the same names."""

    id: int
    number: int
    node_name: str
    slot_allocations: tuple[tuple[str, int], ...]
    location: str
    """A node's journal id, a pool's tag, TAG/INDEX/COUNT in a version 1 spool, or "" if none."""
    dispatched_at: float
    started_at: float | None
    is_prefetched: bool
    stop_intent: StopIntent | None
    ended_at: float | None
    exit_status: int | None
    signal_number: int | None
    batch_host: str | None
    message_count: int
    batch_job_id: str | None
    memory_bytes: int = 0
    gpu_ids: tuple[str, ...] = ()
    is_outdated: bool = False
    suspend_reason: str = ""
    suspended_at: float | None = None
    suspended_seconds: float = 0
    last_line: str = ""


class SubjobRecord(Struct, array_like=True, gc=False):
    """The stored fields of a Subjob, under the same names."""

    state: SubjobState
    reason: str
    hold_reason: str
    is_blocked_by_dependency: bool
    attempt_count: int
    retry_count: int
    retry_at: float
    pinned_node_name: str
    output_values: dict[str, str | None] | None
    latest_attempt: AttemptRecord | None
    grown_limits: GrownLimits | None = None


class RunnerAccount(NamedTuple):
    """The Unix account under which a runner runs."""

    user: str
    home_directory: str


class AttemptHistoryRecord(Struct, array_like=True, gc=False):
    """An attempt with its runner's result, from which its report and timeline are rebuilt."""

    attempt: AttemptRecord
    state: SubjobState
    reason: str
    account: RunnerAccount
    result: AttemptResult
    is_fetched: bool = False
    """Whether the attempt's output and report have been fetched to the engine's host."""


class NodeRecord(Struct):
    """The stored fields of a Node."""

    drain_reason: str = field(name="drained")
    has_abandoned_attempts: bool = field(name="abandoned")
    last_connected_at: float | None = field(name="last_up")
    """None while the node is up."""


class NotificationRecord(Struct, frozen=True):
    """An undelivered notification, with all that is needed to run its command."""

    id: str = field(name="id")
    job_id: int | None = field(name="job")
    trigger: NotificationTrigger = field(name="trigger")
    command: str = field(name="command")
    directory: str = field(name="directory")
    environ: dict[str, str] = field(name="environ")
    umask: int = field(name="umask")
    timeout_seconds: float = field(name="timeout")
    text: str = field(name="text")
    retry_count: int = field(name="retries", default=0)
    """The number of retries that have been started."""
    process_limits: ProcessLimits | None = field(name="limits", default=None)


def _encode_location(location: AttemptLocation) -> str:
    if type(location) is NodeLocation:
        return location.journal_id
    return "/".join(map(str, location))


def _decode_location(record: AttemptRecord) -> AttemptLocation:
    if record.node_name != BATCH_NODE_NAME:
        return NodeLocation(record.location)
    if not record.location:
        return BacklogLocation()
    if "/" not in record.location:
        return PoolLocation(record.location)
    tag, array_index, batch_job_count = record.location.split("/")
    return BatchLocation(tag, int(array_index), int(batch_job_count))


def build_attempt_record(attempt: Attempt) -> AttemptRecord:
    # With more than 15 keywords, CPython builds a dict for the call, which is ten times slower.
    return AttemptRecord(
        attempt.id,
        attempt.number,
        attempt.node_name,
        attempt.slot_allocations,
        _encode_location(attempt.location) if attempt.ended_at is None else "",
        attempt.dispatched_at,
        attempt.started_at,
        attempt.is_prefetched,
        attempt.stop_intent,
        attempt.ended_at,
        attempt.exit_status,
        attempt.signal_number,
        attempt.batch_host,
        attempt.message_count,
        attempt.batch_job_id,
        attempt.memory_bytes,
        attempt.gpu_ids,
        attempt.is_outdated,
        attempt.suspend_reason,
        attempt.suspended_at,
        attempt.suspended_seconds,
        attempt.last_line,
    )


def build_subjob_record(subjob: Subjob) -> SubjobRecord:
    attempt = subjob.latest_attempt
    return SubjobRecord(
        state=subjob.state,
        reason=subjob.reason,
        hold_reason=subjob.hold_reason,
        is_blocked_by_dependency=subjob.is_blocked_by_dependency,
        attempt_count=subjob.attempt_count,
        retry_count=subjob.retry_count,
        retry_at=subjob.retry_at,
        pinned_node_name=subjob.pinned_node_name,
        output_values=subjob.output_values,
        latest_attempt=build_attempt_record(attempt) if attempt else None,
        grown_limits=subjob.grown_limits,
    )


def restore_attempt(subjob: Subjob, record: AttemptRecord) -> Attempt:
    fields = structs.asdict(record)
    fields["location"] = _decode_location(record)
    return Attempt(subjob=subjob, **fields)


def restore_subjobs(subjobs: list[Subjob], record: SubjobRecord) -> None:
    """Apply one record to `subjobs`, without updating the counts of their step and job."""
    attempt = record.latest_attempt
    # The state of a live attempt is not stored: its runner reports it again.
    state = SubjobState.QUEUED if attempt and attempt.ended_at is None else record.state
    for subjob in subjobs:
        subjob.state = state
        subjob.reason = record.reason
        subjob.hold_reason = record.hold_reason
        subjob.is_blocked_by_dependency = record.is_blocked_by_dependency
        subjob.attempt_count = record.attempt_count
        subjob.retry_count = record.retry_count
        subjob.retry_at = record.retry_at
        subjob.pinned_node_name = record.pinned_node_name
        subjob.grown_limits = record.grown_limits
        subjob.output_values = record.output_values
        subjob.latest_attempt = restore_attempt(subjob, attempt) if attempt else None
