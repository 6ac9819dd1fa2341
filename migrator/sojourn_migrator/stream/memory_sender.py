"""Sends the private memory of a task's large processes to the destination's page store. Every call blocks."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from mmap import PAGESIZE

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn_migrator.linux.ranges import EVERYWHERE, Range, Ranges, split_aligned
from sojourn_migrator.memory import layout, remote_read
from sojourn_migrator.memory.dirty_tracking import DirtyTracker, HashTracker, PinnedPagesError, WriteProtectTracker
from sojourn_migrator.stream.pieces import (
    CHUNK_BYTES,
    MAX_PIECES,
    Chunk,
    Chunks,
    Cleared,
    Digest,
    HugeRange,
    LazyData,
    Piece,
)

_ZEROS = bytes(PAGESIZE)
# A smaller process that is tracked by hashes is also sent while CRIU dumps it. That saves more time than hashing the
# process a second time costs.
_MAX_HASHED_TWICE_BYTES = 64 << 20
_EMPTY = memoryview(b"")


@dataclass
class _Process:
    tracker: DirtyTracker
    pidfd: int
    huge: Ranges  # The huge pages before tracking began. A write to a write-protected huge page splits it.
    present: Ranges = field(default_factory=Ranges)


class MemorySender:
    """Keeps the destination's page store equal to the memory of the tracked processes, by sending what is dirty."""

    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}  # The key is the PID that the task sees.
        self._cleared: list[Piece] = []
        self._buffer = bytearray(CHUNK_BYTES)
        self._lock, self._closed = threading.Lock(), False

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(self._processes)

    @property
    def dirty_bytes(self) -> int:
        return sum(process.tracker.dirty.size_bytes for process in self._processes.values())

    @property
    def hashed_bytes(self) -> int:
        """Return the size of the memory that is tracked by hashes, all of which is read again during the freeze."""
        return sum(one.present.size_bytes for one in self._processes.values() if isinstance(one.tracker, HashTracker))

    def track(self, pid: int, tracker: DirtyTracker) -> None:
        """Start to track a process, unless it has ended."""
        try:
            huge = layout.huge(tracker.host_pid, layout.areas(tracker.host_pid))
            self._processes[pid] = _Process(tracker, os.pidfd_open(tracker.host_pid), huge)
        except (FileNotFoundError, ProcessLookupError):
            tracker.close()

    def drop_exited_or_execed(self) -> None:
        """Stop tracking the write-protected processes that have exited or executed another program."""
        with self._lock:
            for pid, process in list(self._processes.items()):
                if isinstance(process.tracker, WriteProtectTracker) and process.tracker.has_exited_or_execed:
                    self._forget(pid)

    def has_unregistered_areas(self) -> bool:
        with self._lock:
            for tracker in self._write_protect_trackers():
                with suppress(FileNotFoundError, ProcessLookupError):
                    if tracker.unregistered():
                        return True
        return False

    def register_new_areas(self) -> None:
        with self._lock:
            for tracker in self._write_protect_trackers():
                with suppress(FileNotFoundError, ProcessLookupError):
                    tracker.register_new_areas()

    def scan(self) -> None:
        """Find the dirty pages of a task that is running."""
        with self._lock:
            for pid in self.pids:
                self._scan_running(pid, None)

    def changes(self, *, whole: bool = False) -> Chunks:
        """Yield the changes that the last scan found.

        Memory that cannot be read stays dirty for the next round, or is an error if `whole` is set.
        """
        cleared, self._cleared = self._cleared, []
        yield from no_payload(cleared)
        for pid, process in list(self._processes.items()):
            tracker = process.tracker
            dirty, tracker.dirty = tracker.dirty, Ranges()
            for batch in remote_read.batches(split_aligned(dirty, CHUNK_BYTES), CHUNK_BYTES):
                read_ranges = remote_read.read_into(tracker.host_pid, batch, memoryview(self._buffer))
                tracker.dirty.update(set(batch).difference(read_ranges))
                if whole and tracker.dirty:
                    raise SojournError(f"The memory of process {pid} could not be read at {min(tracker.dirty)[0]:#x}.")
                if read_ranges:
                    yield self._pack(pid, tracker, read_ranges)

    def changes_while_stopped(
        self, lazy_areas: Mapping[int, Ranges], host_pids: Mapping[int, int], *, last: bool
    ) -> Chunks:
        """Yield the changes of a task that CRIU has stopped, within the areas that are hidden from CRIU.

        Unless this is the `last` round, CRIU is still working in the task, and may change its memory.
        """
        with self._lock:
            if self._closed:
                raise SojournError("The move was given up.")
            for pid, process in list(self._processes.items()):
                if pid not in lazy_areas or host_pids.get(pid) != process.tracker.host_pid:
                    self._forget(pid)
            for pid in (lazy_areas.keys() & host_pids.keys()) - self._processes.keys():
                self.track(pid, HashTracker(host_pids[pid]))
            if last and lazy_areas.keys() != self._processes.keys():
                raise SojournError("One of the task's processes was killed during the freeze.")
            for pid, process in list(self._processes.items()):
                if last:
                    self._scan(pid, lazy_areas[pid], running=False)
                elif (
                    isinstance(process.tracker, WriteProtectTracker)
                    or layout.sizes(process.tracker.host_pid).get("RssAnon", 0) < _MAX_HASHED_TWICE_BYTES
                ):
                    self._scan_running(pid, lazy_areas[pid])
        yield from self.changes(whole=last)
        for pid, process in self._processes.items() if last else ():
            yield from no_payload(HugeRange(pid, start, end - start) for start, end in process.huge & lazy_areas[pid])

    def audit(self, lazy_areas: Mapping[int, Ranges], host_pids: Mapping[int, int]) -> Chunks:
        """Yield a digest of all memory in these areas, for the destination to compare. This uses no tracker."""
        buffer = memoryview(self._buffer)
        for pid, areas in lazy_areas.items():
            present = layout.present(host_pids[pid], areas)
            for batch in remote_read.batches(split_aligned(present, CHUNK_BYTES), CHUNK_BYTES):
                at, pieces = 0, list[Piece]()
                for start, end in remote_read.read_into(host_pids[pid], batch, buffer):
                    digest = xxh3_64_intdigest(buffer[at : (at := at + end - start)])
                    pieces.append(Digest(pid, start, end - start, digest))
                yield from no_payload(pieces)

    def close(self) -> None:
        """Stop tracking, and collapse the huge pages that tracking split, in case the task stays on this host."""
        with self._lock:
            processes, self._processes, self._closed = self._processes.values(), {}, True
            for process in processes:
                process.tracker.close()
            for process in processes:
                layout.collapse_huge_pages(process.pidfd, process.huge)
                os.close(process.pidfd)

    def _write_protect_trackers(self) -> list[WriteProtectTracker]:
        return [one.tracker for one in self._processes.values() if isinstance(one.tracker, WriteProtectTracker)]

    def _scan_running(self, pid: int, areas: Ranges | None) -> None:
        """Scan a process that may change or end meanwhile. Switch to hashes if it has pinned pages."""
        process = self._processes[pid]
        try:
            self._scan(pid, layout.areas(process.tracker.host_pid) if areas is None else areas, running=True)
        except PinnedPagesError:
            process.tracker.close()
            process.tracker = HashTracker(process.tracker.host_pid)
            process.tracker.dirty = Ranges(process.present)
        except (FileNotFoundError, ProcessLookupError):
            self._forget(pid)

    def _scan(self, pid: int, areas: Ranges, *, running: bool) -> None:
        process = self._processes[pid]
        present = process.tracker.scan(areas, running=running)
        self._cleared += [Cleared(pid, start, end - start) for start, end in process.present - present]
        process.present = present

    def _forget(self, pid: int) -> None:
        process = self._processes.pop(pid)
        self._cleared.append(Cleared(pid, *EVERYWHERE))
        with suppress(OSError):
            process.tracker.close()
        os.close(process.pidfd)

    def _pack(self, pid: int, tracker: DirtyTracker, read_ranges: list[Range]) -> Chunk:
        view, at = memoryview(self._buffer), 0
        for start, end in read_ranges:
            tracker.record_sent(start, view[at : (at := at + end - start)])
        return without_zeros(pid, read_ranges, self._buffer)


def without_zeros(pid: int, read_ranges: list[Range], buffer: bytearray) -> Chunk:
    """Return a chunk for the ranges that are in the buffer. Pages of zeros are described, but not sent."""
    view, pieces, at, kept = memoryview(buffer), list[Piece](), 0, 0
    for start, end in read_ranges:
        data, zeros = view[at : at + end - start], Ranges()
        if 0 in (first_words := data.cast("Q")[:: PAGESIZE // 8].tolist()):
            for offset in (index * PAGESIZE for index, word in enumerate(first_words) if not word):
                if buffer.startswith(_ZEROS, at + offset):
                    zeros.add(offset, offset + PAGESIZE)
        pieces += [Cleared(pid, start + low, high - low) for low, high in zeros]
        for low, high in Ranges([(0, len(data))]) - zeros if zeros else [(0, len(data))]:
            if kept != at + low:
                view[kept : kept + high - low] = data[low:high]
            pieces.append(LazyData(pid, start + low, high - low))
            kept += high - low
        at += end - start
    return tuple(pieces), view[:kept]


def no_payload(pieces: Iterable[Piece]) -> Chunks:
    rest = tuple(pieces)
    for at in range(0, len(rest), MAX_PIECES):
        yield rest[at : at + MAX_PIECES], _EMPTY
