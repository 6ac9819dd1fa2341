"""Stands in for a Unix socket that is closed, or for a process that has ended or is not restored yet.

The kernel keeps the name and the PID that a message or a connection was made with, even once they are free again.
"""

import fcntl
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from sojourn_migrator.inspection.sockets import SIOCUNIXFILE
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.namespaces import in_network, next_pid
from sojourn_migrator.messages.keeper import SCRATCH
from sojourn_migrator.supplements.base import Stopped
from sojourn_migrator.supplements.sockets import handles

_ROOT = f"{SCRATCH}/stand-in"


class Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def of_peer(handle: socket.socket) -> Credentials:
    ucred = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, syscalls.UCRED.size)
    return Credentials(*syscalls.UCRED.unpack(ucred))


@contextmanager
def address_of(handle: socket.socket) -> Iterator[bytes]:
    """An address that leads to this socket, even if its name is relative or deleted."""
    if (name := os.fsencode(handle.getsockname()))[:1] in (b"", b"\0"):
        yield name
        return
    file = fcntl.ioctl(handle, SIOCUNIXFILE)
    try:
        yield b"/proc/self/fd/%d" % file
    finally:
        os.close(file)


def named(network_fd: int, name: bytes, kind: int) -> socket.socket:
    """Returns a socket with this name, which may be empty. Its file is made under a root that nobody else sees."""

    def bind_apart() -> None:
        syscalls.unshare(syscalls.CLONE_FS)
        os.chroot(_ROOT)
        os.chdir("/")
        os.umask(0)
        os.makedirs(os.path.dirname(name) or b".", exist_ok=True)
        handle.bind(name)

    with in_network(network_fd):
        handle = socket.socket(socket.AF_UNIX, kind)
    if name.startswith(b"\0"):
        handle.bind(name)
    elif name:
        os.mkdir(_ROOT, 0o700)
        try:
            in_thread(bind_apart)
        finally:
            shutil.rmtree(_ROOT)
    return handle


def in_thread(work: Callable[[], object], pid: int = 0) -> None:
    """A thread can have a chosen free PID. The credentials of a message can only name a PID that is in use."""
    with next_pid(pid), ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


async def _in_process(task: Stopped, ids: Credentials, work: Callable[[], object]) -> None:
    def child() -> None:
        syscalls.setns(task.network_fd, syscalls.CLONE_NEWNET)
        os.setgroups(task.spec.user.groups)
        os.setegid(ids.gid)
        os.seteuid(ids.uid)
        work()

    with next_pid(ids.pid):
        await task.children.evaluate(child, type(None), "The restore of the task's Unix connections")


async def listen(task: Stopped, ids: Credentials, listener: socket.socket, backlog: int) -> None:
    await _in_process(task, ids, lambda: listener.listen(backlog))


async def connect(task: Stopped, ids: Credentials, clients: list[socket.socket], listener: socket.socket) -> None:
    def call() -> None:
        for client in clients:
            client.connect(address)

    with address_of(listener) as address:
        await _in_process(task, ids, call)


async def pairs(task: Stopped, ids: Credentials, kind: int, count: int, stack: ExitStack) -> list[tuple[int, int]]:
    """Returns the descriptors of new pairs, which stay open as long as the stack."""

    def make() -> None:
        made = [socket.socketpair(socket.AF_UNIX, kind) for _ in range(count)]
        os.seteuid(0)  # a user may have only so many descriptors under way
        for pair in made:
            socket.send_fds(theirs, [b"."], [end.fileno() for end in pair])

    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, handles.enlarged(theirs, socket.SO_SNDBUF):
        await _in_process(task, ids, make)
        found = []
        for _ in range(count):
            fds = socket.recv_fds(ours, 1, 2)[1]
            for fd in fds:
                stack.callback(os.close, fd)
                os.set_inheritable(fd, False)
            found.append((fds[0], fds[1]))
    return found
