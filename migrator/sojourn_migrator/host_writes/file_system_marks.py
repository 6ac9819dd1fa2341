"""Reports a task's changes to names and attributes through marks on whole file systems."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sojourn.model.tasks import within
from sojourn.system.libc import libc
from sojourn_migrator.linux import detached_mounts, fanotify, syscalls
from sojourn_migrator.linux.mount_table import Mount
from sojourn_migrator.messages.keeper import FIRST_TASK_PID


class FileSystemMarks:
    """Calls `record` with each path that the task changes in a folder for which `is_watched` is true."""

    def __init__(self, is_watched: Callable[[bytes], bool], record: Callable[[bytes], None]) -> None:
        self._is_watched, self._record = is_watched, record
        self._group = fanotify.unlimited_group(reports_names=True)
        self._group.read_in_batches(self.read)
        self.points: set[bytes] = set()

    def watch(self, mount: Mount) -> bool:
        """Mark a mount's file system, and return whether its type allows that."""
        is_marked = self._mark(mount.path)
        if not is_marked and mount.file_system == "btrfs":  # Only its top level takes the mark, and no subvolume.
            options = (f"source={mount.device_name}", "subvolid=5")
            with suppress(OSError), syscalls.closing_fd(detached_mounts.create("btrfs", options)) as top:
                is_marked = self._mark(b"/proc/self/fd/%d/." % top)
        if is_marked:
            self.points.add(mount.path)
        return is_marked

    def _mark(self, path: bytes) -> bool:
        return self._group.mark(fanotify.ADD_FILE_SYSTEM, fanotify.CHANGES, path)

    def read(self) -> None:
        names: dict[bytes, set[bytes]] = {}  # those that the task has changed, by the handle of each event's folder
        for event in self._group.names():
            changed = names.setdefault(event.folder, set())
            if event.pid >= FIRST_TASK_PID:
                changed.add(event.name)
        with ExitStack() as stack:  # A mount that stayed open could not be unmounted on the host.
            mounts = {}
            for point in self.points if names else ():
                with suppress(OSError):
                    mounts[point] = stack.enter_context(syscalls.closing_fd(os.open(point, os.O_DIRECTORY)))
            for handle, changed in names.items():
                for folder in self._watched_paths(handle, mounts):
                    for name in changed:
                        self._record(os.path.normpath(os.path.join(folder, name)))

    def _watched_paths(self, handle: bytes, mounts: dict[bytes, int]) -> list[bytes]:
        """Return a folder's watched paths. If it has none, have the kernel leave out its events from now on."""
        with ExitStack() as stack:
            opened = {point: libc.open_by_handle_at(mount, handle, os.O_PATH) for point, mount in mounts.items()}
            fds = {point: stack.enter_context(syscalls.closing_fd(fd)) for point, fd in opened.items() if fd >= 0}
            paths = (path for point, fd in fds.items() if within(path := fanotify.path_of(fd), (point,)))
            if not (watched := list(filter(self._is_watched, paths))) and fds:
                link = b"/proc/self/fd/%d" % min(fds.values())
                self._group.mark(fanotify.IGNORE_ON_INODE, fanotify.CHANGES | fanotify.ON_CHILD, link)
            return watched
