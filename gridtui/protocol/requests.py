"""The requests that clients send to the engine.

A connection carries one request, as the line `VERSION JSON`. Each response line is `+JSON` with a
result, or `-JSON` with an `ErrorResponse`. An empty line ends a successful response. The `data`
field of a record may precede its line, as the line `*LENGTH` and that many raw bytes. Increment
PROTOCOL_VERSION with any change to a request or a response.
"""

from datetime import date
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobPlan, Submitter
from gridtui.core.schedules.schedule import ScheduleDefinition
from gridtui.runner.shared.stdin_chunks import StdinChunkKind

PROTOCOL_VERSION = 2
MAX_PATTERN_LENGTH = 4096
MAX_TAIL_LINES = 1_000_000


class Request(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The base of the request structs. Each subclass declares its wire tag."""


class SubmitRequest(Request, frozen=True, tag="Submit"):
    """Submit a job. `supersede` first cancels the job that holds its exclusive name."""

    plan: JobPlan
    submitter: Submitter
    config_paths: tuple[str, str]
    request_id: str
    """Unique to the submit. A repeated request returns the job that the first one stored."""
    supersede: bool = False


class DrainRequest(Request, frozen=True, tag="Drain"):
    """Drain nodes, or resume them."""

    node_names: tuple[str, ...]
    resume: bool = False
    operator: str = ""
    note: str = ""


class ListJobsRequest(Request, frozen=True, tag="ListJobs"):
    """List the active jobs and the most recently ended jobs."""

    history_limit: int | None = None
    """The maximum number of ended jobs, or None for all."""
    states: tuple[str, ...] = ()
    samples_usage: bool = False
    """Whether to first update the active jobs' time left and stragglers."""


class ResolveIdRequest(Request, frozen=True, tag="ResolveId"):
    """Convert an ID that starts with a job's name to a numeric one, which other requests need."""

    name: str


class GetJobRequest(Request, frozen=True, tag="GetJob"):
    """Get one job's details."""

    target_id: str
    samples_usage: bool = False
    """Whether to first update its time left, its stragglers and its subjobs' usage."""


class GetPlanRequest(Request, frozen=True, tag="GetPlan"):
    """Get a job's plan without its steps, for a reload. It has the values of `--env`."""

    target_id: str


class ListSubjobsRequest(Request, frozen=True, tag="ListSubjobs"):
    """List the subjobs that an ID selects."""

    target_id: str
    states: tuple[str, ...] = ()
    is_view_only: bool = False
    """Whether to omit the entries' paths and resources, which are slow to load from the store."""


class InspectRequest(Request, frozen=True, tag="Inspect"):
    """Get the details of one attempt of each subjob."""

    target_ids: tuple[str, ...]
    attempt_number: int | None = None
    """None means the latest attempt."""


class ListReportsRequest(Request, frozen=True, tag="ListReports"):
    """Get the reports of the subjobs that an ID selects."""

    target_id: str
    attempt_number: int | None = None
    """None means the latest attempt."""
    is_structured: bool = False
    """Whether to return each report's `fields` instead of its `text`."""


class ListResultsRequest(Request, frozen=True, tag="ListResults"):
    """Get the results of the subjobs that the IDs select."""

    target_ids: tuple[str, ...]


class ExplainRequest(Request, frozen=True, tag="Why"):
    """Explain what a job or subjob waits for, or why it ended."""

    target_id: str


class OutputStream(StrEnum):
    """The part of a subjob's output to read. STDOUT and STDERR must have been kept apart."""

    OUT_FILE = "out"
    STDOUT = "stdout"
    STDERR = "stderr"


class ReadOutputRequest(Request, frozen=True, tag="ReadOutput"):
    """Read a byte range of a subjob's output."""

    target_id: str
    offset: int
    """A negative offset counts from the end of the file."""
    max_bytes: int = 256 * 1024
    """The engine may return fewer bytes."""
    attempt_number: int | None = None
    stream: OutputStream = OutputStream.OUT_FILE


class OutputFilter(Struct, frozen=True, omit_defaults=True):
    """Selects the lines of an output that contain `pattern`, among its last `tail_line_count`."""

    pattern: Annotated[str, Meta(max_length=MAX_PATTERN_LENGTH)] | None = None
    tail_line_count: Annotated[int, Meta(ge=0, le=MAX_TAIL_LINES)] | None = None
    stops_at_first_match: bool = False
    """Whether the data of an output with a match is only a line end."""


class ScanOutputsRequest(Request, frozen=True, tag="ScanOutputs"):
    """Read many outputs in order, filtered on their nodes."""

    outputs: tuple[tuple[str, OutputStream], ...]
    """Pairs of a subjob's ID and one of its streams."""
    attempt_number: int | None = None
    """None means the latest attempt."""
    filter: OutputFilter = OutputFilter()


class StreamOutputRequest(Request, frozen=True, tag="StreamOutput"):
    """Read a subjob's output from `offset` to its current end, as one or more chunks."""

    target_id: str
    offset: int
    attempt_number: int
    stream: OutputStream


class WriteStdinRequest(Request, frozen=True, tag="WriteStdin"):
    """Add a chunk to the standard input of a task. With only `job_id`, get its progress."""

    job_id: int
    attempt_number: int = 0
    """0 means the live attempt, for which the engine waits briefly."""
    offset: int = 0
    kind: StdinChunkKind = StdinChunkKind.DATA
    data: bytes = b""


class OpenShellRequest(Request, frozen=True, tag="OpenShell"):
    """Run a shell or a command beside a subjob, and stream its output until it exits."""

    target_id: str
    session_id: str
    """Random, and repeated in each `WriteShellRequest`."""
    attempt_number: int | None = None
    command: tuple[str, ...] = ()
    terminal_type: str = ""
    """The value of TERM. If it is empty, the program gets pipes instead of a terminal."""
    window_size: tuple[int, int] = (0, 0)
    operator: str = ""


class WriteShellRequest(Request, frozen=True, tag="WriteShell"):
    """Send complete frames to a shell session, or else answer its login prompt."""

    session_id: str
    prompt_answer: str | None = None
    data: bytes = b""


class ListEventsRequest(Request, frozen=True, tag="ListEvents"):
    """List the events of one ID, or all events."""

    target_id: str | None = None
    since_timestamp: float = 0
    max_count: int | None = None


class ListNodesRequest(Request, frozen=True, tag="ListNodes"):
    """List the known nodes."""


class CheckNodesRequest(Request, frozen=True, tag="CheckNodes"):
    """Connect to nodes and run their health checks. No names means all known nodes."""

    node_names: tuple[str, ...] = ()
    directories: tuple[str, ...] = ()
    is_interactive_login: bool = False
    """Whether to only log in, sending the prompts to the watchers that can answer them."""
    fallback_directory: str = ""
    """Replaces a directory that a node lacks."""
    temp_templates: dict[str, str] = {}
    """The `temp` setting of each node's first queue. The key "" is for all other nodes."""


class AnswerPromptRequest(Request, frozen=True, tag="Answer"):
    """Answer a login prompt."""

    prompt_id: int
    text: str | None
    """None declines the prompt."""


class WatchRequest(Request, frozen=True, tag="Watch"):
    """Stream a snapshot of the engine's state, followed by its changes."""

    job_id: int | None = None
    """Limits the stream to this job and the nodes. None means all jobs."""
    detailed_job_ids: tuple[int, ...] = ()
    """The jobs whose subjobs to include."""
    history_limit: int = 200
    after_event_id: int | None = None
    """The id of the last event already seen. None means only future events."""
    interval_seconds: float = 0.2
    can_answer_prompts: bool = False
    """Whether the client has a user who can answer login prompts."""
    attempt_token: str = ""
    """The GRIDTUI_TOKEN of a client inside a subjob, which lends its slots to job `job_id`."""
    samples_usage: bool = False
    """Whether to keep sampling the nodes, and the running subjobs of `detailed_job_ids`."""


class GetTimingsRequest(Request, frozen=True, tag="GetTimings"):
    """Stream a job's timings, without the pages up to `after_position`, which the client has."""

    target_id: str
    after_position: int = 0


class AddScheduleRequest(Request, frozen=True, tag="AddSchedule"):
    """Add a schedule, or replace the one with the name of its job."""

    definition: ScheduleDefinition
    submitter: Submitter
    config_paths: tuple[str, str]


class ListSchedulesRequest(Request, frozen=True, tag="ListSchedules"):
    """List all schedules, or only the one called `name`."""

    name: str | None = None


class ScheduleOperationRequest(Request, frozen=True, tag="ScheduleOperation"):
    """Pause, resume or remove a schedule, or submit an extra run of it."""

    action: Literal["pause", "resume", "remove", "run"]
    name: str
    business_date: date | None = None
    """For "run". None means the current business date."""
    operator: str = ""
    note: str = ""


class ControlRequest(Request, frozen=True, tag="Control"):
    """Query, reload or stop the engine. Every engine version accepts it, so it never changes."""

    action: Literal["status", "reload", "stop"] = field(name="action")


AnyRequest = (
    SubmitRequest
    | OperationRequest
    | DrainRequest
    | ListJobsRequest
    | ResolveIdRequest
    | GetJobRequest
    | GetPlanRequest
    | GetTimingsRequest
    | ListSubjobsRequest
    | InspectRequest
    | ListReportsRequest
    | ListResultsRequest
    | ExplainRequest
    | ReadOutputRequest
    | ScanOutputsRequest
    | StreamOutputRequest
    | WriteStdinRequest
    | OpenShellRequest
    | WriteShellRequest
    | ListEventsRequest
    | ListNodesRequest
    | CheckNodesRequest
    | AnswerPromptRequest
    | WatchRequest
    | AddScheduleRequest
    | ListSchedulesRequest
    | ScheduleOperationRequest
    | ControlRequest
)


class RequestEnvelope(Struct, frozen=True):
    """A request with the client's SSH agent socket. Its keys never change."""

    request: AnyRequest = field(name="request")
    ssh_agent_socket_path: str | None = field(name="agent", default=None)
    """The client's SSH_AUTH_SOCK, which may be newer than the engine's own."""
