"""CRIU's pagemap images, which say what memory a process has and in which order its pages are stored."""

import re
from dataclasses import dataclass
from mmap import PAGESIZE
from typing import Any

from sojourn.errors import SojournError
from sojourn_migrator.criu import image
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux.ranges import Range, Ranges

_PRESENT = 0x4


@dataclass(frozen=True)
class Span:
    address: int
    length: int
    stored: bool  # in CRIU's own pages file; a lazy dump leaves all plain private memory in the process

    def outside(self, ranges: Ranges) -> list[Range]:
        whole = self.address, self.address + self.length
        return list(Ranges([whole]) - Ranges(inside)) if (inside := ranges.within(*whole)) else [whole]


def pid_of(image_name: str) -> int | None:
    match = re.fullmatch(r"pagemap-([0-9]+)\.img", image_name)
    return int(match[1]) if match else None


class Pagemap:
    def __init__(self, build: CriuInstallation, data: bytes) -> None:
        formats = build.module("images.pagemap_pb2")
        self._data = data
        try:
            self._head, *entries = image.records(data)
            self.pages_name = f"pages-{formats.pagemap_head.FromString(self._head).pages_id}.img"
            self._entries: list[Any] = [formats.pagemap_entry.FromString(entry) for entry in entries]
            if not all(entry.IsInitialized() for entry in self._entries):
                raise ValueError("an entry lacks a field")
        except Exception as error:  # protobuf's errors share no narrower base
            raise SojournError(f"A pagemap image is damaged: {error}.") from None

    def spans(self) -> list[Span]:
        return [
            Span(entry.vaddr, (entry.nr_pages or entry.compat_nr_pages) * PAGESIZE, bool(entry.flags & _PRESENT))
            for entry in self._entries
        ]

    def without(self, ranges: Ranges) -> bytes | None:
        """None if it has nothing in them."""
        spans = self.spans() if ranges else []
        if not any(ranges.within(span.address, span.address + span.length, 1) for span in spans):
            return None
        entry = type(self._entries[0])
        rest = (
            entry(vaddr=start, compat_nr_pages=0, nr_pages=(end - start) // PAGESIZE, flags=_PRESENT)
            for span in spans
            for start, end in span.outside(ranges)
        )
        return image.refilled(self._data, (self._head, *(one.SerializeToString() for one in rest)))

    def with_all_stored(self) -> bytes:
        """The image as it would be had CRIU written every page itself."""
        for entry in self._entries:
            entry.flags = _PRESENT
        return image.refilled(self._data, (self._head, *(entry.SerializeToString() for entry in self._entries)))
