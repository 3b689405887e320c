"""Resolving a flow's order to a command: a shell script, a jar file or a Python function."""

import os
import sys
from typing import Dict, List, Optional

from ..process.spawn import get_search_path
from ..shared.filesystem import decode_utf8, encode_path
from ..shared.protocol import MAX_OUTPUT_VALUE_BYTES
from .workspace import LaunchError

# Calls the function of a `process` order. Each output value is written as a NUL byte and a JSON
# pair, so that it may contain any character.
_CALL_FUNCTION_SCRIPT = f"""\
import importlib, json, os, sys
args = [os.fsencode(arg).decode("utf-8", "surrogateescape") for arg in sys.argv[3:]]
if sys.argv[1]:
    sys.path.insert(0, sys.argv[1])
output_path = os.environ.get("GRIDTUI_OUTPUT", os.devnull)
function = getattr(importlib.import_module(sys.argv[2]), args[0])
result = function(**dict(zip(args[1::2], args[2::2])))
with open(output_path, "a") as file:
    for key, value in result.items() if isinstance(result, dict) else []:
        if not isinstance(value, str):
            is_json = isinstance(value, (dict, list, tuple, bool, type(None)))
            value = json.dumps(value, default=str) if is_json else str(value)
        file.write("\\n\\0" + json.dumps([str(key), value[:{MAX_OUTPUT_VALUE_BYTES + 1}]]) + "\\n")
"""


def resolve_order_command(
    lookup_kind: str, command: List[str], working_directory: str, env: Dict[bytes, bytes]
) -> List[str]:
    """Return the command line for an order whose `class` is the first element of `command`.

    `lookup_kind` is "sh", "jar" or "process". The search covers `working_directory` and then the
    PATH in `env`. Raises LaunchError if a script or jar file is not found.
    """
    name, *args = command
    search_path = [os.path.join(working_directory, entry) for entry in get_search_path(env)]
    directories = [working_directory, *search_path]
    if lookup_kind == "process":
        return _build_python_command(name[:-3] if name.endswith(".py") else name, args, directories)
    file_names = [name] if os.path.splitext(name)[1] else [name, f"{name}.{lookup_kind}"]
    path = _find_file(file_names, directories)
    if path is None:
        raise LaunchError(
            f"{' or '.join(file_names)} is not in {working_directory} or on PATH. "
            "Correct the order's class, transfer it with --send, or set its directory with --dir."
        )
    if lookup_kind == "jar":
        return ["java", "-jar", path, *args]
    return [path, *args] if os.access(encode_path(path), os.X_OK) else ["/bin/sh", path, *args]


def _build_python_command(module_path: str, args: List[str], directories: List[str]) -> List[str]:
    subdirectory, module_name = os.path.split(module_path)
    top_level_path = os.path.join(subdirectory, module_name.partition(".")[0])
    path = _find_file([top_level_path + ".py", top_level_path + "/__init__.py"], directories) or ""
    import_directory = os.path.dirname(path.rpartition("/__init__.py")[0] or path)
    python = decode_utf8(os.fsencode(sys.executable))
    return [python, "-uc", _CALL_FUNCTION_SCRIPT, import_directory, module_name, *args]


def _find_file(names: List[str], directories: List[str]) -> Optional[str]:
    paths = (os.path.join(directory, name) for directory in directories for name in names)
    return next((path for path in paths if os.path.isfile(encode_path(path))), None)
