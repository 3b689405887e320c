"""Makes all processes of a batch job share the fate of those that its scheduler can see.

A scheduler may know a job only by its session or its process group, which a subjob can leave.

    gridtui-batch            the batch script's process, which the scheduler waits for
      gridtui-guard          in a session of its own, so that no signal to the job reaches it
        gridtui-runner       the supervisor, in the job's session and process group
          gridtui-worker
            subjobs          in the job's session, each with a process group of its own

The guard is a child subreaper, so every process of the job stays its descendant. It stops them
while the supervisor is stopped, and kills them when the supervisor or its own parent ends.
"""

import contextlib
import os
import select
import signal
import sys
import time
from math import inf
from typing import Callable, List, NoReturn, Optional, Set

from .process import exits, inspection, spawn, suspension
from .process.attributes import become_subreaper, set_process_name
from .process.event_loop import EventPoller

# Grid Engine sends SIGUSR2 before SIGKILL, and SIGUSR1 before SIGSTOP.
EVICTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGXCPU)
_KILL_POLL_SECONDS = 0.05


def fork_guarded_supervisor(
    job_name: bytes, send_heartbeat: Callable[[], None], heartbeat_seconds: float
) -> None:
    """Fork twice, and return only in the process that is to be the supervisor.

    After that has ended, `send_heartbeat` is called every `heartbeat_seconds` for as long as any
    other process is left. The engine retries no attempt of a job that is not silent.
    """
    suspension.start_measuring()
    spawn.keep_children_in_session()
    become_subreaper()
    parent_read_fd, parent_write_fd = os.pipe()
    guard_pid = os.fork()
    if guard_pid:
        set_process_name(b"gridtui-batch", job_name)
        _exit_with_descendants(_wait_for_guard(guard_pid), send_heartbeat, heartbeat_seconds)
    os.close(parent_write_fd)
    become_subreaper()
    ready_read_fd, ready_write_fd = os.pipe()
    supervisor_pid = os.fork()
    if supervisor_pid:
        os.setsid()
        os.close(ready_write_fd)
        set_process_name(b"gridtui-guard", job_name)
        exit_status = _guard_supervisor(supervisor_pid, parent_read_fd)
        _exit_with_descendants(exit_status, send_heartbeat, heartbeat_seconds)
    os.close(ready_write_fd)
    os.read(ready_read_fd, 1)  # returns once the guard has left the session
    os.close(ready_read_fd)
    os.close(parent_read_fd)
    set_process_name(b"gridtui-runner", job_name)


def _create_forwarding_poller(child_pid: int) -> EventPoller:
    """Return a poller, and pass eviction signals to `child_pid`, as they may reach only one."""

    def forward_signal(signal_number: int, _: object) -> None:
        _signal_processes([child_pid], signal_number)

    poller = EventPoller()
    signal.signal(signal.SIGUSR1, lambda *_: None)
    for signal_number in EVICTION_SIGNALS:
        signal.signal(signal_number, forward_signal)
    return poller


def _wait_for_guard(guard_pid: int) -> int:
    """Measure suspensions until the guard exits, and return its exit status."""
    poller = _create_forwarding_poller(guard_pid)
    while True:
        suspension.record_tick()
        pid, wait_status = os.waitpid(guard_pid, os.WNOHANG)
        if pid:
            return exits.decode_wait_status(wait_status).exit_status
        poller.wait_for_events({}, time.monotonic() + suspension.TICK_SECONDS)


def _guard_supervisor(supervisor_pid: int, parent_fd: int) -> int:
    """Follow the supervisor's stops until it exits or `parent_fd` closes. Return an exit status."""
    poller = _create_forwarding_poller(supervisor_pid)
    stopped_pids: Set[int] = set()
    while True:
        pid, wait_status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if not pid and poller.wait_for_events({parent_fd: select.POLLIN}, inf):
            return 128 + signal.SIGKILL
        if pid != supervisor_pid:
            continue
        if os.WIFSTOPPED(wait_status):
            _stop_descendants(supervisor_pid, stopped_pids)
        elif os.WIFCONTINUED(wait_status):
            _signal_processes(list(stopped_pids & set(_list_descendant_pids())), signal.SIGCONT)
            stopped_pids.clear()
        else:
            return exits.decode_wait_status(wait_status).exit_status


def _stop_descendants(supervisor_pid: int, stopped_pids: Set[int]) -> None:
    """Stop all descendants but the supervisor, including any forked meanwhile, and record them."""
    while True:
        pids = set(_list_descendant_pids()) - stopped_pids - {supervisor_pid}
        if not pids:
            return
        _signal_processes(list(pids), signal.SIGSTOP)
        stopped_pids |= pids


def _exit_with_descendants(
    exit_status: int, send_heartbeat: Callable[[], None], heartbeat_seconds: float
) -> NoReturn:
    """Kill all descendants, wait until they have exited, and exit with `exit_status`."""
    for signal_number in EVICTION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    next_heartbeat_at = time.monotonic() + heartbeat_seconds
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            pids = _list_descendant_pids()
            if not pids and not inspection.read_process_info(os.getpid()):
                break  # without /proc, they cannot be found
            _signal_processes(pids, signal.SIGKILL)
            if time.monotonic() >= next_heartbeat_at:
                next_heartbeat_at = time.monotonic() + heartbeat_seconds
                send_heartbeat()
            time.sleep(_KILL_POLL_SECONDS)
    sys.stderr.flush()
    os._exit(exit_status)


def _list_descendant_pids() -> List[int]:
    has_children_file = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
    processes: Optional[List[inspection.ProcessInfo]] = None
    if not has_children_file:
        processes = inspection.list_live_processes()
    pids = [os.getpid()]
    for pid in pids:
        pids += inspection.list_child_pids(pid, processes)
    return pids[1:]


def _signal_processes(pids: List[int], signal_number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal_number)
