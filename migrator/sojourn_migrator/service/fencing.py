"""Carries out `lifecycle.fencing`: passes leases on, and ends or checkpoints the copies that the balancer gave up."""

import asyncio
import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from sojourn.background import best_effort, spawn
from sojourn.errors import SojournError
from sojourn.messages import orders, reports
from sojourn.model.hosts import Roster
from sojourn.model.tasks import TaskState
from sojourn.protocol import Verdict, destination, source
from sojourn.rpc.zmq_peer import now
from sojourn_migrator.checkpoint.job_checkpoints import JobCheckpointer
from sojourn_migrator.lifecycle import fencing
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.fencing import Do, Phase
from sojourn_migrator.messages import keeper
from sojourn_migrator.move.incoming import IncomingMoves
from sojourn_migrator.move.outgoing import OutgoingMoves
from sojourn_migrator.tasks.task import Task

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5


def _copy_of(task: Task) -> fencing.TaskCopy:
    return fencing.TaskCopy(task.state, task.handed_over_at is not None, task.idle.is_set())


class Fencing:
    """Makes sure that a copy runs on this host only while the balancer counts on that copy."""

    def __init__(self, outgoing: OutgoingMoves, incoming: IncomingMoves, checkpointer: JobCheckpointer) -> None:
        self._outgoing, self._incoming, self._checkpointer = outgoing, incoming, checkpointer
        self._tasks, self._members = outgoing.context.tasks, outgoing.context.transport.members
        self._phases: WeakKeyDictionary[Task, Phase] = WeakKeyDictionary()
        self._leases: dict[Task, float] = {}  # The leases that are still to be passed on to keepers.
        self._refreshing: set[Task] = set()
        self._ending_all: asyncio.Task[None] | None = None
        self._asleep = False

    def wanted_leases(self) -> tuple[tuple[str, int], ...]:
        """Return the leases to renew. A copy in doubt asks for none, so the doubt ends with its destination's lease."""
        return tuple((task.id, task.state.epoch) for task in self._leased() if task.shown_as is not TaskState.UNKNOWN)

    def apply_reply(self, reply: reports.HeartbeatReply, requested_at: float) -> None:
        """Act on the leases and the fenced copies in the reply to a heartbeat that was sent at `requested_at`."""
        granted, void, stale = set(reply.leases), dict(reply.void), dict(reply.stale)
        for task in self._leased() if granted and not self._asleep else ():
            if (task.id, task.state.epoch) in granted:
                self._extend_lease(task, fencing.lease_end(task.state, requested_at))
        for task in self._tasks.active() if void or stale else ():
            if epoch := void.get(task.id):
                self._feed(task, fencing.Voided(_copy_of(task), epoch))
            elif epoch := stale.get(task.id):
                self._feed(task, fencing.DeclaredStale(_copy_of(task), epoch), epoch)

    async def set_asleep(self, asleep: bool) -> None:
        """End the leases before the host sleeps, since a task and its keeper would wake at the same moment."""
        self._asleep = asleep
        tasks = self._leased() if asleep else []
        for task in tasks:
            self._leases.pop(task, None)
        calls = (task.handle.call(keeper.SetLease(0.0), 1.0) for task in tasks)
        await asyncio.gather(*(best_effort(call, SojournError) for call in calls))

    async def end_all_pods(self, _: object, order: orders.EndAllPods) -> bool:
        """Handle the order to a forgotten host, and return whether all its pods have ended."""
        self._members.learn_roster(Roster({}, order.revoked, self._members.roster().blocked))
        if self._ending_all is None or self._ending_all.done():
            if not (self._tasks.active() or self._outgoing.under_way or self._incoming.under_way):
                return True
            log.warning("This host has been forgotten, so its pods are ended. It can join again under new keys.")
            self._ending_all = spawn(self._end_all())
        return False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for move in self._outgoing.under_way.values():
                state = move.task.state if move.task and not move.task.over.is_set() else None
                forgotten = self._members.is_forgotten(move.destination) or move.is_unknown_there
                move.override_answer(fencing.answer_for(state, move.destination, move.is_restore, forgotten))
            for incoming in self._incoming.under_way.values():
                if self._members.is_forgotten(incoming.source) and not incoming.step_lock.locked():
                    spawn(incoming.feed(destination.SourceFinished()))
            for task in (task for task in self._tasks.active() if not task.is_resting):
                self._feed(task, fencing.Polled(_copy_of(task)))
            for task in set(self._leased()) - self._refreshing:  # A keeper places the hold without telling anybody.
                unseen = task.lease_until < now() and keeper.LEASE_HOLD not in task.status.holds
                if unseen and task.state.is_admitted and not task.state.command_pending:
                    spawn(self._refresh(task))

    def _leased(self) -> list[Task]:
        return [task for task in self._tasks.active() if task.state.spec.lease_seconds]

    async def _refresh(self, task: Task) -> None:
        self._refreshing.add(task)
        await self._tasks.refresh(task)
        self._refreshing.remove(task)

    def _feed(self, task: Task, event: fencing.Event, epoch: int = 0) -> asyncio.Task[None] | None:
        self._phases[task], instructions = fencing.step(self._phases.get(task, Phase.IDLE), event)
        return spawn(best_effort(self._carry_out(task, instructions, epoch), SojournError)) if instructions else None

    async def _carry_out(self, task: Task, instructions: tuple[Do, ...], epoch: int) -> None:
        try:
            for instruction in instructions:
                match instruction:
                    case Do.DISCARD:
                        log.warning("The copy of %s here is ended: the task has gone on elsewhere.", task.id)
                        task.handle.kill_dumped()
                        await self._tasks.discard(task)
                        self._tasks.changed.set()
                    case Do.KILL:
                        task.handle.kill()
                        await task.handle.stop()
                    case Do.CONCEDE:
                        for move in (move for move in self._outgoing.under_way.values() if move.task is task):
                            move.override_answer(source.Answered(Verdict.RUNNING))
                    case Do.HOLD:
                        await task.handle.hold_as_stale()
                        await self._tasks.refresh(task)
                    case Do.MARK_STALE:
                        await self._tasks.apply(task, lifecycle.MarkedStale(epoch))
                    case Do.SAVE:
                        await self._checkpointer.save_stale_copy(task)
        finally:
            self._feed(task, fencing.Finished())

    def _extend_lease(self, task: Task, until: float) -> None:
        async def pass_on() -> None:
            while not (task.handle.has_keeper or task.over.is_set() or task.state.is_admitted):
                await asyncio.sleep(0.005)  # The task's pod is being built.
            with suppress(SojournError, KeyError):
                task.lease_until = self._leases.pop(task)
                status = await task.handle.call(keeper.SetLease(task.lease_until))
                if (keeper.LEASE_HOLD in status.holds) != (keeper.LEASE_HOLD in task.status.holds):
                    await self._tasks.refresh(task)

        if task not in self._leases:
            spawn(pass_on())
        self._leases[task] = until

    async def _end_all(self) -> None:
        """End all pods, but keep their output. `run` ends a handed-over move once its copy is gone and cannot wake."""
        for move in self._outgoing.under_way.values():
            if not (move.task and move.task.handed_over_at):
                move.override_answer(fencing.answer_when_forgotten(self._tasks.host))
        # A copy is declined before it is killed. Otherwise it could still accept *go*, and its source would be ended.
        undecided = [incoming for incoming in self._incoming.under_way.values() if incoming.state.undecided]
        declining = [spawn(incoming.feed(destination.Restarted())) for incoming in undecided]
        ending = (self._feed(task, fencing.HostForgotten(_copy_of(task))) for task in self._tasks.active())
        await asyncio.gather(*declining, *filter(None, ending))
        for incoming in list(self._incoming.under_way.values()):
            await incoming.feed(destination.Restarted())
            await incoming.feed(destination.SourceFinished())
