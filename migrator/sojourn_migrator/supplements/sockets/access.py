"""Borrows a task's sockets, reads their options, and changes their settings for a moment.

A borrowed socket is the task's own open file, so nothing here may change its status flags, and no call on it may block.
"""

import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from sojourn.system.libc import checked, libc
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network
from sojourn_migrator.supplements.base import TaskProcesses

INTERNET = (socket.AF_INET, socket.AF_INET6)
SO_PEEK_OFF, SO_LOCK_FILTER = 42, 44
Option = tuple[int, int]  # an option's level and number
_SO_DETACH_FILTER, _SO_MEMINFO, _SO_BUF_LOCK = 27, 55, 72
_FORCED = {socket.SO_SNDBUF: 32, socket.SO_RCVBUF: 33}
_INSTRUCTION_BYTES = 8


class SocketFd(NamedTuple):
    """Identifies a socket by one of its descriptors. Unlike the socket's inode, that is the same after a restore."""

    pid: int
    fd: int


class SocketMemory(NamedTuple):
    """Holds the memory that the kernel charges to a socket, in bytes."""

    received: int
    sent: int
    options: int
    drops: int  # the number of packets that the socket has dropped


class SocketBusy(Exception):
    """Reports that a socket is in a state that cannot be carried, but that should pass soon."""

    def __init__(self, place: SocketFd, predicate: str) -> None:
        self.place, self.predicate = place, predicate


def socket_fds(task: TaskProcesses) -> dict[int, SocketFd]:
    """Return one descriptor of each socket, by inode. It is in the process in which CRIU restores the socket."""
    by_inode: dict[int, SocketFd] = {}
    for pid, fd, target in sorted(task.descriptors):
        if target.startswith(b"socket:["):
            by_inode.setdefault(int(target[8:-1]), SocketFd(pid, fd))
    return by_inode


def borrowed(place: SocketFd) -> AbstractContextManager[socket.socket]:
    return syscalls.borrowed_socket(place.pid, place.fd, syscalls.FastSocket)


@contextmanager
def in_network_of(pid: int) -> Iterator[None]:
    fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    try:
        with in_network(fd):
            yield
    finally:
        os.close(fd)


def poll(handle: socket.socket) -> int:
    """Poll a socket. This shows a pending error, which SO_ERROR and even a peek would clear."""
    return syscalls.poll(handle.fileno(), select.POLLIN | select.POLLPRI)


def memory(handle: socket.socket) -> SocketMemory:
    return SocketMemory(*struct.unpack("I4xI12xI4xI", handle.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)))


def sends_signals(handle: socket.socket) -> bool:
    return bool(fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ASYNC)


def int_option(handle: socket.socket, option: Option) -> int:
    """Return the value of an integer option, or 0 if this kernel or this kind of socket lacks the option."""
    try:
        return handle.getsockopt(*option)
    except OSError as error:
        if error.errno not in (errno.ENOPROTOOPT, errno.EOPNOTSUPP):
            raise
        return 0


def query_option(handle: socket.socket, option: Option, query: bytes, length: int) -> tuple[bytes, int]:
    """Call getsockopt with input in its buffer. Return the buffer, and the length that the kernel reports."""
    buffer, size = ctypes.create_string_buffer(query, len(query)), ctypes.c_uint(length)
    checked(libc.getsockopt(handle.fileno(), *option, buffer, ctypes.byref(size)))
    return buffer.raw, size.value


def filter_of(handle: socket.socket) -> bytes:
    """Return a socket's BPF filter, or raise PermissionError for eBPF. This option's lengths count instructions."""
    option = socket.SOL_SOCKET, syscalls.SO_ATTACH_FILTER
    count = query_option(handle, option, b"", 0)[1]
    return query_option(handle, option, bytes(count * _INSTRUCTION_BYTES), count)[0] if count else b""


@contextmanager
def overridden(handle: socket.socket, values: dict[Option, int]) -> Iterator[None]:
    with ExitStack() as undo:
        for option, wanted in values.items():
            if (original := int_option(handle, option)) != wanted:
                handle.setsockopt(*option, wanted)
                undo.callback(partial(handle.setsockopt, *option, original))
        yield


@contextmanager
def enlarged(handle: socket.socket, buffer: int) -> Iterator[None]:
    """Lift SO_SNDBUF or SO_RCVBUF for the block, because the same messages may take more memory when sent again."""
    size, locks = handle.getsockopt(socket.SOL_SOCKET, buffer), int_option(handle, (socket.SOL_SOCKET, _SO_BUF_LOCK))
    handle.setsockopt(socket.SOL_SOCKET, _FORCED[buffer], 1 << 29)
    try:
        yield
    finally:
        handle.setsockopt(socket.SOL_SOCKET, _FORCED[buffer], size // 2)  # The kernel doubles the value.
        if int_option(handle, (socket.SOL_SOCKET, _SO_BUF_LOCK)) != locks:
            handle.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, locks)


@contextmanager
def filtered(handle: socket.socket, program: bytes) -> Iterator[None]:
    """Replace a socket's filter for the block. An empty program means no filter."""
    if (original := filter_of(handle)) == program:
        yield
        return
    _attach(handle, program)
    try:
        yield
    finally:
        _attach(handle, original)


def _attach(handle: socket.socket, program: bytes) -> None:
    buffer = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(buffer))
    handle.setsockopt(socket.SOL_SOCKET, syscalls.SO_ATTACH_FILTER if program else _SO_DETACH_FILTER, description)
