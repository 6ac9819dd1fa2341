"""Reports a task's changes to names and attributes through marks on the folders and files that its user can change."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sojourn.model.record import User
from sojourn.model.tasks import innermost_folder
from sojourn_migrator.host_writes.file_system_marks import FileSystemMarks
from sojourn_migrator.host_writes.folder_search import Entry, FolderSearch
from sojourn_migrator.host_writes.watched_folders import WatchedFolders
from sojourn_migrator.linux import fanotify, mount_table
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages.keeper import FIRST_TASK_PID, WatchEntries


class FolderMarks(FolderSearch):
    """Calls `record` with each path that the task changes. If a search cannot finish, `whole` watches the mount."""

    def __init__(
        self, user: User, watched: WatchedFolders, whole: FileSystemMarks, record: Callable[[bytes], None]
    ) -> None:
        super().__init__(user, watched)
        self._whole, self._record = whole, record
        self.searched_by_migrator: dict[bytes, Mount] = {}

    def add_findings(self, findings: WatchEntries, points: set[bytes]) -> None:
        """Search and mark the entries that the migrator's search has found."""
        for mount in filter(None, map(self.searched_by_migrator.get, findings.incomplete_points)):
            self._on_incomplete(mount)
        for path, levels in findings.entries:
            if (point := innermost_folder(path, points)) in self.searched_by_migrator:
                self._search(Entry(path, self.searched_by_migrator[point], levels), points)

    def forget(self, gone: set[Mount]) -> None:
        self.searched_by_migrator = {path: one for path, one in self.searched_by_migrator.items() if one not in gone}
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
                if event.pid >= FIRST_TASK_PID:
                    self._record(folder.child(event.name).path)
                elif folder.mount.path not in self._whole.points:
                    changed_by_others.add(folder.child(event.name))
        points = set(mount_table.read()) if changed_by_others else set()
        for entry in changed_by_others:
            self._search(entry, points)

    def _on_writable(self, entry: Entry, status: os.stat_result) -> bool:
        """Mark a file in its folder's group. On an overlay, the file itself has another device number."""
        if stat.S_ISREG(status.st_mode) and entry.path != entry.mount.path:
            with suppress(OSError):
                device = os.lstat(folder := os.path.dirname(entry.path)).st_dev
                # An event names the file's folder, which only the migrator's search may have seen.
                if self._key(folder, device) not in self._folders:
                    self._mark_folder(Entry(folder, entry.mount, 0), device, is_writable=False)
                self._groups[device].mark(fanotify.ADD_INODE, fanotify.ATTRIB | fanotify.MODIFY, entry.path)
        return True

    def _on_incomplete(self, mount: Mount) -> None:
        self._whole.watch(mount)

    def _on_new_group(self, device: int) -> None:
        self._groups[device].read_in_batches(partial(self._read, device))
