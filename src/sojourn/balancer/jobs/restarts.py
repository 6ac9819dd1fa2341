"""Restarts tasks with `--restart` that have lost their copy: from a checkpoint, or else from the beginning."""

import logging
import secrets
import signal
import time
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store
from sojourn.model.moves import MoveInfo
from sojourn.model.reasons import BAD_CHECKPOINT_CODES, Reason, ReasonCode
from sojourn.model.signals import SUSPEND_HOLD, SignalAction, SignalRequest
from sojourn.model.tasks import TaskInfo, TaskState

log = logging.getLogger(__name__)
_MAX_REFUSALS = 3  # more than one, because a single refusal may be the fault of that host
_PERMANENT_CODES = (ReasonCode.FILE_CHANGED, *BAD_CHECKPOINT_CODES)


class Restarts:
    """Decides what each restarting task continues from, and prepares its record so that the queue starts it."""

    def __init__(self, registry: Registry, store: Store, queue: Queue, outbox: SignalOutbox) -> None:
        self._registry, self._store, self._queue, self._outbox = registry, store, queue, outbox
        self._refusals: Counter[str] = Counter()
        self._last_refusals: dict[str, Reason] = {}

    def record_move(self, move: MoveInfo) -> None:
        """Count a restore that was refused because of a bad checkpoint or a changed file."""
        task = self._registry.tasks.get(move.task)
        if task and task.restarting and move.reasons and move.reasons[-1].code in _PERMANENT_CODES:
            self._refusals[move.task] += 1
            self._last_refusals[move.task] = move.reasons[-1]

    def round(self, gone: Collection[str]) -> None:
        """Prepare each restarting task. `gone` are the forgotten hosts.

        Call this before planning, because the plan starts every queued task from the beginning.
        """
        registry = self._registry
        for task_id in self._refusals.keys() - registry.waiting:
            del self._refusals[task_id], self._last_refusals[task_id]
        for task_id in sorted(registry.waiting):
            if (task := registry.tasks[task_id]).restarting and task_id not in self._queue.busy:
                self._prepare(task, registry.unit(task), gone)

    def _prepare(self, task: TaskInfo, unit: list[TaskInfo], gone: Collection[str]) -> None:
        # A manual restore may already have the task running.
        if any(one.task in self._registry.claims for one in unit):
            return
        if live := [one.task for one in unit if not one.is_inactive]:
            why = f"{task.task} has lost its host, so its whole job must restart."
            if due := [one for one in live if one not in self._outbox.awaiting(SignalAction.CANCEL)]:
                kill = SignalRequest(secrets.randbits(63), SignalAction.CANCEL, signal.SIGKILL, first_only=False)
                self._outbox.send(due, replace(kill, preemption_reason=why))
        elif SUSPEND_HOLD in task.holds:  # The task was suspended, so it still waits for `sojourn resume`.
            self._queue.vacate(unit, undo=False)
            self._put([replace(task, holds=())])
            self._prepare(self._registry.tasks[task.task], self._registry.unit(task), gone)
        elif not task.in_queue:
            self._give_up_on_checkpoint(task, unit, gone)
        elif saved := lost_tasks.from_checkpoint(unit, gone):
            self._put(saved)
            log.info("%s will restart from its last checkpoint.", task.task)
        elif (unit[0].task if len(unit) > 1 else task.batch_of) not in self._queue.submissions:
            reason = Reason(ReasonCode.NO_COMMAND, "The balancer's store no longer has its command.")
            lost = replace(lost_tasks.unassigned(task), state=TaskState.LOST, in_queue=False, ended_at=time.time())
            self._put([replace(lost, reasons=(*task.reasons, reason))])

    def _give_up_on_checkpoint(self, task: TaskInfo, unit: list[TaskInfo], gone: Collection[str]) -> None:
        """Fall back to an earlier checkpoint or to the beginning, but only for a cause that waiting cannot cure."""
        if any(one.task in self._queue.busy for one in unit):
            return
        if earlier := lost_tasks.fall_back(unit, {*gone, *self._silent_holders(unit, task.lease_seconds)}):
            self._put(earlier)
            self._queue.backoffs.pop(unit[0].task, None)
            log.warning("%s will restart from an earlier checkpoint: no host that answers has its last one.", task.task)
            return
        if self._refusals[task.task] >= _MAX_REFUSALS:
            cause = self._last_refusals[task.task].message
        elif gone and not lost_tasks.from_checkpoint(unit, gone):
            cause = "Every host that had a copy is forgotten."
        else:
            return
        message = f"It starts from the beginning, as its checkpoint is unusable. {cause}"
        reason = Reason(ReasonCode.CHECKPOINT_UNUSABLE, message)
        self._put([lost_tasks.from_the_start(one, reason) for one in unit if one.state is TaskState.CHECKPOINTED])
        self._queue.backoffs.pop(unit[0].task, None)
        log.warning("%s starts from the beginning, as its checkpoint is unusable.", task.task)

    def _silent_holders(self, unit: list[TaskInfo], lease_seconds: float | None) -> set[str]:
        """Return the hosts that store the unit's checkpoints and have been silent for a whole lease."""
        if not lease_seconds or (now := time.monotonic()) - self._registry.began_at <= lease_seconds:
            return set()
        hosts = {host for task in unit for checkpoint in task.checkpoints for host in checkpoint.hosts}
        return {host for host in hosts if self._registry.silent_seconds(host, now) > lease_seconds}

    def _put(self, tasks: Sequence[TaskInfo]) -> None:
        self._store.save(tasks)
        for task in tasks:
            self._registry.put(task)
