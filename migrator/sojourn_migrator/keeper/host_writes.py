"""Notices when a task changes a system folder. No other host has that change, so the task must then stay.

fanotify reports writes to files for the pod's own mounts. It reports new, renamed and removed names only for a whole
file system, and so for every process on the host. Those events would be too many on the file system of `/`, which is
therefore watched in that way only for root's tasks: hardly any system folder there lets other users in.
"""

import asyncio
import ctypes
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from sojourn.model.record import User
from sojourn.model.tasks import within
from sojourn.system.libc import checked, libc
from sojourn_migrator.linux import mount_table, syscalls
from sojourn_migrator.messages.file_view import SYSTEM_FOLDERS, FileView, PathKind
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, SUPPORT_FOLDER, HostWrite

_NONBLOCK_CLOEXEC_UNLIMITED_MARKS, _REPORT_FOLDER_AND_NAME = 0x23, 0xC00
_ADD_MOUNT, _REMOVE_MOUNT, _ADD_FILE_SYSTEM = 0x11, 0x12, 0x101
_WRITES = 0x2 | 0x8  # modified, and closed after writing
_NAME_CHANGES = 0x40 | 0x80 | 0x100 | 0x200 | 0x40000000  # moved from and to, created and deleted, folders too
_EVENT = struct.Struct("I12xii")  # the event's length, a descriptor of the file, and the PID of the process
_HANDLE_OFFSET, _HANDLE_HEAD = _EVENT.size + 12, struct.Struct("I4x")  # The folder's handle precedes the name.
_KEEP_CAPABILITIES = 0x4  # SECBIT_NO_SETUID_FIXUP
_FIRST_UNUSED_UID = 0xF0000000
_KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")
# No program reads its own results back from these: Python's bytecode, the records of logins, and CRIU's cache.
_HARMLESS = re.compile(rb".*/__pycache__(/[^/]*)?|/run/utmp|/var/log/(wtmp|btmp|lastlog)|/run/\.?criu\b.*")


def separate_system_folders(view: FileView) -> None:
    """On the home, make each system folder a mount of its own. Writes to the home's files then cause no event."""
    for folder in sorted({*SYSTEM_FOLDERS, *view.home.local, *view.home.folders} - {*_KERNEL_FOLDERS}):
        if folder in view.home.folders or (os.path.isdir(folder) and not os.path.islink(folder)):
            with suppress(FileNotFoundError, PermissionError):  # A share may deny root, and is not watched anyway.
                if os.path.realpath(folder) == folder:
                    syscalls.mount(folder, folder, flags=syscalls.MS_BIND | syscalls.MS_REC)


class HostWrites:
    """Keeps the first path that the task has changed on each mount of a system folder."""

    def __init__(self, view: FileView | None, user: User) -> None:
        """Without a view, nothing is watched."""
        self._writes: dict[bytes, HostWrite] = {}  # by mount point
        self._inherited: tuple[HostWrite, ...] = ()
        self._points: list[bytes] = []
        self._named_points: list[bytes] = []  # those whose file systems are watched for names
        # On the home, root can change / itself, and other hosts would not show that.
        self._top = _top_entries() if view and not view.is_away and user.uid == 0 else None
        if view is None:
            return
        self._view, self._unwatched = view, (*_KERNEL_FOLDERS, SUPPORT_FOLDER.encode(), os.getcwdb())
        self._write_group, self._name_group = _new_group(0), _new_group(_REPORT_FOLDER_AND_NAME)
        mounts = mount_table.read()
        busy = {mounts[point].device for point in (b"/", b"/etc", b"/home", b"/var") if point in mounts}
        for path, mount in mounts.items():
            is_watched = mount_table.is_local(mount.file_system) and not mount.is_read_only and self._is_watched(path)
            if is_watched and _mark(self._write_group, _ADD_MOUNT, _WRITES, path):
                self._points.append(path)
                # Not every type of file system can be watched in this way.
                is_affordable = view.kind(path) is PathKind.SYSTEM and (user.uid == 0 or mount.device not in busy)
                if is_affordable and _mark(self._name_group, _ADD_FILE_SYSTEM, _NAME_CHANGES, path):
                    self._named_points.append(path)
        asyncio.get_running_loop().add_reader(self._write_group, self._read_writes)
        asyncio.get_running_loop().add_reader(self._name_group, self._read_names)

    def inherit(self, writes: tuple[HostWrite, ...]) -> None:
        self._inherited = writes

    def listed(self) -> tuple[HostWrite, ...]:
        if self._points:
            self._read_writes()
            self._read_names()
        if self._top is not None and (changed := self._top ^ _top_entries()):
            self._writes.setdefault(b"/", HostWrite(self._view.host, min(changed)[0]))
        return tuple(dict.fromkeys((*self._inherited, *self._writes.values())))[:256]

    def _is_watched(self, path: bytes) -> bool:
        view = self._view
        is_system = within(path, (*SYSTEM_FOLDERS, *view.home.local)) and not within(path, self._unwatched)
        return is_system and view.kind(path) in (PathKind.SYSTEM, PathKind.SHARED)

    def _read_writes(self) -> None:
        for fd, pid, _ in self._events(self._write_group, _EVENT.size):
            with syscalls.closing_fd(fd):
                if pid >= FIRST_TASK_PID:
                    self._record(_path_of(fd))

    def _read_names(self) -> None:
        for _, pid, event in self._events(self._name_group, 64 << 10):
            if pid >= FIRST_TASK_PID:
                handle = event[_HANDLE_OFFSET:]
                name = handle[_HANDLE_HEAD.size + _HANDLE_HEAD.unpack_from(handle)[0] :].partition(b"\0")[0]
                if folder := next(self._folders(handle), None):
                    self._record(os.path.join(folder, name))

    def _folders(self, handle: bytes) -> Iterator[bytes]:
        """Yield the path of a handle's folder on each watched mount that has it."""
        for point in self._named_points:
            with suppress(OSError), syscalls.closing_fd(os.open(point, os.O_RDONLY | os.O_DIRECTORY)) as mount:
                with syscalls.closing_fd(checked(libc.open_by_handle_at(mount, handle, os.O_PATH))) as fd:
                    path = _path_of(fd)
                yield from [path] if within(path, (point,)) else []

    def _events(self, group: int, size: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield the descriptor, the PID and the whole record of each waiting event."""
        while True:
            try:
                data = os.read(group, size)
            except BlockingIOError:
                return
            except OSError:  # The event's file cannot be opened.
                data = _EVENT.pack(_EVENT.size, -1, 0)
            while data:
                length, fd, pid = _EVENT.unpack_from(data)
                if fd < 0 and length == _EVENT.size:  # Events were lost, and any of them may have been the task's.
                    self._writes[b"/"] = HostWrite(self._view.host, b"/")
                else:
                    yield fd, pid, data[:length]
                data = data[length:]

    def _record(self, path: bytes) -> None:
        if self._is_watched(path) and not _HARMLESS.fullmatch(path):
            point = max((point for point in self._points if within(path, (point,))), key=len, default=b"/")
            if point not in self._writes:
                host = self._view.home.host if self._view.sees_homes(path) else self._view.host
                self._writes[point] = HostWrite(host, path)
                _mark(self._write_group, _REMOVE_MOUNT, _WRITES, point)


def _top_entries() -> set[tuple[bytes, int]]:
    """Return the path of each entry of /, with its change time if it is a plain file."""
    with os.scandir(b"/") as entries:
        return {(one.path, one.is_file(follow_symlinks=False) and one.stat().st_ctime_ns) for one in entries}


def _path_of(fd: int) -> bytes:
    return os.readlink(b"/proc/self/fd/%d" % fd).removesuffix(syscalls.DELETED)


def _mark(group: int, operation: int, events: int, point: bytes) -> bool:
    return not libc.fanotify_mark(group, operation, ctypes.c_uint64(events), syscalls.AT_FDCWD, point)


def _new_group(reporting: int) -> int:
    """Create a fanotify group under a uid that nobody has. The kernel allows each uid only 128 groups, even root."""
    syscalls.prctl(syscalls.PR_SET_SECUREBITS, _KEEP_CAPABILITIES)
    try:
        with suppress(OSError):  # A container may not have that uid.
            os.seteuid(_FIRST_UNUSED_UID + int.from_bytes(os.urandom(3)))
        flags = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOATIME
        return checked(libc.fanotify_init(_NONBLOCK_CLOEXEC_UNLIMITED_MARKS | reporting, flags), "fanotify")
    finally:
        os.seteuid(0)
        syscalls.prctl(syscalls.PR_SET_SECUREBITS, 0)
