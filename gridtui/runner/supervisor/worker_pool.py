"""Assigns attempts to workers, one for each job, and records their results.

Starting a short attempt must not wait for a round trip between the processes. So one worker at a
time receives prefetched attempts in advance, with the slots that the other workers do not use.
"""

import time
from math import inf
from typing import TYPE_CHECKING, Dict, Iterable, List, Optional

from ..journal import Journal
from ..journal_records import RecordKind
from ..pending_queue import PendingAttempt, PendingQueue, get_local_slot_count
from ..process.spawn import format_shortage, is_shortage_error
from ..shared import protocol
from ..shared.filesystem import format_error_cause
from ..shared.framing import RunnerMessage
from ..shared.node_info import NodeInfo
from ..shared.protocol import AttemptProgress, AttemptsReturned, EndReason
from ..slot_table import SlotTable
from ..transport import Outbox
from .orphans import OrphanReaper
from .worker_handle import AssignedAttempt, WorkerHandle, get_process_settings

if TYPE_CHECKING:
    from .transfer_relay import TransferRelay

_FORK_RETRY_SECONDS = 0.25


class WorkerPool:
    """The workers, and every attempt that has no result yet."""

    def __init__(
        self, node: NodeInfo, journal: Journal, outbox: Outbox, allows_takeover: bool
    ) -> None:
        self.node = node
        self.journal = journal
        self.outbox = outbox
        self.queue = PendingQueue()
        self.attempts: Dict[int, AssignedAttempt] = {}
        self.workers: Dict[int, WorkerHandle] = {}
        self.reaper = OrphanReaper()
        self.slot_table = SlotTable()
        self.relay: "Optional[TransferRelay]" = None
        self.last_worker_id = 0
        self.has_launch_failed = False
        self._allows_takeover = allows_takeover
        self._slot_count = 0  # of `attempts`
        self._workers_by_job_id: Dict[int, WorkerHandle] = {}
        self._prefetch_worker: Optional[WorkerHandle] = None
        self._fork_retry_at = 0.0
        self._fork_wait_reason = ""
        self._waiting_attempt_ids: List[int] = []  # queued, and reported as waiting for a fork

    # Workers.

    def create_worker(self, worker_id: Optional[int] = None) -> WorkerHandle:
        """Add a worker that has no process yet."""
        worker = WorkerHandle(self.node, worker_id or self.last_worker_id + 1)
        self.last_worker_id = max(self.last_worker_id, worker.id)
        self.workers[worker.id] = worker
        return worker

    def fork_worker(self, worker: WorkerHandle) -> None:
        """Start the process of `worker`, and list it in the journal. Raise OSError on failure."""
        worker.fork_process(self.journal.generation, self._allows_takeover, self.slot_table)
        assert worker.process
        self.journal.set_worker_pid(worker.id, worker.process.pid)
        self.journal.flush()

    def stop_assigning(self, worker: WorkerHandle) -> None:
        """Give `worker` no more attempts."""
        if worker.job_id is not None:
            del self._workers_by_job_id[worker.job_id]
            worker.job_id = None
        if worker is self._prefetch_worker:
            self._prefetch_worker = None

    def close_worker(self, worker: WorkerHandle) -> None:
        """Remove `worker` from the pool and close its channel, so that it exits if it is idle."""
        self.stop_assigning(worker)
        del self.workers[worker.id]
        if worker.channel:
            worker.channel.close()
            if self.relay:
                self.relay.detach_worker(worker.channel)

    def delete_worker_files(self, worker: WorkerHandle) -> None:
        """Delete the journal of a closed worker, unless its results are recorded nowhere else."""
        self.journal.set_worker_pid(worker.id, None)
        self.journal.flush()
        if not self.journal.unwritten_lines:
            worker.remove_files()

    def _ensure_worker(self, pending: PendingAttempt) -> Optional[WorkerHandle]:
        """Return the worker of the attempt's job, or None if one cannot be forked now."""
        template = pending.template
        worker = self._workers_by_job_id.get(template.job_id)
        if worker:
            return worker
        settings = get_process_settings(template)
        for worker in self._workers_by_job_id.values():
            is_idle = not (worker.attempts or worker.has_cached_inputs)
            if is_idle and worker.process_settings == settings:
                self.stop_assigning(worker)
                worker.discard_templates()
                break
        else:
            worker = self._try_fork_new_worker()
        if worker:
            worker.job_id = template.job_id
            worker.process_settings = settings
            self._workers_by_job_id[template.job_id] = worker
        return worker

    def _try_fork_new_worker(self) -> Optional[WorkerHandle]:
        if self.is_fork_delayed:
            return None
        worker = self.create_worker()
        try:
            self.journal.write_buffered_records()
            self.fork_worker(worker)
        except OSError as error:
            del self.workers[worker.id]
            if is_shortage_error(error):
                self.delay_forks(_FORK_RETRY_SECONDS, format_shortage(self.node.name, error))
            else:
                cause = format_error_cause(error)
                message = (
                    f"{worker.journal_path} cannot be written: {cause}. Free some space there."
                )
                self.return_queued_attempts(self.queue.get_attempt_ids(), message)
            return None
        return worker

    @property
    def is_fork_delayed(self) -> bool:
        """Whether a recent shortage forbids forking a worker now."""
        return time.monotonic() < self._fork_retry_at

    def delay_forks(self, delay_seconds: float, wait_reason: str) -> None:
        """Fork no new worker for `delay_seconds`. Attempts that need one report `wait_reason`."""
        self._fork_retry_at = time.monotonic() + delay_seconds
        self._fork_wait_reason = wait_reason

    # Attempts.

    def has_attempt(self, attempt_id: int) -> bool:
        """Return whether the attempt is queued, assigned, or ended and unacknowledged."""
        is_known = attempt_id in self.attempts or attempt_id in self.journal.entries
        return is_known or self.queue.has_attempt(attempt_id)

    def assign_attempt(self, attempt_id: int, attempt: AssignedAttempt) -> None:
        """Record that `attempt.worker` has the attempt."""
        self.attempts[attempt_id] = attempt
        attempt.worker.attempts[attempt_id] = attempt
        attempt.worker.slot_count += attempt.slot_count
        attempt.worker.idle_check_count = 0
        self._slot_count += attempt.slot_count

    def unassign_attempt(self, attempt_id: int) -> AssignedAttempt:
        """Undo `assign_attempt`, and return the attempt."""
        attempt = self.attempts.pop(attempt_id)
        del attempt.worker.attempts[attempt_id]
        attempt.worker.slot_count -= attempt.slot_count
        self._slot_count -= attempt.slot_count
        return attempt

    def dispatch_attempts(self) -> float:
        """Send queued attempts to workers, and return the monotonic deadline of the next call."""
        queue = self.queue
        started_at = time.monotonic()
        for attempt_id, pending in list(queue.immediate.items()):
            worker = self._ensure_worker(pending) if attempt_id in queue.immediate else None
            if worker:
                self._send_attempt(worker, queue.immediate.pop(attempt_id))
        while queue.prefetched and self._select_prefetch_worker(queue.get_oldest_prefetched()):
            assert self._prefetch_worker
            self._send_attempt(self._prefetch_worker, queue.prefetched.popitem(last=False)[1])
        self._send_prefetch_limit()
        self.return_attempts(AttemptsReturned(queue.remove_expired_attempts(), ""))
        self._report_fork_wait()
        is_retry_due = queue and self._fork_retry_at > started_at
        return min(queue.get_prefetch_deadline(), self._fork_retry_at if is_retry_due else inf)

    def _send_attempt(self, worker: WorkerHandle, pending: PendingAttempt) -> None:
        start = pending.start_request
        attempt = AssignedAttempt(worker, pending, get_local_slot_count(start))
        self.assign_attempt(start.attempt_id, attempt)
        worker.send_start(pending)

    def _select_prefetch_worker(self, pending: PendingAttempt) -> bool:
        """Let the worker for `pending` receive prefetched attempts, and return whether it may."""
        worker = self._workers_by_job_id.get(pending.template.job_id)
        if worker and worker is self._prefetch_worker:
            return True
        # Once all assigned attempts fit in the slots, no worker has one that could be overtaken.
        limit = self.queue.prefetch_limit.slot_count
        other_slot_count = self._slot_count - (worker.slot_count if worker else 0)
        needed_count = other_slot_count + get_local_slot_count(pending.start_request)
        if max(self._slot_count, needed_count) > limit:
            return False
        self._send_prefetch_limit()
        self._prefetch_worker = self._ensure_worker(pending)
        self._send_prefetch_limit()
        return self._prefetch_worker is not None

    def _send_prefetch_limit(self) -> None:
        worker = self._prefetch_worker
        if worker:
            slot_count, timeout_seconds = self.queue.prefetch_limit
            other_slot_count = self._slot_count - worker.slot_count
            limit = protocol.PrefetchLimit(slot_count - other_slot_count, timeout_seconds)
            if limit != worker.prefetch_limit:
                worker.prefetch_limit = limit
                worker.send_message(limit)

    def _report_fork_wait(self) -> None:
        attempt_ids = list(self.queue.immediate)
        if attempt_ids != self._waiting_attempt_ids:
            for attempt_id in set(attempt_ids) - set(self._waiting_attempt_ids):
                self.send_progress(attempt_id, self._fork_wait_reason)
            self._waiting_attempt_ids = attempt_ids

    def send_progress(self, attempt_id: int, wait_reason: str = "", wait_remedy: str = "") -> None:
        """Send the attempt's last known progress, with `wait_reason` if that is not empty."""
        attempt = self.attempts.get(attempt_id)
        progress = (attempt and attempt.progress) or AttemptProgress(
            attempt_id, protocol.AttemptPhase.PREPARING, protocol.EMPTY_TRACE
        )
        if wait_reason:
            progress = progress._replace(wait_reason=wait_reason, wait_remedy=wait_remedy)
        self.outbox.queue_message(progress)

    def cancel_attempt(self, request: protocol.CancelRequest) -> None:
        """End a queued attempt as cancelled, or pass `request` to the attempt's worker."""
        attempt = self.attempts.get(request.attempt_id)
        if attempt and request not in attempt.cancels:
            attempt.cancels.append(request)
            attempt.worker.send_message(request)
        elif self.queue.remove_attempts([request.attempt_id]):
            self.end_without_status(request.attempt_id, EndReason.CANCELLED, request.end_message)

    def send_to_attempt(self, attempt_id: int, message: RunnerMessage) -> None:
        """Pass `message` to the worker that has the attempt, if any."""
        if attempt_id in self.attempts:
            self.attempts[attempt_id].worker.send_message(message)

    def revoke_attempts(self, attempt_ids: List[int]) -> None:
        """Return those of `attempt_ids` that have not started to the engine."""
        self.return_queued_attempts(attempt_ids)
        ids_by_worker: Dict[WorkerHandle, List[int]] = {}
        for attempt_id in attempt_ids:
            if attempt_id in self.attempts:
                self.attempts[attempt_id].is_revoked = True
                ids_by_worker.setdefault(self.attempts[attempt_id].worker, []).append(attempt_id)
        for worker, worker_attempt_ids in ids_by_worker.items():
            worker.send_message(protocol.RevokeRequest(worker_attempt_ids))

    def return_queued_attempts(self, attempt_ids: List[int], error_message: str = "") -> None:
        """Return those of `attempt_ids` that no worker has received to the engine."""
        removed_ids = self.queue.remove_attempts(attempt_ids)
        self.return_attempts(AttemptsReturned(removed_ids, error_message))

    def return_attempts(self, returned: AttemptsReturned) -> None:
        """Report to the engine that attempts which have left the pool never started."""
        for attempt_id in returned.attempt_ids:
            self.slot_table.release_index(attempt_id)
        if returned.attempt_ids:
            self.has_launch_failed |= bool(returned.error_message)
            entries = self.journal.entries
            self.journal.drop_attempts([key for key in returned.attempt_ids if key in entries])
            self.outbox.queue_message(returned)

    def end_without_status(
        self,
        attempt_id: int,
        end_reason: EndReason,
        end_message: str,
        trace: protocol.AttemptTrace = protocol.EMPTY_TRACE,
    ) -> None:
        """Record the result of an attempt that no worker has."""
        self.record_result(
            protocol.build_result_without_status(attempt_id, end_reason, end_message, trace)
        )

    def record_result(self, result: protocol.AttemptResult) -> None:
        """Add `result` to the journal, and queue it for the engine."""
        self.slot_table.release_index(result.attempt_id)
        self.journal.append_record(RecordKind.RESULT, result.attempt_id, result)
        self.outbox.queue_message(result)

    def record_user_messages(self, messages: Iterable[protocol.UserMessage]) -> None:
        """Add those of `messages` that are new to the journal, and queue them for the engine."""
        for message in messages:
            entry = self.journal.entries.get(message.attempt_id)
            if not entry or message.sequence_number > len(entry.user_messages):
                self.journal.append_record(RecordKind.USER_MESSAGE, message.attempt_id, message)
                self.outbox.queue_message(message)

    # The connection to the engine.

    def handle_connected(self) -> None:
        """Repeat the progress of all assigned attempts, and restart their transfers."""
        self._waiting_attempt_ids = []
        for attempt in self.attempts.values():
            if attempt.progress:
                self.outbox.queue_message(attempt.progress)
        for worker in self.workers.values():
            worker.reset_transfers()

    def handle_disconnected(self) -> None:
        """Revoke the prefetched attempts, which the engine requeues, and drop all transfers."""
        self.relay = None
        if self.queue.prefetch_limit.timeout_seconds is not None:
            prefetched_ids = [
                attempt_id
                for attempt_id, attempt in self.attempts.items()
                if attempt.pending and attempt.pending.start_request.is_prefetched
            ]
            self.revoke_attempts([*self.queue.prefetched, *prefetched_ids])
