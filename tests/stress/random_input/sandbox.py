"""An audit hook that keeps this process from running commands or leaving its directory."""

import errno
import os
import sys
import zoneinfo

from tests.stress.random_input.launcher import REPOSITORY_DIRECTORY

_DENIED_EVENTS = {
    *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork", "os.forkpty"),
    *("os.kill", "os.killpg", "socket.connect", "socket.bind", "socket.sendto"),
    *("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"),
}
# The indexes of the arguments that are paths, for each event that modifies a file.
_MODIFIED_ARGUMENTS = {
    **dict.fromkeys(["os.mkdir", "os.rmdir", "os.remove", "os.truncate", "os.utime"], (0,)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.setxattr", "os.removexattr"], (0,)),
    **dict.fromkeys(["os.rename", "os.link", "os.symlink"], (0, 1)),
    **dict.fromkeys(["sqlite3.connect", "shutil.rmtree", "os.chdir"], (0,)),
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def enter_sandbox(directory):
    """Make each forbidden call raise PermissionError, for the rest of this process's life.

    Reads are restricted too, so that the machine's files cannot change the course of a session.
    """
    writable = [os.path.realpath(directory)]
    library_paths = sys.prefix, sys.base_prefix, REPOSITORY_DIRECTORY, *sys.path, *zoneinfo.TZPATH
    readable = [*writable, *map(os.path.realpath, library_paths), "/proc", "/sys", os.devnull]

    def require_inside(path, roots):
        if isinstance(path, int):
            return
        real_path = os.path.realpath(os.fsdecode(path or ".").partition("\0")[0])
        # An installer may link packages from its cache.
        if roots is readable and "/site-packages/" in real_path:
            return
        if not any(real_path == root or real_path.startswith(f"{root}/") for root in roots):
            raise PermissionError(errno.EACCES, "Outside the sandbox", real_path)

    def check_event(event, arguments):
        if event in _DENIED_EVENTS:
            raise PermissionError(errno.EPERM, f"{event} is forbidden in the sandbox")
        if event == "open":
            require_inside(arguments[0], writable if arguments[2] & _WRITE_FLAGS else readable)
        elif event in ("os.scandir", "os.listdir"):
            require_inside(arguments[0], readable)
        for index in _MODIFIED_ARGUMENTS.get(event, ()):
            require_inside(arguments[index], writable)

    sys.addaudithook(check_event)
