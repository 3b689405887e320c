"""The store's schema, as a numbered sequence of migrations.

Migration N converts a store of format version N - 1 to version N. An empty file has version 0. To
change a table or a stored record, append a migration. Never edit one that has been released.
"""

import sqlite3

_CREATE_TABLES = """
CREATE TABLE meta (key TEXT PRIMARY KEY, value) WITHOUT ROWID;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY, guard BLOB, holds INTEGER, ended REAL, state TEXT, standing, view);
CREATE INDEX jobs_by_guard ON jobs (guard) WHERE guard IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (ended);
CREATE TABLE plans (job INTEGER PRIMARY KEY, plan, submitter);
CREATE TABLE steps (job INTEGER, step INTEGER, plan, PRIMARY KEY (job, step));
-- A subjob that nothing has happened to has no row.
CREATE TABLE subjobs (
    job INTEGER, step INTEGER, subjob INTEGER, record, PRIMARY KEY (job, step, subjob)
) WITHOUT ROWID;
-- A live attempt may have a row too, for the sake of its trace. Its end replaces that.
CREATE TABLE attempts (
    job INTEGER, step INTEGER, subjob INTEGER, number INTEGER, record,
    PRIMARY KEY (job, step, subjob, number)
) WITHOUT ROWID;
CREATE TABLE nodes (name TEXT PRIMARY KEY, record) WITHOUT ROWID;
-- What goes to a batch scheduler. `job` is null before the submit command, and empty until known.
CREATE TABLE submissions (tag TEXT PRIMARY KEY, folder BLOB, job TEXT) WITHOUT ROWID;
CREATE TABLE events (id INTEGER PRIMARY KEY, time REAL, job INTEGER, record);
CREATE INDEX events_by_job ON events (job);
CREATE INDEX events_by_time ON events (time);
INSERT INTO meta VALUES ('id', lower(hex(randomblob(8))));
"""

_UPGRADE_TO_VERSION_2 = """
-- The notifications that have not been delivered. `rowid` gives their order.
CREATE TABLE notifications (id TEXT PRIMARY KEY, job INTEGER, record);
CREATE TABLE schedules (name BLOB PRIMARY KEY, record);
-- The id of the request that submitted each job.
CREATE TABLE requests (job INTEGER PRIMARY KEY, id TEXT UNIQUE);
-- `name` is UTF-8 that may encode surrogates.
CREATE TABLE job_names (job INTEGER PRIMARY KEY, name BLOB, business_date TEXT);
CREATE INDEX job_names_by_name ON job_names (name);
INSERT INTO job_names SELECT job, CAST(json_extract(CAST(plan AS TEXT), '$.name') AS BLOB), ''
    FROM plans WHERE json_valid(CAST(plan AS TEXT));
-- The TimingChunk of each commit. Position 0 marks a job whose chunks must first be rebuilt.
CREATE TABLE timings (
    job INTEGER, position INTEGER, numbers BLOB, labels BLOB, PRIMARY KEY (job, position)
) WITHOUT ROWID;
INSERT INTO timings SELECT id, 0, x'', x'' FROM jobs;
CREATE TABLE waits (job INTEGER, record);
CREATE INDEX waits_by_job ON waits (job);
"""

_UPGRADE_TO_VERSION_3 = """
-- One record for the subjobs from `start` to just before `stop`: they have had no attempt, or are
-- a lease. A later row overrides an earlier one, and a row of `subjobs` overrides both.
CREATE TABLE subjob_ranges (
    id INTEGER PRIMARY KEY, job INTEGER, step INTEGER, start INTEGER, stop INTEGER, record);
CREATE INDEX subjob_ranges_by_start ON subjob_ranges (job, step, start);
"""

MIGRATIONS = (_CREATE_TABLES, _UPGRADE_TO_VERSION_2, _UPGRADE_TO_VERSION_3)
"""SQL scripts. The store's current format version is their count."""


def apply_migrations(connection: sqlite3.Connection, version: int) -> None:
    """Upgrade a store from format `version` to the current one, in a single transaction."""
    if scripts := MIGRATIONS[version:]:
        with connection:
            connection.executescript(
                f"BEGIN; {';'.join(scripts)}; PRAGMA user_version={len(MIGRATIONS)};"
            )
        # This writes the version to the file's header, where an older gridtui reads it.
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
