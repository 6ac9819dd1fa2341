"""The locks with which SQLite shares a database in WAL mode. They are on the `-shm` file, the database's *index*."""

INDEX_SUFFIX, LOG_SUFFIX = b"-shm", b"-wal"
# A transaction locks some of the bytes 120 to 127. Every program that has the database open locks byte 128.
FIRST_TRANSACTION_BYTE, OPEN_BYTE = 120, 128
