"""Compares the files as they are now with a log, to find what must be undone, and what others have changed."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from xxhash import xxh3_64_intdigest

from sojourn_migrator.linux import syscalls
from sojourn_migrator.undo import entries
from sojourn_migrator.undo.changes import Changes, FileState, FolderState, KeptFile, NameState, SavedBytes
from sojourn_migrator.undo.entries import DamagedLog, Stamp
from sojourn_migrator.undo.log_folder import DATA_SUFFIX, KEPT_FILES, LogFolder, is_removed_on_nfs

# Programs share these folders, and make do with whatever they find there. A conflict in one leaves the file as it is.
_CACHES = re.compile(rb"/(__pycache__|\.cache)/")


def status_at(path: bytes) -> os.stat_result | None:
    """Return a name's status, which on a share is the server's, or None if the name is free."""
    flags = os.O_PATH | os.O_NOFOLLOW
    with suppress(FileNotFoundError, NotADirectoryError), syscalls.closing_fd(os.open(path, flags)) as fd:
        return syscalls.fresh_status(fd)
    return None


class Survey:
    """Changes nothing, except that it opens up folders that the job has closed. `restore_modes` reverses that."""

    def __init__(self, folder: LogFolder, marks: list[int]) -> None:
        self._folder, self.changes, self.serial = folder, Changes(), 0
        self.unlogged: list[entries.FolderMoved] = []  # the outcomes of the renames that a crash has interrupted
        for mark in marks:
            self.unlogged.clear()
            for writer, self.serial, entry in folder.new_entries(mark):
                self.changes.apply(writer, entry)
            for writer, moving in list(self.changes.moving.items()):
                self.unlogged.append(entries.FolderMoved(writer, not os.path.isdir(moving.path)))
                self.changes.apply(writer, self.unlogged[-1])
        self.paths: dict[FolderState, bytes] = {}  # where each known folder is now
        self.file_paths: dict[int, bytes] = {}  # and each file that the job has renamed or written, by inode number
        self.new_files: list[tuple[bytes, int]] = []  # the names that must go, each with its inode number
        self.new_folders: list[bytes] = []  # These come after the folders in them, as do the moved ones.
        self.moved_folders: list[FolderState] = []
        self.changed: dict[bytes, None] = {}  # the paths that differ, in order
        self.conflicts: dict[int | FolderState, bytes] = dict(self.changes.conflicts.items())
        self._modes: list[tuple[bytes, int]] = []

    def run(self) -> None:
        self._look(b"", self.changes.root)
        for inode, file in self.changes.files.items():
            self._look_at_content(inode, file)
        for kept in self.kept_files:
            if status_at(self.kept_path(kept)) is None:
                raise DamagedLog(f"no longer has the file {kept.entry.path.decode(errors='replace')}")
            for saved in kept.content.saved if kept.content else ():
                self.read(saved)

    @property
    def obstacles(self) -> list[bytes]:
        return sorted(path for path in self.conflicts.values() if not _CACHES.search(path))

    @property
    def kept_files(self) -> Iterator[KeptFile]:
        """The files that must get a name back."""
        return _kept_files(self.changes.root)

    def restore_modes(self) -> None:
        for path, mode in reversed(self._modes):
            os.chmod(path, mode)

    def kept_path(self, kept: KeptFile) -> bytes:
        return self._folder.at(kept.writer.partition(b"/")[0], KEPT_FILES, kept.entry.kept_as)

    def read(self, saved: SavedBytes) -> bytes | None:
        """Return bytes as they were at the mark, or None for a hole."""
        if (entry := saved.entry).data_offset is None:
            return None
        data = b""
        with suppress(FileNotFoundError), open(self._folder.at(saved.writer + DATA_SUFFIX), "rb") as file:
            data = os.pread(file.fileno(), entry.length, entry.data_offset)
        if xxh3_64_intdigest(data) != entry.digest:
            raise DamagedLog(f"is damaged in {(saved.writer + DATA_SUFFIX).decode()} at byte {entry.data_offset}")
        return data[saved.start - entry.offset : saved.end - entry.offset]

    def _look(self, path: bytes, folder: FolderState) -> None:
        self.paths[folder] = path
        for name in sorted({*folder.names, *(os.listdir(path) if folder.origin is None else ())}):
            state, inner = folder.names.get(name) or NameState(is_changed=True), path + b"/" + name
            if not (state.is_changed or state.folder):
                continue
            if (status := status_at(inner)) and stat.S_ISDIR(status.st_mode):
                self._look_at_folder(inner, state, status)
            elif state.is_changed:
                self._look_at_file(inner, state, status)
            elif state.folder and _has_originals(state.folder):
                self.conflicts[state.folder] = inner

    def _look_at_folder(self, path: bytes, state: NameState, status: os.stat_result) -> None:
        folder, mode = state.folder or FolderState(None), stat.S_IMODE(status.st_mode)
        if (folder.origin is None or folder.metadata) and status.st_uid == os.geteuid() and mode & 0o700 != 0o700:
            os.chmod(path, mode | 0o700)
            self._modes.append((path, mode))
        self._look(path, folder)
        if folder.origin is None:
            self.new_folders.append(path)
        elif state.is_changed and state.original is not folder:
            self.moved_folders.append(folder)
        if state.is_changed and not path.startswith(self._folder.path):
            self.changed[path] = None

    def _look_at_file(self, path: bytes, state: NameState, status: os.stat_result | None) -> None:
        if status is None:
            self.changed |= {path: None} if state.original else {}
            return
        self.file_paths[inode := status.st_ino] = path
        kept = status_at(self.kept_path(state.original)) if isinstance(state.original, KeptFile) else None
        if kept is None or kept.st_ino != inode:
            self.new_files.append((path, inode))
            self.changed[path] = None
            if not is_removed_on_nfs(path):
                self._check_owner(path, status)

    def _look_at_content(self, inode: int, file: FileState) -> None:
        for saved in file.saved:
            self.read(saved)
        if kept := self.changes.kept.get(inode):
            path, status = self.file_paths.get(inode, kept.entry.path), status_at(self.kept_path(kept))
        else:
            assert file.place is not None
            folder, name = file.place
            path = b"%s/%s" % (self.paths.get(folder, folder.origin or b""), name)
            status, self.file_paths[inode] = status_at(path) if folder in self.paths else None, path
        self.changed[path] = None
        if status is None or status.st_ino != inode:
            self.conflicts[inode] = path
            self.file_paths.pop(inode, None)
        else:
            self._check_owner(path, status)

    def _check_owner(self, path: bytes, status: os.stat_result) -> None:
        changes, inode = self.changes, status.st_ino
        is_own = changes.is_jobs_own(inode, Stamp.of(status)) and not changes.has_foreign_appends(inode)
        if inode in self.conflicts or not is_own:
            self.conflicts[inode] = path


def _kept_files(folder: FolderState) -> Iterator[KeptFile]:
    for state in folder.names.values():
        original = state.original if state.is_changed else state.folder
        if isinstance(original, KeptFile):
            yield original
        elif original:
            yield from _kept_files(original)


def _has_originals(folder: FolderState) -> bool:
    """Return whether anything must be put back in or below a folder."""
    states = folder.names.values()
    return any(one.original if one.is_changed else one.folder and _has_originals(one.folder) for one in states)
