"""Describes what a job plan would run, for `--dry-run` and the submit form's preview."""

import shlex
from collections import Counter

from gridtui.config.schema import Config
from gridtui.config.settings import DEFAULT_SETTINGS, SETTING_DEFINITIONS, Settings
from gridtui.config.value_types import format_setting_value
from gridtui.core.order_values import format_order_arguments
from gridtui.core.plan import JobPlan, OrderPlan, StepPlan, StepRole, SubjobSpec
from gridtui.core.scheduler import validate_plan
from gridtui.core.scheduling.batch_packing import BatchRequirements, HostSelector, plan_submissions
from gridtui.errors import InvalidInputError
from gridtui.formats.array_protocol import MAX_ARRAY_TASKS
from gridtui.formats.nodesets import fold_node_names
from gridtui.formats.text import escape_to_single_line, format_count
lazy from gridtui.batch.dialect import SchedulerError
lazy from gridtui.batch.script import build_submission_spec, render_batch_script

_MAX_LISTED_ITEMS = 20


def describe_plan(plan: JobPlan, config: Config) -> str:
    """Return a description of the steps, subjobs and batch scripts of `plan`.

    Raises:
        InvalidInputError: The engine would reject the plan under `config`.
    """
    validate_plan(config, plan)
    article = "An" if plan.kind[0] in "aeiou" else "A"
    lines = [f"{article} {plan.kind} job named {plan.name}. Nothing was submitted."]
    lines += _describe_changed_settings(plan.settings, DEFAULT_SETTINGS)
    for step in plan.steps:
        if step.command:
            lines += ["", *_describe_step(step, plan, config)]
            if step.queue_config and step.queue_config.scheduler:
                lines += _describe_submissions(step, plan.name)
    return "\n".join(map(escape_to_single_line, lines))


def _describe_changed_settings(settings: Settings, baseline: Settings) -> list[str]:
    return [
        f"  {name} = {format_setting_value(value)}"
        for name in SETTING_DEFINITIONS
        if (value := getattr(settings, name)) != getattr(baseline, name)
    ]


def _format_command(step: StepPlan) -> str:
    """Format the command line, with `<order:key>` for each value that another order supplies."""
    order = step.order or OrderPlan()
    placeholders = {name: f"<{source}:{key}>" for source, key, name in order.value_transfers}
    arguments = format_order_arguments(order, order.values | placeholders)
    return shlex.join([*step.command, *arguments])


def _describe_step(step: StepPlan, plan: JobPlan, config: Config) -> list[str]:
    """Return the dry run's lines for `step`: its command, directory, settings and subjobs."""
    directory = step.working_directory
    if step.stages_files:
        directory = f"a temporary directory, with results fetched to {directory}"
    lines = [f"{step.name}: {_format_command(step)}", f"  in {directory}"]
    lines += [f"  after setup: {line}" for line in step.setup]
    if step.role is not StepRole.WORK:
        return [*lines, "  on the engine's host"]
    lines += _describe_changed_settings(step.settings, plan.settings)
    if step.round:
        probe_name = step.generator_step_name
        return [*lines, f"  a subjob for each task that {probe_name} announces, round by round"]
    if source_step_name := step.followed_step_name or step.generator_step_name:
        return [*lines, f"  a subjob for each data id of {source_step_name}"]
    if step.split and step.split.block_bytes and step.subjob_count == 1:
        return [*lines, f"  a subjob for each block of input on {_describe_location(step, config)}"]
    specs = _sort_by_priority(step.subjob_specs)
    slots = f" of {step.slot_count} slots" if step.slot_count > 1 else ""
    subjobs = format_count(len(specs) or step.subjob_count, "subjob")
    lines.append(f"  {subjobs}{slots} on {_describe_location(step, config)}")
    if len(specs) > 1:
        for spec in specs[:_MAX_LISTED_ITEMS]:
            nodes = "" if step.is_local else ",".join(spec.node_names)
            resource = f"holding {spec.resource_name}" if spec.resource_name else ""
            lines.append(f"    {spec.name}  {nodes}  {resource}".rstrip())
        if len(specs) > _MAX_LISTED_ITEMS:
            lines.append(f"    and {len(specs) - _MAX_LISTED_ITEMS:,} more")
    return lines


def _sort_by_priority(specs: tuple[SubjobSpec, ...]) -> list[SubjobSpec]:
    return sorted(specs, key=lambda spec: -spec.priority)


def _describe_submissions(step: StepPlan, job_name: str) -> list[str]:
    """Return a line for each scheduler submission of `step`, and then the first batch script."""
    lines = []
    specs: list[SubjobSpec | None] = [*_sort_by_priority(step.subjob_specs)]
    if step.followed_step_name or step.generator_step_name:
        options = step.batch_options
        example_count = options.group_size * options.max_batch_jobs if step.round else 1
        specs = [None] * min(example_count, MAX_ARRAY_TASKS)
        lines.append(f"  with {format_count(len(specs), 'subjob')}, for example:")
    host_selector = HostSelector()
    subjob_counts = Counter(
        BatchRequirements(host_selector.select_host(spec, spec.node_names), spec.resource_name)
        if spec
        else BatchRequirements()
        for spec in specs
    )
    groups = [
        group
        for requirements, count in (
            subjob_counts or {BatchRequirements(): step.subjob_count}
        ).items()
        for group in plan_submissions(step, requirements, count)
    ]
    try:
        submissions = [build_submission_spec(step, job_name, "TAG", group) for group in groups]
    except SchedulerError as error:
        raise InvalidInputError(f"{error}.") from None
    for submission in submissions[:_MAX_LISTED_ITEMS]:
        batch_jobs = format_count(submission.batch_job_count, "batch job")
        host = f" on {submission.host}" if submission.host else ""
        lines.append(f"  {batch_jobs} of {format_count(submission.cpu_count, 'CPU')}{host}")
    if omitted_count := len(submissions[_MAX_LISTED_ITEMS:]):
        lines.append(f"  and {format_count(omitted_count, 'more submission')}")
    if submissions:
        lines += ["", *render_batch_script(step, submissions[0], "SPOOL/POOL/TAG").splitlines()]
    return lines


def _describe_location(step: StepPlan, config: Config) -> str:
    queue = step.queue_config or config.queues[step.settings.queue]
    if step.is_local or queue.scheduler:
        return "this machine" if step.is_local else str(queue.scheduler)
    node_names = dict.fromkeys(name for spec in step.subjob_specs for name in spec.node_names)
    return fold_node_names(node_names or queue.nodes)
