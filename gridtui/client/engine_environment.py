"""The command and the environment variables with which the engine is started."""

import os
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase

from gridtui.state_directory import StateDirectory

ENGINE_COMMAND = (sys.executable, "-P", "-m", "gridtui.engine")
# These are needed to run Python and ssh, and stay valid after the user logs out.
_PERSISTENT_PATTERNS = (
    *("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"),
    *("LANG", "LC_*", "TZ", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "KRB5_CONFIG"),
)
_SESSION_PATTERNS = (
    *("SSH_AUTH_SOCK", "KRB5CCNAME", "XDG_RUNTIME_DIR", "TMPDIR", "LOCPATH", "PYTHON*"),
    "CUDA_VISIBLE_DEVICES",  # the local node's runner offers only these
)


def build_persistent_environment(directory: StateDirectory) -> dict[str, str]:
    """Return the engine's variables that are safe to write to a service's definition."""
    return _select_variables(os.environ, _PERSISTENT_PATTERNS) | directory.to_environ()


def build_engine_environment(directory: StateDirectory) -> dict[str, str]:
    """Return the variables that the engine needs, and those that $GRIDTUI_KEEP_ENV matches.

    The rest may be secrets, which would stay readable in /proc for as long as the engine runs.
    """
    extra_patterns = os.environ.get("GRIDTUI_KEEP_ENV", "").replace(",", " ").split()
    session_variables = _select_variables(os.environ, (*_SESSION_PATTERNS, *extra_patterns))
    # A runner ends the orphans of a subjob, except those with a token that no subjob has.
    return session_variables | build_persistent_environment(directory) | {"GRIDTUI_TOKEN": "engine"}


def _select_variables(environ: Mapping[str, str], patterns: tuple[str, ...]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }
