"""Decides which waiting jobs start, by fair share between users and with backfilling.

A small job may start ahead of a waiting large one, but may not use the memory or GPUs reserved for the large one.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable

from sojourn.policy.placement import Placing, door, need_bytes, promise
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import Newcomer, Request
from sojourn.text import format_size

PATIENCE_SECONDS = 600.0  # after this long at the head of its user's queue, a job goes before all fair shares
MISSES_PER_USER = 32  # a round gives up on a user's queue after this many shapes of request that do not fit
Pairs = list[tuple[Newcomer, str]]  # each task with its host


class _Shares:
    """Tracks each user's larger share of the pool's memory or of its GPUs (dominant resource fairness)."""

    def __init__(self, state: ProjectedState, *, counts: bool) -> None:
        self._all_bytes = max(1, sum(host.memory_bytes for host in state.hosts.values()))
        self._all_gpus = max(1, sum(host.gpus for host in state.hosts.values()))
        self._bytes: dict[int, int] = defaultdict(int)
        self._gpus: dict[int, int] = defaultdict(int)
        for task in state.snapshot.tasks if counts else ():
            self.add(task.uid, task.size_bytes, task.gpus)

    def add(self, uid: int, size_bytes: int, gpus: int) -> None:
        self._bytes[uid] += size_bytes
        self._gpus[uid] += gpus

    def of(self, uid: int) -> float:
        return max(self._bytes[uid] / self._all_bytes, self._gpus[uid] / self._all_gpus)


def is_overdue(request: Request) -> bool:
    return request.first_seconds > PATIENCE_SECONDS


def shape(request: Request) -> Hashable:
    """Return a key for what the request needs. If a request does not fit, no other with the same key does."""
    needs = tuple((one.claim_bytes, one.memory_bytes, one.gpus, one.hosts, one.origin) for one in request.newcomers)
    return request.uid, request.groups, request.barred, request.joins, request.restores, needs


def admit(state: ProjectedState, requests: Iterable[Request], kept: set[str]) -> None:
    """Start the requests that fit, taking users in turn, and record why each of the others waits."""
    queues: dict[int, deque[Request]] = defaultdict(deque)
    in_order = sorted(
        requests, key=lambda one: (not is_overdue(one), not one.joins, -one.waited_seconds, -one.first_seconds, one.id)
    )
    for request in in_order:
        queues[request.uid].append(request)
    shares = _Shares(state, counts=len(queues) > 1)
    misses: dict[int, dict[Hashable, Request]] = defaultdict(dict)
    reserving: set[int] = set()  # users who already have room reserved for one job

    def turn(uid: int) -> tuple[float, float, float, float, int]:
        """Return the user's sort key: overdue first, then the smallest share, then the longest without a start."""
        first = queues[uid][0]
        return (
            -first.first_seconds * is_overdue(first),
            shares.of(uid),
            -first.first_seconds,
            -first.waited_seconds,
            uid,
        )

    turns = sorted(map(turn, queues))
    while turns:
        uid = heapq.heappop(turns)[-1]
        request = queues[uid].popleft()
        if similar := misses[uid].get(shape(request)):
            state.plan.waiting[request.id] = _why_waiting(request)
            state.plan.out_of_reach.update([request.id] if similar.id in state.plan.out_of_reach else ())
        elif decisions := Placing(state, request, kept).place():
            state.plan.starts[request.id] = decisions
            for task in request.newcomers:
                shares.add(uid, task.claim_bytes, task.gpus)
        else:
            misses[uid][shape(request)] = request
            if uid not in reserving and not _is_satisfiable(state, request):
                state.plan.out_of_reach.add(request.id)
            reserves = uid not in reserving and request.id not in state.plan.out_of_reach
            hosts = sorted({name for _, name in keep_room(state, request)}) if reserves else []
            reserving.update([uid] if hosts else ())
            kept.update(hosts if is_overdue(request) else ())
            reservation = f" Room is kept on {', '.join(hosts)}." if hosts else ""
            state.plan.waiting[request.id] = _why_waiting(request) + reservation
        if queues[uid] and len(misses[uid]) < MISSES_PER_USER:
            heapq.heappush(turns, turn(uid))
    for request in (request for queue in queues.values() for request in queue):
        state.plan.waiting[request.id] = f"It is behind {MISSES_PER_USER} older jobs of the same user that do not fit."


def keep_room(state: ProjectedState, request: Request) -> Pairs:
    """Reserve a host for each of the request's tasks, or for none of them.

    Among the hosts that could hold the task once their present tasks have ended, the host that lacks least is chosen.
    """
    pairs: Pairs = []
    for task in request.newcomers:
        best: tuple[int, int, str] | None = None
        for name in state.open_hosts(request.uid, task.hosts):
            lack_gpus = task.gpus and task.gpus + state.promised_gpus[name] - state.gpus[name]
            lack_bytes = need_bytes(task) + state.promised_bytes[name] - state.room[name]
            lack = max(0, lack_gpus), max(0, lack_bytes), name
            could_fit = _fits_when_empty(state, name, task, state.promised_bytes[name], state.promised_gpus[name])
            if could_fit and (best is None or lack < best) and not door(state, request, task, name):
                best = lack
        if best is None:
            promise(state, pairs, -1)
            return []
        pairs.append((task, best[2]))
        promise(state, pairs[-1:], 1)
    return pairs


def _is_satisfiable(state: ProjectedState, request: Request) -> bool:
    """Return whether the hosts that are open to the request could hold it if they had no tasks."""
    taken_bytes, taken_gpus = Counter[str](), Counter[str]()
    for task in request.newcomers:
        for name in state.open_hosts(request.uid, task.hosts):
            fits = _fits_when_empty(state, name, task, taken_bytes[name], taken_gpus[name])
            if fits and not door(state, request, task, name):
                taken_bytes[name] += need_bytes(task)
                taken_gpus[name] += task.gpus
                break
        else:
            return False
    return True


def _fits_when_empty(state: ProjectedState, name: str, task: Newcomer, taken_bytes: int, taken_gpus: int) -> bool:
    has_gpus = not task.gpus or task.gpus + taken_gpus <= state.hosts[name].gpus
    return has_gpus and need_bytes(task) + taken_bytes <= state.empty_bytes(name)


def _why_waiting(request: Request) -> str:
    gpus, size = max(one.gpus for one in request.newcomers), max(one.claim_bytes for one in request.newcomers)
    needs = [f"{gpus} GPU{'s' * (gpus > 1)}"] * bool(gpus) + [f"{format_size(size)} of memory"] * bool(size)
    what = f"{' and '.join(needs)} free" if needs else "room"
    if (count := sum(one.computes for one in request.newcomers)) > 1:
        return f"The hosts that are open to it do not have {what} for each of its {count} tasks."
    return f"No host that is open to it has {what}."
