"""Which copies may run under a lease, and when none of a task's can be running any more. Pure: `now` is passed in.

A lease is of a task and not of a host: the handover lets only one of its copies run, whichever that is. A host counts
its lease from before it asked, and trusts only part of it; the balancer counts all of it, from its answer.
"""

from collections.abc import Iterable

from sojourn.balancer.state.registry import Registry
from sojourn.model.tasks import TaskInfo

STALL_SECONDS = 3.0


class Leases:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._granted_at: dict[str, float] = {}
        self._looked_at: float | None = None

    def grant(self, asked: Iterable[tuple[str, int]], now: float) -> tuple[tuple[str, int], ...]:
        """A copy that is arriving has a higher epoch than the one on record."""
        granted = tuple(
            (task, epoch)
            for task, epoch in asked
            if (known := self._registry.tasks.get(task)) and epoch >= known.epoch + known.is_inactive
        )
        self._granted_at |= {task: now for task, _ in granted}
        return granted

    def lapsed(self, now: float) -> list[TaskInfo]:
        """Those that have a copy, or are being restored. Call it more often than `STALL_SECONDS`.

        A task that is new to this balancer may have just had a lease from the last one. And after a stall all begin
        anew: their hosts could not renew them, and have lost nothing.
        """
        registry, stalled = self._registry, self._looked_at is None or now - self._looked_at > STALL_SECONDS
        tasks = [registry.tasks[task] for task in sorted(registry.leased)]
        tasks = [task for task in tasks if not task.is_inactive or task.task in registry.claims]
        self._granted_at = {task.task: now if stalled else self._granted_at.get(task.task, now) for task in tasks}
        self._looked_at = now
        lapsed = [task for task in tasks if now - self._granted_at[task.task] > (task.lease_seconds or 0)]
        self._granted_at |= {task.task: now for task in lapsed}  # a copy that is kept gets its time to ask anew
        return lapsed
