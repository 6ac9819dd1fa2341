"""Finds the files that inotify watches are on. The kernel shows only an inode number and a file handle for each."""

import errno
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from sojourn.system.libc import libc
from sojourn.system.procfs import read
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.file_watches import InotifyWatch, handle_of, watched_by
from sojourn_migrator.messages.keeper import SUPPORT_FOLDER
from sojourn_migrator.supplements.base import TaskProcesses

# The number of entries that are searched where file handles cannot be opened, as on an overlay.
MAX_ENTRIES = 100_000
_OFTEN_WATCHED = (b"/etc", b"/var/spool", b"/var/log", b"/usr/share/dbus-1")
_MOUNT = re.compile(rb"^(\d+) \d+ (\d+):(\d+) \S+ (\S+)", re.MULTILINE)
_MOUNT_AND_INODE = re.compile(r"^mnt_id:\t(\d+)\nino:\t(\d+)", re.MULTILINE)


@contextmanager
def path_link(path: bytes) -> Iterator[bytes]:
    """Yield a link in /proc to the file at a path, even if that is a symbolic link. No watch reports this open."""
    fd = os.open(path, os.O_PATH | (0 if is_proc_link(path) else os.O_NOFOLLOW))
    try:
        yield b"/proc/self/fd/%d" % fd
    finally:
        os.close(fd)


def is_proc_link(path: bytes) -> bool:
    """Return whether a path leads through a process's folder in /proc, as the path of a deleted file does."""
    return bool(re.fullmatch(rb"/proc/\d+/(fd/\d+|cwd|exe)", path))


class PathFinder:
    """Finds the paths of watched files, as the task sees those paths."""

    def __init__(self, task: TaskProcesses) -> None:
        first = task.shepherd or task.pids[0]
        self._task, self._root = task, b"/proc/%d/root" % first
        self._devices: dict[int, int] = {}  # by mount id
        self._mounts: list[tuple[bytes, int]] = []
        # Whether a folder was skipped, because access was denied or a watch would have reported its listing.
        self.is_partial = False
        with open(f"/proc/{first}/mountinfo", "rb") as mounts:
            for mount, major, minor, path in _MOUNT.findall(mounts.read()):
                self._devices[int(mount)] = device = os.makedev(int(major), int(minor))
                self._mounts.append((re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path), device))
        # The task's own folders can also be reached through the host's, by paths that mean nothing on another host.
        self._mounts.sort(key=lambda mount: not task.isolation.travels(task.spec, mount[0]))

    def by_handle(self, watches: Iterable[InotifyWatch]) -> dict[InotifyWatch, bytes]:
        """Return the path of each watch whose file can be opened by its file handle."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._by_handle, [watch for watch in watches if watch.handle]).result()

    def _by_handle(self, watches: list[InotifyWatch]) -> dict[InotifyWatch, bytes]:
        """Open the handles from each mount as the working folder, because a watch could report an open of the mount."""
        syscalls.unshare(syscalls.CLONE_FS)
        found = dict[InotifyWatch, bytes]()
        for mount, device in self._mounts:
            if here := [watch for watch in watches if watch.device == device and watch not in found]:
                with self._noting_denial():
                    os.chdir(self._root + mount)
                    for watch in here:
                        if (fd := libc.open_by_handle_at(syscalls.AT_FDCWD, watch.handle, os.O_PATH)) >= 0:
                            try:
                                if self.is_at(watch, path := os.readlink(b"/proc/self/fd/%d" % fd)):
                                    found[watch] = path
                            finally:
                                os.close(fd)
        return found

    def by_search(self, watches: Iterable[InotifyWatch]) -> dict[InotifyWatch, bytes]:
        """Return the path of each watch whose file is found by a search for its inode number."""
        found, left = dict[InotifyWatch, bytes](), dict[int, list[InotifyWatch]]()
        for watch in watches:
            left.setdefault(watch.inode, []).append(watch)
        devices = {watch.device for same_inode in left.values() for watch in same_inode}
        for path, inode in self._candidates(devices) if left else ():
            for watch in [watch for watch in left.get(inode, ()) if self.is_at(watch, path)]:
                found[watch] = path
                left[inode].remove(watch)
                if not left[inode]:
                    del left[inode]
            if not left:
                break
        return found

    def is_at(self, watch: InotifyWatch, path: bytes) -> bool:
        with self._noting_denial(), self.file_of(watch, path):
            return True
        return False

    @contextmanager
    def file_of(self, watch: InotifyWatch, path: bytes) -> Iterator[bytes]:
        """Yield a link to the watched file and never to another, even if the user changes where the path leads."""
        with path_link(self._callers_path(path)) as link:
            device, inode = self._identity_of(link)
            is_alike = inode == watch.inode and device in (watch.device, None)
            # On an overlay, a file and a folder can have the same inode number.
            if not is_alike or (watch.handle and handle_of(link) not in (watch.handle, None)):
                raise FileNotFoundError(errno.ENOENT, "The watched file is no longer there", path)
            yield link

    def file_type(self, path: bytes) -> int:
        with path_link(self._callers_path(path)) as link:
            return syscalls.file_type(link)

    def _callers_path(self, path: bytes) -> bytes:
        return path if is_proc_link(path) else self._root + path

    def _identity(self, path: bytes) -> tuple[int | None, int]:
        with self._noting_denial(), path_link(self._callers_path(path)) as link:
            return self._identity_of(link)
        return None, -1

    def _identity_of(self, link: bytes) -> tuple[int | None, int]:
        """Return a file's device and inode. The device is None on an internal mount, such as that of memfds."""
        match = _MOUNT_AND_INODE.search(read(link.decode().replace("/fd/", "/fdinfo/")))
        return (self._devices.get(int(match[1])), int(match[2])) if match else (None, -1)

    def _candidates(self, devices: set[int]) -> Iterator[tuple[bytes, int]]:
        """Yield paths with their inode numbers: first the files that the task uses, then the contents of folders."""
        links = [b"/proc/%d/%s" % (pid, name) for pid in self._task.pids for name in (b"cwd", b"exe")]
        links += [file.link.encode() for file in self._task.descriptors if file.target.startswith(b"/")]
        names = {}
        for link in links:
            with suppress(OSError):
                names[link] = os.readlink(link)
        mounts = [mount for mount, device in self._mounts if device in devices]
        working_folders = (name for link, name in names.items() if link.endswith(b"cwd") and name != b"/")
        likely = [SUPPORT_FOLDER.encode(), *self._task.spec.own_folders, *working_folders, *_OFTEN_WATCHED]
        for path in dict.fromkeys([*names.values(), *likely, *mounts]):
            yield path, self._identity(path)[1]
        for link in (link for link, name in names.items() if name.endswith(syscalls.DELETED)):
            yield link, self._identity(link)[1]
        seen, budget, read_watched = set[bytes](), MAX_ENTRIES, watched_by(self._task.pids).read_watched
        for tops in (likely, mounts):
            if tops is mounts and self.is_partial:  # The file is most likely in a folder that was skipped.
                return
            folders = deque(tops)
            while folders and budget > 0:
                if (folder := folders.popleft()) not in seen and self._may_list(folder, devices, read_watched):
                    seen.add(folder)
                    with self._noting_denial(), syscalls.scan_folder(self._root + folder) as (_, entries):
                        for entry in entries:
                            budget, path = budget - 1, os.path.join(folder, os.fsencode(entry.name))
                            if entry.is_dir(follow_symlinks=False):
                                folders.append(path)
                                # On an overlay, a folder's listed inode number differs from its real one.
                                yield path, entry.stat(follow_symlinks=False).st_ino
                            yield path, entry.inode()

    def _may_list(self, folder: bytes, devices: set[int], read_watched: set[int]) -> bool:
        device, inode = self._identity(folder)
        if device in devices and read_watched and read_watched & {inode, self._identity(os.path.dirname(folder))[1]}:
            self.is_partial = True
            return False
        return device in devices

    @contextmanager
    def _noting_denial(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.is_partial |= isinstance(error, PermissionError)
