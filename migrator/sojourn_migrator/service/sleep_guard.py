"""Keeps a host that tasks need from idle sleep, and drains it before it sleeps or shuts down, through systemd-logind.

A task needs both the host that it is on and its home. Only logind can start the drain, so the restart of a daemon never
does.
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
from sojourn_migrator.host.availability import Availability
from sojourn_migrator.move.context import MoveContext
from sojourn_migrator.service.fencing import Fencing
from sojourn_migrator.service.heartbeat import HeartbeatSender
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_SOCKET = "/run/dbus/system_bus_socket"
_NAME, _PATH, _MANAGER = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
_POLL_SECONDS, _CALL_SECONDS = 2.0, 5.0
_BALANCER_SHARE = 0.4  # The balancer gets this share of the delay to move tasks. The rest are then checkpointed.
_BUS_ERRORS = (OSError, EOFError, DBusError, TimeoutError)


class Logind:
    """A D-Bus connection to systemd-logind."""

    def __init__(self) -> None:
        self._bus = MessageBus(f"unix:path={_SOCKET}", BusType.SYSTEM, negotiate_unix_fd=True)
        self.signalled = asyncio.Event()

    async def connect(self) -> None:
        await asyncio.wait_for(self._bus.connect(), _CALL_SECONDS)
        self._bus.add_message_handler(self._on_message)
        rule = f"type='signal',sender='{_NAME}',interface='{_MANAGER}'"
        await self._call("org.freedesktop.DBus", "/org/freedesktop/DBus", "org.freedesktop.DBus", "AddMatch", rule)

    def _on_message(self, message: Message) -> None:
        if message.message_type is MessageType.SIGNAL:  # Anybody can send a signal, so it is only a reason to ask.
            self.signalled.set()

    def close(self) -> None:
        self._bus.disconnect()

    async def inhibit(self, what: str, why: str, mode: str) -> int:
        """Take an inhibitor lock, and return its descriptor. The lock lasts until the descriptor is closed."""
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
    """Return for how long logind lets this host delay a shutdown, or None if logind cannot be reached."""
    with suppress(*_BUS_ERRORS):
        logind = Logind()
        await logind.connect()
        try:
            return await logind.delay_seconds()
        finally:
            logind.close()
    return None


class SleepGuard:
    """Holds logind's inhibitor locks, and uses the delay that they give to get the tasks off this host."""

    def __init__(
        self,
        context: MoveContext,
        availability: Availability,
        checkpointer: JobCheckpointer,
        fencing: Fencing,
        sender: HeartbeatSender,
    ) -> None:
        self._tasks, self._heartbeat, self._sender = context.tasks, context.heartbeat, sender
        self._availability, self._checkpointer, self._fencing = availability, checkpointer, fencing
        self._inhibitors: dict[str, tuple[int, str]] = {}  # Each lock's descriptor and reason, by what it inhibits.

    async def run(self) -> None:
        last_error = ""
        while True:
            if os.path.exists(_SOCKET):
                try:
                    await self._watch(Logind())
                except _BUS_ERRORS as error:
                    if last_error != (last_error := explain(error)):
                        log.warning("Without logind, a shutdown or sleep does not drain this host: %s.", last_error)
            await asyncio.sleep(_POLL_SECONDS)

    async def _watch(self, logind: Logind) -> None:
        try:
            await logind.connect()
            while True:
                logind.signalled.clear()
                going = await logind.get("PreparingForShutdown") or await logind.get("PreparingForSleep")
                if going != self._availability.going_down:
                    self._availability.going_down = going
                    await self._availability.refresh()
                    self._tasks.changed.set()
                    if going:
                        await self._drain(await logind.delay_seconds())
                    await self._fencing.set_asleep(going)
                await self._set_inhibitor(logind, "shutdown:sleep", "delay", None if going else "Tasks move off first")
                await self._set_inhibitor(logind, "idle", "block", self._why_awake())
                await wait_event(logind.signalled, _POLL_SECONDS)
        finally:
            while self._inhibitors:
                os.close(self._inhibitors.popitem()[1][0])
            with suppress(*_BUS_ERRORS):
                logind.close()

    async def _set_inhibitor(self, logind: Logind, what: str, mode: str, why: str | None) -> None:
        """Hold a lock for this reason, or no lock without a reason. A new lock is taken before the old one goes."""
        old = self._inhibitors.get(what)
        if why == (old[1] if old else None):
            return
        if why:
            self._inhibitors[what] = await logind.inhibit(what, why, mode), why
        else:
            del self._inhibitors[what]
        if old:
            os.close(old[0])

    def _why_awake(self) -> str | None:
        if dependants := self._sender.dependants:
            return dependants.sentence(self._tasks.host)
        return "Tasks are running" if self._live() else None

    def _live(self) -> list[Task]:
        tasks = (*self._tasks.admitted.values(), *self._tasks.reserved.values())
        return [task for task in tasks if not (task.state.is_inactive and task.idle.is_set())]

    async def _drain(self, seconds: float) -> None:
        """Wait up to `seconds` for the balancer to move the tasks away, and preempt those that it does not move."""
        began = time.monotonic()
        saves: dict[Task, asyncio.Task[None]] = {}
        why = f"{self._tasks.host} is going down."
        while (elapsed := time.monotonic() - began) < seconds:
            tried = {task for task, save in saves.items() if save.done() and task.idle.is_set()}
            if not (live := [task for task in self._live() if task not in tried]):
                break
            for task in live:
                # All hosts of a job that stops together might try at once, so its first task gets a head start.
                alone = self._heartbeat.balancer_silent and (task.id.endswith(".0") or elapsed > 1)
                cannot_move = task.spec.gpus or task.state.command_pending
                due = alone or cannot_move or elapsed > _BALANCER_SHARE * seconds
                if due and task not in saves and task.idle.is_set() and task.id in self._tasks.admitted:
                    saves[task] = spawn(best_effort(self._checkpointer.preempt(task, why), SojournError))
            await asyncio.sleep(0.05)
        await self._heartbeat.flush()
        for task in self._live():
            log.warning("%s is still here, and %s goes down.", task.id, self._tasks.host)
        if dependants := self._sender.dependants:
            log.warning("%s It goes down all the same.", dependants.sentence(self._tasks.host))
