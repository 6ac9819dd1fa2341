"""The balancer, around the product's registry, leases and decisions on lost copies."""

import signal
from contextlib import suppress

from msgspec.structs import replace

from sojourn.balancer.state import giving_up
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.reported_tasks import fenced_copies, superseded
from sojourn.config.schema import Config, LocalSection
from sojourn.errors import SojournError
from sojourn.messages.reports import HeartbeatReply
from sojourn.model.hosts import Roster
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskState
from tests.simulation.machines import Program
from tests.simulation.restarts import Restarts
from tests.simulation.scheduler import Wait

CONFIG = Config(local=LocalSection("balancer"))
DELIVERY_SECONDS = 3.0


class Balancer(Program):
    def __init__(self, machine):
        super().__init__(machine)
        self._store = store = machine.disk
        self._term = self.world.number()
        self.registry = Registry(CONFIG, store["tasks"].values(), store["claims"].values(), term=self._term)
        self.due, self._sending, self._settled = dict(store["notices"]), set(), {}
        self._leases, self.restarts = Leases(self.registry), Restarts(self)
        self._roster_version = self.world.number()
        self.registry.began_at = machine.monotonic()
        self.spawn(self._rounds())
        self.spawn(self._end_pods_and_readmit())

    def save(self, table, rows):
        self.crash_point("before", "store", table)
        self._store[table] = rows
        self.crash_point("after", "store", table)

    def put(self, task):
        self.world.note(self.name, "decides on", task.task, task.state, task.host, task.epoch)
        self.save("tasks", self._store["tasks"] | {task.task: task})
        self.registry.put(task)

    async def report(self, host, report):
        registry, now = self.registry, self.machine.monotonic()
        if changed := registry.report(host, report, now, self.machine.wall_time()):
            for task in changed:
                self.world.note(self.name, "hears from", host, "of", task.task, task.state, task.host, task.epoch)
            self.save("tasks", self._store["tasks"] | {task.task: registry.tasks[task.task] for task in changed})
        if registry.claims.settle(host, report, now):
            self.save("claims", dict(registry.claims))
        (void, stale), leases = fenced_copies(registry.tasks, report), self._leases.grant(report.leases, now)
        reply = HeartbeatReply(self._term, superseded(registry.tasks, report), leases=leases, void=void, stale=stale)
        reply = replace(reply, answered_at=now)
        return replace(reply, roster=Roster(blocked=frozenset(self.gone)), roster_version=self._roster_version)

    @property
    def gone(self):
        return set(self._store["forgotten"])

    def forgot(self, host):
        return host in self._store["forgotten"]

    async def forget(self, host):
        now = self.machine.monotonic()
        if not (self.registry.just_started(now) or self.registry.answers(host, now) or self.gone):
            self.world.note(self.name, "forgets", host)
            self.world.judge.forgotten(host)
            self._set_forgotten({host: True})

    def _set_forgotten(self, hosts):
        self.save("forgotten", hosts)
        self._roster_version = self.world.number()

    def _all_have_heard(self, now):
        registry = self.registry
        answering = (host for host in self.world.hosts if registry.answers(host, now) and not self.forgot(host))
        return not registry.just_started(now) and all(
            registry.roster_version(host) == self._roster_version for host in answering
        )

    async def _end_pods_and_readmit(self):
        """A forgotten host joins again once it has ended its pods."""
        while True:
            await Wait(1)
            for host in self.gone:
                with suppress(SojournError):
                    ended, now = await self.ask(host, 2.5, "end_all_pods"), self.machine.monotonic()
                    if ended and self._all_have_heard(now) and not giving_up.left_on(self.registry, host):
                        await Wait(10)
                        self.world.note(self.name, "lets", host, "join again")
                        self.world.judge.rejoined(host)
                        self.save("rejoined", self._store["rejoined"] | {host: True})
                        self._set_forgotten({})

    async def claim(self, claim):
        self.registry.claims.grant(claim, self.gone)
        self.world.note(self.name, "grants", claim)
        self.save("claims", dict(self.registry.claims))

    async def find(self, task_id):
        return self.registry.task_info(self.registry.tasks[task_id], self.machine.monotonic())

    async def notify(self, job, request):
        tasks = [task.task for task in self.registry.job(job) if not task.ended]
        kept = replace(request, stored_at=self.machine.wall_time())
        due = {task: [*self.due.get(task, ()), kept] for task in tasks if not self._is_due(task, request)}
        self.save("notices", self._store["notices"] | due)
        self.due |= due
        for task in tasks:
            self.world.judge.promised(task, request)
            self._deliver(task)

    async def cancel(self, task_id):
        await self.notify(
            self.registry.tasks[task_id].job, SignalRequest(self.world.number(), SignalAction.CANCEL, signal.SIGKILL)
        )

    def _is_due(self, task, request):
        return any(due.token == request.token for due in self.due.get(task, ()))

    async def _rounds(self):
        while True:
            await Wait(0.5)
            now, gone = self.machine.monotonic(), self.gone
            pool = giving_up.Pool(self.world.hosts, gone, set(self._store["rejoined"]), self._all_have_heard(now))
            for task, reason in giving_up.due(self.registry, self._leases, pool, now):
                self._give_up(task, reason)
            self.restarts.round()
            for task in list(self.due):
                self._deliver(task)
            if self._settled:
                self.save("notices", self._store["notices"] | {task: self.due.get(task, []) for task in self._settled})
                self._settled.clear()

    def _give_up(self, task, reason):
        registry, doubt = self.registry, self.registry.in_doubt().get(task.task)
        self.world.seen[reason.code, "inactive" if task.is_inactive else "in doubt" if doubt else "plain"] += 1
        self.world.judge.given_up(task, reason)
        self.put(giving_up.outcome(registry, task, reason, self.gone, 0.0))
        if registry.claims.revoke(task.task):
            self.save("claims", dict(registry.claims))

    def is_cancelled(self, task_id):
        return any(request.action is SignalAction.CANCEL for request in self.due.get(task_id, ()))

    def _deliver(self, task_id):
        task = self.registry.tasks[task_id]
        if task_id in self.registry.claims:  # it is for the copy that may come of that
            return
        if task.ended or not self.due.get(task_id):
            self._settle(task_id, self.due.get(task_id, []))
        elif not task.host:
            if self.is_cancelled(task_id):
                self.put(replace(task, state=TaskState.EXITED, exit_code=143, in_queue=False, displaced=False))
            self._settle(task_id, self.due[task_id])
        elif task_id not in self._sending and self.registry.answers(task.host, self.machine.monotonic()):
            self._sending.add(task_id)
            self.spawn(self._send(task))

    async def _send(self, task):
        with suppress(SojournError):
            while requests := self.due.get(task.task):
                sent_at = self.machine.wall_time()
                taken = await self.ask(task.host, DELIVERY_SECONDS, "deliver", task.task, requests, sent_at)
                if not (taken and self.registry.is_current(task)):
                    break
                self._settle(task.task, requests)
        self._sending.remove(task.task)

    def _settle(self, task, requests):
        self._settled[task] = True
        if rest := [request for request in self.due.pop(task, ()) if request not in requests]:
            self.due[task] = rest
