"""The responses that the engine sends to clients."""

from typing import Self

from msgspec import Struct, field

from gridtui.core.events import Event
from gridtui.core.plan import JobPlan
from gridtui.core.reporting.views import JobView, NodeView, SubjobView
from gridtui.core.schedules.calendar import BusinessCalendar, Occurrence
from gridtui.core.schedules.schedule import ScheduleDefinition
from gridtui.core.states import JobState, SubjobState
from gridtui.core.timing.outline import JobOutline
from gridtui.errors import (
    AccessDeniedError,
    EngineError,
    GridtuiError,
    InvalidInputError,
    JobTooLargeError,
    NameLockedError,
    NodeUnreachableError,
    OutputUnavailableError,
)
from gridtui.protocol.access import Role

_ERROR_TYPES = {
    error_type.code: error_type
    for error_type in (
        AccessDeniedError,
        EngineError,
        InvalidInputError,
        JobTooLargeError,
        NameLockedError,
        NodeUnreachableError,
        OutputUnavailableError,
    )
}


class ErrorResponse(Struct, frozen=True):
    """A GridtuiError in transit from the engine to a client."""

    code: str
    message: str
    hint: str

    @classmethod
    def from_error(cls, error: GridtuiError) -> Self:
        return cls(error.code, error.message, error.hint)

    def to_error(self) -> GridtuiError:
        return _ERROR_TYPES.get(self.code, EngineError)(self.message, self.hint)


class SubjobListEntry(Struct, frozen=True, array_like=True, gc=False):
    """A subjob with its step's name, the paths of its output and report, and its resources."""

    subjob: SubjobView
    step_name: str
    output_path: str | None
    report_path: str | None
    cpu_count: int = 1
    memory_bytes: int | None = None
    gpu_count: int = 0
    gpu_ids: tuple[str, ...] = ()
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    has_error_file: bool = False
    """Whether standard error is, or will be, in a file other than the output."""


class AttemptDetailView(Struct, frozen=True):
    """One attempt's state, explanation, pseudo-variables, timeline and report."""

    subjob: SubjobView
    explanation: str
    variables: dict[str, str]
    timeline: list[tuple[str, float, str]]
    """The name, time and result of each lifecycle event."""
    report: str
    """Empty until the attempt has ended."""
    placement_line: str = ""
    """The subjob's line of its placement, with a group of nodes written out."""
    data_variables: dict[str, str] = {}
    """The subjob's UGPSM_DATAID and UGPSM_DATAINFO variables, if the caller is the owner."""


class ReportFields(Struct, frozen=True):
    """The contents of a report. The encoded names are the public keys of `report --json`."""

    subjob_id: str = field(name="id")
    attempt_number: int = field(name="attempt")
    command: list[str] = field(name="command")
    processor_count: int = field(name="processors")
    processor_counts_by_node: dict[str, int] = field(name="nodes")
    working_directory: str = field(name="dir")
    output_path: str | None = field(name="out")
    started_at: float | None = field(name="started")
    work_seconds: float | None = field(name="work_time")
    exit_status: int | None = field(name="status")
    signal_number: int = field(name="signal")
    has_core_dump: bool = field(name="core_dumped")
    end_message: str | None = field(name="note")
    cpu_seconds: float | None = field(name="cpu_time")
    peak_memory_bytes: int | None = field(name="peak_memory")


class ResultView(Struct, array_like=True, gc=False):
    """A subjob's parameters and, once it has ended, what its latest attempt measured and wrote."""

    name: str
    """The subjob's ID without the job's number, or the name of a task."""
    state: SubjobState
    node_name: str | None
    parameters: dict[str, str]
    exit_status: int | None = None
    elapsed_seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    output_values: dict[str, str | None] = {}
    """The lines of GRIDTUI_OUTPUT. A value that exceeded a size limit is None."""


class ReportView(Struct, frozen=True, array_like=True, gc=False):
    """The report of one attempt of a subjob."""

    subjob_id: str
    text: str
    """Empty until the attempt has ended."""
    fields: ReportFields | None = None


class OutputSegment(Struct, frozen=True, array_like=True, gc=False):
    """A part of the output at `index` of a `ScanOutputsRequest`, or why it ends prematurely."""

    index: int
    data_bytes: int = 0
    next_offset: int = 0
    """The offset in the stream up to which it has been scanned."""
    is_last: bool = True
    error_message: str = ""


class OutputPage(Struct, frozen=True):
    """Consecutive segments, with their data joined."""

    segments: list[OutputSegment]
    data: bytes


class OutputChunk(Struct, frozen=True):
    """A byte range of an attempt's output file. It is empty until the file exists."""

    data: bytes
    offset: int
    file_size_bytes: int
    inode: int
    """Changes when the file is replaced. 0 if there is no file."""
    attempt_number: int
    is_live: bool
    """Whether the attempt had not ended at the time of the read, so that more may follow."""


class StdinProgress(Struct, frozen=True):
    """The state of a task's forwarded input, in response to a `WriteStdinRequest`."""

    attempt_number: int = 0
    is_accepted: bool = False
    """Whether the node has stored the chunk. Otherwise the request must be repeated."""
    written_bytes: int = 0
    """How much the node has passed to the command's pipe."""
    consumed_bytes: int = 0
    """How much the command has read."""
    has_attempt_ended: bool = False


class NodeCheckResult(Struct, frozen=True):
    """The result of one health check of one node."""

    node_name: str
    check_name: str
    is_ok: bool
    text: str


class LoginPrompt(Struct, frozen=True):
    """A prompt from an SSH login, which any client may answer."""

    id: int
    node_name: str
    text: str
    is_secret: bool


class WatchUpdate(Struct, frozen=True):
    """One message of a watch. The first messages form a snapshot, and later ones are deltas."""

    jobs: list[JobView] = []
    forgotten_job_ids: list[int] = []
    subjobs_by_job: dict[int, list[SubjobView]] = {}
    nodes: list[NodeView] = []
    dropped_node_names: list[str] = []
    """The nodes that are no longer configured or needed."""
    events: list[Event] = []
    prompts: list[LoginPrompt] = []
    """All pending login prompts, not only the new ones."""
    engine_error: str = ""
    """The engine's current error, such as a full disk or an invalid configuration."""
    clock_offset_seconds: float = 0
    """How far the system clock is ahead of the engine's, after a step."""
    has_more: bool = False
    """Whether another update with more subjobs follows immediately."""
    role: Role = Role.OWNER
    """The role of the client's user."""


class ScheduleView(Struct, frozen=True):
    """A schedule, with its next run and the result of its last one."""

    name: str
    path: str
    calendar: BusinessCalendar
    is_paused: bool
    is_waiting: bool
    """Whether `next_run` is due, and waits for the last job to end."""
    next_run: Occurrence | None
    last_job_id: int | None
    last_job_state: JobState | None
    """None if there is no last job, or if it has been forgotten."""
    last_omission: str
    """Describes the latest occurrence, if it was skipped or missed."""

    @property
    def next_run_text(self) -> str:
        if self.is_waiting:
            return f"after job {self.last_job_id}"
        if self.next_run is None:
            return "paused" if self.is_paused else "never"
        return self.calendar.format_time(self.next_run.time)

    @property
    def last_result_text(self) -> str:
        job_text = f"job {self.last_job_id} {self.last_job_state or 'forgotten'}"
        return self.last_omission.partition("\n")[0] or (job_text if self.last_job_id else "")


class ScheduledJob(Struct, frozen=True):
    """What the process that reads a schedule's job file returns to the engine."""

    definition: ScheduleDefinition
    plan: JobPlan | None
    error_message: str
    """Why no plan could be built, if one was requested."""


class TimingPage(Struct, frozen=True):
    """A TimingChunk of ended attempts. The last page has the outline, and the live attempts."""

    data: bytes
    """The chunk's numbers, and from `label_offset` on its labels."""
    label_offset: int
    position: int
    outline: JobOutline | None


class CommitResponse(Struct, frozen=True):
    """The response to a submit or an operation, sent after it is committed to the store."""

    text: str
    job_ids: list[int] = []
    warnings: list[str] = []
    previous_event_id: int = 0
    """The id of the event before the request's own, from which to start a watch."""


class EngineStatusResponse(Struct, frozen=True):
    """The engine's identity and load. Every client version reads it, so no key may change."""

    pid: int = field(name="pid")
    host: str = field(name="host")
    version: str = field(name="version")
    started_at: float = field(name="started")
    active_job_count: int = field(name="jobs")
    live_attempt_count: int = field(name="live")
    error_message: str = field(name="trouble")
    protocol_version: int = field(name="protocol", default=1)
    watchdog_pid: int | None = field(name="watchdog", default=None)
    clock_offset_seconds: float = field(name="clock_offset", default=0)
    """How far the system clock is ahead of the engine's, after a step."""
