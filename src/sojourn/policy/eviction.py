"""Evicts tasks that must leave their host: for an owner, memory, closing hours, a drain, a guarantee or `vacate`."""

from enum import IntEnum
from itertools import islice
from math import inf

from sojourn.model.hosts import HostState
from sojourn.policy.balancing import MIN_LOAD
from sojourn.policy.decisions import PlanDecision
from sojourn.policy.projected_state import SAFETY_FACTOR, ProjectedState
from sojourn.policy.snapshot import HostView, TaskView
from sojourn.text import format_duration

# The time from a guest's SIGKILL until the priority job has begun, including the round that orders the signal.
START_SECONDS = 5.0
ATTEMPT_SECONDS = 10.0  # the least time that a guarantee must leave for moves and checkpoints
# With less than this share of a host's memory free, the owner needs the memory of suspended guests.
OWNER_MEMORY_SHARE = 0.05
_HOSTS_PRICED = 8


class Eviction(IntEnum):
    """The ways to get a task off its host, from the gentlest to the harshest."""

    MOVE = 0
    CHECKPOINT = 1
    SIGNAL = 2


def destinations(state: ProjectedState, task: TaskView, seconds_left: float = inf) -> list[str]:
    """Return the best few hosts that the task could move to within `seconds_left`, the cheapest first."""
    if task.why_fixed or task.stuck or task.size_bytes > state.most_room:
        return []
    ranks = state.ranks[task.gang] if task.gang else {}

    def fits(name: str) -> bool:
        if name == task.host or state.obstacle(task, name, urgent=True):
            return False
        return SAFETY_FACTOR * state.timing.seconds(task.traffic_bytes, task.host, name) < seconds_left

    def price(name: str) -> tuple[bool, int, float, float, bool]:
        is_full, terms = state.why_no_cores(task, name) is not None, state.terms_after_move(task, name)
        # A task that mostly sleeps costs next to nothing anywhere, so noise would choose its host.
        cost = terms.memory + terms.files if task.load < MIN_LOAD else sum(terms)
        stacked = ranks.get(name, 0) // state.cores(name)
        return is_full, stacked, cost, state.tasks_per_core(name), not state.has_eviction_slot(task, name)

    # A task that has to wait for its turn only needs to know that some host would take it.
    count = _HOSTS_PRICED if state.may_evict_more(task.host) else 1
    names = list(islice(filter(fits, state.open_hosts(task.uid, task.hosts)), count))
    if task.cores:  # A host's load does not show the cores that sleeping batch jobs have.
        free = (name for name in state.open_hosts(task.uid, state.ledger.hosts_with_free_cores()) if name not in names)
        names += list(islice(filter(fits, free), count))
    if task.file_use and task.home and task.home in state.hosts and task.home not in names and fits(task.home):
        names.append(task.home)
    return sorted(names, key=price) if len(names) > 1 else names


def can_checkpoint(state: ProjectedState, task: TaskView) -> bool:
    """Return whether the task's unit can be checkpointed. CRIU cannot stop a thread that waits for a silent home."""
    return all(one.can_checkpoint and not (one.gpus or one.waits_for_home) for one in _unit(state, task))


def gentlest_method(state: ProjectedState, task: TaskView, seconds_left: float = inf) -> Eviction:
    """Return the gentlest way to evict the task within `seconds_left`.

    No signal reaches a task during a move or a checkpoint, so neither is chosen if it might take too long.
    """
    if destinations(state, task, seconds_left):
        return Eviction.MOVE
    in_time = can_checkpoint(state, task) and _busy_seconds(state, task) < seconds_left
    return Eviction.CHECKPOINT if in_time else Eviction.SIGNAL


def evict(
    state: ProjectedState,
    task: TaskView,
    method: Eviction,
    cause: str,
    due_seconds: float = 0.0,
    *,
    hurry: bool = False,
) -> None:
    """Plan the task's eviction by the given method, or by a harsher one if that method is not possible.

    The kill signal is sent as late as `due_seconds` allows. With `hurry`, the task is checkpointed if it would
    have to wait for its turn to move.
    """
    seconds_left = due_seconds if due_seconds > 0 else inf
    can_save = can_checkpoint(state, task) and _busy_seconds(state, task) < seconds_left
    hosts = destinations(state, task, seconds_left) if method is Eviction.MOVE else []
    if hurry:
        hosts = [name for name in hosts if state.has_eviction_slot(task, name)] or ([] if can_save else hosts)
    if hosts:
        _move(state, task, hosts[0], cause)
    elif method is not Eviction.SIGNAL and can_save:
        _checkpoint(state, task, cause)
    elif due_seconds > 0:
        when = format_duration(due_seconds)
        outlook = f"It runs on for {when}, and then gets its kill signal."
        state.plan.evictions[task.id] = f"{_why_no_escape(state, task)}, and {cause}. {outlook}"
    else:
        vacate = format_duration(state.hosts[task.host].vacate_seconds)
        sentence = f"Sending {task.id} its kill signal, with {vacate} to end: {cause}. {_why_no_escape(state, task)}."
        _stop(state, state.plan.signals, task, sentence)


def vacate(state: ProjectedState) -> None:
    """Evict the tasks that their users have vacated."""
    for task in sorted((task for task in state.snapshot.tasks if task.vacated), key=lambda task: task.id):
        if task.id not in state.leaving and not _might_delay_a_signal(state, task):
            evict(state, task, gentlest_method(state, task), "its user has vacated it")


def relieve_memory(state: ProjectedState) -> None:
    """Evict the tasks that their hosts have chosen in a shortage of memory. There is no time to wait for a move."""
    for task in sorted((task for task in state.snapshot.tasks if task.must_free_memory), key=lambda task: task.id):
        cause = f"{task.host} is short of memory"
        if task.id in state.leaving:
            state.plan.evictions.setdefault(task.id, f"It is leaving, as {cause}.")
        elif task.id in state.plan.evictions or _might_delay_a_signal(state, task):
            continue
        elif (method := gentlest_method(state, task)) is not Eviction.SIGNAL:
            evict(state, task, method, cause, hurry=True)
        elif state.hosts[task.host].state is HostState.UP and not state.is_closing(task.host):
            # Its keeper kills the task, but only if the owner's programs are in danger.
            state.plan.evictions[task.id] = f"{_why_no_escape(state, task)}, though {cause}."


def clear_hosts(state: ProjectedState) -> None:
    """Evict the guests of hosts that are owned, closed, draining or about to close."""
    names = (name for name, host in state.hosts.items() if host.state is not HostState.UP or state.is_closing(name))
    for name in sorted(names):
        _clear(state, state.hosts[name])


def _clear(state: ProjectedState, host: HostView) -> None:
    for_owner = host.state is HostState.OWNED and not state.is_closing(host.name)
    cause, pins_hold = _cause(host, for_owner), host.state is HostState.DRAINING and not host.going_down
    guests = [task for task in state.tasks_on[host.name] if not (for_owner and task.uid in host.present)]
    # Take the busiest guests first, because only a few can move at once.
    for task in sorted(guests, key=lambda task: (task.held, -task.load, task.id)):
        if task.id in state.leaving:
            state.plan.evictions.setdefault(task.id, f"It is leaving, as {cause}.")
            continue
        hosts = destinations(state, task)
        if task.id in state.plan.evictions or _might_delay_a_signal(state, task):
            state.plan.evictions.setdefault(task.id, f"It is to leave, as {cause}, once a priority job has its room.")
            if for_owner and not hosts and not task.held:
                state.plan.suspensions.append(_suspension(task, cause))
        elif hosts:
            _move(state, task, hosts[0], cause)
        elif for_owner:
            _suspend(state, task, cause)
        elif can_checkpoint(state, task) and not (task.pinned and pins_hold):
            _checkpoint(state, task, cause)
        else:  # Only a guarantee, or the task's own user, may end a task.
            state.plan.stranded.add(task.id)
            outcome = "It stays" if host.state is HostState.DRAINING else "It is suspended while the host is closed"
            unable = "It is pinned" if can_checkpoint(state, task) else _why_no_escape(state, task)
            state.plan.evictions[task.id] = f"{unable}, though {cause}. {outcome}."
    if for_owner:
        _free_memory(state, host, guests)


def _might_delay_a_signal(state: ProjectedState, task: TaskView) -> bool:
    """Return whether a move or a checkpoint of the task might still be under way when a guarantee's signals are due.

    The plan would count on the task's room. If the task then failed to leave, no guest would have been signalled in
    time.
    """
    dues = [seconds for one in _unit(state, task) for seconds in state.guaranteed.get(one.host, ())]
    return any(-START_SECONDS < seconds <= _busy_seconds(state, task) for seconds in dues)


def _cause(host: HostView, for_owner: bool) -> str:
    if for_owner:
        return f"the owner of {host.name} is using it"
    if host.going_down:
        return f"{host.name} is going down"
    if host.state in (HostState.DRAINING, HostState.CLOSED):
        return f"{host.name} is {host.state}"
    return f"{host.name} closes in {format_duration(host.closes_in_seconds)}"


def _move(state: ProjectedState, task: TaskView, destination: str, cause: str) -> None:
    """Plan the move, or let the task wait for its turn if the hosts or their link are busy with other moves."""
    if state.has_eviction_slot(task, destination):
        state.move(task, destination, f"Moving {task.id} from {task.host} to {destination}: {cause}.")
        state.plan.evictions[task.id] = f"It is to move to {destination}, as {cause}."
    else:  # Its host is chosen when its turn comes.
        state.plan.evictions[task.id] = f"It is to move after some other tasks, as {cause}."


def _suspend(state: ProjectedState, task: TaskView, cause: str) -> None:
    state.plan.stranded.add(task.id)
    if task.held:
        state.plan.evictions[task.id] = f"It is suspended until there is room: {cause}, and {_why_no_move(task)}."
    else:
        state.plan.suspensions.append(decision := _suspension(task, cause))
        state.plan.evictions[task.id] = decision.sentence


def _suspension(task: TaskView, cause: str) -> PlanDecision:
    return PlanDecision(task.id, task.host, f"Suspending {task.id}: {cause}, and {_why_no_move(task)}.")


def _free_memory(state: ProjectedState, host: HostView, guests: list[TaskView]) -> None:
    """Checkpoint suspended guests, the largest first, until the owner has enough memory."""
    for task in sorted(guests, key=lambda task: (-task.memory_bytes, task.id)):
        short = host.fresh and state.spare[host.name] < OWNER_MEMORY_SHARE * host.memory_bytes
        if short and task.held and task.id in state.plan.stranded and can_checkpoint(state, task):
            state.plan.stranded.remove(task.id)
            _checkpoint(state, task, f"the owner of {host.name} needs its memory")


def _checkpoint(state: ProjectedState, task: TaskView, cause: str) -> None:
    unit = _unit(state, task)
    if moving := next((one for one in unit if one.destination), None):
        for one in unit:
            state.plan.evictions[one.id] = f"Its job is to be checkpointed once {moving.id} has moved, as {cause}."
    else:
        stop_by_checkpoint(state, task, f"{cause}, and {_why_no_move(task)}")


def stop_by_checkpoint(state: ProjectedState, task: TaskView, cause: str) -> None:
    _stop(state, state.plan.checkpoints, task, f"Checkpointing and stopping {task.unit or task.id}: {cause}.")


def _stop(state: ProjectedState, decisions: list[PlanDecision], task: TaskView, sentence: str) -> None:
    """Add a decision that stops the task's whole unit, and withdraw this plan's other decisions for that unit."""
    plan, unit = state.plan, _unit(state, task)
    if decided := {one.id: one for one in unit if one.id in plan.evictions}:
        for move in [move for move in plan.moves if move.task in decided]:
            state.cancel_move(decided[move.task], move.host)
        for others in (plan.suspensions, plan.checkpoints):
            others[:] = [decision for decision in others if decision.task not in decided]
    decisions.append(PlanDecision(task.id, task.host, sentence))
    for one in unit:
        plan.evictions[one.id] = sentence
        plan.stranded.discard(one.id)
        state.mark_leaving(one)


def _unit(state: ProjectedState, task: TaskView) -> list[TaskView]:
    return state.units[task.unit] if task.unit else [task]


def _busy_seconds(state: ProjectedState, task: TaskView) -> float:
    """Return the longest that a move or a checkpoint of the task's unit is expected to take."""
    return SAFETY_FACTOR * max(state.timing.seconds(one.traffic_bytes) for one in _unit(state, task))


def _why_no_move(task: TaskView) -> str:
    if fixed := task.why_fixed:
        return fixed
    return "its moves are refused" if task.stuck or task.refused_by else "no other host can take it"


def _why_no_escape(state: ProjectedState, task: TaskView) -> str:
    if task.gpus:
        return "It was given GPUs, so it is neither moved nor checkpointed"
    if task.waits_for_home:
        return f"It can neither move nor be checkpointed while it waits for its silent home, {task.home}"
    if can_checkpoint(state, task):
        return "It cannot leave alive in the time"
    return "It can neither move nor be checkpointed"
