"""Replaces workers that die or block, and takes over those of a previous supervisor.

A worker writes each step to its own journal before it takes the step. Its replacement gets those
records, and the supervisor's copy of each request, and continues from there.
"""

import contextlib
import os
import re
import signal
import time
from math import inf
from typing import Dict, Optional, Set

from ..journal import JournalContent, read_journal
from ..journal_records import COMMAND_PROCESS_NAME, JournalEntry, RecordKind, StartRecord
from ..process import inspection
from ..process.exits import ProcessExit
from ..process.spawn import format_shortage, is_shortage_error, is_shortage_reason
from ..shared.filesystem import encode_utf8, format_path_error
from ..shared.protocol import (
    EMPTY_TRACE,
    AttemptPhase,
    AttemptProgress,
    AttemptsReturned,
    AttemptTrace,
    EndReason,
)
from ..worker import WORKER_PROCESS_NAME
from .worker_handle import AssignedAttempt, WorkerHandle
from .worker_messages import WorkerMessageHandler
from .worker_pool import WorkerPool

_CHECK_INTERVAL_SECONDS = 0.5
_IDLE_CHECK_COUNT = 20  # an idle worker is kept this long, so that the next job needs no fork
_SPLIT_CHECK_COUNT = 20  # a worker that stays blocked this long is replaced by one for each attempt
_MAX_CRASH_COUNT = 2
_DEADLOCK_FORK_DELAY_SECONDS = 1.0
_JOURNAL_NAME_PATTERN = re.compile(rb"worker-([0-9]+)\.journal")


class WorkerMonitor:
    """Checks the workers of a pool periodically, and handles their exits."""

    def __init__(self, pool: WorkerPool, worker_messages: WorkerMessageHandler) -> None:
        self._pool = pool
        self._worker_messages = worker_messages
        self._node = pool.node
        self._journal = pool.journal
        self._next_check_at = 0.0

    def take_over_workers(self) -> None:
        """Connect to the workers of the previous supervisor, and replace those that have exited."""
        pool = self._pool
        names = os.listdir(encode_utf8(self._node.runner_directory))
        matches = filter(None, map(_JOURNAL_NAME_PATTERN.fullmatch, names))
        worker_ids = {int(match.group(1)) for match in matches} | set(self._journal.worker_pids)
        # If two journals have an attempt, the later worker replaced the earlier.
        workers = [pool.create_worker(worker_id) for worker_id in sorted(worker_ids, reverse=True)]
        for worker in workers:
            worker.inherited_pid = self._journal.worker_pids.get(worker.id, 0)
            is_alive = worker.try_connect()
            content = read_journal(worker.journal_path)
            self._assign_entries(worker, content.entries)
            if content.damage_message and not is_alive and worker.inherited_pid:
                self._journal.record_damage(content.damage_message)
        # In a journal of version 1, the supervisor's own entries include the running attempts.
        own_entries = {
            attempt_id: entry
            for attempt_id, entry in self._journal.entries.items()
            if entry.start_record and not entry.result and attempt_id not in pool.attempts
        }
        if own_entries:
            worker = pool.create_worker()
            worker.recovered_entries = own_entries
            self._assign_entries(worker, own_entries)
        for worker in workers:
            if not worker.channel:
                self._replace_worker(worker)
        for attempt_id, entry in list(self._journal.entries.items()):
            if not entry.result and attempt_id not in pool.attempts:
                self._journal.drop_attempts([attempt_id])  # only its messages have survived
        self._fork_replacements()

    def _assign_entries(self, worker: WorkerHandle, entries: Dict[int, JournalEntry]) -> None:
        pool = self._pool
        for attempt_id, entry in list(entries.items()):
            own_entry = self._journal.entries.get(attempt_id)
            if attempt_id in pool.attempts or (own_entry and own_entry.result):
                continue
            pool.record_user_messages(entry.user_messages)
            if entry.result:
                pool.record_result(entry.result)
            elif entry.start_record:
                attempt = AssignedAttempt(worker, None, entry.start_record.slot_count)
                attempt.progress = _estimate_progress(attempt_id, entry)
                pool.assign_attempt(attempt_id, attempt)
                if entry.start_record.slot_index is not None:
                    pool.slot_table.set_index(attempt_id, entry.start_record.slot_index)

    def handle_child_exit(self, pid: int, process_exit: ProcessExit) -> None:
        """Replace the worker with `pid`, if there is one."""
        for worker in list(self._pool.workers.values()):
            if worker.process and worker.process.pid == pid:
                for attempt in worker.attempts.values():
                    attempt.crash_count += not process_exit.signal_number
                self._replace_worker(worker)
                self._fork_replacements()

    def handle_channel_closed(self, worker: WorkerHandle) -> None:
        """Handle the end of a worker's channel. A child's processes pass on only when it exits."""
        self._pool.stop_assigning(worker)
        if not worker.process:
            self._replace_worker(worker)
            self._fork_replacements()

    def check_workers(self) -> float:
        """Do the periodic check if it is due, and return the monotonic time of the next."""
        pool = self._pool
        is_due = time.monotonic() >= self._next_check_at
        if is_due:
            self._next_check_at = time.monotonic() + _CHECK_INTERVAL_SECONDS
        if is_due or not pool.outbox.transport:
            for worker in list(pool.workers.values()):
                if not worker.attempts:
                    worker.idle_check_count += 1
                    self._close_if_unused(worker)
                elif is_due and worker.is_killed:
                    self._replace_worker(worker)
                elif is_due and worker.channel:
                    self._check_active_worker(worker)
        if is_due:
            self._fork_replacements()
            self._resolve_fork_deadlock()
        return self._next_check_at if pool.workers else inf

    def _resolve_fork_deadlock(self) -> None:
        """If the workers themselves exhaust the process limit, kill one so that others can fork."""
        workers = [worker for worker in self._pool.workers.values() if worker.process]
        reasons_by_worker = [
            [
                attempt.progress.wait_reason
                for attempt in worker.attempts.values()
                if attempt.progress
            ]
            for worker in workers
            if worker.attempts
        ]
        reasons = [reason for reasons in reasons_by_worker for reason in reasons or [""]]
        if len(workers) > 1 and reasons and all(map(is_shortage_reason, reasons)):
            worker = min(reversed(workers), key=lambda worker: len(worker.attempts))
            assert worker.process
            worker.process.kill()
            self._pool.delay_forks(_DEADLOCK_FORK_DELAY_SECONDS, reasons[0])

    def _close_if_unused(self, worker: WorkerHandle) -> None:
        is_reusable = worker.job_id is not None and self._pool.outbox.transport
        is_expired = worker.idle_check_count >= _IDLE_CHECK_COUNT and not worker.has_cached_inputs
        if (is_expired or not is_reusable) and not self._journal.unwritten_lines:
            self._pool.close_worker(worker)
            self._pool.delete_worker_files(worker)

    def _check_active_worker(self, worker: WorkerHandle) -> None:
        """Report whether `worker` is blocked, and kill it if an attempt cannot wait for it."""
        pool = self._pool
        was_blocked = worker.is_blocked
        worker.is_blocked = worker.check_blocked()
        if worker.is_blocked != was_blocked:
            self._report_blocked_state(worker)
        if not worker.is_blocked:
            return
        if not was_blocked:
            pool.stop_assigning(worker)
            worker.reset_transfers()
            if pool.relay and worker.channel:
                pool.relay.detach_worker(worker.channel)
        is_shared = len(worker.attempts) > 1 and worker.stalled_check_count >= _SPLIT_CHECK_COUNT
        worker.attempt_ids_to_stop = self._list_attempts_to_stop(worker)
        if is_shared or worker.attempt_ids_to_stop:
            worker.kill()

    def report_blocked_workers(self) -> None:
        """Send the wait reasons of blocked attempts again, for a new connection."""
        for worker in self._pool.workers.values():
            if worker.is_blocked and worker.channel:
                self._report_blocked_state(worker)

    def _report_blocked_state(self, worker: WorkerHandle) -> None:
        """Send the progress of the attempts of `worker`, with the path at which it is blocked."""
        _, blocked_id, path = worker.read_activity()
        name = self._node.name
        reason = f"its gridtui-worker process on {name} does not respond"
        remedy = "Check for a stopped process or a hung file system, or cancel the subjob"
        if path:
            reason = f"{path} does not respond on {name}"
            remedy = "Check its file system, or cancel the subjob"
        reason = reason if worker.is_blocked else ""
        entries = read_journal(worker.journal_path).entries if worker.is_blocked else {}
        for attempt_id, attempt in worker.attempts.items():
            if attempt_id in entries and entries[attempt_id].start_record:
                # A worker delays its progress messages, so it may have blocked before the last.
                estimate = _estimate_progress(attempt_id, entries[attempt_id])
                if not attempt.progress or attempt.progress.phase != estimate.phase:
                    attempt.progress = estimate
            is_prefetched = attempt.pending and attempt.pending.start_request.is_prefetched
            if attempt.progress or not is_prefetched or (reason and attempt_id == blocked_id):
                self._pool.send_progress(attempt_id, reason, remedy)

    def _list_attempts_to_stop(self, worker: WorkerHandle) -> Set[int]:
        """Return the attempts of `worker` that are cancelled, or run past their time limit."""
        attempt_ids = {key for key, attempt in worker.attempts.items() if attempt.cancels}
        for attempt_id, entry in read_journal(worker.journal_path).entries.items():
            command = entry.processes.get(COMMAND_PROCESS_NAME)
            if command and entry.start_record and not entry.result:
                limit_seconds = entry.start_record.time_limit_seconds
                deadline = command.get_deadline(limit_seconds, entry.suspension)
                if command.pid not in entry.exits_by_pid and time.monotonic() > deadline:
                    attempt_ids.add(attempt_id)
        return attempt_ids

    def _replace_worker(self, worker: WorkerHandle) -> None:
        """Collect the results of the dead `worker`, and pass its other attempts on."""
        pool = self._pool
        while self._worker_messages.receive_messages(worker):
            pass
        content = read_journal(worker.journal_path)
        self._resolve_launches(worker, content)
        self._record_interrupted_start(worker, content)
        pool.close_worker(worker)
        worker.remove_input_cache()
        successor: Optional[WorkerHandle] = None
        for attempt_id in reversed(list(worker.attempts)):
            attempt = pool.unassign_attempt(attempt_id)
            entry = content.entries.get(attempt_id)
            if entry:
                pool.record_user_messages(entry.user_messages)
            if entry and entry.result:
                pool.record_result(entry.result)
            elif attempt.crash_count > _MAX_CRASH_COUNT:
                self._end_as_lost(attempt_id, attempt, self._format_crash())
            elif entry:
                if successor is None or worker.is_killed:
                    successor = self._create_successor(worker, attempt_id)
                if attempt.crash_count >= _MAX_CRASH_COUNT:
                    attempt.pending = None
                attempt.worker = successor
                pool.assign_attempt(attempt_id, attempt)
                successor.recovered_entries[attempt_id] = entry
            elif content.damage_message:
                self._end_as_lost(attempt_id, attempt, content.damage_message)
            else:
                self._requeue_attempt(attempt_id, attempt)
        if successor is None:
            pool.delete_worker_files(worker)

    def _create_successor(self, worker: WorkerHandle, attempt_id: int) -> WorkerHandle:
        """Return a new worker. If two could not stop the attempt, this one accesses no path."""
        successor = self._pool.create_worker()
        successor.predecessor = worker
        successor.was_forked_to_stop = attempt_id in worker.attempt_ids_to_stop
        successor.skips_files = successor.was_forked_to_stop and worker.was_forked_to_stop
        return successor

    def _requeue_attempt(self, attempt_id: int, attempt: AssignedAttempt) -> None:
        """Handle an attempt that its dead worker had not started."""
        pool = self._pool
        if attempt.cancels:
            pool.end_without_status(attempt_id, EndReason.CANCELLED, attempt.cancels[0].end_message)
        elif attempt.crash_count:
            pool.return_attempts(AttemptsReturned([attempt_id], self._format_crash()))
        elif attempt.is_revoked or not attempt.pending:
            pool.return_attempts(AttemptsReturned([attempt_id], ""))
        else:
            pool.queue.add_attempt(attempt.pending, is_first=True)

    def _format_crash(self) -> str:
        return f"The runner failed. See {self._node.runner_directory}/log"

    def _record_interrupted_start(self, worker: WorkerHandle, content: JournalContent) -> None:
        """If `worker` died while it created an attempt's files, have its successor remove them."""
        attempt_id = worker.read_activity().attempt_id
        attempt = worker.attempts.get(attempt_id)
        if attempt and attempt_id not in content.entries and not content.damage_message:
            path = worker.process.activity.read_temp_directory() if worker.process else ""
            is_own_path = os.path.basename(path) == self._journal.build_temp_name(attempt_id)
            record = StartRecord(
                boot_id=self._node.boot_id,
                slot_count=attempt.slot_count,
                cancel_wait_seconds=0.0,
                created_paths=[path] if is_own_path else [],
                trace=EMPTY_TRACE,
                monotonic_started_at=time.monotonic(),
            )
            content.apply_record(RecordKind.START, attempt_id, record)

    def _end_as_lost(self, attempt_id: int, attempt: AssignedAttempt, message: str) -> None:
        trace = AttemptTrace(*attempt.progress.trace) if attempt.progress else EMPTY_TRACE
        self._pool.end_without_status(attempt_id, EndReason.LOST, message, trace)

    def _resolve_launches(self, worker: WorkerHandle, content: JournalContent) -> None:
        """Complete the record of a launch during which `worker` died, if its outcome is certain."""
        reaper = self._pool.reaper
        is_parent = reaper.is_subreaper and inspection.read_process_info(os.getpid()) is not None
        parent_pids = {os.getpid(), worker.process.pid} if worker.process and is_parent else set()
        for attempt_id, entry in content.entries.items():
            for record in [record for record in entry.processes.values() if record.pid is None]:
                token = self._journal.build_token(attempt_id)
                other_pids = self._list_known_pids()
                process = reaper.find_launched_process(record, token, parent_pids, other_pids)
                if process and worker.is_killed and process.name == WORKER_PROCESS_NAME:
                    with contextlib.suppress(OSError):  # it is blocked in `exec`
                        os.kill(process.pid, signal.SIGKILL)
                    process = None
                if process or parent_pids:
                    record = record._replace(pid=process.pid if process else 0)
                    record = record._replace(max_uptime_seconds=inspection.get_uptime_seconds())
                    content.apply_record(RecordKind.PROCESS, attempt_id, record)

    def _list_known_pids(self) -> Set[int]:
        """Return the pids of all workers, and of the processes that their journals record."""
        pids = set(self._journal.worker_pids.values())
        for worker in self._pool.workers.values():
            entries = read_journal(worker.journal_path).entries or worker.recovered_entries
            for entry in entries.values():
                pids.update(record.pid or 0 for record in entry.processes.values())
        return pids

    def _fork_replacements(self) -> None:
        """Fork each worker that has no process yet. One that fails is retried at the next check."""
        pool = self._pool
        if pool.is_fork_delayed:
            return
        waiting_workers = [worker for worker in pool.workers.values() if not worker.channel]
        for worker in waiting_workers:
            try:
                pool.fork_worker(worker)
            except OSError as error:
                self._report_fork_error(worker, error)
                continue
            worker.is_blocked = False
            predecessor, worker.predecessor = worker.predecessor, None
            if predecessor and all(
                other.predecessor is not predecessor for other in waiting_workers
            ):
                pool.delete_worker_files(predecessor)

    def _report_fork_error(self, worker: WorkerHandle, error: OSError) -> None:
        if not worker.is_blocked:
            worker.is_blocked = True
            reason = format_path_error(worker.journal_path, error)
            if is_shortage_error(error):
                reason = format_shortage(self._node.name, error)
            for attempt_id in worker.attempts:
                self._pool.send_progress(attempt_id, reason)


def _estimate_progress(attempt_id: int, entry: JournalEntry) -> AttemptProgress:
    """Return the progress of a started attempt as far as its journal entry shows it."""
    assert entry.start_record
    command = entry.processes.get(COMMAND_PROCESS_NAME)
    pid = (command and command.pid) or 0
    phase = AttemptPhase.RUNNING if pid else AttemptPhase.PREPARING
    if pid in entry.exits_by_pid:
        phase = AttemptPhase.FINISHING
    trace = entry.start_record.trace._replace(pid=pid)
    return AttemptProgress(attempt_id, phase, trace, is_suspended=entry.suspension.is_active)
