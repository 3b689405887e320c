"""Replaces a job's plan with the one that its files now define, for `rerun --reload`.

Steps and subjobs that are in both plans keep their objects, and so their states and live attempts.
Only their definitions and indexes change.
"""

from collections import defaultdict

from msgspec import structs

from gridtui.config.settings import STDIN_LITERAL
from gridtui.core import job_builder
from gridtui.core.lifecycle.job_transitions import prepare_job
from gridtui.core.model import ConcurrencyLimit, Job, Step, Subjob
from gridtui.core.operations.move import Destinations
from gridtui.core.operations.plan_changes import PlanChanges, compare_jobs, describe_step_changes
from gridtui.core.plan import (
    BUSINESS_DATE_VARIABLE,
    GENERATION_VARIABLE,
    JobPlan,
    StepPlan,
    StepRole,
)
from gridtui.core.scheduling.scheduler_state import SchedulerState, SubjobKey
from gridtui.core.states import SUCCESSFUL_STATES, SubjobState
from gridtui.errors import InvalidInputError


def plan_reload(state: SchedulerState, job: Job, plan: JobPlan) -> PlanChanges:
    """Return how `plan` changes `job`, or raise InvalidInputError. This changes nothing."""
    if plan.kind is not job.plan.kind:
        raise InvalidInputError(
            f"A reload cannot change the kind of job {job.id} from {job.plan.kind} to {plan.kind}.",
            "Submit the file as a new job.",
        )
    new_job = prepare_job(state, _merge_plans(job, plan), job.submitter)
    new_job.id = job.id
    _copy_generated_subjobs(job, new_job)
    for step in new_job.steps:
        step.dependencies = job_builder.list_dependencies(step)
    changes = compare_jobs(job, new_job)
    _validate_live_attempts(changes)
    return changes


def _merge_plans(job: Job, plan: JobPlan) -> JobPlan:
    """Return the job's plan with the definitions of `plan`.

    The job keeps its name, schedule, business date and start conditions, and each grid job in it
    keeps its generation.
    """
    generations = {
        step.env[GENERATION_VARIABLE]: old_step.plan.env[GENERATION_VARIABLE]
        for step in plan.steps
        if (old_step := job.steps_by_name.get(step.name))
        and GENERATION_VARIABLE in step.env.keys() & old_step.plan.env.keys()
    }
    rerun_generation = max(step.plan.rerun_generation for step in job.steps)

    def merge_step(step: StepPlan) -> StepPlan:
        env = dict(step.env)
        if generation := generations.get(env.get(GENERATION_VARIABLE, "")):
            env[GENERATION_VARIABLE] = generation
        step_date = env.get(BUSINESS_DATE_VARIABLE, "")
        if job.plan.business_date and step_date in ("", plan.business_date):
            env[BUSINESS_DATE_VARIABLE] = job.plan.business_date
        step = structs.replace(step, env=env, rerun_generation=rerun_generation)
        if old_step := job.steps_by_name.get(step.name):
            old = old_step.plan
            keeps_stdin = step.settings.stdin == STDIN_LITERAL or (
                old.stdin and old.stdin.is_forwarded and not step.stdin
            )
            stdin = old.stdin if keeps_stdin else step.stdin
            step = structs.replace(step, stdin=stdin, separates_streams=old.separates_streams)
        return step

    return structs.replace(
        job.plan,
        settings=plan.settings,
        steps=tuple(map(merge_step, plan.steps)),
        flow_source=plan.flow_source,
        location_label=plan.location_label,
        source=plan.source,
    )


def _copy_generated_subjobs(job: Job, new_job: Job) -> None:
    """Give `new_job` the subjobs that the start and probe programs of `job` have printed."""
    generated: defaultdict[str, list[Step]] = defaultdict(list)
    for step in job.steps:
        if step.subjobs and step.plan.generator_step_name:
            generated[step.plan.generator_step_name].append(step)
    for step in [step for step in new_job.steps if step.name in generated]:
        old_steps = generated[step.name]
        if step.plan.role is StepRole.START:
            job_builder.populate_generated_steps(step, old_steps[0].plan.subjob_specs)
        elif step.plan.role is StepRole.PROBE:
            job_builder.add_round_steps(step, [old_step.subjob_count for old_step in old_steps])


def _validate_live_attempts(changes: PlanChanges) -> None:
    """Raise InvalidInputError if the changes cannot be applied while some attempt is live."""
    job = changes.old_job
    hint = f'Try again after "gridtui wait {job.id}", or cancel it.'
    for subjob in changes.removed_subjobs:
        if subjob.live_attempt:
            raise InvalidInputError(f"{subjob.id} is {subjob.state}, and the files omit it.", hint)
    for step, old_step in changes.old_steps.items():
        live = next((subjob for subjob in old_step.subjobs if subjob.live_attempt), None)
        if live and _get_fixed_values(step.plan) != _get_fixed_values(old_step.plan):
            raise InvalidInputError(
                f"{live.id} is {live.state}, so a reload cannot change the queue, send, fetch, "
                "stdin or max_running of its step.",
                hint,
            )
    for subjob in list_outdated_subjobs(changes):
        if subjob.live_attempt and not subjob.live_attempt.is_prefetched:
            raise InvalidInputError(
                f"{subjob.id} has started, and would now depend on subjobs that have not run.", hint
            )


def _get_fixed_values(plan: StepPlan) -> tuple[object, ...]:
    """Return the part of a step's plan on which its live attempts rely."""
    settings, queue = plan.settings, plan.queue_config
    scheduler = queue.scheduler if queue else None
    return scheduler, settings.send, settings.fetch, settings.stdin, settings.max_running


def list_outdated_subjobs(changes: PlanChanges) -> list[Subjob]:
    """Return the existing subjobs that depend, directly or not, on an added subjob."""
    incomplete = {subjob.step for subjob in changes.added_subjobs}
    outdated: list[Subjob] = []
    for step in job_builder.sort_steps(changes.new_job):
        if not incomplete.isdisjoint(step.dependencies):
            incomplete.add(step)
            outdated += filter(None, map(changes.old_subjobs.get, step.subjobs))
    return outdated


def apply_reload(state: SchedulerState, changes: PlanChanges) -> None:
    """Give the old job the steps of the new one. The caller must then reopen the job."""
    job, new_job = changes.old_job, changes.new_job
    new_keys: dict[SubjobKey, SubjobKey | None] = {}
    for subjob in changes.removed_subjobs:
        new_keys[subjob.step.index, subjob.index] = None
        # A ready queue or a timer may still refer to the subjob.
        subjob.state, subjob.queue_entry = SubjobState.CANCELLED, None
    for new, old in changes.old_subjobs.items():
        if (old.step.index, old.index) != (new.step.index, new.index):
            new_keys[old.step.index, old.index] = new.step.index, new.index
            state.effects.dirty_subjobs[old.change_key] = None
    state.effects.reloaded_jobs[job] = new_keys
    state.ready_queues.invalidate_target_nodes()

    limits = _match_limits(changes)
    job.steps = [_merge_step(state, changes, step) for step in new_job.steps]
    job.steps_by_name = {step.name: step for step in job.steps}
    job.plan = new_job.plan
    job.running_limit = new_job.running_limit and limits[new_job.running_limit]
    job.failure_limits = new_job.failure_limits
    job.has_multiple_work_steps = new_job.has_multiple_work_steps
    job.final_steps = [step for step in job.steps if step.plan.is_final]
    job.recount_states()
    for step, new_step in zip(job.steps, new_job.steps, strict=True):
        step.limits = tuple(limits[limit] for limit in new_step.limits)
        step.followed_step = job.steps_by_name.get(step.plan.followed_step_name)
        step.dependencies = job_builder.list_dependencies(step)
        state.effects.dirty_steps[step] = None


def _match_limits(changes: PlanChanges) -> dict[ConcurrencyLimit, ConcurrencyLimit]:
    """Map each `max_running` of the new job to the old one, which has its holders, or to itself."""
    old_job, new_job = changes.old_job, changes.new_job
    limits = {limit: limit for step in new_job.steps for limit in step.limits}
    pairs = [(new_job.running_limit, old_job.running_limit)]
    for step, old_step in changes.old_steps.items():
        own = (limit for limit in step.limits if limit is not new_job.running_limit)
        old_own = (limit for limit in old_step.limits if limit is not old_job.running_limit)
        pairs += zip(own, old_own, strict=False)
    for new, old in pairs:
        if new and old and new.capacity == old.capacity:
            limits[new] = old
    return limits


def _merge_step(state: SchedulerState, changes: PlanChanges, new_step: Step) -> Step:
    """Return the counterpart of `new_step`, or else itself, with its plan and subjobs."""
    job = changes.old_job
    step = changes.old_steps.get(new_step, new_step)
    has_changed = bool(describe_step_changes(step.plan, new_step.plan))
    subjobs = []
    for new in new_step.subjobs:
        subjob = changes.old_subjobs.get(new, new)
        subjob.step = step
        if subjob is new:
            subjob.hold_reason = job.status.hold_reason if job.status.ended_at is None else ""
            state.effects.dirty_subjobs[subjob.change_key] = None
        elif (attempt := subjob.live_attempt) and (has_changed or subjob.spec != new.spec):
            attempt.is_outdated = True
            state.effects.dirty_subjobs[subjob] = None
        if subjob.spec and new.spec and subjob.spec.node_names != new.spec.node_names:
            subjob.pinned_node_name = ""
            state.effects.dirty_subjobs[subjob] = None
        subjob.index, subjob.spec = new.index, new.spec
        subjobs.append(subjob)
    step.job, step.index, step.plan = job, new_step.index, new_step.plan
    step.subjobs = subjobs
    step.subjobs_by_name = None
    return step


def plan_displaced_moves(state: SchedulerState, changes: PlanChanges) -> Destinations:
    """Return a new node for each subjob whose previous step ran on one that its line has lost."""
    destinations = {}
    for new, old in changes.old_subjobs.items():
        followed_step = new.step.followed_step
        earlier = followed_step and changes.old_subjobs.get(followed_step.subjobs[new.index])
        if not (earlier and earlier.state in SUCCESSFUL_STATES and new.spec and old.spec):
            continue
        names = new.spec.node_names
        if names and earlier.node_name in set(old.spec.node_names).difference(names):
            usable_names = (name for name in names if state.get_or_create_node(name).is_usable)
            destinations[old] = next(usable_names, names[0])
    return destinations
