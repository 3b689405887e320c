"""The base class of attempts.

An attempt runs as a generator-based coroutine, which yields the monotonic time at which it must be
resumed. It is resumed earlier if one of its processes exits, a transfer finishes or a cancel
arrives, so it must check its wait condition again after every `yield`.

If its worker dies, another worker runs the coroutine again from the start. That replay adopts each
recorded process instead of launching it, so a step with any other lasting effect must either be
repeatable, or call `save_checkpoint`.
"""

import math
import os
import signal
import time
from typing import Any, Callable, Dict, Generator, Iterator, List, Optional, Set, Tuple

from ..journal_records import NEVER_SUSPENDED, JournalEntry, ProcessRecord, RecordKind
from ..process import inspection, tree
from ..process.clock import round_to_microseconds
from ..process.spawn import spawn_process
from ..shared import protocol
from ..shared.filesystem import format_error_cause, remove_small_paths
from ..shared.protocol import (
    AttemptPhase,
    AttemptProgress,
    CancelRequest,
    EndReason,
    UserMessageKind,
)
from . import adoption
from .context import RunnerContext

NO_DEADLINE = math.inf
AttemptCoroutine = Generator[float, None, protocol.AttemptResult]

_MAX_USER_MESSAGE_LENGTH = 16 * 1024
_MAX_END_MESSAGE_LENGTH = 4096
_EXIT_POLL_SECONDS = 0.25
_UNKILLABLE_TIMEOUT_SECONDS = 5.0
# How long to wait for an orphan's owner to become known, and how often to check.
_ATTRIBUTION_TIMEOUT_SECONDS = 0.1
_ATTRIBUTION_POLL_SECONDS = 0.01
_REMOVE_TREES_SCRIPT = (
    'rm -rf -- "$@" || { find "$@" -type d ! -perm -700 -exec chmod u+rwx {} ";"; rm -rf -- "$@"; }'
)


class NotStartedError(Exception):
    """The attempt has launched no process and has removed its files, so it may start again."""


class BaseAttempt:
    """The state and operations common to all active attempts: phase, timeline, cancel and cleanup.

    The `*_at` attributes here are monotonic times, and NO_DEADLINE until they apply.
    """

    def __init__(
        self, context: RunnerContext, attempt_id: int, slot_count: int, cancel_wait_seconds: float
    ) -> None:
        self.context = context
        self.attempt_id = attempt_id
        self.slot_count = slot_count
        self.cancel_wait_seconds = cancel_wait_seconds
        self.process_tree = tree.ProcessTree(attempt_id, context.journal.build_token(attempt_id))
        self.monotonic_started_at = time.monotonic()
        self.timeline: List[Tuple[str, float, str]] = []
        self.phase = AttemptPhase.PREPARING
        self.wait_reason = ""
        self.wait_remedy = ""
        self.end_reason: Optional[EndReason] = None
        self.end_message = ""
        self.kill_at = NO_DEADLINE  # when SIGKILL is due
        self.cancel_request: Optional[CancelRequest] = None
        self.cancelled_at = NO_DEADLINE
        self.kill_requested_at = NO_DEADLINE  # when an immediate cancel arrived
        self.is_suspend_requested = False
        self.suspension = NEVER_SUSPENDED
        # These four hold what a previous worker did.
        self.adopted_processes: Optional[adoption.AdoptedProcesses] = None
        self.recorded_processes: Dict[str, ProcessRecord] = {}
        self.checkpoint: Dict[str, Any] = {}
        self._recorded_texts: List[str] = []
        self._coroutine = self.run_lifecycle()

    def run_lifecycle(self) -> AttemptCoroutine:
        """Run the attempt as a coroutine that yields resume deadlines and returns the result.

        It may raise DiskFullError only before the attempt is in the journal.
        """
        raise NotImplementedError

    def build_trace(self) -> protocol.AttemptTrace:
        """Return a snapshot of the attempt's start time, pid, paths and timeline."""
        raise NotImplementedError

    def resume_coroutine(self) -> float:
        """Run the lifecycle to its next `yield`, and return when to resume it."""
        if self.adopted_processes is None:
            return next(self._coroutine)
        self.adopted_processes.poll_exits()
        return min(next(self._coroutine), time.monotonic() + adoption.POLL_SECONDS)

    def restore_state(self, entry: JournalEntry, snapshot: adoption.ProcessSnapshot) -> None:
        """Continue from what another worker recorded in `entry`. Call this before the lifecycle."""
        assert entry.start_record
        self._recorded_texts = [message.text for message in entry.user_messages]
        if entry.start_record.boot_id != self.context.node.boot_id:
            return
        self.adopted_processes = adoption.AdoptedProcesses(
            self.context, self.process_tree, entry, snapshot
        )
        self.recorded_processes = {
            key: value for key, value in entry.processes.items() if value.pid
        }
        self.monotonic_started_at = entry.start_record.monotonic_started_at or time.monotonic()
        self.checkpoint = dict(entry.checkpoint)
        self.suspension = entry.suspension
        self.is_suspend_requested = self.suspension.is_active
        if "end_reason" in self.checkpoint:
            self.end_reason = EndReason(self.checkpoint["end_reason"])
            self.end_message = self.checkpoint["end_message"]
        if "cancel" in self.checkpoint:
            self.cancel_request = CancelRequest(*self.checkpoint["cancel"])
            self.cancelled_at = self.checkpoint["cancelled_at"]
            self.kill_requested_at = self.checkpoint.get("kill_requested_at", NO_DEADLINE)

    def save_checkpoint(self, **values: object) -> None:
        """Write `values` to the journal, for the `checkpoint` of a worker that takes over."""
        journal = self.context.journal
        if self.attempt_id in journal.entries:
            journal.append_record(RecordKind.CHECKPOINT, self.attempt_id, values)
            journal.flush()

    def build_progress(self) -> AttemptProgress:
        """Return a message with the attempt's current phase and trace."""
        progress = AttemptProgress(
            attempt_id=self.attempt_id,
            phase=self.phase,
            trace=self.build_trace(),
            wait_reason=self.wait_reason,
            wait_remedy=self.wait_remedy,
            is_suspended=self.suspension.is_active,
        )
        if self.phase is AttemptPhase.TERMINATING and self.kill_at < NO_DEADLINE:
            return progress._replace(kill_delay_seconds=max(0.0, self.kill_at - time.monotonic()))
        return progress

    def set_phase(self, phase: AttemptPhase) -> None:
        """Enter `phase`, and schedule a progress message to the engine."""
        self.phase = phase
        self.context.outbox.schedule_progress(self.attempt_id, self.build_progress)

    def set_wait_reason(self, wait_reason: str, wait_remedy: str = "") -> None:
        """Report what the attempt waits for. An empty `wait_reason` ends the wait."""
        if wait_reason != self.wait_reason:
            self.wait_reason = wait_reason
            self.wait_remedy = wait_remedy
            self.set_phase(self.phase)

    def set_end_reason(self, end_reason: EndReason, end_message: str) -> None:
        """Record why the attempt ends, unless a reason is already recorded."""
        if not self.end_reason:
            self.end_reason = end_reason
            self.end_message = end_message[:_MAX_END_MESSAGE_LENGTH]
            if end_reason is not EndReason.EXITED:
                self.save_checkpoint(end_reason=end_reason, end_message=self.end_message)

    def request_cancel(self, request: CancelRequest) -> None:
        """Record a cancel for the coroutine to act on. The first request's message is kept."""
        now = time.monotonic()
        self.cancel_request = self.cancel_request or request
        self.cancelled_at = min(self.cancelled_at, now)
        self.save_checkpoint(cancel=self.cancel_request, cancelled_at=self.cancelled_at)
        if request.is_immediate:
            self.kill_requested_at = min(self.kill_requested_at, now)
            self.save_checkpoint(kill_requested_at=self.kill_requested_at)

    def add_timeline_event(
        self, name: str, detail: str = "", occurred_at: Optional[float] = None
    ) -> None:
        """Append an event at the monotonic time `occurred_at`, which defaults to now."""
        elapsed_seconds = (occurred_at or time.monotonic()) - self.monotonic_started_at
        self.timeline.append((name, round_to_microseconds(elapsed_seconds), detail))

    def send_user_message(self, kind: UserMessageKind, text: str) -> None:
        """Record a message for the user in the journal, and queue it for the engine."""
        text = text[:_MAX_USER_MESSAGE_LENGTH]
        if text in self._recorded_texts:
            self._recorded_texts.remove(text)
            return
        journal = self.context.journal
        message = protocol.UserMessage(
            attempt_id=self.attempt_id,
            sequence_number=len(journal.entries[self.attempt_id].user_messages) + 1,
            kind=kind,
            text=text,
        )
        journal.append_record(RecordKind.USER_MESSAGE, self.attempt_id, message)
        self.context.outbox.queue_message(message)

    def wait_for_process(self, pid: int, get_deadline: Callable[[], float]) -> Iterator[float]:
        """Wait until the child `pid` exits or the monotonic time `get_deadline()` passes."""
        while self.process_tree.exits_by_pid[pid] is None and time.monotonic() < get_deadline():
            yield get_deadline()

    def terminate_processes(
        self, get_root_pids: Callable[[], Set[int]], is_immediate: Callable[[], bool]
    ) -> Iterator[float]:
        """Terminate `get_root_pids()` and their descendants, and wait until all have exited.

        SIGKILL follows SIGTERM after `cancel_wait_seconds`, or as soon as `is_immediate()` is true.
        """
        self.kill_at = time.monotonic() + self.cancel_wait_seconds
        if not is_immediate():
            self.add_timeline_event("SIGTERM")
            self._signal_processes(get_root_pids(), signal.SIGTERM)
            while get_root_pids() and not is_immediate() and time.monotonic() < self.kill_at:
                yield min(self.kill_at, time.monotonic() + _EXIT_POLL_SECONDS)
        if get_root_pids():
            self.add_timeline_event("SIGKILL")
            self.kill_at = time.monotonic()
        abandon_at = time.monotonic() + _UNKILLABLE_TIMEOUT_SECONDS
        while get_root_pids():
            pids = self._signal_processes(get_root_pids(), signal.SIGKILL)
            if self.wait_reason or not all(map(inspection.is_uninterruptible, pids)):
                abandon_at = time.monotonic() + _UNKILLABLE_TIMEOUT_SECONDS
            if time.monotonic() >= abandon_at:
                self._abandon_processes(pids)
            else:
                yield time.monotonic() + _EXIT_POLL_SECONDS
        self.kill_at = NO_DEADLINE
        self.set_wait_reason("")

    def _signal_processes(self, root_pids: Set[int], signal_number: signal.Signals) -> List[int]:
        """Signal `root_pids` and their descendants, report any denial, and return their pids."""
        pids = self.context.reaper.signal_tree(self.process_tree, root_pids, signal_number)
        denied_pid = next(filter(inspection.is_signal_denied, pids), None)
        if denied_pid is None:
            self.set_wait_reason("")
        else:
            user = inspection.read_process_user(denied_pid)
            self.set_wait_reason(
                f"{signal_number.name} was not permitted, because process {denied_pid} on "
                f"{self.context.node.name} belongs to {user}",
                "End it as that user",
            )
        return pids

    def _abandon_processes(self, pids: List[int]) -> None:
        """Stop waiting for killed processes that the kernel holds. They run no more user code."""
        self.process_tree.abandon_processes(pids)
        text = (
            f"Process {pids[0]} was killed, but waits for a device or a file system that does not "
            "respond. It exits when that responds."
        )
        self.send_user_message(UserMessageKind.FILE, text)

    def get_root_pids(self) -> Set[int]:
        """Return the processes from which all of the attempt's other processes descend."""
        return self.context.reaper.get_root_pids(self.process_tree)

    def get_peak_memory_bytes(self) -> int:
        """Return the most memory that a sample of the command's processes has found, or 0."""
        return 0

    def terminate_process_tree(
        self, phase: AttemptPhase, is_immediate: bool = False
    ) -> Iterator[float]:
        """Terminate all of the attempt's processes, and enter `phase` if there are any."""
        reaper = self.context.reaper
        process_tree = self.process_tree
        deadline = time.monotonic() + _ATTRIBUTION_TIMEOUT_SECONDS
        while True:
            if self.get_root_pids():
                self.set_phase(phase)
                yield from self.terminate_processes(
                    self.get_root_pids,
                    lambda: is_immediate or self.kill_requested_at < NO_DEADLINE,
                )
                deadline = time.monotonic() + _ATTRIBUTION_TIMEOUT_SECONDS
            if not reaper.has_unattributed_orphans(process_tree) or time.monotonic() >= deadline:
                return
            yield time.monotonic() + _ATTRIBUTION_POLL_SECONDS

    def remove_paths(self, paths: List[str]) -> Iterator[float]:
        """Remove `paths`. A child process removes the large trees, which can take minutes."""
        large_paths = remove_small_paths(paths)
        if not large_paths:
            return
        argv = ["sh", "-c", _REMOVE_TREES_SCRIPT, "sh", *large_paths]
        env = {b"PATH": b"/bin:/usr/bin:" + os.environb.get(b"PATH", b"")}
        env[tree.TOKEN_ENV_NAME] = self.process_tree.token
        devnull_fd = self.context.devnull_fd
        try:
            pid = spawn_process("/bin/sh", argv, env, (devnull_fd, devnull_fd, devnull_fd))
        except OSError as error:
            problem = f"{large_paths[0]} was not removed: {format_error_cause(error)}"
            self.send_user_message(UserMessageKind.FILE, f"{problem}. Remove it manually.")
            return
        self.context.reaper.register_child(self.process_tree, pid)
        yield from self.wait_for_process(pid, lambda: NO_DEADLINE)
        for path in remove_small_paths(large_paths):
            text = f"{path} could not be removed. Remove it manually."
            self.send_user_message(UserMessageKind.FILE, text)
