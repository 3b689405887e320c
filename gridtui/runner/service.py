"""The supervisor's request handling: it decodes the engine's messages and dispatches them."""

import contextlib
import os
import select
import signal
import time
from typing import Any, Callable, Dict, Iterable, List, Optional

from .journal import Journal
from .node_memory import read_node_memory_bytes
from .pending_queue import PendingAttempt
from .process.event_loop import EventPoller
from .shared import protocol
from .shared.control_messages import (
    SignalRequest,
    SignalResponse,
    SuspendRequest,
    build_not_running_response,
)
from .shared.framing import UNLIMITED_FRAME_BYTES, FrameDecoder, FrameError, encode_frames
from .shared.node_info import NodeInfo
from .shared.protocol import RUNNER_PROTOCOL_VERSION
from .shared.rank_hosts import divide_slots
from .supervisor.gpu_requests import GpuRequestHandler
from .supervisor.readers import ReaderPool
from .supervisor.usage_requests import UsageRequestHandler
from .supervisor.worker_messages import WorkerMessageHandler
from .supervisor.worker_monitor import WorkerMonitor
from .supervisor.worker_pool import WorkerPool
from .transport import Outbox, RunnerTransport, coalesce_bulk_io

_MAX_BACKLOG_MESSAGES = 50000
_MAX_BACKLOG_MESSAGES_PER_ATTEMPT = 16
_JOURNAL_RETRY_SECONDS = 1.0


class RunnerService:
    """Serves the engine over the newest connection, and passes its work to workers and readers.

    To handle a new message, add its type to `protocol.MESSAGE_TYPES` and to `_handlers`. One that a
    worker handles also needs a handler in `WorkerService`, and one that it sends, in
    `WorkerMessageHandler`.
    """

    def __init__(
        self, node: NodeInfo, journal: Journal, allows_takeover: bool, rank_hosts: str = ""
    ) -> None:
        """Set up this process as the supervisor.

        With `allows_takeover`, workers can outlive it. `rank_hosts` is a batch job's
        `RANK_HOSTS_VARIABLE`.
        """
        self._rank_hosts = rank_hosts
        self.poller = EventPoller()
        self.outbox = Outbox()
        self._node = node
        self._journal = journal
        self._pool = WorkerPool(node, journal, self.outbox, allows_takeover)
        self._worker_messages = WorkerMessageHandler(self._pool)
        self._monitor = WorkerMonitor(self._pool, self._worker_messages)
        self._readers = ReaderPool(node, self.outbox)
        self._gpu_requests = GpuRequestHandler(node, self.outbox)
        self._usage_requests = UsageRequestHandler(self._pool, self._worker_messages)
        self._templates: Dict[int, protocol.StepTemplate] = {}
        self._decoder = FrameDecoder(UNLIMITED_FRAME_BYTES)
        self._handlers: Dict[Any, Callable[[Any], None]] = {
            protocol.StartRequest: self._handle_start,
            protocol.ResultAck: self._handle_result_ack,
            protocol.StepTemplate: self._handle_template,
            protocol.DiscardTemplatesRequest: self._handle_discard_templates,
            protocol.CancelRequest: self._pool.cancel_attempt,
            SignalRequest: self._handle_signal,
            SuspendRequest: self._handle_suspend,
            protocol.PrefetchLimit: self._handle_prefetch_limit,
            protocol.RevokeRequest: self._handle_revoke,
            protocol.FileReadRequest: self._readers.add_request,
            protocol.FileScanRequest: self._readers.add_request,
            protocol.HealthCheckRequest: self._readers.add_request,
            protocol.GpuListRequest: self._gpu_requests.handle_request,
            protocol.AttemptUsageRequest: self._usage_requests.handle_attempt_request,
            protocol.NodeUsageRequest: self._usage_requests.handle_node_request,
            protocol.StdinWriteRequest: self._handle_stdin_write,
            protocol.Ping: self._handle_ping,
            protocol.FileChunk: self._handle_input_chunk,
            protocol.WindowUpdate: self._handle_window_update,
            protocol.TransferRequest: self._handle_upload_message,
            protocol.TransferAbort: self._handle_upload_message,
            protocol.ResultsCommitted: self._handle_results_committed,
            protocol.RetainInputs: self._handle_retain_inputs,
        }
        self._worker_messages.register_handler(
            SignalResponse, lambda _, item: self.outbox.queue_message(item)
        )
        if allows_takeover:
            self._monitor.take_over_workers()

    @property
    def has_launch_failed(self) -> bool:
        """Whether any attempt has been returned with an error, such as a full disk."""
        return self._pool.has_launch_failed

    def has_work(self) -> bool:
        """Return whether any attempt is unfinished, or any journal record is unwritten."""
        return bool(self.count_unfinished_attempts() or self._journal.unwritten_lines)

    def count_unfinished_attempts(self) -> int:
        """Return the number of attempts that are queued or assigned to a worker."""
        return len(self._pool.attempts) + len(self._pool.queue)

    def handle_frames(self, data: bytes) -> None:
        """Handle the complete frames in `data`, which did not come through the transport."""
        self._dispatch_messages(FrameDecoder(UNLIMITED_FRAME_BYTES), data)

    def connect(
        self, transport: RunnerTransport, protocol_version: int = RUNNER_PROTOCOL_VERSION
    ) -> None:
        """Replace the current connection with `transport`, and send `Hello` and the full state.

        An engine with another `protocol_version` gets only `Hello`, so that it can report the
        mismatch, and the current connection stays open.
        """
        if protocol_version != RUNNER_PROTOCOL_VERSION:
            frame = encode_frames([self._build_hello([])])
            with contextlib.suppress(OSError):
                transport.write(bytearray(protocol.PROTOCOL_MARKER + frame))
            transport.close()
            return
        self.disconnect()
        self.outbox.set_transport(transport)
        self.outbox.send_buffer += protocol.PROTOCOL_MARKER
        entries = self._journal.entries
        known_ids = [*entries, *self._pool.attempts, *self._pool.queue.get_attempt_ids()]
        self.outbox.queue_message(self._build_hello(list(dict.fromkeys(known_ids))))
        for entry in entries.values():
            for message in entry.user_messages:
                self.outbox.queue_message(message)
            if entry.result:
                self.outbox.queue_message(entry.result)
        self._pool.handle_connected()
        self._monitor.report_blocked_workers()

    def disconnect(self, reason: Optional[str] = None) -> None:
        """Close the current connection, if any, and discard its templates and pending reads."""
        if self.outbox.transport:
            self.outbox.transport.close(reason)
            self.outbox.set_transport(None)
            self._templates.clear()
            self._decoder = FrameDecoder(UNLIMITED_FRAME_BYTES)
            self._readers.discard_requests()
            self._pool.handle_disconnected()

    def evict_attempts(self, end_message: str, elapsed_seconds: float) -> None:
        """Cancel all attempts except those in their end sequence, which keep their results."""
        attempt_ids = [
            attempt_id
            for attempt_id, attempt in self._pool.attempts.items()
            if not attempt.progress or attempt.progress.phase != protocol.AttemptPhase.FINISHING
        ]
        attempt_ids += self._pool.queue.get_attempt_ids()
        self.outbox.queue_message(protocol.AttemptsEvicted(attempt_ids, elapsed_seconds))
        for attempt_id in attempt_ids:
            request = protocol.CancelRequest(attempt_id, end_message, is_immediate=False)
            self._pool.cancel_attempt(request)

    def wait_for_events(self, deadline: float, other_fds: Iterable[int] = ()) -> Dict[int, int]:
        """Wait for input, a signal or the monotonic `deadline`. Return the ready descriptors."""
        events = dict.fromkeys(other_fds, select.POLLIN)
        events.update(self.outbox.get_poll_events())
        channels = [worker.channel for worker in self._pool.workers.values() if worker.channel]
        channels += self._readers.list_channels() + self._gpu_requests.list_channels()
        for channel in channels + self._usage_requests.list_channels():
            events.update(channel.get_poll_events())
        return self.poller.wait_for_events(events, deadline)

    def run_iteration(self, ready_fds: Dict[int, int]) -> float:
        """Do all work that is ready, and return the monotonic deadline of the next iteration."""
        outbox = self.outbox
        pool = self._pool
        if outbox.transport and outbox.transport.is_readable(ready_fds):
            self._receive_messages(outbox.transport)
        self._handle_child_events(ready_fds)
        self._gpu_requests.relay_response(ready_fds)
        self._usage_requests.relay_reports(ready_fds)
        deadline = min(pool.dispatch_attempts(), self._monitor.check_workers())
        self._journal.flush()
        if self._journal.unwritten_lines:
            deadline = min(deadline, time.monotonic() + _JOURNAL_RETRY_SECONDS)
        if pool.relay:
            pool.relay.send_chunks()
        deadline = min(deadline, self._readers.serve_requests(ready_fds))
        deadline = min(deadline, self._worker_messages.send_messages())
        try:
            deadline = min(deadline, outbox.flush(can_delay_results=False))
        except OSError:
            self.disconnect()
            return 0.0
        attempt_count = len(self._journal.entries) + len(pool.attempts)
        resend_allowance = _MAX_BACKLOG_MESSAGES_PER_ATTEMPT * attempt_count
        if len(outbox.pending_messages) > _MAX_BACKLOG_MESSAGES + resend_allowance:
            self.disconnect("The runner closed the connection, because the engine stopped reading.")
            return 0.0
        can_send = self._readers.has_pending_requests or (pool.relay and pool.relay.can_send)
        return 0.0 if can_send and not outbox.send_buffer else deadline

    def _handle_child_events(self, ready_fds: Dict[int, int]) -> None:
        """Handle the messages of the workers, and then the exits of all children."""
        pool = self._pool
        for worker in list(pool.workers.values()):
            if worker.channel and worker.channel.transport and worker.channel.fd in ready_fds:
                self._worker_messages.receive_messages(worker)
                if not worker.channel.transport:
                    self._monitor.handle_channel_closed(worker)
        if signal.SIGCHLD in self.poller.received_signals:
            for pid, process_exit in pool.reaper.reap_children():
                self._readers.handle_child_exit(pid)
                self._monitor.handle_child_exit(pid, process_exit)

    def _receive_messages(self, transport: RunnerTransport) -> None:
        """Read and dispatch messages. Disconnect at end of file or on an invalid message."""
        try:
            data = transport.read()
        except (EOFError, OSError):
            self.disconnect()
            return
        self._dispatch_messages(self._decoder, data)
        coalesce_bulk_io(len(data), self._decoder.missing_bytes)

    def _dispatch_messages(self, decoder: FrameDecoder, data: bytes) -> None:
        try:
            for tag, fields in decoder.feed(data):
                message_type: Any = protocol.MESSAGE_TYPES.get(tag)
                if message_type not in self._handlers:
                    raise FrameError(f"unexpected message tag {tag}")
                self._handlers[message_type](message_type(*fields))
        except (FrameError, TypeError, LookupError, ValueError, AttributeError) as error:
            self.disconnect(f"The runner received an invalid message: {error!r:.200}")

    def _handle_start(self, start: protocol.StartRequest) -> None:
        allocations = start.slot_allocations
        if allocations and not allocations[0][0]:
            allocations = divide_slots(self._rank_hosts or self._node.name, allocations[0][1])
            start = start._replace(slot_allocations=allocations)
        if not self._pool.has_attempt(start.attempt_id):
            template = self._templates[start.template_id]
            self._pool.queue.add_attempt(PendingAttempt(template, start, time.monotonic()))

    def _handle_signal(self, request: SignalRequest) -> None:
        if request.attempt_id in self._pool.attempts:
            self._pool.send_to_attempt(request.attempt_id, request)
        else:
            self.outbox.queue_message(build_not_running_response(request))

    def _handle_suspend(self, request: SuspendRequest) -> None:
        self._pool.send_to_attempt(request.attempt_id, request)

    def _handle_result_ack(self, ack: protocol.ResultAck) -> None:
        self._journal.drop_ended_attempts(ack.attempt_ids)

    def _handle_template(self, template: protocol.StepTemplate) -> None:
        self._templates[template.template_id] = template

    def _handle_discard_templates(self, request: protocol.DiscardTemplatesRequest) -> None:
        for template_id in request.template_ids:
            self._templates.pop(template_id, None)
        for worker in self._pool.workers.values():
            worker.discard_templates(request.template_ids)

    def _handle_prefetch_limit(self, limit: protocol.PrefetchLimit) -> None:
        self._pool.queue.prefetch_limit = limit

    def _handle_revoke(self, request: protocol.RevokeRequest) -> None:
        self._pool.revoke_attempts(request.attempt_ids)

    def _handle_stdin_write(self, request: protocol.StdinWriteRequest) -> None:
        from .shared.stdin_spool import build_write_response

        self.outbox.queue_message(build_write_response(request))

    def _handle_ping(self, ping: protocol.Ping) -> None:
        self.outbox.queue_message(protocol.Pong(ping.sent_at, time.time(), _read_load_average()))

    def _handle_input_chunk(self, chunk: protocol.FileChunk) -> None:
        if self._pool.relay:
            self._pool.relay.handle_input_chunk(chunk)

    def _handle_window_update(self, update: protocol.WindowUpdate) -> None:
        if self._pool.relay:
            self._pool.relay.handle_window_update(update)

    def _handle_upload_message(self, message: Any) -> None:
        self._pool.send_to_attempt(int(message.transfer_id), message)

    def _handle_results_committed(self, commit: protocol.ResultsCommitted) -> None:
        self._pool.send_to_attempt(commit.attempt_id, commit)

    def _handle_retain_inputs(self, request: protocol.RetainInputs) -> None:
        for worker in self._pool.workers.values():
            worker.send_message(request)
            worker.has_cached_inputs &= worker.job_id in request.job_ids

    def _build_hello(self, known_attempt_ids: List[int]) -> protocol.Hello:
        node = self._node
        return protocol.Hello(
            protocol_version=RUNNER_PROTOCOL_VERSION,
            journal_generation=self._journal.generation,
            boot_id=node.boot_id,
            known_attempt_ids=known_attempt_ids,
            cpu_count=node.cpu_count,
            hostname=node.hostname,
            user=node.user,
            home_directory=node.home_directory,
            node_time=time.time(),
            memory_bytes=read_node_memory_bytes(),
            journal_damage_message=self._journal.damage_message,
        )


def _read_load_average() -> float:
    try:
        return os.getloadavg()[0]
    except OSError:
        return 0.0
