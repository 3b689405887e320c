"""The interface between the engine's main loop and the back ends that run attempts."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from gridtui.core.model import Attempt
from gridtui.core.scheduler import Scheduler
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.engine.executors.runner_messages import RunnerMessageHandler
from gridtui.engine.storage.store import Store
from gridtui.engine.transfer.staging import StagingArea
from gridtui.runner.shared.control_messages import SignalRequest, SuspendRequest
from gridtui.runner.shared.protocol import (
    FileReadRequest,
    FileReadResponse,
    StdinWriteRequest,
    StdinWriteResponse,
)


class ExecutorContext(NamedTuple):
    """The parts of the engine that executors use."""

    scheduler: Scheduler
    store: Store
    message_handler: RunnerMessageHandler
    staging_area: StagingArea
    state_directory_path: Path
    schedule_iteration: Callable[[], None]
    """Requests an iteration of the main loop. Every scheduler event already does."""
    commit_full_group: Callable[[], None]
    """Runs an iteration now if many results await one. It must not be called during an event."""


class Executor(Protocol):
    """Runs attempts on one kind of back end, and reports their progress as scheduler events.

    In each iteration the engine calls `prepare_launches` and commits. It then calls
    `launch_attempts`, `revoke_attempts` and `cancel_attempts`, with only the live attempts that the
    executor owns, and last `handle_commit`. No method may block the event loop.
    """

    def owns_attempt(self, attempt: Attempt) -> bool:
        """Return whether this executor runs `attempt`. Exactly one executor does."""

    def restore_attempts(self) -> None:
        """Resume tracking the previous engine's live attempts, after the jobs are restored."""

    def prepare_launches(self, attempts: list[Attempt]) -> None:
        """Report what must be committed before launching any of the newly dispatched `attempts`."""

    def launch_attempts(self, attempts: list[Attempt]) -> None:
        """Start committed attempts. Report as returned any that cannot be sent."""

    def revoke_attempts(self, attempts: list[Attempt]) -> None:
        """Revoke prefetched attempts, and report as returned those that had not started."""

    def cancel_attempts(self, attempts: list[Attempt]) -> None:
        """Deliver each attempt's `stop_intent`.

        This must be idempotent: while commits fail, it is called again with the same attempts.
        """

    def send_control_message(
        self, attempt: Attempt, message: SignalRequest | SuspendRequest
    ) -> bool:
        """Send `message` at most once to the runner of `attempt`. Return False if none takes it."""

    def handle_commit(self, effects: Effects) -> None:
        """Acknowledge the results that `effects` have made durable, and send pending messages."""

    def request_usage(self, attempts: list[Attempt]) -> None:
        """Ask for a sample of each of the running `attempts`. It may never arrive."""

    async def read_output(self, attempt: Attempt, request: FileReadRequest) -> FileReadResponse:
        """Read a range of a file that `attempt` wrote. A file error is part of the response.

        Raises:
            NodeUnreachableError: The attempt's node cannot be connected, or did not respond.
        """

    async def write_stdin(self, attempt: Attempt, request: StdinWriteRequest) -> StdinWriteResponse:
        """Add a chunk to the input of `attempt`. Errors are as for `read_output`."""
