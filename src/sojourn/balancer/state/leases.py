"""Decides which copies may run under a lease, and when no copy of a task can be running any more.

A lease belongs to a task and not to a host, because the handover already lets only one copy run. A host counts the
lease from before it sent its request, and uses only part of it. The balancer counts the whole lease, from its answer.
This module has no clock: the caller passes `now`.
"""

from collections.abc import Iterable

from sojourn.balancer.state.registry import Registry
from sojourn.model.tasks import TaskInfo

STALL_SECONDS = 3.0


class Leases:
    """Remembers when each task's lease was last granted, and finds the leases that have lapsed."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._granted_at: dict[str, float] = {}
        self._checked_at: float | None = None

    def grant(self, requested: Iterable[tuple[str, int]], now: float) -> tuple[tuple[str, int], ...]:
        """Renew and return the leases of the (task, epoch) pairs whose epoch is current, or higher as in a move.

        The current epoch of an inactive task gets no lease, since only a restore may run that task again.
        """
        granted = tuple(
            (task, epoch)
            for task, epoch in requested
            if (known := self._registry.tasks.get(task)) and epoch >= known.epoch + known.is_inactive
        )
        self._granted_at |= {task: now for task, _ in granted}
        return granted

    def lapsed(self, now: float) -> list[TaskInfo]:
        """Return the tasks whose leases have lapsed, among those that have a copy or are being restored.

        Call this more often than every `STALL_SECONDS`. A longer gap means that the balancer has stalled, so that hosts
        could not renew their leases, and then all leases count from now. So does the lease of a task that is new to
        this balancer, since the previous balancer may have just renewed it.
        """
        registry, stalled = self._registry, self._checked_at is None or now - self._checked_at > STALL_SECONDS
        tasks = [registry.tasks[task] for task in sorted(registry.leased)]
        tasks = [task for task in tasks if not task.is_inactive or task.task in registry.claims]
        self._granted_at = {task.task: now if stalled else self._granted_at.get(task.task, now) for task in tasks}
        self._checked_at = now
        lapsed = [task for task in tasks if now - self._granted_at[task.task] > (task.lease_seconds or 0)]
        self._granted_at |= {task.task: now for task in lapsed}  # A copy that is kept gets time to renew its lease.
        return lapsed
