"""One batch job: the attempts that it runs, and the messages from and to its runner."""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from gridtui.core.model import Attempt, AttemptOutcome, StopIntent
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.executors.base import ExecutorContext
from gridtui.engine.executors.batch.spool import ControlMessage, ExchangeResult, SpoolChannel
from gridtui.engine.executors.runner_messages import RunnerPeer
from gridtui.engine.message_validation import IncomingMessage
from gridtui.runner.shared.control_messages import SignalResponse
from gridtui.runner.shared.framing import FrameError
from gridtui.runner.shared.protocol import (
    AttemptProgress,
    AttemptResult,
    AttemptsEvicted,
    AttemptsReturned,
    AttemptUsageReport,
    AttemptUsageRequest,
    BatchJobFinished,
    CancelRequest,
    EndReason,
    Hello,
    RevokeRequest,
    UserMessage,
)

log = logging.getLogger(__name__)

_CANCEL_MARGIN_SECONDS = 10


class BatchStatusReport(NamedTuple):
    """The arguments of `Scheduler.handle_batch_status`."""

    batch_job_id: str | None
    description: str
    is_abnormal: bool = False
    is_unreachable: bool = False

    def apply_to(self, scheduler: Scheduler, attempts: Iterable[Attempt]) -> None:
        scheduler.handle_batch_status(
            get_engine_time(),
            attempts,
            self.batch_job_id,
            self.description,
            is_abnormal=self.is_abnormal,
            is_unreachable=self.is_unreachable,
        )


class BatchJob:
    """Tracks the attempts of one batch job, and reports its runner's messages to the scheduler."""

    def __init__(
        self, context: ExecutorContext, channel: SpoolChannel, is_preassigned: bool
    ) -> None:
        """Create a pending job. `is_preassigned` means a version 1 spool, without claims."""
        self._scheduler = context.scheduler
        self._message_handler = context.message_handler
        self.channel = channel
        self._is_preassigned = is_preassigned
        self.live_attempts: dict[int, Attempt] = {}
        self.id: str | None = None
        self.host: str | None = None
        """Known once the batch job's runner has sent Hello."""
        self.has_started = False
        self.has_claimed_attempts = False
        self._has_made_claim = False
        """Whether the claim log has a record by this job, even one that took no attempt."""
        self._has_tracked_attempts = False
        self.is_listed_as_pending = True
        self.last_message_at = time.monotonic()
        self.last_read_at = self.last_message_at
        """When the runner's file was last read to its end."""
        self.error_message = ""
        self.evicted_attempt_ids: set[int] | None = None
        """Set once the runner reports that the batch scheduler is ending the job."""
        self.seconds_until_eviction = 0.0
        """How long the job's script had run by then, on the clock of its host."""
        self.pending_messages: list[ControlMessage] = []
        self.last_report: BatchStatusReport | None = None
        self.has_unhandled_exit = False
        """Set when the runner exits normally, until `Submission.update_jobs` clears it."""
        self.launch_error = ""
        """Why the runner could not start its first attempt. A replacement would likely fail too."""
        self._has_sent_result = False
        self.has_unhandled_eviction = False
        self._has_ended = False
        self._has_exited = False
        self._evicted_results: dict[int, AttemptResult] = {}
        self._peer = RunnerPeer(lambda attempt: attempt.id in self.live_attempts)
        self._sent_stops: dict[int, StopIntent] = {}
        self._stop_deadline: float | None = None
        self._may_still_run = False
        self._is_usage_requested = False
        """While this is False, a usage report is an old one that a restarted engine has reread."""

    @property
    def has_ended(self) -> bool:
        """Whether the job has no attempts, and will claim none."""
        return self._has_ended or (self._is_preassigned and not self.live_attempts)

    @property
    def is_working(self) -> bool:
        """Whether the job's runner is running normally."""
        report = self.last_report
        is_normal = report and not (report.is_abnormal or report.is_unreachable)
        return bool(self.host and is_normal) and not self.has_ended

    @property
    def is_unreachable(self) -> bool:
        return bool(self.last_report and self.last_report.is_unreachable)

    @property
    def is_first_claim_expected(self) -> bool:
        return not (self._has_made_claim or self.has_ended or self.is_unreachable)

    @property
    def was_collected_before_restart(self) -> bool:
        """Whether an earlier engine has recorded the end of every attempt that the job claimed."""
        return self.has_claimed_attempts and not self._has_tracked_attempts

    @property
    def has_unsent_messages(self) -> bool:
        return bool(self.pending_messages and not self.error_message)

    @property
    def needs_exchange(self) -> bool:
        """Whether the job's files must be polled. A pending job's start shows in the claim log."""
        may_write = self.has_started or self._is_preassigned or not self.is_listed_as_pending
        return self.has_unsent_messages or (may_write and not self.has_ended)

    def record_claim(self, attempt_count: int) -> None:
        """Record a claim in the log. Its `attempt_count` attempts may have ended long ago."""
        self.has_started = self._has_made_claim = True
        self.has_claimed_attempts |= attempt_count > 0

    def add_attempts(self, attempts: list[Attempt]) -> None:
        """Track `attempts`, which the job has claimed, even if it was presumed to have ended."""
        if not attempts:
            return
        self.has_claimed_attempts = self._has_tracked_attempts = True
        self.live_attempts |= {attempt.id: attempt for attempt in attempts}
        if self._has_exited:
            self._return_unconfirmed_claims()
            return
        if self._has_ended:
            self._has_ended = False
            self.last_message_at = time.monotonic()
        if self.host:
            self._scheduler.handle_batch_started(get_engine_time(), attempts, self.host)
        description = self.last_report.description if self.last_report else ""
        BatchStatusReport(self.id, description).apply_to(self._scheduler, attempts)

    def _return_unconfirmed_claims(self) -> None:
        """Requeue the attempts of a claim that took effect, but that its runner saw fail."""
        self._return_attempts(list(self.live_attempts))

    def retire_batch_job(self) -> None:
        """Stop using a job that is running no attempt, and have the batch scheduler cancel it."""
        self._has_ended = self._may_still_run = True
        self._return_attempts(list(self.live_attempts))

    def withdraw_attempt(self, attempt: Attempt) -> None:
        """Abandon `attempt` if it has ended, cancel it if it has a stop intent, else revoke it."""
        if attempt.ended_at is not None:
            self._abandon_attempt(attempt)
        elif attempt.stop_intent:
            self._cancel_attempt(attempt, attempt.stop_intent)
        else:
            self.pending_messages.append(RevokeRequest([attempt.id]))

    def request_usage(self, attempt_ids: set[int]) -> bool:
        """Ask for samples of the job's own attempts in `attempt_ids`. Return whether it did."""
        own_ids = list(attempt_ids & self.live_attempts.keys())
        # A runner of a version 1 spool does not know the request.
        if not own_ids or self._is_preassigned or self.pending_messages or self.is_unreachable:
            return False
        self.pending_messages.append(AttemptUsageRequest(own_ids))
        self._is_usage_requested = True
        return True

    def _cancel_attempt(self, attempt: Attempt, intent: StopIntent) -> None:
        """Queue a cancel, and set the time after which the batch scheduler must end the job."""
        if self._sent_stops.get(attempt.id) != intent:
            self._sent_stops[attempt.id] = intent
            self.pending_messages.append(CancelRequest(attempt.id, *intent))
            settings = attempt.subjob.step.plan.settings
            hook_count = bool(settings.kill_script) + bool(settings.post_exec)
            seconds = 0 if intent.is_immediate else settings.cancel_wait_time
            seconds += hook_count * settings.hook_time_limit + _CANCEL_MARGIN_SECONDS
            self._stop_deadline = time.monotonic() + seconds

    def _abandon_attempt(self, attempt: Attempt) -> None:
        """Stop tracking and kill an attempt that an operator has given up."""
        if self.live_attempts.pop(attempt.id, None):
            self.pending_messages.append(CancelRequest(attempt.id, "Given up", True))
            self._may_still_run = True
            self._has_ended |= not self.live_attempts

    @property
    def needs_scheduler_cancel(self) -> bool:
        """Whether the job is no longer needed, and cannot be relied on to exit by itself."""
        if not self.live_attempts:
            return self.has_ended and (self.host is None or self._may_still_run)
        is_overdue = self._stop_deadline is not None and self._stop_deadline < time.monotonic()
        return is_overdue and self.live_attempts.keys() <= self._sent_stops.keys()

    @property
    def is_eviction_complete(self) -> bool:
        """Whether the job was evicted, and its runner has sent a result for every attempt."""
        is_evicted = self.evicted_attempt_ids is not None
        return is_evicted and self.live_attempts.keys() <= self._evicted_results.keys()

    def handle_exchange_result(self, sent: list[ControlMessage], result: ExchangeResult) -> None:
        """Handle the result of exchanging `sent`, which is a prefix of `pending_messages`."""
        self.error_message = result.error_message
        if result.is_sent:
            del self.pending_messages[: len(sent)]
        if result.messages:
            self.last_message_at = time.monotonic()
        if not (result.has_more or result.has_read_failed):
            self.last_read_at = time.monotonic()
        if result.is_runner_unstarted and self._is_preassigned:
            # The runner will read these messages before it starts anything.
            for control in sent:
                ids = (
                    control.attempt_ids
                    if isinstance(control, RevokeRequest | AttemptUsageRequest)
                    else [control.attempt_id]
                )
                self._return_attempts(ids)
        for message in result.messages:
            try:
                self._handle_message(message)
            except FrameError as error:
                log.warning("Batch job %s: %s", self.id, error)
        self._peer.pending_ack_ids.clear()

    def _release_attempts(self, attempt_ids: list[int]) -> list[Attempt]:
        """Stop tracking `attempt_ids`, and return those of the attempts that are still live."""
        attempts = [self.live_attempts.pop(attempt_id, None) for attempt_id in attempt_ids]
        return [attempt for attempt in attempts if attempt and attempt.ended_at is None]

    def _return_attempts(self, attempt_ids: list[int]) -> None:
        for attempt in self._release_attempts(attempt_ids):
            self._scheduler.handle_attempt_returned(get_engine_time(), attempt)

    def _handle_message(self, message: IncomingMessage) -> None:
        """Apply one runner message. The result of an evicted attempt is kept for later."""
        match message:
            case Hello():
                self.host = message.hostname[:256]
                self.has_started = True
                self._peer.set_account(message)
                self._scheduler.handle_batch_started(
                    get_engine_time(), self.live_attempts.values(), self.host
                )
            case AttemptsEvicted():
                self.evicted_attempt_ids = set(message.attempt_ids)
                self.seconds_until_eviction = message.elapsed_seconds
                self.has_unhandled_eviction = True
            case BatchJobFinished():
                self._has_ended = self._has_exited = self.has_unhandled_exit = True
                self._return_unconfirmed_claims()
            case AttemptsReturned() if message.error_message and not self._has_sent_result:
                self.launch_error = message.error_message
                outcome = AttemptOutcome(EndReason.FAILED, message.error_message)
                for attempt in self._release_attempts(message.attempt_ids):
                    self._scheduler.handle_attempt_ended(get_engine_time(), attempt, outcome)
            case AttemptsReturned():
                self._return_attempts(message.attempt_ids)
            case AttemptResult() if message.attempt_id in (self.evicted_attempt_ids or ()):
                # The result is held back until the batch scheduler reports why the job ended.
                self._evicted_results[message.attempt_id] = message
            case AttemptResult():
                self._has_sent_result = True
                self._message_handler.handle_message(self._peer, message)
                self.live_attempts.pop(message.attempt_id, None)
            case AttemptUsageReport() if self._is_usage_requested:
                self._message_handler.handle_message(self._peer, message)
            case AttemptProgress() | UserMessage() | SignalResponse():
                self._message_handler.handle_message(self._peer, message)

    def report_status(
        self, description: str, *, is_abnormal: bool = False, is_unreachable: bool = False
    ) -> None:
        """Pass the batch job's status to `Scheduler.handle_batch_status`, if it has changed."""
        report = BatchStatusReport(
            self.id, description, is_abnormal=is_abnormal, is_unreachable=is_unreachable
        )
        if report != self.last_report:
            self.last_report = report
            report.apply_to(self._scheduler, self.live_attempts.values())

    def finish_remaining_attempts(
        self, cause: str, *, is_timed_out: bool, is_replaceable: bool, may_still_run: bool
    ) -> None:
        """End every live attempt with the message `cause`, because the batch job has ended.

        With `is_replaceable`, attempts that certainly never started go back to the scheduler.
        `may_still_run` means that the end is unconfirmed.
        """
        self._has_ended = True
        self._may_still_run |= may_still_run
        for attempt in self.live_attempts.values():
            if attempt.ended_at is not None:
                continue
            result = self._evicted_results.get(attempt.id)
            if result:
                has_started = bool(result.trace.started_at)
            else:
                # A claimed attempt starts at once, and the runner reports that later.
                has_started = not (self._is_preassigned and attempt.is_prefetched)
            reason = EndReason.LOST if has_started and not result else EndReason.FAILED
            message = cause
            if attempt.stop_intent:
                reason, message = EndReason.CANCELLED, attempt.stop_intent.reason
            elif is_timed_out:
                reason = EndReason.TIMED_OUT
            if result and has_started:
                result = result._replace(end_reason=reason.value, end_message=message)
                self._message_handler.handle_message(self._peer, result)
            elif is_replaceable and not has_started and (result or self.host is None):
                self._scheduler.handle_attempt_returned(get_engine_time(), attempt)
            else:
                outcome = AttemptOutcome(reason, message)
                self._scheduler.handle_attempt_ended(get_engine_time(), attempt, outcome)
        self.live_attempts.clear()
