"""A worker: a process that the supervisor forks to run the attempts of one job.

A worker outlives its supervisor. It then finishes the attempts that it has started, and accepts
the next supervisor on its own socket. If none comes, the results stay in its journal.
"""

import contextlib
import os
import select
import signal
import socket
import time
from typing import Any, Callable, Dict, Optional

from .channel import Channel, ExitReply, ProcessRootsQuery, TransferReset, WorkerHello
from .execution.context import RunnerContext
from .execution.manager import AttemptManager, Handover
from .journal import Journal
from .pending_queue import PendingAttempt
from .process.activity import ActivityRecorder
from .process.event_loop import EventPoller
from .shared import protocol
from .shared.control_messages import SignalRequest, SuspendRequest
from .shared.node_info import NodeInfo
from .slot_table import SlotTable
from .unix_sockets import restore_listener

WORKER_PROCESS_NAME = b"gridtui-worker"
_JOURNAL_RETRY_SECONDS = 1.0
_FILE_CHECK_SECONDS = 0.5


def get_socket_path(journal_path: str) -> str:
    """Return the path of the socket of the worker whose journal is at `journal_path`."""
    return os.path.splitext(journal_path)[0] + ".socket"


class WorkerService:
    """Runs the attempts that the supervisor sends, and their file transfers."""

    def __init__(
        self,
        node: NodeInfo,
        journal: Journal,
        channel: Channel,
        listener: Optional[socket.socket],
        activity: ActivityRecorder,
        slot_table: SlotTable,
    ) -> None:
        """Set up a newly forked worker. `listener` is None if no other supervisor can take over."""
        self._poller = EventPoller()
        self._channel = channel
        self._listener = listener
        self._context = RunnerContext(node, journal, channel, activity, slot_table)
        self._attempts = AttemptManager(self._context)
        self._queue = self._attempts.pending_queue
        self._templates: Dict[int, protocol.StepTemplate] = {}
        self._next_file_check_at = time.monotonic() + _FILE_CHECK_SECONDS
        self._handlers: Dict[Any, Callable[[Any], None]] = {
            protocol.StartRequest: self._handle_start,
            protocol.ResultAck: self._handle_result_ack,
            protocol.StepTemplate: self._handle_template,
            protocol.DiscardTemplatesRequest: self._handle_discard_templates,
            protocol.CancelRequest: self._attempts.cancel_attempt,
            SignalRequest: self._attempts.signal_attempt,
            SuspendRequest: self._attempts.set_suspension,
            protocol.PrefetchLimit: self._handle_prefetch_limit,
            protocol.RevokeRequest: self._handle_revoke,
            protocol.Ping: self._handle_ping,
            protocol.FileChunk: self._handle_transfer_message,
            protocol.WindowUpdate: self._handle_transfer_message,
            protocol.TransferRequest: self._handle_transfer_message,
            protocol.TransferAbort: self._handle_transfer_message,
            protocol.ResultsCommitted: self._handle_transfer_message,
            protocol.RetainInputs: self._handle_transfer_message,
            TransferReset: self._handle_transfer_reset,
            ExitReply: self._handle_exit_reply,
            ProcessRootsQuery: self._attempts.send_process_roots,
        }

    def run_event_loop(self, handover: Handover) -> None:
        """Resume the attempts of `handover`, and serve until there is no supervisor and no work."""
        channel = self._channel
        journal = self._context.journal
        self._attempts.recover_attempts(handover)
        deadline = 0.0
        while channel.transport or self._attempts.active_attempts or journal.unwritten_lines:
            events = channel.get_poll_events()
            if self._listener and not channel.transport:
                events[self._listener.fileno()] = select.POLLIN
            self._context.activity.record_path(b"")
            if self._poller.wait_for_events(events, deadline):
                self._receive_messages()
            deadline = self._run_iteration()
        if self._context.transfer_manager:
            self._context.transfer_manager.remove_input_cache()

    def _receive_messages(self) -> None:
        if not self._channel.transport:
            self._accept_supervisor()
            return
        for message in self._channel.receive_messages():
            self._handlers[type(message)](message)
        if not self._channel.transport:
            # They are in no journal, so the engine will send them to the next supervisor.
            self._queue.remove_attempts(self._queue.get_attempt_ids())

    def _accept_supervisor(self) -> None:
        """Connect to a new supervisor, and send it the state of every unacknowledged attempt."""
        assert self._listener
        try:
            self._channel.attach_socket(self._listener.accept()[0].detach())
        except OSError:
            return
        entries = self._context.journal.entries
        self._channel.queue_message(WorkerHello(list(entries), self._attempts.list_requests()))
        for attempt_id, entry in entries.items():
            for message in entry.user_messages:
                self._channel.queue_message(message)
            state = entry.result or self._attempts.active_attempts[attempt_id].build_progress()
            self._channel.queue_message(state)

    def _run_iteration(self) -> float:
        """Do all work that is ready, and return the monotonic deadline of the next iteration."""
        channel = self._channel
        journal = self._context.journal
        deadline = self._attempts.advance_attempts(signal.SIGCHLD in self._poller.received_signals)
        self._context.temp_directory_pool.remove_directories()
        if time.monotonic() >= self._next_file_check_at:
            self._restore_deleted_files()
        journal.flush()
        transfers = self._context.transfer_manager
        if transfers:
            transfers.send_chunks()
        if journal.unwritten_lines:
            deadline = min(deadline, time.monotonic() + _JOURNAL_RETRY_SECONDS)
        # Results may be delayed only while enough attempts are prefetched to keep the slots busy.
        reserve_count = max(self._queue.prefetch_limit.slot_count, len(channel.pending_messages))
        can_delay_results = len(self._queue.prefetched) > reserve_count
        deadline = min(deadline, channel.send_messages(can_delay_results))
        return 0.0 if transfers and transfers.can_send and not channel.send_buffer else deadline

    def _restore_deleted_files(self) -> None:
        """Recreate the journal and the socket, once the supervisor has recreated the directory."""
        self._next_file_check_at = time.monotonic() + _FILE_CHECK_SECONDS
        if self._listener and self._channel.transport and self._attempts.active_attempts:
            journal = self._context.journal
            socket_path = get_socket_path(journal.path)
            with contextlib.suppress(OSError):
                journal.restore_deleted_file()
                self._listener = restore_listener(self._listener, socket_path)

    def _handle_start(self, start: protocol.StartRequest) -> None:
        pending = PendingAttempt(self._templates[start.template_id], start, time.monotonic())
        self._queue.add_attempt(pending)

    def _handle_result_ack(self, ack: protocol.ResultAck) -> None:
        self._context.journal.drop_ended_attempts(ack.attempt_ids)

    def _handle_template(self, template: protocol.StepTemplate) -> None:
        self._templates[template.template_id] = template

    def _handle_discard_templates(self, request: protocol.DiscardTemplatesRequest) -> None:
        for template_id in request.template_ids:
            self._templates.pop(template_id, None)
            self._attempts.prepared_templates.pop(template_id, None)

    def _handle_prefetch_limit(self, limit: protocol.PrefetchLimit) -> None:
        self._queue.prefetch_limit = limit

    def _handle_revoke(self, request: protocol.RevokeRequest) -> None:
        attempt_ids = self._queue.remove_attempts(request.attempt_ids)
        self._channel.queue_message(protocol.AttemptsReturned(attempt_ids, ""))

    def _handle_ping(self, ping: protocol.Ping) -> None:
        self._channel.queue_message(protocol.Pong(ping.sent_at, node_time=0.0, load_average=0.0))

    def _handle_transfer_message(self, message: object) -> None:
        if self._context.transfer_manager:
            self._context.transfer_manager.handle_message(message)

    def _handle_transfer_reset(self, reset: TransferReset) -> None:
        self._channel.queue_message(reset)
        if self._context.transfer_manager:
            self._context.transfer_manager.resume_transfers()

    def _handle_exit_reply(self, reply: ExitReply) -> None:
        self._context.exit_replies[reply.pid] = reply
