"""Logs what is needed to undo each change that one server makes on one file system, before the change is made."""

import errno
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from sojourn.text import KIB, MIB, format_size
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to, open_as_owner, path_of
from sojourn_migrator.linux.ranges import Ranges, split_aligned
from sojourn_migrator.undo import entries
from sojourn_migrator.undo.changes import Changes, FileState
from sojourn_migrator.undo.entries import Metadata, Stamp
from sojourn_migrator.undo.log_folder import INCOMPLETE, KEPT_FILES, LogFolder, is_removed_on_nfs, sync_folder
from sojourn_migrator.undo.writer import LogWriter

_BLOCK_BYTES, _MOST_AHEAD_BYTES, _PIECE_BYTES = 64 * KIB, 16 * MIB, MIB
_MOVE_SECONDS = 2.0  # Another writer's rename of a folder is waited for this long. That writer has then crashed.
_LATE_NS = 5 * 10**9  # A writer that is still alive may be this late in closing its window.


class Incomplete(Exception):
    """The interval cannot hold what is needed to undo a change. The argument is the cause, as a sentence."""


class Superseded(Exception):
    """Another writer has begun a later interval, or has given this one up."""


class IntervalLog:
    """The log of one interval, as one writer sees it. `links` counts the log's own links to each file."""

    def __init__(self, folder: LogFolder, mark: int, limit_bytes: int, links: Counter[int]) -> None:
        self._folder, self.mark, self._limit_bytes, self._links = folder, mark, limit_bytes, links
        folder.make_interval(mark)
        self._changes, self.writer = Changes(), LogWriter(folder, mark)
        self._other_bytes = folder.size_before(mark)
        self._new: set[int] = set()  # the files that are known not to have existed at the mark
        self._linked = {int(name) for at, name in folder.kept_files() if at == mark and name.isdigit()}
        self._has_read = False

    def before_writing(self, fd: int, start: int = 0, end: int = 0) -> os.stat_result:
        """Prepare for a change to a file's metadata, and to a range of its content. Return the file's status."""
        status = os.fstat(fd)
        if status.st_ino not in self.writer.written:
            status = syscalls.fresh_status(fd)
        if stat.S_ISDIR(status.st_mode):
            self.before_naming(fd, b"")
            return status
        inode, changes = status.st_ino, self._changes
        if inode not in self._new and inode not in changes.files:
            status = self._first_change(fd)
        else:
            self._check_owner(fd, b"", status)
        if stat.S_ISREG(status.st_mode) and (file := changes.files.get(inode)) and start < (end := min(end, file.size)):
            self._save(fd, inode, start, end)
        return status

    def before_naming(self, folder: int, name: bytes, *, is_removed: bool = False) -> os.stat_result | None:
        """Prepare for a change to what a name leads to, and return the status of what it leads to now."""
        changes = self._changes
        for _ in self._until_paths_hold():
            path, entry = self._path(folder, name), None
            status = _status(folder, name)
            if not path:  # The folder has been removed.
                return status
            if not self._is_logged(path, status):
                entry = self._describe(folder, name, path, status)
        if entry and not self._is_logged(path, status):
            self._add(entry)
        elif status and not stat.S_ISDIR(status.st_mode):
            self._check_owner(folder, name, status)
        if is_removed and status and 0 < self._links[status.st_ino] >= _status_links(folder, name) - 1:
            self.writer.retained_bytes += (size_bytes := 512 * status.st_blocks)
            changes.retained_bytes += size_bytes
        self._check_size(0, folder, name)
        return status

    def before_moving_folder(self, folder: int, name: bytes, new_folder: int, new_name: bytes) -> None:
        for _ in self._until_paths_hold():
            moving = entries.FolderMoving(self._path(folder, name), self._path(new_folder, new_name))
        self._add(moving)

    def after_moving_folder(self, *, is_done: bool) -> None:
        """Log the outcome, once the rename is on disk: the paths in all later entries rely on it."""
        if is_done:
            syscalls.sync_file_system(self._folder.fd)
        self._add(entries.FolderMoved(self.writer.name, is_done))
        self.writer.sync()

    def after_change(
        self, status: os.stat_result, appended: tuple[int, int] | None = None, *, resized: bool = False
    ) -> None:
        if not stat.S_ISDIR(status.st_mode):
            self.writer.note(status, appended, resized=resized)
            self._changes.stamps[status.st_ino] = Stamp.of(status)

    def after_removal(self, before: os.stat_result) -> None:
        if before.st_nlink <= 1 and not self._links[before.st_ino]:
            self.writer.note_gone(before)
            self._changes.forget(before.st_ino, Stamp.of(before))
            self._new.discard(before.st_ino)

    def _until_paths_hold(self) -> Iterator[None]:
        """Repeat a look at the files until no other writer can have renamed a folder or changed them unseen.

        Another writer logs before it changes anything. So what was seen is as it was at the mark, unless the entries
        that are read afterwards say otherwise.
        """
        if not self._has_read:
            self._catch_up()
        moves = None
        while moves != self._changes.moves:
            moves = self._changes.moves
            yield
            self._catch_up()

    def _catch_up(self) -> None:
        folder, changes, deadline = self._folder, self._changes, time.monotonic() + _MOVE_SECONDS
        if folder.marks()[-1:] != [self.mark] or any(one >= self.mark for one in folder.marks(INCOMPLETE)):
            raise Superseded
        while True:
            for writer, serial, entry in folder.new_entries(self.mark):
                self.writer.serial = max(self.writer.serial, serial)
                changes.apply(writer, entry)
                if isinstance(entry, entries.NameHadFile) and not entry.is_copy:
                    self._count_link(entry.inode)
                self._other_bytes += entry.length if isinstance(entry, entries.BytesWere) and entry.digest else 0
            self._has_read = True
            if not changes.moving:
                return
            for writer, moving in list(changes.moving.items()) if time.monotonic() > deadline else ():
                self._add(entries.FolderMoved(writer, not os.path.isdir(moving.path)))
            time.sleep(0.001)

    def _count_link(self, inode: int) -> None:
        self._links[inode] += inode not in self._linked
        self._linked.add(inode)

    def _add(self, entry: entries.Entry) -> None:
        self.writer.add(entry)
        self._changes.apply(self.writer.name, entry)

    def _is_logged(self, path: bytes, status: os.stat_result | None) -> bool:
        if not self._changes.name(path).is_changed:
            return False
        folder = self._changes.folder(path) if status and stat.S_ISDIR(status.st_mode) else None
        return folder is None or folder.origin is None or folder.metadata is not None

    def _describe(self, folder: int, name: bytes, path: bytes, status: os.stat_result | None) -> entries.Entry:
        source = link_to(folder) + b"/" + name if name else link_to(folder)
        if status is None:
            return entries.NameWasFree(path)
        if stat.S_ISDIR(status.st_mode):
            return entries.NameHadFolder(path, Metadata.of(source, status))
        if status.st_ino in self._changes.stamps:
            self._check_owner(folder, name, status)
        kept_as, kept_files = b"%d" % status.st_ino, self._folder.at(b"%d" % self.mark, KEPT_FILES)
        try:
            with suppress(FileExistsError):
                os.link(source, kept_files + b"/" + kept_as, follow_symlinks=False)
            self._count_link(status.st_ino)
        except OSError as error:  # The file may be another user's, or the file system may have no links.
            if status.st_nlink > 1 or error.errno in (errno.ENOENT, errno.ENOSPC, errno.EDQUOT):
                raise
            self._check_size(status.st_size, folder, name)
            kept_as = b"copy-" + os.urandom(6).hex().encode()
            shutil.copy2(source, kept_files + b"/" + kept_as, follow_symlinks=False)
            syscalls.sync_file_system(self._folder.fd)
            self.writer.retained_bytes += status.st_size
            self._changes.retained_bytes += status.st_size
        sync_folder(kept_files)
        return entries.NameHadFile(path, status.st_ino, Stamp.of(status), kept_as, not kept_as.isdigit())

    def _first_change(self, fd: int) -> os.stat_result:
        changes = self._changes
        for _ in self._until_paths_hold():
            status, path = syscalls.fresh_status(fd), self._path(fd, b"")
            metadata = Metadata.of(link_to(fd), status)
        inode = status.st_ino
        names = 0 if path else status.st_nlink - is_removed_on_nfs(path_of(fd))
        if inode not in changes.kept and names > self._links[inode]:
            raise Incomplete("The job wrote to a file through a name that had been removed.")
        if inode not in changes.files and (changes.is_original(path, inode) or self._links[inode]):
            if inode in changes.stamps:
                self._check_owner(fd, b"", status)
            self._add(entries.FileWas(path, inode, Stamp.of(status), metadata))
            if inode not in changes.files:  # Only an earlier interval keeps the file, which has lost its name there.
                changes.files[inode] = FileState(status.st_size, metadata, None)
            return status
        if inode not in changes.files:
            self._new.add(inode)
        if path or inode in changes.stamps:
            self._check_owner(fd, b"", status)
        return status

    def _check_owner(self, fd: int, name: bytes, status: os.stat_result) -> None:
        """Log a conflict unless the job is the last to have changed a file that it has made or changed before."""
        changes, inode, stamp = self._changes, status.st_ino, Stamp.of(status)
        if inode not in changes.conflicts and not changes.is_jobs_own(inode, stamp, but=self.writer.name):
            self._catch_up()
            if not changes.is_jobs_own(inode, stamp, but=self.writer.name, late_ns=_LATE_NS):
                self._add(entries.Conflict(self._path(fd, name), inode))

    def _save(self, fd: int, inode: int, start: int, end: int) -> None:
        file = self._changes.files[inode]
        if file.covered.within(start, end, 1) == [(start, end)]:
            return
        # Each save costs two syncs, so a program that overwrites a file from its start gets ever larger ones.
        start, end = start - start % _BLOCK_BYTES, end + -end % _BLOCK_BYTES
        behind = file.covered.within(max(0, start - _MOST_AHEAD_BYTES), end)
        end = min(end + sum(high - low for low, high in behind[-1:] if high >= start), file.size)
        wanted, found = Ranges([(start, end)]) - Ranges(file.covered.within(start, end)), []
        with syscalls.closing_fd(open_as_owner(fd, os.O_RDONLY | os.O_NONBLOCK)) as reader:
            data = wanted & Ranges(syscalls.extents(reader, end, start))
            self._check_size(data.size_bytes, fd, b"")
            for low, high in split_aligned(data, _PIECE_BYTES):
                if old := os.pread(reader, high - low, low):
                    found.append(entries.BytesWere(inode, low, len(old), *self.writer.store(old)))
        found += (entries.BytesWere(inode, low, high - low) for low, high in wanted - data)
        self._catch_up()  # Another writer's entries come first, and so count for any bytes that it has changed.
        for entry in found:
            self._add(entry)

    def _check_size(self, more_bytes: int, fd: int, name: bytes) -> None:
        own_bytes = self.writer.log_bytes + self.writer.data_bytes
        if own_bytes + self._other_bytes + self._changes.retained_bytes + more_bytes > self._limit_bytes:
            path, limit = self._path(fd, name).decode(errors="replace"), format_size(self._limit_bytes)
            raise Incomplete(f"With {path}, it passed jobs.undo_limit, which is {limit}.")

    @staticmethod
    def _path(fd: int, name: bytes) -> bytes:
        """Return the present path of a name in a folder, or of a file itself. That of a deleted file is empty."""
        if not (path := path_of(fd)):
            raise Incomplete("The job changed a file whose path is longer than the kernel can tell.")
        if (path.endswith(syscalls.DELETED) and not _is_at(path, fd)) or is_removed_on_nfs(path):
            return b""
        return path + b"/" + name if name else path


def _is_at(path: bytes, fd: int) -> bool:
    return os.path.lexists(path) and os.path.samestat(os.lstat(path), os.fstat(fd))


def _status(folder: int, name: bytes) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False) if name else os.fstat(folder)
    except FileNotFoundError:
        return None


def _status_links(folder: int, name: bytes) -> int:
    return status.st_nlink if (status := _status(folder, name)) else 0
