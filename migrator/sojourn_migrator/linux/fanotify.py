"""Wraps fanotify, which unlike inotify says which process has caused an event."""

import asyncio
import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from sojourn.system.libc import checked, libc, syscall
from sojourn_migrator.linux import syscalls

MODIFY, ATTRIB, CLOSE_WRITE, OPEN, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x4, 0x8, 0x20, 0x40, 0x80, 0x100, 0x200
ON_CHILD, ON_FOLDER = 0x08000000, 0x40000000
CHANGES = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE | ON_FOLDER
ADD_INODE, ADD_MOUNT, REMOVE_MOUNT, ADD_FILE_SYSTEM = 0x1 | 0x4, 0x11, 0x12, 0x101  # An inode's path follows no link.
# These need Linux 6.0. The second follows links, and lasts only as long as the kernel has the inode cached.
IGNORE_ON_MOUNT, IGNORE_ON_INODE = 0x11 | 0x440, 0x1 | 0x440 | 0x200
_NONBLOCK_CLOEXEC_UNLIMITED, _REPORT_FOLDER_AND_NAME = 0x33, 0xC00
_EVENT = struct.Struct("I4xQii")  # the event's length, its mask, a descriptor of the file, and the PID of the process
_HANDLE_OFFSET, _HANDLE_HEAD = _EVENT.size + 12, struct.Struct("I4x")  # The folder's handle precedes the name.
PAUSE_SECONDS = 0.25
_KEEP_CAPABILITIES = 0x4  # SECBIT_NO_SETUID_FIXUP
_FIRST_UNUSED_UID = 0xF0000000


class NameEvent(NamedTuple):
    """Something has happened to an entry of a folder. The name is `.` for the folder itself."""

    pid: int  # This is 0 for a process outside the reader's PID namespace.
    folder: bytes  # a struct file_handle
    name: bytes


class Group:
    """One fanotify descriptor. A group either reports names, or opens each event's file for its reader."""

    def __init__(self, *, reports_names: bool) -> None:
        flags = _NONBLOCK_CLOEXEC_UNLIMITED | _REPORT_FOLDER_AND_NAME * reports_names
        opening = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOATIME
        self.fd = checked(libc.fanotify_init(flags, opening), "fanotify")
        self._pause: asyncio.TimerHandle | None = None

    def mark(self, operation: int, events: int, path: bytes) -> bool:
        """Change a mark, and return whether the kernel and the file system allow that."""
        return not libc.fanotify_mark(self.fd, operation, ctypes.c_uint64(events), syscalls.AT_FDCWD, path)

    def read_in_batches(self, read: Callable[[], None]) -> None:
        """Call `read` when events are waiting, but pause between calls. Meanwhile the kernel merges repeated ones."""
        loop = asyncio.get_running_loop()

        def read_and_pause() -> None:
            loop.remove_reader(self.fd)
            self._pause = loop.call_later(PAUSE_SECONDS, loop.add_reader, self.fd, read_and_pause)
            read()

        loop.add_reader(self.fd, read_and_pause)

    def close(self) -> None:
        """Close a group that is read in batches."""
        if self._pause:
            self._pause.cancel()
        asyncio.get_running_loop().remove_reader(self.fd)
        os.close(self.fd)

    def files(self) -> Iterator[tuple[int, bytes | None]]:
        """Yield the PID and the path of each waiting event. Both are unknown if the file could not be opened."""
        while True:
            try:
                _, _, fd, pid = _EVENT.unpack(os.read(self.fd, _EVENT.size))
            except BlockingIOError:
                return
            except OSError:
                fd = -1
            if fd < 0:
                yield 0, None
            else:
                with syscalls.closing_fd(fd):
                    path = path_of(fd)
                yield pid, path

    def names(self) -> Iterator[NameEvent]:
        with suppress(BlockingIOError):
            while data := os.read(self.fd, 64 << 10):
                at = 0
                while at < len(data):
                    length, _, _, pid = _EVENT.unpack_from(data, at)
                    if length > _HANDLE_OFFSET:
                        start = at + _HANDLE_OFFSET
                        end = start + _HANDLE_HEAD.size + _HANDLE_HEAD.unpack_from(data, start)[0]
                        yield NameEvent(pid, data[start:end], data[end : at + length].partition(b"\0")[0])
                    at += length


def unlimited_group(*, reports_names: bool) -> Group:
    """Create a group under a uid that nobody has. The kernel allows each uid only 128 groups, even root.

    Unlike libc's function, the system call changes the ids of the calling thread alone.
    """
    syscalls.prctl(syscalls.PR_SET_SECUREBITS, _KEEP_CAPABILITIES)
    try:
        with suppress(OSError):  # A container may not have that uid.
            syscall("setresuid", -1, _FIRST_UNUSED_UID + int.from_bytes(os.urandom(3)), -1)
        return Group(reports_names=reports_names)
    finally:
        syscall("setresuid", -1, 0, -1)
        syscalls.prctl(syscalls.PR_SET_SECUREBITS, 0)


def path_of(fd: int) -> bytes:
    return os.readlink(b"/proc/self/fd/%d" % fd).removesuffix(syscalls.DELETED)
