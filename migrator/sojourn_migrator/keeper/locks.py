"""Takes a task's locks on files outside its pod again, after a move.

A lock that `overlaps` is taken before the source's copy has gone. Any other lapses, which `--move-locks` has allowed.
"""

import fcntl
import os
from contextlib import ExitStack
from functools import partial

from sojourn.errors import SojournError
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.keeper.kept_task import KeptTask
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.remote_syscalls import Tracer
from sojourn_migrator.messages.keeper import FileLock
from sojourn_migrator.native import programs
from sojourn_migrator.refusal import REMEDY_HELD

FileStamps = list[tuple[int, int]]  # the size and change time of each locked file


class SharedFileLocks:
    """Takes the file locks of a restored task again, and detects whether a file changed while it was unlocked."""

    def __init__(self, task: KeptTask, locks: tuple[FileLock, ...]) -> None:
        self._task, self._locks = task, tuple(lock for lock in locks if not lock.overlaps)
        # The home's server knows by an exclusive lock which of the source's lock owners the new one succeeds.
        self._overlapping = sorted((lock for lock in locks if lock.overlaps), key=lambda lock: not lock.exclusive)
        self._stamps: FileStamps = []

    async def record_stamps(self) -> None:
        """Record the size and change time of each file. Call this while the source's copy still has the locks."""
        self._stamps = await self._current_stamps() if self._locks else []

    async def take_overlapping(self, tracer: Tracer) -> None:
        """Take the locks that need not lapse, while CRIU keeps the copy stopped. A failure rolls the move back."""
        for lock in self._overlapping:
            if lock.kind == "POSIX":
                taken = await tracer.call(lock.pid, "fcntl", lock.fd, fcntl.F_SETLK, _range_of(lock)) == 0
            else:
                taken = await self._task.children.evaluate(partial(_take_for_file, lock), bool, "Locking")
            if not taken:
                raise SojournError(f"{lock.process_label} could not be given its lock on {lock.path}.")

    async def retake(self) -> tuple[Reason, ...]:
        """Take the other locks. Return a reason for each lock that is lost, or whose file has changed."""
        if not self._locks:
            return ()
        children = self._task.children
        # A POSIX lock belongs to the process. The other kinds belong to the open file, which the keeper can borrow.
        of_files = [lock for lock in self._locks if lock.kind != "POSIX"]
        outcomes = await children.evaluate(lambda: list(map(_take_for_file, of_files)), list[bool], "Locking")
        taken = dict(zip(of_files, outcomes, strict=True))
        taken |= {lock: await self._take_in_process(lock) for lock in self._locks if lock.kind == "POSIX"}
        stamps = await self._current_stamps()
        reasons = []
        for lock, before, after in zip(self._locks, self._stamps, stamps, strict=True):
            if not taken[lock]:
                problem = f"{lock.process_label} lost its lock on {lock.path} in a move."
                reasons.append(Reason(ReasonCode.LOCK_LOST, f"{problem} {REMEDY_HELD}"))
            elif before != after:
                problem = f"has its lock on {lock.path} again, but the file changed while unlocked."
                reasons.append(Reason(ReasonCode.FILE_CHANGED, f"{lock.process_label} {problem} {REMEDY_HELD}"))
        return tuple(dict.fromkeys(reasons))

    async def _current_stamps(self) -> FileStamps:
        return await self._task.children.evaluate(self._read_stamps, FileStamps, "The check of the locked files")

    def _read_stamps(self) -> FileStamps:
        with ExitStack() as stack:
            fds = [stack.enter_context(syscalls.borrowed_fd(lock.pid, lock.fd)) for lock in self._locks]
            syscalls.become_user(self._task.config.spec.user)
            return [(status.st_size, status.st_ctime_ns) for status in map(syscalls.fresh_status, fds)]

    async def _take_in_process(self, lock: FileLock) -> bool:
        """Make the process itself take a POSIX lock, and return whether it succeeded.

        The process must leave the frozen cgroup for that. Tracing keeps all its threads stopped until it is back.
        """
        task = self._task
        try:
            async with programs.seized(task.children, lock.pid) as tracer:
                Cgroup(task.config.keeper_cgroup).write("cgroup.procs", lock.pid)
                try:
                    return await tracer.call(lock.pid, "fcntl", lock.fd, fcntl.F_SETLK, _range_of(lock)) == 0
                finally:
                    task.cgroup.write("cgroup.procs", lock.pid)
        except OSError:
            return False


def _range_of(lock: FileLock) -> bytes:
    kind = fcntl.F_WRLCK if lock.exclusive else fcntl.F_RDLCK
    return syscalls.FLOCK.pack(kind, os.SEEK_SET, lock.start, lock.length, 0)


def _take_for_file(lock: FileLock) -> bool:
    with syscalls.borrowed_fd(lock.pid, lock.fd) as fd:
        try:
            if lock.kind == "FLOCK":
                fcntl.flock(fd, (fcntl.LOCK_EX if lock.exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            else:
                fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _range_of(lock))
        except OSError:
            return False
    return True
