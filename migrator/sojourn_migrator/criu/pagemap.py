"""Reads and rewrites CRIU's pagemap images, which list a process's memory in the order of its stored pages."""

import re
from dataclasses import dataclass
from itertools import islice
from mmap import PAGESIZE
from typing import Any

from sojourn.errors import SojournError
from sojourn_migrator.criu import image
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.linux.ranges import Range, Ranges

_PRESENT = 0x4


@dataclass(frozen=True)
class Span:
    """One entry of a pagemap: a run of consecutive pages."""

    address: int
    length: int
    # Whether the pages are in CRIU's pages file. A lazy dump leaves private anonymous memory in the process.
    stored: bool

    def outside(self, ranges: Ranges) -> list[Range]:
        """Return the parts of this span that are not in `ranges`."""
        whole = self.address, self.address + self.length
        return list(Ranges([whole]) - Ranges(inside)) if (inside := ranges.within(*whole)) else [whole]


def pid_of(image_name: str) -> int | None:
    match = re.fullmatch(r"pagemap-([0-9]+)\.img", image_name)
    return int(match[1]) if match else None


class Pagemap:
    """The parsed pagemap image of one process."""

    def __init__(self, criu: CriuInstallation, data: bytes) -> None:
        formats = criu.module("images.pagemap_pb2")
        self._data, records = data, image.records(data)
        self._entries: list[Any] = []
        try:
            (self._head,) = islice(records, 1)
            self.pages_name = f"pages-{formats.pagemap_head.FromString(self._head).pages_id}.img"
            # Stop at the first bad entry, because a hole in the file reads as millions of empty entries.
            for entry in map(formats.pagemap_entry.FromString, records):
                if not entry.IsInitialized():
                    raise ValueError("an entry lacks a field")
                self._entries.append(entry)
        except Exception as error:  # The errors of protobuf share no narrower base class.
            raise SojournError(f"A pagemap image is damaged: {error}.") from None

    def spans(self) -> list[Span]:
        return [
            Span(entry.vaddr, (entry.nr_pages or entry.compat_nr_pages) * PAGESIZE, bool(entry.flags & _PRESENT))
            for entry in self._entries
        ]

    def without(self, ranges: Ranges) -> bytes | None:
        """Return the image without the pages in `ranges`, or None if it lists none of those pages."""
        spans = self.spans() if ranges else []
        if not any(ranges.within(span.address, span.address + span.length, 1) for span in spans):
            return None
        entry = type(self._entries[0])
        rest = (
            entry(vaddr=start, compat_nr_pages=0, nr_pages=(end - start) // PAGESIZE, flags=_PRESENT)
            for span in spans
            for start, end in span.outside(ranges)
        )
        return image.with_records(self._data, (self._head, *(one.SerializeToString() for one in rest)))

    def with_all_stored(self) -> bytes:
        """Return the image as it would be if CRIU had written every page to its pages file."""
        for entry in self._entries:
            entry.flags = _PRESENT
        return image.with_records(self._data, (self._head, *(entry.SerializeToString() for entry in self._entries)))
