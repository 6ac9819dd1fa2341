"""Connects each client of home files on this host to its server, and passes the client's reports on."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from sojourn.background import spawn
from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason
from sojourn.model.tasks import TaskSpec
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.home import control
from sojourn_migrator.linux import mount_table
from sojourn_migrator.messages import homes, keeper
from sojourn_migrator.messages.file_view import FileView
from sojourn_migrator.messages.migration import CompareFiles, FileComparison
from sojourn_migrator.preflight.home_shares import ShareFinder
from sojourn_migrator.stream import tcp_connection
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_ANSWER_SECONDS, _CLOSE_SECONDS, _COMPARE_SECONDS = 4.0, 2.0, 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class HomeClients:
    """Does a host's part for the tasks whose home is another host."""

    def __init__(self, tasks: TaskManager, transport: Transport) -> None:
        self._tasks, self._transport = tasks, transport
        self._finder = ShareFinder(tasks.host, transport)
        self._watching: dict[Task, asyncio.Task[None]] = {}

    async def view_for(self, spec: TaskSpec, denial: Awaitable[Reason | None]) -> FileView | None:
        """Return what the task's paths are to lead to on this host.

        `denial` is the check of whether this host admits the user. It is awaited only before acting as that user.
        """
        if (home := spec.home) is None:
            return None
        shares = () if home.host == self._tasks.host else await self._finder.shares(home, spec.user, denial)
        return FileView(home, self._tasks.host, spec.bound_folder, shares)

    def watch(self, task: Task) -> None:
        """Start watching the client of a pod that has just been built, or that an earlier migrator has left."""
        if view := task.handle.away_view:
            self._watching[task] = spawn(self._watch(task, view.home.host))

    async def await_release(self, task: Task) -> None:
        """Wait until the home has released the locks of a pod that has been killed, or has failed to answer."""
        if watching := self._watching.get(task):
            await asyncio.wait([watching], timeout=2 * _CLOSE_SECONDS)

    async def compare_at_home(self, spec: TaskSpec, epoch: int, request: CompareFiles) -> FileComparison:
        assert spec.home is not None
        call = homes.CompareAtHome(homes.HomeClaim(spec, "", epoch), request)
        return await self._transport.ask_migrator(spec.home.host, call, _COMPARE_SECONDS)

    async def drop_homes_caches(self, view: FileView) -> None:
        """Have the home see what the task has done directly on a share that the home is now to serve."""
        if any(one.file_system in mount_table.DROPPABLE and view.serves(one.path) for one in view.home.paths):
            await self._transport.ask_migrator(view.home.host, homes.DropCachedNames(), _ANSWER_SECONDS)

    async def _watch(self, task: Task, home: str) -> None:
        ask, pause = partial(control.call, task.handle.folder / control.CLIENT_SOCKET), _FIRST_PAUSE_SECONDS
        has_session, at_once = False, True
        try:
            while True:
                try:
                    status, at_once = await ask(control.WatchClient(at_once), None), False
                except SojournError as error:
                    if error.kind is ErrorKind.UNREACHABLE:
                        break
                    await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
                    continue
                has_session |= status.traffic is not None or status.wants_connection
                task.home_traffic = status.traffic
                try:
                    if status.losses:
                        task.status = await task.handle.call(keeper.HoldForLoss(status.losses))
                        self._tasks.changed.set()
                        await ask(control.ContinueAfterLoss(), _ANSWER_SECONDS)
                    elif status.wants_connection:
                        await self._connect(task, home)
                    pause, task.home_problem = _FIRST_PAUSE_SECONDS, ""
                except SojournError as error:
                    if task.home_problem != str(error):
                        log.warning("%s waits for its home. %s", task.id, error)
                    task.home_problem = str(error)
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            task.home_traffic = None
            if has_session:
                with suppress(SojournError):  # The home also asks the balancer, and so finds out by itself.
                    await self._transport.ask_migrator(home, homes.CloseHomeFiles(_claim(task)), _CLOSE_SECONDS)
        finally:
            del self._watching[task]

    async def _connect(self, task: Task, home: str) -> None:
        token, key = secrets.token_hex(6), secrets.token_bytes(tcp_connection.KEY_BYTES)
        await self._transport.ask_migrator(home, homes.OpenHomeFiles(_claim(task), token, key), _ANSWER_SECONDS)
        address = tcp_connection.address_of(self._transport, home)
        with await asyncio.to_thread(tcp_connection.greet, home, address, token, key) as connection:
            socket_path = task.handle.folder / control.CLIENT_SOCKET
            await control.call(socket_path, control.UseConnection(key), _ANSWER_SECONDS, connection.fileno())


def _claim(task: Task) -> homes.HomeClaim:
    return homes.HomeClaim(task.spec, task.handle.name, task.state.epoch)
