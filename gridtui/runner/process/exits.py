"""How a process has ended, and reaping the children that have."""

import os
import resource
import signal
import sys
from typing import Callable, List, NamedTuple, Optional, Tuple

from .clock import round_to_microseconds

_ANY_CHILD = -1
_MAXRSS_TOLERANCE_BYTES = 2 * 1024 * 1024  # the kernel's counters are approximate
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class ProcessExit(NamedTuple):
    """The exit status and resource usage of a reaped process."""

    exit_status: int  # 128 + the signal number if killed
    signal_number: int = 0
    has_core_dump: bool = False
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0


UNKNOWN_EXIT = ProcessExit(exit_status=-1)
"""The exit of an adopted process that no process of the runner could reap."""


def format_process_exit(process_exit: Optional[ProcessExit]) -> str:
    """Return text such as "status 1" or "killed by SIGTERM"; empty if `process_exit` is None."""
    if process_exit == UNKNOWN_EXIT:
        return "status unknown"
    if process_exit and process_exit.signal_number:
        names = {member.value: member.name for member in signal.Signals}
        number = process_exit.signal_number
        return "killed by " + names.get(number, f"signal {number}")
    return f"status {process_exit.exit_status}" if process_exit else ""


def decode_wait_status(
    wait_status: int, cpu_seconds: float = 0.0, peak_memory_bytes: int = 0
) -> ProcessExit:
    """Return the exit that `wait_status` describes, with the given resource usage."""
    signal_number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else 0
    exit_status = 128 + signal_number if signal_number else os.WEXITSTATUS(wait_status)
    has_core_dump = os.WCOREDUMP(wait_status)
    return ProcessExit(exit_status, signal_number, has_core_dump, cpu_seconds, peak_memory_bytes)


def reap_exited_children(
    before_reap: Callable[[int, ProcessExit], None],
) -> List[Tuple[int, ProcessExit]]:
    """Reap the children that have exited, and return their pids and exits.

    `before_reap` is called while each is still a zombie, with an exit that has no resource usage.
    """
    exits = []
    try:
        while True:
            pid = _peek_exited_child(before_reap) if hasattr(os, "waitid") else _ANY_CHILD
            if not pid:
                break
            pid, wait_status, usage = os.wait4(pid, os.WNOHANG)
            if not pid:
                break
            cpu_seconds = round_to_microseconds(usage.ru_utime + usage.ru_stime)
            memory_bytes = _get_own_peak_memory(usage.ru_maxrss)
            exits.append((pid, decode_wait_status(wait_status, cpu_seconds, memory_bytes)))
    except ChildProcessError:
        pass
    return exits


def _peek_exited_child(on_exit: Callable[[int, ProcessExit], None]) -> int:
    """Call `on_exit` for one zombie child and return its pid, or return 0 if there is none."""
    child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if child is None:
        return 0
    if child.si_code == os.CLD_EXITED:
        process_exit = ProcessExit(child.si_status)
    else:
        is_dumped = child.si_code == os.CLD_DUMPED
        process_exit = ProcessExit(128 + child.si_status, child.si_status, is_dumped)
    on_exit(child.si_pid, process_exit)
    return child.si_pid


def _get_own_peak_memory(child_maxrss: int) -> int:
    """Return a child's peak in bytes, or 0 if that may be the memory it shared before its exec."""
    child_bytes = child_maxrss * _MAXRSS_UNIT_BYTES
    shared_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES
    return child_bytes if child_bytes > shared_bytes + _MAXRSS_TOLERANCE_BYTES else 0
