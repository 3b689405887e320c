"""Explaining why a program could not be started, with a fix that works."""

import os
from typing import Dict

from ..process.spawn import find_executable, get_search_path
from ..shared.filesystem import (
    NOEXEC_TEMP_HINT,
    decode_utf8,
    encode_path,
    format_error_cause,
    is_mounted_noexec,
)

_MAX_PATH_LENGTH = 1000


def format_launch_error(
    name: str, error: Exception, env: Dict[bytes, bytes], node_name: str, is_staged: bool
) -> str:
    """Return why the program `name` could not be started from the current directory.

    `is_staged` means that this is the attempt's temporary directory, as with `send`.
    """
    cause = format_error_cause(error)
    hint = "Check the command, its arguments and its environment"
    if isinstance(error, (PermissionError, FileNotFoundError)):
        candidates = [os.path.join(directory, name) for directory in get_search_path(env)]
        paths = [name] if "/" in name else candidates
        path = next((path for path in paths if os.path.isfile(encode_path(path))), None)
        if path and is_mounted_noexec(path):
            cause = "Its directory is mounted noexec"
            is_sent = is_staged and not os.path.isabs(path)
            hint = (
                NOEXEC_TEMP_HINT
                if is_sent
                else "Move it to another file system, or put its interpreter before it"
            )
        elif isinstance(error, PermissionError) or (path and not find_executable(name, env)):
            cause = "Permission denied"
            hint = f"Make {path or 'it'} an executable file, with chmod +x"
        elif path:
            cause = "Its interpreter is missing"
            hint = "Check its #! line, and that its lines do not end in CR LF"
        elif " " in name:
            hint = "To run it as a shell command line, put sh -c before it"
        elif "/" in name:
            hint = "Install it there, transfer it with --send, or set its directory with --dir"
        elif os.path.isfile(encode_path(name)):
            cause = "It is not on PATH"
            hint = f"Write ./{name} for the file in {decode_utf8(env.get(b'PWD', b'.'))}"
        else:
            search_path = ":".join(get_search_path(env))
            if len(search_path) > _MAX_PATH_LENGTH:
                search_path = search_path[:_MAX_PATH_LENGTH] + "..."
            cause = f"It is not on PATH, which is {search_path}"
            hint = (
                "Pass your own with --env PATH, extend it in the queue's `setup`, or install "
                "the program there"
            )
    return f"{name} cannot be run on {node_name}: {cause}. {hint}."
