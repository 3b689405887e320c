"""Signalling, suspending and resuming the processes of an attempt for an operator."""

import signal
import time
from typing import List

from ..process import inspection, tree
from ..shared.control_messages import SignalRequest, SignalResponse, build_not_running_response
from ..shared.protocol import AttemptPhase, UserMessageKind
from .base_attempt import NO_DEADLINE, BaseAttempt

# SIGSTOP is repeated, because a batch scheduler that resumes its job continues every process.
_STOP_INTERVAL_SECONDS = 1.0
_MAX_STOP_ROUNDS = 10


def deliver_signal(attempt: BaseAttempt, request: SignalRequest) -> SignalResponse:
    """Send the signal of `request` once to each process group of `attempt`."""
    name = request.signal_name
    signal_number = int(name) if name.isdigit() else getattr(signal, name, signal.NSIG)
    if signal_number >= signal.NSIG:
        error_message = f"{attempt.context.node.name} has no signal {name}"
    else:
        has_command = attempt.phase in (AttemptPhase.RUNNING, AttemptPhase.TERMINATING)
        pids = _signal_processes(attempt, signal_number) if has_command else []
        if not pids:
            return build_not_running_response(request)
        error_message = _describe_denial(pids)
    return SignalResponse(request.attempt_id, request.request_token, error_message)


def update_suspension(attempt: BaseAttempt) -> float:
    """Stop or continue a running command, as `attempt.is_suspend_requested` specifies.

    Returns the monotonic deadline of the next call.
    """
    if attempt.cancel_request:
        return NO_DEADLINE
    if not attempt.is_suspend_requested:
        end_suspension(attempt)
        return NO_DEADLINE
    if attempt.suspension.is_active:
        _stop_processes(attempt)
    else:
        # The checkpoint comes first, so that no process is stopped without a record of it.
        attempt.suspension = attempt.suspension.begin_period()
        _record_change(attempt, "suspended")
        denial = _describe_denial(_stop_processes(attempt))
        if denial:
            text = f"It is only partly suspended: {denial}."
            attempt.send_user_message(UserMessageKind.MESSAGE, text)
    return time.monotonic() + _STOP_INTERVAL_SECONDS


def end_suspension(attempt: BaseAttempt) -> None:
    """Continue the processes of `attempt` if it is suspended, unless they are to be terminated."""
    if attempt.suspension.is_active:
        # A termination sends SIGCONT after its own signal, so that no other code runs first.
        if not (attempt.end_reason or attempt.cancel_request):
            _signal_processes(attempt, signal.SIGCONT)
        attempt.suspension = attempt.suspension.end_period()
        _record_change(attempt, "resumed")


def _record_change(attempt: BaseAttempt, event_name: str) -> None:
    attempt.save_checkpoint(suspension=attempt.suspension)
    attempt.add_timeline_event(event_name)
    attempt.set_phase(attempt.phase)


def _stop_processes(attempt: BaseAttempt) -> List[int]:
    """Send SIGSTOP until no new process appears, as a fork may create a group meanwhile."""
    pids: List[int] = []
    for _ in range(_MAX_STOP_ROUNDS):
        previous_pids = pids
        pids = _signal_processes(attempt, signal.SIGSTOP)
        if set(pids) <= set(previous_pids):
            break
    return pids


def _signal_processes(attempt: BaseAttempt, signal_number: int) -> List[int]:
    pids = attempt.context.reaper.list_tree_pids(attempt.process_tree, attempt.get_root_pids())
    tree.signal_process_groups(pids, [signal_number])
    return pids


def _describe_denial(pids: List[int]) -> str:
    """Return which of `pids` this user may not signal, or "" if there is none."""
    pid = next(filter(inspection.is_signal_denied, pids), None)
    return "" if pid is None else f"process {pid} belongs to {inspection.read_process_user(pid)}"
