"""The messages that the engine and a runner exchange. `framing` encodes them.

A message is sent as its wire tag and its fields in order, so neither may change within a protocol
version. Strings represent bytes, as UTF-8 with surrogate escapes. Timestamps are the node's Unix
time in seconds, and durations come from its monotonic clock. A field that holds an enum's value is
annotated `str`, because a node may send any string.
"""

from enum import Enum
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from .control_messages import SignalRequest, SignalResponse, SuspendRequest
from .process_limits import ProcessLimits

RUNNER_PROTOCOL_VERSION = 2
PROTOCOL_MARKER = b"\0gridtui-runner\0"
"""Precedes the runner's first frame in every version. Earlier bytes are login shell output."""
MAX_READ_BYTES = 1024 * 1024
MAX_OUTPUT_VALUE_BYTES = 64 * 1024
MAX_LAST_LINE_LENGTH = 200


class AttemptPhase(str, Enum):
    """The stage of its lifecycle that a started attempt is in. The values are sent."""

    PREPARING = "preparing"  # creating files, staging inputs and running pre_exec
    RUNNING = "running"
    TERMINATING = "terminating"  # waiting for signalled processes to exit
    FINISHING = "finishing"  # running the end hooks, fetching results and removing files


class UserMessageKind(str, Enum):
    """The origin of a `UserMessage`. The values are sent and stored."""

    MESSAGE = "message"  # exec_write, post_exec_write or a notice about fetched files
    HOOK = "hook"  # the failure of a hook
    FILE = "file"  # a file that could not be written or removed


class EndReason(str, Enum):
    """Why an attempt ended. The values are sent and stored."""

    EXITED = "exited"  # the command ended by itself, or by a signal that gridtui did not send
    LAUNCH_FAILED = "unstartable"  # a directory, a file or the program is unusable on this node
    PRE_EXEC_FAILED = "refused"
    OUTPUT_LIMIT_EXCEEDED = "overflowed"
    MEMORY_LIMIT_EXCEEDED = "out_of_memory"
    SEND_FAILED = "unsent"  # an input could not be read on the submitter's side
    FETCH_FAILED = "unfetched"  # the command exited, but a result could not be fetched
    CANCELLED = "cancelled"
    TIMED_OUT = "timed_out"
    LOST = "lost"
    FAILED = "failed"  # set only by the engine, for any other failure


# Messages from the engine to the runner, and their parts.


class StreamSpec(NamedTuple):
    """A step's standard input and error, if they are not /dev/null and the output file."""

    error_path_template: str  # empty if standard error goes to the output file
    appends_stderr: bool
    """Whether that file is temporary, and is appended to the output at the end."""
    has_stdin_pipe: bool  # whether a client sends input while the command runs
    has_stdin_file: bool
    stdin_path: str  # where the node may find that file; otherwise the engine sends it
    stdin_signature: Optional[Tuple[int, int]]  # the size and mtime in ns that it must have there


class StagingSpec(NamedTuple):
    """The files to send and fetch for a step. Its attempts run in their temporary directories."""

    shared_inputs_id: str
    """The transfer id, "JOB.NAME", of the inputs that every attempt receives; empty if none."""
    has_subjob_input: bool
    """Whether each attempt also receives its own input, whose transfer id is the attempt id."""
    fetch_patterns: List[str]
    results_path_template: str
    """The destination of fetched files on the submitter's side."""
    shared_directory: str
    """In a batch job, the directory whose "sent" subdirectory holds the shared inputs.

    If it is set, files are copied through the shared file system and not over the connection.
    """
    is_single_subjob: bool = False
    """Whether a node gets only one subjob of the job, so its shared inputs need no cache."""


class StepTemplate(NamedTuple):
    """The command and settings common to all attempts of one step.

    The runner keeps it until a `DiscardTemplatesRequest` names it or the connection closes.
    """

    template_id: int
    job_id: int
    queue_name: str
    command: List[str]
    working_directory: str
    umask: int
    base_env: Optional[Dict[str, str]]  # None selects the node's own environment
    unset_env_names: List[str]  # removed from `base_env`
    env: Dict[str, str]
    temp_path_template: str  # empty for a new private directory
    output_path_template: str  # empty for no file
    report_path_template: str  # empty for no file
    keep_empty_output: bool
    time_limit_seconds: Optional[float]
    cancel_wait_seconds: float
    hook_time_limit_seconds: float
    just_exec_delay_seconds: float
    keep_background: bool
    exec_line: str
    hooks: Dict[str, str]  # the hook, message and use_file settings that are set, by name
    lookup_kind: str = ""  # how a flow's order finds its program: "sh", "jar" or "process"
    collects_outputs: bool = False  # create the GRIDTUI_OUTPUT file, on which later steps depend
    returns_stdout: bool = False  # also return standard output, as the output value `_result`
    ignored_line_prefix: str = ""  # an output file with only such lines counts as empty
    staging: Optional[StagingSpec] = None
    process_limits: Optional[ProcessLimits] = None  # None keeps the runner's own
    setup_lines: Optional[List[str]] = None  # bash lines that modify `base_env`, once for the job
    fallback_directory: str = ""  # replaces `working_directory` on a node that lacks it
    cpu_count: int = 1  # for each rank
    sets_thread_counts: bool = False  # give OMP_NUM_THREADS and its like the value `cpu_count`
    has_ranks: bool = False  # whether $np and host lists count ranks, and not slots
    forwarded_env: Optional[List[Tuple[str, Optional[str], Optional[str]]]] = None
    """For SendEnv: each name, the value that the connection sent, and the submitter's value."""
    streams: Optional[StreamSpec] = None


class CaptureSpec(NamedTuple):
    """Redirects standard output to a private file. The command is killed if it exceeds a limit."""

    path: str
    max_bytes: int
    max_lines: int
    echoes_to_output: bool  # whether standard output is also copied to the output file


class ResourceGrant(NamedTuple):
    """The memory and the devices of one attempt, and a time limit that a retry has raised."""

    memory_limit_bytes: int  # 0 for none
    gpu_count: int
    gpu_ids: List[str]  # empty for a batch job, whose runner divides its own devices
    time_limit_seconds: Optional[float]  # replaces the template's, unless it is None


EMPTY_GRANT = ResourceGrant(memory_limit_bytes=0, gpu_count=0, gpu_ids=[], time_limit_seconds=None)


class StartRequest(NamedTuple):
    """Requests the execution of an attempt. It is ignored if the runner already has the attempt."""

    attempt_id: int  # unique in the store
    template_id: int
    subjob_id: str  # such as 7.DATA0001
    subjob_name: str
    file_stem: str  # the value of $name in paths; already safe as a relative path
    attempt_number: int  # counts the subjob's attempts, from 1
    slot_allocations: List[Tuple[str, int]]
    """Each host name and its processor count. The first is this node, and its name may be empty."""
    args: List[str]  # appended to the template's command
    env: Dict[str, str]
    stdin: Optional[str] = None
    capture: Optional[CaptureSpec] = None
    is_prefetched: bool = False  # whether to queue the attempt until `PrefetchLimit` allows it
    subjob_input: Optional[Tuple[str, str]] = None
    """The source path of the subjob's own input, and its name in the working directory."""
    grant: Optional[ResourceGrant] = None
    prefetch_generation: int = 0
    """Nonzero for a prefetched attempt with `max_failures`. After an attempt of the job fails, the
    runner returns the generations that it had received, so the engine counts the failure first."""


class PrefetchLimit(NamedTuple):
    """Sets how many slots prefetched attempts may use. They start in order as slots become free."""

    slot_count: int  # an attempt uses one slot for each of its processors on this node
    timeout_seconds: Optional[float]
    """Prefetched attempts are returned after this wait, or on a disconnect. None disables both."""


class CancelRequest(NamedTuple):
    """Cancels an attempt, whether or not it has started. An unknown `attempt_id` is ignored."""

    attempt_id: int
    end_message: str  # becomes $special
    is_immediate: bool  # send SIGKILL without waiting for `cancel_wait_seconds`


class RevokeRequest(NamedTuple):
    """Withdraws attempts that have not started. The runner lists them in `AttemptsReturned`."""

    attempt_ids: List[int]


class ResultAck(NamedTuple):
    """Confirms that the engine has stored these attempts' results, so the journal may drop them."""

    attempt_ids: List[int]


class DiscardTemplatesRequest(NamedTuple):
    """Releases step templates that no later `StartRequest` will refer to."""

    template_ids: List[int]


class FileReadRequest(NamedTuple):
    """Requests a byte range of a file on the node. The reply is a `FileReadResponse`."""

    request_id: int
    path: str
    offset: int  # from the end of the file if negative
    length_bytes: int  # at most MAX_READ_BYTES
    start_offset: int = 0
    end_offset: Optional[int] = None
    """If these are given, the part of the file between them is read as if it were the whole."""
    end_offset_path: str = ""  # a file that has `end_offset`, or is still empty
    follows_symlink: bool = True  # whether `path` itself may be a symbolic link


class ScannedFile(NamedTuple):
    """A file of a `FileScanRequest`. The first four fields are as in a `FileReadRequest`."""

    path: str
    start_offset: int = 0
    end_offset: Optional[int] = None
    end_offset_path: str = ""
    resume_offset: Optional[int] = None  # the `next_offset` of the file's previous result
    required_inode: Optional[int] = None  # a file with another inode is reported, but not read


class FileScanRequest(NamedTuple):
    """Requests the content of many files, in order. The reply is a `FileScanResponse`."""

    request_id: int
    files: List[ScannedFile]
    pattern: Optional[str]  # selects the lines that contain this regular expression
    stops_at_first_match: bool  # the data of a file with a match is then only a line end
    tail_line_count: Optional[int]  # restricts the scan to each file's last lines
    max_bytes: int  # of the reply's data, which a search may exceed by one block of lines
    follows_symlink: bool


class StdinWriteRequest(NamedTuple):
    """Adds a chunk to an attempt's `stdin_directory`. The reply is a `StdinWriteResponse`."""

    request_id: int
    directory: str
    offset: int
    kind: str  # a StdinChunkKind; DATA with empty `data` only requests the progress
    data: bytes


class HealthCheckRequest(NamedTuple):
    """Requests a check of the node's setup. The reply is a `HealthCheckResponse`."""

    request_id: int
    working_directories: List[str]  # each should exist and be writable
    temp_path_template: str = ""  # the `temp` setting of the node's jobs
    fallback_directory: str = ""  # replaces a missing working directory, as in a StepTemplate


class GpuListRequest(NamedTuple):
    """Requests the node's devices. The reply is a `GpuListResponse`."""

    timeout_seconds: float  # for each run of nvidia-smi


class AttemptUsageRequest(NamedTuple):
    """Requests a sample of running attempts. Each job's come in one `AttemptUsageReport`.

    There is no reply for a job whose previous sample is unfinished, as on a hung file system.
    """

    attempt_ids: List[int]


class NodeUsageRequest(NamedTuple):
    """Requests a `NodeUsageReport`."""


class Ping(NamedTuple):
    """A liveness check. The reply is a `Pong`."""

    sent_at: float


class ResultsCommitted(NamedTuple):
    """Reports that an attempt's fetched files are on the submitter's disk, or never will be."""

    attempt_id: int
    error_message: str  # empty on success


class RetainInputs(NamedTuple):
    """Lists the jobs whose cached shared inputs are still needed. All others may be removed."""

    job_ids: List[int]


# File transfer messages, in both directions. `manifests` defines the stream and its offsets.


class TransferRequest(NamedTuple):
    """Requests a transfer's chunks from `offset`, or from 0 if the manifest's digest differs."""

    transfer_id: str
    request_serial: int  # repeated in each `FileChunk` of the reply
    manifest_digest: str
    offset: int


class FileChunk(NamedTuple):
    """A contiguous part of a transfer's stream, with data from one or more files."""

    transfer_id: str
    request_serial: int
    manifest_digest: str
    offset: int
    stream_length: int
    segments: List[Tuple[str, int, int, int, int, int]]
    """For each file: relative path, mode, mtime in ns, size, and its data's offset and length."""
    error_message: str  # names a file that cannot be read, and ends the transfer; usually empty
    data: bytes


class WindowUpdate(NamedTuple):
    """Acknowledges received chunks, which frees `size_bytes` of the flow control window."""

    size_bytes: int


class TransferAbort(NamedTuple):
    """Stops the sender of a transfer from sending more of its chunks."""

    transfer_id: str


# Messages from the runner to the engine, and their parts.


class ResultsReady(NamedTuple):
    """Announces result files that await a `TransferRequest`. `transfer_id` is the attempt id."""

    transfer_id: str


class Hello(NamedTuple):
    """The first message on a connection, which describes the node and lists its attempts.

    Each started attempt's user messages follow, with its `AttemptProgress` or `AttemptResult`.
    """

    protocol_version: int
    journal_generation: str
    boot_id: str
    known_attempt_ids: List[int]  # attempts that are queued, active, or ended and unacknowledged
    cpu_count: int
    hostname: str
    user: str
    home_directory: str
    node_time: float
    journal_damage_message: str = ""  # why records were lost, if that began this generation
    memory_bytes: int = 0


class StreamTrace(NamedTuple):
    """Where the streams of an attempt with a `StreamSpec` are. An absent path is empty."""

    is_stderr_separate: bool
    is_stderr_appended: bool  # whether `error_path` is temporary, as `appends_stderr` requests
    error_path: str
    stdout_size_path: str  # receives `stdout_size_bytes` before standard error is appended
    stdout_size_bytes: Optional[int]  # once set, standard error follows this much of the output
    stdin_directory: str  # the spool directory, while the attempt accepts input
    stdin_consumed_bytes: int  # how much of a pipe the command has read
    error_inode: int = 0  # that of `error_path` when it was created


class AttemptTrace(NamedTuple):
    """An attempt's start time, pid, paths and timeline so far. Unknown values are 0 or empty."""

    started_at: float
    pid: int
    working_directory: str
    temp_directory: str
    use_file_path: str
    output_path: str
    report_path: str
    timeline: List[Tuple[str, float, str]]
    """Each event, its seconds after `started_at` and its detail: ("pre_exec", 0.01, "status 0")."""
    output_identity: Optional[Tuple[int, int]] = None
    """The output file's inode, and its mtime in ns when it was first opened."""
    streams: Optional[StreamTrace] = None
    slot_allocations: Optional[List[Tuple[str, int]]] = None
    """Each host and its slots, if there are several. In a batch job, only the runner knows them."""


class AttemptProgress(NamedTuple):
    """Reports an attempt's phase. A very short attempt sends only its `AttemptResult`."""

    attempt_id: int
    phase: str  # an AttemptPhase
    trace: AttemptTrace
    kill_delay_seconds: Optional[float] = None  # the time until SIGKILL, while terminating
    wait_reason: str = ""  # why it is blocked, such as a path that does not respond
    wait_remedy: str = ""  # what an operator can do about it; empty if the wait ends by itself
    is_suspended: bool = False  # by a `SuspendRequest`


class UserMessage(NamedTuple):
    """Text for the user. It is resent on each connection until the attempt is acknowledged."""

    attempt_id: int
    sequence_number: int  # from 1 within the attempt, so that the engine can discard duplicates
    kind: str  # a UserMessageKind
    text: str


class AttemptResult(NamedTuple):
    """The outcome of an attempt, sent once its end hooks have run and its processes have exited."""

    attempt_id: int
    end_reason: str  # an EndReason; release 0c22ad9 also stored subjob states here
    end_message: str  # $special, or the cause of a failure and the next step
    exit_status: Optional[int]  # 128 + the signal number if killed; None if the command never ran
    signal_number: int
    has_core_dump: bool
    elapsed_seconds: float  # the whole attempt
    work_seconds: float  # the command alone
    cpu_seconds: float
    peak_memory_bytes: int
    trace: AttemptTrace
    outputs: Dict[str, Optional[str]]  # None for a value over MAX_OUTPUT_VALUE_BYTES
    last_line: str = ""  # of the output, if the command exited with a status other than 0


class AttemptsReturned(NamedTuple):
    """Returns attempts to the engine. They never started, and are not in the journal."""

    attempt_ids: List[int]
    error_message: str  # empty, or why the node cannot start attempts now, such as a full disk
    is_node_fault: bool = True  # False if the error concerns only the job's own paths


class AttemptsEvicted(NamedTuple):
    """Reports that the scheduler is terminating the batch job, and with it these attempts.

    The eviction is the cause of their end, whatever end reason their results have.
    """

    attempt_ids: List[int]
    elapsed_seconds: float = 0.0  # since the batch script started; 0 if it is unknown


class BatchJobFinished(NamedTuple):
    """The last message from a batch job that has no work left, and will claim no more."""

    finished_at: float


class FileReadResponse(NamedTuple):
    """The reply to a `FileReadRequest`: the data that was read, or an error message."""

    request_id: int
    offset: int  # from the start of the file
    file_size_bytes: int
    inode: int
    error_message: str  # empty on success
    data: bytes


class ScanResult(NamedTuple):
    """The progress in one `ScannedFile`, which is complete if `next_offset` is `size_bytes`."""

    inode: int
    next_offset: int
    size_bytes: int
    data_bytes: int  # the length of the file's part of the response's data
    error_message: str


class FileScanResponse(NamedTuple):
    """The reply to a `FileScanRequest`: results for its first files, or one of two errors."""

    request_id: int
    results: List[ScanResult]  # only the last may be incomplete
    error_message: str  # applies to all files of the request
    pattern_error: str
    data: bytes


class StdinWriteResponse(NamedTuple):
    """The reply to a `StdinWriteRequest`: the progress of the input, or an error message."""

    request_id: int
    written_bytes: int  # passed on from the spool directory
    consumed_bytes: int  # read from the pipe by the command
    error_message: str  # empty if the chunk was stored


class HealthCheckResponse(NamedTuple):
    """The reply to a `HealthCheckRequest`."""

    request_id: int
    checks: List[Tuple[str, bool, str]]
    """Each check's topic (such as python or logout), whether it passed, and a description."""


class GpuListResponse(NamedTuple):
    """The reply to a `GpuListRequest`."""

    gpu_ids: List[str]
    error_message: str  # why the node may have more devices; usually empty


class AttemptSample(NamedTuple):
    """The usage of all processes of a running attempt, and the end of its output."""

    attempt_id: int
    cpu_seconds: float
    memory_bytes: int
    peak_memory_bytes: int
    last_line: str  # at most MAX_LAST_LINE_LENGTH characters
    silent_seconds: Optional[float]  # since the output last changed; None if there is none


class AttemptUsageReport(NamedTuple):
    """A reply to an `AttemptUsageRequest`."""

    samples: List[AttemptSample]


class NodeUsageReport(NamedTuple):
    """The reply to a `NodeUsageRequest`. The ticks are those of all CPUs since the boot."""

    busy_ticks: int
    total_ticks: int
    used_memory_bytes: int
    total_memory_bytes: int


class Pong(NamedTuple):
    """The reply to a `Ping`. In a batch job it is also sent periodically, as a heartbeat."""

    ping_sent_at: float
    node_time: float
    load_average: float


# Each message type by its wire tag. The tags are also stored in batch spools, so they never change.
MESSAGE_TYPES: Dict[str, Any] = {
    "Recipe": StepTemplate,
    "Start": StartRequest,
    "Limit": PrefetchLimit,
    "Cancel": CancelRequest,
    "Recall": RevokeRequest,
    "Ack": ResultAck,
    "Discard": DiscardTemplatesRequest,
    "Read": FileReadRequest,
    "Feed": StdinWriteRequest,
    "Probe": HealthCheckRequest,
    "Ping": Ping,
    "Landed": ResultsCommitted,
    "Keep": RetainInputs,
    "Want": TransferRequest,
    "Crate": FileChunk,
    "Taken": WindowUpdate,
    "Halt": TransferAbort,
    "Offer": ResultsReady,
    "Hello": Hello,
    "Progress": AttemptProgress,
    "Said": UserMessage,
    "Ended": AttemptResult,
    "Returned": AttemptsReturned,
    "Evicted": AttemptsEvicted,
    "Finished": BatchJobFinished,
    "Data": FileReadResponse,
    "Fed": StdinWriteResponse,
    "Findings": HealthCheckResponse,
    "Pong": Pong,
    "FileScanRequest": FileScanRequest,
    "FileScanResponse": FileScanResponse,
    "SignalRequest": SignalRequest,
    "SignalResponse": SignalResponse,
    "SuspendRequest": SuspendRequest,
    "GpuListRequest": GpuListRequest,
    "GpuListResponse": GpuListResponse,
    "AttemptUsageRequest": AttemptUsageRequest,
    "AttemptUsageReport": AttemptUsageReport,
    "NodeUsageRequest": NodeUsageRequest,
    "NodeUsageReport": NodeUsageReport,
}
MESSAGE_TAGS = {message_type: tag for tag, message_type in MESSAGE_TYPES.items()}

EMPTY_TRACE = AttemptTrace(
    started_at=0.0,
    pid=0,
    working_directory="",
    temp_directory="",
    use_file_path="",
    output_path="",
    report_path="",
    timeline=[],
)


def build_result_without_status(
    attempt_id: int, end_reason: str, end_message: str, trace: AttemptTrace
) -> AttemptResult:
    """Return the result of an attempt whose command has no exit status."""
    return AttemptResult(
        attempt_id=attempt_id,
        end_reason=end_reason,
        end_message=end_message,
        exit_status=None,
        signal_number=0,
        has_core_dump=False,
        elapsed_seconds=0.0,
        work_seconds=0.0,
        cpu_seconds=0.0,
        peak_memory_bytes=0,
        trace=trace,
        outputs={},
    )
