"""The migrator's memory on disk: one file for each task or move.

A file has two slots of a fixed size, written in turn, each with a serial number and a checksum. So its space is
taken when it is made, a later write cannot find the disk full, and a torn write leaves the record before it.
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

from sojourn.errors import SojournError, explain, too_new

log = logging.getLogger(__name__)
T = TypeVar("T")
FORMAT_VERSION = 1
_MAGIC = b"SJRN"
_HEADER = struct.Struct("!4sHQI")  # magic, format, serial, length; the record and a CRC-32 of both follow
_CHECKSUM = struct.Struct("!I")
_BLOCK = 4096
_GROWTH_BYTES = 32 * 1024  # a record gains no more than a bounded list of reasons after it is first written


class Entry(Generic[T]):
    def __init__(self, path: Path, serial: int = 0, slot_bytes: int = 0) -> None:
        self._path, self._serial, self._slot_bytes = path, serial, slot_bytes
        self._turn = asyncio.Lock()
        self._dropped = False

    async def write(self, record: T) -> None:
        """Returns once the record is on disk. Only the first write fails: a later one is a promise, and insists."""
        body = msgspec.msgpack.encode(record)
        async with self._turn:
            if not self._slot_bytes:
                await asyncio.to_thread(self._create, body)
                return
            while not self._dropped:
                try:
                    await asyncio.to_thread(self._store, self._path, body)
                    return
                except OSError as error:
                    log.error("Waiting to write to the journal: %s.", explain(error))
                    await asyncio.sleep(1)

    async def drop(self) -> None:
        async with self._turn:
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
    """A folder of entries of one type."""

    def __init__(self, folder: Path, kind: type[T]) -> None:
        self._folder, self._kind = folder, kind
        folder.mkdir(0o700, parents=True, exist_ok=True)

    def entry(self, name: str) -> Entry[T]:
        return Entry(self._folder / name)

    def recover(self) -> list[tuple[Entry[T], T]]:
        found = []
        for path in sorted(self._folder.iterdir()):
            if path.name.startswith("."):
                path.unlink()  # it was never complete, so nothing was done on its word
                continue
            data = path.read_bytes()
            half = len(data) // 2
            slots = [slot for part in (data[:half], data[half:]) if (slot := _parse(part, path))]
            try:
                serial, body = max(slots)
                found.append((Entry[T](path, serial, half), msgspec.msgpack.decode(body, type=self._kind)))
            except (ValueError, msgspec.DecodeError, RecursionError):
                # Going on without it could run a task twice.
                raise SojournError(f"{path} is damaged. docs/running.md says how to go on from here.") from None
        return found


def _parse(slot: bytes, path: Path) -> tuple[int, bytes] | None:
    with suppress(struct.error):
        magic, version, serial, length = _HEADER.unpack_from(slot)
        end = _HEADER.size + length
        if magic == _MAGIC and _CHECKSUM.unpack_from(slot, end) == (zlib.crc32(slot[:end]),):
            if version > FORMAT_VERSION:
                raise too_new(path, version, FORMAT_VERSION)
            return serial, slot[_HEADER.size : end]
    return None


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
