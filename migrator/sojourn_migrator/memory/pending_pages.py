"""What one address space is still to get from the store, as its process maps, unmaps and forks. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.memory import userfaultfd
from sojourn_migrator.memory.userfaultfd import Message

MOST_PARTS = 64


class Part(NamedTuple):
    address: int
    offset: int  # in the store
    length: int


class PendingPages:
    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._ranges: dict[int, Ranges] = defaultdict(Ranges)  # by how far they are from their place in the store
        self._add(parts)

    @classmethod
    def of(cls, held: Ranges) -> "PendingPages":
        """Of a process that has just been restored."""
        debt = cls()
        debt._ranges.update({0: held.copy()} if held else {})
        return debt

    def __bool__(self) -> bool:
        return bool(self._ranges)

    @property
    def size_bytes(self) -> int:
        return sum(ranges.size_bytes for ranges in self._ranges.values())

    def within(self, start: int, end: int, most: int | None = None) -> list[Part]:
        return sorted(
            Part(low, low + shift, high - low)
            for shift, ranges in self._ranges.items()
            for low, high in ranges.within(start, end, most)
        )[:most]

    def next_parts(self, start: int, most_bytes: int) -> list[Part]:
        """From that address on, or else from the beginning."""
        parts = []
        for part in self.within(start, 1 << 64, MOST_PARTS) or self.within(0, start, MOST_PARTS):
            if most_bytes > 0:
                parts.append(part._replace(length=min(part.length, most_bytes)))
                most_bytes -= part.length
        return parts

    def remove(self, start: int, end: int) -> None:
        for shift, ranges in list(self._ranges.items()):
            ranges.remove(start, end)
            if not ranges:
                del self._ranges[shift]

    def follow(self, events: Sequence[Message]) -> list[tuple[int, "PendingPages"]]:
        """Of calls that were all under way at once. Returns the descriptor and debt of each child.

        Their order tells nothing, since the kernel reports a call only after it has let the next one in. But none can
        have used what another made, while it may well have reused an address that another gave up.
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

    def _add(self, parts: Iterable[Part]) -> None:
        for address, offset, length in parts:
            self._ranges[offset - address].add(address, address + length)
