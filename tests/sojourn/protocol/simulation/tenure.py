"""A migrator's part in leases, and in ending or shelving a copy that has been outlived, after `tenure.py`."""

from contextlib import suppress

from sojourn.balancer.state.lost_tasks import EPOCH_STRIDE
from sojourn.errors import SojournError
from sojourn.model.moves import RESTORE
from sojourn.model.tasks import TaskState
from sojourn.protocol import Verdict
from sojourn_migrator.service.fencing import TRUSTED
from tests.sojourn.protocol.simulation.keeper import Pod
from tests.sojourn.protocol.simulation.scheduler import Wait


class Tenure:
    def __init__(self, migrator):
        self._migrator, self._tasks, self._busy = migrator, migrator.tasks, set()
        if any(spec.lease_seconds for spec in migrator.world.specs.values()):
            migrator.spawn(self._run())

    def _copies(self):
        return [task for task in (*self._tasks.held.values(), *self._tasks.reserved.values()) if not task.is_inactive]

    def wanted(self):
        leased = (task for task in self._copies() if task.record.spec.lease_seconds)
        return tuple((task.id, task.record.epoch) for task in leased if task.state is not TaskState.UNKNOWN)

    def learn(self, receipt, asked_at):
        void, stale = dict(receipt.void), dict(receipt.stale)
        for task in self._copies():
            if (task.id, task.record.epoch) in receipt.leases:
                self._migrator.spawn(self._pass_on(task, asked_at + TRUSTED * task.record.spec.lease_seconds))
            epoch = void.get(task.id) or stale.get(task.id) or 0
            if task.record.epoch < epoch and task.record.admitted:
                if task.id not in void:
                    self._see_to(task, self._doubt, epoch)
                elif not self._concede(task, epoch):
                    self._see_to(task, self._end, epoch)

    def _concede(self, task, epoch):
        departure = next((one for one in self._migrator.departures.values() if one.task is task), None)
        if departure and task.state is TaskState.UNKNOWN and epoch // EPOCH_STRIDE == task.record.epoch // EPOCH_STRIDE:
            departure.overruled = Verdict.RUNNING
            return True
        return False

    async def _run(self):
        while True:
            await Wait(0.5)
            for departure in self._migrator.departures.values():
                if departure.info.mode != RESTORE:
                    task = departure.task
                    if task is None or task.record.stale or task.discarded:
                        departure.overruled = Verdict.NEVER_RAN
            for task in self._tasks.held.values():
                if task.record.stale and task.idle.is_set and not task.is_inactive:
                    self._see_to(task, self._shelve)

    def _see_to(self, task, work, *arguments):
        async def see_to():
            with suppress(SojournError):
                await work(task, *arguments)
            self._busy.remove(task)
            self._tasks.changed.set()

        if task not in self._busy:
            self._busy.add(task)
            self._migrator.spawn(see_to())

    async def _pass_on(self, task, until):
        while not (task.pod or task.discarded or task.record.admitted):
            await Wait(0.1)
        with suppress(SojournError):
            await self._tasks.call(task, Pod.extend_lease, until)

    async def _end(self, task, _):
        self._migrator.world.seen["copy", "void"] += 1
        await self._tasks.discard(task)

    async def _doubt(self, task, epoch):
        self._migrator.world.seen["copy", "stale"] += 1
        if task.alive:
            await self._tasks.call(task, Pod.doubt, epoch)
        await task.amend(stale=True, epoch=epoch)

    async def _shelve(self, task):
        await task.amend(displaced=task.record.spec.restart)
        if not task.hindered:
            task.begin_operation()
            await self._tasks.save(task, stop=True)
        await task.amend(stale=False, displaced=task.record.displaced and task.record.stopped)
