"""The process that starts the engine, and restarts it after a crash.

The watchdog and the engine share a socket pair, as the standard input of whichever is the child.
The engine sends one byte once it listens, and each detects the exit of the other by end of file. An
engine whose watchdog is killed starts another with `--attach`, so no single kill stops the work.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from gridtui.engine.process_setup import close_output, reset_inherited_state, set_process_name
from gridtui.ownership import get_record_path, read_owner_record, write_owner_record
from gridtui.runner.shared.node_info import restore_locale_variable
from gridtui.state_directory import StateDirectory

EXIT_CRASHED = os.EX_SOFTWARE
"""The engine's exit status after an unhandled exception. With 1, it has printed a startup error."""
_RESTART_DELAYS_SECONDS = (0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30)
_STABLE_LIFETIME_SECONDS = 10
_MAX_CRASHES_AT_FIRST_START = 6
_POLL_SECONDS = 0.1


def spawn_peer(
    module: str, *arguments: str, output: int | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start `module` in a new session. Return its process, and the peer of its standard input."""
    own_end, child_end = socket.socketpair()
    with child_end, ExitStack() as on_error:
        on_error.enter_context(own_end)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=child_end.fileno(),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        on_error.pop_all()
    return process, own_end


class Watchdog:
    """Runs one engine after another, until one stops or another watchdog's engine takes over."""

    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self._record_path = get_record_path(directory)
        self._engine_pid: int | None = None
        self._is_stopping = False
        self._has_been_ready = False
        self._crash_count = 0
        """The number of crashes since an engine last ran for _STABLE_LIFETIME_SECONDS."""

    def request_stop(self, *_: object) -> None:
        """Stop the engine, and start no other. This is a signal handler."""
        self._is_stopping = True
        if self._engine_pid:
            with suppress(ProcessLookupError):
                os.kill(self._engine_pid, signal.SIGTERM)

    def supervise_engine(self, attached_pid: int | None) -> int:
        """Supervise the running engine `attached_pid`, or a new one. Return an exit status."""
        if attached_pid:
            self._engine_pid, self._has_been_ready = attached_pid, True
            os.read(sys.stdin.fileno(), 1)
            self._engine_pid = status = None
        else:
            status = self._run_engine()
        while status != 0 and not self._is_stopping:
            if not self._has_been_ready:
                if status == 1:
                    return 1
                if self._crash_count >= _MAX_CRASHES_AT_FIRST_START:
                    sys.exit(f"The engine keeps crashing. See {self._directory.log_path}.")
            if not self._wait_for_restart():
                break
            status = self._run_engine("--restart")
        return 0

    def _run_engine(self, *arguments: str) -> int:
        """Run an engine until it exits, and return its status, which is negative for a signal."""
        try:
            with ExitStack() as stack:
                output = None
                if self._has_been_ready:
                    # No client reads the error of a restart.
                    output = stack.enter_context(self._directory.log_path.open("ab")).fileno()
                process, channel = spawn_peer("gridtui.engine.daemon", *arguments, output=output)
        except OSError as error:
            print(f"The engine cannot start: {error}.", file=sys.stderr)
            return 1
        self._engine_pid = process.pid
        with channel:
            ready_at = time.monotonic() if channel.recv(1) else None
            if ready_at or process.wait() == 0:
                self._report_ready()
            status = process.wait()
        self._engine_pid = None
        lifetime_seconds = time.monotonic() - ready_at if ready_at else 0
        if lifetime_seconds >= _STABLE_LIFETIME_SECONDS:
            self._crash_count = 0
        _record_crash(self._record_path, process.pid, status, lifetime_seconds)
        return status

    def _report_ready(self) -> None:
        """Notify the client or the systemd service that started this process that it is ready."""
        self._has_been_ready = True
        close_output()
        if address := os.environ.pop("NOTIFY_SOCKET", None):
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)

    def _wait_for_restart(self) -> bool:
        """Sleep for the backoff. Return False after `engine stop`, or if another engine started."""
        index = min(self._crash_count, len(_RESTART_DELAYS_SECONDS) - 1)
        deadline = time.monotonic() + _RESTART_DELAYS_SECONDS[index]
        self._crash_count += 1
        crashed = read_owner_record(self._record_path)
        while crashed and not self._is_stopping:
            if time.monotonic() >= deadline:
                return True
            time.sleep(_POLL_SECONDS)
            current = read_owner_record(self._record_path)
            if current is None or (current.pid and current.pid != crashed.pid):
                break
        return False


def _record_crash(path: Path, pid: int, status: int, lifetime_seconds: float) -> None:
    """Add how engine `pid` ended to its owner record, unless it deleted that or lost it."""
    if (record := read_owner_record(path)) and record.pid == pid:
        cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        write_owner_record(
            path,
            record._replace(
                crash_cause=record.crash_cause or cause, lifetime_seconds=lifetime_seconds
            ),
        )


def main(arguments: list[str]) -> int:
    """Run the watchdog. It forks unless `arguments` is `--foreground` or `--attach PID`."""
    if not arguments:
        if os.fork():
            os._exit(0)
        os.setsid()
    set_process_name("gridtui-watch")
    reset_inherited_state()
    restore_locale_variable()
    watchdog = Watchdog(StateDirectory.from_environ())
    signal.signal(signal.SIGTERM, watchdog.request_stop)
    signal.signal(signal.SIGINT, watchdog.request_stop)
    signal.signal(signal.SIGHUP, lambda *_: None)
    return watchdog.supervise_engine(int(arguments[1]) if arguments[:1] == ["--attach"] else None)
