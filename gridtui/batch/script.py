"""Renders the batch script, and the private file that holds the submitter's environment."""

import os
import re
import sys
from collections.abc import Mapping
from math import ceil
from shlex import quote

from gridtui.batch.dialect import SchedulerDialect, SchedulerError, SubmissionSpec
from gridtui.batch.scheduler_client import DIALECTS
from gridtui.config.schema import DIRECTIVE_VALUE_PATTERN
from gridtui.core.plan import StepPlan
from gridtui.core.scheduling.batch_packing import SubmissionGroup
from gridtui.errors import InvalidInputError
from gridtui.formats.durations import format_duration
from gridtui.runner.bootstrap.payload import DEFAULT_INTERPRETERS
from gridtui.runner.shared.rank_hosts import RANK_HOSTS_VARIABLE

SUBMISSION_TAG_PATTERN = re.compile(r"\.(gt[0-9a-f]{10})\b(?!.*\.gt)")
"""Captures the tag that identifies a submission from the name of one of its batch jobs."""

SCRIPT_FILE_NAME = "script"
RUNNER_ARCHIVE_FILE_NAME = "runner.zip"
ENVIRONMENT_FILE_NAME = "environment"
EXPORTABLE_NAME_PATTERN = re.compile(r"(?!gridtui_)[A-Za-z_][A-Za-z0-9_]*")
"""Matches valid shell variable names, except those that the batch script itself uses."""
_ALLOCATION_VARIABLE_PATTERN = re.compile(
    r"(SLURM|SLURMD|SRUN|SGE|PBS|PMI|PMIX)_.*|JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES|CPUS)"
    r"|PE|PE_HOSTFILE|QUEUE|TMP|TMPDIR|HOSTNAME|ENVIRONMENT|RESTARTED"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
"""Matches the variables that a scheduler may set in a batch job or in one of its steps."""
_SITE_VARIABLE_PATTERN = re.compile(
    r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|TIME_FORMAT|HINT|MPI_TYPE|ROOT|HOME)|PMIX_MCA_.*"
    r"|SGE_(ROOT|CELL|CLUSTER_NAME|(QMASTER|EXECD)_PORT)|PBS_(DEFAULT|SERVER|CONF_FILE|EXEC|HOME)"
)
"""Matches those of them that describe the site or the user's choices, and no allocation."""
_BASH_FUNCTION_PATTERN = re.compile(r"BASH_FUNC_([A-Za-z_][\w-]*)(%%|\(\))", re.ASCII)
_JOB_ID_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "SGE_JOB_SPOOL_DIR")
_PYTHON_CANDIDATES = (sys.executable, *DEFAULT_INTERPRETERS)
_PYTHON_CHECK = "import sys; sys.exit(sys.version_info < (3, 6))"
_HEARTBEATS_PER_RESULT_WAIT = 6
_MAX_JOB_NAME_LENGTH = 40


def create_tag() -> str:
    """Return a random tag for a pool or a submission, which SUBMISSION_TAG_PATTERN matches."""
    return f"gt{os.urandom(5).hex()}"


def build_submission_spec(
    step: StepPlan,
    job_name: str,
    tag: str,
    group: SubmissionGroup,
    *,
    is_resubmission: bool = False,
) -> SubmissionSpec:
    """Return the scheduler request for the batch jobs in `group`, named by `job_name` and `tag`.

    A resubmission has no job dependency.

    Raises:
        SchedulerError: The group's host is not valid in a directive.
    """
    options = step.batch_options
    host = group.requirements.host
    is_later_round = step.round and step.round.number > 1 and not step.round.is_independent
    omits_dependency = is_resubmission or is_later_round
    if host and not re.fullmatch(DIRECTIVE_VALUE_PATTERN, host):
        raise SchedulerError(f'"{host}" is not a valid host name')
    # Grid Engine and PBS allow little punctuation in a name, which must start with a letter.
    name = re.sub(r"^(?![A-Za-z])|[^A-Za-z0-9_-]", "_", job_name)[:_MAX_JOB_NAME_LENGTH]
    group_size = group.group_size
    has_cpu_request = step.settings.cpus or step.slot_count * group_size > 1
    subjob_megabytes = ceil(step.memory_bytes * group_size / 2**20)
    return SubmissionSpec(
        name=f"job{name}.{tag}" if name.startswith("_") else f"{name}.{tag}",
        batch_job_count=group.batch_job_count,
        group_size=group_size,
        rank_count=step.rank_count,
        cpus_per_task=step.cpus_per_rank if has_cpu_request else None,
        gpu_count=step.settings.gpus * group_size,
        max_running_batch_jobs=options.max_running_batch_jobs,
        walltime_seconds=options.walltime_seconds,
        memory_megabytes=options.memory_megabytes or subjob_megabytes or None,
        host=host,
        after_batch_job_id=None if omits_dependency else options.after_batch_job_id,
    )


def get_walltime_seconds(step: StepPlan) -> int | None:
    """Return the wall time that the batch jobs of `step` request: its own, or its queue's."""
    queue = step.queue_config
    assert queue and queue.scheduler
    dialect = DIALECTS[queue.scheduler]
    return step.batch_options.walltime_seconds or dialect.find_directive_walltime(queue)


def check_time_limit_fits(step: StepPlan) -> None:
    """Raise `InvalidInputError` if the `time_limit` of a batch `step` exceeds its wall time."""
    time_limit, walltime = step.settings.time_limit, get_walltime_seconds(step)
    if time_limit and walltime and time_limit > walltime:
        raise InvalidInputError(
            f"The time_limit of step {step.name}, {format_duration(time_limit)}, is longer than "
            f"the wall time of its batch jobs, {format_duration(walltime)}. Lower --time-limit, or "
            "raise --walltime."
        )


def render_batch_script(step: StepPlan, submission: SubmissionSpec, spool_directory: str) -> str:
    """Return the script that loads the environment, runs the queue's setup and starts the runner.

    `spool_directory` is the submission's own directory, inside the directory of its pool.
    """
    queue = step.queue_config
    assert queue and queue.scheduler
    dialect = DIALECTS[queue.scheduler]
    # Setup lines, such as those that load modules, are usually written for bash.
    shell = "/bin/bash" if queue.setup else "/bin/sh"
    if not submission.is_array:
        array_index = "0"
    elif dialect.first_array_index:
        array_index = f"$(({dialect.array_index_variable} - {dialect.first_array_index}))"
    else:
        array_index = f"${dialect.array_index_variable}"
    host = f'"${dialect.host_variable}"' if dialect.host_variable else quote(submission.host or "")
    pythons = " ".join(map(_quote_path, [queue.python] if queue.python else _PYTHON_CANDIDATES))
    pool_directory = os.path.dirname(spool_directory)
    runner = quote(f"{pool_directory}/{RUNNER_ARCHIVE_FILE_NAME}")
    heartbeat_seconds = max(0.1, queue.result_wait / _HEARTBEATS_PER_RESULT_WAIT)
    runner_arguments = f'"$gridtui_job" "$gridtui_host" {heartbeat_seconds:g} "$gridtui_start"'
    directives = dialect.build_directives(submission, queue, shell)
    lines = [
        f"#!{shell}",
        *(f"{dialect.directive_prefix} {directive}" for directive in directives),
        f"gridtui_job={quote(spool_directory)}/{array_index}",
        f"gridtui_host={host}",
        "gridtui_start=$(date +%s)",
        'exec >>"$gridtui_job.log" 2>&1',
        *_build_environment_lines(dialect, submission, pool_directory),
        *(
            f"{{ {line}\n}} || {{ echo setup failed: {quote(line)}; exit 1; }}"
            for line in queue.setup
        ),
        f"for gridtui_python in {pythons}; do",
        '  command -v "$gridtui_python" >/dev/null &&',
        f'    "$gridtui_python" -ISc {quote(_PYTHON_CHECK)} &&',
        f'    exec "$gridtui_python" -ES {runner} {runner_arguments}',
        "done",
        'echo "No Python 3.6 or later runs here. Name one in the python key of the queue."',
        "exit 1",
    ]
    return "\n".join(lines) + "\n"


def _quote_path(path: str) -> str:
    """Quote `path` for the shell, which expands a leading "~/"."""
    return f"~/{quote(path[2:])}" if path.startswith("~/") else quote(path)


def _build_environment_lines(
    dialect: SchedulerDialect, submission: SubmissionSpec, pool_directory: str
) -> list[str]:
    """Return the lines that export one subjob's share, and over it the submitter's variables."""
    lines = dialect.build_allocation_lines(submission)
    if submission.group_size > 1:
        lines.append(f"export OMP_NUM_THREADS={submission.cpus_per_task}")
    lines.append(f". {quote(pool_directory)}/{ENVIRONMENT_FILE_NAME}")
    if submission.rank_count > 1:
        lines.append(f'export {RANK_HOSTS_VARIABLE}="$({dialect.rank_hosts_command})"')
    return lines


def _remove_allocation_variables(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Return `environ` without the variables of the batch job that the submitter is in, if any."""
    if not any(name in environ for name in _JOB_ID_VARIABLES):
        return environ
    kept = {
        name: value
        for name, value in environ.items()
        if _SITE_VARIABLE_PATTERN.fullmatch(name)
        or not _ALLOCATION_VARIABLE_PATTERN.fullmatch(name)
    }
    # PBS Pro sets both variables to the same value.
    if "PBS_JOBID" in environ and environ.get("OMP_NUM_THREADS") == environ.get("NCPUS"):
        kept.pop("OMP_NUM_THREADS", None)
    return kept


def render_environment_file(environ: Mapping[str, str]) -> str:
    """Return shell lines that export `environ` without overriding the scheduler's variables."""
    lines = []
    for name, value in _remove_allocation_variables(environ).items():
        if name == "TMPDIR":
            # Slurm sets /tmp if it has no other value. A directory of the job's own is kept.
            is_usable = f"[ -d {quote(value)} ] && [ -w {quote(value)} ]"
            is_default = '[ "${TMPDIR:-/tmp}" = /tmp ]'
            lines.append(f"if {is_default} && {is_usable}; then export TMPDIR={quote(value)}; fi\n")
        elif function := _BASH_FUNCTION_PATTERN.fullmatch(name):
            # `setup` may call it, as with "module". A new bash imports it without evaluating it.
            definition = f"env {quote(f'{name}={value}')} /bin/bash -c 'declare -f {function[1]}'"
            lines.append(f'[ "${{BASH##*/}}" != bash ] || eval "$({definition})"\n')
        elif EXPORTABLE_NAME_PATTERN.fullmatch(name):
            is_scheduler_variable = _ALLOCATION_VARIABLE_PATTERN.fullmatch(name)
            unless_set = f'[ "${{{name}+set}}" ] || ' if is_scheduler_variable else ""
            # With `command`, exporting a read-only variable does not abort the script.
            lines.append(f"{unless_set}command export {quote(f'{name}={value}')} 2>/dev/null\n")
    return "".join(lines)
