"""The ledger: an SQLite file with every unfinished packet, and the results that a later run may ask for.

A packet's number is its position in this run, and its key identifies it across runs. Only one thread at a time may use
a ledger.
"""

import ctypes
import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sojourn.errors import ErrorKind, explain
from sojourn.packets.failures import LedgerError
from sojourn.text import printable

FORMAT_VERSION = 1
# How long to wait for a ledger that is in use. `sojourn packets` outlives a killed main program by a moment, and holds
# the ledger until then.
BUSY_SECONDS = 2.0
_APPLICATION_ID = int.from_bytes(b"SjPk")
_CLEANUP_BYTES = 64 << 20  # Unneeded functions are deleted each time this many bytes of functions have been added.
_TABLES = (
    "CREATE TABLE work (identity BLOB NOT NULL, title TEXT NOT NULL, first_key BLOB)",
    "CREATE TABLE functions (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE packets (number INTEGER PRIMARY KEY, key BLOB, digest BLOB, function INTEGER NOT NULL,"
    " receipt BLOB, failed INTEGER, payload BLOB, result BLOB)",
    "CREATE INDEX keys ON packets (key, number) WHERE key IS NOT NULL",
)
_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


class LedgerEntry(NamedTuple):
    """Describes a packet that an earlier run left in the ledger."""

    number: int
    key: bytes
    digest: bytes | None
    finished: bool
    failed: bool


class StoredPacket(NamedTuple):
    """Holds the stored data that is needed to send a packet to a worker."""

    function: int
    payload: bytes | None
    receipt: bytes | None
    key: bytes | None


class Ledger:
    """Stores packets and results, so that they need no memory and can outlast the main program."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        """Open or create a ledger. Without a path, use a temporary file, and delete each result once it is taken."""
        self.is_persistent = path is not None
        self.name = "The temporary ledger" if path is None else f"The ledger {os.fspath(path)}"
        self._function, self._body = 0, b""  # the latest function, which the next packet nearly always uses too
        self._bytes_since_cleanup = 0
        self._title = ""
        with self.translating_errors():
            if path is not None:
                self._make_private(path)
            self._connect("" if path is None else os.path.abspath(path))
        _ledgers.add(self)

    def _make_private(self, path: str | os.PathLike[str]) -> None:
        """Create the file with mode 0600, or check that the existing file is this user's.

        Other users must not read packets, or insert results, which are unpickled.
        """
        if not os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        elif not os.path.isfile(path) or os.path.getsize(path) == 1:  # SQLite treats a one-byte file as empty.
            raise LedgerError(f"{self.name} is some other kind of file. Name another.")
        elif os.stat(path).st_uid != os.geteuid():
            raise LedgerError(f"{self.name} belongs to another user. Name another file.")

    def _connect(self, filename: str) -> None:
        """Open the database, and retry while it is busy.

        Each attempt uses a new connection, because two programs that waited while holding shared locks would both fail.
        """
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            self._db = sqlite3.connect(filename, timeout=0, check_same_thread=False)
            try:
                return self._open()
            except BaseException as error:
                self._db.close()
                if getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
            time.sleep(0.02 + os.urandom(1)[0] / 5000)

    def _open(self) -> None:
        db = self._db
        # The lock is never released, which keeps a second program out, and lets WAL work without shared memory.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        application = db.execute("PRAGMA application_id").fetchone()[0]
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if not (application or version or db.execute("SELECT 1 FROM sqlite_master").fetchone()):
            for statement in (*_TABLES, f"PRAGMA application_id = {_APPLICATION_ID}"):
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        elif application != _APPLICATION_ID:
            raise LedgerError(f"{self.name} is some other database. Name another file.")
        elif version != FORMAT_VERSION:
            raise LedgerError(f"{self.name} is of format {version}, and this Sojourn reads {FORMAT_VERSION}.")
        db.commit()
        db.execute(f"PRAGMA journal_mode = {'WAL' if self.is_persistent else 'OFF'}")
        db.execute(f"PRAGMA synchronous = {'NORMAL' if self.is_persistent else 'OFF'}")
        db.execute("PRAGMA secure_delete = OFF")
        self._last_earlier: int = db.execute("SELECT coalesce(max(number), 0) FROM packets").fetchone()[0]
        self._last: int = self._last_earlier

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self.translate_error(error) from None

    def translate_error(self, error: Exception) -> LedgerError:
        match getattr(error, "sqlite_errorname", ""):
            case "SQLITE_BUSY":
                return LedgerError(f"{self.name} is in use by another program. Wait, or name another file.")
            case "SQLITE_NOTADB":
                return LedgerError(f"{self.name} is some other kind of file. Name another.")
        return LedgerError(f"{self.name} cannot be used: {explain(error)}.", ErrorKind.FAILED)

    def claim(self, identity: bytes, title: str) -> None:
        """Record which work the ledger is for, or refuse a ledger that has packets of other work."""
        self._title = printable(title)
        if not self._last_earlier:
            self._db.execute("DELETE FROM work")
            self._db.execute("INSERT INTO work VALUES (?, ?, NULL)", (identity, self._title))
        elif (known := self._db.execute("SELECT identity, title FROM work").fetchone())[0] != identity:
            raise self.other_work_error(f"it was made by {known[1]}")

    def check_first_packet(self, key: bytes) -> None:
        """Record the key of the first packet in a new ledger, or refuse an old ledger that does not know the key."""
        query = "SELECT 1 FROM work WHERE first_key = ?"
        if not self._last_earlier:
            self._db.execute("UPDATE work SET first_key = ?", (key,))
        elif not (self.find_earlier(key) or self._db.execute(query, (key,)).fetchone()):
            raise self.other_work_error("it does not have this run's first packet")

    def check_title(self) -> None:
        """Refuse a ledger with another title. This checks a run that begins by resuming, and so has no first packet."""
        if (title := self._db.execute("SELECT title FROM work").fetchone()[0]) != self._title:
            raise self.other_work_error(f"it was made by {title}")

    def other_work_error(self, cause: str) -> LedgerError:
        return LedgerError(f"{self.name} is of other work: {cause}. Remove it, or name another.")

    def find_earlier(self, key: bytes | None = None) -> LedgerEntry | None:
        """Return the first packet of an earlier run that is not yet carried over, and has `key` if one is given."""
        if not self._last_earlier:
            return None
        row = self._db.execute(
            "SELECT number, key, digest, failed IS NOT NULL, coalesce(failed, 0) FROM packets"
            f" WHERE number <= ? {'AND key = ?' if key else ''} ORDER BY number LIMIT 1",
            (self._last_earlier, key) if key else (self._last_earlier,),
        ).fetchone()
        return row and LedgerEntry(*row)

    def find_in_this_run(self, key: bytes) -> int | None:
        query = "SELECT min(number) FROM packets WHERE key = ? AND number > ?"
        number: int | None = self._db.execute(query, (key, self._last_earlier)).fetchone()[0]
        return number

    def carry_over(self, entry: LedgerEntry) -> int:
        """Make an earlier run's packet part of this run, and return its new number."""
        self._last += 1
        self._db.execute("UPDATE packets SET number = ? WHERE number = ?", (self._last, entry.number))
        return self._last

    def add(
        self, function: int, payload: bytes | None, receipt: bytes | None, key: bytes | None, digest: bytes | None
    ) -> int:
        self._last += 1
        values = self._last, key, digest, function, receipt, payload
        self._db.execute("INSERT INTO packets VALUES (?, ?, ?, ?, ?, NULL, ?, NULL)", values)
        return self._last

    def remove(self, number: int) -> None:
        self._db.execute("DELETE FROM packets WHERE number = ?", (number,))

    def add_function(self, body: bytes) -> int:
        if body != self._body:
            self._bytes_since_cleanup += len(body)
            if self._bytes_since_cleanup > _CLEANUP_BYTES:
                self._bytes_since_cleanup, needed = 0, "SELECT function FROM packets WHERE failed IS NULL"
                # Keep the newest function, so that SQLite never reuses an id.
                self._db.execute(f"DELETE FROM functions WHERE id < ? AND id NOT IN ({needed})", (self._function,))
            cursor = self._db.execute("INSERT INTO functions VALUES (NULL, ?)", (body,))
            self._function, self._body = cursor.lastrowid or 0, body
        return self._function

    def function(self, function: int) -> bytes:
        return bytes(self._db.execute("SELECT body FROM functions WHERE id = ?", (function,)).fetchone()[0])

    def packet(self, number: int) -> StoredPacket:
        query = "SELECT function, payload, receipt, key FROM packets WHERE number = ?"
        return StoredPacket(*self._db.execute(query, (number,)).fetchone())

    def finish(self, results: list[tuple[bytes, bool, int]]) -> None:
        """Store results. Each tuple has the encoded result, whether the packet failed, and the packet's number."""
        self._db.executemany("UPDATE packets SET result = ?, failed = ?, payload = NULL WHERE number = ?", results)

    def take(self, number: int) -> tuple[bytes | None, bytes]:
        """Return a finished packet's key and result. A temporary ledger then deletes the packet."""
        key, result = self._db.execute("SELECT key, result FROM packets WHERE number = ?", (number,)).fetchone()
        if not self.is_persistent:
            self.remove(number)
        return key, result

    def commit(self) -> None:
        if self._db.in_transaction:
            self._db.commit()

    def close(self) -> None:
        with suppress(sqlite3.Error):  # An uncommitted result has not been delivered, so its packet can run again.
            self.commit()
        self._db.close()

    def leak_connection(self) -> None:
        """Keep a forked child from closing the connection when it exits, which would remove the parent's WAL."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._db))


def _leak_connections() -> None:
    for ledger in _ledgers:
        ledger.leak_connection()


os.register_at_fork(after_in_child=_leak_connections)
