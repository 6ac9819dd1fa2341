"""Which guests leave a host for the jobs that it is promised to: no more than that takes, and by the gentlest way."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from sojourn.policy import eviction
from sojourn.policy.eviction import START_SECONDS, TRYING_SECONDS, Way
from sojourn.policy.projected_state import CAUTION, ProjectedState
from sojourn.policy.snapshot import Request, Task

_LONG_SECONDS = 3600.0


class Demand(NamedTuple):
    """What must be free on a host for a job, and for those that come before it there."""

    request: Request
    size_bytes: int
    gpus: int
    signal_in_seconds: float


class Harm(NamedTuple):
    signals: float
    lost_seconds: float  # of CPU time, by those that are signalled
    checkpoints: float
    moves: float


class _Victim(NamedTuple):
    """One task, or all on the host that stop only together."""

    way: Way
    tasks: tuple[Task, ...]


class Preemption:
    def __init__(self, board: ProjectedState, name: str, arriving: Sequence[Task]) -> None:
        self._board, self._name, self._arriving = board, name, arriving
        self._harms: dict[Hashable, Harm | None] = {}

    def harm(self, before: Demand, after: Demand) -> Harm | None:
        """What the second adds to the first, or None if all the guests together do not have enough."""
        if max(lack := self._lack(after)) <= 0:
            return _harm(())
        # It only chooses between hosts, so one estimate does for all jobs that have about as long.
        about = int(min(max(0, self._trying_seconds(after.signal_in_seconds)), _LONG_SECONDS)).bit_length()
        if (key := (after.request.uid, about, self._lack(before), lack)) not in self._harms:
            self._harms[key] = self._estimate(before, after)
        return self._harms[key]

    def _estimate(self, before: Demand, after: Demand) -> Harm | None:
        if not _suffice(self._of(after.request), self._lack(after)):
            return None
        victims = self._victims(after)
        less, more = (_harm(_fewest(victims, self._lack(demand))) for demand in (before, after))
        return Harm(*(one - other for one, other in zip(more, less, strict=True)))

    def clear(self, demands: Sequence[Demand]) -> None:
        told: list[Task] = []
        for index, demand in enumerate(demands):
            # A job cannot start before those ahead of it, so they share its deadline.
            seconds = min(one.signal_in_seconds for one in demands[index:])
            victims = self._share(demand._replace(signal_in_seconds=seconds), demands[-1], told)
            self._turn_out(victims, demand.request, seconds)
            told += _tasks(victims)

    def _lack(self, demand: Demand, told: Sequence[Task] = ()) -> tuple[int, int]:
        """Of bytes and GPUs, once those that are leaving, or have been told to, are gone."""
        board, name = self._board, self._name
        staying = [task for task in told if task.id not in board.going or task.host != name]
        free_bytes = board.room[name] + board.freeing_bytes[name] + sum(task.size_bytes for task in staying)
        free_gpus = board.gpus[name] + board.freeing_gpus[name] + sum(task.gpus for task in staying)
        # A silent monitor would never show the memory that a guest has given up.
        return (demand.size_bytes - free_bytes) * board.hosts[name].fresh, demand.gpus and demand.gpus - free_gpus

    def _of(self, request: Request) -> list[Task]:
        """With those that are on their way there."""
        board, name, host = self._board, self._name, self._board.hosts[self._name]
        tasks = chain((task for task in board.residents[name] if task.id not in board.going), self._arriving)
        return [
            task
            for task in tasks
            if host.priority_gid not in task.groups and task.uid != request.uid and task.uid not in host.present
        ]

    def _trying_seconds(self, signal_in_seconds: float) -> float:
        """A gentle way out must be over, or have failed, before the signal is due. Once even that would be too late,
        whichever is likely to be quicker is taken."""
        if signal_in_seconds > -START_SECONDS:
            return signal_in_seconds
        return CAUTION * max(self._board.hosts[self._name].vacate_seconds, TRYING_SECONDS)

    def _victims(self, demand: Demand, told: Sequence[Task] = ()) -> list[_Victim]:
        """All that could be, the cheapest first. A task that can move alone is also part of its unit's."""
        seconds, told_ids = self._trying_seconds(demand.signal_in_seconds), {task.id for task in told}
        units: dict[str, list[Task]] = defaultdict(list)
        for task in sorted(self._of(demand.request), key=lambda task: task.id):
            units[task.unit or task.id] += [] if task.id in told_ids else [task]
        victims = []
        for tasks in units.values():
            ways = [eviction.way_out(self._board, task, seconds) for task in tasks]
            victims += [_Victim(way, (task,)) for way, task in zip(ways, tasks, strict=True) if way is Way.MOVE]
            victims += [_Victim(max(ways), tuple(tasks))] if any(ways) else []
        return sorted(
            victims, key=lambda one: (one.way, _harm([one]).lost_seconds, -sum(task.size_bytes for task in one.tasks))
        )

    def _share(self, demand: Demand, last: Demand, told: Sequence[Task]) -> list[_Victim]:
        """Taken from those that must go for all the host's jobs together, unless that makes a gentle way too slow."""
        if max(lack := self._lack(demand, told)) <= 0:
            return []
        victims = self._victims(demand, told)
        if last.request is not demand.request:
            in_all = _fewest(self._victims(last, told), self._lack(last, told))
            ways = {task.id: victim.way for victim in in_all for task in victim.tasks}
            among = [one for one in victims if all(ways.get(task.id, -1) >= one.way for task in one.tasks)]
            victims = among if _suffice(_tasks(among), lack) else victims
        return _fewest(victims, lack)

    def _turn_out(self, victims: Sequence[_Victim], request: Request, signal_in_seconds: float) -> None:
        board, name = self._board, self._name
        cause = f"{request.id} of the priority group needs room on {name}"
        tasks = [(task, victim.way) for victim in victims for task in victim.tasks if task.host == name]
        turns_seconds = 0.0
        # Moves take turns, so those for whom a move is the only way out alive go first.
        for task, way in sorted(tasks, key=lambda pair: eviction.is_savable(board, pair[0])):
            turns_seconds += CAUTION * board.prices.seconds(task.traffic_bytes) * (way is Way.MOVE)
            hurry = turns_seconds + TRYING_SECONDS > signal_in_seconds
            if task.id not in board.going:
                eviction.turn_out(board, task, way, cause, signal_in_seconds, hurry=hurry)


def _tasks(victims: Iterable[_Victim]) -> list[Task]:
    return list({task.id: task for victim in victims for task in victim.tasks}.values())


def _suffice(tasks: Sequence[Task], lack: tuple[int, int]) -> bool:
    return sum(task.size_bytes for task in tasks) >= lack[0] and sum(task.gpus for task in tasks) >= lack[1]


def _fewest(victims: Sequence[_Victim], lack: tuple[int, int]) -> list[_Victim]:
    """A set from which none can be spared, or none if all together do not have enough."""
    if max(lack) <= 0 or not _suffice(_tasks(victims), lack):
        return []
    # The dearest are spared first; or a single one may do what several cheaper ones would.
    chosen = list(victims)
    for victim in reversed(victims):
        if _suffice(_tasks(rest := [one for one in chosen if one is not victim]), lack):
            chosen = rest
    return min([chosen, *([one] for one in victims if _suffice(one.tasks, lack))], key=_harm)


def _harm(victims: Sequence[_Victim]) -> Harm:
    counts = Counter(victim.way for victim in victims for _ in victim.tasks)
    lost_seconds = sum(task.cpu_seconds for victim in victims if victim.way is Way.SIGNAL for task in victim.tasks)
    return Harm(counts[Way.SIGNAL], lost_seconds, counts[Way.CHECKPOINT], counts[Way.MOVE])
