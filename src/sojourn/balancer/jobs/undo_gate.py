"""Keeps a job that is to restart out of the plan until its files have been put back, and holds it if they cannot be."""

import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from sojourn.background import spawn
from sojourn.balancer.jobs.undo_logs import UndoLogs
from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.errors import SojournError
from sojourn.model.reasons import HELD_CODES, Reason, ReasonCode
from sojourn.model.task_events import EventKind
from sojourn.model.tasks import TaskInfo
from sojourn.model.undo import ChangedFiles

log = logging.getLogger(__name__)
_WAITING_SECONDS = 1.0
# A held job is looked at again, in case its user has mended the files. That reads the whole log, so it gets rarer.
_FIRST_HELD_SECONDS, _LONGEST_HELD_SECONDS = 5.0, 600.0
_MANUAL_SECONDS = 10.0  # A manual restore gets this long after its undo to claim the job.
_CODES = (*HELD_CODES, ReasonCode.UNDO_WAITING)


class UndoGate:
    """Remembers only what this balancer has seen done. An undo that is repeated finds nothing left to do."""

    def __init__(self, registry: Registry, store: Store, logs: UndoLogs) -> None:
        self._registry, self._store, self._logs = registry, store, logs
        self._done: dict[str, tuple[int, int]] = {}  # by job: the mark, and how often the job had been restored
        self._next_tries: dict[str, tuple[float, float]] = {}  # by job: when, and after how long a pause
        logs.on_manual_undo = self._give_way

    def is_open(self, unit: Sequence[TaskInfo], mark: int) -> bool:
        """Return whether the files of a stopped job are as they were at a mark. If not, see to it."""
        job, wanted = unit[0].job, (mark, max(task.restores for task in unit))
        if job in self._logs.busy or self._next_tries.get(job, (0.0, 0.0))[0] > time.monotonic():
            return False
        if self._done.get(job) != wanted:
            self._next_tries[job] = float("inf"), self._next_tries.get(job, (0.0, 0.0))[1]
            spawn(self._put_back(job, wanted))
        return self._done.get(job) == wanted

    def keep_only(self, jobs: set[str]) -> None:
        self._done = {job: done for job, done in self._done.items() if job in jobs}
        self._next_tries = {job: due for job, due in self._next_tries.items() if job in jobs}

    def hold(self, job: str, reasons: tuple[Reason, ...]) -> None:
        """Show on the job's waiting tasks why it does not go on, or with no reasons that it does."""
        changed = []
        for task in (one for one in self._registry.job(job) if one.task in self._registry.waiting):
            shown = (*reasons, *(reason for reason in task.reasons if reason.code not in _CODES))
            if shown != task.reasons:
                # A host that still has the task would report it without the reasons.
                changed.append(replace(lost_tasks.unassigned(task) if task.host and reasons else task, reasons=shown))
                if reasons and reasons[0].code in HELD_CODES:
                    message = " ".join(reason.message for reason in reasons)
                    self._registry.history.add(task.task, EventKind.HELD, f"It is held. {message}")
        self._store.save(changed)
        for task in changed:
            self._registry.put(task)

    def _give_way(self, job: str, mark: int) -> None:
        self._done.pop(job, None)
        self._next_tries[job] = time.monotonic() + (_MANUAL_SECONDS if mark else 0.0), 0.0

    async def _put_back(self, job: str, wanted: tuple[int, int]) -> None:
        pause = _WAITING_SECONDS
        try:
            report = await self._logs.put_back(job, wanted[0], ChangedFiles.HOLD)
            self.hold(job, report.obstacles)
            if not report.obstacles:
                self._done[job], pause = wanted, 0.0
            elif report.obstacles[0].code in HELD_CODES:
                log.warning("%s is held, because its files cannot be put back.", job)
                earlier = self._next_tries.get(job, (0.0, 0.0))[1]
                pause = min(max(2 * earlier, _FIRST_HELD_SECONDS), _LONGEST_HELD_SECONDS)
        except SojournError as error:
            log.warning("The files of %s are not put back yet. %s", job, error)
        finally:
            if self._next_tries.get(job, (float("inf"),))[0] == float("inf"):
                self._next_tries[job] = time.monotonic() + pause, pause
