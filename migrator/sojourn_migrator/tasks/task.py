"""One task on this host: what the journal keeps of it, and what is going on with it now."""

import asyncio
import math
import time

from msgspec.structs import replace

from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.tasks import Checkpoint, StreamPosition, TaskSpec, TaskState
from sojourn_migrator.linux import process_identity
from sojourn_migrator.messages import keeper
from sojourn_migrator.storage.journal import Entry
from sojourn_migrator.tasks.operation import Operation
from sojourn_migrator.tasks.pod import Pod

DOUBT_SECONDS = 3.0  # a handover that is unanswered for longer is shown as unknown


class TaskRecord(Record, frozen=True):
    spec: TaskSpec
    pod: str
    epoch: int
    moves: int = 0
    admitted: bool = False  # until then this only reserves room for a task that is starting or arriving
    ending: keeper.ExitRecord | None = None
    left_in: str | None = None
    lost_at: float | None = None
    kill_at: float | None = None  # it has been cancelled; by the monotonic clock, which a host's sleep does not move
    reasons: tuple[Reason, ...] = ()
    staged: bool = False  # its command has not been run yet
    stray: process_identity.ProcessIdentity | None = None  # it is never admitted here: it leaves, or is let go
    checkpoints: tuple[Checkpoint, ...] = ()
    rewind: StreamPosition = StreamPosition()
    stopped: bool = False  # it lives on only in its last checkpoint, or is to start again
    gpus: tuple[int, ...] = ()
    warned: bool = False  # it has had its kill signal, and `kill_at` counts from that
    vacated: str | None = None  # why it was cancelled, if that was only to make room
    displaced: bool = False  # it stops, or has stopped, only to make room
    requeued: bool = False
    restarting: bool = False  # it is requeued because its pod has gone
    stale: bool = False  # it may have run on elsewhere, and is to become a checkpoint


def _wants_restart(record: TaskRecord) -> bool:
    return record.spec.restart and (record.kill_at is None or record.vacated is not None)


class Task:
    def __init__(self, entry: Entry[TaskRecord], record: TaskRecord, pod: Pod) -> None:
        self.entry, self.record, self.pod = entry, record, pod
        self._journalled = record
        self.id, self.spec = record.spec.task, record.spec
        self.status = keeper.KeeperStatus(False, (), 0.0)  # as its keeper last gave it
        self.attended_at = time.monotonic() if self.spec.attached or record.staged else -math.inf
        self.destination: str | None = None
        self.step: str | None = None
        self.frozen = False  # by a move or a checkpoint
        self.tried_at = 0.0  # a timed checkpoint
        self.lease_until = 0.0
        self.handed_over_at: float | None = None
        self.idle = asyncio.Event()  # no move or checkpoint is under way
        self.idle.set()
        self.operation: Operation | None = None  # of that move or checkpoint, until only its tidying is left
        self.killed_in_transit = False
        self.over = asyncio.Event()  # it has ended, or left
        if self.ended_at is not None:
            self.over.set()

    @property
    def ended_at(self) -> float | None:
        return self.record.ending.ended_at if self.record.ending else self.record.lost_at

    @property
    def is_inactive(self) -> bool:
        return self.ended_at is not None or self.record.stopped

    @property
    def is_leaving(self) -> bool:
        return not self.idle.is_set() or self.record.kill_at is not None

    @property
    def wants_restart(self) -> bool:
        """Not once its user has cancelled it."""
        return _wants_restart(self.record)

    @property
    def may_want_restart(self) -> bool:
        """For the balancer. A crash could still undo a cancel that is not on disk, so it must go on keeping that."""
        return self.wants_restart or _wants_restart(self._journalled)

    @property
    def state(self) -> TaskState:
        """While it lives."""
        if self.handed_over_at is not None and time.monotonic() - self.handed_over_at > DOUBT_SECONDS:
            return TaskState.UNKNOWN
        if self.destination:
            return TaskState.MOVING
        if self.record.requeued or self.record.staged:
            return TaskState.QUEUED
        if self.record.stopped:
            return TaskState.CHECKPOINTED
        return TaskState.SUSPENDED if self.status.holds else TaskState.RUNNING

    @property
    def hindrance(self) -> str | None:
        """What keeps it from a move or a checkpoint, before anything has been looked at."""
        hindrances = {
            "has ended": self.ended_at is not None,
            "is queued": self.record.requeued,
            "is checkpointed and stopped": self.record.stopped,
            "was given GPUs": bool(self.record.gpus),
            f"is already moving to {self.destination}": self.destination is not None,
            "is being checkpointed": not self.idle.is_set(),
            "is being cancelled": self.record.kill_at is not None,
            "has not begun": self.record.staged,
            "does not have its locks back from its last move": keeper.LOCK_HOLD in self.status.holds,
        }
        return next((words for words, applies in hindrances.items() if applies), None)

    def begin_operation(self) -> Operation:
        self.idle.clear()
        self.operation = Operation()
        return self.operation

    def end_operation(self) -> None:
        if self.operation:
            self.operation.ended.set()
        self.operation, self.frozen = None, False

    async def amend(self, **changes: object) -> None:
        self.record = record = replace(self.record, **changes)
        await self.entry.write(record)
        self._journalled = record
