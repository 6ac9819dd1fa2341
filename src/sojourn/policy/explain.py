"""The policy's explanations for `sojourn why`, and its choice for a `migrate` that names no host."""

from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from sojourn.model.hosts import Candidate
from sojourn.policy import balancing, batch_reasons, cost, project
from sojourn.policy.batch_jobs import BatchJobs
from sojourn.policy.cores import format_cores
from sojourn.policy.guarantees import Guarantees
from sojourn.policy.placement import Placement
from sojourn.policy.projected_state import ProjectedState
from sojourn.policy.snapshot import PoolSnapshot, StartRequest, TaskView
from sojourn.text import format_duration, format_size

MAX_CANDIDATES = 50


def of_task(snapshot: PoolSnapshot, task_id: str) -> tuple[str, tuple[Candidate, ...]]:
    """Return why the task stays or leaves, and its cost on each host: its own host first, then the cheapest."""
    projected, state = project(snapshot), ProjectedState(snapshot)
    plan, state.guaranteed = projected.plan, projected.guaranteed
    task = next(task for tasks in state.tasks_on.values() for task in tasks if task.id == task_id)
    urgent = task.id in plan.evictions
    if task.paused:  # A paused task has no load, so its costs use the load that it will have once it resumes.
        task = replace(task, load=max(task.load, min(task.cores, state.hosts[task.host].cpus)))
    others = []
    for name in state.hosts.keys() - {task.host}:
        terms, _, objection = balancing.assess_move(state, task, name)
        others.append(_row(name, terms, state.obstacle(task, name, urgent=urgent) or (None if urgent else objection)))
    rows = (_row(task.host, state.current_terms(task), "the task is there"), *_best(others))
    moves = (one.sentence for one in plan.moves if one.task == task.id)
    if decided := plan.evictions.get(task.id) or next(moves, None):
        return decided, rows
    changes = (one.sentence for one in (*plan.pauses, *plan.unpauses) if one.task == task.id)
    if decided := next(changes, None) or plan.giving_way.get(task.id):
        return decided, rows
    if task.id in plan.paused:
        return f"It has been paused{_since(task)}, and has lost no work. {plan.paused[task.id]}", rows
    if task.destination:
        return f"It is moving to {task.destination}.", rows
    cause = None if snapshot.automatic else "balance.automatic is off"
    if not (cause := cause or balancing.why_unmovable(state, task)):
        if len(rows) == 1:
            cause = "no other host answers"
        elif task.file_use and task.host != task.home:
            objection = balancing.why_not_home(state, task) or "other tasks move first"
            cause = f"it mostly waits for files, so only its home, {task.home}, could be better, and {objection}"
        elif rows[1].obstacle:
            cause = f"the best other host is {rows[1].host}, and {rows[1].obstacle}"
        else:
            cause = "other tasks move first"
    return f"It stays on {task.host}: {cause}.", rows


def _since(task: TaskView) -> str:
    return f" for {format_duration(task.since_change_seconds)}" if task.since_change_seconds < inf else ""


def of_cores(snapshot: PoolSnapshot, task: TaskView) -> str | None:
    """Return what a running batch task has been given, and how that stands to its user's share."""
    if not task.cores or task.is_frozen:
        return None
    state = ProjectedState(snapshot)
    if task.host not in state.hosts:
        return None
    share = batch_reasons.of_share(state, BatchJobs(state, ()).shares, task.uid)
    return f"It has {format_cores(state.ledger.needed(task.host, task.cores))} set aside for it. {share}"


def of_host_cores(snapshot: PoolSnapshot, name: str) -> str | None:
    """Return how many of the host's cores batch jobs have, or None if the pool has no batch job."""
    state = ProjectedState(snapshot)
    if not (state.has_batch_jobs and name in state.hosts):
        return None
    given, free = (format_cores(max(0.0, cores)) for cores in (state.ledger.given[name], state.ledger.free(name)))
    return f"Batch jobs have {given} there, and could have {free} more."


def of_file_use(task: TaskView) -> str | None:
    """Return the measurement by which the task counts as mostly doing I/O, or None if it does not count so."""
    if (use := task.file_use) is None:
        return None
    rates = f"{use.requests_per_second:,.0f} requests and {format_size(use.bytes_per_second)} a second"
    if task.host == task.home:
        return f"Away from its home, it waited for files {use.waiting:.0%} of the time, for {rates}."
    return f"It waits for the files of its home, {task.home}, {use.waiting:.0%} of the time, for {rates}."


def of_request(snapshot: PoolSnapshot, request: StartRequest, task_id: str) -> tuple[str, tuple[Candidate, ...]]:
    """Return where a waiting task starts, or else why it waits and what it would cost on each host."""
    state = project(snapshot)
    plan, own = state.plan, Guarantees(state).hosts_of(request)
    task = next(one for one in request.tasks if one.id == task_id)
    placement = Placement(state, request, (), own)
    rows = _best(_row(name, placement.terms(task, name), placement.obstacle(task, name)) for name in state.hosts)
    if request.id in plan.starts:
        return next(one.sentence for one in plan.starts[request.id] if one.task == task_id), ()
    sentence = plan.waiting[request.id]
    if own and not request.waits_for_cores and request.id not in plan.reservations:
        cause = "they are not open to it, or evicting their guests would not free enough"
        sentence += f" Its group's hosts cannot be cleared for it: {cause}."
    return sentence, rows


def best_destination(snapshot: PoolSnapshot, task: TaskView) -> str | None:
    """Return the best host for a move that a user has asked for.

    If no host fits, one is returned all the same, so that its refusal tells the user what is wrong. That is never a
    host that cannot mount the task's files or run its batch job, because an older Sojourn would not know to refuse.
    """
    state = ProjectedState(snapshot)

    def rank(name: str) -> tuple[bool, bool, float, float, str]:
        unfit, discouraged = (bool(state.obstacle(task, name, urgent=urgent)) for urgent in (True, False))
        price = sum(state.terms_after_move(task, name))
        return unfit, discouraged, price, state.load[name] - state.hosts[name].cpus, name

    others = (name for name, host in state.hosts.items() if host.fresh and name != task.host)
    others = (name for name in others if state.hosts[name].runs_batch_jobs or not task.needs_batch_host)
    return min((name for name in others if not state.why_no_files(name, task.home)), key=rank, default=None)


def _row(name: str, terms: cost.CostTerms, obstacle: str | None) -> Candidate:
    rounded = {key: round(value, 3) for key, value in terms._asdict().items()}
    return Candidate(name, round(sum(terms), 3), rounded, obstacle)


def _best(rows: Iterable[Candidate]) -> tuple[Candidate, ...]:
    return tuple(sorted(rows, key=lambda row: (bool(row.obstacle), row.cost, row.host))[:MAX_CANDIDATES])
