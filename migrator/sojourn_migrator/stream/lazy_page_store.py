"""The page store holds the memory of large processes on the destination, until the page loader copies it in.

A shared memory object needs no loading, because its pages go straight into the memfd that the task will map.
"""

import os
import threading
from collections import defaultdict
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.system.cgroups import Cgroup
from sojourn.text import MIB, format_size
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import EVERYWHERE, Ranges, split_aligned
from sojourn_migrator.memory.shared_memory_worker import Worker
from sojourn_migrator.messages.keeper import HUGE_SUFFIX, STORED_SUFFIX
from sojourn_migrator.stream.criu_page_files import OneOpenFile, pwrite_all
from sojourn_migrator.stream.pieces import CHUNK_BYTES, SHARED_OBJECT, Cleared, Digest, HugeRange, LazyData, Reservation

_CHECK_INTERVAL_BYTES = 32 * MIB


class LazyPageStore:
    """Writes arriving lazy pages into one sparse file for each process, with a page's address as its offset."""

    def __init__(self, folder: Path, max_bytes: float) -> None:
        self._folder, self._max_bytes, self._unchecked_bytes = folder, max_bytes, 0
        self._stored: dict[int, Ranges] = defaultdict(Ranges)
        self._huge: dict[int, Ranges] = defaultdict(Ranges)
        self._audited: dict[int, Ranges] = defaultdict(Ranges)
        self._file = OneOpenFile(self._open)
        self._shared: dict[int, tuple[int, Cgroup]] = {}  # each object's memfd, and the cgroup that pays for it
        self._allocator: Worker | None = None
        self._lock, self._closed = threading.Lock(), False

    def add_shared_object(self, inode: int, fd: int, cgroup: Cgroup) -> None:
        """Accept pages for an object from now on. Unlike the other methods, this may be called from any thread."""
        with self._lock:
            if not self._closed and SHARED_OBJECT + inode not in self._shared:
                self._shared[SHARED_OBJECT + inode] = os.dup(fd), cgroup

    def take(self, piece: LazyData | Cleared | HugeRange | Digest | Reservation, data: memoryview) -> None:
        start, end, stored = piece.address, piece.address + piece.length, self._stored[piece.pid]
        if end > EVERYWHERE[1]:
            raise SojournError(f"The page stream holds memory at {start:#x}, which no process has.")
        if isinstance(piece, LazyData):
            if piece.pid in self._shared:
                self._allocate(piece.pid, Ranges([(start, end)]) - Ranges(stored.within(start, end)))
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
            if stored and pid < SHARED_OBJECT:
                (self._folder / f"{pid}{STORED_SUFFIX}").write_bytes(stored.dump())
                (self._folder / f"{pid}{HUGE_SUFFIX}").write_bytes(self._huge[pid].dump())

    def close(self) -> None:
        self._file.close()
        if self._allocator:
            self._allocator.close()
        with self._lock:
            self._allocator, self._closed = None, True
            while self._shared:
                os.close(self._shared.popitem()[1][0])

    def _open(self, pid: int) -> int:
        if pid < SHARED_OBJECT:
            return os.open(self._folder / str(pid), os.O_RDWR | os.O_CREAT, 0o600)
        if pid not in self._shared:
            raise SojournError("The page stream holds shared memory that was not announced.")
        return os.dup(self._shared[pid][0])

    def _allocate(self, pid: int, ranges: Ranges) -> None:
        """Have these pages of an object allocated in the task's cgroup, so that they count as the task's memory."""
        fd, cgroup = self._shared[pid]
        if self._allocator is None:
            self._allocator = Worker()
            self._allocator.await_start()  # Its own memory stays with the migrator.
            cgroup.write("cgroup.procs", self._allocator.pid, "memory")
        for start, end in ranges:
            self._allocator.allocate(fd, start, end)

    def _check_size(self, more_bytes: int) -> None:
        """Check now and then that the store is within its limit, because a task can grow while it is copied."""
        self._unchecked_bytes += more_bytes
        if self._unchecked_bytes > _CHECK_INTERVAL_BYTES:
            self._unchecked_bytes = 0
            if sum(stored.size_bytes for stored in self._stored.values()) > self._max_bytes:
                raise self._too_large()

    def _too_large(self) -> SojournError:
        return SojournError(f"The task has outgrown the {format_size(self._max_bytes)} of memory available to it.")
