"""The jobs of a chaos run, and the collection of their results."""

import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gridtui.errors import GridtuiError
from tests.stress.chaos_cluster import BATCH_QUEUE_NAME, NODE_TRANSPORTS, ChaosCluster
from tests.stress.run_record import RunRecord, SubjobResult

SUBJOBS_PER_JOB = 100
MAX_ACTIVE_JOBS = 4
PAYLOAD_BYTES = 700_000
PASSIVE_CLI_PREFIX = (sys.executable, "-P", str(Path(__file__).with_name("passive_cli.py")))

# The info of a subjob is its exit status, its duration in seconds, how many bytes of the payload it
# returns, and the resource that it holds.
SUBJOB_SCRIPT = """\
log=${0%/*}/runs
echo "begin $UGPSM_DATAID" >>"$log"
set -- $UGPSM_DATAINFO
[ -z "$4" ] || { exec 9>>"${0%/*}/$4"; flock -n 9 || echo "conflict $UGPSM_DATAID" >>"$log"; }
[ $2 = 0 ] || sleep $2
[ $3 = 0 ] || { echo $UGPSM_DATAID; tail -c $3 payload; } >result
echo "end $UGPSM_DATAID" >>"$log"
exit $1"""
# The arguments are the number of the first task, and then the exit status of each.
ARRAY_TASK_SCRIPT = """\
export UGPSM_DATAID=D$(($1 + GRIDTUI_INDEX))
shift $((1 + GRIDTUI_INDEX))
UGPSM_DATAINFO="$1 0 0" exec "${0%/*}/subjob"
"""


class ChaosWorkload:
    """Keeps a few jobs active, and writes what it submitted and what resulted to `record`."""

    def __init__(self, cluster: ChaosCluster, record: RunRecord, seed: int):
        self._cluster = cluster
        self._cli_env = cli_env = cluster.cli_env
        self._record = record
        self._random = random.Random(seed)
        self._script_path = cli_env.work_directory / cli_env.write_script("subjob", SUBJOB_SCRIPT)
        self._task_path = cli_env.work_directory / cli_env.write_script("task", ARRAY_TASK_SCRIPT)
        self._payload = self._random.randbytes(PAYLOAD_BYTES)
        cli_env.write_file("payload", self._payload)
        self._result_sizes = {}
        transfer_options = ["--send=payload", "--fetch=result"]
        output_directory = cli_env.work_directory / "gridtui-$job"
        self._options_by_kind = {
            "short": [],
            "long": [],
            # A limit that is never reached still changes how subjobs are prefetched.
            "array": [
                f"--nodes={','.join(NODE_TRANSPORTS)}",
                f"--max-failures={2 * SUBJOBS_PER_JOB}",
            ],
            "transfer": transfer_options,
            "mount": [
                f"--dir={cluster.hung_mount.directory}",
                f"--out={output_directory}/$name.out",
                f"--rep={output_directory}/$name.rep",
            ],
        }
        if cluster.slurm:
            batch_options = [f"--queue={BATCH_QUEUE_NAME}"]
            self._options_by_kind["batch"] = batch_options
            self._options_by_kind["batch transfer"] = batch_options + transfer_options
        self._next_kinds = []
        self.subjob_counts_by_kind = Counter()

    def submit_until(self, is_finished):
        """Submit a job whenever fewer than MAX_ACTIVE_JOBS are active, until `is_finished()`."""
        while not is_finished():
            with suppress(GridtuiError):
                if len(self._cli_env.client.list_jobs(history=0)) < MAX_ACTIVE_JOBS:
                    self._submit_job()
            time.sleep(0.1)

    def _submit_job(self):
        generator, statuses = self._random, self._record.expected_statuses
        if not self._next_kinds:
            self._next_kinds = generator.sample(
                [*self._options_by_kind], len(self._options_by_kind)
            )
        kind = self._next_kinds[-1]
        lines = {}
        for _ in range(SUBJOBS_PER_JOB):
            name = f"D{len(statuses)}"
            statuses[name] = generator.choice([0, 0, 0, 3, 7])
            # Short subjobs are prefetched, which is a separate code path.
            seconds = 0 if kind == "short" else generator.choice([0, 0.02, 0.1, 0.4])
            resource = generator.choice(["r1", "r2", *[""] * 8]) if kind == "long" else ""
            size = generator.choice([PAYLOAD_BYTES, *[1000] * 9]) if "transfer" in kind else 0
            self._result_sizes[name] = size
            lines[name] = f"{name},,{resource},*;{statuses[name]} {seconds} {size} {resource}"
        result = self._cli_env.run_cli(
            *self._build_submit_arguments(kind, lines),
            command_prefix=PASSIVE_CLI_PREFIX,
            expected_exit_code=None,
        )
        assert result.returncode in (0, 4), result.stderr
        if result.returncode == 0:
            self._record.acknowledged_names |= lines.keys()
            self.subjob_counts_by_kind[self._next_kinds.pop()] += len(lines)

    def _build_submit_arguments(self, kind, lines):
        """Return the command line for a job of `kind`. `lines` has each subjob's placement line."""
        options = "--detach", *self._options_by_kind[kind]
        if kind == "array":
            first_name = next(iter(lines))
            statuses = map(self._record.expected_statuses.get, lines)
            command = self._task_path, first_name.removeprefix("D"), *statuses
            return "array", *options, f"--name={first_name}", f"--count={len(lines)}", *command
        placement = self._cli_env.write_placement(
            *lines.values(), f"*={','.join(NODE_TRANSPORTS)}", format_id="0102"
        )
        return "grid", *options, placement, "--", self._script_path

    def collect_results(self):
        """Record each subjob's state in the engine, its fetched file, and what it logged."""
        cli_env = self._cli_env
        for job in cli_env.client.list_jobs():
            for row in self._cluster.list_subjobs(job):
                has_times = row.started_at is not None and row.ended_at is not None
                self._record.results[row.name] = SubjobResult(
                    state=str(row.state),
                    exit_status=row.exit_status,
                    node_name=row.node_name,
                    reason=row.reason,
                    batch_job_id=row.batch_job_id,
                    duration_seconds=row.ended_at - row.started_at if has_times else 0,
                    has_expected_files=self._has_expected_files(job.id, row.name),
                )
        self._record.log_lines = cli_env.read_lines("runs")

    def _has_expected_files(self, job_id, name):
        if not (size := self._result_sizes[name]):
            return True
        paths = self._cli_env.work_directory.glob(f"gridtui-{job_id}/{name}/result")
        expected = f"{name}\n".encode() + self._payload[-size:]
        return [path.read_bytes() for path in paths] == [expected]
