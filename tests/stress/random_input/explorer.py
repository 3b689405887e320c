"""Drives the console with a RandomUser until it has shown every screen, and checks each step."""

import asyncio
import hashlib
import importlib
import logging
import pkgutil
import random
import re
import signal
import sys
import traceback
from types import SimpleNamespace

from textual.screen import Screen

import gridtui.console
from gridtui.config import watching
from gridtui.console.app import ConsoleApp
from gridtui.console.state import workers
from tests.stress.random_input.determinism import CooperativeThread
from tests.stress.random_input.random_user import RandomUser
from tests.stress.random_input.simulated_grid import SimulatedGrid
from tests.support.console_driver import get_screen_text

_MAX_EXTRA_STEPS = 5000
_MAX_STEP_CPU_SECONDS = 60
_FIRST_VISIT_SIZES = [(1, 1), (4, 24), (9, 6), (80, 2)]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def find_screen_types():
    """Import the whole console, and return its screen and dialog classes."""
    prefix = f"{gridtui.console.__name__}."
    for module in pkgutil.walk_packages(gridtui.console.__path__, prefix):
        importlib.import_module(module.name)
    screen_types = [Screen]
    for screen_type in screen_types:
        screen_types += screen_type.__subclasses__()
    return {item for item in screen_types if item.__module__.startswith(prefix)}


class _UnquittableApp(ConsoleApp):
    async def action_quit(self):
        pass

    def _fatal_error(self):
        # The session prints the exception, and has no use for an orderly exit.
        pass


class _FailureCollector(logging.Handler):
    """Collects the exceptions that the engine and asyncio log and survive."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.reports = []

    def emit(self, record):
        self.reports.append(self.format(record))
        print(self.reports[-1], file=sys.__stderr__, flush=True)


def _raise_on_hang(_signal_number, frame):
    traceback.print_stack(frame, file=sys.__stderr__)
    raise SystemExit(f"A step used over {_MAX_STEP_CPU_SECONDS} s of CPU time.")


async def explore_console(seed, min_step_count):
    """Take `min_step_count` steps, and more until every screen was shown. Raise on any fault."""
    unvisited_types = find_screen_types()
    workers.threading = SimpleNamespace(Thread=CooperativeThread)
    watching._wait_for_change = lambda _paths: asyncio.sleep(1)
    random.seed(seed)
    logging.getLogger().addHandler(failures := _FailureCollector())
    signal.signal(signal.SIGPROF, _raise_on_hang)
    grid = SimulatedGrid()
    await grid.submit_jobs()
    app = _UnquittableApp(grid.client, grid.client)
    user = RandomUser(app, grid, random.Random(seed))
    digest = hashlib.sha256()

    def check_step(description):
        print(f"{step_count:5} {screen_name:22} {description}", file=sys.__stdout__, flush=True)
        digest.update(f"{screen_name} {description}".encode())
        signal.setitimer(signal.ITIMER_PROF, _MAX_STEP_CPU_SECONDS)
        if app._exception:
            raise getattr(app._exception, "error", app._exception)
        assert not failures.reports, "an exception was logged"
        text = get_screen_text(app)
        assert not _CONTROL_CHARACTER.search(text), f"a control character is shown: {text!a}"

    # The app is never shut down, as that could hang after a crash, and the process exits next.
    app.running_context = app.run_test(notifications=True)
    await app.running_context.__aenter__()
    await asyncio.sleep(1)
    step_count = 0
    while step_count < min_step_count or unvisited_types:
        names = sorted(screen_type.__name__ for screen_type in unvisited_types)
        assert step_count < min_step_count + _MAX_EXTRA_STEPS, f"no input reached {names}"
        step_count += 1
        screen_type = type(app.screen)
        screen_name = screen_type.__name__
        if screen_type in unvisited_types:
            unvisited_types -= set(screen_type.__mro__)
            user.may_change_role = not unvisited_types
            for size in [*_FIRST_VISIT_SIZES, (80, 24)]:
                description = user.resize_terminal(*size)
                await asyncio.sleep(0.05)
                check_step(description)
        check_step(await user.take_step())
    counts = f"{step_count} steps, {len(user.action_counts)} actions"
    print(
        f"Seed {seed} passed: {counts}, digest {digest.hexdigest()[:12]}",
        file=sys.__stdout__,
        flush=True,
    )
