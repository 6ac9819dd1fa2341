"""Finds out, by trying them, which features this kernel has that a running program may rely on."""

import ctypes
import errno
import mmap
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from sojourn.system.libc import NATIVE, libc
from sojourn.system.procfs import read
from sojourn_migrator.linux import remote_syscalls, vdso_proxy
from sojourn_migrator.memory import userfaultfd

USERFAULTFD = "userfaultfd"
_VDSO_GETRANDOM = "getrandom in the vDSO"
# Each call has an invalid argument, so it creates nothing. Its errno shows whether the kernel has the call.
_CALLS: dict[str, Callable[[], int]] = {
    "eventfd": lambda: libc.eventfd(0, -1),
    "eventpoll": lambda: libc.epoll_create1(-1),
    "inotify": lambda: libc.inotify_init1(-1),
    "memfd": lambda: libc.memfd_create(None, -1),
    "signalfd": lambda: libc.signalfd(-1, None, -1),
    "timerfd": lambda: libc.timerfd_create(-1, -1),
    "SysV IPC": lambda: libc.shmctl(-1, -1, None),
}


def _is_supported(result: int) -> bool:
    return result >= 0 or ctypes.get_errno() not in (errno.ENOSYS, errno.EPERM)


@cache
def needed_by_every_task() -> frozenset[str]:
    """Return the features that every task relies on, because libc detects them once, when a program starts."""
    names = {f"pages of {mmap.PAGESIZE} bytes"}
    if (number := NATIVE.get("rseq")) and _is_supported(libc.syscall(number, None, 0, -1, 0)):
        names.add("rseq")
    if vdso_proxy.has_getrandom():
        names.add(_VDSO_GETRANDOM)
    return frozenset(names)


@cache
def available() -> frozenset[str]:
    """Return the names of all the features that this kernel has."""
    names = {name for name, call in _CALLS.items() if _is_supported(call())}
    if "\nSeccomp_filters:" in read("/proc/self/status"):
        names.add("seccomp")
    with suppress(OSError):
        os.close(os.pidfd_open(os.getpid()))
        names.add("pidfd")
    if userfaultfd.supports_lazy_pages():
        names.add(USERFAULTFD)
    with suppress(OSError), socket.socket(socket.AF_INET6):
        names.add("IPv6")
    if remote_syscalls.SUPPORTED:  # supplements/process/vdso.py makes up for a kernel that lacks it.
        names.add(_VDSO_GETRANDOM)
    return needed_by_every_task() | names
