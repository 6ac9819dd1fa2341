"""Carries out the destination's steps of a move, as `move/incoming.py` does."""

from sojourn.errors import SojournError
from sojourn.protocol import destination
from sojourn.protocol.destination import Do, Phase
from tests.simulation.keeper import Pod
from tests.simulation.outgoing import TROUBLE
from tests.simulation.scheduler import Lock, Wait
from tests.simulation.tasks import Entry

PATIENCE_SECONDS, INQUIRY_SECONDS = 20.0, 2.0


class IncomingMove:
    def __init__(self, migrator, move, source, state, task=None):
        self._migrator, self._tasks, self._move, self.source = migrator, migrator.tasks, move, source
        self.state, self.offered, self._task = state, None, task
        self._entry, self._turn = Entry(migrator, "arrivals", move), Lock()
        migrator.incoming[move] = self
        migrator.spawn(self._watch_source())

    async def prepare(self, spec, epoch, checkpoints, rewind):
        self.offered = spec.task, epoch
        async with self._turn:
            if not self.state.undecided:
                raise SojournError("The move was given up.")
            await self._migrator.sleep(0.02, 3)  # for its user helper
            self._task = await self._tasks.reserve(spec, self.state.epoch, rewind, checkpoints)
            await self._journal()
            self._tasks.build(self._task)

    async def restore(self, image, afresh):
        await self.feed(destination.RestoreAsked())
        try:
            await self._tasks.call(self._task, Pod.restore, image, afresh)
            await self.feed(destination.Restored())
        except SojournError:
            await self.feed(destination.Failed(TROUBLE))
        if self.state.phase is not Phase.READY:
            raise SojournError("It was discarded.")

    async def go(self, epoch):
        await self.feed(destination.Go(epoch))
        async with self._turn:
            return self.state.verdict

    async def feed(self, event):
        async with self._turn:
            while event is not None:
                self.state, instructions = destination.step(self.state, event)
                event = None
                for instruction in instructions:
                    match instruction:
                        case Do.JOURNAL:
                            await self._journal()
                        case Do.RESUME:
                            event = await self._resume()
                        case Do.DISCARD if self._task:
                            await self._tasks.discard(self._task)
                        case Do.FORGET:
                            await self._entry.drop()
                            del self._migrator.incoming[self._move]

    async def _watch_source(self):
        migrator, heard_at = self._migrator, self._migrator.machine.monotonic()
        while True:
            await Wait(INQUIRY_SECONDS)
            if self.state.phase is Phase.FORGOTTEN:
                return
            try:
                if not await migrator.ask(self.source, INQUIRY_SECONDS, "inquire", self._move):
                    await self.feed(destination.SourceFinished())
                heard_at = migrator.machine.monotonic()
            except SojournError:
                if migrator.machine.monotonic() - heard_at > PATIENCE_SECONDS:
                    await self.feed(destination.Failed(TROUBLE))

    async def _journal(self):
        if self._task:
            await self._entry.write((self.source, self._task.state.pod, self.state), self.state.phase)

    async def _resume(self):
        if self._task is None:
            return destination.Resumed()
        await self._tasks.await_lease(self._task)
        try:
            if await self._tasks.call(self._task, Pod.resume):
                return destination.ResumeFailed(TROUBLE)
        except SojournError:
            if self._task.alive:
                return None
        await self._tasks.admit(self._task)
        return destination.Resumed()
