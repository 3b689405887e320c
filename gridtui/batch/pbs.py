"""The dialects of Torque and PBS Pro, which both derive from PBS and share most commands."""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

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
from gridtui.batch.pbs_resources import merge_nodes_request, merge_select_request
from gridtui.config.schema import QueueConfig

_STATE_DESCRIPTIONS = {
    "Q": "queued",
    "H": "held",
    "W": "waiting for its start time",
    "T": "being moved",
    **dict.fromkeys("SU", "suspended"),
}
_LIVE_STATES = {
    **dict.fromkeys("RE", BatchJobState.RUNNING),
    **dict.fromkeys("SU", BatchJobState.SUSPENDED),
}
_JOB_ENDED_ERROR_PATTERN = re.compile("Unknown Job Id|Job has finished")
_MAX_LIST_RETRIES = 3
_JOB_ID_PATTERN = r"[0-9]+(?:\[(?P<index>[0-9]*)\])?(?:\.\S+)?"
_DEPENDENCY_LINE_PATTERN = re.compile(rb"^#PBS -W depend=afterany(?:array)?:([^\s:,]+)\n", re.M)


@dataclass(frozen=True)
class _PbsDialect(SchedulerDialect):
    """The commands and output formats that Torque and PBS Pro have in common."""

    server: str = ""
    """The server of a queue that is named as QUEUE@SERVER. Empty for the default server."""

    directive_prefix = "#PBS"
    submit_command = ("qsub",)
    cancel_program = "qdel"
    list_program = "qstat"
    rank_hosts_command = 'cat "$PBS_NODEFILE"'
    transient_error_pattern = (
        "cannot connect|timed? out|End of File|Communication failure|protocol error"
        "|No free connections|Server shutting down|temporarily unavailable"
    )
    queue_limit_pattern = "would exceed|Maximum number of jobs"
    server_version_pattern: ClassVar[str]
    """Matches the server's `pbs_version`, which distinguishes the two schedulers."""
    max_array_size_attribute: ClassVar[str]
    """The server attribute that limits the size of an array."""
    run_count_attribute: ClassVar[str]
    """The job attribute that counts its starts."""
    terminal_state_codes: ClassVar[tuple[str, ...]]
    """The values of `job_state` for a job that has ended."""
    causes_by_exit_status: ClassVar[Mapping[str, tuple[BatchJobState, str]]]
    """The state and description for each exit status that the scheduler itself assigns."""

    def bind_queue(self, queue: QueueConfig, environ: Mapping[str, str]) -> Self:
        destination = queue.partition or find_value(self.parse_directives(queue.directives), "-q ")
        return replace(self, server=(destination or "").partition("@")[2])

    def is_available(self, run_command: RunCommand) -> bool:
        match = re.search(r"pbs_version = (\S+)", run_command(["qstat", "-B", "-f"]))
        return bool(match and re.match(self.server_version_pattern, match[1]))

    def query_max_array_size(self, run_command: RunCommand) -> int | None:
        attributes = run_command(["qstat", "-B", "-f", *self.server.split()])
        match = re.search(rf"\b{self.max_array_size_attribute} = ([0-9]+)", attributes)
        return max(1, int(match[1])) if match else None

    def parse_directives(self, lines: Iterable[str]) -> list[Directive]:
        directives = []
        for option, argument in split_options(lines):
            if option[1:2] in "AJNSWjloqrt" and option[2:]:
                option, argument = option[:2], f"{option[2:]} {argument}".strip()
            if option == "-W" and argument.startswith("depend="):
                directives.append(Directive("-W depend=", argument.removeprefix("depend=")))
            else:
                directives += parse_qsub_option(option, argument)
        # A job's directives follow its queue's, and PBS Pro would use a resource's first value.
        resources = {item.prefix: item for item in directives if item.prefix.startswith("-l ")}
        return [item for item in directives if resources.get(item.prefix, item) is item]

    def find_directive_walltime(self, queue: QueueConfig) -> int | None:
        walltime = find_value(self.parse_directives(queue.directives), "-l walltime=")
        return parse_clock_duration(walltime)

    def build_directives(
        self, submission: SubmissionSpec, queue: QueueConfig, shell: str
    ) -> list[Directive]:
        defaults = {"-S ": shell, "-j ": "oe", "-o ": "/dev/null", "-r ": "n"}
        options = {
            "-N ": submission.name,
            "-l walltime=": submission.formatted_walltime,
            "-q ": queue.partition,
            "-A ": queue.account,
        }
        return merge_directives(
            build_directives(defaults),
            self._merge_resources(submission, self.parse_directives(queue.directives)),
            build_directives(options | self._build_array_and_dependency_options(submission)),
            {},
        )

    @abstractmethod
    def _merge_resources(
        self, submission: SubmissionSpec, directives: list[Directive]
    ) -> list[Directive]:
        """Return a queue's `directives`, with the CPUs, memory, GPUs and host of `submission`."""

    @abstractmethod
    def _build_array_and_dependency_options(
        self, submission: SubmissionSpec
    ) -> dict[str, str | None]:
        """Return the options for an array and a dependency, which differ between the two."""

    def submit_script(self, run_command: RunCommand, script_path: str) -> str:
        """Submit a script, without its dependency if that job has ended.

        Once a server has purged a job, Torque rejects a dependency on it. PBS Pro accepts the
        dependent job, and then deletes it.
        """
        script = Path(script_path)
        try:
            if dependency := _DEPENDENCY_LINE_PATTERN.search(text := script.read_bytes()):
                if output := self._submit_after(run_command, script_path, dependency[1].decode()):
                    return output
                script.write_bytes(text.replace(dependency[0], b"", 1))
        except OSError as error:
            raise SchedulerError(f"{script_path} cannot be updated: {error.strerror}") from None
        return super().submit_script(run_command, script_path)

    def _submit_after(self, run_command: RunCommand, script_path: str, job_id: str) -> str | None:
        """Submit a script that depends on `job_id`. Return None if that job ends first."""
        if self._has_job_ended(run_command, job_id):
            return None
        try:
            output = super().submit_script(run_command, script_path)
        except SchedulerError:
            if self._has_job_ended(run_command, job_id):
                return None
            raise
        new_id = self.parse_submission_id(output)
        has_ended = partial(self._has_job_ended, run_command)
        is_deleted = new_id and has_ended(job_id) and has_ended(new_id)
        return None if is_deleted else output

    def _has_job_ended(self, run_command: RunCommand, job_id: str) -> bool:
        try:
            match = re.search(r"job_state = (\w)", run_command(["qstat", "-f", job_id]))
        except SchedulerError as error:
            if _JOB_ENDED_ERROR_PATTERN.search(str(error)):
                return True
            raise
        return bool(match and match[1] in ("E", *self.terminal_state_codes))

    def parse_submission_id(self, output: str) -> str | None:
        match = re.search(f"^{_JOB_ID_PATTERN}$", output, re.M)
        return match[0] if match else None

    def format_array_element_id(self, submission_id: str, array_index: int) -> str:
        return submission_id.replace("[]", f"[{array_index}]")

    def list_jobs(
        self, run_command: RunCommand, user_name: str, submission_ids: Collection[str] = ()
    ) -> list[BatchJobStatus]:
        # A job that ends between qselect and qstat makes qstat fail.
        for _ in range(_MAX_LIST_RETRIES):
            try:
                return self._query_jobs(run_command, user_name)
            except SchedulerError as error:
                if not _JOB_ENDED_ERROR_PATTERN.search(str(error)):
                    raise
        return self._query_jobs(run_command, user_name)

    def _query_jobs(self, run_command: RunCommand, user_name: str) -> list[BatchJobStatus]:
        # qstat -u is not used, because it prints a table that truncates job names.
        destination = ["-q", f"@{self.server}"] if self.server else []
        job_ids = run_command(["qselect", "-u", user_name, *destination]).split()
        if not job_ids:
            return []
        submission_ids = dict.fromkeys(map(_get_submission_id, job_ids))
        return self._parse_qstat_output(run_command(["qstat", "-f", "-t", *submission_ids]))

    def _parse_qstat_output(self, output: str) -> list[BatchJobStatus]:
        """Parse the output of `qstat -f -t`, skipping each array's parent record, `ID[]`."""
        statuses = []
        held_array_ids = set()
        for record in output.replace("\n\t", "").split("Job Id: ")[1:]:
            if (job_id := re.match(_JOB_ID_PATTERN, record)) is None:
                continue
            pairs = re.findall(r"^ +(\S+) = (.*)", record, re.M)
            attributes = {key.lower(): value for key, value in pairs}
            code = attributes.get("job_state", "")
            submission_id = _get_submission_id(job_id[0])
            if job_id["index"] == "":
                if code == "H":
                    held_array_ids.add(submission_id)
                continue
            if code == "Q" and submission_id in held_array_ids:
                code = "H"  # PBS Pro shows a hold only in the parent record
            has_ended = code in self.terminal_state_codes
            if has_ended:
                state, reason = self._find_end_cause(attributes)
            else:
                state = _LIVE_STATES.get(code, BatchJobState.PENDING)
                reason = attributes.get("comment") or _STATE_DESCRIPTIONS.get(code, "")
            status = BatchJobStatus(
                name=attributes.get("job_name", ""),
                submission_id=submission_id,
                array_index=int(job_id["index"] or 0),
                state=state,
                native_state=f"{code} ({reason})" if reason else code,
                walltime_seconds=parse_clock_duration(attributes.get("resource_list.walltime")),
            )
            # A job that is held has usually failed to start many times, and shows why.
            run_count = int(attributes.get(self.run_count_attribute, 0))
            is_requeued = run_count > 1 if has_ended else code == "Q" and run_count > 0
            statuses.append(status.mark_requeued() if is_requeued else status)
        return statuses

    def _find_end_cause(self, attributes: dict[str, str]) -> tuple[BatchJobState, str]:
        """Return the state of a job that has ended, and the reason to show."""
        exit_status, comment = attributes.get("exit_status", ""), attributes.get("comment", "")
        if exit_status in self.causes_by_exit_status:
            return self.causes_by_exit_status[exit_status]
        reason = f"exit status {exit_status}" if exit_status else comment
        # Some servers report only the terminating signal, as exit status 271, like qdel.
        limit_seconds = parse_clock_duration(attributes.get("resource_list.walltime"))
        used_seconds = parse_clock_duration(attributes.get("resources_used.walltime"))
        if limit_seconds and used_seconds and limit_seconds <= used_seconds:
            return BatchJobState.TIMED_OUT, reason
        if match := re.search(r"\bterminated(?: by (\S+?)@\S+)?$", comment):
            if match[1] == "Scheduler":
                return BatchJobState.PREEMPTED, "preempted"
            return BatchJobState.CANCELLED, match[0]
        return BatchJobState.ENDED, reason


def _get_submission_id(job_id: str) -> str:
    """Return "7[].server" for the array element "7[2].server", and any other ID unchanged."""
    return re.sub(r"\[[0-9]+\]", "[]", job_id)


class TorqueDialect(_PbsDialect):
    """The commands, directives and output formats of the Torque scheduler."""

    display_name = "Torque"
    array_index_variable = "PBS_ARRAYID"
    server_version_pattern = r"[2-7]\."
    max_array_size_attribute = "max_job_array_size"
    run_count_attribute = "start_count"
    terminal_state_codes = ("C",)
    causes_by_exit_status = frozendict(
        {
            "-4": (BatchJobState.NODE_FAILED, "its host restarted"),
            "-10": (BatchJobState.LIMIT_EXCEEDED, "it exceeded its memory limit"),
            "-11": (BatchJobState.TIMED_OUT, "exit status -11"),
            "-12": (BatchJobState.LIMIT_EXCEEDED, "it exceeded its CPU time limit"),
        }
    )

    def _merge_resources(
        self, submission: SubmissionSpec, directives: list[Directive]
    ) -> list[Directive]:
        return merge_nodes_request(submission, directives)

    def _build_array_and_dependency_options(
        self, submission: SubmissionSpec
    ) -> dict[str, str | None]:
        after_id = submission.after_batch_job_id
        dependency_type = "afteranyarray" if "[]" in (after_id or "") else "afterany"
        return {
            "-t ": submission.array_range,
            "-W depend=": after_id and f"{dependency_type}:{after_id}",
        }

    def build_allocation_lines(self, submission: SubmissionSpec) -> list[str]:
        # MPI starts a rank for each line of PBS_NODEFILE, which has one for each CPU.
        divisor = submission.host_file_divisor
        if divisor == 1:
            return []
        count = submission.cpu_count // divisor
        return [
            f'awk "NR % {divisor} == 1" "$PBS_NODEFILE" >"$gridtui_job.hosts"',
            f'export PBS_NODEFILE="$gridtui_job.hosts" PBS_NP={count}',
            *([f"export PBS_NUM_PPN={count}"] if submission.group_size > 1 else []),
        ]


class PbsProDialect(_PbsDialect):
    """The commands, directives and output formats of the PBS Pro and OpenPBS schedulers."""

    display_name = "PBS Pro"
    array_index_variable = "PBS_ARRAY_INDEX"
    server_version_pattern = r"PBSPro|[0-9]{2,}\."
    max_array_size_attribute = "max_array_size"
    run_count_attribute = "run_count"
    terminal_state_codes = ("F", "X")
    causes_by_exit_status = frozendict(
        {
            **dict.fromkeys(["-4", "-14", "-20"], (BatchJobState.NODE_FAILED, "a host failed")),
            **dict.fromkeys(["-24", "-25"], (BatchJobState.LIMIT_EXCEEDED, "it exceeded its CPUs")),
            **dict.fromkeys(
                ["-26", "-27"], (BatchJobState.LIMIT_EXCEEDED, "it exceeded its memory limit")
            ),
            "-28": (BatchJobState.LIMIT_EXCEEDED, "it exceeded its CPU time limit"),
            "-29": (BatchJobState.TIMED_OUT, "exit status -29"),
        }
    )

    def _merge_resources(
        self, submission: SubmissionSpec, directives: list[Directive]
    ) -> list[Directive]:
        return merge_select_request(submission, directives)

    def _build_array_and_dependency_options(
        self, submission: SubmissionSpec
    ) -> dict[str, str | None]:
        after_id = submission.after_batch_job_id
        return {
            "-J ": submission.array_range,
            "-W depend=": after_id and f"afterany:{after_id}",
            # PBS Pro rejects an array that is not rerunnable. A runner that is rerun does nothing.
            "-r ": "y" if submission.is_array else None,
        }

    def build_allocation_lines(self, submission: SubmissionSpec) -> list[str]:
        return []  # the chunk's ompthreads sets NCPUS, and its mpiprocs fills PBS_NODEFILE

    def query_accounting(self, run_command: RunCommand, submission_id: str) -> list[BatchJobStatus]:
        return self._parse_qstat_output(run_command(["qstat", "-x", "-f", "-t", submission_id]))
