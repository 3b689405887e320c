"""The supervisor's exchange of messages with its workers."""

import time
from math import inf
from typing import Any, Callable, Dict

from ..channel import ExitQuery, TransferReset, WorkerHello
from ..pending_queue import PendingAttempt
from ..shared import protocol
from ..shared.protocol import AttemptProgress, AttemptsReturned
from .worker_handle import WorkerHandle
from .worker_pool import WorkerPool


class WorkerMessageHandler:
    """Applies the workers' messages to the pool, and writes the messages queued for them."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._handlers: Dict[Any, Callable[[WorkerHandle, Any], None]] = {
            protocol.AttemptResult: self._handle_result,
            protocol.AttemptProgress: self._handle_progress,
            protocol.UserMessage: self._handle_user_message,
            protocol.AttemptsReturned: self._handle_returned,
            protocol.Pong: lambda *_: None,
            protocol.FileChunk: self._handle_transfer_message,
            protocol.WindowUpdate: self._handle_transfer_message,
            protocol.TransferRequest: self._handle_transfer_message,
            protocol.TransferAbort: self._handle_transfer_message,
            protocol.ResultsReady: self._handle_transfer_message,
            TransferReset: self._handle_transfer_reset,
            WorkerHello: self._handle_worker_hello,
            ExitQuery: self._handle_exit_query,
        }

    def register_handler(
        self, message_type: type, handler: Callable[[WorkerHandle, Any], None]
    ) -> None:
        """Pass the workers' messages of `message_type` to `handler`."""
        self._handlers[message_type] = handler

    def receive_messages(self, worker: WorkerHandle) -> bool:
        """Handle the messages of one read from `worker`, and return whether there were any."""
        messages = worker.channel.receive_messages() if worker.channel else []
        for message in messages:
            self._handlers[type(message)](worker, message)
        worker.has_responded |= bool(messages)
        return bool(messages)

    def send_messages(self) -> float:
        """Write to the workers, and return the monotonic deadline of the next call."""
        deadline = inf
        for worker in self._pool.workers.values():
            if worker.pending_ack_ids and not self._pool.journal.unwritten_lines:
                worker.send_message(protocol.ResultAck(worker.pending_ack_ids))
                worker.pending_ack_ids = []
            if worker.channel:
                deadline = min(deadline, worker.channel.send_messages())
        return deadline

    def _handle_result(self, worker: WorkerHandle, result: protocol.AttemptResult) -> None:
        worker.pending_ack_ids.append(result.attempt_id)
        if result.attempt_id in worker.attempts:
            self._pool.unassign_attempt(result.attempt_id)
            self._pool.record_result(result)

    def _handle_progress(self, worker: WorkerHandle, progress: AttemptProgress) -> None:
        if progress.attempt_id in worker.attempts:
            worker.attempts[progress.attempt_id].progress = progress
            self._pool.outbox.queue_message(progress)

    def _handle_user_message(self, worker: WorkerHandle, message: protocol.UserMessage) -> None:
        if message.attempt_id in worker.attempts:
            self._pool.record_user_messages([message])

    def _handle_returned(self, worker: WorkerHandle, returned: AttemptsReturned) -> None:
        attempt_ids = [key for key in returned.attempt_ids if key in worker.attempts]
        attempts = [self._pool.unassign_attempt(attempt_id) for attempt_id in attempt_ids]
        self._pool.return_attempts(returned._replace(attempt_ids=attempt_ids))
        if any(attempt.pending and not attempt.is_revoked for attempt in attempts):
            # The attempts that are queued behind them must not overtake them.
            self._pool.return_queued_attempts(list(self._pool.queue.prefetched))

    def _handle_worker_hello(self, worker: WorkerHandle, hello: WorkerHello) -> None:
        """Keep the worker's requests. Return the attempts in its journal that it did not start."""
        for template_fields, starts in hello.requests:
            template = protocol.StepTemplate(*template_fields)
            for start in (protocol.StartRequest(*fields) for fields in starts):
                if start.attempt_id in worker.attempts:
                    pending = PendingAttempt(template, start, time.monotonic())
                    worker.attempts[start.attempt_id].pending = pending
        dropped_ids = list(set(worker.attempts) - set(hello.known_attempt_ids))
        self._handle_returned(worker, AttemptsReturned(dropped_ids, ""))

    def _handle_exit_query(self, worker: WorkerHandle, query: ExitQuery) -> None:
        worker.send_message(self._pool.reaper.build_exit_reply(query.pid))

    def _handle_transfer_reset(self, worker: WorkerHandle, _: TransferReset) -> None:
        worker.pending_reset_count -= 1

    def _handle_transfer_message(self, worker: WorkerHandle, message: object) -> None:
        if self._pool.outbox.transport and worker.channel and not worker.pending_reset_count:
            if self._pool.relay is None:
                from .transfer_relay import TransferRelay

                self._pool.relay = TransferRelay(self._pool.outbox)
            self._pool.relay.handle_worker_message(worker.channel, message)
