"""File access for the editor: size-limited reads, change detection and atomic writes."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

MAX_OPEN_BYTES = 128 * 2**20
MAX_OPEN_LINES = 500_000

type FileSignature = tuple[int, int, int] | None
"""A file's inode, size and modification time, or None if the file does not exist."""


def get_file_signature(path: Path) -> FileSignature:
    """Return a value that changes when the file at `path` does, or None if it does not exist."""
    try:
        return _build_signature(path.stat())
    except FileNotFoundError:
        return None


def _build_signature(status: os.stat_result) -> FileSignature:
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_lines(path: Path) -> tuple[list[bytes], FileSignature]:
    """Return the lines and the signature of the file at `path`. A missing file is empty.

    Raise OSError if the file is unreadable, too large or not a regular file.
    """
    try:
        status = _stat_regular_file(path)
    except FileNotFoundError:
        return [], None
    if status.st_size <= MAX_OPEN_BYTES:
        with path.open("rb", buffering=2**20) as file:
            lines = list(islice(file, MAX_OPEN_LINES + 1))
        if len(lines) <= MAX_OPEN_LINES:
            return lines, _build_signature(status)
    raise OSError(
        errno.EFBIG,
        f"it exceeds the editor's limit of {MAX_OPEN_BYTES // 2**20} MB or {MAX_OPEN_LINES:,} "
        "lines. Reduce its size first, for example with head or split",
    )


def write_lines_atomically(path: Path, lines: Iterable[bytes]) -> FileSignature:
    """Atomically replace the file at `path` with `lines`, and return its new signature.

    A symbolic link is followed. The file's mode is preserved, and its owner where permitted.
    """
    target = Path(os.path.realpath(path))
    old_status = _stat_regular_file(target) if target.exists() else None
    if old_status and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".gridtui-{os.urandom(6).hex()}")
    mode = 0o600 if old_status else 0o666
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb", buffering=2**20) as file:
            file.writelines(lines)
            file.flush()
            if old_status:
                # Any user can preserve a group they belong to; only root can preserve the owner.
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, -1, old_status.st_gid)
                    os.fchown(descriptor, old_status.st_uid, -1)
                shutil.copystat(target, temporary_path)
                os.utime(temporary_path)
            os.fsync(descriptor)
        signature = get_file_signature(temporary_path)
        temporary_path.replace(target)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    return signature


def _stat_regular_file(path: Path) -> os.stat_result:
    """Return the stat result of `path`, or raise OSError if it is not a regular file."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise OSError(errno.EINVAL, f"it is {file_type}, not a file")
    return status
