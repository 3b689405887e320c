"""The immutable plan of a job of any kind: a graph of steps, as submitted and stored.

Each field declares its stored key, so renaming a field needs no migration.
"""

from enum import StrEnum
from math import ceil
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field, structs

from gridtui.config.schema import QueueConfig
from gridtui.config.settings import Settings
from gridtui.core.states import JobState
from gridtui.runner.shared.process_limits import ProcessLimits
from gridtui.runner.shared.sizes import parse_memory_size

FIRST_ROUND_STEP_NAME = "r1"
BUSINESS_DATE_VARIABLE = "GRIDTUI_BUSINESS_DATE"
GENERATION_VARIABLE = "UGPSM_GEN"


class JobKind(StrEnum):
    """The kinds of job. The values are stored, and appear in job files and JSON output."""

    TASK = "task"
    GRID = "grid"
    ARRAY = "array"
    FLOW = "flow"
    EACH = "each"
    SWEEP = "sweep"
    SPLIT = "split"
    NODES = "nodes"


class StepRole(StrEnum):
    """What a step is for.

    Every role but WORK is a program that runs on the engine's host, with no slot, hook or retry.
    """

    WORK = "work"
    START = "start"
    END = "end"
    PROBE = "probe"


class PlanStruct(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The base of all plan structs."""


class SubjobSpec(PlanStruct, frozen=True):
    """The values that distinguish one subjob from the others of its step."""

    name: str = field(name="name")
    node_names: tuple[str, ...] = field(name="nodes", default=())
    """The nodes that may run the subjob. Empty means those of its step."""
    is_node_order_strict: bool = field(name="in_order", default=False)
    """Whether to wait for the first usable node, instead of taking any node with a free slot."""
    priority: int = field(name="priority", default=0)
    resource_name: str = field(name="resource", default="")
    env: dict[str, bytes] = field(name="env", default_factory=dict)
    args: tuple[str, ...] = field(name="args", default=())
    is_node_group: bool = field(name="grouped", default=False)
    """Whether `node_names` is a placement's group, which has no order of preference."""
    input_file: tuple[str, str] | None = field(name="file", default=None)
    """For an `each` job: the file's absolute path, and its name on a node that receives it."""
    parameter_values: tuple[str, ...] = field(name="params", default=())
    """For a sweep: the value of each of its step's `parameter_names`."""


class ValueTransfer(NamedTuple):
    """Passes an output value of one flow order to a parameter of another."""

    source_step_name: str
    source_key: str
    target_parameter: str


class OrderPlan(PlanStruct, frozen=True):
    """The part of a step that is specific to a flow order. `values` extend its command line."""

    lookup_kind: Literal["", "sh", "jar", "process"] = field(name="lookup", default="")
    values: dict[str, str] = field(name="values", default_factory=dict)
    value_transfers: tuple[ValueTransfer, ...] = field(name="transfers", default=())
    captures_stdout: bool = field(name="keeps_result", default=False)
    """Whether another order uses this order's standard output."""
    has_literal_keys: bool = field(name="literal_keys", default=False)
    """Whether the keys of `values` are passed as written, without an added dash."""


class RoundPlan(PlanStruct, frozen=True):
    """The part of a step that is specific to an array round. Only round 1 precedes the probe."""

    number: int = field(name="number", default=1)
    round_count: int = field(name="of", default=1)
    is_independent: bool = field(name="independent", default=False)


class BatchOptions(PlanStruct, frozen=True):
    """The resources and limits that a step requests from a batch scheduler."""

    group_size: int = field(name="group", default=1)
    """The number of subjobs that one batch job runs concurrently."""
    max_batch_jobs: int = field(name="most_jobs", default=100)
    max_running_batch_jobs: int | None = field(name="most_running", default=None)
    walltime_seconds: int | None = field(name="walltime", default=None)
    memory_megabytes: int | None = field(name="memory", default=None)
    """An array's `batch_memory`: the memory of each batch job, regardless of `settings.memory`."""
    after_batch_job_id: str | None = field(name="after", default=None)
    """The scheduler's id of a job that must end first."""


class StdinSource(StrEnum):
    """Where a step's standard input comes from. The values are stored."""

    COPY = "copy"
    FILE = "file"
    PIPE = "pipe"
    TERMINAL = "terminal"


class StdinPlan(PlanStruct, frozen=True):
    """The standard input of each attempt of a step.

    For a COPY, `path` is in the state directory, and for a FILE it is the user's. A waiting client
    forwards a PIPE or a TERMINAL, and holds a lock on `path` for as long as it runs.
    """

    source: StdinSource = field(name="source")
    path: str = field(name="path")
    signature: tuple[int, int] | None = field(name="signature", default=None)
    """The size and the mtime in ns that a FILE must still have."""

    @property
    def is_forwarded(self) -> bool:
        return self.source in (StdinSource.PIPE, StdinSource.TERMINAL)


class SplitPlan(PlanStruct, frozen=True):
    """How a step's standard input is cut at line ends, so that each subjob reads one part."""

    part_count: int = field(name="parts", default=1)
    header_line_count: int = field(name="header", default=0)
    copy_count: int = field(name="copies", default=1)
    """The number of consecutive subjobs that read the same part."""
    block_bytes: int | None = field(name="block", default=None)
    """If set, `part_count` follows from the input's size at the submit."""

    def count_parts(self, size_bytes: int) -> SplitPlan:
        """Return a copy with a part for each block of an input of `size_bytes`."""
        if not self.block_bytes:
            return self
        return structs.replace(self, part_count=max(1, ceil(size_bytes / self.block_bytes)))


class StepPlan(PlanStruct, frozen=True):
    """One step of a job. A step with no subjobs is a join: it succeeds when its dependencies do."""

    name: str = field(name="name")
    settings: Settings = field(name="settings")
    command: tuple[str, ...] = field(name="command", default=())
    working_directory: str = field(name="dir", default="")
    env: dict[str, str] = field(name="env", default_factory=dict)
    setup: tuple[str, ...] = field(name="setup", default=())
    """The `setup` lines that a local or SSH node runs. A batch queue's are in `queue_config`."""
    role: StepRole = field(name="role", default=StepRole.WORK)
    queue_config: QueueConfig | None = field(name="where", default=None)
    """An ad hoc queue or a batch queue. None means the nodes of `settings.queue`."""
    is_local: bool = field(name="local", default=False)
    """Whether to run on the engine's host, ignoring the nodes of the subjob specs."""
    slot_count: int = field(name="width", default=1)
    """The slots of one subjob: `rank_count` times `cpus_per_rank`."""
    is_multi_node: bool = field(name="spread", default=False)
    """Whether a subjob consists of ranks (`np`), which may be on several nodes."""
    takes_no_slot: bool = field(name="slotless", default=False)
    """Whether each subjob starts on its one node at once, without slots, memory or GPUs."""
    order: OrderPlan | None = field(name="order", default=None)
    round: RoundPlan | None = field(name="round", default=None)
    batch_options: BatchOptions = field(name="packing", default=BatchOptions())
    is_per_file: bool = field(name="per_file", default=False)
    """Whether {} in the command is replaced with each subjob's input file."""
    parameter_names: tuple[str, ...] = field(name="param_names", default=())
    """A sweep's parameters. {name} in the command is replaced with each subjob's value."""
    rerun_generation: int = field(name="edition", default=0)
    """Incremented by each rerun, so that the files to send are read again."""
    stdin: StdinPlan | None = field(name="stdin", default=None)
    split: SplitPlan | None = field(name="split", default=None)
    separates_streams: bool = field(name="split_streams", default=False)
    """Whether a client reads standard output and error apart, even if `err` is not set."""

    # The subjobs come from `subjob_specs`, from `subjob_count` (numbered), from the followed step,
    # or from the output of the start or probe program `generator_step_name`.
    subjob_specs: tuple[SubjobSpec, ...] = field(name="pieces", default=())
    subjob_count: int = field(name="count", default=0)
    generator_step_name: str = field(name="fed_by", default="")

    dependency_names: tuple[str, ...] = field(name="after", default=())
    """The steps that must succeed first. They precede this step, except an array's later rounds."""
    followed_step_name: str = field(name="follows", default="")
    """A prerequisite step. Each subjob waits for the same-named one there, and uses its node."""
    is_final: bool = field(name="final", default=False)
    """Whether the step runs after all others have ended, regardless of their results."""

    @property
    def cpus_per_rank(self) -> int:
        """The slots that must be on one node. They are for the threads of one process."""
        return (self.settings.cpus or 1) if self.is_multi_node else self.slot_count

    @property
    def rank_count(self) -> int:
        """The `np` of a task or order, and otherwise 1."""
        return self.slot_count // self.cpus_per_rank

    @property
    def memory_bytes(self) -> int:
        """The `memory` of one subjob with all its ranks, before any `retry_growth`, or 0."""
        memory = self.settings.memory
        return parse_memory_size(memory) if memory and not self.takes_no_slot else 0

    def get_parameters(self, subjob_spec: SubjobSpec) -> dict[str, str]:
        """Return the parameters of one of this step's subjobs, by name."""
        return dict(zip(self.parameter_names, subjob_spec.parameter_values, strict=True))

    def replace_split(self, split: SplitPlan) -> StepPlan:
        """Return a copy with a numbered subjob for each part of `split`."""
        return structs.replace(self, split=split, subjob_count=split.part_count)

    def replace_settings(self, settings: Settings) -> StepPlan:
        """Return a copy with `settings`, and with the `slot_count` that their `cpus` implies."""
        slot_count = self.slot_count
        if settings.cpus != self.settings.cpus:
            slot_count = self.rank_count * (settings.cpus or 1)
        return structs.replace(self, settings=settings, slot_count=slot_count)

    @property
    def stages_files(self) -> bool:
        """Whether subjobs run in their temporary directories, with files sent and fetched."""
        return bool(self.settings.send or self.settings.fetch)

    @property
    def can_change_node(self) -> bool:
        """Whether the subjobs run on nodes that gridtui chooses, so that they can be moved."""
        is_batch = self.queue_config and self.queue_config.scheduler
        return self.role is StepRole.WORK and not (self.is_local or is_batch or self.takes_no_slot)

    @property
    def is_generator(self) -> bool:
        """Whether the step is a program whose output defines the subjobs of other steps."""
        return self.role in (StepRole.START, StepRole.PROBE)

    @property
    def has_dependencies(self) -> bool:
        names = self.dependency_names or self.followed_step_name or self.generator_step_name
        return bool(names) or self.is_final


class JobDependency(NamedTuple):
    """Another job that must end first. It is stored by position, and the engine fills in its id."""

    name: str
    """The parent's ID as the user gave it, and after the submit its name."""
    requires_success: bool
    job_id: int | None = None
    """None while the run for `business_date` has not been submitted."""
    end_state: JobState | None = None
    business_date: str = ""
    """If set, the parent is the latest job with `name` and this business date."""


class StartConditions(PlanStruct, frozen=True):
    """What a job waits for before it starts, and when it should have ended."""

    start_at: float | None = field(name="at", default=None)
    start_label: str = field(name="at_text", default="")
    dependencies: tuple[JobDependency, ...] = field(name="depends_on", default=())
    awaited_paths: tuple[str, ...] = field(name="files", default=())
    is_held: bool = field(name="hold", default=False)
    due_at: float | None = field(name="due", default=None)
    due_label: str = field(name="due_text", default="")


class SpecOrigin(PlanStruct, frozen=True):
    """How to build a spec again: from a job file, a flow or nothing, followed by `overrides`."""

    job_path: str = field(name="job_file", default="")
    flow_arguments: tuple[str, str | None] | None = field(name="flow", default=None)
    """A flow's path or notation, and the path or JSON of any separate orders."""
    overrides: tuple[dict[str, Any], ...] = field(name="overrides", default=())
    """The arguments of each call of `JobSpec.apply_overrides`."""
    file_digests: dict[str, str] = field(name="digests", default_factory=dict)
    """The SHA-256 of each file that was read, by absolute path."""


class JobSource(PlanStruct, frozen=True):
    """What `rerun --reload` needs to build a job's plan again, from any shell and directory."""

    origin: SpecOrigin = field(name="origin")
    directory: str = field(name="directory")
    setting_variables: dict[str, str] = field(name="variables")
    """The submitter's environment variables that set a setting."""


class JobPlan(PlanStruct, frozen=True):
    """A job as submitted: its kind, settings and steps."""

    kind: JobKind = field(name="kind")
    name: str = field(name="name")
    settings: Settings = field(name="settings")
    steps: tuple[StepPlan, ...] = field(name="steps")
    submit_directory: str = field(name="origin")
    has_exclusive_name: bool = field(name="guarded", default=False)
    """Whether no other job may use the name until this job succeeds or is cancelled."""
    flow_source: str = field(name="source", default="")
    """A flow's notation."""
    location_label: str = field(name="place", default="")
    """Where the job runs, for display. Empty means the name of its queue."""
    business_date: str = field(name="business_date", default="")
    """The job's GRIDTUI_BUSINESS_DATE, such as 2027-01-29, if it has one."""
    schedule_name: str = field(name="schedule", default="")
    """The schedule that submitted the job, if one did."""
    occurrence_label: str = field(name="occurrence", default="")
    """When the schedule was due, for display. Empty for an extra run."""
    start_conditions: StartConditions = field(name="start", default=StartConditions())
    source: JobSource | None = field(name="reload", default=None)
    """None if the job was read from no file, or from one that cannot be read again."""


class Submitter(PlanStruct, frozen=True):
    """The user who submitted a job, with the environment, umask and limits at that time."""

    operator: str = field(name="operator")
    environ: dict[str, str] = field(name="environ")
    umask: int = field(name="umask")
    process_limits: ProcessLimits | None = field(name="limits", default=None)
    directory_alias: tuple[str, str] | None = field(name="dir_alias", default=None)
    """The current directory's logical and resolved paths, if a symbolic link makes them differ."""


def build_round_plans(first_round: StepPlan, round_sizes: list[int]) -> list[StepPlan]:
    """Return the step of each round of an array, derived from the submitted `first_round`."""
    is_independent = bool(first_round.round and first_round.round.is_independent)
    prefix = first_round.name.removesuffix(FIRST_ROUND_STEP_NAME)
    plans: list[StepPlan] = []
    for number, size in enumerate(round_sizes, 1):
        round_plan = RoundPlan(number, len(round_sizes), is_independent)
        name = f"{prefix}r{number}"
        plan = structs.replace(first_round, name=name, subjob_count=size, round=round_plan)
        if plans and not is_independent:
            plan = structs.replace(plan, dependency_names=(plans[-1].name,))
        plans.append(plan)
    return plans
