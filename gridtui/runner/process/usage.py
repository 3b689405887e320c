"""Samples the CPU time and memory of process trees from /proc. It needs no root and no cgroup.

A sample reads two small files for each process, and adds up their resident sizes. That sum counts a
shared page once for each process, so it is only an upper bound. The proportional size counts it
once, but the kernel must walk the page tables to find it, so it is measured only when it matters.
"""

import os
import re
import time
from typing import Iterable, List, NamedTuple, Optional

from .inspection import list_child_pids, list_live_processes

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_READ_BYTES = 65536
_PF_FORKNOEXEC = 0x40
_HAS_CHILDREN_FILES = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_UNRECLAIMABLE_PSS_PATTERN = re.compile(rb"^Pss_(?:Anon|Shmem): +([0-9]+)", re.MULTILINE)
_PSS_PATTERN = re.compile(rb"^Pss: +([0-9]+)", re.MULTILINE)
# Memory can also grow with no page fault that shows it, as when small pages become huge ones.
_MAX_MEASUREMENT_AGE_SECONDS = 30.0
_PEAK_TOLERANCE = 1.1
_PEAK_MEASUREMENT_DUTY = 0.003


class ProcessUsage(NamedTuple):
    """The counters of one process. CPU time and faults include the children that it has reaped."""

    pid: int
    cpu_ticks: int
    fault_count: int
    resident_bytes: int  # 0 for a child of vfork, which still runs in its parent's memory


class TreeUsage(NamedTuple):
    """One sample of a process tree."""

    processes: List[ProcessUsage]

    @property
    def cpu_seconds(self) -> float:
        return sum(process.cpu_ticks for process in self.processes) / _TICKS_PER_SECOND

    @property
    def resident_bytes(self) -> int:
        """An upper bound of the tree's memory."""
        return sum(process.resident_bytes for process in self.processes)

    @property
    def fault_count(self) -> int:
        return sum(process.fault_count for process in self.processes)


def _read_file(path: str) -> bytes:
    """Return the content of a file in /proc, or b"". This is twice as fast as `open`."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    chunks = [b""]
    try:
        chunks[0] = os.read(fd, _READ_BYTES)
        # The kernel returns about a page at a time.
        while len(chunks[-1]) > _PAGE_BYTES // 4:
            chunks.append(os.read(fd, _READ_BYTES))
    except OSError:
        return b""
    finally:
        os.close(fd)
    return b"".join(chunks)


def sample_process_tree(root_pids: Iterable[int]) -> TreeUsage:
    """Return the usage of `root_pids` and their descendants. It is empty if there is no /proc."""
    all_processes = None if _HAS_CHILDREN_FILES else list_live_processes()
    frontier = [(pid, [b""]) for pid in root_pids]
    processes = {}
    for pid, parent_sizes in frontier:
        # proc(5) numbers these fields from 3.
        fields = _read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 22)
        if not fields or pid in processes:
            continue
        sizes = fields[20:22]  # virtual and resident
        is_vfork_child = sizes == parent_sizes and int(fields[6]) & _PF_FORKNOEXEC
        processes[pid] = ProcessUsage(
            pid=pid,
            cpu_ticks=sum(map(int, fields[11:15])),
            fault_count=sum(map(int, fields[7:11])),
            resident_bytes=0 if is_vfork_child else int(fields[21]) * _PAGE_BYTES,
        )
        child_pids: Iterable[int]
        if fields[17] == b"1" and all_processes is None:  # one thread
            child_pids = map(int, _read_file(f"/proc/{pid}/task/{pid}/children").split())
        else:
            child_pids = list_child_pids(pid, all_processes)
        frontier += [(child_pid, sizes) for child_pid in child_pids]
    return TreeUsage(list(processes.values()))


def measure_memory_bytes(usage: TreeUsage) -> int:
    """Return the memory of the sampled processes, with each shared page counted once.

    Pages of files are left out if the kernel lists them separately, as it can reclaim them.
    """
    return sum(_measure_process(process) for process in usage.processes if process.resident_bytes)


def estimate_memory_bytes(usage: TreeUsage) -> int:
    """Return the tree's memory for display. It is measured only if sharing could distort it."""
    largest_bytes = max((process.resident_bytes for process in usage.processes), default=0)
    if usage.resident_bytes <= largest_bytes * _PEAK_TOLERANCE:
        return usage.resident_bytes
    return measure_memory_bytes(usage)


def _measure_process(process: ProcessUsage) -> int:
    directory = f"/proc/{process.pid}"
    text = _read_file(f"{directory}/smaps_rollup") or _read_file(f"{directory}/smaps")
    sizes = _UNRECLAIMABLE_PSS_PATTERN.findall(text) or _PSS_PATTERN.findall(text)
    if sizes:
        return 1024 * sum(map(int, sizes))
    # The process has exited, or it hides its mappings. Count its unshared resident pages.
    pages = _read_file(f"{directory}/statm").split()
    return _PAGE_BYTES * (int(pages[1]) - int(pages[2])) if pages else 0


class _Measurement(NamedTuple):
    memory_bytes: int
    resident_bytes: int
    fault_count: int
    measured_at: float  # monotonic time


class MemoryMonitor:
    """Follows one process tree: its peak memory, and whether it is over a nonzero limit."""

    # All trees of this process share one time budget for measurements that only find a peak.
    _next_peak_measurement_at = 0.0

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.peak_bytes = 0
        self._latest: Optional[_Measurement] = None

    def find_excess(self, root_pids: Iterable[int]) -> Optional[int]:
        """Take a sample, and return the tree's memory if it is over the limit, or else None."""
        root_pids = list(root_pids)
        usage = sample_process_tree(root_pids)
        upper_bound = self._estimate_upper_bound(usage)
        if 0 < self.limit_bytes < upper_bound:
            memory_bytes = self._measure_memory(usage)
            # If a process exits or is forked during a measurement, its pages can count twice.
            if memory_bytes > self.limit_bytes:
                memory_bytes = min(
                    memory_bytes, self._measure_memory(sample_process_tree(root_pids))
                )
            self.peak_bytes = max(self.peak_bytes, memory_bytes)
            return memory_bytes if memory_bytes > self.limit_bytes else None
        # The kernel itself records the peak of a single process.
        if len(usage.processes) > 1 and upper_bound > self.peak_bytes * _PEAK_TOLERANCE:
            self._measure_peak(usage)
        return None

    def _estimate_upper_bound(self, usage: TreeUsage) -> int:
        """Bound the memory by the latest measurement, new resident pages, and copies on write."""
        latest, resident_bytes = self._latest, usage.resident_bytes
        if latest is None or time.monotonic() - latest.measured_at > _MAX_MEASUREMENT_AGE_SECONDS:
            return resident_bytes
        fault_count = usage.fault_count - latest.fault_count
        if fault_count < 0 or resident_bytes < latest.resident_bytes:
            return resident_bytes  # what was released may hide what was added
        added_bytes = resident_bytes - latest.resident_bytes + fault_count * _PAGE_BYTES
        return min(resident_bytes, latest.memory_bytes + added_bytes)

    def _measure_peak(self, usage: TreeUsage) -> None:
        started_at = time.monotonic()
        if started_at >= MemoryMonitor._next_peak_measurement_at:
            self.peak_bytes = max(self.peak_bytes, self._measure_memory(usage))
            delay_seconds = (time.monotonic() - started_at) / _PEAK_MEASUREMENT_DUTY
            due_at = max(MemoryMonitor._next_peak_measurement_at, started_at - 1) + delay_seconds
            MemoryMonitor._next_peak_measurement_at = due_at

    def _measure_memory(self, usage: TreeUsage) -> int:
        memory_bytes = measure_memory_bytes(usage)
        self._latest = _Measurement(
            memory_bytes=memory_bytes,
            resident_bytes=usage.resident_bytes,
            fault_count=usage.fault_count,
            measured_at=time.monotonic(),
        )
        return memory_bytes
