"""Hides from other users what only a task's own user may read."""

from typing import TypeVar

from msgspec.structs import replace

from sojourn.model.moves import MoveInfo
from sojourn.model.record import User
from sojourn.model.tasks import TaskInfo

Row = TypeVar("Row", TaskInfo, MoveInfo)


def as_seen_by(user: User, row: Row) -> Row:
    """Return the row without its reasons' messages, unless `user` is the task's user or root.

    Those messages name the task's files and network peers.
    """
    if user.may_control(row.uid) or not row.reasons:
        return row
    return replace(row, reasons=tuple(replace(reason, message=f"({reason.code})") for reason in row.reasons))
