"""Which hosts turn which users away, so that their tasks are placed elsewhere.

It is only ever a hint: each host decides for itself, at each start and arrival. Nothing is asked for a user's starts
and the balancer's own moves until some host has turned the user away. Then all are, so one refusal is enough.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf

from sojourn.background import spawn
from sojourn.balancer.state.registry import Registry
from sojourn.errors import ErrorKind, SojournError
from sojourn.messages import orders
from sojourn.model.moves import MoveInfo
from sojourn.model.reasons import ACCESS_CODES, Reason, ReasonCode
from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.zmq_transport import Transport

AGAIN_SECONDS, SOON_SECONDS = 60.0, 5.0  # until a host is asked again: after a refusal, and after it could not tell
_ANSWER_SECONDS = 10.0
_PATIENCE_SECONDS = 1.5  # within the deadline of a command that waits. Later answers serve the next


def user_of(task: TaskInfo) -> User:
    """A host goes by the id and all the groups, and not by which of them is the first."""
    return User(task.uid, task.groups[0] if task.groups else task.uid, task.groups, task.user)


@dataclass
class _Dossier:
    user: User
    refusals: dict[str, tuple[Reason, float]] = field(default_factory=dict)  # by host, with when to ask it again
    asking: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    surveyed_at: float = -inf


class UserAccessCache:
    def __init__(self, registry: Registry, wire: Transport) -> None:
        self._registry, self._wire = registry, wire
        self._dossiers: dict[int, _Dossier] = {}

    async def learn(self, user: User, host: str, refusal: Reason) -> None:
        self._record(dossier := self._dossier(user), host, refusal)
        await _await(self._survey(dossier), time.monotonic() + _PATIENCE_SECONDS)

    def note(self, move: MoveInfo) -> None:
        refusal = next((reason for reason in move.reasons if reason.code in ACCESS_CODES), None)
        if refusal and (task := self._registry.tasks.get(move.task)):
            self._record(dossier := self._dossier(user_of(task)), move.destination, refusal)
            self._survey(dossier)

    def give_a_chance(self, uid: int, eligible: Iterable[str]) -> None:
        """A job that no host is expected to admit is tried, and not queued: it starts, or is told why not."""
        if dossier := self._dossiers.get(uid):
            hosts = [host for host in eligible if self._registry.answers(host, time.monotonic())]
            for host in hosts if all(host in dossier.refusals for host in hosts) else ():
                self._record(dossier, host, None)
                dossier.surveyed_at = -inf

    def verdict(self, user: User, eligible: Iterable[str], *, patient: bool) -> SojournError | None:
        """The error, if none of these hosts admits the user. One who is `patient` waits for those that cannot tell."""
        refusals, hosts = self._dossier(user).refusals, list(eligible)
        if not hosts or any(host not in refusals for host in hosts):
            return None
        reasons = [refusals[host][0] for host in hosts]
        if patient and any(reason.code == ReasonCode.ADMISSION_UNKNOWN for reason in reasons):
            return None
        others = " No other host that could take the job admits them either." if len(hosts) > 1 else ""
        return SojournError(reasons[0].message + others, ErrorKind.REFUSED)

    async def best_hosts(self, user: User, choose: Callable[[], list[str]]) -> list[str]:
        """For a command that tries only once. `choose` heeds what the registry has been told."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        await self._await_first_words()
        hosts = choose()
        if user.uid == 0:
            return hosts
        dossier = self._dossier(user)
        await _await(self._ask(dossier, hosts), deadline)
        if not dossier.refusals.keys() & hosts:
            return hosts
        await _await(self._survey(dossier), deadline)
        return choose()

    async def best_host(self, user: User, choose: Callable[[], str | None]) -> str | None:
        return next(iter(await self.best_hosts(user, lambda: [host] if (host := choose()) else [])), None)

    def round(self) -> None:
        """Asks again for users who have tasks, and forgets the rest."""
        now = time.monotonic()
        for uid, dossier in list(self._dossiers.items()):
            due = [host for host, (_, at) in dossier.refusals.items() if at <= now and host not in dossier.asking]
            if due and any(task.uid == uid for task in self._registry.live_tasks()):
                self._ask(dossier, due)
            else:
                for host in due:
                    self._record(dossier, host, None)
            if not dossier.refusals and not dossier.asking:
                del self._dossiers[uid]

    async def _await_first_words(self) -> None:
        """A balancer that has just begun would choose among those that happened to report first, or find none."""
        while (now := time.monotonic()) < self._registry.began_at + _PATIENCE_SECONDS:
            if all(self._registry.is_up(host, now) for host in self._wire.members.hosts()):
                return
            await asyncio.sleep(0.02)

    def _dossier(self, user: User) -> _Dossier:
        dossier = self._dossiers.setdefault(user.uid, _Dossier(user))
        dossier.user = user  # with the groups that they have now
        return dossier

    def _survey(self, dossier: _Dossier) -> list[asyncio.Task[None]]:
        now = time.monotonic()
        if now - dossier.surveyed_at > SOON_SECONDS:
            dossier.surveyed_at = now
            hosts = (host for host in self._wire.members.hosts() if self._registry.answers(host, now))
            self._ask(dossier, [host for host in hosts if host not in dossier.refusals])
        return list(dossier.asking.values())

    def _ask(self, dossier: _Dossier, hosts: list[str]) -> list[asyncio.Task[None]]:
        async def ask(host: str) -> None:
            try:
                refusal = await self._wire.ask_migrator(host, orders.CheckAccess(dossier.user), _ANSWER_SECONDS)
            except SojournError:  # silence is no refusal
                refusal = None
            finally:
                del dossier.asking[host]
            self._record(dossier, host, refusal)

        for host in set(hosts) - dossier.asking.keys():
            dossier.asking[host] = spawn(ask(host))
        return [dossier.asking[host] for host in hosts]

    def _record(self, dossier: _Dossier, host: str, refusal: Reason | None) -> None:
        if refusal:
            wait_seconds = AGAIN_SECONDS if refusal.code == ReasonCode.NOT_ADMITTED else SOON_SECONDS
            dossier.refusals[host] = refusal, time.monotonic() + wait_seconds
        elif dossier.refusals.pop(host, None) is None:
            return
        if dossier.refusals:
            self._registry.turned_away[dossier.user.uid] = frozenset(dossier.refusals)
        else:
            self._registry.turned_away.pop(dossier.user.uid, None)


async def _await(asking: list[asyncio.Task[None]], deadline: float) -> None:
    if asking:
        await asyncio.wait(asking, timeout=max(0.0, deadline - time.monotonic()))
