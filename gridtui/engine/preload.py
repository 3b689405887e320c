"""Loads everything that the engine needs from its installation, which an upgrade may replace."""

import importlib
import sys
from contextlib import suppress

from gridtui.runner.bootstrap.payload import read_runner_sources

# These are imported inside functions, so `sys.lazy_modules` does not list them.
_DEFERRED_MODULE_NAMES = {"watchfiles", "platform", "anyio._backends._asyncio", "encodings.idna"}
# These are slow to import, and the engine has no pool of processes or interpreters.
_UNUSED_MODULE_NAMES = ("concurrent.futures.process", "concurrent.futures.interpreter")


def preload_installation() -> None:
    """Import the modules that would be imported on first use, and cache the runner's source."""
    seen_names: set[str] = set()
    while names := (_DEFERRED_MODULE_NAMES | set(sys.lazy_modules)) - seen_names:
        seen_names |= names
        for name in names:
            if not name.startswith(_UNUSED_MODULE_NAMES):
                # `lazy from MODULE import NAME` also lists MODULE.NAME, which may be no module.
                with suppress(ImportError):
                    importlib.import_module(name)
    read_runner_sources()
