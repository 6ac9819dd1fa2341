"""Hosts that have fallen silent or been forgotten: calls them back, and decides what becomes of their tasks."""

import asyncio
import logging
import math
import time

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.balancer.state import giving_up, lost_tasks
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.lost_tasks import ForgottenHost
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.errors import ErrorKind, SojournError
from sojourn.membership.members import Member, Role
from sojourn.messages import commands, orders
from sojourn.model.hosts import JoinedHost, Roster
from sojourn.model.reasons import Reason
from sojourn.model.selectors import check_host, check_root
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.rpc.zmq_transport import MIGRATOR_PORT, Origin, Transport

log = logging.getLogger(__name__)
_CALL_SECONDS = 2.5
_CALLS_AT_ONCE = 64
_LONGEST_PAUSE_SECONDS = 30.0


class SilentHosts:
    def __init__(self, registry: Registry, store: Store, wire: Transport, term: int) -> None:
        self._registry, self._store, self._wire, self._term = registry, store, wire, term
        self.leases = Leases(registry)
        self._records = {record.host: record for record in store.forgotten()}
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._checked: dict[str, str] = {}  # the address that each host's requests came from when it last answered
        self._silent_since = -math.inf
        self.roster, self.roster_version = Roster(), 0
        self._publish(store.joined())

    def admit(self, host: str, joined: JoinedHost) -> None:
        self._store.save_joined(host, joined)
        self._publish({host: joined})

    def is_known_everywhere(self) -> bool:
        """Whether each host that answers has the roster as it is now."""
        registry, now = self._registry, time.monotonic()
        answering = (host for host in self._wire.members.hosts() if registry.answers(host, now))
        return all(registry.roster_version(host) == self.roster_version for host in answering)

    def gone(self) -> set[str]:
        """Forgotten, and not back."""
        away = {record.host for record in self._records.values() if not record.back}
        return away - set(self._wire.members.hosts()) if away else away

    def unsettled_jobs(self) -> set[str]:
        """Those that may have an old copy on a silent host. Without their record it would be believed, and run on.

        A host that was silent at the last call still counts, so that it has had time to end such copies.
        """
        registry, now = self._registry, time.monotonic()
        longest = max((registry.silent_seconds(host, now) for host in self._wire.members.hosts()), default=0.0)
        since, self._silent_since = min(self._silent_since, time.time() - longest), time.time() - longest
        return {task.job for task in registry.tasks.values() if lost_tasks.may_have_old_copy(task, since)}

    def round(self) -> None:
        registry, now = self._registry, time.monotonic()
        self._publish()
        for record in list(self._records.values()):
            if record.dismissed and not record.back and record.host in self._wire.members.hosts():
                self._save(replace(record, back=True))
        for task, reason in giving_up.due(registry, self.leases, self.gone(), self._all_have_heard(now), now):
            self._give_up(task, reason)
        barred = [record.host for record in self._records.values() if not record.dismissed]
        for host in (*self._wire.members.hosts(), *barred):
            if host not in self._calls and (host in barred or self._is_due_a_call(host, now)):
                self._calls[host] = spawn(self._call(host))

    async def forget(self, origin: Origin, ask: commands.Forget) -> commands.ForgetResult:
        registry, members, user, host = self._registry, self._wire.members, origin.caller, ask.host
        check_root(user, "have a host forgotten")
        if ask.leaving and origin.member.host != host:
            raise SojournError(f"{origin.member.host} cannot leave in the name of {host}.", ErrorKind.REFUSED)
        if registry.tasks_on(host):
            await self._await_report_or_silence(host)
        # One that was forgotten before may have new keys, though it has not come back yet.
        if host not in self.gone() or not all(members.is_revoked(one.key) for one in members.listed(host)):
            check_host(host, {*members.hosts(), *self.gone(), *(task.host for task in registry.live_tasks())} - {""})
            if host == members.own_host:
                raise SojournError(f"The balancer runs on {host}, so that is not gone.", ErrorKind.REFUSED)
            if registry.just_started(time.monotonic()):
                await asyncio.sleep(0.2)
                return commands.ForgetResult(False, ())
            if registry.answers(host, time.monotonic()) and registry.tasks_on(host):
                raise SojournError(
                    f"{host} answers, and has tasks. `sojourn drain {host}` comes first.", ErrorKind.REFUSED
                )
            if ask.leaving:
                return self._let_go(host)
            self._revoke(host)
            log.warning("%s has had %s forgotten, and its keys are revoked.", user.name, host)
        await asyncio.sleep(0.2)
        waiting = [
            commands.TaskOutlook(task.task, "may be on another host, which has to answer first", True)
            for task in giving_up.left_on(self._registry, host)
        ]
        words = giving_up.forgotten(host)
        decided = [
            commands.TaskOutlook(task.task, _fate_of(task)) for task in registry.tasks.values() if words in task.reasons
        ]
        return commands.ForgetResult(not waiting and self._all_have_heard(time.monotonic()), (*decided, *waiting))

    async def _await_report_or_silence(self, host: str) -> None:
        """A host that has just gone seems to answer for a few seconds, even once its monitor has made it `unknown`."""
        registry, began = self._registry, time.monotonic()
        while registry.answers(host, now := time.monotonic()) and registry.silent_seconds(host, now) >= now - began:
            await asyncio.sleep(0.05)

    def _let_go(self, host: str) -> commands.ForgetResult:
        """It will not be there to be dismissed, and its own word that it has no pod serves as well."""
        if tasks := [task.task for task in giving_up.left_on(self._registry, host) if not task.is_inactive]:
            raise SojournError(f"{tasks[0]} is on its way to {host}. Try again in a moment.", ErrorKind.REFUSED)
        self._revoke(host, dismissed=True)
        log.info("%s has left the cluster, and its keys are revoked.", host)
        return commands.ForgetResult(True, ())

    def _revoke(self, host: str, *, dismissed: bool = False) -> None:
        listed = self._wire.members.listed(host)
        migrator = next((member for member in listed if member.role is Role.MIGRATOR), Member(host, Role.MIGRATOR, ""))
        earlier = self._records[host].revoked if host in self._records else frozenset[str]()
        revoked = earlier | {member.key for member in listed}
        self._save(ForgottenHost(host, revoked, migrator.key, migrator.address, dismissed))

    def _save(self, record: ForgottenHost) -> None:
        self._store.save_forgotten(record)
        self._records[record.host] = record
        self._publish()

    def _publish(self, joined: dict[str, JoinedHost] | None = None) -> None:
        members, records = self._wire.members, self._records.values()
        revoked = frozenset(key for record in records for key in record.revoked)
        barred = frozenset(record.host for record in records if not record.dismissed)
        members.learn_roster(Roster({}, revoked, barred, joined or {}))
        if (roster := members.roster()) != self.roster or not self.roster_version:
            self.roster, self.roster_version = roster, max(self.roster_version + 1, time.time_ns())

    def _all_have_heard(self, now: float) -> bool:
        """From then on, no host that answers can take a task from one that is forgotten."""
        return bool(self._records) and not self._registry.just_started(now) and self.is_known_everywhere()

    def _give_up(self, task: TaskInfo, reason: Reason) -> None:
        registry = self._registry
        changed = giving_up.outcome(registry, task, reason, self.gone(), time.time())
        self._store.save([changed])
        registry.put(changed)
        if registry.claims.pop(task.task, None):
            self._store.save_claims(registry.claims.values())
        log.warning("%s %s. %s", task.task, _fate_of(changed), reason.message)

    def _is_due_a_call(self, host: str, now: float) -> bool:
        """It may not know where the balancer is, or the balancer where it is."""
        if not self._registry.answers(host, now):
            return now - self._registry.began_at > 1
        sighting, known = self._wire.last_seen.get(host), self._wire.members.find(host, Role.MIGRATOR).address
        return sighting is not None and sighting.address not in (known, self._checked.get(host))

    async def _call(self, host: str) -> None:
        began, record, pause_seconds = time.monotonic(), self._records.get(host), 0.5
        try:
            async with self._slots:
                if record and not record.dismissed:
                    await self._dismiss(record)
                elif self._is_due_a_call(host, time.monotonic()):  # still, after the wait for a slot
                    sighting = self._wire.last_seen.get(host)
                    await self._wire.ask_migrator(host, orders.AnnounceLeader(self._term), _CALL_SECONDS)
                    self._checked[host] = sighting.address if sighting else ""
        except SojournError:
            silent_seconds = min(self._registry.silent_seconds(host, began), began - self._registry.began_at)
            pause_seconds = min(_LONGEST_PAUSE_SECONDS, silent_seconds / 20)
        finally:
            await asyncio.sleep(pause_seconds)
            del self._calls[host]

    async def _dismiss(self, record: ForgottenHost) -> None:
        listed = (member for member in self._wire.members.listed(record.host) if member.role is Role.MIGRATOR)
        if not (member := next(listed, Member(record.host, Role.MIGRATOR, record.key, record.address))).key:
            return
        ask = orders.EndAllPods(self._term, record.revoked)
        ended = await self._wire.call(member, MIGRATOR_PORT, ask, _CALL_SECONDS)
        if ended and self._all_have_heard(time.monotonic()) and not giving_up.left_on(self._registry, record.host):
            self._save(replace(record, dismissed=True))
            log.info("%s has ended its pods, and may join again under new keys.", record.host)


def _fate_of(task: TaskInfo) -> str:
    if task.ended:
        return "is lost" + ("; `sojourn restore` goes on from its checkpoint" if task.checkpoints else "")
    if task.state is TaskState.CHECKPOINTED and not task.restarting:
        return "is still checkpointed"
    if task.restart or task.in_queue:
        return "goes on elsewhere"
    return f"becomes a checkpoint on {task.host}, which may be stale"
