"""The dialect of the Grid Engine scheduler."""

import contextlib
import re
from collections.abc import Collection, Iterable
from functools import cache, partial
lazy from xml.etree import ElementTree

from gridtui.batch.dialect import (
    BatchJobState,
    BatchJobStatus,
    RunCommand,
    SchedulerDialect,
    SchedulerError,
    SubmissionSpec,
)
from gridtui.batch.directives import (
    Directive,
    build_directives,
    find_value,
    merge_directives,
    parse_clock_duration,
    parse_qsub_option,
    split_options,
)
from gridtui.config.schema import QueueConfig

_STATE_DESCRIPTIONS = {
    "qw": "waiting for slots",
    "hqw": "held, or waiting for another job",
    "t": "starting",
    "Rq": "rescheduled",
    **dict.fromkeys("sST", "suspended"),
}
_STATES_BY_FAILURE_CODE = {
    **dict.fromkeys(["19", "21"], BatchJobState.NODE_FAILED),  # the host lost track of the job
    "24": BatchJobState.PREEMPTED,
    "25": BatchJobState.REQUEUED,
    "37": BatchJobState.LIMIT_EXCEEDED,
}
_LIMIT_DESCRIPTIONS = {"h_rt": "run time", "h_cpu": "CPU time", "h_vmem": "memory"}
_EQUIVALENT_PREFIXES = {"-l h=": "-l hostname=", "-l q=": "-q ", "-l qname=": "-q "}
_MAX_ERROR_REASON_QUERIES = 20


class GridEngineDialect(SchedulerDialect):
    """The commands, directives and output formats of the Grid Engine scheduler."""

    display_name = "Grid Engine"
    directive_prefix = "#$"
    submit_command = ("qsub", "-terse", "-b", "n")
    cancel_program = "qdel"
    list_program = "qstat"
    array_index_variable = "SGE_TASK_ID"
    first_array_index = 1
    accounting_delay_seconds = 20  # the default flush_time is 15 s
    rank_hosts_command = 'cut -d " " -f 1,2 "$PE_HOSTFILE"'
    transient_error_pattern = "commlib error|unable to (contact|send)|failed receiving gdi"
    queue_limit_pattern = "jobs are allowed"

    def is_available(self, run_command: RunCommand) -> bool:
        return "max_aj_tasks" in run_command(["qconf", "-sconf"])

    def query_max_array_size(self, run_command: RunCommand) -> int | None:
        match = re.search(r"^max_aj_tasks +([1-9][0-9]*)", run_command(["qconf", "-sconf"]), re.M)
        return int(match[1]) if match else None

    def parse_directives(self, lines: Iterable[str]) -> list[Directive]:
        return [item for option in split_options(lines) for item in parse_qsub_option(*option)]

    def find_directive_walltime(self, queue: QueueConfig) -> int | None:
        return parse_clock_duration(find_value(self.parse_directives(queue.directives), "-l h_rt="))

    def build_directives(
        self, submission: SubmissionSpec, queue: QueueConfig, shell: str
    ) -> list[Directive]:
        queue_directives = self.parse_directives(queue.directives)
        if submission.cpu_count == submission.cpus_per_task == 1:
            queue_directives = [item for item in queue_directives if item.prefix != "-pe "]
        defaults = {"-S ": shell, "-r ": "n", "-notify": True, "-w ": "e", "-j ": "y"}
        slots = _build_slot_request(submission, queue, queue_directives)
        options = {
            "-N ": submission.name,
            "-t ": submission.is_array and f"1-{submission.batch_job_count}",
            "-tc ": submission.is_array and submission.max_running_batch_jobs,
            "-pe ": submission.cpu_count > 1 and slots,
            "-l h_rt=": submission.formatted_walltime,
            f"-l {queue.memory_resource}=": submission.divide_memory(submission.cpu_count, "M"),
            f"-l {queue.gpu_resource}=": submission.gpu_count,
            "-l hostname=": submission.host,
            "-q ": queue.partition,
            "-A ": queue.account,
            "-hold_jid ": submission.after_batch_job_id,
        }
        # -soft applies to every request that follows it.
        if Directive("-soft") in queue_directives:
            queue_directives.append(Directive("-hard"))
        return merge_directives(
            build_directives(defaults | {"-o ": "/dev/null"}),
            queue_directives,
            build_directives(options),
            _EQUIVALENT_PREFIXES,
        )

    def build_allocation_lines(self, submission: SubmissionSpec) -> list[str]:
        # MPI starts a rank for each slot in PE_HOSTFILE.
        divisor = submission.host_file_divisor
        if divisor == 1:
            return []
        return [
            f"awk '{{ total += $2; $2 = int((total + {divisor - 1}) / {divisor}) - counted;"
            ' counted += $2 } $2\' "$PE_HOSTFILE" >"$gridtui_job.hosts"',
            f'export PE_HOSTFILE="$gridtui_job.hosts" NSLOTS={submission.cpu_count // divisor}',
        ]

    def parse_submission_id(self, output: str) -> str | None:
        match = re.search(r"^([0-9]+)(\.[0-9:-]+)?$", output, re.M)
        return match[1] if match else None

    def format_array_element_id(self, submission_id: str, array_index: int) -> str:
        return f"{submission_id}.{array_index + 1}"

    def list_jobs(
        self, run_command: RunCommand, user_name: str, submission_ids: Collection[str] = ()
    ) -> list[BatchJobStatus]:
        output = run_command(["qstat", "-xml", "-r", "-g", "d", "-u", user_name])
        try:
            root = ElementTree.fromstring(output)
        except ElementTree.ParseError as error:
            raise SchedulerError(f"qstat printed invalid XML: {error}") from None
        statuses = []
        errors: dict[str, str] = {}
        for entry in root.iter("job_list"):
            job_id = entry.findtext("JB_job_number", "")
            code = entry.findtext("state", "")
            if "E" in code and job_id not in errors and len(errors) < _MAX_ERROR_REASON_QUERIES:
                errors[job_id] = _query_error_reason(run_command, job_id)
            reason = errors.get(job_id) if "E" in code else _STATE_DESCRIPTIONS.get(code)
            status = BatchJobStatus(
                name=entry.findtext("JB_name", ""),
                submission_id=job_id,
                array_index=_parse_array_index(entry.findtext("tasks", "")),
                state=_parse_state(code),
                native_state=f"{code} ({reason})" if reason else code,
                walltime_seconds=parse_clock_duration(entry.findtext("hard_request[@name='h_rt']")),
                needs_intervention="E" in code,
            )
            statuses.append(status)
        return statuses

    def query_accounting(self, run_command: RunCommand, submission_id: str) -> list[BatchJobStatus]:
        statuses = []
        output = run_command(["qacct", "-j", submission_id])
        query_queue_limits = cache(partial(_query_queue_limits, run_command))
        for record in re.split(r"^=+$", output, flags=re.M)[1:]:
            fields = _parse_fields(record)
            failure_code, _, cause = map(str.strip, fields.get("failed", "0").partition(":"))
            state = _STATES_BY_FAILURE_CODE.get(failure_code, BatchJobState.ENDED)
            if state is BatchJobState.LIMIT_EXCEEDED:
                queue_limits = query_queue_limits(fields.get("qname", ""))
                if limit := _find_exceeded_limit(fields, queue_limits):
                    name, value = limit
                    state = BatchJobState.TIMED_OUT if name == "h_rt" else state
                    cause = f"it exceeded its {_LIMIT_DESCRIPTIONS[name]} limit, {name}={value}"
            status = BatchJobStatus(
                name=fields.get("jobname", ""),
                submission_id=submission_id,
                array_index=_parse_array_index(fields.get("taskid", "")),
                state=state,
                native_state=cause or f"exit status {fields.get('exit_status')}",
            )
            statuses.append(status)
        return statuses


def _build_slot_request(
    submission: SubmissionSpec, queue: QueueConfig, queue_directives: list[Directive]
) -> str:
    """Return the argument of -pe. A -pe directive of the queue can supply the environment."""
    environment = (find_value(queue_directives, "-pe ") or queue.parallel_environment).split()[0]
    if submission.can_span_hosts:
        environment = queue.mpi_parallel_environment or environment
    return f"{environment} {submission.cpu_count}"


def _parse_state(code: str) -> BatchJobState:
    """Return the state for the letters that qstat shows, in which R means a rescheduled job."""
    if set(code) & set("sST"):
        return BatchJobState.SUSPENDED
    if code.endswith(("r", "t")):
        return BatchJobState.RUNNING
    return BatchJobState.REQUEUED if "R" in code and "E" not in code else BatchJobState.PENDING


def _parse_fields(text: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+) +(.*?) *$", text, re.M))


def _query_queue_limits(run_command: RunCommand, queue_name: str) -> dict[str, str]:
    with contextlib.suppress(SchedulerError):
        return _parse_fields(run_command(["qconf", "-sq", queue_name]))
    return {}


def _find_exceeded_limit(
    record: dict[str, str], queue_limits: dict[str, str]
) -> tuple[str, str] | None:
    """Return the name and value of the hard limit that killed the job of an accounting `record`.

    All three limits have one failure code, so the job's usage is compared with each of them.
    """
    requested = dict(re.findall(r"\b(h_\w+)=([^,\s]+)", record.get("category", "")))
    limits = {name: value.partition(",")[0] for name, value in (queue_limits | requested).items()}
    slot_count = _parse_quantity(record.get("slots", "1"))
    for name, usage_field in (("h_vmem", "maxvmem"), ("h_cpu", "cpu")):
        limit = _parse_quantity(limits.get(name, "")) * slot_count
        if 0 < limit <= _parse_quantity(record.get(usage_field, "")):
            return name, limits[name]
    return ("h_rt", limits["h_rt"]) if _parse_quantity(limits.get("h_rt", "")) else None


def _parse_quantity(text: str) -> float:
    """Return the seconds or bytes in a value such as 1:30:00, 3.9s or 150M, or 0 for INFINITY."""
    if match := re.fullmatch(r"([0-9]+(?:\.[0-9]*)?)([kmgtKMGT]?)[Bs]?", text):
        base = 1000 if match[2].islower() else 1024
        return float(match[1]) * float(base ** " kmgt".index(match[2].lower()))
    return parse_clock_duration(text) or 0


def _parse_array_index(task_id: str) -> int:
    """Convert a one-based task ID to a zero-based index. A plain job has no numeric task ID."""
    return int(task_id) - 1 if task_id.isdigit() else 0


def _query_error_reason(run_command: RunCommand, job_id: str) -> str:
    """Return why a job is in the error state, and the command that retries it."""
    with contextlib.suppress(SchedulerError):
        pattern = r"^error reason +[0-9]+: +(?:.*?\]: )?(.*)"
        if match := re.search(pattern, run_command(["qstat", "-j", job_id]), re.M):
            return f'{match[1]}; "qmod -cj {job_id}" retries it'
    return "in error"
