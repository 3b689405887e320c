"""The files in sample_configs/, excluding the output that running a sample leaves there."""

import shutil
from pathlib import Path

SAMPLE_CONFIGS_DIRECTORY = Path(__file__).parents[2] / "sample_configs"
_find_ignored_names = shutil.ignore_patterns(
    ".gitignore",
    "__pycache__",
    *(SAMPLE_CONFIGS_DIRECTORY / ".gitignore").read_text().splitlines()[1:],
)


def list_sample_names() -> list[str]:
    """Return the sorted paths of all sample files, relative to sample_configs/."""
    paths = [
        path.relative_to(SAMPLE_CONFIGS_DIRECTORY)
        for path in SAMPLE_CONFIGS_DIRECTORY.rglob("*")
        if path.is_file()
    ]
    return sorted(str(path) for path in paths if not _find_ignored_names("", path.parts))


def copy_samples(destination: Path) -> None:
    shutil.copytree(
        SAMPLE_CONFIGS_DIRECTORY, destination, ignore=_find_ignored_names, dirs_exist_ok=True
    )
