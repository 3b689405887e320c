"""The node-side checks of `gridtui nodes check`: Python, directories and the logout policy."""

import configparser
import contextlib
import glob
import os
import sys
import tempfile
from typing import Dict, List, Tuple

from .shared.filesystem import (
    NOEXEC_TEMP_HINT,
    decode_utf8,
    encode_path,
    encode_utf8,
    format_error_cause,
    is_mounted_noexec,
    select_existing_directory,
)
from .shared.node_info import NodeInfo, read_proc_file
from .shared.protocol import HealthCheckRequest
from .shared.variables import expand_template, resolve_path

HealthCheckResult = Tuple[str, bool, str]
"""A check's topic, whether it passed, and a description that includes the fix if it failed."""

# In order of increasing precedence.
_SYSTEMD_ROOTS = ["/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd"]


def run_health_checks(node: NodeInfo, request: HealthCheckRequest) -> List[HealthCheckResult]:
    """Check the node's Python, its directories and those of `request`, and its logout policy."""
    working_directories = [
        select_existing_directory(path, request.fallback_directory)
        for path in request.working_directories
    ]
    return [
        _check_python(),
        *_find_missing_proc(),
        _check_directories(node, working_directories),
        *_find_noexec_failures(node, request.temp_path_template, working_directories),
        check_logout_policy(node.user, read_proc_file("self/cgroup")),
    ]


def _check_python() -> HealthCheckResult:
    python = f"Python {sys.version.split()[0]} at {sys.executable}"
    try:
        import ctypes  # noqa: F401
    except ImportError:
        problem = "has no ctypes, so a process that leaves its group survives a cancel"
        return "python", False, f"{python} {problem}. Choose another in the node's python setting."
    return "python", True, python


def _find_missing_proc() -> List[HealthCheckResult]:
    if read_proc_file("self/stat"):
        return []
    problem = (
        "The node has no /proc. So a process that leaves its group survives a cancel, memory is "
        "not measured, and if all of gridtui's processes are killed, running subjobs are lost and "
        "cannot be cancelled. Mount /proc there if it runs Linux."
    )
    return [("processes", False, problem)]


def _check_directories(node: NodeInfo, working_directories: List[str]) -> HealthCheckResult:
    """Check that the working, temporary and runner directories are writable."""
    home = node.home_directory
    working_paths = [resolve_path(path, home, home) for path in working_directories]
    checks = [
        *(("working directory", path, "choose another with --dir") for path in working_paths),
        ("temporary directory", node.temp_directory, "set `temp`, or TMPDIR on the node"),
        ("runner's directory", node.runner_directory, "set the node's `runner_dir`"),
    ]
    problems = []
    for role, path, hint in checks:
        try:
            with tempfile.TemporaryFile(buffering=0, dir=encode_path(path)) as file:
                file.write(b"?")
        except (OSError, ValueError) as error:
            cause = format_error_cause(error)
            problems.append(f"The {role} {path} cannot be written: {cause}. Fix that, or {hint}.")
    writable_paths = ", ".join([*working_paths, node.temp_directory, "the runner's directory"])
    return "directories", not problems, " ".join(problems) or f"Writable: {writable_paths}"


def _find_noexec_failures(
    node: NodeInfo, temp_path_template: str, working_directories: List[str]
) -> List[HealthCheckResult]:
    """Return a failed check if programs cannot run from the subjobs' temporary directories."""
    home = node.home_directory
    directory = resolve_path(next(iter(working_directories), ""), home, home)
    values = {decode_utf8(name): decode_utf8(value) for name, value in node.env.items()}
    values.update(home=home, user=node.user, node=node.name, dir=directory)
    path = expand_template(temp_path_template, values, is_path=True) or node.temp_directory or "/"
    path = resolve_path(path, directory, home)
    if not is_mounted_noexec(path):
        return []
    problem = f"{path} is mounted noexec, so a program that is sent there cannot run."
    return [("temp", False, f"{problem} {NOEXEC_TEMP_HINT}.")]


def check_logout_policy(user: str, cgroup: bytes, root: str = "") -> HealthCheckResult:
    """Check that systemd-logind does not kill the runner when the sessions of `user` close.

    `cgroup` is the content of /proc/self/cgroup, and `root` is a prefix for the system's paths.
    """
    is_lingering = os.path.exists(encode_utf8(f"{root}/var/lib/systemd/linger/{user}"))
    if b"/user@" in cgroup and not is_lingering:
        problem = "The runner is under the user's service manager, which stops at the last logout."
        return "logout", False, f"{problem} Run `loginctl enable-linger` on the node."
    if b"/session-" not in cgroup:
        return "logout", True, "The runner is in no login session, so it outlives logout."
    settings = _read_logind_settings(root)
    included_users = settings.get("killonlyusers", "").split()
    excluded_users = settings.get("killexcludeusers", "" if included_users else "root").split()
    is_enabled = settings.get("killuserprocesses", "no").lower() in ("yes", "true", "on", "1")
    if user in excluded_users or not (user in included_users if included_users else is_enabled):
        return "logout", True, "logind leaves processes running at logout."
    # Lingering alone is not enough: it keeps the service manager running, but not a session.
    linger_step = "" if is_lingering else "run `loginctl enable-linger`, and "
    description = (
        "logind has KillUserProcesses on, so the runner and its subjobs are killed when the "
        f"connection closes. Have {user} added to KillExcludeUsers in /etc/systemd/logind.conf. "
        f"Without root, {linger_step}point the node's python setting at a script that runs "
        '`systemd-run --user --scope --quiet python3 "$@"`.'
    )
    return "logout", False, description


def _read_logind_settings(root: str) -> Dict[str, str]:
    """Return the [Login] section of logind.conf and its drop-in files, with lower-case keys."""
    main_paths = [f"{root}{directory}/logind.conf" for directory in _SYSTEMD_ROOTS]
    main_paths = [path for path in main_paths if os.path.exists(path)]
    drop_in_paths = {
        os.path.basename(path): path
        for directory in _SYSTEMD_ROOTS
        for path in glob.glob(f"{root}{directory}/logind.conf.d/*.conf")
    }
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    for path in main_paths[-1:] + [drop_in_paths[name] for name in sorted(drop_in_paths)]:
        with contextlib.suppress(configparser.Error):
            parser.read(path, encoding="latin-1")
    return dict(parser["Login"]) if parser.has_section("Login") else {}
