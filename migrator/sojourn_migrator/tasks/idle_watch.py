"""Lets the tasks that use no CPU rest: neither the migrator nor their keepers measure them until they run again."""

import time

from sojourn.protocol import time_limits
from sojourn.system.cgroup_activity import CgroupActivity
from sojourn.system.cgroups import Cgroup
from sojourn_migrator.lifecycle.task import Phase
from sojourn_migrator.tasks.manager import TaskManager
from sojourn_migrator.tasks.task import REST_SECONDS, Task

_IDLE_SECONDS = 3.0  # Every periodic job sees a task at least twice between its last change and its rest.


def _may_rest(task: Task) -> bool:
    state, spec = task.state, task.spec
    if state.phase is not Phase.RUNNING or task.is_leaving or not task.handle.has_keeper:
        return False
    return not (spec.time_limit and _is_near_limit(task))


def _is_near_limit(task: Task) -> bool:
    """Return whether the keeper may soon send a warning or end the task, which the migrator must pass on at once."""
    spec, figures = task.spec, task.state.figures
    warning_due = time_limits.warning_due(spec, spec.time_limit, figures.warned_seconds if figures else None)
    due = min(warning_due, time_limits.limit_due(spec, spec.time_limit))
    return figures is None or due - figures.run_seconds < 2 * REST_SECONDS


class IdleWatch:
    """Wakes the tasks that have run, and puts to rest those that have not for a while."""

    def __init__(self, tasks: TaskManager) -> None:
        self._tasks = tasks
        self._activity = CgroupActivity(Cgroup(tasks.environment.config.local.cgroup))
        self._settings = tasks.environment.config.jobs

    def look(self, *, wake_all: bool) -> None:
        earlier, self._settings = self._settings, self._tasks.environment.config.jobs
        by_pod = {task.handle.name: task for task in self._tasks.active()}
        changed = self._activity.changed(by_pod.keys())
        for pod in by_pod if wake_all or self._settings != earlier else changed:
            by_pod[pod].wake()
        idle_since = time.monotonic() - _IDLE_SECONDS
        for task in by_pod.values():
            if task.is_resting:
                if task.spec.time_limit and _is_near_limit(task):
                    task.wake()
            elif task.woken_at < idle_since and _may_rest(task):
                task.rest()
