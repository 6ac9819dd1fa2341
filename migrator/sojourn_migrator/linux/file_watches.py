"""What a task would be told of if Sojourn opened its files: its watches, and its leases."""

import fcntl
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls

INOTIFY = b"anon_inode:inotify"
_F_GETOWN_EX = 16
_WATCH = re.compile(
    r"^inotify wd:(\w+) ino:(\w+) sdev:(\w+) mask:(\w+) \S+(?: fhandle-bytes:(\w+) fhandle-type:(\w+) f_handle:(\w+))?",
    re.MULTILINE,
)
_LEASE = re.compile(r"^lock:.* (?:LEASE|DELEG) +(?:BREAKING|\w+ +WRITE)", re.MULTILINE)


class In:
    """The bits of inotify's masks, as plain numbers: an enum would be most of the cost of putting events back."""

    ACCESS, MODIFY, ATTRIB, CLOSE_WRITE, CLOSE_NOWRITE, OPEN = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20
    MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF, MOVE_SELF = 0x40, 0x80, 0x100, 0x200, 0x400, 0x800
    UNMOUNT, Q_OVERFLOW, IGNORED, ISDIR, ONESHOT = 0x2000, 0x4000, 0x8000, 0x40000000, 0x80000000
    READING = ACCESS | CLOSE_NOWRITE | OPEN


class Watch(NamedTuple):
    wd: int
    mask: int
    device: int  # as mountinfo has it
    inode: int
    handle: bytes  # a struct file_handle, or empty


@dataclass
class Watching:
    """Of a whole task."""

    inodes: set[int] = field(default_factory=set)  # of all that it watches
    heard: set[int] = field(default_factory=set)  # of those whose reading it is told of

    def add(self, pid: int, fd: int, target: bytes) -> None:
        if target == INOTIFY:
            for watch in of_descriptor(pid, fd):
                self.inodes.add(watch.inode)
                self.heard.update([watch.inode] if watch.mask & In.READING else [])
        elif target == b"anon_inode:[fanotify]":  # which keeps the task here. A mark on a mount has no inode.
            marks = re.findall(r"^fanotify ino:(\w+)", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE)
            self.heard |= {0, *(int(inode, 16) for inode in marks)}
        elif target.startswith(b"/"):
            kind = syscalls.file_type(link := f"/proc/{pid}/fd/{fd}")
            if has_dnotify(pid, fd) if kind == stat.S_IFDIR else is_leased(read(f"/proc/{pid}/fdinfo/{fd}")):
                self.inodes.add(inode := syscalls.identity(link)[1])
                self.heard.add(inode)


def of_task(pids: Iterable[int]) -> Watching:
    found = Watching()
    for pid in pids:
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    found.add(pid, int(fd), os.readlink(os.fsencode(f"/proc/{pid}/fd/{fd}")))
    return found


def walk(top: Path | str, heard: set[int], outer: int | None = None) -> Iterator[tuple[int, str, os.stat_result]]:
    """All below a folder that a running task is changing, each with its own folder. No watch reports the walk."""
    with suppress(OSError, RecursionError):
        if os.stat(top, dir_fd=outer, follow_symlinks=False).st_ino in heard:
            return
        with syscalls.listed(top, outer) as (folder, entries):
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield folder, entry.name, (status := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(status.st_mode):
                        yield from walk(entry.name, heard, folder)


def of_descriptor(pid: int, fd: int) -> Iterator[Watch]:
    for wd, inode, device, mask, size, kind, handle in _WATCH.findall(read(f"/proc/{pid}/fdinfo/{fd}")):
        packed = struct.pack("II", int(size, 16), int(kind, 16)) + bytes.fromhex(handle) if handle else b""
        yield Watch(int(wd, 16), int(mask, 16), os.makedev(*divmod(int(device, 16), 1 << 20)), int(inode, 16), packed)


def is_leased(fdinfo: str) -> bool:
    """Whether the descriptor has a lease that opening its file to read would break, or one that is being broken."""
    return "lock:" in fdinfo and bool(_LEASE.search(fdinfo))


def has_dnotify(pid: int, fd: int) -> bool:
    """The kernel does not show such a watch. But F_NOTIFY gives the folder's descriptor an owner, for its signals."""
    with suppress(OSError), syscalls.borrowed(pid, fd) as ours:
        return bool(struct.unpack("ii", fcntl.fcntl(ours, _F_GETOWN_EX, bytes(8)))[1])
    return False
