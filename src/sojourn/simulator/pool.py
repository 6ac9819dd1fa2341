"""Simulated hosts that run a trace's jobs, and pay for each start and move. A strategy decides where tasks go."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from sojourn.model.record import Record
from sojourn.simulator.costs import BASE_BYTES, Costs
from sojourn.simulator.processor import Action, Clock, Processor, Thread
from sojourn.simulator.workload import Job, Machine

THRASHING_SLOWDOWN = 10.0  # how many times slower a host is while its tasks need more memory than it has
# Ranks for the clock. At one instant, threads end first, then jobs arrive, and then hosts are sampled.
ARRIVAL_RANK, SAMPLING_RANK = 1, 2


class SimulationSettings(Record, frozen=True):
    """Holds the hosts, costs and defaults of a simulation."""

    machines: tuple[Machine, ...]
    costs: Costs = Costs()
    short_seconds: float = 1.0  # A shorter job is not worth a start, and runs at home as its owner's load.
    task_bytes: int = BASE_BYTES  # a task's memory, if the trace does not give it


class SimulationResult(Record, frozen=True):
    """Holds what one simulation measured."""

    # For each job, the time from its submission to the end of its last task, divided by its CPU time.
    slowdowns: list[float]
    moves: int


class SimulatedHost:
    """Tracks the processor, memory and tasks of one host in the simulation."""

    def __init__(self, clock: Clock, number: int, machine: Machine, fastest: float) -> None:
        self.number, self.name = number, f"h{number + 1}"
        self.cores, self.speed, self.memory_bytes = machine.cores, machine.speed / fastest, machine.memory_bytes
        self.processor = Processor(clock, self.cores, self.speed)
        # Each task is listed from the order to start it until it ends or runs elsewhere.
        self.tasks: dict[str, SimulatedTask] = {}
        self.used_bytes = 0
        self.planned_tasks = self.planned_bytes = 0  # the totals once all starts and moves under way are done
        self.load = 0  # the planned tasks plus the threads of short jobs
        self.other_threads = 0  # threads outside any task: short jobs, and the daemons' work
        self._clock, self._other_seconds, self._counted_at = clock, 0.0, 0.0

    def take_other_seconds(self) -> float:
        """Return the total time for which threads outside tasks have been runnable since the previous call."""
        self.add_other_threads(0)
        seconds, self._other_seconds = self._other_seconds, 0.0
        return seconds

    def add_other_threads(self, change: int) -> None:
        self._other_seconds += self.other_threads * (self._clock.now - self._counted_at)
        self._counted_at = self._clock.now
        self.other_threads += change

    def use_memory(self, more_bytes: int) -> None:
        self.used_bytes += more_bytes
        self.processor.set_speed(self.speed / THRASHING_SLOWDOWN if self.used_bytes > self.memory_bytes else self.speed)


@dataclass(frozen=True, slots=True)
class SubmittedJob:
    """Describes a job to a strategy, which must not know the job's length."""

    number: int
    home: SimulatedHost
    tasks: int
    memory_bytes: int


@dataclass(eq=False, slots=True)
class SimulatedTask:
    """Tracks where one task is, and where it is moving to."""

    id: str
    job: int
    memory_bytes: int
    host: SimulatedHost
    thread: Thread | None = None  # None while the task is starting or frozen
    destination: SimulatedHost | None = None


class Strategy:
    """Serves as the base of all policies. The pool calls its hooks, and it calls the pool's `start` and `move`."""

    uses_sojourn = True  # If False, there is no Sojourn, and a start costs nothing.

    def __init__(self, pool: "SimulatedPool") -> None:
        self.pool = pool

    def place(self, job: SubmittedJob) -> None:
        raise NotImplementedError

    def submitted(self, host: SimulatedHost) -> None:
        """React to a job of any length being submitted on the host."""

    def changed(self, host: SimulatedHost) -> None:
        """React to a thread or a task arriving on the host or leaving it."""

    def moved(self, task: SimulatedTask, source: SimulatedHost, seconds: float) -> None:
        """React to a task having resumed on its new host."""


class SimulatedPool:
    """Runs one simulation: it submits a trace's jobs on time, and carries out a strategy's starts and moves."""

    def __init__(self, jobs: Sequence[Job], settings: SimulationSettings, strategy: type[Strategy]) -> None:
        self.clock, self.costs = Clock(), settings.costs
        machines, fastest = settings.machines, max(machine.speed for machine in settings.machines)
        self.hosts = [SimulatedHost(self.clock, number, machine, fastest) for number, machine in enumerate(machines)]
        self._jobs, self._settings = jobs, settings
        self._end_times, self._moves = [0.0] * len(jobs), 0
        self._strategy = strategy(self)

    def run(self) -> SimulationResult:
        self._schedule_arrival(iter(range(len(self._jobs))))
        self.clock.run()
        pairs = zip(self._jobs, self._end_times, strict=True)
        return SimulationResult([(end - job.submit_seconds) / job.cpu_seconds for job, end in pairs], self._moves)

    def start(self, job: SubmittedJob, index: int, host: SimulatedHost) -> None:
        task = SimulatedTask(f"j{job.number}.{index}", job.number, job.memory_bytes, host)
        host.tasks[task.id] = task
        self._count_planned(host, task, 1)
        begin = partial(self._run, task, self._jobs[task.job].cpu_seconds)
        self._charge(host, self.costs.start_seconds * self._strategy.uses_sojourn, begin)

    def move(self, task: SimulatedTask, destination: SimulatedHost) -> None:
        """Move a task.

        It keeps running while both hosts spend CPU time on the move, and is then frozen. If the task ends before the
        freeze, that CPU time is wasted.
        """
        source, began, parts_left = task.host, self.clock.now, 2
        task.destination = destination
        self._count_planned(source, task, -1)
        self._count_planned(destination, task, 1)
        self._moves += 1

        def freeze() -> None:
            nonlocal parts_left
            parts_left -= 1
            if not parts_left and task.thread:
                left_seconds = source.processor.left_seconds(task.thread)
                source.processor.remove(task.thread)
                task.thread = None
                thaw_at = self.clock.now + self.costs.freeze.seconds_for(task.memory_bytes)
                self.clock.at(thaw_at, partial(thaw, left_seconds))

        def thaw(left_seconds: float) -> None:
            self._leave(task)
            task.host, task.destination, destination.tasks[task.id] = destination, None, task
            self._run(task, left_seconds)
            self._strategy.moved(task, source, self.clock.now - began)

        self._charge(source, self.costs.source.seconds_for(task.memory_bytes), freeze)
        self._charge(destination, self.costs.destination.seconds_for(task.memory_bytes), freeze)

    def age_seconds(self, task: SimulatedTask) -> float:
        """Return the CPU time that a running task has used."""
        if task.thread is None:
            return 0.0
        return self._jobs[task.job].cpu_seconds - task.host.processor.left_seconds(task.thread)

    def _schedule_arrival(self, numbers: Iterator[int]) -> None:
        if (number := next(numbers, None)) is not None:
            self.clock.at(self._jobs[number].submit_seconds, partial(self._arrive, number, numbers), ARRIVAL_RANK)

    def _arrive(self, number: int, later: Iterator[int]) -> None:
        self._schedule_arrival(later)
        job = self._jobs[number]
        home = self.hosts[job.home % len(self.hosts)]
        if job.cpu_seconds < self._settings.short_seconds:
            home.load += job.tasks
            for _ in range(job.tasks):
                self._charge(home, job.cpu_seconds, partial(self._end_short, number, home))
        else:
            size_bytes = self._settings.task_bytes if job.memory_bytes is None else job.memory_bytes
            place = partial(self._strategy.place, SubmittedJob(number, home, job.tasks, size_bytes))
            self._charge(home, self.costs.submit_seconds * self._strategy.uses_sojourn, place)
        self._strategy.submitted(home)

    def _charge(self, host: SimulatedHost, cpu_seconds: float, then: Action) -> None:
        """Run `cpu_seconds` of work outside any task on the host, and then call `then`."""

        def done() -> None:
            host.add_other_threads(-1)
            self._strategy.changed(host)
            then()

        if cpu_seconds:
            host.add_other_threads(1)
            host.processor.add(cpu_seconds, done)
            self._strategy.changed(host)
        else:
            then()

    def _count_planned(self, host: SimulatedHost, task: SimulatedTask, sign: int) -> None:
        host.load += sign
        host.planned_tasks += sign
        host.planned_bytes += sign * task.memory_bytes
        self._strategy.changed(host)

    def _run(self, task: SimulatedTask, left_seconds: float) -> None:
        task.host.use_memory(task.memory_bytes)
        task.thread = task.host.processor.add(left_seconds, partial(self._end, task))
        self._strategy.changed(task.host)

    def _leave(self, task: SimulatedTask) -> None:
        del task.host.tasks[task.id]
        task.host.use_memory(-task.memory_bytes)
        self._strategy.changed(task.host)

    def _end(self, task: SimulatedTask) -> None:
        task.thread, self._end_times[task.job] = None, self.clock.now
        self._count_planned(task.destination or task.host, task, -1)
        self._leave(task)

    def _end_short(self, number: int, home: SimulatedHost) -> None:
        home.load -= 1
        self._end_times[number] = self.clock.now
        self._strategy.changed(home)
