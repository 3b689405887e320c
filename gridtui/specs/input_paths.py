"""Maps the path of a sent file to its source path and its relative name on the node.

An anchored path encodes both. As in rsync, the part after "/./" is the name on the node.
"""

__lazy_modules__ = ["hashlib"]

import hashlib
import os.path

from gridtui.core.plan import StepPlan

_ANCHOR = "/./"


def expand_home_directory(path: str) -> str:
    """Expand a leading `~/` or `~user/`, which no shell has done for a path in a file."""
    return os.path.expanduser(path) if path == "~" or "/" in path else path


def resolve_file_path(path: str, base_directory: str) -> str:
    """Return the absolute form of a `path` that a file in `base_directory` contains."""
    return os.path.join(base_directory, expand_home_directory(path))


def anchor_path(path: str, base_directory: str) -> str:
    """Make `path` absolute. A path inside `base_directory` keeps its relative name on the node."""
    path = expand_home_directory(path)
    if os.path.isabs(path):
        return path
    if ".." in path.split("/"):
        return os.path.join(base_directory, *(part for part in path.split("/") if part != "."))
    return base_directory.rstrip("/") + _ANCHOR + os.path.normpath(path)


def split_anchored_path(path: str) -> tuple[str, str]:
    """Return the source path and the name on the node, which is "" for the base directory."""
    directory, anchor, name = path.partition(_ANCHOR)
    if not anchor or ".." in name.split("/"):
        return path.rstrip("/") or "/", os.path.basename(os.path.normpath(path))
    name = os.path.normpath(name).strip("/")
    return (directory or "/", "") if name == "." else (f"{directory}/{name}", name)


def get_shared_inputs_name(plan: StepPlan) -> str:
    """Return the name of a node's copy of `send`. Steps that send the same paths share the copy."""
    digest = hashlib.sha256(os.fsencode("\0".join(plan.settings.send))).hexdigest()
    return f"{plan.rerun_generation}-{digest[:16]}"


def is_shared_inputs_name(plan: StepPlan, name: str) -> bool:
    """Return whether `name` names the shared inputs of `plan`, in any rerun generation."""
    return get_shared_inputs_name(plan).partition("-")[2] == name.partition("-")[2]


def resolve_alias(path: str, directory_alias: tuple[str, str] | None) -> str:
    """Return `path` with the logical directory of `directory_alias` replaced by the resolved one.

    The result is "" if `path` is not in that directory.
    """
    if directory_alias is None or not f"{path}/".startswith(f"{directory_alias[0]}/"):
        return ""
    return directory_alias[1] + path.removeprefix(directory_alias[0])
