"""Tracks the lazy pages that an address space still lacks, as its process remaps, unmaps and forks.

This module does no I/O.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import userfaultfd
from sojourn_migrator.memory.userfaultfd import UffdEvent

MAX_PARTS = 64


class PageRun(NamedTuple):
    """A run of pages to load: where it belongs in the address space, and where it is in the page store."""

    address: int
    offset: int  # The position in the page store.
    length: int


class PendingPages:
    """The pages that one address space has still to get from the page store."""

    def __init__(self, parts: Iterable[PageRun] = ()) -> None:
        # The pending addresses, grouped by the difference between their offset in the store and their address.
        self._ranges: dict[int, Ranges] = defaultdict(Ranges)
        self._add(parts)

    @classmethod
    def of(cls, stored: Ranges) -> "PendingPages":
        """Return the pending pages of a process that has just been restored, given what the store holds for it."""
        pending = cls()
        pending._ranges.update({0: stored.copy()} if stored else {})
        return pending

    def __bool__(self) -> bool:
        return bool(self._ranges)

    @property
    def size_bytes(self) -> int:
        return sum(ranges.size_bytes for ranges in self._ranges.values())

    def within(self, start: int, end: int, limit: int | None = None) -> list[PageRun]:
        return sorted(
            PageRun(low, low + shift, high - low)
            for shift, ranges in self._ranges.items()
            for low, high in ranges.within(start, end, limit)
        )[:limit]

    def next_parts(self, start: int, max_bytes: int) -> list[PageRun]:
        """Return the next parts to load: those from `start` on, or from the lowest address if there are none."""
        parts = []
        for part in self.within(start, 1 << 64, MAX_PARTS) or self.within(0, start, MAX_PARTS):
            if max_bytes > 0:
                parts.append(part._replace(length=min(part.length, max_bytes)))
                max_bytes -= part.length
        return parts

    def remove(self, start: int, end: int) -> None:
        for shift, ranges in list(self._ranges.items()):
            ranges.remove(start, end)
            if not ranges:
                del self._ranges[shift]

    def apply_events(self, events: Sequence[UffdEvent]) -> list[tuple[int, "PendingPages"]]:
        """Apply the events of calls that were all under way at once. Return each child's userfaultfd and pages.

        The order of the events means nothing, because the kernel reports a call only after it has let the next one
        start. However, no call can have used a mapping that another created, whereas it may have reused an address that
        another released.
        """
        remaps = [event[1:] for event in events if event.kind == userfaultfd.REMAP]
        moved = [
            part._replace(address=part.address - old + new)
            for old, new, length in remaps
            for part in self.within(old, old + length)
        ]
        for old, new, length in remaps:
            self.remove(old, old + length)
            self.remove(new, new + length)
        for event in events:
            if event.kind in (userfaultfd.REMOVE, userfaultfd.UNMAP):
                self.remove(event.first, event.second)
        forks = [event.first & 0xFFFFFFFF for event in events if event.kind == userfaultfd.FORK]
        children = [(fd, PendingPages(self.within(0, 1 << 64))) for fd in forks]
        self._add(moved)
        return children

    def _add(self, parts: Iterable[PageRun]) -> None:
        for address, offset, length in parts:
            self._ranges[offset - address].add(address, address + length)
