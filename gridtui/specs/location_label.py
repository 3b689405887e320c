"""Summarizes where a job runs, for the QUEUE column."""

from gridtui.config.schema import Config
from gridtui.config.settings import LOCAL_NAME
from gridtui.core.plan import StepPlan, StepRole
from gridtui.formats import nodesets


def build_location_label(steps: tuple[StepPlan, ...], config: Config) -> str:
    """Describe where `steps` run: a queue, a scheduler, nodes, "placement" or "mixed"."""
    start_step_names = {step.name for step in steps if step.role is StepRole.START}

    def get_location(step: StepPlan) -> str | tuple[str, ...]:
        queue = step.queue_config
        queue_name = step.settings.queue
        node_names = step.subjob_specs[0].node_names if step.subjob_specs else ()
        if step.is_local:
            return LOCAL_NAME
        if queue and queue.scheduler:
            return queue_name if queue == config.queues[queue_name] else queue.scheduler
        if step.takes_no_slot:
            return queue.nodes if queue else queue_name
        if step.generator_step_name in start_step_names or (node_names and not step.order):
            return "placement"
        return node_names or (queue.nodes if queue else queue_name)

    locations = {
        get_location(step)
        for step in steps
        if step.role is StepRole.WORK and step.command and not step.followed_step_name
    }
    if len(locations) > 1:
        return "mixed"
    location = next(iter(locations), "")
    return location if isinstance(location, str) else nodesets.fold_node_names(location)
