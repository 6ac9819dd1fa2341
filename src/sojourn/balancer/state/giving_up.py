"""Decides when the balancer gives a task's copy up: its lease has lapsed, or its host has been forgotten."""

from collections.abc import Iterator

from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.leases import Leases
from sojourn.balancer.state.registry import Registry
from sojourn.model.reasons import Reason, ReasonCode
from sojourn.model.tasks import TaskInfo
from sojourn.text import format_duration


def forgotten_reason(host: str) -> Reason:
    return Reason(ReasonCode.HOST_FORGOTTEN, f"{host} was forgotten.")


def left_on(registry: Registry, host: str) -> list[TaskInfo]:
    """Return the tasks on this host or moving to it."""
    ids = {task for task, claim in registry.claims.items() if claim.destination == host}
    ids |= {task for task, doubt in registry.in_doubt().items() if doubt.destination == host}
    return [registry.tasks[task] for task in sorted(ids | registry.unended_on(host)) if task in registry.tasks]


def due(
    registry: Registry, leases: Leases, gone: set[str], all_have_heard: bool, now: float
) -> Iterator[tuple[TaskInfo, Reason]]:
    """Yield each task to give up, with the reason. The caller records the outcome before it asks for the next.

    `gone` has the forgotten hosts. Their tasks are given up only once every host that answers knows that they are
    forgotten (`all_have_heard`), since until then such a host could still accept a task from them.
    """
    for task in leases.lapsed(now):
        claim, doubt = registry.claims.get(task.task), registry.in_doubt().get(task.task)
        place = claim.destination if claim else (doubt and doubt.destination) or task.host
        lease = format_duration(task.lease_seconds or 0)
        yield task, Reason(ReasonCode.LEASE_LAPSED, f"{place} had not renewed its lease for {lease}.")
    for host in sorted(gone) if all_have_heard else ():
        for task in left_on(registry, host):
            doubt = registry.in_doubt().get(task.task)  # A plain process in doubt is reserved on its source.
            if not registry.may_be_elsewhere(task, gone | ({doubt.host} if doubt else set()), now):
                yield task, forgotten_reason(host)


def outcome(registry: Registry, task: TaskInfo, reason: Reason, gone: set[str], wall_time: float) -> TaskInfo:
    """Return what becomes of a task that is given up."""
    doubt = registry.in_doubt().get(task.task)
    if task.is_inactive:
        return lost_tasks.unassigned(task) if task.task in registry.leased or task.host in gone else task
    # If a job's tasks can only restart together, its last checkpoint is of more use than one copy of unknown age.
    if doubt and doubt.host not in gone and not (task.restart and len(registry.unit(task)) > 1):
        return lost_tasks.in_doubt(task, doubt.host, reason)
    return lost_tasks.after_loss(task, reason, wall_time)
