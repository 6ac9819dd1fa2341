"""Carries out the source's steps of a move, as `move/outgoing.py` does, for a live task or for a checkpoint."""

from contextlib import suppress

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.messages.reports import RestoreClaim
from sojourn.model.reasons import Reason
from sojourn.model.tasks import StreamPosition
from sojourn.protocol import Verdict, source
from sojourn.protocol.source import Do, Phase
from sojourn_migrator.lifecycle import task as lifecycle
from tests.simulation.keeper import Pod
from tests.simulation.scheduler import Wait
from tests.simulation.tasks import Entry, Operation

ANSWER_SECONDS = 5.0
TROUBLE = (Reason("failed", "Something went wrong."),)


class OutgoingMove:
    def __init__(self, migrator, info, task, spec=None, checkpoints=(), image=None, restores=0):
        """A restore has an image and no task. A move that was recovered from the journal has no spec."""
        self._migrator, self._tasks, self._world = migrator, migrator.tasks, migrator.world
        self.overruled, self._rewind = None, task.state.rewind if task else StreamPosition(restores)
        self.info, self.task, self._spec, self._checkpoints, self._image = info, task, spec, checkpoints, image
        self._entry, self.state = Entry(migrator, "departures", info.move), source.State(info.epoch)
        self.is_unknown_there, migrator.outgoing[info.move] = False, self
        self.operation = task.begin_operation() if task else Operation()
        if task:
            task.destination = info.destination

    async def run(self, step):
        while self.info.move in self._migrator.outgoing:
            self.state, instructions = step
            self.operation.committed, event = not self.state.undecided, None
            try:
                for instruction in instructions:
                    event = await self._carry_out(instruction)
            except SojournError as error:
                event = source.Failed(TROUBLE, foreseen=error.kind is ErrorKind.REFUSED)
                if self.state.phase is Phase.OVER:
                    await Wait(1)
                    event = source.Restarted()
            if self.operation.aborted and self.state.undecided:
                self._world.seen[self.operation.aborted.code, self.state.phase] += 1
                event = source.Aborted(self.operation.aborted)
            step = source.step(self.state, event or source.Done(self.state.phase))

    async def _carry_out(self, instruction):
        info, task, state, migrator = self.info, self.task, self.state, self._migrator
        match instruction:
            case Do.JOURNAL:
                await self._entry.write((info, task.state.pod if task else "", state), state.phase)
            case Do.CHECK:
                offer = migrator.name, self._spec, info.epoch, self._checkpoints, self._rewind, task is None
                await self._ask("offer", *offer)
                if task:
                    await self._check_traceable()
                if self._world.unlucky():
                    raise SojournError("It has a device open.", ErrorKind.REFUSED)
            case Do.PRECOPY if task:
                await self._tasks.call(task, Pod.prepare_dump)
                await migrator.sleep(0.5, 10, self.operation.interrupted)
            case Do.PRECOPY:
                claim = RestoreClaim(info.move, info.task, info.epoch, info.destination)
                await migrator.ask("balancer", ANSWER_SECONDS, "claim", claim)
            case Do.FREEZE:
                if task:
                    self._image = await self._tasks.call(task, Pod.dump)
                await migrator.sleep(0.1, 5, self.operation.interrupted)
            case Do.ASK_RESTORE:
                await self._ask("restore", self._image, task is None)
            case Do.COMMIT if task:
                await self._tasks.call(task, Pod.commit)
            case Do.SEND_GO if self.overruled:
                return self.overruled
            case Do.SEND_GO:
                if task:
                    task.handed_over_at = task.handed_over_at or migrator.machine.monotonic()
                with suppress(SojournError):
                    if verdict := await self._ask("go", state.epoch):
                        return source.Answered(verdict)
                    self.is_unknown_there = True
                return source.Answered(Verdict.UNDECIDED)
            case Do.PAUSE:
                await Wait(0.2)
            case Do.RESUME if task:
                await self._tasks.apply(task, lifecycle.MoveRolledBack(state.epoch, state.reasons))
                if task.alive and not state.check_only:
                    await self._tasks.call(task, Pod.roll_back)
            case Do.KILL_COPY if task:
                await self._tasks.discard(task)
            case Do.FINISH:
                await self._finish()
        return None

    async def _check_traceable(self):
        migrator, contact = self._migrator, self._migrator.machine.contact
        if not (await self._ask("is_traceable", contact, seconds=10) or await migrator.deliver_heartbeat()):
            self._world.seen["refused", "unreported"] += 1
            raise SojournError("The balancer could lose track of it.", ErrorKind.REFUSED)

    async def _finish(self):
        migrator, state = self._migrator, self.state
        if self.task:
            self.task.end_operation()
        self._world.seen["outcome", self.info.mode, state.outcome, state.epoch - self.info.epoch] += 1
        if not state.check_only:
            await migrator.record(replace(self.info, outcome=state.outcome, epoch=state.epoch))
        await self._entry.drop()
        with suppress(SojournError):
            await self._ask("close", seconds=0.5)
        if task := self.task:
            task.destination = task.handed_over_at = None
            task.idle.set()
        self._tasks.changed.set()
        del migrator.outgoing[self.info.move]

    def _ask(self, kind, *arguments, seconds=ANSWER_SECONDS):
        return self._migrator.ask(self.info.destination, seconds, kind, self.info.move, *arguments)
