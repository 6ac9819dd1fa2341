"""The spool keeps a task's output on disk, in numbered segment files that are only ever appended to.

A segment is a series of frames, each with a descriptor number, a length and data. The keeper writes the spool, and the
migrator reads it. The spool travels with the task, so a cursor is valid on any host.
"""

import os
import struct
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from sojourn.text import GIB, MIB

FOLDER = "output"
SEGMENT_BYTES, ATTACHED_BYTES, _NO_LIMIT_BYTES = MIB, GIB, 1 << 62
RESERVE_BYTES, RESERVE_SHARE = GIB, 0.05  # Output leaves the lesser of these free on its disk.
_HEADER = struct.Struct("!BI")
_SHIFT = 32  # A cursor has a segment's number in its upper bits, and an offset in that segment in its lower 32 bits.


def segments(folder: Path) -> list[int]:
    return sorted(int(name) for name in os.listdir(folder) if name.isdigit())


def limit_for(configured_bytes: int | None, *, is_attached: bool) -> int:
    """Return a spool's limit. Output that a command relays is dropped past that, so such a spool always has one."""
    return int(configured_bytes or (ATTACHED_BYTES if is_attached else _NO_LIMIT_BYTES))


def room_bytes(folder: Path, reserves: int = 1) -> int:
    """Return how much may be stored in a folder before its disk is down to the reserve, or to a multiple of it."""
    disk = os.statvfs(folder)
    reserve_bytes = min(RESERVE_BYTES, RESERVE_SHARE * disk.f_blocks * disk.f_frsize)
    return int(disk.f_bavail * disk.f_frsize - reserves * reserve_bytes)


def _last(folder: Path) -> int | None:
    """Return the last segment's number. Listing a long spool takes time, so a whole one is searched by halves."""
    if not (folder / "0").exists():
        return max(segments(folder), default=None)
    missing = 1
    while (folder / str(missing)).exists():
        missing *= 2
    return bisect_left(range(missing), True, missing // 2, key=lambda number: not (folder / str(number)).exists()) - 1


def is_full(folder: Path, limit_bytes: int) -> bool:
    return limit_bytes < _NO_LIMIT_BYTES and _reaches_back(folder, _last(folder) or 0, limit_bytes)


def _reaches_back(folder: Path, last: int, limit_bytes: int) -> bool:
    return (folder / str(last - limit_bytes // SEGMENT_BYTES)).exists()


def is_at_reserve(folder: Path) -> bool:
    """Return whether the writer needs a new segment, for which the disk has no room."""
    return room_bytes(folder) < 0 and end(folder) % (1 << _SHIFT) >= SEGMENT_BYTES


def end(folder: Path) -> int:
    """Return the cursor after the last byte of the spool."""
    return 0 if (last := _last(folder)) is None else last << _SHIFT | (folder / str(last)).stat().st_size


def _numbers_from(folder: Path, first: int) -> Iterable[int]:
    if (folder / str(first)).exists():
        return takewhile(lambda number: (folder / str(number)).exists(), count(first))
    return [number for number in segments(folder) if number >= first]


def read(folder: Path, cursor: int) -> tuple[list[tuple[int, bytes]], int, bool]:
    """Return up to one segment's frames from a cursor on, the cursor after them, and whether output was skipped.

    Output is skipped if its segment has been dropped.
    """
    frames: list[tuple[int, bytes]] = []
    dropped = False
    for number in _numbers_from(folder, cursor >> _SHIFT):
        if number > cursor >> _SHIFT:
            dropped = dropped or not (folder / str(number - 1)).exists()
            cursor = number << _SHIFT
        is_complete = (folder / str(number + 1)).exists()
        with open(folder / str(number), "rb") as file:
            file.seek(cursor - (number << _SHIFT))
            data = file.read()
        at = 0
        while at + _HEADER.size <= len(data):
            fd, length = _HEADER.unpack_from(data, at)
            if at + _HEADER.size + length > len(data) or fd not in (1, 2):
                break  # The frame is still being written, or a power cut has damaged it.
            at += _HEADER.size + length
            frames.append((fd, data[at - length : at]))
        cursor += at
        if frames or not is_complete:
            break
    return frames, cursor, dropped


def make_room(folder: Path, cursor: int, limit_bytes: int) -> None:
    """If the spool is at its limit, drop the oldest segments that lie wholly before a reader's cursor."""
    numbers = segments(folder)
    excess = len(numbers) - limit_bytes // SEGMENT_BYTES + 1
    for number in numbers[: max(excess, 0)]:
        if number < cursor >> _SHIFT:
            with suppress(FileNotFoundError):
                (folder / str(number)).unlink()


class SpoolWriter:
    """Appends a task's output to its spool, up to a size limit."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self.limit_bytes = folder, limit_bytes
        self.cursor = end(folder)
        self._fd = self._open(self.cursor >> _SHIFT)

    def append(self, fd: int, data: bytes, *, past_limit: bool = False) -> bool:
        """Append all of the data or none of it. Return False if the spool or the disk is full for now."""
        number, size = divmod(self.cursor, 1 << _SHIFT)
        try:
            if size >= SEGMENT_BYTES:
                has_room = not _reaches_back(self._folder, number, self.limit_bytes) and room_bytes(self._folder) >= 0
                if not (has_room or past_limit):
                    return False
                following = self._open(number + 1)
                os.close(self._fd)
                self._fd, self.cursor, size = following, (number + 1) << _SHIFT, 0
            frame = _HEADER.pack(fd, len(data)) + data
            if os.pwrite(self._fd, frame, size) < len(frame):
                os.ftruncate(self._fd, size)
                return False
        except OSError:
            return False
        self.cursor += len(frame)
        return True

    def sync(self) -> None:
        os.fsync(self._fd)

    def _open(self, number: int) -> int:
        return os.open(self._folder / str(number), os.O_WRONLY | os.O_CREAT, 0o600)
