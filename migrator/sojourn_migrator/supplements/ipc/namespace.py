"""Visits the IPC namespace of a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from sojourn_migrator.linux import syscalls


@contextmanager
def of(pid: int) -> Iterator[None]:
    """Only the calling thread enters it. Nothing may be awaited meanwhile, or other work would run there too."""
    with open("/proc/thread-self/ns/ipc", "rb", 0) as home, open(f"/proc/{pid}/ns/ipc", "rb", 0) as theirs:
        syscalls.setns(theirs.fileno(), syscalls.CLONE_NEWIPC)
        try:
            yield
        finally:
            syscalls.setns(home.fileno(), syscalls.CLONE_NEWIPC)
