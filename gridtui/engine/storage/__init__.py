"""The SQLite store: its schema, migrations, records and queries."""
