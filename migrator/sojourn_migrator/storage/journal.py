"""The journal keeps the migrator's state on disk, in one file for each task or move.

A file has two slots of a fixed size, which are written in turn, each with a serial number and a checksum. The file's
disk space is therefore reserved when it is created, a later write cannot find the disk full, and a torn write leaves
the previous record intact.
"""

import asyncio
import logging
import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from sojourn.errors import SojournError, explain, format_too_new

log = logging.getLogger(__name__)
T = TypeVar("T")
# In format 2, a task's pod may have an image of its own folders, which an older migrator would leave behind in a move.
FORMAT_VERSION = 2
_MAGIC = b"SJRN"
# The magic, format, serial number and length. The record follows, and then a CRC-32 of the header and the record.
_HEADER = struct.Struct("!4sHQI")
_CHECKSUM = struct.Struct("!I")
_BLOCK = 4096
_GROWTH_BYTES = 32 * 1024  # After its first write, a record grows by no more than a bounded list of reasons.


class JournalEntry(Generic[T]):
    """One file of the journal, which holds the latest record of one task or move."""

    def __init__(self, path: Path, serial: int = 0, slot_bytes: int = 0) -> None:
        self._path, self._serial, self._slot_bytes = path, serial, slot_bytes
        self._lock = asyncio.Lock()
        self._dropped = False

    async def write(self, record: T) -> None:
        """Write a record, and return once it is on disk.

        Only the first write can fail with an I/O error. The migrator relies on every later write, so those are retried
        until they succeed or the entry is dropped.
        """
        body = msgspec.msgpack.encode(record)
        async with self._lock:
            if not self._slot_bytes:
                await asyncio.to_thread(self._create, body)
                return
            while not self._dropped:
                try:
                    await asyncio.to_thread(self._store, self._path, body)
                    return
                except OSError as error:
                    log.error("Cannot write to the journal, and will retry: %s.", explain(error))
                    await asyncio.sleep(1)

    async def drop(self) -> None:
        """Delete the file, and ignore any later write to it."""
        async with self._lock:
            self._dropped = True
            self._path.unlink(missing_ok=True)
            await asyncio.to_thread(sync_folder, self._path.parent)

    def _create(self, body: bytes) -> None:
        draft = self._path.with_name(f".{self._path.name}")
        self._slot_bytes = (len(body) + _GROWTH_BYTES) // _BLOCK * _BLOCK
        try:
            draft.write_bytes(bytes(2 * self._slot_bytes))
            self._store(draft, body)
            draft.rename(self._path)
            sync_folder(self._path.parent)
        except OSError:
            self._slot_bytes = 0
            draft.unlink(missing_ok=True)
            raise

    def _store(self, path: Path, body: bytes) -> None:
        serial = self._serial + 1
        slot = _HEADER.pack(_MAGIC, FORMAT_VERSION, serial, len(body)) + body
        slot += _CHECKSUM.pack(zlib.crc32(slot))
        if len(slot) > self._slot_bytes:
            raise ValueError(f"a record of {len(slot)} bytes does not fit {path}")
        with open(path, "r+b") as file:
            file.seek(serial % 2 * self._slot_bytes)
            file.write(slot)
            file.flush()
            os.fdatasync(file.fileno())
        self._serial = serial


class Journal(Generic[T]):
    """A folder of journal entries whose records have one type."""

    def __init__(self, folder: Path, kind: type[T]) -> None:
        self._folder, self._kind = folder, kind
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def entry(self, name: str) -> JournalEntry[T]:
        return JournalEntry(self._folder / name)

    def recover(self) -> list[tuple[JournalEntry[T], T]]:
        """Return each entry on disk with its latest intact record. Raise an error if an entry has no such record."""
        entries = []
        for path in sorted(self._folder.iterdir()):
            if path.name.startswith("."):
                path.unlink()  # This draft was never completed, so nothing has relied on it.
                continue
            data = path.read_bytes()
            half = len(data) // 2
            slots = [slot for part in (data[:half], data[half:]) if (slot := _parse(part, path))]
            try:
                serial, body = max(slots)
                entries.append((JournalEntry[T](path, serial, half), msgspec.msgpack.decode(body, type=self._kind)))
            except (ValueError, msgspec.DecodeError, RecursionError):
                # Continuing without this record could run a task twice.
                raise SojournError(f"{path} is damaged. docs/running.md says how to go on from here.") from None
        return entries


def _parse(slot: bytes, path: Path) -> tuple[int, bytes] | None:
    """Return a slot's serial number and encoded record, or None if the slot is unused or torn."""
    with suppress(struct.error):
        magic, version, serial, length = _HEADER.unpack_from(slot)
        end = _HEADER.size + length
        if magic == _MAGIC and _CHECKSUM.unpack_from(slot, end) == (zlib.crc32(slot[:end]),):
            if version > FORMAT_VERSION:
                raise format_too_new(path, version, FORMAT_VERSION)
            return serial, slot[_HEADER.size : end]
    return None


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
