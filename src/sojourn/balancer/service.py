"""The balancer's shell: takes reports and questions, runs the policy, and sends its orders."""

import asyncio
import gc
import logging
import signal
import time
from contextlib import suppress

from msgspec.structs import replace

from sojourn import policy
from sojourn.background import spawn
from sojourn.balancer.hosts.join_service import JoinService
from sojourn.balancer.hosts.segments import Segments
from sojourn.balancer.hosts.silent_hosts import SilentHosts
from sojourn.balancer.hosts.user_access import UserAccessCache, user_of
from sojourn.balancer.jobs.gang_start import GangStart
from sojourn.balancer.jobs.plan_executor import PlanExecutor
from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.restarts import Restarts
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.jobs.starter import JobStarter
from sojourn.balancer.jobs.task_specs import SpecBuilder
from sojourn.balancer.queries import feed_source
from sojourn.balancer.queries.listings import Listings
from sojourn.balancer.queries.why import Why
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.feeds.event_log import EventLog
from sojourn.membership.members import Role
from sojourn.messages import commands, reports
from sojourn.model.hosts import HostAvailability, HostState
from sojourn.model.moves import MoveOutcome
from sojourn.model.reasons import ReasonCode
from sojourn.model.selectors import addressees, aimed, check_owner
from sojourn.model.tasks import TaskInfo
from sojourn.policy import explain, learning
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Origin, Transport

log = logging.getLogger(__name__)
ROUND_SECONDS = 0.5
# In a large pool rounds come less often, so that they take about this share of a core. Leases need them within 3 s.
_ROUND_SHARE, _LONGEST_PAUSE_SECONDS = 0.08, 1.5
PRUNE_SECONDS = 60.0


class Balancer:
    def __init__(self, reloader: Reloader, store: Store, wire: Transport) -> None:
        self._reloader, self._store, self._wire = reloader, store, wire
        self._registry = registry = Registry(reloader.config, store.tasks(), store.claims())
        registry.prices = learning.learn(registry.prices, history := store.moves(None))
        self._unsaved: set[str] = set()
        self._states: dict[str, HostState] = {}
        # At least the time of day, so that the term still rises if the store has been lost.
        self._term = store.next_term(at_least=max(int(time.time()), wire.members.term + 1))
        self._overtaken = False
        self._listings = Listings(registry, store, wire.members, reloader, self._term)
        self.gazette = EventLog(self._term, history)
        self._segments = Segments(registry, wire, self._term)
        self._post = post = SignalOutbox(registry, store, wire, self._term)
        self._naming, self._queue = SpecBuilder(registry, self._segments, reloader), Queue(registry, store)
        self._staging = GangStart(registry, store, wire, post, self._segments, self._term)
        self._deeds = PlanExecutor(registry, self._queue, wire, post, self.gazette, reloader)
        self._vetting = UserAccessCache(registry, wire)
        parts = self._naming, self._queue, self._staging, self._vetting
        self._starts = JobStarter(registry, store, wire, post, parts, self._deeds)
        self._why = Why(registry, self._queue, self._deeds, store)
        self._absences = SilentHosts(registry, store, wire, self._term)
        self._reception = wire.reception = JoinService(registry, store, wire, self._absences, reloader)
        self._comebacks = Restarts(registry, store, self._queue, post)
        registry.began_at = time.monotonic()

    def routers(self) -> dict[Role, envelope.Router[Origin]]:
        monitors, migrators = envelope.Router[Origin](), envelope.Router[Origin]()
        monitors.add(reports.ReportSample, self._observe)
        migrators.add(reports.Heartbeat, self._report)
        migrators.add(commands.Ping, lambda *_: asyncio.sleep(0))
        migrators.add(commands.Submit, self._starts.submit)
        migrators.add(commands.BeginStaged, self._starts.begin)
        migrators.add(commands.AwaitStart, self._starts.await_turn)
        migrators.add(commands.Allocate, self._allot)
        migrators.add(commands.Vacate, self._vacate)
        migrators.add(commands.Explain, self._explain)
        migrators.add(commands.SignalJob, self._notify)
        migrators.add(commands.PlaceRestores, self._place)
        migrators.add(reports.RestoreClaim, self._claim)
        migrators.add(reports.FindObsoleteCheckpoints, self._listings.obsolete)
        migrators.add(commands.ListTasks, self._listings.tasks)
        migrators.add(commands.ListHosts, self._listings.hosts)
        migrators.add(commands.ListMoves, self._listings.moves)
        migrators.add(commands.Find, self._listings.find)
        migrators.add(commands.ChooseHost, self._choose)
        migrators.add(commands.GetStatus, self._listings.status)
        migrators.add(commands.Forget, self._absences.forget)
        migrators.add(commands.CreateToken, self._reception.invite)
        migrators.add(commands.RevokeTokens, self._reception.uninvite)
        migrators.add(commands.ReadFeed, lambda _, ask: feed_source.read(self.gazette, ask))
        migrators.add(commands.ReadLoads, lambda _, ask: feed_source.loads(self.gazette, ask))
        return {Role.MONITOR: monitors, Role.MIGRATOR: migrators}

    async def run(self) -> str:
        """Returns only if a host has heard of a later term, as after a clock that was wrong."""
        log.info("Balancing in term %d, with %d live tasks on record.", self._term, len(self._registry.live_tasks()))
        spawn(self.gazette.run(lambda: feed_source.look(self._registry, self._wire.members)))
        pruned_at, cost_seconds = time.monotonic(), 0.0
        while not self._overtaken:
            await asyncio.sleep(min(max(ROUND_SECONDS, cost_seconds / _ROUND_SHARE), _LONGEST_PAUSE_SECONDS))
            began = time.thread_time()
            self._wire.gather(self._wire.members.are_many())
            if self._reloader.refresh():
                self._registry.reserves = self._reloader.config
            try:
                self._round()
            except SojournError as error:  # its disk is full; what was not done is decided again
                log.error("%s", error)
            except Exception:
                log.exception("A round met a bug.")
            self._post.round()
            self._queue.save_vacated()
            self._segments.refresh()
            self._vetting.round()
            cost_seconds = time.thread_time() - began
            if time.monotonic() - pruned_at > PRUNE_SECONDS:
                pruned_at = time.monotonic()
                self._prune()
                gc.collect()  # by itself it seldom runs: see `serve`
        return f"A host has heard of term {self._wire.members.term}, and this is {self._term}."

    def _round(self) -> None:
        self._note_changes()
        self._absences.round()
        self._comebacks.round(self._absences.gone())
        snapshot = self._deeds.snapshot()
        plan = policy.plan(snapshot)
        for newly in sorted(plan.promises.keys() - self._queue.promises.keys()):
            log.info("%s is of a priority group. %s", newly, plan.waiting[newly])
        self._queue.promises = {request: promise.hosts for request, promise in plan.promises.items()}
        self._queue.out_of_reach = plan.out_of_reach
        self._deeds.carry_out(plan)
        for request in snapshot.requests:
            if request.id in plan.starts and request.restores:
                self._deeds.restore(request, plan.starts[request.id])
            elif request.id in plan.starts:
                self._starts.start_queued(plan.starts[request.id])
        self._starts.round()

    def _note_changes(self) -> None:
        registry, now = self._registry, time.monotonic()
        for host in self._wire.members.hosts():
            standing = registry.standing(host) or HostAvailability()
            state = standing.state if registry.is_up(host, now) else HostState.UNKNOWN
            if state is self._states.get(host, HostState.UNKNOWN):
                continue
            self._states[host] = state
            if state is HostState.UNKNOWN:
                silent = "monitor" if registry.answers(host, now) else "migrator"
                log.warning("%s is unknown: its %s has fallen silent. Its tasks are left alone.", host, silent)
            else:
                log.info("%s", f"{host} is {state}. {standing.cause or ''}".strip())

    def _prune(self) -> None:
        before = time.time() - self._reloader.config.jobs.keep_time
        tasks = self._registry.tasks.values()
        kept = {task.job for task in tasks if not task.ended or (task.ended_at or 0) >= before}
        kept |= self._absences.unsettled_jobs()
        old = [task.task for task in tasks if task.job not in kept]
        try:
            self._store.forget(old)
        except SojournError as error:
            log.error("%s", error)
            return
        for task in old:
            self._registry.drop(task)
            self._post.forget(task.partition(".")[0])
        self._naming.retire({task.partition(".")[0] for task in old})

    async def _observe(self, origin: Origin, ask: reports.ReportSample) -> None:
        self._registry.observe(origin.member.host, ask.sample, time.monotonic())

    async def _report(self, origin: Origin, ask: reports.Heartbeat) -> reports.HeartbeatReply:
        host = origin.member.host
        if ask.term > self._term:
            self._wire.members.learn_term(ask.term)
            self._overtaken = True
            raise SojournError("A later balancer has been heard of.", ErrorKind.STANDBY)
        changed = self._registry.report(host, ask, time.monotonic(), time.time())
        self._unsaved |= {task.task for task in changed}
        self._segments.docks[host] = ask.forwarders
        for task in (task for task in changed if task.ended):
            with suppress(SojournError):  # their notices are at the limit, which only a cancel among them reaches
                self._end_dependants(task)
        moves = [move for move in ask.moves if move.source == host]
        for stayed in [move for move in moves if move.pid is not None and move.outcome is not MoveOutcome.MOVED]:
            moves.remove(stayed)  # it never became a task
            self._staging.forget([stayed.task])
        known = self._registry.tasks
        self._store.save([known[task] for task in self._unsaved if task in known], moves)
        self._unsaved.clear()
        if self._registry.settle_claims(host, ask, time.monotonic()):
            self._store.save_claims(self._registry.claims.values())
        for move in moves:
            log.info("%s", move.sentence)
            self.gazette.moved(move)
            self._vetting.note(move)
            self._comebacks.note(move)
        if moves:
            self._registry.prices = learning.learn(self._registry.prices, moves)
        rules = self._reloader.config.rules(host)
        names, due_seconds = self._segments.news_for(ask), self._deeds.plan.signals_due.get(host)
        absences = self._absences
        void, stale = self._registry.fenced_copies(ask)
        return reports.HeartbeatReply(
            term=self._term,
            superseded=self._registry.superseded(ask),
            names=names,
            rules=rules,
            signal_in_seconds=due_seconds,
            roster=None if ask.roster_version == absences.roster_version else absences.roster,
            roster_version=absences.roster_version,
            leases=absences.leases.grant(ask.leases, time.monotonic()),
            void=void,
            stale=stale,
        )

    def _end_dependants(self, ended: TaskInfo) -> None:
        """A parallel job leaves no rank behind, and tasks that start together do so all or none."""
        never_began = any(reason.code == ReasonCode.NEVER_BEGAN for reason in ended.reasons)
        live = [task for task in self._registry.job(ended.job) if not (task.is_inactive or task.leaving)]
        if ranks := [task.task for task in live if task.leader == ended.task]:
            self._post.cancel(ranks, signal.SIGTERM)
        if siblings := [task.task for task in live if never_began and task.batch_of == ended.batch_of]:
            self._post.cancel(siblings, signal.SIGKILL)

    async def _notify(self, origin: Origin, ask: commands.SignalJob) -> commands.Delivery:
        tasks = addressees(self._registry.job(ask.job), ask.only)
        if not tasks:
            raise SojournError(f"There is no job {ask.job!r}. `sojourn ps --all` lists them.", ErrorKind.USAGE)
        check_owner(origin.caller, ask.job, tasks[0].uid, tasks[0].user)
        return await self._post.notify(
            tasks, aimed(ask.request, self._registry.job(ask.job), ask.only), whole_job=not ask.only
        )

    async def _claim(self, _: Origin, ask: reports.RestoreClaim) -> None:
        self._registry.claim(ask)
        self._store.save_claims(self._registry.claims.values())
        self._post.forget(self._registry.tasks[ask.task].job)
        log.info("Restoring %s on %s.", ask.task, ask.destination)

    async def _choose(self, origin: Origin, ask: commands.ChooseHost) -> str:
        now, (task,) = time.monotonic(), await self._listings.find(origin, commands.Find(ask.task))
        destination = await self._vetting.best_host(
            user_of(task), lambda: explain.best_destination(self._deeds.snapshot(), self._registry.view(task, now))
        )
        if destination is None:
            problem = f"{task.task} has nowhere to go: no host but {task.host} is up."
            raise SojournError(f"{problem} See `sojourn hosts`.", ErrorKind.REFUSED)
        log.info("%s is the best host for %s, which %s wants moved.", destination, task.task, origin.caller.name)
        return destination

    async def _allot(self, origin: Origin, ask: commands.Allocate) -> commands.Allocation:
        spec = self._naming.allot(ask.user, ask.arguments)
        stray = policy.Task(spec.task, origin.member.host, policy.NEW_TASK_LOAD, 0.0, 0, uid=ask.user.uid)

        def best() -> str | None:
            off = self._registry.turned_away.get(ask.user.uid, frozenset())
            return explain.best_destination(self._deeds.snapshot(), replace(stray, barred=off, refused=off))

        return commands.Allocation(spec, await self._vetting.best_host(ask.user, best) if ask.arguments else None)

    async def _place(self, origin: Origin, ask: commands.PlaceRestores) -> list[str]:
        """For a restore by hand. With no room anywhere it still names hosts, whose refusals say what is wrong."""
        tasks = [task for one, _ in ask.tasks if (task := self._registry.tasks.get(one))]

        def best() -> list[str]:
            off = self._registry.turned_away.get(tasks[0].uid, frozenset())
            request = replace(self._queue.request(tasks, None), restores=False, barred=off)
            plan = policy.plan(replace(self._deeds.snapshot(), requests=(request,), automatic=False))
            return [decision.host for decision in plan.starts.get(request.id, [])]

        hosts = await self._vetting.best_hosts(user_of(tasks[0]), best) if tasks else []
        return hosts if len(hosts) == len(ask.tasks) else [origin.member.host] * len(ask.tasks)

    async def _vacate(self, origin: Origin, ask: commands.Vacate) -> bool:
        tasks = await self._listings.own(origin, ask.reference)
        any_was = self._queue.vacate([task for task in tasks if not task.ended], undo=ask.undo)
        if any_was or not ask.undo:
            log.info("%s has %s %s.", origin.caller.name, "let back" if ask.undo else "vacated", tasks[0].job)
        if ask.undo and any_was and all(task.is_inactive for task in tasks):  # or it would begin suspended, as it was
            self._post.forget(tasks[0].job)
        return any_was

    async def _explain(self, origin: Origin, ask: commands.Explain) -> commands.Explanation:
        if ask.subject in self._wire.members.hosts():
            return self._why.of_host(ask.subject)
        tasks = await self._listings.own(origin, ask.subject)
        task = next((task for task in tasks if task.task in self._deeds.plan.ousted or task.in_queue), None)
        task = task or next((task for task in tasks if not task.ended), tasks[0])
        return self._why.of_task(self._registry.tasks[task.task])
