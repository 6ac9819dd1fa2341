"""Decides when the balancer gives a task's copy up: its lease has lapsed, or its host has been forgotten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.registry import Registry
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskInfo
from sojourn.protocol import contact
from sojourn.text import format_duration


@dataclass(frozen=True)
class Pool:
    """Says which hosts belong to the cluster, and which have been forgotten."""

    members: Sequence[str]
    gone: set[str]  # The hosts that were forgotten and have not joined again.
    rejoined: set[str]
    # Every host that answers knows of the forgotten hosts. Until then, such a host could still accept a task from them.
    all_have_heard: bool


def forgotten_reason(host: str) -> Reason:
    return Reason(ReasonCode.HOST_FORGOTTEN, f"{host} was forgotten.")


def left_on(registry: Registry, host: str) -> list[TaskInfo]:
    """Return the tasks on this host or moving to it."""
    ids = {task for task, claim in registry.claims.items() if claim.destination == host}
    ids |= {task for task, doubt in registry.in_doubt().items() if doubt.destination == host}
    return [registry.tasks[task] for task in sorted(ids | registry.unended_on(host)) if task in registry.tasks]


def awaited_hosts(registry: Registry, task: TaskInfo, host: str, pool: Pool, now: float) -> set[str]:
    """Return the hosts that may have a task which was left on this forgotten host, and so must be heard first."""
    claim, doubt = registry.claims.get(task.task), registry.in_doubt().get(task.task)
    silent = {one for one in pool.members if not registry.answers(one, now)}
    taking = registry.reserved_on(task.task) | ({claim.destination} if claim else set())
    taking -= {doubt.host} if doubt else set()  # A plain process in doubt is reserved on its source.
    awaited = taking | ((destinations := registry.destinations(task)) & silent)
    if host not in pool.gone:  # It has joined again, so the time at which it had fallen silent is no longer known.
        awaited |= silent
    elif claim or not task.is_inactive:
        periods = {one: registry.last_contact(one) for one in silent | pool.gone}
        awaited |= contact.reachable_from({host, task.host, *taking, *destinations} & pool.gone, periods)
    return awaited - pool.gone


def due(registry: Registry, leases: Leases, pool: Pool, now: float) -> Iterator[tuple[TaskInfo, Reason]]:
    """Yield each task to give up, with the reason. The caller records the outcome before it asks for the next."""
    for task in leases.lapsed(now):
        claim, doubt = registry.claims.get(task.task), registry.in_doubt().get(task.task)
        place = claim.destination if claim else (doubt and doubt.destination) or task.host
        lease = format_duration(task.lease_seconds or 0)
        yield task, Reason(ReasonCode.LEASE_LAPSED, f"{place} had not renewed its lease for {lease}.")
    for host in sorted(pool.gone | pool.rejoined) if pool.all_have_heard else ():
        for task in left_on(registry, host) if host in pool.gone else _left_in_doubt(registry, host):
            if not awaited_hosts(registry, task, host, pool, now):
                yield task, forgotten_reason(host)


def _left_in_doubt(registry: Registry, host: str) -> list[TaskInfo]:
    """Return the tasks whose handover to this host was reported only after it was forgotten and had joined again."""
    return [
        registry.tasks[task]
        for task, doubt in registry.in_doubt().items()
        if doubt.destination == host and registry.is_move_unknown(doubt) and registry.tasks[task].host == doubt.host
    ]


def outcome(registry: Registry, task: TaskInfo, reason: Reason, gone: set[str], wall_time: float) -> TaskInfo:
    """Return what becomes of a task that is given up."""
    doubt = registry.in_doubt().get(task.task)
    if task.is_inactive:
        return lost_tasks.unassigned(task) if task.task in registry.leased or task.host in gone else task
    # If a job's tasks can only restart together, its last checkpoint is of more use than one copy of unknown age.
    # Nor can an undo log take the files back to the moment at which that copy was frozen.
    goes_back = task.undo_mark is not None or (task.restart and len(registry.unit(task)) > 1)
    if doubt and doubt.host not in gone and not goes_back:
        return lost_tasks.in_doubt(task, doubt.host, reason)
    return lost_tasks.after_loss(task, reason, wall_time)
