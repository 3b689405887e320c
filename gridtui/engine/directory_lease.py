"""The engine's exclusive hold on its state directory. `gridtui.ownership` describes the files."""

import logging
import os
import threading
import time
from contextlib import suppress
from typing import Self

from gridtui import ownership
from gridtui.errors import EngineError
from gridtui.ownership import OwnerRecord
from gridtui.state_directory import StateDirectory

log = logging.getLogger(__name__)

_LOCK_TIMEOUT_SECONDS = 60
_LOCK_POLL_SECONDS = 0.05


class DirectoryLease:
    """The lock and the owner record of this process."""

    def __init__(self, directory: StateDirectory, previous_record: OwnerRecord | None) -> None:
        """Create this host's owner record. The caller holds the lock."""
        self.previous_record = previous_record
        """The record of the previous engine on this host, if that one crashed."""
        self.record = OwnerRecord(os.getpid())
        self._path = ownership.get_record_path(directory)
        self.previous_heartbeat_at = self._path.stat().st_mtime if previous_record else None
        """When that engine or its watchdog last touched the record, on the system clock."""
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        self._is_released = False
        self.update_record(self.record)

    @classmethod
    def acquire(cls, directory: StateDirectory, *, is_restart: bool) -> Self | None:
        """Take ownership of `directory` until this process exits.

        Returns:
            None if another engine is listening, or if `is_restart` and `engine stop` has deleted
            the crashed engine's record.

        Raises:
            EngineError: Another host owns the directory, or its lock is unusable.
        """
        lock_fd = ownership.open_lock_file(directory.lock_path)
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        # A holder that does not listen is starting or exiting.
        while not ownership.acquire_lock(directory, lock_fd):
            if connection := ownership.connect_to_engine(directory):
                connection.close()
                return None
            ownership.check_engine_host(directory)
            if time.monotonic() > deadline:
                raise ownership.build_unresponsive_error(directory)
            time.sleep(_LOCK_POLL_SECONDS)
        previous_record = ownership.read_owner_record(ownership.get_record_path(directory))
        if is_restart and previous_record is None:
            return None
        # Each host creates its record before it looks for others, so two never both continue.
        lease = cls(directory, previous_record)
        try:
            ownership.check_engine_host(directory)
        except EngineError:
            lease.release()
            raise
        for path in ownership.list_foreign_records(directory):
            path.unlink(missing_ok=True)
        # A thread keeps the heartbeat going while a large job occupies the event loop.
        threading.Thread(target=lease._run_heartbeat, daemon=True).start()
        return lease

    def update_record(self, record: OwnerRecord) -> None:
        self.record = record
        ownership.write_owner_record(self._path, record)

    def release(self) -> None:
        """Delete the record, so that this engine's exit does not count as a crash."""
        self._is_released = True
        with suppress(OSError):
            if self._is_record_current():
                self._path.unlink()

    def roll_back(self) -> None:
        """Leave the record as it was found, after an error that prevents the start."""
        if self.previous_record:
            self.update_record(self.previous_record)
        else:
            self.release()

    def _is_record_current(self) -> bool:
        try:
            with self._path.open("rb") as file:
                return os.path.sameopenfile(file.fileno(), self._fd)
        except FileNotFoundError:
            return False

    def _run_heartbeat(self) -> None:
        """Touch the record, and exit without another write to the store if it was deleted."""
        while True:
            time.sleep(ownership.HEARTBEAT_INTERVAL_SECONDS)
            # A file server that is temporarily unavailable must not stop the engine.
            with suppress(OSError):
                if self._is_record_current():
                    os.utime(self._fd)
                elif not self._is_released:
                    log.warning("%s was deleted, so another engine may own the store", self._path)
                    os._exit(0)
