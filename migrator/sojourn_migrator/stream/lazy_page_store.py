"""Where the memory of large processes waits for the filler: a sparse file each, with every page at its address."""

import os
from collections import defaultdict
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.errors import SojournError
from sojourn.text import MIB, format_size
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import EVERYWHERE, Ranges, cut
from sojourn_migrator.messages.keeper import HELD_SUFFIX, HUGE_SUFFIX
from sojourn_migrator.stream.criu_page_files import write_all
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Audited, Cleared, Expected, Huge, Mirrored

_WEIGHED_BYTES = 32 * MIB


class LazyPageStore:
    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder, self._most_bytes, self._unweighed_bytes = folder, most_bytes, 0
        self._held: dict[int, Ranges] = defaultdict(Ranges)
        self._huge: dict[int, Ranges] = defaultdict(Ranges)
        self._audited: dict[int, Ranges] = defaultdict(Ranges)
        self._open: tuple[int, int] | None = None

    def take(self, piece: Mirrored | Cleared | Huge | Audited | Expected, data: memoryview) -> None:
        start, end, held = piece.address, piece.address + piece.length, self._held[piece.pid]
        if end > EVERYWHERE[1]:
            raise SojournError(f"The page stream holds memory at {start:#x}, which no process has.")
        if isinstance(piece, Mirrored):
            write_all(self._fd(piece.pid), data, start)
            held.add(start, end)
            self._weigh(piece.length)
        elif isinstance(piece, Expected) and piece.length > self._most_bytes:
            raise self._outgrown()
        elif isinstance(piece, Expected):
            zeros = memoryview(bytes(min(piece.length, CHUNK_BYTES)))
            for low, high in cut(Ranges([(start, end)]) - held, CHUNK_BYTES):
                write_all(self._fd(piece.pid), zeros[: high - low], low)
        elif isinstance(piece, Huge):
            self._huge[piece.pid].add(start, end)
        elif isinstance(piece, Audited):
            length = min(piece.length, CHUNK_BYTES)
            if xxh3_64_intdigest(os.pread(self._fd(piece.pid), length, start).ljust(length, b"\0")) != piece.digest:
                raise SojournError(f"The audit found that process {piece.pid} differs in {start:#x}-{end:#x}.")
            self._audited[piece.pid].add(start, end)
        elif held.within(start, end, 1):
            syscalls.punch(self._fd(piece.pid), start, piece.length)
            held.remove(start, end)

    def finish(self) -> None:
        self.close()
        for pid, held in self._held.items():
            for start, _ in held - self._audited[pid] if self._audited else ():
                raise SojournError(f"The audit found memory at {start:#x} that process {pid} no longer has.")
            if held:
                (self._folder / f"{pid}{HELD_SUFFIX}").write_bytes(held.dump())
                (self._folder / f"{pid}{HUGE_SUFFIX}").write_bytes(self._huge[pid].dump())

    def close(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._open = None

    def _weigh(self, more_bytes: int) -> None:
        """A task can grow while it is copied."""
        self._unweighed_bytes += more_bytes
        if self._unweighed_bytes > _WEIGHED_BYTES:
            self._unweighed_bytes = 0
            if sum(held.size_bytes for held in self._held.values()) > self._most_bytes:
                raise self._outgrown()

    def _outgrown(self) -> SojournError:
        return SojournError(f"It has grown beyond the {format_size(self._most_bytes)} that there is room for.")

    def _fd(self, pid: int) -> int:
        if self._open is None or self._open[0] != pid:
            self.close()
            self._open = pid, os.open(self._folder / str(pid), os.O_RDWR | os.O_CREAT, 0o600)
        return self._open[1]
