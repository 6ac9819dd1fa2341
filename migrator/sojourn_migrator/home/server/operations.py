"""Carries out the requests of one client. The process has the user's ids, so the kernel decides what is allowed."""

import ctypes
import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from sojourn.system.libc import checked, libc
from sojourn.text import MIB
from sojourn_migrator.home import wire
from sojourn_migrator.home.server.locks import LockTable
from sojourn_migrator.home.server.places import Places, failure, status_of
from sojourn_migrator.home.wire import FileReply
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to, open_as_owner
from sojourn_migrator.linux.folder_positions import read_entries
from sojourn_migrator.messages.file_view import FileView

_DONE = FileReply()
_MAX_READ_BYTES, _MAX_STATUSES = 2 * MIB, 8192
_FOR_EXEC = 0x20  # The kernel adds this flag when it opens a program.
_PASSED_FLAGS = os.O_ACCMODE | os.O_NOATIME | os.O_DIRECTORY
_LARGE_WRITE_BYTES, _ROOM_BYTES = 4096, 64 * MIB
_SETTLED_NS = 50_000_000  # File times come from a clock that may advance only every 10 ms.


class Operations:
    """Has one method for each request. A method raises OSError for the error that the task is to see."""

    def __init__(self, pod: str, view: FileView, locks: LockTable) -> None:
        self._pod, self._locks, self.places = pod, locks, Places(view)
        self._frame = wire.RequestFrame(0, 0, wire.Barrier())
        self._volumes: dict[int, int] = {}  # for each file system that the client has changed, a folder on it
        self._syncing: threading.Thread | None = None
        self._durable_id = 0
        self._repaired: set[int] = set()
        self._methods: dict[type, Callable[[Any], FileReply]] = {
            wire.Barrier: lambda _: _DONE,
            wire.StatFile: lambda request: FileReply(0, status_of(self.places.status(request.place))),
            wire.StatEntries: self._stat_entries,
            wire.LocateFolders: lambda _: FileReply(entries=self.places.located()),
            wire.ReadLink: self._read_link,
            wire.CheckMode: self._check_mode,
            wire.StatVolume: self._stat_volume,
            wire.GetAttribute: self._get_attribute,
            wire.OpenHandle: self._open,
            wire.HoldFile: self._hold,
            wire.CloseHandle: self._close,
            wire.ReadData: self._read,
            wire.ReadEntries: self._read_entries,
            wire.SeekData: self._seek,
            wire.SyncFile: self._sync_file,
            wire.SyncChanges: self._sync_changes,
            wire.FindLock: self._find_lock,
            wire.SetLock: self._set_lock,
            wire.DropLocks: self._drop_locks,
            wire.WriteData: self._write,
            wire.AllocateSpace: self._allocate,
            wire.SetStatus: self._set_status,
            wire.SetAttribute: self._set_attribute,
            wire.MakeEntry: self._make,
            wire.LinkEntry: self._link,
            wire.RemoveEntry: self._remove,
            wire.RenameEntry: self._rename,
            wire.RepairData: self._repair,
        }

    def carry_out(self, frame: wire.RequestFrame) -> FileReply:
        self._frame = frame
        try:
            return self._methods[type(frame.request)](frame.request)
        except OSError as error:
            return FileReply(error.errno or errno.EIO)
        except (ValueError, OverflowError):  # A name has a NUL in it, or a number fits no system call.
            return FileReply(errno.EINVAL)

    def close(self) -> None:
        self._locks.drop_all(self._pod)
        self.places.close()
        for fd in self._volumes.values():
            libc.close(fd)

    def _stat_entries(self, request: wire.StatEntries) -> FileReply:
        statuses = []
        with syscalls.scan_folder(b".", self.places.folder(request.place)) as (_, entries):
            for entry in islice(entries, min(request.limit, _MAX_STATUSES)):
                # A folder may be a mount point, whose server may hang or be mounted on demand.
                if not entry.is_dir(follow_symlinks=False):
                    with suppress(OSError):
                        statuses.append((os.fsencode(entry.name), status_of(entry.stat(follow_symlinks=False))))
        return FileReply(statuses=tuple(statuses))

    def _read_link(self, request: wire.ReadLink) -> FileReply:
        with self.places.file(request.place) as fd:
            return FileReply(data=os.readlink(b"", dir_fd=fd))

    def _check_mode(self, request: wire.CheckMode) -> FileReply:
        with self.places.file(request.place) as fd:
            checked(libc.access(link_to(fd), request.mode & 7))
        return _DONE

    def _stat_volume(self, request: wire.StatVolume) -> FileReply:
        with self.places.file(request.place) as fd:
            return FileReply(numbers=tuple(os.statvfs(fd)))

    def _get_attribute(self, request: wire.GetAttribute) -> FileReply:
        with self.places.file(request.place) as fd:
            if request.name is not None:
                return FileReply(data=os.getxattr(link_to(fd), request.name))
            return FileReply(data=b"".join(os.fsencode(name) + b"\0" for name in os.listxattr(link_to(fd))))

    def _open(self, request: wire.OpenHandle) -> FileReply:
        flags, place = request.flags & _PASSED_FLAGS | os.O_NONBLOCK | os.O_NOCTTY, request.place
        if request.flags & os.O_CREAT:
            os.umask(request.umask)
            flags |= os.O_CREAT | os.O_NOFOLLOW | (0 if self._frame.in_doubt else request.flags & os.O_EXCL)
            fd = os.open(place.name, flags | request.flags & os.O_TRUNC, request.mode, dir_fd=self._changing(place))
        else:
            if request.flags & (os.O_ACCMODE | os.O_TRUNC) and not place.handle:
                self._changing(place)
            with self.places.file(place) as found:
                if request.flags & _FOR_EXEC:
                    checked(libc.access(link_to(found), os.X_OK))
                flags |= request.flags & os.O_TRUNC
                fd = open_as_owner(found, flags) if request.as_owner else os.open(link_to(found), flags)
        try:
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):
                reply = FileReply(0, status_of(status))
            elif stat.S_ISREG(status.st_mode):
                head = os.pread(fd, min(request.head, _MAX_READ_BYTES), 0) if request.head and status.st_size else b""
                reply = FileReply(0, status_of(status), int(time.time_ns() - status.st_ctime_ns > _SETTLED_NS), head)
            else:
                raise failure(errno.ESTALE)
        except OSError:
            os.close(fd)
            raise
        self._close(wire.CloseHandle(request.handle))
        self.places.handles[request.handle] = fd
        return reply

    def _hold(self, request: wire.HoldFile) -> FileReply:
        self._close(wire.CloseHandle(request.handle))
        fd = os.open(request.place.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.places.folder(request.place))
        self.places.handles[request.handle] = fd
        return FileReply(0, status_of(os.fstat(fd)))

    def _close(self, request: wire.CloseHandle) -> FileReply:
        if (fd := self.places.handles.pop(request.handle, None)) is not None:
            os.close(fd)
        return _DONE

    def _read(self, request: wire.ReadData) -> FileReply:
        fd = self.places.handle(request.handle)
        return FileReply(data=os.pread(fd, min(request.size, _MAX_READ_BYTES), request.offset))

    def _read_entries(self, request: wire.ReadEntries) -> FileReply:
        entries = read_entries(self.places.handle(request.handle), request.position, 1024)
        return FileReply(number=int(len(entries) < 1024), entries=tuple(entries))

    def _seek(self, request: wire.SeekData) -> FileReply:
        return FileReply(number=os.lseek(self.places.handle(request.handle), request.offset, request.whence))

    def _sync_file(self, request: wire.SyncFile) -> FileReply:
        (os.fdatasync if request.data_only else os.fsync)(self.places.handle(request.handle))
        return _DONE

    def _sync_changes(self, request: wire.SyncChanges) -> FileReply:
        def sync(up_to: int, folders: list[int]) -> None:
            for fd in folders:
                libc.syncfs(fd) if fd >= 0 else libc.sync()
            self._durable_id = max(self._durable_id, up_to)

        arguments = self._frame.id, list(self._volumes.values())
        if request.wait:
            sync(*arguments)
        elif self._syncing is None or not self._syncing.is_alive():
            self._syncing = threading.Thread(target=sync, args=arguments, daemon=True)
            self._syncing.start()
        return FileReply(number=self._durable_id)

    def _changing(self, place: wire.FilePlace) -> int:
        """Return a descriptor of the place's folder, and note that its file system will need a sync."""
        folder = self.places.folder(place)
        if self._volumes.get(device := os.fstat(folder).st_dev, -1) < 0:
            self._volumes[device] = libc.openat(folder, b".", os.O_RDONLY | os.O_CLOEXEC)  # The user may be denied.
        return folder

    def _find_lock(self, request: wire.FindLock) -> FileReply:
        return FileReply(locks=self._locks.find_conflict(self._pod, self.places.handle(request.handle), request))

    def _set_lock(self, request: wire.SetLock) -> FileReply:
        locks, is_stale = self._locks.set(self._pod, fd := self.places.handle(request.handle), request)
        return FileReply(0, status_of(os.fstat(fd)), int(is_stale), locks=locks)

    def _drop_locks(self, request: wire.DropLocks) -> FileReply:
        self._locks.drop(self._pod, self.places.handle(request.handle), request)
        return _DONE

    def _write(self, request: wire.WriteData) -> FileReply:
        fd, data, offset = self.places.handle(request.handle), request.data, request.offset
        if not request.append:
            count = os.pwrite(fd, data, offset)
        elif self._frame.in_doubt and (found := self._read_anew(fd, offset, _MAX_READ_BYTES).find(data)) >= 0:
            offset, count = offset + found, len(data)
        else:
            count = os.pwritev(fd, [data], -1, os.RWF_APPEND)
            offset = os.lseek(fd, 0, os.SEEK_CUR) - count
        volume = os.fstatvfs(fd) if len(data) >= _LARGE_WRITE_BYTES else None
        is_short = volume is not None and volume.f_blocks and volume.f_bavail * volume.f_frsize < _ROOM_BYTES
        return FileReply(0, status_of(os.fstat(fd)), int(bool(is_short)), numbers=(offset, count))

    @staticmethod
    def _read_anew(fd: int, offset: int, size: int) -> bytes:
        with syscalls.closing_fd(os.open(link_to(fd), os.O_RDONLY | os.O_NONBLOCK)) as reader:
            return os.pread(reader, size, offset)

    def _allocate(self, request: wire.AllocateSpace) -> FileReply:
        fd = self.places.handle(request.handle)
        checked(libc.fallocate(fd, request.mode, ctypes.c_int64(request.offset), ctypes.c_int64(request.length)))
        return FileReply(0, status_of(os.fstat(fd)))

    def _set_status(self, request: wire.SetStatus) -> FileReply:
        with self._changed_file(request.place) as fd:
            if request.size is not None:
                os.truncate(fd if request.place.handle else link_to(fd), request.size)
            if request.owner:
                os.chown(link_to(fd), *request.owner)
            if request.mode is not None:
                os.chmod(link_to(fd), stat.S_IMODE(request.mode))
            if request.times:
                checked(libc.utimensat(syscalls.AT_FDCWD, link_to(fd), (ctypes.c_long * 4)(*request.times), 0))
            return FileReply(0, status_of(os.fstat(fd)))

    def _set_attribute(self, request: wire.SetAttribute) -> FileReply:
        with self._changed_file(request.place) as fd, self._unless_done(errno.EEXIST, errno.ENODATA):
            if request.value is None:
                os.removexattr(link_to(fd), request.name)
            else:
                os.setxattr(link_to(fd), request.name, request.value, request.flags)
        return _DONE

    @contextmanager
    def _changed_file(self, place: wire.FilePlace) -> Iterator[int]:
        if not place.handle:
            self._changing(place)
        with self.places.file(place) as fd:
            yield fd

    def _make(self, request: wire.MakeEntry) -> FileReply:
        folder, name = self._changing(request.place), request.place.name
        os.umask(request.umask)
        with self._unless_done(errno.EEXIST):
            if stat.S_ISDIR(request.mode):
                os.mkdir(name, stat.S_IMODE(request.mode), dir_fd=folder)
            elif stat.S_ISLNK(request.mode):
                os.symlink(request.target, name, dir_fd=folder)
            else:
                os.mknod(name, request.mode, request.device, dir_fd=folder)
        return FileReply(0, status_of(self.places.status(request.place)))

    def _link(self, request: wire.LinkEntry) -> FileReply:
        with self.places.file(request.place) as fd:
            with self._unless_done(errno.EEXIST):
                os.link(link_to(fd), request.new.name, dst_dir_fd=self._changing(request.new))
            return FileReply(0, status_of(os.fstat(fd)))

    def _remove(self, request: wire.RemoveEntry) -> FileReply:
        with self._unless_done(errno.ENOENT):
            (os.rmdir if request.is_folder else os.unlink)(request.place.name, dir_fd=self._changing(request.place))
        return _DONE

    def _rename(self, request: wire.RenameEntry) -> FileReply:
        old, new = request.place, request.new
        if self._frame.in_doubt and old.inode:
            with suppress(OSError):
                if self.places.status(wire.FilePlace(new.folder, new.folder_path, 0, new.name)).st_ino == old.inode:
                    return _DONE
        # If the name leads to another file than the client thinks, the client's kernel looks it up again and retries.
        self.places.status(old)
        checked(libc.renameat2(self._changing(old), old.name, self._changing(new), new.name, request.flags))
        return _DONE

    @contextmanager
    def _unless_done(self, *numbers: int) -> Iterator[None]:
        """Ignore the errors that show that an earlier server has carried the request out."""
        try:
            yield
        except OSError as error:
            if not (self._frame.in_doubt and error.errno in numbers):
                raise

    def _repair(self, request: wire.RepairData) -> FileReply:
        with self._changed_file(request.place) as fd:
            status = os.fstat(fd)
            is_foreign = status.st_ctime_ns > request.changed_ns and status.st_ino not in self._repaired
            if request.size is None:
                is_intact = self._read_anew(fd, request.offset, len(request.data)) == request.data
            else:
                is_intact = status.st_size == request.size or is_foreign
            if not is_intact:
                if is_foreign:
                    raise failure(errno.ESTALE)
                self._repaired.add(status.st_ino)
                with open(link_to(fd), "r+b") as file:
                    file.seek(request.offset)
                    file.write(request.data) if request.size is None else file.truncate(request.size)
        return FileReply(number=int(not is_intact))
