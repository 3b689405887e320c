"""The locations of one user's state directory and configuration files."""

import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from gridtui.errors import EngineError

MAX_SOCKET_PATH_BYTES = 100


@cache
def get_user_name() -> str:
    """Return the effective user's name, or the user id if it has no passwd entry."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


@contextmanager
def shorten_socket_path(path: Path) -> Iterator[str]:
    """Yield an address for the Unix socket at `path` that fits the length limit of addresses.

    The address is valid during the block, in this process and in the user's other processes.
    """
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/{os.readlink('/proc/self')}/fd/{directory_fd}/{path.name}"
    finally:
        os.close(directory_fd)


class StateDirectory(NamedTuple):
    """The directory of one engine's state, and the configuration files that the engine reads."""

    path: Path
    user_config_path: Path
    site_config_path: Path

    @classmethod
    def from_environ(cls, environ: Mapping[str, str] = os.environ) -> Self:
        """Locate the paths from the GRIDTUI_* and XDG_* variables in `environ`."""

        def get_path(variable: str, default: Path) -> Path:
            return Path(os.path.abspath(environ.get(variable) or default))

        state_home = get_path("XDG_STATE_HOME", Path.home() / ".local/state")
        config_home = get_path("XDG_CONFIG_HOME", Path.home() / ".config")
        return cls(
            get_path("GRIDTUI_HOME", state_home / "gridtui"),
            get_path("GRIDTUI_CONFIG", config_home / "gridtui/config.toml"),
            get_path("GRIDTUI_SITE_CONFIG", Path("/etc/gridtui/config.toml")),
        )

    def to_environ(self) -> dict[str, str]:
        """Return the variables that make another process use the same paths."""
        return {
            "GRIDTUI_HOME": str(self.path),
            "GRIDTUI_CONFIG": str(self.user_config_path),
            "GRIDTUI_SITE_CONFIG": str(self.site_config_path),
        }

    @property
    def config_paths(self) -> tuple[Path, Path]:
        return self.user_config_path, self.site_config_path

    @property
    def socket_path(self) -> Path:
        return self.path / "engine.sock"

    @property
    def lock_path(self) -> Path:
        """The file that the running engine locks."""
        return self.path / "engine.lock"

    @property
    def log_path(self) -> Path:
        return self.path / "engine.log"

    @property
    def stdin_path(self) -> Path:
        """The directory in which clients store jobs' standard input."""
        return self.path / "stdin"

    def create_private_directory(self) -> None:
        """Create the directory with access for its owner only, or raise EngineError."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            self.check_owner()
            self.path.chmod(0o700)
        except OSError as error:
            raise self.build_unusable_error(str(error.strerror)) from None

    def check_owner(self) -> None:
        """Raise EngineError if the directory belongs to another user."""
        if self.path.stat().st_uid != os.geteuid():
            raise self.build_unusable_error("it belongs to another user")

    def open_socket_address(self) -> AbstractContextManager[str]:
        """Return a context manager for the address of the engine's socket."""
        return shorten_socket_path(self.socket_path)

    def build_unusable_error(self, cause: str) -> EngineError:
        next_step = "Set GRIDTUI_HOME to another directory."
        return EngineError(f"{self.path} cannot be the state directory: {cause}. {next_step}")
