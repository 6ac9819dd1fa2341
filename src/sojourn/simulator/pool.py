"""Hosts that run a trace's jobs, and pay for each start and move. A strategy says where tasks go."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from sojourn.model.record import Record
from sojourn.simulator.costs import BASE_BYTES, Costs
from sojourn.simulator.processor import Action, Clock, Processor, Thread
from sojourn.simulator.workload import Job, Machine

THRASHING = 10.0  # how many times slower a host is while its tasks need more memory than it has
ARRIVALS, LOOKS = 1, 2  # the clock's ranks: what ends at an instant has ended for what arrives, or is sampled, at it


class Setting(Record, frozen=True):
    machines: tuple[Machine, ...]
    costs: Costs = Costs()
    short_seconds: float = 1.0  # a job that needs less is not worth a start, and runs at home as its owner's load
    task_bytes: int = BASE_BYTES  # where the trace does not say


class Outcome(Record, frozen=True):
    slowdowns: list[float]  # by job: the time from its submission to its last task's end, over its CPU time
    moves: int


class Host:
    def __init__(self, clock: Clock, number: int, machine: Machine, fastest: float) -> None:
        self.number, self.name = number, f"h{number + 1}"
        self.cores, self.speed, self.memory_bytes = machine.cores, machine.speed / fastest, machine.memory_bytes
        self.processor = Processor(clock, self.cores, self.speed)
        self.tasks: dict[str, Task] = {}  # from the order to start until it ends, or runs elsewhere
        self.used_bytes = 0
        self.booked_tasks = self.booked_bytes = 0  # as it will be once the starts and moves under way are over
        self.load = 0  # those tasks, and short jobs
        self.outsiders = 0  # threads that are no task's: short jobs, and the daemons' work
        self._clock, self._outside_seconds, self._counted_at = clock, 0.0, 0.0

    def outside_seconds(self) -> float:
        """For which those threads have been runnable, in all, since the last call."""
        self.count_outsiders(0)
        seconds, self._outside_seconds = self._outside_seconds, 0.0
        return seconds

    def count_outsiders(self, more: int) -> None:
        self._outside_seconds += self.outsiders * (self._clock.now - self._counted_at)
        self._counted_at = self._clock.now
        self.outsiders += more

    def use_memory(self, more_bytes: int) -> None:
        self.used_bytes += more_bytes
        self.processor.set_speed(self.speed / THRASHING if self.used_bytes > self.memory_bytes else self.speed)


@dataclass(frozen=True, slots=True)
class Batch:
    """A job as a strategy sees it: without its length."""

    number: int
    home: Host
    tasks: int
    memory_bytes: int


@dataclass(eq=False, slots=True)
class Task:
    id: str
    job: int
    memory_bytes: int
    host: Host
    thread: Thread | None = None  # while it runs
    heading: Host | None = None


class Strategy:
    """Its hooks are called as things happen. It answers through the pool's `start` and `move`."""

    managed = True  # or there is no Sojourn, and a start is free

    def __init__(self, pool: "Pool") -> None:
        self.pool = pool

    def place(self, batch: Batch) -> None:
        raise NotImplementedError

    def born(self, host: Host) -> None:
        """A job of any length has been typed there."""

    def changed(self, host: Host) -> None:
        """A thread or a task has come or gone there."""

    def moved(self, task: Task, source: Host, seconds: float) -> None:
        """The task runs on its new host."""


class Pool:
    def __init__(self, jobs: Sequence[Job], setting: Setting, strategy: Callable[["Pool"], Strategy]) -> None:
        self.clock, self.costs = Clock(), setting.costs
        fastest = max(machine.speed for machine in setting.machines)
        self.hosts = [Host(self.clock, number, machine, fastest) for number, machine in enumerate(setting.machines)]
        self._jobs, self._setting = jobs, setting
        self._ends, self._moves = [0.0] * len(jobs), 0
        self._strategy = strategy(self)

    def run(self) -> Outcome:
        self._await(iter(range(len(self._jobs))))
        self.clock.run()
        pairs = zip(self._jobs, self._ends, strict=True)
        return Outcome([(end - job.submit_seconds) / job.cpu_seconds for job, end in pairs], self._moves)

    def start(self, batch: Batch, part: int, host: Host) -> None:
        task = Task(f"j{batch.number}.{part}", batch.number, batch.memory_bytes, host)
        host.tasks[task.id] = task
        self._book(host, task, 1)
        begin = partial(self._run, task, self._jobs[task.job].cpu_seconds)
        self._charge(host, self.costs.start_seconds * self._strategy.managed, begin)

    def move(self, task: Task, destination: Host) -> None:
        """The task runs on while both hosts do their part, and is then frozen. If it ends first, that was in vain."""
        source, began, parts_left = task.host, self.clock.now, 2
        task.heading = destination
        self._book(source, task, -1)
        self._book(destination, task, 1)
        self._moves += 1

        def freeze() -> None:
            nonlocal parts_left
            parts_left -= 1
            if not parts_left and task.thread:
                left_seconds = source.processor.left_seconds(task.thread)
                source.processor.remove(task.thread)
                task.thread = None
                self.clock.at(self.clock.now + self.costs.freeze.of(task.memory_bytes), partial(thaw, left_seconds))

        def thaw(left_seconds: float) -> None:
            self._leave(task)
            task.host, task.heading, destination.tasks[task.id] = destination, None, task
            self._run(task, left_seconds)
            self._strategy.moved(task, source, self.clock.now - began)

        self._charge(source, self.costs.source.of(task.memory_bytes), freeze)
        self._charge(destination, self.costs.destination.of(task.memory_bytes), freeze)

    def age_seconds(self, task: Task) -> float:
        """The CPU time that a running task has had."""
        if task.thread is None:
            return 0.0
        return self._jobs[task.job].cpu_seconds - task.host.processor.left_seconds(task.thread)

    def _await(self, numbers: Iterator[int]) -> None:
        if (number := next(numbers, None)) is not None:
            self.clock.at(self._jobs[number].submit_seconds, partial(self._arrive, number, numbers), ARRIVALS)

    def _arrive(self, number: int, later: Iterator[int]) -> None:
        self._await(later)
        job = self._jobs[number]
        home = self.hosts[job.home % len(self.hosts)]
        if job.cpu_seconds < self._setting.short_seconds:
            home.load += job.tasks
            for _ in range(job.tasks):
                self._charge(home, job.cpu_seconds, partial(self._end_short, number, home))
        else:
            size_bytes = self._setting.task_bytes if job.memory_bytes is None else job.memory_bytes
            place = partial(self._strategy.place, Batch(number, home, job.tasks, size_bytes))
            self._charge(home, self.costs.submit_seconds * self._strategy.managed, place)
        self._strategy.born(home)

    def _charge(self, host: Host, cpu_seconds: float, then: Action) -> None:
        def done() -> None:
            host.count_outsiders(-1)
            self._strategy.changed(host)
            then()

        if cpu_seconds:
            host.count_outsiders(1)
            host.processor.add(cpu_seconds, done)
            self._strategy.changed(host)
        else:
            then()

    def _book(self, host: Host, task: Task, sign: int) -> None:
        host.load += sign
        host.booked_tasks += sign
        host.booked_bytes += sign * task.memory_bytes
        self._strategy.changed(host)

    def _run(self, task: Task, left_seconds: float) -> None:
        task.host.use_memory(task.memory_bytes)
        task.thread = task.host.processor.add(left_seconds, partial(self._end, task))
        self._strategy.changed(task.host)

    def _leave(self, task: Task) -> None:
        del task.host.tasks[task.id]
        task.host.use_memory(-task.memory_bytes)
        self._strategy.changed(task.host)

    def _end(self, task: Task) -> None:
        task.thread, self._ends[task.job] = None, self.clock.now
        self._book(task.heading or task.host, task, -1)
        self._leave(task)

    def _end_short(self, number: int, home: Host) -> None:
        home.load -= 1
        self._ends[number] = self.clock.now
        self._strategy.changed(home)
