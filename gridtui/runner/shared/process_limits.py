"""The resource limits, niceness and CPU mask that subjobs inherit from their submitter."""

import contextlib
import os
import resource
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

UNLIMITED = 2**63 - 1
"""Stands for RLIM_INFINITY, whose value depends on the version of Python."""

ResourceLimits = Dict[str, Tuple[int, int]]
"""A soft and a hard limit for each resource, by its name without "RLIMIT_"."""

# bash's option for each resource, and the size of the unit that it prints.
_ULIMIT_OPTIONS = {
    "AS": ("v", 1024),
    "CORE": ("c", 1024),
    "CPU": ("t", 1),
    "DATA": ("d", 1024),
    "FSIZE": ("f", 1024),
    "MEMLOCK": ("l", 1024),
    "MSGQUEUE": ("q", 1),
    "NICE": ("e", 1),
    "NOFILE": ("n", 1),
    "NPROC": ("u", 1),
    "RSS": ("m", 1024),
    "RTPRIO": ("r", 1),
    "RTTIME": ("R", 1),
    "SIGPENDING": ("i", 1),
    "STACK": ("s", 1024),
}
RESOURCE_IDS: Dict[str, int] = {
    name: getattr(resource, "RLIMIT_" + name)
    for name in _ULIMIT_OPTIONS
    if hasattr(resource, "RLIMIT_" + name)
}


class ProcessLimits(NamedTuple):
    """What a process inherits besides its environment. It is stored and sent as an array."""

    resource_limits: ResourceLimits
    niceness: Optional[int] = None  # None leaves it unchanged
    cpu_ids: Optional[List[int]] = None  # None leaves the CPU mask unchanged
    is_minimum: bool = False  # whether to only raise soft limits, and leave hard ones unchanged


def get_resource_limit(name: str) -> Tuple[int, int]:
    """Return this process's soft and hard limit on the resource `name`."""
    limits = resource.getrlimit(RESOURCE_IDS[name])
    soft, hard = (limit if 0 <= limit < UNLIMITED else UNLIMITED for limit in limits)
    return soft, hard


def convert_to_rlimit(limits: Sequence[int]) -> Tuple[int, int]:
    """Return a soft and a hard limit in the form that the `resource` module takes."""
    soft, hard = (resource.RLIM_INFINITY if limit == UNLIMITED else limit for limit in limits)
    return soft, hard


def read_process_limits() -> ProcessLimits:
    """Return the limits of this process."""
    cpu_ids = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return ProcessLimits(
        resource_limits={name: get_resource_limit(name) for name in RESOURCE_IDS},
        niceness=os.getpriority(os.PRIO_PROCESS, 0),
        cpu_ids=cpu_ids,
    )


def fit_process_limits(limits: ProcessLimits) -> Tuple[ProcessLimits, List[str]]:
    """Return the closest limits that this process can pass on, and what it could not raise.

    This raises the process's own hard limits and priority to `limits`, if it has the privilege.
    Each item of the list is a phrase such as "ulimit -v 4096, not unlimited".
    """
    fitted: ResourceLimits = {}
    shortfalls = []
    for name, (soft, hard) in limits.resource_limits.items():
        if name not in RESOURCE_IDS:  # The submitter's Python knows more resources than this one.
            continue
        own_soft, own_hard = get_resource_limit(name)
        if limits.is_minimum:
            fitted[name] = (min(max(soft, own_soft), own_hard), own_hard)
            continue
        if hard > own_hard:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(RESOURCE_IDS[name], convert_to_rlimit((own_soft, hard)))
                own_hard = hard
        fitted[name] = (min(soft, own_hard), min(hard, own_hard))
        if soft > own_hard:
            option, unit = _ULIMIT_OPTIONS[name]
            requested = "unlimited" if soft == UNLIMITED else soft // unit
            shortfalls.append(f"ulimit -{option} {own_hard // unit}, not {requested}")
    niceness = limits.niceness
    own_niceness = os.getpriority(os.PRIO_PROCESS, 0)
    if niceness is not None and niceness < own_niceness:
        try:
            os.setpriority(os.PRIO_PROCESS, 0, niceness)
        except OSError:
            shortfalls.append(f"niceness {own_niceness}, not {niceness}")
            niceness = own_niceness
    return ProcessLimits(fitted, niceness, limits.cpu_ids), shortfalls


def apply_process_limits(limits: ProcessLimits) -> List[str]:
    """Give this process the closest possible `limits`, and return what it could not raise."""
    limits, shortfalls = fit_process_limits(limits)
    for name, values in limits.resource_limits.items():
        # The kernel rejects any change to a hard NOFILE that is already above fs.nr_open.
        with contextlib.suppress(ValueError):
            resource.setrlimit(RESOURCE_IDS[name], convert_to_rlimit(values))
    if limits.niceness is not None:
        os.setpriority(os.PRIO_PROCESS, 0, limits.niceness)
    if limits.cpu_ids:
        try:
            os.sched_setaffinity(0, limits.cpu_ids)
        except OSError:  # This process's cpuset has none of them.
            shortfalls.append("another CPU mask")
    return shortfalls


def format_shortfall_warning(shortfalls: List[str], owner: str) -> str:
    """Return a warning that the process `owner`, such as "the engine", has `shortfalls`."""
    return (
        f"Subjobs get {'; '.join(shortfalls)}, because {owner} was started with that, and cannot "
        'raise it. When no local subjob is running, run "gridtui engine stop" and submit again.'
    )
