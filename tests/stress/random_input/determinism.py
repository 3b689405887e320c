"""Removes real time and thread scheduling from this process, so that a seed always runs alike.

The clocks follow a VirtualTimeLoop. The console's threads run one at a time, in the order of their
creation, while the loop waits. Each runs until it would block.
"""

import math
import select
import socket
import threading
import time

from tests.support.virtual_time import VirtualTimeLoop

START_TIME = 1_799_980_200.0  # 2027-01-15 02:30 UTC

loop = VirtualTimeLoop()
_threads = []


class CooperativeThread(threading.Thread):
    """A thread that runs only while the event loop waits for it."""

    def start(self):
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        self._is_ready = lambda: True
        _threads.append(self)
        super().start()

    def run(self):
        self._resumed.acquire()
        try:
            super().run()
        finally:
            _threads.remove(self)
            self._paused.release()

    def resume_if_ready(self):
        """Run the thread up to its next wait, if its current wait is over. Return whether it is."""
        if not self._is_ready():
            return False
        self._resumed.release()
        self._paused.acquire()
        return True

    def pause_until(self, predicate, timeout=None):
        """Return to the event loop until `predicate()` is true or `timeout` seconds have passed."""
        deadline = math.inf if timeout is None else loop.time() + timeout
        self._is_ready = lambda: predicate() or loop.time() >= deadline
        self._paused.release()
        self._resumed.acquire()


class CooperativeSocket(socket.socket):
    """A socket for a CooperativeThread, whose peer is served by the event loop."""

    def recv_into(self, buffer):
        threading.current_thread().pause_until(lambda: self._poll(select.POLLIN))
        return super().recv_into(buffer)

    def sendall(self, data):
        while data:
            threading.current_thread().pause_until(lambda: self._poll(select.POLLOUT))
            data = data[self.send(data, socket.MSG_DONTWAIT) :]

    def _poll(self, event_mask):
        poller = select.poll()
        poller.register(self, event_mask)
        return bool(poller.poll(0))


class _CooperativeEvent(threading.Event):
    def wait(self, timeout=None):
        thread = threading.current_thread()
        if not isinstance(thread, CooperativeThread):
            return super().wait(timeout)
        thread.pause_until(self.is_set, timeout)
        return self.is_set()


def _resume_threads():
    return sum(thread.resume_if_ready() for thread in list(_threads))


def install_determinism():
    """Patch `time` and `threading`. Call this before importing a module that copies their names."""
    time.monotonic = time.perf_counter = loop.time
    time.clock_gettime = lambda _clock_id: loop.time()
    time.time = lambda: START_TIME + loop.time()
    threading.Event = _CooperativeEvent
    loop.set_background_work(_resume_threads)
