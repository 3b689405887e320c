"""File operations that are safe to call from an event loop, whatever a subjob did to the path.

The module also formats file errors.

Only regular files are read, because a FIFO or a device may block or never end. Paths are encoded
as UTF-8 with surrogate escapes, independently of the locale.
"""

import contextlib
import errno
import itertools
import os
import re
import stat
from typing import Callable, List, NamedTuple, Optional, Tuple, Union

NOEXEC_TEMP_HINT = "Set `temp` to a path on another file system, such as '~/gridtui-$id'"
_MAX_IGNORED_OUTPUT_BYTES = 32 * 1024
_MAX_SIZE_LINE_BYTES = 32
_SMALL_DIRECTORY_MAX_FILES = 16
_SMALL_DIRECTORY_MAX_BYTES = 4 * 1024 * 1024
# O_NONBLOCK: if a subjob replaces a file with a FIFO, opening it must not block the runner.
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY

path_listeners: List[Callable[[bytes], None]] = []
"""A runner's process adds one, so that its supervisor can name the path at which it blocks."""


def encode_utf8(value: str) -> bytes:
    """Encode `value` as UTF-8, converting surrogate escapes back to the original bytes."""
    return value.encode("utf-8", "surrogateescape")


def encode_path(path: str) -> bytes:
    """Encode a path that is about to be accessed, and pass it to `path_listeners` first."""
    encoded_path = path.encode("utf-8", "surrogateescape")
    for listener in path_listeners:
        listener(encoded_path)
    return encoded_path


def is_same_file(fd: int, path: bytes) -> bool:
    """Return whether `path` still names the file that `fd` has open."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def decode_utf8(value: bytes) -> str:
    """Decode `value` as UTF-8, preserving invalid bytes as surrogate escapes."""
    return value.decode("utf-8", "surrogateescape")


def format_error_cause(error: Exception) -> str:
    """Return the description of `error`, without an OSError's number and file name."""
    return getattr(error, "strerror", None) or str(error)


def format_path_error(path: str, error: Exception) -> str:
    """Return "PATH: CAUSE" for an `error` that occurred at `path`."""
    return f"{path}: {format_error_cause(error)}"


def is_disk_full_error(error: Exception) -> bool:
    """Return whether `error` reports a full disk or an exceeded quota."""
    return getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT)


def find_end_offset(file_stat: os.stat_result, end_offset: Optional[int], size_path: str) -> int:
    """Return the file's size, limited by `end_offset` or else by any size in `size_path`."""
    # This follows the file's size, so anything appended within that size has been announced.
    if end_offset is None and size_path:
        end_offset = read_recorded_size(size_path)
    return file_stat.st_size if end_offset is None else min(end_offset, file_stat.st_size)


def record_size(path: str, size_bytes: int) -> None:
    """Write `size_bytes` to the file `path`, for `read_recorded_size`."""
    overwrite_file(path, f"{size_bytes}\n")


def read_recorded_size(path: str) -> Optional[int]:
    """Return the size that `record_size` wrote to `path`, or None if it has not yet done so."""
    line = read_file_range(path, 0, _MAX_SIZE_LINE_BYTES).data
    return int(line) if re.match(rb"[0-9]+\n\Z", line) else None


class FileRange(NamedTuple):
    """A part of a file, and the size of the whole file when it was read."""

    file_size_bytes: int
    data: bytes


def read_file_range(path: str, offset: int, length: int) -> FileRange:
    """Read up to `length` bytes at `offset`, which counts from the end of the file if negative."""
    fd, file_stat = open_regular_file(path)
    try:
        offset = offset if offset >= 0 else max(0, file_stat.st_size + offset)
        data = os.pread(fd, max(0, min(length, file_stat.st_size - offset)), offset)
    finally:
        os.close(fd)
    return FileRange(file_stat.st_size, data)


def read_file_identity(path: str) -> Optional[Tuple[int, int]]:
    """Return the inode of `path` and its mtime in ns, or None if it cannot be accessed."""
    try:
        status = os.lstat(encode_path(path))
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_mtime_ns


def open_regular_file(path: str, follows_symlink: bool = True) -> Tuple[int, os.stat_result]:
    """Return a read descriptor and the status of `path`. Raise OSError for other file types."""
    if not stat.S_ISREG(os.stat(encode_path(path), follow_symlinks=follows_symlink).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | (0 if follows_symlink else os.O_NOFOLLOW)
    fd = os.open(encode_path(path), flags)
    return fd, os.fstat(fd)


def create_directories(path: bytes, umask: int) -> None:
    """Create `path` and its missing parents with the submitter's `umask`, not this process's."""
    missing_paths = []
    while not os.path.isdir(path):
        missing_paths.append(path)
        path = os.path.dirname(path)
    for path in reversed(missing_paths):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o777 & ~umask | 0o700 | os.stat(path).st_mode & stat.S_ISGID)


def create_empty_file(path: bytes) -> None:
    """Create an empty file. Raise FileExistsError if `path` exists."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def open_for_append(path: str) -> int:
    """Return a descriptor that appends to `path`, creating the file if necessary."""
    return os.open(encode_path(path), _WRITE_FLAGS | os.O_APPEND, 0o666)


def overwrite_file(path: str, content: str, mode: int = 0o666) -> None:
    """Replace the content of `path`, or create it with `mode`. A symlink is not followed."""
    fd = os.open(encode_path(path), _WRITE_FLAGS | os.O_NOFOLLOW, mode)
    try:
        # Truncating an empty file would make ext4 flush it to disk on close.
        if os.lseek(fd, 0, os.SEEK_END):
            os.ftruncate(fd, 0)
        write_at_offset(fd, encode_utf8(content), 0)
    finally:
        os.close(fd)


def write_at_offset(fd: int, data: Union[bytes, memoryview], offset: int) -> None:
    """Write all of `data` at `offset`, continuing after partial writes."""
    while data:
        written_bytes = os.pwrite(fd, data, offset)
        data = data[written_bytes:]
        offset += written_bytes


def remove_small_paths(paths: List[str]) -> List[str]:
    """Remove the files and small directories in `paths`, and return the paths that remain."""
    remaining_paths = []
    for path in filter(None, reversed(paths)):
        try:
            try:
                os.rmdir(encode_path(path))
            except NotADirectoryError:
                os.unlink(encode_path(path))
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or not _remove_small_directory(encode_path(path)):
                remaining_paths.append(path)
    return remaining_paths


def _remove_small_directory(directory: bytes) -> bool:
    """Remove `directory` if that is faster than spawning `rm`, and return True on success."""
    try:
        with os.scandir(directory) as listing:
            entries = list(itertools.islice(listing, _SMALL_DIRECTORY_MAX_FILES + 1))
        size_bytes = sum(entry.stat(follow_symlinks=False).st_size for entry in entries)
        if len(entries) > _SMALL_DIRECTORY_MAX_FILES or size_bytes > _SMALL_DIRECTORY_MAX_BYTES:
            return False
        for entry in entries:
            os.unlink(entry.path)
        os.rmdir(directory)
    except OSError:
        return False
    return True


def remove_file_if_empty(path: str, ignored_line_prefix: str = "") -> bool:
    """Remove `path` if it is empty or all its lines start with `ignored_line_prefix`.

    Returns whether the file was removed.
    """
    with contextlib.suppress(OSError):
        if not os.lstat(encode_path(path)).st_size or (
            ignored_line_prefix and _has_only_ignored_lines(path, encode_utf8(ignored_line_prefix))
        ):
            os.unlink(encode_path(path))
            return True
    return False


def _has_only_ignored_lines(path: str, prefix: bytes) -> bool:
    size, data = read_file_range(path, 0, _MAX_IGNORED_OUTPUT_BYTES)
    return size == len(data) and all(line.startswith(prefix) for line in data.splitlines())


def is_mounted_noexec(path: str) -> bool:
    """Return whether the file system of `path`, or of its nearest existing parent, is noexec."""
    encoded_path = os.path.abspath(encode_path(path))
    while not os.path.exists(encoded_path):
        encoded_path = os.path.dirname(encoded_path)
    return bool(os.statvfs(encoded_path).f_flag & getattr(os, "ST_NOEXEC", 0))


def select_existing_directory(path: str, fallback_path: str) -> str:
    """Return `path`, unless it is not a directory and `fallback_path` is one."""
    if fallback_path and not os.path.isdir(encode_path(path)):
        return fallback_path if os.path.isdir(encode_path(fallback_path)) else path
    return path
