"""The context in which a spec builds the steps of its plan."""

import os.path
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypedDict, Unpack

from msgspec import structs

from gridtui.config.precedence import SettingsResolver
from gridtui.config.schema import (
    QueueConfig,
    SchedulerName,
)
from gridtui.config.settings import LOCAL_NAME, STDIN_LITERAL, SettingOverrides, Settings
from gridtui.core.plan import (
    BatchOptions,
    OrderPlan,
    StdinPlan,
    StdinSource,
    StepPlan,
    StepRole,
    SubjobSpec,
)
from gridtui.errors import InvalidInputError
from gridtui.specs.input_paths import anchor_path, resolve_file_path, split_anchored_path

CommandLine = tuple[str, ...] | str
"""A list of arguments, or a string for the `shell`."""


class StepFields(TypedDict, total=False):
    """The fields of a StepPlan that depend on the kind of job, and not on the context."""

    subjob_specs: tuple[SubjobSpec, ...]
    generator_step_name: str
    followed_step_name: str
    is_per_file: bool
    order: OrderPlan


type FileReader = Callable[[str, int], bytes]


def _reject_job_file(path: str, _read_file: FileReader) -> NoReturn:
    raise InvalidInputError(f"{path} cannot be read in this context.")


class PlanningContext(NamedTuple):
    """What a spec inherits from the submitter and from enclosing specs, and callbacks for I/O."""

    settings_resolver: SettingsResolver
    working_directory: str
    read_file: FileReader
    """Takes a path ("-" is standard input) and a limit, and returns up to limit + 1 bytes."""
    report_warning: Callable[[str], None]
    env: dict[str, str] = {}  # noqa: RUF012
    overrides: SettingOverrides = {}  # noqa: RUF012
    queue_config: QueueConfig | None = None
    """A queue that replaces the one that the `queue` setting names."""
    is_local: bool = False
    batch_options: BatchOptions = BatchOptions()
    partition: str | None = None
    """Replaces the `partition` of a batch queue."""
    step_name_prefix: str = ""
    """Prepended to the step names of a job that is an order of a flow."""
    dependency_names: tuple[str, ...] = ()
    """The steps that a step built in this context depends on."""
    base_directory: str = ""
    """The directory of the job file or of the submitter, regardless of `dir`."""
    now: float = 0
    find_scheduler: Callable[[], SchedulerName | None] = lambda: None
    """Returns the batch scheduler that responds on this machine."""
    check_input_path: Callable[[str], None] = lambda _: None
    """Raises InvalidInputError if the path is not readable."""
    get_file_size: Callable[[str], int | None] = lambda _: None
    """Returns the size in bytes of a regular file, and None for any other path."""
    expand_glob: Callable[[str, str], list[str]] = lambda pattern, _: [pattern]
    """Takes a pattern and a directory, and returns the matches, or else the pattern itself."""
    placement_cache: dict[tuple[str, str], tuple[SubjobSpec, ...]] | None = None
    """The placements that a flow's orders have read, by path and delimiter."""
    normalize_path: Callable[[str], str] = os.path.normpath
    """Removes the "." and ".." components of an absolute path."""
    load_job_file: Callable[[str, FileReader], Any] = _reject_job_file
    """Returns the `JobSpec` in the job file of an order. That class imports this module."""
    enclosing_paths: tuple[str, ...] = ()
    """The job files of the orders that contain the spec."""

    @property
    def settings(self) -> Settings:
        return self.settings_resolver.resolve_settings(self.overrides)

    @property
    def effective_queue(self) -> QueueConfig:
        """`queue_config`, or else the queue that the `queue` setting names."""
        return self.queue_config or self.settings_resolver.config.queues[self.settings.queue]

    @property
    def batch_queue(self) -> QueueConfig | None:
        """The effective queue if its subjobs go to a batch scheduler, or else None."""
        queue = self.effective_queue
        return queue if queue.scheduler and not self.is_local else None

    def resolve_input_path(self, path: str) -> str:
        """Return `path` resolved against `base_directory`, or "-" for standard input."""
        return path if path == STDIN_LITERAL else resolve_file_path(path, self.base_directory)

    def build_work_step(
        self,
        name: str,
        command: CommandLine,
        rank_count: int | None = None,
        **fields: Unpack[StepFields],
    ) -> StepPlan:
        """Build a step whose subjobs run on the queue, and check the paths that it sends.

        `rank_count` is the `np` of a task or order.
        """
        settings = self.settings
        if settings.send or settings.fetch:
            send = tuple(anchor_path(path, self.base_directory) for path in settings.send)
            self.check_input_path(self.working_directory)
            for source, _ in map(split_anchored_path, send):
                self.check_input_path(source)
            settings = structs.replace(settings, send=send)
        if settings.stdin and settings.stdin != STDIN_LITERAL:
            path = os.path.join(self.base_directory, os.path.expanduser(settings.stdin))
            settings = structs.replace(settings, stdin=path)
        queue = self.settings_resolver.config.queues[settings.queue]
        queue_config = self.queue_config or (queue if queue.scheduler else None)
        if queue_config and queue_config.scheduler and self.partition:
            queue_config = structs.replace(queue_config, partition=self.partition)
        batch_options = self.batch_options
        if rank_count is not None:
            batch_options = structs.replace(batch_options, group_size=1)  # it has one subjob
        setup_queue_name = LOCAL_NAME if self.is_local else settings.queue
        return StepPlan(
            name=self.step_name_prefix + name,
            settings=settings,
            command=self._build_argv(command),
            working_directory=self.working_directory,
            env=self.env,
            setup=() if self.batch_queue else self._get_node_setup(setup_queue_name),
            dependency_names=self.dependency_names,
            stdin=StdinPlan(StdinSource.FILE, settings.stdin) if settings.stdin else None,
            queue_config=None if self.is_local else queue_config,
            is_local=self.is_local,
            slot_count=(rank_count or 1) * (settings.cpus or 1),
            is_multi_node=rank_count is not None,
            batch_options=batch_options,
            **fields,
        )

    def build_program_step(self, role: StepRole, name: str, command: CommandLine) -> StepPlan:
        """Build the step of a start, end or probe program, which runs on the engine's host."""
        job_settings = self.settings
        settings = Settings(
            queue=LOCAL_NAME,
            priority=job_settings.priority,
            out=job_settings.out,
            rep=job_settings.rep,
            cancel_wait_time=job_settings.cancel_wait_time,
            datainfo_delimiter=job_settings.datainfo_delimiter,
            keep_background=True,
        )
        return StepPlan(
            name=self.step_name_prefix + name,
            settings=settings,
            command=self._build_argv(command),
            working_directory=self.working_directory,
            env=self.env,
            setup=self._get_node_setup(LOCAL_NAME),
            role=role,
            dependency_names=self.dependency_names,
            subjob_specs=(SubjobSpec(self.step_name_prefix + name),),
        )

    def _get_node_setup(self, queue_name: str) -> tuple[str, ...]:
        """Return the `setup` of the queue `queue_name`, unless it is meant for batch jobs."""
        queue = self.settings_resolver.config.queues[queue_name]
        return () if queue.scheduler else queue.setup

    def _build_argv(self, command: CommandLine) -> tuple[str, ...]:
        """Return `command`, or the shell's arguments if it is a string."""
        if isinstance(command, str):
            return (*shlex.split(self.settings.shell), command)
        return command

    def build_join_step(self, name: str, dependency_names: tuple[str, ...]) -> StepPlan:
        """Build a step with no subjobs, which succeeds when `dependency_names` have succeeded."""
        return self._replace(dependency_names=dependency_names).build_work_step(name, ())
