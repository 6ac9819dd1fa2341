"""Keeps this host's part of the overlay up to date, as hosts and pods come and go."""

import asyncio
import logging
import time

from sojourn.errors import SojournError
from sojourn.membership import addresses
from sojourn.membership.members import Role
from sojourn.rpc.zmq_transport import Transport
from sojourn_migrator.network import network_managers, table_owner
from sojourn_migrator.network.table_watch import TableWatch
from sojourn_migrator.tasks.environment import PodEnvironment
from sojourn_migrator.tasks.manager import TaskManager

log = logging.getLogger(__name__)
_SWEEP_SECONDS = 2.0
_RESOLVE_SECONDS = 60.0
_RESTORE_PAUSE_SECONDS = 0.2  # This limits the work if another program keeps flushing the tables.


class OverlaySync:
    """Keeps a tunnel to every other host, and removes the bridges and hosts files that no pod here needs."""

    def __init__(self, environment: PodEnvironment, transport: Transport) -> None:
        self._environment, self._transport = environment, transport
        self._addresses: dict[str, str] = {}  # The IP address of each peer's name, or "" if it has none.
        self._problems: dict[str, str] = {}  # What was last logged about each name that has no address.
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
                if not table_owner.is_running():
                    await self._restore_rules("The process that owns Sojourn's nftables tables has died.")
                await asyncio.to_thread(network_managers.exclude_links)
                await self.update_peers()
                await asyncio.to_thread(self._environment.overlay.remove_unused)
            except (SojournError, OSError) as error:
                log.error("The pods' network is not up to date. %s", error)
                await asyncio.sleep(_RESOLVE_SECONDS)

    async def keep_rules(self, watch: TableWatch) -> None:
        """Run for ever, and put the firewall rules back whenever another program has changed them."""
        while True:
            await watch.foreign_change()
            await self._restore_rules("Another program has changed the nftables rules.")
            await asyncio.sleep(_RESTORE_PAUSE_SECONDS)

    async def _restore_rules(self, cause: str) -> None:
        while True:
            try:
                await asyncio.to_thread(self._environment.overlay.restore_rules)
            except (SojournError, OSError) as error:
                log.error("%s Sojourn's rules cannot be put back yet. %s", cause, error)
                await asyncio.sleep(5 * _SWEEP_SECONDS)
            else:
                log.warning("%s Sojourn's rules have been put back.", cause)
                return

    async def _resolve(self, name: str) -> None:
        """Look up a peer's address. If that fails, the last known address stays in use."""
        self._addresses.setdefault(name, "")
        try:
            self._addresses[name] = await asyncio.wait_for(asyncio.to_thread(addresses.resolve, name), 2.0)
        except (SojournError, TimeoutError) as error:
            problem = str(error) or "The name server does not answer."
            if not self._addresses[name] and self._problems.get(name) != problem:
                self._problems[name] = problem
                log.error("No tunnel leads to %s, so tasks there cannot reach tasks here. %s", name, problem)
