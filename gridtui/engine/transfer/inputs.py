"""Lists the files that a job sends, and snapshots the small ones so that later edits are not sent.

Every function here may block.
"""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from gridtui.errors import EngineError, InvalidInputError
from gridtui.runner.shared import manifests
from gridtui.runner.shared.filesystem import is_disk_full_error
from gridtui.runner.shared.manifests import Manifest, ManifestEntry
from gridtui.specs.input_paths import split_anchored_path

_MAX_ENTRY_COUNT = 200_000
_MAX_SNAPSHOT_BYTES = 64 * 2**20
_MAX_SNAPSHOT_FILE_COUNT = 2000
_RESULTS_DIRECTORY_PATTERN = re.compile(r"gridtui-[0-9]+")


def build_input_manifest(source: str, name: str, state_path: Path) -> Manifest:
    """Return the manifest of a subjob's own input, `source`, which is `name` on the node."""
    return manifests.build_manifest(_list_entries([(source, name)], state_path))


def snapshot_inputs(paths: tuple[str, ...], directory: Path, state_path: Path) -> None:
    """Atomically create `directory`, with the manifest of `paths` and copies of the small files."""
    entries = _list_entries(map(split_anchored_path, paths), state_path)
    directory.parent.mkdir(parents=True, exist_ok=True)
    temp_directory = tempfile.mkdtemp(dir=directory.parent)
    try:
        available_bytes = _MAX_SNAPSHOT_BYTES
        files = [pair for pair in enumerate(entries) if stat.S_ISREG(pair[1].mode)]
        # Executables go first, because users are likeliest to edit them while a job runs.
        files.sort(key=lambda pair: (not pair[1].mode & stat.S_IXUSR, pair[1].size_bytes))
        for index, entry in files[:_MAX_SNAPSHOT_FILE_COUNT]:
            if entry.size_bytes <= available_bytes:
                available_bytes -= entry.size_bytes
                entries[index] = _copy_entry(entry, temp_directory, str(index))
        manifests.save_manifest(temp_directory, manifests.build_manifest(entries))
        os.rename(temp_directory, directory)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)


def _list_entries(sources: Iterable[tuple[str, str]], state_path: Path) -> list[ManifestEntry]:
    """List each source path under its name, except for jobs' results and the state directory."""

    def is_included(path: str) -> bool:
        is_results_directory = _RESULTS_DIRECTORY_PATTERN.fullmatch(os.path.basename(path))
        return not is_results_directory and path != str(state_path)

    entries: dict[str, ManifestEntry] = {}
    for source, name in sources:
        on_error = partial(_raise_unless_skippable, source)
        for entry in manifests.iter_manifest_entries(source, name, on_error, is_included):
            first = entries.setdefault(entry.relative_path, entry)
            are_directories = stat.S_ISDIR(first.mode) and stat.S_ISDIR(entry.mode)
            if not are_directories and first[1:] != entry[1:]:
                raise InvalidInputError(
                    f"{entry.source_path}: {first.source_path} is also sent as "
                    f"{entry.relative_path}"
                )
            if len(entries) > _MAX_ENTRY_COUNT:
                raise InvalidInputError(f"{source}: The inputs exceed {_MAX_ENTRY_COUNT:,} files")
    return list(entries.values())


def _raise_unless_skippable(source: str, path: str, error: OSError) -> None:
    """Skip a special file, such as a socket, that is inside `source`. Raise any other error."""
    if path == source or not manifests.is_unsupported_file_error(error):
        raise InvalidInputError(f"{path}: {error.strerror}")


def _copy_entry(entry: ManifestEntry, directory: str, name: str) -> ManifestEntry:
    """Copy the file of `entry` into `directory`, and return an entry that refers to the copy."""
    path = f"{directory}/{name}"
    try:
        shutil.copyfile(entry.source_path, path)
    except OSError as error:
        error_type = EngineError if is_disk_full_error(error) else InvalidInputError
        raise error_type(
            f"{entry.source_path}: {error.strerror}, in copying it to {directory}"
        ) from None
    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns))
    status = os.stat(path)
    return entry._replace(source_path=name, mtime_ns=status.st_mtime_ns, size_bytes=status.st_size)
