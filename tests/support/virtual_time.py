"""An event loop whose clock jumps to the next timer, so that timeouts are exact and instant."""

import asyncio
import selectors

_SECONDS_PER_ITERATION = 1e-5
"""Time passes even while callbacks are ready, so that a polling task cannot starve the timers."""


class _VirtualSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.run_background_work = lambda: False

    def select(self, timeout=None):
        has_worked = self.run_background_work()
        events = super().select(0)
        self.now += _SECONDS_PER_ITERATION
        if not (events or has_worked):
            assert timeout is not None, "deadlock: the loop has no timer and no ready descriptor"
            self.now += timeout
        return events


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """A loop that never sleeps, and calls the functions of `run_in_executor` in its own thread."""

    def __init__(self):
        self._virtual_selector = _VirtualSelector()
        super().__init__(self._virtual_selector)

    def time(self):
        return self._virtual_selector.now

    def set_background_work(self, function):
        """Call `function` in each iteration. While it returns True, the clock does not jump."""
        self._virtual_selector.run_background_work = function

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future
