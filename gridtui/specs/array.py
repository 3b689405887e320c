"""The spec of an array job: a probe, then a step for each round that the probe announces."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Annotated

from msgspec import Meta, structs

from gridtui.config.schema import Directive, DirectiveValue, SetupLine
from gridtui.core.plan import (
    FIRST_ROUND_STEP_NAME,
    JobKind,
    JobPlan,
    RoundPlan,
    StepPlan,
    StepRole,
)
from gridtui.errors import InvalidInputError
from gridtui.formats.array_protocol import ARRAY_STDIN_MESSAGE, MAX_ARRAY_TASKS
from gridtui.runner.shared.sizes import MEBIBYTE, parse_memory_size
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.planning_context import CommandLine, PlanningContext

PROBE_STEP_NAME = "probe"
JOIN_STEP_NAME = "rounds"
MAX_SUBMITTED_TASKS = 100_000
"""An array of up to this many tasks goes to a batch queue whole, so it runs without the engine."""
MAX_SUBMITTED_TASKS_OF_LARGE_ARRAY = 16_000
"""An array over MAX_SUBMITTED_TASKS needs the engine anyway, and each task slows a cancel."""


class ArraySpec(JobSpec, frozen=True, kw_only=True):
    """A job that runs one command once for each index, in a subjob of its own.

    Without `count`, the command first runs as a probe, which announces the number of tasks.
    """

    kind = JobKind.ARRAY
    scheduler_only_keys = (*JobSpec.scheduler_only_keys, "batch_memory", "directives")
    command: CommandLine = ()
    count: Annotated[int, Meta(ge=0)] | None = None
    independent_rounds: bool = False
    batch_memory: Annotated[float, Meta(gt=0, le=1e6)] | str | None = None
    """The memory of each batch job: gigabytes, or a size with a unit."""
    after: DirectiveValue | None = None
    directives: tuple[Directive, ...] = ()
    setup: tuple[SetupLine, ...] = ()
    """Like `directives`, these lines follow the queue's own."""

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.command:
            yield ("command",), "an array needs a command"
        if (self.count or 0) > MAX_ARRAY_TASKS:
            yield ("count",), f"an array has at most {MAX_ARRAY_TASKS:,} tasks. Split it"
        try:
            self._parse_batch_memory_megabytes()
        except ValueError as error:
            yield ("batch_memory",), f"batch_memory {error}"

    def find_ineffective_keys(self, steps: Sequence[StepPlan]) -> Iterator[str]:
        yield from super().find_ineffective_keys(steps)
        if self.independent_rounds and self.count is not None:
            yield "independent_rounds has no effect with count, which makes one round"

    def derive_context(self, parent_context: PlanningContext) -> PlanningContext:
        context = super().derive_context(parent_context)
        if queue := context.batch_queue:
            queue = structs.replace(
                queue,
                directives=queue.directives + self.directives,
                setup=queue.setup + self.setup,
            )
            options = structs.replace(
                context.batch_options,
                memory_megabytes=self._parse_batch_memory_megabytes(),
                after_batch_job_id=self.after,
            )
            context = context._replace(queue_config=queue, batch_options=options)
            if limit := self._get_submission_limit(context):
                context = context._replace(overrides=context.overrides | {"max_running": limit})
        return context

    def build_plan(self, parent_context: PlanningContext) -> JobPlan:
        """Build the plan. If no queue is chosen, use this host's batch scheduler, if it has one.

        Such a host is usually a login node, which should not run the tasks.
        """
        resolver = parent_context.settings_resolver
        has_location = self.local or self.nodes or self.scheduler
        if has_location or resolver.has_explicit_queue(self.settings) or any(self.find_errors()):
            return super().build_plan(parent_context)
        if not (scheduler := parent_context.find_scheduler()):
            return super().build_plan(parent_context)
        parent_context.report_warning(
            f"No queue is chosen, so the array goes to {scheduler}, which is available here. "
            "--local runs it on this machine."
        )
        return structs.replace(self, scheduler=scheduler).build_plan(parent_context)

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        first_round = context.build_work_step(FIRST_ROUND_STEP_NAME, self.command)
        if not context.batch_queue:
            if self.after:
                raise InvalidInputError(
                    f"The array cannot wait for batch job {self.after}, as it does not go to a "
                    "scheduler. Use --scheduler, or a queue that has one."
                )
            first_round = structs.replace(first_round, setup=first_round.setup + self.setup)
        if self.count is not None:
            return [structs.replace(first_round, subjob_count=self.count)]
        if context.settings.stdin:
            raise InvalidInputError(ARRAY_STDIN_MESSAGE)
        probe = context.build_program_step(StepRole.PROBE, PROBE_STEP_NAME, self.command)
        first_round = structs.replace(
            first_round,
            generator_step_name=probe.name,
            dependency_names=(probe.name,),
            round=RoundPlan(is_independent=self.independent_rounds),
        )
        return [probe, first_round, context.build_join_step(JOIN_STEP_NAME, (first_round.name,))]

    def _get_submission_limit(self, context: PlanningContext) -> int | None:
        """Return `max_running` for a batch queue: enough to keep every batch job's CPUs busy."""
        if context.settings.max_running:
            return None
        min_limit = 2 * context.batch_options.group_size * context.batch_options.max_batch_jobs
        limit = max(MAX_SUBMITTED_TASKS, min_limit)
        if self.count is None:
            return limit
        return None if self.count <= limit else max(MAX_SUBMITTED_TASKS_OF_LARGE_ARRAY, min_limit)

    def _parse_batch_memory_megabytes(self) -> int | None:
        if self.batch_memory is None:
            return None
        try:
            size = f"{float(self.batch_memory):f}G"
        except ValueError:
            size = str(self.batch_memory)
        return ceil(parse_memory_size(size) / MEBIBYTE)
