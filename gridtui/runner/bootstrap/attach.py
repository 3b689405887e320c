"""The first code to run on a node: it starts a runner if none exists, and connects to it.

This file is sent as source and compiled on every connection, so it is short and imports little.

The handover is the same in every version. This process sends one byte, the protocol version, over
the runner's Unix socket, with its standard input and output attached. The runner replies with one
byte. Anything that the runner writes to the socket after that is copied to standard error.
"""

import fcntl
import gc
import marshal
import os
import socket
import stat
import sys
import time
import zlib

TYPE_CHECKING = False  # importing `typing` would slow down every connection
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable, Dict, Optional

PACKAGE_NAME = "gridtui_runner"
HANDOVER_TIMEOUT_SECONDS = 20
LOCK_TIMEOUT_SECONDS = 8
# The tag is for `payload.split_error_code`.
_DIRECTORY_ERROR = "[gridtui:directory] The runner cannot use its directory"


def main(
    base_directory: "Optional[bytes]",
    directory_name: bytes,
    node_name: str,
    protocol_version: int,
    archive_digest: bytes,
    archive: bytes,
) -> None:
    """Hand standard input and output over to the node's runner, or exit with an error message.

    The runner's files are in `base_directory`/`directory_name`. `archive` is its compressed source.
    """
    if base_directory is None:
        state_home = os.environb.get(b"XDG_STATE_HOME", b"")
        if not os.path.isabs(state_home):
            state_home = b"~/.local/state"
        base_directory = state_home + b"/gridtui-runner"
    base_directory = os.path.abspath(os.path.expanduser(base_directory))
    directory = os.path.join(base_directory, directory_name)
    cache_path = get_cache_path(base_directory, archive_digest)
    os.closerange(3, 1024)
    os.umask(0o077)
    try:
        os.makedirs(base_directory, exist_ok=True)
        if os.stat(base_directory).st_uid not in (0, os.geteuid()):
            exit_with_ownership_error(base_directory)
        ensure_private_directory(os.path.dirname(cache_path))
        ensure_private_directory(directory)
        # A relative socket path is always within the length limit for Unix sockets.
        os.chdir(directory)
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            hand_over_streams(directory, protocol_version)
            if not try_start_daemon(directory, node_name, cache_path, archive):
                time.sleep(0.02)
            if time.monotonic() > deadline:
                hand_over_streams(directory, protocol_version)
                with open("lock", errors="replace") as lock_file:
                    owner = lock_file.read(200) or "another process"
                sys.exit(
                    f"This node's runner is {owner}, which is unreachable from {os.uname()[1]}. "
                    "Set the node's host to that machine again, or wait until its subjobs end."
                )
    except OSError as error:
        sys.exit(
            f"{_DIRECTORY_ERROR} {os.fsdecode(directory)}: {error.strerror}. It needs free space, "
            "write access and file locks. Choose another with the node's `runner_dir` setting."
        )


def exit_with_ownership_error(path: bytes) -> None:
    """Exit with a message that `path` belongs to another user."""
    sys.exit(f"{_DIRECTORY_ERROR}: {os.fsdecode(path)} is not owned by this user. Have it removed.")


def ensure_private_directory(directory: bytes) -> None:
    """Create `directory` if necessary, and restrict it to this user. Exit if another owns it."""
    os.makedirs(directory, exist_ok=True)
    file_stat = os.lstat(directory)
    if file_stat.st_uid != os.geteuid() or not stat.S_ISDIR(file_stat.st_mode):
        exit_with_ownership_error(directory)
    if file_stat.st_mode & 0o077:
        os.chmod(directory, 0o700)


def hand_over_streams(directory: bytes, protocol_version: int) -> None:
    """Pass standard input and output to the runner. Return only if no runner accepted them."""
    control = socket.socket(socket.AF_UNIX)
    control.settimeout(HANDOVER_TIMEOUT_SECONDS)
    try:
        if os.lstat("socket").st_uid != os.geteuid():
            exit_with_ownership_error(directory + b"/socket")
        control.connect("socket")
        fds = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (0, 1))
        control.sendmsg([bytes([protocol_version])], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)])
        if control.recv(1):
            # The SSH session lasts as long as this process, and `cat` uses the least memory.
            control.settimeout(None)
            os.dup2(control.fileno(), 0)
            os.dup2(2, 1)
            os.execvpe("cat", ["cat"], {"PATH": "/bin:/usr/bin:" + os.environ.get("PATH", "")})
    except (FileNotFoundError, ConnectionError):
        pass
    except socket.timeout:
        sys.exit("This node's runner does not respond. Check for a stopped process or a hung disk.")
    finally:
        control.close()


def try_start_daemon(directory: bytes, node_name: str, cache_path: bytes, archive: bytes) -> bool:
    """Start a runner and return True, or return False if another process holds the lock."""
    lock_fd = os.open("lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    else:
        gc.disable()  # imports create no garbage, and the daemon enables it again
        sys.meta_path.insert(0, InMemoryImporter(load_bytecode(cache_path, archive), marshal.loads))
        __import__(PACKAGE_NAME + ".daemon").daemon.launch_daemon(directory, node_name, lock_fd)
        return True
    finally:
        os.close(lock_fd)


def get_cache_path(base_directory: bytes, archive_digest: bytes) -> bytes:
    """Return the path of the archive's bytecode for this version of Python."""
    return b"%s/code/%s-%x" % (base_directory, archive_digest, sys.hexversion)


def load_bytecode(cache_path: bytes, archive: bytes) -> "Dict[str, bytes]":
    """Return the marshalled code of each module in `archive`, which is cached at `cache_path`."""
    modules: Dict[str, bytes] = {}
    try:
        with open(cache_path, "rb") as cache_file:
            modules.update(marshal.load(cache_file))
            if cache_file.read() == compute_checksum(modules):
                return modules
    except Exception:  # marshal has no specific error for corrupt data
        pass
    import contextlib

    modules.clear()
    for name, source in unpack_sources(archive).items():
        modules[name] = marshal.dumps(compile(source, name, "exec", optimize=2))
    temp_path = cache_path + b"." + os.urandom(6).hex().encode()
    with contextlib.suppress(OSError):
        with open(temp_path, "wb") as temp_file:
            temp_file.write(marshal.dumps(modules) + compute_checksum(modules))
        os.rename(temp_path, cache_path)
    return modules


def compute_checksum(modules: "Dict[str, bytes]") -> bytes:
    """Return the CRC of the names and the content of `modules`."""
    checksum = 0
    for name, data in modules.items():
        checksum = zlib.crc32(data, zlib.crc32(name.encode(), checksum))
    return checksum.to_bytes(4, "big")


def unpack_sources(archive: bytes) -> "Dict[str, bytes]":
    """Return the source of each module in `archive`, by its name."""
    parts = zlib.decompress(archive).split(b"\0")
    names = (PACKAGE_NAME + "." + path.decode().replace("/", ".") for path in parts[::2])
    return dict(zip(names, parts[1::2]))


def run_shell_relay(archive: bytes) -> None:
    """Serve one session of `gridtui shell`, instead of `main`. This needs no runner."""
    sys.meta_path.insert(0, InMemoryImporter(unpack_sources(archive), bytes))
    __import__(PACKAGE_NAME + ".shell_session.relay").shell_session.relay.main()


class InMemoryImporter:
    """A `sys.meta_path` finder and loader that imports modules from memory."""

    def __init__(self, modules: "Dict[str, bytes]", decode: "Callable[[bytes], Any]") -> None:
        """`decode` converts a value of `modules` to source or to a code object."""
        self._modules = modules
        self._decode = decode

    def find_spec(self, name: str, path: object, target: object = None) -> "Any":
        """Return the spec of the module `name`, or None if it is not part of the runner."""
        is_package = name + ".__init__" in self._modules
        if not is_package and name not in self._modules:
            return None
        spec_class: Any = type(os.__spec__)  # ModuleSpec, without importing `importlib`
        return spec_class(name, self, is_package=is_package)

    def create_module(self, spec: object) -> None:
        """Return None, which selects Python's default module creation."""

    def exec_module(self, module: "ModuleType") -> None:
        """Execute the code of `module` in its namespace."""
        name = module.__name__
        data = self._modules.get(name) or self._modules[name + ".__init__"]
        exec(self._decode(data), vars(module))
