"""Visits the IPC namespace of a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from sojourn_migrator import linux


@contextmanager
def of(pid: int) -> Iterator[None]:
    """Only the calling thread enters it. Nothing may be awaited meanwhile, or other work would run there too."""
    with open("/proc/thread-self/ns/ipc", "rb", 0) as home, open(f"/proc/{pid}/ns/ipc", "rb", 0) as theirs:
        linux.setns(theirs.fileno(), linux.CLONE_NEWIPC)
        try:
            yield
        finally:
            linux.setns(home.fileno(), linux.CLONE_NEWIPC)
