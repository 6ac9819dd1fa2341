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

from sojourn import channel, rpc
from sojourn.model import Record, User
from sojourn.text import GIB
from sojourn_migrator import linux
from sojourn_migrator.survey import Use

R = TypeVar("R")
MAX_COMPARED_BYTES = GIB
DEPUTY_SECONDS = 20.0


class Look(Record, frozen=True):
    error: str | None = None
    mode: int = 0
    device: int = 0
    inode: int = 0
    size: int = 0
    changed_ns: int = 0
    digest: bytes | None = None
    modified_ns: int = 0
    writable: bool = False  # of a working folder

    def is_still(self, earlier: "Look") -> bool:
        return (self.device, self.inode, self.changed_ns) == (earlier.device, earlier.inode, earlier.changed_ns)


class Become(rpc.Ask[int], frozen=True):
    """Answered with the deputy's PID."""

    user: User


class Objection(Record, frozen=True):
    cause: str
    certain: bool = True  # or the check itself has failed


class Vet(rpc.Ask[Objection | None], frozen=True):
    """Of a deputy that stays root. If it has no answer in time, it ends."""

    user: User
    allowed_groups: tuple[str, ...] | None
    seconds: float


class Describe(rpc.Ask[tuple[Look, ...]], frozen=True):
    uses: tuple[Use, ...]
    digests: frozenset[bytes] = frozenset()
    flush: bool = False  # so that another client of the share sees all that was written


class Open(rpc.Ask[int | None], frozen=True):
    """For the migrator to borrow, until the next `Open`. None if it is no longer as it looked."""

    path: bytes
    look: Look


class Begins(rpc.Ask[bool], frozen=True):
    """Whether a file still begins with all that it held when it looked so. With `cut`, the rest then goes."""

    path: bytes
    look: Look
    cut: bool = False


class Newer(rpc.Ask[tuple[bytes, ...]], frozen=True):
    """Some of the user's files, and folders, at or below these folders that have changed since a time."""

    folders: tuple[bytes, ...]
    since: float


class Sign(Record, frozen=True):
    """Something for another host to look for: an empty file, or a lock on one byte of a folder."""

    path: bytes
    lock: int | None = None


class Plant(rpc.Ask[tuple[int | None, ...]], frozen=True):
    """Signs last until `Uproot` or the deputy's end. The reply has each one's device, or None if it cannot be made."""

    signs: tuple[Sign, ...]


class Uproot(rpc.Ask[None], frozen=True):
    pass


class Seek(rpc.Ask[tuple[bool, ...]], frozen=True):
    signs: tuple[Sign, ...]


class Deputy:
    """The migrator's end. The process ends when this is closed."""

    def __init__(self, user: User, host: str) -> None:
        self._user, self._name = user, f"The look at {user.name}'s files on {host}"
        self._channel: channel.Channel | None = None
        self._pid = 0
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        self._channel = channel.Channel(self._name, *await asyncio.open_unix_connection(sock=nursery.fork()))
        self._pid = await self.call(Become(self._user))

    async def call(self, ask: rpc.Ask[R]) -> R:
        assert self._channel is not None
        return await self._channel.call(ask, DEPUTY_SECONDS)

    @contextmanager
    def opened(self, path: bytes, look: Look) -> Iterator[int | None]:
        """For a thread."""
        if (theirs := asyncio.run_coroutine_threadsafe(self.call(Open(path, look)), self._loop).result()) is None:
            yield None
        else:
            with linux.borrowed(self._pid, theirs) as fd:
                # The deputy lets go now. If it did so after a rollback, a watch of the task's could report that.
                asyncio.run_coroutine_threadsafe(self.call(Open(b"", look)), self._loop).result()
                yield fd

    def close(self) -> None:
        if self._channel and not self._channel.closed.is_set():
            self._channel.close()


async def vet(ask: Vet) -> Objection | None:
    deputy = channel.Channel("The account check", *await asyncio.open_unix_connection(sock=nursery.fork()))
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
