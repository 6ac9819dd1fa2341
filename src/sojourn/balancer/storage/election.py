"""Which of several balancers leads: the one whose etcd lease has the leader's key."""

import asyncio
import logging
import math

from sojourn.balancer.storage.etcd_client import Etcd, Leader
from sojourn.config import schema
from sojourn.errors import SojournError
from sojourn.rpc.zmq_peer import now

log = logging.getLogger(__name__)
LEASE_SECONDS = 5
_RENEW_SECONDS, _LOOK_SECONDS, _REQUEST_SECONDS = 0.5, 0.25, 1.5
_TRUSTED = 0.95  # of a lease, since no two clocks run alike


class Election:
    def __init__(self, settings: schema.Etcd, host: str) -> None:
        self._etcd, self._host = Etcd(settings, _REQUEST_SECONDS), host
        self._until = -math.inf
        self.lease = 0
        self.news = "It has only just started."

    @property
    def leads(self) -> bool:
        """By this host's own clock, so that a balancer that wakes from a stall knows at once that it may not."""
        return now() < self._until

    async def win(self) -> None:
        while not self.leads:
            try:
                await self._stand()
            except SojournError as error:
                self._tell(str(error))
            await asyncio.sleep(0 if self.leads else _LOOK_SECONDS)

    async def hold(self) -> str:
        """Returns why it no longer leads."""
        trouble = "It was stalled."
        while self.leads:
            await asyncio.sleep(min(_RENEW_SECONDS, self._until - now()))
            try:
                asked_at = now()
                seconds = await asyncio.wait_for(self._etcd.keep_alive(self.lease), self._until - asked_at)
                if self.leads:
                    self._until = asked_at + _TRUSTED * seconds
                trouble = "It was stalled." if seconds else "etcd has ended it."
            except SojournError as error:
                trouble = str(error)
            except TimeoutError:
                pass
        return f"This balancer's lease in etcd is over. {trouble}"

    async def resign(self) -> None:
        self._until = -math.inf
        await self._etcd.revoke(self.lease)

    async def _stand(self) -> None:
        leader = await self._etcd.leader()
        if leader and leader.host == self._host:  # its own last run, which has certainly ended
            await self._etcd.revoke(leader.lease)
        elif leader:
            self._tell(f"The balancer on {leader.host} leads.")
            return
        asked_at, self.lease = now(), await self._etcd.grant(LEASE_SECONDS)
        await self._etcd.create_leader(self._host, self.lease)
        if await self._etcd.leader() == Leader(self._host, self.lease):
            self._until, self.news = asked_at + _TRUSTED * LEASE_SECONDS, "It is taking over."

    def _tell(self, news: str) -> None:
        if news != self.news:
            self.news = news
            log.info("Standing by. %s", news)
