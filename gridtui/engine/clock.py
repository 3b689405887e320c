"""The engine's clock: Unix time that advances monotonically, whatever the system clock does.

Every timestamp and timer of the engine uses `get_engine_time`. It equals the system time unless
the system clock has stepped. `clock_sync` stores its origin, and realigns it when that is safe.
"""

import time


def get_uptime() -> float:
    """Return the seconds since boot, which include suspension and never step."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_system_boot_time() -> float:
    """Return the time of the boot according to the system clock. It changes only by a step."""
    return time.time() - get_uptime()


_boot_time = _calendar_boot_time = read_system_boot_time()


def get_engine_time() -> float:
    """Return the current time, in Unix seconds on the engine's clock."""
    return _boot_time + time.clock_gettime(time.CLOCK_BOOTTIME)


def get_calendar_time() -> float:
    """Return the system time, without any step that has not yet lasted. Schedules use this."""
    return _calendar_boot_time + get_uptime()


def accept_system_time() -> None:
    """Make `get_calendar_time` follow the system clock's steps so far."""
    global _calendar_boot_time
    _calendar_boot_time = read_system_boot_time()


def get_boot_time() -> float:
    """Return the time of the boot on the engine's clock."""
    return _boot_time


def set_boot_time(boot_time: float) -> None:
    """Step the engine's clock, so that it reads `boot_time` plus the uptime."""
    global _boot_time
    _boot_time = boot_time


def get_system_clock_offset() -> float:
    """Return the seconds by which the system clock is ahead of the engine's."""
    return read_system_boot_time() - _boot_time
