"""Pre-copies the large files in a task's private folders while the task runs.

Each copy has a temporary name on the destination. During the freeze it gets its real name, and the blocks that have
changed.
"""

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
from sojourn_migrator.linux.ranges import Ranges, split_aligned
from sojourn_migrator.memory.dirty_tracking import BLOCK_BYTES
from sojourn_migrator.messages import keeper
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Data, Deletion, Node, Piece

MIN_FILE_BYTES, MAX_FILES = 256 << 10, 1024
_MODIFIED, _CLOSED_AFTER_WRITING, _OPENED, _OVERFLOWED = 0x2, 0x8, 0x20, 0x4000
AREAS = tuple(area for area in keeper.AREAS if area != "own")


@dataclass
class _File:
    """A file that is being pre-copied."""

    area: str
    file: FileIO  # The file stays open, so that its inode number cannot be reused.
    watch: int  # The inotify watch descriptor, or -1.
    name: bytes = field(default_factory=lambda: b".ahead-" + secrets.token_hex(8).encode())
    # The digest of each block that the destination has, by offset.
    digests: dict[int, int] = field(default_factory=dict)
    sent: tuple[int, int] | None = None  # The size and modification time when the file was last sent.
    # Timestamps miss writes through a mapping. A file is therefore clean only if no process could write to it when it
    # was sent, and none has opened it since.
    is_clean: bool = False


def regular_files(inside: Path, area: str, read_watched: set[int]) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield the parent's descriptor, name and status of each regular file in an area that may be changing."""
    return (entry for entry in file_watches.walk(inside / area, read_watched) if stat.S_ISREG(entry[2].st_mode))


class FilePreCopy:
    """Sends a task's large private files in rounds, and tracks which of their blocks the destination has."""

    def __init__(self, inside: Path) -> None:
        self._inside = inside
        self._files: dict[tuple[int, int], _File] = {}
        self._inotify: FileIO | None = None
        self._buffer = bytearray(CHUNK_BYTES)

    @property
    def dirty_bytes(self) -> int:
        """Return the size of the files that may have changed, and so must be read again during the freeze."""
        return sum(len(file.digests) * BLOCK_BYTES for file in self._files.values() if not file.is_clean)

    def mark_all_dirty(self) -> None:
        """Treat every file as changed, so that all of them are read again."""
        for file in self._files.values():
            file.is_clean = False

    def round(self, host_pids: Callable[[], Iterable[int]]) -> Chunks:
        """Yield one pre-copy round: the new large files, and the changed blocks of the known ones."""
        self._discover(file_watches.watched_by(host_pids()).read_watched)
        self._read_events()
        written = writable_inodes(host_pids()) if self._files else set()
        for (_, inode), file in list(self._files.items()):
            if not self._is_unchanged(file, status := os.fstat(file.file.fileno())):
                node = Node(file.area, (file.name,), stat.S_IFREG | 0o600, size=status.st_size, keep=bool(file.sent))
                yield (node,), memoryview(b"")
                file.is_clean = file.watch >= 0 and inode not in written
                yield from self._changes(file, status)

    def take_copy(self, area: str, status: os.stat_result) -> tuple[bytes, Chunks] | None:
        """Return the temporary name of a file's copy and the chunks that it lacks, or None if it has no copy.

        Call this during the freeze, before opening the file again, because an open counts as a possible change.
        """
        if (file := self._files.get(key := (status.st_dev, status.st_ino))) is None or file.area != area:
            return None
        self._read_events()
        del self._files[key]
        return file.name, iter(()) if self._is_unchanged(file, status) else self._changes(file, status)

    def unused_copies(self) -> Iterator[Piece]:
        """Return pieces that delete the copies which were never taken, because their files have gone."""
        return (Deletion(file.area, (file.name,)) for file in self._files.values())

    def close(self) -> None:
        """Forget the files. Each descriptor is closed with its object, once no thread can be using it."""
        self._files, self._inotify = {}, None

    def _discover(self, read_watched: set[int]) -> None:
        for area in AREAS:
            for folder, name, status in regular_files(self._inside, area, read_watched):
                is_new = (status.st_dev, status.st_ino) not in self._files and len(self._files) < MAX_FILES
                if is_new and status.st_ino not in read_watched and status.st_blocks * 512 >= MIN_FILE_BYTES:
                    with suppress(OSError):
                        self._open(area, folder, name)

    def _open(self, area: str, folder: int, name: str) -> None:
        with syscalls.closing_fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as handle:
            if stat.S_ISREG((status := os.fstat(handle)).st_mode):
                path = f"/proc/self/fd/{handle}"
                file = _File(area, FileIO(os.open(path, os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK)), -1)
                self._files.setdefault((status.st_dev, status.st_ino), file)
                self._inotify = self._inotify or FileIO(syscalls.inotify_init())
                events = _MODIFIED | _CLOSED_AFTER_WRITING | _OPENED
                file.watch = syscalls.inotify_add_watch(self._inotify.fileno(), path, events)

    def _read_events(self) -> None:
        while self._inotify and (events := syscalls.read_inotify_events(self._inotify.fileno())):
            triggered, lost = {watch for watch, _ in events}, any(mask & _OVERFLOWED for _, mask in events)
            for file in self._files.values():
                file.is_clean &= not lost and file.watch not in triggered

    @staticmethod
    def _is_unchanged(file: _File, status: os.stat_result) -> bool:
        return file.is_clean and file.sent == (status.st_size, status.st_mtime_ns)

    def _changes(self, file: _File, status: os.stat_result) -> Chunks:
        fd, size, view = file.file.fileno(), status.st_size, memoryview(self._buffer)
        file.sent = size, status.st_mtime_ns
        # The destination has just truncated its copy to this size, which invalidates the block that holds the end.
        file.digests = {at: old if at + BLOCK_BYTES <= size else -1 for at, old in file.digests.items() if at < size}
        blocks = Ranges((at, at + BLOCK_BYTES) for at in sorted(file.digests))
        extents = syscalls.extents(fd, size)
        blocks.update((start - start % BLOCK_BYTES, end + -end % BLOCK_BYTES) for start, end in extents)
        for start, end in split_aligned(blocks.within(0, size), CHUNK_BYTES):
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


def writable_inodes(host_pids: Iterable[int]) -> set[int]:
    """Return the inodes that these processes could write through a descriptor or a shared mapping.

    Only descriptors of files in the task's private folders are examined, because a shared file system may hang.
    """
    inodes = set[int]()
    for pid in host_pids:
        with suppress(OSError):
            for link in (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
                with suppress(OSError):
                    if os.lstat(link).st_mode & 0o200 and within(os.readlink(os.fsencode(link)), PRIVATE_FOLDERS):
                        inodes.add(syscalls.device_and_inode(link)[1])
        inodes.update(map(int, re.findall(r"^\S+ ...s \S+ \S+ (\d+)", read(f"/proc/{pid}/maps"), re.MULTILINE)))
    return inodes
