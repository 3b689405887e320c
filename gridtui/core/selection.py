"""Resolves an ID to subjobs: `7`, `7.DATA0001`, `7.load:DATA0001`, or the step `7.load`."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from gridtui.core.model import Job, Subjob
from gridtui.core.selection_syntax import NUMERIC_ID_PATTERN
from gridtui.core.states import TERMINAL_STATES
from gridtui.core.subjob_ranges import count_members, find_subjob, format_subjob_ids
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_count

type JobLookup = Callable[[int], Job | None]


class Selection(NamedTuple):
    """The subjobs of one job that an ID names, and whether it names the whole job.

    Those of a whole job or step may include ranges.
    """

    job: Job
    subjobs: list[Subjob]
    is_whole_job: bool

    @property
    def subject(self) -> str:
        """The selected IDs, for an event or a message."""
        if self.is_whole_job:
            return str(self.job.id)
        return format_subjob_ids(self.subjobs, 20)

    def require_subjobs(self, targets: list[Subjob], action: str, condition: str) -> list[Subjob]:
        """Return `targets`. If it is empty, raise an error that no subjob meets `condition`."""
        if targets:
            return targets
        if count_members(self.subjobs) == 1:
            subjob = self.subjobs[0]
            verb = "has ended as" if subjob.state in TERMINAL_STATES else "is"
            cause = f"{subjob.id} {verb} {subjob.state}"
        else:
            cause = f"no subjob of {self.subject} {condition}"
        raise InvalidInputError(f"There is nothing to {action}: {cause}.")


def parse_job_id(target_id: str) -> int:
    """Return the job number with which a job, step or subjob ID begins."""
    if not (match := NUMERIC_ID_PATTERN.fullmatch(target_id)):
        raise InvalidInputError(
            f'"{target_id}" is not an ID. Give a job such as 7, or a subjob such as 7.DATA0001. '
            '"gridtui status" lists them by name.'
        )
    return int(match[1])


def build_job_not_found_error(job_id: int) -> InvalidInputError:
    return InvalidInputError(f'There is no job {job_id}. "gridtui status" lists the jobs.')


def resolve_job(target_id: str, find_job: JobLookup) -> Job:
    """Return the job that `target_id` is or belongs to."""
    job_id = parse_job_id(target_id)
    if (job := find_job(job_id)) is None:
        raise build_job_not_found_error(job_id)
    return job


def resolve_selection(target_id: str, find_job: JobLookup) -> Selection:
    """Return the subjobs that `target_id` names."""
    job = resolve_job(target_id, find_job)
    name = target_id.partition(".")[2]
    if not name:
        return Selection(job, job.subjobs, is_whole_job=True)
    if subjobs := _find_subjobs(job, name):
        return Selection(job, subjobs, is_whole_job=False)
    raise InvalidInputError(
        f'Job {job.id} has no subjob "{name}". "gridtui status {job.id}" lists them.'
    )


def resolve_subjob(target_id: str, find_job: JobLookup) -> Subjob:
    """Return the subjob that `target_id` names, which must be exactly one."""
    job, subjobs, _ = resolve_selection(target_id, find_job)
    if (subjob_count := count_members(subjobs)) != 1:
        example = f", such as {subjobs[0].id}" if subjobs else ""
        raise InvalidInputError(
            f"{target_id} is {format_count(subjob_count, 'subjob')}. Name one{example}. "
            f'"gridtui status {job.id}" lists them.'
        )
    return subjobs[0]


def resolve_selections(target_ids: Sequence[str], find_job: JobLookup) -> list[Selection]:
    """Return one selection for each job that `target_ids` name, with no duplicate subjobs."""
    selections_by_job: dict[int, list[Selection]] = {}
    find_job = cache(find_job)
    # An ID can split a range that an earlier ID has selected, so all splits are made first.
    if len(target_ids) > 1:
        for target_id in target_ids:
            resolve_selection(target_id, find_job)
    for target_id in target_ids:
        selection = resolve_selection(target_id, find_job)
        selections_by_job.setdefault(selection.job.id, []).append(selection)
    return list(map(_merge_selections, selections_by_job.values()))


def _merge_selections(parts: list[Selection]) -> Selection:
    if len(parts) == 1:
        return parts[0]
    subjobs = dict.fromkeys(subjob for part in parts for subjob in part.subjobs)
    return Selection(parts[0].job, list(subjobs), any(part.is_whole_job for part in parts))


def _find_subjobs(job: Job, name: str) -> list[Subjob]:
    """Interpret `name` as STEP:SUBJOB, else as a subjob of any step, else as a step or an order."""
    step_name, colon, subjob_name = name.partition(":")
    named_step = job.steps_by_name.get(step_name)
    if named_step and (subjob := find_subjob(named_step, subjob_name if colon else name)):
        return [subjob]
    if matches := [subjob for step in job.steps if (subjob := find_subjob(step, name))]:
        return matches
    steps = (step for step in job.steps if f"{step.name}/".startswith(f"{name}/"))
    return [subjob for step in steps for subjob in step.subjobs]
