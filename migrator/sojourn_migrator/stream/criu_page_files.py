"""Where arriving pages wait for the restore: CRIU's own pages files, each page at the place that its pagemap gives."""

import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

from sojourn.errors import SojournError
from sojourn.text import MIB
from sojourn_migrator.criu.image_checksums import ImageChecksums
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.criu.pagemap import Pagemap, pid_of

_SPARE = "spare"


class _Layout:
    def __init__(self, images: Path, criu: CriuInstallation, pid: int) -> None:
        self.path = images / f"pagemap-{pid}.img"
        self.pagemap = Pagemap(criu, self.path.read_bytes())
        self.spans = self.pagemap.spans()
        self.addresses = [span.address for span in self.spans]
        self.offsets = list(accumulate((span.length for span in self.spans), initial=0))
        self.pages_path = images / self.pagemap.pages_name
        self.pages_path.touch(0o600)
        self.stored_bytes = 0


class CriuPageFiles:
    def __init__(self, images: Path, criu: CriuInstallation) -> None:
        self._images, self._criu = images, criu
        self.ledger = ImageChecksums(images)
        self._spare_bytes = 0
        self._layouts: dict[int, _Layout] = {}
        self._open: tuple[int, int] | None = None  # one file at a time: a task can have more processes than we have fds

    def reserve(self, size_bytes: int) -> None:
        """Takes the memory before the freeze: getting fresh pages from the kernel costs more than filling them."""
        zeros = memoryview(bytes(MIB))
        with open(self._images / _SPARE, "wb", buffering=0) as spare:
            for offset in range(0, size_bytes, MIB):
                write_all(spare.fileno(), zeros, offset)
        self._spare_bytes = size_bytes

    def put(self, pid: int, address: int, data: memoryview) -> None:
        layout = self._layout(pid)
        index = bisect_right(layout.addresses, address) - 1
        if index < 0 or address + len(data) > layout.spans[index].address + layout.spans[index].length:
            raise SojournError(f"The page stream holds memory at {address:#x} that process {pid} does not have.")
        if self._open is None or self._open[0] != pid:
            self.close()
            self._open = pid, os.open(layout.pages_path, os.O_WRONLY)
        write_all(self._open[1], data, offset := layout.offsets[index] + address - layout.addresses[index])
        self.ledger.note(layout.pages_path.name, offset, data)
        layout.stored_bytes += len(data)

    def finish(self) -> None:
        """Makes the images fit for a plain restore. A missing page would be restored as zeros, so it is an error."""
        self.close()
        (self._images / _SPARE).unlink(missing_ok=True)
        self._spare_bytes = 0
        for pid in filter(None, map(pid_of, os.listdir(self._images))):
            layout = self._layout(pid)
            if layout.stored_bytes != layout.offsets[-1]:
                raise SojournError(
                    f"Of process {pid}, {layout.stored_bytes} bytes came and {layout.offsets[-1]} were due."
                )
            layout.path.write_bytes(pagemap := layout.pagemap.with_all_stored())
            self.ledger.begin(layout.path.name, len(pagemap))
            self.ledger.note(layout.path.name, 0, pagemap)

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def _layout(self, pid: int) -> _Layout:
        if pid not in self._layouts:
            self.ledger.check(f"pagemap-{pid}.img")
            self._layouts[pid] = layout = _Layout(self._images, self._criu, pid)
            self.ledger.begin(layout.pages_path.name, layout.offsets[-1])
            if self._spare_bytes and layout.offsets[-1] > self._spare_bytes / 2:
                os.truncate((self._images / _SPARE).rename(layout.pages_path), layout.offsets[-1])
                self._spare_bytes = 0
            elif self._spare_bytes > layout.offsets[-1] > MIB:  # no process is most of the task: just make way for it
                self._spare_bytes -= layout.offsets[-1]
                os.truncate(self._images / _SPARE, self._spare_bytes)
        return self._layouts[pid]


def write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(fd, data, offset)
        data, offset = data[written:], offset + written
