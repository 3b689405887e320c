"""The dialect of the Slurm scheduler.

Clusters number their jobs independently. An ID is therefore `NUMBER;CLUSTER`, as sbatch prints it,
unless the job is on the local cluster or on the only one that its queue names.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from gridtui.batch.dialect import (
    BatchJobState,
    BatchJobStatus,
    RunCommand,
    SchedulerDialect,
    SubmissionSpec,
)
from gridtui.batch.directives import (
    Directive,
    build_directives,
    find_value,
    merge_directives,
    parse_clock_duration,
    split_options,
)
from gridtui.config.schema import QueueConfig

_STATES_BY_NATIVE_STATE = {
    **dict.fromkeys(["RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT"], BatchJobState.RUNNING),
    **dict.fromkeys(["SUSPENDED", "STOPPED"], BatchJobState.SUSPENDED),
    **dict.fromkeys(["COMPLETED", "FAILED", "DEADLINE"], BatchJobState.ENDED),
    **dict.fromkeys(["NODE_FAIL", "BOOT_FAIL"], BatchJobState.NODE_FAILED),
    "CANCELLED": BatchJobState.CANCELLED,
    "TIMEOUT": BatchJobState.TIMED_OUT,
    "OUT_OF_MEMORY": BatchJobState.LIMIT_EXCEEDED,
    "PREEMPTED": BatchJobState.PREEMPTED,
    "REQUEUED": BatchJobState.REQUEUED,
}
_LONG_OPTIONS_BY_SHORT_OPTION = {
    "-A": "--account",
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-w": "--nodelist",
}
_LONG_OPTIONS = (*_LONG_OPTIONS_BY_SHORT_OPTION.values(), "--reservation", "--gres", "--mem")
_EQUIVALENT_PREFIXES = {
    **dict.fromkeys(["--mem-per-cpu=", "--mem-per-gpu="], "--mem="),
    **dict.fromkeys(
        ["--gpus=", "--gpus-per-node=", "--gpus-per-task=", "--gpus-per-socket="], "--gres="
    ),
    "--cpus-per-gpu=": "--cpus-per-task=",
    "--ntasks-per-node=": "--nodes=",
    "--requeue": "--no-requeue",
}
_DEFAULT_OPTIONS = {"--cpus-per-task=": 1, "--no-requeue": True, "--output=": "/dev/null"}
_PERMANENT_REASON_PATTERN = re.compile(
    "NeverSatisfied|BadConstraints|^Invalid|^Partition(Config|NodeLimit|TimeLimit)|PerJob|launch.failed"
)
LISTED_FIELD_WIDTHS = {
    "Cluster": 64,
    "ArrayJobID": 12,
    "ArrayTaskID": 12,
    "State": 20,
    "RestartCnt": 8,
    "PreemptTime": 24,
    "TimeLimit": 20,
    "Reason": 120,
    "Name": 160,
}
"""The columns of squeue. Its --Format takes no delimiter in older versions, such as 17.11."""


@dataclass(frozen=True)
class SlurmDialect(SchedulerDialect):
    """The commands, directives and output formats of the Slurm scheduler."""

    clusters: str = ""
    """The value of --clusters: one name, several, or "all". Empty for the local cluster."""

    display_name = "Slurm"
    directive_prefix = "#SBATCH"
    submit_command = ("sbatch", "--parsable")
    cancel_program = "scancel"
    list_program = "squeue"
    array_index_variable = "SLURM_ARRAY_TASK_ID"
    host_variable = "SLURMD_NODENAME"
    # SLURM_TASKS_PER_NODE is "2(x3),1" for three hosts with two ranks and one with one.
    rank_hosts_command = r"""scontrol show hostnames | awk '
  BEGIN { split(ENVIRON["SLURM_TASKS_PER_NODE"], runs, ",") }
  --remaining <= 0 { split(runs[++run], fields, /[(]x/); remaining = fields[2] + 0 }
  { print $1, fields[1] }'"""
    transient_error_pattern = (
        "timed out|Unable to contact|temporarily|Zero Bytes|Communication connection failure"
        "|standby mode|Problem talking to (the )?database"
    )
    queue_limit_pattern = "(Max|Grp)SubmitJob"

    def bind_queue(self, queue: QueueConfig, environ: Mapping[str, str]) -> Self:
        clusters = find_value(self.parse_directives(queue.directives), "--clusters=")
        inherited = environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS", "")
        return replace(self, clusters=clusters or inherited)

    def list_overridden_variables(self, queue: QueueConfig) -> list[str]:
        directives = [*self.parse_directives(queue.directives), *_build_queue_directives(queue)]
        return [f"SBATCH_{directive.prefix.strip('-=').upper()}" for directive in directives]

    def is_available(self, run_command: RunCommand) -> bool:
        return " is UP" in run_command(["scontrol", "ping"])

    def query_max_array_size(self, run_command: RunCommand) -> int | None:
        # MaxArraySize bounds the index, which starts at 0 here. A size of 0 disables arrays.
        config = "".join(
            run_command(["scontrol", *_build_cluster_options(cluster), "show", "config"])
            for cluster in self.clusters.split(",")
        )
        limits = re.findall(r"(?:^MaxArraySize *= |\bmax_array_tasks=)([0-9]+)", config, re.M)
        return max(1, min(map(int, limits))) if limits else None

    def parse_directives(self, lines: Iterable[str]) -> list[Directive]:
        return [_parse_option(option, argument) for option, argument in split_options(lines)]

    def find_directive_walltime(self, queue: QueueConfig) -> int | None:
        return _parse_time(find_value(self.parse_directives(queue.directives), "--time=") or "")

    def build_directives(
        self, submission: SubmissionSpec, queue: QueueConfig, shell: str
    ) -> list[Directive]:
        queue_directives = self.parse_directives(queue.directives)
        can_span_hosts, has_tasks = submission.can_span_hosts, submission.task_count > 1
        defaults = {"--nodes=": None if can_span_hosts else 1, "--ntasks=": 1} | _DEFAULT_OPTIONS
        after_id = submission.after_batch_job_id
        options = {
            "--job-name=": submission.name,
            "--array=": submission.array_range,
            "--nodes=": 1 if has_tasks and not can_span_hosts else None,
            "--ntasks=": has_tasks and submission.task_count,
            "--cpus-per-task=": submission.cpus_per_task,
            "--time=": submission.formatted_walltime,
            "--mem=": not can_span_hosts and submission.divide_memory(1, "M"),
            "--mem-per-cpu=": can_span_hosts
            and submission.divide_memory(submission.cpu_count, "M"),
            "--gres=": submission.gpu_count and _build_gres(submission.gpu_count, queue_directives),
            "--nodelist=": submission.host,
            "--dependency=": after_id and f"afterany:{after_id}",
        }
        job_directives = [*build_directives(options), *_build_queue_directives(queue)]
        return merge_directives(
            build_directives(defaults), queue_directives, job_directives, _EQUIVALENT_PREFIXES
        )

    def build_allocation_lines(self, submission: SubmissionSpec) -> list[str]:
        # srun would otherwise inherit an --export=NONE, and in Slurm 22.05 not --cpus-per-task.
        lines = ['export SLURM_EXPORT_ENV=ALL SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"']
        group_size, cpu_count = submission.group_size, submission.cpus_per_task
        if group_size > 1:
            # A step takes all of the job's CPUs, memory and devices, unless it is given a share.
            lines += [
                "export SLURM_EXACT=1 SLURM_NTASKS=1 SLURM_NPROCS=1 SLURM_TASKS_PER_NODE=1",
                f"export SLURM_CPUS_ON_NODE={cpu_count} SLURM_JOB_CPUS_PER_NODE={cpu_count}",
                '[ "$SLURM_MEM_PER_CPU$SLURM_MEM_PER_GPU" ] ||',
                f"  export SLURM_MEM_PER_NODE=$((${{SLURM_MEM_PER_NODE:-0}} / {group_size}))",
            ]
            if submission.gpu_count:
                lines.append(f"export SLURM_GRES=gpu:{submission.gpu_count // group_size}")
        return lines

    def submit_script(self, run_command: RunCommand, script_path: str) -> str:
        options = _build_cluster_options(self.clusters)
        return run_command([*self.submit_command, *options, script_path])

    def parse_submission_id(self, output: str) -> str | None:
        match = re.search(r"^([0-9]+)(?:;(\S+))?$", output, re.M)
        return self._format_id(match[1], match[2]) if match else None

    def _format_id(self, number: str, cluster: str | None) -> str:
        return f"{number};{cluster}" if cluster and cluster != self.clusters else number

    def _parse_id(self, batch_job_id: str) -> tuple[str, str]:
        """Return the ID that Slurm's commands take, and the value of their --clusters."""
        native_id, _, cluster = batch_job_id.partition(";")
        return native_id, cluster or self.clusters

    def format_array_element_id(self, submission_id: str, array_index: int) -> str:
        number, separator, cluster = submission_id.partition(";")
        return f"{number}_{array_index}{separator}{cluster}"

    def build_attach_command(self, batch_job_id: str, host: str) -> list[str]:
        native_id, cluster = self._parse_id(batch_job_id)
        options = shlex.join(_build_cluster_options(cluster))
        # srun takes the number of an array element, and not the ID of its array with an index.
        script = (
            f'number=$(squeue {options} --noheader --format=%A --jobs="$0" | tail -n 1); '
            f'exec srun {options} --jobid="$number" --overlap --unbuffered --quiet --mpi=none '
            '--nodes=1 --ntasks=1 "$@"'
        )
        return ["/bin/sh", "-c", script, native_id, f"--nodelist={host}"]

    def build_cancel_commands(self, batch_job_ids: Iterable[str]) -> list[list[str]]:
        ids_by_cluster: dict[str, list[str]] = {}
        for native_id, cluster in map(self._parse_id, batch_job_ids):
            # Without one cluster, the number could also be that of an unrelated job.
            if "," not in cluster and cluster != "all":
                ids_by_cluster.setdefault(cluster, []).append(native_id)
        return [
            [self.cancel_program, *_build_cluster_options(cluster), *native_ids]
            for cluster, native_ids in ids_by_cluster.items()
        ]

    def list_jobs(
        self, run_command: RunCommand, user_name: str, submission_ids: Collection[str] = ()
    ) -> list[BatchJobStatus]:
        columns = ",".join(f"{name}:{width}" for name, width in LISTED_FIELD_WIDTHS.items())
        options = ["--noheader", "--all", "--array", "--states=all", f"--user={user_name}"]
        options.append(f"--Format={columns}")
        queried = {cluster for _, cluster in map(self._parse_id, submission_ids)}
        statuses = []
        for clusters in sorted(queried.difference(self.clusters.split(",")) | {self.clusters}):
            output = run_command(["squeue", *_build_cluster_options(clusters), *options])
            for row in map(_parse_listed_row, output.splitlines()):
                if row["State"]:
                    job_id = self._format_id(row["ArrayJobID"], clusters and row["Cluster"])
                    statuses.append(_build_listed_status(job_id, row))
        return statuses

    def query_accounting(self, run_command: RunCommand, submission_id: str) -> list[BatchJobStatus]:
        number, cluster = self._parse_id(submission_id)
        options = ["--noheader", "--parsable2", "--allocations", "--duplicates", f"--jobs={number}"]
        options += ["--format=JobID,State,JobName", *_build_cluster_options(cluster)]
        output = run_command(["sacct", *options])
        rows = re.findall(r"^[0-9]+(?:_([0-9]+))?\|(\w+)[^|]*\|(.*)", output, re.M)
        return [_build_status(submission_id, index, state, name) for index, state, name in rows]


def _build_cluster_options(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def _build_queue_directives(queue: QueueConfig) -> list[Directive]:
    return build_directives({"--partition=": queue.partition, "--account=": queue.account})


def _parse_option(option: str, argument: str) -> Directive:
    """Return one option of sbatch. A short or abbreviated one that matters gets its long name."""
    if option[:2] in _LONG_OPTIONS_BY_SHORT_OPTION:
        name, value = _LONG_OPTIONS_BY_SHORT_OPTION[option[:2]], option[2:]
    elif option.startswith("--"):
        name, _, value = option.partition("=")
        if len(matches := [known for known in _LONG_OPTIONS if known.startswith(name)]) == 1:
            name = matches[0]
    else:
        return Directive(f"{option} " if argument else option, argument)
    value = f"{value} {argument}".strip()
    return Directive(f"{name}=" if value or "=" in option else name, value)


def _build_gres(gpu_count: int, queue_directives: list[Directive]) -> str:
    """Return a --gres for `gpu_count` devices, with the queue's GPU type and other resources."""
    requests = (find_value(queue_directives, "--gres=") or "").split(",")
    others = [item for item in requests if item and item.partition(":")[0] != "gpu"]
    requests += [f"gpu:{value}" for prefix, value in queue_directives if prefix[:6] == "--gpus"]
    match = re.search(r"^gpu(:(?![0-9]+$)[^:\n]+)", "\n".join(requests), re.M)
    return ",".join([f"gpu{match[1] if match else ''}:{gpu_count}", *others])


def _parse_time(text: str) -> int | None:
    """Return the seconds in MINUTES, [HOURS:]MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]."""
    if match := re.fullmatch(r"([0-9]{1,9})-([0-9:]+)", text):
        clock = match[2] + ":0" * (2 - match[2].count(":"))
        return int(match[1]) * 86400 + (parse_clock_duration(clock) or 0) or None
    return parse_clock_duration(text if ":" in text else f"{text}:0")


def _build_status(job_id: str, index: str, state: str, name: str) -> BatchJobStatus:
    return BatchJobStatus(
        name=name,
        submission_id=job_id,
        array_index=int(index) if index.isdigit() else 0,
        state=_STATES_BY_NATIVE_STATE.get(state, BatchJobState.PENDING),
        native_state=state,
    )


def _parse_listed_row(line: str) -> dict[str, str]:
    """Return the value in each column of a `line` of squeue, or "" for those that it lacks."""
    row = {}
    for name, width in LISTED_FIELD_WIDTHS.items():
        row[name], line = line[:width].strip(), line[width:]
    return row


def _build_listed_status(job_id: str, row: dict[str, str]) -> BatchJobStatus:
    """Return the status in one `row` of squeue, as `_parse_listed_row` returns it."""
    status = _build_status(job_id, row["ArrayTaskID"], row["State"], row["Name"])
    status = status._replace(walltime_seconds=_parse_time(row["TimeLimit"]))
    if row["Reason"] not in ("", "None"):
        status = status._replace(native_state=f"{row['State']} ({row['Reason']})")
    if _PERMANENT_REASON_PATTERN.search(row["Reason"]):
        status = status._replace(needs_intervention=True)
    # A job that exits in the grace time of its preemption is listed with its own result.
    if status.state is BatchJobState.ENDED and row["PreemptTime"][:1].isdigit():
        return status._replace(state=BatchJobState.PREEMPTED, native_state="PREEMPTED")
    return status if row["RestartCnt"] == "0" else status.mark_requeued()
