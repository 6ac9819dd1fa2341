"""Turns a pod's files, images and memory into chunks. A chunk is valid only until the next one is requested."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from sojourn.errors import SojournError
from sojourn_migrator.criu.installation import CriuInstallation
from sojourn_migrator.criu.pagemap import Pagemap, pid_of
from sojourn_migrator.criu.rpc import LOG_FILE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import Range, Ranges, split_aligned
from sojourn_migrator.memory import remote_read
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage import spool
from sojourn_migrator.stream import pieces
from sojourn_migrator.stream.pieces import CHUNK_BYTES, Chunks, Data, HardLink, Node, Pages, Piece

_NO_FOLLOW = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
_MAX_METADATA_BYTES = 4 * CHUNK_BYTES


class Packer:
    """Reads a pod and yields its content as chunks. It blocks, so it is driven from a thread.

    The packer reads a user's files as root, and so never follows a symbolic link.
    """

    def __init__(self, inside: Path, criu: CriuInstallation) -> None:
        self._inside, self.criu = inside, criu
        self._sent_output_bytes: dict[int, int] = {}
        self._first_links: dict[tuple[int, int], tuple[str, tuple[bytes, ...]]] = {}
        self._pieces: list[Piece] = []
        self._buffer = memoryview(bytearray(CHUNK_BYTES))
        self._used = self._metadata_bytes = 0

    def before_freeze(self) -> Chunks:
        """Yield what can be sent while the task runs: the pod's own files, which never change, and the output."""
        yield from self._area("own")
        yield from self._output()
        yield from self._flush()

    def after_dump(self, host_pids: Mapping[int, int], hidden: Mapping[int, Ranges] | None = None) -> Chunks:
        """Yield everything else once the task is dumped, except the `hidden` memory, which goes to the page store.

        `host_pids` maps the PIDs that the task sees to the host's PIDs.
        """
        images = self._inside / keeper.IMAGES
        names = sorted(os.listdir(images))
        pagemaps = {pid: Pagemap(self.criu, (images / name).read_bytes()) for name in names if (pid := pid_of(name))}
        skipped = {LOG_FILE, *(pagemap.pages_name for pagemap in pagemaps.values())}
        skipped |= {name for name in names if name.startswith(keeper.LAZY_AREAS_PREFIX)}
        with syscalls.closing_fd(os.open(images, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            for name in names:
                if name not in skipped:
                    yield from self._node(keeper.IMAGES, folder, (os.fsencode(name),))
        for pid, pagemap in pagemaps.items():
            lazy_areas = (hidden or {}).get(pid, Ranges())
            # Before Linux 6.7, CRIU cannot be kept from listing the hidden memory.
            if image := pagemap.without(lazy_areas):
                yield from self._flush()
                yield from patched_images({f"pagemap-{pid}.img": image})
            yield from self._memory(pid, host_pids[pid], pagemap, lazy_areas)
        for area in keeper.AREAS:  # These are empty if an image covers them.
            if area != "own":
                yield from self._area(area)
        yield from self._output()
        yield from self._flush()

    def host_file(self, fd: int, node: Node) -> Chunks:
        """Yield a copy of one of the host's files, in a new folder among the pod's own files."""
        yield from self._add(Node(node.area, node.place[:1], stat.S_IFDIR | 0o755))
        yield from self.sparse_file(fd, node)

    def output(self) -> Chunks:
        yield from self._output()
        yield from self._flush()

    def sparse_file(self, fd: int, node: Node) -> Chunks:
        yield from self._add(node)
        for start, end in syscalls.extents(fd, node.size):
            yield from self._data(fd, start, end)
        yield from self._flush()

    def _memory(self, pid: int, host_pid: int, pagemap: Pagemap, lazy_areas: Ranges) -> Chunks:
        """Yield the pages in CRIU's pages file, and then those that CRIU has left in the process."""
        offset, left = 0, list[Range]()
        with open(self._inside / keeper.IMAGES / pagemap.pages_name, "rb", buffering=0) as stored:
            for span in pagemap.spans():
                ranges = split_aligned(span.outside(lazy_areas), CHUNK_BYTES)
                for start, end in ranges if span.stored else ():
                    yield from self._make_room(end - start, 1)
                    length = os.preadv(stored.fileno(), [self._free_space(end - start)], offset + start - span.address)
                    if length < end - start:
                        raise SojournError(f"The memory of process {pid} could not be read at {start + length:#x}.")
                    yield from self._add(Pages(pid, start, length), length)
                left += () if span.stored else ranges
                offset += span.length * span.stored
        for batch in remote_read.batches(left, CHUNK_BYTES):
            yield from self._make_room(size := sum(end - start for start, end in batch), len(batch))
            for start, _ in sorted(
                set(batch).difference(remote_read.read_into(host_pid, batch, self._free_space(size)))
            ):
                raise SojournError(f"The memory of process {pid} could not be read at {start:#x}.")
            for start, end in batch:
                yield from self._add(Pages(pid, start, end - start), end - start)

    def _make_room(self, size_bytes: int, count: int) -> Chunks:
        """Begin a new chunk, unless this many more bytes and pieces fit into the present one."""
        if self._used + size_bytes > CHUNK_BYTES or len(self._pieces) + count > pieces.MAX_PIECES:
            yield from self._flush()

    def _output(self) -> Chunks:
        folder = self._inside / spool.FOLDER
        newest_sent = max(self._sent_output_bytes, default=0)
        for number in spool.segments(folder):  # Every segment but the last in this list is complete.
            if number >= newest_sent:
                with open(folder / str(number), "rb") as file:
                    size, sent = os.fstat(file.fileno()).st_size, self._sent_output_bytes.get(number)
                    name, mode = (str(number).encode(),), stat.S_IFREG | 0o600
                    yield from self._add(Node(spool.FOLDER, name, mode, size=size, keep=sent is not None))
                    yield from self._data(file.fileno(), sent or 0, size)
                self._sent_output_bytes = {number: size}

    def _area(self, area: str) -> Chunks:
        with syscalls.closing_fd(os.open(self._inside / area, os.O_RDONLY | os.O_DIRECTORY | os.O_NOATIME)) as folder:
            yield from self._children(area, folder, ())

    def _children(self, area: str, folder: int, path: tuple[bytes, ...]) -> Chunks:
        for name in os.listdir(folder):
            if len(path) == pieces.MAX_DEPTH:
                problem = f"Folders in the task's {keeper.AREAS[area]} are nested more than {pieces.MAX_DEPTH} deep."
                raise SojournError(f"{problem} The task can move once they are gone.")
            yield from self._node(area, folder, (*path, os.fsencode(name)))

    def _node(self, area: str, folder: int, path: tuple[bytes, ...]) -> Chunks:
        status = os.stat(path[-1], dir_fd=folder, follow_symlinks=False)
        mode = status.st_mode
        if status.st_nlink > 1 and not stat.S_ISDIR(mode):
            first = self._first_links.setdefault((status.st_dev, status.st_ino), (area, path))
            if first != (area, path):
                yield from self._add(HardLink(area, path, *first))
                return
        owner, times = (status.st_uid, status.st_gid), (status.st_atime_ns, status.st_mtime_ns)
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            target = os.readlink(path[-1], dir_fd=folder) if stat.S_ISLNK(mode) else b""
            yield from self._add(Node(area, path, mode, *owner, times, 0, target, status.st_rdev))
            return
        with syscalls.closing_fd(os.open(path[-1], _NO_FOLLOW, dir_fd=folder)) as fd:
            size, attributes = (
                status.st_size if stat.S_ISREG(mode) else 0,
                () if area == keeper.IMAGES else _attributes(fd),
            )
            self._metadata_bytes += sum(len(key) + len(value) for key, value in attributes) + sum(map(len, path))
            yield from self._add(Node(area, path, mode, *owner, times, size, attributes=attributes))
            if stat.S_ISDIR(mode):
                yield from self._children(area, fd, path)
            else:
                for start, end in syscalls.extents(fd, size):
                    yield from self._data(fd, start, end)

    def _data(self, fd: int, offset: int, end: int) -> Chunks:
        while offset < end:
            length = os.preadv(fd, [self._free_space(end - offset)], offset)
            if not length:
                raise SojournError("One of the task's files shrank while it was being sent.")
            yield from self._add(Data(offset, length), length)
            offset += length

    def _free_space(self, max_bytes: int) -> memoryview:
        return self._buffer[self._used : self._used + max_bytes]

    def _add(self, piece: Piece, length: int = 0) -> Chunks:
        self._pieces.append(piece)
        self._used += length
        is_full = self._used == CHUNK_BYTES or len(self._pieces) == pieces.MAX_PIECES
        if is_full or self._metadata_bytes > _MAX_METADATA_BYTES:
            yield from self._flush()

    def _flush(self) -> Chunks:
        if self._pieces:
            packed = tuple(self._pieces), self._buffer[: self._used]
            self._pieces = []
            self._used = self._metadata_bytes = 0
            yield packed


def _attributes(fd: int) -> tuple[tuple[bytes, bytes], ...]:
    """Return a file's user attributes and ACLs. Other extended attributes belong to a host, or grant privileges."""
    try:
        names = [name for name in os.listxattr(fd) if name.startswith(("user.", "system.posix_acl_"))]
    except OSError:
        return ()
    return tuple((os.fsencode(name), os.getxattr(fd, name)) for name in names)


def patched_images(images: dict[str, bytes]) -> Chunks:
    """Yield patched images, which replace the images of the same names that were sent before."""
    for name, data in images.items():
        yield (Node(keeper.IMAGES, (name.encode(),), stat.S_IFREG | 0o600, size=len(data)),), memoryview(b"")
        for offset in range(0, len(data), CHUNK_BYTES):
            part = memoryview(data)[offset : offset + CHUNK_BYTES]
            yield (Data(offset, len(part)),), part
