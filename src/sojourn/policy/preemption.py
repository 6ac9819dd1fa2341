"""Chooses the guests that leave a host for priority jobs: as few as possible, and by the gentlest method."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from sojourn.policy import eviction
from sojourn.policy.eviction import ATTEMPT_SECONDS, START_SECONDS, Eviction
from sojourn.policy.projected_state import SAFETY_FACTOR, ProjectedState
from sojourn.policy.snapshot import StartRequest, TaskView

_LONG_SECONDS = 3600.0


class Demand(NamedTuple):
    """The memory and GPUs that must be free on a host for a priority job and for the jobs ahead of it there."""

    request: StartRequest
    size_bytes: int
    gpus: int
    signal_in_seconds: float


class Harm(NamedTuple):
    """What a set of evictions costs the guests. The fields are compared in order, so the worst comes first."""

    signals: float
    lost_seconds: float  # the CPU time that the signalled tasks lose
    checkpoints: float
    moves: float


class _Victim(NamedTuple):
    """One task, or all the tasks on the host that can only be stopped together, and how to evict them."""

    method: Eviction
    tasks: tuple[TaskView, ...]


class Preemption:
    """Chooses and evicts the guests of one host that belongs to a priority group."""

    def __init__(self, state: ProjectedState, name: str, arriving: Sequence[TaskView]) -> None:
        self._state, self._name, self._arriving = state, name, arriving
        self._harms: dict[Hashable, Harm | None] = {}

    def harm(self, before: Demand, after: Demand) -> Harm | None:
        """Return the harm of meeting `after` beyond that of meeting `before`, or None if the guests hold too little."""
        if max(lack := self._lack(after)) <= 0:
            return _harm(())
        # The estimate only ranks hosts, so jobs with about as much time left share one.
        time_class = int(min(max(0, self._attempt_seconds(after.signal_in_seconds)), _LONG_SECONDS)).bit_length()
        if (key := (after.request.uid, time_class, self._lack(before), lack)) not in self._harms:
            self._harms[key] = self._estimate(before, after)
        return self._harms[key]

    def _estimate(self, before: Demand, after: Demand) -> Harm | None:
        if not _suffice(self._guests(after.request), self._lack(after)):
            return None
        victims = self._victims(after)
        less, more = (_harm(_fewest(victims, self._lack(demand))) for demand in (before, after))
        return Harm(*(one - other for one, other in zip(more, less, strict=True)))

    def make_room(self, demands: Sequence[Demand]) -> None:
        """Evict enough guests to meet each demand in turn."""
        chosen: list[TaskView] = []
        for index, demand in enumerate(demands):
            # A job cannot start before the jobs ahead of it, so those must meet its deadline too.
            seconds = min(one.signal_in_seconds for one in demands[index:])
            victims = self._victims_for(demand._replace(signal_in_seconds=seconds), demands[-1], chosen)
            self._evict(victims, demand.request, seconds)
            chosen += _tasks(victims)

    def _lack(self, demand: Demand, chosen: Sequence[TaskView] = ()) -> tuple[int, int]:
        """Return the bytes and GPUs that will still be lacking once the leaving and the `chosen` tasks are gone."""
        state, name = self._state, self._name
        staying = [task for task in chosen if task.id not in state.leaving or task.host != name]
        free_bytes = state.room[name] + state.freeing_bytes[name] + sum(task.size_bytes for task in staying)
        free_gpus = state.gpus[name] + state.freeing_gpus[name] + sum(task.gpus for task in staying)
        # A silent monitor would never show the memory that a guest has given up.
        return (demand.size_bytes - free_bytes) * state.hosts[name].fresh, demand.gpus and demand.gpus - free_gpus

    def _guests(self, request: StartRequest) -> list[TaskView]:
        """Return the guests that may be evicted for the request, including those that are moving to the host."""
        state, name, host = self._state, self._name, self._state.hosts[self._name]
        tasks = chain((task for task in state.tasks_on[name] if task.id not in state.leaving), self._arriving)
        spared_uids = {request.uid, *host.present}
        return [task for task in tasks if host.priority_gid not in task.groups and task.uid not in spared_uids]

    def _attempt_seconds(self, signal_in_seconds: float) -> float:
        """Return how long a move or a checkpoint may take.

        It must be over, or have failed, before the kill signal is due. Once even the signal would be too late, the
        method that is likely to be quicker is chosen.
        """
        if signal_in_seconds > -START_SECONDS:
            return signal_in_seconds
        return SAFETY_FACTOR * max(self._state.hosts[self._name].vacate_seconds, ATTEMPT_SECONDS)

    def _victims(self, demand: Demand, chosen: Sequence[TaskView] = ()) -> list[_Victim]:
        """Return all possible victims, the cheapest first. A task that can move alone is also part of its unit's."""
        seconds, chosen_ids = self._attempt_seconds(demand.signal_in_seconds), {task.id for task in chosen}
        units: dict[str, list[TaskView]] = defaultdict(list)
        for task in sorted(self._guests(demand.request), key=lambda task: task.id):
            units[task.unit or task.id] += [] if task.id in chosen_ids else [task]
        victims = []
        for tasks in units.values():
            methods = [eviction.gentlest_method(self._state, task, seconds) for task in tasks]
            pairs = zip(methods, tasks, strict=True)
            victims += [_Victim(method, (task,)) for method, task in pairs if method is Eviction.MOVE]
            victims += [_Victim(max(methods), tuple(tasks))] if any(methods) else []
        victims.sort(key=lambda one: (one.method, _harm([one]).lost_seconds, -sum(t.size_bytes for t in one.tasks)))
        return victims

    def _victims_for(self, demand: Demand, last: Demand, chosen: Sequence[TaskView]) -> list[_Victim]:
        """Return the victims for one demand.

        They are taken from the victims that all the host's demands together require, unless this demand's earlier
        deadline would force a harsher method on them.
        """
        if max(lack := self._lack(demand, chosen)) <= 0:
            return []
        victims = self._victims(demand, chosen)
        if last.request is not demand.request:
            in_all = _fewest(self._victims(last, chosen), self._lack(last, chosen))
            methods = {task.id: victim.method for victim in in_all for task in victim.tasks}
            among = [one for one in victims if all(methods.get(task.id, -1) >= one.method for task in one.tasks)]
            victims = among if _suffice(_tasks(among), lack) else victims
        return _fewest(victims, lack)

    def _evict(self, victims: Sequence[_Victim], request: StartRequest, signal_in_seconds: float) -> None:
        state, name = self._state, self._name
        cause = f"{request.id} of the priority group needs room on {name}"
        tasks = [(task, victim.method) for victim in victims for task in victim.tasks if task.host == name]
        turns_seconds = 0.0
        # Moves happen one after another, so the tasks that cannot be checkpointed go first.
        for task, method in sorted(tasks, key=lambda pair: eviction.can_checkpoint(state, pair[0])):
            turns_seconds += SAFETY_FACTOR * state.timing.seconds(task.traffic_bytes) * (method is Eviction.MOVE)
            hurry = turns_seconds + ATTEMPT_SECONDS > signal_in_seconds
            if task.id not in state.leaving:
                eviction.evict(state, task, method, cause, signal_in_seconds, hurry=hurry)


def _tasks(victims: Iterable[_Victim]) -> list[TaskView]:
    return list({task.id: task for victim in victims for task in victim.tasks}.values())


def _suffice(tasks: Sequence[TaskView], lack: tuple[int, int]) -> bool:
    return sum(task.size_bytes for task in tasks) >= lack[0] and sum(task.gpus for task in tasks) >= lack[1]


def _fewest(victims: Sequence[_Victim], lack: tuple[int, int]) -> list[_Victim]:
    """Return victims that cover the lack and of which none can be spared, or nothing if all together are too few."""
    if max(lack) <= 0 or not _suffice(_tasks(victims), lack):
        return []
    # Spare the most costly victims first. Then check whether a single victim does less harm than the rest together.
    chosen = list(victims)
    for victim in reversed(victims):
        if _suffice(_tasks(rest := [one for one in chosen if one is not victim]), lack):
            chosen = rest
    return min([chosen, *([one] for one in victims if _suffice(one.tasks, lack))], key=_harm)


def _harm(victims: Sequence[_Victim]) -> Harm:
    counts = Counter(victim.method for victim in victims for _ in victim.tasks)
    signalled = (task for victim in victims if victim.method is Eviction.SIGNAL for task in victim.tasks)
    lost_seconds = sum(task.cpu_seconds for task in signalled)
    return Harm(counts[Eviction.SIGNAL], lost_seconds, counts[Eviction.CHECKPOINT], counts[Eviction.MOVE])
