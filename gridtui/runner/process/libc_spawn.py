"""The C library's `posix_spawn`, for a Python whose own cannot start a new session.

The alternative, `subprocess`, costs about as much as the rest of a short attempt.
"""

import ctypes
import os
import sys
from typing import Dict, List, Tuple

_POSIX_SPAWN_SETSID = 0x80  # in glibc 2.26 and later, and in musl
# Both structures are opaque, and smaller than this in every C library.
_OpaqueStructure = ctypes.c_long * 128

_libc = ctypes.CDLL(None)
_attributes = _OpaqueStructure()
IS_SUPPORTED = sys.platform == "linux" and not (
    _libc.posix_spawnattr_init(_attributes)
    or _libc.posix_spawnattr_setflags(_attributes, _POSIX_SPAWN_SETSID)
)


def spawn_session_leader(
    executable: bytes, argv: List[bytes], env: Dict[bytes, bytes], streams: Tuple[int, int, int]
) -> int:
    """Start `executable` in a new session, and return its pid. Raise as `os.posix_spawn` does."""
    variables = list(map(b"=".join, env.items()))
    if b"\0" in b"".join([executable, *argv, *variables]):
        raise ValueError("embedded null byte")
    if b"=" in b"".join(env) or b"" in env:
        raise ValueError("illegal environment variable name")
    pid = ctypes.c_int()
    actions = _OpaqueStructure()
    _libc.posix_spawn_file_actions_init(actions)
    try:
        for target_fd, fd in enumerate(streams):
            _check_result(_libc.posix_spawn_file_actions_adddup2(actions, fd, target_fd))
        arrays = _build_string_array(argv), _build_string_array(variables)
        _check_result(
            _libc.posix_spawn(ctypes.byref(pid), executable, actions, _attributes, *arrays)
        )
    finally:
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def _build_string_array(strings: List[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """Return `strings` as a C array that ends with a null pointer."""
    array = (ctypes.c_char_p * (len(strings) + 1))()
    array[:-1] = [*strings]
    return array


def _check_result(error_number: int) -> None:
    if error_number:
        raise OSError(error_number, os.strerror(error_number))
