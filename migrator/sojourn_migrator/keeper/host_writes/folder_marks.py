"""Reports a task's changes to names and attributes through marks on folders.

A search finds the few entries that the user owns or can write to. The unwritable folders that the search passes through
are marked too, so that an entry which becomes writable later is found as well.
"""

import os
import stat
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sojourn.model.record import User
from sojourn.model.tasks import within
from sojourn_migrator.keeper.host_writes.file_system_marks import FileSystemMarks
from sojourn_migrator.linux import fanotify, file_watches, mount_table
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages.file_view import SITE_FOLDERS
from sojourn_migrator.messages.keeper import FIRST_TASK_PID

MAX_ENTRIES = 5000  # One search lists this many entries in writable folders, and as many in the others.
# Unwritable folders are searched this many levels down: in SITE_FOLDERS and files.local, and in other system folders.
_SITE_LEVELS, _PACKAGE_LEVELS = 3, 1
# These events can make an entry writable for the user.
_ACCESS_CHANGES = fanotify.CREATE | fanotify.MOVED_TO | fanotify.ATTRIB | fanotify.ON_FOLDER
_MAX_MARKS = 4 * MAX_ENTRIES


class _Entry(NamedTuple):
    """An entry that is searched."""

    path: bytes
    mount: Mount
    levels: int  # how many levels of unwritable folders are searched below it


class FolderMarks:
    """Calls `record` with each path that the task changes. If a search cannot finish, `whole` watches the mount."""

    def __init__(
        self,
        user: User,
        local: tuple[bytes, ...],
        whole: FileSystemMarks,
        is_watched: Callable[[bytes], bool],
        record: Callable[[bytes], None],
    ) -> None:
        self._user, self._site_folders, self._whole = user, SITE_FOLDERS + local, whole
        self._is_watched, self._record = is_watched, record
        self._groups: dict[int, fanotify.Group] = {}  # by device, since the kernel will not mix btrfs subvolumes in one
        self._folders: dict[tuple[int, bytes], _Entry] = {}  # by device and handle

    def watch(self, mount: Mount, points: set[bytes]) -> None:
        """Search and mark a mount. `points` has all of the pod's mount points."""
        levels = _SITE_LEVELS if within(mount.path, self._site_folders) else _PACKAGE_LEVELS
        with suppress(OSError):  # The user cannot reach some mounts, such as a container's root, so those are skipped.
            if all(self._may_enter(bytes(up), up.stat()) for up in Path(os.fsdecode(mount.path)).parents):
                self._search(_Entry(mount.path, mount, levels), points)

    def forget(self, gone: set[Mount]) -> None:
        self._folders = {key: folder for key, folder in self._folders.items() if folder.mount not in gone}
        for device in self._groups.keys() - {device for device, _ in self._folders}:
            self._groups.pop(device).close()

    def read(self) -> None:
        for device in list(self._groups):
            self._read(device)

    def _read(self, device: int) -> None:
        changed_by_others = set()
        for event in self._groups[device].names():
            if folder := self._folders.get((device, event.folder)):
                path = os.path.normpath(os.path.join(folder.path, event.name))
                if event.pid >= FIRST_TASK_PID:
                    self._record(path)
                elif folder.mount.path not in self._whole.points:
                    changed_by_others.add(_Entry(path, folder.mount, folder.levels - (path != folder.path)))
        points = set(mount_table.read()) if changed_by_others else set()
        for entry in changed_by_others:
            self._search(entry, points)

    def _search(self, top: _Entry, points: set[bytes]) -> None:
        """Mark an entry and what is below it, breadth first. The search enters no other mount."""
        waiting, listed, is_complete = deque([top]), Counter[bool](), True
        while waiting and listed[True] <= MAX_ENTRIES and len(self._folders) <= _MAX_MARKS:
            path, mount, levels = waiting.popleft()
            if path in points and path != mount.path:
                continue
            with suppress(OSError):  # The entry has gone.
                status = os.lstat(path)
                is_writable = self._user.uid in (0, status.st_uid) or self._allows(path, status, stat.S_IWOTH)
                if is_writable and stat.S_ISREG(status.st_mode):
                    self._mark_file(path)
                levels = max(levels, _SITE_LEVELS) if path in self._site_folders else levels
                levels = max(levels, 1) if is_writable and self._user.uid else levels
                if not (stat.S_ISDIR(status.st_mode) and levels >= 0 and self._is_watched(path)):
                    continue
                is_complete &= self._mark_folder(_Entry(path, mount, levels), status.st_dev, is_writable)
                if levels and listed[is_writable] <= MAX_ENTRIES and self._may_enter(path, status):
                    below = self._list(path)
                    waiting += (_Entry(one, mount, levels - 1) for one in below)
                    listed[is_writable] += len(below)
        if waiting or not is_complete:
            self._whole.watch(top.mount)

    def _list(self, folder: bytes) -> list[bytes]:
        """Return a folder's entries. For root only folders matter, since each folder's mark covers its files."""
        with os.scandir(folder) as entries:
            wanted = (one for one in entries if not one.is_symlink() and (self._user.uid or one.is_dir()))
            return [one.path for one in islice(wanted, MAX_ENTRIES + 1)]

    def _mark_folder(self, folder: _Entry, device: int, is_writable: bool) -> bool:
        if device not in self._groups:
            self._groups[device] = fanotify.unlimited_group(reports_names=True)
            self._groups[device].read_in_batches(partial(self._read, device))
        if (handle := file_watches.handle_of(folder.path)) is None:
            return False
        self._folders[device, handle] = folder
        events = fanotify.CHANGES if is_writable else _ACCESS_CHANGES
        return self._groups[device].mark(fanotify.ADD_INODE, events | fanotify.ON_CHILD, folder.path)

    def _mark_file(self, path: bytes) -> None:
        """Mark a file in its folder's group. On an overlay, the file itself has another device number."""
        if group := self._groups.get(os.lstat(os.path.dirname(path)).st_dev):
            group.mark(fanotify.ADD_INODE, fanotify.ATTRIB | fanotify.MODIFY, path)

    def _may_enter(self, path: bytes, status: os.stat_result) -> bool:
        return self._user.uid in (0, status.st_uid) or self._allows(path, status, stat.S_IXOTH)

    def _allows(self, path: bytes, status: os.stat_result, bit: int) -> bool:
        """Return whether a file's group, its ACL or its bits for others may give the user a right."""
        if status.st_mode & bit or not status.st_mode & bit << 3:
            return bool(status.st_mode & bit)
        with suppress(OSError):
            is_member = status.st_gid in (self._user.gid, *self._user.groups)
            return is_member or bool(os.getxattr(path, "system.posix_acl_access", follow_symlinks=False))
        return False
