"""Following the processes that another worker launched, which are not children of this one."""

import os
import time
from typing import Dict, List, Optional, Set

from ..channel import ExitQuery
from ..journal_records import JournalEntry, ProcessRecord
from ..process import inspection, tree
from ..process.exits import UNKNOWN_EXIT, ProcessExit
from ..process.inspection import ProcessInfo
from ..process.pidfd import open_pidfd, read_pidfd_exit
from ..process.tree import ProcessTree
from .context import RunnerContext

POLL_SECONDS = 0.1


class ProcessSnapshot:
    """A briefly cached listing of the node's processes, shared by all adopted attempts."""

    def __init__(self) -> None:
        self.expires_at = 0.0
        self._tokens: Dict[ProcessInfo, bytes] = {}

    def get_process_tokens(self) -> Dict[ProcessInfo, bytes]:
        """Return the token of each live process, except those of init and the kernel."""
        if time.monotonic() >= self.expires_at:
            self._tokens = {
                process: tree.read_process_token(process.pid)
                for process in inspection.list_live_processes()
                if process.group_id not in (os.getpgrp(), 0, 1)
            }
            self.expires_at = time.monotonic() + POLL_SECONDS / 2
        return self._tokens


class AdoptedProcesses:
    """The processes of one attempt that were launched before its worker died.

    A pid alone identifies none of them, as pids are reused.
    """

    def __init__(
        self,
        context: RunnerContext,
        process_tree: ProcessTree,
        entry: JournalEntry,
        snapshot: ProcessSnapshot,
    ) -> None:
        self._context = context
        self._tree = process_tree
        self._snapshot = snapshot
        self._records = [record for record in entry.processes.values() if record.pid]
        self._queried_pids: Set[int] = set()
        self._known_processes: Set[ProcessInfo] = set()
        self._owned_session_ids: Set[int] = set()
        self._pidfds_by_pid: Dict[int, int] = {}
        for record in self._records:
            assert record.pid
            process_tree.exits_by_pid[record.pid] = entry.exits_by_pid.get(record.pid)
            if record.pid not in entry.exits_by_pid:
                self._open_pidfd(record.pid, record)
        process_tree.find_adopted_pids = self.find_pids

    def _open_pidfd(self, pid: int, record: ProcessRecord) -> None:
        """Keep the status of `pid` readable, even if its last gridtui ancestor is killed."""
        # The first check keeps the system call from other kernels, the second from a reused pid.
        fd = open_pidfd(pid) if _is_process_of(pid, record) else None
        if fd is not None and _is_process_of(pid, record):
            self._pidfds_by_pid[pid] = fd
        elif fd is not None:
            os.close(fd)

    def poll_exits(self) -> None:
        """Record the exit of each launched process that has ended, with its status if possible."""
        for record in self._records:
            pid = record.pid
            if pid and self._tree.exits_by_pid[pid] is None:
                process_exit = self._get_exit(pid, record)
                if process_exit and pid in self._pidfds_by_pid:
                    fd = self._pidfds_by_pid.pop(pid)
                    if process_exit == UNKNOWN_EXIT:
                        process_exit = read_pidfd_exit(fd)
                    os.close(fd)
                if process_exit:
                    self._tree.exits_by_pid[pid] = process_exit
                    self._context.record_exit(self._tree, pid, process_exit)
                    self._snapshot.expires_at = 0.0

    def _get_exit(self, pid: int, record: ProcessRecord) -> Optional[ProcessExit]:
        """Return how the process ended, or None if it runs or the supervisor has yet to reply."""
        context = self._context
        process = inspection.read_process_info(pid)
        if process and record.has_start_ticks(process.start_ticks):
            self._owned_session_ids.add(pid)
            is_reaped_soon = process.parent_pid == context.supervisor_pid
            # A blocked worker that has been killed stays the parent, and reaps nothing.
            return inspection.read_zombie_exit(process) if not is_reaped_soon else None
        if process is None and inspection.is_process_present(pid):
            return None  # there is no /proc, or it hides the process
        if not context.has_original_supervisor():
            return UNKNOWN_EXIT
        if pid not in self._queried_pids:
            self._queried_pids.add(pid)
            context.outbox.queue_message(ExitQuery(pid))
        reply = context.exit_replies.pop(pid, None)
        if reply is None:
            return None
        is_same_process = not reply.start_ticks or record.has_start_ticks(reply.start_ticks)
        if reply.process_exit and is_same_process:
            self._owned_session_ids.add(pid)
            return ProcessExit(*reply.process_exit)
        return UNKNOWN_EXIT

    def find_pids(self) -> Set[int]:
        """Return the attempt's live processes, found by token, by session and by descent."""
        own_token = self._tree.token
        tokens = self._snapshot.get_process_tokens()
        if not tokens:  # without /proc, only the recorded process groups are known
            return set(filter(inspection.is_process_group_alive, self._list_launched_pids()))
        candidates = [process for process, token in tokens.items() if token in (b"", own_token)]
        identities = {(process.pid, process.start_ticks) for process in self._known_processes}
        self._owned_session_ids &= {process.session_id for process in tokens}
        frontier = {
            process
            for process, token in tokens.items()
            if token == own_token
            or (process.pid, process.start_ticks) in identities
            or (process.session_id in self._owned_session_ids and not token)
            or self._is_launched_process(process)
        }
        self._known_processes = set()
        while frontier:
            self._known_processes |= frontier
            pids = {process.pid for process in frontier}
            session_ids = {process.session_id for process in frontier}
            related = {p for p in candidates if p.parent_pid in pids or p.session_id in session_ids}
            frontier = related - self._known_processes
        return {process.pid for process in self._known_processes}

    def _is_launched_process(self, process: ProcessInfo) -> bool:
        return any(
            record.pid == process.pid and record.has_start_ticks(process.start_ticks)
            for record in self._records
        )

    def _list_launched_pids(self) -> List[int]:
        return [record.pid for record in self._records if record.pid]


def _is_process_of(pid: int, record: ProcessRecord) -> bool:
    """Return whether /proc shows that `pid` is the process whose launch `record` describes."""
    process = inspection.read_process_info(pid)
    return process is not None and record.has_start_ticks(process.start_ticks)
