"""Polling for a condition. This module imports nothing from gridtui."""

import time

_POLL_INTERVAL_SECONDS = 0.02


def wait_until(condition, description="the condition", timeout=60):
    """Call `condition` until its result is true, and return that result.

    Fail after `timeout` seconds with `description`, which is a string or a function that returns
    one. The function is called only on failure.
    """
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() >= deadline:
            text = description() if callable(description) else description
            raise AssertionError(f"timed out after {timeout} s waiting for {text}")
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result
