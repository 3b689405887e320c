"""Random fault injection under a stream of jobs.

    python -m tests.stress.chaos [SEED [SUBJOB_COUNT FAULT_COUNT]]

The seed determines the jobs and the faults, but not their relative timing.
"""

import shutil
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gridtui.errors import GridtuiError
from tests.stress.chaos_cluster import ChaosCluster, open_cluster
from tests.stress.chaos_faults import FaultInjector
from tests.stress.chaos_workload import ChaosWorkload
from tests.stress.run_record import RunRecord
from tests.support.polling import wait_until

# The size of a run from the command line.
MIN_SUBJOB_COUNT = 10_000
MIN_FAULT_COUNT = 1000
MAX_STALL_SECONDS = 45
_MAX_IDLE_ROUNDS = 3
_PROGRESS_TIMEOUT_SECONDS = 60


class ChaosRun:
    """Submits jobs and injects faults concurrently, and fills a `RunRecord`."""

    def __init__(self, cluster: ChaosCluster, seed: int, *, is_full_run: bool):
        self._cluster = cluster
        self._is_full_run = is_full_run
        max_stall_seconds = MAX_STALL_SECONDS if is_full_run else 2
        self.record = RunRecord()
        self.workload = ChaosWorkload(cluster, self.record, seed)
        self._injector = FaultInjector(cluster, self.record, seed, max_stall_seconds)
        self.fault_counts = Counter()
        self._submit_counts = deque(maxlen=_MAX_IDLE_ROUNDS)

    def run(self, min_subjob_count, min_fault_count):
        """Inject faults until both minimum counts are reached, then collect the results."""
        self._cluster.cli_env.run_cli("engine", "start")
        finished = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            submitter = pool.submit(self.workload.submit_until, finished.is_set)
            try:
                while (
                    self.fault_counts.total() < min_fault_count
                    or len(self.record.acknowledged_names) < min_subjob_count
                ):
                    assert not submitter.done(), submitter.result()
                    self._inject_each_fault()
                    if not self._is_making_progress():
                        self.record.has_stalled = True
                        break
            finally:
                finished.set()
                self._injector.recover_all()
        submitter.result()
        self._collect_results()

    def _inject_each_fault(self):
        for fault, delay_seconds in self._injector.shuffle_faults():
            time.sleep(delay_seconds)
            if not self._is_full_run:
                self._injector.recover_all()
            with suppress(GridtuiError):
                self.fault_counts[fault.__name__] += bool(fault())

    def _is_making_progress(self):
        """Return False if no job is accepted even while faults are suspended.

        The subjobs of a killed batch job end after one engine has waited `result_wait` for their
        results, and the faults restart the engine more often than that.
        """
        record = self.record
        submit_count = len(record.acknowledged_names)
        self._submit_counts.append(submit_count)
        if self._submit_counts.count(submit_count) < _MAX_IDLE_ROUNDS:
            return True
        self._injector.recover_all()
        with suppress(AssertionError):
            return wait_until(
                lambda: len(record.acknowledged_names) > submit_count,
                timeout=_PROGRESS_TIMEOUT_SECONDS,
            )
        return False

    def _collect_results(self):
        cluster, cli_env = self._cluster, self._cluster.cli_env
        cluster.wait_for_engine()
        with suppress(AssertionError):
            wait_until(lambda: not cli_env.client.list_jobs(history=0), timeout=90)
        self.workload.collect_results()
        if cluster.slurm:
            with suppress(AssertionError):
                wait_until(lambda: not cluster.slurm.list_active_jobs(), timeout=40)
            self.record.leaked_commands += cluster.slurm.list_active_jobs()
        cli_env.run_cli("engine", "stop")
        with suppress(AssertionError):
            wait_until(lambda: not cli_env.list_process_ids(), timeout=40)
        self.record.leaked_commands += [
            Path(f"/proc/{pid}/cmdline").read_text() for pid in cli_env.list_process_ids()
        ]
        runner_logs = cluster.disks.resolve_path(cluster.runners_directory).glob("*/log")
        logs = (
            path.read_text() for path in [cli_env.client.state_directory.log_path, *runner_logs]
        )
        self.record.tracebacks = [
            log[log.index("Traceback") :] for log in logs if "Traceback" in log
        ]


def run_chaos(
    directory: Path,
    seed: int,
    min_subjob_count: int,
    min_fault_count: int,
    *,
    is_full_run=False,
) -> ChaosRun:
    """Set up a cluster under `directory`, and return the completed run.

    Only a full run has a Slurm, long stalls, and faults that overlap.
    """
    with open_cluster(directory, has_slurm=is_full_run) as cluster:
        chaos = ChaosRun(cluster, seed, is_full_run=is_full_run)
        try:
            chaos.run(min_subjob_count, min_fault_count)
        finally:
            cluster.save_disks()
    return chaos


def main(seed=1, min_subjob_count=MIN_SUBJOB_COUNT, min_fault_count=MIN_FAULT_COUNT):
    directory = Path(tempfile.mkdtemp(prefix="chaos"))
    print(f"The run's files are in {directory}, which is deleted if it passes.", flush=True)
    chaos = run_chaos(directory, seed, min_subjob_count, min_fault_count, is_full_run=True)
    results = chaos.record.results.values()
    print(f"{chaos.fault_counts.total()} faults: {dict(chaos.fault_counts)}")
    print(f"Submitted: {dict(chaos.workload.subjob_counts_by_kind)}")
    print(f"{len(results):,} subjobs: {dict(Counter(result.state for result in results))}")
    if violations := chaos.record.list_violations():
        sys.exit("\n".join(violations))
    print("No invariant was violated.")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
