"""Carries O_ASYNC on pipes, FIFOs, terminals and inotify descriptors.

CRIU sets the flag under another descriptor number than the task's, and each signal would then report that number. On a
FIFO CRIU sets the flag without effect, and on an inotify descriptor it fails. The flag is therefore off while CRIU
reads the task.
"""

import fcntl
import os
import stat

from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.base import Descriptor, StoppedTask, Supplement, TaskProcesses
from sojourn_migrator.supplements.descriptors.open_files import borrowed_as

FdList = list[tuple[int, int]]  # pairs of a PID and a descriptor number


class AsyncFlags(Supplement[FdList]):
    """Turns O_ASYNC off for the dump, and turns it on again under the task's own descriptor number."""

    name = "async-flags"
    rolls_back_late = True

    def inspect(self, task: TaskProcesses) -> str | None:
        return "it has a descriptor that sends it signals" if _sending_signals(task) else None

    async def save(self, task: StoppedTask) -> FdList | None:
        cleared = []
        for file in _sending_signals(task):
            with syscalls.borrowed_fd(file.pid, file.fd) as fd:
                # It is already off if a duplicate came first.
                if (flags := fcntl.fcntl(fd, fcntl.F_GETFL)) & os.O_ASYNC:
                    fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_ASYNC)
                    cleared.append((file.pid, file.fd))
        return cleared or None

    async def restore(self, task: StoppedTask, saved: FdList) -> None:
        def turn_on() -> None:
            for pid, fd in saved:
                with borrowed_as(pid, fd, fd):
                    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)

        await task.children.evaluate(turn_on, type(None), "Setting O_ASYNC on the task's descriptors")

    roll_back = restore


def _sending_signals(task: TaskProcesses) -> list[Descriptor]:
    return [
        file for file, fdinfo in task.first_fdinfos.items() if file.flags(fdinfo) & os.O_ASYNC and _can_signal(file)
    ]


def _can_signal(file: Descriptor) -> bool:
    return file.target == b"anon_inode:inotify" or syscalls.file_type(file.link) in (stat.S_IFIFO, stat.S_IFCHR)
