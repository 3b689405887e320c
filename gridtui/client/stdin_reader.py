"""Reads this process's standard input without consuming bytes until the caller requests that."""

import contextlib
import fcntl
import os
import select
import socket
import stat
import sys
import termios
import threading
lazy import ctypes

from gridtui.runner.shared.pipes import enlarge_pipe

_STDIN_FD = 0
_PEEK_BYTES = 64 * 1024
_POLL_MILLISECONDS = 200
_LOCAL_FLAGS_INDEX = 3


def open_stdin_reader() -> StdinReader | None:
    """Return a reader for the type of standard input, or None if it is closed or has ended."""
    if sys.stdin is None:
        return None
    status = os.fstat(_STDIN_FD)
    is_write_only = fcntl.fcntl(_STDIN_FD, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
    if is_write_only or is_null or stat.S_ISDIR(status.st_mode):
        return None
    if stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode):
        reader = _FileReader()
        return reader if reader.peek_data()[0] else None
    if stat.S_ISFIFO(status.st_mode):
        return None if _poll_stdin(0) == select.POLLHUP else _PipeReader()
    if stat.S_ISSOCK(status.st_mode):
        return _SocketReader()
    return _TerminalReader() if os.isatty(_STDIN_FD) else StdinReader()


def _poll_stdin(timeout_milliseconds: int) -> int:
    """Return the poll events of standard input, which are 0 if a read would block."""
    poller = select.poll()
    poller.register(_STDIN_FD, select.POLLIN)
    return next((events for _, events in poller.poll(timeout_milliseconds)), 0)


class StdinReader:
    """Reads a device. The subclasses are for the types of file that have a non-consuming read.

    Call `peek_data` once, and then `read_data` repeatedly, each after `wait_until_readable`. Any
    thread may call `close`, after which nothing more is consumed.
    """

    is_terminal = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._peeked_bytes = 0
        """The number of bytes that `peek_data` has returned, and that are still in the input."""

    def wait_until_readable(self, timeout_milliseconds: int = _POLL_MILLISECONDS) -> bool:
        """Return whether the next `peek_data` or `read_data` will not block."""
        return bool(_poll_stdin(timeout_milliseconds))

    def peek_data(self) -> tuple[bytes, bool]:
        """Return the first bytes, and whether the input is known to end after them."""
        with self._lock:
            data = b"" if self._is_closed else self._read_bytes(_PEEK_BYTES)
        return data, not data

    def consume_peeked_data(self) -> None:
        """Remove the peeked bytes from the input, so that `read_data` continues after them."""
        with self._lock:
            self._discard_bytes(self._peeked_bytes)

    def read_data(self, max_bytes: int) -> bytes:
        """Consume and return up to `max_bytes`, or b"" at the end of the input."""
        with self._lock:
            return b"" if self._is_closed else self._read_bytes(max_bytes)

    def close(self, consumed_bytes: int) -> None:
        """Leave what follows the first `consumed_bytes` in the input, as far as possible."""
        with self._lock:
            self._is_closed = True
            self._discard_bytes(min(consumed_bytes, self._peeked_bytes))
            self._peeked_bytes = 0

    def _read_bytes(self, max_bytes: int) -> bytes:
        return os.read(_STDIN_FD, max_bytes)

    def _discard_bytes(self, size_bytes: int) -> None:
        while size_bytes and _poll_stdin(0) and (data := os.read(_STDIN_FD, size_bytes)):
            size_bytes -= len(data)
        self._peeked_bytes = 0


class _FileReader(StdinReader):
    """Reads at its own offset, and moves the shared one only in `close`."""

    def __init__(self) -> None:
        super().__init__()
        self._start_offset = self._offset = os.lseek(_STDIN_FD, 0, os.SEEK_CUR)

    def peek_data(self) -> tuple[bytes, bool]:
        data = os.pread(_STDIN_FD, _PEEK_BYTES, self._start_offset)
        self._offset = self._start_offset + len(data)
        return data, not os.pread(_STDIN_FD, 1, self._offset)

    def close(self, consumed_bytes: int) -> None:
        os.lseek(_STDIN_FD, self._start_offset + consumed_bytes, os.SEEK_SET)

    def _read_bytes(self, max_bytes: int) -> bytes:
        data = os.pread(_STDIN_FD, max_bytes, self._offset)
        self._offset += len(data)
        return data


class _PipeReader(StdinReader):
    """Peeks with tee(2), which copies a pipe's content to another pipe."""

    def peek_data(self) -> tuple[bytes, bool]:
        has_no_writer = bool(_poll_stdin(0) & select.POLLHUP)
        tee = ctypes.CDLL(None, use_errno=True).tee
        tee.restype = ctypes.c_ssize_t
        read_fd, write_fd = os.pipe()
        with self._lock, open(read_fd, "rb", 0) as copy, open(write_fd, "wb", 0):
            size_bytes = tee(_STDIN_FD, write_fd, ctypes.c_size_t(_PEEK_BYTES), 0)
            if size_bytes < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self._peeked_bytes = size_bytes
            data = copy.read(size_bytes) if size_bytes else b""
            unread_bytes = ctypes.c_int()
            fcntl.ioctl(_STDIN_FD, termios.FIONREAD, unread_bytes)
        return data, not data or (has_no_writer and unread_bytes.value == size_bytes)

    def consume_peeked_data(self) -> None:
        super().consume_peeked_data()
        enlarge_pipe(_STDIN_FD)


class _SocketReader(StdinReader):
    """Peeks with MSG_PEEK. Some shells and process libraries connect commands with sockets."""

    def peek_data(self) -> tuple[bytes, bool]:
        with self._lock, socket.socket(fileno=os.dup(_STDIN_FD)) as connection:
            data = connection.recv(_PEEK_BYTES, socket.MSG_PEEK)
            self._peeked_bytes = len(data)
        return data, not data


class _TerminalReader(StdinReader):
    """Reads lines, but not in the background, nor while a program such as a pager reads keys."""

    is_terminal = True

    def wait_until_readable(self, timeout_milliseconds: int = _POLL_MILLISECONDS) -> bool:
        events = _poll_stdin(timeout_milliseconds)
        if events & select.POLLHUP or (events and self._owns_terminal()):
            return True
        if events:
            select.poll().poll(timeout_milliseconds)
        return False

    def _owns_terminal(self) -> bool:
        if not termios.tcgetattr(_STDIN_FD)[_LOCAL_FLAGS_INDEX] & termios.ICANON:
            return False
        try:
            return os.tcgetpgrp(_STDIN_FD) == os.getpgrp()
        except OSError:
            return True  # job control applies only to the controlling terminal

    def _read_bytes(self, max_bytes: int) -> bytes:
        # A terminal that has been hung up fails with EIO.
        with contextlib.suppress(OSError):
            return super()._read_bytes(max_bytes)
        return b""
