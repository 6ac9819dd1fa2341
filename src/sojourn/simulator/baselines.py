"""The policies that Sojourn's policy is compared with. Unlike it, they see the exact state of every host."""

from heapq import heapify, heapreplace
from math import floor, inf, log

from sojourn.simulator.pool import SAMPLING_RANK, SimulatedHost, SimulatedPool, SimulatedTask, Strategy, SubmittedJob

_LARGEST_LOG = 600.0  # caps a cost's logarithm, so that a task far larger than a host's memory cannot overflow a float
_MIN_GAIN = 1 + 1e-9  # A smaller ratio is a rounding error.


def _relative_load(host: SimulatedHost, load: int) -> float:
    return load / (host.cores * host.speed)


class NoBalancing(Strategy):
    """Runs every task on the host where it was submitted, as if there were no Sojourn."""

    uses_sojourn = False

    def place(self, job: SubmittedJob) -> None:
        for index in range(job.tasks):
            self.pool.start(job, index, job.home)


class RoundRobin(Strategy):
    """Starts tasks on each host in turn, and never moves them."""

    _turn = 0

    def place(self, job: SubmittedJob) -> None:
        for index in range(job.tasks):
            self.pool.start(job, index, self.pool.hosts[self._turn % len(self.pool.hosts)])
            self._turn += 1


class LeastLoaded(Strategy):
    """Starts each task where it will run fastest, preferring its home in a tie, and never moves it."""

    def place(self, job: SubmittedJob) -> None:
        def rank(host: SimulatedHost) -> tuple[float, float, bool, int]:
            relative_load = _relative_load(host, host.load + 1)
            return max(relative_load, 1 / host.speed), relative_load, host is not job.home, host.number

        ranking = list(map(rank, self.pool.hosts))
        heapify(ranking)
        for index in range(job.tasks):
            self.pool.start(job, index, host := self.pool.hosts[ranking[0][-1]])
            heapreplace(ranking, rank(host))


class HarcholBalterDowney(Strategy):
    """Starts tasks at home, and moves old tasks away whenever a job is submitted on an overloaded host.

    A task moves to the least loaded host if its age is at least cost / (n - m). Here n is the load of the source, and m
    is the load of the destination including the task.
    """

    def place(self, job: SubmittedJob) -> None:
        for index in range(job.tasks):
            self.pool.start(job, index, job.home)
        self.submitted(job.home)

    def submitted(self, host: SimulatedHost) -> None:
        pool = self.pool
        if host.load <= host.cores:
            return
        running = [task for task in host.tasks.values() if task.thread and not task.destination]
        for task in sorted(running, key=pool.age_seconds, reverse=True):
            target = min(pool.hosts, key=lambda other: _relative_load(other, other.load + 1))
            gap = _relative_load(host, host.load) - max(_relative_load(target, target.load + 1), 1 / target.speed)
            if gap <= 0:
                break
            if pool.age_seconds(task) * gap >= pool.costs.move_seconds(task.memory_bytes):
                pool.move(task, target)


class OpportunityPlacement(Strategy):
    """Starts each task on the host where it adds the least cost, and never moves it.

    With n hosts, a host costs n^(share of its memory in use) + n^(load / L). L doubles whenever a host's load exceeds
    it. As in the published policy, a task's memory is known before the task starts.
    """

    def __init__(self, pool: SimulatedPool) -> None:
        super().__init__(pool)
        self._base, self._bound = len(pool.hosts), 1.0
        self._largest_power = _LARGEST_LOG / log(self._base + 1)

    def place(self, job: SubmittedJob) -> None:
        ranking = self._ranking(job.memory_bytes)
        for index in range(job.tasks):
            self.pool.start(job, index, host := self.pool.hosts[ranking[0][1]])
            if self._raise_bound(host):
                ranking = self._ranking(job.memory_bytes)
            else:
                heapreplace(ranking, (self._added_cost(host, job.memory_bytes, 1), host.number))

    def _ranking(self, size_bytes: int) -> list[tuple[float, int]]:
        return sorted((self._added_cost(host, size_bytes, 1), host.number) for host in self.pool.hosts)

    def _raise_bound(self, host: SimulatedHost) -> bool:
        before = self._bound
        while _relative_load(host, host.load) > self._bound:
            self._bound *= 2
        return self._bound > before

    def _added_cost(self, host: SimulatedHost, size_bytes: int, sign: int) -> float:
        """Return the cost that one more task would add to the host, or with `sign` -1, that an existing task adds."""
        memory = self._cost_step(host.planned_bytes / host.memory_bytes, sign * size_bytes / host.memory_bytes)
        load, step = _relative_load(host, host.load), _relative_load(host, sign)
        return memory + self._cost_step(load / self._bound, step / self._bound)

    def _cost_step(self, power: float, step: float) -> float:
        limit = self._largest_power
        low, high = (power, power + step) if step > 0 else (power + step, power)
        return float(self._base ** min(high, limit) - self._base ** min(low, limit - 1))


class OpportunityCost(OpportunityPlacement):
    """Places tasks as its base class does, and each second moves any that would cost less elsewhere, however slowly."""

    _rebalance_at = inf

    def changed(self, host: SimulatedHost) -> None:
        if self._rebalance_at == inf:
            self._rebalance_at = floor(self.pool.clock.now) + 1
            self.pool.clock.at(self._rebalance_at, self._rebalance, SAMPLING_RANK)

    def _rebalance(self) -> None:
        self._rebalance_at = inf
        threshold = min(self._added_cost(host, 0, 1) for host in self.pool.hosts) * _MIN_GAIN
        rankings: dict[int, list[tuple[float, int]]] = {}
        for host in self.pool.hosts:
            for task in [task for task in host.tasks.values() if task.thread and not task.destination]:
                if self._added_cost(host, task.memory_bytes, -1) > threshold and self._reassign(task, rankings):
                    rankings.clear()

    def _reassign(self, task: SimulatedTask, rankings: dict[int, list[tuple[float, int]]]) -> bool:
        if task.memory_bytes not in rankings:
            rankings[task.memory_bytes] = self._ranking(task.memory_bytes)
        cost, number = rankings[task.memory_bytes][0]
        if number == task.host.number or self._added_cost(task.host, task.memory_bytes, -1) <= cost * _MIN_GAIN:
            return False
        self.pool.move(task, self.pool.hosts[number])
        self._raise_bound(self.pool.hosts[number])
        return True
