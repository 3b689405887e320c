"""Finding executables, and spawning each as the leader of a new session or process group."""

import contextlib
import errno
import os
import signal
from typing import Callable, Dict, List, Optional, Tuple

from ..shared.filesystem import decode_utf8, encode_path, encode_utf8

StandardStreams = Tuple[int, int, int]

_SHORTAGES_BY_ERRNO = {
    errno.EAGAIN: "for a process to end, because fork is at a limit (see ulimit -u)",
    errno.EMFILE: "for a free file descriptor (see ulimit -n)",
    errno.ENFILE: "for a free file descriptor (see fs.file-max)",
    errno.ENOMEM: "for free memory, without which fork fails",
}
# glibc makes two system calls in the child for each other signal, and only one for each of these.
_RESET_SIGNALS = [
    int(number)
    for number in getattr(signal, "valid_signals", set)()  # as old as `os.posix_spawn`
    if number not in (signal.SIGKILL, signal.SIGSTOP)
]

_starts_new_sessions = True
_libc_spawn: Optional[Callable[..., int]] = None  # set once `os.posix_spawn` has proved unusable


def keep_children_in_session() -> None:
    """Give later children only a process group of their own, as PBS knows a job by its session."""
    global _starts_new_sessions
    _starts_new_sessions = False


def is_shortage_error(error: Exception) -> bool:
    """Return whether `error` means that processes, descriptors or memory have run out for now."""
    return getattr(error, "errno", 0) in _SHORTAGES_BY_ERRNO


def is_shortage_reason(wait_reason: str) -> bool:
    """Return whether `wait_reason` comes from `format_shortage`."""
    return wait_reason.endswith(tuple(_SHORTAGES_BY_ERRNO.values()))


def format_shortage(node_name: str, error: Exception) -> str:
    """Return what an attempt waits for after the shortage `error`."""
    return f"waiting on {node_name} {_SHORTAGES_BY_ERRNO[getattr(error, 'errno', 0)]}"


def get_search_path(env: Dict[bytes, bytes]) -> List[str]:
    """Return the directories in the PATH of `env`, or the default ones if it is unset."""
    return decode_utf8(env.get(b"PATH", b"/usr/local/bin:/usr/bin:/bin")).split(":")


def find_executable(name: str, env: Dict[bytes, bytes]) -> Optional[str]:
    """Search the PATH of `env` for the program `name`. A name with a slash is returned as it is."""
    if "/" in name:
        return name
    for directory in get_search_path(env):
        path = os.path.join(directory or ".", name)
        if os.access(encode_path(path), os.X_OK) and os.path.isfile(encode_path(path)):
            return path
    return None


def spawn_process(
    executable: str, argv: List[str], env: Dict[bytes, bytes], streams: StandardStreams
) -> int:
    """Start `executable` in a new session in the current directory, and return its pid.

    A text file with no `#!` line is run by /bin/sh.
    """
    path = encode_path(executable)
    arguments = list(map(encode_utf8, argv))
    try:
        return _spawn_session_leader(path, arguments, env, streams)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.readline(80):
                raise
    return _spawn_session_leader(b"/bin/sh", [b"sh", b"--", path, *arguments[1:]], env, streams)


def _spawn_session_leader(
    executable: bytes, argv: List[bytes], env: Dict[bytes, bytes], streams: StandardStreams
) -> int:
    """Start `executable` in a new session with `streams`, and return its pid."""
    global _libc_spawn
    if _libc_spawn:
        return _libc_spawn(executable, argv, env, streams)
    if hasattr(os, "posix_spawn"):
        dup2 = os.POSIX_SPAWN_DUP2
        actions = [(dup2, streams[0], 0), (dup2, streams[1], 1), (dup2, streams[2], 2)]
        try:
            if not _starts_new_sessions:
                return os.posix_spawn(executable, argv, env, file_actions=actions, setpgroup=0)
            return os.posix_spawn(
                executable, argv, env, file_actions=actions, setsid=True, setsigdef=_RESET_SIGNALS
            )
        except NotImplementedError:  # Python was built against a C library without this flag
            pass
    with contextlib.suppress(ImportError):  # Python may lack ctypes
        from . import libc_spawn

        if libc_spawn.IS_SUPPORTED and _starts_new_sessions:
            _libc_spawn = libc_spawn.spawn_session_leader
    if _libc_spawn:
        return _libc_spawn(executable, argv, env, streams)
    import subprocess

    child = subprocess.Popen(
        argv,
        executable=executable,
        env=env,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        close_fds=False,
        start_new_session=_starts_new_sessions,
        preexec_fn=None if _starts_new_sessions else os.setpgrp,
    )
    child.returncode = 0  # otherwise `subprocess` could reap the child before ProcessReaper does
    return child.pid
