"""Translates runners' messages about attempts into scheduler events, for both executors."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from gridtui.core.events import EventKind
from gridtui.core.model import Attempt, AttemptOutcome, Blockage, Subjob
from gridtui.core.plan import StepRole
from gridtui.core.scheduler import Scheduler
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.core.states import SubjobState
from gridtui.engine.clock import get_engine_time
from gridtui.engine.executors.program_output import apply_program_output
from gridtui.engine.message_validation import (
    MAX_TEXT_LENGTH,
    MAX_TIME_SECONDS,
    AttemptMessage,
    limit_trace_size,
    validate_attempt_result,
    validate_attempt_sample,
)
from gridtui.engine.step_templates import get_capture_path
from gridtui.engine.storage.schema import AttemptHistoryRecord, RunnerAccount, build_attempt_record
from gridtui.engine.transfer.staging import StagingArea
from gridtui.runner.shared.control_messages import SignalResponse
from gridtui.runner.shared.protocol import (
    EMPTY_TRACE,
    AttemptPhase,
    AttemptProgress,
    AttemptResult,
    AttemptsReturned,
    AttemptTrace,
    AttemptUsageReport,
    EndReason,
    Hello,
    StreamTrace,
    UserMessage,
    UserMessageKind,
    build_result_without_status,
)

UNKNOWN_ACCOUNT = RunnerAccount("", "")
_STATES_BY_PHASE: dict[str, SubjobState] = {
    AttemptPhase.PREPARING: SubjobState.PREPARING,
    AttemptPhase.FINISHING: SubjobState.FINISHING,
}
_END_REASONS: dict[str, EndReason] = {reason.value: reason for reason in EndReason}
_EVENT_KINDS: dict[str, EventKind] = {
    UserMessageKind.MESSAGE: EventKind.MESSAGE,
    UserMessageKind.FILE: EventKind.FILE,
}
_MAX_USER_MESSAGES = 100


class RunnerPeer:
    """What the message handler knows about the runner that sent a message."""

    def __init__(self, owns_attempt: Callable[[Attempt], bool]) -> None:
        self.owns_attempt = owns_attempt
        self.account = UNKNOWN_ACCOUNT
        self.clock_skew_seconds = 0.0
        """How far the runner's clock is ahead of the engine's."""
        self.pending_ack_ids: list[int] = []
        """The attempts whose results to acknowledge after the next commit."""

    def set_account(self, hello: Hello) -> None:
        self.account = RunnerAccount(hello.user[:256], hello.home_directory[:4096])


class RunnerMessageHandler:
    """Reports attempts' progress and results to the scheduler, and holds them until committed."""

    def __init__(
        self,
        scheduler: Scheduler,
        private_directory: Path,
        staging_area: StagingArea,
        on_stream_trace: Callable[[Attempt, StreamTrace], None],
    ) -> None:
        self._scheduler = scheduler
        self._state = scheduler.state
        self._private_directory = private_directory
        self._staging_area = staging_area
        self._on_stream_trace = on_stream_trace
        self._uncommitted_results: dict[int, tuple[RunnerAccount, AttemptResult, bool]] = {}
        self.live_traces: dict[int, tuple[RunnerAccount, AttemptTrace]] = {}
        self.signal_futures: dict[str, asyncio.Future[str]] = {}
        """By request token, the future of the error message of each awaited `SignalResponse`."""

    def handle_message(self, peer: RunnerPeer, message: AttemptMessage) -> None:
        """Handle one message. It is ignored if its attempt has ended or is another runner's."""
        now = get_engine_time()
        if isinstance(message, AttemptsReturned):
            error_message = message.error_message[:MAX_TEXT_LENGTH]
            for attempt_id in message.attempt_ids:
                if returned := self._find_attempt(peer, attempt_id):
                    self._scheduler.handle_attempt_returned(
                        now, returned, error_message, is_node_fault=message.is_node_fault
                    )
            return
        if isinstance(message, AttemptUsageReport):
            for sample in map(validate_attempt_sample, message.samples):
                if sampled := self._find_attempt(peer, sample.attempt_id):
                    self._scheduler.handle_attempt_sampled(now, sampled, sample)
            return
        attempt = self._find_attempt(peer, message.attempt_id)
        match message:
            case AttemptResult() if attempt:
                self.handle_result(peer, attempt, message)
            case AttemptResult():
                peer.pending_ack_ids.append(message.attempt_id)
            case AttemptProgress() if attempt:
                self._handle_progress(now, peer, attempt, message)
            case SignalResponse(_, token, error_message):
                if (future := self.signal_futures.get(token)) and not future.done():
                    future.set_result(error_message[:MAX_TEXT_LENGTH])
            case UserMessage(_, number, kind, text) if attempt and number <= _MAX_USER_MESSAGES:
                event_kind = _EVENT_KINDS.get(kind, EventKind.HOOK)
                self._scheduler.handle_attempt_message(
                    now, attempt, number, event_kind, text[:MAX_TEXT_LENGTH]
                )

    def _find_attempt(self, peer: RunnerPeer, attempt_id: int) -> Attempt | None:
        attempt = self._state.live_attempts.get(attempt_id)
        return attempt if attempt and peer.owns_attempt(attempt) else None

    def _handle_progress(
        self, now: float, peer: RunnerPeer, attempt: Attempt, progress: AttemptProgress
    ) -> None:
        self.live_traces[attempt.id] = peer.account, limit_trace_size(progress.trace)
        if progress.trace.streams:
            self._on_stream_trace(attempt, progress.trace.streams)
        new_state = _STATES_BY_PHASE.get(progress.phase, SubjobState.RUNNING)
        started_at = attempt.started_at or _correct_start_time(peer, attempt, progress.trace, now)
        delay = progress.kill_delay_seconds
        kill_at = None if delay is None else now + min(max(0, delay), MAX_TIME_SECONDS)
        reason = progress.wait_reason[:MAX_TEXT_LENGTH]
        if progress.is_suspended or attempt.suspend_reason or attempt.suspended_at:
            self._scheduler.handle_suspension_reported(now, attempt, progress.is_suspended)
        self._scheduler.handle_attempt_progress(
            now, attempt, new_state, started_at, kill_at, reason
        )
        if progress.wait_remedy:
            blockage = Blockage(reason, progress.wait_remedy[:MAX_TEXT_LENGTH])
            self._scheduler.handle_attempts_blocked(now, [attempt], blockage)

    def handle_result(self, peer: RunnerPeer, attempt: Attempt, result: AttemptResult) -> None:
        """Validate `result`, keep it for the next commit, and report that `attempt` ended.

        `attempt` must be live, and belong to `peer`.
        """
        now = get_engine_time()
        result = validate_attempt_result(result, attempt)
        plan = attempt.subjob.step.plan
        if result.trace.streams:
            self._on_stream_trace(attempt, result.trace.streams)
        is_fetched = False
        if plan.stages_files and not attempt.is_batch:
            result, is_fetched = self._staging_area.verify_results(attempt, result)
        if attempt.stop_intent and result.end_reason == EndReason.FETCH_FAILED:
            # A fetch waits for free space only until a cancel, which is then the cause of the end.
            message = f"{attempt.stop_intent.reason}. {result.end_message}"
            result = result._replace(end_reason=EndReason.CANCELLED, end_message=message)
        started_at = _correct_start_time(peer, attempt, result.trace, now - result.elapsed_seconds)
        end_reason = _END_REASONS.get(result.end_reason, EndReason.FAILED)
        # The end of a lost attempt was not observed, so its time runs until it is found lost.
        elapsed = now - started_at
        if end_reason is not EndReason.LOST:
            elapsed = min(elapsed, result.elapsed_seconds)
        outcome = AttemptOutcome(
            end_reason=end_reason,
            end_message=result.end_message,
            exit_status=result.exit_status,
            signal_number=result.signal_number,
            started_at=started_at,
            elapsed_seconds=max(0, elapsed),
            output_values=result.outputs if plan.order else None,
            peak_memory_bytes=result.peak_memory_bytes,
            last_line=result.last_line,
        )
        # An order's values are stored with its subjob. Others stay out of the engine's memory.
        stored_result = result._replace(outputs={}) if plan.order else result
        self._uncommitted_results[attempt.id] = peer.account, stored_result, is_fetched
        if plan.is_generator:
            path = get_capture_path(self._private_directory, attempt.id)
            outcome = apply_program_output(self._scheduler, attempt, outcome, path)
        self._scheduler.handle_attempt_ended(now, attempt, outcome)
        peer.pending_ack_ids.append(attempt.id)

    def list_uncommitted_records(self) -> list[tuple[Subjob, AttemptHistoryRecord]]:
        """Return a record for each attempt that has ended since the last commit."""
        return [
            (attempt.subjob, self.build_history_record(attempt, end_state, reason))
            for attempt, end_state, reason in self._state.effects.ended_attempts
        ]

    def find_uncommitted_record(self, subjob: Subjob, number: int) -> AttemptHistoryRecord | None:
        """Return the record of an ended attempt that is not in the store, as on a full disk."""
        for attempt, end_state, reason in self._state.effects.ended_attempts:
            if attempt.subjob is subjob and attempt.number == number:
                return self.build_history_record(attempt, end_state, reason)
        return None

    def build_history_record(
        self, attempt: Attempt, state: SubjobState, reason: str
    ) -> AttemptHistoryRecord:
        """Return a record of `attempt` with its result, or else with its latest trace."""
        if attempt.id in self._uncommitted_results:
            account, result, is_fetched = self._uncommitted_results[attempt.id]
        else:
            account, trace = self.live_traces.get(attempt.id, (UNKNOWN_ACCOUNT, EMPTY_TRACE))
            result = build_result_without_status(attempt.id, EndReason.FAILED, reason, trace)
            is_fetched = False
        return AttemptHistoryRecord(
            attempt=build_attempt_record(attempt),
            state=state,
            reason=reason,
            account=account,
            result=result,
            is_fetched=is_fetched,
        )

    def handle_commit(self, effects: Effects) -> None:
        """Discard the results, traces and captured output of the attempts just committed."""
        self._uncommitted_results.clear()
        for attempt, _, _ in effects.ended_attempts:
            self.live_traces.pop(attempt.id, None)
            if attempt.subjob.step.plan.role is not StepRole.WORK:
                get_capture_path(self._private_directory, attempt.id).unlink(missing_ok=True)


def _correct_start_time(
    peer: RunnerPeer, attempt: Attempt, trace: AttemptTrace, latest: float
) -> float:
    """Convert a reported start time to the engine's clock, between the dispatch and `latest`."""
    # A skew of under a second is as likely to be network delay as a clock error.
    skew = peer.clock_skew_seconds if abs(peer.clock_skew_seconds) > 1 else 0
    return max(attempt.dispatched_at, min(trace.started_at - skew, latest))
