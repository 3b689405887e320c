"""Tracking which processes belong to which attempt, and reaping and signalling them.

A worker is a child subreaper, so a process that an attempt orphans becomes the worker's child.
An orphan is attributed to an attempt by the token in its environment, or else by its session id.
An orphan with neither may belong to any attempt that was active when it appeared, and is
terminated with the last of those attempts.
"""

import contextlib
import os
import signal
from typing import Callable, Dict, Iterable, List, Optional, Set

from ..shared.node_info import read_proc_file
from .attributes import become_subreaper
from .exits import ProcessExit, reap_exited_children
from .inspection import (
    get_session_id,
    is_process_group_alive,
    list_child_pids,
    list_live_processes,
    read_process_info,
)

TOKEN_ENV_NAME = b"GRIDTUI_TOKEN"


def signal_process_groups(pids: Iterable[int], signal_numbers: List[int]) -> None:
    """Send each of `signal_numbers` to the groups of `pids`.

    Signalling whole groups includes processes that are being forked at the same time.
    """
    group_ids = set()
    for pid in pids:
        try:
            group_ids.add(os.getpgid(pid))
        except OSError:
            group_ids.add(pid)  # the process has exited, but a group that it led may still exist
    for group_id in group_ids - {os.getpgrp()}:
        with contextlib.suppress(OSError):
            for signal_number in signal_numbers:
                os.killpg(group_id, signal_number)


def read_process_token(pid: int) -> bytes:
    """Return the value of GRIDTUI_TOKEN in the environment of `pid`; empty if it has none."""
    environment = b"\0" + read_proc_file(f"{pid}/environ")
    return environment.partition(b"\0" + TOKEN_ENV_NAME + b"=")[2].partition(b"\0")[0]


class ProcessTree:
    """The processes of one attempt, as far as `ProcessReaper` has identified them."""

    def __init__(self, attempt_id: int, token: bytes) -> None:
        self.attempt_id = attempt_id
        self.token = token
        self.session_ids: Set[int] = set()
        self.child_pids: Set[int] = set()  # unreaped children of the worker, including orphans
        self.exits_by_pid: Dict[int, Optional[ProcessExit]] = {}  # None until the process exits
        self.find_adopted_pids: Optional[Callable[[], Set[int]]] = None
        """Returns the processes that a previous worker launched, and their descendants."""
        self.abandoned_pids: Set[int] = set()

    def abandon_processes(self, pids: List[int]) -> None:
        """Treat `pids` as having exited by the SIGKILL that is pending for them."""
        self.abandoned_pids.update(pids)
        for pid in pids:
            if pid in self.exits_by_pid and self.exits_by_pid[pid] is None:
                self.exits_by_pid[pid] = ProcessExit(128 + signal.SIGKILL, signal.SIGKILL)


class ProcessReaper:
    """Reaps a worker's child processes, and attributes each to an attempt's `ProcessTree`.

    An owner of None means that the process is kept running in the background.
    """

    def __init__(self, on_exit: Callable[[ProcessTree, int, ProcessExit], None]) -> None:
        """Call `on_exit` for each launched process that has exited, before it is reaped."""
        self._on_exit = on_exit
        # Without /proc, the orphans that this process adopts could not be listed.
        self._is_subreaper = bool(read_process_info(os.getpid())) and become_subreaper()
        self._trees_by_token: Dict[bytes, ProcessTree] = {}
        self._trees_by_session_id: Dict[int, ProcessTree] = {}  # ids are reused; the latest wins
        self._owners_by_pid: Dict[int, Optional[ProcessTree]] = {}
        self._candidates_by_pid: Dict[int, Set[Optional[ProcessTree]]] = {}  # unattributed orphans
        self._is_attribution_current = False
        self._children_fd: Optional[int] = None
        with contextlib.suppress(OSError):
            self._children_fd = os.open(f"/proc/self/task/{os.getpid()}/children", os.O_RDONLY)

    def register_child(self, tree: ProcessTree, pid: int) -> None:
        """Add the newly spawned session leader `pid` to `tree`."""
        self._trees_by_token[tree.token] = tree
        self._owners_by_pid[pid] = tree
        self._register_session(tree, pid)
        tree.child_pids.add(pid)
        tree.exits_by_pid[pid] = None

    def _register_session(self, tree: ProcessTree, session_id: int) -> None:
        tree.session_ids.add(session_id)
        self._trees_by_session_id[session_id] = tree

    def _list_owned_sessions(self, tree: ProcessTree) -> List[int]:
        return [sid for sid in tree.session_ids if self._trees_by_session_id.get(sid) is tree]

    def release_tree(self, tree: ProcessTree, keep_background: bool) -> None:
        """Stop tracking `tree`. With `keep_background`, its possible orphans are never killed."""
        if keep_background:
            self.attribute_orphans()
        self._trees_by_token.pop(tree.token, None)
        for session_id in tree.session_ids:
            if self._trees_by_session_id.get(session_id) is tree:
                del self._trees_by_session_id[session_id]
        for pid in tree.child_pids:
            self._owners_by_pid[pid] = None
        for candidates in self._candidates_by_pid.values():
            if tree in candidates:
                candidates.remove(tree)
                if keep_background:
                    candidates.add(None)

    def reap_children(self) -> List[int]:
        """Reap the children that have exited, and return the ids of their attempts."""
        attempt_ids = []
        self._is_attribution_current = False
        for pid, process_exit in reap_exited_children(self._report_exit):
            self._candidates_by_pid.pop(pid, None)
            tree = self._owners_by_pid.pop(pid, None)
            if tree is None:
                continue
            tree.child_pids.discard(pid)
            attempt_ids.append(tree.attempt_id)
            if pid in tree.exits_by_pid and tree.exits_by_pid[pid] is None:
                tree.exits_by_pid[pid] = process_exit
        return attempt_ids

    def _report_exit(self, pid: int, process_exit: ProcessExit) -> None:
        tree = self._owners_by_pid.get(pid)
        if tree and pid in tree.exits_by_pid:
            self._on_exit(tree, pid, process_exit)

    def has_unattributed_orphans(self, tree: ProcessTree) -> bool:
        """Return whether an orphan with no known owner may belong to `tree`.

        This can be temporary, because the token of a process is unreadable during `exec`.
        """
        self.attribute_orphans()
        return any(tree in candidates for candidates in self._candidates_by_pid.values())

    def is_tree_empty(self, tree: ProcessTree) -> bool:
        """Return True if `tree` is known to have no process. This is cheaper than listing them."""
        if not self._is_subreaper or tree.find_adopted_pids:
            return False
        self.attribute_orphans()
        return not tree.child_pids and not self._candidates_by_pid

    def get_root_pids(self, tree: ProcessTree) -> Set[int]:
        """Return the processes from which all other processes of `tree` descend."""
        if self._is_subreaper:
            self.attribute_orphans()
            pids = {pid for pid, trees in self._candidates_by_pid.items() if trees == {tree}}
        else:
            pids = set(filter(is_process_group_alive, self._list_owned_sessions(tree)))
        if tree.find_adopted_pids:
            pids |= tree.find_adopted_pids()
        return (pids | tree.child_pids) - tree.abandoned_pids

    def signal_tree(
        self, tree: ProcessTree, root_pids: Iterable[int], signal_number: int
    ) -> List[int]:
        """Send `signal_number` and SIGCONT to `root_pids` and their descendants. Return them."""
        pids = self.list_tree_pids(tree, root_pids)
        signal_process_groups(pids, [signal_number, signal.SIGCONT])
        return pids

    def list_tree_pids(self, tree: ProcessTree, root_pids: Iterable[int]) -> List[int]:
        """Return `root_pids` and all their descendants, which are about to be signalled."""
        pids = list(root_pids)
        processes = list_live_processes() if self._children_fd is None else None
        for pid in pids:
            pids += list_child_pids(pid, processes)
            # The session id will identify this process if the signal kills only its parent.
            self._register_session(tree, get_session_id(pid))
        return pids

    def attribute_orphans(self) -> None:
        """Find the owners of new orphans. This scans at most once for each `reap_children` call."""
        if self._is_attribution_current or not self._is_subreaper:
            return
        self._is_attribution_current = True
        for pid in self._list_own_child_pids():
            if pid in self._owners_by_pid:
                continue
            token = read_process_token(pid)
            tree = self._trees_by_token.get(token) or self._trees_by_session_id.get(
                get_session_id(pid)
            )
            if tree or token:
                self._owners_by_pid[pid] = tree
                self._candidates_by_pid.pop(pid, None)
                if tree:
                    tree.child_pids.add(pid)
            elif pid not in self._candidates_by_pid:
                owners = set(self._owners_by_pid.values()).union(*self._candidates_by_pid.values())
                self._candidates_by_pid[pid] = set(self._trees_by_token.values())
                if None in owners:  # a background process may be its ancestor too
                    self._candidates_by_pid[pid].add(None)

    def _list_own_child_pids(self) -> Iterable[int]:
        if self._children_fd is None:
            return list_child_pids(os.getpid(), list_live_processes())
        listing = b""
        while True:
            page = os.pread(self._children_fd, 4096, len(listing))
            listing += page
            if len(page) < 4000:
                return map(int, listing.split())
