"""What becomes of a task whose copy the balancer has given up. `sojourn.protocol.epochs` explains the epochs."""

from collections.abc import Container, Sequence

from msgspec import field
from msgspec.structs import replace

from sojourn.errors import SojournError
from sojourn.model.checkpoint_sets import newest_complete_set
from sojourn.model.reasons import Reason
from sojourn.model.record import Record
from sojourn.model.signals import SUSPEND_HOLD
from sojourn.model.tasks import TaskInfo, TaskState
from sojourn.protocol.epochs import STRIDE, next_stride


class ForgottenHost(Record, frozen=True):
    """The balancer's stored record of a host that was forgotten, or that has left the cluster."""

    host: str
    revoked: frozenset[str]  # The host's revoked keys.
    key: str  # The last key of the host's migrator. With `address`, it lets the balancer order the pods ended.
    address: str
    # The host has ended its pods, so it may join again under new keys.
    pods_ended: bool = field(default=False, name="dismissed")
    # The host has joined again, and only its old keys stay revoked.
    rejoined: bool = field(default=False, name="back")


def may_have_old_copy(task: TaskInfo, silent_since: float) -> bool:
    """Return whether a host that has been silent since this time may still have a copy that was given up."""
    return task.epoch >= STRIDE and (task.ended_at is None or task.ended_at > silent_since)


def after_loss(task: TaskInfo, reason: Reason, wall_time: float) -> TaskInfo:
    """Return the task as it is once its copy has gone: queued again if it has `restart`, and otherwise lost.

    A lost task keeps its epoch, so that the balancer still believes a host that turns out to have the task.
    """
    task = replace(task, reasons=(reason,), destination=None, step=None, leaving=False, cpu=0.0, gpu_devices=())
    task = replace(task, unsaved_since=None)
    if not task.restart:
        return replace(task, state=TaskState.LOST, ended_at=wall_time, holds=())
    holds = (SUSPEND_HOLD,) * (SUSPEND_HOLD in task.holds)
    return replace(unassigned(task), state=TaskState.QUEUED, in_queue=True, restarting=True, holds=holds)


def unassigned(task: TaskInfo) -> TaskInfo:
    """Return the task without a host, and under an epoch that fences all its existing copies."""
    return replace(task, host="", epoch=next_stride(task.epoch))


def in_doubt(task: TaskInfo, holder: str, reason: Reason) -> TaskInfo:
    """Return the task under an epoch that makes `holder` turn the frozen copy from its move into a checkpoint."""
    return replace(task, host=holder, epoch=next_stride(task.epoch), state=TaskState.UNKNOWN, reasons=(reason,))


def from_checkpoint(unit: Sequence[TaskInfo], gone: Container[str]) -> list[TaskInfo]:
    """Return those tasks of a stopped unit that can restart from a checkpoint, marked to be restored.

    A checkpoint counts only if a host outside `gone` has its file.
    """
    usable = [
        replace(task, checkpoints=tuple(one for one in task.checkpoints if any(h not in gone for h in one.hosts)))
        for task in unit
    ]
    try:
        plans = newest_complete_set(usable, None)
    except SojournError:
        return []
    saved = (
        replace(unassigned(task), exit_code=None, ended_at=None, in_queue=False, copy_host=None) for task, _ in plans
    )
    return [replace(task, state=TaskState.CHECKPOINTED, displaced=True, restarting=True) for task in saved]


def fall_back(unit: Sequence[TaskInfo], out_of_reach: Container[str]) -> list[TaskInfo]:
    """Return the waiting tasks without their newest checkpoint if only an earlier one is in reach, and otherwise []."""
    saved = from_checkpoint(unit, out_of_reach)
    newest = (max((one.number for task in tasks for one in task.checkpoints), default=0) for tasks in (saved, unit))
    return saved if next(newest) < next(newest) else []


def before(unit: Sequence[TaskInfo], number: int, gone: Container[str]) -> list[TaskInfo]:
    """Return the waiting tasks as `from_checkpoint` does, but for the newest checkpoint before this one."""
    earlier = [replace(task, checkpoints=tuple(c for c in task.checkpoints if c.number < number)) for task in unit]
    return from_checkpoint(earlier, gone)


def from_the_start(task: TaskInfo, reason: Reason) -> TaskInfo:
    """Return the task queued to run from its beginning, because its checkpoint cannot be used."""
    task = replace(unassigned(task), state=TaskState.QUEUED, displaced=False, in_queue=True, checkpoints=())
    return replace(task, reasons=(reason,), saved_bytes=0)
