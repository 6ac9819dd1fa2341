"""The kernel's userfaultfd, used from outside the process that it belongs to."""

import errno
import fcntl
import os
import struct
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from sojourn.system.libc import syscall
from sojourn.system.procfs import read

FOR_ANYBODY = os.O_CLOEXEC | os.O_NONBLOCK | 1  # UFFD_USER_MODE_ONLY needs no privilege
FAULT, FORK, REMAP, REMOVE, UNMAP = range(0x12, 0x17)
_API, _REGISTER, _WAKE, _COPY = 0xC018AA3F, 0xC020AA00, 0x8010AA02, 0xC028AA03
_ZEROPAGE, _WRITEPROTECT, _CONTINUE = 0xC020AA04, 0xC018AA06, 0xC020AA07
_EVENTS, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 2 | 4 | 8 | 64, 1 << 13, 1 << 15, 2
_MESSAGE = struct.Struct("B7x3Q")


class Message(NamedTuple):
    """A fault has its address second; a fork its descriptor first; a remap from, to and length; the rest a range."""

    kind: int
    first: int
    second: int
    third: int


def _ioctl(fd: int, request: int, *words: int) -> int:
    """Returns the last word, as the kernel left it."""
    data = bytearray(struct.pack(f"{len(words)}Q", *words))
    try:
        fcntl.ioctl(fd, request, data)
    except BlockingIOError:
        if request not in (_COPY, _ZEROPAGE) or struct.unpack("q", data[-8:])[0] <= 0:  # or it has done a part
            raise
    return int(struct.unpack("q", data[-8:])[0])


def is_unfiltered(pid: int) -> bool:
    """A seccomp filter might kill a process for making a userfaultfd."""
    return "\nSeccomp:\t0" in read(f"/proc/{pid}/status")


def _offers(features: int) -> bool:
    with suppress(OSError), open(syscall("userfaultfd", os.O_CLOEXEC), "rb", buffering=0) as file:
        _ioctl(file.fileno(), _API, 0xAA, features, 0)
        return True
    return False


@cache
def can_fill() -> bool:
    return _offers(_EVENTS)


@cache
def can_watch() -> bool:
    return _offers(_WP_ASYNC | _WP_UNPOPULATED)


def begin_watching(fd: int) -> None:
    _ioctl(fd, _API, 0xAA, _WP_ASYNC | _WP_UNPOPULATED, 0)


def watch(fd: int, start: int, end: int) -> None:
    """Every page then counts as written. An mremap can leave protection behind that later writes would not clear."""
    _ioctl(fd, _REGISTER, start, end - start, _MODE_WP, 0)
    _ioctl(fd, _WRITEPROTECT, start, end - start, 0)


def copy(fd: int, address: int, source: int, length: int) -> int:
    return _ioctl(fd, _COPY, address, source, length, 0, 0)


def zero(fd: int, start: int, end: int) -> int:
    return _ioctl(fd, _ZEROPAGE, start, end - start, 0, 0)


def wake(fd: int, start: int, end: int) -> None:
    _ioctl(fd, _WAKE, start, end - start)


def probe(fd: int) -> int:
    """EAGAIN while a change of the mappings has not been read in full, and ESRCH once they are gone."""
    try:
        _ioctl(fd, _CONTINUE, 1 << 31, 1 << 16, 0, 0)  # which is for other kinds of memory, and so does nothing
    except OSError as error:
        return error.errno if error.errno in (errno.EAGAIN, errno.ESRCH) else 0
    return 0


def next_message(fd: int) -> Message | None:
    try:
        return Message(*_MESSAGE.unpack(os.read(fd, _MESSAGE.size)))
    except BlockingIOError:
        return None
