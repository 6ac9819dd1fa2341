"""O_ASYNC on pipes, FIFOs, terminals and inotify.

CRIU sets the flag under another descriptor number than the task's, which each signal would then report. On a FIFO it
sets the flag without effect, and on an inotify descriptor it fails. So the flag is off while CRIU reads the task.
"""

import fcntl
import os
import stat

from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.base import Descriptor, Processes, Stopped, Supplement
from sojourn_migrator.supplements.descriptors.files import borrowed_as

Places = list[tuple[int, int]]  # each a PID and a descriptor


class Sigio(Supplement[Places]):
    name = "async-flags"
    rolls_back_late = True

    def look(self, task: Processes) -> str | None:
        return "it has a descriptor that sends it signals" if any(map(_signals, task.descriptors)) else None

    async def save(self, task: Stopped) -> Places | None:
        places = []
        for one in filter(_signals, task.descriptors):
            with syscalls.borrowed_fd(one.pid, one.fd) as fd:
                if (flags := fcntl.fcntl(fd, fcntl.F_GETFL)) & os.O_ASYNC:  # or a duplicate has come before it
                    fcntl.fcntl(fd, fcntl.F_SETFL, flags & ~os.O_ASYNC)
                    places.append((one.pid, one.fd))
        return places or None

    async def restore(self, task: Stopped, saved: Places) -> None:
        def turn_on() -> None:
            for pid, fd in saved:
                with borrowed_as(pid, fd, fd):
                    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)

        await task.children.evaluate(turn_on, type(None), "Setting O_ASYNC on the task's descriptors")

    roll_back = restore


def _signals(one: Descriptor) -> bool:
    if one.target.startswith(b"socket:") or not one.flags() & os.O_ASYNC:
        return False
    return one.target == b"anon_inode:inotify" or syscalls.file_type(one.link) in (stat.S_IFIFO, stat.S_IFCHR)
