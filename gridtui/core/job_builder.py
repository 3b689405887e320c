"""Builds a job's steps and subjobs from its plan. Nothing here touches the scheduler's state."""

from collections.abc import Iterable
from graphlib import TopologicalSorter

from msgspec import structs

from gridtui.core.job_size import check_subjob_count, count_subjobs
from gridtui.core.model import ConcurrencyLimit, Job, JobStatus, Step, Subjob
from gridtui.core.plan import JobPlan, StepPlan, StepRole, SubjobSpec, Submitter, build_round_plans
from gridtui.core.states import SubjobState


def build_job(job_id: int, plan: JobPlan, submitter: Submitter, status: JobStatus) -> Job:
    """Return a job whose subjobs are all WAITING."""
    job = Job(id=job_id, plan=structs.replace(plan, steps=()), submitter=submitter, status=status)
    if plan.settings.max_running:
        job.running_limit = ConcurrencyLimit("max_running", plan.settings.max_running)
    _add_steps(job, plan.steps)
    return job


def populate_generated_steps(start_step: Step, specs: tuple[SubjobSpec, ...]) -> list[Step]:
    """Create the subjobs that a start program printed. Return the steps whose plan changed."""
    steps = start_step.job.steps
    generated = [step for step in steps if step.plan.generator_step_name == start_step.name]
    plans = {step: structs.replace(step.plan, subjob_specs=specs) for step in generated}
    check_subjob_count(count_subjobs(plans.get(step, step.plan) for step in steps))
    for step, plan in plans.items():
        step.plan = plan
    for step in steps:
        if not step.subjobs:
            _create_subjobs(step)
    return generated


def add_round_steps(probe_step: Step, round_sizes: list[int]) -> list[Step]:
    """Create the rounds that an array's probe announced. Return the new and changed steps."""
    job = probe_step.job
    first_round, join_step = job.steps[probe_step.index + 1 : probe_step.index + 3]
    check_subjob_count(count_subjobs(step.plan for step in job.steps) + sum(round_sizes))
    plans = build_round_plans(first_round.plan, round_sizes)
    first_round.plan = plans[0]
    _create_subjobs(first_round)
    names = tuple(plan.name for plan in plans)
    join_step.plan = structs.replace(join_step.plan, dependency_names=names)
    return [first_round, join_step, *_add_steps(job, plans[1:])]


def list_dependencies(step: Step) -> list[Step]:
    """Return the steps that must succeed before `step`, by its plan."""
    plan = step.plan
    transfers = plan.order.value_transfers if plan.order else ()
    names = [*plan.dependency_names, *(transfer.source_step_name for transfer in transfers)]
    required = (step.job.steps_by_name[name] for name in dict.fromkeys(names))
    return [other for other in required if other.plan.is_final == plan.is_final]


def sort_steps(job: Job) -> list[Step]:
    """Return the job's steps, each after its predecessors."""
    return list(TopologicalSorter({step: step.predecessors for step in job.steps}).static_order())


def _add_steps(job: Job, plans: Iterable[StepPlan]) -> list[Step]:
    """Append a step and its subjobs to `job` for each of `plans`, and return the new steps."""
    first_index = len(job.steps)
    for plan in plans:
        step = Step(job, len(job.steps), plan)
        job.steps.append(step)
        job.steps_by_name[plan.name] = step
        step.followed_step = job.steps_by_name.get(plan.followed_step_name)
        step.limits = (job.running_limit,) if job.running_limit else ()
        max_running = plan.settings.max_running
        if max_running and max_running != job.plan.settings.max_running:
            step.limits += (ConcurrencyLimit("max_running", max_running),)
        job.failure_limits.add(plan.settings.max_failures)
        _create_subjobs(step)
    job.final_steps = [step for step in job.steps if step.plan.is_final]
    work = [step for step in job.steps if step.plan.role is StepRole.WORK and step.plan.command]
    job.has_multiple_work_steps = len(work) > 1
    return job.steps[first_index:]


def _create_subjobs(step: Step) -> None:
    specs: Iterable[SubjobSpec | None] = step.plan.subjob_specs
    if step.followed_step:
        specs = (subjob.spec for subjob in step.followed_step.subjobs)
    step.subjobs = [Subjob(step, index, spec) for index, spec in enumerate(specs)]
    step.subjobs_by_name = None
    if step.plan.subjob_count and not step.subjobs:
        step.subjobs = [Subjob(step, 0, count=step.plan.subjob_count)]
    if hold_reason := step.job.status.hold_reason:
        for subjob in step.subjobs:
            subjob.hold_reason = hold_reason
    step.unfinished_count = step.subjob_count
    step.state_counts[SubjobState.WAITING] += step.unfinished_count
    step.job.state_counts[SubjobState.WAITING] += step.unfinished_count
