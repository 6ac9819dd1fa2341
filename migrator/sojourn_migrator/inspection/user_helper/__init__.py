"""The user helper: a process that examines files as a task's user, for the duration of one move.

Root must not examine them, because a share may deny access to root, and root would see what the user may not. Also, if
a share hangs, only the helper blocks, and the migrator gives up at its deadline.
"""

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from sojourn.model.record import User
from sojourn.rpc import envelope, unix
from sojourn.text import GIB
from sojourn_migrator.linux import syscalls
from sojourn_migrator.linux.fork_server import ForkServer
from sojourn_migrator.messages.files import FileInfo
from sojourn_migrator.messages.user_helper import AccessDenial, BecomeUser, CheckAccess, OpenForReading

R = TypeVar("R")
MAX_COMPARED_BYTES = GIB
HELPER_TIMEOUT_SECONDS = 20.0
fork_server = ForkServer(__name__)


class UserHelper:
    """Starts one user helper and sends it the migrator's requests. The helper exits when this object is closed."""

    def __init__(self, user: User, host: str) -> None:
        self._user, self._name = user, f"The helper for {user.name}'s files on {host}"
        self._channel: unix.UnixChannel | None = None
        self._pid = 0
        self._loop = asyncio.get_running_loop()

    async def start(self, keeper_pid: int = 0) -> None:
        """Start the helper, in the mount namespace of a pod if its keeper is given."""
        self._channel = unix.UnixChannel(self._name, *await asyncio.open_unix_connection(sock=_connect_to_new_helper()))
        self._pid = await self.call(BecomeUser(self._user, keeper_pid))

    async def call(self, request: envelope.Call[R], seconds: float = HELPER_TIMEOUT_SECONDS) -> R:
        assert self._channel is not None
        return await self._channel.call(request, seconds)

    def kill(self) -> None:
        """End a helper that is in the middle of a request, and so would not notice being closed."""
        if self._pid and self._channel and not self._channel.closed.is_set():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    @contextmanager
    def opened(self, path: bytes, info: FileInfo) -> Iterator[int | None]:
        """Yield a descriptor of a file that the helper has opened, or None if the file is unreadable or has changed.

        This blocks, so call it from a thread other than the event loop's.
        """
        theirs = asyncio.run_coroutine_threadsafe(self.call(OpenForReading(path, info)), self._loop).result()
        if theirs is None:
            yield None
        else:
            with syscalls.borrowed_fd(self._pid, theirs) as fd:
                # Have the helper close the file now. After a rollback, the task's inotify watches could report that.
                asyncio.run_coroutine_threadsafe(self.call(OpenForReading(b"", info)), self._loop).result()
                yield fd

    def close(self) -> None:
        if self._channel and not self._channel.closed.is_set():
            self._channel.close()


async def check_access(request: CheckAccess) -> AccessDenial | None:
    """Check in a new helper whether a user may use this host. Return the denial, or None if the user may."""
    helper = unix.UnixChannel("The account check", *await asyncio.open_unix_connection(sock=_connect_to_new_helper()))
    try:
        return await helper.call(request, request.timeout_seconds)
    finally:
        helper.close()


def _connect_to_new_helper() -> socket.socket:
    ours, theirs = socket.socketpair()
    fork_server.fork(theirs)
    return ours
