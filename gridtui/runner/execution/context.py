"""The services that all attempts of a worker share."""

import os
from typing import TYPE_CHECKING, Dict, List, Optional, Tuple

from ..channel import ExitReply
from ..journal import Journal
from ..journal_records import RecordKind
from ..process.activity import ActivityRecorder
from ..process.child_limits import apply_worker_limits
from ..process.exits import ProcessExit
from ..process.tree import ProcessReaper, ProcessTree
from ..shared.node_info import NodeInfo
from ..shared.process_limits import ProcessLimits, ResourceLimits, format_shortfall_warning
from ..shared.protocol import StepTemplate
from ..slot_table import SlotTable
from ..transport import Outbox
from .template import SetupRun
from .workspace import TempDirectoryPool

if TYPE_CHECKING:
    from ..transfer.manager import TransferManager


class RunnerContext:
    """A worker's journal, reaper, timers, and outbox to the supervisor."""

    def __init__(
        self,
        node: NodeInfo,
        journal: Journal,
        outbox: Outbox,
        activity: ActivityRecorder,
        slot_table: SlotTable,
    ) -> None:
        self.node = node
        self.journal = journal
        self.outbox = outbox
        self.activity = activity
        self.slot_table = slot_table
        self.supervisor_pid = activity.parent_pid
        self.reaper = ProcessReaper(self.record_exit)
        self.devnull_fd = os.open(os.devnull, os.O_RDWR)
        self.temp_directory_pool = TempDirectoryPool()
        self.transfer_manager: "Optional[TransferManager]" = None
        self.resume_deadlines: Dict[int, float] = {}  # by the id of each suspended attempt
        self.exit_replies: Dict[int, ExitReply] = {}  # by pid
        self.setup_runs: Dict[Tuple[int, Tuple[str, ...]], SetupRun] = {}  # by job id and lines
        self._child_limits: Optional[ResourceLimits] = None
        self._shortfalls: List[str] = []
        self._warned_job_id: Optional[int] = None

    def apply_limits(self, template: StepTemplate) -> ResourceLimits:
        """Give this worker the limits of its first `template`. Return those for children only."""
        if self._child_limits is None and template.process_limits:
            limits = ProcessLimits(*template.process_limits)
            self._child_limits, self._shortfalls = apply_worker_limits(limits)
        return self._child_limits or {}

    def take_limits_warning(self, job_id: int) -> Optional[str]:
        """Return a warning about limits that could not be raised, unless the job has had it."""
        if not self._shortfalls or job_id == self._warned_job_id:
            return None
        self._warned_job_id = job_id
        return format_shortfall_warning(self._shortfalls, f"the runner of {self.node.name}")

    def has_original_supervisor(self) -> bool:
        """Return whether the supervisor that forked this worker is still alive."""
        return os.getppid() == self.supervisor_pid

    def record_exit(self, tree: ProcessTree, pid: int, process_exit: ProcessExit) -> None:
        """Write the exit of a launched process to the journal now, so that it survives a kill."""
        if tree.attempt_id in self.journal.entries:  # `setup` precedes the start record
            self.journal.append_record(RecordKind.EXIT, tree.attempt_id, (pid, process_exit))
            self.journal.flush()

    def schedule_resume(self, attempt_id: int) -> None:
        """Resume the attempt in the next iteration of the event loop, if it is suspended."""
        if attempt_id in self.resume_deadlines:
            self.resume_deadlines[attempt_id] = 0.0

    def ensure_transfer_manager(self) -> "TransferManager":
        """Return the transfer manager, importing and creating it on first use."""
        if self.transfer_manager is None:
            from ..transfer.manager import TransferManager

            worker_name = os.path.splitext(os.path.basename(self.journal.path))[0]
            directory = f"{self.node.runner_directory}/sent/{worker_name}"
            self.transfer_manager = TransferManager(directory, self.outbox, self.schedule_resume)
        return self.transfer_manager
