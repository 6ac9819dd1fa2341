"""Enters a network namespace for a moment, and chooses the next PID in a PID namespace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sojourn_migrator.linux import syscalls

LAST_PID_FILE = Path("/proc/sys/kernel/ns_last_pid")


@contextmanager
def in_network(fd: int) -> Iterator[None]:
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        syscalls.setns(fd, syscalls.CLONE_NEWNET)
        yield
    finally:
        syscalls.setns(home, syscalls.CLONE_NEWNET)
        os.close(home)


@contextmanager
def next_pid(pid: int) -> Iterator[None]:
    """Give a free PID to the next process or thread in the pod, unless it is 0. The task must be stopped meanwhile."""
    last = LAST_PID_FILE.read_text()
    try:
        if pid:
            LAST_PID_FILE.write_text(str(pid - 1))
        yield
    finally:
        LAST_PID_FILE.write_text(last)
