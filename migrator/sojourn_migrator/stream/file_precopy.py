"""Large files of the task's own, sent while it runs. In the freeze each takes its place, with what has changed."""

import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from xxhash import xxh3_64_intdigest

from sojourn.model.tasks import PRIVATE_FOLDERS, within
from sojourn.system.procfs import read
from sojourn_migrator.linux import file_watches, syscalls
from sojourn_migrator.linux.ranges import Ranges, cut
from sojourn_migrator.memory.dirty_tracking import BLOCK_BYTES
from sojourn_migrator.messages import keeper
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Data, Dropped, Node, Piece

LEAST_BYTES, MOST_FILES = 256 << 10, 1024
_MODIFIED, _CLOSED_AFTER_WRITING, _OPENED, _OVERFLOWED = 0x2, 0x8, 0x20, 0x4000
AREAS = tuple(area for area in keeper.AREAS if area != "own")


@dataclass
class _File:
    area: str
    file: FileIO  # open, so that its inode's number means no other
    watch: int
    name: bytes = field(default_factory=lambda: b".ahead-" + secrets.token_hex(8).encode())
    digests: dict[int, int] = field(default_factory=dict)  # of the blocks that the far end has
    stamp: tuple[int, int] | None = None
    # Times alone miss writes through a mapping. So it is quiet only if nobody could write, and nobody has opened it.
    quiet: bool = False


def regular_files(inside: Path, area: str, heard: set[int]) -> Iterator[tuple[int, str, os.stat_result]]:
    """Each with its folder. The task is changing them meanwhile."""
    return (entry for entry in file_watches.walk(inside / area, heard) if stat.S_ISREG(entry[2].st_mode))


class FilePreCopy:
    def __init__(self, inside: Path) -> None:
        self._inside = inside
        self._files: dict[tuple[int, int], _File] = {}
        self._events: FileIO | None = None
        self._buffer = bytearray(CHUNK_BYTES)

    @property
    def doubted_bytes(self) -> int:
        """That are to be read again in the freeze."""
        return sum(len(file.digests) * BLOCK_BYTES for file in self._files.values() if not file.quiet)

    def doubt(self) -> None:
        for file in self._files.values():
            file.quiet = False

    def round(self, host_pids: Callable[[], Iterable[int]]) -> Chunks:
        self._discover(file_watches.of_task(host_pids()).heard)
        self._hear()
        written = open_for_writing(host_pids()) if self._files else set()
        for (_, inode), file in list(self._files.items()):
            if not self._is_as_sent(file, status := os.fstat(file.file.fileno())):
                node = Node(file.area, (file.name,), stat.S_IFREG | 0o600, size=status.st_size, keep=bool(file.stamp))
                yield (node,), memoryview(b"")
                file.quiet = file.watch >= 0 and inode not in written
                yield from self._changes(file, status)

    def claim(self, area: str, status: os.stat_result) -> tuple[bytes, Chunks] | None:
        """In the freeze, before the file is opened again: the name of its copy, and what that still lacks."""
        if (file := self._files.get(key := (status.st_dev, status.st_ino))) is None or file.area != area:
            return None
        self._hear()
        del self._files[key]
        return file.name, iter(()) if self._is_as_sent(file, status) else self._changes(file, status)

    def leftovers(self) -> Iterator[Piece]:
        return (Dropped(file.area, (file.name,)) for file in self._files.values())

    def close(self) -> None:
        """Each descriptor goes with its object, once no thread can be using it."""
        self._files, self._events = {}, None

    def _discover(self, heard: set[int]) -> None:
        for area in AREAS:
            for folder, name, status in regular_files(self._inside, area, heard):
                new = (status.st_dev, status.st_ino) not in self._files and len(self._files) < MOST_FILES
                if new and status.st_ino not in heard and status.st_blocks * 512 >= LEAST_BYTES:
                    with suppress(OSError):
                        self._open(area, folder, name)

    def _open(self, area: str, folder: int, name: str) -> None:
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            if stat.S_ISREG((status := os.fstat(handle)).st_mode):
                path = f"/proc/self/fd/{handle}"
                file = _File(area, FileIO(os.open(path, os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK)), -1)
                self._files.setdefault((status.st_dev, status.st_ino), file)
                self._events = self._events or FileIO(syscalls.inotify())
                file.watch = syscalls.watch(self._events.fileno(), path, _MODIFIED | _CLOSED_AFTER_WRITING | _OPENED)
        finally:
            os.close(handle)

    def _hear(self) -> None:
        while self._events and (events := syscalls.events(self._events.fileno())):
            touched, lost = {watch for watch, _ in events}, any(mask & _OVERFLOWED for _, mask in events)
            for file in self._files.values():
                file.quiet &= not lost and file.watch not in touched

    @staticmethod
    def _is_as_sent(file: _File, status: os.stat_result) -> bool:
        return file.quiet and file.stamp == (status.st_size, status.st_mtime_ns)

    def _changes(self, file: _File, status: os.stat_result) -> Chunks:
        fd, size, view = file.file.fileno(), status.st_size, memoryview(self._buffer)
        file.stamp = size, status.st_mtime_ns
        # The far end has just cut its copy to this size, and so has changed the block that the cut falls in.
        file.digests = {at: one if at + BLOCK_BYTES <= size else -1 for at, one in file.digests.items() if at < size}
        blocks = Ranges((at, at + BLOCK_BYTES) for at in sorted(file.digests))
        blocks.update(
            (start - start % BLOCK_BYTES, end + -end % BLOCK_BYTES) for start, end in syscalls.extents(fd, size)
        )
        for start, end in cut(blocks.within(0, size), CHUNK_BYTES):
            length, pieces, kept = os.preadv(fd, [view[: end - start]], start), list[Piece](), 0
            for at in range(0, length, BLOCK_BYTES):
                block = view[at : min(length, at + BLOCK_BYTES)]
                if file.digests.get(start + at) == (digest := xxh3_64_intdigest(block)):
                    continue
                file.digests[start + at] = digest
                if kept != at:
                    view[kept : kept + len(block)] = block
                pieces.append(Data(start + at, len(block)))
                kept += len(block)
            if pieces:
                yield tuple(pieces), view[:kept]


def open_for_writing(host_pids: Iterable[int]) -> set[int]:
    """Of the task's own folders. No other file is asked about, since its share may hang."""
    inodes = set[int]()
    for pid in host_pids:
        with suppress(OSError):
            for link in (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
                with suppress(OSError):
                    if os.lstat(link).st_mode & 0o200 and within(os.readlink(os.fsencode(link)), PRIVATE_FOLDERS):
                        inodes.add(syscalls.identity(link)[1])
        inodes.update(map(int, re.findall(r"^\S+ ...s \S+ \S+ (\d+)", read(f"/proc/{pid}/maps"), re.MULTILINE)))
    return inodes
