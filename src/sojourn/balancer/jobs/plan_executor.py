"""Carries out a plan's decisions for tasks that have already run: moves, evictions and restores."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from sojourn import policy
from sojourn.background import spawn
from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.state.registry import ORDER_SECONDS, Registry
from sojourn.config.reloader import Reloader
from sojourn.errors import ErrorKind, SojournError
from sojourn.feeds.event_log import EventLog
from sojourn.messages import commands, orders
from sojourn.model import limits
from sojourn.model.moves import MoveOutcome
from sojourn.model.selectors import aimed
from sojourn.model.signals import SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo
from sojourn.rpc import envelope
from sojourn.rpc.zmq_transport import Transport

log = logging.getLogger(__name__)
R = TypeVar("R")
_OPERATION_SECONDS = 3 * limits.POLL_SECONDS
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
    ) -> None:
        self._registry, self._queue, self._transport, self._outbox = registry, queue, transport, outbox
        self._events, self._reloader, self._term = events, reloader, events.term
        self._preempting: set[str] = set()
        self._arriving: dict[str, policy.Task] = {}  # tasks that are being restored from checkpoints
        # The plan of the last round.
        self.plan = policy.Plan()
        self._logged: dict[tuple[str, str, str], float] = {}
        self.setbacks: dict[str, str] = {}  # why the last restore failed, for each task that is still preempted

    @property
    def is_dry_run(self) -> bool:
        return self._reloader.config.balance.dry_run

    def snapshot(self) -> policy.Snapshot:
        """Return the policy's input: the registry's snapshot, the queue, and orders that are not yet reported."""
        snapshot, vacated = self._registry.snapshot(time.monotonic()), self._queue.vacated
        cancelled, held = self._outbox.awaiting(SignalAction.CANCEL), self._outbox.awaiting(SignalAction.YIELD)
        leaving = cancelled | self._preempting
        changed = leaving | held | vacated.keys()

        def amended(task: policy.Task) -> policy.Task:
            kept_off = vacated.get(task.id, frozenset())
            task = replace(task, leaving=task.leaving or task.id in leaving, held=task.held or task.id in held)
            task = replace(task, barred=task.barred | kept_off, refused=task.refused | kept_off)
            return replace(task, unwelcome=task.host in kept_off)

        tasks = [amended(task) if task.id in changed else task for task in snapshot.tasks]
        known = self._registry.tasks
        tasks += [task for task in self._arriving.values() if task.id in known and known[task.id].is_inactive]
        balance = self._reloader.config.balance
        snapshot = replace(snapshot, moves_per_host=balance.moves_per_host, moves_per_link=balance.moves_per_link)
        requests = tuple(self._queue.requests(cancelled))
        return replace(snapshot, tasks=tuple(tasks), requests=requests, automatic=balance.automatic)

    def carry_out(self, plan: policy.Plan) -> None:
        now = time.monotonic()
        self._registry.ousted(plan.ousted, now)
        self.plan = plan
        self._logged = {key: when for key, when in self._logged.items() if now - when < _REPEAT_SECONDS}
        self.setbacks = {one: why for one, why in self.setbacks.items() if one in self._registry.waiting}
        actions: dict[str, tuple[Callable[[TaskInfo, policy.Decision], None], list[policy.Decision]]] = {
            "signal": (self._signal, plan.signals),
            "move": (self._move, plan.moves),
            "checkpoint": (self._preempt, plan.checkpoints),
            "suspend": (self._suspend, plan.suspensions),
        }
        for kind, (act, decisions) in actions.items():
            for decision in decisions:
                if (task := self._registry.tasks[decision.task]).is_inactive:  # The task's restore is under way.
                    continue
                if not self.is_dry_run:
                    act(task, decision)
                elif (key := (kind, task.task, decision.host)) not in self._logged:
                    self._logged[key] = now
                    log.info("Dry run, so not done: %s", decision.sentence)
                    self._events.decide(kind, decision, dry_run=True)

    def announce(self, kind: str, decision: policy.Decision) -> None:
        """Write the decision to the log and to the feeds."""
        log.info("%s", decision.sentence)
        self._events.decide(kind, decision)

    def restore(self, request: policy.Request, decisions: Sequence[policy.Decision]) -> None:
        for task, decision in zip(request.newcomers, decisions, strict=True):
            self.announce("restore", decision)
            view = policy.Task(task.id, decision.host, task.load, 0.0, 0, movable=False, uid=request.uid)
            self._arriving[task.id] = replace(view, groups=request.groups, claim_bytes=task.claim_bytes)
            self._queue.busy.add(task.id)
        spawn(self._order_restore(request.id, {decision.task: decision.host for decision in decisions}))

    def _move(self, task: TaskInfo, decision: policy.Decision) -> None:
        self.announce("move", decision)
        self._registry.ordered(task.task, decision.host, time.monotonic())
        spawn(self._order_move(task, decision))

    async def _order_move(self, task: TaskInfo, decision: policy.Decision) -> None:
        order = orders.MoveTask(self._term, task.epoch, task.task, decision.host, decision.sentence)
        order = replace(order, must_leave=task.task in self.plan.ousted)
        try:
            await self._transport.ask_migrator(task.host, order, ORDER_SECONDS - 1)
        except SojournError as error:
            # The task is busy for a moment, which says nothing about whether it can move.
            if error.kind is ErrorKind.ELSEWHERE:
                await asyncio.sleep(1)
                self._registry.unordered(task.task)
                return
            log.warning("The order to move %s failed. %s", task.task, error)
            self._registry.failed(task.task, decision.host, time.monotonic())

    def _suspend(self, task: TaskInfo, decision: policy.Decision) -> None:
        self.announce("suspend", decision)
        self._outbox.send([task.task], SignalRequest(secrets.randbits(63), SignalAction.YIELD))

    def _signal(self, task: TaskInfo, decision: policy.Decision) -> None:
        if task.task not in self._outbox.awaiting(SignalAction.CANCEL):
            self.announce("signal", decision)
            unit = self._registry.unit(task)
            cancel = SignalRequest(secrets.randbits(63), SignalAction.CANCEL, preemption_reason=decision.sentence)
            self._outbox.send([one.task for one in unit if not one.is_inactive], aimed(cancel, unit, ()))

    def _preempt(self, task: TaskInfo, decision: policy.Decision) -> None:
        unit = [one for one in self._registry.unit(task) if not one.is_inactive]
        if task.task not in self._preempting:
            self.announce("checkpoint", decision)
            self._preempting.update(one.task for one in unit)
            spawn(self._order_preemption(task, [one.task for one in unit], decision.sentence))

    async def _order_preemption(self, task: TaskInfo, unit: list[str], why: str) -> None:
        try:
            await self._operate(task.host, lambda token: orders.Preempt(self._term, token, task.task, task.epoch, why))
        except SojournError as error:
            log.warning("%s", error)
            for one in unit if error.kind is not ErrorKind.ELSEWHERE else ():
                self._registry.unsaved(one, time.monotonic())
        finally:
            self._preempting.difference_update(unit)

    async def _order_restore(self, request: str, hosts: dict[str, str]) -> None:
        first = self._registry.tasks[request]
        reference = first.job if len(self._registry.unit(first)) > 1 else request
        try:
            moves = await self._operate(
                hosts[request], lambda token: orders.RestorePreempted(self._term, token, reference, hosts)
            )
            failures = {one.destination: one.sentence for one in moves or () if one.outcome is not MoveOutcome.MOVED}
        except SojournError as error:
            failures = {hosts[request]: f"{request} was not restored on {hosts[request]}. {error}"}
        finally:
            self._queue.busy.difference_update(hosts)
            for task in hosts:
                del self._arriving[task]
        for host, sentence in failures.items():
            log.warning("%s", sentence)
            self._queue.bars[request].add(host, time.monotonic())
            self.setbacks |= dict.fromkeys(hosts, sentence)

    async def _operate(self, host: str, make_order: Callable[[commands.OperationToken], envelope.Call[R]]) -> R:
        """Start a long operation on the host, and poll with the same token until it has a result."""
        token = commands.OperationToken(secrets.randbits(63))
        while not (answer := await self._transport.ask_migrator(host, make_order(token), _OPERATION_SECONDS)):
            token = replace(token, again=True)
        return answer
