"""Resource limits that a worker's children get, and the worker itself does not keep.

A child inherits most limits from its worker, at no cost. The worker takes the other soft limits
only during each spawn, since `posix_spawn` cannot set a limit.
"""

import contextlib
import functools
import resource
import signal
from typing import Callable, List, NamedTuple, Tuple

from ..shared.process_limits import (
    RESOURCE_IDS,
    UNLIMITED,
    ProcessLimits,
    ResourceLimits,
    apply_process_limits,
    convert_to_rlimit,
    fit_process_limits,
    get_resource_limit,
)

# A worker's CPU time accumulates over all its subjobs, and it writes journals and large inputs.
_CHILD_ONLY_RESOURCE_NAMES = ("CPU", "FSIZE")


class _LimitChange(NamedTuple):
    resource_id: int
    own_limit: Tuple[int, int]
    child_limit: Tuple[int, int]


def apply_worker_limits(limits: ProcessLimits) -> Tuple[ResourceLimits, List[str]]:
    """Apply `limits` to this worker. Return those for its children only, and its shortfalls."""
    limits, shortfalls = fit_process_limits(limits)
    inherited = dict(limits.resource_limits)
    child_only = {n: inherited.pop(n) for n in _CHILD_ONLY_RESOURCE_NAMES if n in inherited}
    shortfalls += apply_process_limits(limits._replace(resource_limits=inherited))
    return select_differing_limits(child_only), shortfalls


def select_differing_limits(limits: ResourceLimits) -> ResourceLimits:
    """Return those of `limits` that a child would not inherit from this process."""
    return {name: values for name, values in limits.items() if values != get_resource_limit(name)}


def spawn_with_limits(spawn: Callable[[], int], limits: ResourceLimits) -> int:
    """Call `spawn`, which returns a pid, so that the child starts with `limits`."""
    if not limits:
        return spawn()
    changes = _plan_changes(tuple(limits.items()))
    try:
        for change in changes:
            resource.setrlimit(change.resource_id, (change.child_limit[0], change.own_limit[1]))
        pid = spawn()
    finally:
        for change in changes:
            resource.setrlimit(change.resource_id, change.own_limit)
    # A hard limit could not be raised again here, so it is lowered in the running child.
    for resource_id, own_limit, child_limit in changes:
        if child_limit[1] != own_limit[1]:
            _lower_hard_limit(pid, resource_id, child_limit)
    return pid


def _lower_hard_limit(pid: int, resource_id: int, limit: Tuple[int, int]) -> None:
    """Give process `pid` the soft and hard `limit`, unless it has changed its own soft limit."""
    if hasattr(resource, "prlimit"):
        with contextlib.suppress(OSError, ValueError):
            if resource.prlimit(pid, resource_id)[0] == limit[0]:
                resource.prlimit(pid, resource_id, limit)
        return
    # A Python that was built against an old C library, as conda's are, lacks `prlimit`.
    with contextlib.suppress(ImportError, AttributeError):
        import ctypes

        prlimit = ctypes.CDLL(None).prlimit64
        limit_type = ctypes.c_uint64 * 2
        old_limit, new_limit = limit_type(), limit_type(*limit)
        if prlimit(pid, resource_id, None, old_limit) == 0 and old_limit[0] == new_limit[0]:
            prlimit(pid, resource_id, new_limit, None)


@functools.lru_cache(maxsize=16)
def _plan_changes(limits: Tuple[Tuple[str, Tuple[int, int]], ...]) -> List[_LimitChange]:
    """Return the changes that `limits` need. A worker's own limits are final before any spawn."""
    changes = []
    for name, values in limits:
        own_values = get_resource_limit(name)
        child_limit = convert_to_rlimit([min(value, own_values[1]) for value in values])
        changes.append(_LimitChange(RESOURCE_IDS[name], convert_to_rlimit(own_values), child_limit))
        if name == "CPU":
            signal.signal(signal.SIGXCPU, lambda *_: None)  # this worker may be past that limit
    return changes


def parse_proc_limits(data: bytes) -> ResourceLimits:
    """Parse /proc/PID/limits, which has a heading and then a row for each resource id."""
    rows = [line[26:].split() for line in data.splitlines()[1:]]
    limits = {}
    for name, resource_id in RESOURCE_IDS.items():
        if resource_id < len(rows):
            soft, hard = (UNLIMITED if w == b"unlimited" else int(w) for w in rows[resource_id][:2])
            limits[name] = (soft, hard)
    return limits
