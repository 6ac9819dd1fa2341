"""Starts this host's servers of files, and passes connections to them."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.tasks import TaskSpec
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.home import control, server
from sojourn_migrator.linux.fork_server import ForkServer
from sojourn_migrator.messages.file_view import FileView

SERVERS_CGROUP = "home-files"  # The name of the servers' cgroup, which is among those of the keepers.
MAX_SERVERS = 2000
ANSWER_SECONDS = 3.0
Sessions = tuple[tuple[str, str, int], ...]  # the pod, host and epoch of each


class ServerProcesses:
    """There is one server for each task. It serves this host's files as a home's, or else the task's shares."""

    def __init__(self, host: str, keeper_cgroup: Callable[[], str]) -> None:
        self._host, self._keeper_cgroup = host, keeper_cgroup
        self._fork_server, self.starting = ForkServer(server.__name__), asyncio.Lock()
        control.SERVER_SOCKETS.mkdir(0o700, parents=True, exist_ok=True)

    async def ensure(self, spec: TaskSpec, view: FileView) -> None:
        path = control.server_socket(spec)
        async with self.starting:
            if await self.sessions(path) is not None:
                return
            if sum(1 for _ in control.SERVER_SOCKETS.iterdir()) >= MAX_SERVERS:
                raise SojournError(f"{self._host} serves its files to {MAX_SERVERS} tasks already.", ErrorKind.REFUSED)
            (cgroup := Cgroup(self._keeper_cgroup()) / SERVERS_CGROUP).create()
            self._fork_server.fork(control.listen(path))
            await control.call(path, control.ConfigureServer(spec.user, view, cgroup.path, spec.task, spec.undo), 10.0)

    async def sessions(self, path: Path) -> Sessions | None:
        """Return a server's sessions, or None if the server has ended. One that is busy counts as having none."""
        inode = path.stat().st_ino if path.exists() else None
        try:
            return await control.call(path, control.ListSessions(), ANSWER_SECONDS / 3)
        except SojournError as error:
            if error.kind is not ErrorKind.UNREACHABLE:
                return ()
        with suppress(FileNotFoundError):
            if path.stat().st_ino == inode:  # A new server may have taken the name meanwhile.
                path.unlink()
        return None


async def serve(spec: TaskSpec, session: control.ServeSession, connection: socket.socket) -> None:
    with connection:
        await control.call(control.server_socket(spec), session, ANSWER_SECONDS, connection.fileno())


async def end_session(spec: TaskSpec, pod: str, host: str) -> None:
    with suppress(SojournError):
        await control.call(control.server_socket(spec), control.EndSession(pod, host), ANSWER_SECONDS)


async def end_job(job: str) -> None:
    """End all sessions of a job that has no running copy. Raise an error if a server is too busy to confirm that."""
    for path in control.SERVER_SOCKETS.glob(f"{job}.*"):
        try:
            for pod, host, _ in await control.call(path, control.ListSessions(), ANSWER_SECONDS):
                await control.call(path, control.EndSession(pod, host), ANSWER_SECONDS)
        except SojournError as error:
            if error.kind is not ErrorKind.UNREACHABLE:
                raise
