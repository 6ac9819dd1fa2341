"""Acts in place of a Unix socket that is closed, or of a process that has ended or is not restored yet.

The kernel keeps the name and the PID with which a message or a connection was made, even after they are free again.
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
from sojourn_migrator.supplements.base import StoppedTask
from sojourn_migrator.supplements.sockets import access

_ROOT = f"{SCRATCH}/stand-in"


class Credentials(NamedTuple):
    """Holds the PID and the ids that SO_PEERCRED reports."""

    pid: int
    uid: int
    gid: int


def peer_credentials(handle: socket.socket) -> Credentials:
    ucred = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, syscalls.UCRED.size)
    return Credentials(*syscalls.UCRED.unpack(ucred))


@contextmanager
def address_of(handle: socket.socket) -> Iterator[bytes]:
    """Yield an address that leads to this socket, even if its name is relative or deleted."""
    if (name := os.fsencode(handle.getsockname()))[:1] in (b"", b"\0"):
        yield name
        return
    file = fcntl.ioctl(handle, SIOCUNIXFILE)
    try:
        yield b"/proc/self/fd/%d" % file
    finally:
        os.close(file)


def new_socket(network_fd: int, name: bytes, kind: int) -> socket.socket:
    """Return a new socket with this name, which may be empty. Its file is created under a private root."""

    def bind_in_chroot() -> None:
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
            in_thread(bind_in_chroot)
        finally:
            shutil.rmtree(_ROOT)
    return handle


def in_thread(work: Callable[[], object], pid: int = 0) -> None:
    """Run work in a new thread, under a free PID if one is given. A message's credentials must name a living PID."""
    with next_pid(pid), ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


async def _in_process(task: StoppedTask, ids: Credentials, work: Callable[[], object]) -> None:
    """Run work in a child of the keeper that has these credentials, inside the pod's network."""

    def child() -> None:
        syscalls.setns(task.network_fd, syscalls.CLONE_NEWNET)
        os.setgroups(task.spec.user.groups)
        os.setegid(ids.gid)
        os.seteuid(ids.uid)
        work()

    with next_pid(ids.pid):
        await task.children.evaluate(child, type(None), "The restore of the task's Unix connections")


async def listen(task: StoppedTask, ids: Credentials, listener: socket.socket, backlog: int) -> None:
    await _in_process(task, ids, lambda: listener.listen(backlog))


async def connect(task: StoppedTask, ids: Credentials, clients: list[socket.socket], listener: socket.socket) -> None:
    def call() -> None:
        for client in clients:
            client.connect(address)

    with address_of(listener) as address:
        await _in_process(task, ids, call)


async def pairs(task: StoppedTask, ids: Credentials, kind: int, count: int, stack: ExitStack) -> list[tuple[int, int]]:
    """Create socket pairs under these credentials. Return their descriptors, which stay open until `stack` closes."""

    def make() -> None:
        made = [socket.socketpair(socket.AF_UNIX, kind) for _ in range(count)]
        os.seteuid(0)  # A user may have only a limited number of descriptors in flight.
        for pair in made:
            socket.send_fds(theirs, [b"."], [end.fileno() for end in pair])

    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs, access.enlarged(theirs, socket.SO_SNDBUF):
        await _in_process(task, ids, make)
        received = []
        for _ in range(count):
            fds = socket.recv_fds(ours, 1, 2)[1]
            for fd in fds:
                stack.callback(os.close, fd)
                os.set_inheritable(fd, False)
            received.append((fds[0], fds[1]))
    return received
