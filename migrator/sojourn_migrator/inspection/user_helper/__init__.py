"""The deputy: a process that looks at files as a task's user, for the length of one move.

Root must not do it: a share may deny root, and root would see what the user may not. And if a share hangs, it is
the deputy that waits, while the migrator gives up at its deadline.
"""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from sojourn.model.record import User
from sojourn.rpc import envelope, unix
from sojourn.text import GIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.messages.files import FileInfo
from sojourn_migrator.messages.user_helper import AccessDenial, BecomeUser, CheckAccess, OpenForReading

R = TypeVar("R")
MAX_COMPARED_BYTES = GIB
DEPUTY_SECONDS = 20.0


class UserHelper:
    """The migrator's end. The process ends when this is closed."""

    def __init__(self, user: User, host: str) -> None:
        self._user, self._name = user, f"The look at {user.name}'s files on {host}"
        self._channel: unix.UnixChannel | None = None
        self._pid = 0
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        self._channel = unix.UnixChannel(self._name, *await asyncio.open_unix_connection(sock=nursery.fork()))
        self._pid = await self.call(BecomeUser(self._user))

    async def call(self, ask: envelope.Call[R]) -> R:
        assert self._channel is not None
        return await self._channel.call(ask, DEPUTY_SECONDS)

    @contextmanager
    def opened(self, path: bytes, look: FileInfo) -> Iterator[int | None]:
        """For a thread."""
        if (
            theirs := asyncio.run_coroutine_threadsafe(self.call(OpenForReading(path, look)), self._loop).result()
        ) is None:
            yield None
        else:
            with syscalls.borrowed(self._pid, theirs) as fd:
                # The deputy lets go now. If it did so after a rollback, a watch of the task's could report that.
                asyncio.run_coroutine_threadsafe(self.call(OpenForReading(b"", look)), self._loop).result()
                yield fd

    def close(self) -> None:
        if self._channel and not self._channel.closed.is_set():
            self._channel.close()


async def vet(ask: CheckAccess) -> AccessDenial | None:
    deputy = unix.UnixChannel("The account check", *await asyncio.open_unix_connection(sock=nursery.fork()))
    try:
        return await deputy.call(ask, ask.seconds)
    finally:
        deputy.close()


class _Nursery:
    """A process that only forks deputies, since starting Python takes longer than all the checks of a move."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._orders: socket.socket | None = None

    def open(self) -> socket.socket:
        if self._orders is None or self._process is None or self._process.poll() is not None:
            if self._orders:
                self._orders.close()
            self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._orders.setblocking(False)
            with theirs:
                command = [sys.executable, "-I", "-m", __name__]
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), env={}, cwd="/")
        return self._orders

    def fork(self) -> socket.socket:
        """A connection to a new deputy."""
        orders = self.open()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(orders, [b"+"], [theirs.fileno()])
        return ours


nursery = _Nursery()
