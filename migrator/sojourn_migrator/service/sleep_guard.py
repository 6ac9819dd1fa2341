"""Keeps a host with tasks from idle sleep, and empties it before it sleeps or shuts down. It talks to systemd-logind.

Only logind's word starts that, so a daemon's restart never does.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress
from typing import Any

from dbus_fast import BusType, DBusError, Message, MessageType
from dbus_fast.aio import MessageBus

from sojourn.background import best_effort, spawn, wait_event
from sojourn.errors import SojournError, explain
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.cluster.heartbeat_queue import HeartbeatQueue
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.service.fencing import Fencing
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_SOCKET = "/run/dbus/system_bus_socket"
_NAME, _PATH, _MANAGER = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
_LOOK_SECONDS, _CALL_SECONDS = 2.0, 5.0
_BALANCERS_SHARE = 0.4  # of the delay; after that, what has not left is checkpointed here
_TROUBLES = (OSError, EOFError, DBusError, TimeoutError)


class Logind:
    def __init__(self) -> None:
        self._bus = MessageBus(f"unix:path={_SOCKET}", BusType.SYSTEM, negotiate_unix_fd=True)
        self.stirred = asyncio.Event()

    async def connect(self) -> None:
        await asyncio.wait_for(self._bus.connect(), _CALL_SECONDS)
        # Anybody can send a signal, so one is only a reason to ask.
        self._bus.add_message_handler(
            lambda message: self.stirred.set() if message.message_type is MessageType.SIGNAL else None
        )
        rule = f"type='signal',sender='{_NAME}',interface='{_MANAGER}'"
        await self._call("org.freedesktop.DBus", "/org/freedesktop/DBus", "org.freedesktop.DBus", "AddMatch", rule)

    def close(self) -> None:
        self._bus.disconnect()

    async def inhibit(self, what: str, why: str, mode: str) -> int:
        """Until the descriptor is closed."""
        fd: int = (await self._call(_NAME, _PATH, _MANAGER, "Inhibit", what, "Sojourn", why, mode)).unix_fds[0]
        os.set_inheritable(fd, False)
        return fd

    async def get(self, name: str) -> Any:
        return (await self._call(_NAME, _PATH, "org.freedesktop.DBus.Properties", "Get", _MANAGER, name)).body[0].value

    async def delay_seconds(self) -> float:
        return float(await self.get("InhibitDelayMaxUSec")) / 1e6

    async def _call(self, name: str, path: str, interface: str, member: str, *words: str) -> Message:
        message = Message(name, path, interface, member, signature="s" * len(words), body=list(words))
        reply = await asyncio.wait_for(self._bus.call(message), _CALL_SECONDS)
        if reply is None or reply.message_type is not MessageType.METHOD_RETURN:
            raise OSError(f"{member} failed: {reply.body[0] if reply and reply.body else 'no reply'}")
        return reply


async def delay_seconds() -> float | None:
    """For how long logind lets this host hold up a shutdown."""
    with suppress(*_TROUBLES):
        logind = Logind()
        await logind.connect()
        try:
            return await logind.delay_seconds()
        finally:
            logind.close()
    return None


class SleepGuard:
    def __init__(
        self,
        tasks: TaskManager,
        availability: Availability,
        heartbeat: HeartbeatQueue,
        checkpointer: JobCheckpointer,
        fencing: Fencing,
    ) -> None:
        self._tasks, self._availability, self._heartbeat, self._checkpointer = (
            tasks,
            availability,
            heartbeat,
            checkpointer,
        )
        self._locks: dict[str, int] = {}
        self._fencing = fencing

    async def run(self) -> None:
        complaint = ""
        while True:
            if os.path.exists(_SOCKET):
                try:
                    await self._attend(Logind())
                except _TROUBLES as error:
                    if complaint != (complaint := explain(error)):
                        log.warning("Without logind, a shutdown or sleep does not drain this host: %s.", complaint)
            await asyncio.sleep(_LOOK_SECONDS)

    async def _attend(self, logind: Logind) -> None:
        try:
            await logind.connect()
            while True:
                logind.stirred.clear()
                going = await logind.get("PreparingForShutdown") or await logind.get("PreparingForSleep")
                if going != self._availability.going_down:
                    self._availability.going_down = going
                    await self._availability.refresh()
                    self._tasks.changed.set()
                    if going:
                        await self._empty(await logind.delay_seconds())
                    await self._fencing.sleep(going)
                await self._lock(logind, "shutdown:sleep", "Tasks move off first", "delay", not going)
                await self._lock(logind, "idle", "Tasks are running", "block", bool(self._live()))
                await wait_event(logind.stirred, _LOOK_SECONDS)
        finally:
            while self._locks:
                os.close(self._locks.popitem()[1])
            with suppress(*_TROUBLES):
                logind.close()

    async def _lock(self, logind: Logind, what: str, why: str, mode: str, wanted: bool) -> None:
        if wanted and what not in self._locks:
            self._locks[what] = await logind.inhibit(what, why, mode)
        elif not wanted and what in self._locks:
            os.close(self._locks.pop(what))

    def _live(self) -> list[Task]:
        tasks = (*self._tasks.held.values(), *self._tasks.reserved.values())
        return [task for task in tasks if not (task.state.is_inactive and task.idle.is_set())]

    async def _empty(self, seconds: float) -> None:
        began = time.monotonic()
        saves: dict[Task, asyncio.Task[None]] = {}
        why = f"{self._tasks.host} is going down."
        while (elapsed := time.monotonic() - began) < seconds:
            tried = {task for task, save in saves.items() if save.done() and task.idle.is_set()}
            if not (live := [task for task in self._live() if task not in tried]):
                break
            for task in live:
                # Of a job that stops together, every host might try at once. The first task's has a head start.
                alone = self._heartbeat.balancer_silent and (task.id.endswith(".0") or elapsed > 1)
                hopeless = task.spec.gpus or task.state.command_pending
                due = alone or hopeless or elapsed > _BALANCERS_SHARE * seconds
                if due and task not in saves and task.idle.is_set() and task.id in self._tasks.held:
                    saves[task] = spawn(best_effort(self._checkpointer.stow(task, why), SojournError))
            await asyncio.sleep(0.05)
        await self._heartbeat.flush()
        for task in self._live():
            log.warning("%s is still here, and %s goes down.", task.id, self._tasks.host)
