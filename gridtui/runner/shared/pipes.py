"""The capacity of pipes that carry bulk data."""

import contextlib
import fcntl

DEFAULT_PIPE_BYTES = 64 * 1024
_BULK_PIPE_BYTES = 1024 * 1024
_F_SETPIPE_SZ = 1031


def enlarge_pipe(fd: int, size_bytes: int = _BULK_PIPE_BYTES) -> None:
    """Set the capacity of `fd`, if it is a pipe and the system allows that."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_SETPIPE_SZ, size_bytes)
