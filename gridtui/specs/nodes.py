"""The spec of a job that runs one command once on each node of its queue."""

from msgspec import structs

from gridtui.config.settings import LOCAL_NAME
from gridtui.core.plan import JobKind, StepPlan, SubjobSpec
from gridtui.errors import InvalidInputError
from gridtui.specs.base import JobSpec, ValidationErrors
from gridtui.specs.planning_context import CommandLine, PlanningContext

_NO_RESOURCES = {"cpus": None, "memory": None, "gpus": 0}


class NodesSpec(JobSpec, frozen=True, kw_only=True):
    """A job with a subjob for each node, which takes no slot there."""

    kind = JobKind.NODES
    command: CommandLine = ()

    def find_errors(self) -> ValidationErrors:
        yield from super().find_errors()
        if not self.command:
            yield ("command",), "the job needs a command to run on each node"
        for name in _NO_RESOURCES:
            if self.settings.get(name):
                yield (name,), f"a command for each node reserves nothing, so remove {name}"

    def build_steps(self, context: PlanningContext) -> list[StepPlan]:
        # A queue or a flow may have default requests for its other jobs.
        context = context._replace(overrides=context.overrides | _NO_RESOURCES)
        subjobs = tuple(SubjobSpec(name, (name,)) for name in _list_node_names(context))
        step = context.build_work_step("main", self.command, subjob_specs=subjobs)
        return [structs.replace(step, takes_no_slot=True)]


def _list_node_names(context: PlanningContext) -> tuple[str, ...]:
    if context.is_local:
        return (LOCAL_NAME,)
    if queue := context.batch_queue:
        raise InvalidInputError(
            f"A command cannot run on each node of a batch queue, as {queue.scheduler} chooses "
            "the nodes.",
            "Name SSH nodes with --nodes, or a queue of them with --queue.",
        )
    if not (node_names := context.effective_queue.nodes):
        message = f"Queue {context.settings.queue} has no nodes."
        raise InvalidInputError(message, "Name them with --nodes.")
    return tuple(node_names)
