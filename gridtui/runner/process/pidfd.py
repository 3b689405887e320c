"""Reading the exit status of a process that another process reaped. This needs Linux 6.15."""

import contextlib
import fcntl
import struct
from typing import Optional

from .exits import UNKNOWN_EXIT, ProcessExit, decode_wait_status

# From <linux/pidfd.h>. `os.pidfd_open` needs Python 3.9, built against recent kernel headers.
_SYS_PIDFD_OPEN = 434
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")  # the `mask` and `exit_code` of a `struct pidfd_info`


def open_pidfd(pid: int) -> Optional[int]:
    """Return a close-on-exec descriptor for the process `pid`, or None if that is not possible."""
    with contextlib.suppress(ImportError):
        import ctypes

        fd: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
        if fd >= 0:
            return fd
    return None


def read_pidfd_exit(fd: int) -> ProcessExit:
    """Return how the process of the pidfd `fd` ended, or UNKNOWN_EXIT unless it has been reaped."""
    with contextlib.suppress(OSError):
        info = fcntl.ioctl(fd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
        mask, wait_status = _PIDFD_INFO.unpack(info)
        if mask & _PIDFD_INFO_EXIT:
            return decode_wait_status(wait_status)
    return UNKNOWN_EXIT
