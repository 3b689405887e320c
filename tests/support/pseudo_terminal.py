"""Runs a program in a real pseudo-terminal, and emulates the terminal's screen."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time
from pathlib import Path

import pyte

from gridtui.console.textual_compat.driver import BEGIN_FRAME, END_FRAME


class PseudoTerminal:
    """A context manager that runs `argv` in a pseudo-terminal of `size` (columns, rows).

    The program's output is read only while one of the methods runs. The screen shows only complete
    frames of the console, which sends the cells of a frame in the order of their styles.
    """

    def __init__(self, argv, env=None, cwd=None, size=(80, 24)):
        self._argv = [str(argument) for argument in argv]
        self._env = {**(os.environ if env is None else env), "TERM": "xterm-256color"}
        for name in ("COLUMNS", "LINES"):
            self._env.pop(name, None)
        self._cwd = cwd
        self.screen = pyte.Screen(*size)
        self._stream = pyte.ByteStream(self.screen)
        self._incomplete_frame = b""
        self._received_bytes = 0
        self.last_read_at = 0.0
        """When output last arrived, by time.perf_counter()."""

    def __enter__(self):
        self.master_fd, slave_fd = os.openpty()
        self.resize(self.screen.columns, self.screen.lines)
        # --ctty makes this the controlling terminal, so that closing it sends SIGHUP.
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *self._argv],
            env=self._env,
            cwd=self._cwd,
            stdin=slave_fd,
            stdout=slave_fd,
            stderr=slave_fd,
        )
        os.close(slave_fd)
        self.pid = self.process.pid
        return self

    def __exit__(self, *exc_info):
        self.hang_up()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()

    @property
    def received_bytes(self):
        """The number of bytes that the program has written so far."""
        self.read_output()
        return self._received_bytes

    def press_keys(self, keys):
        """Write `keys`, a string or bytes, to the program's input."""
        data = keys.encode() if isinstance(keys, str) else keys
        while data:
            data = data[os.write(self.master_fd, data[:512]) :]
            if data:
                self.read_output()

    def press_and_wait(self, keys, *expected_texts):
        """Press `keys`, then wait until one screen contains all of `expected_texts`."""
        self.press_keys(keys)
        self.wait_until(
            lambda screen: all(text in screen for text in expected_texts),
            description=expected_texts,
        )

    def get_screen_text(self):
        """Return the screen's rows, joined by newlines."""
        self.read_output()
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        columns = range(self.screen.columns)
        return "\n".join("".join(row[x].data for x in columns) for row in rows)

    def wait_for_text(self, text, timeout=30):
        """Wait until the screen contains `text`. Fail at once if the program exits without it."""

        def is_shown_or_exited(screen):
            return text in screen or self.process.poll() is not None

        self.wait_until(is_shown_or_exited, timeout, repr(text))
        if self.process.poll() is not None:
            assert text in self.get_screen_text(), (
                f"the program exited without showing {text!r}:\n{self.get_screen_text()}"
            )

    def wait_until(self, predicate, timeout=30, description="the condition"):
        """Wait until `predicate(screen_text)` is true."""
        deadline = time.monotonic() + timeout
        while not predicate(screen := self.get_screen_text()):
            assert time.monotonic() < deadline, f"timed out waiting for {description}:\n{screen}"
            self.read_output(0.05)

    def wait_for_exit(self, timeout=30):
        """Wait until the program exits, and return its exit code."""
        self.wait_until(lambda _: self.process.poll() is not None, timeout, "the program to exit")
        return self.process.returncode

    def read_output(self, timeout=0.0):
        """Read available output, waiting up to `timeout` seconds. Return whether there was any."""
        chunks = []
        with contextlib.suppress(OSError):  # The program has closed the terminal.
            while self.master_fd is not None and len(chunks) < 256:
                if not select.select([self.master_fd], [], [], 0 if chunks else timeout)[0]:
                    break
                chunks.append(os.read(self.master_fd, 65536))
                self.last_read_at = time.perf_counter()
        data = b"".join(chunks)
        self._received_bytes += len(data)
        self._feed_complete_frames(data)
        return bool(data)

    def _feed_complete_frames(self, data):
        data = self._incomplete_frame + data
        end = data.rfind(BEGIN_FRAME.encode())
        if end < 0 or END_FRAME.encode() in data[end:]:
            end = len(data)
        self._stream.feed(data[:end])
        self._incomplete_frame = data[end:]

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.master_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def stop_and_continue(self, stop_signal):
        """Send `stop_signal`, clear the emulated screen, then send SIGCONT."""
        os.kill(self.pid, stop_signal)
        stat_path = Path(f"/proc/{self.pid}/stat")
        self.wait_until(
            lambda _: ") T " in stat_path.read_text(), description="the program to stop"
        )
        self.read_output()
        self.screen.reset()
        os.kill(self.pid, signal.SIGCONT)

    def hang_up(self):
        """Close the terminal, as a dropped SSH connection does."""
        if self.master_fd is not None:
            os.close(self.master_fd)
            self.master_fd = None
