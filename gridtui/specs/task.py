"""The spec of a task job."""

from gridtui.core.plan import JobKind, StepPlan, SubjobSpec
from gridtui.specs.base import JobSpec, SlotCount, ValidationErrors, get_program_name
from gridtui.specs.planning_context import CommandLine, PlanningContext


class TaskSpec(JobSpec, frozen=True, kw_only=True):
    """A job that runs one command with `np` ranks, which may be on several nodes."""

    kind = JobKind.TASK
    command: CommandLine = ()
    np: SlotCount = 1

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.command:
            yield ("command",), "a task needs a command"

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        subjob = SubjobSpec(self.name or get_program_name(self.command))
        return [context.build_work_step("main", self.command, self.np, subjob_specs=(subjob,))]
