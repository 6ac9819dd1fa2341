"""Carries out the balancer's word on which copies may go on here: leases, copies that are outlived, and dismissal."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from sojourn.background import quietly, spawn
from sojourn.balancer.state.lost_tasks import EPOCH_STRIDE
from sojourn.errors import SojournError
from sojourn.messages import orders, reports
from sojourn.model.hosts import Roster
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskState
from sojourn.protocol import Verdict, destination
from sojourn.rpc.zmq_peer import now
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.messages import keeper
from sojourn_migrator.move.incoming import IncomingMoves
from sojourn_migrator.move.outgoing import OutgoingMove, OutgoingMoves
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
TRUSTED = 0.8  # of a lease: no two clocks run alike, and a freeze takes a moment
_ROUND_SECONDS = 0.5


class Fencing:
    def __init__(self, departures: OutgoingMoves, arrivals: IncomingMoves, errands: JobCheckpointer) -> None:
        self._departures, self._arrivals, self._errands = departures, arrivals, errands
        self._tasks, self._members = departures.tasks, departures.wire.members
        self._leases: dict[Task, float] = {}  # that are still to be passed on to keepers
        self._busy: set[Task] = set()
        self._dismissal: asyncio.Task[None] | None = None
        self._asleep = False

    def wanted(self) -> tuple[tuple[str, int], ...]:
        """A copy in doubt asks for none, so that the doubt ends with its destination's lease."""
        return tuple((task.id, task.record.epoch) for task in self._leased() if task.state is not TaskState.UNKNOWN)

    def learn(self, receipt: reports.HeartbeatReply, asked_at: float) -> None:
        granted, void, stale = set(receipt.leases), dict(receipt.void), dict(receipt.stale)
        for task in self._leased() if granted and not self._asleep else ():
            if (task.id, task.record.epoch) in granted:
                self._lease(task, asked_at + TRUSTED * (task.spec.lease_seconds or 0))
        for task in self._copies() if void or stale else ():
            epoch = void.get(task.id) or stale.get(task.id) or 0
            if task.record.epoch < epoch and task not in self._busy and (task.record.admitted or task.record.stray):
                if task.id not in void:
                    self._see_to(task, self._doubt(task, epoch))
                elif not self._concede(task, epoch):
                    self._see_to(task, self._end(task))

    async def sleep(self, asleep: bool) -> None:
        """A task and its keeper wake together, so the leases end before the host sleeps."""
        self._asleep = asleep
        for task in self._leased() if asleep else ():
            self._leases.pop(task, None)
            await quietly(task.pod.call(keeper.SetLease(0.0), 1.0), SojournError)

    async def dismiss(self, _: object, order: orders.EndAllPods) -> bool:
        self._members.learn(Roster({}, order.revoked, self._members.roster().barred))
        if self._dismissal is None or self._dismissal.done():
            if not (self._copies() or self._departures.under_way or self._arrivals.under_way):
                return True
            log.warning("This host has been forgotten, so its pods are ended. It can join again under new keys.")
            self._dismissal = spawn(self._end_all())
        return False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            for departure in self._departures.under_way.values():
                self._overrule(departure)
            for arrival in self._arrivals.under_way.values():
                if self._members.is_forgotten(arrival.source):
                    spawn(arrival.feed(destination.SourceFinished()))
            for task in self._tasks.held.values():
                if task.record.stale and task.idle.is_set() and not task.is_inactive and task not in self._busy:
                    self._see_to(task, self._errands.shelve(task))
            for task in self._leased():  # its keeper holds it unasked
                unseen = task.lease_until < now() and keeper.LEASE_HOLD not in task.status.holds
                if unseen and task.record.admitted and not task.record.staged and task not in self._busy:
                    self._see_to(task, self._tasks.refresh(task))

    def _copies(self) -> list[Task]:
        return [task for task in (*self._tasks.held.values(), *self._tasks.reserved.values()) if not task.is_inactive]

    def _leased(self) -> list[Task]:
        return [task for task in self._copies() if task.spec.lease_seconds]

    def _see_to(self, task: Task, work: Coroutine[Any, Any, None]) -> None:
        self._busy.add(task)
        spawn(quietly(work, SojournError)).add_done_callback(lambda _: self._busy.discard(task))

    def _lease(self, task: Task, until: float) -> None:
        async def pass_on() -> None:
            while not (task.pod.alive or task.over.is_set() or task.is_inactive or task.record.admitted):
                await asyncio.sleep(0.005)  # its pod is being built
            with suppress(SojournError, KeyError):
                task.lease_until = self._leases.pop(task)
                status = await task.pod.call(keeper.SetLease(task.lease_until))
                if (keeper.LEASE_HOLD in status.holds) != (keeper.LEASE_HOLD in task.status.holds):
                    await self._tasks.refresh(task)

        if task not in self._leases:
            spawn(pass_on())
        self._leases[task] = until

    async def _end(self, task: Task) -> None:
        log.warning("The copy of %s here is ended: the task has gone on elsewhere.", task.id)
        task.pod.kill_stray()
        await self._tasks.discard(task)
        self._tasks.changed.set()

    def _concede(self, task: Task, epoch: int) -> bool:
        """Without a leap, only the destination can have raised the epoch. So the move was made, and ends as such."""
        departure = next((one for one in self._departures.under_way.values() if one.task is task), None)
        if departure is None or not task.handed_over_at or epoch // EPOCH_STRIDE != task.record.epoch // EPOCH_STRIDE:
            return False
        departure.overrule(Verdict.RUNNING)
        return True

    async def _doubt(self, task: Task, epoch: int) -> None:
        """The hold comes first, so that the end of the move does not wake it."""
        if task.record.stray:  # a plain process has no checkpoint; whoever knows better can send it SIGCONT
            for pid in task.pod.cgroup.processes():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
        elif task.pod.alive:
            task.status = await task.pod.call(keeper.HoldAsStale())
        await task.amend(epoch=epoch, stale=True)

    def _overrule(self, departure: OutgoingMove) -> None:
        """Ends the wait of a source whose destination will never answer, or whose answer no longer matters."""
        task, there = departure.task, departure.destination
        if task and task.record.stale:
            problem = f"{there} fell silent while it was taking this over, and may have run it for a while."
            kept = "It is stopped, and SIGCONT lets it go on." if task.record.stray else "So this copy may be stale."
            departure.overrule(Verdict.NEVER_RAN, Reason(ReasonCode.STALE, f"{problem} {kept}"))
        elif departure.is_restore:
            if self._members.is_forgotten(there):
                departure.overrule(Verdict.NEVER_RAN, Reason(ReasonCode.INTERRUPTED, f"{there} was forgotten."))
        elif task is None or task.over.is_set():
            departure.overrule(
                Verdict.NEVER_RAN, Reason(ReasonCode.OUTLIVED, "The task has gone on without this move.")
            )

    async def _end_all(self) -> None:
        """Its tasks' output stays."""
        for departure in list(self._departures.under_way.values()):
            if (task := departure.task) and task.handed_over_at:
                await self._end(task)
            departure.overrule(Verdict.NEVER_RAN, Reason(ReasonCode.INTERRUPTED, f"{self._tasks.host} was forgotten."))
        for arrival in list(self._arrivals.under_way.values()):
            await arrival.feed(destination.Restarted())
            await arrival.feed(destination.SourceFinished())
        for task in (pods := [task for task in self._copies() if not task.record.stray]):
            task.pod.kill()
        await asyncio.gather(*(task.pod.stop() for task in pods))
