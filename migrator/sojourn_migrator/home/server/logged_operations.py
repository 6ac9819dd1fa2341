"""Carries out the requests of a task whose changes are logged. Each change is in the undo log before it is made."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from sojourn.model.homes import FileStatus
from sojourn_migrator.home import wire
from sojourn_migrator.home.server.locks import LockTable
from sojourn_migrator.home.server.operations import Operations
from sojourn_migrator.home.server.places import failure
from sojourn_migrator.home.wire import FileReply
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to
from sojourn_migrator.linux.folder_positions import END_POSITION
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.undo.interval_log import IntervalLog
from sojourn_migrator.undo.job_log import JobLog, VolumeLog
from sojourn_migrator.undo.log_folder import PREFIX

_END = 1 << 62
_KEEP_SIZE, _RENAME_EXCHANGE = 1, 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_MADE_ROOM = "Its disk was full, so it made room for the job."
Name = tuple[int, bytes]  # a folder's descriptor, and a name in that folder


class LoggedOperations(Operations):
    """Wraps each request that changes something. The task sees neither the log's folder nor the log's links."""

    def __init__(self, pod: str, view: FileView, locks: LockTable, log: JobLog) -> None:
        super().__init__(pod, view, locks)
        self._log = log
        self._volume: VolumeLog | None = None  # that of the present request
        self._handle_logs: dict[int, VolumeLog] = {}

    def carry_out(self, frame: wire.RequestFrame) -> FileReply:
        self._log.use_marks(*frame.marks)
        self._volume = None
        reply = self._try(frame)
        # The job would have had the room that the log takes.
        if reply.errno in _NO_ROOM and self._volume and self._volume.give_up(_MADE_ROOM):
            reply = self._try(frame)
        if reply.status:
            return replace(reply, status=self._as_seen(reply.status))
        if reply.statuses:
            return replace(reply, statuses=tuple((name, self._as_seen(status)) for name, status in reply.statuses))
        return reply

    def _read_entries(self, request: wire.ReadEntries) -> FileReply:
        """End a listing for good. Many file systems would list a file that an undo has put back as a new last entry."""
        reply = FileReply(number=1) if request.position == END_POSITION else super()._read_entries(request)
        entries = [entry for entry in reply.entries if not entry[0].startswith(PREFIX)]
        if reply.number and entries:
            entries[-1] = (*entries[-1][:3], END_POSITION)
        return replace(reply, entries=tuple(entries))

    def close(self) -> None:
        self._log.settle()
        super().close()

    def _as_seen(self, status: FileStatus) -> FileStatus:
        extra = self._log.extra_links(status.device, status.inode)
        return replace(status, links=max(0, status.links - extra)) if extra else status

    def _try(self, frame: wire.RequestFrame) -> FileReply:
        try:
            return self._dispatch(frame.request, lambda: Operations.carry_out(self, frame))
        except OSError as error:  # The request itself would have failed like this, before it changed anything.
            return FileReply(error.errno or errno.EIO)
        except (ValueError, OverflowError):
            return FileReply(errno.EINVAL)

    def _dispatch(self, request: wire.FileRequest, act: Callable[[], FileReply]) -> FileReply:
        match request:
            case wire.WriteData(handle, offset, data, append):
                end = offset if append else offset + len(data)
                return self._writing(wire.FilePlace(handle=handle), act, offset, end, is_append=append)
            case wire.OpenHandle(place, handle, flags):
                self._handle_logs.pop(handle, None)
                return self._opening(place, flags, act)
            case wire.AllocateSpace(handle, mode, offset, length):
                return self._writing(wire.FilePlace(handle=handle), act, offset, offset + length * (mode > _KEEP_SIZE))
            case wire.SetStatus(place, size):
                return self._writing(place, act, *(() if size is None else (size, _END)))
            case wire.RepairData(place, _, offset, data, size):
                return self._writing(place, act, *((offset, offset + len(data)) if size is None else (size, _END)))
            case wire.SetAttribute(place):
                return self._writing(place, act)
            case wire.MakeEntry(place):
                return self._naming(act, made=name) if self._is_free(name := self._name(place)) else act()
            case wire.LinkEntry(place, new):
                return self._linking(place, self._name(new), act)
            case wire.RemoveEntry(place):
                return self._naming(act, removed=name) if self._status(name := self._name(place)) else act()
            case wire.RenameEntry(place, new, flags):
                return self._renaming(self._name(place), self._name(new), flags, act)
            case wire.SyncChanges(wait=True):
                self._log.settle()
        return act()

    def _name(self, place: wire.FilePlace) -> Name:
        return self.places.folder(place), place.name

    @staticmethod
    def _status(name: Name) -> os.stat_result | None:
        try:
            return os.stat(name[1], dir_fd=name[0], follow_symlinks=False)
        except FileNotFoundError:
            return None

    def _is_free(self, name: Name) -> bool:
        """On a share, the host may have cached that a name is free. A look at the folder on the server renews that."""
        if self._status(name):
            return False
        syscalls.fresh_status(name[0])
        return self._status(name) is None

    def _opening(self, place: wire.FilePlace, flags: int, act: Callable[[], FileReply]) -> FileReply:
        if flags & os.O_CREAT and self._is_free(name := self._name(place)):
            return self._naming(act, made=name)
        if flags & os.O_TRUNC and not (flags & os.O_CREAT and flags & os.O_EXCL and not self._frame.in_doubt):
            return self._writing(place, act, 0, _END)
        return act()

    def _writing(
        self, place: wire.FilePlace, act: Callable[[], FileReply], start: int = 0, end: int = 0, is_append: bool = False
    ) -> FileReply:
        """Change a file's metadata, and perhaps a range of its content."""
        with self.places.file(place) as fd:
            if (volume := self._handle_logs.get(place.handle)) is None:
                if not (place.handle or _may_change(fd)):
                    return act()
                volume = self._log.volume(fd)
                self._handle_logs |= {place.handle: volume} if place.handle else {}
            self._volume, before = volume, volume.prepare(lambda log: log.before_writing(fd, start, end))
            reply = act()

            def note(log: IntervalLog) -> None:
                after = os.fstat(fd)
                if is_append and reply.numbers:
                    log.after_change(after, (reply.numbers[0], sum(reply.numbers)))
                else:
                    log.after_change(after, resized=before is None or after.st_size != before.st_size)

            volume.finish(note)
        return reply

    def _linking(self, place: wire.FilePlace, new: Name, act: Callable[[], FileReply]) -> FileReply:
        """Log the file's present name too. That shows that what the job writes through the new name is no new file."""
        with self.places.file(place) as fd, ExitStack() as stack:
            if not self._is_free(new):
                return act()
            folder, old = None, os.path.split(os.readlink(link_to(fd)))
            with suppress(FileNotFoundError):
                stack.callback(os.close, folder := os.open(old[0], os.O_PATH | os.O_DIRECTORY))
            is_named = folder is not None and self._status((folder, old[1])) is not None
            return self._naming(act, made=new, left=(folder, old[1]) if folder and is_named else None)

    def _renaming(self, old: Name, new: Name, flags: int, act: Callable[[], FileReply]) -> FileReply:
        moved, replaced = self._status(old), None if self._is_free(new) else self._status(new)
        if moved is None or not os.access(link_to(old[0]), os.W_OK):
            return act()
        if flags & _RENAME_EXCHANGE and any(one and stat.S_ISDIR(one.st_mode) for one in (moved, replaced)):
            raise failure(errno.EINVAL)
        is_lost = replaced and not flags and replaced.st_ino != moved.st_ino
        return self._naming(act, new, old, new if is_lost else None, moves_folder=stat.S_ISDIR(moved.st_mode))

    def _naming(
        self,
        act: Callable[[], FileReply],
        made: Name | None = None,
        left: Name | None = None,
        removed: Name | None = None,
        *,
        moves_folder: bool = False,
    ) -> FileReply:
        """Change names. `made` gets a file, which may come from `left`, and the file at `removed` loses that name."""
        names = [name for name in dict.fromkeys((left, made, removed)) if name]
        if not os.access(link_to(names[-1][0]), os.W_OK):
            return act()
        self._volume = volume = self._log.volume(names[-1][0])
        if left and self._log.volume(left[0]) is not volume:
            raise failure(errno.EXDEV)

        def prepare(log: IntervalLog) -> os.stat_result | None:
            statuses = [log.before_naming(*name, is_removed=name == removed) for name in names]
            if moves_folder and left and made:
                log.before_moving_folder(*left, *made)
            return statuses[-1]

        last, reply = volume.prepare(prepare), act()

        def note(log: IntervalLog) -> None:
            if moves_folder:
                log.after_moving_folder(is_done=not reply.errno)
            if removed and last and not reply.errno:
                log.after_removal(last)
            for status in filter(None, map(self._status, names)) if not reply.errno else ():
                log.after_change(status)

        volume.finish(note)
        return reply


def _may_change(fd: int) -> bool:
    """Return False for a file that the user certainly cannot change, and that therefore needs no log."""
    is_owner = os.geteuid() in (0, os.fstat(fd).st_uid) and not os.statvfs(fd).f_flag & os.ST_RDONLY
    return is_owner or os.access(link_to(fd), os.W_OK)
