"""Carries out a plan's decisions for tasks that have already run: moves, evictions and restores."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from sojourn import policy
from sojourn.background import spawn
from sojourn.balancer.hosts import long_orders
from sojourn.balancer.jobs.batch_starter import BatchStarter
from sojourn.balancer.jobs.pauses import Pauses
from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.state.registry import ORDER_SECONDS, Registry
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.feeds.event_log import EventLog
from sojourn.messages import orders
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.moves import MoveOutcome
from sojourn.model.selectors import with_launcher_flag
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo
from sojourn.rpc.zmq_transport import Transport

log = logging.getLogger(__name__)
_REPEAT_SECONDS = 60.0  # a dry run does not log the same decision again for this long


class PlanExecutor:
    """Sends the orders that a plan calls for, and includes the orders under way in the next snapshot."""

    def __init__(
        self,
        registry: Registry,
        queue: Queue,
        transport: Transport,
        outbox: SignalOutbox,
        events: EventLog,
        reloader: Reloader,
        batch: BatchStarter,
    ) -> None:
        self._batch, self.pauses = batch, Pauses(registry, outbox)
        self._registry, self._queue, self._transport, self._outbox = registry, queue, transport, outbox
        self._events, self._reloader, self._term = events, reloader, events.term
        self._preempting: set[str] = set()
        self._arriving: dict[str, policy.TaskView] = {}  # tasks that are being restored from checkpoints
        # The plan of the last round.
        self.plan = policy.Plan()
        self._logged: dict[tuple[str, str, str], float] = {}
        self.restore_errors: dict[str, str] = {}  # why the last restore failed, for each task that is still preempted

    @property
    def is_dry_run(self) -> bool:
        return self._reloader.config.balance.dry_run

    def snapshot(self) -> policy.PoolSnapshot:
        """Return the policy's input: the registry's snapshot, the queue, and orders that are not yet reported."""
        snapshot, vacated = self._registry.snapshot(time.monotonic()), self._queue.vacated
        cancelled, held = self._outbox.awaiting(SignalAction.CANCEL), self._outbox.awaiting(SignalAction.YIELD)
        leaving = cancelled | self._preempting
        changed = leaving | held | vacated.keys()

        def amended(task: policy.TaskView) -> policy.TaskView:
            kept_off = vacated.get(task.id, frozenset())
            task = replace(task, leaving=task.leaving or task.id in leaving, held=task.held or task.id in held)
            task = replace(task, avoided_hosts=task.avoided_hosts | kept_off, refused_by=task.refused_by | kept_off)
            return replace(task, vacated=task.host in kept_off)

        tasks = [amended(task) if task.id in changed else task for task in snapshot.tasks]
        known = self._registry.tasks
        tasks += [task for task in self._arriving.values() if task.id in known and known[task.id].is_inactive]
        balance = self._reloader.config.balance
        if balance.moves_per_host or balance.moves_per_link:  # A site's own limits hold for every move.
            snapshot = replace(snapshot, moves_per_host=balance.moves_per_host or snapshot.moves_per_host)
            snapshot = replace(snapshot, moves_per_link=balance.moves_per_link or snapshot.moves_per_link)
            snapshot = replace(snapshot, small_eviction_factor=1)
        requests = tuple(self._queue.requests(cancelled))
        snapshot = replace(snapshot, tasks=tuple(tasks), requests=requests, automatic=balance.automatic)
        snapshot = replace(snapshot, promised=self.plan.promised, long_turns=self.plan.long_turns)
        return self._batch.add_to(replace(snapshot, dry_run=balance.dry_run))

    def carry_out(self, plan: policy.Plan) -> None:
        now = time.monotonic()
        self._registry.record_evictions(plan.evictions, now)
        self.plan = plan
        self._logged = {key: when for key, when in self._logged.items() if now - when < _REPEAT_SECONDS}
        self.restore_errors = {one: why for one, why in self.restore_errors.items() if one in self._registry.waiting}
        actions: dict[str, tuple[Callable[[TaskInfo, policy.PlanDecision], None], list[policy.PlanDecision]]] = {
            "signal": (self._signal, plan.signals),
            "move": (self._move, plan.moves),
            "checkpoint": (self._preempt, plan.checkpoints),
            "suspend": (self._suspend, plan.suspensions),
            "pause": (self._pause, plan.pauses),
            "unpause": (self._unpause, plan.unpauses),
        }
        for kind, (act, decisions) in actions.items():
            for decision in decisions:
                if (task := self._registry.tasks[decision.task]).is_inactive:  # The task's restore is under way.
                    continue
                if not self.is_dry_run or kind == "unpause":
                    act(task, decision)
                elif (key := (kind, task.task, decision.host)) not in self._logged:
                    self._logged[key] = now
                    log.info("Dry run, so not done: %s", decision.sentence)
                    self._events.record_decision(kind, decision, dry_run=True)

    def announce(self, kind: str, decision: policy.PlanDecision) -> None:
        """Write the decision to the log and to the feeds."""
        log.info("%s", decision.sentence)
        self._events.record_decision(kind, decision)

    def announce_failure(self, task: str, error: SojournError | None = None) -> None:
        """Tell the feeds that the last start or restore of the task has failed."""
        self._events.decisions_log.record_failure(task, error)

    def restore(self, request: policy.StartRequest, decisions: Sequence[policy.PlanDecision]) -> None:
        for task, decision in zip(request.tasks, decisions, strict=True):
            self.announce("restore", decision)
            view = policy.TaskView(task.id, decision.host, task.load, 0.0, 0, movable=False, uid=request.uid)
            if identity := self._registry.tasks[task.id].batch_identity:
                view = replace(view, batch_job=request.batch_job, batch_order=request.batch_order, cores=identity.cores)
                view = replace(view, run_seconds=request.run_seconds, since_change_seconds=0.0)
            self._arriving[task.id] = replace(view, groups=request.groups, requested_bytes=task.requested_bytes)
            self._queue.busy.add(task.id)
        spawn(self._order_restore(request.id, {decision.task: decision.host for decision in decisions}))

    def _move(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        self.announce("move", decision)
        self._registry.record_order(task.task, decision.host, time.monotonic())
        spawn(self._order_move(task, decision))

    async def _order_move(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        order = orders.MoveTask(self._term, task.epoch, task.task, decision.host, decision.sentence)
        order = replace(order, must_leave=task.task in self.plan.evictions)
        if task.task in self.plan.for_balance:
            order = replace(order, max_freeze_seconds=float(self._reloader.config.balance.max_freeze))
        try:
            await self._transport.ask_migrator(task.host, order, ORDER_SECONDS - 1)
        except SojournError as error:
            # The task is busy for a moment, which says nothing about whether it can move.
            if error.kind is ErrorKind.ELSEWHERE:
                await asyncio.sleep(1)
                self._registry.clear_order(task.task)
                return
            log.warning("The order to move %s failed. %s", task.task, error)
            self._registry.record_failed_move(task.task, decision.host, time.monotonic())

    def _suspend(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        self.announce("suspend", decision)
        self._outbox.send([task.task], SignalRequest(secrets.randbits(63), SignalAction.YIELD))

    def _pause(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        self.announce("pause", decision)
        self.pauses.order(task, decision.sentence, is_paused=True)

    def _unpause(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        self.announce("unpause", decision)
        self.pauses.order(task, decision.sentence, is_paused=False)

    def _signal(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        if task.task not in self._outbox.awaiting(SignalAction.CANCEL):
            self.announce("signal", decision)
            unit = self._registry.unit(task)
            cancel = SignalRequest(secrets.randbits(63), SignalAction.CANCEL, preemption_reason=decision.sentence)
            self._outbox.send([one.task for one in unit if not one.is_inactive], with_launcher_flag(cancel, unit, ()))

    def _preempt(self, task: TaskInfo, decision: policy.PlanDecision) -> None:
        unit = [one for one in self._registry.unit(task) if not one.is_inactive]
        if task.task not in self._preempting:
            self.announce("checkpoint", decision)
            self._preempting.update(one.task for one in unit)
            spawn(self._order_preemption(task, [one.task for one in unit], decision.sentence))

    async def _order_preemption(self, task: TaskInfo, unit: list[str], why: str) -> None:
        try:
            await long_orders.carry_out(
                self._transport, task.host, lambda token: orders.Preempt(self._term, token, task.task, task.epoch, why)
            )
        except SojournError as error:
            log.warning("%s", error)
            for one in unit if error.kind is not ErrorKind.ELSEWHERE else ():
                self._registry.record_failed_checkpoint(one, time.monotonic())
        finally:
            self._preempting.difference_update(unit)

    async def _order_restore(self, request: str, hosts: dict[str, str]) -> None:
        first = self._registry.tasks[request]
        reference = first.job if len(self._registry.unit(first)) > 1 else request
        try:
            mark = None if first.undo_mark is None else newest_complete_set(self._registry.unit(first), None)[0][1].mark
            moves = await long_orders.carry_out(
                self._transport,
                hosts[request],
                lambda token: orders.RestorePreempted(self._term, token, reference, hosts, mark),
            )
            failures = {one.destination: one.sentence for one in moves or () if one.outcome is not MoveOutcome.MOVED}
        except SojournError as error:
            failures = {hosts[request]: f"{request} was not restored on {hosts[request]}. {error}"}
        finally:
            self._queue.busy.difference_update(hosts)
            for task in hosts:
                del self._arriving[task]
        for task in hosts if failures else ():
            self.announce_failure(task)
        for host, sentence in failures.items():
            log.warning("%s", sentence)
            self._queue.backoffs[request].add(host, time.monotonic())
            self.restore_errors |= dict.fromkeys(hosts, sentence)
