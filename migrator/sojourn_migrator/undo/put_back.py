"""Undoes a job's changes on one file system, and removes a log that is no longer needed.

The undo logs its own changes as one more writer. If it is interrupted, the next try therefore finds only more changes
of the job's, and undoes whatever is left.
"""

import errno
import itertools
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from sojourn.errors import explain
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.undo import ChangedFiles, UndoFolder, UndoReport
from sojourn.text import MIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to, open_as_owner
from sojourn_migrator.linux.ranges import Ranges, split_aligned
from sojourn_migrator.refusal import display_path
from sojourn_migrator.undo import entries
from sojourn_migrator.undo.changes import FileState, FolderState, KeptFile
from sojourn_migrator.undo.entries import DamagedLog, Metadata
from sojourn_migrator.undo.log_folder import INCOMPLETE, TAKEN, LogFolder
from sojourn_migrator.undo.survey import Survey, status_at
from sojourn_migrator.undo.writer import LogWriter

WHOLE_COPY_BYTES = 64 * MIB  # Of a larger file that is changed in place, only the parts that are taken away are kept.
PARTS_SUFFIX = b".parts"
_SHOWN = 5
_MAX_DEPTH = 4 * 2048  # A path has at most 2,048 names, and the survey makes a few calls for each.
_LEFT_AS_THEY_WERE = "At an earlier restart, files were left as they were."


def put_back(place: UndoFolder, mark: int, choice: ChangedFiles, *, check_only: bool) -> UndoReport:
    """Take the files back to a mark, unless the report has obstacles."""
    sys.setrecursionlimit(_MAX_DEPTH)
    subject = f"The undo log in {display_path(place.path)}"
    try:
        with ExitStack() as stack:
            folder = None
            with suppress(FileNotFoundError):
                folder = stack.enter_context(closing(LogFolder(place.path)))
            if folder and folder.id == place.id:
                return _put_back(folder, mark, choice, check_only, subject)
            if choice is not ChangedFiles.KEEP:
                return _incomplete(f"{subject} has been deleted.")
            if folder and not check_only:
                folder.remove(but_taken=True)
            return UndoReport(kept=(f"all below {display_path(place.top)}",), gone=(place,))
    except BlockingIOError:
        return UndoReport(obstacles=(Reason(ReasonCode.UNDO_WAITING, "An earlier undo is still under way."),))
    except OSError as error:
        problem = f"Its files cannot be put back from {display_path(place.path)}: {explain(error)}."
        return UndoReport(obstacles=(Reason(ReasonCode.UNDO_WAITING, problem),))


def tidy(place: UndoFolder, *, has_checkpoints: bool, has_expired: bool) -> None:
    """Delete what an ended job no longer needs.

    A file that the job has removed takes space, and one that it has renamed has an extra link, for as long as the log
    keeps it. So a job that has succeeded can go back to a checkpoint only if it has done neither since.
    """
    with suppress(FileNotFoundError), closing(LogFolder(place.path)) as folder:
        if has_expired or not has_checkpoints:
            folder.remove(but_taken=not has_expired)
        elif marks := [mark for mark, _ in folder.kept_files()]:
            folder.give_up(max(marks), "The job has succeeded, so the files that it removed were let go.")


def _incomplete(problem: str) -> UndoReport:
    return UndoReport(obstacles=(Reason(ReasonCode.UNDO_INCOMPLETE, problem),))


def _put_back(folder: LogFolder, mark: int, choice: ChangedFiles, check_only: bool, subject: str) -> UndoReport:
    folder.lock()
    folder.finish_dropping()
    marks = [one for one in folder.marks() if one >= mark]
    try:
        if incomplete := [one for one in folder.marks(INCOMPLETE) if one >= mark]:
            raise DamagedLog(f"is incomplete. {folder.cause(incomplete[-1]).rstrip('.')}")
        report = _undo(folder, marks, choice, check_only) if marks else UndoReport()
    except DamagedLog as error:
        if choice is not ChangedFiles.KEEP:
            return _incomplete(f"{subject} {error}.")
        report = UndoReport(kept=(f"all that {display_path(folder.path)} was for",))
    if not (check_only or report.obstacles) and (marks or report.kept):
        syscalls.sync_file_system(folder.fd)
        if report.kept and mark:
            folder.give_up(mark - 1, _LEFT_AS_THEY_WERE)
        folder.drop_from(mark)
    return report


@contextmanager
def _as_damage() -> Iterator[None]:
    """Let the user choose to go on in spite of an error. That is safe only while every file still has its name."""
    try:
        yield
    except OSError as error:
        raise DamagedLog(f"cannot be applied in full: {explain(error)}") from error


def _undo(folder: LogFolder, marks: list[int], choice: ChangedFiles, check_only: bool) -> UndoReport:
    with ExitStack() as stack:
        stack.callback((survey := Survey(folder, marks)).restore_modes)
        with _as_damage():
            survey.run()
        conflicts = tuple(map(display_path, survey.obstacles[:_SHOWN]))
        left = set() if choice is ChangedFiles.UNDO else set(survey.conflicts.values())
        changed = [path for path in survey.changed if path not in left]
        report = UndoReport(len(changed), tuple(map(display_path, changed[:_SHOWN])))
        if conflicts and choice is ChangedFiles.HOLD:
            problems = (f"Somebody else has also changed {path}, so it cannot be put back." for path in conflicts)
            return report + UndoReport(obstacles=tuple(Reason(ReasonCode.UNDO_CONFLICT, one) for one in problems))
        if check_only:
            return report
        stack.pop_all()
    with closing(LogWriter(folder, marks[-1])) as writer:
        taken_to = _Undo(folder, survey, writer, overwrites=choice is ChangedFiles.UNDO).run()
    kept = conflicts if choice is ChangedFiles.KEEP else ()
    return report + UndoReport(taken_to=(display_path(taken_to),) if taken_to else (), kept=kept)


class _Undo:
    """Carries out one undo: first the files' content, then the names that must go, and then those that come back."""

    def __init__(self, folder: LogFolder, survey: Survey, writer: LogWriter, *, overwrites: bool) -> None:
        self._survey, self._writer, self._left = survey, writer, {} if overwrites else survey.conflicts
        numbers = (b"%d" % number for number in itertools.count(1))
        number = next(one for one in numbers if not os.path.exists(folder.at(TAKEN, one)))
        self._taken, self._taken_path = folder.at(TAKEN, number), os.path.join(folder.path, TAKEN, number)
        self._set_aside: dict[FolderState, bytes] = {}
        self._placed: set[bytes] = set()  # the paths in the log of the kept files that have a name again
        writer.serial = survey.serial

    def run(self) -> bytes | None:
        """Return the folder that has what was taken away, if anything was."""
        survey = self._survey
        for outcome in survey.unlogged:
            self._writer.add(outcome)
        for inode, file in survey.changes.files.items():
            kept, path = survey.changes.kept.get(inode), survey.file_paths.get(inode)
            if inode not in self._left and (source := survey.kept_path(kept) if kept else path):
                with _as_damage():
                    self._restore_content(source, file, path)
        for path, inode in survey.new_files:
            if inode not in self._left:
                self._writer.prepare_change()
                os.unlink(path) if inode in survey.changes.kept else _move(path, self._place_for(path))
        leaving = {survey.paths[folder]: folder for folder in survey.moved_folders} | dict.fromkeys(survey.new_folders)
        for path, folder in sorted(leaving.items(), key=lambda item: -item[0].count(b"/")):
            self._remove_folder(path) if folder is None else self._set_folder_aside(path, folder)
        self._restore_names(b"", survey.changes.root)
        self._keep_unplaced()
        self._writer.settle()
        for empty in (self._taken + b"/.folders", self._taken, os.path.dirname(self._taken)):
            with suppress(OSError):
                os.rmdir(empty)
        return self._taken_path if os.path.exists(self._taken) else None

    def _place_for(self, path: bytes) -> bytes:
        os.makedirs(os.path.dirname(self._taken + path), 0o700, exist_ok=True)
        return self._taken + path

    def _restore_content(self, source: bytes, file: FileState, visible_path: bytes | None) -> None:
        with syscalls.closing_fd(os.open(source, os.O_PATH | os.O_NOFOLLOW)) as found:
            if stat.S_ISREG((status := os.fstat(found)).st_mode) and (file.saved or status.st_size != file.size):
                self._writer.prepare_change()
                with syscalls.closing_fd(open_as_owner(found, os.O_RDWR)) as fd:
                    self._note(found)
                    if visible_path:
                        self._keep_content(fd, status.st_size, file, visible_path)
                    self._write_saved(fd, file)
            self._writer.prepare_change()
            _set_metadata(source if stat.S_ISLNK(status.st_mode) else link_to(found), file.metadata)
            self._note(found)

    def _keep_content(self, fd: int, size: int, file: FileState, path: bytes) -> None:
        parts = Ranges(syscalls.extents(fd, size))
        if size > WHOLE_COPY_BYTES:
            parts, path = parts & (file.covered | Ranges([(file.size, size)])), path + PARTS_SUFFIX
        with open(self._place_for(path), "wb", buffering=0) as copy:
            for start, end in split_aligned(parts, MIB):
                _write_at(copy.fileno(), os.pread(fd, end - start, start), start)
            copy.truncate(size)
            os.fsync(copy.fileno())

    def _write_saved(self, fd: int, file: FileState) -> None:
        self._writer.prepare_change()
        os.ftruncate(fd, file.size)
        self._note(fd)
        for saved in file.saved:
            data = self._survey.read(saved)
            holes = Ranges([(saved.start, saved.end)]) & Ranges(syscalls.extents(fd, saved.end, saved.start))
            for start, end in [(saved.start, saved.end)] if data is not None else split_aligned(holes, MIB):
                self._writer.prepare_change()
                if data is None:
                    _clear(fd, start, end)
                else:
                    _write_at(fd, data, start)
                self._note(fd)

    def _note(self, fd: int) -> None:
        self._writer.note(os.fstat(fd), resized=True)

    def _remove_folder(self, path: bytes) -> None:
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Otherwise it holds a file that is to be left as it is.
                raise

    def _set_folder_aside(self, path: bytes, folder: FolderState) -> None:
        os.makedirs(self._taken + b"/.folders", 0o700, exist_ok=True)
        self._set_aside[folder] = b"%s/.folders/%d" % (self._taken_path, len(self._set_aside))
        self._move_folder(path, self._set_aside[folder])

    def _move_folder(self, path: bytes, new_path: bytes) -> None:
        self._writer.add(entries.FolderMoving(path, new_path))
        self._writer.sync()
        os.rename(path, new_path)
        syscalls.sync_file_system_of(new_path)
        self._writer.add(entries.FolderMoved(self._writer.name, is_done=True))
        self._writer.sync()

    def _restore_names(self, path: bytes, folder: FolderState) -> None:
        for name, state in folder.names.items():
            inner, original = path + b"/" + name, state.original if state.is_changed else state.folder
            status = status_at(inner) if original else None
            if isinstance(original, KeptFile) and status is None:
                self._restore_file(inner, original)
            elif isinstance(original, KeptFile) and status and status.st_ino == original.entry.inode:
                self._placed.add(self._survey.kept_path(original))
            elif isinstance(original, FolderState) and original not in self._left:
                if status is None and original in self._set_aside:
                    self._move_folder(self._set_aside.pop(original), inner)
                elif status is None and (state.is_changed or original in self._survey.conflicts):
                    os.mkdir(inner, 0o700 if original.metadata else 0o777)
                elif status is None or not stat.S_ISDIR(status.st_mode):
                    continue
                self._restore_names(inner, original)
                if original.metadata:
                    _set_metadata(inner, original.metadata)

    def _keep_unplaced(self) -> None:
        """Keep what cannot have its old name, because something there is left as it is.

        What the job has only renamed returns to its new name, and what the job has removed is taken away.
        """
        survey = self._survey
        for folder, aside in sorted(self._set_aside.items(), key=lambda item: survey.paths[item[0]]):
            self._move_folder(aside, _free_name(survey.paths[folder]))
        for kept in survey.kept_files:
            path = survey.file_paths.get(kept.entry.inode)
            status = status_at(path) if path else None
            if survey.kept_path(kept) not in self._placed and not (status and status.st_ino == kept.entry.inode):
                self._restore_file(_free_name(path or self._place_for(kept.entry.path)), kept)

    def _restore_file(self, path: bytes, kept: KeptFile) -> None:
        self._placed.add(source := self._survey.kept_path(kept))
        if kept.content:
            self._restore_content(source, kept.content, None)
        self._writer.prepare_change()
        try:
            os.link(source, path, follow_symlinks=False)
        except OSError:
            if not kept.entry.is_copy:
                raise
            shutil.copy2(source, draft := self._place_for(b"/.copy"), follow_symlinks=False)
            self._writer.prepare_change()
            _move(draft, path)
        self._writer.note(os.lstat(path), resized=True)


def _free_name(path: bytes) -> bytes:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    names = itertools.chain([path], (b"%s.~%d~" % (path, number) for number in itertools.count(1)))
    return next(name for name in names if not os.path.lexists(name))


def _move(path: bytes, new_path: bytes) -> None:
    shutil.move(os.fsdecode(path), os.fsdecode(new_path))


def _write_at(fd: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(fd, rest, offset)
        rest, offset = rest[count:], offset + count


def _clear(fd: int, start: int, end: int) -> None:
    try:
        syscalls.punch_hole(fd, start, end - start)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        _write_at(fd, bytes(end - start), start)


def _set_metadata(path: bytes, metadata: Metadata) -> None:
    """Set what differs. The job cannot have changed what its user may not set, apart from the times."""
    follows = not stat.S_ISLNK(metadata.mode)
    status = os.stat(path, follow_symlinks=follows)
    if (status.st_uid, status.st_gid) != (metadata.uid, metadata.gid):
        with suppress(PermissionError):
            os.chown(path, metadata.uid, metadata.gid, follow_symlinks=follows)
    if follows:
        if status.st_uid == os.geteuid() and status.st_mode & 0o600 != 0o600:  # Attributes need these rights.
            os.chmod(path, stat.S_IMODE(status.st_mode) | 0o600)
        present = entries.attributes_of(path)
        for name in present.keys() - metadata.attributes.keys():
            os.removexattr(path, name)
        for name, value in metadata.attributes.items() - present.items():
            os.setxattr(path, name, value)
        if os.stat(path).st_mode != metadata.mode:
            with suppress(PermissionError):
                os.chmod(path, stat.S_IMODE(metadata.mode))
    with suppress(PermissionError):
        os.utime(path, ns=metadata.times_ns, follow_symlinks=follows)
