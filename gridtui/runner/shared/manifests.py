"""Manifests: the ordered list of the files and directories in one transfer.

A manifest contains no symlinks, so no entry can point outside the destination directory. Its
entries form one stream, in which each takes its size in bytes plus one. The extra unit gives empty
files and directories an offset of their own.
"""

import errno
import json
import os
import stat
from typing import Callable, Iterator, List, NamedTuple, Tuple

from .filesystem import decode_utf8, encode_path, encode_utf8

MANIFEST_FILE_VERSION = 1
_MANIFEST_FILE_NAME = "list"


class ManifestEntry(NamedTuple):
    """One file or directory in a transfer, with its metadata at the time it was listed."""

    source_path: str
    relative_path: str  # within the destination directory
    mode: int
    mtime_ns: int
    size_bytes: int


class Manifest(NamedTuple):
    """The ordered files and directories of one transfer."""

    entries: List[ManifestEntry]
    digest: str  # changes if any entry does, so that a resumed transfer never mixes two versions
    rejects_modified_files: bool  # whether a file modified after it was listed is an error


def build_manifest_entry(source_path: str, relative_path: str) -> ManifestEntry:
    """Return the entry for `source_path`, following symlinks.

    Raises OSError unless it is a readable regular file or directory.
    """
    file_stat = os.stat(encode_path(source_path))
    is_directory = stat.S_ISDIR(file_stat.st_mode)
    if not is_directory and not stat.S_ISREG(file_stat.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file or a directory", source_path)
    if not os.access(encode_path(source_path), os.R_OK | (os.X_OK if is_directory else 0)):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), source_path)
    return ManifestEntry(
        source_path=source_path,
        relative_path=relative_path,
        mode=file_stat.st_mode,
        mtime_ns=file_stat.st_mtime_ns,
        size_bytes=0 if is_directory else file_stat.st_size,
    )


def iter_manifest_entries(
    source_path: str,
    relative_path: str,
    on_error: Callable[[str, OSError], None],
    is_included: Callable[[str], bool] = lambda _: True,
) -> Iterator[ManifestEntry]:
    """Yield the entries for `source_path` and everything below it, in a deterministic order.

    If `relative_path` is empty, `source_path` itself gets no entry. A path that cannot be
    transferred is passed to `on_error` and skipped. `is_included` filters the descendants' paths.
    """
    stack: List[Tuple[str, str, Tuple[bytes, ...]]] = [(source_path, relative_path, ())]
    while stack:
        source_path, relative_path, ancestors = stack.pop()
        try:
            entry = build_manifest_entry(source_path, relative_path)
            if stat.S_ISDIR(entry.mode):
                real_path = os.path.realpath(encode_path(source_path))
                if real_path in ancestors:
                    raise OSError(errno.ELOOP, "Symbolic link to a parent directory", source_path)
                prefix = relative_path + "/" if relative_path else ""
                stack += [
                    (f"{source_path}/{name}", prefix + name, (*ancestors, real_path))
                    for name in reversed(list_directory(source_path))
                    if is_included(f"{source_path}/{name}")
                ]
        except OSError as error:
            on_error(source_path, error)
        else:
            if relative_path:
                yield entry


def is_unsupported_file_error(error: OSError) -> bool:
    """Return whether `error` is about a path with no content, such as a broken link or a socket."""
    return error.errno in (errno.ENOENT, errno.ELOOP, errno.EINVAL)


def list_directory(directory: str) -> List[str]:
    """Return the names in `directory`, sorted by their bytes."""
    return [decode_utf8(name) for name in sorted(os.listdir(encode_path(directory)))]


def build_manifest(entries: List[ManifestEntry], rejects_modified_files: bool = True) -> Manifest:
    """Return a manifest of `entries`, with a digest of their relative paths and metadata."""
    import hashlib  # slow to load, and unused in batch jobs

    digest = hashlib.sha256()
    for entry in entries:
        path = encode_utf8(entry.relative_path)
        digest.update(b"%s\0%d %d %d\0" % (path, entry.mode, entry.mtime_ns, entry.size_bytes))
    return Manifest(entries, digest.hexdigest()[:20], rejects_modified_files)


def save_manifest(directory: str, manifest: Manifest) -> None:
    """Write `manifest` to a file in `directory`. Source paths may be relative to `directory`."""
    with open(encode_path(f"{directory}/{_MANIFEST_FILE_NAME}"), "w") as file:
        json.dump([MANIFEST_FILE_VERSION, manifest.digest, manifest.entries], file)


def load_manifest(directory: str) -> Manifest:
    """Read the manifest that `save_manifest` wrote. Raise ValueError for another file version."""
    path = f"{directory}/{_MANIFEST_FILE_NAME}"
    with open(encode_path(path)) as file:
        version, digest, rows = json.load(file)
    if version != MANIFEST_FILE_VERSION:
        raise ValueError(f"{path} has version {version}, expected {MANIFEST_FILE_VERSION}")
    entries = [ManifestEntry(os.path.join(directory, row[0]), *row[1:]) for row in rows]
    return Manifest(entries, digest, rejects_modified_files=True)
