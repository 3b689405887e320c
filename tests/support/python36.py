"""Locating Python 3.6, the oldest version that the runner supports."""

from pathlib import Path

from tests.support.prerequisites import require_prerequisite


def find_python36() -> str:
    """Return the interpreter's path. If it is missing, skip the test, or fail it in CI."""
    symlink = Path(__file__).parents[2] / ".tools/python3.6"
    require_prerequisite(symlink.exists(), 'Python 3.6 ("make test" fetches it)')
    return str(symlink.resolve())
