"""Starts one random-input session in a process of its own, with a fixed environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_DIRECTORY = Path(__file__).parents[3]


def run_python(*arguments):
    """Run Python in a new temporary directory, which is also its HOME, and capture its output."""
    # Screens show the path, so it must have the same length whatever TMPDIR is.
    with tempfile.TemporaryDirectory(prefix="gridtui-random-", dir="/tmp") as directory:
        environ = {
            "HOME": directory,
            "GRIDTUI_SITE_CONFIG": f"{directory}/site.toml",
            "GRIDTUI_OPERATOR": "alice",
            "LC_ALL": "C.UTF-8",
            "TZ": "UTC",
            "PATH": directory,
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": str(REPOSITORY_DIRECTORY),
        }
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=directory,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )


def run_session(seed, min_step_count):
    """Return the finished process. Its standard output has a line for each step, and a summary."""
    return run_python("-m", "tests.stress.random_input.session", seed, min_step_count)
