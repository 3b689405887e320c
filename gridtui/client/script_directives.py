"""Finds scheduler directives in a job's script, which only the scheduler's own command reads."""

import os.path
import re
from collections.abc import Iterable, Iterator

from gridtui.core.plan import StepPlan

_SCAN_BYTES = 16 * 1024
_SHELL_NAMES = frozenset({"sh", "bash", "ksh", "zsh", "csh", "tcsh"})
_DIRECTIVE_PATTERN = re.compile(rb"^(#SBATCH|#PBS|#\$)[ \t]+-", re.MULTILINE)


def find_ignored_directives(batch_steps: Iterable[StepPlan]) -> Iterator[str]:
    """Yield a clause for each script of `batch_steps` that has directives such as `#SBATCH`."""
    scripts = {
        os.path.join(step.working_directory, script): script
        for step in batch_steps
        if (script := _get_script_argument(step.command))
    }
    for path, script in scripts.items():
        if match := _DIRECTIVE_PATTERN.search(_read_head(path)):
            yield (
                f"the {match[1].decode()} lines in {script} have no effect: use options such as "
                "--cpus and --walltime, or the directives of a queue"
            )


def _get_script_argument(command: tuple[str, ...]) -> str | None:
    """Return the path of the file that `command` executes, unless it is searched for in PATH."""
    match command:
        case (shell, "-c", script, *_) | (shell, script, *_) if (
            os.path.basename(shell) in _SHELL_NAMES
        ):
            return script
        case (program, *_) if "/" in program:
            return program
    return None


def _read_head(path: str) -> bytes:
    """Return the start of the regular file `path`, or b"" if this machine cannot read one there."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(_SCAN_BYTES)
    except OSError:
        return b""
