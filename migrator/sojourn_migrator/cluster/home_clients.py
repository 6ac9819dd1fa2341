"""Connects each client of home files on this host to its server, and passes the client's reports on."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.homes import Home
from sojourn.model.reasons import Reason
from sojourn.model.record import User
from sojourn.model.tasks import TaskSpec
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.home import control, server_processes
from sojourn_migrator.linux import mount_table, share_caches
from sojourn_migrator.messages import homes, keeper
from sojourn_migrator.messages.file_view import FileView, PathKind
from sojourn_migrator.messages.migration import CompareFiles, FileComparison
from sojourn_migrator.preflight.home_shares import ShareFinder
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_ANSWER_SECONDS, _CLOSE_SECONDS, _COMPARE_SECONDS = 4.0, 2.0, 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_SO_SNDBUFFORCE, _BUFFER_BYTES = 32, 4 << 20  # A Unix socket does not grow its buffer as TCP does.
_Denial = Callable[[], Awaitable[Reason | None]]


class HomeClients:
    """Does a host's part for its tasks that reach files through a server."""

    def __init__(self, tasks: TaskManager, transport: Transport) -> None:
        self._tasks, self._transport = tasks, transport
        self._finder = ShareFinder(tasks.host, transport)
        self.servers = server_processes.ServerProcesses(
            tasks.host, lambda: tasks.environment.config.local.keeper_cgroup
        )
        self._watching: dict[Task, asyncio.Task[None]] = {}

    async def view_for(self, spec: TaskSpec, denial: _Denial, marks: tuple[int, int]) -> FileView | None:
        """Return what the task's paths are to lead to on this host.

        `denial` is the check of whether this host admits the user. It is called only before acting as that user.
        """
        if (home := spec.home) is None:
            return None
        view = FileView(home, self._tasks.host, spec.bound_folder, await self.shares(home, spec.user, denial))
        if spec.undo is None:
            return view
        read_only = {path for path, mount in mount_table.read().items() if mount.is_read_only}
        served = (one for one in view.shares if view.kind(one) is PathKind.SHARED and one not in read_only)
        return replace(view, marks=marks, served_shares=tuple(served))

    async def shares(self, home: Home, user: User, denial: _Denial) -> tuple[bytes, ...]:
        return () if home.host == self._tasks.host else await self._finder.shares(home, user, denial)

    def watch(self, task: Task) -> None:
        """Start watching the clients of a pod that has just been built, or that an earlier migrator has left."""

        async def watch_all(view: FileView) -> None:
            try:
                await asyncio.gather(*(self._watch(task, view, server) for server in view.servers))
            finally:
                del self._watching[task]

        if view := task.handle.served_view:
            self._watching[task] = spawn(watch_all(view))

    async def await_release(self, task: Task) -> None:
        """Wait until the home has released the locks of a pod that has been killed, or has failed to answer."""
        if watching := self._watching.get(task):
            await asyncio.wait([watching], timeout=2 * _CLOSE_SECONDS)

    async def compare_at_home(self, spec: TaskSpec, epoch: int, request: CompareFiles) -> FileComparison:
        assert spec.home is not None
        call = homes.CompareAtHome(homes.HomeClaim(spec, "", epoch), request)
        return await self._transport.ask_migrator(spec.home.host, call, _COMPARE_SECONDS)

    async def drop_servers_caches(self, view: FileView, server: str) -> None:
        """Have a server see what the task has done on another host to a share that the server is now to serve."""
        if server == view.host:
            await share_caches.drop_cached_names()
        elif any(one.file_system in mount_table.DROPPABLE and view.serves(one.path) for one in view.home.paths):
            await self._transport.ask_migrator(server, homes.DropCachedNames(), _ANSWER_SECONDS)

    async def _watch(self, task: Task, view: FileView, server: str) -> None:
        ask = partial(control.call, task.handle.folder / control.client_socket(view, server))
        has_session, at_once, pause, is_home = False, True, _FIRST_PAUSE_SECONDS, server == view.home.host
        while True:
            try:
                status, at_once = await ask(control.WatchClient(at_once), None), False
            except SojournError as error:
                if error.kind is ErrorKind.UNREACHABLE:
                    break
                await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
                continue
            task.wake()
            has_session |= status.traffic is not None or status.wants_connection
            task.home_traffic = status.traffic if is_home else task.home_traffic
            task.waits_for_shares = (
                task.waits_for_shares if is_home else bool(status.traffic and status.traffic.silent_seconds)
            )
            try:
                if status.losses:
                    task.status = await task.handle.call(keeper.HoldForLoss(status.losses))
                    self._tasks.changed.set()
                    await ask(control.ContinueAfterLoss(), _ANSWER_SECONDS)
                elif status.wants_connection:
                    await self._connect(task, view, server)
                pause, task.home_problem = _FIRST_PAUSE_SECONDS, ""
            except SojournError as error:
                if task.home_problem != str(error):
                    log.warning("%s waits for its files on %s. %s", task.id, server, error)
                task.home_problem = str(error)
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        task.home_traffic, task.waits_for_shares = None, False
        if has_session and server == view.host:
            await server_processes.end_session(task.spec, task.handle.name, server)
        elif has_session:
            with suppress(SojournError):  # The home also asks the balancer, and so finds out by itself.
                await self._transport.ask_migrator(server, homes.CloseHomeFiles(_claim(task)), _CLOSE_SECONDS)

    async def _connect(self, task: Task, view: FileView, server: str) -> None:
        key = secrets.token_bytes(tcp_connection.KEY_BYTES)
        with await (self._open_here(task, view, key) if server == view.host else self._open(task, server, key)) as ours:
            socket_path = task.handle.folder / control.client_socket(view, server)
            await control.call(socket_path, control.UseConnection(key), _ANSWER_SECONDS, ours.fileno())

    async def _open(self, task: Task, home: str, key: bytes) -> socket.socket:
        token = secrets.token_hex(6)
        await self._transport.ask_migrator(home, homes.OpenHomeFiles(_claim(task), token, key), _ANSWER_SECONDS)
        address = tcp_connection.address_of(self._transport, home)
        return await asyncio.to_thread(tcp_connection.greet, home, address, token, key)

    async def _open_here(self, task: Task, view: FileView, key: bytes) -> socket.socket:
        await share_caches.drop_cached_names()
        await self.servers.ensure(task.spec, view.direct)
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _BUFFER_BYTES)
        session = control.ServeSession(task.handle.name, view.host, task.state.epoch, key)
        with ExitStack() as stack:
            stack.enter_context(ours)
            await server_processes.serve(task.spec, session, theirs)
            stack.pop_all()
        return ours


def _claim(task: Task) -> homes.HomeClaim:
    return homes.HomeClaim(task.spec, task.handle.name, task.state.epoch)
