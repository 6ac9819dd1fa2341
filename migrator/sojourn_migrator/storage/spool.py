"""The spool keeps a task's output on disk, in numbered segment files that are only ever appended to.

A segment is a series of frames, each with a descriptor number, a length and data. The keeper writes the spool, and the
migrator reads it. The spool travels with the task, so a cursor is valid on any host.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

from sojourn.text import MIB

FOLDER = "output"
SEGMENT_BYTES = MIB
_HEADER = struct.Struct("!BI")
_SHIFT = 32  # A cursor has a segment's number in its upper bits, and an offset in that segment in its lower 32 bits.


def segments(folder: Path) -> list[int]:
    return sorted(int(name) for name in os.listdir(folder) if name.isdigit())


def is_full(folder: Path, limit_bytes: int) -> bool:
    return len(segments(folder)) * SEGMENT_BYTES > limit_bytes


def end(folder: Path) -> int:
    """Return the cursor after the last byte of the spool."""
    numbers = segments(folder)
    return numbers[-1] << _SHIFT | (folder / str(numbers[-1])).stat().st_size if numbers else 0


def read(folder: Path, cursor: int) -> tuple[list[tuple[int, bytes]], int, bool]:
    """Return up to one segment's frames from a cursor on, the cursor after them, and whether output was skipped.

    Output is skipped if its segment has been dropped.
    """
    frames: list[tuple[int, bytes]] = []
    dropped = False
    for number in segments(folder):
        if number < cursor >> _SHIFT:
            continue
        if number > cursor >> _SHIFT:
            dropped = dropped or not (folder / str(number - 1)).exists()
            cursor = number << _SHIFT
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
        if frames:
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
        self._folder, self._limit_bytes = folder, limit_bytes
        self.cursor = end(folder)
        self._fd = self._open(self.cursor >> _SHIFT)

    def append(self, fd: int, data: bytes, *, past_limit: bool = False) -> bool:
        """Append all of the data or none of it. Return False if the spool or the disk is full for now."""
        number, size = divmod(self.cursor, 1 << _SHIFT)
        try:
            if size >= SEGMENT_BYTES:
                if is_full(self._folder, self._limit_bytes) and not past_limit:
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
