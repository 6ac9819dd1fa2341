"""Carries out what a plan has decided for tasks that have already run: moves, evictions and restores."""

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
_ERRAND_SECONDS = 3 * limits.POLL_SECONDS
_REPEAT_SECONDS = 60.0  # that a dry run keeps from saying the same again


class PlanExecutor:
    def __init__(
        self,
        registry: Registry,
        queue: Queue,
        wire: Transport,
        post: SignalOutbox,
        gazette: EventLog,
        reloader: Reloader,
    ) -> None:
        self._registry, self._queue, self._wire, self._post = registry, queue, wire, post
        self._gazette, self._reloader, self._term = gazette, reloader, gazette.term
        self._displacing: set[str] = set()
        self._arriving: dict[str, policy.Task] = {}  # from checkpoints
        self.plan = policy.Plan()
        self._said: dict[tuple[str, str, str], float] = {}
        self.setbacks: dict[str, str] = {}  # of the last restore of a task that is still displaced

    @property
    def is_dry_run(self) -> bool:
        return self._reloader.config.balance.dry_run

    def snapshot(self) -> policy.Snapshot:
        """The registry's, with what has been ordered and has not been reported yet."""
        snapshot, vacated = self._registry.snapshot(time.monotonic()), self._queue.vacated
        cancelled, held = self._post.awaiting(SignalAction.CANCEL), self._post.awaiting(SignalAction.YIELD)
        leaving = cancelled | self._displacing
        changed = leaving | held | vacated.keys()

        def amended(task: policy.Task) -> policy.Task:
            off = vacated.get(task.id, frozenset())
            task = replace(task, leaving=task.leaving or task.id in leaving, held=task.held or task.id in held)
            return replace(task, unwelcome=task.host in off, barred=task.barred | off, refused=task.refused | off)

        tasks = [amended(task) if task.id in changed else task for task in snapshot.tasks]
        known = self._registry.tasks
        tasks += [task for task in self._arriving.values() if task.id in known and known[task.id].is_inactive]
        requests, balance = tuple(self._queue.requests(cancelled)), self._reloader.config.balance
        move_limits = balance.moves_per_host, balance.moves_per_link
        return policy.Snapshot(snapshot.hosts, tuple(tasks), requests, balance.automatic, snapshot.prices, *move_limits)

    def carry_out(self, plan: policy.Plan) -> None:
        now = time.monotonic()
        self._registry.ousted(plan.ousted, now)
        self.plan = plan
        self._said = {key: when for key, when in self._said.items() if now - when < _REPEAT_SECONDS}
        self.setbacks = {task: text for task, text in self.setbacks.items() if task in self._registry.waiting}
        deeds: dict[str, tuple[Callable[[TaskInfo, policy.Decision], None], list[policy.Decision]]] = {
            "signal": (self._signal, plan.signals),
            "move": (self._move, plan.moves),
            "checkpoint": (self._displace, plan.checkpoints),
            "suspend": (self._suspend, plan.suspensions),
        }
        for kind, (act, decisions) in deeds.items():
            for decision in decisions:
                if (task := self._registry.tasks[decision.task]).is_inactive:  # its restore is under way
                    continue
                if not self.is_dry_run:
                    act(task, decision)
                elif (key := (kind, task.task, decision.host)) not in self._said:
                    self._said[key] = now
                    log.info("Dry run, so not done: %s", decision.sentence)
                    self._gazette.decide(kind, decision, dry_run=True)

    def announce(self, kind: str, decision: policy.Decision) -> None:
        log.info("%s", decision.sentence)
        self._gazette.decide(kind, decision)

    def restore(self, request: policy.Request, decisions: Sequence[policy.Decision]) -> None:
        for newcomer, decision in zip(request.newcomers, decisions, strict=True):
            self.announce("restore", decision)
            self._arriving[newcomer.id] = policy.Task(
                newcomer.id,
                decision.host,
                newcomer.load,
                0.0,
                0,
                movable=False,
                uid=request.uid,
                groups=request.groups,
                claim_bytes=newcomer.claim_bytes,
            )
            self._queue.busy.add(newcomer.id)
        spawn(self._recall(request.id, {decision.task: decision.host for decision in decisions}))

    def _move(self, task: TaskInfo, decision: policy.Decision) -> None:
        self.announce("move", decision)
        self._registry.ordered(task.task, decision.host, time.monotonic())
        spawn(self._order(task, decision))

    async def _order(self, task: TaskInfo, decision: policy.Decision) -> None:
        order = orders.MoveTask(self._term, task.epoch, task.task, decision.host, decision.sentence)
        order = replace(order, must_leave=task.task in self.plan.ousted)
        try:
            await self._wire.ask_migrator(task.host, order, ORDER_SECONDS - 1)
        except SojournError as error:
            if error.kind is ErrorKind.ELSEWHERE:  # it is busy for a moment, which says nothing of whether it can move
                await asyncio.sleep(1)
                self._registry.unordered(task.task)
                return
            log.warning("The order to move %s came to nothing. %s", task.task, error)
            self._registry.failed(task.task, decision.host, time.monotonic())

    def _suspend(self, task: TaskInfo, decision: policy.Decision) -> None:
        self.announce("suspend", decision)
        self._post.send([task.task], SignalRequest(secrets.randbits(63), SignalAction.YIELD))

    def _signal(self, task: TaskInfo, decision: policy.Decision) -> None:
        if task.task not in self._post.awaiting(SignalAction.CANCEL):
            self.announce("signal", decision)
            unit = self._registry.unit(task)
            notice = aimed(
                SignalRequest(secrets.randbits(63), SignalAction.CANCEL, preemption_reason=decision.sentence), unit, ()
            )
            self._post.send([one.task for one in unit if not one.is_inactive], notice)

    def _displace(self, task: TaskInfo, decision: policy.Decision) -> None:
        unit = [one for one in self._registry.unit(task) if not one.is_inactive]
        if task.task not in self._displacing:
            self.announce("checkpoint", decision)
            self._displacing.update(one.task for one in unit)
            spawn(self._stow(task, [one.task for one in unit], decision.sentence))

    async def _stow(self, task: TaskInfo, unit: list[str], why: str) -> None:
        try:
            await self._errand(task.host, lambda errand: orders.Preempt(self._term, errand, task.task, task.epoch, why))
        except SojournError as error:
            log.warning("%s", error)
            for one in unit if error.kind is not ErrorKind.ELSEWHERE else ():
                self._registry.unsaved(one, time.monotonic())
        finally:
            self._displacing.difference_update(unit)

    async def _recall(self, request: str, hosts: dict[str, str]) -> None:
        first = self._registry.tasks[request]
        reference = first.job if len(self._registry.unit(first)) > 1 else request
        try:
            moves = await self._errand(
                hosts[request], lambda errand: orders.RestorePreempted(self._term, errand, reference, hosts)
            )
            setbacks = {
                move.destination: move.sentence for move in moves or () if move.outcome is not MoveOutcome.MOVED
            }
        except SojournError as error:
            setbacks = {hosts[request]: f"{request} was not restored on {hosts[request]}. {error}"}
        finally:
            self._queue.busy.difference_update(hosts)
            for task in hosts:
                del self._arriving[task]
        for host, sentence in setbacks.items():
            log.warning("%s", sentence)
            self._queue.bars[request].add(host, time.monotonic())
            self.setbacks |= dict.fromkeys(hosts, sentence)

    async def _errand(self, host: str, ask: Callable[[commands.OperationToken], envelope.Call[R]]) -> R:
        errand = commands.OperationToken(secrets.randbits(63))
        while not (answer := await self._wire.ask_migrator(host, ask(errand), _ERRAND_SECONDS)):
            errand = replace(errand, again=True)
        return answer
