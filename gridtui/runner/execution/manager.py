"""Scheduling within a worker: it starts queued attempts, and drives the active ones."""

import contextlib
import os
import signal
import sys
import time
from typing import Dict, List, NamedTuple, Tuple

from ..channel import ProcessRootsQuery, ProcessRootsReply
from ..journal_records import JournalEntry, RecordKind
from ..pending_queue import PendingAttempt, PendingQueue
from ..shared import protocol
from ..shared.control_messages import SignalRequest, SuspendRequest, build_not_running_response
from ..shared.protocol import AttemptsReturned, EndReason, build_result_without_status
from . import adoption
from .base_attempt import BaseAttempt, NotStartedError
from .command_attempt import CommandAttempt
from .context import RunnerContext
from .recovery import RecoveredAttempt
from .signalling import deliver_signal
from .template import PreparedTemplate
from .workspace import DiskFullError

_MAX_STARTS_PER_ITERATION = 32


class Handover(NamedTuple):
    """What the supervisor knows about the attempts that a new worker takes over from a dead one."""

    requests: Dict[int, PendingAttempt]  # by attempt id
    cancels: List[protocol.CancelRequest]
    skips_files: bool  # end the attempts without accessing any path


class AttemptManager:
    """Starts queued attempts, resumes the coroutines of active ones, and records their results."""

    def __init__(self, context: RunnerContext) -> None:
        self._context = context
        self.pending_queue = PendingQueue()
        self.active_attempts: Dict[int, BaseAttempt] = {}
        self.prepared_templates: Dict[int, PreparedTemplate] = {}  # by template id
        self._restart_requests: Dict[int, PendingAttempt] = {}
        self._allocated_slot_count = 0

    def recover_attempts(self, handover: Handover) -> None:
        """Activate the attempts in the journal, and queue the others of `handover`."""
        context = self._context
        snapshot = adoption.ProcessSnapshot()
        for attempt_id, pending in handover.requests.items():
            if attempt_id not in context.journal.entries:
                self.pending_queue.immediate[attempt_id] = pending
        for attempt_id, entry in list(context.journal.entries.items()):
            attempt = self._create_recovered_attempt(attempt_id, entry, handover)
            attempt.restore_state(entry, snapshot)
            self._add_active_attempt(attempt)
            context.resume_deadlines[attempt_id] = 0.0
        for cancel in handover.cancels:
            self.cancel_attempt(cancel)

    def _create_recovered_attempt(
        self, attempt_id: int, entry: JournalEntry, handover: Handover
    ) -> BaseAttempt:
        """Return an attempt that replays the lifecycle if that is possible, or else monitors it."""
        attempt = RecoveredAttempt(self._context, attempt_id, entry, handover.skips_files)
        pending = handover.requests.get(attempt_id)
        is_uploading = entry.pending_results and entry.pending_results.result
        is_uncertain = any(record.pid is None for record in entry.processes.values())
        if pending is None or is_uploading or is_uncertain or handover.skips_files:
            return attempt
        if attempt.has_launched_process():
            return self._create_attempt(pending)
        self._restart_requests[attempt_id] = pending
        return attempt

    def list_requests(self) -> List[Tuple[protocol.StepTemplate, List[protocol.StartRequest]]]:
        """Return each template that an active attempt has, with the requests that use it."""
        starts_by_template: Dict[PreparedTemplate, List[protocol.StartRequest]] = {}
        for attempt in self.active_attempts.values():
            if isinstance(attempt, CommandAttempt):
                starts = starts_by_template.setdefault(attempt.prepared_template, [])
                starts.append(attempt.start_request)
        return [(key.received_template, starts) for key, starts in starts_by_template.items()]

    def cancel_attempt(self, request: protocol.CancelRequest) -> None:
        """End a queued attempt as cancelled, or pass `request` to an active one."""
        attempt_id = request.attempt_id
        if self.pending_queue.remove_attempts([attempt_id]):
            result = build_result_without_status(
                attempt_id, EndReason.CANCELLED, request.end_message, protocol.EMPTY_TRACE
            )
            self._record_result(result)
        elif attempt_id in self.active_attempts:
            # `advance_attempts` reaps first, so a command that has just exited keeps its result.
            self.active_attempts[attempt_id].request_cancel(request)
            self._context.schedule_resume(attempt_id)

    def set_suspension(self, request: SuspendRequest) -> None:
        """Have an active attempt stop or continue its command, now or once that runs."""
        if request.attempt_id in self.active_attempts:
            self.active_attempts[request.attempt_id].is_suspend_requested = request.is_suspended
            self._context.schedule_resume(request.attempt_id)

    def signal_attempt(self, request: SignalRequest) -> None:
        """Signal the processes of an active attempt, and send the response."""
        self._refresh_process_trees()
        attempt = self.active_attempts.get(request.attempt_id)
        self._context.outbox.queue_message(
            deliver_signal(attempt, request) if attempt else build_not_running_response(request)
        )

    def _refresh_process_trees(self) -> None:
        """Reap the exited children, which also makes `get_root_pids` look for new orphans."""
        for attempt_id in self._context.reaper.reap_children():
            self._context.schedule_resume(attempt_id)

    def send_process_roots(self, query: ProcessRootsQuery) -> None:
        """Send the supervisor the processes and output files of the active attempts of `query`."""
        from ..attempt_sampling import list_output_files

        self._refresh_process_trees()
        entries = []
        for attempt in filter(None, map(self.active_attempts.get, query.attempt_ids)):
            files = list_output_files(attempt.build_trace())
            pids = list(attempt.get_root_pids())
            entries.append((attempt.attempt_id, pids, attempt.get_peak_memory_bytes(), files))
        self._context.outbox.queue_message(ProcessRootsReply(entries))

    def advance_attempts(self, children_exited: bool) -> float:
        """Resume and start every attempt that is ready, and return the next monotonic deadline.

        `children_exited` means that a child process may need reaping.
        """
        deadlines = self._context.resume_deadlines
        now = time.monotonic()
        due_ids = [attempt_id for attempt_id, deadline in deadlines.items() if deadline <= now]
        if children_exited or due_ids:
            for attempt_id in dict.fromkeys(self._context.reaper.reap_children() + due_ids):
                self._resume_attempt(self.active_attempts[attempt_id])
        for _ in range(_MAX_STARTS_PER_ITERATION):
            pending = self.pending_queue.pop_next_attempt(self._count_busy_slots())
            if not pending:
                break
            attempt = self._create_attempt(pending)
            self._add_active_attempt(attempt)
            self._resume_attempt(attempt)
        else:
            return 0.0
        expired_ids = self.pending_queue.remove_expired_attempts()
        if expired_ids:
            self._context.outbox.queue_message(AttemptsReturned(expired_ids, ""))
        return min([self.pending_queue.get_prefetch_deadline(), *deadlines.values()])

    def _count_busy_slots(self) -> int:
        """Count the allocated slots, less one for each attempt that is only uploading results."""
        transfers = self._context.transfer_manager
        upload_count = transfers.offered_result_count if transfers else 0
        slot_limit = self.pending_queue.prefetch_limit.slot_count
        return self._allocated_slot_count - min(upload_count, max(0, slot_limit))

    def _create_attempt(self, pending: PendingAttempt) -> BaseAttempt:
        template, start, _ = pending
        prepared = self.prepared_templates.get(template.template_id)
        if prepared is None or prepared.received_template is not template:
            self._context.activity.attempt_id = start.attempt_id
            child_limits = self._context.apply_limits(template)
            prepared = PreparedTemplate(template, self._context.node, child_limits)
            self.prepared_templates[template.template_id] = prepared
        if start.capture:
            start = start._replace(capture=protocol.CaptureSpec(*start.capture))
        if start.grant:
            start = start._replace(grant=protocol.ResourceGrant(*start.grant))
        if template.staging:
            from .staging import StagedAttempt

            return StagedAttempt(self._context, prepared, start)
        return CommandAttempt(self._context, prepared, start)

    def _add_active_attempt(self, attempt: BaseAttempt) -> None:
        self.active_attempts[attempt.attempt_id] = attempt
        self._allocated_slot_count += attempt.slot_count

    def _resume_attempt(self, attempt: BaseAttempt) -> None:
        """Run the coroutine of `attempt` to its next `yield`, and clean up if it ends."""
        context = self._context
        attempt_id = attempt.attempt_id
        context.activity.attempt_id = attempt_id
        try:
            context.resume_deadlines[attempt_id] = attempt.resume_coroutine()
            return
        except StopIteration as stop:
            self._record_result(stop.value)
        except NotStartedError:
            self._handle_not_started(attempt_id)
        except DiskFullError as error:
            returned = AttemptsReturned([attempt_id], str(error), error.is_node_fault)
            context.outbox.queue_message(returned)
            queued_ids = self.pending_queue.remove_attempts(self.pending_queue.get_attempt_ids())
            context.outbox.queue_message(AttemptsReturned(queued_ids, ""))
        except Exception as error:  # a bug in one attempt must not end the worker and the others
            self._abort_attempt(attempt, error)
        del self.active_attempts[attempt_id]
        self._allocated_slot_count -= attempt.slot_count
        context.resume_deadlines.pop(attempt_id, None)
        context.outbox.cancel_progress(attempt_id)
        keep_background = isinstance(attempt, CommandAttempt) and attempt.template.keep_background
        context.reaper.release_tree(attempt.process_tree, keep_background)
        if not self.active_attempts and not self.pending_queue:
            with contextlib.suppress(OSError):
                os.chdir("/")  # an idle worker must not prevent a file system from being unmounted

    def _handle_not_started(self, attempt_id: int) -> None:
        """Start an attempt again that launched no process, or else return it."""
        self._context.journal.drop_attempts([attempt_id])
        if attempt_id in self._restart_requests:
            self.pending_queue.immediate[attempt_id] = self._restart_requests.pop(attempt_id)
        else:
            self._context.outbox.queue_message(AttemptsReturned([attempt_id], ""))

    def _abort_attempt(self, attempt: BaseAttempt, error: Exception) -> None:
        """Log the unexpected `error`, kill the attempt's processes and end it as lost."""
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
        reaper = self._context.reaper
        tree = attempt.process_tree
        reaper.signal_tree(tree, reaper.get_root_pids(tree), signal.SIGKILL)
        log_path = self._context.node.runner_directory + "/log"
        message = f"The runner failed with {type(error).__name__}. See {log_path}"
        trace = attempt.build_trace()
        result = build_result_without_status(attempt.attempt_id, EndReason.LOST, message, trace)
        self._record_result(result)

    def _record_result(self, result: protocol.AttemptResult) -> None:
        self._context.journal.append_record(RecordKind.RESULT, result.attempt_id, result)
        self._context.outbox.queue_result(result)
        if result.exit_status != 0 or result.end_reason != EndReason.EXITED:
            self.pending_queue.close_generations()
