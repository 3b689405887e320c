"""Starts the watchdog of a state directory, which starts the engine."""

import sys

from gridtui.engine.watchdog import main

sys.exit(main(sys.argv[1:]))
