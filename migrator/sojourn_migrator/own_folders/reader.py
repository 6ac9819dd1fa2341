"""Reads a task's own folders for `sojourn cp`, with the rights of the user who asks. The functions block."""

import ctypes
import errno
import heapq
import os
import stat
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from sojourn.messages.task_requests import OwnEntry, OwnFilePart, OwnListing
from sojourn.model.record import User
from sojourn.system.libc import libc, syscall
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.own_folders.loop_device import LoopDevice

T = TypeVar("T")
_MAX_ENTRIES = 200  # Each may have a link's target of 4 KiB.
_RESOLVE_NO_XDEV, _RESOLVE_BENEATH = 0x1, 0x8
_UNMOUNT_SECONDS = 10.0


def mount_left_image(path: Path) -> int:
    """Mount an ended task's image read-only, once the kernel has unmounted it from the pod. Return the mount."""
    deadline = time.monotonic() + _UNMOUNT_SECONDS
    while True:
        try:
            return LoopDevice(path).mount(read_only=True)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def as_user(user: User, work: Callable[[], T]) -> T:
    """Do the work in a thread that has the user's ids and groups for file access, and that ends afterwards."""

    def switched() -> T:
        groups = (ctypes.c_uint32 * len(user.groups))(*user.groups)
        syscall("setgroups", len(groups), ctypes.addressof(groups))  # libc's function would change every thread.
        libc.setfsgid(user.gid)
        libc.setfsuid(user.uid)  # This also drops root's capabilities over files.
        if libc.setfsuid(-1) & 0xFFFFFFFF != user.uid:
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(switched).result()


def list_path(top: int, path: bytes, after: bytes) -> OwnListing:
    """Describe a path below the folder `top`. For a folder, add the entries whose names come next after `after`."""
    with syscalls.closing_fd(_resolve(top, path)) as handle:
        entry = _describe(handle, b"")
        if not stat.S_ISDIR(entry.mode):
            return OwnListing(entry)
        with syscalls.closing_fd(syscalls.open_noatime(".", os.O_RDONLY | os.O_DIRECTORY, handle)) as folder:
            later = (name for name in map(os.fsencode, os.listdir(folder)) if name > after)
            names, entries = heapq.nsmallest(_MAX_ENTRIES, later), []
            for name in names:
                with suppress(FileNotFoundError), syscalls.closing_fd(_resolve(folder, name)) as child:
                    entries.append(_describe(child, name))
            return OwnListing(entry, tuple(entries), names[-1] if len(names) == _MAX_ENTRIES else None)


def read_part(top: int, path: bytes, offset: int) -> OwnFilePart:
    """Return the next data of a regular file below the folder `top`, from `offset` on."""
    with syscalls.closing_fd(_resolve(top, path)) as handle:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        with syscalls.closing_fd(syscalls.open_noatime(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)) as fd:
            size = os.fstat(fd).st_size
            try:
                start = os.lseek(fd, offset, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return OwnFilePart(max(offset, size), b"", is_last=True)  # The rest of the file is a hole.
            data = os.pread(fd, MIB, start)
            return OwnFilePart(start, data, is_last=not data or start + len(data) >= size)


def _resolve(top: int, path: bytes) -> int:
    """Open a path with O_PATH. No link leads out of `top`, and a link at the end is not followed."""
    how = (ctypes.c_uint64 * 3)(os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, _RESOLVE_BENEATH | _RESOLVE_NO_XDEV)
    name = ctypes.create_string_buffer(path or b".")
    try:
        return syscall("openat2", top, ctypes.addressof(name), ctypes.addressof(how), ctypes.sizeof(how))
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise OSError(error.errno, "A link on its path is absolute, or leads out of the folder") from None
        raise


def _describe(handle: int, name: bytes) -> OwnEntry:
    status = os.fstat(handle)
    target = os.readlink(b"", dir_fd=handle) if stat.S_ISLNK(status.st_mode) else b""
    return OwnEntry(name, status.st_mode, status.st_mtime_ns, target)
