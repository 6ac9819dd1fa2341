"""Keeps the names of a segment's tasks in a file that the segment's pods on this host see as /etc/hosts.

The file is changed in place, one fixed-width line at a time, so a reader never misses a name that is not changing.
"""

import os
from pathlib import Path

from sojourn.model.hosts import SegmentNames
from sojourn.system.procfs import read

FOLDER = Path("/run/sojourn/names")
_HEADING = "# Sojourn's tasks\n"
_LINE_BYTES = 48
_BLANK = " " * (_LINE_BYTES - 1) + "\n"


class HostsFiles:
    """Manages the hosts files of all segments on this host. Each begins with a copy of the host's own /etc/hosts."""

    def __init__(self, folder: Path = FOLDER) -> None:
        self._folder = folder
        self._versions: dict[int, int] = {}

    def version(self, segment: int) -> int:
        return self._versions.get(segment, 0)

    def path(self, segment: int) -> Path:
        """Return the path of a segment's file, and create the file if it is missing."""
        path = self._folder / str(segment)
        if not path.exists():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path.write_text(f"{read('/etc/hosts')}\n{_HEADING}")
            path.chmod(0o644)
        return path

    def names(self, segment: int) -> SegmentNames:
        lines = (line.split() for line in self._lines(segment)[1])
        return SegmentNames(segment, self.version(segment), {words[1]: words[0] for words in lines if words})

    def update(self, names: SegmentNames) -> None:
        """Write these names to their segment's file. A list that is not newer than the last one only adds names."""
        newer = names.version > self.version(names.segment)
        start, lines = self._lines(names.segment)
        wanted = {f"{address} {name}".ljust(_LINE_BYTES - 1) + "\n" for name, address in names.addresses.items()}
        missing = sorted(wanted - set(lines))
        with open(self.path(names.segment), "r+b", buffering=0) as file:
            for row, line in enumerate(lines + [_BLANK] * len(missing)):
                stale = newer and line not in wanted and line != _BLANK
                if stale or (line == _BLANK and missing):
                    os.pwrite(file.fileno(), (missing.pop() if missing else _BLANK).encode(), start + row * _LINE_BYTES)
        self._versions[names.segment] = max(names.version, self.version(names.segment))

    def remove_all_but(self, segments: set[int]) -> None:
        for path in self._folder.glob("*"):
            if int(path.name) not in segments:
                path.unlink()
                self._versions.pop(int(path.name), None)

    def _lines(self, segment: int) -> tuple[int, list[str]]:
        """Return the offset at which the tasks' lines begin in a segment's file, and those lines."""
        head, heading, rest = self.path(segment).read_bytes().rpartition(_HEADING.encode())
        return len(head + heading), rest.decode().splitlines(keepends=True)
