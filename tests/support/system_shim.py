"""A clock that tests can step, and a faulty `flock`, for chosen processes only."""

import shutil
import struct
import subprocess
from pathlib import Path

from tests.support.prerequisites import require_prerequisite

HOUR_SECONDS = 3600
YEAR_SECONDS = 365 * 24 * HOUR_SECONDS


class SystemShim:
    """Builds system_shim.c in `directory`. It affects the processes that have `env`."""

    def __init__(self, directory: Path):
        compiler = require_prerequisite(shutil.which("gcc"), "gcc")
        directory.mkdir(parents=True, exist_ok=True)
        library_path = directory / "system_shim.so"
        source_path = Path(__file__).with_suffix(".c")
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library_path, source_path], check=True)
        self._clock_path = directory / "clock_offset"
        self._clock_path.write_bytes(bytes(8))
        self.env = {
            "LD_PRELOAD": str(library_path),
            "SHIM_CLOCK_FILE": str(self._clock_path),
            "GRIDTUI_KEEP_ENV": "LD_PRELOAD SHIM_*",
        }

    def set_clock_offset(self, seconds: int):
        """Step the clock of every affected process to the real time plus `seconds`."""
        with self._clock_path.open("r+b") as file:
            file.write(struct.pack("q", seconds))
