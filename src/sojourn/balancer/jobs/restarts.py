"""Restarts tasks with `--restart` that have lost their copy: from a checkpoint, or else from the beginning."""

import logging
import secrets
import signal
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from sojourn.balancer.jobs.queue import Queue
from sojourn.balancer.jobs.signal_outbox import SignalOutbox
from sojourn.balancer.jobs.undo_gate import UndoGate
from sojourn.balancer.jobs.undo_logs import UndoLogs
from sojourn.balancer.state import lost_tasks
from sojourn.balancer.state.registry import Registry
from sojourn.balancer.storage.sqlite_store import Store, Unwritable
from sojourn.errors import SojournError
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.moves import MoveInfo, MoveOutcome
from sojourn.model.reasons import BAD_CHECKPOINT_CODES, HELD_CODES, Reason, ReasonCode
from sojourn.model.signals import SUSPEND_HOLD, SignalAction, SignalRequest
from sojourn.model.task_events import EventKind
from sojourn.model.tasks import TaskInfo, TaskState

log = logging.getLogger(__name__)
_MAX_REFUSALS = 3  # more than one, because a single refusal may be the fault of that host


class Restarts:
    """Decides what each restarting task continues from, and prepares its record so that the queue starts it."""

    def __init__(self, registry: Registry, store: Store, queue: Queue, outbox: SignalOutbox, logs: UndoLogs) -> None:
        self._logs, self._gate = logs, UndoGate(registry, store, logs)
        self._registry, self._store, self._queue, self._outbox = registry, store, queue, outbox
        self._refusals: Counter[str] = Counter()
        self._last_refusals: dict[str, Reason] = {}

    def record_move(self, move: MoveInfo) -> None:
        """Count a restore that was refused because of a bad checkpoint, and hold a job whose files have changed."""
        task = self._registry.tasks.get(move.task)
        if not (task and task.task in self._registry.waiting and move.outcome is MoveOutcome.REFUSED):
            return
        if move.reasons and move.reasons[-1].code in BAD_CHECKPOINT_CODES:
            self._refusals[move.task] += 1
            self._last_refusals[move.task] = move.reasons[-1]
        elif changed := tuple(reason for reason in move.reasons if reason.code in HELD_CODES):
            with suppress(Unwritable):
                self._gate.hold(task.job, changed[:3])

    def round(self, gone: Collection[str]) -> None:
        """Prepare each restarting task. `gone` are the forgotten hosts.

        Call this before planning, because the plan starts every queued task from the beginning.
        """
        registry = self._registry
        for task_id in self._refusals.keys() - registry.waiting:
            del self._refusals[task_id]
        self._last_refusals = {task: reason for task, reason in self._last_refusals.items() if task in self._refusals}
        for task_id in sorted(registry.waiting):
            if self._has_run(task := registry.tasks[task_id]) and task_id not in self._queue.busy:
                self._prepare(task, registry.unit(task), gone)
            elif task.displaced and task.restart and self._refusals[task_id] >= _MAX_REFUSALS:
                self._give_up_on_checkpoint(task, registry.unit(task), gone)
        firsts = {
            task.job: task
            for one in sorted(registry.waiting, reverse=True)
            if self._has_run(task := registry.tasks[one])
        }
        self._gate.keep_only(set(firsts))
        self._queue.awaiting_undo = {job for job, task in firsts.items() if not self._has_its_files(task, gone)}

    def _has_run(self, task: TaskInfo) -> bool:
        """Return whether a waiting task has run on from where it will go on. One that was killed to make room has."""
        submission = self._queue.submissions.get(task.batch_of or "")
        if task.displaced and task.checkpoints and self._logs.is_void(task.job, task.checkpoints[-1].mark):
            return True  # A manual restore has put its files back further, and has then failed.
        return task.restarting or bool(task.in_queue and task.undo_mark is not None and submission and submission.begun)

    def _has_its_files(self, task: TaskInfo, gone: Collection[str]) -> bool:
        """Return whether the job's files are as they were at the point from which it will go on."""
        if task.undo_mark is None:
            return True
        unit, mark = self._registry.unit(task), 0
        if not all(one.is_inactive and one.task not in self._registry.claims for one in unit):
            return False
        if any(one.task in self._queue.busy for one in unit):
            return False
        if not task.in_queue:
            try:
                checkpoint = newest_complete_set(unit, None)[0][1]
            except SojournError:
                return True  # The restore is refused for the same cause, and says so.
            if self._logs.is_void(task.job, mark := checkpoint.mark):
                self._fall_back(unit, checkpoint.number, "The job's files have gone back to an earlier one.", gone)
                return False
        return self._gate.is_open(unit, mark)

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
            self._go_on_from(
                unit, earlier, "It goes back one more checkpoint, since no host that answers has its last."
            )
            log.warning("%s will restart from an earlier checkpoint: no host that answers has its last one.", task.task)
            return
        newest = max((checkpoint.number for one in unit for checkpoint in one.checkpoints), default=0)
        if self._refusals[task.task] >= _MAX_REFUSALS:
            self._fall_back(unit, newest, self._last_refusals[task.task].message, gone)
        elif gone and not lost_tasks.from_checkpoint(unit, gone):
            self._fall_back(unit, newest, "Every host that had a copy is forgotten.", gone)

    def _fall_back(self, unit: list[TaskInfo], number: int, cause: str, gone: Collection[str]) -> None:
        """Go on from the checkpoint before an unusable one, or else from the beginning."""
        for task in unit:
            self._refusals.pop(task.task, None)
        if earlier := lost_tasks.before(unit, number, gone):
            self._go_on_from(unit, earlier, f"It goes back further, as its checkpoint {number} is unusable. {cause}")
            return
        message = f"It starts from the beginning, as its checkpoint is unusable. {cause}"
        reason = Reason(ReasonCode.CHECKPOINT_UNUSABLE, message)
        waiting = (replace(one, restarting=True) for one in unit if one.state is TaskState.CHECKPOINTED)
        self._go_on_from(unit, [lost_tasks.from_the_start(one, reason) for one in waiting], message)
        log.warning("%s starts from the beginning, as its checkpoint is unusable.", unit[0].task)

    def _go_on_from(self, unit: list[TaskInfo], tasks: list[TaskInfo], message: str) -> None:
        """Store the tasks that go on. Any others joined the job later, and will do so again."""
        ids = {task.task for task in tasks}
        later = (lost_tasks.unassigned(one) for one in unit if one.displaced and one.task not in ids)
        self._put(
            [*tasks, *(replace(one, state=TaskState.LOST, displaced=False, ended_at=time.time()) for one in later)]
        )
        self._queue.backoffs.pop(unit[0].task, None)
        for task in tasks:
            self._registry.history.add(task.task, EventKind.FELL_BACK, message)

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
