"""Operates a userfaultfd from outside the process that it belongs to."""

import errno
import fcntl
import os
import struct
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from sojourn.system.libc import syscall
from sojourn.system.procfs import read

UNPRIVILEGED_FLAGS = os.O_CLOEXEC | os.O_NONBLOCK | 1  # 1 is UFFD_USER_MODE_ONLY, which needs no privilege.
FAULT, FORK, REMAP, REMOVE, UNMAP = range(0x12, 0x17)
_API, _REGISTER, _WAKE, _COPY = 0xC018AA3F, 0xC020AA00, 0x8010AA02, 0xC028AA03
_ZEROPAGE, _WRITEPROTECT, _CONTINUE = 0xC020AA04, 0xC018AA06, 0xC020AA07
_EVENTS, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 2 | 4 | 8 | 64, 1 << 13, 1 << 15, 2
_MESSAGE = struct.Struct("B7x3Q")


class UffdEvent(NamedTuple):
    """An event that was read from a userfaultfd. The meaning of its three words depends on its kind.

    FAULT has the address in `second`. FORK has the child's descriptor in `first`. REMAP has the old address, the new
    address and the length. REMOVE and UNMAP have a start and an end.
    """

    kind: int
    first: int
    second: int
    third: int


def _ioctl(fd: int, request: int, *words: int) -> int:
    """Make an ioctl whose argument consists of these words, and return the last word as the kernel left it."""
    data = bytearray(struct.pack(f"{len(words)}Q", *words))
    try:
        fcntl.ioctl(fd, request, data)
    except BlockingIOError:
        # A copy or a zeroing that was done in part also fails with EAGAIN, and leaves its count in the last word.
        if request not in (_COPY, _ZEROPAGE) or struct.unpack("q", data[-8:])[0] <= 0:
            raise
    return int(struct.unpack("q", data[-8:])[0])


def has_no_seccomp(pid: int) -> bool:
    """Return whether a process has no seccomp filter. A filter might kill it for creating a userfaultfd."""
    return "\nSeccomp:\t0" in read(f"/proc/{pid}/status")


def _supports(features: int) -> bool:
    with suppress(OSError), open(syscall("userfaultfd", os.O_CLOEXEC), "rb", buffering=0) as file:
        _ioctl(file.fileno(), _API, 0xAA, features, 0)
        return True
    return False


@cache
def supports_lazy_pages() -> bool:
    """Return whether this kernel reports the events that lazy pages need."""
    return _supports(_EVENTS)


@cache
def supports_write_protect() -> bool:
    """Return whether this kernel has the asynchronous write-protection that dirty tracking needs."""
    return _supports(_WP_ASYNC | _WP_UNPOPULATED)


def enable_write_protect(fd: int) -> None:
    _ioctl(fd, _API, 0xAA, _WP_ASYNC | _WP_UNPOPULATED, 0)


def register_write_protect(fd: int, start: int, end: int) -> None:
    """Register a range for write-protection, and mark all of its pages as written.

    The marking is needed because mremap can leave protection behind that later writes would not clear.
    """
    _ioctl(fd, _REGISTER, start, end - start, _MODE_WP, 0)
    _ioctl(fd, _WRITEPROTECT, start, end - start, 0)


def copy(fd: int, address: int, source: int, length: int) -> int:
    return _ioctl(fd, _COPY, address, source, length, 0, 0)


def zero(fd: int, start: int, end: int) -> int:
    return _ioctl(fd, _ZEROPAGE, start, end - start, 0, 0)


def wake(fd: int, start: int, end: int) -> None:
    _ioctl(fd, _WAKE, start, end - start)


def probe(fd: int) -> int:
    """Return EAGAIN while a change of the mappings has unread events, ESRCH once the mappings are gone, or else 0."""
    try:
        # UFFDIO_CONTINUE is for other kinds of memory, and so changes nothing here.
        _ioctl(fd, _CONTINUE, 1 << 31, 1 << 16, 0, 0)
    except OSError as error:
        return error.errno if error.errno in (errno.EAGAIN, errno.ESRCH) else 0
    return 0


def read_event(fd: int) -> UffdEvent | None:
    try:
        return UffdEvent(*_MESSAGE.unpack(os.read(fd, _MESSAGE.size)))
    except BlockingIOError:
        return None
