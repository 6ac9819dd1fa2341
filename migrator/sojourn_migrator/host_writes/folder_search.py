"""Searches system folders for the few entries that a user owns or can write to.

The unwritable folders that the search passes through are marked, so that an entry which becomes writable later is found
as well.
"""

import os
import stat
from abc import ABC, abstractmethod
from collections import Counter, deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sojourn.model.record import User
from sojourn.model.tasks import within
from sojourn_migrator.host_writes.watched_folders import WatchedFolders
from sojourn_migrator.linux import fanotify, file_watches
from sojourn_migrator.linux.mount_table import Mount

MAX_ENTRIES = 5000  # One search lists this many entries in writable folders, and as many in the others.
# Unwritable folders are searched this many levels down: in a site's folders, and in other system folders.
_SITE_LEVELS, _PACKAGE_LEVELS = 3, 1
# These events can make an entry writable for the user.
_ACCESS_CHANGES = fanotify.CREATE | fanotify.MOVED_TO | fanotify.ATTRIB | fanotify.ON_FOLDER
_MAX_MARKS = 4 * MAX_ENTRIES


class Entry(NamedTuple):
    """An entry that is searched."""

    path: bytes
    mount: Mount
    levels: int  # how many levels of unwritable folders are searched below it

    def child(self, name: bytes) -> "Entry":
        """Return the entry that an event in this folder names. The name is `.` for the folder itself."""
        return self if name == b"." else Entry(os.path.join(self.path, name), self.mount, self.levels - 1)


class FolderSearch(ABC):
    """Walks and marks the folders. A subclass reads the events, and says what happens to a writable entry."""

    def __init__(self, user: User, watched: WatchedFolders) -> None:
        self._user, self._watched = user, watched
        self._groups: dict[int, fanotify.Group] = {}  # by device, since the kernel will not mix btrfs subvolumes in one
        self._folders: dict[tuple[int, bytes | None], Entry] = {}  # by device and handle

    @abstractmethod
    def _on_writable(self, entry: Entry, status: os.stat_result) -> bool:
        """Deal with an entry that the user can change, and return whether to search below it."""

    @abstractmethod
    def _on_incomplete(self, mount: Mount) -> None:
        """Deal with a mount that has too many entries, or whose folders cannot be marked."""

    @abstractmethod
    def _on_new_group(self, device: int) -> None: ...

    def search_mount(self, mount: Mount, points: set[bytes]) -> None:
        """Search and mark a mount. The search enters none of the other `points`."""
        levels = _SITE_LEVELS if within(mount.path, self._watched.site_folders) else _PACKAGE_LEVELS
        with suppress(OSError):  # The user cannot reach some mounts, such as a container's root, so those are skipped.
            if all(self._may_enter(bytes(up), up.stat()) for up in Path(os.fsdecode(mount.path)).parents):
                self._search(Entry(mount.path, mount, levels), points)

    def _search(self, top: Entry, points: set[bytes]) -> None:
        """Mark an entry and what is below it, breadth first."""
        waiting, listed, is_complete = deque([top]), Counter[bool](), True
        while waiting and listed[True] <= MAX_ENTRIES and len(self._folders) <= _MAX_MARKS:
            path, mount, levels = entry = waiting.popleft()
            if path in points and path != mount.path:
                continue
            with suppress(OSError):  # The entry has gone.
                status = os.lstat(path)
                is_writable = self._user.uid in (0, status.st_uid) or self._allows(path, status, stat.S_IWOTH)
                if is_writable and not self._on_writable(entry, status):
                    continue
                levels = max(levels, _SITE_LEVELS) if path in self._watched.site_folders else levels
                levels = max(levels, 1) if is_writable and self._user.uid else levels
                if not (stat.S_ISDIR(status.st_mode) and levels >= 0 and path in self._watched):
                    continue
                is_complete &= self._mark_folder(Entry(path, mount, levels), status.st_dev, is_writable)
                if levels and listed[is_writable] <= MAX_ENTRIES and self._may_enter(path, status):
                    below = self._list(path)
                    waiting += (Entry(one, mount, levels - 1) for one in below)
                    listed[is_writable] += len(below)
        if waiting or not is_complete:
            self._on_incomplete(top.mount)

    def _list(self, folder: bytes) -> list[bytes]:
        """Return a folder's entries. For root only folders matter, since each folder's mark covers its files."""
        with os.scandir(folder) as entries:
            wanted = (one for one in entries if not one.is_symlink() and (self._user.uid or one.is_dir()))
            return [one.path for one in islice(wanted, MAX_ENTRIES + 1)]

    def _mark_folder(self, folder: Entry, device: int, is_writable: bool) -> bool:
        if device not in self._groups:
            self._groups[device] = fanotify.unlimited_group(reports_names=True)
            self._on_new_group(device)
        if (key := self._key(folder.path, device))[1] is None:
            return False
        self._folders[key] = folder
        events = fanotify.CHANGES if is_writable else _ACCESS_CHANGES
        return self._groups[device].mark(fanotify.ADD_INODE, events | fanotify.ON_CHILD, folder.path)

    def _key(self, folder: bytes, device: int) -> tuple[int, bytes | None]:
        return device, file_watches.handle_of(folder)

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
