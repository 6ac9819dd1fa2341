"""Decides whether a home serves a host that claims one of its tasks."""

from enum import Enum, auto

from sojourn.model.tasks import TaskInfo, TaskState


class ClaimVerdict(Enum):
    """What a record of a task says about a claim."""

    VALID = auto()
    STALE = auto()  # The task has gone on without that host's copy, or has ended.
    UNCONFIRMED = auto()  # The record does not show the claim. It may be out of date.


def judge(record: TaskInfo, host: str, epoch: int) -> ClaimVerdict:
    """Judge a host's claim to a task under an epoch.

    The destination of a move or a restore is served too, since CRIU opens the task's files before the handover. Its
    copy runs, and so can change a file, only after the handover.
    """
    if epoch == record.epoch + 1 and (record.destination == host or (record.is_inactive and record.checkpoints)):
        return ClaimVerdict.VALID
    if record.host == host and not record.is_inactive:
        return ClaimVerdict.VALID
    return ClaimVerdict.STALE if epoch <= record.epoch else ClaimVerdict.UNCONFIRMED


def is_settled(record: TaskInfo) -> bool:
    """Return whether the record's host has reported lately, and no move is under way."""
    return record.state not in (TaskState.UNKNOWN, TaskState.MOVING)
