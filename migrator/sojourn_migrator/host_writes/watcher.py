"""Decides how each mount of a system folder is watched, and keeps what the task has changed."""

import asyncio
import os
import re
import select
from contextlib import suppress
from pathlib import Path

from sojourn.model.record import User
from sojourn.model.tasks import innermost_folder
from sojourn_migrator.host_writes.file_system_marks import FileSystemMarks
from sojourn_migrator.host_writes.folder_marks import FolderMarks
from sojourn_migrator.host_writes.watched_folders import KERNEL_FOLDERS, WatchedFolders, may_have_users
from sojourn_migrator.linux import fanotify, mount_table, syscalls
from sojourn_migrator.messages.file_view import SYSTEM_FOLDERS, FileView, PathKind
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, HostWrite, WatchEntries

_WRITES = fanotify.MODIFY | fanotify.CLOSE_WRITE
_MOUNT_SUMMARY = re.compile(rb"^(?:\S+ ){5}r[ow]", re.MULTILINE)  # a mount's ids and paths, and whether it is read-only
# No program reads its own results back from these: Python's bytecode, the records of logins, and CRIU's cache.
_HARMLESS = re.compile(rb".*/__pycache__(/[^/]*)?|/run/utmp|/var/log/(wtmp|btmp|lastlog)|/run/\.?criu\b.*")


def separate_system_folders(view: FileView) -> None:
    """On the home, make each system folder a mount of its own. Writes to the home's files then cause no event."""
    remote = (path for path, mount in mount_table.read().items() if not mount_table.is_local(mount.file_system))
    for folder in sorted({*SYSTEM_FOLDERS, *view.home.local, *view.home.folders} - {*KERNEL_FOLDERS, *remote}):
        if folder in view.home.folders or (os.path.isdir(folder) and not os.path.islink(folder)):
            with suppress(FileNotFoundError, PermissionError):  # A share may deny root, and is not watched anyway.
                if os.path.realpath(folder) == folder:
                    syscalls.mount(folder, folder, flags=syscalls.MS_BIND | syscalls.MS_REC)


class HostWrites:
    """Keeps the first path that the task has changed on each mount of a system folder."""

    def __init__(self, view: FileView | None, user: User, searched_points: tuple[bytes, ...]) -> None:
        """Without a view, nothing is watched. The migrator searches the mounts at `searched_points`."""
        self._writes: dict[bytes, HostWrite] = {}  # by mount point
        self._inherited: tuple[HostWrite, ...] = ()
        self._points: set[bytes] = set()
        self._summary: list[bytes] = []
        self._known_mounts: set[mount_table.Mount] = set()
        # On the home, root can change / itself, and other hosts would not show that.
        self._top = _top_entries() if view and not view.servers and user.uid == 0 else None
        if view is None:
            return
        self._view, self._watched = view, WatchedFolders(view)
        self._files = fanotify.unlimited_group(reports_names=False)
        self._whole, self._runs_as_root = FileSystemMarks(self._watched.__contains__, self._record), user.uid == 0
        self._folders = FolderMarks(user, self._watched, self._whole, self._record)
        self._mount_changes = select.epoll()  # The event loop cannot wait for EPOLLPRI by itself.
        self._mount_changes.register(os.open("/proc/self/mountinfo", os.O_RDONLY), select.EPOLLPRI | select.EPOLLET)
        self._watch_new_mounts(searched_points)
        asyncio.get_running_loop().add_reader(self._files.fd, self._read_writes)
        asyncio.get_running_loop().add_reader(self._mount_changes, self._watch_new_mounts)

    def inherit(self, writes: tuple[HostWrite, ...]) -> None:
        self._inherited = writes

    def add_findings(self, findings: WatchEntries) -> None:
        self._folders.add_findings(findings, {mount.path for mount in self._known_mounts})

    def listed(self) -> tuple[HostWrite, ...]:
        if self._points:
            self._read_writes()
            self._whole.read()
            self._folders.read()
        if self._top is not None and (changed := self._top ^ _top_entries()):
            self._writes.setdefault(b"/", HostWrite(self._view.host, min(changed)[0]))
        return tuple(dict.fromkeys((*self._inherited, *self._writes.values())))[:256]

    def _watch_new_mounts(self, searched_points: tuple[bytes, ...] = ()) -> None:
        """Watch the pod's mounts, and later those that the host adds, such as a disk in /run/media."""
        self._mount_changes.poll(0)
        table = Path("/proc/self/mountinfo").read_bytes()
        # A restore changes the options of mounts during the freeze, and must not wait for the table to be parsed.
        if (summary := _MOUNT_SUMMARY.findall(table)) == self._summary:
            return
        mounts, self._summary = mount_table.parse(table), summary
        if gone := self._known_mounts - set(mounts.values()):
            self._folders.forget(gone)
            self._whole.points -= {mount.path for mount in gone}
        for mount in (one for one in mounts.values() if one not in self._known_mounts):
            if not (self._watched.has_mount(mount) and self._files.mark(fanotify.ADD_MOUNT, _WRITES, mount.path)):
                continue
            self._points.add(mount.path)
            may_mark_whole = self._runs_as_root or not may_have_users(mount, mounts)
            if self._view.kind(mount.path) is not PathKind.SYSTEM or (may_mark_whole and self._whole.watch(mount)):
                continue
            if mount.path in searched_points:
                self._folders.searched_by_migrator[mount.path] = mount
            else:
                self._folders.search_mount(mount, set(mounts))
        self._known_mounts = set(mounts.values())

    def _read_writes(self) -> None:
        for pid, path in self._files.files():
            if path is None:  # The event may have been the task's.
                self._writes[b"/"] = HostWrite(self._view.host, b"/")
            elif pid >= FIRST_TASK_PID:
                self._record(path)

    def _record(self, path: bytes) -> None:
        if path in self._watched and not _HARMLESS.fullmatch(path):
            point = innermost_folder(path, self._points) or b"/"
            if point not in self._writes:
                host = self._view.home.host if self._view.sees_homes(path) else self._view.host
                self._writes[point] = HostWrite(host, path)
                self._files.mark(fanotify.REMOVE_MOUNT, _WRITES, point)


def _top_entries() -> set[tuple[bytes, int]]:
    """Return the path of each entry of /, with its change time if it is a plain file."""
    with os.scandir(b"/") as entries:
        return {(one.path, one.is_file(follow_symlinks=False) and one.stat().st_ctime_ns) for one in entries}
