"""Runs one program in a terminal or on pipes, and relays its streams as `shell_frames`."""

import contextlib
import fcntl
import json
import os
import pwd
import select
import signal
import struct
import subprocess
import sys
import termios
from functools import partial
from math import inf
from typing import Dict, List, Optional, Tuple

from ..process.event_loop import EventPoller
from ..shared.filesystem import encode_utf8, format_error_cause
from ..shared.process_limits import ProcessLimits, apply_process_limits
from ..shared.protocol import PROTOCOL_MARKER
from ..shared.shell_frames import (
    WINDOW_BYTES,
    WINDOW_SIZE,
    FrameKind,
    ShellContext,
    ShellStart,
    encode_frame,
    take_frames,
)
from .environment import ShellError, enter_attempt_context

_READ_BYTES = 65536
_EXIT_CANNOT_START = 126
_EXIT_NOT_FOUND = 127
# After the shell's exit, a background process may keep its terminal open, and keep writing to it.
_MAX_DRAIN_READS = 64


def main() -> None:
    """Serve one session on standard input and output."""
    relay = ShellRelay()
    try:
        _write_output(PROTOCOL_MARKER)
        _send_frame(FrameKind.EXIT, b"%d" % relay.run_session())
    except (EOFError, ConnectionError):
        relay.signal_program(signal.SIGHUP)
        relay.signal_program(signal.SIGCONT)


def _write_output(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _send_frame(kind: FrameKind, data: bytes = b"") -> None:
    _write_output(encode_frame(kind, data))


def _send_warning(text: str) -> None:
    _send_frame(FrameKind.STDERR, encode_utf8(f"gridtui: {text}\n"))


def _prepare_child(limits: ProcessLimits, has_terminal: bool) -> None:
    """Apply `limits` and acquire the controlling terminal. This runs between fork and exec."""
    if has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    apply_process_limits(limits)


def _get_login_shell() -> bytes:
    with contextlib.suppress(KeyError):
        return os.fsencode(pwd.getpwuid(os.geteuid()).pw_shell) or b"/bin/sh"
    return b"/bin/sh"


class ShellRelay:
    """One session. Flow control makes a slow client slow the program."""

    def __init__(self) -> None:
        self._poller = EventPoller()
        self._receive_buffer = bytearray()
        self._process: "Optional[subprocess.Popen[bytes]]" = None
        self._terminal_fd: Optional[int] = None
        self._input_fd: Optional[int] = None
        self._pending_input = bytearray()
        self._has_input_ended = False
        self._unacknowledged_bytes = 0
        self._kinds_by_output_fd: Dict[int, FrameKind] = {}

    def run_session(self) -> int:
        """Start the requested program, relay until it ends, and return its exit status.

        Raises EOFError or ConnectionError if the client disconnects.
        """
        frames: List[Tuple[int, bytes]] = []
        while not frames:
            frames = self._receive_frames()
        start = ShellStart(*json.loads(frames[0][1].decode("ascii")))
        is_interactive = bool(start.terminal_type) and not start.command
        context = ShellContext(*start.context)
        try:
            env, limits = enter_attempt_context(context, is_interactive, _send_warning)
        except ShellError as error:
            _send_warning(str(error))
            return _EXIT_CANNOT_START
        argv = list(map(encode_utf8, start.command)) or [env.get(b"SHELL") or _get_login_shell()]
        try:
            process = self._process = self._start_program(start, argv, env, limits)
        except OSError as error:
            _send_warning(f"{os.fsdecode(argv[0])} cannot be run: {format_error_cause(error)}.")
            return _EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else _EXIT_CANNOT_START
        _send_frame(FrameKind.READY)
        self._handle_frames(frames[1:])
        self._relay_streams(process)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _start_program(
        self, start: ShellStart, argv: List[bytes], env: Dict[bytes, bytes], limits: ProcessLimits
    ) -> "subprocess.Popen[bytes]":
        if start.terminal_type:
            self._terminal_fd, child_fd = os.openpty()
            self._resize_terminal(*start.window_size)
            env[b"TERM"] = encode_utf8(start.terminal_type)
            for name in (b"LINES", b"COLUMNS"):
                env.pop(name, None)
            self._input_fd = self._terminal_fd
            self._kinds_by_output_fd = {self._terminal_fd: FrameKind.STDOUT}
            child_fds = [child_fd] * 3
        else:
            stdin_fd, self._input_fd = os.pipe()
            child_fds = [stdin_fd]
            for kind in (FrameKind.STDOUT, FrameKind.STDERR):
                read_fd, write_fd = os.pipe()
                self._kinds_by_output_fd[read_fd] = kind
                child_fds.append(write_fd)
        os.set_blocking(self._input_fd, False)
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=child_fds[0],
            stdout=child_fds[1],
            stderr=child_fds[2],
            start_new_session=True,
            preexec_fn=partial(_prepare_child, limits, bool(start.terminal_type)),
        )
        for fd in set(child_fds):
            os.close(fd)
        return process

    def _relay_streams(self, process: "subprocess.Popen[bytes]") -> None:
        """Copy data until the program has exited, and its output has been sent."""
        while process.poll() is None or (self._kinds_by_output_fd and self._terminal_fd is None):
            events = {0: select.POLLIN}
            if self._unacknowledged_bytes < WINDOW_BYTES:
                events.update(dict.fromkeys(self._kinds_by_output_fd, select.POLLIN))
            if self._pending_input and self._input_fd is not None:
                events[self._input_fd] = events.get(self._input_fd, 0) | select.POLLOUT
            ready_fds = self._poller.wait_for_events(events, inf)
            if 0 in ready_fds:
                self._handle_frames(self._receive_frames())
            self._write_input()
            for fd in ready_fds.keys() & self._kinds_by_output_fd.keys():
                if events[fd] & select.POLLIN:
                    self._relay_output(fd)
        for fd in list(self._kinds_by_output_fd):
            for _ in range(_MAX_DRAIN_READS):
                if not self._relay_output(fd):
                    break

    def _receive_frames(self) -> List[Tuple[int, bytes]]:
        data = os.read(0, _READ_BYTES)
        if not data:
            raise EOFError
        self._receive_buffer += data
        return take_frames(self._receive_buffer)

    def _handle_frames(self, frames: List[Tuple[int, bytes]]) -> None:
        for kind, data in frames:
            if kind == FrameKind.STDIN:
                self._pending_input += data
            elif kind == FrameKind.STDIN_END:
                self._has_input_ended = True
            elif kind == FrameKind.RESIZE:
                self._resize_terminal(*WINDOW_SIZE.unpack(data))
            elif kind == FrameKind.SIGNAL:
                self.signal_program(int(data))
            elif kind == FrameKind.ACK:
                self._unacknowledged_bytes -= int(data)
            elif kind == FrameKind.PING:
                _send_frame(FrameKind.ACK, b"0")

    def _write_input(self) -> None:
        """Pass on as much input as fits. Once the program has closed its end, none is taken."""
        if self._input_fd is None:
            return
        is_closed = False
        try:
            if self._pending_input:
                written_bytes = os.write(self._input_fd, self._pending_input)
                del self._pending_input[:written_bytes]
                _send_frame(FrameKind.ACK, b"%d" % written_bytes)
        except BlockingIOError:
            pass
        except OSError:
            is_closed = True
        if is_closed or (self._has_input_ended and not self._pending_input):
            if self._input_fd != self._terminal_fd:
                os.close(self._input_fd)
            self._input_fd = None

    def _relay_output(self, fd: int) -> bool:
        """Send what one read of `fd` returns, and return whether there was anything."""
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # a terminal reports its end as EIO
            data = b""
        if data:
            _send_frame(self._kinds_by_output_fd[fd], data)
            self._unacknowledged_bytes += len(data)
        else:
            del self._kinds_by_output_fd[fd]
        return bool(data)

    def _resize_terminal(self, row_count: int, column_count: int) -> None:
        if self._terminal_fd is not None:
            window_size = struct.pack("HHHH", row_count, column_count, 0, 0)
            fcntl.ioctl(self._terminal_fd, termios.TIOCSWINSZ, window_size)

    def signal_program(self, signal_number: int) -> None:
        """Send `signal_number` to the program's process group, if it has started."""
        if self._process:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal_number)
