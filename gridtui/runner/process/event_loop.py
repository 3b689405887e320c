"""What the event loops of all runner processes share: signal handling and polling."""

import math
import os
import select
import signal
import time
from typing import Dict

_MAX_POLL_SECONDS = 86400.0
# SIGTERM and SIGINT are among them, so that `pkill python3` or `pkill gridtui` disturbs no subjob.
_IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)


class EventPoller:
    """Waits for descriptors and signals. A process has one, which sets up its signal handling."""

    def __init__(self) -> None:
        # Children inherit ignored and blocked signals, but handled signals revert to the defaults.
        for signal_number in range(1, signal.NSIG):
            if signal.getsignal(signal_number) == signal.SIG_IGN:
                signal.signal(signal_number, signal.SIG_DFL)
        for signal_number in (signal.SIGCHLD, *_IGNORED_SIGNALS):
            signal.signal(signal_number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._wakeup_fd, write_fd = os.pipe()
        os.set_blocking(write_fd, False)
        signal.set_wakeup_fd(write_fd)
        self.received_signals = b""
        """The numbers of the handled signals that the last `wait_for_events` received."""
        self._events_by_fd: Dict[int, int] = {}
        self._poller = self._create_poller()

    def _create_poller(self) -> "select.poll":
        poller = select.poll()
        poller.register(self._wakeup_fd, select.POLLIN)
        for fd, events in self._events_by_fd.items():
            poller.register(fd, events)
        return poller

    def wait_for_events(self, events_by_fd: Dict[int, int], deadline: float) -> Dict[int, int]:
        """Wait for an event, a signal or the monotonic `deadline`. Return the ready descriptors."""
        if events_by_fd != self._events_by_fd:
            self._events_by_fd = events_by_fd
            self._poller = self._create_poller()
        timeout_seconds = max(0.0, min(deadline - time.monotonic(), _MAX_POLL_SECONDS))
        ready_fds = dict(self._poller.poll(math.ceil(timeout_seconds * 1000)))
        is_signalled = ready_fds.pop(self._wakeup_fd, 0)
        self.received_signals = os.read(self._wakeup_fd, 65536) if is_signalled else b""
        return ready_fds
