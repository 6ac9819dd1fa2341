"""Keeps other hosts' programs out of an SQLite database in WAL mode while a served task uses it.

Such programs coordinate through a shared mapping of the database's `-shm` file, which two kernels cannot keep coherent,
so they would corrupt the database. Each program that has the database open holds a shared lock on one byte of that
file. The server holds that byte exclusively instead, as the *guard*, and SQLite then gives any other program an error.

The guard is only a shared lock if another program has opened the database first, and during a move to or from the home.
The task then gets none of the locks with which a transaction begins, until the guard has become exclusive.
"""

import errno
import fcntl
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from sojourn_migrator.home import wire
from sojourn_migrator.home.server.places import failure
from sojourn_migrator.home.sqlite_wal import INDEX_SUFFIX, OPEN_BYTE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.descriptor_paths import link_to

Owner = tuple[str, int]  # a pod, and a lock owner in it


@dataclass
class WalGuard:
    """The server's lock on one database, and the task's locks that it stands for."""

    fd: int
    owners: dict[Owner, bool] = field(default_factory=dict)  # whether each has the byte exclusively
    is_exclusive: bool = False
    is_downgraded: bool = False  # The task is moving home, where its own process will take the byte.
    up_to_date: set[str] = field(default_factory=set)  # the pods that have dropped their caches since the last upgrade

    def set(self, owner: Owner, exclusive: bool) -> None:
        if self.own_conflict(owner, exclusive):
            raise failure(errno.EAGAIN)
        if not self.upgrade():
            if exclusive:
                raise failure(errno.EAGAIN)
            self._lock(fcntl.F_RDLCK)
        self.owners[owner] = exclusive

    def own_conflict(self, owner: Owner, exclusive: bool) -> wire.LockRange | None:
        modes = (theirs for other, theirs in self.owners.items() if other != owner and (exclusive or theirs))
        return next((wire.LockRange(theirs, OPEN_BYTE, 1) for theirs in modes), None)

    def upgrade(self) -> bool:
        """Try to make the guard exclusive, and return whether it now is."""
        self.is_downgraded = False
        if not self.is_exclusive:
            try:
                self._lock(fcntl.F_WRLCK)
            except OSError:
                return False
            self.is_exclusive = True
            self.up_to_date.clear()
        return True

    def downgrade(self) -> None:
        self._lock(fcntl.F_RDLCK)
        self.is_exclusive, self.is_downgraded = False, True

    def _lock(self, kind: int) -> None:
        fcntl.fcntl(self.fd, fcntl.F_OFD_SETLK, syscalls.FLOCK.pack(kind, os.SEEK_SET, OPEN_BYTE, 1, 0))


class WalGuards:
    """Keeps the guards of one task, by the device and inode of each `-shm` file."""

    def __init__(self) -> None:
        self.by_file: dict[tuple[int, int], WalGuard] = {}

    def add(self, file: tuple[int, int], fd: int) -> WalGuard | None:
        """Return a new guard, or None if the file is not a database's index that the user can write."""
        if not (os.readlink(link_to(fd)).endswith(INDEX_SUFFIX) and os.access(link_to(fd), os.R_OK | os.W_OK)):
            return None
        self.by_file[file] = guard = WalGuard(os.open(link_to(fd), os.O_RDWR | os.O_NONBLOCK))
        return guard

    def release(self, leaves: Callable[[tuple[int, int], Owner], bool]) -> None:
        """Release the byte for some owners, and close each guard that has no owner left."""
        for file, guard in self.by_file.items():
            guard.owners = {owner: mode for owner, mode in guard.owners.items() if not leaves(file, owner)}
        self.close_unused()

    def close_unused(self) -> None:
        for file in [file for file, guard in self.by_file.items() if not guard.owners]:
            os.close(self.by_file.pop(file).fd)

    def upgrade_all(self) -> bool:
        """Try to upgrade each guard that was not downgraded for a move, and return whether all have succeeded."""
        return all([guard.upgrade() for guard in self.by_file.values() if not guard.is_downgraded])  # noqa: C419
