"""Runs the compiled programs that a keeper needs.

The keeper copies them into memory when it starts, because the installation may later be hidden or upgraded.
"""

import asyncio
import fcntl
import os
from contextlib import AbstractAsyncContextManager
from functools import cache
from pathlib import Path

from sojourn_migrator.linux import remote_syscalls
from sojourn_migrator.linux.child_processes import ChildProcesses, execute

FOLDER = Path(__file__).parent
CRIU_PRELOAD, SEIZE = "criu_preload.so", "seize"


@cache
def memfd_of(name: str) -> int:
    """Return the descriptor of a read-only copy of a program in memory. The first call makes the copy."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.write(fd, (FOLDER / name).read_bytes())
    # Make the copy immutable. A task could swap one of its paths for a link into /proc, and so have CRIU open the copy
    # for it.
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    return fd


def seized(children: ChildProcesses, pid: int | list[int]) -> AbstractAsyncContextManager[remote_syscalls.Tracer]:
    """Return a context that stops every thread of one or more processes outside a dump, and gives their tracer."""

    def start(arguments: list[str], socket_fd: int) -> asyncio.Future[int]:
        def child() -> None:
            os.dup2(socket_fd, 0)
            execute([f"/proc/self/fd/{memfd_of(SEIZE)}", *arguments], {memfd_of(SEIZE)}, {})

        return children.fork(child)[1]

    return remote_syscalls.seized(start, pid)
