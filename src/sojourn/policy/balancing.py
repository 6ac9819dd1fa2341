"""Load balancing: the moves that lower the pool's cost by more than the moves themselves cost."""

import heapq
from itertools import islice
from math import inf
from typing import NamedTuple

from sojourn.policy import cost
from sojourn.policy.candidates import CandidateCache, PricedHost, rounded_load
from sojourn.policy.cost import LOAD_MARGIN
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import HostView, TaskView
from sojourn.text import format_duration

MIN_GAIN = 1.15  # the least ratio of a task's cost on the source to that on the destination that justifies a move
RETURN_GAIN, RETURN_SECONDS = 1.5, 60.0  # the ratio needed to return to the previous host within this time
PAYBACK_FACTOR = 2.0  # a move must save this many times its duration, because it keeps two hosts busy
MIN_LOAD = 0.1  # a task that mostly sleeps gains nothing anywhere
COOLDOWN_SECONDS = 10.0  # a task stays this long after a move, so that the samples catch up
COOLDOWN_MOVES = 10.0  # it also stays at least this many times the duration of a move
SHORTAGE_SECONDS = 60.0  # how long a memory shortage is expected to last
MOVES_PER_ROUND = 200
_TASKS_EXAMINED, _HOSTS_PRICED = 16, 6
_SLACK = 1.03  # allows for the error in prices that comes from rounding a task's load


class MoveAssessment(NamedTuple):
    """The cost and gain of moving a task to one host, with the reason against the move if there is one."""

    terms: cost.CostTerms
    saved_seconds: float
    objection: str | None


def why_unmovable(state: ProjectedState, task: TaskView) -> str | None:
    """Return why load balancing does not consider the task at all, or None if it does."""
    if fixed := task.why_fixed:
        return fixed
    if task.paused or task.id in state.settled:
        return "the batch queue has other plans for it"
    if not task.movable or task.id in state.leaving or task.id in state.plan.evictions:
        return "it is not running, or has not been measured yet"
    # The priority job would count on the room that a move frees, and be delayed if the move failed late.
    if task.host in state.guaranteed:
        return f"room is being made on {task.host} for a job of its priority group"
    if not state.hosts[task.host].fresh:
        return f"the monitor on {task.host} is silent"
    if task.file_use and task.host == task.home and not _lacks_memory(state, task.host):
        return "it mostly does I/O, and its files are there"
    if task.load < MIN_LOAD and not task.file_use and not _lacks_memory(state, task.host):
        return "it mostly sleeps"
    if task.freezes_too_long and not _lacks_memory(state, task.host):
        return "a move would freeze it for longer than balance.max_freeze or moves.max_freeze allows"
    return None


def rest_seconds(state: ProjectedState, task: TaskView) -> float:
    """Return how much longer the task must stay where its last move took it."""
    return max(COOLDOWN_SECONDS, COOLDOWN_MOVES * state.timing.seconds(task.traffic_bytes)) - task.since_move_seconds


def assess_move(state: ProjectedState, task: TaskView, destination: str) -> MoveAssessment:
    """Judge a move. It must gain even with the source at its lowest recent load and the destination at its highest."""
    source, there = state.hosts[task.host], state.hosts[destination]
    now, then = state.current_terms(task), state.terms_after_move(task, destination)
    # The best guess at the CPU time that a task still needs is what it has used (Harchol-Balter and Downey).
    age_seconds = task.cpu_seconds / max(task.load, 1.0) + (task.file_use.waited_seconds if task.file_use else 0.0)
    stay_seconds = max(age_seconds, SHORTAGE_SECONDS * (now.memory > then.memory), 1e-3)
    move_seconds = state.timing.seconds(task.traffic_bytes, task.host, destination)
    beneficiaries = _beneficiaries(state, task)
    saved_seconds = (sum(now) - sum(then)) * stay_seconds * (beneficiaries or now.memory > then.memory)
    lightest = state.current_terms(task, -source.load_dip)
    heaviest = state.terms_after_move(task, destination, there.load_peak + LOAD_MARGIN)
    least_now, most_then = sum(lightest), sum(heaviest)
    objection, goes_back = None, destination == task.previous_host and task.since_move_seconds < RETURN_SECONDS
    if least_now <= most_then * MIN_GAIN:
        objection = "the gain is too small to be sure of" if sum(now) > sum(then) else "it is no better"
    # The `owner` term is a guess about future commands. It is no reason to shift crowding from one host to another.
    elif least_now - lightest.owner <= most_then - heaviest.owner and not _has_free_core(state, task, destination):
        objection = "no work would run faster"
    elif rest_seconds(state, task) > 0:
        objection = "the task rests after its last move"
    elif goes_back and least_now < most_then * RETURN_GAIN:
        objection = "the task has just come from there"
    elif not saved_seconds and not beneficiaries:
        objection = "a slower rank holds its job back"
    elif saved_seconds <= PAYBACK_FACTOR * move_seconds:
        objection = "the task has not run for long enough to repay the move"
    return MoveAssessment(then._replace(move=move_seconds / stay_seconds), saved_seconds, objection)


def _has_free_core(state: ProjectedState, task: TaskView, name: str) -> bool:
    return state.load[name] + task.load <= max(state.hosts[name].cpus, task.load) + LOAD_MARGIN


def bring_home(state: ProjectedState) -> None:
    """Plan the moves that take tasks that mostly wait for their home's files to that home, the longest waiter first."""
    users = [(task, use) for tasks in state.tasks_on.values() for task in tasks if (use := task.file_use)]
    for task, _ in sorted(users, key=lambda pair: (-pair[1].waited_seconds, pair[0].id)):
        if not task.home or task.home == task.host or why_unmovable(state, task) or why_not_home(state, task):
            continue
        if state.has_move_slot(task.host, task.home):
            terms, saved_seconds, _objection = assess_move(state, task, task.home)
            state.move(task, task.home, _sentence(state, task, task.home, terms, saved_seconds))
            state.plan.for_balance.add(task.id)


def why_not_home(state: ProjectedState, task: TaskView) -> str | None:
    """Return why the task should not move to its home now, or None if it should."""
    if task.home is None or task.home not in state.hosts:
        return "it does not answer"
    return state.obstacle(task, task.home, urgent=False) or assess_move(state, task, task.home).objection


def balance(state: ProjectedState) -> None:
    """Plan moves away from the most costly hosts first. Every move lowers the pool's cost, so balancing ends."""
    floor = min((_least_slope(state, name) for name, host in state.hosts.items() if host.fresh), default=0.0)
    sources = [
        (-_urgency(state, name), name)
        for name, host in state.hosts.items()
        if host.fresh and state.tasks_on.get(name) and _max_unit_cost(state, name) > floor * MIN_GAIN
    ]
    heapq.heapify(sources)
    candidates, moves = CandidateCache(state), 0
    while sources and moves < MOVES_PER_ROUND:
        source = heapq.heappop(sources)[1]
        if state.moving[source] < state.snapshot.moves_per_host and _move_one_task(state, source, candidates):
            heapq.heappush(sources, (-_urgency(state, source), source))
            candidates.invalidate()
            moves += 1


def bounds(host: HostView, load: float, spare_bytes: int, task_load: float) -> tuple[float, float]:
    """Return the most that a task is sure to cost on the host, and what it must cost elsewhere to move here.

    If no host's first figure is above any host's second figure, nothing moves. That holds if all tasks have the same
    load, no host closes, all hosts have the same instruction set, and the fastest host has speed 1.
    """
    others = max(0.0, load - host.load_dip - task_load)
    most = inf if cost.shortage(host, spare_bytes) else sum(cost.terms(host, others, inf, task_load, 0, 0.0))
    return most, MIN_GAIN * sum(cost.terms(host, load + host.load_peak + LOAD_MARGIN, inf, task_load, 0, 0.0))


def _least_slope(state: ProjectedState, name: str) -> float:
    return cost.marginal_cost(state.hosts[name], state.load[name] + LOAD_MARGIN)


def _max_unit_cost(state: ProjectedState, name: str) -> float:
    """Return an upper bound on the cost of any task on the host, for each unit of the task's load."""
    host = state.hosts[name]
    if _lacks_memory(state, name):
        return cost.SHARED_CORE_COST * (1 + cost.shortage(host, state.spare[name]))
    owner = cost.OWNER_WEIGHT * host.owner_activity / (host.cpus * host.speed)
    closing = cost.CLOSING_WEIGHT * (host.closes_in_seconds < cost.CLOSING_SECONDS)
    return cost.marginal_cost(host, state.load[name]) + owner + closing


def _urgency(state: ProjectedState, name: str) -> float:
    return _max_unit_cost(state, name) * (1 + cost.YOUTH_WEIGHT * state.youth(name))


def _lacks_memory(state: ProjectedState, name: str) -> bool:
    return cost.shortage(state.hosts[name], state.spare[name]) > 0


def _beneficiaries(state: ProjectedState, task: TaskView) -> int:
    """Return how many tasks would run faster if this task did.

    That is 1 for an ordinary task. For a rank it is the whole gang if the rank is among the slowest, and otherwise 0.
    """
    if task.gang is None:
        return 1
    ranks = +state.ranks[task.gang]
    # The task's own host is not in `ranks` if the task is moving away, and the other hosts may all be silent.
    slowest = min((state.core_share(host) for host in ranks if host in state.hosts), default=inf)
    return ranks.total() if state.core_share(task.host) < slowest * MIN_GAIN else 0


def _move_one_task(state: ProjectedState, source: str, candidates: CandidateCache) -> bool:
    """Plan one move away from the host, and return whether one was found."""
    short = _lacks_memory(state, source)
    # Oldest first: the longer a task has run, the longer it is likely to go on.
    tasks = sorted(state.tasks_on[source], key=lambda one: (-one.memory_bytes * short, -one.cpu_seconds, one.id))
    costs_now: dict[float, tuple[float, float]] = {}
    # A task that mostly waits for files gains little from another core, so only `bring_home` or a shortage moves it.
    movable = (task for task in tasks if (short or not task.file_use) and not why_unmovable(state, task))
    for task in islice(movable, _TASKS_EXAMINED):
        load, entries = rounded_load(task), candidates.of(task)
        if short or load not in costs_now:
            now, least_now = state.current_terms(task), state.current_terms(task, -state.hosts[source].load_dip)
            unit = load if short else task.load
            costs_now[load] = sum(now) / unit, sum(least_now) / unit
        promising = _is_promising(state, task, entries, *costs_now[load], short=short)
        if promising and (name := _choose(state, task, entries)):
            terms, saved_seconds, objection = assess_move(state, task, name)
            if objection is None:
                if not short or state.current_terms(task).memory <= terms.memory:
                    state.plan.for_balance.add(task.id)
                state.move(task, name, _sentence(state, task, name, terms, saved_seconds))
                return True
    return False


def _is_promising(
    state: ProjectedState, task: TaskView, entries: list[PricedHost], now: float, least_now: float, *, short: bool
) -> bool:
    """Check cheaply whether a move might pay, to skip `_choose` and `assess_move` for most tasks.

    `now`, `least_now` and the entries' prices are costs for each unit of load.
    """
    best, need_bytes = inf, state.need_bytes(task)
    for price, worst_price, name, busy in entries:
        if name == task.host or need_bytes > state.room[name]:
            continue
        best = min(best, price)
        if price > best * MIN_GAIN * _SLACK:
            return False
        if not busy and least_now * _SLACK > worst_price * MIN_GAIN:
            saved_seconds = (now * _SLACK - price) * min(task.load, 1.0) * task.cpu_seconds
            return short or task.gang is not None or saved_seconds > PAYBACK_FACTOR * state.timing.move_seconds
    return False


def _choose(state: ProjectedState, task: TaskView, entries: list[PricedHost]) -> str | None:
    """Return the cheapest destination that can take a move now, or None if the task should wait.

    If the best host is busy with other moves, only a host that is about as good is chosen. A task that went to a worse
    host would have to move twice.
    """
    best = best_free = (inf, "")
    priced = 0
    for _, _, name, _ in entries:
        free = state.has_move_slot(task.host, name)
        if name == task.host or (best[1] and not free) or state.obstacle(task, name, urgent=False):
            continue
        price = sum(state.terms_after_move(task, name)), name
        best = price if price[0] < best[0] else best
        best_free = price if free and price[0] < best_free[0] else best_free
        if (priced := priced + free) == _HOSTS_PRICED:
            break
    return best_free[1] if best_free[1] and best_free[0] <= best[0] * MIN_GAIN else None


def _sentence(
    state: ProjectedState, task: TaskView, destination: str, then: cost.CostTerms, saved_seconds: float
) -> str:
    move = f"a move of about {format_duration(state.timing.seconds(task.traffic_bytes, task.host, destination))}"
    intro, now = f"Moving {task.id} from {task.host} to {destination}", state.current_terms(task)
    if task.file_use and destination == task.home:
        cause = f"it waits for its home's files {task.file_use.waiting:.0%} of the time"
        return f"{intro}: {cause}, and should save {format_duration(saved_seconds)} there for {move}."
    if now.memory - then.memory > now.cpu + now.crowding - then.cpu - then.crowding:
        return f"{intro}: {task.host} is running out of memory, which is worth {move}."
    there, here = round(state.core_share(destination, task.load), 2), round(state.core_share(task.host), 2)
    saving = f"save {format_duration(saved_seconds)} for {move}"
    if there > here:
        return f"{intro}: it should get {there:.2f} of a core instead of {here:.2f}, and {saving}."
    gains = {
        f"the other work on {task.host} gains more than that on {destination} loses": now.crowding - then.crowding,
        f"the owner of {task.host} is running short commands, which it slows down": now.owner - then.owner,
        f"{task.host} closes soon": now.closing - then.closing,
        f"{task.host} is running out of memory": now.memory - then.memory,
        f"{task.host} is overloaded, and {destination} less so": now.cpu - then.cpu,
    }
    return f"{intro}: {max(gains, key=gains.__getitem__)}. That should {saving}."
