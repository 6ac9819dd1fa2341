"""Talks to systemd-logind over the system bus."""

import asyncio
import os
import signal
from contextlib import suppress
from typing import Any

from dbus_fast import BusType, DBusError, Message, MessageType
from dbus_fast.aio import MessageBus

from sojourn.system import procfs

SOCKET = "/run/dbus/system_bus_socket"
BUS_ERRORS = (OSError, EOFError, DBusError, TimeoutError)
_NAME, _PATH, _MANAGER = "org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"
_BUS = "org.freedesktop.DBus", "/org/freedesktop/DBus", "org.freedesktop.DBus"
_PROPERTIES = "org.freedesktop.DBus.Properties"
_CALL_SECONDS = 5.0


class Logind:
    """A D-Bus connection to systemd-logind."""

    def __init__(self) -> None:
        self._bus = MessageBus(f"unix:path={SOCKET}", BusType.SYSTEM, negotiate_unix_fd=True)
        self.signalled = asyncio.Event()

    async def connect(self) -> None:
        await asyncio.wait_for(self._bus.connect(), _CALL_SECONDS)
        self._bus.add_message_handler(self._on_message)
        rule = f"type='signal',sender='{_NAME}',interface='{_MANAGER}'"
        await self._call(*_BUS, "AddMatch", rule)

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
        return (await self._call(_NAME, _PATH, _PROPERTIES, "Get", _MANAGER, name)).body[0].value

    async def delay_seconds(self) -> float:
        return float(await self.get("InhibitDelayMaxUSec")) / 1e6

    async def unlocked_desktops(self) -> set[str]:
        """Return the desktop names, in lower case, of the graphical sessions in the foreground that are not locked."""
        names = set()
        for *_, path in (await self._call(_NAME, _PATH, _MANAGER, "ListSessions")).body[0]:
            with suppress(OSError):  # The session may have ended since.
                session = (await self._call(_NAME, path, _PROPERTIES, "GetAll", f"{_NAME}.Session")).body[0]
                is_shown = session["State"].value == "active" and session["Type"].value in ("x11", "wayland")
                if is_shown and not session["LockedHint"].value:
                    names.add(session["Desktop"].value.lower())
        return names

    async def reload(self) -> None:
        """Have logind read its configuration again, which ends no session."""
        await self.delay_seconds()  # This starts logind if it is not running.
        pid = (await self._call(*_BUS, "GetConnectionUnixProcessID", _NAME)).body[0]
        if procfs.read(f"/proc/{pid}/comm").strip() != "systemd-logind":
            raise OSError("logind is outside this container")
        os.kill(pid, signal.SIGHUP)
        await self.delay_seconds()  # logind may answer one more call before it handles the signal.

    async def _call(self, name: str, path: str, interface: str, member: str, *words: str) -> Message:
        message = Message(name, path, interface, member, signature="s" * len(words), body=list(words))
        reply = await asyncio.wait_for(self._bus.call(message), _CALL_SECONDS)
        if reply is None or reply.message_type is not MessageType.METHOD_RETURN:
            raise OSError(f"{member} failed: {reply.body[0] if reply and reply.body else 'no reply'}")
        return reply


async def delay_seconds(*, reload: bool = False) -> float | None:
    """Return for how long logind lets this host delay a shutdown, or None if logind cannot be reached."""
    with suppress(*BUS_ERRORS):
        logind = Logind()
        await logind.connect()
        try:
            if reload:
                await logind.reload()
            return await logind.delay_seconds()
        finally:
            logind.close()
    return None
