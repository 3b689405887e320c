"""Groups the subjobs of a job that need attention by their cause."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gridtui.core.model import Blockage, Job, Step, Subjob
from gridtui.core.reporting.views import (
    FailureGroup,
    mask_output_line,
    normalize_failure_reason,
    remove_node_name,
)
from gridtui.core.scheduling.blockages import BlockageFinder, may_have_blocked_jobs
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.states import UNSUCCESSFUL_STATES, SubjobState
from gridtui.core.subjob_ranges import count_members, iter_members

_MAX_FAILURE_GROUPS = 50
_MAX_EXAMPLES = 5
_LISTED_STATES = UNSUCCESSFUL_STATES | {SubjobState.UNKNOWN}


class _Cause(NamedTuple):
    state: SubjobState
    reason: str
    line_pattern: str = ""
    is_blocked: bool = False


def build_failure_groups(state: SchedulerState, job: Job) -> list[FailureGroup]:
    """Group a job's unknown, blocked and unsuccessful subjobs, and order the groups that way.

    Among the unsuccessful, root causes come first. Larger groups precede smaller ones.
    """
    groups: dict[_Cause, list[Subjob]] = defaultdict(list)
    for step in job.steps:
        if any(step.state_counts[listed_state] for listed_state in _LISTED_STATES):
            for subjob in step.subjobs:
                if subjob.state in _LISTED_STATES:
                    reason = normalize_failure_reason(subjob.reason, subjob.node_name)
                    line = subjob.last_line
                    pattern = line and mask_output_line(line, subjob.name)
                    groups[_Cause(subjob.state, reason, pattern)].append(subjob)
    if job.status.ended_at is None and may_have_blocked_jobs(state):
        finder = BlockageFinder(state)
        for step in job.steps:
            for blockage, subjobs in _iter_blocked_subjobs(finder, step):
                groups[_Cause(SubjobState.QUEUED, blockage.cause, is_blocked=True)] += subjobs

    def get_rank(cause: _Cause) -> tuple[bool, bool, bool, int]:
        subjobs = groups[cause]
        is_known = cause.state is not SubjobState.UNKNOWN
        is_consequence = subjobs[0].is_blocked_by_dependency
        return is_known, not cause.is_blocked, is_consequence, -count_members(subjobs)

    causes = sorted(groups, key=get_rank)[:_MAX_FAILURE_GROUPS]
    return [_build_group(cause, groups[cause]) for cause in causes]


def _iter_blocked_subjobs(
    finder: BlockageFinder, step: Step
) -> Iterator[tuple[Blockage, list[Subjob]]]:
    """Yield the step's subjobs that cannot continue without intervention, except the unknown."""
    # Finding a blockage is slow, so it is done once for all subjobs with the same constraints.
    queued: dict[object, list[Subjob]] = defaultdict(list)
    for subjob in step.subjobs if step.unfinished_count else ():
        if not subjob.queue_entry:
            attempt = subjob.live_attempt if subjob.state not in _LISTED_STATES else None
            if attempt and (blockage := finder.find_attempt_blockage(attempt)):
                yield blockage, [subjob]
        elif subjob.attempt_count or subjob.pinned_node_name or step.followed_step:
            queued[subjob].append(subjob)
        else:
            spec = subjob.spec
            key = spec and (spec.node_names, spec.is_node_order_strict, spec.resource_name)
            queued[key].append(subjob)
    for subjobs in queued.values():
        if blockage := finder.find_subjob_blockage(subjobs[0]):
            yield blockage, subjobs


def _build_group(cause: _Cause, subjobs: list[Subjob]) -> FailureGroup:
    first = subjobs[0]
    subjob_count = count_members(subjobs)
    members = iter_members(subjobs[:_MAX_EXAMPLES])
    examples = [member.id for member in islice(members, _MAX_EXAMPLES)]
    if cause.is_blocked:
        return FailureGroup(
            state=cause.state,
            reason=cause.reason,
            subjob_count=subjob_count,
            example_ids=examples,
            node_names=[],
            blocked_ranges=_build_index_ranges(subjobs),
        )
    has_same_line = all(subjob.last_line == first.last_line for subjob in subjobs)
    return FailureGroup(
        state=cause.state,
        # A single subjob's reason keeps its measured memory.
        reason=cause.reason
        if subjob_count > 1
        else remove_node_name(first.reason, first.node_name),
        subjob_count=subjob_count,
        example_ids=examples,
        node_names=sorted({name for subjob in subjobs if (name := subjob.node_name)}),
        shared_parameters=_find_shared_parameters(subjobs),
        last_line=first.last_line if has_same_line else cause.line_pattern,
        line_pattern=cause.line_pattern,
    )


def _build_index_ranges(subjobs: list[Subjob]) -> list[tuple[int, int, int]]:
    """Return the step index, start and stop of each run of consecutive `subjobs`."""
    ranges: list[tuple[int, int, int]] = []
    parts = ((subjob.step.index, subjob.index, subjob.stop_index) for subjob in subjobs)
    for step_index, start, stop in sorted(parts):
        if ranges and ranges[-1][0] == step_index and ranges[-1][2] == start:
            ranges[-1] = step_index, ranges[-1][1], stop
        else:
            ranges.append((step_index, start, stop))
    return ranges


def _find_shared_parameters(subjobs: list[Subjob]) -> dict[str, str]:
    """Return the values that all `subjobs` have, and that another subjob of their step has not."""
    step, first_spec = subjobs[0].step, subjobs[0].spec
    if len(subjobs) < 2 or not first_spec or any(subjob.step is not step for subjob in subjobs):
        return {}
    return {
        name: value
        for column, (name, value) in enumerate(step.plan.get_parameters(first_spec).items())
        if all(subjob.spec and subjob.spec.parameter_values[column] == value for subjob in subjobs)
        and any(spec.parameter_values[column] != value for spec in step.plan.subjob_specs)
    }
