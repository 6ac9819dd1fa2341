"""Finds and reads a task's shared memory objects: anonymous shared mappings and memfds. These functions block.

Each is a file on the kernel's own tmpfs, and is known by its inode number there.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE
from typing import NamedTuple

from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.ranges import Range, Ranges

MAX_OBJECTS = 64
MIN_BYTES = 2 * MIB  # CRIU itself dumps and restores a smaller object.
_MAX_INODE = 1 << 32  # CRIU cuts the number to 32 bits.
_MAPPING = rb"^0*(\w+)-0*(\w+) ..(.). \w+ %02x:%02x (\d+) +(?!/SYSV|\s)"


class Mappings(NamedTuple):
    """The objects that some processes have mapped."""

    links: dict[int, str]  # for each inode number, a link in /proc that leads to the object
    executable: set[int]


@cache
def device() -> int:
    with syscalls.closing_fd(os.memfd_create("")) as fd:
        return os.fstat(fd).st_dev


def mapped_by(host_pids: Iterable[int]) -> Mappings:
    pattern = re.compile(_MAPPING % (os.major(device()), os.minor(device())), re.MULTILINE)
    found = Mappings({}, set())
    for pid in host_pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            text = maps.read()
            for start, end, may_execute, inode in pattern.findall(text) if _may_have_object(text) else ():
                found.links.setdefault(int(inode), f"/proc/{pid}/map_files/{start.decode()}-{end.decode()}")
                found.executable.update([int(inode)] if may_execute == b"x" else [])
    return found


def _may_have_object(maps: bytes) -> bool:
    return syscalls.DELETED in maps or b"[anon_shmem:" in maps


class SharedObject:
    """One object, opened for reading. While it is open, no other object can get its inode number."""

    def __init__(self, handle: int) -> None:
        path = os.readlink(link := b"/proc/self/fd/%d" % handle)
        # This is the name of the memfd as which CRIU would restore the object.
        self.name = path.removesuffix(syscalls.DELETED).removeprefix(b"/memfd:")
        self.fd = os.open(link, os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK)

    def present(self) -> Ranges:
        """Return the offsets of the pages that exist, in memory or in swap."""
        extents = syscalls.extents(self.fd, os.fstat(self.fd).st_size)
        return Ranges((start - start % PAGESIZE, end + -end % PAGESIZE) for start, end in extents)

    def read_into(self, batch: Sequence[Range], buffer: memoryview) -> list[Range]:
        """Read ranges into a buffer, one after the other, and return them. Beyond the object's end there are zeros."""
        for start, end in batch:
            part, buffer = buffer[: end - start], buffer[end - start :]
            while part and (length := os.preadv(self.fd, [part], end - len(part))):
                part = part[length:]
            part[:] = bytes(len(part))
        return list(batch)

    def close(self) -> None:
        os.close(self.fd)


def open_large(links: dict[int, str], limit: int = MAX_OBJECTS) -> dict[int, SharedObject]:
    """Open the largest of these objects that are worth pre-copying, and return them by inode number."""
    sizes, opened = {}, {}
    for inode, link in links.items():
        with suppress(OSError), syscalls.closing_fd(_find(inode, link)) as handle:
            sizes[inode] = os.fstat(handle).st_blocks * 512
    large = [inode for inode, size in sizes.items() if size >= MIN_BYTES and inode < _MAX_INODE]
    for inode in sorted(large, key=sizes.__getitem__, reverse=True)[:limit]:
        with suppress(OSError), syscalls.closing_fd(_find(inode, links[inode])) as handle:
            opened[inode] = SharedObject(handle)
    return opened


def _find(inode: int, link: str) -> int:
    """Return an O_PATH descriptor of an object. A running task may by now have mapped any other file in its place."""
    handle = os.open(link, os.O_PATH)
    with suppress(OSError):
        if syscalls.mount_and_device(handle)[1] == device() and os.fstat(handle).st_ino == inode:
            return handle
    os.close(handle)
    raise FileNotFoundError(link)
