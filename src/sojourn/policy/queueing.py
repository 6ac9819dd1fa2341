"""Which of the waiting jobs start: users take turns by what they already have, and a large job is kept room for."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable

from sojourn.policy.placement import Placing, door, need_bytes, promise
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import Newcomer, Request
from sojourn.text import format_size

PATIENCE_SECONDS = 600.0  # after which a user's oldest job goes before those of users who have less
MISSES_PER_USER = 32  # in one round: past how many kinds of job that do not fit another is looked for
Pairs = list[tuple[Newcomer, str]]  # each with its host


class _Shares:
    """The largest share that each user has of any one thing that is counted (dominant resource fairness)."""

    def __init__(self, board: ProjectedState, *, counts: bool) -> None:
        self._all_bytes = max(1, sum(host.memory_bytes for host in board.hosts.values()))
        self._all_gpus = max(1, sum(host.gpus for host in board.hosts.values()))
        self._bytes: dict[int, int] = defaultdict(int)
        self._gpus: dict[int, int] = defaultdict(int)
        for task in board.snapshot.tasks if counts else ():
            self.add(task.uid, task.size_bytes, task.gpus)

    def add(self, uid: int, size_bytes: int, gpus: int) -> None:
        self._bytes[uid] += size_bytes
        self._gpus[uid] += gpus

    def of(self, uid: int) -> float:
        return max(self._bytes[uid] / self._all_bytes, self._gpus[uid] / self._all_gpus)


def is_overdue(request: Request) -> bool:
    return request.first_seconds > PATIENCE_SECONDS


def shape(request: Request) -> Hashable:
    """Where one request does not fit, no other of its shape does."""
    needs = tuple((one.claim_bytes, one.memory_bytes, one.gpus, one.hosts, one.origin) for one in request.newcomers)
    return request.uid, request.groups, request.barred, request.joins, request.restores, needs


def admit(board: ProjectedState, requests: Iterable[Request], kept: set[str]) -> None:
    lines: dict[int, deque[Request]] = defaultdict(deque)
    in_order = sorted(
        requests, key=lambda one: (not is_overdue(one), not one.joins, -one.waited_seconds, -one.first_seconds, one.id)
    )
    for request in in_order:
        lines[request.uid].append(request)
    shares = _Shares(board, counts=len(lines) > 1)
    misses: dict[int, dict[Hashable, Request]] = defaultdict(dict)
    keeping: set[int] = set()  # users who have room kept for one job

    def turn(uid: int) -> tuple[float, float, float, float, int]:
        """Of two who have as much, the one who has gone longer without a start."""
        first = lines[uid][0]
        return (
            -first.first_seconds * is_overdue(first),
            shares.of(uid),
            -first.first_seconds,
            -first.waited_seconds,
            uid,
        )

    turns = sorted(map(turn, lines))
    while turns:
        uid = heapq.heappop(turns)[-1]
        request = lines[uid].popleft()
        if like := misses[uid].get(shape(request)):
            board.plan.waiting[request.id] = _lack(request)
            board.plan.out_of_reach.update([request.id] if like.id in board.plan.out_of_reach else ())
        elif decisions := Placing(board, request, kept).place():
            board.plan.starts[request.id] = decisions
            for newcomer in request.newcomers:
                shares.add(uid, newcomer.claim_bytes, newcomer.gpus)
        else:
            misses[uid][shape(request)] = request
            if uid not in keeping and not _is_in_reach(board, request):
                board.plan.out_of_reach.add(request.id)
            keeps = uid not in keeping and request.id not in board.plan.out_of_reach
            hosts = sorted({name for _, name in keep_room(board, request)}) if keeps else []
            keeping.update([uid] if hosts else ())
            kept.update(hosts if is_overdue(request) else ())
            board.plan.waiting[request.id] = _lack(request) + (f" Room is kept on {', '.join(hosts)}." if hosts else "")
        if lines[uid] and len(misses[uid]) < MISSES_PER_USER:
            heapq.heappush(turns, turn(uid))
    for request in (request for line in lines.values() for request in line):
        board.plan.waiting[request.id] = f"It is behind {MISSES_PER_USER} older jobs of its user's that do not fit."


def keep_room(board: ProjectedState, request: Request) -> Pairs:
    """On the hosts that lack least for it, of those that would have enough once their tasks had ended."""
    pairs: Pairs = []
    for newcomer in request.newcomers:
        best: tuple[int, int, str] | None = None
        for name in board.open_hosts(request.uid, newcomer.hosts):
            lack_gpus = newcomer.gpus and newcomer.gpus + board.promised_gpus[name] - board.gpus[name]
            lack_bytes = need_bytes(newcomer) + board.promised_bytes[name] - board.room[name]
            lack = max(0, lack_gpus), max(0, lack_bytes), name
            in_reach = _holds(board, name, newcomer, board.promised_bytes[name], board.promised_gpus[name])
            if in_reach and (best is None or lack < best) and not door(board, request, newcomer, name):
                best = lack
        if best is None:
            promise(board, pairs, -1)
            return []
        pairs.append((newcomer, best[2]))
        promise(board, pairs[-1:], 1)
    return pairs


def _is_in_reach(board: ProjectedState, request: Request) -> bool:
    """Whether the hosts that are open to it would hold it if they had no task."""
    taken_bytes, taken_gpus = Counter[str](), Counter[str]()
    for newcomer in request.newcomers:
        for name in board.open_hosts(request.uid, newcomer.hosts):
            holds = _holds(board, name, newcomer, taken_bytes[name], taken_gpus[name])
            if holds and not door(board, request, newcomer, name):
                taken_bytes[name] += need_bytes(newcomer)
                taken_gpus[name] += newcomer.gpus
                break
        else:
            return False
    return True


def _holds(board: ProjectedState, name: str, newcomer: Newcomer, taken_bytes: int, taken_gpus: int) -> bool:
    has_gpus = not newcomer.gpus or newcomer.gpus + taken_gpus <= board.hosts[name].gpus
    return has_gpus and need_bytes(newcomer) + taken_bytes <= board.empty_bytes(name)


def _lack(request: Request) -> str:
    gpus, size = max(one.gpus for one in request.newcomers), max(one.claim_bytes for one in request.newcomers)
    needs = [f"{gpus} GPU{'s' * (gpus > 1)}"] * bool(gpus) + [f"{format_size(size)} of memory"] * bool(size)
    what = f"{' and '.join(needs)} free" if needs else "room"
    if (count := sum(one.computes for one in request.newcomers)) > 1:
        return f"The hosts that are open to it do not have {what} for each of its {count} tasks."
    return f"No host that is open to it has {what}."
