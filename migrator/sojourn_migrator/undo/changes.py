"""Works out from a log's entries what the job has changed since a mark. This module does no I/O.

The entries of several intervals can be applied one after another. Of two entries about one name or byte, the first
counts. Two writers never disagree, because each reads the others' entries after it has looked at the file.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from sojourn_migrator.linux.ranges import Ranges
from sojourn_migrator.undo import entries
from sojourn_migrator.undo.entries import Metadata, Stamp


@dataclass(eq=False)
class FolderState:
    """A folder in which, or below which, the job has changed something. It keeps its identity through renames."""

    origin: bytes | None  # its path at the mark, or None if the job has made it
    names: "dict[bytes, NameState]" = field(default_factory=dict)
    metadata: Metadata | None = None  # as at the mark, if it may have changed


class SavedBytes(NamedTuple):
    """A part of a file as it was at the mark. `entry` may cover more than that part."""

    start: int
    end: int
    writer: bytes
    entry: entries.BytesWere


@dataclass(eq=False)
class FileState:
    """A file that existed at the mark, and whose content or metadata the job has changed."""

    size: int
    metadata: Metadata
    place: tuple[FolderState, bytes] | None  # where it was when it was first changed
    covered: Ranges = field(default_factory=Ranges)
    saved: list[SavedBytes] = field(default_factory=list)


@dataclass(eq=False)
class KeptFile:
    """A file that had a name at the mark, and that the log keeps."""

    writer: bytes
    entry: entries.NameHadFile
    content: FileState | None = None  # for a copy, what the job had changed before the copy was made


@dataclass(eq=False)
class NameState:
    """One name in a folder."""

    is_changed: bool
    original: FolderState | KeptFile | None = None  # what it led to at the mark, if it has changed
    folder: FolderState | None = None  # the last folder that was known to have this name


class Changes:
    """The job's changes on one file system. A writer is named by the path of its file below the log's folder."""

    def __init__(self) -> None:
        self.root = FolderState(b"")
        self.files: dict[int, FileState] = {}  # by inode number, as are the next three
        self.kept: dict[int, KeptFile] = {}  # only those that are kept by a link
        self.stamps: dict[int, Stamp] = {}  # how the job has left each file
        self.conflicts: dict[int, bytes] = {}  # the files that others have changed too, each with a path that it had
        self.windows: dict[bytes, tuple[int, int]] = {}  # the open ones, by writer
        self.moving: dict[bytes, entries.FolderMoving] = {}  # the renames that have no outcome yet, by writer
        self.moves = self.retained_bytes = 0
        self._appends = defaultdict[int, list[tuple[int, list[tuple[int, int]]]]](list)  # each with its change time
        self._resized: set[int] = set()
        self._gone: dict[int, Stamp] = {}  # the last stamps of removed files, which a power cut can bring back

    def name(self, path: bytes) -> NameState:
        folder, name = self.place(path)
        return folder.names.get(name) or NameState(folder.origin is None)

    def place(self, path: bytes) -> tuple[FolderState, bytes]:
        above, _, name = path.rpartition(b"/")
        return self.folder(above), name

    def folder(self, path: bytes) -> FolderState:
        folder = self.root
        for name in path.split(b"/")[1:]:
            state = _enter(folder, name)
            if state.folder is None:
                is_new = state.is_changed or folder.origin is None
                state.folder = FolderState(None if is_new else b"%s/%s" % (folder.origin, name))
            folder = state.folder
        return folder

    def is_jobs_own(self, inode: int, now: Stamp, *, but: bytes = b"", late_ns: int = 0) -> bool:
        """Return whether the job is the last to have changed a file. The window of the writer `but` does not count."""
        if any(stamp and stamp.covers(now) for stamp in (self.stamps.get(inode), self._gone.get(inode))):
            return True
        windows = (window for writer, window in self.windows.items() if writer != but)
        return any(since <= now.changed_ns <= until + late_ns for since, until in windows)

    def has_foreign_appends(self, inode: int) -> bool:
        """Return whether there are bytes between the job's appends to a file that the job has not appended."""
        if inode in self._resized:
            return False
        # A writer that has crashed may have filled any gap since its window opened.
        known_ns = min((since for since, _ in self.windows.values()), default=inf)
        appends = self._appends.get(inode, [])
        end = max((ranges[-1][1] for changed_ns, ranges in appends if changed_ns < known_ns), default=0)
        return len(Ranges(sorted(one for _, ranges in appends for one in ranges)).within(0, end, 2)) > 1

    def apply(self, writer: bytes, entry: entries.Entry) -> None:
        match entry:
            case entries.NameWasFree(path):
                self._change_name(path, None)
            case entries.NameHadFile(path, inode, stamp):
                self._see(path, inode, stamp)
                if self._change_name(path, kept := KeptFile(writer, entry)):
                    if entry.is_copy:
                        kept.content = self.files.pop(inode, None)
                    else:
                        self.kept.setdefault(inode, kept)
            case entries.NameHadFolder(path, metadata):
                self._change_name(path, folder := self.folder(path))
                folder.metadata = folder.metadata or metadata
            case entries.FolderMoving():
                self.moving[writer] = entry
                self.moves += 1
            case entries.FolderMoved(mover, is_done):
                if (moving := self.moving.pop(mover, None)) and is_done:
                    self._move(moving.path, moving.new_path)
            case entries.FileWas(path, inode, stamp, metadata):
                self._see(path, inode, stamp)
                if inode not in self.files and self.is_original(path, inode):
                    self.files[inode] = FileState(stamp.size, metadata, self.place(path) if path else None)
            case entries.BytesWere(inode, offset, length) if file := self.files.get(inode):
                end = min(offset + length, file.size)
                for start, stop in Ranges([(offset, end)]) - Ranges(file.covered.within(offset, end)):
                    file.saved.append(SavedBytes(start, stop, writer, entry))
                file.covered.add(offset, end)
            case entries.Activity():
                self._apply_activity(writer, entry)
            case entries.Conflict(path, inode):
                self.conflicts.setdefault(inode, path)

    def is_original(self, path: bytes, inode: int) -> bool:
        """Return whether the file at a path existed at the mark."""
        return inode in self.kept or bool(path and not self.name(path).is_changed)

    def forget(self, inode: int, last: Stamp) -> None:
        """Forget a removed file, unless another writer has already made a new one with its inode number."""
        self._gone[inode], known = last, self.stamps.get(inode, last)
        if known == last or known.changed_ns < last.changed_ns:
            self.stamps.pop(inode, None)
        self._appends.pop(inode, None)

    def _stamp(self, inode: int, stamp: Stamp) -> None:
        if inode not in self.stamps or stamp.changed_ns >= self.stamps[inode].changed_ns:
            self.stamps[inode] = stamp

    def _see(self, path: bytes, inode: int, stamp: Stamp) -> None:
        """Take a stamp from before the job's change. A writer does not know the stamps of earlier intervals."""
        if inode in self.stamps and not self.is_jobs_own(inode, stamp):
            self.conflicts.setdefault(inode, path)
        self._stamp(inode, stamp)

    def _change_name(self, path: bytes, original: FolderState | KeptFile | None) -> bool:
        if (state := _enter(*self.place(path))).is_changed:
            return False
        state.is_changed, state.original = True, original
        return True

    def _move(self, path: bytes, new_path: bytes) -> None:
        self._change_name(path, folder := self.folder(path))
        self._change_name(new_path, None)
        old, new = _enter(*self.place(path)), _enter(*self.place(new_path))
        old.folder, new.folder = None, folder

    def _apply_activity(self, writer: bytes, entry: entries.Activity) -> None:
        for inode, written in entry.files.items():
            (self.forget if written.is_gone else self._stamp)(inode, written.stamp)
            if written.appended is None and not written.is_gone:
                self._resized.add(inode)
            elif written.appended:
                self._appends[inode].append((written.stamp.changed_ns, written.appended))
        self.retained_bytes += entry.retained_bytes
        self.windows.pop(writer, None)
        if entry.window_ns:
            self.windows[writer] = entry.window_ns


def _enter(folder: FolderState, name: bytes) -> NameState:
    """Every name in a folder that the job has made counts as changed, and so needs no entry."""
    return folder.names.setdefault(name, NameState(folder.origin is None))
