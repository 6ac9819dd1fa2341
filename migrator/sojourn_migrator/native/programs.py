"""Sojourn's compiled parts that a keeper runs. It copies them at its start, since the installation may later be
hidden, or upgraded."""

import asyncio
import fcntl
import os
from contextlib import AbstractAsyncContextManager
from functools import cache
from pathlib import Path

from sojourn_migrator.linux import tracing
from sojourn_migrator.linux.children import Children, execute

FOLDER = Path(__file__).parent
CRIU_PRELOAD, SEIZE = "criu_preload.so", "seize"


@cache
def copy_of(name: str) -> int:
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.write(fd, (FOLDER / name).read_bytes())
    # A path that is swapped for a link into /proc could have CRIU open it for the task.
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
    return fd


def seized(children: Children, pid: int | list[int]) -> AbstractAsyncContextManager[tracing.Tracer]:
    """Stops every thread of one or more processes, outside a dump."""

    def start(arguments: list[str], socket_fd: int) -> asyncio.Future[int]:
        def child() -> None:
            os.dup2(socket_fd, 0)
            execute([f"/proc/self/fd/{copy_of(SEIZE)}", *arguments], {copy_of(SEIZE)}, {})

        return children.fork(child)[1]

    return tracing.seized(start, pid)
