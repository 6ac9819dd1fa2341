"""Moves that are made only because they lower the pool's cost by more than they take."""

import heapq
from itertools import islice
from math import inf
from typing import NamedTuple

from sojourn.policy import cost
from sojourn.policy.candidates import Entry, Shortlists, rough_load
from sojourn.policy.cost import LOAD_MARGIN
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import Host, Task
from sojourn.text import format_duration

MIN_GAIN = 1.15  # of a task's cost here over its cost there; less is not worth the disturbance
RETURN_GAIN, RETURN_SECONDS = 1.5, 60.0  # to go back soon to where it came from
REPAY = 2.0  # times the length of a move that it must save, since it keeps two hosts busy
MIN_LOAD = 0.1  # a task that mostly sleeps gains nothing anywhere
REST_SECONDS = 10.0  # after a move, so that the samples catch up
REST_MOVES = 10.0  # and at least this many times what a move takes
SHORTAGE_SECONDS = 60.0  # that a lack of memory is expected to last
MOVES_PER_ROUND = 200
_TASKS_LOOKED_AT, _HOSTS_PRICED = 16, 6
_SLACK = 1.03  # for what rounding a task's load does to its prices


class Offer(NamedTuple):
    terms: cost.CostTerms
    saved_seconds: float
    objection: str | None


def restraint(board: ProjectedState, task: Task) -> str | None:
    """Why the task is not considered at all."""
    if task.pinned or task.gpus:
        return "it was given GPUs" if task.gpus else "it is pinned"
    if not task.movable or task.id in board.going or task.id in board.plan.ousted:
        return "it is not running, or has not been measured yet"
    if task.host in board.guaranteed:  # a move that failed late would have been counted on, and delay the job
        return f"room is being made on {task.host} for a job of its priority group"
    if not board.hosts[task.host].fresh:
        return f"the monitor on {task.host} is silent"
    if task.load < MIN_LOAD and not _is_short(board, task.host):
        return "it mostly sleeps"
    return None


def offer(board: ProjectedState, task: Task, destination: str) -> Offer:
    """A move must gain even with the source at its lightest and the destination at its heaviest."""
    source, there = board.hosts[task.host], board.hosts[destination]
    now, then = board.terms_at_home(task), board.terms(destination, task.load, task.memory_bytes)
    # The best guess at the CPU time that a task still needs is what it has used (Harchol-Balter and Downey).
    stay_seconds = max(task.cpu_seconds / max(task.load, 1.0), SHORTAGE_SECONDS * (now.memory > then.memory), 1e-3)
    move_seconds = board.prices.seconds(task.traffic_bytes, task.host, destination)
    beneficiaries = _beneficiaries(board, task)
    saved_seconds = (sum(now) - sum(then)) * stay_seconds * (beneficiaries or now.memory > then.memory)
    least_now = sum(board.terms_at_home(task, -source.load_dip))
    most_then = sum(board.terms(destination, task.load, task.memory_bytes, there.load_peak + LOAD_MARGIN))
    objection = None
    if least_now <= most_then * MIN_GAIN:
        objection = "the gain is too small to be sure of" if sum(now) > sum(then) else "it is no better"
    elif task.rested_seconds < max(REST_SECONDS, REST_MOVES * board.prices.seconds(task.traffic_bytes)):
        objection = "the task rests after its last move"
    elif destination == task.came_from and task.rested_seconds < RETURN_SECONDS and least_now < most_then * RETURN_GAIN:
        objection = "the task has just come from there"
    elif not saved_seconds and not beneficiaries:
        objection = "a slower rank holds its job back"
    elif saved_seconds <= REPAY * move_seconds:
        objection = "the task has not run for long enough to repay the move"
    return Offer(then._replace(move=move_seconds / stay_seconds), saved_seconds, objection)


def balance(board: ProjectedState) -> None:
    """The dearest host first. Every move lowers the pool's cost, so balancing comes to an end."""
    floor = min((_least_slope(board, name) for name, host in board.hosts.items() if host.fresh), default=0.0)
    sources = [
        (-_urgency(board, name), name)
        for name, host in board.hosts.items()
        if host.fresh and board.residents.get(name) and _burden(board, name) > floor * MIN_GAIN
    ]
    heapq.heapify(sources)
    shortlists, moves = Shortlists(board), 0
    while sources and moves < MOVES_PER_ROUND:
        source = heapq.heappop(sources)[1]
        if board.moving[source] < board.snapshot.moves_per_host and _relieve(board, source, shortlists):
            heapq.heappush(sources, (-_urgency(board, source), source))
            shortlists.forget()
            moves += 1


def bounds(host: Host, load: float, spare_bytes: int, task_load: float) -> tuple[float, float]:
    """What a task is sure to cost on a host with that load, and what it must cost elsewhere to move there.

    Where no host's first figure is above any host's second, nothing moves. That holds for tasks of one load, on hosts
    that do not close and have one kind of processor, the fastest of speed 1.
    """
    others = max(0.0, load - host.load_dip - task_load)
    most = inf if cost.shortage(host, spare_bytes) else sum(cost.terms(host, others, inf, task_load, 0, 0.0))
    return most, MIN_GAIN * sum(cost.terms(host, load + host.load_peak + LOAD_MARGIN, inf, task_load, 0, 0.0))


def _least_slope(board: ProjectedState, name: str) -> float:
    return cost.slope(board.hosts[name], board.load[name] + LOAD_MARGIN)


def _burden(board: ProjectedState, name: str) -> float:
    """No task there costs more, for its load."""
    host = board.hosts[name]
    if _is_short(board, name):
        return cost.STACKED * (1 + cost.shortage(host, board.spare[name]))
    owner = cost.OWNER_WEIGHT * host.bustle / (host.cpus * host.speed)
    closing = cost.CLOSING_WEIGHT * (host.closes_in_seconds < cost.CLOSING_SECONDS)
    return cost.slope(host, board.load[name]) + owner + closing


def _urgency(board: ProjectedState, name: str) -> float:
    return _burden(board, name) * (1 + cost.YOUTH * board.youth(name))


def _is_short(board: ProjectedState, name: str) -> bool:
    return cost.shortage(board.hosts[name], board.spare[name]) > 0


def _beneficiaries(board: ProjectedState, task: Task) -> int:
    """How many tasks would go faster with it: itself, all its gang if it is among the slowest, or else none."""
    if task.gang is None:
        return 1
    ranks = +board.ranks[task.gang]
    # Its own host is not among them if it is on its way out, and the others may all be silent.
    slowest = min((board.share(host) for host in ranks if host in board.hosts), default=inf)
    return ranks.total() if board.share(task.host) < slowest * MIN_GAIN else 0


def _relieve(board: ProjectedState, source: str, shortlists: Shortlists) -> bool:
    short = _is_short(board, source)
    # Oldest first: the longer a task has run, the longer it is likely to go on.
    tasks = sorted(board.residents[source], key=lambda one: (-one.memory_bytes * short, -one.cpu_seconds, one.id))
    homes: dict[float, tuple[float, float]] = {}
    for task in islice((task for task in tasks if not restraint(board, task)), _TASKS_LOOKED_AT):
        load, entries = rough_load(task), shortlists.of(task)
        if short or load not in homes:
            now, least_now = board.terms_at_home(task), board.terms_at_home(task, -board.hosts[source].load_dip)
            unit = load if short else task.load
            homes[load] = sum(now) / unit, sum(least_now) / unit
        if _is_promising(board, task, entries, *homes[load], short=short) and (name := _choose(board, task, entries)):
            terms, saved_seconds, objection = offer(board, task, name)
            if objection is None:
                board.move(task, name, _sentence(board, task, name, terms, saved_seconds))
                return True
    return False


def _is_promising(
    board: ProjectedState, task: Task, entries: list[Entry], now: float, least_now: float, *, short: bool
) -> bool:
    """A quick look at the best host, which spares most tasks `_choose` and `offer`. Prices are per unit of load."""
    best, need_bytes = inf, board.need_bytes(task)
    for price, sure_price, name, busy in entries:
        if name == task.host or need_bytes > board.room[name]:
            continue
        best = min(best, price)
        if price > best * MIN_GAIN * _SLACK:
            return False
        if not busy and least_now * _SLACK > sure_price * MIN_GAIN:
            saved_seconds = (now * _SLACK - price) * min(task.load, 1.0) * task.cpu_seconds
            return short or task.gang is not None or saved_seconds > REPAY * board.prices.move_seconds
    return False


def _choose(board: ProjectedState, task: Task, entries: list[Entry]) -> str | None:
    """When the best host is busy with moves, only one that is about as good will do: any other means moving twice."""
    best = best_free = (inf, "")
    priced = 0
    for _, _, name, _ in entries:
        free = board.is_free(task.host, name)
        if name == task.host or (best[1] and not free) or board.obstacle(task, name, urgent=False):
            continue
        price = sum(board.terms(name, task.load, task.memory_bytes)), name
        best = price if price[0] < best[0] else best
        best_free = price if free and price[0] < best_free[0] else best_free
        if (priced := priced + free) == _HOSTS_PRICED:
            break
    return best_free[1] if best_free[1] and best_free[0] <= best[0] * MIN_GAIN else None


def _sentence(board: ProjectedState, task: Task, destination: str, then: cost.CostTerms, saved_seconds: float) -> str:
    move = f"a move of about {format_duration(board.prices.seconds(task.traffic_bytes, task.host, destination))}"
    heading, now = f"Moving {task.id} from {task.host} to {destination}", board.terms_at_home(task)
    if now.memory - then.memory > now.cpu + now.crowding - then.cpu - then.crowding:
        return f"{heading}: {task.host} is running out of memory, which is worth {move}."
    return (
        f"{heading}: it should get {board.share(destination, task.load):.2f} of a core instead of "
        f"{board.share(task.host):.2f}, and save {format_duration(saved_seconds)} for {move}."
    )
