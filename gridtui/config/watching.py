"""Watches configuration files for changes, for the engine and the console."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from gridtui.config.loader import get_file_version

_START_DELAY_SECONDS = 1
_POLL_SECONDS = 2
_DEBOUNCE_MILLISECONDS = 200


async def watch_files(
    list_paths: Callable[[], Iterable[Path]], on_change: Callable[[], object]
) -> None:
    """Call `on_change` whenever a file of `list_paths()` is saved, replaced, created or removed.

    This runs until it is cancelled. It polls as well as using inotify, which reports nothing on NFS
    or for a directory that does not exist yet.
    """
    signatures = _get_signatures(list_paths())
    # Importing watchfiles immediately would delay the first job, or the console's first frame.
    await asyncio.sleep(_START_DELAY_SECONDS)
    while True:
        if (current := _get_signatures(list_paths())) != signatures:
            signatures = current
            on_change()
        await _wait_for_change({path.resolve() for path in list_paths()})


async def _wait_for_change(paths: set[Path]) -> None:
    """Return when inotify reports a change to one of `paths`, or after _POLL_SECONDS."""
    import watchfiles

    if directories := {path.parent for path in paths if path.parent.is_dir()}:
        with contextlib.suppress(OSError, RuntimeError):
            changes = watchfiles.awatch(
                *directories,
                watch_filter=lambda _, path: Path(path) in paths,
                recursive=False,
                step=_DEBOUNCE_MILLISECONDS,
            )
            async with contextlib.aclosing(changes):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(anext(changes), _POLL_SECONDS)
            return
    await asyncio.sleep(_POLL_SECONDS)


def _get_signatures(paths: Iterable[Path]) -> list[tuple[Path, str]]:
    return [(path, version) for path in paths if (version := get_file_version(path))]
