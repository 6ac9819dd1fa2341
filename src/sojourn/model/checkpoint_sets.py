"""Chooses the checkpoints from which a job can be restored. This module does no I/O."""

from collections.abc import Sequence

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.tasks import Checkpoint, TaskInfo, TaskState


def newest_complete_set(tasks: Sequence[TaskInfo], number: int | None) -> list[tuple[TaskInfo, Checkpoint]]:
    """Return the tasks to restore, each with its checkpoint of the given number or from the newest complete set.

    A set is complete if it includes every task that had started, and had not exited, when the set was taken.
    """
    for task in tasks:
        if not task.is_inactive:
            rule = "it cannot still be running" if task.state is TaskState.UNKNOWN else "it has stopped or ended"
            raise SojournError(f"{task.task} is {task.state}. It can be restored only once {rule}.", ErrorKind.REFUSED)
    taken = {checkpoint.number: checkpoint.taken_at for task in tasks for checkpoint in task.checkpoints}
    for candidate in sorted(taken, reverse=True) if number is None else [number] * (number in taken):
        pairs = [(task, one) for task in tasks for one in task.checkpoints if one.number == candidate]
        saved = {task.task for task, _ in pairs}
        missed = [task for task in tasks if task.task not in saved and task.started_at < taken[candidate]]
        if number or all(task.state is TaskState.EXITED and (task.ended_at or 0) < taken[candidate] for task in missed):
            return pairs
    which = "checkpoint of all its tasks" if taken and not number else f"checkpoint {number or ''}".strip()
    raise SojournError(f"{tasks[0].job} has no {which}. `sojourn show` lists what it has.", ErrorKind.REFUSED)
