"""Fills a new node's bytecode cache, so that its first runner need not compile the source."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from gridtui.runner.bootstrap.payload import build_bootstrap_command, build_bootstrap_payload


def fill_bytecode_cache(base_directory: Path, python: str | None) -> None:
    """Copy the cache for `python` to `base_directory`. None selects an SSH node's interpreter."""
    name, content = _read_cache_file(python)
    for directory in (base_directory.parent, base_directory, base_directory / "code"):
        directory.mkdir(0o700, parents=True, exist_ok=True)
    cache_path = base_directory / "code" / name
    cache_path.touch(0o600)
    cache_path.write_bytes(content)


@functools.cache
def _read_cache_file(python: str | None) -> tuple[str, bytes]:
    """Start a runner that exits at once, and return the name and content of its cache file."""
    directory = tempfile.mkdtemp()
    try:
        subprocess.run(
            build_bootstrap_command(python),
            input=build_bootstrap_payload("store", "node", directory),
            env={"PATH": f"/usr/local/bin:{os.defpath}"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        (cache_path,) = Path(directory, "code").iterdir()
        return cache_path.name, cache_path.read_bytes()
    finally:
        shutil.rmtree(directory, ignore_errors=True)
