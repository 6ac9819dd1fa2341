"""Keeps the store at the far end the same as the private memory of a task's large processes. It blocks."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from mmap import PAGESIZE

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn_migrator.linux.ranges import EVERYWHERE, Range, Ranges, cut
from sojourn_migrator.memory import layout, reading
from sojourn_migrator.memory.dirty_tracking import HashTracker, Pinned, Tracker, WriteProtectTracker
from sojourn_migrator.stream.pieces import CHUNK_BYTES, MAX_PIECES, Audited, Chunks, Cleared, Huge, Mirrored, Piece

_ZEROS = bytes(PAGESIZE)
_TWICE_BYTES = 64 << 20  # below which hashing again costs less than sending beside the dump saves
_NOTHING = memoryview(b"")


@dataclass
class _Process:
    tracker: Tracker
    pidfd: int
    huge: Ranges  # before any was split for being written while it was watched
    present: Ranges = field(default_factory=Ranges)


class MemorySender:
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}  # by the PID that the task sees
        self._clearances: list[Piece] = []
        self._buffer = bytearray(CHUNK_BYTES)
        self._turn, self._closed = threading.Lock(), False

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(self._processes)

    @property
    def owed_bytes(self) -> int:
        return sum(process.tracker.owed.size_bytes for process in self._processes.values())

    @property
    def hashed_bytes(self) -> int:
        return sum(one.present.size_bytes for one in self._processes.values() if isinstance(one.tracker, HashTracker))

    def follow(self, pid: int, tracker: Tracker) -> None:
        try:
            huge = layout.huge(tracker.host_pid, layout.areas(tracker.host_pid))
            self._processes[pid] = _Process(tracker, os.pidfd_open(tracker.host_pid), huge)
        except (FileNotFoundError, ProcessLookupError):
            tracker.close()

    def drop_departed(self) -> None:
        with self._turn:
            for pid, process in list(self._processes.items()):
                if isinstance(process.tracker, WriteProtectTracker) and process.tracker.has_departed:
                    self._forget(pid)

    def has_unwatched(self) -> bool:
        with self._turn:
            for tracker in self._protections():
                with suppress(FileNotFoundError, ProcessLookupError):
                    if tracker.unwatched():
                        return True
        return False

    def watch(self) -> None:
        with self._turn:
            for tracker in self._protections():
                with suppress(FileNotFoundError, ProcessLookupError):
                    tracker.watch()

    def look(self) -> None:
        """At a task that runs."""
        with self._turn:
            for pid in self.pids:
                self._glance(pid, None)

    def changes(self, *, whole: bool = False) -> Chunks:
        """What the last look has found. Unless it must be `whole`, what cannot be read is left for the next."""
        clearances, self._clearances = self._clearances, []
        yield from _bare(clearances)
        for pid, process in list(self._processes.items()):
            tracker = process.tracker
            owed, tracker.owed = tracker.owed, Ranges()
            for batch in reading.batches(cut(owed, CHUNK_BYTES), CHUNK_BYTES):
                found = reading.gather(tracker.host_pid, batch, memoryview(self._buffer))
                tracker.owed.update(set(batch).difference(found))
                if whole and tracker.owed:
                    raise SojournError(f"The memory of process {pid} could not be read at {min(tracker.owed)[0]:#x}.")
                if found:
                    yield self._packed(pid, tracker, found)

    def stopped(self, hidden: Mapping[int, Ranges], host_pids: Mapping[int, int], *, last: bool) -> Chunks:
        """Of the areas that CRIU has been kept from. Before the `last` round CRIU is still at work in the task."""
        with self._turn:
            if self._closed:
                raise SojournError("The move was given up.")
            for pid, process in list(self._processes.items()):
                if pid not in hidden or host_pids.get(pid) != process.tracker.host_pid:
                    self._forget(pid)
            for pid in (hidden.keys() & host_pids.keys()) - self._processes.keys():
                self.follow(pid, HashTracker(host_pids[pid]))
            if last and hidden.keys() != self._processes.keys():
                raise SojournError("One of its processes was killed in the freeze.")
            for pid, process in list(self._processes.items()):
                if last:
                    self._look(pid, hidden[pid], running=False)
                elif (
                    isinstance(process.tracker, WriteProtectTracker)
                    or layout.sizes(process.tracker.host_pid).get("RssAnon", 0) < _TWICE_BYTES
                ):
                    self._glance(pid, hidden[pid])
        yield from self.changes(whole=last)
        for pid, process in self._processes.items() if last else ():
            yield from _bare([Huge(pid, start, end - start) for start, end in process.huge & hidden[pid]])

    def audit(self, hidden: Mapping[int, Ranges], host_pids: Mapping[int, int]) -> Chunks:
        """It relies on nothing that the trackers know."""
        buffer = memoryview(self._buffer)
        for pid, areas in hidden.items():
            for batch in reading.batches(cut(layout.present(host_pids[pid], areas), CHUNK_BYTES), CHUNK_BYTES):
                at, pieces = 0, list[Piece]()
                for start, end in reading.gather(host_pids[pid], batch, buffer):
                    digest = xxh3_64_intdigest(buffer[at : (at := at + end - start)])
                    pieces.append(Audited(pid, start, end - start, digest))
                yield from _bare(pieces)

    def close(self) -> None:
        """Leaves a task that goes on here as it was found."""
        with self._turn:
            processes, self._processes, self._closed = self._processes.values(), {}, True
            for process in processes:
                process.tracker.close()
            for process in processes:
                layout.make_huge(process.pidfd, process.huge)
                os.close(process.pidfd)

    def _protections(self) -> list[WriteProtectTracker]:
        return [one.tracker for one in self._processes.values() if isinstance(one.tracker, WriteProtectTracker)]

    def _glance(self, pid: int, areas: Ranges | None) -> None:
        """At a process that may change or end meanwhile."""
        process = self._processes[pid]
        try:
            self._look(pid, layout.areas(process.tracker.host_pid) if areas is None else areas, running=True)
        except Pinned:
            process.tracker.close()
            process.tracker = HashTracker(process.tracker.host_pid)
            process.tracker.owed = Ranges(process.present)
        except (FileNotFoundError, ProcessLookupError):
            self._forget(pid)

    def _look(self, pid: int, areas: Ranges, *, running: bool) -> None:
        process = self._processes[pid]
        present = process.tracker.look(areas, running=running)
        self._clearances += [Cleared(pid, start, end - start) for start, end in process.present - present]
        process.present = present

    def _forget(self, pid: int) -> None:
        process = self._processes.pop(pid)
        self._clearances.append(Cleared(pid, *EVERYWHERE))
        with suppress(OSError):
            process.tracker.close()
        os.close(process.pidfd)

    def _packed(self, pid: int, tracker: Tracker, found: list[Range]) -> tuple[tuple[Piece, ...], memoryview]:
        """Pages of zeros are left out."""
        view, pieces, at, kept = memoryview(self._buffer), list[Piece](), 0, 0
        for start, end in found:
            data, zeros = view[at : at + end - start], Ranges()
            tracker.note(start, data)
            if 0 in (firsts := data.cast("Q")[:: PAGESIZE // 8].tolist()):
                for offset in (index * PAGESIZE for index, word in enumerate(firsts) if not word):
                    if self._buffer.startswith(_ZEROS, at + offset):
                        zeros.add(offset, offset + PAGESIZE)
            pieces += [Cleared(pid, start + low, high - low) for low, high in zeros]
            for low, high in Ranges([(0, len(data))]) - zeros if zeros else [(0, len(data))]:
                if kept != at + low:
                    view[kept : kept + high - low] = data[low:high]
                pieces.append(Mirrored(pid, start + low, high - low))
                kept += high - low
            at += end - start
        return tuple(pieces), view[:kept]


def _bare(pieces: Iterable[Piece]) -> Chunks:
    rest = tuple(pieces)
    for at in range(0, len(rest), MAX_PIECES):
        yield rest[at : at + MAX_PIECES], _NOTHING
