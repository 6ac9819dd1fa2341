"""Finds and reads a task's shared memory objects. These functions block.

An anonymous shared mapping or a memfd is a file on the kernel's own tmpfs, and its number is its inode number there. A
file that has been unlinked from /dev/shm, as `multiprocessing` does, has the number UNLINKED plus its inode number.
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

MAX_OBJECTS, _MAX_NAME_BYTES = 64, 249
MIN_BYTES = 2 * MIB  # CRIU itself dumps and restores a smaller object.
_MIN_FILE_BYTES = 12 * MIB  # Below this length, CRIU reads a deleted file without asking for its extents.
UNLINKED = 1 << 32  # CRIU cuts an inode number to 32 bits.
_MAPPING = rb"^0*(\w+)-0*(\w+) ..(.). \w+ %02x:%02x (\d{1,10}) +(?!/SYSV|\s)"
# A name that begins with # is that of an O_TMPFILE file, which can still be linked.
_FILE_MAPPING = re.compile(rb"^0*(\w+)-0*(\w+) ..(.)s \w+ \S+ (\d{1,10}) +/dev/shm/[^#/\n]+ \(deleted\)$", re.MULTILINE)


class Mappings(NamedTuple):
    """The objects that some processes have mapped."""

    links: dict[int, str]  # for each number, a link in /proc that leads to the object
    executable: set[int]


@cache
def device() -> int:
    with syscalls.closing_fd(os.memfd_create("")) as fd:
        return os.fstat(fd).st_dev


def mapped_by(host_pids: Iterable[int], *, with_files: bool) -> Mappings:
    patterns = {0: re.compile(_MAPPING % (os.major(device()), os.minor(device())), re.MULTILINE)}
    patterns |= {UNLINKED: _FILE_MAPPING} if with_files else {}
    found = Mappings({}, set())
    for pid in host_pids:
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for base, pattern in patterns.items() if _may_have_object(text := maps.read()) else ():
                for start, end, may_execute, inode in (one for one in pattern.findall(text) if int(one[3]) < UNLINKED):
                    found.links.setdefault(base + int(inode), f"/proc/{pid}/map_files/{start.decode()}-{end.decode()}")
                    found.executable.update([base + int(inode)] if may_execute == b"x" else [])
    return found


def _may_have_object(maps: bytes) -> bool:
    return syscalls.DELETED in maps or b"[anon_shmem:" in maps


class SharedObject:
    """One object, opened for reading. While it is open, no other object can get its inode number."""

    def __init__(self, handle: int) -> None:
        path = os.readlink(link := b"/proc/self/fd/%d" % handle)
        # This is the name of the memfd as which CRIU would restore the object.
        self.name = path.removesuffix(syscalls.DELETED).removeprefix(b"/memfd:")[:_MAX_NAME_BYTES]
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


def large_sizes(links: dict[int, str], limit: int = MAX_OBJECTS) -> dict[int, int]:
    """Return the size of each of the largest of these objects that are worth pre-copying."""
    sizes = {}
    for number, link in links.items():
        with suppress(OSError), syscalls.closing_fd(_find(number, link)) as handle:
            status = os.fstat(handle)
            if status.st_blocks * 512 >= MIN_BYTES and (number < UNLINKED or _is_worth_holding(handle, status)):
                sizes[number] = status.st_blocks * 512
    return {number: sizes[number] for number in sorted(sizes, key=sizes.__getitem__, reverse=True)[:limit]}


def _is_worth_holding(handle: int, status: os.stat_result) -> bool:
    """A file that the task drops keeps its room until the next round, so there must be room for another beside it."""
    room = os.fstatvfs(handle)
    return _MIN_FILE_BYTES <= status.st_size <= room.f_bavail * room.f_frsize


def open_large(links: dict[int, str], limit: int = MAX_OBJECTS) -> dict[int, SharedObject]:
    opened = {}
    for number in large_sizes(links, limit):
        with suppress(OSError), syscalls.closing_fd(_find(number, links[number])) as handle:
            opened[number] = SharedObject(handle)
    return opened


def _find(number: int, link: str) -> int:
    """Return an O_PATH descriptor of an object. A running task may by now have mapped any other file in its place."""
    handle = os.open(link, os.O_PATH)
    with suppress(OSError):
        its_device, is_file = syscalls.mount_and_device(handle)[1], number >= UNLINKED
        if its_device == (os.stat(f"{link.partition('/map_files')[0]}/root/dev/shm").st_dev if is_file else device()):
            status = os.fstat(handle)
            if status.st_ino == number % UNLINKED and not (is_file and status.st_nlink):
                return handle
    os.close(handle)
    raise FileNotFoundError(link)
