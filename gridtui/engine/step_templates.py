"""Builds an attempt's step template and start request, and chooses their output paths."""

import hashlib
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from gridtui.config.schema import Config
from gridtui.config.settings import DEFAULT_OUTPUT_DIRECTORY, DEFAULT_SETTINGS, Settings
from gridtui.config.value_types import escape_template
from gridtui.core.job_outcome import get_state_before_finally
from gridtui.core.model import ENGINE_HOST_NODE_NAME, Attempt, Job, Step
from gridtui.core.order_values import build_order_arguments
from gridtui.core.plan import GENERATION_VARIABLE, JobKind, StepPlan, StepRole
from gridtui.core.subjob_ranges import iter_members
from gridtui.engine.submitter_limits import select_step_limits
from gridtui.formats import array_protocol
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES
from gridtui.runner.shared.framing import RunnerMessage
from gridtui.runner.shared.protocol import (
    CaptureSpec,
    DiscardTemplatesRequest,
    ResourceGrant,
    StagingSpec,
    StartRequest,
    StepTemplate,
    StreamSpec,
)
from gridtui.specs.file_placeholders import expand_file_command
from gridtui.specs.grid import INFO_VARIABLES
from gridtui.specs.input_paths import get_shared_inputs_name, resolve_alias
from gridtui.specs.parameter_placeholders import expand_parameter_command

LARGE_JOB_SUBJOB_COUNT = 10_000
"""A job with more subjobs than this creates fewer files by default, to stay within quotas."""
_HOST_FILE_SETTINGS = ("file_head", "file_line", "file_tail")
_HOOK_SETTINGS = (
    *("pre_exec", "just_exec", "kill_script", "post_exec", "exec_write", "post_exec_write"),
    "use_file",
    *_HOST_FILE_SETTINGS,
)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_RESULTS_TEMPLATE = f"{DEFAULT_OUTPUT_DIRECTORY}/$name"
_TEMPORARY_ERROR_TEMPLATE = "$out.stderr"
_MAX_STEM_BYTES = 180
_EVICTION_INTERVAL = 16


class TemplateCache:
    """Tracks the step templates that one runner has been sent."""

    def __init__(
        self,
        private_directory: Path,
        *,
        inherits_environment: bool,
        send_env_patterns: Sequence[str] = (),
    ) -> None:
        """Create a cache. `private_directory` receives the output of start and probe programs."""
        self._private_directory = private_directory
        self._inherits_environment = inherits_environment
        self._send_env_patterns = send_env_patterns
        self._template_ids = count(1)
        self._templates: dict[Step, tuple[StepPlan, StepTemplate]] = {}

    def build_launch_messages(self, attempt: Attempt, config: Config) -> list[RunnerMessage]:
        """Return the start request for `attempt`, preceded by its step's template if it is new."""
        step = attempt.subjob.step
        messages: list[RunnerMessage] = []
        plan, template = self._templates.get(step, (None, None))
        if template is None or plan is not step.plan:
            if template:
                messages.append(DiscardTemplatesRequest([template.template_id]))
            if len(self._templates) % _EVICTION_INTERVAL == _EVICTION_INTERVAL - 1:
                messages += self.evict_finished_templates()
            template = self._build_template(step)
            self._templates[step] = step.plan, template
            messages.append(template)
        request = build_start_request(attempt, template, config)
        messages.append(_attach_program_io(request, step, self._private_directory))
        return messages

    def evict_finished_templates(self) -> list[RunnerMessage]:
        """Delete the templates of ended steps, and return the discard request for the runner."""
        ended = [step for step in self._templates if step.has_ended]
        template_ids = [self._templates.pop(step)[1].template_id for step in ended]
        return [DiscardTemplatesRequest(template_ids)] if template_ids else []

    def _build_template(self, step: Step) -> StepTemplate:
        template = build_step_template(step, next(self._template_ids), self._inherits_environment)
        environ = step.job.submitter.environ
        forwarded_env = list_forwarded_variables(environ, self._send_env_patterns)
        template = template._replace(forwarded_env=forwarded_env)
        if step.plan.role is StepRole.WORK or template.output_path_template:
            return template
        # A program's output is shown to the user, so it has a file even with `out = none`.
        directory = get_private_output_directory(self._private_directory, step.job.id)
        return template._replace(
            output_path_template=f"{escape_template(str(directory))}/$name.out"
        )


def list_forwarded_variables(
    submitter_environ: dict[str, str], send_env_patterns: Sequence[str]
) -> list[tuple[str, str | None, str | None]]:
    """Return a template's `forwarded_env` for a connection with `send_env_patterns`."""
    return [
        (name, os.environ.get(name), submitter_environ.get(name))
        for name in submitter_environ.keys() | os.environ.keys()
        if any(fnmatchcase(name, pattern) for pattern in send_env_patterns)
    ]


def is_large_job(job: Job) -> bool:
    return sum(job.state_counts.values()) > LARGE_JOB_SUBJOB_COUNT


def build_large_job_warnings(job: Job) -> list[str]:
    if not is_large_job(job) or job.plan.settings.out != DEFAULT_SETTINGS.out:
        return []
    return [
        f"This job has over {LARGE_JOB_SUBJOB_COUNT:,} subjobs. To stay within file quotas it "
        "writes no report files, keeps no empty output files, and puts the rest in subdirectories."
    ]


def get_private_output_directory(private_directory: Path, job_id: int) -> Path:
    """Return the directory for the output of a job's programs when `out` is none."""
    return private_directory / "output" / str(job_id)


def get_capture_path(private_directory: Path, attempt_id: int) -> Path:
    """Return the file that captures the standard output of a start or probe program."""
    return private_directory / f"printed-{attempt_id}"


def build_step_template(
    step: Step, template_id: int = 0, inherits_environment: bool = False
) -> StepTemplate:
    """Return what all attempts of `step` share.

    With `inherits_environment`, subjobs get the submitter's environment instead of the node's.
    """
    job, plan, settings, order = step.job, step.plan, step.plan.settings, step.plan.order
    saves_files = is_large_job(job) and plan.role is StepRole.WORK
    report_template = None if saves_files and settings.rep == DEFAULT_SETTINGS.rep else settings.rep
    has_limits = inherits_environment or bool(plan.queue_config and plan.queue_config.scheduler)
    return StepTemplate(
        template_id=template_id,
        job_id=job.id,
        queue_name=settings.queue,
        command=[] if plan.is_per_file or plan.parameter_names else list(plan.command),
        working_directory=plan.working_directory,
        umask=job.submitter.umask,
        base_env=job.submitter.environ if inherits_environment else None,
        unset_env_names=["UGPSM_DATAID", *INFO_VARIABLES]
        if GENERATION_VARIABLE in plan.env
        else [],
        env=plan.env,
        temp_path_template=settings.temp or "",
        output_path_template=_add_step_prefix(step, settings.out, DEFAULT_SETTINGS.out),
        report_path_template=_add_step_prefix(step, report_template, DEFAULT_SETTINGS.rep),
        keep_empty_output=not (saves_files and settings.out == DEFAULT_SETTINGS.out),
        time_limit_seconds=settings.time_limit,
        cancel_wait_seconds=settings.cancel_wait_time,
        hook_time_limit_seconds=settings.hook_time_limit,
        just_exec_delay_seconds=settings.just_exec_delay,
        keep_background=settings.keep_background,
        exec_line=settings.exec_line,
        hooks=_collect_hooks(settings),
        lookup_kind=order.lookup_kind if order else "",
        collects_outputs=order is not None,
        returns_stdout=bool(order and order.captures_stdout),
        ignored_line_prefix=array_protocol.ANNOUNCEMENT_PREFIX if plan.round else "",
        staging=_build_staging_spec(step) if plan.stages_files else None,
        process_limits=select_step_limits(plan, job.submitter) if has_limits else None,
        cpu_count=plan.cpus_per_rank,
        sets_thread_counts=settings.cpus is not None,
        has_ranks=plan.is_multi_node,
        streams=_build_stream_spec(plan, may_share_files=has_limits),
        setup_lines=list(plan.setup),
        fallback_directory=resolve_alias(plan.working_directory, job.submitter.directory_alias),
    )


def _collect_hooks(settings: Settings) -> dict[str, str]:
    """Return the hooks and templates that are set, with the escapes of the host file decoded.

    With `coll_nodes`, the runner gets `file_line` as `node_line`.
    """
    hooks = {name: text for name in _HOOK_SETTINGS if (text := getattr(settings, name)) is not None}
    for name in hooks.keys() & _HOST_FILE_SETTINGS:
        hooks[name] = re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], hooks[name])
    if settings.coll_nodes and "file_line" in hooks:
        hooks["node_line"] = hooks.pop("file_line")
    return hooks


def _build_stream_spec(plan: StepPlan, *, may_share_files: bool) -> StreamSpec | None:
    """Return None for the default streams. `may_share_files` is false for an SSH node."""
    error_template, stdin = plan.settings.error_template, plan.stdin
    if not (error_template or stdin or plan.separates_streams):
        return None
    appends_stderr = plan.separates_streams and not error_template
    stdin_file = stdin if stdin and not stdin.is_forwarded else None
    return StreamSpec(
        error_path_template=_TEMPORARY_ERROR_TEMPLATE if appends_stderr else error_template,
        appends_stderr=appends_stderr,
        has_stdin_pipe=bool(stdin and stdin.is_forwarded),
        has_stdin_file=stdin_file is not None,
        stdin_path=stdin_file.path if stdin_file and may_share_files and not plan.split else "",
        stdin_signature=stdin_file.signature if stdin_file else None,
    )


def _build_staging_spec(step: Step) -> StagingSpec:
    job, plan = step.job, step.plan
    is_only_subjob = len(job.steps) == 1 and step.subjob_count == 1
    return StagingSpec(
        shared_inputs_id=f"{job.id}.{get_shared_inputs_name(plan)}" if plan.settings.send else "",
        has_subjob_input=plan.is_per_file,
        fetch_patterns=list(plan.settings.fetch),
        results_path_template=_add_step_prefix(step, _RESULTS_TEMPLATE, _RESULTS_TEMPLATE),
        shared_directory="",
        is_single_subjob=is_only_subjob or job.plan.kind == JobKind.NODES,
    )


def _add_step_prefix(step: Step, path_template: str | None, default: str | None) -> str:
    """Put the step's name into a default path, where subjobs of several steps share a name."""
    is_ambiguous = step.job.has_multiple_work_steps and step.subjobs[0].name != step.name
    if path_template and path_template == default and is_ambiguous:
        prefix = _escape_file_name(step.name)[:60].replace("$", "%24")
        directory = f"{DEFAULT_OUTPUT_DIRECTORY}/"
        return path_template.replace(directory, f"{directory}{prefix}.")
    return path_template or ""


def build_start_request(attempt: Attempt, template: StepTemplate, config: Config) -> StartRequest:
    """Return what distinguishes `attempt` from the other attempts of its step."""
    subjob = attempt.subjob
    step, spec, name = subjob.step, subjob.spec, subjob.name
    file_stem = _escape_file_name(name) if spec else name
    if not template.keep_empty_output:
        file_stem = f"{subjob.index // 1000:03}/{file_stem}"
    if spec:
        env = {key: value.decode("utf-8", "surrogateescape") for key, value in spec.env.items()}
    else:
        env = {"GRIDTUI_INDEX": name}
    if step.plan.is_final:
        env["GRIDTUI_FLOW_STATE"] = get_state_before_finally(step.job)
    arguments = list(spec.args) if spec else []
    if step.plan.order:
        arguments += build_order_arguments(step)
    is_queued_on_node = attempt.is_prefetched and not attempt.is_batch
    request = StartRequest(
        attempt_id=attempt.id,
        template_id=template.template_id,
        subjob_id=subjob.id,
        subjob_name=name,
        file_stem=file_stem,
        attempt_number=attempt.number,
        slot_allocations=_list_host_slots(attempt, config),
        args=arguments,
        env=env,
        is_prefetched=attempt.is_prefetched,
        grant=_build_grant(attempt),
        prefetch_generation=step.job.prefetch_generation if is_queued_on_node else 0,
    )
    if step.plan.is_per_file and spec:
        arguments, file_env = expand_file_command(step.plan, spec, subjob.index)
        return request._replace(args=arguments, env=env | file_env, subjob_input=spec.input_file)
    if step.plan.parameter_names and spec:
        arguments, parameter_env = expand_parameter_command(step.plan, spec)
        return request._replace(args=arguments + request.args, env=env | parameter_env)
    return request


def _build_grant(attempt: Attempt) -> ResourceGrant | None:
    subjob = attempt.subjob
    gpu_count = subjob.step.plan.settings.gpus if attempt.is_batch else len(attempt.gpu_ids)
    if not (attempt.memory_bytes or gpu_count or subjob.grown_limits):
        return None
    return ResourceGrant(
        memory_limit_bytes=attempt.memory_bytes,
        gpu_count=gpu_count,
        gpu_ids=list(attempt.gpu_ids),
        time_limit_seconds=subjob.grown_limits and subjob.grown_limits.time_limit_seconds,
    )


def _list_host_slots(attempt: Attempt, config: Config) -> list[tuple[str, int]]:
    if attempt.is_batch:
        return [(attempt.batch_host or "", attempt.subjob.step.plan.slot_count)]
    return [(_get_host(config, name), slot_count) for name, slot_count in attempt.slot_allocations]


def _get_host(config: Config, node_name: str) -> str:
    if node_name == ENGINE_HOST_NODE_NAME:
        return "localhost"
    node_config = config.nodes.get(node_name)
    return (node_config and node_config.host) or node_name


def _escape_file_name(name: str) -> str:
    """Return `name` as one path component. A long name is shortened, and gets a hash prefix."""
    name = name.replace("%", "%25").replace("/", "%2F")
    if name in (".", ".."):
        return name.replace(".", "%2E")
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_STEM_BYTES:
        return name
    prefix = f"{hashlib.sha256(encoded).hexdigest()[:8]}~"
    return prefix + encoded[len(prefix) - _MAX_STEM_BYTES :].decode("utf-8", "ignore")


def _attach_program_io(request: StartRequest, step: Step, private_directory: Path) -> StartRequest:
    """Add the standard input and the output capture that an array task or a program needs."""
    if round_plan := step.plan.round:
        stdin = array_protocol.build_task_stdin(
            int(request.subjob_name), round_plan.number, round_plan.round_count
        )
        return request._replace(stdin=stdin)
    if step.plan.role is StepRole.WORK:
        return request
    if step.plan.role is StepRole.END:
        return request._replace(stdin=_format_results_table(step.dependencies[-1]))
    path = str(get_capture_path(private_directory, request.attempt_id))
    if step.plan.role is StepRole.PROBE:
        limit = array_protocol.MAX_PROBE_OUTPUT_BYTES
        capture = CaptureSpec(path, max_bytes=limit, max_lines=limit, echoes_to_output=True)
        return request._replace(stdin=array_protocol.PROBE_STDIN, capture=capture)
    capture = CaptureSpec(path, MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES, echoes_to_output=False)
    return request._replace(capture=capture)


def _format_results_table(step: Step) -> str:
    """Return an end program's input: each subjob's name, state, exit status and node."""
    lines = []
    for subjob in iter_members(step.subjobs):
        status = subjob.latest_attempt.exit_status if subjob.latest_attempt else None
        status_text = "" if status is None else status
        lines.append(f"{subjob.name}\t{subjob.state}\t{status_text}\t{subjob.node_name or ''}\n")
    return "".join(lines)
