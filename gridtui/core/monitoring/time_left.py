"""Predicts a job's end, by simulating its subjobs' expected times on the slots that it can use.

`predict_job` is a generator that yields every few milliseconds, so that its caller can do other
work. It tolerates changes of the job in between.
"""

import sys
from collections import defaultdict
from collections.abc import Generator, Hashable
from heapq import heappop, heappush
from itertools import batched
from math import inf
from operator import itemgetter

from gridtui.core.model import Job, Step, Subjob
from gridtui.core.monitoring.durations import (
    SUBJOBS_PER_SLICE,
    StepDurations,
    estimate_step_durations,
)
from gridtui.core.monitoring.slot_plan import SlotPlan, SlotPool
from gridtui.core.plan import StepRole
from gridtui.core.scheduling.constraints import get_required_node_names
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import SubjobState
from gridtui.core.subjob_ranges import count_members, iter_members
from gridtui.core.usage import Forecast, JobHistory

# Where each slot runs more subjobs than this, consecutive ones are simulated as one.
_MAX_PLACEMENTS_PER_SLOT = 64
_PLACEMENTS_PER_SLICE = 250

type Computation[T] = Generator[None, None, T]


def predict_job(
    state: SchedulerState, job: Job, history: JobHistory, now: float
) -> Computation[Forecast]:
    """Return the forecast for an active `job`, whose earlier jobs took `history`."""
    steps = {step: StepDurations(step, history.get(step.name), now) for step in job.steps}
    for durations in steps.values():
        yield from durations.scan_subjobs()
    estimate_step_durations(list(steps.values()))
    norms = {
        step.name: durations.build_norms()
        for step, durations in steps.items()
        if step.unfinished_count
    }
    ends_at = inf
    if all(map(_is_predictable, steps.values())):
        ends_at = yield from _simulate_steps(state, job, steps, now)
    return Forecast(None if ends_at == inf else ends_at, norms)


def _awaits_subjobs(step: Step) -> bool:
    """Return whether the start program has yet to print the subjobs of `step`."""
    if step.followed_step:
        return _awaits_subjobs(step.followed_step)
    generator = step.job.steps_by_name.get(step.plan.generator_step_name)
    return bool(generator and not generator.has_ended and not step.subjobs)


def _is_predictable(durations: StepDurations) -> bool:
    if _awaits_subjobs(durations.step):
        return bool(durations.history.wall_seconds)
    if not (durations.pending_subjobs or durations.running_attempts):
        return True
    # A probe may still add rounds.
    return durations.default_seconds is not None and durations.step.plan.role is not StepRole.PROBE


def _simulate_steps(
    state: SchedulerState, job: Job, steps: dict[Step, StepDurations], now: float
) -> Computation[float]:
    """Return when the last step ends, or inf if a subjob has no slot."""
    unit_count = sum(
        (count_members(durations.pending_subjobs) + len(durations.running_attempts))
        * step.plan.slot_count
        for step, durations in steps.items()
    )
    plan = SlotPlan(state, job, _estimate_batch_capacity(list(steps.values())), unit_count)
    end_times = dict.fromkeys(steps, now)
    for step, durations in steps.items():
        for attempts in batched(durations.running_attempts, _PLACEMENTS_PER_SLICE, strict=False):
            for attempt in attempts:
                ends_at = now + durations.predict_remaining_seconds(attempt)
                plan.add_running_attempt(attempt, ends_at)
                end_times[step] = max(end_times[step], ends_at)
            yield
    start_at = job.plan.start_conditions.start_at if job.is_awaiting_start else None
    ends_at = max(now, start_at or 0)
    for is_final in (False, True):
        stage = {
            step: durations for step, durations in steps.items() if step.plan.is_final == is_final
        }
        ends_at = yield from _simulate_stage(state, plan, stage, end_times, ends_at)
    return ends_at


def _simulate_stage(
    state: SchedulerState,
    plan: SlotPlan,
    steps: dict[Step, StepDurations],
    end_times: dict[Step, float],
    starts_at: float,
) -> Computation[float]:
    """Simulate `steps` in the order in which they open, and return when the last one ends."""
    successors: defaultdict[Step, list[Step]] = defaultdict(list)
    waiting_counts = dict.fromkeys(steps, 0)
    for step in steps:
        for predecessor in step.predecessors:
            if predecessor in steps:
                successors[predecessor].append(step)
                waiting_counts[step] += 1
    positions = {step: position for position, step in enumerate(steps)}
    open_times = dict.fromkeys(steps, starts_at)
    open_steps = [(starts_at, positions[step], step) for step in steps if not waiting_counts[step]]
    last_end = starts_at
    while open_steps:
        opens_at, _, step = heappop(open_steps)
        ends_at = yield from _simulate_step(state, plan, steps[step], opens_at)
        ends_at = max(ends_at, end_times[step])
        last_end = max(last_end, ends_at)
        for successor in successors[step]:
            open_times[successor] = max(open_times[successor], ends_at)
            waiting_counts[successor] -= 1
            if not waiting_counts[successor]:
                heappush(open_steps, (open_times[successor], positions[successor], successor))
    return last_end


def _simulate_step(
    state: SchedulerState, plan: SlotPlan, durations: StepDurations, opens_at: float
) -> Computation[float]:
    """Place the pending subjobs of a step in their order of dispatch, and return the last end."""
    if _awaits_subjobs(durations.step):
        return opens_at + durations.slowdown * durations.history.wall_seconds
    groups: defaultdict[Hashable, list[Subjob]] = defaultdict(list)
    for subjobs in batched(durations.pending_subjobs, SUBJOBS_PER_SLICE, strict=False):
        for subjob in subjobs:
            groups[_get_group_key(subjob)].append(subjob)
        yield
    placements: list[tuple[tuple[int, int], SlotPool, float]] = []
    for members in groups.values():
        pool = plan.create_pool(state.get_constraints(members[0]))
        priority = members[0].spec.priority if members[0].spec else 0
        run_length = 1 + count_members(members) // (_MAX_PLACEMENTS_PER_SLOT * pool.slot_count or 1)
        for count, run in enumerate(batched(iter_members(members), run_length, strict=False)):
            placements.append(
                ((-priority, run[0].index), pool, sum(map(durations.predict_seconds, run)))
            )
            if count * run_length % SUBJOBS_PER_SLICE < run_length:
                yield
    placements.sort(key=itemgetter(0))
    ends_at = opens_at
    for part in batched(placements, _PLACEMENTS_PER_SLICE, strict=False):
        ends_at = max(ends_at, *(pool.add_work(opens_at, seconds) for _, pool, seconds in part))
        yield
    if durations.end_rate:
        ends_at = max(
            ends_at, opens_at + count_members(durations.pending_subjobs) / durations.end_rate
        )
    return ends_at


def _get_group_key(subjob: Subjob) -> Hashable:
    """Return a key that subjobs of one step share if their constraints and priority are equal."""
    node_names, spec = get_required_node_names(subjob), subjob.spec
    if spec is None:
        return node_names
    return node_names, spec.is_node_order_strict, spec.resource_name, spec.priority


def _estimate_batch_capacity(steps: list[StepDurations]) -> int:
    """Return how many of a job's subjobs run at once on batch queues.

    While some wait in the batch scheduler's queue, that is as many as run now. Otherwise it is as
    many as the job may submit.
    """
    max_count = running_count = 0
    has_queued_subjobs = False
    for durations in steps:
        plan = durations.step.plan
        if plan.queue_config and plan.queue_config.scheduler:
            options = plan.batch_options
            job_count = min(options.max_batch_jobs, options.max_running_batch_jobs or sys.maxsize)
            max_count = max(max_count, job_count * options.group_size)
            running_count += len(durations.running_attempts)
            has_queued_subjobs |= (
                bool(durations.step.state_counts[SubjobState.QUEUED]) and not durations.end_rate
            )
    return running_count if has_queued_subjobs and running_count else max(max_count, running_count)
