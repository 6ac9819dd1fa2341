"""Two ways to find the pages of a running process that have changed since they were sent. Both block."""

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
from sojourn_migrator.linux.ranges import Range, Ranges, split_aligned
from sojourn_migrator.memory import layout, remote_read, userfaultfd

BLOCK_BYTES = 64 << 10
_MAX_SCANS = 64
HASH_THREADS = min(4, len(os.sched_getaffinity(0)))


class DirtyTracker(ABC):
    """Tracks which pages of one process are dirty, which means that they still have to be sent."""

    def __init__(self, host_pid: int) -> None:
        self.host_pid = host_pid
        # A caller removes a range from this set before reading it, and adds back whatever it could not read.
        self.dirty = Ranges()

    @abstractmethod
    def scan(self, areas: Ranges, *, running: bool) -> Ranges:
        """Update `dirty` for these memory areas, and return the pages that exist in them."""

    @abstractmethod
    def record_sent(self, address: int, data: memoryview) -> None:
        """Record the content of memory that is being sent."""

    @abstractmethod
    def close(self) -> None: ...


class HashTracker(DirtyTracker):
    """Finds dirty memory by reading all of it, and comparing each block's hash with that of the block as sent."""

    def __init__(self, host_pid: int) -> None:
        super().__init__(host_pid)
        self._seed = secrets.randbits(64)
        self._sent: dict[Range, int] = {}

    def scan(self, areas: Ranges, *, running: bool) -> Ranges:
        present, sent = layout.present(self.host_pid, areas), self._sent
        known = [block for block in split_aligned(present, BLOCK_BYTES) if block in sent]
        share = -(-len(known) // HASH_THREADS) or 1
        with ThreadPoolExecutor(HASH_THREADS) as threads:
            parts = threads.map(self._unchanged, (known[at : at + share] for at in range(0, len(known), share)))
            self._sent = {block: sent[block] for part in parts for block in part}
        self.dirty = present - Ranges(self._sent)
        return present

    def record_sent(self, address: int, data: memoryview) -> None:
        for start, end in split_aligned([(address, address + len(data))], BLOCK_BYTES):
            self._sent[start, end] = xxh3_64_intdigest(data[start - address : end - address], self._seed)

    def close(self) -> None:
        self._sent = {}

    def _unchanged(self, blocks: Sequence[Range]) -> list[Range]:
        same, buffer = [], memoryview(bytearray(MIB))
        for batch in remote_read.batches(blocks, len(buffer)):
            at = 0
            for start, end in remote_read.read_into(self.host_pid, batch, buffer):
                if xxh3_64_intdigest(buffer[at : (at := at + end - start)], self._seed) == self._sent.get((start, end)):
                    same.append((start, end))
        return same


class PinnedPagesError(Exception):
    """The process may have pinned pages. A device or another process can write to those despite write-protection."""


class WriteProtectTracker(DirtyTracker):
    """Finds dirty pages with the asynchronous write-protection of a userfaultfd.

    A page is clean only if this tracker has registered its mapping, and the page has not been written since it was
    sent.
    """

    def __init__(self, host_pid: int, fd: int) -> None:
        super().__init__(host_pid)
        userfaultfd.enable_write_protect(fd)
        self._fd, self._registered = os.dup(fd), Ranges()

    def scan(self, areas: Ranges, *, running: bool) -> Ranges:
        kinds = layout.supported_categories() & ~layout.HUGE
        scanned = [run for run in layout.scan(self.host_pid, areas, kinds) if not run[2] & layout.GUARD]
        present = Ranges((start, end) for start, end, _ in scanned)
        written = Ranges((start, end) for start, end, kind in scanned if kind & layout.WRITTEN)
        untracked = Ranges((start, end) for start, end, kind in scanned if not kind & layout.WP_ALLOWED)
        self.dirty = (self.dirty & present) | untracked | (present - self._registered)
        # Scanning only the written ranges is quicker, unless there are many of them.
        where = written if len(runs := list(written)) <= _MAX_SCANS else areas & Ranges([(runs[0][0], runs[-1][1])])
        for start, end, _ in layout.scan(self.host_pid, where & self._registered, layout.WRITTEN, protect=True):
            self.dirty.add(start, end)
            present.add(start, end)
        if running and has_pinned_pages(self.host_pid):
            raise PinnedPagesError
        return present

    def unregistered(self) -> Ranges:
        """Return the memory areas that this tracker has not registered, or that have lost their registration."""
        areas = layout.areas(self.host_pid)
        return layout.unregistered(self.host_pid, areas) | (areas - self._registered)

    def register_new_areas(self) -> None:
        """Register the areas that are not tracked yet. The process should be frozen meanwhile.

        A mapping that grew during this call would be split, and the process could then not remap it as a whole.
        """
        for start, end in self.unregistered():
            # One mapping, such as the vDSO's for random numbers, can fail the whole range. Then try each mapping.
            if not self._register(start, end):
                for low, high in layout.mappings(self.host_pid):
                    if start <= low < end:
                        self._register(low, min(high, end))

    @property
    def has_exited_or_execed(self) -> bool:
        """Return whether the process has exited or executed another program."""
        return userfaultfd.probe(self._fd) == errno.ESRCH

    def _register(self, start: int, end: int) -> bool:
        self._registered.remove(start, end)
        try:
            userfaultfd.register_write_protect(self._fd, start, end)
        except OSError:
            return False
        self._registered.add(start, end)
        return True

    def record_sent(self, address: int, data: memoryview) -> None:
        """Do nothing, because the kernel records which pages are written."""

    def close(self) -> None:
        os.close(self._fd)


def has_pinned_pages(pid: int) -> bool:
    """Return whether the process has pinned pages, or may get some for an asynchronous or direct read.

    Such reads write through the pin and not through the mapping. FUSE may turn any read into a direct one.
    """
    if layout.sizes(pid).get("VmPin") or " /[aio]" in read(f"/proc/{pid}/maps"):
        return True
    fuse = re.findall(r"^(\d+) .* - fuse", read(f"/proc/{pid}/mountinfo"), re.MULTILINE)
    for fd in os.listdir(f"/proc/{pid}/fdinfo"):
        match = re.search(r"flags:\t(\d+)\nmnt_id:\t(\d+)", read(f"/proc/{pid}/fdinfo/{fd}"))
        if match and int(match[1], 8) & 3 != os.O_WRONLY and (int(match[1], 8) & os.O_DIRECT or match[2] in fuse):
            return True
    return False
