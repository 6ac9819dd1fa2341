"""The cluster as it will be once the moves under way, and the decisions made so far, have happened."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from itertools import chain

from msgspec.structs import replace

from sojourn.model.hosts import HostState
from sojourn.policy import cost
from sojourn.policy.cores import CoreLedger, is_wide_enough
from sojourn.policy.decisions import Plan, PlanDecision
from sojourn.policy.snapshot import SMALL_MOVE_BYTES, HostView, PoolSnapshot, TaskView
from sojourn.text import format_size

MIN_LEAD_SECONDS = 15.0
SAFETY_FACTOR = 3.0  # a move or a checkpoint may take this many times its estimate
TOO_OLD = "its Sojourn is too old for batch jobs, time limits and output files"
_FEW_HOSTS, _MOVES_PER_CORE = 64, 4


def _with_ranks_equalised(tasks: tuple[TaskView, ...]) -> Iterable[TaskView]:
    """Give each rank of a parallel job the load of the busiest rank, up to one core, and the age of the oldest.

    A rank that waits for another rank looks idle, but needs its core as soon as the other rank runs faster.
    """
    busiest: dict[str, float] = defaultdict(float)
    oldest: dict[str, float] = defaultdict(float)
    for task in tasks:
        if task.gang:
            busiest[task.gang] = max(busiest[task.gang], min(task.load, 1.0))
            oldest[task.gang] = max(oldest[task.gang], task.cpu_seconds)
    if not busiest:
        return tasks
    return [
        replace(task, load=max(task.load, busiest[task.gang]), cpu_seconds=oldest[task.gang]) if task.gang else task
        for task in tasks
    ]


def _incompatible_shares(hosts: Iterable[HostView]) -> dict[frozenset[str], float]:
    """Return, for each instruction set, the share of hosts that a task cannot move to once it has run on that set."""
    kinds = Counter(host.instructions for host in hosts)
    total = kinds.total()
    return {kind: sum(count for other, count in kinds.items() if not kind <= other) / total for kind in kinds}


def _with_files(terms: cost.CostTerms, task: TaskView, name: str) -> cost.CostTerms:
    return terms._replace(files=cost.files(task)) if task.file_use and name != task.home else terms


class ProjectedState:
    """Tracks each host's load, memory, GPUs and moves while a plan is made, so each decision sees the earlier ones."""

    def __init__(self, snapshot: PoolSnapshot) -> None:
        self.snapshot, self.timing, self.plan = snapshot, snapshot.timing, Plan()
        fastest = max((host.speed for host in snapshot.hosts), default=1.0)
        self.hosts = {
            host.name: host if fastest == 1 else replace(host, speed=host.speed / fastest) for host in snapshot.hosts
        }
        self.load = defaultdict(float, {host.name: host.owner_load for host in snapshot.hosts})
        # `spare` is the memory that will be free once all moves are over, and `room` is the memory that can be given to
        # a task now. Memory that is requested but unused, or that a leaving task still holds, is missing only from
        # `room`.
        self.spare = defaultdict(int, {host.name: host.memory_room_bytes for host in snapshot.hosts})
        self.room = self.spare.copy()
        self.gpus = defaultdict(int, {host.name: host.gpus for host in snapshot.hosts})
        self.freeing_bytes: dict[str, int] = defaultdict(int)
        self.freeing_gpus: dict[str, int] = defaultdict(int)
        self.reserved_bytes: dict[str, int] = defaultdict(int)  # reserved for jobs that are waiting
        self.reserved_gpus: dict[str, int] = defaultdict(int)
        self.moving: dict[str, int] = defaultdict(int)
        self.links: dict[frozenset[str], int] = defaultdict(int)
        self._large_moves: Counter[str | frozenset[str]] = Counter()  # by host, and by link
        self._arrivals: dict[str, int] = defaultdict(int)  # the tasks that move to each host, less those that leave
        self.tasks_on: dict[str, list[TaskView]] = defaultdict(list)
        self.ranks: dict[str, Counter[str]] = defaultdict(Counter)  # the number of each gang's ranks on each host
        self.leaving: set[str] = set()  # tasks that are moving away or being stopped
        self.settled: set[str] = set()  # other tasks for which the batch queue has decided something
        # Cores are counted only if there are batch jobs.
        self.has_batch_jobs = any(one.batch_job for one in snapshot.requests) or any(
            t.batch_job for t in snapshot.tasks
        )
        self.ledger = CoreLedger(snapshot.hosts if self.has_batch_jobs else ())
        self.fewest_cpus = min((host.cpus for host in snapshot.hosts), default=1.0)
        self.all_cpus = sum(host.cpus for host in snapshot.hosts)
        self.units: dict[str, list[TaskView]] = defaultdict(list)
        # For each host that is reserved for priority jobs: the seconds until each job's kill signals are due.
        self.guaranteed: dict[str, list[float]] = {}
        self.all_mount_homes = all(host.mounts_homes for host in snapshot.hosts)
        self._incompatible = _incompatible_shares(snapshot.hosts)
        self._youths: dict[str, float] = {}
        self._lead_seconds: dict[str, float] = {}
        self._empty_bytes: dict[str, int] = {}
        self._sort_keys: dict[str, tuple[float, float, float, str]] = {}
        for task in _with_ranks_equalised(snapshot.tasks):
            self._add_task(task)
        self._owned: dict[int, list[str]] = defaultdict(list)
        for host in snapshot.hosts:
            if host.fresh and host.state is HostState.UP:
                self._sort_keys[host.name] = self._sort_key(host.name)
            elif host.fresh and host.state is HostState.OWNED:
                for uid in host.present:
                    insort(self._owned[uid], host.name)
        self._ranking = sorted(self._sort_keys.values())
        self.most_room = max((self.room[name] for name in chain(self._sort_keys, *self._owned.values())), default=0)

    def _add_task(self, task: TaskView) -> None:
        host = task.host
        self.tasks_on[host].append(task)
        if not (task.held or task.paused or task.suspended):  # avoids `is_frozen`, which is slow
            self.load[host] += task.load
        if self.has_batch_jobs:
            self.ledger.count(task, host)
        if task.requested_bytes or task.sampled_bytes is not None:
            sampled = task.memory_bytes if task.sampled_bytes is None else task.sampled_bytes
            self.room[host] -= max(0, task.size_bytes - sampled)
            self.spare[host] -= max(0, task.memory_bytes - sampled)
        if task.gpus:
            self.gpus[host] -= task.gpus
        if task.gang:
            self.ranks[task.gang][host] += 1
        if task.unit:
            self.units[task.unit].append(task)
        if task.destination:
            self._count_move(task, task.destination)
        elif task.leaving:
            self.mark_leaving(task)

    def _sort_key(self, name: str) -> tuple[float, float, float, str]:
        terms = self.terms(name, 1.0, 0)
        youth_term = terms.crowding and cost.YOUTH_WEIGHT * self.youth(name) * terms.crowding
        return sum(terms) + youth_term, self.load[name] - self.hosts[name].cpus, self.tasks_per_core(name), name

    def tasks_per_core(self, name: str) -> float:
        """Return how crowded the host would be with one more task, if all its idle tasks woke up."""
        host = self.hosts[name]
        owner_load = host.owner_load if host.steady_owner_load is None else host.steady_owner_load
        return (len(self.tasks_on.get(name, ())) + self._arrivals[name] + int(owner_load) + 1) / host.cpus

    def review_in(self, seconds: float) -> None:
        """Record that a batch job's rights change after this time, unless that time has passed."""
        if 0 < seconds < self.plan.review_in_seconds:
            self.plan.review_in_seconds = seconds

    def add_load(self, name: str, load: float) -> None:
        self.load[name] += load
        if name in self._sort_keys:
            del self._ranking[bisect_left(self._ranking, self._sort_keys[name])]
            self._sort_keys[name] = self._sort_key(name)
            insort(self._ranking, self._sort_keys[name])

    def terms(self, name: str, load: float, size_bytes: int, extra_load: float = 0.0) -> cost.CostTerms:
        """Return the cost of adding a task to the host."""
        host = self.hosts[name]
        others = self.load[name] + extra_load
        return cost.terms(host, others, self.spare[name], load, size_bytes, self._incompatible[host.instructions])

    def terms_after_move(self, task: TaskView, name: str, extra_load: float = 0.0) -> cost.CostTerms:
        """Return the cost that the task would have on another host."""
        return _with_files(self.terms(name, task.load, task.memory_bytes, extra_load), task, name)

    def current_terms(self, task: TaskView, extra_load: float = 0.0) -> cost.CostTerms:
        """Return the cost of the task on the host where it is now."""
        host = self.hosts[task.host]
        others = max(0.0, self.load[task.host] + extra_load - (0 if task.is_frozen else task.load))
        spare = self.spare[task.host] + task.memory_bytes
        terms = cost.terms(host, others, spare, task.load, task.memory_bytes, self._incompatible[host.instructions])
        return _with_files(terms, task, task.host)

    def core_share(self, name: str, extra_load: float = 0.0) -> float:
        """Return the share of a core that each runnable thread gets on the host, in cores of the fastest kind."""
        return 1 / cost.stretch(self.hosts[name], self.load[name] + extra_load)

    def cores(self, name: str) -> int:
        return max(1, int(self.hosts[name].cpus))

    def youth(self, name: str) -> float:
        """Return `cost.youth` of the youngest task that stays on the host, or 0 if no task stays."""
        if name not in self._youths:
            ages = [task.cpu_seconds for task in self.tasks_on.get(name, ()) if not task.destination]
            self._youths[name] = cost.youth(min(ages)) if ages else 0.0
        return self._youths[name]

    def must_leave(self, task: TaskView) -> bool:
        """Return whether the task cannot run on where it is. One that is stranded on a draining host can."""
        return task.held or (task.id in self.plan.evictions and task.id not in self.plan.stranded)

    def is_present(self, uid: int) -> bool:
        """Return whether the user is using some host as its owner. Such a host is open only to those who use it."""
        return uid in self._owned

    def open_hosts(self, uid: int, only: Set[str] | None = None) -> Iterator[str]:
        """Return the hosts that are open to the user and have fresh samples, roughly the cheapest first."""
        owned = [name for name in self._owned.get(uid, ()) if only is None or name in only]
        keys = self._ranking
        if only is not None and len(only) <= _FEW_HOSTS:
            keys = sorted(self._sort_keys[name] for name in only if name in self._sort_keys)
        return chain(owned, (key[-1] for key in keys if only is None or key[-1] in only))

    def empty_bytes(self, name: str) -> int:
        """Return the free memory that the host would have without any task."""
        if name not in self._empty_bytes:
            tasks = self.tasks_on[name]
            sampled = (task.memory_bytes if task.sampled_bytes is None else task.sampled_bytes for task in tasks)
            self._empty_bytes[name] = self.hosts[name].memory_room_bytes + sum(sampled)
        return self._empty_bytes[name]

    def lead_seconds(self, name: str) -> float:
        """Return how long before the host closes its tasks must begin to leave."""
        if name not in self._lead_seconds:
            moves_seconds = sum(self.timing.seconds(task.traffic_bytes) for task in self.tasks_on[name])
            self._lead_seconds[name] = MIN_LEAD_SECONDS + SAFETY_FACTOR * moves_seconds
        return self._lead_seconds[name]

    def is_closing(self, name: str, ahead_seconds: float = 0.0) -> bool:
        left = self.hosts[name].closes_in_seconds
        return left < float("inf") and left <= self.lead_seconds(name) + ahead_seconds

    def why_closed(self, name: str, uid: int, stay_seconds: float) -> str | None:
        """Return why the host takes no task from the user for a stay of this length, or None if it takes one."""
        host = self.hosts[name]
        if host.state is not HostState.UP and not (host.state is HostState.OWNED and uid in host.present):
            return f"it is {host.state}"
        return "it closes soon" if self.is_closing(name, stay_seconds) else None

    def why_no_files(self, name: str, home: str | None) -> str | None:
        """Return why a task with this home would not get its files on the host, or None if it would."""
        if self.hosts[name].mounts_homes or home in (None, name):
            return None
        return f"it cannot mount the files of the task's home, {home}"

    def need_bytes(self, task: TaskView) -> int:
        """Return the free memory that a destination needs to receive the task."""
        return max(task.requested_bytes, task.memory_bytes + min(task.memory_bytes, self.timing.overlap_bytes))

    def obstacle(self, task: TaskView, name: str, *, urgent: bool) -> str | None:
        """Return why the task cannot move to the host, or None if it can.

        An eviction is `urgent`, and accepts hosts that load balancing would not.
        """
        return self.why_unfit(task, name, urgent=urgent) or (None if urgent else self.why_no_cores(task, name))

    def why_no_cores(self, task: TaskView, name: str) -> str | None:
        """Return why the task would get in the way of the batch jobs on the host, or None if it would not."""
        if task.cores:
            return self.ledger.obstacle(name, task.cores)
        return "its cores are kept for a job that waits" if self.ledger.kept.get(name) else None

    def why_unfit(self, task: TaskView, name: str, *, urgent: bool) -> str | None:
        """Return why the task cannot move to the host even if cores are free there, or None if it can."""
        size = self.need_bytes(task)
        stay_seconds = SAFETY_FACTOR * self.timing.seconds(task.traffic_bytes) if urgent else cost.CLOSING_SECONDS
        host = self.hosts[name]
        if task.hosts is not None and name not in task.hosts:
            return "the job is limited to other hosts"
        if task.needs_batch_host and not host.runs_batch_jobs:
            return TOO_OLD
        if task.cores and not is_wide_enough(host.cpus, task.cores):
            return self.ledger.obstacle(name, task.cores)
        if closed := self.why_no_files(name, task.home) or self.why_closed(name, task.uid, stay_seconds):
            return closed
        if not host.fresh:
            return "its monitor is silent"
        if name in (task.refused_by if urgent else task.avoided_hosts):
            return "it recently refused the task"
        if task.host in self.hosts and not self.hosts[task.host].instructions <= host.instructions:
            return "its processor lacks instructions that the task may be using, or has other registers"
        if size > self.room[name]:
            return f"it has {format_size(max(0, self.room[name]))} of memory to spare, of {format_size(size)} needed"
        if size > self.room[name] - self.reserved_bytes[name]:
            return "its memory is kept for a job that waits"
        if task.gang and not urgent and self.would_share_core(task, name):
            return "the task would share a core with another rank"
        return None

    def would_share_core(self, task: TaskView, name: str) -> bool:
        """Return whether moving the rank to the host would make it share a core with another rank for no gain.

        Two ranks on one core take turns at every step. That is accepted only if the source has more ranks for each core
        than the destination would have.
        """
        ranks = self.ranks[task.gang or ""]
        crowding = (ranks[name] + 1) / self.cores(name)
        return crowding > 1 and (task.host not in self.hosts or crowding >= ranks[task.host] / self.cores(task.host))

    def has_move_slot(self, source: str, destination: str) -> bool:
        """Return whether both hosts, and the link between them, can take part in one more move."""
        hosts_free = max(self.moving[source], self.moving[destination]) < self.snapshot.moves_per_host
        return hosts_free and self.links.get(frozenset((source, destination)), 0) < self.snapshot.moves_per_link

    def has_eviction_slot(self, task: TaskView, destination: str) -> bool:
        """Like `has_move_slot`, for a task that must leave. Small moves barely use the link, so more run at once."""
        snapshot, link = self.snapshot, frozenset((task.host, destination))
        large, is_link_free = (
            self._large_moves,
            self.links[link] < snapshot.small_eviction_factor * snapshot.moves_per_link,
        )
        if not (is_link_free and self.may_evict_more(task.host) and self.may_evict_more(destination)):
            return False
        hosts_free = max(large[task.host], large[destination]) < snapshot.moves_per_host
        return task.traffic_bytes < SMALL_MOVE_BYTES or (hosts_free and large[link] < snapshot.moves_per_link)

    def may_evict_more(self, name: str) -> bool:
        """Return whether the host can take part in one more eviction. Too many for its cores would only be slower."""
        usual, cpus = self.snapshot.moves_per_host, self.hosts[name].cpus if name in self.hosts else 0
        return self.moving[name] < max(usual, min(self.snapshot.small_eviction_factor * usual, _MOVES_PER_CORE * cpus))

    def move(self, task: TaskView, destination: str, sentence: str) -> None:
        self._count_move(task, destination)
        self.plan.moves.append(PlanDecision(task.id, destination, sentence))

    def _count_move(self, task: TaskView, destination: str) -> None:
        self.mark_leaving(task)
        self._count_slots(task, destination, 1)
        self.room[destination] -= task.size_bytes
        self.spare[destination] -= task.memory_bytes
        self.add_load(task.host, 0 if task.is_frozen else -task.load)
        self.add_load(destination, 0 if task.paused or task.suspended else task.load)
        self.ledger.count(task, destination)
        if task.gang:
            self.ranks[task.gang].update({task.host: -1, destination: 1})

    def _count_slots(self, task: TaskView, destination: str, sign: int) -> None:
        link = frozenset((task.host, destination))
        self.moving[task.host] += sign
        self.moving[destination] += sign
        self.links[link] += sign
        self._arrivals[task.host] -= sign
        self._arrivals[destination] += sign
        if task.traffic_bytes >= SMALL_MOVE_BYTES:
            self._large_moves.update(dict.fromkeys((task.host, destination, link), sign))

    def cancel_move(self, task: TaskView, destination: str) -> None:
        """Take a move out of this plan. The task still counts as leaving, because it is stopped instead."""
        self.plan.moves.remove(next(move for move in self.plan.moves if move.task == task.id))
        self._count_slots(task, destination, -1)
        self.room[destination] += task.size_bytes
        self.spare[destination] += task.memory_bytes
        self.add_load(destination, 0 if task.paused or task.suspended else -task.load)
        self.ledger.count(task, destination, -1)

    def mark_leaving(self, task: TaskView) -> None:
        """Count the task's memory and GPUs as soon to be free. No other task gets them until the task has gone."""
        if task.id not in self.leaving:
            self.leaving.add(task.id)
            if self.has_batch_jobs:
                self.ledger.count_departure(task)
            self.spare[task.host] += task.memory_bytes
            self.freeing_bytes[task.host] += task.size_bytes
            self.freeing_gpus[task.host] += task.gpus
