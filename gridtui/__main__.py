"""Runs the `gridtui` command as `python -m gridtui`."""

from gridtui.cli.main import main

main()
