"""The user helper: a process that examines files as a task's user, for the duration of one move.

Root must not examine them, because a share may deny access to root, and root would see what the user may not. Also, if
a share hangs, only the helper blocks, and the migrator gives up at its deadline.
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
HELPER_TIMEOUT_SECONDS = 20.0


class UserHelper:
    """Starts one user helper and sends it the migrator's requests. The helper exits when this object is closed."""

    def __init__(self, user: User, host: str) -> None:
        self._user, self._name = user, f"The helper for {user.name}'s files on {host}"
        self._channel: unix.UnixChannel | None = None
        self._pid = 0
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        self._channel = unix.UnixChannel(self._name, *await asyncio.open_unix_connection(sock=fork_server.fork()))
        self._pid = await self.call(BecomeUser(self._user))

    async def call(self, request: envelope.Call[R]) -> R:
        assert self._channel is not None
        return await self._channel.call(request, HELPER_TIMEOUT_SECONDS)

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
    helper = unix.UnixChannel("The account check", *await asyncio.open_unix_connection(sock=fork_server.fork()))
    try:
        return await helper.call(request, request.timeout_seconds)
    finally:
        helper.close()


class _ForkServer:
    """Runs a process that only forks helpers, because starting Python takes longer than all the checks of a move."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None

    def ensure_running(self) -> socket.socket:
        """Start the fork server unless it is running, and return the socket on which it takes requests."""
        if self._requests is None or self._process is None or self._process.poll() is not None:
            if self._requests:
                self._requests.close()
            self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._requests.setblocking(False)
            with theirs:
                command = [sys.executable, "-I", "-m", __name__]
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), env={}, cwd="/")
        return self._requests

    def fork(self) -> socket.socket:
        """Return a connection to a new helper."""
        requests = self.ensure_running()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(requests, [b"+"], [theirs.fileno()])
        return ours


fork_server = _ForkServer()
