"""Runs the command line with a client that never starts an engine: passive_cli.py gridtui ARG..."""

import sys

from gridtui.cli.main import main
from gridtui.client import engine_launcher
from gridtui.errors import EngineUnavailableError


def reject_launch(_):
    raise EngineUnavailableError("The engine is not running.")


if __name__ == "__main__":
    engine_launcher.launch_engine = reject_launch
    del sys.argv[0]
    main()
