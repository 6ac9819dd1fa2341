"""The names of a segment's tasks, in a file that each of its pods on this host sees as /etc/hosts.

It is changed in place, a line at a time, so a reader never misses a name that stays.
"""

import os
from pathlib import Path

from sojourn.model.hosts import SegmentNames
from sojourn.system.procfs import read

FOLDER = Path("/run/sojourn/names")
_MARK = "# Sojourn's tasks\n"
_LINE_BYTES = 48
_BLANK = " " * (_LINE_BYTES - 1) + "\n"


class HostsFiles:
    def __init__(self, folder: Path = FOLDER) -> None:
        self._folder = folder
        self._versions: dict[int, int] = {}

    def version(self, segment: int) -> int:
        return self._versions.get(segment, 0)

    def path(self, segment: int) -> Path:
        path = self._folder / str(segment)
        if not path.exists():
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            path.write_text(f"{read('/etc/hosts')}\n{_MARK}")
            path.chmod(0o644)
        return path

    def names(self, segment: int) -> SegmentNames:
        lines = (line.split() for line in self._lines(segment)[1])
        return SegmentNames(segment, self.version(segment), {words[1]: words[0] for words in lines if words})

    def learn(self, names: SegmentNames) -> None:
        """An older list than the last only adds to it."""
        newer = names.version > self.version(names.segment)
        start, lines = self._lines(names.segment)
        wanted = {f"{address} {name}".ljust(_LINE_BYTES - 1) + "\n" for name, address in names.addresses.items()}
        fresh = sorted(wanted - set(lines))
        with open(self.path(names.segment), "r+b", buffering=0) as file:
            for at, line in enumerate(lines + [_BLANK] * len(fresh)):
                stale = newer and line not in wanted and line != _BLANK
                if stale or (line == _BLANK and fresh):
                    os.pwrite(file.fileno(), (fresh.pop() if fresh else _BLANK).encode(), start + at * _LINE_BYTES)
        self._versions[names.segment] = max(names.version, self.version(names.segment))

    def forget_all_but(self, segments: set[int]) -> None:
        for path in self._folder.glob("*"):
            if int(path.name) not in segments:
                path.unlink()
                self._versions.pop(int(path.name), None)

    def _lines(self, segment: int) -> tuple[int, list[str]]:
        head, mark, rest = self.path(segment).read_bytes().rpartition(_MARK.encode())
        return len(head + mark), rest.decode().splitlines(keepends=True)
