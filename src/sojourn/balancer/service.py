"""The balancer's main loop and request handlers: receives reports, runs the policy, and sends orders."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from sojourn import policy
from sojourn.background import spawn, wait_event
from sojourn.balancer.accounting.accounts import Accounts
from sojourn.balancer.hosts.join_service import JoinService
from sojourn.balancer.hosts.second_copies import SecondCopies
from sojourn.balancer.hosts.segments import Segments
from sojourn.balancer.hosts.silent_hosts import SilentHosts
from sojourn.balancer.hosts.user_access import UserAccessCache, user_of
from sojourn.balancer.jobs.batch_records import BatchRecords
from sojourn.balancer.jobs.batch_starter import BatchStarter
from sojourn.balancer.jobs.gang_start import GangStart
from sojourn.balancer.jobs.plan_executor import PlanExecutor
from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.restarts import Restarts
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.jobs.starter import JobStarter
from sojourn.balancer.jobs.task_specs import SpecBuilder
from sojourn.balancer.jobs.undo_logs import UndoLogs
from sojourn.balancer.queries import feed_source
from sojourn.balancer.queries.batch_service import BatchService
from sojourn.balancer.queries.listings import Listings
from sojourn.balancer.queries.why import Explainer
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.state.reported_tasks import fenced_copies, superseded
from sojourn.balancer.state.task_history import TaskHistory
from sojourn.balancer.storage.sqlite_store import Store, Unwritable
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.feeds.event_log import EventLog
from sojourn.membership.members import Role
from sojourn.messages import batch, commands, reports
from sojourn.model.hosts import HostAvailability, HostState
from sojourn.model.jobs import JobFilter
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import ReasonCode
from sojourn.model.selectors import names_whole_array
from sojourn.model.task_events import EventKind
from sojourn.model.tasks import TaskInfo
from sojourn.policy import explain, learning
from sojourn.protocol import epochs
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Origin, Transport

log = logging.getLogger(__name__)
ROUND_SECONDS = 0.5
# In a large pool, rounds are spaced out so that they use about this share of a core. Leases need one every 3 s.
_ROUND_SHARE, _LONGEST_PAUSE_SECONDS = 0.08, 1.5
# A change to the batch queue brings a round forward, but such rounds use at most this share of a core.
_EARLY_ROUND_SHARE = 0.25
PRUNE_SECONDS = 60.0


class BalancerService:
    """Connects the parts of the leading balancer, routes requests to them, and runs the planning rounds."""

    def __init__(self, reloader: Reloader, store: Store, transport: Transport) -> None:
        self._reloader, self._store, self._transport = reloader, store, transport
        tasks, claims, history = store.tasks(), store.claims(), store.moves(None)
        self._unsaved: set[str] = set()
        self._answering: set[str] = set()  # the hosts whose migrators answered in the last round
        self._states: dict[str, HostState] = {}
        # The term is at least the Unix time, so that it still rises if the store has been lost.
        self._term = store.next_term(at_least=max(int(time.time()), transport.members.term + 1))
        self._superseded = False
        timing = learning.learn(policy.MoveTiming(), history)
        registry = Registry(
            reloader.config,
            tasks,
            claims,
            timing=timing,
            began_at=time.monotonic(),
            term=self._term,
            history=TaskHistory(store.events()),
        )
        self._saved_cpu_seconds = {task.task: task.cpu_seconds for task in tasks}
        self._registry = registry
        self._wake = asyncio.Event()
        self._records, self._accounts = BatchRecords(store, self._wake), Accounts(registry, store, reloader)
        registry.homes.batch_queue = self._records.queue
        self.events = EventLog(self._term, history)
        self._segments = Segments(registry, transport, self._term)
        self._outbox = outbox = SignalOutbox(registry, store, transport, self._term)
        self._specs = SpecBuilder(registry, self._segments, reloader, self._is_on_record)
        self._queue = Queue(registry, store)
        self._gang = GangStart(registry, store, transport, outbox, self._segments)
        self._access = UserAccessCache(registry, transport)
        self._undo = UndoLogs(registry, store, transport, self._term)
        needed = self._specs, self._queue, outbox, self._undo
        self._batch_starter = starter = BatchStarter(registry, self._records, self._accounts, reloader, needed)
        self._executor = PlanExecutor(registry, self._queue, transport, outbox, self.events, reloader, starter)
        batch_parts = self._records, self._accounts, self._specs, self._queue, outbox, starter, self._executor
        self._batch = BatchService(registry, store, transport.members, reloader, batch_parts)
        self._listings = Listings(registry, store, transport.members, reloader, self._term, self._batch.finder)
        self._copies = SecondCopies(registry, store, transport, reloader, self._term)
        parts = self._specs, self._queue, self._gang, self._access, self._undo
        self._starter = JobStarter(registry, store, transport, outbox, parts, self._executor, self._wake)
        self._why = Explainer(registry, self._queue, self._executor, store)
        self._silent_hosts = SilentHosts(registry, store, transport, self._term)
        self.joins = JoinService(registry, store, transport, self._silent_hosts, reloader)
        self._restarts = Restarts(registry, store, self._queue, outbox, self._undo)
        readers = feed_source.QueueReaders(
            self._batch.finder.rows.all_waiting,
            lambda since: self._accounts.usage_rows("user", since),
            lambda: self._executor.plan,
        )
        self._feeds = feed_source.FeedSource(self.events, registry, store, transport.members, reloader, readers)

    def _is_on_record(self, job: str) -> bool:
        return job in self._records.queue.jobs or not self._accounts.ended_jobs(JobFilter((job,)), 1, None).unknown

    def routers(self) -> dict[Role, envelope.Router[Origin]]:
        monitors, migrators = envelope.Router[Origin](), envelope.Router[Origin]()
        monitors.add(reports.ReportSample, self._on_sample)
        migrators.add(reports.Heartbeat, self._on_heartbeat)
        for ping in (commands.Ping, commands.ConfirmHomes, batch.ConfirmBatch):
            migrators.add(ping, lambda *_: asyncio.sleep(0))
        migrators.add(commands.Submit, self._starter.submit)
        migrators.add(commands.BeginStaged, self._starter.begin)
        migrators.add(commands.AwaitStart, self._await_start)
        migrators.add(commands.Allocate, self._allocate)
        migrators.add(commands.Explain, self._explain)
        self._batch.add_routes(migrators)
        migrators.add(commands.PlaceRestores, self._place_restores)
        migrators.add(reports.RestoreClaim, self._claim)
        migrators.add(reports.FindObsoleteCheckpoints, self._listings.obsolete)
        migrators.add(reports.ChooseCopyHosts, self._copies.choose_hosts)
        migrators.add(reports.ReportDamage, self._copies.on_damage)
        migrators.add(commands.RegisterUndoFolder, self._undo.register)
        migrators.add(commands.UndoJob, self._undo.on_request)
        migrators.add(commands.ListEvents, self._listings.events)
        migrators.add(commands.ListTasks, self._listings.tasks)
        migrators.add(commands.ListHosts, self._listings.hosts)
        migrators.add(commands.ListMoves, self._listings.moves)
        migrators.add(commands.Find, self._listings.find)
        migrators.add(commands.ChooseHost, self._choose_host)
        migrators.add(commands.GetStatus, self._listings.status)
        migrators.add(commands.Forget, self._silent_hosts.forget)
        migrators.add(commands.CreateToken, self.joins.create_token)
        migrators.add(commands.RevokeTokens, self.joins.revoke_tokens)
        migrators.add(commands.ReadFeed, lambda _, request: feed_source.read(self.events, request))
        migrators.add(commands.ReadLoads, lambda _, request: feed_source.loads(self.events, request))
        return {Role.MONITOR: monitors, Role.MIGRATOR: migrators}

    async def run(self) -> str:
        """Run planning rounds until a host reports a later term, and return a sentence that says so.

        A host can know of a later term if, for example, an earlier balancer's clock was wrong.
        """
        log.info("Balancing in term %d, with %d live tasks on record.", self._term, len(self._registry.live_tasks()))
        spawn(self._feeds.run())
        pruned_at, cost_seconds = time.monotonic(), 0.0
        while not self._superseded:
            pause = min(max(ROUND_SECONDS, cost_seconds / _ROUND_SHARE), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(least := min(pause, cost_seconds / _EARLY_ROUND_SHARE))
            await wait_event(self._wake, pause - least)
            began = time.thread_time()
            self._transport.set_batching(self._transport.members.is_large_pool())
            self.round()
            cost_seconds = time.thread_time() - began
            if time.monotonic() - pruned_at > PRUNE_SECONDS:
                pruned_at = time.monotonic()
                self.prune(time.time() - self._reloader.config.jobs.keep_time)
                self._note_cpu_times()
                gc.collect()  # The collector seldom runs by itself, because `main.serve` raises its threshold.
        return f"A host knows of term {self._transport.members.term}, and this balancer has term {self._term}."

    def round(self) -> None:
        if self._reloader.refresh():
            self._registry.config = self._reloader.config
        try:
            self._plan_and_act()
        except SojournError as error:  # The store cannot be written. The next round plans the rest again.
            log.error("%s", error)
        except Exception:
            log.exception("A round met a bug.")
        self._wake.clear()
        self._outbox.round()
        self._queue.save_vacated()
        self._segments.refresh()
        self._access.round()

    def _plan_and_act(self) -> None:
        self._log_host_changes()
        self._silent_hosts.round()
        self._restarts.round(self._silent_hosts.forgotten_hosts())
        self._records.round()
        with suppress(Unwritable):  # The moves and evictions below need no store.
            self._batch.endings.settle()
            self._batch.endings.cancel_hopeless()
        self._executor.pauses.round()
        snapshot = self._executor.snapshot()
        plan = policy.plan(snapshot)
        for request_id in sorted(plan.reservations.keys() - self._queue.reservations.keys()):
            log.info("%s belongs to a priority group. %s", request_id, plan.waiting[request_id])
        self._queue.reservations = {request: reservation.hosts for request, reservation in plan.reservations.items()}
        self._queue.unsatisfiable = plan.unsatisfiable
        self._executor.carry_out(plan)
        for request in snapshot.requests:
            if request.id in plan.starts and request.is_restore:
                self._executor.restore(request, plan.starts[request.id])
            elif request.id in plan.starts and request.id in self._registry.waiting:
                self._starter.start_queued(plan.starts[request.id])
            elif request.id in plan.starts and (claimed := self._batch_starter.claim(request, plan.starts[request.id])):
                for decision in plan.starts[request.id]:
                    self._executor.announce("start", decision)
                self._starter.start_claimed(*claimed)
        self._starter.round()
        self._undo.round()
        self._copies.round()
        self._save()
        self._accounts.round(time.monotonic())
        self._drop(self._batch.endings.surplus(self._has_no_old_copy))

    def _save(self, moves: Sequence[MoveInfo] = ()) -> None:
        known, history = self._registry.tasks, self._registry.history
        tasks = [known[task] for task in self._unsaved if task in known]
        self._store.save(tasks, moves, history.take_changed(time.time()))
        self._unsaved.clear()
        history.saved()

    def _note_cpu_times(self) -> None:
        """Have a task stored whenever its CPU time has grown by a hundredth, so that the time outlasts a power cut."""
        saved = {task.task: self._saved_cpu_seconds.get(task.task, 0.0) for task in self._registry.live_tasks()}
        for task in self._registry.live_tasks():
            if task.cpu_seconds > max(1.01 * saved[task.task], saved[task.task] + PRUNE_SECONDS / 4):
                saved[task.task] = task.cpu_seconds
                self._unsaved.add(task.task)
        self._saved_cpu_seconds = saved

    def _log_host_changes(self) -> None:
        """Log each host whose state has changed since the last round, and note a silence among its tasks' events."""
        registry, now = self._registry, time.monotonic()
        answering, self._answering = self._answering, set()
        for host in self._transport.members.hosts():
            if registry.answers(host, now):
                self._answering.add(host)
            elif host in answering:
                for task in registry.tasks_on(host):
                    registry.history.add(task.task, EventKind.HOST_SILENT, f"Its host {host} fell silent.")
            availability = registry.availability(host) or HostAvailability()
            state = availability.state if registry.is_up(host, now) else HostState.UNKNOWN
            if state is self._states.get(host, HostState.UNKNOWN):
                continue
            self._states[host] = state
            if state is HostState.UNKNOWN:
                silent = "monitor" if registry.answers(host, now) else "migrator"
                log.warning("%s is unknown: its %s has fallen silent. Its tasks are left alone.", host, silent)
            else:
                log.info("%s", f"{host} is {state}. {availability.cause or ''}".strip())

    def prune(self, before: float) -> None:
        """Drop the jobs that ended before a Unix time, unless a silent host may still have a copy."""
        tasks = self._registry.tasks.values()
        kept = {task.job for task in tasks if not task.ended or (task.ended_at or 0) >= before}
        kept |= self._silent_hosts.jobs_with_old_copies()
        kept |= self._registry.index.changed_jobs.keys()  # Their ends may not be on record yet.
        old = [task.task for task in tasks if task.job not in kept]
        try:
            self._drop(old)
            self._specs.retire({task.partition(".")[0] for task in old})
            self._records.prune(before)
        except SojournError as error:
            log.error("%s", error)

    def _drop(self, tasks: list[str]) -> None:
        self._store.forget(tasks)
        for task in tasks:
            self._registry.drop(task)
            self._outbox.forget(task.partition(".")[0])

    def _has_no_old_copy(self, task: TaskInfo) -> bool:
        """Return whether no host can come back with an earlier copy of an ended task, which would then be believed."""
        if task.epoch >= epochs.STRIDE or task.task in self._registry.claims:
            return False
        return task.epoch <= 1 or self._answering.issuperset(self._transport.members.hosts())

    async def _on_sample(self, origin: Origin, request: reports.ReportSample) -> None:
        self._registry.observe(origin.member.host, request.sample, time.monotonic())

    async def _on_heartbeat(self, origin: Origin, heartbeat: reports.Heartbeat) -> reports.HeartbeatReply:
        host, now = origin.member.host, time.monotonic()
        if heartbeat.term > self._term:
            self._transport.members.learn_term(heartbeat.term)
            self._superseded = True
            raise SojournError("A host knows of a balancer with a later term.", ErrorKind.STANDBY)
        changed = self._registry.report(host, heartbeat, now, time.time())
        self._unsaved |= {task.task for task in changed}
        self._segments.record_forwarders(host, heartbeat.forwarders)
        for task in (task for task in changed if task.ended):
            # Only a task whose signal queue already holds a cancel can be too full for this one.
            with suppress(SojournError):
                self._end_dependants(task)
        if any(
            task.batch_identity or task.job in self._records.queue.dependants for task in changed if task.is_inactive
        ):
            self._wake.set()  # The next job need not wait for the next round.
        moves = [move for move in heartbeat.moves if move.source == host]
        for stayed in [move for move in moves if move.pid is not None and move.outcome is not MoveOutcome.MOVED]:
            moves.remove(stayed)  # This plain process stayed where it was, so it never became a task.
            self._gang.forget([stayed.task])
        self._save(moves)
        if moves and self._executor.plan.evictions:
            self._wake.set()  # Nor need the next task that must leave a host.
        if self._registry.claims.settle(host, heartbeat, time.monotonic()):
            self._store.save_claims(self._registry.claims.values())
        for move in moves:
            log.info("%s", move.sentence)
            self.events.record_move(move)
            self._access.record_move(move)
            self._restarts.record_move(move)
        if moves:
            under_way = sum(task.destination is not None for task in heartbeat.tasks)
            self._registry.timing = learning.learn(self._registry.timing, moves, under_way)
        rules = self._reloader.config.host_settings(host)
        names, due_seconds = self._segments.updates_for(heartbeat), self._executor.plan.signals_due.get(host)
        silent_hosts, (void, stale) = self._silent_hosts, fenced_copies(self._registry.tasks, heartbeat)
        return reports.HeartbeatReply(
            term=self._term,
            superseded=superseded(self._registry.tasks, heartbeat),
            names=names,
            settings=rules,
            signal_in_seconds=due_seconds,
            roster=None if heartbeat.roster_version == silent_hosts.roster_version else silent_hosts.roster,
            roster_version=silent_hosts.roster_version,
            leases=silent_hosts.leases.grant(heartbeat.leases, time.monotonic()),
            void=void,
            stale=stale,
            answered_at=now,
            dependants=self._registry.homes.dependants(host),
            accepts_incomplete=True,
        )

    def _end_dependants(self, ended: TaskInfo) -> None:
        """Cancel the ranks of a leader that has ended, and the rest of a batch in which one task never began."""
        never_began = any(reason.code == ReasonCode.NEVER_BEGAN for reason in ended.reasons)
        live = [task for task in self._registry.job(ended.job) if not (task.is_inactive or task.leaving)]
        if ranks := [task.task for task in live if task.leader == ended.task]:
            self._outbox.cancel(ranks, signal.SIGTERM)
        if siblings := [task.task for task in live if never_began and task.batch_of == ended.batch_of]:
            self._outbox.cancel(siblings, signal.SIGKILL)

    async def _await_start(self, origin: Origin, request: commands.AwaitStart) -> bool:
        element = self._records.queue.element(request.task.partition(".")[0])
        return not (element and element[1] in element[0].waiting) and await self._starter.await_start(origin, request)

    async def _claim(self, _: Origin, claim: reports.RestoreClaim) -> None:
        self._undo.check_restore(claim.task.partition(".")[0], claim.mark)
        self._registry.claims.grant(claim, self._silent_hosts.forgotten_hosts())
        self._store.save_claims(self._registry.claims.values())
        self._outbox.forget(self._registry.tasks[claim.task].job)
        log.info("Restoring %s on %s.", claim.task, claim.destination)

    async def _choose_host(self, origin: Origin, request: commands.ChooseHost) -> str:
        now, (task,) = time.monotonic(), await self._listings.find(origin, commands.Find(request.task))
        destination = await self._access.best_host(
            user_of(task), lambda: explain.best_destination(self._executor.snapshot(), self._registry.view(task, now))
        )
        if destination is None:
            others = (host for host in self._transport.members.hosts() if host != task.host)
            cause = f"no host but {task.host} is up"
            if any(self._registry.is_up(host, now) for host in others):
                cause = f"no other host that is up can mount the files of its home, {task.home}"
            problem = f"{task.task} has nowhere to go: {cause}."
            raise SojournError(f"{problem} See `sojourn hosts`.", ErrorKind.REFUSED)
        log.info("%s is the best host for %s, which %s wants moved.", destination, task.task, origin.caller.name)
        return destination

    async def _allocate(self, origin: Origin, request: commands.Allocate) -> commands.Allocation:
        host = origin.member.host
        spec = self._specs.allocate(replace(request.user, submit_host=host), request.arguments)
        process = policy.TaskView(spec.task, host, policy.NEW_TASK_LOAD, 0.0, 0, uid=request.user.uid)

        def best() -> str | None:
            denied = self._registry.hosts_denying(spec.user)
            home = host if self._registry.homes.knows_homes(host) else None
            view = replace(process, avoided_hosts=denied, refused_by=denied, home=home)
            return explain.best_destination(self._executor.snapshot(), view)

        destination = await self._access.best_host(spec.user, best) if request.arguments else None
        return commands.Allocation(spec, destination)

    async def _place_restores(self, origin: Origin, request: commands.PlaceRestores) -> list[str]:
        """Choose hosts for a manual restore.

        If no host has room, the caller's host is returned, so that its refusal tells the user what is wrong.
        """
        tasks = [task for one, _ in request.tasks if (task := self._registry.tasks.get(one))]

        def best() -> list[str]:
            denied = self._registry.hosts_denying(tasks[0])
            restore = replace(self._queue.request(tasks, None), is_restore=False, avoided_hosts=denied)
            plan = policy.plan(replace(self._executor.snapshot(), requests=(restore,), automatic=False))
            return [decision.host for decision in plan.starts.get(restore.id, [])]

        hosts = await self._access.best_hosts(user_of(tasks[0]), best) if tasks else []
        return hosts if len(hosts) == len(request.tasks) else [origin.member.host] * len(request.tasks)

    async def _explain(self, origin: Origin, request: commands.Explain) -> commands.Explanation:
        if request.subject in self._transport.members.hosts():
            return self._why.of_host(request.subject)
        tasks = await self._listings.find_own(origin, request.subject)
        element = self._records.queue.element(tasks[0].job)
        if element and element[0].waiting and names_whole_array(request.subject, tasks):
            tasks = self._batch.finder.rows.placeholders(element[0], element[0].waiting.first)
        task = next((task for task in tasks if task.task in self._executor.plan.evictions or task.in_queue), None)
        task = task or next((task for task in tasks if not task.ended), tasks[0])
        return self._why.of_task(task if task.in_queue else self._registry.tasks.get(task.task, task))
