"""Finds a task and puts a request to its holder, with the balancer's help or without it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError, TaskElsewhere
from sojourn.messages import commands
from sojourn.model import limits
from sojourn.model.record import User
from sojourn.model.selectors import check_control, find_tasks
from sojourn.model.tasks import TaskInfo
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.cluster import unplaced_tasks
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.tasks.manager import TaskManager

R = TypeVar("R")
BALANCER_SECONDS = 2.0
HOLDER_SECONDS = 3 * limits.POLL_SECONDS
_HEDGE_SECONDS, _HEDGE_SECONDS_PER_HOST = 0.2, 0.001  # a census costs a handshake for each
_CENSUS_SECONDS, _CENSUS_AGAIN_SECONDS = 0.4, 0.1
_CHASE_SECONDS = 20.0
_NO_BALANCER = "The balancer does not answer, so this is what the hosts themselves say."
Census = dict[str, tuple[TaskInfo, ...]]  # by the hosts that answered
Handler = Callable[[User, Any], Awaitable[Any]]


class TaskLocator:
    def __init__(
        self, tasks: TaskManager, transport: Transport, heartbeat: HeartbeatQueue, handlers: dict[type, Handler]
    ) -> None:
        """`handlers` answer for this host, as they do when another host asks."""
        self._tasks, self._transport, self._heartbeat, self._handlers = tasks, transport, heartbeat, handlers
        self.silent: set[str] = set()  # at the last census

    def hosts(self) -> list[str]:
        return self._transport.members.hosts()

    async def find(self, reference: str, user: User) -> tuple[TaskInfo, ...]:
        """The user's own."""
        tasks = await self._locate(reference, user)
        check_control(user, tasks[0].task if len(tasks) == 1 else tasks[0].job, tasks[0].uid, tasks[0].user)
        return tasks

    async def spread(self, tasks: list[TaskInfo], user: User) -> tuple[str, ...]:
        place = commands.PlaceRestores(tuple((task.task, task.host) for task in tasks))
        return await self.require_balancer(place, user, "Name the host with --on.")

    async def require_balancer(
        self, request: envelope.Call[R], user: User, otherwise: str, seconds: float = BALANCER_SECONDS
    ) -> R:
        try:
            return await self._transport.ask_balancer(request, seconds, user)
        except SojournError as error:
            raise (
                SojournError(f"{error} {otherwise}".strip(), ErrorKind.UNREACHABLE) if error.is_unanswered else error
            ) from None

    async def at_holder(self, task: str, request: envelope.Call[R], user: User) -> R:
        """Follows the task from host to host, by each one's word on where it went."""
        deadline, denied = time.monotonic() + _CHASE_SECONDS, 0

        async def locate() -> TaskInfo:
            return (await self._locate(task, user))[0]

        while time.monotonic() < deadline:
            host = self._tasks.host if task in self._tasks.held else self._tasks.location_hints.get(task)
            located = None if host else await locate()
            host = located.host if located else host or ""
            try:
                if located and (not host or (located.ended and host not in self.hosts())):
                    check_control(user, task, located.uid, located.user)
                    return cast(R, await unplaced_tasks.answer(located, request, locate))
                return await self.at(host, request, user, HOLDER_SECONDS)
            except SojournError as error:
                if error.is_unanswered:
                    self._tasks.location_hints.pop(task, None)
                    # A host that the task has left may well be down. It never had the request, or had no use for it.
                    if located is None and (await locate()).host != host:
                        continue
                if error.kind is not ErrorKind.ELSEWHERE:
                    raise
                if isinstance(error, TaskElsewhere) and error.host and denied < 8:
                    self._tasks.remember(task, error.host)
                elif located and located.ended:
                    raise SojournError(f"{task} is {located.state}, and {host} has nothing of it any more.") from None
                else:
                    self._tasks.location_hints.pop(task, None)
                denied = (denied + 1) % 9  # old hints can form a ring, so ask afresh now and then
                await asyncio.sleep(0.02 * (denied - 1 if denied else 8))
        raise SojournError(f"{task} is between two hosts, so nothing was done. Try again soon.", ErrorKind.UNKNOWN)

    async def _locate(self, reference: str, user: User) -> tuple[TaskInfo, ...]:
        found = await self.balancer_or_census(commands.Find(reference), commands.ListTasks(ended=True), user)
        if isinstance(found, dict):
            try:
                found = find_tasks(reference, newest(found), user.uid)
            except SojournError as error:
                if self.silent:
                    raise SojournError(
                        f"No host that answers has {reference!r}. {self.caveat()}", ErrorKind.UNREACHABLE
                    ) from None
                raise error from None
        return tuple(map(self._as_known_here, found))

    def _as_known_here(self, info: TaskInfo) -> TaskInfo:
        self._tasks.supersede(info.task, info.epoch)
        if held := self._tasks.held.get(info.task):
            return replace(self._tasks.info(held), cpu=info.cpu) if held.state.epoch >= info.epoch else info
        self._tasks.remember(info.task, info.host)
        return info

    async def balancer_or_census(
        self, request: envelope.Call[R], instead: commands.ListTasks, user: User
    ) -> R | Census:
        """A balancer that is merely slow is waited for. One whose whole host is silent is not."""
        asking = asyncio.ensure_future(self.from_balancer(request, user))
        try:
            await asyncio.wait([asking], timeout=max(_HEDGE_SECONDS, _HEDGE_SECONDS_PER_HOST * len(self.hosts())))
            if asking.done() and (answer := asking.result()) is not None:
                return answer
            census = await self.census(instead, user)
            if asking.done() or self._transport.balancer().host not in self.silent:
                answer = await asking
                return census if answer is None else answer
            return census
        finally:
            asking.cancel()

    async def from_balancer(self, request: envelope.Call[R], user: User) -> R | None:
        seconds = _CENSUS_AGAIN_SECONDS if self._heartbeat.balancer_silent else BALANCER_SECONDS
        try:
            return await self._transport.ask_balancer(request, seconds, user)
        except SojournError as error:
            if error.is_unanswered:
                return None
            raise

    async def census(self, request: commands.ListTasks, user: User) -> Census:
        """Every host at once, so that a silent one costs one short wait, and less the next time."""
        hosts = self._transport.members.hosts()
        asking = (
            self.at(h, request, user, _CENSUS_AGAIN_SECONDS if h in self.silent else _CENSUS_SECONDS) for h in hosts
        )
        answers = zip(hosts, await asyncio.gather(*asking, return_exceptions=True), strict=True)
        census = {host: answer.tasks for host, answer in answers if isinstance(answer, commands.TaskList)}
        self.silent = set(hosts) - set(census)
        return census

    def caveat(self) -> str:
        return _NO_BALANCER + (f" No answer came from {', '.join(sorted(self.silent)[:10])}." if self.silent else "")

    async def at(self, host: str, request: envelope.Call[R], user: User, timeout_seconds: float) -> R:
        if host == self._tasks.host:
            answer: R = await self._handlers[type(request)](user, request)
            return answer
        return await self._transport.ask_migrator(host, request, timeout_seconds, user)


def newest(census: Census) -> tuple[TaskInfo, ...]:
    """Both ends of a move may name a task; the higher epoch is right."""
    by_epoch = sorted((task for tasks in census.values() for task in tasks), key=lambda task: task.epoch)
    unique = {task.task: task for task in by_epoch}
    return tuple(sorted(unique.values(), key=lambda task: task.started_at)[-limits.MAX_LISTED :])
