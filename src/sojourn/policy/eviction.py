"""Tasks that have to leave their host: for an owner, the hours, a drain, a guarantee, or their user's word."""

from enum import IntEnum
from itertools import islice
from math import inf

from sojourn.model.hosts import HostState
from sojourn.policy.decisions import Decision
from sojourn.policy.projected_state import CAUTION, ProjectedState
from sojourn.policy.snapshot import Host, Task
from sojourn.text import format_duration

START_SECONDS = 5.0  # from a guest's SIGKILL until the job has begun, with the round in which its signal is ordered
TRYING_SECONDS = 10.0  # the least that a guarantee must leave for moves and checkpoints
OWNERS_SHARE = 0.05  # of a host's memory: with less room than this, its owner needs what suspended guests hold
_HOSTS_PRICED = 8


class Way(IntEnum):
    """Out of a host, the gentlest first."""

    MOVE = 0
    CHECKPOINT = 1
    SIGNAL = 2


def refuges(board: ProjectedState, task: Task, seconds_left: float = inf) -> list[str]:
    """The best few hosts that would take it alive, the cheapest first."""
    if task.pinned or task.gpus or task.stuck or task.size_bytes > board.most_room:
        return []
    hosts = board.open_hosts(task.uid, task.hosts)
    fitting = (
        name
        for name in hosts
        if name != task.host
        and not board.obstacle(task, name, urgent=True)
        and CAUTION * board.prices.seconds(task.traffic_bytes, task.host, name) < seconds_left
    )
    ranks = board.ranks[task.gang] if task.gang else {}
    return sorted(
        islice(fitting, _HOSTS_PRICED),
        key=lambda name: (
            ranks.get(name, 0) // board.cores(name),
            sum(board.terms(name, task.load, task.memory_bytes)),
        ),
    )


def is_savable(board: ProjectedState, task: Task) -> bool:
    return all(one.savable and not one.gpus for one in _unit(board, task))


def way_out(board: ProjectedState, task: Task, seconds_left: float = inf) -> Way:
    """No signal reaches a task that is being moved or checkpointed, so neither is begun that might outlast the time."""
    if refuges(board, task, seconds_left):
        return Way.MOVE
    return Way.CHECKPOINT if is_savable(board, task) and _busy_seconds(board, task) < seconds_left else Way.SIGNAL


def turn_out(
    board: ProjectedState, task: Task, way: Way, cause: str, signal_in_seconds: float = 0.0, *, hurry: bool = False
) -> None:
    """The kill signal waits for as long as it may. In a `hurry`, a checkpoint is better than waiting to move."""
    seconds_left = signal_in_seconds if signal_in_seconds > 0 else inf
    savable = is_savable(board, task) and _busy_seconds(board, task) < seconds_left
    hosts = refuges(board, task, seconds_left) if way is Way.MOVE else []
    if hurry:
        hosts = [name for name in hosts if board.is_free(task.host, name)] or ([] if savable else hosts)
    if hosts:
        _move(board, task, hosts[0], cause)
    elif way is not Way.SIGNAL and savable:
        _checkpoint(board, task, cause)
    elif signal_in_seconds > 0:
        when = format_duration(signal_in_seconds)
        board.plan.ousted[task.id] = (
            f"{_unable(board, task)}, and {cause}. It runs on for {when}, and then gets its kill signal."
        )
    else:
        vacate = format_duration(board.hosts[task.host].vacate_seconds)
        sentence = f"Sending {task.id} its kill signal, with {vacate} to end: {cause}. {_unable(board, task)}."
        _stop(board, board.plan.signals, task, sentence)


def vacate(board: ProjectedState) -> None:
    for task in sorted((task for task in board.snapshot.tasks if task.unwelcome), key=lambda task: task.id):
        if task.id not in board.going and not _might_delay_a_signal(board, task):
            turn_out(board, task, way_out(board, task), "its user has vacated it")


def clear_hosts(board: ProjectedState) -> None:
    for name in sorted(
        name for name, host in board.hosts.items() if host.state is not HostState.UP or board.is_closing(name)
    ):
        _clear(board, board.hosts[name])


def _clear(board: ProjectedState, host: Host) -> None:
    for_owner = host.state is HostState.OWNED and not board.is_closing(host.name)
    cause = _cause(host, for_owner)
    guests = [task for task in board.residents[host.name] if not (for_owner and task.uid in host.present)]
    # The busiest first, since only a few can move at once.
    for task in sorted(guests, key=lambda task: (task.held, -task.load, task.id)):
        if task.id in board.going:
            board.plan.ousted.setdefault(task.id, f"It is leaving, as {cause}.")
            continue
        hosts = refuges(board, task)
        if task.id in board.plan.ousted or _might_delay_a_signal(board, task):
            board.plan.ousted.setdefault(task.id, f"It is to leave, as {cause}, once a priority job has its room.")
            if for_owner and not hosts and not task.held:
                board.plan.suspensions.append(_suspension(task, cause))
        elif hosts:
            _move(board, task, hosts[0], cause)
        elif for_owner:
            _give_way(board, task, cause)
        elif is_savable(board, task) and not (task.pinned and host.state is HostState.DRAINING and not host.going_down):
            _checkpoint(board, task, cause)
        else:  # Only a guarantee, or its user, may end a task.
            board.plan.stranded.add(task.id)
            fate = "It stays" if host.state is HostState.DRAINING else "It is suspended while the host is closed"
            unable = "It is pinned" if is_savable(board, task) else _unable(board, task)
            board.plan.ousted[task.id] = f"{unable}, though {cause}. {fate}."
    if for_owner:
        _free_memory(board, host, guests)


def _might_delay_a_signal(board: ProjectedState, task: Task) -> bool:
    """Its room would be counted on, and if it then failed to leave, no guest would have had the signal in time."""
    dues = [seconds for one in _unit(board, task) for seconds in board.guaranteed.get(one.host, ())]
    return any(-START_SECONDS < seconds <= _busy_seconds(board, task) for seconds in dues)


def _cause(host: Host, for_owner: bool) -> str:
    if for_owner:
        return f"the owner of {host.name} is using it"
    if host.going_down:
        return f"{host.name} is going down"
    if host.state in (HostState.DRAINING, HostState.CLOSED):
        return f"{host.name} is {host.state}"
    return f"{host.name} closes in {format_duration(host.closes_in_seconds)}"


def _move(board: ProjectedState, task: Task, destination: str, cause: str) -> None:
    """Or has it wait for its turn."""
    if board.is_free(task.host, destination):
        board.move(task, destination, f"Moving {task.id} from {task.host} to {destination}: {cause}.")
    board.plan.ousted[task.id] = f"It is to move to {destination}, as {cause}."


def _give_way(board: ProjectedState, task: Task, cause: str) -> None:
    board.plan.stranded.add(task.id)
    if task.held:
        board.plan.ousted[task.id] = f"It is suspended until there is room: {cause}, and {_immobility(task)}."
    else:
        board.plan.suspensions.append(decision := _suspension(task, cause))
        board.plan.ousted[task.id] = decision.sentence


def _suspension(task: Task, cause: str) -> Decision:
    return Decision(task.id, task.host, f"Suspending {task.id}: {cause}, and {_immobility(task)}.")


def _free_memory(board: ProjectedState, host: Host, guests: list[Task]) -> None:
    for task in sorted(guests, key=lambda task: (-task.memory_bytes, task.id)):
        short = host.fresh and board.spare[host.name] < OWNERS_SHARE * host.memory_bytes
        if short and task.held and task.id in board.plan.stranded and is_savable(board, task):
            board.plan.stranded.remove(task.id)
            _checkpoint(board, task, f"the owner of {host.name} needs its memory")


def _checkpoint(board: ProjectedState, task: Task, cause: str) -> None:
    unit = _unit(board, task)
    if moving := next((one for one in unit if one.heading), None):
        for one in unit:
            board.plan.ousted[one.id] = f"Its job is to be checkpointed once {moving.id} has moved, as {cause}."
    else:
        sentence = f"Checkpointing and stopping {task.unit or task.id}: {cause}, and {_immobility(task)}."
        _stop(board, board.plan.checkpoints, task, sentence)


def _stop(board: ProjectedState, deeds: list[Decision], task: Task, sentence: str) -> None:
    """The whole unit stops, so whatever else had been decided for any of it would only be in the way."""
    plan, unit = board.plan, _unit(board, task)
    if decided := {one.id: one for one in unit if one.id in plan.ousted}:
        for move in [move for move in plan.moves if move.task in decided]:
            board.call_off(decided[move.task], move.host)
        for others in (plan.suspensions, plan.checkpoints):
            others[:] = [decision for decision in others if decision.task not in decided]
    deeds.append(Decision(task.id, task.host, sentence))
    for one in unit:
        plan.ousted[one.id] = sentence
        plan.stranded.discard(one.id)
        board.write_off(one)


def _unit(board: ProjectedState, task: Task) -> list[Task]:
    return board.units[task.unit] if task.unit else [task]


def _busy_seconds(board: ProjectedState, task: Task) -> float:
    return CAUTION * max(board.prices.seconds(one.traffic_bytes) for one in _unit(board, task))


def _immobility(task: Task) -> str:
    if task.gpus or task.pinned:
        return "it was given GPUs" if task.gpus else "it is pinned"
    return "its moves are refused" if task.stuck or task.refused else "no other host can take it"


def _unable(board: ProjectedState, task: Task) -> str:
    if task.gpus:
        return "It was given GPUs, so it is neither moved nor checkpointed"
    return "It cannot leave alive in the time" if is_savable(board, task) else "It can neither move nor be checkpointed"
