"""What becomes of a task whose copy the balancer has given up. `sojourn.protocol.epochs` explains the epochs."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.signals import SUSPEND_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.protocol.epochs import STRIDE, next_stride


class ForgottenHost(Record, frozen=True):
    host: str
    revoked: frozenset[str]
    key: str  # its migrator's last, with
    address: str  # where that was
    dismissed: bool = False  # it has ended its pods, so it may join again under new keys
    back: bool = False  # it has, so only its old keys are still forgotten


def may_have_old_copy(task: TaskInfo, silent_since: float) -> bool:
    """On a host that has been silent since then."""
    return task.epoch >= STRIDE and (task.ended_at is None or task.ended_at > silent_since)


def after_loss(task: TaskInfo, reason: Reason, wall_time: float) -> TaskInfo:
    """One that is merely lost keeps its epoch, so that a host that knows better is still believed."""
    task = replace(task, reasons=(reason,), destination=None, step=None, leaving=False, cpu=0.0, gpu_devices=())
    if not task.restart:
        return replace(task, state=TaskState.LOST, ended_at=wall_time, holds=())
    holds = (SUSPEND_HOLD,) * (SUSPEND_HOLD in task.holds)
    return replace(unassigned(task), state=TaskState.QUEUED, in_queue=True, restarting=True, holds=holds)


def unassigned(task: TaskInfo) -> TaskInfo:
    return replace(task, host="", epoch=next_stride(task.epoch))


def in_doubt(task: TaskInfo, holder: str, reason: Reason) -> TaskInfo:
    """The frozen copy that its move left on `holder` is to become a checkpoint."""
    return replace(task, host=holder, epoch=next_stride(task.epoch), state=TaskState.UNKNOWN, reasons=(reason,))


def from_checkpoint(unit: Sequence[TaskInfo], gone: Container[str]) -> list[TaskInfo]:
    """Of tasks that have all stopped, and are to start again: those that have a checkpoint to go on from instead."""
    usable = [
        replace(task, checkpoints=tuple(one for one in task.checkpoints if any(h not in gone for h in one.hosts)))
        for task in unit
    ]
    try:
        plans = newest_complete_set(usable, None)
    except SojournError:
        return []
    saved = (replace(unassigned(task), exit_code=None, ended_at=None, in_queue=False) for task, _ in plans)
    return [replace(task, state=TaskState.CHECKPOINTED, displaced=True, restarting=True) for task in saved]


def from_an_earlier(unit: Sequence[TaskInfo], out_of_reach: Container[str]) -> list[TaskInfo]:
    """Of tasks that wait to be restored: the same without their newest checkpoint, if only an earlier can be had."""
    saved = from_checkpoint(unit, out_of_reach)
    newest = (max((one.number for task in tasks for one in task.checkpoints), default=0) for tasks in (saved, unit))
    return saved if next(newest) < next(newest) else []


def from_the_start(task: TaskInfo, reason: Reason) -> TaskInfo:
    """Its checkpoint will not do."""
    task = replace(unassigned(task), state=TaskState.QUEUED, displaced=False, in_queue=True, checkpoints=())
    return replace(task, reasons=(reason,), saved_bytes=0)
