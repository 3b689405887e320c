"""Makes a process independent of the shell or subjob that started it."""

import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

_RAISED_LIMITS = (
    resource.RLIMIT_AS,
    resource.RLIMIT_CPU,
    resource.RLIMIT_DATA,
    resource.RLIMIT_FSIZE,
    resource.RLIMIT_NOFILE,
    resource.RLIMIT_NPROC,
)
_MAX_CPU_COUNT = 8192


def set_process_name(name: str) -> None:
    """Set the name that `ps` shows and `killall` matches. Linux keeps the first 15 bytes."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def reset_inherited_state() -> None:
    """Undo the starter's soft limits, niceness, CPU mask and signal settings, where permitted."""
    for limit in _RAISED_LIMITS:
        hard_limit = resource.getrlimit(limit)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (hard_limit, hard_limit))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    with suppress(OSError):
        # The kernel intersects this mask with the CPUs that the process may use.
        os.sched_setaffinity(0, range(_MAX_CPU_COUNT))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.umask(0o077)
    os.chdir("/")


def close_output() -> None:
    """Redirect stdout and stderr to /dev/null. The client that waits for their end continues."""
    with open(os.devnull, "wb") as null_file:
        os.dup2(null_file.fileno(), sys.stdout.fileno())
        os.dup2(null_file.fileno(), sys.stderr.fileno())
