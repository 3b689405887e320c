"""The base class of job specs."""

import os.path
import re
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, structs

from gridtui.config.schema import (
    DIRECTIVE_VALUE_PATTERN,
    MAX_QUEUE_NODES,
    NODES_AND_SCHEDULER_MESSAGE,
    DirectiveValue,
    PositiveInt,
    QueueConfig,
    SchedulerName,
)
from gridtui.config.settings import SettingOverrides
from gridtui.config.validation import ErrorReporter, parse_table
from gridtui.config.value_types import format_setting_value, parse_time_limit
from gridtui.core.job_size import check_subjob_count, count_subjobs
from gridtui.core.plan import (
    JobKind,
    JobPlan,
    SpecOrigin,
    StepPlan,
    StepRole,
)
from gridtui.errors import InvalidInputError
from gridtui.formats import nodesets
from gridtui.formats.clock_times import parse_clock_time
from gridtui.formats.toml import KeyPath
from gridtui.specs.ineffective_settings import (
    find_ineffective_queue_settings,
    find_ineffective_settings,
)
from gridtui.specs.input_paths import resolve_file_path
from gridtui.specs.location_label import build_location_label
from gridtui.specs.misspelled_names import find_misspelled_names
from gridtui.specs.planning_context import CommandLine, PlanningContext
from gridtui.specs.start_options import StartOptions, build_start_conditions, get_business_date

SlotCount = Annotated[int, Meta(ge=1, le=1_000_000)]
type ValidationErrors = Iterator[tuple[KeyPath, str]]
"""The key and the message of each error."""

_NONEMPTY_FIELDS = (
    "wait_for_file",
    "name",
    "dir",
    "nodes",
    "partition",
    "placement",
    "pre",
    "post",
)
_LOCATION_DEFAULTS: dict[str, Any] = {"nodes": (), "scheduler": None, "local": False}


class JobSpec(StartOptions, frozen=True, kw_only=True, omit_defaults=True):
    """A job as the user describes it on the command line, in a job file or in the console's form.

    The fields are the keys of a job file. A subclass sets `kind`, adds its own keys, extends
    `find_errors` and implements `build_steps`.
    """

    kind: ClassVar[JobKind]
    scheduler_only_keys: ClassVar[tuple[str, ...]] = ("partition", "walltime")
    name: str | None = None
    dir: str | None = None
    env: dict[str, str] = {}  # noqa: RUF012
    nodes: tuple[str, ...] | str = ()
    scheduler: SchedulerName | None = None
    local: bool = False
    partition: DirectiveValue | None = None
    walltime: float | str | None = None
    group_size: SlotCount | None = None
    max_jobs: PositiveInt | None = None
    max_running_jobs: PositiveInt | None = None
    settings: SettingOverrides = {}  # noqa: RUF012
    base_directory: str | None = None
    """The directory of the file that the spec was read from."""
    origin: SpecOrigin | None = None

    @classmethod
    def from_table(cls, table: dict[str, Any], key: KeyPath, report_error: ErrorReporter) -> Self:
        """Build a spec from the valid entries of `table`, which is at `key`; report the others."""
        fields, settings = parse_table(table, key, report_error, cls, allow_settings=True)
        return cls(**fields, settings=settings)

    def resolve_paths(self, base_directory: str) -> Self:
        """Return a copy whose relative paths are resolved against `base_directory`."""
        directory = resolve_file_path(self.dir or "", base_directory)
        return structs.replace(self, dir=directory, base_directory=base_directory)

    def apply_overrides(self, **fields: Any) -> Self:
        """Return a copy in which `fields`, from the command line or the form, replace the file's.

        `env` and `settings` are merged. If `fields` choose a queue, nodes, a scheduler or `local`,
        the spec's own nodes, scheduler and `local` are all discarded.
        """
        origin = self.origin and structs.replace(
            self.origin, overrides=(*self.origin.overrides, dict(fields))
        )
        settings = fields.pop("settings", {})
        env = self.env | fields.pop("env", {})
        if "queue" in settings or any(fields.get(name) for name in _LOCATION_DEFAULTS):
            fields = _LOCATION_DEFAULTS | fields
        if "shell" in settings and not isinstance(command := getattr(self, "command", ""), str):
            fields.setdefault("command", command[0] if len(command) == 1 else command)
        return structs.replace(
            self, **fields, settings=self.settings | settings, env=env, origin=origin
        )

    def get_given_fields(self) -> dict[str, Any]:
        """Return the fields whose values are not the defaults, by name."""
        defaults = type(self)()
        fields = structs.asdict(self).items()
        return {name: value for name, value in fields if value != getattr(defaults, name)}

    def find_errors(self) -> ValidationErrors:
        """Yield the key and message of each missing, invalid or conflicting field."""
        for name in self.__struct_fields__:
            if name in _NONEMPTY_FIELDS and getattr(self, name) == "":
                yield (name,), f"{name} must not be empty"
        command = getattr(self, "command", "")
        has_programs = getattr(self, "pre", None) or getattr(self, "post", None)
        if "shell" in self.settings and command and not (isinstance(command, str) or has_programs):
            yield ("shell",), "shell needs the command as one string, and not as separate words"
        for name in ("at", "due"):
            try:
                if (text := getattr(self, name)) is not None:
                    parse_clock_time(text, 0)
            except ValueError as error:
                yield (name,), f"{name} {error}"
        if self.nodes and self.scheduler:
            yield ("nodes",), NODES_AND_SCHEDULER_MESSAGE
        if self.local and (self.nodes or self.scheduler):
            yield ("local",), "local cannot be combined with nodes or a scheduler"
        try:
            _expand_queue_nodes(self.nodes or ())
        except ValueError as error:
            yield ("nodes",), f"nodes: {error}"
        if self.partition and not re.fullmatch(DIRECTIVE_VALUE_PATTERN, self.partition):
            yield ("partition",), "partition must be a word without spaces or quotes"
        try:
            self._parse_walltime_seconds()
        except ValueError as error:
            yield ("walltime",), f"walltime {error}"

    def _parse_walltime_seconds(self) -> int | None:
        return None if self.walltime is None else ceil(parse_time_limit(self.walltime))

    def find_ineffective_keys(self, steps: Sequence[StepPlan]) -> Iterator[str]:
        """Yield a clause for each key of the spec that has no effect on its `steps`."""
        yield from find_ineffective_settings(
            self.settings, steps, reads_placement=self.has_placement
        )
        if not any(step.queue_config and step.queue_config.scheduler for step in steps):
            for name in self.scheduler_only_keys:
                if value := getattr(self, name):
                    assignment = f"{name} = {format_setting_value(value)}"
                    yield f"{assignment} has no effect without a batch scheduler"

    @property
    def has_placement(self) -> bool:
        """Whether the job, or one of its orders, is a grid job."""
        return False

    def derive_context(self, parent_context: PlanningContext) -> PlanningContext:
        """Return `parent_context` with this spec's directory, environment, settings and queue."""
        queue_config = None if "queue" in self.settings else parent_context.queue_config
        overrides = parent_context.overrides | self.settings
        if self.nodes or self.scheduler:
            resolver = parent_context.settings_resolver
            queue_config = resolver.config.queues[resolver.resolve_settings(overrides).queue]
            # Naming the queue's own scheduler must not discard its account, directives and setup.
            if self.nodes or self.scheduler != queue_config.scheduler:
                queue_config = QueueConfig(_expand_queue_nodes(self.nodes), self.scheduler)
        parent_directory = parent_context.working_directory
        directory = resolve_file_path(self.dir or "", parent_directory)
        context = parent_context._replace(
            working_directory=parent_context.normalize_path(directory),
            env=parent_context.env | self.env,
            overrides=overrides,
            queue_config=queue_config,
            is_local=parent_context.is_local or self.local,
            base_directory=self.base_directory or parent_context.base_directory or parent_directory,
        )
        return self._apply_batch_keys(context)

    def _apply_batch_keys(self, context: PlanningContext) -> PlanningContext:
        """Return `context` with this spec's partition, wall time and limits on batch jobs.

        Without a batch scheduler, those limits become the equivalent `max_running`.
        """
        own_options = {
            "group_size": self.group_size,
            "max_batch_jobs": self.max_jobs,
            "max_running_batch_jobs": self.max_running_jobs,
            "walltime_seconds": self._parse_walltime_seconds(),
        }
        options = structs.replace(
            context.batch_options, **{name: value for name, value in own_options.items() if value}
        )
        overrides = context.overrides
        job_limit = min(filter(None, (self.max_jobs, self.max_running_jobs)), default=None)
        if job_limit and not context.batch_queue:
            limit = job_limit * options.group_size
            overrides = overrides | {
                "max_running": min(limit, context.settings.max_running or limit)
            }
        partition = self.partition or context.partition
        return context._replace(batch_options=options, partition=partition, overrides=overrides)

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        """Build the steps of a valid spec.

        Args:
            context: The result of `derive_context`.

        Returns:
            The steps, each after its dependencies. The last step succeeds only if the job does.

        Raises:
            GridtuiError: An input file is unreadable or invalid, or the queue is unsuitable.
        """
        raise NotImplementedError

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        """Validate the spec and build the plan that the engine runs, or raise GridtuiError."""
        if errors := [f"{text[0].upper()}{text[1:]}." for _, text in self.find_errors()]:
            raise InvalidInputError("\n".join(errors))
        context = self.derive_context(parent_context)
        steps = tuple(self.build_steps(context))
        check_subjob_count(count_subjobs(steps))
        for cause in (
            *find_misspelled_names(steps, context.settings_resolver.config),
            *self.find_ineffective_keys(steps),
            *find_ineffective_queue_settings(context.settings, steps),
        ):
            context.report_warning(f"warning: {cause}.")
        commands = (step.command for step in steps if step.role is StepRole.WORK and step.command)
        name = self.name or get_program_name(next(commands, steps[0].command))
        business_date = get_business_date(context.env)
        label = build_location_label(steps, context.settings_resolver.config)
        return JobPlan(
            kind=self.kind,
            name=name,
            settings=context.settings,
            steps=steps,
            submit_directory=context.base_directory,
            location_label=label,
            business_date=business_date,
            start_conditions=build_start_conditions(
                self, context.now, context.base_directory, business_date
            ),
        )


def get_program_name(command: CommandLine) -> str:
    """Return the base name of the program in `command`, which is the default name of a job."""
    words = command.split() if isinstance(command, str) else command
    return (os.path.basename(words[0]) if words else "") or "job"


def _expand_queue_nodes(patterns: tuple[str, ...] | str) -> tuple[str, ...]:
    names = nodesets.expand_node_patterns(patterns)
    if len(names) > MAX_QUEUE_NODES:
        raise ValueError(f"{len(names)} are more than {MAX_QUEUE_NODES}: use a batch scheduler")
    return names
