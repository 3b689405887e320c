"""Queries about any process on the node, through /proc and system calls."""

import errno
import os
import pwd
import time
from typing import List, NamedTuple, Optional, Tuple

from ..shared.node_info import read_proc_file
from .clock import round_to_microseconds
from .exits import UNKNOWN_EXIT, ProcessExit, decode_wait_status

_CLOCK_BOOTTIME = 7
# Indexes in /proc/PID/stat, counted from the state. The first is 0 unless the second is shown.
_WAITING_FIELD = 32
_EXIT_CODE_FIELD = 49


class ProcessInfo(NamedTuple):
    """The identity of a process, from /proc/PID/stat."""

    pid: int
    parent_pid: int
    group_id: int
    session_id: int  # as `get_session_id` defines it
    start_ticks: int  # clock ticks since boot
    name: bytes
    is_zombie: bool


def get_uptime_seconds() -> float:
    """Return the time since boot, which Linux uses for process start times; 0 if unavailable."""
    try:
        return round_to_microseconds(time.clock_gettime(_CLOCK_BOOTTIME))
    except OSError:
        return 0.0


def _read_stat_fields(path: str) -> Tuple[bytes, List[bytes]]:
    """Return the name in /proc/`path`/stat and the fields after it; none if it is gone."""
    head, _, tail = read_proc_file(f"{path}/stat").rpartition(b")")
    return head.partition(b"(")[2], tail.split()


def read_process_info(pid: int) -> Optional[ProcessInfo]:
    """Return the identity of `pid`, or None if /proc does not have it."""
    name, fields = _read_stat_fields(str(pid))
    if not fields:
        return None
    return ProcessInfo(
        pid=pid,
        parent_pid=int(fields[1]),
        group_id=int(fields[2]),
        session_id=int(fields[2] if int(fields[3]) == os.getsid(0) else fields[3]),
        start_ticks=int(fields[19]),
        name=name,
        is_zombie=fields[0] == b"Z" and fields[17] == b"1",  # not while other threads run
    )


def list_processes() -> List[ProcessInfo]:
    """Return every process on the node. This is slow, so it is used rarely."""
    names = os.listdir("/proc") if os.path.isdir("/proc") else []
    return list(filter(None, map(read_process_info, map(int, filter(str.isdigit, names)))))


def list_live_processes() -> List[ProcessInfo]:
    """Return every process on the node except zombies."""
    return [process for process in list_processes() if not process.is_zombie]


def list_child_pids(pid: int, processes: Optional[List[ProcessInfo]]) -> List[int]:
    """Return the children of `pid` among `processes`, or from /proc if `processes` is None."""
    if processes is not None:
        return [process.pid for process in processes if process.parent_pid == pid]
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    listings = [read_proc_file(f"{pid}/task/{thread_id}/children") for thread_id in thread_ids]
    return [int(child_pid) for listing in listings for child_pid in listing.split()]


def _read_user_ids(pid: int) -> List[int]:
    """Return the real, effective, saved and file system user id of `pid`; none if it is gone."""
    line = read_proc_file(f"{pid}/status").partition(b"\nUid:")[2].partition(b"\n")[0]
    return [int(field) for field in line.split()]


def read_process_user(pid: int) -> str:
    """Return the name of the user who runs `pid`."""
    for user_id in _read_user_ids(pid)[:1]:
        try:
            return "user " + pwd.getpwuid(user_id).pw_name
        except KeyError:
            return f"user {user_id}"
    return "another user"


def read_zombie_exit(process: ProcessInfo) -> Optional[ProcessExit]:
    """Return how `process` ended if it is a zombie, which need not be a child of this process."""
    if not process.is_zombie:
        return None
    fields = _read_stat_fields(str(process.pid))[1]
    # The kernel shows a status of 0 to a reader who may not trace the process.
    is_permitted = os.geteuid() == 0 or set(_read_user_ids(process.pid)) == {os.geteuid()}
    if len(fields) <= _EXIT_CODE_FIELD or not is_permitted or fields[_WAITING_FIELD] == b"0":
        return UNKNOWN_EXIT
    return decode_wait_status(int(fields[_EXIT_CODE_FIELD]))


def is_uninterruptible(pid: int) -> bool:
    """Return whether `pid` is a zombie, or each of its threads waits in the kernel for a device."""
    try:
        thread_ids = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    states = [_read_stat_fields(f"{pid}/task/{thread_id}")[1][:1] for thread_id in thread_ids]
    return all(state in ([b"D"], [b"Z"]) for state in states)


def _probe_process(pid: int) -> int:
    """Return the error number that signalling `pid` would give, or 0."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno or 0
    return 0


def is_process_present(pid: int) -> bool:
    """Return whether a process has the id `pid`. This does not need /proc."""
    return _probe_process(pid) != errno.ESRCH


def is_signal_denied(pid: int) -> bool:
    """Return whether `pid` belongs to another user, so that this process may not signal it."""
    return _probe_process(pid) == errno.EPERM


def is_process_group_alive(group_id: int) -> bool:
    """Return whether the group has a process that this user may signal."""
    try:
        os.killpg(group_id, 0)
    except OSError:
        return False
    return True


def get_session_id(pid: int) -> int:
    """Return the session of `pid`. If it has exited, that is the session that it may have led.

    In a batch job, attempts share this process's session, and the process group stands in for it.
    """
    try:
        session_id = os.getsid(pid)
        return os.getpgid(pid) if session_id == os.getsid(0) else session_id
    except OSError:
        return pid
