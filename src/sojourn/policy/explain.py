"""The planner's own reasons, for `sojourn why` and for a `migrate` that names no host."""

from collections.abc import Iterable

from sojourn.model.hosts import Candidate
from sojourn.policy import balancing, cost, play
from sojourn.policy.guarantees import Guarantees
from sojourn.policy.placement import Placing
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import Request, Snapshot, Task

MAX_CANDIDATES = 50


def of_task(snapshot: Snapshot, task_id: str) -> tuple[str, tuple[Candidate, ...]]:
    """Why it stays or goes, and every host with its terms: its own first, and then the cheapest."""
    played, board = play(snapshot), ProjectedState(snapshot)
    plan, board.guaranteed = played.plan, played.guaranteed
    task = next(task for tasks in board.residents.values() for task in tasks if task.id == task_id)
    urgent = task.id in plan.ousted
    others = []
    for name in board.hosts.keys() - {task.host}:
        terms, _, objection = balancing.offer(board, task, name)
        others.append(_row(name, terms, board.obstacle(task, name, urgent=urgent) or (None if urgent else objection)))
    rows = (_row(task.host, board.terms_at_home(task), "the task is there"), *_best(others))
    if decided := plan.ousted.get(task.id) or next((one.sentence for one in plan.moves if one.task == task.id), None):
        return decided, rows
    if task.heading:
        return f"It is moving to {task.heading}.", rows
    cause = None if snapshot.automatic else "balance.automatic is off"
    if not (cause := cause or balancing.restraint(board, task)):
        if len(rows) == 1:
            cause = "no other host answers"
        elif rows[1].obstacle:
            cause = f"the best other host is {rows[1].host}, and {rows[1].obstacle}"
        else:
            cause = "other tasks move first"
    return f"It stays on {task.host}: {cause}.", rows


def of_request(snapshot: Snapshot, request: Request, task_id: str) -> tuple[str, tuple[Candidate, ...]]:
    board = play(snapshot)
    plan, own = board.plan, Guarantees(board).hosts_of(request)
    newcomer = next(one for one in request.newcomers if one.id == task_id)
    placing = Placing(board, request, (), own)
    rows = _best(_row(name, placing.terms(newcomer, name), placing.obstacle(newcomer, name)) for name in board.hosts)
    if request.id in plan.starts:
        return next(one.sentence for one in plan.starts[request.id] if one.task == task_id), ()
    sentence = plan.waiting[request.id]
    if own and request.id not in plan.promises:
        sentence += (
            " Its group's hosts cannot be cleared for it: they are not open to it, or guests do not hold enough."
        )
    return sentence, rows


def best_destination(snapshot: Snapshot, task: Task) -> str | None:
    """For somebody who wants the task moved. With no host that fits it still names one, whose refusal says why."""
    board = ProjectedState(snapshot)

    def rank(name: str) -> tuple[bool, bool, float, float, str]:
        unfit, unwise = (bool(board.obstacle(task, name, urgent=urgent)) for urgent in (True, False))
        price = sum(board.terms(name, task.load, task.memory_bytes))
        return unfit, unwise, price, board.load[name] - board.hosts[name].cpus, name

    return min((name for name, host in board.hosts.items() if host.fresh and name != task.host), key=rank, default=None)


def _row(name: str, terms: cost.CostTerms, obstacle: str | None) -> Candidate:
    return Candidate(
        name, round(sum(terms), 3), {key: round(value, 3) for key, value in terms._asdict().items()}, obstacle
    )


def _best(rows: Iterable[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(rows, key=lambda row: (bool(row.obstacle), row.cost, row.host))[:MAX_CANDIDATES])
