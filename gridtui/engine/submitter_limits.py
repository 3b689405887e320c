"""Decides which of the submitter's limits each step gets, and reports those that it cannot get."""

from msgspec import structs

from gridtui.config.schema import Config
from gridtui.core.plan import JobPlan, StepPlan, StepRole, Submitter
from gridtui.runner.shared.process_limits import (
    ProcessLimits,
    fit_process_limits,
    format_shortfall_warning,
)

_PROGRAM_RESOURCE_NAMES = ("STACK", "CORE", "NOFILE")
"""The limits that users raise for a program. The others protect a login node, or a batch host."""


def fit_submitter_limits(
    submitter: Submitter, plan: JobPlan, config: Config
) -> tuple[Submitter, list[str]]:
    """Return `submitter` with limits that the engine can pass on, and warnings for the others."""
    if submitter.process_limits is None:
        return submitter, []
    limits, shortfalls = fit_process_limits(submitter.process_limits)
    if not shortfalls:
        return submitter, []
    if not any(_may_run_locally(step, config) for step in plan.steps):
        if not any(_is_on_slurm(step) for step in plan.steps):
            return submitter, []
        _, shortfalls = fit_process_limits(submitter.process_limits._replace(niceness=None))
    warnings = [format_shortfall_warning(shortfalls, "the engine")] if shortfalls else []
    return structs.replace(submitter, process_limits=limits), warnings


def select_step_limits(step: StepPlan, submitter: Submitter) -> ProcessLimits | None:
    """Return the limits that a local runner, or the runner of a batch job, gives to `step`.

    Slurm passes on the limits of sbatch itself, except those that the site excludes.
    """
    limits = submitter.process_limits
    if limits is None or _is_on_slurm(step):
        return None
    if step.queue_config and step.queue_config.scheduler:
        resource_limits = {name: limits.resource_limits[name] for name in _PROGRAM_RESOURCE_NAMES}
        return ProcessLimits(resource_limits, is_minimum=True)
    return limits


def _is_on_slurm(step: StepPlan) -> bool:
    return step.queue_config is not None and step.queue_config.scheduler == "slurm"


def _may_run_locally(step: StepPlan, config: Config) -> bool:
    if step.is_local or step.role is not StepRole.WORK:
        return True
    queue = step.queue_config or config.queues.get(step.settings.queue)
    if queue is None or queue.scheduler:
        return False
    names = {name for spec in step.subjob_specs for name in spec.node_names or queue.nodes}
    return any(config.get_node_config(name).transport == "local" for name in names or queue.nodes)
