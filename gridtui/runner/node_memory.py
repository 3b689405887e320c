"""Finds how much memory a node's subjobs may use."""

import contextlib
import os
from typing import Iterator

from .shared.node_info import read_proc_file


def read_node_memory_bytes() -> int:
    """Return the size of the RAM, or the limit of this process's cgroup if that is lower."""
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memberships = os.fsdecode(read_proc_file("self/cgroup"))
    return min([ram_bytes, *iter_cgroup_memory_limits(memberships, "/sys/fs/cgroup")])


def iter_cgroup_memory_limits(memberships: str, mount_directory: str) -> Iterator[int]:
    """Yield the limit of each cgroup in `memberships`, the text of /proc/PID/cgroup, or above it.

    In a container, the mount's root is the container's own cgroup, so the longer paths are missing.
    """
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            root, file_name = f"{mount_directory}/memory", "memory.limit_in_bytes"
        elif not controllers:
            root, file_name = mount_directory, "memory.max"
        else:
            continue
        parts = path.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            limit_path = f"{root}{'/'.join(parts[:depth])}/{file_name}"
            # A cgroup with no limit has the value "max".
            with contextlib.suppress(OSError, ValueError), open(limit_path, "rb") as file:
                yield int(file.read())
