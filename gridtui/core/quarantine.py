"""The placeholder for a stored job that the engine cannot load.

A placeholder has the job's id and name, and one held subjob whose reason gives the cause. The
stored job stays unchanged for the next engine, until a cancel replaces it with the placeholder.
"""

from gridtui.config.settings import Settings
from gridtui.core.job_builder import build_job
from gridtui.core.model import Job, JobStatus
from gridtui.core.plan import JobKind, JobPlan, StepPlan, Submitter

# This name is stored. It contains a space, so that no job file can use it.
_PLACEHOLDER_STEP_NAME = "set aside"


def build_placeholder_job(
    job_id: int, plan: JobPlan | None, submitter: Submitter | None, submitted_at: float
) -> Job:
    """Return the placeholder of job `job_id`. `plan` and `submitter` are None if unreadable."""
    settings = Settings(notify=plan.settings.notify) if plan and submitter else Settings()
    placeholder_plan = JobPlan(
        kind=JobKind.TASK,
        name=plan.name if plan else f"job-{job_id}",
        settings=settings,
        steps=(StepPlan(_PLACEHOLDER_STEP_NAME, settings, is_local=True, subjob_count=1),),
        submit_directory=plan.submit_directory if plan else "/",
    )
    status = JobStatus(submitted_at=submitted_at, activated_at=submitted_at)
    return build_job(job_id, placeholder_plan, submitter or Submitter("", {}, 0o077), status)


def is_placeholder(job: Job) -> bool:
    return job.steps[0].name == _PLACEHOLDER_STEP_NAME
