"""Writes arriving pages into CRIU's own pages files, each page at the offset that its process's pagemap gives."""

import os
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.text import MIB, format_size
from sojourn_migrator.criu.image_checksums import ImageChecksums
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.criu.pagemap import Pagemap, pid_of

_RESERVE_FILE = "spare"
# No real pagemap is this large. An entry covers at least one page, and takes under 32 bytes for each page. All those
# pages must fit in the pod's tmpfs, which is as large as this host's memory.
MAX_PAGEMAP_BYTES = 32 * os.sysconf("SC_PHYS_PAGES")


class OneOpenFile:
    """Keeps one process's file open at a time. A task can have more processes than the migrator may open files."""

    def __init__(self, open_for: Callable[[int], int]) -> None:
        self._open_for = open_for
        self._fds: dict[int, int] = {}

    def fd(self, pid: int) -> int:
        if pid not in self._fds:
            self.close()
            self._fds[pid] = self._open_for(pid)
        return self._fds[pid]

    def close(self) -> None:
        if self._fds:
            os.close(self._fds.popitem()[1])


class _Layout:
    """Where each span of one process's memory belongs in its pages file."""

    def __init__(self, images: Path, criu: CriuInstallation, pid: int) -> None:
        self.path = images / f"pagemap-{pid}.img"
        if self.path.stat().st_size > MAX_PAGEMAP_BYTES:
            problem = f"The pagemap of process {pid} is larger than {format_size(MAX_PAGEMAP_BYTES)}"
            raise SojournError(f"{problem}, so it is damaged or lists more memory than the destination has.")
        self.pagemap = Pagemap(criu, self.path.read_bytes())
        self.spans = self.pagemap.spans()
        self.addresses = [span.address for span in self.spans]
        self.offsets = list(accumulate((span.length for span in self.spans), initial=0))
        self.pages_path = images / self.pagemap.pages_name
        self.pages_path.touch(0o600)
        self.stored_bytes = 0


class CriuPageFiles:
    """Builds the pages files that CRIU restores from, for the memory that is not loaded as lazy pages."""

    def __init__(self, images: Path, criu: CriuInstallation) -> None:
        self._images, self._criu = images, criu
        self.checksums = ImageChecksums(images)
        self._reserved_bytes = 0
        self._layouts: dict[int, _Layout] = {}
        self._file = OneOpenFile(lambda pid: os.open(self._layouts[pid].pages_path, os.O_WRONLY))

    def reserve(self, size_bytes: int) -> None:
        """Allocate memory before the freeze, because getting fresh pages costs more than filling them."""
        zeros = memoryview(bytes(MIB))
        with open(self._images / _RESERVE_FILE, "wb", buffering=0) as file:
            for offset in range(0, size_bytes, MIB):
                pwrite_all(file.fileno(), zeros, offset)
        self._reserved_bytes = size_bytes

    def put(self, pid: int, address: int, data: memoryview) -> None:
        layout = self._layout(pid)
        index = bisect_right(layout.addresses, address) - 1
        if index < 0 or address + len(data) > layout.spans[index].address + layout.spans[index].length:
            raise SojournError(f"The page stream holds memory at {address:#x} that process {pid} does not have.")
        pwrite_all(self._file.fd(pid), data, offset := layout.offsets[index] + address - layout.addresses[index])
        self.checksums.record_part(layout.pages_path.name, offset, data)
        layout.stored_bytes += len(data)

    def finish(self) -> None:
        """Prepare the images for an ordinary restore. A missing page is an error, as it would become zeros."""
        self.close()
        (self._images / _RESERVE_FILE).unlink(missing_ok=True)
        self._reserved_bytes = 0
        for pid in filter(None, map(pid_of, os.listdir(self._images))):
            layout = self._layout(pid)
            if (arrived := layout.stored_bytes) != (expected := layout.offsets[-1]):
                raise SojournError(f"{arrived} bytes of the memory of process {pid} arrived, and not {expected}.")
            layout.path.write_bytes(pagemap := layout.pagemap.with_all_stored())
            self.checksums.begin(layout.path.name, len(pagemap))
            self.checksums.record_part(layout.path.name, 0, pagemap)

    def close(self) -> None:
        self._file.close()

    def _layout(self, pid: int) -> _Layout:
        if pid not in self._layouts:
            self.checksums.check(f"pagemap-{pid}.img")
            self._layouts[pid] = layout = _Layout(self._images, self._criu, pid)
            self.checksums.begin(layout.pages_path.name, layout.offsets[-1])
            if self._reserved_bytes and layout.offsets[-1] > self._reserved_bytes / 2:
                os.truncate((self._images / _RESERVE_FILE).rename(layout.pages_path), layout.offsets[-1])
                self._reserved_bytes = 0
            elif self._reserved_bytes > layout.offsets[-1] > MIB:
                # This process is too small to take over the reserve, so only free as much memory as it needs.
                self._reserved_bytes -= layout.offsets[-1]
                os.truncate(self._images / _RESERVE_FILE, self._reserved_bytes)
        return self._layouts[pid]


def pwrite_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written
