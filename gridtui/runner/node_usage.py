"""Reads the CPU and memory counters of the whole node from /proc."""

import re

from .shared.node_info import read_proc_file
from .shared.protocol import NodeUsageReport

_MEMORY_PATTERN = re.compile(rb"^Mem(?:Total|Available): +([0-9]+)", re.MULTILINE)


def read_node_usage() -> NodeUsageReport:
    """Return the node's counters. Those that the system does not provide are 0."""
    # proc(5): user, nice, system, idle, iowait, irq, softirq and steal.
    ticks = [int(field) for field in read_proc_file("stat").split(None, 9)[1:9]]
    sizes = [1024 * int(size) for size in _MEMORY_PATTERN.findall(read_proc_file("meminfo"))]
    total_bytes, available_bytes = sizes if len(sizes) == 2 else (0, 0)
    return NodeUsageReport(
        busy_ticks=sum(ticks) - sum(ticks[3:5]),
        total_ticks=sum(ticks),
        used_memory_bytes=total_bytes - available_bytes,
        total_memory_bytes=total_bytes,
    )
