"""Rejects a job whose subjobs would not fit in the engine's memory, before they are built."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gridtui.errors import InvalidInputError

LOADED_SUBJOB_BYTES = 400
"""The memory of a subjob that has not run."""
FINISHED_SUBJOB_BYTES = 900
_RESERVED_BYTES = 32 * 2**20
# Smaller jobs need less than the estimate's error, and so skip the reads of /proc.
_MIN_CHECKED_SUBJOB_COUNT = 5000
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def require_memory(subjob_count: int, subjob_bytes: int = FINISHED_SUBJOB_BYTES) -> None:
    """Raise InvalidInputError unless `subjob_count` more subjobs of `subjob_bytes` each fit."""
    if subjob_count < _MIN_CHECKED_SUBJOB_COUNT:
        return
    required_bytes = subjob_count * subjob_bytes + _RESERVED_BYTES
    for available_bytes, limit_name in sorted(_iter_available_memory())[:1]:
        if required_bytes > available_bytes:
            raise InvalidInputError(
                f"{subjob_count:,} subjobs need about {required_bytes // 10**6:,} MB in the "
                f"engine, and {limit_name} leaves it {max(0, available_bytes) // 10**6:,} MB. "
                "Split the job, or restart the engine with more memory."
            )


def _iter_available_memory() -> Iterator[tuple[int, str]]:
    """Yield the bytes that each limit still allows this process, with the limit's name."""
    with suppress(OSError, KeyError):
        host = _read_counters(Path("/proc/meminfo"))
        yield (host["MemAvailable:"] + host["SwapFree:"]) * 1024, "this host's free memory"
    with suppress(OSError, KeyError):
        usage = _read_counters(Path("/proc/self/status"))
        for limit, key, name in (
            (resource.RLIMIT_AS, "VmSize:", '"ulimit -v"'),
            (resource.RLIMIT_DATA, "VmData:", '"ulimit -d"'),
        ):
            if (limit_bytes := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                yield limit_bytes - usage[key] * 1024, name
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                yield from _iter_cgroup_memory(_CGROUP_ROOT, path, "memory.max", "anon")
            elif controllers == "memory":
                root = _CGROUP_ROOT / "memory"
                yield from _iter_cgroup_memory(root, path, "memory.limit_in_bytes", "total_rss")


def _iter_cgroup_memory(
    root: Path, cgroup_path: str, limit_file_name: str, usage_key: str
) -> Iterator[tuple[int, str]]:
    """Yield the limit minus the anonymous memory, for a cgroup and each of its ancestors."""
    relative_path = Path(cgroup_path.lstrip("/"))
    for directory in (root / path for path in (relative_path, *relative_path.parents)):
        # The limit of an unlimited cgroup is "max".
        with suppress(OSError, KeyError, ValueError):
            limit_bytes = int((directory / limit_file_name).read_text())
            used_bytes = _read_counters(directory / "memory.stat")[usage_key]
            yield limit_bytes - used_bytes, f"the memory limit of {directory}"


def _read_counters(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
