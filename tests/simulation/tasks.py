"""A migrator's tasks and journal. It runs the product's life cycle, and stores the product's records."""

from contextlib import suppress

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.protocol.signals import allowed_during_precopy
from sojourn_migrator.lifecycle import task as lifecycle
from sojourn_migrator.lifecycle.task import Do
from sojourn_migrator.messages.keeper import ExitRecord
from sojourn_migrator.tasks.manager import ENDED
from sojourn_migrator.tasks.record import TaskRecord
from sojourn_migrator.tasks.task import DOUBT_SECONDS
from tests.simulation.keeper import Pod
from tests.simulation.scheduler import Flag, Lock, Wait

VACATE_SECONDS, FIRST_LEASE_SECONDS, STAGED_SECONDS = 5.0, 5.0, 20.0


class Entry:
    def __init__(self, migrator, journal, key):
        self._migrator, self._journal, self._key = migrator, journal, key
        self._turn, self._dropped = Lock(), False

    async def write(self, record, what):
        async with self._turn:
            if not self._dropped:
                await self._change(what, lambda journal: journal.update({self._key: record}))

    async def drop(self):
        async with self._turn:
            self._dropped = True
            await self._change("drop", lambda journal: journal.pop(self._key, None))

    async def _change(self, what, change):
        migrator = self._migrator
        await migrator.sleep(0.01, 3)
        migrator.crash_point("before", self._journal, what)
        change(migrator.machine.disk[self._journal])
        migrator.world.note(migrator.name, "journals", self._journal, self._key, what)
        migrator.crash_point("after", self._journal, what)


class Operation:
    """A request that is under way at an abort is seen through here, and only a wait is cut short."""

    def __init__(self):
        self.aborted, self.committed, self.interrupted, self.ended = None, False, Flag(), Flag()

    def abort(self, reason):
        if not (self.committed or self.aborted):
            self.aborted = reason
            self.interrupted.set()
        return self.aborted is not None


class Task:
    def __init__(self, migrator, state):
        self.state = self.journalled = state
        self.id, self.entry, self.pod = (
            state.spec.task,
            Entry(migrator, "tasks", state.pod),
            migrator.machine.pods.get(state.pod),
        )
        self.idle, self.channel, self.destination, self.operation = Flag(is_set=True), Lock(), None, None
        self._machine, self.handed_over_at, self.discarded = migrator.machine, None, False
        self._described = None, None

    @property
    def alive(self):
        return self.pod is not None and self.pod.alive

    @property
    def hindered(self):
        return self.state.hindrance or not self.idle.is_set

    @property
    def in_doubt(self):
        return bool(self.handed_over_at) and self._machine.monotonic() - self.handed_over_at > DOUBT_SECONDS

    def begin_operation(self):
        self.idle.clear()
        self.operation = Operation()
        return self.operation

    def end_operation(self):
        if self.operation:
            self.operation.ended.set()
        self.operation = None

    def info(self):
        if (facts := (self.state, self.journalled, self.in_doubt, self.destination)) != self._described[0]:
            shown_as = self.state.shown_as(in_doubt=self.in_doubt, moving=bool(self.destination), held=False)
            info = self.state.info(self._machine.name, shown_as, self.journalled)
            self._described = facts, replace(info, destination=self.destination)
        return self._described[1]


class Tasks:
    def __init__(self, migrator):
        self._migrator, self._machine, self._world = migrator, migrator.machine, migrator.world
        self.held, self.reserved, self.changed = {}, {}, Flag()

    async def apply(self, task, event):
        task.state, instructions = lifecycle.step(task.state, event)
        self._world.seen["phase", task.state.phase] += 1
        for instruction in instructions:
            match instruction:
                case Do.JOURNAL:
                    await task.entry.write(TaskRecord.of(state := task.state), state.phase)
                    task.journalled = state
                case Do.REPORT:
                    self.changed.set()
                case Do.WATCH if self.reserved.pop(task.state.pod, None):
                    self._hold(task)
                    self._migrator.spawn(self._watch(task))
                case Do.START_KILL_TIMER:
                    self._migrator.spawn(self._kill_when_due(task))
                case Do.KILL if task.alive and task.state.command_pending:
                    task.pod.exit(task.state.exit.exit_code)  # Its keeper may have let it begin, and answered late.
                    task.pod.stop()
                case Do.CLEAR_POD:
                    await self._stop(task)
                case Do.FINISH:
                    self.changed.set()
                    await self._stop(task)

    def recover(self):
        states = (
            lifecycle.step(record.state(), lifecycle.Restarted())[0] for record in self._machine.disk["tasks"].values()
        )
        found = {state.pod: Task(self._migrator, state) for state in states}
        for pod, task in found.items():
            self._hold(task) if task.state.is_admitted else self.reserved.update({pod: task})
        for pod in [pod for pod in self._machine.pods if pod not in found]:
            self._machine.pods.pop(pod).stop()
        return found

    def resume(self, in_moves):
        for task in self.held.values():
            watching = self._stop(task) if task.state.is_inactive else self._watch(task, task.idle.is_set)
            self._migrator.spawn(watching)
        for pod, task in self.reserved.items():
            if pod not in in_moves:
                self._migrator.spawn(self.admit(task) if task.pod and task.pod.begun else self.discard(task))

    async def call(self, task, request, *arguments):
        """Send a request to the task's keeper, whose answer may come too late."""
        async with task.channel:
            await self._migrator.sleep(0.005, 1)
        if not task.alive:
            raise SojournError("The keeper has ended.", ErrorKind.UNREACHABLE)
        answer = request(task.pod, *arguments)
        self._migrator.crash_point("after", "keeper", request.__name__)
        if request is not Pod.roll_back and self._world.unlucky(0.3):
            await Wait(10)
            raise SojournError("The keeper did not answer.", ErrorKind.UNANSWERED)
        return answer

    async def await_lease(self, task):
        """Wait for the task's lease, as its keeper does before a copy's first instruction."""
        for _ in range(20):
            if task.alive and not task.pod.has_lease:
                await Wait(FIRST_LEASE_SECONDS / 20)

    async def reserve(self, spec, epoch, rewind, checkpoints=(), staged=False):
        pod = f"{spec.task}-{self._world.number()}"
        state = lifecycle.State(spec, pod, epoch, command_pending=staged, checkpoints=checkpoints, rewind=rewind)
        self.reserved[pod] = task = Task(self._migrator, state)
        if spec.lease_seconds:
            self.changed.set()
        await task.entry.write(TaskRecord.of(state), state.phase)
        return task

    def active(self):
        return [task for task in (*self.held.values(), *self.reserved.values()) if not task.state.is_inactive]

    def build(self, task):
        task.pod = Pod(self._machine, task.state.pod, task.state.spec, task.state.epoch)

    def knows(self, task_id):
        held = self.held.get(task_id)
        return (held is not None and not held.state.is_inactive) or any(
            task.id == task_id for task in self.reserved.values()
        )

    def own(self, task_id):
        if task_id not in self.held:
            raise SojournError("", ErrorKind.ELSEWHERE)
        return self.held[task_id]

    async def admit(self, task):
        if task.state.pod in self.reserved:
            await self.apply(task, lifecycle.Admitted())

    def _hold(self, task):
        other = self.held.setdefault(task.id, task)
        if other is not task:
            older, self.held[task.id] = sorted((other, task), key=lambda one: one.state.epoch)
            self._migrator.spawn(self.discard(older))

    def supersede(self, task_id, epoch):
        if (task := self.held.get(task_id)) and task.state.is_inactive and task.state.epoch < epoch:
            del self.held[task_id]
            self._migrator.spawn(self.discard(task))

    async def discard(self, task):
        if self.held.get(task.id) is task:
            del self.held[task.id]
        self.reserved.pop(task.state.pod, None)
        task.discarded = True
        await self._stop(task)
        await task.entry.drop()
        await Wait(self._world.random.random() * self._machine.removal_seconds)
        self._machine.pods.pop(task.state.pod, None)

    async def _stop(self, task):
        if task.pod:
            task.pod.stop()
        await self._migrator.sleep(0.01, 5)

    async def tell(self, task, requests):
        state, machine = task.state, self._machine
        if task.operation and state.ended_at is None:
            with suppress(SojournError):
                allowed = allowed_during_precopy(requests) and state.phase not in lifecycle.STALE
                if allowed and await self.call(task, Pod.tell, requests):
                    self._world.seen["signal", "during pre-copy"] += 1
                    return True
            return False
        arrived = lifecycle.SignalsArrived(requests, machine.monotonic(), 2 * VACATE_SECONDS, machine.wall_time(), 0.0)
        await self.apply(task, arrived)
        if not lifecycle.has_processes(state):
            return lifecycle.settles_without_processes(state, requests)
        try:
            taken = await self.call(task, Pod.tell, requests)
        except SojournError:
            return not (task.alive or task.state.wants_restart)
        if taken:
            await self.apply(task, lifecycle.SignalsDelivered(requests, machine.monotonic() + VACATE_SECONDS))
        return taken

    async def _kill_when_due(self, task):
        while task.alive and task.state.cancellation:
            if task.state.cancellation.kill_at <= self._machine.monotonic():
                return task.pod.exit(137)
            await Wait(0.5)
        return None

    async def _watch(self, task, roll_back=False):
        if roll_back:  # The last migrator may have died in a checkpoint.
            with suppress(SojournError):
                await self.call(task, Pod.roll_back, True)
        if task.alive:
            if task.state.cancellation:
                self._migrator.spawn(self._kill_when_due(task))
            if task.state.command_pending:
                self._migrator.spawn(self._expire(task))
            task.pod.on_end = (gone := Flag()).set
            await Wait(None, gone)
        while task.operation:
            task.operation.abort(ENDED)
            await Wait(None, task.operation.ended)
        if self.held.get(task.id) is task:
            code, now = task.pod.exit_code if task.pod else None, self._machine.wall_time()
            ending = None if code is None else ExitRecord(code, now, 0.0)
            await self.apply(task, lifecycle.PodEnded(ending, self._machine.name, now))
            self._world.judge.ended(task)

    async def _expire(self, task):
        if task.pod.begun:  # The last migrator died just after the command began.
            await self.apply(task, lifecycle.CommandBegan())
        await Wait(STAGED_SECONDS)
        if task.state.command_pending and not task.pod.begun:
            task.pod.stop()
