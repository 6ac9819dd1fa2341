"""Finds the files that a client names, and keeps the client from naming anything but the served folders."""

import errno
import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sojourn.model.homes import FileStatus
from sojourn.system.libc import libc
from sojourn_migrator.home.wire import FilePlace, FolderEntry
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import path_of
from sojourn_migrator.messages.file_view import FileView, PathKind

_OPEN_FOLDERS = 256


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def status_of(found: os.stat_result) -> FileStatus:
    return FileStatus(
        found.st_dev, found.st_ino, found.st_mode, found.st_nlink, found.st_uid, found.st_gid, found.st_rdev,
        found.st_size, found.st_blksize, found.st_blocks, found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns,
    )  # fmt: skip


class Places:
    """Holds one client's handles and recently used folders. No symbolic link is followed on the way to a file."""

    def __init__(self, view: FileView) -> None:
        self._view = view
        self.handles: dict[int, int] = {}
        self._folders: OrderedDict[int, int] = OrderedDict()
        self._displaced: set[int] = set()  # the open folders that the client has been told are no longer at their paths

    def handle(self, number: int) -> int:
        if (fd := self.handles.get(number)) is None:
            raise failure(errno.ESTALE)
        return fd

    def folder(self, place: FilePlace) -> int:
        """Return a descriptor of the place's folder. It stays open at least until the end of the next call."""
        if b"/" in place.name + place.folder_name or {place.name, place.folder_name} & {b".", b".."}:
            raise failure(errno.EINVAL)
        if (fd := self._folders.get(place.folder)) is not None:
            self._folders.move_to_end(place.folder)
            return fd
        fd = self._folders[place.folder] = self._open_in_parent(place) or self._open_by_path(place)
        if len(self._folders) > _OPEN_FOLDERS:
            number, oldest = self._folders.popitem(last=False)
            self._displaced.discard(number)
            os.close(oldest)
        return fd

    def located(self) -> tuple[FolderEntry, ...]:
        return tuple((path_of(fd), number, 0, 0) for number, fd in self._folders.items())

    def _open_in_parent(self, place: FilePlace) -> int | None:
        """Open a folder by its name in an open folder, whose path may have changed or may be too long for a call."""
        if place.folder_name and (parent := self._folders.get(place.parent)) is not None:
            with suppress(FileNotFoundError, NotADirectoryError):
                fd = os.open(place.folder_name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                if place.folder_inode in (0, os.fstat(fd).st_ino):
                    return fd
                os.close(fd)
        return None

    def _open_by_path(self, place: FilePlace) -> int:
        if self._view.kind(place.folder_path) is not (PathKind.SHARED if self._view.is_away else PathKind.HOME):
            raise failure(errno.EACCES if place.folder_path else errno.ESTALE)
        try:
            fd = os.open(place.folder_path, os.O_PATH | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            raise failure(errno.ESTALE) from None
        if path_of(fd) != place.folder_path or place.folder_inode not in (0, os.fstat(fd).st_ino):
            os.close(fd)
            raise failure(errno.ESTALE)
        return fd

    def status(self, place: FilePlace) -> os.stat_result:
        if place.handle or not place.name:
            return os.fstat(self.handle(place.handle) if place.handle else self.folder(place))
        try:
            found = os.stat(place.name, dir_fd=self.folder(place), follow_symlinks=False)
        except FileNotFoundError:
            raise failure(errno.ESTALE if place.inode or self._is_newly_displaced(place) else errno.ENOENT) from None
        if place.inode not in (0, found.st_ino):
            raise failure(errno.ESTALE)
        return found

    def _is_newly_displaced(self, place: FilePlace) -> bool:
        """Return True once after somebody has removed or renamed the place's folder.

        A new folder at that path may have the name that this one lacks. After ESTALE, the client's kernel walks the
        whole path again. A task that works in the renamed folder then comes back here, and must get ENOENT.
        """
        if path_of(self._folders[place.folder]) in (place.folder_path, b""):
            self._displaced.discard(place.folder)
            return False
        is_new = place.folder not in self._displaced
        self._displaced.add(place.folder)
        return is_new

    @contextmanager
    def file(self, place: FilePlace) -> Iterator[int]:
        """Yield a descriptor of the place's file, which may have been opened with O_PATH."""
        if place.handle or not place.name:
            yield self.handle(place.handle) if place.handle else self.folder(place)
            return
        try:
            fd = os.open(place.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.folder(place))
        except FileNotFoundError:
            raise failure(errno.ESTALE) from None
        with syscalls.closing_fd(fd):
            if place.inode not in (0, os.fstat(fd).st_ino):
                raise failure(errno.ESTALE)
            yield fd

    def close(self) -> None:
        for fd in (*self._folders.values(), *self.handles.values()):
            libc.close(fd)  # A share may report an error, which nobody is left to get.
