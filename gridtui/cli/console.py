"""The `console` and `demo` commands, which start the terminal user interface."""

import gc
import os
import sys

import click

from gridtui.errors import InvalidInputError
lazy from gridtui.client.api import EngineClient
lazy from gridtui.console import demo
lazy from gridtui.console.app import ConsoleApp


@click.command("console")
@click.argument("file", required=False, type=click.Path(dir_okay=False, readable=False))
def console_command(file: str | None) -> int:
    """Open the console, with FILE in its editor if one is given.

    Quitting never stops a job.

    \b
    Example:
      gridtui console sales.placement
    """
    _require_terminal()
    return _run_console(path=file)


@click.command("demo")
def demo_command() -> int:
    """Open the console on a sample grid of local nodes.

    The demo runs in a temporary directory, which is removed on exit.

    \b
    Example:
      gridtui demo
    """
    _require_terminal()
    with demo.run_demo_grid():
        return _run_console(tip=demo.DEMO_TIP, tour=demo.DEMO_TOUR)


def _require_terminal() -> None:
    if not (os.isatty(0) and os.isatty(2)):
        raise InvalidInputError(
            'The console needs a terminal: use "ssh -t". Scripts can use "gridtui status".'
        )


def _run_console(path: str | None = None, tip: str = "", tour: str = "") -> int:
    """Run the console until it quits, and return its exit code."""
    # The lazy imports below create many objects and no garbage, so collecting only delays start-up.
    gc.disable()
    app = ConsoleApp(
        EngineClient(autostart=False),
        EngineClient(),
        path=path,
        tip=tip,
        tour=tour,
        detect_colour_support=True,
    )
    gc.freeze()
    gc.set_threshold(2000)
    gc.enable()
    # A key press passes through three threads, and each may wait for the GIL during an update.
    sys.setswitchinterval(0.001)
    app.run()
    if app.startup_error:
        raise app.startup_error
    return app.return_code or 0
