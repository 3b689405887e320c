"""Absolute paths that keep the symbolic links through which the user reached the current directory.

A link such as /data may have another target on each node, so a node is given the path as the shell
has it in PWD, and not the one that it resolves to here.
"""

import contextlib
import os


def get_current_directory() -> str:
    """Return PWD if it names the current directory, and otherwise the resolved path.

    Raises:
        FileNotFoundError: The current directory has been deleted.
    """
    resolved_path = os.getcwd()
    logical_path = os.environ.get("PWD", "")
    if os.path.isabs(logical_path) and ".." not in logical_path.split("/"):
        with contextlib.suppress(OSError):
            if os.path.samefile(logical_path, "."):
                return os.path.normpath(logical_path)
    return resolved_path


def make_absolute(path: str) -> str:
    """Return the normalized absolute path of the file that `path` names in this process."""
    is_absolute = os.path.isabs(path)
    return normalize_path(path if is_absolute else os.path.join(get_current_directory(), path))


def normalize_path(path: str) -> str:
    """Normalize the absolute `path`, and resolve its links only if a ".." depends on one."""
    normal_path = os.path.normpath(path)
    if ".." not in path.split("/"):
        return normal_path
    resolved_path = os.path.realpath(path)
    return normal_path if os.path.realpath(normal_path) == resolved_path else resolved_path


def find_directory_alias() -> tuple[str, str] | None:
    """Return the current directory's logical and resolved paths, or None if they are the same."""
    with contextlib.suppress(FileNotFoundError):
        if (logical_path := get_current_directory()) != os.getcwd():
            return logical_path, os.getcwd()
    return None
