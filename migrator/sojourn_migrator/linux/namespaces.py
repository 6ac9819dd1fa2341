"""Enters a network namespace for a moment, and chooses the next PID in a PID namespace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sojourn_migrator.linux import syscalls

LAST_PID_FILE = Path("/proc/sys/kernel/ns_last_pid")


@contextmanager
def in_network(fd: int) -> Iterator[None]:
    """Run the block with the calling thread in the network namespace that `fd` refers to."""
    original = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        syscalls.setns(fd, syscalls.CLONE_NEWNET)
        yield
    finally:
        syscalls.setns(original, syscalls.CLONE_NEWNET)
        os.close(original)


@contextmanager
def next_pid(pid: int) -> Iterator[None]:
    """Give a free PID to the next process or thread that the block creates in the pod. A PID of 0 chooses none.

    The task must be stopped meanwhile.
    """
    last = LAST_PID_FILE.read_text()
    try:
        if pid:
            LAST_PID_FILE.write_text(str(pid - 1))
        yield
    finally:
        LAST_PID_FILE.write_text(last)
