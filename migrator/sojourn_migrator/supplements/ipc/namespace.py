"""Visits the IPC namespace of a task."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sojourn_migrator import linux

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, subject: str) -> int:
    """Takes the result of a call of libc."""
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)
    return result


@contextmanager
def of(pid: int) -> Iterator[None]:
    """Only the calling thread enters it. Nothing may be awaited meanwhile, or other work would run there too."""
    with open("/proc/thread-self/ns/ipc", "rb", 0) as home, open(f"/proc/{pid}/ns/ipc", "rb", 0) as theirs:
        linux.setns(theirs.fileno(), linux.CLONE_NEWIPC)
        try:
            yield
        finally:
            linux.setns(home.fileno(), linux.CLONE_NEWIPC)
