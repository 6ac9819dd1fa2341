"""A migrator's tasks and journal, after `task.py`, `tasks.py`, `transit.py`, `journal.py` and `saving.py`."""

from contextlib import suppress

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.signals import SignalAction
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskSpec, TaskState
from sojourn.protocol.signals import allowed_during_precopy
from tests.sojourn.protocol.simulation.keeper import Pod
from tests.sojourn.protocol.simulation.scheduler import Flag, Lock, Wait

VACATE_SECONDS, DOUBT_SECONDS, FIRST_LEASE_SECONDS, STAGED_SECONDS = 5.0, 3.0, 5.0, 20.0
ENDED = Reason("ended", "The task ended before it could move.")


class Entry:
    def __init__(self, migrator, book, key):
        self._migrator, self._book, self._key = migrator, book, key
        self._turn, self._dropped = Lock(), False

    async def write(self, record, what):
        async with self._turn:
            if not self._dropped:
                await self._change(what, lambda book: book.update({self._key: record}))

    async def drop(self):
        async with self._turn:
            self._dropped = True
            await self._change("drop", lambda book: book.pop(self._key, None))

    async def _change(self, what, change):
        migrator = self._migrator
        await migrator.sleep(0.01, 3)
        migrator.brink("before", self._book, what)
        change(migrator.machine.disk[self._book])
        migrator.world.note(migrator.name, "journals", self._book, self._key, what)
        migrator.brink("after", self._book, what)


class TaskRecord(Record, frozen=True):
    spec: TaskSpec
    pod: str
    epoch: int
    checkpoints: tuple[Checkpoint, ...] = ()
    admitted: bool = False
    exit_code: int | None = None
    lost: bool = False
    stopped: bool = False
    kill_at: float | None = None
    staged: bool = False
    requeued: bool = False
    stale: bool = False
    displaced: bool = False


class Transit:
    """A request that is under way at an abort is seen through here, and only a wait is cut short."""

    def __init__(self):
        self.aborted, self.committed, self.stirred, self.ended = None, False, Flag(), Flag()

    def abort(self, reason):
        if not (self.committed or self.aborted):
            self.aborted = reason
            self.stirred.set()
        return self.aborted is not None


class Task:
    def __init__(self, migrator, record):
        self._journalled = record
        self.record, self.id, self.entry = record, record.spec.task, Entry(migrator, "tasks", record.pod)
        self.pod = migrator.machine.pods.get(record.pod)
        self.idle, self.channel, self.destination = Flag(is_set=True), Lock(), None
        self.operation = None
        self._machine, self.handed_over_at, self.discarded = migrator.machine, None, False
        self._info = TaskInfo.of(record.spec, migrator.name, TaskState.RUNNING, record.epoch)

    @property
    def alive(self):
        return self.pod is not None and self.pod.alive

    @property
    def ended(self):
        return self.record.lost or self.record.exit_code is not None

    @property
    def is_inactive(self):
        return self.ended or self.record.stopped

    @property
    def hindered(self):
        return self.is_inactive or not self.idle.is_set or self.record.kill_at is not None or self.record.staged

    def begin_operation(self):
        self.idle.clear()
        self.operation = Transit()
        return self.operation

    def end_operation(self):
        if self.operation:
            self.operation.ended.set()
        self.operation = None

    async def amend(self, **changes):
        self.record = record = replace(self.record, **changes)
        await self.entry.write(record, next(iter(changes)))
        self._journalled = record

    @property
    def wants_restart(self):
        return self.record.spec.restart and self.record.kill_at is None

    @property
    def state(self):
        record = self.record
        if self.ended:
            return TaskState.LOST if record.lost else TaskState.EXITED
        if self.handed_over_at and self._machine.monotonic() - self.handed_over_at > DOUBT_SECONDS:
            return TaskState.UNKNOWN
        if self.destination:
            return TaskState.MOVING
        if record.requeued or record.staged:
            return TaskState.QUEUED
        return TaskState.CHECKPOINTED if record.stopped else TaskState.RUNNING

    def info(self):
        record = self.record
        return replace(
            self._info,
            state=self.state,
            epoch=record.epoch,
            exit_code=record.exit_code,
            checkpoints=record.checkpoints,
            destination=self.destination,
            restart=self.wants_restart or (record.spec.restart and self._journalled.kill_at is None),
            in_queue=record.requeued,
            restarting=record.requeued,
            displaced=record.displaced and record.stopped,
        )


class Tasks:
    def __init__(self, migrator):
        self._migrator, self._machine, self._world = migrator, migrator.machine, migrator.world
        self.held, self.reserved, self.changed = {}, {}, Flag()

    def recover(self):
        found = {pod: Task(self._migrator, record) for pod, record in self._machine.disk["tasks"].items()}
        for pod, task in found.items():
            task.record = replace(task.record, displaced=task.record.displaced and task.record.stopped)
            self._hold(task) if task.record.admitted else self.reserved.update({pod: task})
        for pod in [pod for pod in self._machine.pods if pod not in found]:
            self._machine.pods.pop(pod).stop()
        return found

    def resume(self, in_moves):
        for task in self.held.values():
            watching = self._stop(task) if task.is_inactive else self._watch(task, task.idle.is_set)
            self._migrator.spawn(watching)
        for pod, task in self.reserved.items():
            if pod not in in_moves:
                self._migrator.spawn(self.admit(task) if task.pod and task.pod.begun else self.discard(task))

    async def call(self, task, request, *arguments):
        """To its keeper, whose answer may come too late."""
        async with task.channel:
            await self._migrator.sleep(0.005, 1)
        if not task.alive:
            raise SojournError("The keeper has ended.", ErrorKind.UNREACHABLE)
        answer = request(task.pod, *arguments)
        self._migrator.brink("after", "keeper", request.__name__)
        if request is not Pod.roll_back and self._world.unlucky(0.3):
            await Wait(10)
            raise SojournError("The keeper did not answer.", ErrorKind.UNANSWERED)
        return answer

    async def await_lease(self, task):
        """As its keeper does, before a copy's first instruction."""
        for _ in range(20):
            if task.alive and not task.pod.has_lease:
                await Wait(FIRST_LEASE_SECONDS / 20)

    async def reserve(self, spec, epoch, checkpoints=(), staged=False):
        record = TaskRecord(spec, f"{spec.task}-{self._world.number()}", epoch, checkpoints, staged=staged)
        self.reserved[record.pod] = task = Task(self._migrator, record)
        if spec.lease_seconds:
            self.changed.set()
        await task.entry.write(record, "reserved")
        return task

    def build(self, task):
        task.pod = Pod(self._machine, task.record.pod, task.record.spec, task.record.epoch)

    def knows(self, task_id):
        held = self.held.get(task_id)
        return (held is not None and not held.is_inactive) or any(task.id == task_id for task in self.reserved.values())

    def own(self, task_id):
        if task_id not in self.held:
            raise SojournError("", ErrorKind.ELSEWHERE)
        return self.held[task_id]

    async def admit(self, task):
        if task.record.pod in self.reserved and not task.record.admitted:
            await task.amend(admitted=True)
            self._hold(self.reserved.pop(task.record.pod))
            self.changed.set()
            self._migrator.spawn(self._watch(task))

    def _hold(self, task):
        other = self.held.setdefault(task.id, task)
        if other is not task:
            older, self.held[task.id] = sorted((other, task), key=lambda one: one.record.epoch)
            self._migrator.spawn(self.discard(older))

    def supersede(self, task_id, epoch):
        if (task := self.held.get(task_id)) and task.is_inactive and task.record.epoch < epoch:
            del self.held[task_id]
            self._migrator.spawn(self.discard(task))

    async def discard(self, task):
        if self.held.get(task.id) is task:
            del self.held[task.id]
        self.reserved.pop(task.record.pod, None)
        task.discarded = True
        await self._stop(task)
        await task.entry.drop()
        await Wait(self._world.random.random() * self._machine.removal_seconds)
        self._machine.pods.pop(task.record.pod, None)

    async def _stop(self, task):
        if task.pod:
            task.pod.stop()
        await self._migrator.sleep(0.01, 5)

    async def tell(self, task, notices):
        cancels = [notice for notice in notices if notice.action is SignalAction.CANCEL]
        if task.ended:
            return True
        if task.operation:
            with suppress(SojournError):
                if (
                    allowed_during_precopy(notices)
                    and not task.record.stale
                    and await self.call(task, Pod.tell, notices)
                ):
                    self._world.seen["notice in the rounds"] += 1
                    return True
            return False
        if task.record.stopped or task.record.staged:
            if cancels:
                if task.record.staged and task.alive:  # its keeper may have let it begin, and answered too late
                    task.pod.exit(128 + cancels[0].signal)
                    task.pod.stop()
                await task.amend(exit_code=128 + cancels[0].signal, requeued=False, displaced=False)
                self.changed.set()
                await self._stop(task)
            return bool(cancels) or task.record.stopped
        if cancels:  # even a repeated one waits for the journal, which the first may not have reached yet
            kill_at = task.record.kill_at
            await task.amend(kill_at=kill_at or self._machine.monotonic() + VACATE_SECONDS)
            if kill_at is None:
                self._migrator.spawn(self._kill_when_due(task))
        try:
            return await self.call(task, Pod.tell, notices)
        except SojournError:
            return not task.alive

    async def _kill_when_due(self, task):
        await Wait(max(0.0, task.record.kill_at - self._machine.monotonic()))
        task.pod.exit(137)

    async def _watch(self, task, roll_back=False):
        if roll_back:  # the last migrator may have died in a checkpoint
            with suppress(SojournError):
                await self.call(task, Pod.roll_back, True)
        if task.alive:
            if task.record.kill_at is not None:
                self._migrator.spawn(self._kill_when_due(task))
            if task.record.staged:
                self._migrator.spawn(self._expire(task))
            task.pod.on_end = (gone := Flag()).set
            await Wait(None, gone)
        while task.operation:
            task.operation.abort(ENDED)
            await Wait(None, task.operation.ended)
        if self.held.get(task.id) is task and not task.is_inactive:
            exit_code = task.pod.exit_code if task.pod else None
            if exit_code is not None:
                await task.amend(exit_code=exit_code)
            elif task.wants_restart:
                await task.amend(requeued=True, stopped=True)
            else:
                await task.amend(lost=True)
            self.changed.set()

    async def _expire(self, task):
        if task.pod.begun:  # the last migrator died just after that
            await task.amend(staged=False)
        await Wait(STAGED_SECONDS)
        if task.record.staged and not task.pod.begun:
            task.pod.stop()

    async def save(self, task, stop):
        """Its transit has begun."""
        world, migrator, transit = self._world, self._migrator, task.operation
        with suppress(SojournError):
            await self.call(task, Pod.prepare_dump)
            image = await self.call(task, Pod.dump)
            await migrator.sleep(0.5, 15, transit.stirred)
            if transit.aborted:
                world.seen["checkpoint", transit.aborted.code] += 1
                raise SojournError(transit.aborted.message)
            transit.committed = True
            await self.call(task, Pod.seal)
            if not stop:
                await self.call(task, Pod.roll_back)
                task.end_operation()
            number = world.number()
            world.checkpoints[number] = image
            hosts = (migrator.name, world.random.choice(world.hosts))
            kept = (*task.record.checkpoints[-1:], Checkpoint(number, self._machine.wall_time(), 0, "", hosts))
            if stop:  # nobody may hear of it, and restore it, while a crash could still wake this copy
                await task.entry.write(replace(task.record, stopped=True, checkpoints=kept), "stopped")
            await task.amend(checkpoints=kept, stopped=stop or task.record.stopped)
            world.seen["checkpoint", stop] += 1
            if stop:
                await self._stop(task)
        if task.operation and not task.record.stopped:
            with suppress(SojournError):
                await self.call(task, Pod.roll_back)
        task.end_operation()
        task.idle.set()
        self.changed.set()
