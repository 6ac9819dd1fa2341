"""Holds a task's locks on the home, where they exclude the home's own programs and every other task.

The server is one process, so each of the task's lock owners gets an open file description of its own, with OFD locks.
In a move, the new client adopts the old client's descriptions, and so no lock is released in between.
"""

import errno
import fcntl
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from sojourn.system.procfs import read
from sojourn_migrator.home import wire
from sojourn_migrator.home.server.places import failure
from sojourn_migrator.home.server.wal_guards import WalGuards
from sojourn_migrator.home.sqlite_wal import OPEN_BYTE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to

MAX_LOCKS = 1000  # for all the files of one client
_HELD = re.compile(r"^lock:\s+\d+: (\w+) +\w+ +(\w+) +\S+ \S+ (\d+) (\w+)", re.MULTILINE)
_WHOLE_FILE = wire.LockRange(False, 0, 0)
Key = tuple[int, int, bool]  # a file's device and inode, and whether the locks are those of flock(2)


@dataclass(eq=False)
class _Description:
    """The open file description that has one owner's locks on one file."""

    fd: int
    key: Key
    owners: dict[str, int] = field(default_factory=dict)  # by pod; there are two during a move
    ranges: tuple[wire.LockRange, ...] = ()

    def change(self, wanted: wire.LockRange, *, unlock: bool) -> None:
        is_flock = self.key[2]
        try:
            if is_flock:
                operation = fcntl.LOCK_UN if unlock else fcntl.LOCK_EX if wanted.exclusive else fcntl.LOCK_SH
                fcntl.flock(self.fd, operation | fcntl.LOCK_NB)
            else:
                fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, _packed(wanted, unlock=unlock))
        finally:  # A flock that cannot be converted is gone.
            self.ranges = tuple(
                wire.LockRange(mode == "WRITE", int(start), int(end) - int(start) + 1 if end.isdigit() else 0)
                for kind, mode, start, end in _HELD.findall(read(f"/proc/self/fdinfo/{self.fd}"))
                if (kind == "FLOCK") == is_flock
            )


class LockTable:
    """Keeps the locks of all the clients of one task."""

    def __init__(self) -> None:
        self._descriptions: list[_Description] = []
        self.guards = WalGuards()

    def set(self, pod: str, fd: int, request: wire.SetLock) -> tuple[tuple[wire.LockRange, ...], bool]:
        """Change an owner's locks, and return all that it then has on the file.

        Also return whether the file is the index of a database that others may have changed since the pod last locked.
        """
        key, wanted, owner = _key(fd, request.is_flock), request.range, (pod, request.owner)
        is_opening = not request.unlock and wanted.length > 0 and wanted.start + wanted.length == OPEN_BYTE + 1
        guard = None
        if not request.is_flock:
            guard = self.guards.by_file.get(key[:2]) or (self.guards.add(key[:2], fd) if is_opening else None)
        if guard is None:
            return self._set(pod, fd, key, request), False
        try:
            if is_opening:
                guard.set(owner, wanted.exclusive)
                # If the kernel has merged a transaction's lock with that byte, the rest of the range remains.
                rest = wire.LockRange(wanted.exclusive, wanted.start, wanted.length - 1) if wanted.length > 1 else None
                request = replace(request, range=rest) if rest else replace(request, unlock=True)
            elif request.unlock and wanted.start <= OPEN_BYTE and not 0 < wanted.length <= OPEN_BYTE - wanted.start:
                guard.owners.pop(owner, None)
            if not (request.unlock or guard.upgrade()):
                raise failure(errno.EAGAIN)
            ranges = self._set(pod, fd, key, request)
        finally:
            self.guards.close_unused()
        is_stale = pod not in guard.up_to_date
        guard.up_to_date.add(pod)
        own = (wire.LockRange(guard.owners[owner], OPEN_BYTE, 1),) if owner in guard.owners else ()
        return ranges + own, is_stale

    def _set(self, pod: str, fd: int, key: Key, request: wire.SetLock) -> tuple[wire.LockRange, ...]:
        if not request.unlock and sum(len(one.ranges) for one in self._descriptions if pod in one.owners) >= MAX_LOCKS:
            raise failure(errno.ENOLCK)
        if (description := self._find(pod, key, request.owner)) is None:
            if request.unlock:
                return ()
            description = self._adopt(pod, key, request.range) or self._open(fd, key)
            description.owners[pod] = request.owner
        try:
            description.change(request.range, unlock=request.unlock)
        finally:
            if not description.ranges:
                self._descriptions.remove(description)
                os.close(description.fd)
        return description.ranges

    def find_conflict(self, pod: str, fd: int, request: wire.FindLock) -> tuple[wire.LockRange, ...]:
        key, wanted = _key(fd, False), request.range
        if (guard := self.guards.by_file.get(key[:2])) and (wanted.start, wanted.length) == (OPEN_BYTE, 1):
            if own := guard.own_conflict((pod, request.owner), wanted.exclusive):
                return (own,)
            fd = guard.fd
        elif description := self._find(pod, key, request.owner):
            fd = description.fd
        found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _packed(wanted))
        kind, _, start, length, _ = syscalls.FLOCK.unpack(found)
        return () if kind == fcntl.F_UNLCK else (wire.LockRange(kind == fcntl.F_WRLCK, start, length),)

    def drop(self, pod: str, fd: int, request: wire.DropLocks) -> None:
        if description := self._find(pod, key := _key(fd, request.is_flock), request.owner):
            self._leave(pod, description)
        self.guards.release(lambda file, owner: (*file, False) == key and owner == (pod, request.owner))

    def drop_all(self, pod: str) -> None:
        for description in [one for one in self._descriptions if pod in one.owners]:
            self._leave(pod, description)
        self.guards.release(lambda _, owner: owner[0] == pod)

    def _leave(self, pod: str, description: _Description) -> None:
        del description.owners[pod]
        if not description.owners:
            self._descriptions.remove(description)
            with syscalls.closing_fd(description.fd):
                description.change(_WHOLE_FILE, unlock=True)  # A handle may share the description.

    def _find(self, pod: str, key: Key, owner: int) -> _Description | None:
        return next((one for one in self._descriptions if one.key == key and one.owners.get(pod) == owner), None)

    def _adopt(self, pod: str, key: Key, wanted: wire.LockRange) -> _Description | None:
        """Return another client's description that has this very lock exclusively. Shared locks just coexist."""
        others = (one for one in self._descriptions if one.key == key and pod not in one.owners)
        return next((one for one in others if wanted.exclusive and wanted in one.ranges), None)

    def _open(self, fd: int, key: Key) -> _Description:
        """Make a description for a new owner. A process may lock a file through several descriptors, in any mode."""
        opened = None
        for mode in () if key[2] else (os.O_RDWR, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE):
            with suppress(OSError):
                opened = opened or os.open(link_to(fd), mode | os.O_NONBLOCK)
        self._descriptions.append(description := _Description(opened or os.dup(fd), key))
        return description


def _key(fd: int, is_flock: bool) -> Key:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino, is_flock


def _packed(wanted: wire.LockRange, *, unlock: bool = False) -> bytes:
    kind = fcntl.F_UNLCK if unlock else fcntl.F_WRLCK if wanted.exclusive else fcntl.F_RDLCK
    return syscalls.FLOCK.pack(kind, os.SEEK_SET, wanted.start, wanted.length, 0)
