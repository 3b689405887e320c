"""The interface that each batch scheduler implements, and the records that it exchanges.

To add a scheduler:

1. Subclass `SchedulerDialect` in a new module of this package.
2. Add the scheduler's name to `config.schema.SchedulerName`, and an instance to
   `scheduler_client.DIALECTS`.
3. Add the environment variables that its commands need to
   `scheduler_client._COMMAND_VARIABLE_PATTERN`, and the variables that it sets in a batch job to
   `script._ALLOCATION_VARIABLE_PATTERN`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil
from typing import ClassVar, NamedTuple, Self

from gridtui.batch.directives import Directive
from gridtui.config.schema import QueueConfig

type RunCommand = Callable[[list[str]], str]
"""Runs a scheduler command, given as an argument list, and returns its standard output.

It raises `SchedulerError` if the command cannot start, fails or times out.
"""


class SchedulerError(Exception):
    """A scheduler command failed. The message is the command's error output, or the cause."""


class SubmissionSpec(NamedTuple):
    """The resources and options of one submission. None leaves a value to the queue or the site.

    One batch job is submitted as a plain job, and several as an array. The counts, wall time and
    memory apply to each batch job. At most one of `group_size` and `rank_count` is above 1.
    """

    name: str
    """The job name, which ends with the submission's tag."""
    batch_job_count: int
    group_size: int = 1
    """The number of subjobs that run concurrently."""
    rank_count: int = 1
    cpus_per_task: int | None = None
    """The CPUs of each rank or packed subjob. None only if there is one of them."""
    gpu_count: int = 0
    max_running_batch_jobs: int | None = None
    walltime_seconds: int | None = None
    memory_megabytes: int | None = None
    host: str | None = None
    after_batch_job_id: str | None = None
    """A scheduler job that must end first, with any result."""

    @property
    def is_array(self) -> bool:
        return self.batch_job_count > 1

    @property
    def task_count(self) -> int:
        """The number of ranks or packed subjobs."""
        return self.group_size * self.rank_count

    @property
    def cpu_count(self) -> int:
        return self.task_count * (self.cpus_per_task or 1)

    @property
    def can_span_hosts(self) -> bool:
        """Whether ranks may be on several hosts. A subjob's devices are all on its first host."""
        return self.rank_count > 1 and not self.host and not self.gpu_count

    @property
    def host_file_divisor(self) -> int:
        """The number of the scheduler's host file entries, one for each CPU, per `mpirun` entry."""
        return (self.cpus_per_task or 1) if self.rank_count > 1 else self.group_size

    def divide_memory(self, part_count: int, unit: str) -> str | None:
        """Return one of `part_count` parts of the memory in megabytes, followed by `unit`."""
        megabytes = self.memory_megabytes
        return f"{ceil(megabytes / part_count)}{unit}" if megabytes else None

    @property
    def formatted_walltime(self) -> str | None:
        """The wall time as H:MM:SS, or None if there is no limit."""
        seconds = self.walltime_seconds
        return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}" if seconds else None

    @property
    def array_range(self) -> str | None:
        """The zero-based indexes as `0-LAST[%MAX_RUNNING]`, or None for a plain job."""
        throttle = f"%{self.max_running_batch_jobs}" if self.max_running_batch_jobs else ""
        return f"0-{self.batch_job_count - 1}{throttle}" if self.is_array else None


class BatchJobState(Enum):
    """The scheduler-independent state of a batch job."""

    PENDING = auto()
    """Not started. Also used for every native state that has no other mapping."""
    RUNNING = auto()
    SUSPENDED = auto()
    """Stopped by the scheduler, which may resume it."""
    ENDED = auto()
    """The script exited, successfully or not, or the scheduler does not record the cause. If the
    runner was signalled, the job was cancelled: Grid Engine records only the runner's exit."""
    CANCELLED = auto()
    """Cancelled with the scheduler's own command."""
    TIMED_OUT = auto()
    LIMIT_EXCEEDED = auto()
    """Killed for a limit other than the wall time, such as memory or CPU time."""
    PREEMPTED = auto()
    NODE_FAILED = auto()
    REQUEUED = auto()
    """The first run has ended, and the scheduler queued the job again. It may still be pending.
    While it runs again, its state is RUNNING."""

    @property
    def has_ended(self) -> bool:
        """Whether the job's first run is over."""
        return self not in (BatchJobState.PENDING, BatchJobState.RUNNING, BatchJobState.SUSPENDED)

    @property
    def is_interrupted(self) -> bool:
        """Whether the scheduler ended the job for a cause that may not recur in a new batch job."""
        return self in (
            BatchJobState.TIMED_OUT,
            BatchJobState.PREEMPTED,
            BatchJobState.NODE_FAILED,
            BatchJobState.REQUEUED,
        )


class BatchJobStatus(NamedTuple):
    """The status of one batch job (a plain job or an array element), as its scheduler reports."""

    name: str
    """The untruncated job name, in which the engine finds the submission's tag."""
    submission_id: str
    """The ID of the whole submission, as `parse_submission_id` returns it."""
    array_index: int
    """The zero-based index in the array, whatever `first_array_index` is. 0 for a plain job."""
    state: BatchJobState
    native_state: str
    """The scheduler's own name for the state, with its reason if there is one. Shown to users."""
    walltime_seconds: int | None = None
    """The job's wall time, which may be the site's default. None if unlimited or not reported."""
    needs_intervention: bool = False
    """Whether the job is pending for an error or a limit that waiting does not resolve."""

    def mark_requeued(self) -> BatchJobStatus:
        """Return the status, given that the job has had an earlier run."""
        if self.state not in (BatchJobState.PENDING, BatchJobState.ENDED):
            return self
        native_state = f"requeued, then {self.native_state}"
        return self._replace(state=BatchJobState.REQUEUED, native_state=native_state)


@dataclass(frozen=True)
class SchedulerDialect(ABC):
    """The commands, directives and output formats of one batch scheduler.

    A dialect is immutable, and is called from several threads. It runs commands only through the
    `run_command` argument of its methods, and lets that function's `SchedulerError` propagate.
    A subclass must set each class variable that has no default.
    """

    display_name: ClassVar[str]
    """The scheduler's name in messages, such as "Slurm"."""
    directive_prefix: ClassVar[str]
    """The start of a directive line in a batch script, such as "#SBATCH"."""
    submit_command: ClassVar[tuple[str, ...]]
    """The program and options that submit a script, whose path is appended."""
    cancel_program: ClassVar[str]
    """The program that cancels the submissions or array elements whose IDs are its arguments."""
    list_program: ClassVar[str]
    """The program that `list_jobs` runs. It must be on PATH, like the other two programs."""
    array_index_variable: ClassVar[str]
    """The environment variable that holds an array element's index inside the batch job."""
    first_array_index: ClassVar[int] = 0
    """The value of `array_index_variable` in the first element of an array."""
    host_variable: ClassVar[str | None] = None
    """The environment variable with the scheduler's name for the host, if that name may differ
    from the host name."""
    accounting_delay_seconds: ClassVar[float] = 0
    """How long after a job has left `list_jobs` its accounting record may appear."""
    rank_hosts_command: ClassVar[str]
    """A shell command that prints where the ranks are, as lines of HOST or HOST RANK_COUNT. It runs
    after the lines of `build_allocation_lines`."""
    transient_error_pattern: ClassVar[str]
    """A case-insensitive regular expression for errors of `submit_command` that do not reject the
    request itself, such as a timeout. After a match, the engine looks for the job in `list_jobs`,
    and submits it again if it is absent."""
    queue_limit_pattern: ClassVar[str]
    """Likewise, for a rejection by a limit on queued jobs. The engine waits, or submits fewer. An
    error that matches neither pattern fails the subjobs."""

    def bind_queue(self, queue: QueueConfig, environ: Mapping[str, str]) -> Self:
        """Return a dialect whose commands go to the server that `queue` or `environ` selects."""
        return self

    def list_overridden_variables(self, queue: QueueConfig) -> list[str]:
        """Return the variables that the commands must not get, as they would override `queue`."""
        return []

    @abstractmethod
    def is_available(self, run_command: RunCommand) -> bool:
        """Return whether the commands on PATH belong to this scheduler, and its server responds.

        Several schedulers have a `qsub`, so the result must distinguish them. The caller treats a
        `SchedulerError` as False.
        """

    @abstractmethod
    def query_max_array_size(self, run_command: RunCommand) -> int | None:
        """Return the maximum number of batch jobs in an array, or None if no limit is reported.

        The result is 1 if arrays are disabled. The caller treats a `SchedulerError` as None.
        """

    @abstractmethod
    def parse_directives(self, lines: Iterable[str]) -> list[Directive]:
        """Split a queue's `directives` into options, with one spelling for each option."""

    @abstractmethod
    def find_directive_walltime(self, queue: QueueConfig) -> int | None:
        """Return the wall time in seconds that the directives of `queue` request, if any."""

    @abstractmethod
    def build_directives(
        self, submission: SubmissionSpec, queue: QueueConfig, shell: str
    ) -> list[Directive]:
        """Return all directives of a batch script, including those of `queue`.

        A value in `submission` or in a key of `queue` overrides a directive of `queue`. By default
        a batch job is on one host unless `submission.can_span_hosts`, is not requeued, and has no
        output file of the scheduler's.

        Args:
            submission: The name, array size and resources to request.
            queue: The queue, with the job's own partition.
            shell: The path of the script's interpreter, for a scheduler that ignores `#!`.
        """

    @abstractmethod
    def build_allocation_lines(self, submission: SubmissionSpec) -> list[str]:
        """Return shell lines that make the scheduler's variables describe one subjob's share.

        They run first in the batch script, and may create files named "$gridtui_job".*.
        """

    def submit_script(self, run_command: RunCommand, script_path: str) -> str:
        """Submit the script at `script_path`, and return the output of `submit_command`."""
        return run_command([*self.submit_command, script_path])

    @abstractmethod
    def parse_submission_id(self, output: str) -> str | None:
        """Return the ID in the standard `output` of `submit_command`, or None if there is none.

        The output may contain other lines, such as those of a site's wrapper script.
        """

    @abstractmethod
    def format_array_element_id(self, submission_id: str, array_index: int) -> str:
        """Return the ID of the zero-based element `array_index`, for users and for cancelling."""

    def build_attach_command(self, batch_job_id: str, host: str) -> list[str]:
        """Return a command that runs its further arguments on `host`, inside a running batch job.

        It must pass on the standard streams unchanged. It is empty if the scheduler has none.
        """
        return []

    def build_cancel_commands(self, batch_job_ids: Iterable[str]) -> list[list[str]]:
        """Return the commands that cancel the submissions or array elements `batch_job_ids`."""
        return [[self.cancel_program, *batch_job_ids]]

    @abstractmethod
    def list_jobs(
        self, run_command: RunCommand, user_name: str, submission_ids: Collection[str] = ()
    ) -> list[BatchJobStatus]:
        """Return the status of each batch job of `user_name`, with an entry per array element.

        The result must include every pending or running job. It may include jobs that have ended,
        and jobs that gridtui did not submit. It must cover the servers that `submission_ids` name.

        Raises:
            SchedulerError: The listing failed. Do not return a partial list instead, as the engine
                eventually treats an absent job as ended.
        """

    def query_accounting(self, run_command: RunCommand, submission_id: str) -> list[BatchJobStatus]:
        """Return the final status of a submission's batch jobs from the accounting records.

        The engine uses the result to explain a batch job that ended without results. The default
        is no records, and the caller treats a `SchedulerError` in the same way. A batch job may
        have several records, oldest first.
        """
        return []
