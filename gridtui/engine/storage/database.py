"""Opens the store's SQLite file and migrates it, or rejects a format version that is too new."""

import sqlite3
from pathlib import Path

from gridtui.engine.storage import migrations
from gridtui.errors import EngineError

# Exclusive locking lets WAL work without shared memory, which NFS cannot provide.
_PRAGMAS = (
    "locking_mode=EXCLUSIVE",
    "page_size=8192",  # of a new store; the default holds only six attempts, so pages split often
    "journal_mode=WAL",
    "synchronous=FULL",
    "secure_delete=ON",
)


def open_database(path: Path) -> sqlite3.Connection:
    """Return a connection to the store at `path`, which is created if it does not exist."""
    if path.exists():
        _require_known_version(path, _read_header_version(path))
    connection = None
    try:
        connection = sqlite3.connect(path, isolation_level=None)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        _require_known_version(path, version)
        migrations.apply_migrations(connection, version)
    except sqlite3.Error as error:
        if connection:
            connection.close()
        raise EngineError(f"The store {path} cannot be opened: {error}.") from None
    return connection


def _read_header_version(path: Path) -> int:
    """Read the version without SQLite, which would modify a store that it does not understand."""
    with path.open("rb") as file:
        header = file.read(64)
    return int.from_bytes(header[60:]) if header.startswith(b"SQLite format 3\0") else 0


def _require_known_version(path: Path, version: int) -> None:
    current_version = len(migrations.MIGRATIONS)
    if not 0 <= version <= current_version:
        raise EngineError(
            f"The store {path} has format version {version}, and this gridtui reads up to version "
            f"{current_version}. It was left untouched. Upgrade gridtui, or set GRIDTUI_HOME to "
            "another directory."
        )
