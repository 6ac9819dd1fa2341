"""Two ways to know which pages of a running process differ from what has been sent of them. Both block."""

import errno
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_64_intdigest

from sojourn.system.procfs import read
from sojourn.text import MIB
from sojourn_migrator.linux.ranges import Range, Ranges, cut
from sojourn_migrator.memory import layout, reading, userfaultfd

BLOCK_BYTES = 64 << 10
_FEW = 64
_HASHERS = min(4, len(os.sched_getaffinity(0)))


class Tracker(ABC):
    def __init__(self, host_pid: int) -> None:
        self.host_pid = host_pid
        self.owed = Ranges()  # whoever takes a part out reads it after that, and puts back what could not be read

    @abstractmethod
    def look(self, areas: Ranges, *, running: bool) -> Ranges:
        """Brings `owed` up to date, and returns the pages that exist."""

    @abstractmethod
    def note(self, address: int, data: memoryview) -> None:
        """Of what is being sent."""

    @abstractmethod
    def close(self) -> None: ...


class HashTracker(Tracker):
    def __init__(self, host_pid: int) -> None:
        super().__init__(host_pid)
        self._seed = secrets.randbits(64)
        self._sent: dict[Range, int] = {}

    def look(self, areas: Ranges, *, running: bool) -> Ranges:
        present, sent = layout.present(self.host_pid, areas), self._sent
        known = [block for block in cut(present, BLOCK_BYTES) if block in sent]
        share = -(-len(known) // _HASHERS) or 1
        with ThreadPoolExecutor(_HASHERS) as threads:
            parts = threads.map(self._unchanged, (known[at : at + share] for at in range(0, len(known), share)))
            self._sent = {block: sent[block] for part in parts for block in part}
        self.owed = present - Ranges(self._sent)
        return present

    def note(self, address: int, data: memoryview) -> None:
        for start, end in cut([(address, address + len(data))], BLOCK_BYTES):
            self._sent[start, end] = xxh3_64_intdigest(data[start - address : end - address], self._seed)

    def close(self) -> None:
        self._sent = {}

    def _unchanged(self, blocks: Sequence[Range]) -> list[Range]:
        same, buffer = [], memoryview(bytearray(MIB))
        for batch in reading.batches(blocks, len(buffer)):
            at = 0
            for start, end in reading.gather(self.host_pid, batch, buffer):
                if xxh3_64_intdigest(buffer[at : (at := at + end - start)], self._seed) == self._sent.get((start, end)):
                    same.append((start, end))
        return same


class Pinned(Exception):
    """A device or another process may be writing to its pages, which their protection does not show."""


class WriteProtectTracker(Tracker):
    """A page is as it was sent only if it is watched, by this tracker, and has not been written since."""

    def __init__(self, host_pid: int, fd: int) -> None:
        super().__init__(host_pid)
        userfaultfd.begin_watching(fd)
        self._fd, self._trusted = os.dup(fd), Ranges()

    def look(self, areas: Ranges, *, running: bool) -> Ranges:
        kinds = layout.known_kinds() & ~layout.HUGE
        found = [run for run in layout.scan(self.host_pid, areas, kinds) if not run[2] & layout.GUARD]
        present = Ranges((start, end) for start, end, _ in found)
        written = Ranges((start, end) for start, end, kind in found if kind & layout.WRITTEN)
        unwatched = Ranges((start, end) for start, end, kind in found if not kind & layout.WATCHED)
        self.owed = (self.owed & present) | unwatched | (present - self._trusted)
        # It is quicker to go over only what was found, unless that is scattered.
        where = written if len(runs := list(written)) <= _FEW else areas & Ranges([(runs[0][0], runs[-1][1])])
        for start, end, _ in layout.scan(self.host_pid, where & self._trusted, layout.WRITTEN, protect=True):
            self.owed.add(start, end)
            present.add(start, end)
        if running and has_pinned_pages(self.host_pid):
            raise Pinned
        return present

    def unwatched(self) -> Ranges:
        areas = layout.areas(self.host_pid)
        return layout.unwatched(self.host_pid, areas) | (areas - self._trusted)

    def watch(self) -> None:
        """Best while it is held. A mapping that grew just now would be split, and could then not be remapped whole."""
        for start, end in self.unwatched():
            if not self._watch(start, end):  # for one mapping among them, such as the vDSO's for random numbers
                for low, high in layout.mappings(self.host_pid):
                    if start <= low < end:
                        self._watch(low, min(high, end))

    @property
    def has_departed(self) -> bool:
        """It has ended, or become another program."""
        return userfaultfd.probe(self._fd) == errno.ESRCH

    def _watch(self, start: int, end: int) -> bool:
        self._trusted.remove(start, end)
        try:
            userfaultfd.watch(self._fd, start, end)
        except OSError:
            return False
        self._trusted.add(start, end)
        return True

    def note(self, address: int, data: memoryview) -> None:
        """The kernel keeps these accounts."""

    def close(self) -> None:
        os.close(self._fd)


def has_pinned_pages(pid: int) -> bool:
    """Asynchronous and direct reads, which FUSE may make of any, write through a pin and not through the mapping."""
    if layout.sizes(pid).get("VmPin") or " /[aio]" in read(f"/proc/{pid}/maps"):
        return True
    fuse = re.findall(r"^(\d+) .* - fuse", read(f"/proc/{pid}/mountinfo"), re.MULTILINE)
    for fd in os.listdir(f"/proc/{pid}/fdinfo"):
        found = re.search(r"flags:\t(\d+)\nmnt_id:\t(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"))
        if found and int(found[1], 8) & 3 != os.O_WRONLY and (int(found[1], 8) & os.O_DIRECT or found[2] in fuse):
            return True
    return False
