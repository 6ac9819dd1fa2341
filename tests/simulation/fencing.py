"""Carries out the product's fencing, as `service/fencing.py` does."""

from contextlib import suppress

from sojourn.errors import SojournError
from sojourn.model.moves import RESTORE_MODE
from sojourn.protocol import Verdict, destination, source
from sojourn_migrator.lifecycle import fencing
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.fencing import Do, Phase
from tests.simulation import checkpoints
from tests.simulation.keeper import Pod
from tests.simulation.scheduler import Wait


def copy_of(task):
    return fencing.TaskCopy(task.state, task.handed_over_at is not None, task.idle.is_set)


class Fencing:
    def __init__(self, migrator):
        self._migrator, self._tasks, self._phases = migrator, migrator.tasks, {}
        self._is_ending_all = False
        migrator.spawn(self._run())

    def wanted_leases(self):
        leased = (task for task in self._tasks.active() if task.state.spec.lease_seconds)
        return tuple((task.id, task.state.epoch) for task in leased if not task.in_doubt)

    def learn(self, reply, asked_at):
        void, stale = dict(reply.void), dict(reply.stale)
        for task in self._tasks.active():
            if (task.id, task.state.epoch) in reply.leases:
                self._migrator.spawn(self._pass_on(task, fencing.lease_end(task.state, asked_at)))
            if epoch := void.get(task.id):
                self._feed(task, fencing.Voided(copy_of(task), epoch))
            elif epoch := stale.get(task.id):
                self._feed(task, fencing.DeclaredStale(copy_of(task), epoch), epoch)

    async def end_all_pods(self):
        migrator = self._migrator
        if not (self._tasks.active() or migrator.outgoing or migrator.incoming):
            return True
        if not self._is_ending_all:
            self._is_ending_all = True
            migrator.spawn(self._end_all())
        return False

    async def _end_all(self):
        migrator = self._migrator
        for move in migrator.outgoing.values():
            if not (move.task and move.task.handed_over_at):
                move.overruled = fencing.answer_when_forgotten(migrator.name)
        for incoming in [incoming for incoming in migrator.incoming.values() if incoming.state.undecided]:
            migrator.spawn(incoming.feed(destination.Restarted()))
        for task in self._tasks.active():
            self._feed(task, fencing.HostForgotten(copy_of(task)))
        await Wait(0.01)
        for incoming in list(migrator.incoming.values()):
            await incoming.feed(destination.Restarted())
            await incoming.feed(destination.SourceFinished())
        self._is_ending_all = False

    async def _run(self):
        migrator = self._migrator
        while True:
            await Wait(0.5)
            for move in migrator.outgoing.values():
                state, there = move.task.state if move.task and not move.task.discarded else None, move.info.destination
                forgotten = migrator.forgot(there) or move.is_unknown_there
                answer = fencing.answer_for(state, there, move.info.mode == RESTORE_MODE, forgotten)
                move.overruled = answer or move.overruled
            for incoming in migrator.incoming.values():
                if migrator.forgot(incoming.source):
                    migrator.spawn(incoming.feed(destination.SourceFinished()))
            for task in self._tasks.active():
                self._feed(task, fencing.Polled(copy_of(task)))

    def _feed(self, task, event, epoch=0):
        self._phases[task], instructions = fencing.step(self._phases.get(task, Phase.IDLE), event)
        if instructions:
            self._migrator.spawn(self._carry_out(task, instructions, epoch))

    async def _carry_out(self, task, instructions, epoch):
        with suppress(SojournError):
            for instruction in instructions:
                self._migrator.world.seen["fencing", instruction.name] += 1
                match instruction:
                    case Do.DISCARD:
                        await self._tasks.discard(task)
                    case Do.KILL if task.pod:
                        task.pod.stop()
                    case Do.CONCEDE:
                        for move in (move for move in self._migrator.outgoing.values() if move.task is task):
                            move.overruled = source.Answered(Verdict.RUNNING)
                    case Do.HOLD if task.alive:
                        await self._tasks.call(task, Pod.doubt, epoch)
                    case Do.MARK_STALE:
                        await self._tasks.apply(task, lifecycle.MarkedStale(epoch))
                    case Do.SAVE:
                        await checkpoints.preempt(self._migrator, task, lifecycle.StaleCopySaved())
        self._feed(task, fencing.Finished())
        self._tasks.changed.set()

    async def _pass_on(self, task, until):
        while not (task.pod or task.discarded or task.state.is_admitted):
            await Wait(0.1)
        with suppress(SojournError):
            await self._tasks.call(task, Pod.extend_lease, until)
