"""Finds the settings that a job, step or order gives, but that cannot have an effect there."""

from collections.abc import Iterator, Sequence

from gridtui.config.settings import SETTING_DEFINITIONS, SettingOverrides, Settings
from gridtui.core.plan import StepPlan, StepRole

_PREREQUISITES = {
    **dict.fromkeys(["file_head", "file_line", "file_tail", "coll_nodes"], "use_file"),
    **dict.fromkeys(["retry_delay", "retry_growth"], "retries"),
    "just_exec_delay": "just_exec",
}
_JOB_LEVEL_NAMES = [name for name, item in SETTING_DEFINITIONS.items() if item.is_job_level]


def find_ineffective_settings(
    overrides: SettingOverrides, steps: Sequence[StepPlan], *, reads_placement: bool
) -> Iterator[str]:
    """Yield a clause for each of `overrides` that none of `steps`, which they apply to, can use."""
    work_steps = [step for step in steps if step.role is StepRole.WORK and step.command]
    for name, value in overrides.items():
        required = _PREREQUISITES.get(name)
        if not value:
            continue
        if required and not any(getattr(step.settings, required) for step in work_steps):
            yield f"{name} has no effect without {required}"
        elif name == "failover" and not any(
            step.followed_step_name and step.can_change_node for step in steps
        ):
            yield f"{name} has no effect here: it is for the later steps of a grid job on nodes"
        elif name == "datainfo_delimiter" and not reads_placement:
            yield f"{name} has no effect here: it is for a whole grid job"


def find_ineffective_queue_settings(job: Settings, steps: Sequence[StepPlan]) -> Iterator[str]:
    """Yield a clause for each job-level setting that only the queue of a step or order has."""
    for queue_name, settings in {step.settings.queue: step.settings for step in steps}.items():
        for name in _JOB_LEVEL_NAMES:
            if queue_name != job.queue and getattr(settings, name) and not getattr(job, name):
                yield f"{name} of queue {queue_name} has no effect on a step: set it for the job"
