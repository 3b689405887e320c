"""Immutable views of jobs, subjobs and nodes. Times are Unix seconds on the engine's clock."""

import re

from msgspec import Struct, field

from gridtui.config.settings import Settings
from gridtui.core.plan import JobKind, StepRole
from gridtui.core.states import (
    BLOCKED_LABEL,
    SUSPENDED_LABEL,
    ConnectionState,
    JobState,
    SubjobState,
    build_label_counts,
    get_job_label,
)
from gridtui.core.usage import AttemptUsage, NodeUsage
from gridtui.runner.shared.sizes import format_memory_size

_USED_MEMORY_PATTERN = re.compile(r"(?<=^Memory limit exceeded: used )\S+ of")
_PEAK_MEMORY_PATTERN = re.compile(r"; peak memory was [0-9.]+[KMGTP]")
_PATH_PATTERN = re.compile(
    r"""(?<![^\s'"(\[=:])(?![A-Za-z]+/[A-Za-z]+(?![\w./]))[\w.~-]*/[^\s'"():,\]]+"""
)
"""Matches a path, but not two words such as "Input/output"."""
_NUMBER_PATTERN = re.compile(
    r"0x[0-9a-f]+|\b(?=[a-f]*\d)[0-9a-f]{7,}\b|\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?"
)


class JobView(Struct, frozen=True):
    """A job's summary. The views of ended jobs are stored, so each field declares its key."""

    id: int = field(name="id")
    name: str = field(name="name")
    kind: JobKind = field(name="kind")
    state: JobState = field(name="state")
    exit_code: int | None = field(name="exit_code")
    """The exit code of a waiting submit, or None until the job ends."""
    reason: str = field(name="reason")
    queue: str = field(name="queue")
    priority: int = field(name="priority")
    operator: str = field(name="operator")
    submitted_at: float = field(name="submitted")
    started_at: float | None = field(name="started")
    ended_at: float | None = field(name="ended")
    state_counts: dict[SubjobState, int] = field(name="counts")
    """The number of subjobs in each state, omitting zeros."""
    remaining_seconds: float | None = field(name="time_left", default=None)
    is_overdue: bool = field(name="overdue", default=False)
    """Whether the deadline has passed, and all remaining attempts are unreachable."""
    transfer_progress: str = field(name="transfer", default="")
    """The progress of one of the job's long transfers."""
    remedy: str = field(name="remedy", default="")
    """What would unblock the job. It is empty unless the job is blocked, with `reason` as cause."""
    suspended_count: int = field(name="suspended", default=0)
    """How many of the running subjobs are suspended."""
    straggler_count: int = field(name="stragglers", default=0)
    straggler_examples: dict[str, str] = field(name="straggler_examples", default={})
    """Why each of the first few is a straggler, by subjob ID."""

    @property
    def is_blocked(self) -> bool:
        return bool(self.remedy)

    @property
    def state_label(self) -> str:
        return get_job_label(
            self.state, self.state_counts, self.suspended_count, is_blocked=self.is_blocked
        )

    @property
    def label_counts(self) -> dict[str, int]:
        return build_label_counts(self.state_counts, self.suspended_count)

    @property
    def subjob_count(self) -> int:
        return sum(self.state_counts.values())


class StepView(Struct, frozen=True):
    """A step's command and subjob counts."""

    index: int
    name: str
    role: StepRole
    command: tuple[str, ...]
    working_directory: str
    state_counts: dict[SubjobState, int]
    order_values: dict[str, str]
    """A flow order's current values: its own, those transferred to it, and its outputs."""


class FailureGroup(Struct, frozen=True):
    """Unknown, blocked or unsuccessful subjobs with the same state, reason and last line."""

    state: SubjobState
    reason: str
    subjob_count: int
    example_ids: list[str]
    node_names: list[str]
    shared_parameters: dict[str, str] = {}
    """The values that all of several subjobs have, of the parameters that vary in their sweep."""
    last_line: str = ""
    """The last line of output, or `line_pattern` if the subjobs' lines differ."""
    line_pattern: str = ""
    """What `mask_output_line` returns for each of the subjobs."""
    blocked_ranges: list[tuple[int, int, int]] = []
    """For blocked subjobs: the step index, start and stop of each run of subjob indexes."""

    @property
    def state_label(self) -> str:
        return BLOCKED_LABEL if self.blocked_ranges else self.state

    def format_shared_parameters(self) -> str:
        """Return a clause such as "all have lr=0.1", or "" if no value is shared."""
        assignments = ",".join(map("=".join, self.shared_parameters.items()))
        return assignments and f"all have {assignments}"


def normalize_failure_reason(reason: str, node_name: str | None) -> str:
    """Remove `node_name` and measured memory from `reason`, so that one cause forms one group."""
    reason = _PEAK_MEMORY_PATTERN.sub("", _USED_MEMORY_PATTERN.sub("more than", reason))
    return remove_node_name(reason, node_name)


def mask_output_line(line: str, subjob_name: str) -> str:
    """Replace the paths, the numbers and `subjob_name` in `line`, which vary within one cause."""
    line = _PATH_PATTERN.sub("<path>", line)
    if subjob_name in line and not subjob_name.isdigit():
        line = re.sub(rf"(?<![\w<]){re.escape(subjob_name)}(?!\w)", "<name>", line)
    return _NUMBER_PATTERN.sub("#", line)


def remove_node_name(reason: str, node_name: str | None) -> str:
    return reason.replace(f" on {node_name}:", ":", 1)


class JobDetailView(Struct, frozen=True):
    """A job's summary with its steps, failure groups and settings."""

    job: JobView
    steps: list[StepView]
    failure_groups: list[FailureGroup]
    settings: Settings
    flow_source: str
    node_names: list[str]
    """The nodes that the job's unfinished subjobs may use."""
    file_warnings: list[str] = []


class SubjobView(Struct, frozen=True, array_like=True, gc=False):
    """A subjob and its latest attempt. `step_index` and `index` locate it in its job."""

    step_index: int
    index: int
    id: str
    name: str
    state: SubjobState
    reason: str
    """Why the subjob ended or is held. `explain_subjob` covers pending subjobs."""
    node_name: str | None
    attempt_count: int
    exit_status: int | None
    signal_number: int | None
    started_at: float | None
    ended_at: float | None
    kill_at: float | None
    """When SIGKILL follows the SIGTERM that was sent."""
    batch_job_id: str | None = None
    parameters: dict[str, str] | None = None
    """A sweep's values, by name."""
    usage: AttemptUsage | None = None
    """The latest sample of a live attempt, if a client has asked for one."""
    straggler_text: str = ""
    """Why the subjob is a straggler, such as "4× its usual time"."""
    last_line: str = ""
    """The last line of output, if the subjob failed by its exit status or a signal."""
    suspended_at: float | None = None
    """When its processes were stopped. It is None unless they still are."""
    suspended_seconds: float = 0
    """The total of the attempt's suspensions that have ended."""

    @property
    def is_suspended(self) -> bool:
        return self.suspended_at is not None and self.state is SubjobState.RUNNING

    @property
    def state_label(self) -> str:
        return SUSPENDED_LABEL if self.is_suspended else self.state


class NodeView(Struct, frozen=True):
    """A node's connection state, usage and recent failures. A size is None until it is known."""

    name: str
    host: str
    connection_state: ConnectionState
    reason: str
    """Why the node is down or paused."""
    drain_reason: str
    slot_count: int | None
    used_slot_count: int
    load_average: float | None
    queue_names: list[str]
    recent_failures: list[str]
    """The ID and reason of each of the latest subjobs that failed on the node."""
    memory_bytes: int | None = None
    used_memory_bytes: int = 0
    """The memory that the node's subjobs have requested."""
    gpu_holders: dict[str, str | None] | None = None
    """For each device's id, the ID of the subjob that holds it."""
    gpu_error: str = ""
    usage: NodeUsage | None = None
    """It is sampled only while the node is up and a console is open."""

    @property
    def gpu_count(self) -> int | None:
        return None if self.gpu_holders is None else len(self.gpu_holders)

    @property
    def used_gpu_count(self) -> int:
        return sum(map(bool, (self.gpu_holders or {}).values()))

    def format_memory_usage(self) -> str | None:
        """Return text such as "6G/64G", or None if the node's memory is not known."""
        if not self.memory_bytes:
            return None
        return "/".join(map(format_memory_size, (self.used_memory_bytes, self.memory_bytes)))

    def format_gpu_usage(self) -> str | None:
        """Return text such as "1/4", "error", or None if the node has no known device."""
        if self.gpu_count:
            return f"{self.used_gpu_count}/{self.gpu_count}"
        return "error" if self.gpu_error else None

    is_drain_automatic: bool = False
