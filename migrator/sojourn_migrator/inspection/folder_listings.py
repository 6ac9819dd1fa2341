"""Reports the folders that a task opens, to find a walker that keeps no folder open for long."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sojourn.model.tasks import TaskSpec, innermost_folder, within
from sojourn.system.served_mounts import FILE_SYSTEM
from sojourn_migrator.linux import fanotify, mount_table, syscalls
from sojourn_migrator.messages.file_view import SYSTEM_FOLDERS

_MAX_EVENTS = 20_000  # in one look


class FolderListings:
    """Watches a process's mounts. Before Linux 6.0 it reports nothing, since every opened file would be an event."""

    def __init__(self, spec: TaskSpec, pid: int) -> None:
        """This blocks, but asks only the shares that hold the task's first working folder and the user's folder."""
        self._group: fanotify.Group | None = None
        self._lock = threading.Lock()
        self._uid = 0  # Reading an event opens its folder, which a share may allow only the user.
        self._own = (*spec.own_folders, *(spec.home.folders if spec.home else ()))
        with suppress(OSError):
            mounts = mount_table.parse(Path(f"/proc/{pid}/mountinfo").read_bytes())
            self._group = fanotify.Group(reports_names=False)
            in_use = {innermost_folder(folder, mounts) for folder in (spec.home.in_use if spec.home else ())}
            for path, mount in mounts.items():
                is_local_or_served = (
                    mount_table.is_local(mount.file_system) or mount.file_system == f"fuse.{FILE_SYSTEM}"
                )
                if (is_local_or_served or path in in_use) and self._counts(path):
                    self._uid = self._uid if is_local_or_served else spec.user.uid
                    with syscalls.with_fsuid(0 if is_local_or_served else self._uid):
                        _mark(self._group, b"/proc/%d/root%s" % (pid, path))

    def take(self) -> Iterator[tuple[int, bytes]]:
        """Yield each process and folder since the last call."""
        with self._lock, syscalls.with_fsuid(self._uid):
            events = list(islice(self._group.files(), _MAX_EVENTS)) if self._group else []
        return ((pid, path) for pid, path in events if path and self._counts(path))

    def close(self) -> None:
        """Stop watching. This blocks for some milliseconds."""
        with self._lock:
            group, self._group = self._group, None
        if group:
            os.close(group.fd)

    def _counts(self, path: bytes) -> bool:
        """Return whether a listing counts. System folders do not, since programs list them to find their modules."""
        return not within(path, SYSTEM_FOLDERS) or within(path, self._own)


def _mark(group: fanotify.Group, point: bytes) -> None:
    if group.mark(fanotify.IGNORE_ON_MOUNT, fanotify.OPEN, point):
        group.mark(fanotify.ADD_MOUNT, fanotify.OPEN | fanotify.ON_FOLDER, point)
