"""Elects the leader among several balancers. The leader is the one whose etcd lease holds the leader key."""

import asyncio
import logging
import math

from sojourn.balancer.storage.etcd_client import EtcdClient, Leader
from sojourn.config import schema
from sojourn.errors import SojournError
from sojourn.rpc.zmq_peer import now

log = logging.getLogger(__name__)
LEASE_SECONDS = 5
_RENEW_SECONDS, _POLL_SECONDS, _REQUEST_SECONDS = 0.5, 0.25, 1.5
_TRUSTED_SHARE = 0.95  # only this share of a lease is relied on, because clocks run at different rates


class Election:
    """Campaigns for the leadership on behalf of one balancer, and renews its etcd lease while it leads."""

    def __init__(self, settings: schema.EtcdSection, host: str) -> None:
        self._etcd, self._host = EtcdClient(settings, _REQUEST_SECONDS), host
        self._until = -math.inf
        self.lease = 0
        self.status = "It has only just started."

    @property
    def leads(self) -> bool:
        """Return whether the lease still holds by the local clock, so a balancer notices a stall at once."""
        return now() < self._until

    async def win(self) -> None:
        while not self.leads:
            try:
                await self._campaign()
            except SojournError as error:
                self._set_status(str(error))
            await asyncio.sleep(0 if self.leads else _POLL_SECONDS)

    async def hold(self) -> str:
        """Renew the lease until this balancer no longer leads, and return the reason."""
        cause = "The balancer was stalled."
        while self.leads:
            await asyncio.sleep(min(_RENEW_SECONDS, self._until - now()))
            try:
                asked_at = now()
                seconds = await asyncio.wait_for(self._etcd.keep_alive(self.lease), self._until - asked_at)
                if self.leads:
                    self._until = asked_at + _TRUSTED_SHARE * seconds
                cause = "The balancer was stalled." if seconds else "etcd has ended it."
            except SojournError as error:
                cause = str(error)
            except TimeoutError:
                pass
        return f"This balancer's lease in etcd is over. {cause}"

    async def resign(self) -> None:
        self._until = -math.inf
        await self._etcd.revoke(self.lease)

    async def _campaign(self) -> None:
        leader = await self._etcd.leader()
        # The key is from this balancer's previous run, which has certainly ended.
        if leader and leader.host == self._host:
            await self._etcd.revoke(leader.lease)
        elif leader:
            self._set_status(f"The balancer on {leader.host} leads.")
            return
        asked_at, self.lease = now(), await self._etcd.grant(LEASE_SECONDS)
        await self._etcd.create_leader(self._host, self.lease)
        if await self._etcd.leader() == Leader(self._host, self.lease):
            self._until, self.status = asked_at + _TRUSTED_SHARE * LEASE_SECONDS, "It is taking over."

    def _set_status(self, status: str) -> None:
        if status != self.status:
            self.status = status
            log.info("Standing by. %s", status)
