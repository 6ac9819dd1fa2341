"""Remembers which hosts deny access to which users, so that those users' tasks are placed elsewhere.

This is only a hint: each host decides for itself at each start and arrival. For starts and for its own moves, the
balancer asks no host until one has denied the user access. It then asks all hosts, so one refusal is enough.
An answer holds only for the host where the job was typed, because a host's rules can depend on where a user comes from.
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

# The time until a host is asked again: after it has refused, and after it was unable to tell.
RECHECK_SECONDS, RETRY_SECONDS = 60.0, 5.0
_ANSWER_SECONDS = 10.0
_WAIT_SECONDS = 1.5  # shorter than the deadline of a waiting command; late answers serve the next command


def user_of(task: TaskInfo) -> User:
    """Return the task's user. Hosts check the uid and the set of groups, so any group can be the primary one."""
    return User(task.uid, task.groups[0] if task.groups else task.uid, task.groups, task.user, task.submit_host)


def _key(subject: User | TaskInfo) -> tuple[int, str]:
    return subject.uid, subject.submit_host


@dataclass
class _UserAccess:
    """The hosts that have denied access to one user from one submit host, and the access checks that are under way."""

    user: User
    refusals: dict[str, tuple[Reason, float]] = field(default_factory=dict)  # by host, with the time to ask again
    checks: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    all_checked_at: float = -inf


class UserAccessCache:
    """Asks hosts whether they admit a user, and tells the registry which hosts do not."""

    def __init__(self, registry: Registry, transport: Transport) -> None:
        self._registry, self._transport = registry, transport
        self._users: dict[tuple[int, str], _UserAccess] = {}

    async def record_refusal(self, user: User, host: str, refusal: Reason) -> None:
        """Record a host's refusal, ask all other hosts about the user, and wait briefly for their answers."""
        self._record(access := self._access_of(user), host, refusal)
        await _wait_until(self._check_all(access), time.monotonic() + _WAIT_SECONDS)

    def record_move(self, move: MoveInfo) -> None:
        """Record the destination's refusal, if the move failed because the user was denied access."""
        refusal = next((reason for reason in move.reasons if reason.code in ACCESS_CODES), None)
        if refusal and (task := self._registry.tasks.get(move.task)):
            self._record(access := self._access_of(user_of(task)), move.destination, refusal)
            self._check_all(access)

    def reset_if_all_deny(self, user: User, eligible: Iterable[str]) -> None:
        """Forget the user's refusals if every eligible host that answers has refused.

        The new job is then tried instead of queued, so that it either starts or fails with the reason.
        """
        if access := self._users.get(_key(user)):
            hosts = [host for host in eligible if self._registry.answers(host, time.monotonic())]
            for host in hosts if all(host in access.refusals for host in hosts) else ():
                self._record(access, host, None)
                access.all_checked_at = -inf

    def error_if_all_deny(self, user: User, eligible: Iterable[str], *, can_wait: bool) -> SojournError | None:
        """Return an error if none of the eligible hosts admits the user.

        With `can_wait`, there is no error while some host has been unable to tell.
        """
        refusals, hosts = self._access_of(user).refusals, list(eligible)
        if not hosts or any(host not in refusals for host in hosts):
            return None
        reasons = [refusals[host][0] for host in hosts]
        if can_wait and any(reason.code == ReasonCode.ADMISSION_UNKNOWN for reason in reasons):
            return None
        others = " No other host that could take the job admits them either." if len(hosts) > 1 else ""
        return SojournError(reasons[0].message + others, ErrorKind.REFUSED)

    async def best_hosts(self, user: User, choose: Callable[[], list[str]]) -> list[str]:
        """Return the hosts that `choose` picks, and let it choose again if one of them denies the user access.

        This is for commands that try only once. `choose` must avoid the hosts in `Registry.denied_hosts`.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        await self._await_first_reports()
        hosts = choose()
        if user.uid == 0:
            return hosts
        access = self._access_of(user)
        await _wait_until(self._check(access, hosts), deadline)
        if not access.refusals.keys() & hosts:
            return hosts
        await _wait_until(self._check_all(access), deadline)
        return choose()

    async def best_host(self, user: User, choose: Callable[[], str | None]) -> str | None:
        return next(iter(await self.best_hosts(user, lambda: [host] if (host := choose()) else [])), None)

    def round(self) -> None:
        """Check expired refusals again for users who have tasks, and forget those of other users."""
        now = time.monotonic()
        for key, access in list(self._users.items()):
            due = [host for host, (_, at) in access.refusals.items() if at <= now and host not in access.checks]
            if due and any(_key(task) == key for task in self._registry.live_tasks()):
                self._check(access, due)
            else:
                for host in due:
                    self._record(access, host, None)
            if not access.refusals and not access.checks:
                del self._users[key]

    async def _await_first_reports(self) -> None:
        """Wait briefly after the balancer's start for all hosts to report.

        Otherwise the choice would be among the hosts that happened to report first, or would find no host.
        """
        while (now := time.monotonic()) < self._registry.began_at + _WAIT_SECONDS:
            if all(self._registry.is_up(host, now) for host in self._transport.members.hosts()):
                return
            await asyncio.sleep(0.02)

    def _access_of(self, user: User) -> _UserAccess:
        access = self._users.setdefault(_key(user), _UserAccess(user))
        access.user = user  # The user's groups may have changed.
        return access

    def _check_all(self, access: _UserAccess) -> list[asyncio.Task[None]]:
        now = time.monotonic()
        if now - access.all_checked_at > RETRY_SECONDS:
            access.all_checked_at = now
            hosts = (host for host in self._transport.members.hosts() if self._registry.answers(host, now))
            self._check(access, [host for host in hosts if host not in access.refusals])
        return list(access.checks.values())

    def _check(self, access: _UserAccess, hosts: list[str]) -> list[asyncio.Task[None]]:
        async def check(host: str) -> None:
            try:
                refusal = await self._transport.ask_migrator(host, orders.CheckAccess(access.user), _ANSWER_SECONDS)
            except SojournError:  # A host that does not answer has not refused.
                refusal = None
            finally:
                del access.checks[host]
            self._record(access, host, refusal)

        for host in set(hosts) - access.checks.keys():
            access.checks[host] = spawn(check(host))
        return [access.checks[host] for host in hosts]

    def _record(self, access: _UserAccess, host: str, refusal: Reason | None) -> None:
        if refusal:
            wait_seconds = RECHECK_SECONDS if refusal.code == ReasonCode.NOT_ADMITTED else RETRY_SECONDS
            access.refusals[host] = refusal, time.monotonic() + wait_seconds
        elif access.refusals.pop(host, None) is None:
            return
        if access.refusals:
            self._registry.denied_hosts[_key(access.user)] = frozenset(access.refusals)
        else:
            self._registry.denied_hosts.pop(_key(access.user), None)


async def _wait_until(checks: list[asyncio.Task[None]], deadline: float) -> None:
    if checks:
        await asyncio.wait(checks, timeout=max(0.0, deadline - time.monotonic()))
