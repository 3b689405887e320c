"""The host's side of starting a runner: the command to run on a node, and the bytes to send to it.

The command reads one line from standard input and executes it. That line reads exactly the rest
of the payload, which is the source of `attach` and an archive of the other modules, and runs
`attach.main`.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import zlib
from enum import Enum
from pathlib import Path
from typing import Dict, List, Optional, Tuple

from ..shared.filesystem import encode_utf8
from ..shared.protocol import RUNNER_PROTOCOL_VERSION
from . import attach

DEFAULT_INTERPRETERS = ["python3", "/usr/libexec/platform-python", "python"]
LOCAL_BASE_DIRECTORY_NAME = "runners"  # in the state directory

_COMPRESSION_LEVEL = 4  # takes half the time of the default, for an archive that is 6% larger
# An old Python exits with 127, like a missing one, and leaves the payload unread for the next.
_PYTHON_STUB = (
    "import sys;sys.version_info<(3,6) and sys.exit(127);"
    'exec(open(0,"rb",0,closefd=False).readline())'
)
_INTERPRETER_SEARCH_SCRIPT = (
    'for p do case $p in "~/"*) p=$HOME${p#?};; esac; '
    'command -v "$p" >/dev/null || continue; "$p" -ESc "$0"; s=$?; '
    "[ $s = 126 ] || [ $s = 127 ] || exit $s; done; "
    'echo "No Python 3.6 or later was found (tried: $*). '
    'Install one, or give its path in the python setting of this node." >&2; exit 127'
)
_LOADER_LINE = (
    "del sys.path[0];import os;b=bytearray();"
    "exec('while len(b)<{total_size}:b+=os.read(0,{total_size}-len(b)) or sys.exit(1)');"
    "exec(bytes(b[:{program_size}]))\n"
)


class BootstrapErrorCode(str, Enum):
    """Why a runner failed to start. `attach` prefixes its error message with "[gridtui:CODE] "."""

    DIRECTORY = "directory"  # the runner's directory is unusable, or belongs to another user


def split_error_code(stderr: str) -> Tuple[Optional[BootstrapErrorCode], str]:
    """Return the error code in the bootstrap command's `stderr`, if any, and the text without it.

    A runner that fails to start sends no `Hello`, so `stderr` is the only record of the cause.
    """
    for code in BootstrapErrorCode:
        before, tag, after = stderr.partition(f"[gridtui:{code.value}] ")
        if tag:
            return code, before + after
    return None, stderr


def build_bootstrap_command(python: Optional[str]) -> List[str]:
    """Return the command to run on a node. If `python` is None, it tries the usual interpreters."""
    interpreters = [python] if python else DEFAULT_INTERPRETERS
    return ["/bin/sh", "-c", _INTERPRETER_SEARCH_SCRIPT, _PYTHON_STUB, *interpreters]


def build_bootstrap_payload(
    store_id: str,
    node_name: str,
    base_directory: Optional[str],
    protocol_version: int = RUNNER_PROTOCOL_VERSION,
) -> bytes:
    """Return the first bytes to send to the bootstrap command.

    Each pair of `store_id` and `node_name` has its own runner, in a subdirectory of
    `base_directory` on the node. None selects the default under the user's state directory.
    A runner accepts the connection only if it has `protocol_version`.
    """
    _, archive, archive_digest = _build_source_archive()
    runner_id = hashlib.sha256(json.dumps([store_id, node_name]).encode()).hexdigest()[:20]
    directory_name = re.sub(r"[^A-Za-z0-9]", "_", node_name)[:40] + "-" + runner_id
    base_path = None if base_directory is None else encode_utf8(base_directory)
    main_call = (
        f"main({base_path!r}, {directory_name.encode()!r}, {node_name!a}, "
        f"{protocol_version}, {archive_digest!r}, b[-{len(archive)}:])"
    )
    return _build_payload(main_call)


def build_shell_payload() -> bytes:
    """Return the first bytes that make the bootstrap command serve a session of `gridtui shell`."""
    _, archive, _ = _build_source_archive()
    return _build_payload(f"run_shell_relay(b[-{len(archive)}:])")


def load_runner_bytecode(base_directory: Path) -> Dict[str, bytes]:
    """Return the runner's marshalled code for this Python, by module name.

    It uses the same cache as a runner in `base_directory`, which must be private to this user.
    """
    _, archive, archive_digest = _build_source_archive()
    cache_path = attach.get_cache_path(os.fsencode(base_directory), archive_digest)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(cache_path), 0o700, exist_ok=True)
    return attach.load_bytecode(cache_path, archive)


def _build_payload(main_call: str) -> bytes:
    """Return the loader, `attach` followed by the statement `main_call`, and the archive."""
    attach_source, archive, _ = _build_source_archive()
    program = attach_source + main_call.encode("ascii")
    loader = _LOADER_LINE.format(total_size=len(program) + len(archive), program_size=len(program))
    return loader.encode("ascii") + program + archive


@functools.lru_cache(maxsize=1)
def read_runner_sources() -> Dict[str, bytes]:
    """Return the source of each module that runs on nodes, by its relative path without ".py"."""
    root = Path(__file__).parent.parent
    paths = sorted(set(root.rglob("*.py")) - {Path(__file__)})
    return {str(path.relative_to(root).with_suffix("")): path.read_bytes() for path in paths}


@functools.lru_cache(maxsize=1)
def _build_source_archive() -> Tuple[bytes, bytes, bytes]:
    """Return the source of `attach`, a compressed archive of the rest, and its digest."""
    sources = dict(read_runner_sources())
    attach_source = sources.pop("bootstrap/attach")
    archive = b"\0".join(path.encode() + b"\0" + source for path, source in sources.items())
    digest = hashlib.sha256(archive).hexdigest()[:20].encode()
    return attach_source, zlib.compress(archive, _COMPRESSION_LEVEL), digest
