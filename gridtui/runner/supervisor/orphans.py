"""The processes of a dead worker, which the kernel passes to the supervisor, their subreaper."""

from collections import OrderedDict
from typing import Dict, List, Optional, Set, Tuple

from ..channel import ExitReply
from ..journal_records import ProcessRecord
from ..process import inspection, tree
from ..process.attributes import become_subreaper
from ..process.exits import ProcessExit, reap_exited_children
from ..process.inspection import ProcessInfo
from ..worker import WORKER_PROCESS_NAME

_MAX_REMEMBERED_EXITS = 8192


class OrphanReaper:
    """Reaps the supervisor's children, and remembers how they ended for the workers that ask."""

    def __init__(self) -> None:
        self.is_subreaper = become_subreaper()
        self._exits_by_pid: "OrderedDict[int, Tuple[Optional[ProcessInfo], ProcessExit]]"
        self._exits_by_pid = OrderedDict()

    def reap_children(self) -> List[Tuple[int, ProcessExit]]:
        """Reap the children that have exited, and return their pids and exits."""
        zombies: Dict[int, Optional[ProcessInfo]] = {}

        def read_zombie(pid: int, _: ProcessExit) -> None:
            zombies[pid] = inspection.read_process_info(pid)

        exits = reap_exited_children(read_zombie)
        for pid, process_exit in exits:
            process = zombies.get(pid)
            if process is None or process.group_id == pid:  # only these can be commands or hooks
                self._exits_by_pid[pid] = process, process_exit
                self._exits_by_pid.move_to_end(pid)
                if len(self._exits_by_pid) > _MAX_REMEMBERED_EXITS:
                    self._exits_by_pid.popitem(last=False)
        return exits

    def build_exit_reply(self, pid: int) -> ExitReply:
        """Return how the last reaped process with `pid` ended, if there was one."""
        process, process_exit = self._exits_by_pid.get(pid, (None, None))
        start_ticks = process.start_ticks if process else 0
        return ExitReply(pid, start_ticks, list(process_exit) if process_exit else None)

    def find_launched_process(
        self, record: ProcessRecord, token: bytes, parent_pids: Set[int], other_pids: Set[int]
    ) -> Optional[ProcessInfo]:
        """Return the process that a worker launched for `record` just before it died, if any.

        It has `token`, unless it has exited, cleared its environment or not yet called `exec`. Then
        it is a child of one of `parent_pids`, and not among `other_pids`.
        """
        reaped = [process for process, _ in self._exits_by_pid.values() if process]
        matches = []
        for process in sorted([*inspection.list_processes(), *reaped], key=lambda p: p.start_ticks):
            is_before_exec = process.name == WORKER_PROCESS_NAME
            is_leader = process.group_id == process.pid or is_before_exec
            is_new = process.pid not in other_pids and record.has_start_ticks(process.start_ticks)
            if not (is_leader and is_new):
                continue
            process_token = b"" if is_before_exec else tree.read_process_token(process.pid)
            if process_token == token and (process.parent_pid in parent_pids or not parent_pids):
                return process
            if not process_token and process.parent_pid in parent_pids:
                matches.append(process)
        return matches[0] if matches else None
