"""The balancer's own policy in a simulated pool. It sees what monitors and migrators would have told it, and no more.

Hosts are sampled once a second and planned for twice a second. Rounds in which nothing would happen are left out.
"""

from collections import deque
from dataclasses import dataclass
from math import floor, inf

from msgspec.structs import replace

from sojourn import policy
from sojourn.balancer.state.observations import HostNotes
from sojourn.model.hosts import HostAvailability, Sample
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.policy import balancing, learning
from sojourn.simulator.pool import LOOKS, Batch, Host, Pool, Strategy, Task
from sojourn.text import GIB

SAMPLE_SECONDS, ROUND_SECONDS = 1.0, 0.5
_ROUND_OFFSET_SECONDS = ROUND_SECONDS / 2  # the mean wait from a sample to the next round
_AGES_SECONDS = 1e12


@dataclass(slots=True)
class _Seen:
    """Of a task."""

    memory_bytes: int = 0
    samples: int = 0  # on its present host. The monitor's rates need two looks
    measured: bool = False
    moved_at: float = -inf
    came_from: str | None = None


class Balancer(Strategy):
    automatic = True
    skips = True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._hosts = {host.name: host for host in pool.hosts}
        self._notes = {host: HostNotes(standing=HostAvailability(speed=host.speed)) for host in pool.hosts}
        self._seen: dict[Host, dict[str, _Seen]] = {host: {} for host in pool.hosts}
        self._queue: deque[tuple[Batch, policy.Request, float]] = deque()
        self._first_since = 0.0
        # A balancer keeps what it has learned, so this one begins with what a move takes between idle hosts.
        least_seconds = pool.costs.move_seconds(0)
        rate = GIB / max(pool.costs.move_seconds(GIB) - least_seconds, 1e-6)
        self._prices = policy.Prices(least_seconds, rate)
        self._views: dict[Host, policy.Host] = {}
        self._ripe: dict[Host, list[policy.Task]] = {}  # its tasks, as if each had run and rested for ages
        self._most: dict[Host, float] = {}  # these two are the policy's bounds
        self._least: dict[Host, float] = {}
        self._unsettled: dict[Host, None] = dict.fromkeys(pool.hosts)  # whose next sample may differ from its last
        self._stale: dict[Host, None] = {}  # whose views have to be made again
        self._could_act: bool | None = None  # given time; None until that has been tried on the present views
        self._sampling = self._planning = False
        self._sample()

    def place(self, batch: Batch) -> None:
        newcomers = (policy.Newcomer(str(part), origin=batch.home.name) for part in range(batch.tasks))
        if not self._queue:
            self._first_since = self.pool.clock.now
        self._queue.append((batch, policy.Request(f"j{batch.number}", tuple(newcomers)), self.pool.clock.now))
        self._refresh()
        plan = policy.plan(self._snapshot(automatic=False, ripe=False))
        self._start(plan, only=batch)
        self._could_act = None
        self._await_round()

    def changed(self, host: Host) -> None:
        self._unsettled[host] = self._stale[host] = None
        self._await_sample()
        self._await_round()

    def moved(self, task: Task, source: Host, seconds: float) -> None:
        seen = self._seen[source].pop(task.id, None) or _Seen(task.memory_bytes)
        seen.samples, seen.moved_at, seen.came_from = 0, self.pool.clock.now, source.name
        self._seen[task.host][task.id] = seen
        move = MoveInfo("", task.id, source.name, task.host.name, MoveOutcome.MOVED, 0.0, 0)
        self._prices = learning.learn(
            self._prices, [replace(move, total_seconds=seconds, bytes_sent=task.memory_bytes)]
        )

    def _await_sample(self) -> None:
        if not self._sampling:
            self._sampling, clock = True, self.pool.clock
            clock.at((floor(clock.now / SAMPLE_SECONDS) + 1) * SAMPLE_SECONDS, self._sample, LOOKS)

    def _await_round(self) -> None:
        if not self._planning and (self.automatic or self._queue):
            self._planning, clock = True, self.pool.clock
            rounds = floor((clock.now - _ROUND_OFFSET_SECONDS) / ROUND_SECONDS) + 1
            clock.at(rounds * ROUND_SECONDS + _ROUND_OFFSET_SECONDS, self._round, LOOKS)

    def _sample(self) -> None:
        self._sampling, hosts = False, self._unsettled if self.skips else self.pool.hosts
        self._stale.update(dict.fromkeys(hosts))
        self._unsettled = {host: None for host in hosts if not self._observe(host)}
        if self._unsettled or self._works_on():
            self._await_sample()
        self._await_round()

    def _works_on(self) -> bool:
        return not self.skips and any(host.tasks for host in self.pool.hosts)

    def _observe(self, host: Host) -> bool:
        """Says whether further samples would show the same, until something changes there."""
        notes, load = self._notes[host], round(host.outside_seconds() / SAMPLE_SECONDS, 2)
        notes.sample = Sample(host.cores, load, host.memory_bytes, max(0, host.memory_bytes - host.used_bytes))
        earlier, measured = self._seen[host], True
        self._seen[host] = {}
        for task in host.tasks.values():
            seen = self._seen[host][task.id] = earlier.get(task.id) or _Seen()
            if task.thread:
                seen.memory_bytes, seen.samples = task.memory_bytes, seen.samples + 1
                seen.measured |= seen.samples > 1
            measured &= seen.samples > 1
        notes.note_load(load, amid_own_work=not measured)
        return measured and not (host.outsiders or notes.bustle or any(notes.owner_loads))

    def _refresh(self) -> None:
        for host in self._stale:
            view = self._views[host] = self._notes[host].view(host.name, (), 0, True, 0.0)
            self._ripe[host], self._could_act = self._tasks(host, _AGES_SECONDS), None
            load = view.owner_load + host.booked_tasks * policy.NEW_TASK_LOAD
            least_spare_bytes = view.memory_room_bytes - host.booked_bytes
            most, self._least[host] = balancing.bounds(view, load, least_spare_bytes, policy.NEW_TASK_LOAD)
            self._most[host] = most if host.tasks else 0.0
        self._stale.clear()

    def _tasks(self, host: Host, ahead_seconds: float) -> list[policy.Task]:
        now, unseen, views = self.pool.clock.now, _Seen(), []
        since_report = now % SAMPLE_SECONDS * host.speed * min(1.0, host.cores / max(1, len(host.tasks)))
        for task in host.tasks.values():
            seen = self._seen[host].get(task.id, unseen)
            views.append(
                policy.Task(
                    task.id,
                    host.name,
                    policy.NEW_TASK_LOAD,
                    max(0.0, self.pool.age_seconds(task) - since_report) + ahead_seconds,
                    seen.memory_bytes,
                    movable=seen.measured and not task.heading,
                    heading=task.heading.name if task.heading else None,
                    came_from=seen.came_from,
                    rested_seconds=now - seen.moved_at + ahead_seconds,
                    sampled_bytes=None if seen.samples > 1 else 0,
                )
            )
        return views

    def _snapshot(self, *, automatic: bool, ripe: bool) -> policy.Snapshot:
        now = self.pool.clock.now
        by_host = self._ripe.values() if ripe else (self._tasks(host, 0.0) for host in self.pool.hosts if host.tasks)
        requests = [replace(request, waited_seconds=now - since) for _, request, since in self._queue]
        if requests:
            requests[0] = replace(requests[0], first_seconds=now - self._first_since)
        tasks = tuple(task for tasks in by_host for task in tasks)
        return policy.Snapshot(tuple(self._views.values()), tasks, tuple(requests), automatic, self._prices)

    def _round(self) -> None:
        self._planning = False
        self._refresh()
        if not self.skips or self._might_act():
            plan = policy.plan(self._snapshot(automatic=self.automatic, ripe=False))
            self._start(plan)
            tasks = {task.id: task for host in self.pool.hosts for task in host.tasks.values()} if plan.moves else {}
            for decision in plan.moves:
                self.pool.move(tasks[decision.task], self._hosts[decision.host])
            if self.skips or self._queue or self._works_on():
                self._await_round()

    def _might_act(self) -> bool:
        """Between changes only ages and rests grow, and those can only lift an objection to a move."""
        if self._could_act is None:
            self._could_act = False
            if self._queue or (self.automatic and max(self._most.values()) > min(self._least.values())):
                plan = policy.plan(self._snapshot(automatic=self.automatic, ripe=True))
                self._could_act = bool(plan.moves or plan.starts)
        return self._could_act

    def _start(self, plan: policy.Plan, only: Batch | None = None) -> None:
        for entry in list(self._queue):
            batch, request, _ = entry
            if request.id in plan.starts and only in (None, batch):
                if entry is self._queue[0]:
                    self._first_since = self.pool.clock.now
                self._queue.remove(entry)
                for decision in plan.starts[request.id]:
                    self.pool.start(batch, int(decision.task), self._hosts[decision.host])


class BalancerWithoutMoves(Balancer):
    """As with `balance.automatic = false`."""

    automatic = False
