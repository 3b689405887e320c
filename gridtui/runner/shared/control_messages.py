"""The messages with which an operator signals, suspends and resumes a running attempt."""

from typing import NamedTuple


class SignalRequest(NamedTuple):
    """Sends a signal to all processes of an attempt. No process stores or repeats this request."""

    attempt_id: int
    request_token: str  # random, because a new engine reads a batch job's old responses again
    signal_name: str  # as the node numbers it, such as SIGUSR1; digits for a real-time signal


class SignalResponse(NamedTuple):
    """The reply to a `SignalRequest`."""

    attempt_id: int
    request_token: str
    error_message: str  # empty if the signal was sent


class SuspendRequest(NamedTuple):
    """Sets whether an attempt's command is to be stopped. `AttemptProgress` reports each change.

    It is idempotent, and is ignored for an attempt that has not started. The engine repeats it
    whenever a report differs from what the operator has requested.
    """

    attempt_id: int
    is_suspended: bool


def build_not_running_response(request: SignalRequest) -> SignalResponse:
    """Return the reply to `request` for an attempt whose command has no process."""
    return SignalResponse(request.attempt_id, request.request_token, "its command is not running")
