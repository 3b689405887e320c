"""Which engine owns a state directory: the lock, and each host's owner record.

`flock` excludes a second engine on the same host. Some network file systems keep locks local to
each host, so the engine also has an owner record, `engine.owner.HOST`, whose modification time is
its heartbeat. An engine that stops deletes its record. A record without an engine therefore means
a crash, and permits the watchdog to restart it.
"""

import errno
import fcntl
import json
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gridtui.errors import EngineError
from gridtui.state_directory import StateDirectory

HEARTBEAT_INTERVAL_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 60
_RECORD_PREFIX = "engine.owner."
_RECORD_VERSION = 1
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
# A record is overwritten in place and padded, so that an update needs no free space.
_RECORD_BYTES = 2048
_MAX_CAUSE_LENGTH = 150
_UNSUPPORTED_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class OwnerRecord(NamedTuple):
    """What an engine and its watchdog leave for the next engine, in case of a crash."""

    pid: int = 0
    crash_cause: str = ""
    """A phrase such as "was killed by SIGKILL", or "" if the end was not observed."""
    job_id: int | None = None
    """The job that was being loaded, or that an unhandled exception concerned."""
    is_loading: bool = False
    started_at: float | None = None
    """When the engine had loaded its jobs, on the engine's clock."""
    lifetime_seconds: float | None = None
    """The time from the engine's first accepted connection to its crash."""


# The stored key of each field of OwnerRecord, in order.
_RECORD_KEYS = ("pid", "cause", "job", "loading", "started", "lifetime")


def get_record_path(directory: StateDirectory) -> Path:
    """Return the path of this host's owner record."""
    return directory.path / (_RECORD_PREFIX + os.uname().nodename)


def read_owner_record(path: Path) -> OwnerRecord | None:
    """Return the record at `path`, or None if there is none. An unreadable one is empty."""
    try:
        fields = json.loads(path.read_bytes())
        return OwnerRecord(*(fields[key] for key in _RECORD_KEYS))
    except FileNotFoundError:
        return None
    except OSError, ValueError, LookupError, TypeError:
        return OwnerRecord()


def write_owner_record(path: Path, record: OwnerRecord) -> None:
    """Overwrite the record at `path` if it exists. Its content is advisory, so this never fails."""
    record = record._replace(crash_cause=record.crash_cause[:_MAX_CAUSE_LENGTH])
    fields = {"version": _RECORD_VERSION, **dict(zip(_RECORD_KEYS, record, strict=True))}
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        file.write(json.dumps(fields).encode().ljust(_RECORD_BYTES))


def check_engine_host(directory: StateDirectory) -> None:
    """Raise EngineError if the engine runs on another host that shares the directory."""
    for path in list_foreign_records(directory):
        try:
            # Both times are the file server's, so the hosts' clocks need not agree.
            directory.lock_path.touch(0o600)
            age_seconds = _read_mtime(directory.lock_path) - _read_mtime(path)
        except FileNotFoundError:
            continue
        if age_seconds < HEARTBEAT_TIMEOUT_SECONDS:
            host = path.name.removeprefix(_RECORD_PREFIX)
            raise EngineError(
                f"The engine for {directory.path} runs on {host}. Use gridtui there, or run "
                f'"gridtui engine stop" there to move it here. If {host} is down, try again in '
                f"{HEARTBEAT_TIMEOUT_SECONDS} s."
            )


def list_foreign_records(directory: StateDirectory) -> list[Path]:
    """Return the paths of the other hosts' owner records, live or expired."""
    return sorted(set(directory.path.glob(_RECORD_PREFIX + "*")) - {get_record_path(directory)})


def _read_mtime(path: Path) -> float:
    # Opening a file makes an NFS client refresh its cached attributes.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime


def open_lock_file(path: Path) -> int:
    """Return a descriptor for the lock file at `path`, or raise EngineError."""
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise EngineError(f"The engine cannot start in {path.parent}: {error.strerror}.") from None


def acquire_lock(directory: StateDirectory, fd: int, *, is_blocking: bool = False) -> bool:
    """Lock `fd`, a file in `directory`, and return False if another process holds the lock.

    Raises:
        EngineError: The file system does not support `flock`.
    """
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if is_blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_LOCK_ERRNOS:
            raise
        cause = f"its file system does not support flock ({error.strerror})"
        raise directory.build_unusable_error(cause) from None
    return True


def build_unresponsive_error(directory: StateDirectory) -> EngineError:
    """Return the error for an engine that holds the lock, but accepts no connection."""
    return EngineError(
        f"An engine holds {directory.lock_path} and does not respond. Kill that process, "
        "which does not affect running subjobs."
    )


def get_peer_uid(connection: socket.socket) -> int:
    """Return the user id that the kernel recorded for the other end of a Unix socket."""
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    return int(_PEER_CREDENTIALS.unpack(data)[1])


def connect_to_engine(directory: StateDirectory) -> socket.socket | None:
    """Return a connection to the engine of `directory`, or None if none is listening."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        directory.check_owner()
        with directory.open_socket_address() as address:
            connection.connect(address)
    except OSError:
        connection.close()
        return None
    return connection
