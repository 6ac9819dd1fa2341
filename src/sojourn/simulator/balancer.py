"""Runs the balancer's real policy in a simulated pool.

Hosts are sampled once a second, and the policy plans twice a second. Rounds in which nothing would happen are skipped.
"""

from collections import deque
from dataclasses import dataclass
from math import floor, inf

from msgspec.structs import replace

from sojourn import policy
from sojourn.balancer.state.observations import HostTracker
from sojourn.model.hosts import HostAvailability, Sample
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.policy import balancing, learning
from sojourn.simulator.pool import SAMPLING_RANK, SimulatedHost, SimulatedPool, SimulatedTask, Strategy, SubmittedJob

SAMPLE_SECONDS, ROUND_SECONDS = 1.0, 0.5
_ROUND_OFFSET_SECONDS = ROUND_SECONDS / 2  # the mean wait from a sample to the next round
_FOREVER_SECONDS = 1e12


@dataclass(slots=True)
class _Observed:
    """Holds what the balancer has observed of a task."""

    memory_bytes: int = 0
    samples: int = 0  # samples on the task's current host; the monitor needs two to compute a rate
    measured: bool = False
    moved_at: float = -inf
    came_from: str | None = None


class SimulatedBalancer(Strategy):
    """Places and moves tasks with the real policy, which sees only what monitors and migrators would report."""

    automatic = True
    skips_idle_rounds = True

    def __init__(self, pool: SimulatedPool) -> None:
        super().__init__(pool)
        self._hosts = {host.name: host for host in pool.hosts}
        self._trackers = {host: HostTracker(availability=HostAvailability(speed=host.speed)) for host in pool.hosts}
        self._observed: dict[SimulatedHost, dict[str, _Observed]] = {host: {} for host in pool.hosts}
        self._queue: deque[tuple[SubmittedJob, policy.StartRequest, float]] = deque()
        self._first_since = 0.0
        self._timing = pool.costs.timing()
        self._views: dict[SimulatedHost, policy.HostView] = {}
        # Each host's tasks, as if all were very old and had not moved lately.
        self._aged: dict[SimulatedHost, list[policy.TaskView]] = {}
        # These hold the two figures of `balancing.bounds` for each host.
        self._stay_costs: dict[SimulatedHost, float] = {}
        self._move_costs: dict[SimulatedHost, float] = {}
        # Hosts whose next sample may differ from their last.
        self._unsettled: dict[SimulatedHost, None] = dict.fromkeys(pool.hosts)
        self._stale: dict[SimulatedHost, None] = {}  # hosts whose views must be rebuilt
        # Whether the policy would act on the current views once enough time had passed, or None if not yet computed.
        self._could_act: bool | None = None
        self._sampling = self._planning = False
        self._sample()

    def place(self, job: SubmittedJob) -> None:
        new_tasks = tuple(policy.NewTask(str(index), origin=job.home.name) for index in range(job.tasks))
        if not self._queue:
            self._first_since = self.pool.clock.now
        self._queue.append((job, policy.StartRequest(f"j{job.number}", new_tasks), self.pool.clock.now))
        self._refresh()
        plan = policy.plan(self._snapshot(automatic=False, aged=False))
        self._start(plan, only=job)
        self._could_act = None
        self._schedule_round()

    def changed(self, host: SimulatedHost) -> None:
        self._unsettled[host] = self._stale[host] = None
        self._schedule_sample()
        self._schedule_round()

    def moved(self, task: SimulatedTask, source: SimulatedHost, seconds: float) -> None:
        observed = self._observed[source].pop(task.id, None) or _Observed(task.memory_bytes)
        observed.samples, observed.moved_at, observed.came_from = 0, self.pool.clock.now, source.name
        self._observed[task.host][task.id] = observed
        move = MoveInfo("", task.id, source.name, task.host.name, MoveOutcome.MOVED, 0.0, 0)
        move = replace(move, total_seconds=seconds, bytes_sent=task.memory_bytes)
        self._timing = learning.learn(self._timing, [move])

    def _schedule_sample(self) -> None:
        if not self._sampling:
            self._sampling, clock = True, self.pool.clock
            clock.at((floor(clock.now / SAMPLE_SECONDS) + 1) * SAMPLE_SECONDS, self._sample, SAMPLING_RANK)

    def _schedule_round(self) -> None:
        if not self._planning and (self.automatic or self._queue):
            self._planning, clock = True, self.pool.clock
            rounds = floor((clock.now - _ROUND_OFFSET_SECONDS) / ROUND_SECONDS) + 1
            clock.at(rounds * ROUND_SECONDS + _ROUND_OFFSET_SECONDS, self._round, SAMPLING_RANK)

    def _sample(self) -> None:
        self._sampling, hosts = False, self._unsettled if self.skips_idle_rounds else self.pool.hosts
        self._stale.update(dict.fromkeys(hosts))
        self._unsettled = {host: None for host in hosts if not self._observe(host)}
        if self._unsettled or self._must_keep_polling():
            self._schedule_sample()
        self._schedule_round()

    def _must_keep_polling(self) -> bool:
        return not self.skips_idle_rounds and any(host.tasks for host in self.pool.hosts)

    def _observe(self, host: SimulatedHost) -> bool:
        """Sample a host, and return whether further samples would be the same until something changes on the host."""
        tracker, load = self._trackers[host], round(host.take_other_seconds() / SAMPLE_SECONDS, 2)
        tracker.sample = Sample(host.cores, load, host.memory_bytes, max(0, host.memory_bytes - host.used_bytes))
        earlier, measured = self._observed[host], True
        self._observed[host] = {}
        for task in host.tasks.values():
            observed = self._observed[host][task.id] = earlier.get(task.id) or _Observed()
            if task.thread:
                observed.memory_bytes, observed.samples = task.memory_bytes, observed.samples + 1
                observed.measured |= observed.samples > 1
            measured &= observed.samples > 1
        tracker.record_owner_load(load, amid_own_work=not measured)
        return measured and not (host.other_threads or tracker.owner_activity or any(tracker.owner_loads))

    def _refresh(self) -> None:
        for host in self._stale:
            view = self._views[host] = self._trackers[host].view(host.name, (), 0, True, 0.0)
            self._aged[host], self._could_act = self._tasks(host, _FOREVER_SECONDS), None
            load = view.owner_load + host.planned_tasks * policy.NEW_TASK_LOAD
            least_spare_bytes = view.memory_room_bytes - host.planned_bytes
            stay_cost, self._move_costs[host] = balancing.bounds(view, load, least_spare_bytes, policy.NEW_TASK_LOAD)
            self._stay_costs[host] = stay_cost if host.tasks else 0.0
        self._stale.clear()

    def _tasks(self, host: SimulatedHost, ahead_seconds: float) -> list[policy.TaskView]:
        now, unobserved, views = self.pool.clock.now, _Observed(), []
        since_report = now % SAMPLE_SECONDS * host.speed * min(1.0, host.cores / max(1, len(host.tasks)))
        for task in host.tasks.values():
            observed = self._observed[host].get(task.id, unobserved)
            view = policy.TaskView(
                task.id,
                host.name,
                policy.NEW_TASK_LOAD,
                max(0.0, self.pool.age_seconds(task) - since_report) + ahead_seconds,
                observed.memory_bytes,
                movable=observed.measured and not task.destination,
                destination=task.destination.name if task.destination else None,
                previous_host=observed.came_from,
                since_move_seconds=now - observed.moved_at + ahead_seconds,
                sampled_bytes=None if observed.samples > 1 else 0,
            )
            views.append(view)
        return views

    def _snapshot(self, *, automatic: bool, aged: bool) -> policy.PoolSnapshot:
        now = self.pool.clock.now
        by_host = self._aged.values() if aged else (self._tasks(host, 0.0) for host in self.pool.hosts if host.tasks)
        requests = [replace(request, waited_seconds=now - since) for _, request, since in self._queue]
        if requests:
            requests[0] = replace(requests[0], head_seconds=now - self._first_since)
        tasks = tuple(task for tasks in by_host for task in tasks)
        return policy.PoolSnapshot(tuple(self._views.values()), tasks, tuple(requests), automatic, self._timing)

    def _round(self) -> None:
        self._planning = False
        self._refresh()
        if not self.skips_idle_rounds or self._might_act():
            plan = policy.plan(self._snapshot(automatic=self.automatic, aged=False))
            self._start(plan)
            tasks = {task.id: task for host in self.pool.hosts for task in host.tasks.values()} if plan.moves else {}
            for decision in plan.moves:
                self.pool.move(tasks[decision.task], self._hosts[decision.host])
            if self.skips_idle_rounds or self._queue or self._must_keep_polling():
                self._schedule_round()

    def _might_act(self) -> bool:
        """Return whether the policy could start or move a task before the next change.

        Between changes, only the tasks' ages and their times since the last move grow, and that can only allow more
        moves. One plan with very old tasks therefore answers the question.
        """
        if self._could_act is None:
            self._could_act = False
            if self._queue or (self.automatic and max(self._stay_costs.values()) > min(self._move_costs.values())):
                plan = policy.plan(self._snapshot(automatic=self.automatic, aged=True))
                self._could_act = bool(plan.moves or plan.starts)
        return self._could_act

    def _start(self, plan: policy.Plan, only: SubmittedJob | None = None) -> None:
        for entry in list(self._queue):
            job, request, _ = entry
            if request.id in plan.starts and only in (None, job):
                if entry is self._queue[0]:
                    self._first_since = self.pool.clock.now
                self._queue.remove(entry)
                for decision in plan.starts[request.id]:
                    self.pool.start(job, int(decision.task), self._hosts[decision.host])


class BalancerWithoutMoves(SimulatedBalancer):
    """Places tasks but never moves them, like a balancer with `balance.automatic = false`."""

    automatic = False
