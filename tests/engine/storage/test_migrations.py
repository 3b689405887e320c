"""Migrations upgrade a store completely or not at all."""

import sqlite3
from contextlib import closing

import pytest

from gridtui.core.subjob_ranges import iter_members
from gridtui.engine.storage import migrations
from gridtui.engine.storage.database import open_database
from gridtui.engine.storage.schema import build_subjob_record
from gridtui.engine.storage.store import Store
from gridtui.errors import GridtuiError
from gridtui.formats.json_records import encode_record
from gridtui.specs.array import ArraySpec
from tests.support.storing_simulator import StoringSimulator, get_persistent_fields

ADD_COLUMN = "ALTER TABLE nodes ADD COLUMN rack DEFAULT 'r1'"


@pytest.fixture
def store_path(tmp_path):
    path = tmp_path / "store.sqlite"
    with closing(open_database(path)) as connection:
        connection.execute("INSERT INTO nodes VALUES ('n1', 'record')")
    return path


def read_version_and_nodes(path):
    with closing(sqlite3.connect(path)) as connection:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        return version, connection.execute("SELECT * FROM nodes").fetchall()


def test_a_new_migration_is_applied_once_and_keeps_the_rows(store_path, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, ADD_COLUMN))
    open_database(store_path).close()
    open_database(store_path).close()
    expected = len(migrations.MIGRATIONS), [("n1", "record", "r1")]
    assert read_version_and_nodes(store_path) == expected


def test_a_failed_migration_leaves_the_store_at_its_old_version(store_path, monkeypatch):
    before = read_version_and_nodes(store_path)
    scripts = (*migrations.MIGRATIONS, ADD_COLUMN, "DROP TABLE missing")
    monkeypatch.setattr(migrations, "MIGRATIONS", scripts)
    with pytest.raises(GridtuiError, match="no such table: missing"):
        open_database(store_path)
    assert read_version_and_nodes(store_path) == before


def test_version_2_store_with_a_row_for_each_subjob_opens_whole(tmp_path):
    path = tmp_path / "store.sqlite"
    with closing(Store(path)) as store:
        simulator = StoringSimulator(store, {"a": 1})
        job = simulator.submit_plan(simulator.build_plan(ArraySpec(command=("work",), count=50)))
        simulator.run_operation("hold", 1)
        simulator.run_operation("cancel", "1.20")
    with closing(sqlite3.connect(path)) as connection, connection:
        for subjob in iter_members(job.subjobs):
            row = subjob.index, encode_record(build_subjob_record(subjob))
            connection.execute("REPLACE INTO subjobs VALUES (1, 0, ?, ?)", row)
        connection.execute("DROP TABLE subjob_ranges")
        connection.execute("PRAGMA user_version = 2")
    with closing(Store(path)) as store:
        assert get_persistent_fields(store.load_job(1)) == get_persistent_fields(job)
