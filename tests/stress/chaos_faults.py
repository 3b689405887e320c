"""The faults of a chaos run."""

import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial

from gridtui.core.operations.request import OperationRequest
from gridtui.errors import GridtuiError, InvalidInputError
from tests.stress.chaos_cluster import NODE_TRANSPORTS, ChaosCluster
from tests.stress.run_record import RunRecord
from tests.support.polling import wait_until
from tests.support.process_stats import read_stat_fields, signal_processes
from tests.support.system_shim import HOUR_SECONDS, YEAR_SECONDS

_BATCH_PROCESS_TIMEOUT_SECONDS = 1
_CLOCK_OFFSETS_SECONDS = (0, HOUR_SECONDS, -HOUR_SECONDS, YEAR_SECONDS, -YEAR_SECONDS)


class FaultInjector:
    """Injects faults into `cluster`. Each fault method returns a true value if it had an effect."""

    def __init__(self, cluster: ChaosCluster, record: RunRecord, seed, max_stall_seconds):
        self._cluster = cluster
        self._cli_env = cluster.cli_env
        self._record = record
        self._random = random.Random(f"faults {seed}")
        self._max_stall_seconds = max_stall_seconds
        self._recoveries = {}
        self._clock_offsets = {}
        self._exposed_names_by_node = {}
        self._faults = [
            *(self.kill_engine, self.kill_watchdog, self.stop_engine),
            *(self.kill_supervisor, self.kill_worker, self.kill_all_on_node),
            *(self.kill_connection, self.suspend_connection, self.hang_mount),
            *(self.fill_store_disk, self.fill_journal_disk, self.cancel_subjobs),
            *(self.step_host_clock, self.step_node_clock),
        ]
        if cluster.slurm:
            self._faults += [self.kill_batch_worker, self.kill_batch_job]
            self._faults += [self.hold_job, self.suspend_job]

    def shuffle_faults(self):
        """Return every fault method in random order, each with the seconds to wait before it."""
        faults = self._random.sample(self._faults, len(self._faults))
        return [(fault, self._random.uniform(0, 0.6)) for fault in faults]

    def recover_all(self):
        """Undo now every fault that is still in effect."""
        for key in list(self._recoveries):
            self._recover_now(key)

    def _recover_now(self, key):
        if timer := self._recoveries.pop(key, None):
            timer.cancel()
            timer.join()
            timer.function()

    def _schedule_recovery(self, key, max_delay_seconds, recover):
        """Call the idempotent `recover` after a random delay. It replaces the one for `key`."""
        if previous := self._recoveries.get(key):
            previous.cancel()
        timer = threading.Timer(self._random.uniform(0, max_delay_seconds), recover)
        self._recoveries[key] = timer
        timer.start()

    def _choose_max_stall_seconds(self):
        return self._random.choice([2] * 7 + [self._max_stall_seconds])

    def _sample_one(self, choices):
        """Return a list of one random item of `choices`, or [] if there are none."""
        # Always consume one random number, so that later faults depend only on the seed.
        index = int(self._random.random() * len(choices))
        return choices[index : index + 1]

    # The engine's host

    def kill_engine(self):
        return _kill_processes([self._cluster.wait_for_engine().pid])

    def kill_watchdog(self):
        return _kill_processes([self._cluster.wait_for_engine().watchdog_pid])

    def stop_engine(self):
        """Stop and start the engine as an operator would. No other fault uses `engine start`."""
        self._cluster.wait_for_engine()
        status = self._cli_env.client.stop_engine()
        self._cli_env.run_cli("engine", "start")
        return status

    # Runners

    def kill_supervisor(self):
        return self._kill_one_process("gridtui-runner")

    def kill_worker(self):
        return self._kill_one_process("gridtui-worker", "gridtui-reader")

    def _kill_one_process(self, *names):
        """Kill one process called one of `names` on a node, unless that would be a double fault.

        An exit status is lost with the last of gridtui's processes among a subjob's ancestors, so
        no subjob is exposed to two kills.
        """
        unfinished = self._list_unfinished_names_by_node()
        candidates = [
            process
            for process in self._cluster.list_runner_processes()
            if process.name in names and not process.batch_job_id
            if not unfinished[process.node_name]
            & self._exposed_names_by_node.get(process.node_name, set())
        ]
        for process in self._sample_one(candidates):
            _kill_processes([process.pid])
            node_name = process.node_name
            self._exposed_names_by_node[node_name] = self._list_unfinished_names_by_node()[
                node_name
            ]
        return candidates

    def _list_unfinished_names_by_node(self):
        rows = [row for row in self._cluster.list_unfinished_subjobs() if not row.batch_job_id]
        return {
            node: {row.name for row in rows if row.node_name == node} for node in NODE_TRANSPORTS
        }

    def kill_all_on_node(self):
        """Kill all of gridtui's processes on a node at once, which permits `lost` there."""
        node_name = self._random.choice(list(NODE_TRANSPORTS))
        # A result that is not yet in the store could still be lost, and would not be listed below.
        self._recover_now(self._cli_env.state_directory.path)
        pids = set()
        while new_pids := self._list_node_pids(node_name) - pids:
            signal_processes(new_pids, signal.SIGSTOP)
            pids |= new_pids
        try:
            names = self._list_unfinished_names_by_node()[node_name]
        finally:
            signal_processes(pids, signal.SIGKILL)
        self._exposed_names_by_node[node_name] = names
        self._record.orphans |= {(name, node_name) for name in names if pids}
        return pids

    def _list_node_pids(self, node_name):
        processes = self._cluster.list_runner_processes()
        return {p.pid for p in processes if p.node_name == node_name and not p.batch_job_id}

    def _sample_batch_process(self, *names):
        """Return one batch job's process called one of `names`. They are short-lived, so poll."""
        deadline = time.monotonic() + _BATCH_PROCESS_TIMEOUT_SECONDS
        while True:
            processes = self._cluster.list_runner_processes()
            candidates = [p for p in processes if p.batch_job_id and p.name in names]
            if candidates or time.monotonic() > deadline:
                return self._sample_one(candidates)
            time.sleep(0.1)

    def kill_batch_worker(self):
        return _kill_processes([p.pid for p in self._sample_batch_process("gridtui-worker")])

    def kill_batch_job(self):
        """Kill a batch job's supervisor or a process above it, which ends all of its processes."""
        processes = self._sample_batch_process("gridtui-batch", "gridtui-guard", "gridtui-runner")
        self._record.killed_batch_job_ids |= {process.batch_job_id for process in processes}
        return _kill_processes([process.pid for process in processes])

    # Connections, file systems and clocks

    def kill_connection(self):
        return _kill_processes(self._sample_one(self._cli_env.sshd.list_session_pids()))

    def suspend_connection(self):
        pids = self._sample_one(self._cli_env.sshd.list_session_pids())
        start_times = {pid: _read_start_time(pid) for pid in pids}
        signal_processes(pids, signal.SIGSTOP)
        recover = partial(_resume_processes, start_times)
        self._schedule_recovery(
            tuple(start_times.items()), self._choose_max_stall_seconds(), recover
        )
        return pids

    def hang_mount(self):
        mount = self._cluster.hung_mount
        mount.set_hung(True)
        recover = partial(mount.set_hung, False)
        self._schedule_recovery(mount.directory, self._choose_max_stall_seconds(), recover)
        return True

    def _fill_disk(self, directory):
        disks = self._cluster.disks
        disks.fill_disk(directory)
        self._schedule_recovery(directory, 1.5, partial(disks.free_disk, directory))
        return True

    def fill_store_disk(self):
        return self._fill_disk(self._cli_env.state_directory.path)

    def fill_journal_disk(self):
        return self._fill_disk(self._cluster.runners_directory)

    def _step_clock(self, shim):
        current_offset = self._clock_offsets.get(shim, 0)
        offset = self._random.choice([o for o in _CLOCK_OFFSETS_SECONDS if o != current_offset])
        self._clock_offsets[shim] = offset
        shim.set_clock_offset(offset)
        return True

    def step_host_clock(self):
        return self._step_clock(self._cluster.host_clock)

    def step_node_clock(self):
        return self._step_clock(self._cluster.node_clock)

    # Operators

    def cancel_subjobs(self):
        """Cancel a random active job, or every fourth of its unfinished subjobs."""
        is_whole_job = self._random.random() < 0.3
        is_immediate = self._random.random() < 0.5
        offset = int(self._random.random() < 0.5)
        jobs = self._sample_active_job()
        if not jobs:
            return False
        rows = self._cluster.list_subjobs(jobs[0])
        if not is_whole_job:
            rows = [row for row in rows if row.ended_at is None][offset::4]
        self._record.cancelled_names |= {row.name for row in rows}
        ids = (str(jobs[0].id),) if is_whole_job else tuple(row.id for row in rows)
        request = OperationRequest("cancel", ids, is_immediate=is_immediate)
        return rows and self._cli_env.client.run_operation(request)

    def hold_job(self):
        return self._pause_job("hold", "release")

    def suspend_job(self):
        return self._pause_job("suspend", "resume")

    def _pause_job(self, operation, inverse_operation):
        """Apply `operation` to a random active job, and `inverse_operation` a little later."""
        jobs = self._sample_active_job()
        if not jobs:
            return False
        target_ids = (str(jobs[0].id),)
        try:
            return self._cli_env.client.run_operation(OperationRequest(operation, target_ids))
        finally:
            undo = partial(self._try_undo, OperationRequest(inverse_operation, target_ids))
            self._schedule_recovery((operation, target_ids), 2, partial(wait_until, undo))

    def _try_undo(self, request):
        """Return whether `request` was applied, or has nothing to undo. A full disk rejects it."""
        with suppress(GridtuiError):
            with suppress(InvalidInputError):
                self._cli_env.client.run_operation(request)
            return True
        return False

    def _sample_active_job(self):
        list_jobs = partial(self._cli_env.client.list_jobs, history=0)
        return self._sample_one(self._cluster.call_engine(list_jobs))


def _kill_processes(pids):
    signal_processes(pids, signal.SIGKILL)
    return pids


def _read_start_time(pid):
    fields = read_stat_fields(pid)
    return fields[19] if fields else None


def _resume_processes(start_times):
    """Send SIGCONT to each pid whose start time is unchanged, so that a reused pid is skipped."""
    unchanged = [
        pid for pid, start in start_times.items() if start and _read_start_time(pid) == start
    ]
    signal_processes(unchanged, signal.SIGCONT)
