"""Keeps this host's part of the overlay up to date, as hosts and pods come and go."""

import asyncio
import logging
import socket
import time
from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.membership.members import Role
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.manager import TaskManager

log = logging.getLogger(__name__)
_SWEEP_SECONDS = 2.0
_RESOLVE_SECONDS = 60.0


class OverlaySync:
    """Keeps a tunnel to every other host, and removes the bridges and hosts files that no pod here needs."""

    def __init__(self, environment: PodEnvironment, transport: Transport) -> None:
        self._environment, self._transport = environment, transport
        self._addresses: dict[str, str] = {}  # The IP address of each peer's name, or "" if it has none.
        self._peers: frozenset[str] | None = None
        self._resolved_at = time.monotonic()
        self._lock = asyncio.Lock()

    async def update_peers(self) -> None:
        """Resolve the other hosts' names, and update the overlay if their addresses have changed."""
        async with self._lock:
            members, host = self._transport.members, self._environment.config.local.name
            names = [members.find(other, Role.MIGRATOR).address or other for other in members.hosts() if other != host]
            if expired := time.monotonic() - self._resolved_at > _RESOLVE_SECONDS:
                self._resolved_at = time.monotonic()
            await asyncio.gather(*(self._resolve(name) for name in names if expired or name not in self._addresses))
            if (peers := frozenset(self._addresses[name] for name in names) - {""}) != self._peers:
                await asyncio.to_thread(self._environment.overlay.prepare, peers)
                self._peers = peers

    async def run(self, tasks: TaskManager) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                self._environment.hosts_files.remove_all_but(tasks.segments())
                await self.update_peers()
                await asyncio.to_thread(self._environment.overlay.remove_unused)
            except (SojournError, OSError) as error:
                log.error("The pods' network is not up to date. %s", error)
                await asyncio.sleep(_RESOLVE_SECONDS)

    async def _resolve(self, name: str) -> None:
        self._addresses.setdefault(name, "")
        with suppress(OSError, UnicodeError):  # Python itself refuses a name with an empty or overlong label.
            self._addresses[name] = await asyncio.wait_for(asyncio.to_thread(socket.gethostbyname, name), 2.0)
