"""Loads the configuration files from disk, for the clients and the engine."""

import os
from pathlib import Path

from gridtui.config.precedence import SettingsResolver
from gridtui.config.schema import Config, ConfigFile
from gridtui.errors import InvalidInputError
from gridtui.formats.diagnostics import format_diagnostics
from gridtui.formats.toml import MAX_TOML_BYTES
from gridtui.state_directory import StateDirectory, get_user_name


def read_file_with_limit(path: str | Path, max_bytes: int) -> bytes:
    """Read at most `max_bytes` + 1 bytes, so that the caller can detect an oversized file.

    A `path` of "-" is standard input.
    """
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        return file.read(max_bytes + 1)


def load_config(state_directory: StateDirectory) -> Config:
    """Load and merge the user's and the site's files, or raise InvalidInputError."""
    user_file = load_config_file(state_directory.user_config_path)
    site_file = load_config_file(state_directory.site_config_path)
    if site_file.access.socket:
        raise InvalidInputError(
            f"The site's configuration {site_file.path} cannot have [access], as that would share "
            "every user's engine. Move it to the configuration of the engine's owner."
        )
    return Config(user_file, site_file)


def load_settings_resolver(state_directory: StateDirectory) -> SettingsResolver:
    """Return a resolver for the current configuration files, environment and user."""
    return SettingsResolver(load_config(state_directory), os.environ, get_user_name())


def load_config_file(path: Path) -> ConfigFile:
    """Load one configuration file. A missing file counts as empty.

    Raises:
        InvalidInputError: The file is unreadable or invalid. The message has its diagnostics.
    """
    try:
        data = read_file_with_limit(path, MAX_TOML_BYTES)
    except FileNotFoundError:
        data = b""
    except OSError as error:
        message = f"The configuration {path} cannot be read: {error.strerror}."
        raise InvalidInputError(message) from None
    file = ConfigFile(str(path), data)
    if file.diagnostics:
        details = format_diagnostics(str(path), data, file.diagnostics).rstrip()
        message = f'The configuration is invalid. "gridtui config edit" opens it.\n{details}'
        raise InvalidInputError(message)
    return file


def get_file_version(path: str | Path) -> str:
    """Return a value that changes whenever the file at `path` does, or "" if it is missing."""
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_ctime_ns} {status.st_size}"
