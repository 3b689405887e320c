"""Finding, measuring and signalling processes through /proc."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_EXEC_TIMEOUT_SECONDS = 10
_VIRTUAL_SIZE_INDEX = 20
_CODE_START_INDEX = 23


class ResourceUsage(NamedTuple):
    """The resources that a process holds at one moment."""

    resident_kilobytes: float
    thread_count: float
    descriptor_count: float


def read_counter(pid: int, file_name: str, key: str) -> int:
    """Return the number after `key` in /proc/`pid`/`file_name`, such as "status" or "io"."""
    lines = Path(f"/proc/{pid}/{file_name}").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[key].split()[0])


def read_resource_usage(pid: int) -> ResourceUsage:
    return ResourceUsage(
        read_counter(pid, "status", "VmRSS"),
        read_counter(pid, "status", "Threads"),
        len(os.listdir(f"/proc/{pid}/fd")),
    )


def read_stat_fields(pid: int | str) -> list[str]:
    """Return the fields of /proc/`pid`/stat from the state on, or [] if it does not exist."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def find_pids_by_variable(*assignments: str) -> list[int]:
    """Return the other processes whose environment has one of `assignments`, each NAME=value."""
    entries = set(map(os.fsencode, assignments))
    pids = []
    seen_names = {str(os.getpid())}
    # A process may fork and exit between the listing and the read of its environment.
    while names := set(filter(str.isdigit, os.listdir("/proc"))) - seen_names:
        seen_names |= names
        pids += [int(name) for name in names if entries & _read_environment_entries(name)]
    return sorted(pids)


def signal_processes(pids: Iterable[int], signal_number: int) -> None:
    """Send `signal_number` to each of `pids` that still exists."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)


def kill_processes_by_variable(*assignments: str) -> set[int]:
    """Kill what `find_pids_by_variable` finds, and any replacement for it. Return their pids."""
    killed_pids = set()
    while pids := set(find_pids_by_variable(*assignments)) - killed_pids:
        killed_pids |= pids
        # An engine restarts its watchdog, and the reverse, so all are stopped before any is killed.
        for signal_number in signal.SIGSTOP, signal.SIGKILL:
            signal_processes(pids, signal_number)
    return killed_pids


def _read_environment_entries(pid: str) -> set[bytes]:
    """Return the environment of `pid`. It is empty during execve, so wait for that to finish."""
    path = Path(f"/proc/{pid}/environ")
    deadline = time.monotonic() + _EXEC_TIMEOUT_SECONDS
    with suppress(OSError):
        if not (data := path.read_bytes()):
            while _is_in_execve(pid) and time.monotonic() < deadline:
                time.sleep(0.001)
            data = path.read_bytes()
        return set(data.split(b"\0"))
    return set()


def _is_in_execve(pid: str) -> bool:
    """Return whether `pid` has an address space whose program has not been loaded completely."""
    fields = read_stat_fields(pid)
    return bool(fields) and fields[_VIRTUAL_SIZE_INDEX] != "0" and fields[_CODE_START_INDEX] == "0"


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of process `pid`."""
    user_ticks, system_ticks = map(int, read_stat_fields(pid)[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
