"""The configuration that the engine uses, which is the latest valid one."""

import contextlib
import sqlite3
from collections.abc import Callable

from gridtui.config.loader import load_config
from gridtui.config.schema import Config, ConfigFile
from gridtui.engine.storage.store import Store
from gridtui.errors import GridtuiError
from gridtui.formats.json_records import decode_record, encode_record
from gridtui.state_directory import StateDirectory


class ActiveConfig:
    """Holds the latest valid configuration, and the error of the files on disk, if any.

    The valid files are kept in the store. Otherwise an engine that restarts while a file is invalid
    would lose its nodes' settings.
    """

    def __init__(self, state_directory: StateDirectory, store: Store) -> None:
        self._state_directory = state_directory
        self._store = store
        self._file_error_message = ""
        self.socket_error_message = ""
        self.change_listeners: list[Callable[[], None]] = []
        stored = store.get_metadata("config")
        self._files = decode_record(stored, list[tuple[str, bytes]]) if stored else [("", b"")] * 2
        self.config = Config(*(ConfigFile(*file) for file in self._files))
        self.reload_files()

    @property
    def error_message(self) -> str:
        """Why the files are invalid, or why `access.socket` is not in effect, or ""."""
        return self._file_error_message or self.socket_error_message

    def reload_files(self) -> bool:
        """Read the configuration files, and return whether `config` changed."""
        try:
            config = load_config(self._state_directory)
        except GridtuiError as error:
            self._file_error_message = str(error)
            return False
        self._file_error_message = ""
        files = [(file.path, file.data) for file in (config.user_file, config.site_file)]
        if files == self._files:
            return False
        self.config = config
        self._files = files
        with contextlib.suppress(sqlite3.Error):
            self._store.set_metadata("config", encode_record(files))
        for listener in self.change_listeners:
            listener()
        return True
