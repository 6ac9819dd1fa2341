"""Finds a task's file watches and leases, through which it would notice that Sojourn opens its files."""

import ctypes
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

from sojourn.system.libc import libc
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls

INOTIFY = b"anon_inode:inotify"
_F_GETOWN_EX = 16
_AT_HANDLE_FID, _AT_SYMLINK_FOLLOW, _HANDLE_BYTES = 0x200, 0x400, 128
# A struct file_handle begins with the length of the handle and its type.
_Handle, _MountId = ctypes.c_uint32 * (2 + _HANDLE_BYTES // 4), ctypes.c_int * 1
_WATCH = re.compile(
    r"^inotify wd:(\w+) ino:(\w+) sdev:(\w+) mask:(\w+) \S+(?: fhandle-bytes:(\w+) fhandle-type:(\w+) f_handle:(\w+))?",
    re.MULTILINE,
)
_LEASE = re.compile(r"^lock:.* (?:LEASE|DELEG) +(?:BREAKING|\w+ +WRITE)", re.MULTILINE)


class InotifyMask:
    """The bits of inotify's masks. They are plain numbers, because an enum would dominate the time to replay events."""

    ACCESS, MODIFY, ATTRIB, CLOSE_WRITE, CLOSE_NOWRITE, OPEN = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20
    MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF, MOVE_SELF = 0x40, 0x80, 0x100, 0x200, 0x400, 0x800
    UNMOUNT, Q_OVERFLOW, IGNORED, ISDIR, ONESHOT = 0x2000, 0x4000, 0x8000, 0x40000000, 0x80000000
    READING = ACCESS | CLOSE_NOWRITE | OPEN


class InotifyWatch(NamedTuple):
    """One watch of an inotify descriptor, as /proc/PID/fdinfo describes it."""

    wd: int
    mask: int
    device: int  # The device number, as mountinfo shows it.
    inode: int
    handle: bytes  # A struct file_handle, or empty if the kernel shows none.


@dataclass
class WatchedInodes:
    """The inodes that a whole task watches, through inotify, fanotify, dnotify or a lease."""

    inodes: set[int] = field(default_factory=set)  # Every inode that the task watches.
    read_watched: set[int] = field(default_factory=set)  # The inodes whose reading the task would notice.

    def add(self, pid: int, fd: int, target: bytes) -> None:
        """Add what one descriptor watches. `target` is the text of the descriptor's link in /proc."""
        if target == INOTIFY:
            for watch in inotify_watches(pid, fd):
                self.inodes.add(watch.inode)
                self.read_watched.update([watch.inode] if watch.mask & InotifyMask.READING else [])
        elif target == b"anon_inode:[fanotify]":
            # A task that uses fanotify cannot move. Inode 0 stands for its marks on mounts, which have no inode.
            marks = re.findall(r"^fanotify ino:(\w+)", read(f"/proc/{pid}/fdinfo/{fd}"), re.MULTILINE)
            self.read_watched |= {0, *(int(inode, 16) for inode in marks)}
        elif target.startswith(b"/"):
            kind = syscalls.file_type(link := f"/proc/{pid}/fd/{fd}")
            if has_dnotify(pid, fd) if kind == stat.S_IFDIR else is_leased(read(f"/proc/{pid}/fdinfo/{fd}")):
                self.inodes.add(inode := syscalls.device_and_inode(link)[1])
                self.read_watched.add(inode)


def watched_by(pids: Iterable[int]) -> WatchedInodes:
    watches = WatchedInodes()
    for pid in pids:
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    watches.add(pid, int(fd), os.readlink(os.fsencode(f"/proc/{pid}/fd/{fd}")))
    return watches


def walk(top: Path | str, skipped: set[int], parent: int | None = None) -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield the parent's descriptor, the name and the status of everything below a folder.

    A running task may be changing the folder. The caller lists the inodes that the task watches in `skipped`, and the
    walk does not enter those, so that no watch reports it.
    """
    with suppress(OSError, RecursionError):
        if os.stat(top, dir_fd=parent, follow_symlinks=False).st_ino in skipped:
            return
        with syscalls.scan_folder(top, parent) as (folder, entries):
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield folder, entry.name, (status := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(status.st_mode):
                        yield from walk(entry.name, skipped, folder)


def inotify_watches(pid: int, fd: int) -> Iterator[InotifyWatch]:
    for wd, inode, device, mask, size, kind, handle in _WATCH.findall(read(f"/proc/{pid}/fdinfo/{fd}")):
        packed = struct.pack("II", int(size, 16), int(kind, 16)) + bytes.fromhex(handle) if handle else b""
        device_number = os.makedev(*divmod(int(device, 16), 1 << 20))
        yield InotifyWatch(int(wd, 16), int(mask, 16), device_number, int(inode, 16), packed)


def handle_of(link: bytes) -> bytes | None:
    """Return the struct file_handle by which inotify and fanotify name a file."""
    for flags in (_AT_HANDLE_FID, 0):  # They use the first encoding since Linux 6.5, and the second before.
        handle = _Handle(_HANDLE_BYTES)
        if not libc.name_to_handle_at(syscalls.AT_FDCWD, link, handle, _MountId(), flags | _AT_SYMLINK_FOLLOW):
            return bytes(handle)[: 8 + handle[0]]
    return None


def is_leased(fdinfo: str) -> bool:
    """Return whether a descriptor has a lease that is being broken, or that opening the file to read would break."""
    return "lock:" in fdinfo and bool(_LEASE.search(fdinfo))


def has_dnotify(pid: int, fd: int) -> bool:
    """Return whether a folder's descriptor has a dnotify watch.

    The kernel does not show such a watch, but F_NOTIFY gives the descriptor an owner, who receives the signals.
    """
    with suppress(OSError), syscalls.borrowed_fd(pid, fd) as ours:
        return bool(struct.unpack("ii", fcntl.fcntl(ours, _F_GETOWN_EX, bytes(8)))[1])
    return False
