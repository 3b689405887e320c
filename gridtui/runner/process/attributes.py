"""Linux attributes of the calling process: its name, and whether it adopts orphans."""

import contextlib
from typing import Any

from ..shared.node_info import read_proc_file

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_ARGUMENTS_ADDRESS_FIELDS = slice(45, 47)  # of /proc/PID/stat, counted from the state


def become_subreaper() -> bool:
    """Make orphaned descendants children of this process, and return whether that succeeded."""
    return _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_process_name(name: bytes, detail: bytes) -> None:
    """Set this process's command name to `name`, and its command line to `name` and `detail`.

    The kernel truncates `name` to 15 bytes, and the command line cannot grow.
    """
    _call_prctl(_PR_SET_NAME, name)
    fields = read_proc_file("self/stat").rpartition(b")")[2].split()
    with contextlib.suppress(ImportError, ValueError):
        import ctypes

        start, end = map(int, fields[_ARGUMENTS_ADDRESS_FIELDS])
        if 0 < start < end:
            command_line = (name + b" " + detail)[: end - start - 1]
            ctypes.memmove(start, command_line.ljust(end - start, b"\0"), end - start)


def _call_prctl(option: int, argument: Any) -> bool:
    try:
        import ctypes

        value = argument if isinstance(argument, bytes) else ctypes.c_ulong(argument)
        return bool(ctypes.CDLL(None).prctl(option, value, *map(ctypes.c_ulong, (0, 0, 0))) == 0)
    except (ImportError, AttributeError, OSError):
        return False
