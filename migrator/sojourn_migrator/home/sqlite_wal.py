"""The locks with which SQLite shares a database in WAL mode. They are on the `-shm` file, the database's *index*."""

INDEX_SUFFIX, LOG_SUFFIX = b"-shm", b"-wal"
# A transaction locks some of the bytes from the first up to the second, which every user of the database has locked.
FIRST_TRANSACTION_BYTE, OPEN_BYTE = 120, 128
