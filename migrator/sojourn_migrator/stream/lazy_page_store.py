"""The page store holds the memory of large processes on the destination, until the page loader copies it in."""

import os
from collections import defaultdict
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.text import MIB, format_size
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import EVERYWHERE, Ranges, split_aligned
from sojourn_migrator.messages.keeper import HUGE_SUFFIX, STORED_SUFFIX
from sojourn_migrator.stream.criu_page_files import OneOpenFile, pwrite_all
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Cleared, Digest, HugeRange, LazyData, Reservation

_CHECK_INTERVAL_BYTES = 32 * MIB


class LazyPageStore:
    """Writes arriving lazy pages into one sparse file for each process, with a page's address as its offset."""

    def __init__(self, folder: Path, max_bytes: float) -> None:
        self._folder, self._max_bytes, self._unchecked_bytes = folder, max_bytes, 0
        self._stored: dict[int, Ranges] = defaultdict(Ranges)
        self._huge: dict[int, Ranges] = defaultdict(Ranges)
        self._audited: dict[int, Ranges] = defaultdict(Ranges)
        self._file = OneOpenFile(lambda pid: os.open(folder / str(pid), os.O_RDWR | os.O_CREAT, 0o600))

    def take(self, piece: LazyData | Cleared | HugeRange | Digest | Reservation, data: memoryview) -> None:
        start, end, stored = piece.address, piece.address + piece.length, self._stored[piece.pid]
        if end > EVERYWHERE[1]:
            raise SojournError(f"The page stream holds memory at {start:#x}, which no process has.")
        if isinstance(piece, LazyData):
            pwrite_all(self._file.fd(piece.pid), data, start)
            stored.add(start, end)
            self._check_size(piece.length)
        elif isinstance(piece, Reservation) and piece.length > self._max_bytes:
            raise self._too_large()
        elif isinstance(piece, Reservation):
            zeros = memoryview(bytes(min(piece.length, CHUNK_BYTES)))
            for low, high in split_aligned(Ranges([(start, end)]) - stored, CHUNK_BYTES):
                pwrite_all(self._file.fd(piece.pid), zeros[: high - low], low)
        elif isinstance(piece, HugeRange):
            self._huge[piece.pid].add(start, end)
        elif isinstance(piece, Digest):
            length = min(piece.length, CHUNK_BYTES)
            if (
                xxh3_64_intdigest(os.pread(self._file.fd(piece.pid), length, start).ljust(length, b"\0"))
                != piece.digest
            ):
                raise SojournError(f"The audit found that process {piece.pid} differs in {start:#x}-{end:#x}.")
            self._audited[piece.pid].add(start, end)
        elif stored.within(start, end, 1):
            syscalls.punch_hole(self._file.fd(piece.pid), start, piece.length)
            stored.remove(start, end)

    def finish(self) -> None:
        """Complete the audit, if there was one, and write the lists of stored and huge pages for the keeper."""
        self.close()
        for pid, stored in self._stored.items():
            for start, _ in stored - self._audited[pid] if self._audited else ():
                raise SojournError(f"The audit found memory at {start:#x} that process {pid} no longer has.")
            if stored:
                (self._folder / f"{pid}{STORED_SUFFIX}").write_bytes(stored.dump())
                (self._folder / f"{pid}{HUGE_SUFFIX}").write_bytes(self._huge[pid].dump())

    def close(self) -> None:
        self._file.close()

    def _check_size(self, more_bytes: int) -> None:
        """Check now and then that the store is within its limit, because a task can grow while it is copied."""
        self._unchecked_bytes += more_bytes
        if self._unchecked_bytes > _CHECK_INTERVAL_BYTES:
            self._unchecked_bytes = 0
            if sum(stored.size_bytes for stored in self._stored.values()) > self._max_bytes:
                raise self._too_large()

    def _too_large(self) -> SojournError:
        return SojournError(f"The task has outgrown the {format_size(self._max_bytes)} of memory available to it.")
