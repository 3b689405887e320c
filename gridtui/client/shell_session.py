"""Connects this process's standard streams to a shell or a command beside a subjob."""

import contextlib
import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Sequence
from typing import Any

from gridtui.client.api import EngineClient
from gridtui.client.descriptors import write_all
from gridtui.errors import ExitCode, GridtuiError
from gridtui.protocol.requests import OpenShellRequest, WriteShellRequest
from gridtui.protocol.shell import ShellOutput
from gridtui.runner.shared.shell_frames import WINDOW_BYTES, WINDOW_SIZE, FrameKind, encode_frame

_STDIN_FD, _STDOUT_FD, _STDERR_FD = range(3)
_READ_BYTES = 256 * 1024


class ShellSession:
    """One session. It uses a terminal if standard input and output are one, and otherwise pipes."""

    def __init__(self, client: EngineClient, ask_user: Callable[[str, bool], str]) -> None:
        """Create a session. `ask_user` gets a login prompt, and whether its answer is secret."""
        self._client = client
        self._ask_user = ask_user
        self._session_id = os.urandom(16).hex()
        self._has_terminal = os.isatty(_STDIN_FD) and os.isatty(_STDOUT_FD)
        self._cleanups = contextlib.ExitStack()
        self._input_window = threading.Condition()
        self._unacknowledged_input_bytes = 0
        self._unacknowledged_output_bytes = 0

    def run_until_exit(self, target_id: str, attempt: int | None, command: Sequence[str]) -> int:
        """Run `command`, or the user's shell if it is empty, and return its exit status."""
        request = OpenShellRequest(
            target_id=target_id,
            session_id=self._session_id,
            attempt_number=attempt,
            command=tuple(command),
            terminal_type=(os.environ.get("TERM") or "dumb") if self._has_terminal else "",
            window_size=termios.tcgetwinsize(_STDOUT_FD) if self._has_terminal else (0, 0),
        )
        with self._cleanups, self._client.open_shell(request) as outputs:
            for output in outputs:
                if output.kind == FrameKind.EXIT:
                    return int(output.data)
                self._handle_output(output)
        raise AssertionError("a session ends with an EXIT frame or with an error")

    def _handle_output(self, output: ShellOutput) -> None:
        if output.prompt_text is not None:
            answer = self._ask_user(output.prompt_text, output.is_prompt_secret)
            self._client.write_shell(WriteShellRequest(self._session_id, prompt_answer=answer))
        elif output.kind == FrameKind.READY:
            self._start_forwarding()
        elif output.kind == FrameKind.ACK:
            with self._input_window:
                self._unacknowledged_input_bytes -= int(output.data)
                self._input_window.notify()
        else:
            _write_output(
                _STDOUT_FD if output.kind == FrameKind.STDOUT else _STDERR_FD, output.data
            )
            self._unacknowledged_output_bytes += len(output.data)
            if self._unacknowledged_output_bytes >= WINDOW_BYTES // 4:
                self._send_frame(FrameKind.ACK, b"%d" % self._unacknowledged_output_bytes)
                self._unacknowledged_output_bytes = 0

    def _send_frame(self, kind: FrameKind, data: bytes = b"") -> None:
        """Send a frame from any thread. If the engine is gone, the output stream reports that."""
        with contextlib.suppress(GridtuiError):
            request = WriteShellRequest(self._session_id, data=encode_frame(kind, data))
            self._client.write_shell(request)

    def _start_forwarding(self) -> None:
        """Begin to forward the input, the signals and the size of the terminal."""
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, self._forward_signal)
        if self._has_terminal:
            # An exception, unlike the default action, lets the terminal be restored.
            signal.signal(signal.SIGTERM, lambda received, _: sys.exit(128 + received))
            attributes = tty.setraw(_STDIN_FD, termios.TCSADRAIN)
            self._cleanups.callback(_restore_terminal, attributes)
            signal.signal(signal.SIGWINCH, lambda *_: self._send_window_size())
            self._send_window_size()
        threading.Thread(target=self._forward_input, daemon=True).start()

    def _forward_signal(self, signal_number: int, _frame: object) -> None:
        self._send_frame(FrameKind.SIGNAL, b"%d" % signal_number)

    def _send_window_size(self) -> None:
        self._send_frame(FrameKind.RESIZE, WINDOW_SIZE.pack(*termios.tcgetwinsize(_STDOUT_FD)))

    def _forward_input(self) -> None:
        while data := _read_input():
            self._send_frame(FrameKind.STDIN, data)
            with self._input_window:
                self._unacknowledged_input_bytes += len(data)
                self._input_window.wait_for(lambda: self._unacknowledged_input_bytes < WINDOW_BYTES)
        self._send_frame(FrameKind.STDIN_END)


def _read_input() -> bytes:
    """Return the next block of standard input, or nothing at its end or if it is unreadable."""
    with contextlib.suppress(OSError):
        select.select([_STDIN_FD], [], [])  # the descriptor may be non-blocking
        return os.read(_STDIN_FD, _READ_BYTES)
    return b""


def _write_output(fd: int, data: bytes) -> None:
    try:
        write_all(fd, data)
    except BrokenPipeError:
        sys.exit(ExitCode.BROKEN_PIPE)


def _restore_terminal(attributes: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # the terminal may have hung up
        termios.tcsetattr(_STDIN_FD, termios.TCSADRAIN, attributes)
