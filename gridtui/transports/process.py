"""A transport over a child process's pipes, for local nodes and for OpenSSH's programs."""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gridtui.transports.base import MAX_TAIL_BYTES, ByteTransport, TransportReceiver
from gridtui.transports.failures import build_setup_error

STDERR_EOF_TIMEOUT_SECONDS = 1.0
"""The wait for stderr to close after stdout has, since a daemon may have inherited stderr."""
CAPTURE_TIMEOUT_SECONDS = 30
READ_SIZE_BYTES = 65536


class ProcessTransport(ByteTransport):
    """A ByteTransport to a child process's stdin and stdout.

    Closing it closes the pipes, as sshd would, and sends no signal. asyncio's subprocess transport
    does not fit, because it kills the process on close.
    """

    def __init__(
        self, argv: Sequence[str], receiver: TransportReceiver, env: Mapping[str, str] | None = None
    ) -> None:
        """Start `argv`, or raise TransportError."""
        pipe = subprocess.PIPE
        try:
            # A new session has no terminal to prompt on or to be interrupted from.
            self.process = subprocess.Popen(
                argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            cause = f"cannot run {argv[0]} ({error.strerror})"
            raise build_setup_error(cause, "Check that it is installed and on the PATH.") from None
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self._pipes = (self.process.stdin, self.process.stdout, self.process.stderr)
        self._stdin_fd, self._stdout_fd, stderr_fd = (file.fileno() for file in self._pipes)
        self._receiver = receiver
        self._send_buffer = bytearray()
        self._stderr_tail = b""
        self._reader_fds = {self._stdout_fd, stderr_fd}
        self._is_closed = False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._stdin_fd, False)
        for fd in self._reader_fds:
            self._loop.add_reader(fd, self._read_pipe, fd)

    def send(self, data: bytes) -> None:
        if self._is_closed:
            return
        if not self._send_buffer:
            data = data[self._write_stdin(data) :]
            if data:
                self._loop.add_writer(self._stdin_fd, self._flush_send_buffer)
        self._send_buffer += data

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._loop.remove_writer(self._stdin_fd)
        for fd in self._reader_fds:
            self._loop.remove_reader(fd)
        for file in self._pipes:
            file.close()
        threading.Thread(target=self._reap_process, daemon=True).start()

    def abort(self) -> None:
        """Send SIGTERM to the process's group, and close the transport."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGTERM)
        self.close()

    def _reap_process(self) -> None:
        self.process.wait()

    def _write_stdin(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self._stdin_fd, data)
        except BlockingIOError:
            return 0
        except BrokenPipeError:
            return len(data)  # The receiver is notified when stdout reaches EOF.

    def _flush_send_buffer(self) -> None:
        del self._send_buffer[: self._write_stdin(self._send_buffer)]
        if not self._send_buffer:
            self._loop.remove_writer(self._stdin_fd)

    def _read_pipe(self, fd: int) -> None:
        """Deliver standard output, or keep the tail of standard error. Report end of file."""
        data = os.read(fd, READ_SIZE_BYTES)
        if data and fd == self._stdout_fd:
            self._receiver.data_received(data)
        elif data:
            self._stderr_tail = (self._stderr_tail + data)[-MAX_TAIL_BYTES:]
        else:
            self._loop.remove_reader(fd)
            self._reader_fds.remove(fd)
            if not self._reader_fds:
                self._report_eof()
            elif fd == self._stdout_fd:
                self._loop.call_later(STDERR_EOF_TIMEOUT_SECONDS, self._report_eof)

    def _report_eof(self) -> None:
        if not self._is_closed:
            self.close()
            self._receiver.connection_lost(self._stderr_tail.decode(errors="replace"))


class _OutputCollector:
    """A TransportReceiver that accumulates all of a program's output."""

    def __init__(self) -> None:
        self.stdout = bytearray()
        self.stderr_tail = ""
        self.eof = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.stdout += data

    def connection_lost(self, stderr_tail: str) -> None:
        self.stderr_tail = stderr_tail
        self.eof.set()


async def capture_program_output(
    argv: Sequence[str], env: Mapping[str, str] | None = None
) -> tuple[str, str]:
    """Run one of OpenSSH's programs, and return its stdout and the end of its stderr."""
    collector = _OutputCollector()
    transport = ProcessTransport(argv, collector, env)
    try:
        async with asyncio.timeout(CAPTURE_TIMEOUT_SECONDS):
            await collector.eof.wait()
    except TimeoutError:
        cause = f"{argv[0]} {argv[1]} timed out after {CAPTURE_TIMEOUT_SECONDS} s"
        next_step = "Check your home directory, and any Match exec in your ssh settings."
        raise build_setup_error(cause, next_step) from None
    finally:
        if not collector.eof.is_set():
            transport.abort()
    return os.fsdecode(bytes(collector.stdout)), collector.stderr_tail
