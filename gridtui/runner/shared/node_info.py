"""Information about the node that this process runs on: host name, boot id, CPUs and user."""

import os
import pwd
from typing import Dict, NamedTuple

from .filesystem import decode_utf8

_UNKNOWN_BOOT_ID_PREFIX = "unknown-"


def read_proc_file(path: str) -> bytes:
    """Return the content of /proc/`path`; empty if the process has exited or this is not Linux."""
    try:
        with open("/proc/" + path, "rb", 0) as file:
            return file.read()
    except OSError:
        return b""


def read_boot_id() -> str:
    """Return the kernel's boot id, or a new random id on each call if the kernel has none."""
    boot_id = decode_utf8(read_proc_file("sys/kernel/random/boot_id")).strip()
    return boot_id or _UNKNOWN_BOOT_ID_PREFIX + os.urandom(16).hex()


def is_boot_id_known(boot_id: str) -> bool:
    """Return whether `boot_id` is the kernel's, so that a change means that the node restarted."""
    return not boot_id.startswith(_UNKNOWN_BOOT_ID_PREFIX)


def parse_environment(data: bytes) -> Dict[bytes, bytes]:
    """Return the variables in `data`, a series of NAME=VALUE entries that each end in NUL."""
    entries = [entry.partition(b"=") for entry in data.split(b"\0")]
    return {name: value for name, _, value in entries if name}


def _read_initial_environment() -> Dict[bytes, bytes]:
    """Return this process's environment as it was before Python set LC_CTYPE in a C locale."""
    return parse_environment(read_proc_file("self/environ")) or dict(os.environb)


def restore_locale_variable() -> None:
    """Undo Python's change to LC_CTYPE in `os.environ`, so that no child or subjob inherits it."""
    if b"LC_CTYPE" in os.environb:
        initial_value = _read_initial_environment().get(b"LC_CTYPE")
        if initial_value is None:
            del os.environb[b"LC_CTYPE"]
        else:
            os.environb[b"LC_CTYPE"] = initial_value


class NodeInfo(NamedTuple):
    """The identity, directories and environment of a node, as its runner found them at start-up."""

    name: str
    runner_directory: str  # holds the runner's journal, socket and private files
    temp_directory: str  # the parent of the attempts' private temporary directories
    hostname: str
    boot_id: str
    cpu_count: int
    user: str
    home_directory: str
    env: Dict[bytes, bytes]


def collect_node_info(name: str, runner_directory: bytes) -> NodeInfo:
    """Inspect this machine, and return its description as the node `name`."""
    # Some builds of /bin/sh, which starts the runner, drop bash's exported functions.
    parent_env = parse_environment(read_proc_file(f"{os.getppid()}/environ"))
    functions = {k: v for k, v in parent_env.items() if k.startswith(b"BASH_FUNC_")}
    env = {**functions, **_read_initial_environment()}
    try:
        user = os.fsencode(pwd.getpwuid(os.geteuid()).pw_name)
    except KeyError:
        user = env.get(b"USER", b"%d" % os.geteuid())
    temp_directory = env.get(b"TMPDIR", b"")
    if not (os.path.isabs(temp_directory) and os.path.isdir(temp_directory)):
        temp_directory = b"/tmp"
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return NodeInfo(
        name=name,
        runner_directory=decode_utf8(runner_directory),
        temp_directory=decode_utf8(temp_directory).rstrip("/"),
        hostname=os.uname()[1],
        boot_id=read_boot_id(),
        cpu_count=cpu_count or 1,
        user=decode_utf8(user),
        home_directory=decode_utf8(os.path.expanduser(b"~")),
        env=env,
    )
