"""Enters the IPC namespace of a task for a moment."""

from collections.abc import Iterator
from contextlib import contextmanager

from sojourn_migrator.linux import syscalls


@contextmanager
def entered(pid: int) -> Iterator[None]:
    """Run the block with the calling thread in a process's IPC namespace.

    The block must not await anything, or other work would run in that namespace too.
    """
    with open("/proc/thread-self/ns/ipc", "rb", 0) as original, open(f"/proc/{pid}/ns/ipc", "rb", 0) as target:
        syscalls.setns(target.fileno(), syscalls.CLONE_NEWIPC)
        try:
            yield
        finally:
            syscalls.setns(original.fileno(), syscalls.CLONE_NEWIPC)
