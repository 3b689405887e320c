"""Finding the files that match an attempt's `fetch` patterns, and committing them durably."""

import contextlib
import errno
import os
import stat
from fnmatch import fnmatchcase
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Set

from . import manifests, variables
from .filesystem import create_directories, decode_utf8, encode_path, format_path_error
from .manifests import list_directory
from .protocol import StartRequest, StepTemplate

# The top-level entries in a transfer of results.
FILES_ENTRY_NAME = "files"
OUTPUT_ENTRY_NAME = "out"
ERROR_ENTRY_NAME = "err"
REPORT_ENTRY_NAME = "rep"

PATHS_PER_YIELD = 256


class ResultFileSearch:
    """A search of a directory tree for the files that match `fetch` patterns."""

    def __init__(self, directory: str, patterns: List[str]) -> None:
        self._directory = directory
        self._patterns = {pattern: _split_pattern(pattern) for pattern in patterns}
        self.entries: List[manifests.ManifestEntry] = []
        self.unmatched_patterns: Set[str] = set(patterns)
        self.error_messages: List[str] = []  # for results that exist but cannot be read
        self.skipped_file_messages: List[str] = []  # for matches such as broken symlinks

    def scan_directory(self) -> Iterator[float]:
        """Run the search, yielding periodically so that the runner's event loop is not blocked."""
        stack = [("", False)] if self._patterns else []
        visited_count = 0
        while stack:
            relative_path, is_collected = stack.pop()
            path = f"{self._directory}/{relative_path}".rstrip("/")
            names = relative_path.split("/")
            matched_patterns = [
                pattern
                for pattern, components in self._patterns.items()
                if relative_path and _matches_path(components, names)
            ]
            self.unmatched_patterns.difference_update(matched_patterns)
            if matched_patterns and not is_collected:
                yield from self.collect_entries(path, f"{FILES_ENTRY_NAME}/{relative_path}")
                is_collected = True
            # Within a collected directory, the search only determines which patterns match.
            patterns = self.unmatched_patterns if is_collected else self._patterns
            should_descend = not relative_path or any(
                _can_match_descendant(self._patterns[pattern], names) for pattern in patterns
            )
            try:
                if should_descend and stat.S_ISDIR(os.lstat(encode_path(path)).st_mode):
                    for name in reversed(list_directory(path)):
                        stack.append((f"{relative_path}/{name}".lstrip("/"), is_collected))
            except OSError as error:
                self.error_messages.append(format_path_error(path, error))
            visited_count += 1
            if visited_count % PATHS_PER_YIELD == 0:
                yield 0.0

    def collect_entries(self, path: str, relative_path: str) -> Iterator[float]:
        """Add the tree at `path` to `entries` as `relative_path`, yielding periodically."""
        for entry in manifests.iter_manifest_entries(path, relative_path, self._record_error):
            self.entries.append(entry)
            if len(self.entries) % PATHS_PER_YIELD == 0:
                yield 0.0

    def _record_error(self, path: str, error: OSError) -> None:
        if manifests.is_unsupported_file_error(error):
            self.skipped_file_messages.append(format_path_error(path, error))
        else:
            self.error_messages.append(format_path_error(path, error))


def _split_pattern(pattern: str) -> List[str]:
    """Split `pattern` into components. With no slash before its end, it matches at any depth."""
    components = [part for part in pattern.split("/") if part not in ("", ".")] or ["*"]
    return components if "/" in pattern.rstrip("/") else ["**", *components]


def _can_match_descendant(pattern: List[str], names: List[str]) -> bool:
    """Return whether `pattern` could match a path inside the directory with components `names`."""
    prefix = pattern[: len(names)]
    if "**" in prefix:
        prefix = prefix[: prefix.index("**") + 1]
    elif prefix == pattern:
        return False
    return _matches_path(prefix, names)


def _matches_path(pattern: List[str], names: List[str]) -> bool:
    """Return whether the path components `names` match `pattern`. `**` matches any number."""
    lengths = {0}  # the lengths of the prefixes of `names` that the components so far match
    for component in pattern:
        if component == "**":
            lengths = set(range(min(lengths), len(names) + 1))
        else:
            lengths = {
                n + 1
                for n in lengths
                if n < len(names) and (names[n] == component or fnmatchcase(names[n], component))
            }
        if not lengths:
            return False
    return len(names) in lengths


def resolve_destination_path(
    path_template: str,
    template: StepTemplate,
    start: StartRequest,
    user: str,
    node_name: str,
    earlier_paths: Optional[Dict[str, str]] = None,
) -> str:
    """Expand `path_template` for an attempt, to an absolute path on the submitter's side.

    `earlier_paths` has the destinations that it may refer to, as in `$out`, by entry name.
    """
    home_directory = os.path.expanduser("~")
    values = variables.build_path_variables(template, start, user, home_directory, node_name)
    values.update(earlier_paths or {})
    path = variables.expand_template(path_template, values, is_path=True)
    return variables.resolve_path(path, template.working_directory, home_directory)


def commit_results(
    staging_directory: str,
    destinations: Dict[str, str],
    final_paths: Dict[str, str],
    umask: int,
    before_rename: Optional[Callable[[str], None]] = None,
) -> Iterator[Iterable[str]]:
    """Move complete results from `staging_directory` to unused destination paths, durably.

    The generator yields twice: the results' own paths before the renames, and the destination
    directories after them. The caller must pass each yielded path to `fsync_path` before it
    continues, and so chooses how to schedule those blocking calls.

    Args:
        staging_directory: The directory that the results were written to.
        destinations: The requested path for each entry of `staging_directory` to move.
        final_paths: Receives each entry's actual path, which has a suffix if the requested one
            exists. It may already hold entries that an interrupted commit moved.
        umask: The umask for new parent directories.
        before_rename: Called with an entry's name once its path is in `final_paths`.

    Raises:
        OSError: An entry is missing or cannot be moved.
    """
    sources = {name: f"{staging_directory}/{name}" for name in destinations}
    yield (path for source in sources.values() for path in iter_tree_paths(source))
    for name, source in sources.items():
        # Each path is chosen only after the previous rename, which may have used the same one.
        final_paths[name] = find_unused_path(destinations[name])
        if before_rename:
            before_rename(name)
        move_atomically(source, final_paths[name], umask)
    yield {os.path.dirname(path) for path in final_paths.values()}


def find_unused_path(requested_path: str) -> str:
    """Return the first of `requested_path`, `requested_path`.1 and so on that does not exist."""
    path = requested_path
    suffix = 0
    while os.path.lexists(encode_path(path)):
        suffix += 1
        path = f"{requested_path}.{suffix}"
    return path


def move_atomically(source: str, destination: str, umask: int) -> None:
    """Rename `source` to `destination` in one step. Only a file may cross file systems."""
    directory = os.path.dirname(encode_path(destination))
    create_directories(directory, umask)
    try:
        os.rename(encode_path(source), encode_path(destination))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        import shutil

        temp_path = decode_utf8(directory) + "/.arriving-" + os.urandom(6).hex()
        try:
            shutil.copy2(encode_path(source), encode_path(temp_path))
            fsync_path(temp_path)
            os.rename(encode_path(temp_path), encode_path(destination))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(encode_path(temp_path))
        os.unlink(encode_path(source))


def iter_tree_paths(root: str) -> Iterator[str]:
    """Yield `root`, if it exists, and every file and directory below it."""
    if os.path.isfile(encode_path(root)):
        yield root
    for directory, _, file_names in os.walk(encode_path(root)):
        yield decode_utf8(directory)
        yield from (decode_utf8(directory + b"/" + name) for name in file_names)


def fsync_path(path: str) -> None:
    """Flush a file's content or a directory's entries to disk."""
    try:
        fd = os.open(encode_path(path), os.O_RDONLY)
    except PermissionError:
        os.sync()  # the only way to flush a path that is writable but not readable
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a directory
            raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)
