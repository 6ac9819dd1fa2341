"""Reaches the open files behind a task's descriptors from outside the task."""

import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sojourn.system.libc import syscall
from sojourn_migrator.linux import syscalls
from sojourn_migrator.supplements.base import Descriptor, TaskProcesses


def by_open_file(task: TaskProcesses, target: bytes) -> list[list[Descriptor]]:
    """Return the descriptors whose link in /proc says `target`, grouped by the open file that they share."""
    groups: list[list[Descriptor]] = []
    for file in (file for file in task.descriptors if file.target == target):
        low, high = 0, len(groups)
        with suppress(OSError):  # A running task has closed one of the two descriptors.
            # This is a binary search. kcmp returns 0 for equal, 1 for less, and 2 for greater.
            while low < high:
                first = groups[middle := (low + high) // 2][0]
                if not (order := syscall("kcmp", file.pid, first.pid, 0, file.fd, first.fd)):
                    groups[middle].append(file)
                    break
                low, high = (low, middle) if order == 1 else (middle + 1, high)
            else:
                groups.insert(low, [file])
    return groups


@contextmanager
def borrowed_as(pid: int, fd: int, number: int) -> Iterator[None]:
    """Borrow a task's descriptor under a chosen number, for system calls that record the number.

    This displaces one of the caller's own descriptors meanwhile, so use it only in a child of the keeper.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        if is_taken := os.path.lexists(f"/proc/self/fd/{number}"):
            former = os.dup(number)
            stack.callback(os.close, former)
            stack.callback(os.dup2, former, number)
        if (ours := stack.enter_context(syscalls.borrowed_fd(pid, fd))) != number:
            os.dup2(ours, number)
            if not is_taken:
                stack.callback(os.close, number)
        yield
