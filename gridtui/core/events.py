"""The entries of the event log, and the triggers of notifications."""

from enum import StrEnum

from msgspec import Struct, field


class EventKind(StrEnum):
    """What an event reports. The values are stored, and appear in JSON output."""

    SUBMIT = "submit"
    END = "end"
    MESSAGE = "message"
    """A message from a subjob, such as its `exec_write`."""
    HOOK = "hook"
    """A failure of a hook or of a `notify` command."""
    FILE = "file"
    """A failure to write or transfer a subjob's file, as on a full disk."""
    BLOCKED = "blocked"
    """A job has been blocked for `node_wait_time`."""
    REJECTED = "rejected"
    """A submit was rejected, because another job holds its name."""
    LATE = "late"
    """A job misses its `due` time."""
    MISSED = "missed"
    """A scheduled run was skipped or missed."""
    SCHEDULE = "schedule"
    """A schedule was added, changed or removed."""
    NODE = "node"
    CONFIG = "config"
    FAILOVER = "failover"
    """A subjob went to another node than its previous step, as `failover` allows."""
    ENGINE = "engine"
    """The engine crashed, quarantined a job, or saw the system clock step."""
    # The remaining kinds are an operator's operations.
    CANCEL = "cancel"
    HOLD = "hold"
    RELEASE = "release"
    RERUN = "rerun"
    MOVE = "move"
    NOTE = "note"
    ACCEPT = "accept"
    GIVE_UP = "give-up"
    FORGET = "forget"
    PRIORITY = "priority"
    DRAIN = "drain"
    RESUME = "resume"
    """The end of a node's drain, or of a subjob's suspension."""
    SUSPEND = "suspend"
    SIGNAL = "signal"
    SHELL = "shell"


ANNOUNCED_EVENT_KINDS = frozenset({EventKind.MESSAGE, EventKind.HOOK, EventKind.FILE})
"""The kinds that the console and a waiting command show as they occur."""


class NotificationTrigger(StrEnum):
    """Why a job's `notify` command runs. The value is stored, and is passed as GRIDTUI_EVENT."""

    FAILURE = "failure"
    UNKNOWN = "unknown"
    BLOCKED = "blocked"
    REJECTED = "rejected"
    CRASH_LOOP = "crash-loop"
    MISSED = "missed"
    LATE = "late"
    END = "end"


class Event(Struct, frozen=True):
    """An entry of the event log. Events are stored, so each field declares its key."""

    id: int = field(name="id")
    occurred_at: float = field(name="time")
    kind: EventKind = field(name="kind")
    job_id: int | None = field(name="job")
    subject: str = field(name="subject")
    """The IDs or node names that the event concerns."""
    text: str = field(name="text")
    operator: str = field(name="operator", default="")
    note: str = field(name="note", default="")
