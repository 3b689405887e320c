"""The mutable state of jobs, steps, subjobs, attempts and nodes. Only `core` modifies it.

Jobs, steps and nodes have no generated `repr`, whose time would be exponential in their cycles.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gridtui.core.events import NotificationTrigger
from gridtui.core.plan import JobDependency, JobKind, JobPlan, StepPlan, SubjobSpec, Submitter
from gridtui.core.resources import GrownLimits, ResourceAmounts, compute_memory_share
from gridtui.core.states import SUSPENDED_LABEL, TERMINAL_STATES, ConnectionState, SubjobState
from gridtui.core.usage import AttemptUsage, Forecast, NodeCounters, NodeUsage
from gridtui.core.wait_periods import WaitPeriod
from gridtui.runner.shared.gpu_ids import is_gpu_uuid
from gridtui.runner.shared.protocol import EndReason

# These names are stored. They contain a space, so that no placement can use them.
ENGINE_HOST_NODE_NAME = "engine host"
"""The node that runs the start, end and probe programs."""
BATCH_NODE_NAME = "batch queue"
"""The node of every attempt on a batch queue. It is always up, and has unlimited slots."""


@dataclass(eq=False)
class ConcurrencyLimit:
    """Limits how many attempts run at once, for a named resource or for `max_running`."""

    name: str
    capacity: int
    is_resource: bool = False
    holders: dict[Attempt, int] = field(default_factory=dict)
    """The number of units that each attempt holds, in order of dispatch."""
    used_count: int = 0

    @property
    def free_count(self) -> int:
        return max(0, self.capacity - self.used_count)

    @property
    def is_full(self) -> bool:
        return self.used_count >= self.capacity


@dataclass(eq=False, slots=True)
class Gpu:
    """A device. Nodes that list the same UUID, because they share a host, share one object."""

    id: str
    holder: Attempt | None = None
    nodes: dict[Node, None] = field(default_factory=dict)


class Blockage(NamedTuple):
    """Why work cannot make progress without intervention, and what an operator can do."""

    cause: str
    remedy: str

    def format_sentences(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}"


@dataclass(eq=False, slots=True)
class LaunchFault:
    """Why a node does not start attempts: those of one step, or any."""

    is_blocking: bool
    """Whether subjobs wait for the fault to end, as for a full disk, instead of failing."""
    reason: str = ""
    is_active: bool = False
    """Whether the node is avoided now. Otherwise the next attempt tests it again."""
    activation_count: int = 0
    failure_count: int = 0
    last_attempt_id: int = 0
    """The newest attempt at the last activation. Only later attempts can disprove the fault."""


type ParentKey = int | tuple[str, str]
"""Identifies a job that others depend on: by its id, or by its name and business date."""


class StopIntent(NamedTuple):
    """A pending cancellation of an attempt. `is_immediate` sends SIGKILL without waiting."""

    reason: str
    is_immediate: bool


class NodeLocation(NamedTuple):
    """The location of an attempt sent to a node. `journal_id` identifies its journal and boot."""

    journal_id: str


class BacklogLocation(NamedTuple):
    """The attempt is on a batch queue, and has no pool yet."""


class PoolLocation(NamedTuple):
    """The attempt is in a pool's queue, or in the batch job that has claimed it from there."""

    pool_tag: str


class BatchLocation(NamedTuple):
    """The attempt is assigned to one of the `batch_job_count` jobs of a version 1 spool."""

    pool_tag: str
    array_index: int
    batch_job_count: int


type AttemptLocation = NodeLocation | BacklogLocation | PoolLocation | BatchLocation


class Attempt(Struct, eq=False):
    """One run of a subjob."""

    id: int
    subjob: Subjob
    number: int
    node_name: str
    slot_allocations: tuple[tuple[str, int], ...]
    """The name and slot count of each node that the attempt occupies."""
    location: AttemptLocation
    dispatched_at: float
    started_at: float | None = None
    is_prefetched: bool = False
    """Whether the attempt waits for a slot on its node or in its batch job, and can be revoked."""
    stop_intent: StopIntent | None = None
    ended_at: float | None = None
    exit_status: int | None = None
    signal_number: int | None = None
    batch_host: str | None = None
    """The host on which a batch scheduler started the attempt."""
    message_count: int = 0
    """The number of the attempt's user messages that have been recorded as events."""
    batch_job_id: str | None = None
    is_batch_unreachable: bool = False
    """Whether neither the attempt's batch job nor its scheduler responds."""
    limits: tuple[ConcurrencyLimit, ...] = ()
    kill_at: float | None = None
    """When SIGKILL follows the SIGTERM that was sent."""
    previous_attempt: Attempt | None = None
    is_node_down: bool = False
    is_outdated: bool = False
    """Whether a reload has changed the subjob's definition since the attempt was dispatched."""
    blockage: Blockage | None = None
    """Reported by the attempt's executor, as when there is no space for its results."""
    memory_bytes: int = 0
    """The attempt's memory limit, which its nodes reserve for it. 0 means none."""
    gpu_ids: tuple[str, ...] = ()
    """The attempt's devices. It is empty in a batch job, whose runner assigns them."""
    suspend_reason: str = ""
    """Who has asked to suspend the attempt, and why. It is empty if the attempt is to run."""
    suspended_at: float | None = None
    """When its runner reported its processes as stopped. It is None unless they still are."""
    suspended_seconds: float = 0
    """The total of the suspensions that have ended."""
    is_killed_by_operator: bool = False
    """Whether `gridtui signal` has sent it SIGKILL. This is not stored."""
    usage: AttemptUsage | None = None
    last_line: str = ""
    """The last line of the command's output, if its exit status is not 0."""

    def get_running_seconds(self, now: float) -> float:
        """Return how long the attempt has run by `now`, without its suspensions."""
        if self.started_at is None:
            return 0
        stopped_at = self.suspended_at or self.ended_at or now
        return max(0, stopped_at - self.started_at - self.suspended_seconds)

    def get_held_amounts(self, node: Node) -> ResourceAmounts:
        """Return what the live attempt holds on `node`, which is one of its nodes."""
        slot_count = node.slots_by_attempt[self]
        return ResourceAmounts(len(self.gpu_ids), slot_count, self.get_memory_share(node.name))

    def get_memory_share(self, node_name: str) -> int:
        """Return the memory that goes with the attempt's slots on `node_name`."""
        if not self.memory_bytes:
            return 0
        counts = dict(self.slot_allocations)
        return compute_memory_share(self.memory_bytes, counts[node_name], sum(counts.values()))

    @property
    def is_stalled(self) -> bool:
        """Whether the attempt may never end, or free what it holds, without intervention."""
        return self.is_node_down or self.is_batch_unreachable or self.blockage is not None

    @property
    def is_batch(self) -> bool:
        return not isinstance(self.location, NodeLocation)


class AttemptOutcome(Struct, frozen=True):
    """How an attempt ended. `started_at` is None if no runner reported a result."""

    end_reason: EndReason
    end_message: str = ""
    exit_status: int | None = None
    signal_number: int | None = None
    started_at: float | None = None
    elapsed_seconds: float = 0
    output_values: dict[str, str | None] | None = None
    peak_memory_bytes: int = 0
    """0 if it is not known."""
    last_line: str = ""


class IndexRange(NamedTuple):
    """The subjobs of `step` from index `start` to just before `stop`, however they are split."""

    step: Step
    start: int
    stop: int


type QueueEntry = tuple[int, Subjob]
"""A queued subjob after its rank."""


class Subjob(Struct, eq=False):
    """The unit of scheduling: one command of a step, with its state and latest attempt."""

    step: Step
    index: int
    spec: SubjobSpec | None = None
    """None for a numbered subjob."""
    count: int = 1
    """Over 1, the object is a range of that many equal subjobs: see `subjob_ranges`."""
    state: SubjobState = SubjobState.WAITING
    reason: str = ""
    hold_reason: str = ""
    is_blocked_by_dependency: bool = False
    """Whether other subjobs prevented this one from starting. It runs once they are fixed."""
    attempt_count: int = 0
    retry_count: int = 0
    retry_at: float = 0
    pinned_node_name: str = ""
    output_values: dict[str, str | None] | None = None
    latest_attempt: Attempt | None = None
    queue_entry: QueueEntry | None = None
    """The subjob's current entry in a ready queue. Any other entry for it is stale."""
    queue_heap: list[QueueEntry] | None = None
    """The heap that has `queue_entry`. A split of a range adds the new part to it."""
    grown_limits: GrownLimits | None = None

    @property
    def stop_index(self) -> int:
        return self.index + self.count

    @property
    def change_key(self) -> Subjob | IndexRange:
        """What identifies a change to the object, even after a range has been split."""
        return self if self.count == 1 else IndexRange(self.step, self.index, self.stop_index)

    @property
    def memory_bytes(self) -> int:
        """The memory of the subjob's next attempt, or 0 if it requests none."""
        return (self.grown_limits or self.step.plan).memory_bytes

    @property
    def effective_plan(self) -> StepPlan:
        """The step's plan, with the limits that `retry_growth` has raised for this subjob."""
        plan = self.step.plan
        if self.grown_limits is None:
            return plan
        memory_bytes, time_limit = self.grown_limits
        memory = f"{memory_bytes // 1024}K" if memory_bytes else None
        settings = msgspec.structs.replace(plan.settings, memory=memory, time_limit=time_limit)
        return plan.replace_settings(settings)

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else str(self.index)

    @property
    def id(self) -> str:
        """The ID that users see: JOB, JOB.NAME, or JOB.STEP:NAME where that is ambiguous."""
        job, name = self.step.job, self.name
        if job.plan.kind == JobKind.TASK:
            return str(job.id)
        if job.has_multiple_work_steps and self.step.name != name:
            return f"{job.id}.{self.step.name}:{name}"
        return f"{job.id}.{name}"

    @property
    def live_attempt(self) -> Attempt | None:
        attempt = self.latest_attempt
        return attempt if attempt and attempt.ended_at is None else None

    @property
    def last_line(self) -> str:
        """The last line of output of a failed subjob, or ""."""
        attempt = self.latest_attempt
        return attempt.last_line if attempt and self.state is SubjobState.FAILED else ""

    @property
    def is_suspended(self) -> bool:
        attempt = self.latest_attempt
        return self.state is SubjobState.RUNNING and bool(attempt and attempt.suspended_at)

    @property
    def state_label(self) -> str:
        return SUSPENDED_LABEL if self.is_suspended else self.state

    @property
    def node_name(self) -> str | None:
        attempt = self.latest_attempt
        return (attempt.batch_host or attempt.node_name) if attempt else None


class StepPhase(Enum):
    """A step is WAITING for its predecessors, and then OPEN until its subjobs have ended."""

    WAITING = auto()
    OPEN = auto()
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """A vertex of a job's dependency graph, with its subjobs."""

    job: Job
    index: int
    plan: StepPlan
    subjobs: list[Subjob] = field(default_factory=list)
    """In order of index. Numbered subjobs may be in ranges, so their position is not the index."""
    state_counts: defaultdict[SubjobState, int] = field(default_factory=lambda: defaultdict(int))
    unfinished_count: int = 0
    phase: StepPhase = StepPhase.WAITING
    dependencies: list[Step] = field(default_factory=list)
    """The steps that must succeed first."""
    followed_step: Step | None = None
    successors: list[Step] = field(default_factory=list)
    pending_predecessor_count: int = 0
    limits: tuple[ConcurrencyLimit, ...] = ()
    mean_duration_seconds: float | None = None
    """A moving estimate of how long the step's attempts take."""
    exported_values: dict[str, str | None] = field(default_factory=dict)
    """The values of a flow order, set when it ends."""
    launch_faults: dict[Node, LaunchFault] = field(default_factory=dict)
    subjobs_by_name: dict[str, Subjob] | None = None
    """The cache of `find_subjob`."""

    @property
    def is_numbered(self) -> bool:
        """Whether the step has subjobs, and they are named by their index."""
        return bool(self.subjobs) and self.subjobs[0].spec is None

    @property
    def subjob_count(self) -> int:
        return self.subjobs[-1].stop_index if self.subjobs else 0

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def predecessors(self) -> list[Step]:
        """The steps that must end before this step opens."""
        return [*self.dependencies, self.followed_step] if self.followed_step else self.dependencies

    @property
    def has_ended(self) -> bool:
        return self.phase in (StepPhase.SUCCEEDED, StepPhase.FAILED)


class JobStatus(Struct):
    """The mutable part of a job that is stored. Each field declares its stored key."""

    submitted_at: float = msgspec.field(name="submitted")
    activated_at: float = msgspec.field(name="opened")
    """When the job was submitted or last rerun."""
    started_at: float | None = msgspec.field(name="started", default=None)
    ended_at: float | None = msgspec.field(name="ended", default=None)
    priority_override: int | None = msgspec.field(name="priority", default=None)
    hold_reason: str = msgspec.field(name="held", default="")
    cancel_reason: str = msgspec.field(name="cancelled", default="")
    is_overdue: bool = msgspec.field(name="overdue", default=False)
    rejection_exit_code: int | None = msgspec.field(name="refusal", default=None)
    """The exit code for an invalid placement that the job's start program printed."""
    failure_count: int = msgspec.field(name="failures", default=0)
    """The number of subjobs that have failed since `activated_at`."""
    sent_notifications: set[NotificationTrigger] = msgspec.field(name="notified", default=set())
    has_unmet_conditions: bool = msgspec.field(name="unmet", default=False)
    """Whether the job's start conditions have never all been met."""
    dependencies: list[JobDependency] = msgspec.field(name="parents", default=[])
    """The plan's dependencies, with the current id and state of each parent."""
    awaited_paths: list[str] = msgspec.field(name="files", default=[])
    is_late: bool = msgspec.field(name="late", default=False)
    stdin_attempt_number: int = msgspec.field(name="stdin_attempt", default=0)
    """The attempt of a task that has read forwarded input, which no other can get. 0 for none."""
    file_warnings: list[str] = msgspec.field(name="file_warnings", default=[])
    """The first few problems with subjobs' files since `activated_at`, for the summary."""
    wait_period: WaitPeriod | None = msgspec.field(name="wait", default=None)
    """The period in progress. Those that have ended are stored apart."""


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Job:
    """A submitted job, with its steps and their aggregate counts."""

    id: int
    plan: JobPlan
    """The plan without its steps, each of which holds its own plan."""
    submitter: Submitter
    status: JobStatus
    steps: list[Step] = field(default_factory=list)
    steps_by_name: dict[str, Step] = field(default_factory=dict)
    state_counts: defaultdict[SubjobState, int] = field(default_factory=lambda: defaultdict(int))
    has_multiple_work_steps: bool = False
    unfinished_step_count: int = 0
    final_steps: list[Step] = field(default_factory=list)
    running_limit: ConcurrencyLimit | None = None
    failure_limits: set[int | None] = field(default_factory=set)
    """The values of `max_failures` among the job's steps."""
    prefetch_generation: int = 0
    """See `StartRequest.prefetch_generation`. 0 makes the next prefetch choose a higher one."""
    forecast: Forecast | None = None
    """It is kept current only while a client or the job's `due` time needs it."""
    predicted_late_at: float | None = None
    """Since when every forecast has been after the job's `due` time."""
    stragglers: dict[Attempt, str] = field(default_factory=dict)
    """Why each attempt is a straggler. It may have ended since."""
    is_awaiting_start: bool = False
    """Whether the job's start conditions keep all of its steps from opening."""
    start_blockage: Blockage | None = None
    stages_files: bool = False
    """Whether any step sends or fetches files."""
    transferring_subjob: Subjob | None = None
    """The subjob whose reason last reported a transfer's progress."""
    has_own_ready_queues: bool = False
    """Whether the job's subjobs share no ready queue with other steps or jobs."""
    blockage: Blockage | None = None
    blocked_at: float = 0
    suspended_attempts: set[Attempt] = field(default_factory=set)
    has_had_blocked_attempts: bool = False
    """Whether even a running subjob may be blocked, as by a process that cannot be killed."""

    @property
    def subjobs(self) -> list[Subjob]:
        """The single subjobs and the ranges of all steps."""
        return [subjob for step in self.steps for subjob in step.subjobs]

    def recount_states(self) -> None:
        """Compute the counts of the job and of its steps from their subjobs."""
        self.state_counts = defaultdict(int)
        for step in self.steps:
            counts = step.state_counts = defaultdict(int)
            for subjob in step.subjobs:
                counts[subjob.state] += subjob.count
            step.unfinished_count = 0
            for state, count in counts.items():
                self.state_counts[state] += count
                if state not in TERMINAL_STATES:
                    step.unfinished_count += count

    @property
    def suspended_count(self) -> int:
        return sum(attempt.subjob.is_suspended for attempt in self.suspended_attempts)

    @property
    def priority(self) -> int:
        override = self.status.priority_override
        return self.plan.settings.priority if override is None else override


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """A host that runs attempts: its connection state, slot usage and health."""

    name: str
    slot_count: int = 0
    """0 until the configuration or the node's runner provides it."""
    cpu_count: int = 0
    memory_bytes: int = 0
    """0 until the configuration or the node's runner provides it."""
    discovered_memory_bytes: int = 0
    used_memory_bytes: int = 0
    gpus: tuple[Gpu, ...] | None = None
    """None until the configuration or the node's runner provides them."""
    discovered_gpu_ids: tuple[str, ...] | None = None
    gpu_error: str = ""
    """Why the runner could not list some or all of the node's devices."""
    held_gpus: dict[Gpu, None] = field(default_factory=dict)
    """The devices of the node's attempts, which a change of `gpus` does not take from them."""
    load_average: float | None = None
    round_trip_seconds: float = 0
    usage: NodeUsage | None = None
    cpu_counters: NodeCounters | None = None
    connection_state: ConnectionState = ConnectionState.IDLE
    disconnect_reason: str = ""
    is_reconnecting: bool = False
    last_connected_at: float = 0
    drain_reason: str = ""
    pause_reason: str = ""
    """Why the node starts nothing until its attempts have ended."""
    fault: LaunchFault | None = None
    """Set while the node is drained automatically. `drain_reason` is an operator's drain."""
    has_abandoned_attempts: bool = False
    """Whether attempts that were given up may still be running on the node."""
    journal_id: str = ""
    """Identifies the runner's journal generation and the node's boot."""
    used_slot_count: int = 0
    secondary_slot_count: int = 0
    """The slots used by attempts whose command runs on another node."""
    lent_slot_count: int = 0
    """The slots that count as free because their attempts wait for other jobs."""
    slots_by_attempt: dict[Attempt, int] = field(default_factory=dict)
    recent_failures: list[str] = field(default_factory=list)

    @property
    def is_up(self) -> bool:
        return self.connection_state is ConnectionState.UP

    @property
    def is_down(self) -> bool:
        return self.connection_state is ConnectionState.DOWN

    @property
    def is_usable(self) -> bool:
        return not (self.is_down or self.drain_reason or (self.fault and self.fault.is_active))

    @property
    def can_start_attempts(self) -> bool:
        return self.connection_state is ConnectionState.UP and not self.pause_reason

    @property
    def has_failed_gpu_discovery(self) -> bool:
        return self.gpus is None and bool(self.gpu_error)

    @property
    def free_gpus(self) -> list[Gpu]:
        gpus = self.gpus or ()
        # An index may be another name for a device that is held under its UUID, and vice versa.
        unlisted_kinds = {is_gpu_uuid(gpu.id) for gpu in self.held_gpus if gpu not in gpus}
        return [
            gpu
            for gpu in gpus
            if gpu.holder is None
            and (not unlisted_kinds or unlisted_kinds == {is_gpu_uuid(gpu.id)})
        ]

    @property
    def free_amounts(self) -> ResourceAmounts:
        return ResourceAmounts(
            gpu_count=len(self.free_gpus) if self.gpus else 0,
            slot_count=max(0, self.free_slot_count),
            memory_bytes=max(0, self.memory_bytes - self.used_memory_bytes),
        )

    @property
    def free_slot_count(self) -> int:
        can_start = self.can_start_attempts
        return self.slot_count - self.used_slot_count + self.lent_slot_count if can_start else 0

    @property
    def attempts(self) -> list[Attempt]:
        """The live attempts whose command runs on this node."""
        return [attempt for attempt in self.slots_by_attempt if attempt.node_name == self.name]
