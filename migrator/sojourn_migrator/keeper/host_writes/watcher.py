"""Decides how each mount of a system folder is watched, and keeps what the task has changed."""

import asyncio
import os
import re
import select
from contextlib import suppress
from pathlib import Path

from sojourn.config.paths import STATE_FOLDER
from sojourn.model.record import User
from sojourn.model.tasks import innermost_folder, within
from sojourn_migrator.keeper.host_writes.file_system_marks import FileSystemMarks
from sojourn_migrator.keeper.host_writes.folder_marks import FolderMarks
from sojourn_migrator.linux import fanotify, mount_table, syscalls
from sojourn_migrator.messages.file_view import SYSTEM_FOLDERS, FileView, PathKind, nearest
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, SUPPORT_FOLDER, HostWrite

_WRITES = fanotify.MODIFY | fanotify.CLOSE_WRITE
_KERNEL_FOLDERS = (b"/dev", b"/proc", b"/sys")
_SOJOURNS_FOLDERS = (os.path.dirname(SUPPORT_FOLDER).encode(), bytes(STATE_FOLDER))  # The daemons keep writing there.
_MOUNT_SUMMARY = re.compile(rb"^(?:\S+ ){5}r[ow]", re.MULTILINE)  # a mount's ids and paths, and whether it is read-only
_BUSY_FOLDERS = (b"/", b"/etc", b"/home", b"/var")
# No program reads its own results back from these: Python's bytecode, the records of logins, and CRIU's cache.
_HARMLESS = re.compile(rb".*/__pycache__(/[^/]*)?|/run/utmp|/var/log/(wtmp|btmp|lastlog)|/run/\.?criu\b.*")


def separate_system_folders(view: FileView) -> None:
    """On the home, make each system folder a mount of its own. Writes to the home's files then cause no event."""
    remote = (path for path, mount in mount_table.read().items() if not mount_table.is_local(mount.file_system))
    for folder in sorted({*SYSTEM_FOLDERS, *view.home.local, *view.home.folders} - {*_KERNEL_FOLDERS, *remote}):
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
        self._points: set[bytes] = set()
        self._summary: list[bytes] = []
        self._known_mounts: set[mount_table.Mount] = set()
        # On the home, root can change / itself, and other hosts would not show that.
        self._top = _top_entries() if view and not view.servers and user.uid == 0 else None
        if view is None:
            return
        self._view, self._watched = view, _watched_folders(view)
        self._files = fanotify.unlimited_group(reports_names=False)
        self._whole, self._runs_as_root = FileSystemMarks(self._is_watched, self._record), user.uid == 0
        self._folders = FolderMarks(user, view.home.local, self._whole, self._is_watched, self._record)
        self._mount_changes = select.epoll()  # The event loop cannot wait for EPOLLPRI by itself.
        self._mount_changes.register(os.open("/proc/self/mountinfo", os.O_RDONLY), select.EPOLLPRI | select.EPOLLET)
        self._watch_new_mounts()
        asyncio.get_running_loop().add_reader(self._files.fd, self._read_writes)
        asyncio.get_running_loop().add_reader(self._mount_changes, self._watch_new_mounts)

    def inherit(self, writes: tuple[HostWrite, ...]) -> None:
        self._inherited = writes

    def listed(self) -> tuple[HostWrite, ...]:
        if self._points:
            self._read_writes()
            self._whole.read()
            self._folders.read()
        if self._top is not None and (changed := self._top ^ _top_entries()):
            self._writes.setdefault(b"/", HostWrite(self._view.host, min(changed)[0]))
        return tuple(dict.fromkeys((*self._inherited, *self._writes.values())))[:256]

    def _watch_new_mounts(self) -> None:
        """Watch the pod's mounts, and later those that the host adds, such as a disk in /run/media."""
        self._mount_changes.poll(0)
        table = Path("/proc/self/mountinfo").read_bytes()
        # A restore changes the options of mounts during the freeze, and must not wait for the table to be parsed.
        if (summary := _MOUNT_SUMMARY.findall(table)) == self._summary:
            return
        mounts, self._summary = mount_table.parse(table), summary
        busy = {mounts[point].device for point in _BUSY_FOLDERS if point in mounts}
        if gone := self._known_mounts - set(mounts.values()):
            self._folders.forget(gone)
            self._whole.points -= {mount.path for mount in gone}
        for mount in (one for one in mounts.values() if one not in self._known_mounts):
            is_writable = mount_table.is_local(mount.file_system) and not mount.is_read_only
            path = mount.path
            if is_writable and self._is_watched(path) and self._files.mark(fanotify.ADD_MOUNT, _WRITES, path):
                self._points.add(path)
                # If the mount shows only a part of its file system, users may work in the rest.
                may_mark_whole = self._runs_as_root or not (mount.device in busy or mount.source != mount.device_name)
                if self._view.kind(path) is PathKind.SYSTEM and not (may_mark_whole and self._whole.watch(mount)):
                    self._folders.watch(mount, set(mounts))
        self._known_mounts = set(mounts.values())

    def _is_watched(self, path: bytes) -> bool:
        return nearest(self._watched, path, False)

    def _read_writes(self) -> None:
        for pid, path in self._files.files():
            if path is None:  # The event may have been the task's.
                self._writes[b"/"] = HostWrite(self._view.host, b"/")
            elif pid >= FIRST_TASK_PID:
                self._record(path)

    def _record(self, path: bytes) -> None:
        if self._is_watched(path) and not _HARMLESS.fullmatch(path):
            point = innermost_folder(path, self._points) or b"/"
            if point not in self._writes:
                host = self._view.home.host if self._view.sees_homes(path) else self._view.host
                self._writes[point] = HostWrite(host, path)
                self._files.mark(fanotify.REMOVE_MOUNT, _WRITES, point)


def _watched_folders(view: FileView) -> dict[bytes, bool]:
    """Return whether a folder is watched, for each folder at which that can change."""
    system, unwatched = (*SYSTEM_FOLDERS, *view.home.local), (*_KERNEL_FOLDERS, *_SOJOURNS_FOLDERS, os.getcwdb())

    def is_watched(folder: bytes) -> bool:
        is_system = within(folder, system) and not within(folder, unwatched)
        return is_system and view.kind(folder) in (PathKind.SYSTEM, PathKind.SHARED) and not view.serves(folder)

    return {folder: is_watched(folder) for folder in (*system, *unwatched, *view.folders)}


def _top_entries() -> set[tuple[bytes, int]]:
    """Return the path of each entry of /, with its change time if it is a plain file."""
    with os.scandir(b"/") as entries:
        return {(one.path, one.is_file(follow_symlinks=False) and one.stat().st_ctime_ns) for one in entries}
