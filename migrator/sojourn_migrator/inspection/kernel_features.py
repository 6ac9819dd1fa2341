"""What this kernel offers that a running program may have come to rely on, found by trying."""

import ctypes
import errno
import mmap
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from sojourn.system.libc import NATIVE, libc
from sojourn.system.procfs import read
from sojourn_migrator.memory import userfaultfd

USERFAULTFD = "userfaultfd"
# Each call has a wrong argument, so it makes nothing: it fails one way if the kernel has it, and another if not.
_CALLS: dict[str, Callable[[], int]] = {
    "eventfd": lambda: libc.eventfd(0, -1),
    "eventpoll": lambda: libc.epoll_create1(-1),
    "inotify": lambda: libc.inotify_init1(-1),
    "memfd": lambda: libc.memfd_create(None, -1),
    "signalfd": lambda: libc.signalfd(-1, None, -1),
    "timerfd": lambda: libc.timerfd_create(-1, -1),
    "SysV IPC": lambda: libc.shmctl(-1, -1, None),
}


def _answers(result: int) -> bool:
    return result >= 0 or ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM)


@cache
def of_every_task() -> frozenset[str]:
    """libc finds these at a program's start, and never looks again."""
    found = {f"pages of {mmap.PAGESIZE} bytes"}
    if (number := NATIVE.get("rseq")) and _answers(libc.syscall(number, None, 0, -1, 0)):
        found.add("rseq")
    if vdso := re.search(r"^(\w+)-(\w+) .*\[vdso\]", read("/proc/self/maps"), re.MULTILINE):
        start, end = int(vdso[1], 16), int(vdso[2], 16)
        if re.search(rb"__(vdso|kernel)_getrandom\0", ctypes.string_at(start, end - start)):
            found.add("getrandom in the vDSO")  # from Linux 6.11; CRIU would send the call to nowhere
    return frozenset(found)


@cache
def features() -> frozenset[str]:
    found = {name for name, call in _CALLS.items() if _answers(call())}
    if "\nSeccomp_filters:" in read("/proc/self/status"):
        found.add("seccomp")
    with suppress(OSError):
        os.close(os.pidfd_open(os.getpid()))
        found.add("pidfd")
    if userfaultfd.can_fill():
        found.add(USERFAULTFD)
    with suppress(OSError), socket.socket(socket.AF_INET6):
        found.add("IPv6")
    return of_every_task() | found
