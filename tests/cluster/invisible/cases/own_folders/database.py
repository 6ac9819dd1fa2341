"""SQLite refuses to write once its file's inode number has changed."""

import sqlite3
import tempfile

from case import disturbed, expect

databases = []
for folder, journal in (("/tmp", "delete"), ("/var/tmp", "wal"), ("/dev/shm", "delete")):
    databases.append(database := sqlite3.connect(f"{tempfile.mkdtemp(dir=folder)}/data", isolation_level=None))
    database.executescript(f"pragma journal_mode={journal}; create table notes(text); insert into notes values('one')")
disturbed()
for database in databases:
    database.execute("insert into notes values('two')")
    expect(database.execute("select * from notes").fetchall(), [("one",), ("two",)])
