"""The records of a journal, and the state of an attempt that they add up to."""

import os
import time
from enum import Enum
from math import inf
from typing import Any, Dict, List, NamedTuple, Optional

from .process.exits import ProcessExit
from .process.suspension import get_suspended_seconds
from .shared.protocol import AttemptResult, AttemptTrace, UserMessage

COMMAND_PROCESS_NAME = "command"


class RecordKind(str, Enum):
    """The type of a journal record, which determines its value. The values are stored."""

    START = "begun"  # a StartRecord
    PROCESS = "process"  # a ProcessRecord, which replaces any with the same name
    EXIT = "exit"  # a pid and its ProcessExit
    CHECKPOINT = "checkpoint"  # a dictionary that updates `JournalEntry.checkpoint`
    USER_MESSAGE = "said"  # a UserMessage
    PENDING_RESULTS = "held"  # a PendingResultsRecord
    RESULT = "ended"  # an AttemptResult
    DROP = "dropped"  # the ids of the attempts to remove
    WORKER = "worker"  # a worker's id and its pid, or None once it has been removed
    SESSION_LEADER = "leader"  # only in version 1: a pid, and the uptime before and after its spawn


class StartRecord(NamedTuple):
    """What another worker needs to adopt an attempt, and to clean up after it."""

    boot_id: str
    slot_count: int
    cancel_wait_seconds: float
    created_paths: List[str]  # the files and directories to remove
    trace: AttemptTrace
    monotonic_started_at: Optional[float] = None  # None in version 1, which has no PROCESS records
    time_limit_seconds: Optional[float] = None
    needs_template: bool = True  # whether its outcome depends on hooks or on collected output
    keep_background: bool = False
    workspace_state: Optional[Dict[str, Any]] = None
    slot_index: Optional[int] = None
    memory_limit_bytes: int = 0


class Suspension(NamedTuple):
    """For how long an operator has suspended an attempt. It is stored as a checkpoint."""

    finished_seconds: float = 0.0
    started_at: Optional[float] = None  # monotonic time, less its batch job's suspensions

    @property
    def is_active(self) -> bool:
        return self.started_at is not None

    def get_paused_seconds(self) -> float:
        """Return the time for which the attempt, its batch job or both have been suspended."""
        if self.started_at is None:
            return self.finished_seconds + get_suspended_seconds()
        return self.finished_seconds + time.monotonic() - self.started_at

    def begin_period(self) -> "Suspension":
        return self._replace(started_at=time.monotonic() - get_suspended_seconds())

    def end_period(self) -> "Suspension":
        return Suspension(self.get_paused_seconds() - get_suspended_seconds())


NEVER_SUSPENDED = Suspension()


class ProcessRecord(NamedTuple):
    """The launch of an attempt's command, or of one of its hooks."""

    name: str  # COMMAND_PROCESS_NAME, or the name of the hook
    launched_at: float  # monotonic time
    min_uptime_seconds: float  # the process started between these two
    max_uptime_seconds: Optional[float] = None
    pid: Optional[int] = None  # None during the launch, and 0 if that started no process
    suspended_seconds: float = 0.0  # `Suspension.get_paused_seconds` at the launch

    def get_deadline(self, limit_seconds: Optional[float], suspension: Suspension) -> float:
        """Return the monotonic time at which it has run for `limit_seconds`, unless suspended."""
        if limit_seconds is None:
            return inf
        paused_seconds = suspension.get_paused_seconds() - self.suspended_seconds
        return self.launched_at + limit_seconds + paused_seconds

    def has_start_ticks(self, start_ticks: int) -> bool:
        """Return whether a process that started `start_ticks` after the boot can be this one."""
        start_seconds = start_ticks / os.sysconf("SC_CLK_TCK")
        is_late = self.max_uptime_seconds and start_seconds > self.max_uptime_seconds + 0.001
        return start_seconds >= self.min_uptime_seconds - 0.02 and not is_late


class PendingResultsRecord(NamedTuple):
    """What another worker needs to resume the upload of an attempt's result files."""

    fetch_patterns: List[str]
    result: Optional[AttemptResult]  # None until only the upload remains
    is_committed: bool


class JournalEntry:
    """The journal's records for one attempt, both decoded and as the lines to keep."""

    __slots__ = (
        "checkpoint",
        "encoded_lines",
        "exits_by_pid",
        "pending_results",
        "processes",
        "result",
        "start_record",
        "user_messages",
    )

    def __init__(self) -> None:
        self.start_record: Optional[StartRecord] = None
        self.processes: Dict[str, ProcessRecord] = {}  # by name
        self.exits_by_pid: Dict[int, ProcessExit] = {}
        self.checkpoint: Dict[str, Any] = {}
        """The decisions that a worker which resumes the attempt could not make again."""
        self.user_messages: List[UserMessage] = []
        self.result: Optional[AttemptResult] = None
        self.pending_results: Optional[PendingResultsRecord] = None
        self.encoded_lines: List[str] = []

    @property
    def suspension(self) -> Suspension:
        return Suspension(*self.checkpoint.get("suspension", ()))

    def apply_record(self, kind: RecordKind, value: Any, line: str) -> None:
        """Add one decoded record, whose encoded form is `line`."""
        self.encoded_lines.append(line)
        if kind is RecordKind.PROCESS or kind is RecordKind.SESSION_LEADER:
            self.processes[value.name] = value
        elif kind is RecordKind.RESULT:
            self.result = value
        elif kind is RecordKind.START:
            self.start_record = value
        elif kind is RecordKind.EXIT:
            self.exits_by_pid[value[0]] = value[1]
        elif kind is RecordKind.CHECKPOINT:
            self.checkpoint.update(value)
        elif kind is RecordKind.USER_MESSAGE:
            self.user_messages.append(value)
        else:
            self.pending_results = value


def decode_record_value(kind: RecordKind, value: Any) -> Any:
    """Convert the JSON `value` of a record to the type that `kind` specifies."""
    if kind is RecordKind.START:
        record = StartRecord(*value)
        return record._replace(trace=AttemptTrace(*record.trace))
    if kind is RecordKind.PROCESS:
        return ProcessRecord(*value)
    if kind is RecordKind.SESSION_LEADER:
        pid, min_uptime_seconds, max_uptime_seconds = value
        return ProcessRecord(str(pid), 0.0, min_uptime_seconds, max_uptime_seconds, pid=pid)
    if kind is RecordKind.EXIT:
        return value[0], ProcessExit(*value[1])
    if kind is RecordKind.USER_MESSAGE:
        return UserMessage(*value)
    if kind is RecordKind.RESULT:
        result = AttemptResult(*value)
        return result._replace(trace=AttemptTrace(*result.trace))
    if kind is RecordKind.PENDING_RESULTS:
        patterns, result, is_committed = value
        result = result and decode_record_value(RecordKind.RESULT, result)
        return PendingResultsRecord(patterns, result, is_committed)
    return value
