"""The supervisor's record of one worker, and of the attempts that are assigned to it."""

import contextlib
import os
import signal
import socket
from typing import Dict, List, Optional, Set

from ..channel import Channel, TransferReset
from ..execution.manager import Handover
from ..journal import Journal
from ..journal_records import JournalEntry
from ..pending_queue import PendingAttempt
from ..process.activity import Activity, ActivityRecorder
from ..shared import protocol
from ..shared.filesystem import encode_utf8, remove_small_paths
from ..shared.framing import RunnerMessage
from ..shared.node_info import NodeInfo
from ..slot_table import SlotTable
from ..unix_sockets import connect_socket, create_listener
from ..worker import WORKER_PROCESS_NAME, WorkerService, get_socket_path
from .child_process import ChildProcess

# A worker is blocked after this many checks without progress. They are counted, and not timed, so
# that a suspension of the whole runner does not look like one.
_BLOCKED_AT_PATH_CHECK_COUNT = 4
_BLOCKED_ELSEWHERE_CHECK_COUNT = 10


def get_process_settings(template: protocol.StepTemplate) -> object:
    """Return the settings of `template` that a worker applies to itself, and cannot undo."""
    return template.process_limits


class AssignedAttempt:
    """An attempt that has been sent to a worker and has no result yet."""

    __slots__ = (
        "cancels",
        "crash_count",
        "is_revoked",
        "pending",
        "progress",
        "slot_count",
        "worker",
    )

    def __init__(
        self, worker: "WorkerHandle", pending: Optional[PendingAttempt], slot_count: int
    ) -> None:
        self.worker = worker
        self.pending = pending
        """None if it is known only from a journal, which must not hold the job's environment."""
        self.slot_count = slot_count
        self.progress: Optional[protocol.AttemptProgress] = None
        self.cancels: List[protocol.CancelRequest] = []
        self.is_revoked = False
        self.crash_count = 0  # how many of its workers failed with an exception


class WorkerHandle:
    """A worker that this supervisor has forked, has yet to fork, or has taken over."""

    def __init__(self, node: NodeInfo, worker_id: int) -> None:
        self.id = worker_id
        self._node = node
        self.journal_path = f"{node.runner_directory}/worker-{worker_id}.journal"
        self.process: Optional[ChildProcess] = None  # only if this supervisor forked it
        self.inherited_pid = 0  # only if another supervisor did
        self.channel: Optional[Channel] = None
        self.attempts: Dict[int, AssignedAttempt] = {}
        self.slot_count = 0  # of `attempts`
        self.job_id: Optional[int] = None  # None if it gets no new attempts
        self.process_settings: object = None
        self.has_cached_inputs = False
        self.prefetch_limit: Optional[protocol.PrefetchLimit] = None  # the last one sent
        self.pending_ack_ids: List[int] = []
        self.pending_reset_count = 0
        """The number of `TransferReset` messages that it has not echoed."""
        self.has_responded = False  # since the last check
        self.stalled_check_count = 0
        self.idle_check_count = 0
        self.is_blocked = False
        self.is_killed = False
        self.attempt_ids_to_stop: Set[int] = set()  # while it is blocked
        self.was_forked_to_stop = False  # its attempt had to be stopped in a blocked worker
        self.skips_files = False  # its attempt is to end without accessing any path
        self.recovered_entries: Dict[int, JournalEntry] = {}  # until it is forked
        self.predecessor: Optional[WorkerHandle] = None  # until it is forked
        self._templates: Dict[int, protocol.StepTemplate] = {}
        self._sequence_number = 0

    def fork_process(self, generation: str, allows_takeover: bool, slot_table: SlotTable) -> None:
        """Create the worker's journal and socket, and fork it. Raise OSError on failure."""
        journal: Optional[Journal] = None
        listener: Optional[socket.socket] = None
        handover = Handover(
            requests={key: value.pending for key, value in self.attempts.items() if value.pending},
            cancels=[cancel for attempt in self.attempts.values() for cancel in attempt.cancels],
            skips_files=self.skips_files,
        )

        def run_worker(channel: Channel, activity: ActivityRecorder) -> None:
            assert journal
            service = WorkerService(self._node, journal, channel, listener, activity, slot_table)
            service.run_event_loop(handover)

        try:
            journal = Journal(self.journal_path, generation)
            journal.import_entries(self.recovered_entries)
            if allows_takeover:
                listener = create_listener(get_socket_path(self.journal_path))
            fds = [journal.fd, slot_table.lock_fd, *([listener.fileno()] if listener else [])]
            self.process = ChildProcess(WORKER_PROCESS_NAME, self._node.name, run_worker, fds)
        except OSError:
            self.remove_files()
            raise
        finally:
            if journal:
                os.close(journal.fd)
            if listener:
                listener.close()
        self.channel = self.process.channel
        self.recovered_entries = {}

    def try_connect(self) -> bool:
        """Connect to the worker of a previous supervisor, and return False if it has exited."""
        try:
            self.channel = Channel(connect_socket(get_socket_path(self.journal_path)).detach())
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        return True

    def kill(self) -> None:
        """Send SIGKILL to the worker, so that it does nothing more when its access returns."""
        self.is_killed = True
        if self.process:
            self.process.kill()
        elif self.channel and self.channel.transport and self.inherited_pid:
            with contextlib.suppress(OSError):  # the open channel shows that the pid is not reused
                os.kill(self.inherited_pid, signal.SIGKILL)

    def remove_files(self) -> None:
        """Remove the worker's journal and socket."""
        remove_small_paths([self.journal_path, get_socket_path(self.journal_path)])

    def remove_input_cache(self) -> None:
        """Remove the inputs that the worker had cached when it died."""
        directory = encode_utf8(f"{self._node.runner_directory}/sent/worker-{self.id}")
        if os.path.isdir(directory):
            import shutil

            shutil.rmtree(directory, ignore_errors=True)

    def send_message(self, message: RunnerMessage) -> None:
        """Queue `message`. It is discarded if the worker has no process."""
        if self.channel:
            self.channel.queue_message(message)

    def send_start(self, pending: PendingAttempt) -> None:
        """Queue the start of an attempt, after its template if the worker does not have that."""
        assert self.channel
        template = pending.template
        if self._templates.get(template.template_id) is not template:
            self._templates[template.template_id] = template
            self.channel.queue_message(template)
            self.has_cached_inputs |= bool(template.staging)
        self.channel.queue_message(pending.start_request)

    def discard_templates(self, template_ids: Optional[List[int]] = None) -> None:
        """Release the templates with `template_ids`, or all templates."""
        keys = list(self._templates) if template_ids is None else template_ids
        known_ids = [key for key in keys if self._templates.pop(key, None)]
        if known_ids:
            self.send_message(protocol.DiscardTemplatesRequest(known_ids))

    def reset_transfers(self) -> None:
        """Make the worker restart its transfers. Until it has, its transfer messages are stale."""
        if self.channel:
            self.pending_reset_count += 1
            self.channel.queue_message(TransferReset())

    def read_activity(self) -> Activity:
        """Return the worker's last access. It is empty for the worker of another supervisor."""
        return self.process.activity.read_activity() if self.process else Activity(0, 0, "")

    def check_blocked(self) -> bool:
        """Count one periodic check, and return whether the worker has stopped making progress."""
        activity = self.read_activity()
        if self.has_responded or activity.sequence_number != self._sequence_number:
            self.stalled_check_count = 0
        else:
            self.stalled_check_count += 1
        if self.stalled_check_count == 1:
            self.send_message(protocol.Ping(0.0))
        self.has_responded = False
        self._sequence_number = activity.sequence_number
        limit = _BLOCKED_AT_PATH_CHECK_COUNT if activity.path else _BLOCKED_ELSEWHERE_CHECK_COUNT
        return self.stalled_check_count >= limit
