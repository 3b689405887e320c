"""Compares a job with the one that its files now define, for `rerun --reload`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct, structs

from gridtui.config.settings import Settings
from gridtui.config.value_types import format_setting_value
from gridtui.core.model import Job, Step, Subjob
from gridtui.core.plan import StepPlan, SubjobSpec
from gridtui.core.states import SUCCESSFUL_STATES
from gridtui.core.subjob_ranges import find_subjob, format_subjob_ids, isolate_range
from gridtui.formats.text import format_list

_MAX_LISTED_SUBJOBS = 20
# The changes of these fields are named without their values, which may be secret or long.
_STEP_FIELD_LABELS = {
    "command": "command",
    "working_directory": "dir",
    "setup": "setup",
    "queue_config": "nodes or scheduler",
    "is_local": "local",
    "slot_count": "slots",
    "order": "values",
    "batch_options": "batch options",
    "dependency_names": "dependencies",
    "followed_step_name": "previous step",
    "is_final": "finally",
}
_SUBJOB_FIELD_LABELS = {
    "priority": "priority",
    "resource_name": "resource",
    "env": "info",
    "args": "path",
    "is_node_order_strict": "order of nodes",
}


class PlanChanges(NamedTuple):
    """The differences between `old_job` and `new_job`. Steps and subjobs correspond by name."""

    old_job: Job
    new_job: Job
    """A job that was built from the new plan, and that never becomes active."""
    old_steps: dict[Step, Step]
    """The counterpart of each new step that has one."""
    old_subjobs: dict[Subjob, Subjob]
    """The counterpart of each new subjob that has one."""

    @property
    def added_subjobs(self) -> list[Subjob]:
        return [subjob for subjob in self.new_job.subjobs if subjob not in self.old_subjobs]

    @property
    def removed_subjobs(self) -> list[Subjob]:
        retained = set(self.old_subjobs.values())
        return [subjob for subjob in self.old_job.subjobs if subjob not in retained]


def compare_jobs(old_job: Job, new_job: Job) -> PlanChanges:
    old_steps = {}
    old_subjobs: dict[Subjob, Subjob] = {}
    for step in new_job.steps:
        old_step = old_job.steps_by_name.get(step.name)
        if old_step and old_step.plan.role is step.plan.role:
            old_steps[step] = old_step
            old_subjobs.update(_match_subjobs(step, old_step))
    return PlanChanges(old_job, new_job, old_steps, old_subjobs)


def _match_subjobs(step: Step, old_step: Step) -> Iterator[tuple[Subjob, Subjob]]:
    """Yield each subjob of `step` with its counterpart. Ranges are split so that they align."""
    if step.is_numbered and old_step.is_numbered:
        for old in isolate_range(old_step, 0, min(step.subjob_count, old_step.subjob_count)):
            yield isolate_range(step, old.index, old.stop_index)[0], old
    elif not (step.is_numbered or old_step.is_numbered):
        for subjob in step.subjobs:
            if counterpart := find_subjob(old_step, subjob.name):
                yield subjob, counterpart


def describe_changes(changes: PlanChanges) -> list[str]:
    """Return a line for each difference, such as "DATA01: nodes n9 -> n2"."""
    old_job, new_job = changes.old_job, changes.new_job
    job_phrases = list(_describe_settings(old_job.plan.settings, new_job.plan.settings))
    lines = list(job_phrases)
    step_names_by_text: dict[str, list[str]] = {}
    for step, old_step in changes.old_steps.items():
        phrases = describe_step_changes(old_step.plan, step.plan)
        if text := ", ".join(phrase for phrase in phrases if phrase not in job_phrases):
            if old_step.subjobs and all(map(_has_succeeded, old_step.subjobs)):
                text += " (it has succeeded, and is kept)"
            if step.subjobs or step.plan.command:
                step_names_by_text.setdefault(text, []).append(step.name)
    lines += (f"step {format_list(names, 4)}: {text}" for text, names in step_names_by_text.items())
    subjob_lines: dict[tuple[str, str], bool] = {}
    for subjob, old_subjob in changes.old_subjobs.items():
        if subjob.spec and old_subjob.spec and subjob.spec != old_subjob.spec:
            key = subjob.name, _describe_subjob_changes(old_subjob.spec, subjob.spec)
            subjob_lines[key] = subjob_lines.get(key, True) and _has_succeeded(old_subjob)
    for (name, text), is_kept in list(subjob_lines.items())[:_MAX_LISTED_SUBJOBS]:
        lines.append(f"{name}: {text}{' (it has succeeded, and is kept)' if is_kept else ''}")
    if len(subjob_lines) > _MAX_LISTED_SUBJOBS:
        lines.append(f"{len(subjob_lines) - _MAX_LISTED_SUBJOBS:,} more subjobs changed")
    for label, subjobs in (("added", changes.added_subjobs), ("removed", changes.removed_subjobs)):
        if subjobs:
            lines.append(f"{label} {format_subjob_ids(subjobs, _MAX_LISTED_SUBJOBS)}")
    return lines


def describe_step_changes(old: StepPlan, new: StepPlan) -> list[str]:
    """Return a phrase for each difference in what all subjobs of a step share."""
    names = sorted(name for name in old.env | new.env if old.env.get(name) != new.env.get(name))
    return [
        *_describe_fields(old, new, _STEP_FIELD_LABELS),
        *(f"${name} changed" for name in names),
        *_describe_settings(old.settings, new.settings),
    ]


def _describe_subjob_changes(old: SubjobSpec, new: SubjobSpec) -> str:
    phrases = list(_describe_fields(old, new, _SUBJOB_FIELD_LABELS))
    if old.node_names != new.node_names:
        before, after = (",".join(spec.node_names) or "any" for spec in (old, new))
        phrases.insert(0, f"nodes {before} -> {after}")
    return ", ".join(phrases) or "changed"


def _describe_fields(old: Struct, new: Struct, labels: dict[str, str]) -> Iterator[str]:
    for name, label in labels.items():
        if getattr(old, name) != getattr(new, name):
            yield f"{label} changed"


def _describe_settings(old: Settings, new: Settings) -> Iterator[str]:
    old_values: dict[str, Any] = structs.asdict(old) if old != new else {}
    for name, value in old_values.items():
        if value != getattr(new, name):
            before, after = map(format_setting_value, (value, getattr(new, name)))
            yield f"{name} {before} -> {after}"


def _has_succeeded(subjob: Subjob) -> bool:
    return subjob.state in SUCCESSFUL_STATES
